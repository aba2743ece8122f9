//! An index page, which finds the block that a key belongs in by binary search.
//!
//! ```text
//! count u32 | count × (start u64 | length u32 | checksum u32 | separator end u32) | separators
//! ```
//!
//! A child's separator is as much of its first key as sorts after every key of the child before it.

use std::hint::select_unpredictable;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::entry::{is_before, prefetch};

const COUNT_BYTES: usize = 4;
const EXTENT_BYTES: usize = 16;
const CHILD_BYTES: usize = EXTENT_BYTES + 4;
/// A table's pages have fewer children than this. A memtable's one page may have far more.
const PREFETCHED_CHILDREN: usize = 64;

/// A part of a file, with its CRC-32.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Extent {
    pub start: u64,
    pub length: u32,
    pub checksum: u32,
}

impl Extent {
    pub fn of(start: u64, bytes: &[u8]) -> Self {
        Self { start, length: bytes.len() as u32, checksum: crc32fast::hash(bytes) }
    }

    pub fn end(self) -> u64 {
        self.start + u64::from(self.length)
    }
}

#[derive(Clone, Copy)]
pub struct Index<'a> {
    children: &'a [[u8; CHILD_BYTES]],
    separators: &'a [u8],
}

impl<'a> Index<'a> {
    /// A page that is too short for its count reads as one with no children.
    pub fn new(page: &'a [u8]) -> Self {
        let parts = page.split_first_chunk::<COUNT_BYTES>();
        let parts =
            parts.and_then(|(count, rest)| rest.split_at_checked(u32::from_le_bytes(*count) as usize * CHILD_BYTES));
        let (children, separators) = parts.unwrap_or_default();
        Self { children: children.as_chunks().0, separators }
    }

    pub fn child(self, number: usize) -> Option<Extent> {
        let mut bytes = &self.children.get(number)?[..];
        Some(Extent { start: bytes.get_u64_le(), length: bytes.get_u32_le(), checksum: bytes.get_u32_le() })
    }

    pub fn last_child(self) -> Option<Extent> {
        self.child(self.children.len().checked_sub(1)?)
    }

    pub fn child_count(self) -> usize {
        self.children.len()
    }

    #[inline]
    pub fn separator(self, number: usize) -> &'a [u8] {
        let end = |number| {
            self.children.get(number).map_or(0, |child: &[u8; _]| (&child[EXTENT_BYTES..]).get_u32_le() as usize)
        };
        self.separators.get(end(number.wrapping_sub(1))..end(number)).unwrap_or_default()
    }

    /// The number of the last child whose separator is not after `key`, or else of the first child.
    pub fn search(self, key: &[u8]) -> usize {
        if self.children.len() <= PREFETCHED_CHILDREN {
            prefetch(self.children.as_flattened());
            prefetch(self.separators);
        }
        let (mut first, mut count) = (0, self.children.len());
        while count > 1 {
            let middle = first + count / 2;
            first = select_unpredictable(is_before(key, self.separator(middle)), first, middle);
            count -= count / 2;
        }
        first
    }
}

#[derive(Default)]
pub struct IndexBuilder {
    children: Vec<u8>,
    separators: Vec<u8>,
    first_separator_length: usize,
}

impl IndexBuilder {
    pub fn push(&mut self, separator: &[u8], child: Extent) {
        if self.children.is_empty() {
            self.first_separator_length = separator.len();
        }
        self.separators.extend_from_slice(separator);
        self.children.put_u64_le(child.start);
        self.children.put_u32_le(child.length);
        self.children.put_u32_le(child.checksum);
        self.children.put_u32_le(self.separators.len() as u32);
    }

    pub fn child_count(&self) -> usize {
        self.children.len() / CHILD_BYTES
    }

    pub fn bytes(&self) -> usize {
        COUNT_BYTES + self.children.len() + self.separators.len()
    }

    /// This is the page's own separator in the level above it.
    pub fn first_separator(&self) -> &[u8] {
        &self.separators[..self.first_separator_length]
    }

    pub fn finish(self) -> Bytes {
        [&(self.child_count() as u32).to_le_bytes()[..], &self.children, &self.separators].concat().into()
    }
}
