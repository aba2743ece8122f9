//! A table (an SSTable): sorted entries in a file that never changes.
//!
//! ```text
//! blocks | leaf index page | blocks | leaf index page | ... | upper index pages | filter pages | footer
//! ```
//!
//! The index is a B+ tree whose leaves point at blocks. In an upper page, a child's `start` is the number of
//! an index page. The [`Footer`] is in postcard, and is all that stays in memory. The manifest holds the
//! footer's checksum, the footer holds those of the pages, and the leaves hold those of the blocks.

use std::{
    borrow::Cow,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    bloom::{KeyHash, word_at},
    cache::{Access, Cache, Cached},
    file_system::{OpenMode, ReadMode},
    folder::{DataFile, Folder, Name},
    index::{Extent, Index},
};
use crate::model::{Error, Result};

pub const FILTER_PAGE_BYTES: usize = 4096;

/// What the manifest needs to open a table.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct TableHandle {
    pub number: u64,
    pub footer: Extent,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Footer {
    pub first_key: Vec<u8>,
    pub last_key: Vec<u8>,
    pub entry_count: usize,
    pub tombstone_count: usize,
    /// For each segment that the table points into, the segment's start and the bytes of those values.
    pub references: Vec<(u64, u64)>,
    /// The leaves come first and in order, and the root is last.
    pub index: Vec<Page>,
    pub leaf_count: usize,
    pub filter: Vec<Page>,
    pub filter_bytes: usize,
}

/// A page of the index or the filter.
#[derive(Serialize, Deserialize)]
pub struct Page {
    extent: Extent,
    #[serde(skip)]
    pinned: OnceLock<Cached>,
}

impl Page {
    pub fn at(extent: Extent) -> Self {
        Self { extent, pinned: OnceLock::new() }
    }

    /// A page that is not in the file, and so stays in memory.
    pub fn resident(bytes: &[u8]) -> Self {
        Self { extent: Extent::default(), pinned: Cached::from(bytes).into() }
    }
}

pub struct Table {
    pub handle: TableHandle,
    pub footer: Footer,
    pub file: Arc<DataFile>,
    cache: Arc<Cache>,
    pinned_bytes: AtomicU64,
}

impl Table {
    pub fn new(handle: TableHandle, footer: Footer, file: Arc<DataFile>, cache: Arc<Cache>) -> Self {
        Self { handle, footer, file, cache, pinned_bytes: AtomicU64::new(0) }
    }

    pub fn open(folder: &Folder, handle: TableHandle, cache: Arc<Cache>) -> Result<Self> {
        let file = folder.open(Name::Table(handle.number), OpenMode::Read)?;
        let footer =
            postcard::from_bytes(&read_extent(&file, handle.footer, ReadMode::Blocking)?).map_err(Error::damaged)?;
        Ok(Self::new(handle, footer, file, cache))
    }

    /// The word of the Bloom filter that a key is tested against.
    pub fn filter_word(&self, key: KeyHash, access: Access) -> Result<u64> {
        let offset = key.offset(self.footer.filter_bytes);
        let Some(page) = self.footer.filter.get(offset / FILTER_PAGE_BYTES) else { return Ok(0) };
        Ok(word_at(&self.page(page, access)?, offset % FILTER_PAGE_BYTES))
    }

    /// The same, if its page is pinned.
    #[inline]
    pub fn pinned_filter_word(&self, key: KeyHash) -> Option<u64> {
        let offset = key.offset(self.footer.filter_bytes);
        Some(word_at(self.footer.filter.get(offset / FILTER_PAGE_BYTES)?.pinned.get()?, offset % FILTER_PAGE_BYTES))
    }

    /// The number of the leaf that `key` belongs in.
    pub fn search(&self, key: &[u8], access: Access) -> Result<usize> {
        let mut number = self.footer.index.len().saturating_sub(1);
        while let Some(page) = self.footer.index.get(number).filter(|_| number >= self.footer.leaf_count) {
            let page = self.page(page, access)?;
            let index = Index::new(&page);
            let child = index.child(index.search(key)).map(|child| child.start as usize);
            number = child.filter(|child| *child < number).ok_or_else(|| Error::damaged("an index is malformed"))?;
        }
        Ok(number)
    }

    /// The start of the block before the one that `key` belongs in, or of the last block if `key` is past it.
    pub fn earlier_key(&self, key: &[u8], access: Access) -> Result<Option<Vec<u8>>> {
        let first = self.search(key, access)?;
        for number in (0..=first).rev() {
            let leaf = self.leaf(number, access)?.unwrap_or_default();
            let index = Index::new(&leaf);
            let is_inside = number == first && key <= &self.footer.last_key[..];
            if let Some(block) = if is_inside { index.search(key) } else { index.child_count() }.checked_sub(1) {
                return Ok(Some(index.separator(block).max(&self.footer.first_key).to_vec()));
            }
        }
        Ok(None)
    }

    pub fn leaf(&self, number: usize, access: Access) -> Result<Option<Cow<'_, Cached>>> {
        let page = self.footer.index.get(number).filter(|_| number < self.footer.leaf_count);
        page.map(|page| self.page(page, access)).transpose()
    }

    pub fn block(&self, extent: Extent, mode: ReadMode) -> Result<Cached> {
        if let Some(block) = self.cached_block(extent) {
            return Ok(block);
        }
        let block = self.read(extent, mode)?;
        self.cache.insert((self.handle.number, extent.start), block.clone());
        Ok(block)
    }

    pub fn cached_block(&self, extent: Extent) -> Option<Cached> {
        self.cache.get((self.handle.number, extent.start))
    }

    #[inline]
    fn page<'a>(&self, page: &'a Page, access: Access) -> Result<Cow<'a, Cached>> {
        match page.pinned.get() {
            Some(bytes) => Ok(Cow::Borrowed(bytes)),
            None => self.load_page(page, access).map(Cow::Owned),
        }
    }

    fn load_page(&self, page: &Page, access: Access) -> Result<Cached> {
        let Access::Cached(mode) = access else { return self.read(page.extent, ReadMode::Blocking) };
        let (id, length) = ((self.handle.number, page.extent.start), page.extent.length.into());
        if let Some(bytes) = self.cache.get(id) {
            return Ok(bytes);
        }
        let bytes = self.read(page.extent, mode)?;
        if !self.cache.try_pin(length) {
            self.cache.insert(id, bytes.clone());
        } else if page.pinned.set(bytes.clone()).is_ok() {
            self.pinned_bytes.fetch_add(length, Relaxed);
        } else {
            self.cache.unpin(length);
        }
        Ok(bytes)
    }

    fn read(&self, extent: Extent, mode: ReadMode) -> Result<Cached> {
        Ok(read_extent(&self.file, extent, mode)?[..].into())
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.cache.unpin(self.pinned_bytes.load(Relaxed));
    }
}

/// Reads a part of a file, and verifies its checksum.
pub fn read_extent(file: &DataFile, extent: Extent, mode: ReadMode) -> Result<Bytes> {
    verify(file, extent, file.read(extent.start, extent.length as usize, mode)?.into())
}

pub fn verify(file: &DataFile, extent: Extent, bytes: Bytes) -> Result<Bytes> {
    if crc32fast::hash(&bytes) == extent.checksum { Ok(bytes) } else { Err(file.fails_checksum()) }
}
