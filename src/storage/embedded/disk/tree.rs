//! The LSM tree's current version, and the two ways in which it changes: a commit, and a new manifest.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{
    cache::Cache,
    erasure::Erasure,
    folder::Folder,
    manifest::Manifest,
    segment::{FIRST_VALUE_FILE_ADDRESS, Segment},
    space::{self, Space, Usage},
    state::{Job, State},
    version::Version,
    wal::{self, Wal},
};
use crate::{
    model::{Error, Reason, Result},
    storage::{
        EngineStatistics,
        embedded::engine::{Meanwhile, Write},
    },
};

/// How long a commit waits for background work before it is refused.
const LONGEST_STALL: Duration = Duration::from_secs(10);

/// Locks are taken in the order of the fields.
pub struct Tree {
    pub folder: Folder,
    pub cache: Arc<Cache>,
    /// Held through a flush.
    pub flushing: Mutex<()>,
    /// Held through a commit.
    wal: Mutex<Wal>,
    /// Held while the manifest is replaced, so that each one builds on the last.
    manifest: Mutex<()>,
    pub state: Mutex<State>,
    /// Signalled when the [`Job`] of the same number may be due.
    work: [Condvar; 4],
    /// Signalled when background work has advanced or ended.
    pub progress: Condvar,
    /// Numbers tables and runs. The cache relies on a table's number never being used twice.
    next_number: AtomicU64,
    /// Where the next value file starts. Only garbage collection writes those, one at a time.
    pub next_value_address: AtomicU64,
}

impl Tree {
    pub fn new(folder: Folder, cache: Arc<Cache>, version: Version, wal: Wal, erasure: Erasure) -> Self {
        let numbers = version.tables().map(|table| table.handle.number).chain(version.runs.iter().map(|run| run.id));
        let next_number = (numbers.max().unwrap_or(0) + 1).into();
        let end = version.segments.last().map_or(0, |last| last.start + last.file.length().max(1));
        let state = State {
            mib: folder.mib,
            version: Arc::new(version),
            busy_runs: HashSet::new(),
            are_runs_wanted: false,
            flushing_until: 0,
            backoffs: Default::default(),
            removed_files: Vec::new(),
            space: Space::new(folder.mib, folder.bytes()),
            erasure,
            statistics: EngineStatistics::default(),
        };
        let (flushing, manifest, work, progress) = Default::default();
        let (wal, state, next_value_address) = (wal.into(), state.into(), end.max(FIRST_VALUE_FILE_ADDRESS).into());
        Self { folder, cache, flushing, wal, manifest, state, work, progress, next_number, next_value_address }
    }

    pub fn version(&self) -> Arc<Version> {
        self.state.lock().version.clone()
    }

    pub fn next_number(&self) -> u64 {
        self.next_number.fetch_add(1, Relaxed)
    }

    pub fn usage(&self, state: &State) -> Usage {
        let is_disk_full = self.folder.reserve.is_released();
        Usage { disk_bytes: self.folder.bytes(), wal_end: state.version.wal_end(), is_disk_full }
    }

    /// Changes the state, and wakes whoever can now go on.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let (usage, has_ended) = (self.usage(&state), self.folder.check().is_err());
        for job in Job::ALL.into_iter().filter(|job| has_ended || state.is_due(*job, usage)) {
            self.work[job as usize].notify_all();
        }
        self.progress.notify_all();
        result
    }

    /// Waits until a job is due. It fails once writing has ended.
    pub fn wait_until_due(&self, job: Job) -> Result<()> {
        let is_idle = |state: &mut State| self.folder.check().is_ok() && !state.is_due(job, self.usage(state));
        self.work[job as usize].wait_while(&mut self.state.lock(), is_idle);
        self.folder.check()
    }

    /// Ends all writing.
    pub fn fail(&self, error: Error) {
        self.update(|_| self.folder.fail(error));
    }

    /// Ends all writing once the commit in progress is over, and runs `last` in between.
    pub fn close(&self, last: impl FnOnce() -> Result<()>) -> Result<()> {
        let _wal = self.wal.lock();
        let outcome = last();
        self.fail(Error::shutting_down());
        outcome
    }

    /// Makes writes durable and then visible. They are in order of their keys.
    pub fn commit(&self, writes: &[&Write], mut meanwhile: Option<Meanwhile>) -> Result<()> {
        // This must come before the WAL's lock, which the collection that it waits for needs too.
        self.wait_for_room()?;
        let mut wal = self.wal.lock();
        let outcome = match self.append(&mut wal, writes, &mut meanwhile) {
            // The first attempt has released the reserve. The commit may hold deletes, which must not be refused.
            Err(error) if error.is_disk_full() => self.append(&mut wal, writes, &mut meanwhile),
            outcome => outcome,
        };
        MutexGuard::unlock_fair(wal);
        outcome
    }

    fn append(&self, wal: &mut Wal, writes: &[&Write], meanwhile: &mut Option<Meanwhile>) -> Result<()> {
        self.folder.check()?;
        if wal.needs_rotation() {
            self.rotate(wal)?;
            self.resize_reserve();
        }
        let (record, memtable) = wal::encode(wal.end, writes)?;
        let memtable = Arc::new(memtable);
        // The tree itself gets the memtable only after the sync, so that no flush can write what is not durable.
        let show = |meanwhile: &mut Meanwhile| {
            let mut version = Version::clone(&self.version());
            version.memtables.push(memtable.clone());
            meanwhile(Arc::new(version));
        };
        wal.append(&self.folder, &record, meanwhile.as_mut().map(|meanwhile| move || show(meanwhile)))?;
        let tombstone_count = writes.iter().filter(|write| write.value.is_none()).count();
        self.update(|state| {
            Arc::make_mut(&mut state.version).memtables.push(memtable);
            state.space.count_tombstones(tombstone_count);
            state.statistics.wal_bytes += record.len() as u64;
        });
        Ok(())
    }

    fn wait_for_room(&self) -> Result<()> {
        let must_stall = |state: &mut State| self.folder.check().is_ok() && state.must_stall(self.usage(state));
        let mut state = self.state.lock();
        if !must_stall(&mut state) {
            return Ok(());
        }
        // Work that found the disk full is tried again at once. If the flush fails again, waiting cannot help.
        let (start, flush) = (Instant::now(), Job::Flush as usize);
        state.backoffs[flush].end();
        state.backoffs[Job::Compact as usize].end();
        self.work.iter().for_each(|work| _ = work.notify_all());
        // The files' size changes outside the lock, so asking again after the wait could give another answer.
        let mut is_stalled = true;
        let can_wait = |state: &mut State| {
            is_stalled = must_stall(state);
            is_stalled && !state.backoffs[flush].is_waiting()
        };
        self.progress.wait_while_for(&mut state, can_wait, LONGEST_STALL);
        state.statistics.stall_count += 1;
        state.statistics.stall_time += start.elapsed();
        match is_stalled {
            false => Ok(()),
            true if self.folder.reserve.is_released() => Err(Error::disk_full()),
            true => Err(Error::new(Reason::StorageStalled, "the disk cannot keep up; retry shortly")),
        }
    }

    /// Begins a new WAL segment, and returns the position before which every segment is now finished.
    pub fn rotate_wal(&self) -> Result<u64> {
        let mut wal = self.wal.lock();
        self.folder.check()?;
        self.rotate(&mut wal).map(|()| wal.end)
    }

    fn rotate(&self, wal: &mut Wal) -> Result<()> {
        if let Some(segment) = wal.rotate(&self.folder)? {
            self.update(|state| add_segment(Arc::make_mut(&mut state.version), segment));
        }
        Ok(())
    }

    pub fn resize_reserve(&self) {
        self.folder.reserve.resize(space::reserve_bytes(&self.version(), self.folder.mib));
    }

    /// Changes the runs or the checkpoint: saves a manifest with the edit, shows the edit to readers, and only
    /// then removes the files that it made needless. The files that the edit adds must be durable already.
    /// `edit` is applied twice, since commits go on while the manifest is written.
    pub fn install(&self, edit: impl Fn(&mut Version)) -> Result<()> {
        let _manifest = self.manifest.lock();
        self.folder.check()?;
        let (before, erasure) = {
            let mut state = self.state.lock();
            state.erasure.is_unsaved = false;
            (state.version.clone(), state.erasure.mark)
        };
        let mut after = Version::clone(&before);
        edit(&mut after);
        let needless = needless_segments(&after);
        let drop_needless = |version: &mut Version| {
            version.segments =
                version.segments.iter().filter(|kept| !needless.contains(&kept.start)).cloned().collect();
        };
        drop_needless(&mut after);
        Manifest::of(&after, erasure).save(&self.folder)?;

        let kept: HashSet<&String> = after.files().map(|file| &file.name).collect();
        let removed: Vec<_> = before.files().filter(|file| !kept.contains(&file.name)).cloned().collect();
        self.update(|state| {
            let version = Arc::make_mut(&mut state.version);
            edit(version);
            drop_needless(version);
            state.removed_files.extend_from_slice(&removed);
        });
        let outcome = removed.iter().try_for_each(|file| self.folder.remove(file));
        self.update(|_| outcome)
    }

    /// Closes the removed files that no version holds, and returns whether any remain.
    pub fn close_removed_files(&self) -> bool {
        let mut state = self.state.lock();
        let unused: Vec<_> = state.removed_files.extract_if(.., |file| Arc::strong_count(file) == 1).collect();
        let any_remain = !state.removed_files.is_empty();
        drop(state);
        drop(unused);
        any_remain
    }
}

pub fn add_segment(version: &mut Version, segment: Segment) {
    let mut segments = version.segments.to_vec();
    segments.insert(segments.partition_point(|other| other.start < segment.start), segment);
    version.segments = segments.into();
}

/// The starts of the segments that no table points into, and that a start would not replay. Memtables point
/// only into the part of the WAL that a start replays.
fn needless_segments(version: &Version) -> HashSet<u64> {
    let references = version.references();
    let starts = version.segments.iter().map(|segment| segment.start);
    let first_replayed = starts.clone().filter(|start| *start <= version.checkpoint).max().unwrap_or(0);
    let replayed = first_replayed..FIRST_VALUE_FILE_ADDRESS;
    starts.filter(|start| !replayed.contains(start) && !references.contains_key(start)).collect()
}
