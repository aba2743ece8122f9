//! A compaction merges neighbouring sorted runs into one, and drops the entries that newer ones have replaced.
//!
//! It goes through the keys in steps. Each step writes about one table, and installs it in place of that range
//! of the inputs. So a compaction needs little memory and spare disk whatever its size, and a crash loses one
//! step. A table whose range no other input has a key in is moved to the output without being rewritten.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    cache::Access,
    entry::Entry,
    merge::Older,
    output::Output,
    run::Run,
    segment::{self, SequentialReader},
    sources::Sources,
    state::State,
    table::Table,
    tree::Tree,
    version::Version,
};
use crate::model::{Error, Result};

/// No other compaction can take its runs until it is dropped.
pub struct Compaction<'a> {
    tree: &'a Tree,
    /// The ids of the runs that it reads, and of the one that it writes.
    inputs: Vec<u64>,
    output: u64,
    /// The starts of the segments whose values it relocates to new value files.
    victims: BTreeSet<u64>,
    values: SequentialReader,
    /// Why a victim could not be read. That segment keeps its values, and the compaction goes on.
    pub read_error: Option<Error>,
}

impl<'a> Compaction<'a> {
    /// Takes the runs that the size-tiered policy chooses, if it chooses any.
    pub fn due(tree: &'a Tree) -> Option<Self> {
        let mut state = tree.state.lock();
        let inputs = state.runs_to_compact()?.iter().map(|run| run.id).collect();
        Some(Self::claim(tree, &mut state, inputs))
    }

    /// Takes every run. Other compactions give theirs up after their current step.
    pub fn of_all_runs(tree: &'a Tree) -> Self {
        let mut state = tree.state.lock();
        state.are_runs_wanted = true;
        tree.progress.wait_while(&mut state, |state| !state.busy_runs.is_empty());
        state.are_runs_wanted = false;
        let inputs = state.version.runs.iter().map(|run| run.id).collect();
        Self::claim(tree, &mut state, inputs)
    }

    /// Begins again with the finished output as the only input, to relocate the values that lie in `victims`.
    pub fn restart(&mut self, victims: BTreeSet<u64>) {
        let mut state = self.tree.state.lock();
        state.busy_runs.retain(|id| !self.inputs.contains(id));
        (self.inputs, self.output, self.victims) = (vec![self.output], self.tree.next_number(), victims);
        state.busy_runs.insert(self.output);
    }

    fn claim(tree: &'a Tree, state: &mut State, inputs: Vec<u64>) -> Self {
        let output = tree.next_number();
        state.busy_runs.extend(inputs.iter().chain([&output]));
        Self { tree, inputs, output, victims: BTreeSet::new(), values: SequentialReader::default(), read_error: None }
    }

    /// Returns whether there is more to do. The store is whole after each step, so the rest may be left undone.
    pub fn step(&mut self) -> Result<bool> {
        let (tree, version) = (self.tree, self.tree.version());
        let Some(first) = version.runs.iter().position(|run| self.inputs.contains(&run.id)) else { return Ok(false) };
        let count = version.runs[first..].iter().take_while(|run| self.inputs.contains(&run.id)).count();
        let inputs = Sources { runs: &version.runs[first..first + count], memtables: &[] };
        let older_count = version.runs[..first].iter().take_while(|run| run.id != self.output).count();
        let older = Sources { runs: &version.runs[..older_count], memtables: &[] };

        let (mut merge, mut output) =
            (inputs.merge(&[], Access::Sequential)?, Output::new(tree, &version, inputs.entry_count()));
        let mut covered = Older::new(older);
        while let Some(entry) = merge.entry().filter(|_| !output.is_full()) {
            tree.folder.check()?;
            if let Some(table) = merge.whole_table().filter(|table| self.can_reuse(table, &output, older)) {
                output.reuse(table.clone())?;
                merge.skip_table()?;
                continue;
            }
            if covered.need(entry) {
                self.push(entry, &version, &mut output)?;
            }
            merge.advance_yielding()?;
        }

        let next_key = merge.entry().map(|entry| entry.key);
        let written = output.install(|version, tables| self.edit(version, tables, next_key))?;
        let statistics = &mut tree.state.lock().statistics;
        statistics.compaction_count += u64::from(next_key.is_none());
        statistics.compaction_bytes += written.table_bytes;
        statistics.relocation_bytes += written.value_bytes;
        Ok(next_key.is_some())
    }

    /// Small tables are rewritten so that they cannot pile up. In the oldest run a tombstone hides nothing, and
    /// its key must be erased.
    fn can_reuse(&self, table: &Table, output: &Output, older: Sources) -> bool {
        table.file.length() >= output.table_target_bytes / 4
            && (table.footer.tombstone_count == 0 || !older.runs.is_empty())
            && !table.footer.references.iter().any(|(start, _)| self.victims.contains(start))
    }

    fn push(&mut self, entry: Entry, version: &Version, output: &mut Output) -> Result<()> {
        if !self.victims.is_empty()
            && let Some(pointer) = entry.pointer()?
            && let segment = segment::locate(&version.segments, pointer.address)?
            && self.victims.contains(&segment.start)
        {
            match self.values.read(segment, pointer) {
                Ok(value) => return output.push_relocated(entry, pointer, value),
                Err(error) => {
                    self.victims.remove(&segment.start);
                    self.read_error = Some(error);
                }
            }
        }
        output.push(entry)
    }

    /// Adds a step's tables to the output run, which lies just before the inputs, and cuts the inputs at `next_key`.
    fn edit(&self, version: &mut Version, tables: &[Arc<Table>], next_key: Option<&[u8]>) {
        let is_ours = |run: &&Run| run.id == self.output || self.inputs.contains(&run.id);
        let mut runs: Vec<Run> = version.runs.iter().take_while(|run| !is_ours(run)).cloned().collect();
        let later = &version.runs[runs.len()..];

        let earlier_tables = later.iter().filter(|run| run.id == self.output).flat_map(|run| &run.tables);
        let tables: Vec<_> = earlier_tables.chain(tables).cloned().collect();
        runs.extend((!tables.is_empty()).then(|| Run { id: self.output, tables, start: Vec::new() }));
        runs.extend(later.iter().filter(|run| self.inputs.contains(&run.id)).filter_map(|run| run.rest(next_key?)));
        runs.extend(later.iter().filter(|run| !is_ours(run)).cloned());
        version.runs = runs.into();
    }
}

impl Drop for Compaction<'_> {
    fn drop(&mut self) {
        self.tree.update(|state| state.busy_runs.retain(|id| *id != self.output && !self.inputs.contains(id)));
    }
}

/// Runs the compaction that is due, if any, until it ends or garbage collection wants its runs.
pub fn compact(tree: &Tree) -> Result<()> {
    if let Some(mut compaction) = Compaction::due(tree) {
        while compaction.step()? && !tree.state.lock().are_runs_wanted {
            tree.close_removed_files();
        }
    }
    Ok(())
}
