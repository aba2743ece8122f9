//! Values, and how two of them compare.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::cmp::Ordering;

use super::budget::Budget;
use super::{QueryError, order};
use crate::model::json::{self, Number};

/// A JSON text, or `None` for undefined.
pub type Value<'a> = Option<Cow<'a, str>>;

pub fn from_truth(truth: Option<bool>) -> Value<'static> {
    truth.map(|truth| Cow::Borrowed(if truth { "true" } else { "false" }))
}

/// Undefined if the number is not finite.
pub fn from_number(number: Number) -> Value<'static> {
    number.to_json().map(Cow::Owned)
}

/// In logic, whatever is not a boolean is undefined.
pub fn truth(value: &Value<'_>) -> Option<bool> {
    value.as_deref()?.parse().ok()
}

pub fn number(value: &Value<'_>) -> Option<Number> {
    Number::parse(value.as_deref()?)
}

pub fn string<'a>(value: &'a Value<'_>) -> Option<Cow<'a, str>> {
    json::unquote(value.as_deref()?)
}

/// Logic has three values, of which `None` is undefined.
pub fn not(truth: Option<bool>) -> Option<bool> {
    truth.map(|truth| !truth)
}

pub fn and(left: Option<bool>, right: Option<bool>) -> Option<bool> {
    match (left, right) {
        (Some(false), _) | (_, Some(false)) => Some(false),
        _ => left.and(right),
    }
}

pub fn or(left: Option<bool>, right: Option<bool>) -> Option<bool> {
    not(and(not(left), not(right)))
}

/// Writes an array or object, and pays for each child before it takes the memory.
pub struct Builder<'a> {
    json: String,
    closing: char,
    budget: &'a Budget,
}

impl<'a> Builder<'a> {
    pub fn array(budget: &'a Budget) -> Self {
        Self::new('[', ']', budget)
    }

    pub fn object(budget: &'a Budget) -> Self {
        Self::new('{', '}', budget)
    }

    fn new(opening: char, closing: char, budget: &'a Budget) -> Self {
        let mut json = String::with_capacity(64);
        json.push(opening);
        Self { json, closing, budget }
    }

    pub fn push(&mut self, element: &str) -> Result<(), QueryError> {
        self.push_parts(&[element])
    }

    /// Adds the child whose text is these parts, one after another.
    pub fn push_parts(&mut self, parts: &[&str]) -> Result<(), QueryError> {
        self.budget.build(1 + parts.iter().map(|part| part.len()).sum::<usize>())?;
        if self.json.len() > 1 {
            self.json.push(',');
        }
        self.json.extend(parts.iter().copied());
        Ok(())
    }

    pub fn finish(mut self) -> Cow<'static, str> {
        self.json.push(self.closing);
        self.json.into()
    }
}

/// A value decoded by one level.
#[derive(Debug)]
pub enum View<'a> {
    Undefined,
    Null,
    Bool(bool),
    Number(Number),
    String(Cow<'a, str>),
    Array(Nested<'a>),
    Object(Nested<'a>),
}

/// An array or object, which is decoded only when it is compared, and then once.
#[derive(Debug)]
pub struct Nested<'a> {
    pub json: &'a str,
    encoded: OnceCell<Vec<u8>>,
}

impl Nested<'_> {
    fn encoded(&self, budget: &Budget) -> Result<&[u8], QueryError> {
        if let Some(encoded) = self.encoded.get() {
            return Ok(encoded);
        }
        let encoded = order::encode(Some(self.json), budget)?;
        Ok(self.encoded.get_or_init(|| encoded))
    }
}

impl<'a> View<'a> {
    pub fn of(json: Option<&'a str>) -> Self {
        let Some(json) = json else {
            return Self::Undefined;
        };
        let encoded = OnceCell::new();
        match json.as_bytes().first() {
            Some(b'n') => Self::Null,
            Some(b't') => Self::Bool(true),
            Some(b'f') => Self::Bool(false),
            Some(b'[') => Self::Array(Nested { json, encoded }),
            Some(b'{') => Self::Object(Nested { json, encoded }),
            Some(b'"') => json::unquote(json).map_or(Self::Undefined, Self::String),
            _ => Number::parse(json).map_or(Self::Undefined, Self::Number),
        }
    }

    /// The order for `<` and its kin, which only scalars of one type have.
    pub fn compare(&self, other: &View<'_>) -> Option<Ordering> {
        match (self, other) {
            (Self::Null, View::Null) => Some(Ordering::Equal),
            (Self::Bool(left), View::Bool(right)) => Some(left.cmp(right)),
            (Self::Number(left), View::Number(right)) => Some(left.compare(*right)),
            (Self::String(left), View::String(right)) => Some(str::cmp(left, right)),
            _ => None,
        }
    }

    /// Undefined if either side is, and false across types.
    pub fn equals(&self, other: &View<'_>, budget: &Budget) -> Result<Option<bool>, QueryError> {
        Ok(match (self, other) {
            (Self::Undefined, _) | (_, View::Undefined) => None,
            (Self::Array(left), View::Array(right)) | (Self::Object(left), View::Object(right)) => {
                Some(left.encoded(budget)? == right.encoded(budget)?)
            }
            _ => Some(self.compare(other) == Some(Ordering::Equal)),
        })
    }
}
