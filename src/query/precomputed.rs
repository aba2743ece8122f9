//! The values of a statement's expressions for some items, as `precompute` has worked them out.

use std::ptr;

use super::syntax::{Expression, Statement};
use super::value::Value;

/// The values for the first items of a list.
pub struct Precomputed {
    /// The values, end to end. Undefined is the empty text.
    text: String,
    /// Where each value starts in that, and where the last ends.
    bounds: Vec<usize>,
    /// Where each item's values start among those, and where the last item's end.
    items: Vec<usize>,
}

/// One item's values, for the first of [`expressions`].
#[derive(Clone, Copy)]
pub struct Values<'a> {
    text: &'a str,
    bounds: &'a [usize],
}

/// Those that are evaluated for an item, in the order in which they are.
pub(super) fn expressions(statement: &Statement, projects: bool) -> impl Iterator<Item = &Expression> {
    let arguments = statement.grouping.iter().flat_map(|grouping| &grouping.slots).map(|slot| &slot.argument);
    let of_row = statement.order_by.iter().map(|key| &key.expression).chain(projects.then_some(&statement.projection));
    let of_row = of_row.take_while(|_| statement.grouping.is_none());
    statement.filter.iter().chain(&statement.group_by).chain(arguments).chain(of_row)
}

impl Default for Precomputed {
    fn default() -> Self {
        Self { text: String::new(), bounds: vec![0], items: vec![0] }
    }
}

impl Precomputed {
    pub(super) fn bytes(&self) -> usize {
        self.text.len()
    }

    pub(super) fn end_item(&mut self) {
        self.items.push(self.bounds.len() - 1);
    }

    pub(super) fn push(&mut self, value: &str) {
        self.text += value;
        self.bounds.push(self.text.len());
    }

    /// Those of the item at this place in the list.
    pub fn get(&self, place: usize) -> Option<Values<'_>> {
        let &[first, end] = self.items.get(place..)?.first_chunk()?;
        Some(Values { text: &self.text, bounds: &self.bounds[first..=end] })
    }
}

impl<'a> Values<'a> {
    /// `None` unless this is one of the statement's own expressions, and has been evaluated.
    pub(super) fn of(self, statement: &Statement, expression: &Expression) -> Option<Value<'a>> {
        let place = expressions(statement, true).position(|other| ptr::eq(other, expression))?;
        let &[start, end] = self.bounds.get(place..)?.first_chunk()?;
        Some((start < end).then(|| self.text[start..end].into()))
    }
}
