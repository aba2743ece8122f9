//! A durable queue over a container's log.
//!
//! Its backlog has two parts: the log after `delivered`, which costs nothing to keep, and one
//! [`Lease`] for each expiration that was handed out and not yet acknowledged.

use std::time::Duration;

use super::{Log, Name, Position, Sequence, Timestamp};

#[derive(Clone, Debug, PartialEq)]
pub struct Subscription {
    pub id: u64,
    pub name: Name,
    pub create_time: Timestamp,
    pub max_backlog_age: Option<Duration>,
    /// Nothing after this has been handed out or dropped.
    pub delivered: Sequence,
    pub lease_count: u64,
    /// No lease returns before this.
    pub lease_head: Position,
    /// No lease is on an earlier expiration.
    pub first_lease: Sequence,
    /// Nothing in the backlog was recorded before this.
    pub backlog_since: Timestamp,
    pub dropped_count: u64,
    /// Gone for callers. It stays until its leases have been cleared away, a slice at a time.
    pub deleted: bool,
}

impl Subscription {
    pub fn backlog_count(&self, log: &Log) -> u64 {
        self.lease_count + (log.last - self.delivered)
    }

    /// The earliest that a pull could find something, unless more is logged or handed back.
    pub fn ready_time(&self, log: &Log) -> Timestamp {
        if self.delivered < log.last { Timestamp(0) } else { self.lease_head.time }
    }
}

/// An expiration that has been handed out, and is not yet acknowledged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lease {
    pub sequence: Sequence,
    pub attempt: u64,
    /// When it may be handed out again.
    pub return_time: Timestamp,
}

impl Lease {
    const FIRST_BACKOFF: Duration = Duration::from_secs(1);
    const LONGEST_BACKOFF: Duration = Duration::from_secs(10 * 60);

    /// A lease from `now`. However short it is, an expiration that has failed before backs off.
    pub fn new(sequence: Sequence, attempt: u64, now: Timestamp, length: Duration) -> Self {
        let backoff = attempt.checked_sub(2).map_or(Duration::ZERO, |doublings| {
            (Self::FIRST_BACKOFF * (1 << doublings.min(16))).min(Self::LONGEST_BACKOFF)
        });
        Self { sequence, attempt, return_time: now + length.max(backoff) }
    }

    pub fn position(&self) -> Position {
        Position { time: self.return_time, number: self.sequence }
    }
}
