//! What every backend offers.

use std::{ops::Range, sync::Arc, time::Duration};

use super::changes::Changes;
use crate::model::{
    Body, Error, Event, FeedEntry, Header, Index, ItemKey, Lease, Name, Position, Result, Revision, Sequence, Shard,
    ShardName, Timestamp,
};

pub trait Storage: Send + Sync {
    fn traits(&self) -> Traits;

    /// The whole store as of its last durable commit.
    fn snapshot(&self) -> Result<Box<dyn Snapshot>>;

    /// On storage that spans servers, a snapshot is of one instant only within each shard. In this one, all that
    /// `shards_of` or `all_shards` gives is of one instant, for which they hold up commits for a moment.
    fn aligned_snapshot(&self) -> Result<Box<dyn Snapshot>> {
        self.snapshot()
    }

    /// A snapshot whose reads of items, indexes and events never wait. A point read that the caches cannot answer fails
    /// with `Error::slow_path`, as does any that is large. Such a scan fails with an error of any kind.
    fn cached_snapshot(&self) -> Option<Box<dyn Snapshot>> {
        None
    }

    fn begin(&self, lane: Lane) -> Result<Box<dyn Transaction>>;

    /// Whether a failed write has ended all commits until a restart.
    fn has_failed(&self) -> bool {
        false
    }

    /// Does a little upkeep and reports whether commits can succeed. Called a few times a second.
    fn tend(&self) -> Result<()>;

    /// Why some shards cannot be reached while others can, as the last call of [`Self::overdue`] found.
    fn partial_outage(&self) -> Option<Error> {
        None
    }

    /// False for the shards that a partial outage has taken.
    fn can_reach(&self, _name: &ShardName) -> bool {
        true
    }

    /// Gives back the space of deleted data. It may take long, and is called again when it returns.
    fn reclaim(&self) -> Result<()> {
        Ok(())
    }

    fn disk_bytes(&self) -> Result<u64>;

    /// It never waits for I/O.
    fn engine_statistics(&self) -> Option<EngineStatistics> {
        None
    }

    /// The shards whose wake time is before `time`: the node that last wrote them may be gone.
    fn overdue(&self, _time: Timestamp) -> Result<Vec<ShardName>> {
        Ok(Vec::new())
    }

    /// Each shard's `State::signal`, if the shard exists, to notice other nodes' commits.
    fn signals(&self, names: &[ShardName]) -> Result<Vec<Option<u64>>> {
        let snapshot = self.snapshot()?;
        names.iter().map(|name| Ok(snapshot.shard(name)?.map(|shard| shard.state.signal))).collect()
    }

    /// The signals that have changed within `age`, and perhaps some others, unless there are more than `most`
    /// or a partial outage. It misses shards that were deleted, and a change counts from a moment before its commit.
    fn recent_signals(&self, _age: Duration, _most: usize) -> Result<Option<Vec<(ShardName, u64)>>> {
        Ok(None)
    }

    /// Saves what was not durable. It is a commit, so only the writer may call it, after its last.
    fn close(&self) -> Result<()> {
        Ok(())
    }
}

/// How a backend wants to be driven.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// How many transactions of the fast lane may be open at once, on different shards.
    pub writers: usize,
    pub shards_per_transaction: usize,
    /// Whether other nodes write to it too.
    pub shared: bool,
    /// Whether a read can wait for I/O, and so needs a thread of its own.
    pub blocks: bool,
}

/// The embedded engine's counts since it was opened, and then its present state.
#[derive(Clone, Copy, Debug, Default)]
pub struct EngineStatistics {
    pub flush_count: u64,
    pub compaction_count: u64,
    pub collection_count: u64,
    /// Bytes written by commits, flushes, compactions, and the relocation of values.
    pub wal_bytes: u64,
    pub flush_bytes: u64,
    pub compaction_bytes: u64,
    pub relocation_bytes: u64,
    /// Commits that waited for background work, and their total wait.
    pub stall_count: u64,
    pub stall_time: Duration,

    pub run_count: u64,
    /// What the files hold beyond the estimate of the live data.
    pub garbage_bytes: u64,
    /// The memtables and the block cache.
    pub memory_bytes: u64,
    /// No dead data in any file is older than this.
    pub unerased_age: Duration,
    pub is_full: bool,
}

/// Whether other shards wait for a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// They do, so a scan that meets many tombstones fails with `Error::slow_path`.
    Fast,
    Slow,
}

/// An item's entry in a secondary index. Entries are in order of their value and then the [rank](Snapshot::rank)
/// of their key, as one string of bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub value: Vec<u8>,
    pub key: ItemKey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forwards,
    Backwards,
}

/// An item that is about to be read.
pub struct Wanted {
    pub shard: ShardName,
    pub key: ItemKey,
    pub with_body: bool,
}

/// A range of one shard's secondary indexes.
pub type EntryRange<'a> = (&'a Shard, Range<&'a [u8]>);

/// An unchanging view. Its methods take a shard that came from the same view.
pub trait Snapshot: Send {
    /// Whether each read is a round trip to a database, which also has to copy a body to keep it when its item ends.
    fn is_remote(&self) -> bool {
        false
    }

    /// Lets remote storage fetch items along with its next read of a shard or of headers, or with its next lock. It
    /// changes no answer.
    fn read_ahead(&self, _wanted: Vec<Wanted>) {}

    /// The same view for other threads, if reading it needs no connection.
    fn share(&self) -> Option<Box<dyn Snapshot + Sync>> {
        None
    }

    fn shard(&self, name: &ShardName) -> Result<Option<Arc<Shard>>>;

    /// All the shards of one container, in order. This and `all_shards` may move the view to a later moment, so
    /// the shards that it gave before are then void.
    fn shards_of(&self, container: &Name) -> Result<Vec<Arc<Shard>>>;

    /// The first shard of each container, in order of the bytes of their names.
    fn first_shards(&self, after: Option<&Name>, limit: usize) -> Result<Vec<Arc<Shard>>>;

    /// In order of their names.
    fn all_shards(&self) -> Result<Vec<Arc<Shard>>>;

    /// Whether the space that is left must be kept for writes that add no data.
    fn is_disk_full(&self) -> bool {
        false
    }

    /// One answer for each key.
    fn headers(&self, shard: &Shard, keys: &[ItemKey]) -> Result<Vec<Option<Header>>>;

    /// The items whose keys start with `prefix`, which is empty or [`crate::model::Schema::prefix`]. Their
    /// order is the backend's own, which is fixed and keeps each partition together.
    fn scan(&self, shard: &Shard, prefix: &[u8], after: Option<&ItemKey>, limit: usize) -> Result<Vec<Header>>;

    /// Bytes that sort as [`Self::scan`] orders this key, or this prefix.
    fn rank(&self, key: &ItemKey) -> ItemKey {
        key.clone()
    }

    /// The first or the last entries of each range, in the order of `direction`. It takes one round trip.
    fn entries(&self, ranges: &[EntryRange], direction: Direction, limit: usize) -> Result<Vec<Vec<Entry>>>;

    /// One answer for each header: `None` if its body is damaged, which must not cost the others.
    fn bodies(&self, shard: &Shard, headers: &[Header]) -> Result<Vec<Option<Body>>>;

    /// The items of an index, in order, between two bounds that are both included.
    fn index(&self, shard: &Shard, index: Index, from: Position, until: Timestamp, limit: usize)
    -> Result<Vec<Header>>;

    /// A position from `from` on before which the index has no entry. It is the first entry's, unless
    /// that is later than `until`, or lies behind so many tombstones that the search stopped short.
    fn seek(&self, shard: &Shard, index: Index, from: Position, until: Timestamp) -> Result<Position> {
        let first = self.index(shard, index, from, until, 1)?.first().and_then(|first| first.position_in(index));
        Ok(first.unwrap_or(Position::after(until)))
    }

    fn count(&self, shard: &Shard, index: Index, from: Position, until: Timestamp) -> Result<u64>;

    /// Stored events in order.
    fn events(&self, shard: &Shard, after: Sequence, limit: usize) -> Result<Vec<Event>>;

    /// Those of the events that are stored, in the order asked for.
    fn events_at(&self, shard: &Shard, sequences: &[Sequence]) -> Result<Vec<Event>>;

    /// The same for events. A key-only event has an empty body.
    fn event_bodies(&self, shard: &Shard, events: &[Event]) -> Result<Vec<Option<Body>>>;

    /// The first entries of the change feed that have these numbers.
    fn feed(&self, shard: &Shard, numbers: Range<Revision>, limit: usize) -> Result<Vec<FeedEntry>>;

    /// As [`Self::bodies`], for versions that may have ended, if the feed's log keeps them.
    fn feed_bodies(&self, shard: &Shard, headers: &[Header]) -> Result<Vec<Option<Body>>> {
        self.bodies(shard, headers)
    }

    /// A subscription's leases by sequence, or with the id of its dead letters, those.
    fn leases(&self, shard: &Shard, subscription: u64, from: Sequence, limit: usize) -> Result<Vec<Lease>>;

    /// For each subscription that is given with a sequence, the sequence of its first lease from there on.
    fn first_leases(&self, shard: &Shard, wanted: &[(u64, Sequence)]) -> Result<Vec<Option<Sequence>>> {
        wanted
            .iter()
            .map(|(id, from)| Ok(self.leases(shard, *id, *from, 1)?.pop().map(|lease| lease.sequence)))
            .collect()
    }

    /// Those of the leases that exist, in the order asked for.
    fn leases_at(&self, shard: &Shard, subscription: u64, sequences: &[Sequence]) -> Result<Vec<Lease>>;

    /// A subscription's leases by return time, between two bounds that are both included.
    fn returning(
        &self,
        shard: &Shard,
        subscription: u64,
        from: Position,
        until: Timestamp,
        limit: usize,
    ) -> Result<Vec<Lease>>;
}

/// Reads the latest state of the shards that it has locked. Dropping it changes nothing.
pub trait Transaction: Snapshot {
    /// Keeps other nodes from changing a shard, or with `creating` from creating it.
    fn lock(&mut self, name: &ShardName, creating: bool) -> Result<Lock>;

    /// Locks those of the shards that exist and are free, without waiting, and says which ones it now holds.
    /// `lock` then returns them at once.
    fn lock_free(&mut self, names: &[ShardName]) -> Result<Vec<bool>> {
        names.iter().map(|name| Ok(matches!(self.lock(name, false)?, Lock::Held(_)))).collect()
    }

    /// Applies all the changes atomically, and returns once they are durable. After an error of
    /// the kind `Uncertain` they may have been applied; after any other, they were not.
    fn commit(self: Box<Self>, changes: Vec<Changes>) -> Result<()>;

    /// The same. While it waits for the disk, it may call `meanwhile` with a transaction that shows the changes
    /// already. That one may be committed only after this has succeeded. If this fails instead, storage accepts
    /// no more writes.
    fn commit_overlapping(
        self: Box<Self>,
        changes: Vec<Changes>,
        _meanwhile: &mut dyn FnMut(Box<dyn Transaction>),
    ) -> Result<()> {
        self.commit(changes)
    }
}

pub enum Lock {
    Held(Arc<Shard>),
    Absent,
    /// Another node has held it for a while. Try again later.
    Busy,
}
