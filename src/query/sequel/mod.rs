//! What a query that had to read all its candidates has learnt of its later pages.
//!
//! A sequel is a sorted list of entries: each is a position and a payload, whose meaning is in [`SequelKind`].
//! It is made by an external merge sort. The [`builder`] sorts what fits in memory, and may write that to a [`Spill`] as
//! a run of [`block`]s. The runs are never merged into one, since a page's [`reader`] needs only a few blocks of each.

mod block;
mod builder;
mod reader;
mod runs;
#[cfg(test)]
mod tests;

pub use self::{
    builder::SequelBuilder,
    reader::SequelReader,
    runs::{Sequel, SequelKind, Spill},
};
