//! Garbage collection, which gives back the space of dead entries and values, and erases them.
//!
//! A collection flushes, and compacts all runs into one. That drops every dead entry, and leaves an exact
//! count of the live bytes in each segment. Items that were written together tend to expire together, so most
//! segments then have none, and are removed. From the sparsest of the others, further compactions relocate the
//! live values to value files. None of this goes through the WAL, so it cannot race with a commit.

use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed, time::Duration};

use super::{compaction::Compaction, erasure::ErasureMark, flush, tree::Tree, version::Version};
use crate::model::Result;

/// A collection relocates values until the garbage is at most this share of the live data.
const GARBAGE_PERCENT: u64 = 30;
/// A segment that is denser than this is not worth copying for its space.
const DENSE_PERCENT: u64 = 90;
/// Segments shorter than this are combined once there are more than a few, since each holds a descriptor.
const SHORT_SEGMENT_MIB: u64 = 4;
const MOST_SHORT_SEGMENTS: usize = 16;
/// Victims are emptied in batches, since their copies take room until a batch ends.
const SMALLEST_BATCH_MIB: u64 = 32;
const BATCHES_PER_STORE: u64 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// Drops the dead entries, and leaves the values where they are.
    Tombstones,
    /// Gives back most of the space for little copying.
    Space,
    /// Leaves nothing in any file that was dead at this time.
    Erase { now: Duration },
}

/// A finished segment, and how much of it is in use.
struct Candidate {
    start: u64,
    is_wal: bool,
    bytes: u64,
    live_bytes: u64,
}

/// Only one thread may call this.
pub fn collect(tree: &Tree, goal: Goal) -> Result<()> {
    tree.update(|state| {
        let usage = tree.usage(state);
        state.space.begin_collection(usage);
    });
    let outcome = compact_and_relocate(tree, goal);
    tree.close_removed_files();
    tree.resize_reserve();
    tree.update(|state| match outcome {
        Ok(()) => {
            let (usage, entry_count) = (tree.usage(state), state.version.sources().entry_count());
            match goal {
                // It has left dead values in the files, which must not be taken for live data.
                Goal::Tombstones => state.space.abandon_collection(),
                Goal::Space | Goal::Erase { .. } => state.space.finish_collection(usage, entry_count),
            }
            state.version.skipped_count.store(0, Relaxed);
            state.statistics.collection_count += 1;
        }
        Err(_) => state.space.abandon_collection(),
    });
    outcome
}

fn compact_and_relocate(tree: &Tree, goal: Goal) -> Result<()> {
    let position = tree.rotate_wal()?;
    flush::flush(tree)?;
    let mut compaction = Compaction::of_all_runs(tree);
    finish(tree, &mut compaction)?;
    // Newer runs point only at what was committed after the rotation, so this one has every value of the victims.
    for victims in plan(tree, position, goal) {
        compaction.restart(victims);
        finish(tree, &mut compaction)?;
    }
    compaction.read_error.take().map_or(Ok(()), Err)?;
    if let Goal::Erase { now } = goal {
        tree.update(|state| state.erasure.finish(ErasureMark { position, time: now }));
        tree.install(|_| {})?;
    }
    Ok(())
}

fn finish(tree: &Tree, compaction: &mut Compaction) -> Result<()> {
    while compaction.step()? {
        tree.close_removed_files();
    }
    Ok(())
}

/// Divides the segments to empty into batches, the sparsest first.
fn plan(tree: &Tree, position: u64, goal: Goal) -> Vec<BTreeSet<u64>> {
    let (version, mib, is_disk_full) = (tree.version(), tree.folder.mib, tree.folder.reserve.is_released());
    let candidates = candidates(&version, position);
    let live_bytes = version.table_bytes() + candidates.iter().map(|segment| segment.live_bytes).sum::<u64>();
    let mut garbage: u64 = candidates.iter().map(|segment| segment.bytes - segment.live_bytes).sum();
    let (tolerated, batch_limit) = match is_disk_full {
        true => (0, mib + live_bytes / 64),
        false => (live_bytes / 100 * GARBAGE_PERCENT, (SMALLEST_BATCH_MIB * mib).max(live_bytes / BATCHES_PER_STORE)),
    };
    let is_short = |segment: &Candidate| segment.bytes < SHORT_SEGMENT_MIB * mib;
    let has_many_short = candidates.iter().filter(|segment| is_short(segment)).count() > MOST_SHORT_SEGMENTS;

    let (mut batches, mut batch_bytes) = (Vec::<BTreeSet<u64>>::new(), 0);
    for segment in &candidates {
        let is_wanted = match goal {
            Goal::Tombstones => false,
            Goal::Space => garbage > tolerated && segment.live_bytes * 100 < segment.bytes * DENSE_PERCENT,
            // A WAL segment also holds keys and short values, which may be dead though all its long values live.
            Goal::Erase { .. } => segment.is_wal || segment.live_bytes < segment.bytes,
        };
        if is_wanted || has_many_short && is_short(segment) {
            garbage -= segment.bytes - segment.live_bytes;
            batch_bytes += segment.live_bytes;
            match batches.last_mut().filter(|_| batch_bytes <= batch_limit) {
                Some(batch) => _ = batch.insert(segment.start),
                None => {
                    batches.push([segment.start].into());
                    batch_bytes = segment.live_bytes;
                }
            }
        }
    }
    batches
}

/// The value files and the WAL segments before `position`, the sparsest first.
fn candidates(version: &Version, position: u64) -> Vec<Candidate> {
    let references = version.references();
    let finished = version.segments.iter().filter(|segment| !segment.is_wal() || segment.start < position);
    let mut candidates: Vec<_> = finished
        .map(|segment| {
            let live_bytes = references.get(&segment.start).copied().unwrap_or(0);
            let bytes = segment.file.length().max(live_bytes);
            Candidate { start: segment.start, is_wal: segment.is_wal(), bytes, live_bytes }
        })
        .collect();
    candidates.sort_by_key(|segment| segment.live_bytes * 100 / segment.bytes.max(1));
    candidates
}
