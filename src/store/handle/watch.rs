//! Following a container's log. A watch is only a position, so a stalled one holds nothing up.

use std::sync::Arc;

use tokio::sync::watch::Receiver;

use super::store::Store;
use crate::{
    model::{Cursor, Error, Event, Expiration, Name, PartitionKey, Reason, Result, Sequence, Shard},
    store::{ticket::Ticket, view::View},
};

/// How many events one read looks at, however few pass the filter.
const SCAN_EVENTS: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub enum Start {
    Now,
    Oldest,
    After(Cursor),
}

#[derive(Default)]
pub struct Filter {
    partition: Option<Vec<u8>>,
    id_prefix: String,
}

impl Filter {
    pub fn new(partition: Option<&PartitionKey>, id_prefix: String) -> Self {
        Self { partition: partition.map(PartitionKey::prefix), id_prefix }
    }

    fn passes(&self, event: &Event) -> bool {
        let key = &event.item.key;
        self.partition.as_ref().is_none_or(|prefix| key.split().0 == prefix)
            && (self.id_prefix.is_empty() || key.id().starts_with(&self.id_prefix))
    }
}

pub struct Watch {
    store: Store,
    name: Name,
    shard: u64,
    filter: Arc<Filter>,
    cursor: Cursor,
    signal: Receiver<Option<u64>>,
    /// Whether the log may go on after `cursor` though no signal has come.
    behind: bool,
}

/// What one read found.
struct Batch {
    expirations: Vec<Expiration>,
    cursor: Cursor,
    behind: bool,
    signal: Receiver<Option<u64>>,
}

impl Store {
    pub async fn watch(&self, name: &Name, start: Start, filter: Filter) -> Result<Watch> {
        let store = self.clone();
        self.read_view(name, move |View { shard, local, .. }| {
            let (epochs, log) = (&shard.settings.epochs, &shard.state.log);
            let position = match start {
                Start::Now => log.last,
                Start::Oldest => log.trimmed,
                Start::After(cursor) => epochs.resolve(cursor, log.last)?,
            };
            check_retained(&shard, position)?;
            let (name, cursor, signal) = (shard.name().clone(), epochs.cursor(position), local.subscribe());
            Ok(Watch { store, name, shard: shard.id(), filter: Arc::new(filter), cursor, signal, behind: true })
        })
        .await
    }
}

impl Watch {
    /// The position after everything that was read or passed over.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// Waits until a read may find something. It is safe to cancel.
    pub async fn ready(&mut self) {
        if !self.behind {
            // If the sender is gone so is the container, as the read will find.
            let _ = self.signal.changed().await;
            self.behind = true;
        }
    }

    /// Reads the next expirations up to `bytes`, perhaps none. One that is larger than that comes alone.
    pub async fn read(&mut self, bytes: usize) -> Result<Vec<Expiration>> {
        let (shard, filter, position) = (self.shard, self.filter.clone(), self.cursor.sequence);
        let ticket = self.store.ticket.clone();
        let batch = self.store.read_view(&self.name, move |view| {
            if view.shard.id() != shard {
                let message = "the container was deleted during the watch, and another has its name now";
                return Err(Error::new(Reason::ContainerNotFound, message));
            }
            read(&view, &filter, position, bytes, &ticket)
        });
        let batch = batch.await?;
        (self.cursor, self.behind, self.signal) = (batch.cursor, batch.behind, batch.signal);
        Ok(batch.expirations)
    }
}

fn read(view: &View, filter: &Filter, mut position: Sequence, bytes: usize, ticket: &Ticket) -> Result<Batch> {
    let View { snapshot, shard, local, .. } = view;
    check_retained(shard, position)?;
    let unread = usize::try_from(shard.state.log.last.saturating_sub(position)).unwrap_or(usize::MAX);
    let typical_bytes = (shard.state.log.stored_bytes / shard.state.log.stored_count.max(1)) as usize + 300;
    let filtered = filter.partition.is_some() || !filter.id_prefix.is_empty();
    let limit = unread.min(SCAN_EVENTS).min(if filtered { SCAN_EVENTS } else { bytes / typical_bytes + 1 });

    let found = if limit == 0 { Vec::new() } else { snapshot.events(shard, position, limit)? };
    if found.len() < limit || found.last().is_some_and(|last| last.sequence != position + limit as u64) {
        return Err(Error::damaged("the log has a gap"));
    }
    let (mut chosen, mut taken) = (Vec::new(), 0);
    for event in found {
        let sequence = event.sequence;
        if filter.passes(&event) {
            taken += event.reply_bytes();
            if chosen.is_empty() {
                ticket.reserve_reply(taken)?;
            } else if taken > bytes || ticket.reserve_reply(taken).is_err() {
                break;
            }
            chosen.push(event);
        }
        position = sequence;
    }
    let bodies = if chosen.is_empty() { Vec::new() } else { snapshot.event_bodies(shard, &chosen)? };
    let expirations = chosen.into_iter().zip(bodies).map(|(event, body)| shard.settings.expiration(event, body));

    let mut signal = local.subscribe();
    // The signal's value says whether this snapshot has seen the commit that it last announced.
    let behind = position < shard.state.log.last || is_later(*signal.borrow_and_update(), shard.state.signal);
    Ok(Batch { expirations: expirations.collect(), cursor: shard.settings.epochs.cursor(position), behind, signal })
}

/// Signals count up from a random start, and may wrap.
fn is_later(announced: Option<u64>, seen: u64) -> bool {
    announced.is_none_or(|announced| announced.wrapping_sub(seen).cast_signed() > 0)
}

fn check_retained(shard: &Shard, position: Sequence) -> Result<()> {
    if position >= shard.state.log.trimmed {
        return Ok(());
    }
    let (missed, oldest) = (shard.state.log.trimmed - position, shard.settings.epochs.cursor(shard.state.log.trimmed));
    let message = format!(
        "the log has been trimmed past the cursor, so {missed} of its expirations cannot be read; \
         resume from the oldest cursor, {oldest}"
    );
    Err(Error::new(Reason::CursorTrimmed, message).with("oldest_cursor", oldest).with("missed_count", missed))
}
