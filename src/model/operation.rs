//! What a caller can do to one item.

use std::{fmt::Debug, sync::Arc};

use super::{
    Address, Body, Document, Error, Header, Item, ItemKey, Reason, RequestUnits, Result, Revision, Timestamp, Ttl,
    patch::{Patch, PatchError},
};

#[derive(Clone, Debug)]
pub enum Action {
    Create(Document),
    Replace(Document),
    Upsert(Document),
    Get(Address),
    Delete(Address),
    /// Restarts the countdown, perhaps with a new `ttl`.
    Touch(Address, Option<Ttl>),
    Patch(Address, Patch),
}

impl From<PatchError> for Error {
    fn from(error: PatchError) -> Self {
        Self::new(Reason::InvalidPatch, error.to_string())
    }
}

/// A condition on an item. The query language makes them.
pub trait Predicate: Debug + Send + Sync {
    /// If not, it can judge an item whose body is left empty.
    fn reads_body(&self) -> bool;

    /// Its work is bounded, and it fails past the bound.
    fn holds(&self, item: &Item, now: Timestamp) -> Result<bool>;
}

#[derive(Clone, Debug)]
pub struct Operation {
    pub action: Action,
    /// What must be true of the stored item.
    pub condition: Option<Arc<dyn Predicate>>,
    pub options: WriteOptions,
}

/// Each applies to only some actions, and the others ignore it.
#[derive(Clone, Debug, Default)]
pub struct WriteOptions {
    /// The version that must be stored.
    pub etag: Option<String>,
    /// A replace, upsert or patch leaves the countdown running.
    pub keep_deadline: bool,
    /// Dates a create or an upsert in the past.
    pub update_time: Option<Timestamp>,
    /// A touch makes no new version.
    pub keep_etag: bool,
    /// A touch shows the body.
    pub return_item: bool,
    /// A delete of an absent item succeeds.
    pub allow_missing: bool,
}

impl Operation {
    pub fn key(&self) -> &ItemKey {
        use Action::*;
        match &self.action {
            Create(document) | Replace(document) | Upsert(document) => &document.key,
            Get(address) | Delete(address) | Touch(address, _) | Patch(address, _) => address.key(),
        }
    }

    /// Whether it can ask for work on the stored body, which may be large. An index may need the body in any case.
    pub fn may_read_body(&self) -> bool {
        self.shows_stored_body() || matches!(self.action, Action::Touch(_, Some(_))) || self.condition.is_some()
    }

    /// Whether it needs the body of the stored item with this header.
    pub fn reads_body(&self, stored: &Header) -> bool {
        self.shows_stored_body()
            || matches!(self.action, Action::Touch(_, ttl @ Some(_)) if ttl != stored.ttl)
            || self.condition.as_ref().is_some_and(|condition| condition.reads_body())
    }

    /// Whether its outcome shows more than its caller sent.
    pub fn shows_stored_body(&self) -> bool {
        match self.action {
            Action::Get(_) | Action::Patch(..) => true,
            Action::Touch(..) => self.options.return_item,
            _ => false,
        }
    }

    /// The size of what the caller sent.
    pub fn bytes(&self) -> usize {
        use Action::*;
        match &self.action {
            Create(document) | Replace(document) | Upsert(document) => document.body.0.len(),
            Patch(address, patch) => address.key().as_bytes().len() + patch.bytes(),
            Get(address) | Delete(address) | Touch(address, _) => address.key().as_bytes().len(),
        }
    }
}

impl From<Action> for Operation {
    fn from(action: Action) -> Self {
        Self { action, condition: None, options: WriteOptions::default() }
    }
}

/// What an operation left, and what it cost.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// `None` after a delete, or if the write was skipped. After a touch it has a body only on request.
    pub item: Option<Item>,
    pub skipped: Option<Skipped>,
    pub charge: RequestUnits,
    /// Whether it wrote an item where no live one was.
    pub is_new: bool,
    /// The shard's, just after it.
    pub last_revision: Revision,
}

/// Why a backdated write changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skipped {
    Expired,
    /// The stored item was written later.
    Superseded,
}

impl Outcome {
    pub fn new(item: Option<Item>, charge: RequestUnits) -> Self {
        Self { item, skipped: None, charge, is_new: false, last_revision: 0 }
    }

    pub fn without_body(mut self) -> Self {
        self.item.iter_mut().for_each(|item| item.body = Body::default());
        self
    }
}
