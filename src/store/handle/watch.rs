//! Following a container's logs. A watch is only a position, so a stalled one holds nothing up.

use std::sync::Arc;

use super::store::Store;
use crate::{
    model::{Cursor, ENVELOPE_BYTES, Error, Expiration, Name, PartitionKey, Predicate, Result, Start},
    query::Condition,
    store::{
        filter::EventFilter,
        position,
        signals::Signals,
        ticket::Ticket,
        view::{Scope, ShardView, View},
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
    /// `None` while it is behind.
    signals: Option<Signals>,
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
            Ok(Watch { store, name, epoch: view.first().shard.epoch(), filter, cursor, signals: None, read_count: 0 })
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
        if let Some(signals) = &mut self.signals {
            signals.wait().await;
        }
    }

    /// Reads the next expirations up to `bytes`, perhaps none. One that is larger than that comes alone.
    pub async fn read(&mut self, bytes: usize) -> Result<Vec<Expiration>> {
        let (epoch, filter, ticket) = (self.epoch, self.filter.clone(), self.store.ticket.clone());
        let (start, first) = (self.cursor.clone(), self.read_count);
        let read = move |view: View| {
            view.check_epoch(epoch)?;
            let mut cursor = start.clone();
            let expirations = read(&view, &filter, &mut cursor, first, bytes, &ticket)?;
            let (parts, _) = view.split_by(&filter.prefix);
            let signals = (unread_count(parts, &cursor) == 0).then(|| Signals::after(parts));
            Ok((expirations, cursor, signals))
        };
        let scope = || Scope::Shared(self.signals.is_none().then(|| self.cursor.clone()));
        let expirations;
        (expirations, self.cursor, self.signals) = match self.cached_view()?.map(&read) {
            Some(outcome) if !outcome.as_ref().is_err_and(Error::is_slow_path) => outcome?,
            _ => self.store.read_view(&self.name, scope(), read).await?,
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
        let has_few = |view: &View| unread_count(view.split_by(&self.filter.prefix).0, &self.cursor) <= FEW_EVENTS;
        Ok(view.filter(|view| view.check_epoch(self.epoch).is_ok() && has_few(view)))
    }
}

fn unread_count(parts: &[ShardView], cursor: &Cursor) -> u64 {
    parts.iter().map(|part| part.shard.state.log.last.saturating_sub(cursor.number_in(part.shard.name()))).sum()
}

fn read(
    view: &View,
    filter: &EventFilter,
    cursor: &mut Cursor,
    first: usize,
    bytes: usize,
    ticket: &Ticket,
) -> Result<Vec<Expiration>> {
    // The other shards do not wake it, so their logs may have been trimmed past its position since its last read.
    let (parts, others) = view.split_by(&filter.prefix);
    for ShardView { shard, .. } in others {
        let last = shard.state.log.last.max(cursor.number_in(shard.name()));
        cursor.advance(shard.name().number, &shard.settings.epochs, last);
    }
    let positions: Vec<_> = view.parts.iter().map(|part| cursor.number_in(part.shard.name())).collect();
    position::check_retained(&view.shards(), &positions)?;
    let cursor_bytes = Cursor::text_bytes(view.settings().schema.shard_count);

    let (mut expirations, mut taken) = (Vec::new(), 0);
    for part in parts.iter().cycle().skip(first % parts.len()).take(parts.len()) {
        let (settings, log, after) = (&part.shard.settings, &part.shard.state.log, cursor.number_in(part.shard.name()));
        if after >= log.last {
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
