//! An iterator over the entries of one memtable or one sorted run.

use std::{borrow::Cow, ops::Deref, sync::Arc};

use bytes::Bytes;

use super::{
    cache::Access,
    entry::{Decoder, Entry},
    file_system::ReadMode,
    index::Index,
    memtable::Memtable,
    table::{self, Table},
};
use crate::model::Result;

/// It is always at an entry.
pub struct Cursor<'a> {
    blocks: Blocks<'a>,
    block: Block<'a>,
    decoder: Decoder,
}

enum Blocks<'a> {
    Memtable { memtable: &'a Memtable, next: usize },
    Tables(TableBlocks<'a>),
}

enum Block<'a> {
    Borrowed(&'a [u8]),
    Shared(Bytes),
}

impl Deref for Block<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}

impl<'a> Cursor<'a> {
    /// Finds the first entry at or after `key`.
    pub fn in_memtable(memtable: &'a Memtable, key: &[u8]) -> Result<Option<Self>> {
        Self::seek(Blocks::Memtable { memtable, next: memtable.search(key) }, key)
    }

    /// The same in tables of one run, of which the first is the one that `key` belongs in.
    pub fn in_tables(tables: &'a [Arc<Table>], key: &[u8], access: Access) -> Result<Option<Self>> {
        let Some(table) = tables.first() else { return Ok(None) };
        let leaf_number = table.search(key, access)?;
        let leaf = table.leaf(leaf_number, access)?.unwrap_or_default();
        let next = Index::new(&leaf).search(key);
        let blocks = TableBlocks { tables, access, next_leaf: leaf_number + 1, leaf, next, readahead: Bytes::new() };
        Self::seek(Blocks::Tables(blocks), key)
    }

    fn seek(blocks: Blocks<'a>, key: &[u8]) -> Result<Option<Self>> {
        let mut cursor = Self { blocks, block: Block::Borrowed(&[]), decoder: Decoder::new() };
        while cursor.enter_next_block()? {
            if cursor.decoder.seek(&cursor.block, key)? {
                return Ok(Some(cursor));
            }
        }
        Ok(None)
    }

    pub fn key(&self) -> &[u8] {
        self.decoder.key()
    }

    /// After a move, the length of the prefix that its key shares with the one that it was at.
    pub fn shared(&self) -> usize {
        self.decoder.shared
    }

    #[inline]
    pub fn entry(&self) -> Entry<'_> {
        self.decoder.entry(&self.block)
    }

    /// Returns whether there was another entry. If not, the cursor must not be used again.
    #[inline]
    pub fn advance(&mut self) -> Result<bool> {
        while !self.decoder.advance(&self.block)? {
            if !self.enter_next_block()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The table whose first entry the cursor is at, if there is one.
    pub fn at_start_of_table(&self) -> Option<&'a Arc<Table>> {
        match &self.blocks {
            Blocks::Tables(TableBlocks { tables, next_leaf: 1, next: 1, .. }) => {
                tables.first().filter(|table| table.footer.first_key == self.key())
            }
            _ => None,
        }
    }

    /// Advances past the rest of the current table without reading it.
    pub fn skip_table(&mut self) -> Result<bool> {
        if let Blocks::Tables(blocks) = &mut self.blocks {
            blocks.enter_next_table();
        }
        Ok(self.enter_next_block()? && self.advance()?)
    }

    #[inline(never)]
    fn enter_next_block(&mut self) -> Result<bool> {
        let block = match &mut self.blocks {
            Blocks::Memtable { memtable, next } => {
                *next += 1;
                memtable.block(*next - 1).map(Block::Borrowed)
            }
            Blocks::Tables(blocks) => blocks.next_block()?.map(Block::Shared),
        };
        let Some(block) = block else { return Ok(false) };
        self.block = block;
        self.decoder.rewind();
        Ok(true)
    }
}

struct TableBlocks<'a> {
    /// The first of these is being read.
    tables: &'a [Arc<Table>],
    access: Access,
    next_leaf: usize,
    leaf: Cow<'a, Bytes>,
    /// The number of the next block among the leaf's children.
    next: usize,
    /// The leaf's remaining blocks, if they were read in one call. They lie end to end in the file.
    readahead: Bytes,
}

impl TableBlocks<'_> {
    fn next_block(&mut self) -> Result<Option<Bytes>> {
        while let Some(table) = self.tables.first() {
            let index = Index::new(&self.leaf);
            if let Some(extent) = index.child(self.next) {
                self.next += 1;
                if let Access::Cached(mode) = self.access {
                    return table.block(extent, mode).map(Some);
                }
                if self.readahead.len() < extent.length as usize {
                    let end = index.last_child().unwrap_or(extent).end().max(extent.end());
                    let length = (end - extent.start) as usize;
                    self.readahead = table.file.read(extent.start, length, ReadMode::Blocking)?.into();
                }
                return table::verify(&table.file, extent, self.readahead.split_to(extent.length as usize)).map(Some);
            }
            match table.leaf(self.next_leaf, self.access)? {
                Some(leaf) => (self.leaf, self.next_leaf, self.next) = (leaf, self.next_leaf + 1, 0),
                None => self.enter_next_table(),
            }
        }
        Ok(None)
    }

    fn enter_next_table(&mut self) {
        self.tables = self.tables.get(1..).unwrap_or_default();
        (self.leaf, self.next_leaf, self.readahead) = (Cow::default(), 0, Bytes::new());
    }
}
