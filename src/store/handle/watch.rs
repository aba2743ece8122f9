//! Following a container's logs. A watch is only a position, so a stalled one holds nothing up.

use std::sync::Arc;

use super::store::Store;
use crate::{
    model::{Cursor, ENVELOPE_BYTES, Error, Expiration, Name, PartitionKey, Predicate, Result, Sequence, Start},
    query::Condition,
    store::{
        filter::EventFilter,
        position,
        signals::Signals,
        ticket::Ticket,
        view::{Scope, View},
    },
};

/// How many events of a shard one read looks at, however few pass the filter.
const SCAN_EVENTS: usize = 1024;
const FEW_EVENTS: u64 = 8;

pub struct WatchRequest {
    pub start: Start,
    /// Or a prefix of a hierarchical key.
    pub partition: Option<PartitionKey>,
    pub id_prefix: String,
    pub condition: Option<Condition>,
}

pub struct Watch {
    store: Store,
    name: Name,
    epoch: u64,
    filter: Arc<EventFilter>,
    cursor: Cursor,
    signals: Signals,
    /// Each read begins with another shard, so that a busy one cannot keep the others waiting.
    read_count: usize,
}

impl Store {
    pub async fn watch(&self, name: &Name, request: WatchRequest) -> Result<Watch> {
        let (store, name, WatchRequest { start, partition, id_prefix, condition }) =
            (self.clone(), name.clone(), request);
        self.read_view(&name.clone(), Scope::All, move |view| {
            if view.settings().key_only_events && condition.as_ref().is_some_and(Condition::reads_body) {
                return Err(Error::filter_needs_item());
            }
            let positions = position::resolve(&*view.snapshot, &view.shards(), &start)?;
            let cursor = Cursor::new(view.parts.iter().map(|part| &part.shard.settings.epochs).zip(positions));
            let since = if let Start::At(time) = start { Some(time) } else { None };
            let filter = Arc::new(EventFilter {
                exempt_until: 0,
                prefix: view.prefix(partition.as_ref())?,
                id_prefix,
                since,
                condition,
            });
            let mut signals = Signals::after(&view);
            signals.raise();
            Ok(Watch { store, name, epoch: view.first().shard.epoch(), filter, cursor, signals, read_count: 0 })
        })
        .await
    }
}

impl Watch {
    /// The position after everything that was read or passed over.
    pub fn cursor(&self) -> &Cursor {
        &self.cursor
    }

    /// Waits until a read may find something. It is safe to cancel.
    pub async fn ready(&mut self) {
        self.signals.wait().await;
    }

    /// Reads the next expirations up to `bytes`, perhaps none. One that is larger than that comes alone.
    pub async fn read(&mut self, bytes: usize) -> Result<Vec<Expiration>> {
        let (epoch, filter, ticket) = (self.epoch, self.filter.clone(), self.store.ticket.clone());
        let (start, first) = (self.cursor.clone(), self.read_count);
        let read = move |view: View| {
            view.check_epoch(epoch)?;
            let mut cursor = start.clone();
            let expirations = read(&view, &filter, &mut cursor, first, bytes, &ticket)?;
            let mut signals = Signals::after(&view);
            if unread_count(&view, &cursor) > 0 {
                signals.raise();
            }
            Ok((expirations, cursor, signals))
        };
        let expirations;
        (expirations, self.cursor, self.signals) = match self.cached_view()?.map(&read) {
            Some(outcome) if !outcome.as_ref().is_err_and(Error::is_slow_path) => outcome?,
            _ => self.store.read_view(&self.name, Scope::All, read).await?,
        };
        self.read_count += 1;
        Ok(expirations)
    }

    /// A watch that keeps up finds its few new events in the caches, sooner than a thread could be woken for them.
    fn cached_view(&self) -> Result<Option<View>> {
        if self.filter.condition.is_some() {
            return Ok(None);
        }
        let view = self.store.inner.reader.cached_view(&self.name, &Scope::All)?;
        Ok(view.filter(|view| view.check_epoch(self.epoch).is_ok() && unread_count(view, &self.cursor) <= FEW_EVENTS))
    }
}

fn unread_count(view: &View, cursor: &Cursor) -> u64 {
    view.parts.iter().zip(positions(view, cursor)).map(|(part, at)| part.shard.state.log.last.saturating_sub(at)).sum()
}

/// A watch's own cursor has a sequence for every shard.
fn positions(view: &View, cursor: &Cursor) -> Vec<Sequence> {
    view.parts.iter().map(|part| cursor.position(part.shard.name().number).unwrap_or(0)).collect()
}

fn read(
    view: &View,
    filter: &EventFilter,
    cursor: &mut Cursor,
    first: usize,
    bytes: usize,
    ticket: &Ticket,
) -> Result<Vec<Expiration>> {
    let (schema, positions) = (&view.settings().schema, positions(view, cursor));
    position::check_retained(&view.shards(), &positions)?;
    let only = (!filter.prefix.is_empty()).then(|| schema.shard_of(&filter.prefix));
    let cursor_bytes = Cursor::text_bytes(schema.shard_count);

    let (mut expirations, mut taken) = (Vec::new(), 0);
    for (part, after) in view.parts.iter().zip(positions).cycle().skip(first % view.parts.len()).take(view.parts.len())
    {
        let (settings, log) = (&part.shard.settings, &part.shard.state.log);
        if after >= log.last || only.is_some_and(|only| only != settings.name.number) {
            cursor.advance(settings.name.number, &settings.epochs, log.last.max(after));
            continue;
        }
        let typical_bytes = (log.stored_bytes / log.stored_count.max(1)) as usize + ENVELOPE_BYTES;
        let limit = if filter.passes_all() { bytes.saturating_sub(taken) / typical_bytes + 1 } else { SCAN_EVENTS };
        let (mut events, mut scanned) = filter.scan(view, part, after, limit.min(SCAN_EVENTS))?;
        let mut is_full = false;
        for (index, event) in events.iter().enumerate() {
            taken += event.reply_bytes() + cursor_bytes;
            if expirations.is_empty() && index == 0 {
                ticket.reserve_reply(taken)?;
            } else if taken > bytes || ticket.reserve_reply(taken).is_err() {
                (scanned, is_full) = (event.sequence - 1, true);
                break;
            }
        }
        events.retain(|event| event.sequence <= scanned);
        let bodies = if events.is_empty() { Vec::new() } else { view.snapshot.event_bodies(&part.shard, &events)? };
        expirations.reserve(events.len());
        for (event, body) in events.into_iter().zip(bodies) {
            cursor.advance(settings.name.number, &settings.epochs, event.sequence);
            expirations.push(Expiration { cursor: cursor.clone(), ..settings.expiration(event, body) });
        }
        cursor.advance(settings.name.number, &settings.epochs, scanned);
        // A shard that is still behind has used up this read's work.
        if is_full || scanned < log.last {
            break;
        }
    }
    Ok(expirations)
}
