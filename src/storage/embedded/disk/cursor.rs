//! An iterator over the entries of one memtable or one sorted run.

use std::{borrow::Cow, ops::Deref, sync::Arc};

use bytes::Bytes;

use super::{
    cache::{Access, Cached},
    entry::{Decoder, Entry},
    file_system::ReadMode,
    index::{Extent, Index},
    memtable::Memtable,
    table::{self, Table},
};
use crate::model::Result;

/// A scan puts only this many blocks of each run in the block cache. A longer one would evict the blocks that lookups
/// need, and is quicker to read ahead.
const CACHED_BLOCKS: usize = 2;
/// More than most leaves have.
const READAHEAD_BLOCKS: usize = 64;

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
    Cached(Cached),
    ReadAhead(Bytes),
}

impl Deref for Block<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Cached(bytes) => bytes,
            Self::ReadAhead(bytes) => bytes,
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
        let (next_leaf, readahead) = (leaf_number + 1, Readahead::default());
        let blocks = TableBlocks { tables, access, next_leaf, leaf, next, read_count: 0, readahead };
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
            Blocks::Tables(blocks) => blocks.next_block()?,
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
    leaf: Cow<'a, Cached>,
    /// The number of the next block among the leaf's children.
    next: usize,
    /// How many blocks it has given.
    read_count: usize,
    readahead: Readahead,
}

impl TableBlocks<'_> {
    fn next_block(&mut self) -> Result<Option<Block<'static>>> {
        while let Some(table) = self.tables.first() {
            if let Some(extent) = Index::new(&self.leaf).child(self.next) {
                let block = self.read(table, extent);
                (self.next, self.read_count) = (self.next + 1, self.read_count + 1);
                return block.map(Some);
            }
            match table.leaf(self.next_leaf, self.access)? {
                Some(leaf) => (self.leaf, self.next_leaf, self.next) = (leaf, self.next_leaf + 1, 0),
                None => self.enter_next_table(),
            }
        }
        Ok(None)
    }

    /// `extent` is that of the next block.
    fn read(&mut self, table: &Table, extent: Extent) -> Result<Block<'static>> {
        let through_cache = |mode| table.block(extent, mode).map(Block::Cached);
        if !self.readahead.covers(extent) {
            self.readahead = match self.access {
                Access::Sequential => self.read_ahead(table, extent, READAHEAD_BLOCKS, ReadMode::Blocking)?,
                Access::Cached(mode) if self.read_count < CACHED_BLOCKS => return through_cache(mode),
                Access::Cached(_) if let Some(block) = table.cached_block(extent) => return Ok(Block::Cached(block)),
                // It reads as much again as it has read, so at most half is wasted. A later block may be unreadable.
                Access::Cached(mode) => {
                    match self.read_ahead(table, extent, self.read_count.min(READAHEAD_BLOCKS), mode) {
                        Ok(readahead) => readahead,
                        Err(_) => return through_cache(mode),
                    }
                }
            };
        }
        table::verify(&table.file, extent, self.readahead.slice(extent)).map(Block::ReadAhead)
    }

    /// The next block, and up to `count` more of its leaf.
    fn read_ahead(&self, table: &Table, next: Extent, count: usize, mode: ReadMode) -> Result<Readahead> {
        let index = Index::new(&self.leaf);
        let end = index.child(self.next + count).or(index.last_child()).unwrap_or(next).end().max(next.end());
        Ok(Readahead {
            start: next.start,
            bytes: table.file.read(next.start, (end - next.start) as usize, mode)?.into(),
        })
    }

    fn enter_next_table(&mut self) {
        self.tables = self.tables.get(1..).unwrap_or_default();
        (self.leaf, self.next_leaf, self.readahead) = (Cow::default(), 0, Readahead::default());
    }
}

/// A stretch of a table's file. A leaf's blocks need not fill it, since the index of a salvaged table leaves some out.
#[derive(Default)]
struct Readahead {
    start: u64,
    bytes: Bytes,
}

impl Readahead {
    fn covers(&self, extent: Extent) -> bool {
        self.start <= extent.start && extent.end() <= self.start + self.bytes.len() as u64
    }

    /// It must cover the extent.
    fn slice(&self, extent: Extent) -> Bytes {
        self.bytes.slice((extent.start - self.start) as usize..(extent.end() - self.start) as usize)
    }
}
