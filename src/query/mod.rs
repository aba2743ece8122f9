//! The query language: Cosmos DB's SQL, as a function of the items pushed into it and the time.
//!
//! A text becomes tokens (`lexer`), then a statement (`parser`, `syntax`), whose names are resolved
//! (`bind`) and whose loop invariants are marked (`invariants`). With its parameters, that is a [`Query`] (`prepared`). A [`Run`] makes one page of it: the
//! caller scans the live items and pushes them in, so storage, time and cancellation all stay outside.
//! Each item is parsed as far as it is read (`item`, `members`) and joined into rows (`rows`, `evaluate`), which
//! are then grouped, sorted and sliced (`stage`). Other threads may evaluate items ahead of the run (`precompute`).
//! A [`Condition`] is one expression on one item.
//!
//! A value is JSON text throughout (`value`), borrowed from the item where it can be, which keeps
//! key order and digits. A long list of constants becomes a hash set (`set`).
//! Sorting, grouping and `DISTINCT` work on byte strings that order as the
//! values do (`order`). Every row has such a *position*, and all that passes from one page to the
//! next is the last position and the counts that remain (`page`). So paging needs no state on the
//! server, and is not disturbed when other items come and go.
//!
//! A [`Plan`] says which items the caller need push: from what the filter says of them (`constraint`), and from
//! what the secondary indexes hold (`entry`, `index_access`). A query that must read all of them passes over most by their text
//! (`prefilter`), and leaves a [`Sequel`] for its later pages.
//!
//! Everything has a limit: the text, its nesting, the work on one item (`budget`), the memory of a
//! sort (`window`) and the size of a page.

mod aggregate;
mod bind;
mod budget;
mod condition;
mod constraint;
pub mod entry;
mod error;
mod evaluate;
mod function;
mod index_access;
mod invariants;
mod item;
mod later_pages;
mod later_rows;
mod lexer;
mod like;
mod limits;
mod members;
pub mod order;
mod page;
mod parser;
mod plan;
mod precompute;
mod precomputed;
mod prefilter;
mod prepared;
mod rows;
mod run;
mod scope;
mod sequel;
mod set;
mod stage;
mod syntax;
mod value;
mod window;

#[cfg(test)]
mod tests;

pub use budget::Allowance;
pub use condition::{Condition, Conditions};
pub use error::QueryError;
pub use index_access::{IndexAccess, IndexOrder};
pub use item::Stored;
pub use page::Page;
pub use plan::{Access, Plan};
pub use precompute::Precomputer;
pub use precomputed::Values;
pub use prepared::{Query, Resources, selects_value};
pub use run::Run;
pub use sequel::{Sequel, SequelBuilder, SequelKind, SequelReader, Spill};
