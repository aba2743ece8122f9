//! A memtable: the sorted entries of one commit, or of several that were merged. It never changes once built,
//! so readers need no lock.

use bytes::Bytes;

use super::{
    block::BlockBuilder,
    bloom::Filter,
    entry::Entry,
    index::{Extent, Index, IndexBuilder},
};
use crate::model::Result;

pub struct Memtable {
    /// The encoded entries, block after block.
    pub entries: Bytes,
    pub entry_count: usize,
    pub filter: Filter,
    index: Bytes,
    /// Together with all that is older, it holds every commit up to this position of the WAL.
    pub wal_end: u64,
}

impl Memtable {
    pub fn bytes(&self) -> u64 {
        (self.entries.len() + self.index.len()) as u64
    }

    /// The number of the block that `key` belongs in.
    pub fn search(&self, key: &[u8]) -> usize {
        Index::new(&self.index).search(key)
    }

    /// The start of the block before the one that `key` belongs in, if there is one.
    pub fn earlier_key(&self, key: &[u8]) -> &[u8] {
        self.search(key).checked_sub(1).map_or(&[], |number| Index::new(&self.index).separator(number))
    }

    /// The only block that can have `key`.
    pub fn block_of(&self, key: &[u8]) -> &[u8] {
        self.block(self.search(key)).unwrap_or_default()
    }

    pub fn block(&self, number: usize) -> Option<&[u8]> {
        let block = Index::new(&self.index).child(number)?;
        self.entries.get(block.start as usize..block.end() as usize)
    }
}

/// Makes a memtable of entries that are pushed in order.
pub struct MemtableBuilder {
    blocks: BlockBuilder,
    index: IndexBuilder,
}

impl MemtableBuilder {
    /// `bytes` is about what the entries will take. A buffer that grew to that would hold up to twice as much.
    pub fn new(most_entries: usize, bytes: usize) -> Self {
        let mut blocks = BlockBuilder::new(most_entries);
        blocks.bytes.reserve_exact(bytes);
        Self { blocks, index: IndexBuilder::default() }
    }

    pub fn push(&mut self, entry: Entry) -> Result<()> {
        if self.blocks.push(entry)? {
            self.end_block();
        }
        Ok(())
    }

    pub fn entries(&self) -> &[u8] {
        &self.blocks.bytes
    }

    pub fn finish(mut self, wal_end: u64) -> Memtable {
        self.end_block();
        let filter = self.blocks.take_filter();
        let BlockBuilder { mut bytes, entry_count, .. } = self.blocks;
        bytes.shrink_to_fit();
        Memtable { entries: bytes.into(), entry_count, filter, index: self.index.finish(), wal_end }
    }

    fn end_block(&mut self) {
        if let Some(block) = self.blocks.end_block() {
            let extent = Extent { start: block.start as u64, length: block.bytes.len() as u32, checksum: 0 };
            self.index.push(block.separator, extent);
        }
    }
}
