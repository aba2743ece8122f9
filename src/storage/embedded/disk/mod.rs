//! The engine on disk: a log that keeps the values, and a tree of sorted runs that finds them.
//!
//! A commit is one record and one sync, at the end of the [`log`]. A long value stays in that record,
//! and its entry points there. So no flush or merge copies a body; only the cleaner may.
//!
//! A commit's entries, sorted, are also a [`run`] in memory. There is no table that commits change
//! in place, so a read holds no lock: a [`version`] is a list of runs, and a read asks them from
//! newest to oldest. The threads of the [`tree`] merge runs of like size, and move them to files.
//! An entry knows whether its key was new, so one that is soon removed, as a lease or a deadline
//! often is, vanishes with its removal at their first merge.
//!
//! The [`manifest`] names the files. A start opens them, and replays the log from where the runs
//! end. A record that fails its checksum is a torn tail if it lies past the high-water mark, which a
//! server saves four times a second, and otherwise it is damage. The [`cleaner`] gives space back.

mod cleaner;
mod directory;
mod entry;
mod filter;
mod folder;
mod log;
mod manifest;
mod merge;
mod run;
mod tree;
mod version;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::Arc,
    thread::{self, JoinHandle},
};

use parking_lot::{Mutex, MutexGuard};

pub use self::folder::replace_file;
use self::{
    cleaner::TOLERATED_WASTE_BYTES,
    directory::Directory,
    folder::{Folder, Name, write_error},
    log::{Record, Segment, Tail},
    run::{BlockWeight, Cache},
    tree::{DUTIES, Tree},
};
use super::engine::{Engine, View, Write};
use crate::model::{Error, Reason, Result};

const MIB: u64 = 1024 * 1024;
/// The summaries of the runs in files come out of this, and the cache gets the rest.
const MEMORY_BYTES: u64 = 160 * MIB;
const SMALLEST_CACHE_BYTES: u64 = 32 * MIB;
const TYPICAL_BLOCK_BYTES: u64 = 2048;
/// Every segment holds a descriptor, so in a large store a new one is a fixed share of the whole.
const SEGMENT_BYTES: u64 = 16 * MIB;
const SEGMENTS_PER_LOG: u64 = 64;

pub struct Disk {
    tree: Arc<Tree>,
    threads: Vec<JoinHandle<()>>,
    /// Held through a commit.
    tail: Mutex<Tail>,
    high_water: Mutex<u64>,
    /// What seemed waste and outlasted the last cleaning, since the live data is only estimated.
    /// Held through a cleaning.
    lasting_waste: Mutex<u64>,
    directory: Directory,
}

impl Disk {
    pub fn open(path: &Path) -> Result<Self> {
        let directory = Directory::open(path, |engine| manifest::create(&Folder(engine.to_owned())))?;
        let (folder, high_water) = (Folder(directory.engine()), directory::high_water(path)?);
        let (version, segment) = manifest::recover(&folder, high_water, new_cache())?;
        let tail = Tail::new(segment, version.log_end(), segment_bytes(&folder));
        let mut disk = Self {
            tree: Arc::new(Tree::new(folder, version)),
            threads: Vec::new(),
            tail: tail.into(),
            high_water: high_water.into(),
            lasting_waste: Mutex::default(),
            directory,
        };
        let failed = |cause: String| Error::new(Reason::StorageFailed, cause);
        for duty in DUTIES {
            let tree = disk.tree.clone();
            let work = move || {
                if catch_unwind(AssertUnwindSafe(|| tree.work(duty))).is_err() {
                    tree.fail(failed("a merge panicked; restart the server".to_owned()));
                }
            };
            let thread = thread::Builder::new().name("lapsedb-merge".to_owned()).spawn(work);
            disk.threads.push(thread.map_err(|error| failed(format!("a thread cannot be started: {error}")))?);
        }
        Ok(disk)
    }

    /// Commits the record that `build` makes for a position. No other commit comes between.
    fn append(&self, build: impl FnOnce(u64) -> Result<Record>) -> Result<()> {
        let mut tail = self.tail.lock();
        self.tree.wait_for_room()?;
        if tail.end >= tail.full {
            self.roll(&mut tail)?;
        }
        let (bytes, run) = build(tail.end)?.finish()?;
        if run.entry_count() == 0 {
            return Ok(());
        }
        tail.append(&bytes).map_err(|error| {
            self.tree.fail(write_error(&error));
            Error::uncertain(format!("the disk is full or failing: {error}"))
        })?;
        self.tree.add_run(run);
        MutexGuard::unlock_fair(tail);
        Ok(())
    }

    /// Begins a segment, unless the last is empty.
    fn roll(&self, tail: &mut Tail) -> Result<()> {
        self.tree.check()?;
        if tail.end > tail.segment.start {
            let (folder, start) = (&self.tree.folder, tail.end);
            let file = folder.create(Name::Segment(start)).map_err(|error| self.tree.fail(write_error(error)))?;
            *tail = Tail::new(Segment { start, file: Arc::new(file) }, start, segment_bytes(folder));
            self.tree.add_segment(tail.segment.clone());
        }
        Ok(())
    }
}

impl Engine for Disk {
    fn view(&self) -> Arc<dyn View> {
        self.tree.version()
    }

    fn commit(&self, writes: Vec<Write>) -> Result<()> {
        if writes.is_empty() {
            return self.tree.check();
        }
        let mut writes: Vec<&Write> = writes.iter().collect();
        writes.sort_unstable_by_key(|write| &write.key[..]);
        let bytes =
            writes.iter().map(|write| 2 * write.key.len() + write.value.as_ref().map_or(0, |value| value.len()));
        self.append(|position| {
            let mut record = Record::new(position, writes.len(), bytes.sum());
            writes.iter().try_for_each(|write| record.add(write))?;
            Ok(record)
        })
    }

    fn blocks(&self) -> bool {
        true
    }

    fn has_failed(&self) -> bool {
        self.tree.check().is_err()
    }

    fn tend(&self) -> Result<()> {
        let mut high_water = self.high_water.lock();
        let version = self.tree.version();
        let summary_bytes = version.split().0.iter().map(|run| run.summary_bytes() as u64).sum();
        version.cache.set_capacity(MEMORY_BYTES.saturating_sub(summary_bytes).max(SMALLEST_CACHE_BYTES));
        let end = version.log_end();
        drop(version);
        if *high_water < end {
            self.directory.set_high_water(end).map_err(|error| self.tree.fail(write_error(error)))?;
            *high_water = end;
        }
        self.tree.check()
    }

    fn reclaim(&self, live_bytes: u64, renew: &dyn Fn() -> Result<()>) -> Result<()> {
        let close_files = || {
            if self.tree.close_retired() {
                renew()?;
                self.tree.close_retired();
            }
            Ok(())
        };
        let mut lasting_waste = self.lasting_waste.lock();
        let waste = || self.disk_bytes().saturating_sub(2 * live_bytes);
        let before = waste();
        *lasting_waste = before.min(*lasting_waste);
        if before > *lasting_waste + TOLERATED_WASTE_BYTES.max(*lasting_waste / 4) {
            let start = self.tree.version().log_end();
            let outcome = self.clean(&close_files);
            // What was written meanwhile has not been tried.
            *lasting_waste = waste().saturating_sub(self.tree.version().log_end() - start);
            outcome?;
        }
        close_files()
    }

    fn disk_bytes(&self) -> u64 {
        self.tree.folder.bytes()
    }

    fn close(&self) -> Result<()> {
        let _tail = self.tail.lock();
        let outcome = self.tend();
        self.tree.fail(Error::shutting_down());
        outcome
    }
}

impl Drop for Disk {
    /// The threads end before the directory is unlocked.
    fn drop(&mut self) {
        self.tree.fail(Error::shutting_down());
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// Reads the engine of a data directory as a start would find it, also after a crash. It takes no
/// lock, ignores the `format` file and changes no file, so the caller must keep writers away.
pub fn read_only(path: &Path) -> Result<Arc<dyn View>> {
    Ok(Arc::new(manifest::read(&Folder(path.join("engine")), directory::high_water(path)?, new_cache())?))
}

fn new_cache() -> Cache {
    Cache::with_weighter((MEMORY_BYTES / TYPICAL_BLOCK_BYTES) as usize, SMALLEST_CACHE_BYTES, BlockWeight)
}

fn segment_bytes(folder: &Folder) -> u64 {
    SEGMENT_BYTES.max(folder.bytes() / SEGMENTS_PER_LOG)
}

#[cfg(test)]
mod tests;
