//! The handle's methods for items.

use std::slice;

use tokio::sync::oneshot;

use super::{
    Shared, Store,
    command::{self, Command},
    view::View,
};
use crate::model::{
    Address, Document, Error, Item, ItemKey, Name, Operation, Outcome, PartitionKey, PartitionKeyPath, Reason,
    RequestUnits, Result, limits,
};

/// A page ends after passing over this many expired items, so that a purge backlog cannot make it slow.
const MOST_PASSED_OVER: usize = 10_000;
/// Larger items are parsed and read off the runtime's workers, which a flood of them would keep from other calls.
const INLINE_ITEM_BYTES: usize = 64 << 10;

pub struct ItemPage {
    pub items: Vec<Item>,
    /// Where the next page begins, unless this is the last.
    pub resume_after: Option<ItemKey>,
    pub charge: RequestUnits,
}

/// A write that is in the mailbox.
pub struct PendingWrite(oneshot::Receiver<Result<Outcome>>);

impl PendingWrite {
    pub async fn outcome(self) -> Result<Outcome> {
        command::answer(self.0).await
    }
}

impl Store {
    pub async fn parse(&self, name: &Name, json: String) -> Result<Document> {
        let hinted = self.hub(name).await?;
        let (path, is_large) = (hinted.path.clone(), json.len() > INLINE_ITEM_BYTES);
        let parse = move |_: &Shared| Ok((Document::parse(&json, &path), json));
        let (parsed, json) = if is_large { self.blocking(parse).await? } else { parse(&self.0)? };
        match parsed {
            Ok(document) => Ok(document),
            // Another node may have recreated the container with another path.
            Err(error) => match self.partition_key_path(name).await? {
                path if path == hinted.path => Err(error),
                path => Document::parse(&json, &path),
            },
        }
    }

    pub async fn partition_key_path(&self, name: &Name) -> Result<PartitionKeyPath> {
        Ok(self.fresh_hub(name).await?.path.clone())
    }

    pub async fn write(&self, name: &Name, operation: Operation) -> Result<Outcome> {
        self.ask(name, |reply| Command::Write(operation, reply)).await
    }

    /// Queues independent writes in order. The mailbox does not refuse these for their size, so the
    /// caller must bound how much it has pending.
    pub fn write_all(&self, name: &Name, operations: Vec<Operation>) -> Result<Vec<PendingWrite>> {
        let command = |operation| {
            let (reply, answer) = oneshot::channel();
            (Command::Write(operation, reply), PendingWrite(answer))
        };
        let (commands, pending) = operations.into_iter().map(command).unzip();
        self.0.mailbox.send_all(name, commands)?;
        Ok(pending)
    }

    pub async fn batch(
        &self,
        name: &Name,
        partition: &PartitionKey,
        operations: Vec<Operation>,
    ) -> Result<Vec<Outcome>> {
        if operations.iter().map(Operation::bytes).sum::<usize>() > limits::BATCH_BYTES {
            return Err(Error::new(Reason::BatchTooLarge, "a batch must be at most 2 MiB; split it"));
        }
        let prefix = partition.prefix();
        if let Some(place) = operations.iter().position(|operation| operation.key().split().0 != prefix) {
            let error = Error::new(Reason::PartitionKeyMismatch, "its partition key is not the batch's");
            return Err(error.in_operation(place));
        }
        self.ask(name, |reply| Command::Batch(operations, reply)).await
    }

    pub async fn get(&self, name: &Name, address: Address) -> Result<(Item, RequestUnits)> {
        if let Some(found) = get_at_hand(&self.0, name, &address)? {
            return Ok(found);
        }
        self.read_exactly(name, move |shared, view| {
            let View { snapshot, container, .. } = view;
            address.check(&container.partition_key_path)?;
            let header = snapshot.headers(container, slice::from_ref(address.key()))?.pop().flatten();
            if header.as_ref().is_some_and(|header| view.doubts(header)) {
                return Ok(None);
            }
            let header = header.filter(|header| view.is_live(header));
            let charge = header.as_ref().map_or(RequestUnits::LOOKUP, |header| RequestUnits::read(header.bytes));
            view.spend(shared, charge)?;
            let header = header.ok_or_else(Error::item_not_found)?;
            let body = snapshot.bodies(container, slice::from_ref(&header))?.pop().unwrap_or_default();
            Ok(Some((container.item(header, body), charge)))
        })
        .await
    }

    pub async fn list(
        &self,
        name: &Name,
        partition: Option<PartitionKey>,
        after: Option<ItemKey>,
        page_size: usize,
    ) -> Result<ItemPage> {
        self.read_exactly(name, move |shared, view| {
            (!view.doubts_any()).then(|| page(shared, view, partition.as_ref(), after.clone(), page_size)).transpose()
        })
        .await
    }
}

/// Most gets are of a small, live item in a cache, and take less time than handing them to a thread.
fn get_at_hand(shared: &Shared, name: &Name, address: &Address) -> Result<Option<(Item, RequestUnits)>> {
    let Some((container, header, body)) = shared.storage.item_at_hand(name, address.key(), INLINE_ITEM_BYTES) else {
        return Ok(None);
    };
    container.check_restored()?;
    address.check(&container.partition_key_path)?;
    let (now, charge) = (shared.time.now_after(container.time), RequestUnits::read(header.bytes));
    if container.is_expired(&header, now) {
        return Ok(None);
    }
    shared.hubs.get(&container).spend(shared, &container, now, charge)?;
    Ok(Some((container.item(header, body), charge)))
}

fn page(
    shared: &Shared,
    view: &View,
    partition: Option<&PartitionKey>,
    mut after: Option<ItemKey>,
    size: usize,
) -> Result<ItemPage> {
    let View { snapshot, container, .. } = view;
    let (mut headers, mut bytes, mut charge, mut passed_over) = (Vec::new(), 0, RequestUnits(0.0), 0);
    let resume_after = 'page: loop {
        // One more than is needed, to tell whether the page is the last.
        let limit = size - headers.len() + 1 + passed_over;
        let found = snapshot.scan(container, partition, after.as_ref(), limit)?;
        let exhausted = found.len() < limit;
        for header in found {
            if !view.is_live(&header) {
                passed_over += 1;
                after = Some(header.key);
                continue;
            }
            bytes += header.reply_bytes();
            if headers.len() == size || bytes > limits::REPLY_BYTES {
                break 'page after;
            }
            let cost = RequestUnits::read(header.bytes);
            match view.spend(shared, cost) {
                Ok(()) => charge += cost,
                Err(throttled) if headers.is_empty() => return Err(throttled),
                Err(_) => break 'page after,
            }
            after = Some(header.key.clone());
            headers.push(header);
        }
        if exhausted || passed_over >= MOST_PASSED_OVER {
            break after.filter(|_| !exhausted);
        }
    };
    if headers.is_empty() {
        charge = RequestUnits::LOOKUP;
        view.spend(shared, charge)?;
    }
    let bodies = snapshot.bodies(container, &headers)?;
    let items = headers.into_iter().zip(bodies).map(|(header, body)| container.item(header, body)).collect();
    Ok(ItemPage { items, resume_after, charge })
}
