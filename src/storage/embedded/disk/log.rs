//! The log: one record for each commit, in files called segments.
//!
//! ```text
//! checksum u32 | values length u64 | entries length u64 | values | entries
//! ```
//!
//! A position counts bytes from the start of the first segment there ever was. The checksum covers
//! the position and the rest of the record, so a record is valid in one place only. It has
//! at least one entry. Zeros may follow the last record of a segment.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
    sync::Arc,
};

use bytes::{Buf, BufMut};

use super::{
    entry::{Decoder, Entry, Form, LONGEST_INLINE_VALUE, Pointer},
    folder::{Name, Reach, read_at, read_error},
    run::{Builder, Run},
};
use crate::{
    model::{Error, Result},
    storage::embedded::engine::Write,
};

const CHECKSUM_BYTES: usize = 4;
const HEADER_BYTES: usize = 20;
/// A sync takes half as long when the file need not grow. So a small record that makes it grow is
/// followed by zeros, which the next ones overwrite.
const SMALL_RECORD_BYTES: usize = 256 * 1024;
const PADDING_BYTES: usize = 1024 * 1024;

#[derive(Clone)]
pub struct Segment {
    pub start: u64,
    pub file: Arc<File>,
}

impl Segment {
    pub fn name(&self) -> Name {
        Name::Segment(self.start)
    }

    pub fn length(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(read_error(self.name()))?.len())
    }

    /// Reads a value without checking it.
    pub fn read(&self, pointer: Pointer, reach: Reach) -> Result<Vec<u8>> {
        read_at(&self.file, pointer.position - self.start, pointer.length as usize, reach)
            .map_err(read_error(self.name()))
    }

    /// Makes a run of each valid record from `position` on, and returns where they end.
    pub fn replay(&self, mut position: u64, mut accept: impl FnMut(Run) -> Result<()>) -> Result<u64> {
        let (failed, end) = (read_error(self.name()), self.start + self.length()?);
        if end < position {
            return Err(failed(io::ErrorKind::UnexpectedEof.into()));
        }
        let mut reader = BufReader::new(&*self.file);
        reader.seek(SeekFrom::Start(position - self.start)).map_err(&failed)?;
        let mut record = Vec::new();
        while let Some(room) = (end - position).checked_sub(HEADER_BYTES as u64) {
            record.resize(HEADER_BYTES, 0);
            reader.read_exact(&mut record).map_err(&failed)?;
            let mut header = &record[..];
            let (stated, values, entries) = (header.get_u32_le(), header.get_u64_le(), header.get_u64_le());
            if entries == 0 || values.saturating_add(entries) > room {
                break;
            }
            reader.by_ref().take(values + entries).read_to_end(&mut record).map_err(&failed)?;
            if checksum(position, &record) != stated {
                break;
            }
            position += record.len() as u64;
            accept(rebuild(&record[HEADER_BYTES + values as usize..], position)?)?;
        }
        Ok(position)
    }
}

/// The end of the log.
pub struct Tail {
    pub segment: Segment,
    pub end: u64,
    /// The position past which the next segment is begun.
    pub full: u64,
    /// The position up to which the file has been filled.
    padded: u64,
}

impl Tail {
    pub fn new(segment: Segment, end: u64, segment_bytes: u64) -> Self {
        Self { end, full: segment.start + segment_bytes, padded: end, segment }
    }

    pub fn append(&mut self, record: &[u8]) -> io::Result<()> {
        let (Segment { start, file }, end) = (&self.segment, self.end + record.len() as u64);
        let outcome = file.write_all_at(record, self.end - start).and_then(|()| {
            if end > self.padded && record.len() <= SMALL_RECORD_BYTES {
                self.padded = self.full.min(end + PADDING_BYTES as u64).max(end);
                // A disk that is too full for this may still take the record.
                let _ = file.write_all_at(&vec![0; (self.padded - end) as usize], end - start);
            }
            file.sync_data()
        });
        match outcome {
            Ok(()) => self.end = end,
            // After a failed sync the page cache may hold what the disk does not, and a restart would build on it.
            Err(_) => drop(file.set_len(self.end - start)),
        }
        outcome
    }
}

/// The place among `segments` of the one that holds `position`.
pub fn locate(segments: &[Segment], position: u64) -> Result<usize> {
    let after = segments.partition_point(|segment| segment.start <= position);
    after.checked_sub(1).ok_or_else(|| Error::damaged(format!("no segment holds position {position} of the log")))
}

/// A commit in the making. Its keys are added in order.
pub struct Record {
    position: u64,
    bytes: Vec<u8>,
    entries: Builder,
}

impl Record {
    pub fn new(position: u64, entry_count: usize, expected_bytes: usize) -> Self {
        let mut bytes = Vec::with_capacity(HEADER_BYTES + expected_bytes);
        bytes.resize(HEADER_BYTES, 0);
        Self { position, bytes, entries: Builder::in_memory(entry_count) }
    }

    pub fn add(&mut self, Write { key, value, is_new }: &Write) -> Result<()> {
        match value {
            Some(value) if value.len() > LONGEST_INLINE_VALUE => {
                self.add_logged(key, value, crc32fast::hash(value), *is_new)
            }
            Some(value) => self.entries.push(Entry { key, form: Form::Inline, value, is_new: *is_new }),
            None => self.entries.push(Entry { key, form: Form::Removed, value: &[], is_new: *is_new }),
        }
    }

    pub fn add_logged(&mut self, key: &[u8], value: &[u8], checksum: u32, is_new: bool) -> Result<()> {
        let length = value.len().try_into().map_err(Error::internal)?;
        let pointer = Pointer { position: self.position + self.bytes.len() as u64, length, checksum };
        self.bytes.extend_from_slice(value);
        self.entries.push(Entry { key, form: Form::Logged, value: &pointer.encode(), is_new })
    }

    /// Returns the bytes for the log and the run for the tree.
    pub fn finish(mut self) -> Result<(Vec<u8>, Run)> {
        let values_length = self.bytes.len() - HEADER_BYTES;
        self.bytes.extend_from_slice(self.entries.bytes());
        let mut lengths = &mut self.bytes[CHECKSUM_BYTES..];
        lengths.put_u64_le(values_length as u64);
        lengths.put_u64_le(self.entries.bytes().len() as u64);
        let checksum = checksum(self.position, &self.bytes);
        self.bytes[..CHECKSUM_BYTES].copy_from_slice(&checksum.to_le_bytes());
        let run = self.entries.finish(self.position + self.bytes.len() as u64)?;
        Ok((self.bytes, run))
    }
}

fn checksum(position: u64, record: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&position.to_le_bytes());
    hasher.update(&record[CHECKSUM_BYTES..]);
    hasher.finalize()
}

fn rebuild(entries: &[u8], log_end: u64) -> Result<Run> {
    let (mut decoder, mut count) = (Decoder::new(), 0);
    while decoder.advance(entries)? {
        count += 1;
    }
    let mut builder = Builder::in_memory(count);
    decoder.rewind();
    while decoder.advance(entries)? {
        builder.push(decoder.entry(entries))?;
    }
    builder.finish(log_end)
}
