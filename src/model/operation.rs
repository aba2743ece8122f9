//! What a caller can do to one item.

use super::{
    Address, Body, Document, Error, Header, Item, ItemKey, Reason, RequestUnits, Ttl,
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

#[derive(Clone, Debug)]
pub struct Operation {
    pub action: Action,
    /// Makes the operation conditional.
    pub etag: Option<String>,
}

impl Operation {
    pub fn key(&self) -> &ItemKey {
        use Action::*;
        match &self.action {
            Create(document) | Replace(document) | Upsert(document) => &document.key,
            Get(address) | Delete(address) | Touch(address, _) | Patch(address, _) => address.key(),
        }
    }

    /// Whether it needs the body of the stored item with this header.
    pub fn reads_body(&self, stored: &Header) -> bool {
        match self.action {
            Action::Get(_) | Action::Patch(..) => true,
            Action::Touch(_, ttl) => ttl.is_some() && ttl != stored.ttl,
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
        Self { action, etag: None }
    }
}

/// What an operation left, and what it cost.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// `None` after a delete. After a touch it has no body.
    pub item: Option<Item>,
    pub charge: RequestUnits,
}

impl Outcome {
    pub fn without_body(mut self) -> Self {
        self.item.iter_mut().for_each(|item| item.body = Body::default());
        self
    }
}
