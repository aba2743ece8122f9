//! Keeps the memtables few and small, by merging them in memory and by flushing them to a sorted run.

use std::sync::Arc;

use super::{cache::Access, merge::Older, output::Output, run::Run, sources::Sources, tree::Tree, version::Version};
use crate::model::Result;

/// Merges the newest memtables, if there are enough of like size. Only one thread may call this.
pub fn merge_memtables(tree: &Tree) -> Result<()> {
    let state = tree.state.lock();
    let (Some(first), version) = (state.memtables_to_merge(), state.version.clone()) else { return Ok(()) };
    drop(state);
    let (merged, inputs) = (Arc::new(version.merge_memtables(first)?), &version.memtables[first..]);
    tree.update(|state| {
        // A flush that began meanwhile has taken all of the inputs, and may have dropped them already.
        if let Some(first) = state.version.memtables.iter().position(|memtable| Arc::ptr_eq(memtable, &inputs[0])) {
            Arc::make_mut(&mut state.version).memtables.splice(first..first + inputs.len(), [merged]);
        }
    });
    Ok(())
}

/// Writes all the memtables to a new run, which moves the checkpoint past every commit so far.
pub fn flush(tree: &Tree) -> Result<()> {
    let _flushing = tree.flushing.lock();
    let version = tree.update(|state| {
        state.flushing_until = state.version.wal_end();
        state.version.clone()
    });
    let outcome = write_run(tree, &version);
    tree.update(|state| state.flushing_until = 0);
    outcome
}

fn write_run(tree: &Tree, version: &Version) -> Result<()> {
    let mut older = Older::new(Sources { runs: &version.runs, memtables: &[] });
    let inputs = Sources { runs: &[], memtables: &version.memtables };
    let (mut merge, mut output) =
        (inputs.merge(&[], Access::Sequential)?, Output::new(tree, version, inputs.entry_count()));
    while let Some(entry) = merge.entry() {
        tree.folder.check()?;
        if older.need(entry) {
            output.push(entry)?;
        }
        merge.advance_yielding()?;
    }
    let (id, checkpoint) = (tree.next_number(), version.wal_end());
    let written = output.install(|version, tables| {
        let run = (!tables.is_empty()).then(|| Run { id, tables: tables.to_vec(), start: Vec::new() });
        version.runs = version.runs.iter().cloned().chain(run).collect();
        version.memtables.retain(|memtable| memtable.wal_end > checkpoint);
        version.checkpoint = checkpoint;
    })?;
    let statistics = &mut tree.state.lock().statistics;
    statistics.flush_count += 1;
    statistics.flush_bytes += written.table_bytes;
    Ok(())
}
