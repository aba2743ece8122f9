//! A segment: a file that pointers point into. It is a part of the WAL, or a value file.
//!
//! All segments share one range of addresses. A byte of the WAL has its position as its address, and value
//! files take the upper half of the range. A value file is values end to end and nothing else.

use std::sync::Arc;

use super::{
    entry::Pointer,
    file_system::ReadMode,
    folder::{DataFile, Folder, Name},
};
use crate::model::{Error, Result};

pub const FIRST_VALUE_FILE_ADDRESS: u64 = 1 << 63;
const SMALLEST_TARGET_MIB: u64 = 16;
/// Every segment holds a descriptor, so in a large store a new one is a fixed share of the whole.
const SEGMENTS_PER_STORE: u64 = 64;
/// Copying this many dead bytes costs about as much as one more call to the kernel.
const WIDEST_SKIP_BYTES: u64 = 8 << 10;
const READAHEAD_BYTES: u64 = 128 << 10;

#[derive(Clone)]
pub struct Segment {
    pub start: u64,
    pub file: Arc<DataFile>,
}

impl Segment {
    pub fn is_wal(&self) -> bool {
        self.start < FIRST_VALUE_FILE_ADDRESS
    }

    /// Reads a value without verifying its checksum.
    pub fn read(&self, pointer: Pointer, mode: ReadMode) -> Result<Vec<u8>> {
        self.file.read(pointer.address - self.start, pointer.length as usize, mode)
    }
}

/// Reads values without verifying their checksums, and reads ahead while they follow each other closely.
#[derive(Default)]
pub struct SequentialReader {
    buffer: Vec<u8>,
    /// Names the buffer's segment. An address does not, since a WAL segment's padding overlaps the next one's addresses.
    segment_start: u64,
    /// The addresses of the buffer's first byte, and of the byte after the last value.
    start: u64,
    last_end: u64,
}

impl SequentialReader {
    pub fn read(&mut self, segment: &Segment, pointer: Pointer) -> Result<&[u8]> {
        let (address, length) = (pointer.address, u64::from(pointer.length));
        let is_buffered = segment.start == self.segment_start
            && self.start <= address
            && address + length <= self.start + self.buffer.len() as u64;
        if !is_buffered {
            let is_near = (self.last_end..self.last_end + WIDEST_SKIP_BYTES).contains(&address);
            let rest = (segment.start + segment.file.length()).saturating_sub(address);
            // It doubles, so that a lone pair of neighbours costs little.
            let ahead = if is_near { (2 * self.buffer.len() as u64).min(READAHEAD_BYTES).min(rest) } else { 0 };
            let read = |length: u64| segment.read(Pointer { length: length as u32, ..pointer }, ReadMode::Blocking);
            // What follows the value may be unreadable, or padding for which the disk had no room.
            self.buffer = if ahead > length { read(ahead).or_else(|_| read(length)) } else { read(length) }?;
            (self.segment_start, self.start) = (segment.start, address);
        }
        self.last_end = address + length;
        Ok(&self.buffer[(address - self.start) as usize..][..length as usize])
    }
}

pub fn name(start: u64) -> Name {
    if start < FIRST_VALUE_FILE_ADDRESS { Name::Wal(start) } else { Name::Values(start) }
}

/// The size at which a new segment counts as full.
pub fn target_bytes(folder: &Folder) -> u64 {
    (SMALLEST_TARGET_MIB * folder.mib).max(folder.bytes() / SEGMENTS_PER_STORE)
}

/// Reads a value from among segments that are in order, and verifies its checksum.
pub fn read(segments: &[Segment], pointer: Pointer, mode: ReadMode) -> Result<Vec<u8>> {
    let segment = locate(segments, pointer.address)?;
    let value = segment.read(pointer, mode)?;
    if crc32fast::hash(&value) == pointer.checksum { Ok(value) } else { Err(segment.file.fails_checksum()) }
}

/// Finds the segment that holds `address`, among segments that are in order.
pub fn locate(segments: &[Segment], address: u64) -> Result<&Segment> {
    let before = &segments[..segments.partition_point(|segment| segment.start <= address)];
    before.last().ok_or_else(|| Error::damaged(format!("no segment holds address {address}")))
}
