//! A shard's state: its time floor, and the counters that commits move.

use super::{Budget, Event, Header, Position, Postdating, Revision, Sequence, Throughput, Timestamp};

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
    /// Changes whenever a waiting subscriber should look again.
    pub signal: u64,
    pub postdating: Option<Postdating>,
}

impl State {
    pub fn new(signal: u64, now: Timestamp) -> Self {
        Self {
            floor: now,
            commit_time: now,
            last_revision: 0,
            items: Items { count: 0, bytes: 0, index_counts: [0; 2], heads: [Position::END; 2] },
            log: Log {
                last: 0,
                last_time: now,
                trimmed: 0,
                retained_since: now,
                deleted: 0,
                stored_count: 0,
                stored_bytes: 0,
            },
            budget: Budget::new(Throughput::default(), now),
            signal,
            postdating: None,
        }
    }

    pub fn next_revision(&mut self) -> Revision {
        self.last_revision += 1;
        self.last_revision
    }

    pub fn wake_subscribers(&mut self) {
        self.signal = self.signal.wrapping_add(1);
    }
}

/// The stored items, expired or not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Items {
    pub count: u64,
    pub bytes: u64,
    pub index_counts: [u64; 2],
    /// Each expiry index has no entry before its head. Scans start here, past the tombstones.
    pub heads: [Position; 2],
}

impl Items {
    pub fn add(&mut self, header: &Header) {
        self.count += 1;
        self.bytes += u64::from(header.bytes);
        if let Some((index, position)) = header.position() {
            self.index_counts[index as usize] += 1;
            self.heads[index as usize] = self.heads[index as usize].min(position);
        }
    }

    pub fn remove(&mut self, header: &Header) {
        self.count -= 1;
        self.bytes -= u64::from(header.bytes);
        if let Some((index, _)) = header.position() {
            self.index_counts[index as usize] -= 1;
            if self.index_counts[index as usize] == 0 {
                self.heads[index as usize] = Position::END;
            }
        }
    }
}

/// Where the log of expirations stands. `deleted <= trimmed <= last`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Log {
    pub last: Sequence,
    pub last_time: Timestamp,
    /// Events up to here are past retention, and cannot be watched.
    pub trimmed: Sequence,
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
