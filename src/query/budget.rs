//! Limits on what one item can cost.
//!
//! A short query can name a large property many times, so the size of the text bounds neither time
//! nor memory. So all code that reads or builds a value must charge this budget.

use std::cell::Cell;

use super::QueryError;

/// The most work on one item. A step is about one byte read.
const MAX_STEPS: usize = 256 << 20;

/// The most bytes of new values built for one item, those already dropped included.
const MAX_BUILT_BYTES: usize = 32 << 20;

#[derive(Debug, Default)]
pub struct Budget {
    steps: Cell<usize>,
    built_bytes: Cell<usize>,
}

impl Budget {
    pub fn work(&self, steps: usize) -> Result<(), QueryError> {
        spend(&self.steps, steps, MAX_STEPS, "steps of work on one item")
    }

    pub fn build(&self, bytes: usize) -> Result<(), QueryError> {
        let unit = "bytes of values built for one item";
        spend(&self.built_bytes, bytes, MAX_BUILT_BYTES, unit)
    }
}

fn spend(spent: &Cell<usize>, amount: usize, limit: usize, unit: &'static str) -> Result<(), QueryError> {
    spent.set(spent.get().saturating_add(amount));
    if spent.get() > limit {
        return Err(QueryError::TooComplex { limit, unit });
    }
    Ok(())
}
