//! Long lists of constants, as in `IN (...)` and `ARRAY_CONTAINS(@list, ...)`, made into hash sets. A search through
//! one for each item would make the time of a scan grow with the product of the two counts.

use std::sync::OnceLock;

use foldhash::HashSet;

use super::{
    budget::Budget,
    order,
    value::{Value, View},
};

/// A shorter list is as quick to search.
const FEWEST_ELEMENTS: usize = 8;
/// A longer value is left to the search, which need not read one of another type.
const LONGEST_VALUE_BYTES: usize = 1024;

/// The [identities](order::push_identity) of a list's elements, from when it is first used. A list that is short, or
/// has an element that is no constant, has none.
#[derive(Clone, Debug, Default)]
pub struct LazySet(OnceLock<Option<Box<HashSet<Vec<u8>>>>>);

/// It is only a cache, so it does not tell two expressions apart.
impl PartialEq for LazySet {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl LazySet {
    /// Whether the list has the value, or `None` if the caller must search it. An element that is no constant is `None`.
    pub fn contains<'a, Elements: Iterator<Item = Value<'a>>>(
        &self,
        value: &Value<'_>,
        elements: impl FnOnce() -> Elements,
        budget: &Budget,
    ) -> Option<bool> {
        // Making the set is charged to no item, so it is not for work that must be brief, such as a write's condition.
        let set = if budget.is_ample() { self.0.get_or_init(|| collect(elements())) } else { self.0.get()? };
        Some(set.as_ref()?.contains(&identity(value, budget)?))
    }
}

fn collect<'a>(elements: impl Iterator<Item = Value<'a>>) -> Option<Box<HashSet<Vec<u8>>>> {
    let budget = Budget::default();
    let set: HashSet<_> = elements.map(|element| identity(&element, &budget)).collect::<Option<_>>()?;
    (set.len() >= FEWEST_ELEMENTS).then(|| Box::new(set))
}

fn identity(value: &Value<'_>, budget: &Budget) -> Option<Vec<u8>> {
    let is_defined =
        |json: &&str| json.len() <= LONGEST_VALUE_BYTES && !matches!(View::of(Some(json)), View::Undefined);
    let (json, mut identity) = (value.as_deref().filter(is_defined)?, Vec::with_capacity(32));
    order::push_identity(&mut identity, Some(json), budget).ok().map(|()| identity)
}
