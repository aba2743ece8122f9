//! Rules out items by a search of their text, which is several times faster than evaluating the filter.
//!
//! If a filter needs some property to be one of a few strings, an item that has none of them anywhere in its text
//! has no rows. That holds while each string has one spelling. Like an index, this only narrows the candidates.

use memchr::{memchr_iter, memmem::Finder};

use super::constraint::{Constraint, Subject, Values};
use crate::model::{PathStep, json};

/// Searching for more strings than this takes about as long as the filter.
const MAX_STRINGS: usize = 4;

#[derive(Debug)]
pub struct Prefilter(Vec<Finder<'static>>);

impl Prefilter {
    /// Takes the constraint whose strings are longest, and so likely rarest.
    pub fn of(constraints: &[Constraint]) -> Option<Self> {
        let strings = constraints.iter().filter_map(strings).max_by_key(|all| all.iter().map(String::len).min())?;
        Some(Self(strings.iter().map(|string| Finder::new(string).into_owned()).collect()))
    }

    /// A `\u` escape could spell any character, so a body that has one always passes.
    pub fn passes(&self, body: &[u8]) -> bool {
        self.0.iter().any(|finder| finder.find(body).is_some())
            || memchr_iter(b'\\', body).any(|offset| body.get(offset + 1) == Some(&b'u'))
    }
}

/// A constraint's strings as JSON, unless one has a character with a short escape such as `\/`, and so two spellings.
fn strings(constraint: &Constraint) -> Option<Vec<String>> {
    let (Subject::Path(path), Values::OneOf(values)) = constraint else { return None };
    // The system properties are not in the body.
    let is_in_body = matches!(path.first(), Some(PathStep::Name(name)) if !name.starts_with('_'));
    let has_short_escape = |character: char| character < ' ' || matches!(character, '"' | '\\' | '/');
    let spell =
        |json: &String| Some(json::quote(&json::unquote(json).filter(|text| !text.contains(has_short_escape))?));
    (is_in_body && values.len() <= MAX_STRINGS).then(|| values.iter().map(spell).collect())?
}
