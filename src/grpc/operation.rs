//! Reads writes: single ones, and the operations of patches, batches and bulk writes.
//!
//! A field that its operation does not take is refused: ignoring a `ttl` or an `etag` would do
//! something other than what the caller meant.

use super::convert;
use crate::{
    model::{Address, Error, PartitionKey, Reason, Result, Ttl, WriteOptions, patch::PatchOperation},
    proto::{self, OperationType, PatchOperationType},
    service::{Write, WriteRequest},
};

fn read_patch(operations: Vec<proto::PatchOperation>) -> Result<Vec<PatchOperation>> {
    let read = |(index, operation): (usize, proto::PatchOperation)| {
        let kind = operation.r#type();
        let proto::PatchOperation { path, json, from, .. } = operation;
        match (kind, json.is_empty(), from.is_empty()) {
            (PatchOperationType::Add, false, true) => Ok(PatchOperation::Add { path, json }),
            (PatchOperationType::Set, false, true) => Ok(PatchOperation::Set { path, json }),
            (PatchOperationType::Replace, false, true) => Ok(PatchOperation::Replace { path, json }),
            (PatchOperationType::Increment, false, true) => Ok(PatchOperation::Increment { path, json }),
            (PatchOperationType::Remove, true, true) => Ok(PatchOperation::Remove { path }),
            (PatchOperationType::Move, true, false) => Ok(PatchOperation::Move { from, path }),
            _ => Err(Error::new(
                Reason::InvalidPatch,
                format!(
                    "patch operation {index} needs a type, and with it: `from` for move, nothing for remove, else `json`"
                ),
            )),
        }
    };
    operations.into_iter().enumerate().map(read).collect()
}

/// `batch` is the batch's partition key, if it is in one.
pub fn read_operation(operation: proto::Operation, batch: Option<&PartitionKey>) -> Result<WriteRequest> {
    use OperationType::*;
    let kind = operation.r#type();
    let proto::Operation { json, id, partition_key, etag, ttl, patch, condition, parameters, update_time, .. } =
        operation;
    let proto::Operation { keep_deadline, keep_etag, return_item, allow_missing, .. } = operation;
    let whole = matches!(kind, Create | Replace | Upsert);
    let stray = [
        ("json", !json.is_empty() && !whole),
        ("id", !id.is_empty() && whole),
        ("partition_key", partition_key.is_some() && whole),
        ("etag", !etag.is_empty() && kind == Create),
        ("ttl", ttl.is_some() && kind != Touch),
        ("patch", !patch.is_empty() && kind != Patch),
        ("condition", !condition.is_empty() && matches!(kind, Create | Get)),
        ("keep_deadline", keep_deadline && !matches!(kind, Replace | Upsert | Patch)),
        ("update_time", update_time.is_some() && !matches!(kind, Create | Upsert)),
        ("keep_deadline` together with `update_time", keep_deadline && update_time.is_some()),
        ("keep_etag", keep_etag && kind != Touch),
        ("return_item", return_item && kind != Touch),
        ("allow_missing", allow_missing && kind != Delete),
    ];
    if let Some((field, _)) = stray.into_iter().find(|(_, stray)| *stray && kind != Unspecified) {
        return Err(Error::new(Reason::InvalidOperation, format!("{} does not take `{field}`", kind.as_str_name())));
    }

    let address = || Address::new(&id, convert::read_partition_key(partition_key)?.as_ref().or(batch));
    let write = match kind {
        Create => Write::Create(json),
        Replace => Write::Replace(json),
        Upsert => Write::Upsert(json),
        Delete => Write::Delete(address()?),
        Touch => Write::Touch(address()?, ttl.map(Ttl::new).transpose()?),
        Patch => Write::Patch(address()?, read_patch(patch)?),
        Get => Write::Get(address()?),
        Unspecified => return Err(Error::new(Reason::InvalidOperation, "an operation needs a `type`")),
    };
    let update_time = convert::read_time("update_time", update_time)?;
    let options = WriteOptions {
        etag: convert::non_empty(etag),
        keep_deadline,
        update_time,
        keep_etag,
        return_item,
        allow_missing,
    };
    Ok(WriteRequest { write, condition, parameters: read_parameters(parameters), options, addressed: None })
}

pub fn read_parameters(parameters: Vec<proto::QueryParameter>) -> Vec<(String, String)> {
    parameters.into_iter().map(|each| (each.name, each.json)).collect()
}
