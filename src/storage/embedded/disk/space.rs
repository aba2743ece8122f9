//! The space budget: when garbage collection is due, when writers must wait for it, and how large the reserve is.
//!
//! Counting dead bytes as they die would cost every write a lookup. The engine instead compares its files
//! with the caller's estimate of the live data.

use super::version::Version;

/// Collection is due when the files take this much more than twice the live data.
const TOLERATED_MIB: u64 = 32;
/// Writers wait when the files take this much more than 2.375 times the live data. The rest of the promised
/// 2.5 times and 256 MB is for what collection and flushes write meanwhile.
const STALL_MIB: u64 = 160;

/// The state of the store at one moment.
#[derive(Clone, Copy)]
pub struct Usage {
    pub disk_bytes: u64,
    pub wal_end: u64,
    pub is_disk_full: bool,
}

/// The state of the store when a collection began.
#[derive(Clone, Copy)]
pub struct Baseline {
    usage: Usage,
    estimate: u64,
    tombstone_count: u64,
}

pub struct Space {
    mib: u64,
    /// Nothing is collected until the caller has given an estimate.
    estimate: Option<u64>,
    /// What the last collection found to be live beyond the estimate. Without it, a low estimate would keep
    /// collection running for ever.
    uncounted_bytes: u64,
    /// The number of entries that the last collection left.
    entry_count: u64,
    /// The number of tombstones ever committed by this process.
    tombstone_count: u64,
    /// The most live data since the last collection. Writers are held to this, so that deleting much of the
    /// store does not make them wait until all of it has been collected.
    peak_bytes: u64,
    last: Option<Baseline>,
    running: Option<Baseline>,
}

impl Space {
    pub fn new(mib: u64, disk_bytes: u64) -> Self {
        let (estimate, last, running) = (None, None, None);
        let peak_bytes = disk_bytes / 2;
        Self { mib, estimate, uncounted_bytes: 0, entry_count: 0, tombstone_count: 0, peak_bytes, last, running }
    }

    pub fn set_estimate(&mut self, live_bytes: u64) {
        self.estimate = Some(live_bytes);
        self.peak_bytes = self.peak_bytes.max(live_bytes + self.uncounted_bytes);
    }

    pub fn count_tombstones(&mut self, count: usize) {
        self.tombstone_count += count as u64;
    }

    /// The uncounted bytes are assumed to die in step with the entries, or their space would never come back.
    pub fn live_bytes(&self) -> Option<u64> {
        let removed = self.tombstone_count - self.last.map_or(0, |last| last.tombstone_count);
        let surviving = self.entry_count.saturating_sub(removed);
        let uncounted = u128::from(self.uncounted_bytes) * u128::from(surviving) / u128::from(self.entry_count.max(1));
        Some(self.estimate? + if removed == 0 { self.uncounted_bytes } else { uncounted as u64 })
    }

    pub fn is_collection_due(&self, usage: Usage) -> bool {
        let Some(live_bytes) = self.live_bytes() else { return false };
        if usage.is_disk_full {
            let has_changed = |last: Baseline| {
                let freed = last.estimate.saturating_sub(self.estimate.unwrap_or(0));
                !last.usage.is_disk_full || freed + usage.wal_end - last.usage.wal_end > usage.disk_bytes / 256
            };
            return self.last.is_none_or(has_changed);
        }
        usage.disk_bytes > 2 * live_bytes + TOLERATED_MIB * self.mib
    }

    /// Whether writers must wait, given that a collection is running or about to.
    pub fn is_exhausted(&self, usage: Usage) -> bool {
        if usage.is_disk_full {
            // Deletes must not use up the released reserve, which the collection needs to free their space.
            let written = self.running.map_or(0, |running| usage.wal_end - running.usage.wal_end);
            return written > self.mib + usage.disk_bytes / 256;
        }
        self.estimate.is_some() && usage.disk_bytes > self.peak_bytes / 8 * 19 + STALL_MIB * self.mib
    }

    pub fn is_collecting(&self) -> bool {
        self.running.is_some()
    }

    pub fn begin_collection(&mut self, usage: Usage) {
        let estimate = self.estimate.unwrap_or(usage.disk_bytes);
        self.running = Some(Baseline { usage, estimate, tombstone_count: self.tombstone_count });
    }

    /// For a collection that says nothing about what is live, as when it has failed. If one was due, it still is.
    pub fn abandon_collection(&mut self) {
        self.running = None;
    }

    pub fn finish_collection(&mut self, usage: Usage, entry_count: usize) {
        let Some(baseline) = self.running.take() else { return };
        // What was written during the collection has not been examined.
        let kept = usage.disk_bytes.saturating_sub(usage.wal_end - baseline.usage.wal_end);
        // This puts the next collection off until the files have grown by a quarter.
        self.uncounted_bytes = (kept / 8 * 5).saturating_sub(baseline.estimate + TOLERATED_MIB / 2 * self.mib);
        (self.entry_count, self.last) = (entry_count as u64, Some(baseline));
        self.peak_bytes = self.estimate.unwrap_or(kept) + self.uncounted_bytes;
    }
}

/// The room that it takes to delete data: a few commits, a flush, and one step of a compaction or a collection.
pub fn reserve_bytes(version: &Version, mib: u64) -> u64 {
    let tables = version.table_bytes();
    let all: u64 = version.files().map(|file| file.length()).sum();
    let step = tables.min(32 * mib + tables / 8).max((all / 4).min(32 * mib + all / 32));
    (8 * mib + version.memtable_bytes() + step).next_multiple_of(mib)
}
