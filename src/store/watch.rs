//! Following a container's log. A watch is only a position, so a stalled one holds nothing up.

use std::sync::Arc;

use tokio::sync::watch::Receiver;

use super::{Store, view::View};
use crate::model::{Container, Cursor, Error, Event, Expiration, Name, PartitionKey, Reason, Result, Sequence};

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
    identity: u64,
    filter: Arc<Filter>,
    cursor: Cursor,
    signal: Receiver<Option<u64>>,
    /// Whether the log may go on after `cursor` though no signal has come.
    behind: bool,
}

/// What one read found.
struct Batch {
    /// `None` if the next expiration alone is over the limit.
    expirations: Option<Vec<Expiration>>,
    cursor: Cursor,
    behind: bool,
    signal: Receiver<Option<u64>>,
}

impl Store {
    pub async fn watch(&self, name: &Name, start: Start, filter: Filter) -> Result<Watch> {
        let (store, name) = (self.clone(), name.clone());
        self.read(move |shared| {
            let View { container, hub, .. } = shared.view(&name)?;
            let position = match start {
                Start::Now => container.log.last,
                Start::Oldest => container.log.trimmed,
                Start::After(cursor) => container.epochs.resolve(cursor, container.log.last)?,
            };
            check_retained(&container, position)?;
            let (identity, cursor) = (container.identity(), container.epochs.cursor(position));
            Ok(Watch { store, name, identity, filter: Arc::new(filter), cursor, signal: hub.subscribe(), behind: true })
        })
        .await
    }
}

impl Watch {
    /// The place after everything that was read or passed over.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// Waits until a read may find something. It is safe to cancel.
    pub async fn ready(&mut self) {
        if !self.behind {
            // If the hub is gone so is the container, as the read will find.
            let _ = self.signal.changed().await;
            self.behind = true;
        }
    }

    /// Reads the next expirations up to `bytes`, perhaps none. One that is larger than that comes
    /// alone if `oversize` allows it; otherwise the answer is `None`.
    pub async fn read(&mut self, bytes: usize, oversize: bool) -> Result<Option<Vec<Expiration>>> {
        let (name, identity, filter, position) =
            (self.name.clone(), self.identity, self.filter.clone(), self.cursor.sequence);
        let batch = self.store.read(move |shared| {
            let view = shared.view(&name)?;
            if view.container.identity() != identity {
                let message = "the container was deleted during the watch, and another has its name now";
                return Err(Error::new(Reason::ContainerNotFound, message));
            }
            read(&view, &filter, position, bytes, oversize)
        });
        let batch = batch.await?;
        (self.cursor, self.behind, self.signal) = (batch.cursor, batch.behind, batch.signal);
        Ok(batch.expirations)
    }
}

fn read(view: &View, filter: &Filter, mut position: Sequence, bytes: usize, oversize: bool) -> Result<Batch> {
    let View { snapshot, container, hub, .. } = view;
    check_retained(container, position)?;
    let unread = usize::try_from(container.log.last.saturating_sub(position)).unwrap_or(usize::MAX);
    let typical_bytes = (container.log.stored_bytes / container.log.stored_count.max(1)) as usize + 300;
    let filtered = filter.partition.is_some() || !filter.id_prefix.is_empty();
    let limit = unread.min(SCAN_EVENTS).min(if filtered { SCAN_EVENTS } else { bytes / typical_bytes + 1 });

    let found = if limit == 0 { Vec::new() } else { snapshot.events(container, position, limit)? };
    if found.len() < limit || found.last().is_some_and(|last| last.sequence != position + limit as u64) {
        return Err(Error::damaged("the log has a gap"));
    }
    let (mut chosen, mut taken, mut blocked) = (Vec::new(), 0, false);
    for event in found {
        if filter.passes(&event) {
            taken += event.reply_bytes();
            if taken > bytes && !(oversize && chosen.is_empty()) {
                blocked = chosen.is_empty();
                break;
            }
            position = event.sequence;
            chosen.push(event);
        } else {
            position = event.sequence;
        }
    }
    let bodies = if chosen.is_empty() { Vec::new() } else { snapshot.event_bodies(container, &chosen)? };
    let expirations = chosen.into_iter().zip(bodies).map(|(event, body)| container.expiration(event, body));

    let mut signal = hub.subscribe();
    // The signal's value says whether this snapshot has seen the commit that it last announced.
    let behind = position < container.log.last || is_later(*signal.borrow_and_update(), container.signal);
    Ok(Batch {
        expirations: (!blocked).then(|| expirations.collect()),
        cursor: container.epochs.cursor(position),
        behind,
        signal,
    })
}

/// Signals count up from a random start, and may wrap.
fn is_later(announced: Option<u64>, seen: u64) -> bool {
    announced.is_none_or(|announced| announced.wrapping_sub(seen).cast_signed() > 0)
}

fn check_retained(container: &Container, position: Sequence) -> Result<()> {
    if position >= container.log.trimmed {
        return Ok(());
    }
    let (missed, oldest) = (container.log.trimmed - position, container.epochs.cursor(container.log.trimmed));
    let message = format!(
        "the log has been trimmed past the cursor, so {missed} of its expirations cannot be read; \
         resume from the oldest cursor, {oldest}"
    );
    Err(Error::new(Reason::CursorTrimmed, message).with("oldest_cursor", oldest).with("missed_count", missed))
}
