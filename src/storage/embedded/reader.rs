//! The embedded backend's typed reads. A reader is also a transaction: the actor gives a shard to one
//! of its threads at a time, so there is nothing to lock.

use std::{
    cell::Cell,
    ops::{Bound, ControlFlow, Range},
    sync::Arc,
};

use bytes::Bytes;
use prost::Message;
use smallvec::SmallVec;

use super::{
    entries,
    layout::{self, Key, PREFIX_BYTES, Table},
    writer::{Published, Writer},
};
use crate::{
    model::{
        Body, Error, Event, FeedEntry, Header, Index, ItemKey, Kind, Lease, Name, Position, Result, Revision, Sequence,
        Shard, ShardName, Timestamp,
    },
    storage::{
        Changes, Direction, Entry, Lock, Snapshot, Transaction,
        records::{EventRecord, FeedEntryRecord, HeaderRecord, LeaseRecord, decode},
    },
};

/// About a millisecond's worth: what one shard's turn may step over in the fast lane, and one seek.
const TOMBSTONES: usize = 16 * 1024;
/// Copying a larger body would hold up the thread that asked for a cached read.
const CACHED_BODY_BYTES: u32 = 64 << 10;
/// Larger bodies are read one at a time. That work is copying and faulting in memory, so a burst of it on many
/// threads would finish no sooner, and would take the cores from every other call.
const LARGE_BODY_BYTES: u32 = 256 << 10;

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
    tombstones: Cell<usize>,
}

impl Reader {
    pub fn new(writer: &Arc<Writer>, effort: Effort) -> Box<Self> {
        Box::new(Self {
            published: writer.published(),
            writer: writer.clone(),
            effort,
            tombstones: Cell::new(usize::MAX),
        })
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
        let (mut found, mut tombstones) = (Vec::new(), self.tombstones.get());
        if limit == 0 || range.is_empty() {
            return Ok(found);
        }
        let gave_up = self.published.view.scan(range, &mut tombstones, &mut |key, value| {
            found.push(convert(key, value)?);
            Ok(if found.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        self.tombstones.set(tombstones);
        if gave_up.is_some() { Err(Error::slow_path()) } else { Ok(found) }
    }

    fn records<R: Message + Default + Into<T>, T>(&self, range: Range<Vec<u8>>, limit: usize) -> Result<Vec<T>> {
        self.collect(range, limit, |_, value| decode::<R>(value).map(Into::into))
    }

    /// One answer for each key that is `prefix` and a number.
    fn get_numbered(&self, prefix: Key, numbers: &[u64]) -> Vec<Result<Option<Bytes>>> {
        match numbers.len() > 1 && self.effort != Effort::Cached {
            true => self.published.view.get_numbered(&prefix.bytes, numbers),
            false => numbers.iter().map(|number| self.get(prefix.clone().number(*number))).collect(),
        }
    }

    fn present<R: Message + Default + Into<T>, T>(&self, prefix: Key, numbers: &[u64]) -> Result<Vec<T>> {
        let values = self.get_numbered(prefix, numbers).into_iter().filter_map(Result::transpose);
        values.map(|value| decode::<R>(&value?).map(Into::into)).collect()
    }

    fn read_bodies(&self, shard: &Shard, headers: &[&Header]) -> Result<Vec<Option<Body>>> {
        let largest = headers.iter().map(|header| header.bytes).max().unwrap_or(0);
        if self.effort == Effort::Cached && largest > CACHED_BODY_BYTES {
            return Err(Error::slow_path());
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

impl Transaction for Reader {
    fn lock(&mut self, name: &ShardName, _creating: bool) -> Result<Lock> {
        if self.effort == Effort::FewTombstones {
            self.tombstones.set(TOMBSTONES);
        }
        Ok(self.shard(name)?.map_or(Lock::Absent, Lock::Held))
    }

    fn commit(self: Box<Self>, changes: Vec<Changes>) -> Result<()> {
        self.writer.commit(&self.published, &changes)
    }
}

impl Snapshot for Reader {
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
        let header = |key: &ItemKey| {
            let value = self.get(layout::item(shard.id(), key))?;
            value.map(|value| Ok(decode::<HeaderRecord>(&value)?.with_key(key.clone()))).transpose()
        };
        keys.iter().map(header).collect()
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

    fn entries(&self, shard: &Shard, range: Range<&[u8]>, direction: Direction, limit: usize) -> Result<Vec<Entry>> {
        let mut tombstones = self.tombstones.get();
        let found = entries::read(&*self.published.view, shard.id(), (range, direction), limit, &mut tombstones);
        self.tombstones.set(tombstones);
        found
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
        self.records::<HeaderRecord, _>(layout::index(shard.id(), index).between(from, until), limit)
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
        if range.is_empty() { Ok(0) } else { self.published.view.count_keys(range) }
    }

    fn events(&self, shard: &Shard, after: Sequence, limit: usize) -> Result<Vec<Event>> {
        self.records::<EventRecord, _>(Table::Events.of(shard.id()).range_from(after + 1), limit)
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
