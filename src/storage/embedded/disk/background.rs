//! The threads that do the engine's background work, and what happens when a job fails.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use super::{
    compaction, flush,
    garbage::{self, Goal},
    state::Job,
    tree::Tree,
};
use crate::{
    clock::Clock,
    model::{Error, Reason, Result},
};

/// Two threads compact, so that a large compaction does not hold up the small ones.
pub const THREADS: [(&str, Job); 5] = [
    ("lapsedb-merge", Job::MergeMemtables),
    ("lapsedb-flush", Job::Flush),
    ("lapsedb-compact", Job::Compact),
    ("lapsedb-compact", Job::Compact),
    ("lapsedb-collect", Job::CollectGarbage),
];

/// Wall time as of the start, carried on by the monotonic clock, so that a step cannot delay an erasure.
#[derive(Clone)]
pub struct SteadyClock {
    clock: Clock,
    origin: Duration,
}

impl SteadyClock {
    pub fn new(clock: Clock) -> Self {
        let reading = clock.read();
        Self { origin: reading.wall.saturating_sub(reading.monotonic), clock }
    }

    pub fn now(&self) -> Duration {
        self.origin + self.clock.read().monotonic
    }
}

/// The thread ends when writing has ended.
pub fn spawn(name: &str, job: Job, tree: Arc<Tree>, clock: SteadyClock) -> Result<JoinHandle<()>> {
    let work = move || {
        while tree.wait_until_due(job).is_ok() {
            if catch_unwind(AssertUnwindSafe(|| run(job, &tree, &clock))).is_err() {
                tree.fail(Error::internal(format!("the engine's job {job:?} panicked")));
            }
        }
    };
    let thread = thread::Builder::new().name(name.to_owned()).spawn(work);
    thread.map_err(|error| Error::new(Reason::ThreadFailed, format!("a thread cannot be started: {error}")))
}

/// Does a job once.
pub fn run(job: Job, tree: &Tree, clock: &SteadyClock) {
    let outcome = match job {
        Job::MergeMemtables => flush::merge_memtables(tree),
        Job::Flush => flush::flush(tree),
        Job::Compact => compaction::compact(tree),
        Job::CollectGarbage => {
            let state = tree.state.lock();
            let goal = match (state.erasure.is_due(), state.space.is_collection_due(tree.usage(&state))) {
                (true, _) => Goal::Erase { now: clock.now() },
                (false, false) if state.are_scans_wasteful() => Goal::Tombstones,
                (false, _) => Goal::Space,
            };
            drop(state);
            garbage::collect(tree, goal)
        }
    };
    match &outcome {
        Err(error) if tree.folder.check().is_ok() && job == Job::CollectGarbage => {
            tracing::error!(%error, "garbage collection failed, and will be tried again");
        }
        // Without flushes and compactions the sources would pile up until every commit stalled.
        Err(error) if !error.is_disk_full() => _ = tree.folder.fail(error.clone()),
        _ => {}
    }
    tree.update(|state| state.backoffs[job as usize].record(&outcome));
    // Closing can be slow, and commits would soon wait for the other jobs.
    if job == Job::Compact {
        tree.close_removed_files();
    }
}
