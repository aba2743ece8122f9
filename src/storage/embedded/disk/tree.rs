//! The current version, and the threads that keep its runs few and its memory small.

use std::{
    fs::File,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use super::{
    folder::{Folder, Name},
    log::Segment,
    manifest, merge,
    run::{Builder, Run},
    version::Version,
};
use crate::model::{Error, Reason, Result};

const MIB: usize = 1024 * 1024;
/// The runs in memory go to a file when they are this large, or a start would replay this much.
const FLUSH_MEMORY_BYTES: usize = 16 * MIB;
const FLUSH_LOG_BYTES: u64 = 64 * MIB as u64;
/// Commits wait while a flush is overdue by this factor, or there are this many runs.
const STALL_FACTOR: usize = 6;
const STALL_RUNS: usize = 256;
/// How long a commit waits before it is refused.
const LONGEST_STALL: Duration = Duration::from_secs(10);

/// What one thread does, so that a merge of gigabytes delays no smaller one.
#[derive(Clone, Copy)]
pub enum Duty {
    MergeMemory,
    Flush,
    MergeFiles,
}

pub const DUTIES: [Duty; 4] = [Duty::MergeMemory, Duty::Flush, Duty::MergeFiles, Duty::MergeFiles];

pub struct Tree {
    pub folder: Folder,
    state: Mutex<State>,
    /// By [`Duty`]: there is work for it.
    work: [Condvar; 3],
    /// A merge has ended.
    progress: Condvar,
    /// Held while the manifest is written, so that an older one cannot replace a newer.
    saving: Mutex<()>,
    /// After a failed write nothing is known of the files, so nothing more is written.
    failure: OnceLock<Error>,
}

struct State {
    version: Arc<Version>,
    /// The runs that are being merged.
    busy: Vec<Arc<Run>>,
    last_number: u64,
    /// A flush is wanted until the checkpoint reaches this.
    wanted_checkpoint: u64,
    wants_one_file: bool,
    /// Removed files. Closing one frees its blocks, which is too slow to leave to a reader or a commit.
    retired: Vec<Arc<File>>,
}

impl State {
    fn is_busy(&self, run: &Arc<Run>) -> bool {
        self.busy.iter().any(|busy| Arc::ptr_eq(busy, run))
    }

    fn is_behind(&self, factor: usize) -> bool {
        self.version.memory_bytes() >= FLUSH_MEMORY_BYTES * factor
            || self.version.log_end() - self.version.checkpoint() >= FLUSH_LOG_BYTES * factor as u64
    }

    /// The neighbouring runs that `duty` should merge now.
    fn due(&self, duty: Duty) -> Option<&[Arc<Run>]> {
        let (files, memory) = self.version.split();
        let is_busy = |run: &Arc<Run>| self.is_busy(run);
        let flush = || {
            let is_due = self.is_behind(1) || self.version.checkpoint() < self.wanted_checkpoint;
            memory.split(is_busy).next().filter(|oldest| is_due && !oldest.is_empty())
        };
        match duty {
            Duty::Flush => flush(),
            Duty::MergeMemory if flush().is_some() => None,
            Duty::MergeMemory => memory.rsplit(is_busy).find_map(merge::choose),
            Duty::MergeFiles if self.wants_one_file && files.len() > 1 && !files.iter().any(is_busy) => Some(files),
            Duty::MergeFiles => files.rsplit(is_busy).find_map(merge::choose),
        }
    }
}

impl Tree {
    pub fn new(folder: Folder, version: Version) -> Self {
        let last_number = version.runs.iter().filter_map(|run| Some(run.file()?.1.number)).max().unwrap_or(0);
        let state = State {
            version: Arc::new(version),
            busy: Vec::new(),
            last_number,
            wanted_checkpoint: 0,
            wants_one_file: false,
            retired: Vec::new(),
        };
        let (work, progress, saving, failure) = Default::default();
        Self { folder, state: Mutex::new(state), work, progress, saving, failure }
    }

    pub fn version(&self) -> Arc<Version> {
        self.state.lock().version.clone()
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Ends all writing, and returns the first reason that was given for it.
    pub fn fail(&self, error: Error) -> Error {
        let _state = self.state.lock();
        let failure = self.failure.get_or_init(|| error).clone();
        for waiters in self.work.iter().chain([&self.progress]) {
            waiters.notify_all();
        }
        failure
    }

    pub fn wait_for_room(&self) -> Result<()> {
        let is_crowded = |state: &mut State| {
            self.failure.get().is_none() && (state.is_behind(STALL_FACTOR) || state.version.runs.len() >= STALL_RUNS)
        };
        if self.progress.wait_while_for(&mut self.state.lock(), is_crowded, LONGEST_STALL).timed_out() {
            return Err(Error::new(Reason::StorageStalled, "the disk cannot keep up; retry shortly"));
        }
        self.check()
    }

    pub fn add_run(&self, run: Run) {
        self.change(|state| Arc::make_mut(&mut state.version).runs.push(Arc::new(run)));
    }

    pub fn add_segment(&self, segment: Segment) {
        self.change(|state| {
            let version = Arc::make_mut(&mut state.version);
            version.segments = version.segments.iter().cloned().chain([segment]).collect();
        });
    }

    /// Removes segments that end before the checkpoint, and to which no live entry points.
    pub fn remove_segments(&self, dead: Vec<Segment>) -> Result<()> {
        if dead.is_empty() {
            return Ok(());
        }
        self.change(|state| {
            let version = Arc::make_mut(&mut state.version);
            let is_kept = |segment: &&Segment| dead.iter().all(|dead| dead.start != segment.start);
            version.segments = version.segments.iter().filter(is_kept).cloned().collect();
        });
        self.save(dead.iter().map(|segment| (segment.name(), &segment.file))).map_err(|error| self.fail(error))
    }

    /// Returns once every commit so far is in a run on disk.
    pub fn flush(&self) -> Result<()> {
        let end = self.version().log_end();
        self.change(|state| state.wanted_checkpoint = state.wanted_checkpoint.max(end));
        let is_short = |state: &mut State| self.failure.get().is_none() && state.version.checkpoint() < end;
        self.progress.wait_while(&mut self.state.lock(), is_short);
        self.check()
    }

    /// Asks for all the runs on disk to be merged, which drops every dead entry in them.
    pub fn want_one_file(&self) {
        self.change(|state| state.wants_one_file = state.version.split().0.len() > 1);
    }

    /// Closes the removed files that no version holds, and returns whether any remain.
    pub fn close_retired(&self) -> bool {
        let mut state = self.state.lock();
        let unused: Vec<_> = state.retired.extract_if(.., |file| Arc::strong_count(file) == 1).collect();
        let any_remain = !state.retired.is_empty();
        drop(state);
        drop(unused);
        any_remain
    }

    /// The life of a thread. It ends when the engine fails or is closed.
    pub fn work(&self, duty: Duty) {
        while let Some((runs, are_oldest, number)) = self.claim(duty) {
            if let Err(error) = self.merge(&runs, are_oldest, number) {
                self.fail(error);
            }
            // Closing can be slow, and commits would soon wait for the other duties.
            if let Duty::MergeFiles = duty {
                drop(runs);
                self.close_retired();
            }
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        for duty in [Duty::MergeMemory, Duty::Flush, Duty::MergeFiles] {
            if state.due(duty).is_some() {
                self.work[duty as usize].notify_one();
            }
        }
    }

    /// Waits for runs to merge. Returns them, whether none is older, and the number of the file to make.
    fn claim(&self, duty: Duty) -> Option<(Vec<Arc<Run>>, bool, Option<u64>)> {
        let mut state = self.state.lock();
        let runs = loop {
            self.check().ok()?;
            match state.due(duty) {
                Some(runs) => break runs.to_vec(),
                None => self.work[duty as usize].wait(&mut state),
            }
        };
        state.busy.extend_from_slice(&runs);
        let are_oldest = Arc::ptr_eq(&runs[0], &state.version.runs[0]);
        state.wants_one_file &= !(are_oldest && runs.len() == state.version.split().0.len());
        state.last_number += 1;
        Some((runs, are_oldest, (!matches!(duty, Duty::MergeMemory)).then_some(state.last_number)))
    }

    fn merge(&self, runs: &[Arc<Run>], are_oldest: bool, number: Option<u64>) -> Result<()> {
        let builder = match number {
            Some(number) => Builder::in_file(merge::entry_count(runs), &self.folder, number)?,
            None => Builder::in_memory(merge::entry_count(runs)),
        };
        // An unfinished file may be what filled the disk.
        let discard = |_: &Error| drop(number.map(|number| self.folder.remove(Name::Run(number))));
        let merged = Arc::new(merge::merge(runs, are_oldest, builder, || self.check()).inspect_err(discard)?);
        self.change(|state| {
            let is_input = |run: &Arc<Run>| runs.iter().any(|input| Arc::ptr_eq(input, run));
            state.busy.retain(|run| !is_input(run));
            let all = &mut Arc::make_mut(&mut state.version).runs;
            let first = all.iter().take_while(|run| !is_input(run)).count();
            all.splice(first..first + runs.len(), [merged]);
        });
        self.progress.notify_all();
        if number.is_some() {
            self.save(
                runs.iter().filter_map(|run| run.file()).map(|(file, receipt)| (Name::Run(receipt.number), file)),
            )?;
        }
        Ok(())
    }

    /// Writes the manifest, and then removes files that the version no longer has.
    fn save<'a>(&self, replaced: impl Iterator<Item = (Name, &'a Arc<File>)>) -> Result<()> {
        let _saving = self.saving.lock();
        self.check()?;
        manifest::save(&self.folder, &self.version())?;
        for (name, file) in replaced {
            self.state.lock().retired.push(file.clone());
            self.folder.remove(name)?;
        }
        Ok(())
    }
}
