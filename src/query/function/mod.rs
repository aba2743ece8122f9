//! The scalar functions, in one table for each kind. An argument of the wrong type makes the result undefined.

mod array;
mod call;
mod date;
mod math;
mod regex;
mod string;
mod types;

pub use call::Function;
pub use regex::{Pattern, Patterns, REGEX_MATCH};
pub use string::CONCAT;

const TABLES: [&[Function]; 6] =
    [array::FUNCTIONS, date::FUNCTIONS, math::FUNCTIONS, string::FUNCTIONS, types::FUNCTIONS, &[REGEX_MATCH]];

impl Function {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        TABLES.into_iter().flatten()
    }

    /// The function of this name, in any case.
    pub fn named(name: &str) -> Option<&'static Self> {
        Self::all().find(|function| function.name.eq_ignore_ascii_case(name))
    }
}
