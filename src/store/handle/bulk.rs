//! Queues independent writes. A few share each command, since a command costs about as much as a small write.

use super::store::{Store, wrong_answer};
use crate::{
    model::{Name, Operation, Outcome, Result, Schema},
    store::command::{Answer, Command, Pending, Request},
};

/// A turn cannot end inside a command, so these bound how far it can overrun its share.
const COMMAND_WRITES: usize = 16;
const COMMAND_BYTES: usize = 32 << 10;

/// Writes that are in the mailbox. Dropping it withdraws those for which there is still time.
pub struct PendingWrites {
    /// The shard of each write.
    shards: Vec<u8>,
    /// For each shard, its commands and how many writes each has.
    commands: Vec<Vec<(Pending, usize)>>,
}

impl Store {
    /// They stay in order within each shard, and their outcomes have no bodies.
    pub fn write_all(&self, name: &Name, schema: &Schema, operations: Vec<Operation>) -> Result<PendingWrites> {
        let shards: Vec<u8> = operations.iter().map(|operation| schema.shard_of(operation.key().as_bytes())).collect();
        let mut groups = vec![Vec::<Vec<Operation>>::new(); schema.shard_count.into()];
        for (operation, shard) in operations.into_iter().zip(&shards) {
            let groups = &mut groups[usize::from(*shard)];
            let group = match groups.last_mut().filter(|group| can_join(group, &operation)) {
                Some(group) => group,
                None => groups.push_mut(Vec::new()),
            };
            // Only a group that has a second write is likely to fill.
            group.reserve_exact(if group.is_empty() { 1 } else { COMMAND_WRITES - group.len() });
            group.push(operation);
        }
        let command = |mut group: Vec<Operation>| {
            group.shrink_to_fit();
            let count = group.len();
            let (command, pending) = Command::new(Request::BulkWrite(group), self.ticket.clone());
            (command, (pending, count))
        };
        let (sent, commands): (Vec<Vec<Command>>, _) =
            groups.into_iter().map(|groups| groups.into_iter().map(command).unzip::<_, _, Vec<_>, Vec<_>>()).unzip();
        let sent = (0..schema.shard_count).zip(sent).filter(|(_, commands)| !commands.is_empty());
        self.inner.actor.mailbox.send(sent.map(|(number, commands)| (name.shard(number), commands)))?;
        Ok(PendingWrites { shards, commands })
    }
}

impl PendingWrites {
    /// In the order of the writes.
    pub async fn outcomes(self) -> impl Iterator<Item = Result<Outcome>> {
        let mut by_shard = Vec::with_capacity(self.commands.len());
        for commands in self.commands {
            let mut answers = Vec::with_capacity(commands.len());
            for (pending, count) in commands {
                answers.push(match pending.answer().await {
                    Ok(Answer::BulkWritten(outcomes)) => outcomes,
                    Ok(_) => vec![Err(wrong_answer()); count],
                    Err(error) => vec![Err(error); count],
                });
            }
            by_shard.push(answers.into_iter().flatten());
        }
        self.shards.into_iter().filter_map(move |shard| by_shard[usize::from(shard)].next())
    }
}

/// A second write of an item needs a command of its own. The first may leave the item expired, and the turn must
/// then end between the two, so that the item is stored and gets its expiration.
fn can_join(group: &[Operation], operation: &Operation) -> bool {
    group.len() < COMMAND_WRITES
        && !operation.may_read_body()
        && group.first().is_some_and(|first| !first.may_read_body())
        && group.iter().chain([operation]).map(Operation::bytes).sum::<usize>() <= COMMAND_BYTES
        && group.iter().all(|other| !is_same(other.key().as_bytes(), operation.key().as_bytes()))
}

/// Keys mostly differ in their last byte, which is quicker to compare than the whole.
fn is_same(one: &[u8], other: &[u8]) -> bool {
    one.last() == other.last() && one == other
}
