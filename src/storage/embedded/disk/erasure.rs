//! Decides when an erasure is due. An erasure is a garbage collection that leaves no dead byte in any file.
//!
//! Any commit may kill something, so the age of the oldest unerased data is taken to be the age of the
//! oldest commit that no erasure has covered.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// It is kept in the manifest, so that a restart does not begin the count again.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ErasureMark {
    /// All that was killed by commits before this position of the WAL has been erased.
    pub position: u64,
    /// No later commit was made before this time, which counts from the Unix epoch.
    pub time: Duration,
}

pub struct Erasure {
    within: Duration,
    pub mark: ErasureMark,
    /// The age of the oldest unerased commit when the engine was last tended.
    pub age: Duration,
    /// The mark's time has moved since the manifest was last written.
    pub is_unsaved: bool,
    has_warned: bool,
}

impl Erasure {
    pub fn new(within: Duration, mut mark: ErasureMark, now: Duration) -> Self {
        // The wall clock has stepped back, so the true age is unknown. Erasing at once is safe.
        if mark.time > now {
            mark.time = now.saturating_sub(within / 2);
        }
        Self { within, mark, age: Duration::ZERO, is_unsaved: false, has_warned: false }
    }

    /// `now` must have been read before `wal_end`. Returns whether the mark should be saved.
    pub fn observe(&mut self, now: Duration, wal_end: u64) -> bool {
        if wal_end == self.mark.position {
            (self.mark.time, self.is_unsaved) = (now, true);
        }
        self.age = now.saturating_sub(self.mark.time);
        if self.age > self.within && !std::mem::replace(&mut self.has_warned, true) {
            let (age_seconds, limit_seconds) = (self.age.as_secs(), self.within.as_secs());
            tracing::warn!(age_seconds, limit_seconds, "erasure is late: dead data has outlived --erase-within");
        }
        self.is_unsaved && wal_end != self.mark.position
    }

    /// An erasure starts when half of the time has passed, which leaves the other half for its work.
    pub fn is_due(&self) -> bool {
        !self.age.is_zero() && self.age >= self.within / 2
    }

    pub fn finish(&mut self, mark: ErasureMark) {
        (self.mark, self.age, self.is_unsaved, self.has_warned) = (mark, Duration::ZERO, true, false);
    }
}
