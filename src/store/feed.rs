//! Finds positions in a container's change feed, and reads a page of it. This runs on the threads that read.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use super::{
    ticket::Ticket,
    view::{ShardView, View},
};
use crate::{
    model::{
        Change, ChangeFeed, Cursor, ENVELOPE_BYTES, Epochs, Error, FeedEntry, Header, Item, ItemKey, PartitionKey,
        Reason, RequestUnits, Result, Revision, Shard, Start, Timestamp,
    },
    storage::Snapshot,
};

/// About how many entries one read looks at, however few it finds. The simulation's feeds are short.
const SCAN_ENTRIES: usize = if cfg!(test) { 16 } else { 4096 };
/// Fewer entries than this are quicker to read than to jump over. On remote storage it takes [`SCAN_ENTRIES`].
const SHORTEST_JUMP: usize = SCAN_ENTRIES.div_ceil(128);
/// A batch is split only if it would not fit a gRPC client's default limit. That takes large items, which it
/// deleted or found expired.
const BATCH_BYTES: usize = (4 << 20) - (16 << 10);

/// Says which partitions a reader wants.
pub type KeyFilter = Arc<dyn Fn(&PartitionKey) -> bool + Send + Sync>;

/// Which changes a reader wants.
pub struct Selection {
    pub feed: ChangeFeed,
    /// What the item's key must start with.
    pub prefix: Vec<u8>,
    pub key_filter: Option<KeyFilter>,
    /// The earliest time.
    pub since: Option<Timestamp>,
    /// Whether a read has found too many items under `prefix` to list them.
    pub is_large: AtomicBool,
}

impl Selection {
    fn passes(&self, entry: &FeedEntry) -> bool {
        (self.feed == ChangeFeed::AllVersions || entry.is_write())
            && self.since <= Some(entry.time)
            && entry.item.key.as_bytes().starts_with(&self.prefix)
            && self.key_filter.as_ref().is_none_or(|passes| passes(&entry.item.key.partition_key()))
    }
}

/// The cursor before `start`, in a view of all of a container's shards.
pub fn resolve(view: &View, feed: ChangeFeed, start: &Start) -> Result<Cursor> {
    let (shards, epochs) = (view.shards(), epochs(view));
    if let Start::After(cursor) = start {
        cursor.check(&epochs.iter().zip(shards.iter().map(|shard| shard.state.last_revision)).collect::<Vec<_>>())?;
    }
    let (mut positions, mut is_time_trimmed) = (Vec::new(), false);
    for shard in shards {
        let (state, log) = (&shard.state, shard.state.feed.log.filter(|_| feed == ChangeFeed::AllVersions));
        let position = match start {
            Start::Now => Ok(state.last_revision),
            Start::Oldest => Ok(oldest(shard, feed)),
            Start::After(cursor) => cursor.position(shard.name().number),
            Start::At(time) => Err(*time),
        };
        positions.push(match (position, log) {
            (Ok(position), _) => position,
            (Err(time), Some(log)) => {
                is_time_trimmed |= log.trimmed > 0 && time <= log.trimmed_time;
                last_before(&*view.snapshot, shard, log.trimmed, time)?
            }
            (Err(time), None) if time <= state.feed.since_time => 0,
            (Err(time), None) => last_before(&*view.snapshot, shard, state.feed.since, time)?,
        });
    }
    let cursor = Cursor::new(epochs.iter().zip(positions));
    check_retained(view, feed, &cursor, is_time_trimmed).map(|()| cursor)
}

fn epochs(view: &View) -> Vec<Epochs> {
    view.parts.iter().map(|part| part.shard.settings.epochs.of_feed()).collect()
}

/// Everything after this can be read.
fn oldest(shard: &Shard, feed: ChangeFeed) -> Revision {
    shard.state.feed.log.filter(|_| feed == ChangeFeed::AllVersions).map_or(0, |log| log.trimmed)
}

fn check_retained(view: &View, feed: ChangeFeed, cursor: &Cursor, has_missed: bool) -> Result<()> {
    let shards = || view.parts.iter().map(|part| &*part.shard);
    if !has_missed && shards().all(|shard| oldest(shard, feed) <= cursor.number_in(shard.name())) {
        return Ok(());
    }
    let oldest = shards().map(|shard| oldest(shard, feed).max(cursor.number_in(shard.name())));
    let oldest = Cursor::new(epochs(view).iter().zip(oldest));
    let message = format!(
        "some changes since then have passed retention, or were made before all versions were kept; \
         resume from the oldest cursor, {oldest}"
    );
    Err(Error::new(Reason::CursorTrimmed, message).with("oldest_cursor", oldest))
}

/// A position from `low` on. The entries between the two were made before `time`, and none after it was.
fn last_before(snapshot: &dyn Snapshot, shard: &Shard, mut low: Revision, time: Timestamp) -> Result<Revision> {
    let mut high = shard.state.last_revision;
    while low < high {
        let middle = low + (high - low) / 2;
        match snapshot.feed(shard, middle + 1..high + 1, 1)?.pop() {
            Some(entry) if entry.time < time => low = entry.number,
            _ => high = middle,
        }
    }
    Ok(low)
}

/// A page while it is being read.
pub struct Page<'a> {
    pub changes: Vec<Change>,
    pub charge: RequestUnits,
    pub cursor: Cursor,
    view: &'a View,
    selection: &'a Selection,
    ticket: &'a Ticket,
    most_count: usize,
    most_bytes: usize,
    bytes: usize,
    scanned: usize,
}

impl<'a> Page<'a> {
    pub fn new(
        view: &'a View,
        selection: &'a Selection,
        ticket: &'a Ticket,
        cursor: Cursor,
        (most_count, most_bytes): (usize, usize),
    ) -> Self {
        let (changes, charge) = Default::default();
        Self { changes, charge, cursor, view, selection, ticket, most_count, most_bytes, bytes: 0, scanned: 0 }
    }

    /// Reads the shards in turn from the `first`. Says whether it stopped short of the end, and whether it left
    /// out a shard that is being filled.
    pub fn fill(&mut self, first: usize) -> Result<(bool, bool)> {
        let (view, Selection { feed, prefix, .. }) = (self.view, self.selection);
        // The other shards do not wake a watch, so they may have been trimmed past its position since its last read.
        let (parts, others) = view.split_by(prefix);
        for ShardView { shard, .. } in others {
            let last = shard.state.last_revision.max(self.cursor.number_in(shard.name()));
            self.cursor.advance(shard.name().number, &shard.settings.epochs.of_feed(), last);
        }
        check_retained(view, *feed, &self.cursor, false)?;
        let mut is_building = false;
        for part in parts.iter().cycle().skip(first % parts.len()).take(parts.len()) {
            let (Shard { settings, state, .. }, after) = (&*part.shard, self.cursor.number_in(part.shard.name()));
            let (shard, epochs) = (settings.name.number, settings.epochs.of_feed());
            if *feed == ChangeFeed::Latest && settings.feed_pass.is_some() && after < state.feed.since {
                is_building = true;
            } else {
                let (entries, reached) = self.choose(part, after)?;
                self.add(part, &epochs, entries)?;
                self.cursor.advance(shard, &epochs, reached);
                if reached < state.last_revision {
                    return Ok((true, is_building));
                }
            }
        }
        Ok((false, is_building))
    }

    /// The entries of one shard that go in the page, and the position after them.
    fn choose(&mut self, part: &ShardView, mut after: Revision) -> Result<(Vec<FeedEntry>, Revision)> {
        let (last, mut chosen, start) = (part.shard.state.last_revision, Vec::new(), after);
        // Each entry that is found costs a lookup, so the first round asks for little more than is likely to fit.
        let items = &part.shard.state.items;
        let typical_bytes = (items.bytes / items.count.max(1)) as usize
            + ENVELOPE_BYTES
            + Cursor::text_bytes(part.shard.settings.schema.shard_count);
        let fitting = self.most_bytes.saturating_sub(self.bytes) / typical_bytes + 1;
        let mut limit = self.most_count.saturating_sub(self.changes.len()).min(fitting) + 1;
        let shortest_jump = if self.view.snapshot.is_remote() { SCAN_ENTRIES } else { SHORTEST_JUMP };
        let mut listed = None;
        while after < last
            && self.changes.len() + chosen.len() < self.most_count
            && (self.scanned < SCAN_ENTRIES || after == start)
        {
            // How many more entries it would look at to fill the page, by what it has found so far.
            let found_count = self.changes.len() + chosen.len();
            let expected = self.scanned.saturating_mul(self.most_count - found_count) / (found_count + 1);
            if listed.is_none() && expected > SCAN_ENTRIES / 4 && last - after > SCAN_ENTRIES as u64 {
                listed = self.list_partition(part)?;
            }
            if let Some(numbers) = &listed {
                let Some(next) = numbers.get(numbers.partition_point(|number| *number <= after)) else {
                    return Ok((chosen, last));
                };
                if next - after > shortest_jump as u64 {
                    // The entry after it tells whether its batch goes on.
                    (after, limit) = (next - 1, 2);
                }
            }
            let mut found = self.view.snapshot.feed(&part.shard, after + 1..last + 1, limit)?;
            self.scanned += found.len();
            // The last batch may go on, so it is left to the next round.
            let unfinished = found.get(limit - 1).map(|entry| entry.batch);
            found.retain(|entry| Some(entry.batch) != unfinished);
            for batch in self.select(part, found)?.chunk_by(|one, other| one.batch == other.batch) {
                let count = self.admit(part, batch, self.changes.len() + chosen.len())?;
                chosen.extend_from_slice(&batch[..count]);
                if let Some(next) = batch.get(count) {
                    return Ok((chosen, next.number - 1));
                }
            }
            (after, limit) = (unfinished.map_or(last, |batch| after.max(batch - 1)), 2 * limit);
        }
        Ok((chosen, after))
    }

    /// The numbers of all the entries that the reader can want, in order, if those are the latest versions of a few items.
    /// It spares a small partition's reader the entries of all the others.
    fn list_partition(&self, part: &ShardView) -> Result<Option<Vec<Revision>>> {
        let Selection { feed, prefix, is_large, .. } = self.selection;
        if *feed != ChangeFeed::Latest || prefix.is_empty() || is_large.load(Relaxed) {
            return Ok(None);
        }
        let headers = self.view.snapshot.scan(&part.shard, prefix, None, SCAN_ENTRIES)?;
        is_large.store(headers.len() == SCAN_ENTRIES, Relaxed);
        let mut numbers = Vec::from_iter(headers.iter().map(|header| header.revision));
        numbers.sort_unstable();
        Ok((numbers.len() < SCAN_ENTRIES).then_some(numbers))
    }

    /// Those that the reader wants. A latest version comes with its item's present header, which a touch that
    /// kept the etag may have changed.
    fn select(&self, part: &ShardView, mut entries: Vec<FeedEntry>) -> Result<Vec<FeedEntry>> {
        entries.retain(|entry| self.selection.passes(entry));
        if self.selection.feed == ChangeFeed::AllVersions || entries.is_empty() {
            return Ok(entries);
        }
        let keys: Vec<ItemKey> = entries.iter().map(|entry| entry.item.key.clone()).collect();
        let latest = |(entry, present): (FeedEntry, Option<Header>)| {
            let item = present.filter(|present| present.revision == entry.number && part.is_live(present))?;
            Some(FeedEntry { item, ..entry })
        };
        Ok(entries.into_iter().zip(self.view.snapshot.headers(&part.shard, &keys)?).filter_map(latest).collect())
    }

    /// How many entries of a batch go in a page that has `count` so far. They are paid for, and have room.
    fn admit(&mut self, part: &ShardView, batch: &[FeedEntry], count: usize) -> Result<usize> {
        let cursor_bytes = Cursor::text_bytes(part.shard.settings.schema.shard_count);
        let (mut fitting, mut bytes, mut cost) = (0, 0, RequestUnits(0.0));
        for FeedEntry { item, .. } in batch {
            if fitting > 0 && bytes + item.reply_bytes() + cursor_bytes > BATCH_BYTES {
                break;
            }
            (fitting, bytes) = (fitting + 1, bytes + item.reply_bytes() + cursor_bytes);
            cost += RequestUnits::read(item.bytes);
        }
        if count > 0 && (count >= self.most_count || self.bytes + bytes > self.most_bytes) {
            return Ok(0);
        }
        match self.ticket.reserve_reply(self.bytes + bytes).and_then(|()| part.spend(cost)) {
            Ok(()) => (self.bytes, self.charge) = (self.bytes + bytes, self.charge + cost),
            Err(refusal) if count == 0 => return Err(refusal),
            Err(_) => return Ok(0),
        }
        Ok(fitting)
    }

    fn add(&mut self, part: &ShardView, epochs: &Epochs, entries: Vec<FeedEntry>) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let headers: Vec<Header> = entries.iter().map(|entry| entry.item.clone()).collect();
        let (settings, bodies) = (&part.shard.settings, self.view.snapshot.feed_bodies(&part.shard, &headers)?);
        for (FeedEntry { number, cause, time, item, deadline, .. }, body) in entries.into_iter().zip(bodies) {
            let (shard, is_damaged) = (settings.name.number, body.is_none());
            let item = match settings.item(item, body.unwrap_or_default()) {
                item if self.selection.feed == ChangeFeed::Latest => item,
                item => Item { deadline, source: None, ..item },
            };
            self.cursor.advance(shard, epochs, number);
            self.changes.push(Change { shard, number, cause, time, item, is_damaged, cursor: self.cursor.clone() });
        }
        Ok(())
    }
}
