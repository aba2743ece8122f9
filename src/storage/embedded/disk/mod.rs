//! The engine on disk: a log-structured merge (LSM) tree whose long values stay in its write-ahead log (WAL).
//!
//! `docs/engine.md` has the design and its invariants. Imports point down this table, and to the right in a row.
//!
//! | Modules | Job |
//! | --- | --- |
//! | [`inspection`] | `lapsedb check` |
//! | [`background`], [`garbage`], [`compaction`], [`flush`], [`output`] | background work |
//! | [`tree`], [`state`], [`recovery`], [`manifest`], [`space`], [`erasure`] | the current version, and when it changes |
//! | [`version`], [`multi_get`], [`merge`], [`lookup`], [`cursor`], [`sources`] | reads |
//! | [`wal`], [`sort`], [`segment`], [`run`], [`table_writer`], [`table`], [`memtable`], [`cache`] | what holds the data |
//! | [`block`], [`index`], [`bloom`], [`entry`] | encodings |
//! | [`directory`], [`folder`], [`reserve`], [`file_system`] | files |

mod background;
mod block;
mod bloom;
mod cache;
mod compaction;
mod cursor;
mod directory;
mod entry;
mod erasure;
mod file_system;
mod flush;
mod folder;
mod garbage;
mod index;
mod inspection;
mod lookup;
mod manifest;
mod memtable;
mod merge;
mod multi_get;
mod output;
mod recovery;
mod reserve;
mod run;
mod segment;
mod sort;
mod sources;
mod space;
mod state;
mod table;
mod table_writer;
mod tree;
mod version;
mod wal;
mod yielding;

/// What a migration needs to present an earlier format's files as a [`View`].
pub mod parts {
    pub use super::{
        cache::Cache,
        directory::{read_high_water, unusable},
        file_system::{OpenMode, OsFileSystem, ReadMode},
        folder::{Folder, MIB},
        index::{Extent, IndexBuilder},
        recovery::replay,
        run::Run,
        segment::Segment,
        table::{FILTER_PAGE_BYTES, Footer, Page, Table, TableHandle, read_extent},
        version::Version,
    };
}

use std::{io, path::Path, sync::Arc, thread::JoinHandle, time::Duration};

use parking_lot::Mutex;

pub use self::inspection::Inspection;
use self::{
    background::SteadyClock,
    cache::Cache,
    directory::Directory,
    erasure::Erasure,
    file_system::{FileSystem, OsFileSystem},
    folder::{Folder, MIB},
    state::Backoff,
    tree::Tree,
};
use super::engine::{Engine, Meanwhile, View, Write};
use crate::{
    clock::Clock,
    model::{Error, Result},
    storage::EngineStatistics,
};

pub const DEFAULT_ERASE_WITHIN: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone)]
pub struct Options {
    clock: Clock,
    erase_within: Duration,
    file_system: Arc<dyn FileSystem>,
    /// See [`Folder::mib`].
    mib: u64,
    /// Without threads, a test runs the background jobs itself, in an order that its seed decides.
    has_threads: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self::new(Clock::system(), DEFAULT_ERASE_WITHIN)
    }
}

impl Options {
    pub fn new(clock: Clock, erase_within: Duration) -> Self {
        Self { clock, erase_within, file_system: Arc::new(OsFileSystem), mib: MIB, has_threads: true }
    }
}

pub struct Disk {
    tree: Arc<Tree>,
    clock: SteadyClock,
    threads: Vec<JoinHandle<()>>,
    high_water: Mutex<u64>,
    directory: Directory,
}

impl Disk {
    /// Opens the store in a directory, or creates one there, with the default options.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, Options::default())
    }

    pub fn open_with(path: &Path, options: Options) -> Result<Self> {
        let Options { clock, erase_within, file_system, mib, has_threads } = options;
        let (clock, folder) = (SteadyClock::new(clock), Folder::new(file_system.clone(), path, mib));
        let directory = Directory::open(file_system.clone(), path, || recovery::create(&folder, clock.now()))?;
        let (high_water, cache) = (directory::read_high_water(&*file_system, path)?, Arc::new(Cache::new(mib)));
        let (version, wal, mark) = recovery::recover(&folder, high_water, &cache)?;
        let mut erasure = Erasure::new(erase_within, mark, clock.now());
        erasure.observe(clock.now(), version.wal_end());
        let tree = Arc::new(Tree::new(folder, cache, version, wal, erasure));
        tree.resize_reserve();

        let mut disk = Self { tree, clock, threads: Vec::new(), high_water: high_water.into(), directory };
        for (name, job) in background::THREADS.into_iter().filter(|_| has_threads) {
            disk.threads.push(background::spawn(name, job, disk.tree.clone(), disk.clock.clone())?);
        }
        Ok(disk)
    }

    fn sort_and_commit(&self, writes: &[Write], meanwhile: Option<Meanwhile>) -> Result<()> {
        if writes.is_empty() {
            return self.tree.folder.check();
        }
        self.tree.commit(&sort::by_key(writes)?, meanwhile)
    }

    fn save_high_water(&self) -> Result<()> {
        let mut high_water = self.high_water.lock();
        let end = self.tree.version().wal_end();
        if *high_water < end {
            self.directory.set_high_water(end).map_err(|error| self.tree.folder.write_failed(error))?;
            *high_water = end;
        }
        Ok(())
    }
}

impl Engine for Disk {
    fn view(&self) -> Arc<dyn View> {
        self.tree.version()
    }

    fn commit(&self, writes: Vec<Write>) -> Result<()> {
        self.sort_and_commit(&writes, None)
    }

    fn commit_overlapping(&self, writes: Vec<Write>, meanwhile: Meanwhile) -> Result<()> {
        self.sort_and_commit(&writes, Some(meanwhile))
    }

    fn blocks(&self) -> bool {
        true
    }

    fn has_failed(&self) -> bool {
        self.tree.folder.check().is_err()
    }

    fn is_full(&self) -> bool {
        self.tree.folder.reserve.is_released()
    }

    fn set_live_bytes(&self, live_bytes: u64) {
        self.tree.update(|state| state.space.set_estimate(live_bytes));
    }

    fn tend(&self) -> Result<()> {
        let (tree, now) = (&self.tree, self.clock.now());
        tree.cache.rebalance();
        let must_save_mark = tree.update(|state| {
            state.backoffs.iter_mut().for_each(Backoff::tick);
            state.erasure.observe(now, state.version.wal_end())
        });
        // An error below has either ended writing, which the last line reports, or come from a full disk. The
        // files that it could not replace are still valid then.
        let _ = self.save_high_water();
        if must_save_mark {
            let _ = tree.install(|_| {});
        }
        if tree.folder.check().is_ok() {
            tree.resize_reserve();
        }
        tree.folder.check()
    }

    fn reclaim(&self, renew: &dyn Fn() -> Result<()>) -> Result<()> {
        if self.tree.close_removed_files() {
            renew()?;
            self.tree.close_removed_files();
        }
        Ok(())
    }

    fn disk_bytes(&self) -> u64 {
        self.tree.folder.bytes()
    }

    fn statistics(&self) -> Option<EngineStatistics> {
        let (disk_bytes, cache_bytes) = (self.disk_bytes(), self.tree.cache.bytes());
        let state = self.tree.state.lock();
        let file_bytes = disk_bytes.saturating_sub(self.tree.folder.reserve.bytes());
        Some(EngineStatistics {
            run_count: state.version.runs.len() as u64,
            garbage_bytes: state.space.live_bytes().map_or(0, |live_bytes| file_bytes.saturating_sub(live_bytes)),
            memory_bytes: cache_bytes + state.version.memtable_bytes(),
            unerased_age: state.erasure.age,
            is_full: self.is_full(),
            ..state.statistics
        })
    }

    fn close(&self) -> Result<()> {
        self.tree.close(|| self.tend())
    }
}

impl Drop for Disk {
    /// The threads must end before the directory is unlocked.
    fn drop(&mut self) {
        self.tree.fail(Error::shutting_down());
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// Gives a file new contents, atomically and durably.
pub fn replace_file(folder: &Path, name: &str, contents: &[u8]) -> io::Result<()> {
    OsFileSystem.replace(folder, name, contents)
}

#[cfg(test)]
pub mod tests;
