//! The handle's methods for items.

use std::slice;

use super::store::{Store, wrong_answer};
use crate::{
    model::{
        Address, Body, Damage, Error, Item, ItemKey, Name, Operation, Outcome, PartitionKey, PartitionKeyPath, Reason,
        RequestUnits, Result, limits,
    },
    store::{
        command::{Answer, Command, Pending, Request},
        ticket::Ticket,
        view::View,
    },
};

/// A page ends after passing over this many expired items, so that a purge backlog cannot make it slow.
const MOST_PASSED_OVER: usize = 10_000;

pub struct ItemPage {
    pub items: Vec<Item>,
    pub damage: Damage,
    /// Where the next page begins, unless this is the last.
    pub resume_after: Option<ItemKey>,
    pub charge: RequestUnits,
}

/// A write that is in the mailbox. Dropping it withdraws the write, if there is still time.
pub struct PendingWrite(Pending);

impl PendingWrite {
    pub async fn outcome(self) -> Result<Outcome> {
        let Answer::Written(outcome) = self.0.answer().await? else { return Err(wrong_answer()) };
        Ok(outcome)
    }
}

impl Store {
    /// The path as this node last saw it. It is out of date if another node has recreated the container.
    pub async fn known_partition_key_path(&self, name: &Name) -> Result<PartitionKeyPath> {
        Ok(self.local(name).await?.path.clone())
    }

    pub async fn write(&self, name: &Name, operation: Operation) -> Result<Outcome> {
        let Answer::Written(outcome) = self.ask(name, Request::Write(operation)).await? else {
            return Err(wrong_answer());
        };
        Ok(outcome)
    }

    /// Queues independent writes in order. Their outcomes have no bodies.
    pub fn write_all(&self, name: &Name, operations: Vec<Operation>) -> Result<Vec<PendingWrite>> {
        let command = |operation| {
            let (command, pending) = Command::new(Request::BulkWrite(operation), self.ticket.clone());
            (command, PendingWrite(pending))
        };
        let (commands, pending): (Vec<_>, _) = operations.into_iter().map(command).unzip();
        self.inner.actor.mailbox.send(name, commands)?;
        Ok(pending)
    }

    pub async fn batch(
        &self,
        name: &Name,
        partition: &PartitionKey,
        operations: Vec<Operation>,
    ) -> Result<Vec<Outcome>> {
        let prefix = partition.prefix();
        if let Some(index) = operations.iter().position(|operation| operation.key().split().0 != prefix) {
            let error = Error::new(Reason::PartitionKeyMismatch, "its partition key is not the batch's");
            return Err(error.in_operation(index));
        }
        let Answer::Batch(outcomes) = self.ask(name, Request::Batch(operations)).await? else {
            return Err(wrong_answer());
        };
        Ok(outcomes)
    }

    pub async fn get(&self, name: &Name, address: &Address) -> Result<(Item, RequestUnits)> {
        // Most gets are of a small, live item in a cache, and take less time than handing them to a thread.
        if let Some(snapshot) = self.inner.reader.storage.cached_snapshot() {
            match get(&self.inner.reader.view_in(snapshot, name)?, address, &self.ticket) {
                Ok(Some(found)) => return Ok(found),
                Err(error) if !error.is_slow_path() => return Err(error),
                Ok(None) | Err(_) => {}
            }
        }
        let (address, ticket) = (address.clone(), self.ticket.clone());
        self.read_exactly(name, move |view| get(&view, &address, &ticket)).await
    }

    pub async fn list(
        &self,
        name: &Name,
        partition: Option<PartitionKey>,
        after: Option<ItemKey>,
        page_size: usize,
    ) -> Result<ItemPage> {
        let ticket = self.ticket.clone();
        self.read_exactly(name, move |view| {
            (!view.needs_barrier())
                .then(|| page(&view, partition.as_ref(), after.clone(), page_size, &ticket))
                .transpose()
        })
        .await
    }
}

/// `None` if it needs a barrier. It is charged last, so that it can be run again.
fn get(view: &View, address: &Address, ticket: &Ticket) -> Result<Option<(Item, RequestUnits)>> {
    let View { snapshot, shard, .. } = view;
    address.check(&shard.settings.partition_key_path)?;
    let header = snapshot.headers(shard, slice::from_ref(address.key()))?.pop().flatten();
    if header.as_ref().is_some_and(|header| view.needs_barrier_for(header)) {
        return Ok(None);
    }
    let Some(header) = header.filter(|header| view.is_live(header)) else {
        return view.spend(RequestUnits::LOOKUP).and(Err(Error::item_not_found()));
    };
    if shard.settings.throughput.per_second() > 0 {
        // A get that will be throttled must not read its body first.
        view.spend(RequestUnits(0.0))?;
    }
    ticket.reserve_reply(header.reply_bytes())?;
    let body = snapshot.bodies(shard, slice::from_ref(&header))?.pop().flatten();
    let body = body.ok_or_else(|| Error::item_damaged(header.key.id()))?;
    let charge = RequestUnits::read(header.bytes);
    view.spend(charge)?;
    Ok(Some((shard.settings.item(header, body), charge)))
}

fn page(
    view: &View,
    partition: Option<&PartitionKey>,
    mut after: Option<ItemKey>,
    size: usize,
    ticket: &Ticket,
) -> Result<ItemPage> {
    let (mut headers, mut bytes, mut charge, mut passed_over) = (Vec::new(), 0, RequestUnits(0.0), 0);
    let resume_after = 'page: loop {
        // One more than is needed, to tell whether the page is the last.
        let chunk = view.scan(partition, after.as_ref(), size - headers.len() + 1 + passed_over, usize::MAX)?;
        passed_over += chunk.scanned - chunk.live.len();
        for header in chunk.live {
            bytes += header.reply_bytes();
            if headers.len() == size || bytes > limits::REPLY_BYTES {
                break 'page after;
            }
            let cost = RequestUnits::read(header.bytes);
            match ticket.reserve_reply(bytes).and_then(|()| view.spend(cost)) {
                Ok(()) => charge += cost,
                Err(refusal) if headers.is_empty() => return Err(refusal),
                Err(_) => break 'page after,
            }
            after = Some(header.key.clone());
            headers.push(header);
        }
        after = chunk.resume_after;
        if after.is_none() || passed_over >= MOST_PASSED_OVER {
            break after;
        }
    };
    if headers.is_empty() {
        charge = RequestUnits::LOOKUP;
        view.spend(charge)?;
    }
    let bodies = view.snapshot.bodies(&view.shard, &headers)?;
    let (mut items, mut damage) = (Vec::with_capacity(headers.len()), Damage::default());
    for (header, body) in headers.into_iter().zip(bodies) {
        match body {
            Some(body) => items.push(view.shard.settings.item(header, body)),
            None => damage.add(view.shard.settings.item(header, Body::default())),
        }
    }
    Ok(ItemPage { items, damage, resume_after, charge })
}
