//! Where shards are kept.
//!
//! A backend stores what the store decides and knows no TTL rule. Its operations work on sets, so
//! that a step of the actor costs a networked backend a few round trips. All of them block.
//! [`records`] is what both backends and the [`backup`] file store.

pub mod backup;
mod changes;
mod contract;
pub mod embedded;
pub mod postgres;
pub mod records;
#[cfg(test)]
mod suite;

pub use self::{
    changes::{Changes, Effect, EntryChange, FeedChanges, ItemChange, LeaseChange},
    contract::{
        Direction, EngineStatistics, Entry, EntryRange, Lane, Lock, Snapshot, Storage, Traits, Transaction, Wanted,
    },
};
