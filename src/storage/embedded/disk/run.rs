//! A sorted run: tables whose ranges of keys do not overlap, in order.

use std::sync::Arc;

use super::{cache::Access, entry::is_before, table::Table};
use crate::model::Result;

/// A run has at least one table.
#[derive(Clone)]
pub struct Run {
    /// It names the run while compactions change its tables, and is not stored.
    pub id: u64,
    pub tables: Vec<Arc<Table>>,
    /// Keys before this one are hidden, because a compaction has already moved them to another run. They must
    /// not be read, since that compaction may have dropped the tombstones that covered them.
    pub start: Vec<u8>,
}

impl Run {
    pub fn entry_count(&self) -> usize {
        self.tables.iter().map(|table| table.footer.entry_count).sum()
    }

    /// The tables that have a key at or after `key`.
    pub fn tables_from(&self, key: &[u8]) -> &[Arc<Table>] {
        &self.tables[self.tables.partition_point(|table| is_before(&table.footer.last_key, key))..]
    }

    /// The table whose range has `key`.
    #[inline]
    pub fn table_of(&self, key: &[u8]) -> Option<&Table> {
        let table = self.tables_from(key).first()?;
        (!is_before(key, &table.footer.first_key) && !is_before(key, &self.start)).then_some(table)
    }

    /// A key that is one or two blocks before `key`, or else empty.
    pub fn earlier_key(&self, key: &[u8], access: Access) -> Result<Vec<u8>> {
        let before = self.tables.partition_point(|table| is_before(&table.footer.first_key, key));
        let mut keys =
            self.tables[..before].iter().rev().filter_map(|table| table.earlier_key(key, access).transpose());
        Ok(keys.next().transpose()?.unwrap_or_default())
    }

    /// The part of the run from `start` on, if there is any.
    pub fn rest(&self, start: &[u8]) -> Option<Self> {
        let start = start.max(&self.start);
        let tables = self.tables_from(start).to_vec();
        (!tables.is_empty()).then(|| Self { id: self.id, tables, start: start.to_vec() })
    }
}
