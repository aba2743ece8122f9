//! What a caller can do to one item.

use super::{
    Address, Document, Error, Item, ItemKey, Reason, RequestUnits, Result, Ttl,
    patch::{Patch, PatchError, PatchOperation},
};

#[derive(Clone, Debug)]
pub enum Action {
    Create(Document),
    Replace(Document),
    Upsert(Document),
    Get(Address),
    Delete(Address),
    /// Rewrites the item, as it is or with a new `ttl`.
    Touch(Address, Option<Patch>),
    Patch(Address, Patch),
}

impl Action {
    pub fn touch(address: Address, ttl: Option<Ttl>) -> Result<Self> {
        let set = |ttl: Ttl| {
            Patch::new(vec![PatchOperation::Set { path: "/ttl".to_owned(), json: ttl.seconds().to_string() }])
        };
        Ok(Self::Touch(address, ttl.map(set).transpose()?))
    }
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

    /// Whether it needs the item's stored body.
    pub fn reads_body(&self) -> bool {
        matches!(self.action, Action::Get(_) | Action::Touch(..) | Action::Patch(..))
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
