//! A run: entries in the order of their keys, never changed once built, in memory or in a file.
//!
//! Entries are cut into blocks, each of which starts with a whole key. A file is the blocks, the
//! [`Summary`] in postcard, and the filter's words. The summary holds each block's checksum, and the
//! manifest holds those of the other two parts.

use std::{fs::File, io::Write, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    entry::{Decoder, Entry, is_before, shared_length},
    filter::{Filter, KeyHash},
    folder::{Folder, Name, Reach, read_at, read_error, write_error},
};
use crate::model::{Error, Result};

/// A lookup reads half of a block, and memory holds one key for each.
const BLOCK_ENTRIES: usize = 48;
const BLOCK_BYTES: usize = 16 * 1024;
/// A file is synced in pieces of up to twice this size, because the log's sync may queue behind one.
const PIECE_BYTES: usize = 1024 * 1024;

pub struct Run {
    summary: Summary,
    place: Place,
    /// With the runs before it, it holds every commit up to this position of the log.
    pub log_end: u64,
}

enum Place {
    Memory(Bytes),
    File(Arc<File>, Receipt),
}

/// What the manifest keeps of a run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Receipt {
    pub number: u64,
    log_end: u64,
    summary: Extent,
    filter: Extent,
}

/// A part of a file.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Extent {
    start: u64,
    length: usize,
    checksum: u32,
}

impl Extent {
    fn of(start: u64, bytes: &[u8]) -> Self {
        Self { start, length: bytes.len(), checksum: crc32fast::hash(bytes) }
    }

    fn read(self, file: &File, name: Name, reach: Reach) -> Result<Vec<u8>> {
        let bytes = read_at(file, self.start, self.length, reach).map_err(read_error(name))?;
        if crc32fast::hash(&bytes) == self.checksum { Ok(bytes) } else { Err(name.fails_checksum()) }
    }
}

/// The part of a run that is always in memory.
#[derive(Serialize, Deserialize)]
struct Summary {
    entry_count: usize,
    blocks: Vec<Block>,
    /// For each block, as much of its first key as sorts after the block before.
    #[serde(with = "serde_bytes")]
    fences: Vec<u8>,
    /// It is most of the summary, and so is written as it is, without a copy.
    #[serde(skip)]
    filter: Filter,
}

#[derive(Serialize, Deserialize)]
struct Block {
    start: u64,
    length: u32,
    checksum: u32,
    fence_start: usize,
    fence_end: usize,
}

/// Blocks that were read from files, by the number of their run and their place in it.
pub type Cache = quick_cache::sync::Cache<(u64, usize), Bytes, BlockWeight>;

#[derive(Clone)]
pub struct BlockWeight;

impl quick_cache::Weighter<(u64, usize), Bytes> for BlockWeight {
    fn weight(&self, _: &(u64, usize), block: &Bytes) -> u64 {
        block.len() as u64
    }
}

/// How the blocks of a file are read.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub cache: Option<&'a Cache>,
    pub reach: Reach,
}

impl Access<'_> {
    /// For what reads each block once, and would only push others out of the cache.
    pub const ONCE: Self = Self { cache: None, reach: Reach::Disk };
}

impl Run {
    pub fn open(folder: &Folder, receipt: Receipt) -> Result<Self> {
        let name = Name::Run(receipt.number);
        let file = folder.open(name)?;
        let summary = postcard::from_bytes(&receipt.summary.read(&file, name, Reach::Disk)?).map_err(Error::damaged)?;
        let summary = Summary { filter: Filter(receipt.filter.read(&file, name, Reach::Disk)?), ..summary };
        Ok(Self { summary, place: Place::File(Arc::new(file), receipt), log_end: receipt.log_end })
    }

    pub fn entry_count(&self) -> usize {
        self.summary.entry_count
    }

    pub fn summary_bytes(&self) -> usize {
        let Summary { blocks, fences, filter, .. } = &self.summary;
        size_of_val(&blocks[..]) + fences.len() + filter.0.len()
    }

    /// The encoded entries of a run in memory. A run in a file has none there.
    pub fn in_memory(&self) -> &[u8] {
        match &self.place {
            Place::Memory(bytes) => bytes,
            Place::File(..) => &[],
        }
    }

    pub fn file(&self) -> Option<(&Arc<File>, Receipt)> {
        match &self.place {
            Place::Memory(_) => None,
            Place::File(file, receipt) => Some((file, *receipt)),
        }
    }

    pub fn may_hold(&self, key: KeyHash) -> bool {
        self.summary.filter.may_hold(key)
    }

    /// Finds the first entry at or after `key`.
    pub fn seek<'a>(&'a self, key: &[u8], access: Access<'a>) -> Result<Option<Cursor<'a>>> {
        let Summary { blocks, fences, .. } = &self.summary;
        let reached =
            |block: &Block| fences.get(block.fence_start..block.fence_end).is_some_and(|fence| !is_before(key, fence));
        let next_block = blocks.partition_point(reached).saturating_sub(1);
        let mut cursor = Cursor { run: self, access, next_block, block: Bytes::new(), decoder: Decoder::new() };
        while cursor.enter_next_block()? {
            if cursor.decoder.seek(&cursor.block, key)? {
                return Ok(Some(cursor));
            }
        }
        Ok(None)
    }

    fn block(&self, index: usize, Access { cache, reach }: Access) -> Result<Option<Bytes>> {
        let Some(&Block { start, length, checksum, .. }) = self.summary.blocks.get(index) else { return Ok(None) };
        let (file, number) = match &self.place {
            Place::Memory(bytes) => return Ok(Some(bytes.slice(start as usize..start as usize + length as usize))),
            Place::File(file, receipt) => (file, receipt.number),
        };
        if let Some(block) = cache.and_then(|cache| cache.get(&(number, index))) {
            return Ok(Some(block));
        }
        let block =
            Bytes::from(Extent { start, length: length as usize, checksum }.read(file, Name::Run(number), reach)?);
        cache.inspect(|cache| cache.insert((number, index), block.clone()));
        Ok(Some(block))
    }
}

/// A place in a run, at an entry.
pub struct Cursor<'a> {
    run: &'a Run,
    access: Access<'a>,
    next_block: usize,
    block: Bytes,
    decoder: Decoder,
}

impl Cursor<'_> {
    /// Returns whether there was another entry.
    pub fn advance(&mut self) -> Result<bool> {
        while !self.decoder.advance(&self.block)? {
            if !self.enter_next_block()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn enter_next_block(&mut self) -> Result<bool> {
        let Some(block) = self.run.block(self.next_block, self.access)? else { return Ok(false) };
        (self.block, self.next_block) = (block, self.next_block + 1);
        self.decoder.rewind();
        Ok(true)
    }

    pub fn key(&self) -> &[u8] {
        self.decoder.key()
    }

    pub fn entry(&self) -> Entry<'_> {
        self.decoder.entry(&self.block)
    }
}

/// Makes a run of entries that are pushed in order.
pub struct Builder {
    summary: Summary,
    /// The entries that are not in the file yet.
    bytes: Vec<u8>,
    file: Option<(u64, File)>,
    written: u64,
    last_key: Vec<u8>,
    /// Of the last block. They enter the filter together, so that their cache misses overlap.
    hashes: Vec<KeyHash>,
}

impl Builder {
    pub fn in_memory(most_entries: usize) -> Self {
        let blocks = Vec::with_capacity(most_entries.div_ceil(BLOCK_ENTRIES));
        let summary = Summary { entry_count: 0, blocks, fences: Vec::new(), filter: Filter::new(most_entries) };
        Self { summary, bytes: Vec::new(), file: None, written: 0, last_key: Vec::new(), hashes: Vec::new() }
    }

    pub fn in_file(most_entries: usize, folder: &Folder, number: u64) -> Result<Self> {
        let file = folder.create(Name::Run(number)).map_err(write_error)?;
        Ok(Self { file: Some((number, file)), ..Self::in_memory(most_entries) })
    }

    pub fn push(&mut self, entry: Entry) -> Result<()> {
        let mut shared = shared_length(&self.last_key, entry.key);
        let is_full = |block: &Block| block.length as usize >= BLOCK_BYTES;
        if self.summary.entry_count.is_multiple_of(BLOCK_ENTRIES) || self.summary.blocks.last().is_some_and(is_full) {
            self.end_block(PIECE_BYTES)?;
            let Summary { blocks, fences, .. } = &mut self.summary;
            let (start, fence_start) = (self.written + self.bytes.len() as u64, fences.len());
            fences.extend(entry.key.iter().take(shared + 1));
            blocks.push(Block { start, length: 0, checksum: 0, fence_start, fence_end: fences.len() });
            shared = 0;
        }
        let before = self.bytes.len();
        entry.encode(shared, &mut self.bytes)?;
        if let Some(block) = self.summary.blocks.last_mut() {
            block.length += (self.bytes.len() - before) as u32;
        }
        self.summary.entry_count += 1;
        self.hashes.push(KeyHash::of(entry.key));
        self.last_key.clear();
        self.last_key.extend_from_slice(entry.key);
        Ok(())
    }

    /// What has gathered for a file is written if that is at least `piece_bytes`.
    fn end_block(&mut self, piece_bytes: usize) -> Result<()> {
        self.hashes.drain(..).for_each(|hash| self.summary.filter.insert(hash));
        if let (Some((_, file)), Some(block)) = (&mut self.file, self.summary.blocks.last_mut()) {
            block.checksum = crc32fast::hash(&self.bytes[self.bytes.len() - block.length as usize..]);
            if self.bytes.len() >= piece_bytes {
                write_pieces(file, &self.bytes)?;
                self.written += self.bytes.len() as u64;
                self.bytes.clear();
            }
        }
        Ok(())
    }

    /// The encoded entries of a run in memory.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn finish(mut self, log_end: u64) -> Result<Run> {
        self.end_block(0)?;
        self.summary.filter.shrink_to(self.summary.entry_count);
        let Some((number, mut file)) = self.file else {
            return Ok(Run { summary: self.summary, place: Place::Memory(self.bytes.into()), log_end });
        };
        let bytes = postcard::to_stdvec(&self.summary).map_err(Error::internal)?;
        write_pieces(&mut file, &bytes)?;
        write_pieces(&mut file, &self.summary.filter.0)?;
        let filter = Extent::of(self.written + bytes.len() as u64, &self.summary.filter.0);
        let receipt = Receipt { number, log_end, summary: Extent::of(self.written, &bytes), filter };
        Ok(Run { summary: self.summary, place: Place::File(Arc::new(file), receipt), log_end })
    }
}

fn write_pieces(file: &mut File, bytes: &[u8]) -> Result<()> {
    let write = |piece| file.write_all(piece).and_then(|()| file.sync_data());
    bytes.chunks(2 * PIECE_BYTES).try_for_each(write).map_err(write_error)
}
