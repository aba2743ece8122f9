//! The handle's methods that write items. Each takes the schema by which its caller read the request.

use super::store::{Store, wrong_answer};
use crate::{
    model::{Error, ItemKey, Name, Operation, Outcome, PartitionKey, Reason, RequestUnits, Result, Schema},
    store::command::{Answer, Request},
};

impl Store {
    pub async fn write(&self, name: &Name, schema: &Schema, operation: Operation) -> Result<Outcome> {
        let shard = name.shard(schema.shard_of(operation.key().as_bytes()));
        let Answer::Written(outcome) = self.ask(shard, Request::Write(operation)).await? else {
            return Err(wrong_answer());
        };
        Ok(outcome)
    }

    pub async fn batch(
        &self,
        name: &Name,
        schema: &Schema,
        partition: &PartitionKey,
        operations: Vec<Operation>,
    ) -> Result<Vec<Outcome>> {
        let member = ItemKey::new(partition, "any")?;
        if let Some(index) = operations.iter().position(|operation| operation.key().split().0 != member.split().0) {
            let error = Error::new(Reason::PartitionKeyMismatch, "its partition key is not the batch's");
            return Err(error.in_operation(index));
        }
        let shard = name.shard(schema.shard_of(member.as_bytes()));
        let Answer::Batch(outcomes) = self.ask(shard, Request::Batch(operations)).await? else {
            return Err(wrong_answer());
        };
        Ok(outcomes)
    }

    /// Deletes the live items of a partition or a prefix, a step at a time, and counts them. Once it has
    /// begun, it goes at the pace of the container's budget.
    pub async fn delete_items(&self, name: &Name, partition: &PartitionKey) -> Result<(u64, RequestUnits)> {
        let shard = name.shard(self.settings(name).await?.schema.shard_of(&partition.prefix()));
        let (mut total, mut total_charge, mut after) = (0, RequestUnits(0.0), None);
        loop {
            let request = Request::DeleteItems { partition: partition.clone(), after: after.clone() };
            match self.ask(shard.clone(), request).await {
                Ok(Answer::Deleted { count, resume_after, charge }) => {
                    (total, total_charge, after) = (total + count, total_charge + charge, resume_after);
                }
                Ok(_) => return Err(wrong_answer()),
                Err(error) if after.is_none() => return Err(error),
                Err(error) if error.is(Reason::Throttled) => {
                    self.clock().sleep(error.retry_delay().unwrap_or_default()).await
                }
                Err(error) => return Err(error.with("deleted_count", total)),
            }
            if after.is_none() {
                return Ok((total, total_charge));
            }
        }
    }
}
