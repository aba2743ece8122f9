//! A write as its caller sends it, and how it becomes an operation for the store.

use std::sync::Arc;

use crate::{
    access::{Caller, Role},
    model::{
        Action, Address, ContainerRid, Document, Error, ItemKey, Operation, PartitionKey, Predicate, Reason, Result,
        Schema, Ttl, WriteOptions,
        patch::{Patch, PatchOperation},
    },
    query::Conditions,
};

/// The first three hold an item's JSON.
#[derive(Clone)]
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

#[derive(Clone)]
pub struct WriteRequest {
    pub write: Write,
    /// SQL, or empty for none.
    pub condition: String,
    /// Names, and values as JSON.
    pub parameters: Vec<(String, String)>,
    pub options: WriteOptions,
    pub addressed: Option<Addressed>,
}

/// What a Cosmos DB client says of a write beside the item. The item must agree with it.
#[derive(Clone)]
pub struct Addressed {
    pub rid: ContainerRid,
    pub partition: Option<PartitionKey>,
    pub id: Option<String>,
}

impl Addressed {
    fn check(&self, key: &ItemKey) -> Result<()> {
        if self.partition.as_ref().is_some_and(|partition| partition.components() != key.partition_key().components()) {
            let message = "the partition key in the item is not the one that the request gives";
            return Err(Error::new(Reason::PartitionKeyMismatch, message));
        }
        if self.id.as_ref().is_some_and(|id| id != key.id()) {
            return Err(Error::new(
                Reason::InvalidId,
                "a replace cannot change an item's id; create the new one, and delete the old",
            ));
        }
        Ok(())
    }
}

impl WriteRequest {
    pub(super) fn has_sql(&self) -> bool {
        !self.condition.is_empty()
    }

    /// The caller has the role `write`. What shows stored values needs `read` too, and that includes a
    /// condition, and a move: moved to `/ttl`, any value would show in the reply.
    pub(super) fn prepare(
        self,
        caller: &Caller,
        schema: &Arc<Schema>,
        conditions: &mut Conditions,
    ) -> Result<Operation> {
        let parse = if self.addressed.is_some() { Document::parse_leniently } else { Document::parse };
        let action = match self.write {
            Write::Create(json) => Action::Create(parse(json, schema)?),
            Write::Replace(json) => Action::Replace(parse(json, schema)?),
            Write::Upsert(json) => Action::Upsert(parse(json, schema)?),
            Write::Get(address) => caller.require(Role::Read).map(|()| Action::Get(address))?,
            Write::Delete(address) => Action::Delete(address),
            Write::Touch(address, ttl) => Action::Touch(address, ttl),
            Write::Patch(address, operations) => {
                if operations.iter().any(|operation| matches!(operation, PatchOperation::Move { .. })) {
                    caller.require(Role::Read)?;
                }
                Action::Patch(address, Patch::new(operations)?)
            }
        };
        if self.options.return_item || !self.condition.is_empty() {
            caller.require(Role::Read)?;
        }
        let condition: Option<Arc<dyn Predicate>> = match &*self.condition {
            "" if self.parameters.is_empty() => None,
            // Ignoring them would make unconditional a write whose condition was left out by mistake.
            "" => return Err(Error::new(Reason::InvalidOperation, "`parameters` need a `condition`")),
            _ => Some(Arc::new(
                conditions
                    .read("condition", self.condition, self.parameters)?
                    .showing(self.addressed.as_ref().map(|addressed| addressed.rid)),
            )),
        };
        let operation = Operation { action, condition, options: self.options };
        self.addressed.iter().try_for_each(|addressed| addressed.check(operation.key()))?;
        Ok(operation)
    }
}
