//! Long lists of constants, as `IN` and `ARRAY_CONTAINS` and its kin take them, made into hash sets. A search through
//! one for each item would make the time of a scan grow with the product of the two counts.

use std::sync::OnceLock;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::{QueryError, budget::Budget, order, value::Value};
use crate::model::json;

/// A shorter list is as quick to search.
const FEWEST_ELEMENTS: usize = 8;
/// A list with a longer element is left to the search.
const LONGEST_ELEMENT_BYTES: usize = 1024;
/// No way to spell a string is more than this many times as long as another.
const LONGEST_ESCAPE: usize = r"\u0000".len();

/// A list's set, from when it is first used. A list that is short, or has an element that is no constant, has none.
#[derive(Clone, Debug, Default)]
pub struct LazySet(OnceLock<Option<Box<ValueSet>>>);

/// It is only a cache, so it does not tell two expressions apart.
impl PartialEq for LazySet {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

#[derive(Clone, Debug, Default)]
pub struct ValueSet {
    /// The places in the list of each distinct element, by its [identity](order::push_identity).
    places: HashMap<Vec<u8>, SmallVec<[u32; 2]>>,
    /// The length of the list.
    pub element_count: usize,
    has_composites: bool,
}

impl LazySet {
    /// `None` if the caller must search the list. An element that is no constant is `None`.
    pub fn get<'a, Elements: Iterator<Item = Value<'a>>>(
        &self,
        elements: impl FnOnce() -> Elements,
        budget: &Budget,
    ) -> Option<&ValueSet> {
        // Making the set is charged to no item, so it is not for work that must be brief, such as a write's condition.
        let set = if budget.is_ample() { self.0.get_or_init(|| ValueSet::of(elements())) } else { self.0.get()? };
        set.as_deref()
    }

    /// The same for the elements of a JSON text, if that is an array.
    pub fn of_array(&self, json: &str, budget: &Budget) -> Option<&ValueSet> {
        let elements = || json::children(json).map(|element| Some(element.value.into()));
        json.starts_with('[').then(|| self.get(elements, budget))?
    }
}

impl ValueSet {
    fn of<'a>(elements: impl Iterator<Item = Value<'a>>) -> Option<Box<Self>> {
        let (mut set, budget) = (Self::default(), Budget::default());
        for element in elements {
            let json = element.filter(|json| json.len() <= LONGEST_ELEMENT_BYTES)?;
            set.places.entry(identity(&json, &budget).ok()?).or_default().push(set.element_count as u32);
            set.has_composites |= json.starts_with(['[', '{']);
            set.element_count += 1;
        }
        (set.element_count >= FEWEST_ELEMENTS).then(|| Box::new(set))
    }

    /// How many distinct elements it has.
    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn contains(&self, json: &str, budget: &Budget) -> Result<bool, QueryError> {
        self.find(json, budget).map(|places| !places.is_empty())
    }

    /// Whether an array has at least `count` of its distinct elements.
    pub fn shares(&self, array: &str, count: usize, budget: &Budget) -> Result<bool, QueryError> {
        let mut shared = HashSet::default();
        for element in json::children(array) {
            shared.extend(self.find(element.value, budget)?.first().copied());
            if shared.len() >= count {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Where the list has a value, in order. It does not read a large one that cannot be equal to any element.
    pub fn find(&self, json: &str, budget: &Budget) -> Result<&[u32], QueryError> {
        let is_long_string = json.starts_with('"') && json.len() > LONGEST_ESCAPE * LONGEST_ELEMENT_BYTES;
        if is_long_string || (json.starts_with(['[', '{']) && !self.has_composites) {
            return Ok(&[]);
        }
        Ok(self.places.get(&identity(json, budget)?).map_or(&[], |places| places))
    }
}

fn identity(json: &str, budget: &Budget) -> Result<Vec<u8>, QueryError> {
    let mut identity = Vec::with_capacity(32);
    order::push_identity(&mut identity, Some(json), budget).map(|()| identity)
}
