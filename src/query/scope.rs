//! All that an expression can refer to. `evaluate` and `rows` give a [`Scope`] its methods.

use std::cell::OnceCell;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::budget::Budget;
use super::item::ItemView;
use super::precomputed::Values;
use super::syntax::{Invariant, Parameter, Statement};
use super::value::Value;

/// What is the same for every item, and on every page.
#[derive(Clone, Copy)]
pub struct Constants<'a> {
    pub parameters: &'a [Parameter],
    pub now_millis: i64,
    pub random_seed: u64,
}

#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub constants: Constants<'a>,
    pub budget: &'a Budget,
    /// The item, or the row that the stage before has made. `None` once the scan is over.
    pub item: Option<&'a ItemView<'a>>,
    /// The key of that item, or the position of that row.
    pub key: &'a [u8],
    pub precomputed: Option<(&'a Statement, Values<'a>)>,
    innermost: Option<&'a Binding<'a>>,
}

/// The value of an [`Invariant`], once it is known.
pub type Kept = OnceCell<Option<Box<str>>>;

/// The current value of a name from `FROM` or `JOIN`, or the slots of the current group.
struct Binding<'a> {
    level: usize,
    /// Tells apart the rows of one item, even where their values are equal.
    ordinal: u64,
    values: &'a [Value<'a>],
    invariants: &'a [Kept],
    outer: Option<&'a Binding<'a>>,
}

impl<'a> Scope<'a> {
    pub fn new(constants: Constants<'a>, budget: &'a Budget, key: &'a [u8], item: Option<&'a ItemView<'a>>) -> Self {
        Self { constants, budget, item, key, precomputed: None, innermost: None }
    }

    /// Calls `inner` with a scope that also has these variables.
    pub fn with<T>(
        &self,
        level: usize,
        ordinal: u64,
        values: &[Value<'_>],
        invariants: &[Kept],
        inner: impl FnOnce(&Scope<'_>) -> T,
    ) -> T {
        let binding = Binding { level, ordinal, values, invariants, outer: self.innermost };
        inner(&Scope { innermost: Some(&binding), ..*self })
    }

    pub fn variable(&self, level: usize, index: usize) -> Option<&'a str> {
        self.bindings().find(|binding| binding.level == level)?.values.get(index)?.as_deref()
    }

    pub fn kept(&self, Invariant { level, index, .. }: Invariant) -> Option<&'a Kept> {
        self.bindings().find(|binding| binding.level == level)?.invariants.get(index)
    }

    /// A number from 0 up to 1. It depends only on the seed, the row and the place of the call, so
    /// that every page sees the same one.
    pub fn random(&self, place: usize) -> f64 {
        let parts = self.bindings().map(|binding| binding.ordinal).chain([place as u64]);
        let of_item = xxh3_64_with_seed(self.key, self.constants.random_seed);
        let bits = parts.fold(of_item, |hash, part| xxh3_64_with_seed(&part.to_le_bytes(), hash));
        (bits >> (u64::BITS - f64::MANTISSA_DIGITS)) as f64 / (1_u64 << f64::MANTISSA_DIGITS) as f64
    }

    fn bindings(&self) -> impl Iterator<Item = &'a Binding<'a>> {
        std::iter::successors(self.innermost, |binding| binding.outer)
    }
}
