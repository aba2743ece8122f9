//! Reads the operations of patches, batches and bulk writes.
//!
//! A field that its operation does not take is refused: ignoring a `ttl` or an `etag` would do
//! something other than what the caller meant.

use super::convert;
use crate::{
    access::{Caller, Role},
    model::{
        Action, Address, Document, Error, Operation, PartitionKey, PartitionKeyPath, Reason, Result, Ttl,
        patch::{Patch, PatchOperation},
    },
    proto::{self, OperationType, PatchOperationType},
};

/// A move needs the role `read`: moved to `/ttl`, any value would show in the reply.
pub fn read_patch(caller: &Caller, operations: Vec<proto::PatchOperation>) -> Result<Patch> {
    let read = |(place, operation): (usize, proto::PatchOperation)| {
        let kind = operation.r#type();
        let proto::PatchOperation { path, json, from, .. } = operation;
        match (kind, json.is_empty(), from.is_empty()) {
            (PatchOperationType::Add, false, true) => Ok(PatchOperation::Add { path, json }),
            (PatchOperationType::Set, false, true) => Ok(PatchOperation::Set { path, json }),
            (PatchOperationType::Replace, false, true) => Ok(PatchOperation::Replace { path, json }),
            (PatchOperationType::Increment, false, true) => Ok(PatchOperation::Increment { path, json }),
            (PatchOperationType::Remove, true, true) => Ok(PatchOperation::Remove { path }),
            (PatchOperationType::Move, true, false) => {
                caller.require(Role::Read).map(|()| PatchOperation::Move { from, path })
            }
            _ => Err(Error::new(
                Reason::InvalidPatch,
                format!(
                    "patch operation {place} needs a type, and with it: `from` for move, nothing for remove, else `json`"
                ),
            )),
        }
    };
    Ok(Patch::new(operations.into_iter().enumerate().map(read).collect::<Result<_>>()?)?)
}

/// `batch` is the batch's partition key, or `None` in a bulk write.
pub fn read_operation(
    caller: &Caller,
    operation: proto::Operation,
    path: &PartitionKeyPath,
    batch: Option<&PartitionKey>,
) -> Result<Operation> {
    use OperationType::*;
    let kind = operation.r#type();
    let proto::Operation { json, id, partition_key, etag, ttl, patch, .. } = operation;
    let whole = matches!(kind, Create | Replace | Upsert);
    let stray = [
        ("json", !json.is_empty() && !whole),
        ("id", !id.is_empty() && whole),
        ("partition_key", partition_key.is_some() && whole),
        ("etag", !etag.is_empty() && kind == Create),
        ("ttl", ttl.is_some() && kind != Touch),
        ("patch", !patch.is_empty() && kind != Patch),
    ];
    if let Some((field, _)) = stray.into_iter().find(|(_, stray)| *stray && kind != Unspecified) {
        return Err(Error::new(Reason::InvalidOperation, format!("{} does not take `{field}`", kind.as_str_name())));
    }

    let document = || Document::parse(&json, path);
    let address = || Address::new(&id, convert::read_partition_key(partition_key)?.as_ref().or(batch));
    let action = match kind {
        Create => Action::Create(document()?),
        Replace => Action::Replace(document()?),
        Upsert => Action::Upsert(document()?),
        Delete => Action::Delete(address()?),
        Touch => Action::touch(address()?, ttl.map(Ttl::new).transpose()?)?,
        Patch => Action::Patch(address()?, read_patch(caller, patch)?),
        Get if batch.is_some() => Action::Get(caller.require(Role::Read).and_then(|()| address())?),
        Get => return Err(Error::new(Reason::InvalidOperation, "a bulk write cannot get; use GetItem or a batch")),
        Unspecified => return Err(Error::new(Reason::InvalidOperation, "an operation needs a `type`")),
    };
    Ok(Operation { action, etag: convert::non_empty(etag) })
}
