//! The embedded backend's typed reads. A reader is also a transaction: the actor gives a shard to one
//! of its threads at a time, so there is nothing to lock.

use std::{
    ops::{Bound, ControlFlow, Range},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use prost::Message;
use smallvec::SmallVec;

use super::{
    engine::View,
    entries,
    layout::{self, Key, PREFIX_BYTES, Table},
    writer::{Published, Writer},
};
use crate::{
    model::{
        Body, Error, Event, FeedEntry, Header, Index, ItemKey, Kind, Lease, Name, Position, Result, Revision, Sequence,
        Shard, ShardName, Timestamp,
    },
    parallel,
    storage::{
        Changes, Direction, Entry, EntryRange, Lock, Snapshot, Transaction,
        records::{EventRecord, FeedEntryRecord, HeaderRecord, LeaseRecord, decode},
    },
};

/// About a millisecond's worth: what one shard's turn may step over in the fast lane, and one seek.
const TOMBSTONES: usize = 16 * 1024;
/// More would hold up the thread that asked for a cached read: in all of a reader's calls, the bodies, the
/// tombstones, and the keys and entries. A scan counts as several more of those.
const CACHED_BODY_BYTES: usize = 64 << 10;
const CACHED_TOMBSTONES: usize = 256;
const CACHED_ENTRIES: usize = 96;
const ENTRIES_PER_SCAN: usize = 4;
/// Larger bodies are read one at a time. That work is copying and faulting in memory, so a burst of it on many
/// threads would finish no sooner, and would take the cores from every other call.
const LARGE_BODY_BYTES: u32 = 256 << 10;
/// A scan that finds more than a few entries is likely to reach its limit, and makes room for that.
const FEW_ENTRIES: usize = 32;
const MOST_RESERVED_ENTRIES: usize = 4096;
/// A read of many keys is shared with other threads in parts of this length. Consecutive numbers are found by a scan,
/// which is quicker, so their parts are longer.
const KEYS_PER_PART: usize = 64;
const CONSECUTIVE_KEYS_PER_PART: usize = 512;

/// What a reader may do before it fails with `Error::slow_path`.
#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    Cached,
    FewTombstones,
    Any,
}

pub struct Reader {
    published: Arc<Published>,
    writer: Arc<Writer>,
    effort: Effort,
    tombstones: AtomicUsize,
    /// How many more entries it may read.
    room: AtomicUsize,
    body_room: AtomicUsize,
}

impl Reader {
    pub fn new(writer: &Arc<Writer>, effort: Effort) -> Box<Self> {
        Self::of(writer.published(), writer, effort)
    }

    fn of(published: Arc<Published>, writer: &Arc<Writer>, effort: Effort) -> Box<Self> {
        let limits = match effort {
            Effort::Cached => [CACHED_TOMBSTONES, CACHED_ENTRIES, CACHED_BODY_BYTES],
            Effort::FewTombstones | Effort::Any => [usize::MAX; 3],
        };
        let [tombstones, room, body_room] = limits.map(AtomicUsize::new);
        Box::new(Self { published, writer: writer.clone(), effort, tombstones, room, body_room })
    }

    /// Runs a scan for up to `limit` entries within this reader's effort. It is given a view, its limit and its tombstones.
    fn bounded<T>(
        &self,
        limit: usize,
        scan: impl FnOnce(&dyn View, usize, &mut usize) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let (view, mut tombstones) = (&*self.published.view, self.tombstones.load(Relaxed));
        take(&self.room, ENTRIES_PER_SCAN)?;
        let cached = (self.effort == Effort::Cached).then(|| view.without_waiting()).flatten();
        let found = scan(cached.as_deref().unwrap_or(view), limit.min(self.room.load(Relaxed) + 1), &mut tombstones);
        self.tombstones.store(tombstones, Relaxed);
        found.and_then(|found| take(&self.room, found.len()).map(|()| found))
    }

    fn get(&self, key: Key) -> Result<Option<Bytes>> {
        match self.effort {
            Effort::Cached => self.published.view.get_cached(&key.bytes).map(Some).ok_or_else(Error::slow_path),
            Effort::FewTombstones | Effort::Any => self.published.view.get(&key.bytes),
        }
    }

    /// Converts the first `limit` entries of a range.
    fn collect<T>(
        &self,
        range: Range<Vec<u8>>,
        limit: usize,
        convert: impl Fn(&[u8], &[u8]) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut found = Vec::new();
        if limit == 0 || range.is_empty() {
            return Ok(found);
        }
        self.bounded(limit, |view, limit, tombstones| {
            let gave_up = view.scan(range, tombstones, &mut |key, value| {
                if found.len() == FEW_ENTRIES {
                    found.reserve(limit.min(MOST_RESERVED_ENTRIES).saturating_sub(FEW_ENTRIES));
                }
                found.push(convert(key, value)?);
                Ok(if found.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
            })?;
            if gave_up.is_some() { Err(Error::slow_path()) } else { Ok(found) }
        })
    }

    fn records<R: Message + Default + Into<T>, T>(&self, range: Range<Vec<u8>>, limit: usize) -> Result<Vec<T>> {
        self.collect(range, limit, |_, value| decode::<R>(value).map(Into::into))
    }

    fn reads_one_by_one(&self, key_count: usize) -> bool {
        key_count < 2 || self.effort == Effort::Cached
    }

    /// One answer for each key that is `prefix` and a number.
    fn get_numbered(&self, prefix: Key, numbers: &[u64]) -> Vec<Result<Option<Bytes>>> {
        if self.reads_one_by_one(numbers.len()) {
            return numbers.iter().map(|number| self.get(prefix.clone().number(*number))).collect();
        }
        let (view, are_consecutive) =
            (&self.published.view, numbers[0].abs_diff(numbers[numbers.len() - 1]) < 2 * numbers.len() as u64);
        let part_length = if are_consecutive { CONSECUTIVE_KEYS_PER_PART } else { KEYS_PER_PART };
        parallel::map_parts(numbers, part_length, |numbers| view.get_numbered(&prefix.bytes, numbers))
    }

    fn present<R: Message + Default + Into<T>, T>(&self, prefix: Key, numbers: &[u64]) -> Result<Vec<T>> {
        let values = self.get_numbered(prefix, numbers).into_iter().filter_map(Result::transpose);
        values.map(|value| decode::<R>(&value?).map(Into::into)).collect()
    }

    fn read_bodies(&self, shard: &Shard, headers: &[&Header]) -> Result<Vec<Option<Body>>> {
        let largest = headers.iter().map(|header| header.bytes).max().unwrap_or(0);
        if self.effort == Effort::Cached {
            take(&self.body_room, headers.iter().map(|header| header.bytes as usize).sum())?;
        }
        let _turn = (self.effort == Effort::Any && largest > LARGE_BODY_BYTES).then(|| self.writer.large_read.lock());
        let revisions: SmallVec<[_; 1]> = headers.iter().map(|header| header.body_revision).collect();
        let body = |(value, header): (Result<Option<Bytes>>, &&Header)| match value {
            Ok(body) => Ok(body.and_then(|body| Body(body).of_length(header.bytes))),
            Err(error) if error.kind() == Kind::DataLoss => {
                tracing::warn!(container = ?&*shard.name().container, %error, "an item's body cannot be read");
                Ok(None)
            }
            Err(error) => Err(error),
        };
        self.get_numbered(Table::Bodies.of(shard.id()), &revisions).into_iter().zip(headers).map(body).collect()
    }
}

fn take(room: &AtomicUsize, amount: usize) -> Result<()> {
    room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(amount)).map(drop).map_err(|_| Error::slow_path())
}

impl Transaction for Reader {
    fn lock(&mut self, name: &ShardName, _creating: bool) -> Result<Lock> {
        if self.effort == Effort::FewTombstones {
            self.tombstones.store(TOMBSTONES, Relaxed);
        }
        Ok(self.shard(name)?.map_or(Lock::Absent, Lock::Held))
    }

    fn commit(self: Box<Self>, changes: Vec<Changes>) -> Result<()> {
        self.writer.commit(&self.published, &changes, None)
    }

    fn commit_overlapping(
        self: Box<Self>,
        changes: Vec<Changes>,
        meanwhile: &mut dyn FnMut(Box<dyn Transaction>),
    ) -> Result<()> {
        let mut begin = |next| meanwhile(Self::of(Arc::new(next), &self.writer, self.effort));
        self.writer.commit(&self.published, &changes, Some(&mut begin))
    }
}

impl Snapshot for Reader {
    fn share(&self) -> Option<Box<dyn Snapshot + Sync>> {
        (self.effort != Effort::Cached).then(|| Self::of(self.published.clone(), &self.writer, self.effort) as _)
    }

    fn shard(&self, name: &ShardName) -> Result<Option<Arc<Shard>>> {
        Ok(self.published.shards.get(name).cloned())
    }

    fn shards_of(&self, container: &Name) -> Result<Vec<Arc<Shard>>> {
        let range = container.shard(0)..=container.shard(u8::MAX);
        Ok(self.published.shards.range(range).map(|(_, shard)| shard.clone()).collect())
    }

    fn first_shards(&self, after: Option<&Name>, limit: usize) -> Result<Vec<Arc<Shard>>> {
        let range = (after.map_or(Bound::Unbounded, |name| Bound::Excluded(name.shard(0))), Bound::Unbounded);
        let firsts = self.published.shards.range(range).filter(|(name, _)| name.number == 0);
        Ok(firsts.take(limit).map(|(_, shard)| shard.clone()).collect())
    }

    fn all_shards(&self) -> Result<Vec<Arc<Shard>>> {
        Ok(self.published.shards.values().cloned().collect())
    }

    fn is_disk_full(&self) -> bool {
        self.writer.engine.is_full()
    }

    fn headers(&self, shard: &Shard, keys: &[ItemKey]) -> Result<Vec<Option<Header>>> {
        let stored_key = |key: &ItemKey| layout::item(shard.id(), key);
        let header = |(value, key): (Result<Option<Bytes>>, &ItemKey)| {
            value?.map(|value| Ok(decode::<HeaderRecord>(&value)?.with_key(key.clone()))).transpose()
        };
        take(&self.room, keys.len())?;
        if self.reads_one_by_one(keys.len()) {
            return keys.iter().map(|key| header((self.get(stored_key(key)), key))).collect();
        }
        let view = &self.published.view;
        let read = |keys: &[ItemKey]| {
            let stored_keys: Vec<_> = keys.iter().map(|key| stored_key(key).bytes).collect();
            view.get_many(&stored_keys).into_iter().zip(keys).map(header).collect()
        };
        parallel::map_parts(keys, KEYS_PER_PART, read).into_iter().collect()
    }

    fn scan(&self, shard: &Shard, prefix: &[u8], after: Option<&ItemKey>, limit: usize) -> Result<Vec<Header>> {
        let mut range = Table::Items.of(shard.id()).push(prefix).range();
        if let Some(after) = after {
            range.start = range.start.max(layout::item(shard.id(), after).push(&[0]).into_vec());
        }
        self.collect(range, limit, |key, value| {
            Ok(decode::<HeaderRecord>(value)?.with_key(ItemKey::from_bytes(&key[PREFIX_BYTES..])))
        })
    }

    fn entries(&self, ranges: &[EntryRange], direction: Direction, limit: usize) -> Result<Vec<Vec<Entry>>> {
        let read = |(shard, range): &EntryRange| {
            self.bounded(limit, |view, limit, tombstones| {
                entries::read(view, shard.id(), (range.clone(), direction), limit, tombstones)
            })
        };
        ranges.iter().map(read).collect()
    }

    fn bodies(&self, shard: &Shard, headers: &[Header]) -> Result<Vec<Option<Body>>> {
        self.read_bodies(shard, &headers.iter().collect::<SmallVec<[_; 1]>>())
    }

    fn index(
        &self,
        shard: &Shard,
        index: Index,
        from: Position,
        until: Timestamp,
        limit: usize,
    ) -> Result<Vec<Header>> {
        self.collect(layout::index(shard.id(), index).between(from, until), limit, |_, value| HeaderRecord::read(value))
    }

    fn seek(&self, shard: &Shard, index: Index, from: Position, until: Timestamp) -> Result<Position> {
        let (range, mut first) = (layout::index(shard.id(), index).between(from, until), None);
        if !range.is_empty() {
            let reached = self.published.view.scan(range, &mut { TOMBSTONES }, &mut |key, _| {
                first = layout::position_in(key);
                Ok(ControlFlow::Break(()))
            })?;
            first = first.or_else(|| layout::position_in(&reached?));
        }
        Ok(first.unwrap_or(Position::after(until)))
    }

    fn count(&self, shard: &Shard, index: Index, from: Position, until: Timestamp) -> Result<u64> {
        let range = layout::index(shard.id(), index).between(from, until);
        match self.effort {
            _ if range.is_empty() => Ok(0),
            Effort::Cached => Err(Error::slow_path()),
            Effort::FewTombstones | Effort::Any => self.published.view.count_keys(range),
        }
    }

    fn events(&self, shard: &Shard, after: Sequence, limit: usize) -> Result<Vec<Event>> {
        match self.effort {
            Effort::Cached => {
                self.events_at(shard, &(after + 1..=shard.state.log.last).take(limit).collect::<Vec<_>>())
            }
            _ => self.records::<EventRecord, _>(Table::Events.of(shard.id()).range_from(after + 1), limit),
        }
    }

    fn events_at(&self, shard: &Shard, sequences: &[Sequence]) -> Result<Vec<Event>> {
        self.present::<EventRecord, _>(Table::Events.of(shard.id()), sequences)
    }

    fn event_bodies(&self, shard: &Shard, events: &[Event]) -> Result<Vec<Option<Body>>> {
        let headers: Vec<&Header> = events.iter().filter(|event| event.has_body).map(|event| &event.item).collect();
        let mut bodies = self.read_bodies(shard, &headers)?.into_iter();
        Ok(events.iter().map(|event| if event.has_body { bodies.next()? } else { Some(Body::default()) }).collect())
    }

    fn feed(&self, shard: &Shard, numbers: Range<Revision>, limit: usize) -> Result<Vec<FeedEntry>> {
        let [start, end] =
            [numbers.start, numbers.end].map(|bound| Table::Feed.of(shard.id()).number(bound).into_vec());
        self.collect(start..end, limit, |_, value| decode::<FeedEntryRecord>(value)?.try_into())
    }

    fn leases(&self, shard: &Shard, subscription: u64, from: Sequence, limit: usize) -> Result<Vec<Lease>> {
        self.records::<LeaseRecord, _>(layout::leases(shard.id(), subscription).range_from(from), limit)
    }

    fn leases_at(&self, shard: &Shard, subscription: u64, sequences: &[Sequence]) -> Result<Vec<Lease>> {
        self.present::<LeaseRecord, _>(layout::leases(shard.id(), subscription), sequences)
    }

    fn returning(
        &self,
        shard: &Shard,
        subscription: u64,
        from: Position,
        until: Timestamp,
        limit: usize,
    ) -> Result<Vec<Lease>> {
        self.records::<LeaseRecord, _>(layout::returns(shard.id(), subscription).between(from, until), limit)
    }
}
