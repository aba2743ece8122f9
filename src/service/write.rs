//! A write as its caller sends it, and how it becomes an operation for the store.

use crate::{
    access::{Caller, Role},
    model::{
        Action, Address, Document, Operation, PartitionKeyPath, Result, Ttl,
        patch::{Patch, PatchOperation},
    },
};

/// The first three hold an item's JSON.
pub enum Write {
    Create(String),
    Replace(String),
    Upsert(String),
    /// Only in a batch.
    Get(Address),
    Delete(Address),
    Touch(Address, Option<Ttl>),
    Patch(Address, Vec<PatchOperation>),
}

pub struct WriteRequest {
    pub write: Write,
    /// Makes the write conditional.
    pub etag: Option<String>,
}

impl WriteRequest {
    /// The caller has the role `write`. What shows stored values needs `read` too, and that includes a
    /// move: moved to `/ttl`, any value would show in the reply.
    pub(super) fn prepare(&self, caller: &Caller, path: &PartitionKeyPath) -> Result<Operation> {
        let action = match &self.write {
            Write::Create(json) => Action::Create(Document::parse(json, path)?),
            Write::Replace(json) => Action::Replace(Document::parse(json, path)?),
            Write::Upsert(json) => Action::Upsert(Document::parse(json, path)?),
            Write::Get(address) => caller.require(Role::Read).map(|()| Action::Get(address.clone()))?,
            Write::Delete(address) => Action::Delete(address.clone()),
            Write::Touch(address, ttl) => Action::Touch(address.clone(), *ttl),
            Write::Patch(address, operations) => {
                if operations.iter().any(|operation| matches!(operation, PatchOperation::Move { .. })) {
                    caller.require(Role::Read)?;
                }
                Action::Patch(address.clone(), Patch::new(operations.clone())?)
            }
        };
        Ok(Operation { action, etag: self.etag.clone() })
    }
}
