//! The lowest keys of an unordered stream, in bounded memory.
//!
//! A window that is over its limits drops its highest entry, and from then on admits no key at or
//! above that one. So what it holds is always complete: every key between its start and its last
//! entry, with every update made to them. The dropped keys are left for a later page.

use std::collections::{BTreeMap, btree_map};

use super::QueryError;
use super::limits::MAX_MEMORY_BYTES;

/// Roughly what the map and the allocator add to an entry.
pub const ENTRY_OVERHEAD_BYTES: usize = 128;

/// Something that knows how much memory it owns.
pub trait Weigh {
    fn bytes(&self) -> usize;
}

#[derive(Debug)]
pub struct Window<T> {
    entries: BTreeMap<Vec<u8>, T>,
    bytes: usize,
    /// `None` if nothing may be dropped.
    max_entries: Option<usize>,
    /// While this is set, it keeps as many entries as its bytes allow.
    pub is_wide: bool,
    max_bytes: usize,
    after: Option<Vec<u8>>,
    /// The keys from this one on are left for a later page. Its owner may set it while it is empty.
    pub end: Option<Vec<u8>>,
}

impl<T: Weigh> Window<T> {
    /// Keeps the lowest keys above `after`: as many as the limits allow, and at least one.
    pub fn lowest(after: Option<&[u8]>, max_entries: usize, max_bytes: usize) -> Self {
        Self { max_entries: Some(max_entries), max_bytes, after: after.map(<[u8]>::to_vec), ..Self::complete() }
    }

    /// Keeps every key, or fails.
    pub fn complete() -> Self {
        Self {
            entries: BTreeMap::new(),
            bytes: 0,
            max_entries: None,
            is_wide: false,
            max_bytes: MAX_MEMORY_BYTES,
            after: None,
            end: None,
        }
    }

    pub fn admits(&self, key: &[u8]) -> bool {
        self.after.as_deref() < Some(key) && self.end.as_deref().is_none_or(|end| key < end)
    }

    /// Whether there are keys above those it holds.
    pub fn has_dropped(&self) -> bool {
        self.end.is_some()
    }

    pub fn first(&self) -> Option<&T> {
        self.entries.values().next()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// If the key is admitted, changes its entry, having made it with `new` if there was none.
    pub fn update(
        &mut self,
        key: &[u8],
        new: impl FnOnce() -> T,
        change: impl FnOnce(&mut T) -> Result<(), QueryError>,
    ) -> Result<(), QueryError> {
        if !self.admits(key) {
            return Ok(());
        }
        // Keys often come in order, and then one search is enough.
        let is_highest = self.entries.last_key_value().is_none_or(|(highest, _)| &highest[..] < key);
        let entry = match (!is_highest).then(|| self.entries.get_mut(key)).flatten() {
            Some(entry) => {
                self.bytes -= weigh(key, entry);
                entry
            }
            None => self.entries.entry(key.to_vec()).or_insert_with(new),
        };
        let changed = change(entry);
        self.bytes += weigh(key, entry);
        changed?;

        while let Some(max_entries) = self.max_entries
            && self.entries.len() > 1
            && ((self.entries.len() > max_entries && !self.is_wide) || self.bytes > self.max_bytes)
            && let Some((key, entry)) = self.entries.pop_last()
        {
            self.bytes -= weigh(&key, &entry);
            self.end = Some(key);
        }
        if self.bytes > MAX_MEMORY_BYTES {
            return Err(QueryError::MemoryLimit);
        }
        Ok(())
    }
}

impl<T> IntoIterator for Window<T> {
    type Item = (Vec<u8>, T);
    type IntoIter = btree_map::IntoIter<Vec<u8>, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.entries.into_iter()
    }
}

fn weigh(key: &[u8], entry: &impl Weigh) -> usize {
    ENTRY_OVERHEAD_BYTES + key.len() + entry.bytes()
}
