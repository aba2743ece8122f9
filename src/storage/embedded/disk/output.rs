//! The new files of a flush, or of one step of a compaction: tables, and a value file for relocated values.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{
    entry::{Entry, Pointer},
    folder::{DataFile, Name},
    segment::{self, Segment},
    table::Table,
    table_writer::TableWriter,
    tree::{self, Tree},
    version::Version,
};
use crate::model::{Error, Result};

const SMALLEST_TABLE_TARGET_MIB: u64 = 8;
/// Every table holds a descriptor, so in a large store a new one is a fixed share of them all.
const TABLES_PER_STORE: u64 = 64;
/// A filter's size is fixed before its table is written, for entries of this size. With smaller ones the table
/// ends when its filter is full.
const SMALL_ENTRY_BYTES: u64 = 32;

/// Dropping it removes the files, unless they were installed.
pub struct Output<'a> {
    tree: &'a Tree,
    segments: &'a [Segment],
    pub table_target_bytes: u64,
    entries_per_table: usize,
    value_target_bytes: u64,
    /// Finished tables in order, reused ones included.
    tables: Vec<Arc<Table>>,
    writer: Option<TableWriter<'a>>,
    finished_table_bytes: u64,
    value_file: Option<Segment>,
    /// The values that follow those already written to the value file.
    values: Vec<u8>,
    drafts: Vec<Arc<DataFile>>,
}

impl<'a> Output<'a> {
    pub fn new(tree: &'a Tree, version: &'a Version, most_entries: usize) -> Self {
        let target = (SMALLEST_TABLE_TARGET_MIB * tree.folder.mib).max(version.table_bytes() / TABLES_PER_STORE);
        Self {
            tree,
            segments: &version.segments,
            table_target_bytes: target,
            entries_per_table: most_entries.min((target / SMALL_ENTRY_BYTES) as usize),
            value_target_bytes: segment::target_bytes(&tree.folder),
            tables: Vec::new(),
            writer: None,
            finished_table_bytes: 0,
            value_file: None,
            values: Vec::new(),
            drafts: Vec::new(),
        }
    }

    /// Whether it has written enough for one step of a compaction.
    pub fn is_full(&self) -> bool {
        self.is_table_full()
            || self.finished_table_bytes >= self.table_target_bytes
            || self.value_bytes() >= self.value_target_bytes
    }

    pub fn push(&mut self, entry: Entry) -> Result<()> {
        let reference = match entry.pointer()? {
            Some(pointer) => Some((segment::locate(self.segments, pointer.address)?.start, pointer.length)),
            None => None,
        };
        self.push_referring(entry, reference)
    }

    /// Copies a value to the value file, and adds its entry with the new address. It keeps its old checksum,
    /// so a damaged value still shows as damaged.
    pub fn push_relocated(&mut self, entry: Entry, old: Pointer, value: &[u8]) -> Result<()> {
        let start = match &self.value_file {
            Some(segment) => segment.start,
            None => {
                let start = self.tree.next_value_address.load(Relaxed);
                self.value_file = Some(Segment { start, file: self.create(Name::Values(start))? });
                start
            }
        };
        let pointer = Pointer { address: start + self.value_bytes(), ..old };
        self.tree.next_value_address.store(pointer.address + u64::from(pointer.length), Relaxed);
        self.values.extend_from_slice(value);
        if self.values.len() as u64 >= self.tree.folder.mib {
            self.write_values()?;
        }
        self.push_referring(Entry { value: &pointer.encode(), ..entry }, Some((start, pointer.length)))
    }

    /// Adds an existing table as it is.
    pub fn reuse(&mut self, table: Arc<Table>) -> Result<()> {
        self.finish_table()?;
        self.tables.push(table);
        Ok(())
    }

    /// Makes the files durable, and installs an edit that is given the tables.
    pub fn install(mut self, edit: impl Fn(&mut Version, &[Arc<Table>])) -> Result<Written> {
        self.finish_table()?;
        self.write_values()?;
        // Without this, a crash could keep the new manifest and lose the name of a file that it lists.
        if !self.drafts.is_empty() {
            self.tree.folder.sync_names()?;
        }
        let outcome = self.tree.install(|version| {
            edit(version, &self.tables);
            self.value_file.iter().for_each(|segment| tree::add_segment(version, segment.clone()));
        });
        // After any other error the manifest on disk may list the files, so the next start must decide.
        if !outcome.as_ref().is_err_and(Error::is_disk_full) {
            self.drafts.clear();
        }
        outcome.map(|()| Written { table_bytes: self.finished_table_bytes, value_bytes: self.value_bytes() })
    }

    fn push_referring(&mut self, entry: Entry, reference: Option<(u64, u32)>) -> Result<()> {
        if self.is_table_full() || self.begins_other_keys(entry.key) {
            self.finish_table()?;
        }
        let writer = match &mut self.writer {
            Some(writer) => writer,
            None => {
                let number = self.tree.next_number();
                let file = self.create(Name::Table(number))?;
                self.writer.insert(TableWriter::new(&self.tree.folder, file, number, self.entries_per_table))
            }
        };
        if let Some((segment_start, bytes)) = reference {
            writer.reference(segment_start, bytes);
        }
        writer.push(entry)
    }

    /// Keys with another first byte begin a table, unless the last one is still small. A table of keys that were
    /// written in order then overlaps no other, and compactions need not rewrite it.
    fn begins_other_keys(&self, key: &[u8]) -> bool {
        let should_end = |writer: &TableWriter| {
            writer.last_key().first() != key.first() && writer.bytes() >= self.table_target_bytes / 4
        };
        self.writer.as_ref().is_some_and(should_end)
    }

    fn is_table_full(&self) -> bool {
        let is_full = |writer: &TableWriter| {
            writer.bytes() >= self.table_target_bytes || writer.entry_count() >= self.entries_per_table
        };
        self.writer.as_ref().is_some_and(is_full)
    }

    fn finish_table(&mut self) -> Result<()> {
        if let Some(writer) = self.writer.take() {
            let table = writer.finish(self.tree.cache.clone())?;
            self.finished_table_bytes += table.file.length();
            self.tables.push(Arc::new(table));
        }
        Ok(())
    }

    fn value_bytes(&self) -> u64 {
        self.value_file.as_ref().map_or(0, |segment| segment.file.length()) + self.values.len() as u64
    }

    fn write_values(&mut self) -> Result<()> {
        if let Some(segment) = &self.value_file {
            self.tree.folder.append(&segment.file, &self.values)?;
            self.values.clear();
        }
        Ok(())
    }

    fn create(&mut self, name: Name) -> Result<Arc<DataFile>> {
        self.tree.folder.create(name).inspect(|file| self.drafts.push(file.clone()))
    }
}

impl Drop for Output<'_> {
    /// An unfinished file may be what filled the disk.
    fn drop(&mut self) {
        self.drafts.iter().for_each(|file| _ = self.tree.folder.remove(file));
    }
}

pub struct Written {
    pub table_bytes: u64,
    pub value_bytes: u64,
}
