//! A shard's state: its time floor, and the counters that commits move.

use super::{Budget, Event, Feed, Header, Index, Position, Postdating, Revision, Sequence, Throughput, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct State {
    /// The time floor. What had expired by then is expired for good, whatever the clock does later.
    pub floor: Timestamp,
    /// When the last durable commit was made. Only a restore sets it apart from the floor.
    pub commit_time: Timestamp,
    pub last_revision: Revision,
    pub items: Items,
    pub log: Log,
    pub budget: Budget,
    /// Its lower half changes whenever a waiting subscriber should look again, and its upper half whenever a
    /// reader of the change feed should. So writes do not wake those who wait for expirations.
    pub signal: u64,
    pub postdating: Option<Postdating>,
    pub feed: Feed,
}

impl State {
    pub const SUBSCRIBER_BITS: u64 = (1 << 32) - 1;

    pub fn new(signal: u64, now: Timestamp) -> Self {
        Self {
            floor: now,
            commit_time: now,
            last_revision: 0,
            items: Items {
                count: 0,
                bytes: 0,
                index_counts: [0; 3],
                heads: [Position::END; 3],
                backdated: [Position::END; 3],
            },
            log: Log {
                last: 0,
                last_time: now,
                trimmed: 0,
                trimmed_time: Timestamp(0),
                retained_since: now,
                deleted: 0,
                stored_count: 0,
                stored_bytes: 0,
            },
            budget: Budget::new(Throughput::default(), now),
            signal,
            postdating: None,
            feed: Feed::OFF,
        }
    }

    pub fn next_revision(&mut self) -> Revision {
        self.last_revision += 1;
        self.last_revision
    }

    pub fn wake_subscribers(&mut self) {
        self.signal = self.signal.wrapping_add(1);
    }

    pub fn wake_feed_readers(&mut self) {
        self.signal = self.signal.wrapping_add(Self::SUBSCRIBER_BITS + 1);
    }
}

/// The stored items, expired or not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Items {
    pub count: u64,
    pub bytes: u64,
    pub index_counts: [u64; 3],
    /// Where the purge goes on in each expiry index, past the tombstones. Only `backdated` items lie before.
    pub heads: [Position; 3],
    /// The first position of the live items that were dated among those that expired under an earlier
    /// default. The purge steps over them, and comes back here once it has finished with that default.
    pub backdated: [Position; 3],
}

impl Items {
    /// It only counts. `Shard::add_item` also moves the heads.
    pub fn add(&mut self, header: &Header) {
        self.count += 1;
        self.bytes += u64::from(header.bytes);
        header.positions().for_each(|(index, _)| self.index_counts[index as usize] += 1);
    }

    pub fn remove(&mut self, header: &Header) {
        self.count -= 1;
        self.bytes -= u64::from(header.bytes);
        for (index, _) in header.positions() {
            self.index_counts[index as usize] -= 1;
            if self.index_counts[index as usize] == 0 {
                (self.heads[index as usize], self.backdated[index as usize]) = (Position::END, Position::END);
            }
        }
    }

    /// The index has no entry before this.
    pub fn first(&self, index: Index) -> Position {
        self.heads[index as usize].min(self.backdated[index as usize])
    }

    /// Whether an index's entries are expired exactly if they are within its horizon, and no item has
    /// two. Items can then be counted without being read.
    pub fn is_countable(&self) -> bool {
        self.index_counts[Index::Absolute as usize] == 0 && self.backdated == [Position::END; 3]
    }
}

/// Where the log of expirations stands. `deleted <= trimmed <= last`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Log {
    pub last: Sequence,
    pub last_time: Timestamp,
    /// Events up to here are past retention, and cannot be watched.
    pub trimmed: Sequence,
    /// None of them was recorded after this.
    pub trimmed_time: Timestamp,
    /// No event after `trimmed` was recorded before this.
    pub retained_since: Timestamp,
    /// Events up to here have been deleted, except those with a lease on them.
    pub deleted: Sequence,
    pub stored_count: u64,
    pub stored_bytes: u64,
}

impl Log {
    pub fn add(&mut self, event: &Event) {
        self.stored_count += 1;
        self.stored_bytes += u64::from(event.body_bytes());
    }

    pub fn remove(&mut self, event: &Event) {
        self.stored_count -= 1;
        self.stored_bytes -= u64::from(event.body_bytes());
    }
}
