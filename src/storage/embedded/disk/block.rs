//! Cuts sorted entries into blocks, for a memtable or a table. A block starts with a whole key, so it can be
//! decoded by itself.

use super::{
    bloom::{Filter, KeyHash},
    entry::{Entry, shared_length},
};
use crate::model::Result;

/// A lookup decodes half of a block on average, and the index has one child for each block.
const BLOCK_ENTRIES: usize = 48;
const BLOCK_BYTES: usize = 16 * 1024;

pub struct BlockBuilder {
    /// Blocks are appended here. Between blocks the owner may add to it, or empty it.
    pub bytes: Vec<u8>,
    pub entry_count: usize,
    pub last_key: Vec<u8>,
    block_start: usize,
    separator: Vec<u8>,
    /// The open block's keys enter the filter together, so that their CPU cache misses overlap.
    hashes: Vec<KeyHash>,
    filter: Filter,
}

/// A finished block, which runs from `start` to the end of the builder's bytes.
pub struct Block<'a> {
    pub separator: &'a [u8],
    pub start: usize,
    pub bytes: &'a [u8],
}

impl BlockBuilder {
    pub fn new(most_entries: usize) -> Self {
        let (bytes, last_key, separator, hashes) = Default::default();
        Self { bytes, entry_count: 0, last_key, block_start: 0, separator, hashes, filter: Filter::new(most_entries) }
    }

    /// Adds an entry whose key is after all the others, and returns whether its block is now full.
    #[inline]
    pub fn push(&mut self, entry: Entry) -> Result<bool> {
        let mut shared = shared_length(&self.last_key, entry.key);
        if self.hashes.is_empty() {
            self.block_start = self.bytes.len();
            self.separator.clear();
            self.separator.extend(entry.key.iter().take(shared + 1));
            shared = 0;
        }
        entry.encode(shared, &mut self.bytes)?;
        self.entry_count += 1;
        self.hashes.push(KeyHash::of(entry.key));
        self.last_key.clear();
        self.last_key.extend_from_slice(entry.key);
        Ok(self.hashes.len() >= BLOCK_ENTRIES || self.bytes.len() - self.block_start >= BLOCK_BYTES)
    }

    /// Returns `None` if no entry was added since the last block.
    pub fn end_block(&mut self) -> Option<Block<'_>> {
        if self.hashes.is_empty() {
            return None;
        }
        self.hashes.drain(..).for_each(|hash| self.filter.insert(hash));
        Some(Block { separator: &self.separator, start: self.block_start, bytes: &self.bytes[self.block_start..] })
    }

    /// The filter of the keys in all the finished blocks.
    pub fn take_filter(&mut self) -> Filter {
        self.filter.shrink_to(self.entry_count);
        Filter(std::mem::take(&mut self.filter.0))
    }
}
