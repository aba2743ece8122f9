//! What the engine's threads share under one lock, and the rules for when each has work and when commits wait.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{
    erasure::Erasure,
    folder::DataFile,
    merge,
    run::Run,
    space::{Space, Usage},
    version::Version,
};
use crate::{model::Result, storage::EngineStatistics};

/// The memtables are flushed when they are this large, or when a start would replay this much of the WAL.
const FLUSH_MEMTABLE_MIB: u64 = 16;
const FLUSH_WAL_MIB: u64 = 64;
/// Commits wait while a flush is overdue by this factor, or while reads must search this many sources.
const STALL_FACTOR: u64 = 6;
const STALL_SOURCES: usize = 256;
/// Merging an entry costs about as much as this many steps of a scan over a tombstone.
const STEPS_PER_MERGED_ENTRY: u64 = 4;
/// A job that keeps failing waits twice as long each time, up to this many ticks. Room on the disk may come at
/// any moment. Damage stays, and each attempt at a collection leaves one more WAL segment open.
const FULL_DISK_BACKOFF_TICKS: u32 = 128;
const FAULT_BACKOFF_TICKS: u32 = 2400;

/// A kind of background work. Each has its own threads, so that a compaction of gigabytes delays no flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    MergeMemtables,
    Flush,
    Compact,
    CollectGarbage,
}

impl Job {
    pub const ALL: [Self; 4] = [Self::MergeMemtables, Self::Flush, Self::Compact, Self::CollectGarbage];
}

/// Delays the retry of a failed job. A tick is one call of `Engine::tend`.
#[derive(Clone, Copy, Default)]
pub struct Backoff {
    delay: u32,
    remaining: u32,
}

impl Backoff {
    pub fn record(&mut self, outcome: &Result<()>) {
        self.delay = match outcome {
            Ok(()) => 0,
            Err(error) if error.is_disk_full() => (2 * self.delay).clamp(1, FULL_DISK_BACKOFF_TICKS),
            Err(_) => (2 * self.delay).clamp(1, FAULT_BACKOFF_TICKS),
        };
        self.remaining = self.delay;
    }

    pub fn is_waiting(self) -> bool {
        self.remaining > 0
    }

    pub fn end(&mut self) {
        self.remaining = 0;
    }

    pub fn tick(&mut self) {
        self.remaining = self.remaining.saturating_sub(1);
    }
}

pub struct State {
    pub mib: u64,
    pub version: Arc<Version>,
    /// The ids of the runs that compactions are reading or writing.
    pub busy_runs: HashSet<u64>,
    /// Garbage collection is waiting for runs, so other compactions give theirs up and take no more.
    pub are_runs_wanted: bool,
    /// The WAL position up to which a flush is writing the memtables, or 0.
    pub flushing_until: u64,
    /// One for each [`Job`].
    pub backoffs: [Backoff; 4],
    /// Files that have been removed. Closing one frees its blocks, which is too slow to leave to whichever
    /// reader or commit drops the last version that has it.
    pub removed_files: Vec<Arc<DataFile>>,
    pub space: Space,
    pub erasure: Erasure,
    pub statistics: EngineStatistics,
}

impl State {
    pub fn is_due(&self, job: Job, usage: Usage) -> bool {
        !self.backoffs[job as usize].is_waiting()
            && match job {
                Job::MergeMemtables => self.memtables_to_merge().is_some(),
                Job::Flush => self.flushing_until == 0 && self.is_flush_behind(1),
                Job::Compact => self.runs_to_compact().is_some(),
                Job::CollectGarbage => {
                    self.erasure.is_due() || self.space.is_collection_due(usage) || self.are_scans_wasteful()
                }
            }
    }

    pub fn must_stall(&self, usage: Usage) -> bool {
        // A collection that has failed frees nothing until it is retried, so waiting for it would not help.
        let will_collect = || self.space.is_collecting() || self.is_due(Job::CollectGarbage, usage);
        self.is_flush_behind(STALL_FACTOR)
            || self.version.runs.len() + self.version.memtables.len() >= STALL_SOURCES
            || self.space.is_exhausted(usage) && will_collect()
    }

    /// The number of the memtable from which on all should be merged. A merge never spans the end of a flush
    /// in progress, so that the flush can drop whole memtables when it is done.
    pub fn memtables_to_merge(&self) -> Option<usize> {
        let all = &self.version.memtables;
        let unflushed = &all[all.partition_point(|memtable| memtable.wal_end <= self.flushing_until)..];
        Some(all.len() - merge::choose(unflushed, |memtable| memtable.entry_count)?.len())
    }

    pub fn runs_to_compact(&self) -> Option<&[Run]> {
        let mut idle = self.version.runs.rsplit(|run| self.are_runs_wanted || self.busy_runs.contains(&run.id));
        idle.find_map(|runs| merge::choose(runs, Run::entry_count))
    }

    /// Whether scans have lost as much time to tombstones as a collection would take to drop them. A caller that takes
    /// items from the front of an index and deletes them would otherwise step over all the earlier ones each time.
    pub fn are_scans_wasteful(&self) -> bool {
        // The first million steps stand for the collection's syncs.
        let steps = self.version.skipped_count.load(Relaxed).checked_sub(self.mib);
        steps.is_some_and(|steps| steps / STEPS_PER_MERGED_ENTRY > self.version.sources().entry_count() as u64)
    }

    fn is_flush_behind(&self, factor: u64) -> bool {
        self.version.memtable_bytes() >= FLUSH_MEMTABLE_MIB * self.mib * factor
            || self.version.wal_end() - self.version.checkpoint >= FLUSH_WAL_MIB * self.mib * factor
    }
}
