//! The store: one actor that makes every change, and the handle that both planes share.
//!
//! A write becomes a [`command`] in its shard's queue in the [`mailbox`]. In each step the [`actor`]
//! gives some shards a [`turn`], commits all that they decided with one sync, and only then replies.
//! Reads take a [`view`] and skip the mailbox. Subscribers read the log at their own pace, and a
//! shard's [`local`] state only wakes them. The [`handle`] offers all of that as async methods.

mod actor;
mod candidates;
mod chores;
mod command;
mod cut;
mod expiry;
mod feed;
mod filter;
mod handle;
mod lanes;
mod linger;
mod local;
mod mailbox;
mod memo;
mod overdue;
mod pool;
mod position;
mod prescan;
mod read_groups;
mod relay;
pub mod restore;
mod scan;
mod sequels;
mod signals;
mod ticket;
mod time;
mod turn;
mod upkeep;
mod view;

#[cfg(test)]
pub use self::actor::{Overlap, Step};
pub use self::{
    actor::Health,
    chores::Chore,
    command::{Admin, LeaseUpdate, Witness},
    feed::KeyFilter,
    handle::*,
    scan::Retrieved,
    ticket::Ticket,
};
