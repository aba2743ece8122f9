//! Reads the values of many keys at once.
//!
//! Sequences and revisions that are asked for together were mostly written together. So one scan finds a
//! stretch of them for less than a lookup each, and one read of the disk fetches a stretch of their values.

use std::{cmp::Ordering, ops::Range};

use bytes::Bytes;

use super::{
    cache::Access,
    entry::{Entry, Form, Pointer, compare},
    file_system::ReadMode,
    lookup,
    segment::{self, Segment},
    sources::Sources,
};
use crate::{model::Result, storage::embedded::engine::KeyBytes};

/// A scan must first seek in every source, which only pays for at least this many keys.
const SHORTEST_STRETCH: usize = 12;
/// Stepping over this many keys costs about as much as a lookup.
const WIDEST_STEP: u64 = 8;
/// Values that lie no further apart than this are read in one call. They then share a buffer.
const WIDEST_GAP_BYTES: u64 = 256;
const LONGEST_READ_BYTES: u64 = 256 << 10;

/// One answer for each key.
pub fn by_key(sources: Sources, segments: &[Segment], keys: &[KeyBytes]) -> Vec<Result<Option<Bytes>>> {
    let mut reads = Reads::new(keys.len());
    lookup::find_all(sources, keys.iter().map(|key| &key[..]).enumerate(), |place, entry| reads.take(place, entry));
    reads.finish(segments)
}

/// One answer for each key that is `prefix` and then one of the numbers.
pub fn by_number(sources: Sources, segments: &[Segment], prefix: &[u8], numbers: &[u64]) -> Vec<Result<Option<Bytes>>> {
    let mut wanted: Vec<(u64, usize)> = numbers.iter().copied().zip(0..).collect();
    wanted.sort_unstable();
    let (mut reads, mut key) = (Reads::new(numbers.len()), Key([prefix, &[0; 8]].concat()));
    let (mut places, mut keys) = (Vec::new(), Vec::new());
    for mut stretch in wanted.chunk_by(|one, next| next.0 - one.0 <= WIDEST_STEP) {
        if stretch.len() >= SHORTEST_STRETCH {
            // A damaged block ends the scan. The lookups below then fail only for the keys in that block.
            let _ = reads.scan(sources, &mut key, &mut stretch);
        }
        for &(number, place) in stretch {
            places.push(place);
            keys.extend_from_slice(key.of(number));
        }
    }
    let keys = places.into_iter().zip(keys.chunks(key.0.len()));
    lookup::find_all(sources, keys, |place, entry| reads.take(place, entry));
    reads.finish(segments)
}

struct Key(Vec<u8>);

impl Key {
    fn of(&mut self, number: u64) -> &[u8] {
        self.0.last_chunk_mut().into_iter().for_each(|end| *end = number.to_be_bytes());
        &self.0
    }
}

struct Reads {
    values: Vec<Result<Option<Bytes>>>,
    /// The short values, end to end. They share this buffer.
    inline_bytes: Vec<u8>,
    /// This and the pointers each come with their place among the values.
    inline: Vec<(Range<usize>, usize)>,
    pointers: Vec<(Pointer, usize)>,
}

impl Reads {
    fn new(count: usize) -> Self {
        Self {
            values: vec![Ok(None); count],
            inline_bytes: Vec::with_capacity(32 * count),
            inline: Vec::with_capacity(count),
            pointers: Vec::with_capacity(count),
        }
    }

    /// Takes numbers off the front of `wanted` as it finds or passes them.
    fn scan(&mut self, sources: Sources, key: &mut Key, wanted: &mut &[(u64, usize)]) -> Result<()> {
        let mut merge = sources.merge(key.of(wanted[0].0), Access::BLOCKING)?;
        while let [(number, place), rest @ ..] = *wanted {
            let key = key.of(*number);
            match merge.entry().map(|entry| (compare(entry.key, key), entry)) {
                Some((Ordering::Less, _)) => {
                    merge.advance()?;
                    continue;
                }
                Some((Ordering::Equal, entry)) => self.take(*place, Ok(entry)),
                _ => {}
            }
            *wanted = rest;
        }
        Ok(())
    }

    fn take(&mut self, place: usize, entry: Result<Entry>) {
        match entry.and_then(|entry| Ok((entry.pointer()?, entry))) {
            Ok((Some(pointer), _)) => self.pointers.push((pointer, place)),
            Ok((None, Entry { form: Form::Inline, value, .. })) => {
                let start = self.inline_bytes.len();
                self.inline_bytes.extend_from_slice(value);
                self.inline.push((start..self.inline_bytes.len(), place));
            }
            Ok(_) => {}
            Err(error) => self.values[place] = Err(error),
        }
    }

    fn finish(mut self, segments: &[Segment]) -> Vec<Result<Option<Bytes>>> {
        let inline_bytes = Bytes::from(self.inline_bytes);
        for (range, place) in self.inline {
            self.values[place] = Ok(Some(inline_bytes.slice(range)));
        }
        self.pointers.sort_unstable_by_key(|(pointer, _)| pointer.address);
        let mut missed = neighbours(segments, &self.pointers);
        missed.retain(|near| read_together(segments, near, ReadMode::CachedOnly, &mut self.values).is_none());
        // The disk then works on all the rest at once, and they take about as long as one read would.
        for (segment, whole) in missed.iter().filter_map(|near| extent(segments, near)) {
            segment.file.read_ahead(whole.address - segment.start, whole.length.into());
        }
        missed.retain(|near| read_together(segments, near, ReadMode::Blocking, &mut self.values).is_none());
        // Read alone, a value fails with an error of its own, and not with a neighbour's.
        for (pointer, place) in missed.into_iter().flatten() {
            self.values[*place] = segment::read(segments, *pointer, ReadMode::Blocking).map(|value| Some(value.into()));
        }
        self.values
    }
}

fn end(pointer: &Pointer) -> u64 {
    pointer.address + u64::from(pointer.length)
}

/// Cuts pointers that are in order into groups, each of which one read can fetch.
fn neighbours<'a>(segments: &[Segment], mut rest: &'a [(Pointer, usize)]) -> Vec<&'a [(Pointer, usize)]> {
    let mut groups = Vec::new();
    while let [(first, _), ..] = rest {
        let next_segment = segments.get(segments.partition_point(|segment| segment.start <= first.address));
        let limit = next_segment.map_or(u64::MAX, |next| next.start).min(first.address + LONGEST_READ_BYTES);
        let is_near = |pair: &&[(Pointer, usize)]| {
            pair[1].0.address <= end(&pair[0].0) + WIDEST_GAP_BYTES && end(&pair[1].0) <= limit
        };
        let near;
        (near, rest) = rest.split_at(1 + rest.windows(2).take_while(is_near).count());
        groups.push(near);
    }
    groups
}

/// The segment of a group, and a pointer from the start of its first value to the end of its last.
fn extent<'a>(segments: &'a [Segment], near: &[(Pointer, usize)]) -> Option<(&'a Segment, Pointer)> {
    let (first, _) = near.first()?;
    let length = near.iter().map(|(pointer, _)| end(pointer) - first.address).max()? as u32;
    Some((segment::locate(segments, first.address).ok()?, Pointer { length, ..*first }))
}

/// `None` unless every value was read, and has its checksum.
fn read_together(
    segments: &[Segment],
    near: &[(Pointer, usize)],
    mode: ReadMode,
    values: &mut [Result<Option<Bytes>>],
) -> Option<()> {
    let (segment, span) = extent(segments, near)?;
    let mut whole = Bytes::from(segment.read(span, mode).ok()?);
    for (pointer, place) in near {
        let range = (pointer.address - span.address) as usize..(end(pointer) - span.address) as usize;
        if crc32fast::hash(whole.get(range.clone())?) != pointer.checksum {
            return None;
        }
        // Sharing a buffer takes an allocation.
        values[*place] = Ok(Some(if near.len() == 1 { std::mem::take(&mut whole) } else { whole.slice(range) }));
    }
    Some(())
}
