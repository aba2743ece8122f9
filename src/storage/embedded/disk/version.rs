//! A version: the runs, memtables and segments of one moment, and reads of them.

use std::{
    collections::BTreeMap,
    ops::{ControlFlow, Range},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;

use super::{
    cache::Access,
    entry::{Entry, Form, is_before},
    file_system::ReadMode,
    folder::DataFile,
    lookup,
    memtable::{Memtable, MemtableBuilder},
    merge::{self, Older},
    multi_get,
    run::Run,
    segment::{self, Segment},
    sources::Sources,
    table::Table,
};
use crate::{
    model::Result,
    storage::embedded::engine::{KeyBytes, View, Visit, VisitKey},
};

/// It holds its files open, so it stays whole after they are replaced and removed.
#[derive(Clone)]
pub struct Version {
    /// Oldest first. They hold every commit before the checkpoint.
    pub runs: Arc<[Run]>,
    /// Oldest first. They hold every commit after the checkpoint.
    pub memtables: Vec<Arc<Memtable>>,
    /// In order of their addresses.
    pub segments: Arc<[Segment]>,
    /// The position from which a start must replay the WAL.
    pub checkpoint: u64,
    /// How its scans read tables.
    pub mode: ReadMode,
    /// How many tombstones scans have stepped over since the last garbage collection. All versions share it.
    pub skipped_count: Arc<AtomicU64>,
}

impl Version {
    pub fn sources(&self) -> Sources<'_> {
        Sources { runs: &self.runs, memtables: &self.memtables }
    }

    pub fn wal_end(&self) -> u64 {
        self.memtables.last().map_or(self.checkpoint, |memtable| memtable.wal_end)
    }

    pub fn memtable_bytes(&self) -> u64 {
        self.memtables.iter().map(|memtable| memtable.bytes()).sum()
    }

    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.runs.iter().flat_map(|run| &run.tables)
    }

    pub fn table_bytes(&self) -> u64 {
        self.tables().map(|table| table.file.length()).sum()
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<DataFile>> {
        self.tables().map(|table| &table.file).chain(self.segments.iter().map(|segment| &segment.file))
    }

    /// The bytes that tables point at, by the start of their segment. Overwritten entries count until a
    /// compaction drops them.
    pub fn references(&self) -> BTreeMap<u64, u64> {
        let mut references = BTreeMap::new();
        for (start, bytes) in self.tables().flat_map(|table| &table.footer.references) {
            *references.entry(*start).or_default() += bytes;
        }
        references
    }

    /// Adds a commit that is being replayed.
    pub fn add_memtable(&mut self, memtable: Memtable) -> Result<()> {
        self.memtables.push(Arc::new(memtable));
        if let Some(chosen) = merge::choose(&self.memtables, |memtable| memtable.entry_count) {
            let first = self.memtables.len() - chosen.len();
            let merged = self.merge_memtables(first)?;
            self.memtables.splice(first.., [Arc::new(merged)]);
        }
        Ok(())
    }

    /// Makes one memtable of those from number `first` on.
    pub fn merge_memtables(&self, first: usize) -> Result<Memtable> {
        let (older, inputs) = self.memtables.split_at(first);
        let bytes = inputs.iter().map(|memtable| memtable.bytes() as usize).sum();
        let (mut older, inputs) =
            (Older::new(Sources { memtables: older, ..self.sources() }), Sources { runs: &[], memtables: inputs });
        let (mut merge, mut output) =
            (inputs.merge(&[], Access::Sequential)?, MemtableBuilder::new(inputs.entry_count(), bytes));
        while let Some(entry) = merge.entry() {
            if older.need(entry) {
                output.push(entry)?;
            }
            merge.advance_yielding()?;
        }
        Ok(output.finish(self.wal_end()))
    }

    fn value(&self, key: &[u8], mode: ReadMode) -> Result<Option<Bytes>> {
        let read = |entry: Entry| match entry.pointer()? {
            Some(pointer) => Ok(Some(segment::read(&self.segments, pointer, mode)?.into())),
            None => Ok((entry.form == Form::Inline).then(|| Bytes::copy_from_slice(entry.value))),
        };
        lookup::find(self.sources(), key, mode, read)?.unwrap_or(Ok(None))
    }

    /// Visits the live entries of a range, and gives up as [`View::scan`] does.
    fn visit(
        &self,
        range: Range<Vec<u8>>,
        tombstones: &mut usize,
        visit: impl FnMut(Entry) -> Result<ControlFlow<()>>,
    ) -> Result<Option<Vec<u8>>> {
        let before = *tombstones;
        let outcome = self.visit_uncounted(range, tombstones, visit);
        if *tombstones < before {
            self.skipped_count.fetch_add((before - *tombstones) as u64, Relaxed);
        }
        outcome
    }

    fn visit_uncounted(
        &self,
        range: Range<Vec<u8>>,
        tombstones: &mut usize,
        mut visit: impl FnMut(Entry) -> Result<ControlFlow<()>>,
    ) -> Result<Option<Vec<u8>>> {
        let mut merge = self.sources().merge(&range.start, Access::Cached(self.mode))?;
        while let Some(entry) = merge.entry().filter(|entry| is_before(entry.key, &range.end)) {
            match entry.form {
                Form::Tombstone if *tombstones == 0 => return Ok(Some(entry.key.to_vec())),
                Form::Tombstone => *tombstones -= 1,
                Form::Inline | Form::Pointer => {
                    if visit(entry)?.is_break() {
                        break;
                    }
                }
            }
            merge.advance()?;
        }
        Ok(None)
    }
}

impl View for Version {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.value(key, ReadMode::Blocking)
    }

    fn get_cached(&self, key: &[u8]) -> Option<Bytes> {
        self.value(key, ReadMode::CachedOnly).ok()?
    }

    fn without_waiting(&self) -> Option<Box<dyn View>> {
        Some(Box::new(Self { mode: ReadMode::CachedOnly, ..self.clone() }))
    }

    fn get_many(&self, keys: &[KeyBytes]) -> Vec<Result<Option<Bytes>>> {
        multi_get::by_key(self.sources(), &self.segments, keys)
    }

    fn get_numbered(&self, prefix: &[u8], numbers: &[u64]) -> Vec<Result<Option<Bytes>>> {
        multi_get::by_number(self.sources(), &self.segments, prefix, numbers)
    }

    fn scan(&self, range: Range<Vec<u8>>, tombstones: &mut usize, visit: Visit) -> Result<Option<Vec<u8>>> {
        self.visit(range, tombstones, |entry| match entry.pointer()? {
            Some(pointer) => visit(entry.key, &segment::read(&self.segments, pointer, self.mode)?),
            None => visit(entry.key, entry.value),
        })
    }

    /// The latest of the sources' own, so that the stretch is at most two blocks of each.
    fn earlier_key(&self, key: &[u8]) -> Result<Vec<u8>> {
        let in_memtables = self.memtables.iter().map(|memtable| Ok(memtable.earlier_key(key).to_vec()));
        let mut keys = self.runs.iter().map(|run| run.earlier_key(key, Access::Cached(self.mode))).chain(in_memtables);
        keys.try_fold(Vec::new(), |latest, key| Ok(latest.max(key?)))
    }

    fn scan_keys(&self, range: Range<Vec<u8>>, visit: VisitKey) -> Result<()> {
        self.visit(range, &mut { usize::MAX }, |entry| Ok(visit(entry.key))).map(drop)
    }
}
