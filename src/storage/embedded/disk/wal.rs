//! The write-ahead log (WAL): one record for each commit, in a series of segments.
//!
//! ```text
//! checksum u32 | values length u64 | entries length u64 | values | entries
//! ```
//!
//! A position counts bytes from the start of the first segment there ever was. The checksum covers the
//! position and the rest of the record, so a record is valid at one position only. A record has at least one
//! entry. Zeros may follow the last record of a segment.

use bytes::{Buf, BufMut};

use super::{
    entry::{Decoder, Entry, Form, LONGEST_INLINE_VALUE, Pointer},
    file_system::ReadMode,
    folder::{Folder, Name},
    memtable::{Memtable, MemtableBuilder},
    segment::{self, Segment},
};
use crate::{
    model::{Error, Result},
    parallel,
    storage::embedded::engine::Write,
};

const CHECKSUM_BYTES: usize = 4;
const HEADER_BYTES: usize = 20;
const TYPICAL_ENTRY_BYTES: usize = 48;
const REPLAY_BUFFER_BYTES: u64 = 256 * 1024;

/// Appends to the last segment.
pub struct Wal {
    segment: Segment,
    pub end: u64,
    /// Once the end reaches this position, the next record belongs in a new segment.
    limit: u64,
}

impl Wal {
    pub fn new(folder: &Folder, segment: Segment, end: u64) -> Self {
        Self { end, limit: segment.start + segment::target_bytes(folder), segment }
    }

    pub fn needs_rotation(&self) -> bool {
        self.end >= self.limit
    }

    /// Begins a new segment and returns it, unless the last one is empty.
    pub fn rotate(&mut self, folder: &Folder) -> Result<Option<Segment>> {
        if self.end == self.segment.start {
            return Ok(None);
        }
        let segment = Segment { start: self.end, file: folder.create(Name::Wal(self.end))? };
        folder.sync_names()?;
        *self = Self::new(folder, segment.clone(), self.end);
        Ok(Some(segment))
    }

    /// Makes a record durable. After the error of a full disk it is certainly absent, and the WAL can be used again.
    /// `meanwhile` runs once the record can be read, beside its sync.
    pub fn append(&mut self, folder: &Folder, record: &[u8], meanwhile: Option<impl FnOnce()>) -> Result<()> {
        let Segment { start, file } = &self.segment;
        let (offset, old_length) = (self.end - start, file.length());
        let end_offset = offset + record.len() as u64;
        let outcome = folder.write(file, offset, record).and_then(|()| {
            // A sync takes half as long when the file need not grow. So a small record that makes it grow is
            // followed by zeros, which the next records overwrite. Writing many more at once would hold up an expiry.
            if end_offset > old_length && record.len() as u64 <= folder.mib / 8 && !folder.reserve.is_released() {
                let padding = (self.limit - start).saturating_sub(end_offset).min(folder.mib / 4);
                let _ = folder.try_write(file, end_offset, &vec![0; padding as usize]);
            }
            match meanwhile {
                Some(meanwhile) => parallel::beside(|| folder.sync(file), meanwhile),
                None => folder.sync(file),
            }
        });
        let Err(error) = outcome else {
            self.end += record.len() as u64;
            return Ok(());
        };
        // After a failed sync the page cache may hold what the disk does not, and a restart would build on it.
        let truncated = folder.truncate(file, offset);
        if error.is_disk_full() && truncated.and_then(|()| folder.sync(file)).is_ok() {
            return Err(error);
        }
        Err(Error::uncertain(folder.fail(error)))
    }
}

/// Encodes a commit for a position of the WAL, and makes its memtable. The writes are in order of their keys.
pub fn encode(position: u64, writes: &[&Write]) -> Result<(Vec<u8>, Memtable)> {
    let estimate = writes.iter().map(|write| 2 * write.key.len() + write.value.as_ref().map_or(0, |value| value.len()));
    let mut record = Vec::with_capacity(HEADER_BYTES + estimate.sum::<usize>());
    record.resize(HEADER_BYTES, 0);
    let mut memtable = MemtableBuilder::new(writes.len(), writes.len() * TYPICAL_ENTRY_BYTES);
    for Write { key, value, is_new } in writes {
        let entry = Entry { key, form: Form::Tombstone, value: &[], is_new: *is_new };
        match value {
            Some(value) if value.len() > LONGEST_INLINE_VALUE => {
                let (address, checksum) = (position + record.len() as u64, crc32fast::hash(value));
                let pointer = Pointer { address, length: value.len().try_into().map_err(Error::internal)?, checksum };
                record.extend_from_slice(value);
                memtable.push(Entry { form: Form::Pointer, value: &pointer.encode(), ..entry })?;
            }
            Some(value) => memtable.push(Entry { form: Form::Inline, value, ..entry })?,
            None => memtable.push(entry)?,
        }
    }
    let values_length = record.len() - HEADER_BYTES;
    record.extend_from_slice(memtable.entries());
    let mut lengths = &mut record[CHECKSUM_BYTES..];
    lengths.put_u64_le(values_length as u64);
    lengths.put_u64_le(memtable.entries().len() as u64);
    let checksum = checksum(position, &record);
    record[..CHECKSUM_BYTES].copy_from_slice(&checksum.to_le_bytes());
    let memtable = memtable.finish(position + record.len() as u64);
    Ok((record, memtable))
}

/// Makes a memtable of each valid record of a segment from `position` on, and returns where the records end.
pub fn replay(segment: &Segment, mut position: u64, mut accept: impl FnMut(Memtable) -> Result<()>) -> Result<u64> {
    let Segment { start, file } = segment;
    let end = start + file.length();
    if end < position {
        return Err(Error::damaged(format!("engine/{} is cut short", file.name)));
    }
    let (mut buffer, mut buffer_start) = (Vec::new(), position);
    while let Some(room) = (end - position).checked_sub(HEADER_BYTES as u64) {
        let mut load = |buffer: &mut Vec<u8>, length: u64| -> Result<usize> {
            if position + length > buffer_start + buffer.len() as u64 {
                let length = length.max(REPLAY_BUFFER_BYTES).min(end - position) as usize;
                (*buffer, buffer_start) = (file.read(position - start, length, ReadMode::Blocking)?, position);
            }
            Ok((position - buffer_start) as usize)
        };
        let offset = load(&mut buffer, HEADER_BYTES as u64)?;
        let Some((stated, values, entries)) = read_header(&buffer[offset..], room) else { break };
        let length = HEADER_BYTES as u64 + values + entries;
        let offset = load(&mut buffer, length)?;
        let record = &buffer[offset..][..length as usize];
        if checksum(position, record) != stated {
            break;
        }
        position += length;
        accept(rebuild(&record[HEADER_BYTES + values as usize..], position)?)?;
    }
    Ok(position)
}

/// The position of the first valid record of a segment from `from` on.
pub fn find_record(segment: &Segment, from: u64) -> Option<u64> {
    let end = segment.start + segment.file.length();
    let read = |position: u64, length: u64| {
        segment.file.read(position - segment.start, length.min(end - position) as usize, ReadMode::Blocking).ok()
    };
    (from..end).step_by(REPLAY_BUFFER_BYTES as usize).find_map(|start| {
        let bytes = read(start, REPLAY_BUFFER_BYTES + HEADER_BYTES as u64 - 1)?;
        bytes.windows(HEADER_BYTES).zip(start..).find_map(|(header, position)| {
            let (stated, values, entries) = read_header(header, end - position - HEADER_BYTES as u64)?;
            let record = read(position, HEADER_BYTES as u64 + values + entries)?;
            (checksum(position, &record) == stated).then_some(position)
        })
    })
}

/// The checksum and the two lengths, if a record with those lengths fits in `room`.
fn read_header(mut header: &[u8], room: u64) -> Option<(u32, u64, u64)> {
    let (stated, values, entries) = (header.get_u32_le(), header.get_u64_le(), header.get_u64_le());
    (entries > 0 && values.saturating_add(entries) <= room).then_some((stated, values, entries))
}

fn checksum(position: u64, record: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&position.to_le_bytes());
    hasher.update(&record[CHECKSUM_BYTES..]);
    hasher.finalize()
}

fn rebuild(entries: &[u8], wal_end: u64) -> Result<Memtable> {
    let (mut decoder, mut count) = (Decoder::new(), 0);
    while decoder.advance(entries)? {
        count += 1;
    }
    let mut builder = MemtableBuilder::new(count, entries.len());
    decoder.rewind();
    while decoder.advance(entries)? {
        builder.push(decoder.entry(entries))?;
    }
    Ok(builder.finish(wal_end))
}
