//! An entry, which is what a memtable or a table holds for one key, and its encoding.
//!
//! ```text
//! flags u8 | shared u8 | value length u8 | suffix length u16 | suffix | value
//! ```
//!
//! The key is the first `shared` bytes of the key before it, and then the suffix. Numbers in all of
//! the engine's files are little-endian.

use std::{cmp::Ordering, hint::black_box, ops::Range};

use bytes::{Buf, BufMut};

use crate::model::{Error, Result};

/// A longer value stays in a segment, and its entry holds a [`Pointer`].
pub const LONGEST_INLINE_VALUE: usize = u8::MAX as usize;
const HEADER_BYTES: usize = 5;
const CACHE_LINE_BYTES: usize = 64;
/// By the end of this much, the CPU has noticed that the reads are in order, and fetches the rest itself.
const PREFETCHED_BYTES: usize = 2048;
const NEW_FLAG: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Tombstone = 0,
    Inline = 1,
    /// The value is a [`Pointer`].
    Pointer = 2,
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub key: &'a [u8],
    pub form: Form,
    pub value: &'a [u8],
    /// The writer said that the key was absent just before this entry.
    pub is_new: bool,
}

impl Entry<'_> {
    /// `shared` is at most the length of the key.
    pub fn encode(&self, shared: usize, output: &mut Vec<u8>) -> Result<()> {
        let shared = u8::try_from(shared).unwrap_or(u8::MAX);
        let suffix = &self.key[shared.into()..];
        let (Ok(value_length), Ok(key_length)) = (u8::try_from(self.value.len()), u16::try_from(self.key.len())) else {
            return Err(Error::internal("an entry is too long"));
        };
        let [low, high] = (key_length - u16::from(shared)).to_le_bytes();
        let flags = self.form as u8 | if self.is_new { NEW_FLAG } else { 0 };
        output.extend_from_slice(&[flags, shared, value_length, low, high]);
        output.extend_from_slice(suffix);
        output.extend_from_slice(self.value);
        Ok(())
    }

    pub fn pointer(&self) -> Result<Option<Pointer>> {
        (self.form == Form::Pointer).then(|| Pointer::decode(self.value)).transpose()
    }
}

/// Steps through encoded entries. It is given the same bytes at each call, until it is rewound.
pub struct Decoder {
    key: Vec<u8>,
    /// After [`Self::advance`], the length of the prefix that the key shares with the one that it held before.
    pub shared: usize,
    form: Form,
    value: Range<usize>,
    is_new: bool,
}

impl Decoder {
    pub fn new() -> Self {
        Self { key: Vec::new(), shared: 0, form: Form::Tombstone, value: 0..0, is_new: false }
    }

    pub fn rewind(&mut self) {
        self.value = 0..0;
    }

    /// Returns whether there was another entry.
    #[inline]
    pub fn advance(&mut self, bytes: &[u8]) -> Result<bool> {
        let Some((shared, suffix)) = self.step(bytes)? else { return Ok(false) };
        // The keys may share more than is stored: that length is 0 at the start of a block, and at most 255.
        let (kept, replaced) = self.key.split_at(shared.min(self.key.len()));
        self.shared = kept.len() + if replaced.first() == suffix.first() { shared_length(replaced, suffix) } else { 0 };
        self.key.truncate(shared);
        self.key.extend_from_slice(suffix);
        Ok(true)
    }

    /// Goes from the start to the first entry at or after `target`, and returns whether there is one.
    pub fn seek(&mut self, bytes: &[u8], target: &[u8]) -> Result<bool> {
        let Some((shared, suffix)) = self.skip_to(bytes, target)? else { return Ok(false) };
        self.key.clear();
        self.key.extend_from_slice(&target[..shared]);
        self.key.extend_from_slice(suffix);
        Ok(true)
    }

    /// Steps to the first entry at or after `target`. Its key is the first `shared` bytes of `target`, and the suffix.
    ///
    /// The keys that it passes are not assembled. If a key shares more with the previous key than that one
    /// shared with the target, it differs from the target at the same byte, and so sorts before it too.
    #[inline]
    fn skip_to<'a>(&mut self, bytes: &'a [u8], target: &[u8]) -> Result<Option<(usize, &'a [u8])>> {
        prefetch(bytes);
        let mut matched = 0;
        while let Some((shared, suffix)) = self.step(bytes)? {
            if shared <= matched {
                let rest = &target[shared..];
                let length = shared_length(suffix, rest);
                if suffix.get(length) >= rest.get(length) {
                    return Ok(Some((shared, suffix)));
                }
                matched = shared + length;
            }
        }
        Ok(None)
    }

    /// Reads all of the next entry but its key, for which it returns the shared length and the suffix.
    #[inline]
    fn step<'a>(&mut self, bytes: &'a [u8]) -> Result<Option<(usize, &'a [u8])>> {
        let start = self.value.end;
        if start == bytes.len() {
            return Ok(None);
        }
        let malformed = || Error::damaged("an entry is malformed");
        let Some(&[flags, shared, value_length, low, high]) = bytes.get(start..start + HEADER_BYTES) else {
            return Err(malformed());
        };
        let value_start = start + HEADER_BYTES + usize::from(u16::from_le_bytes([low, high]));
        self.value = value_start..value_start + usize::from(value_length);
        self.is_new = flags & NEW_FLAG != 0;
        self.form = match flags & !NEW_FLAG {
            _ if self.value.end > bytes.len() => return Err(malformed()),
            0 => Form::Tombstone,
            1 => Form::Inline,
            2 => Form::Pointer,
            _ => return Err(malformed()),
        };
        Ok(Some((shared.into(), &bytes[start + HEADER_BYTES..value_start])))
    }

    pub fn key(&self) -> &[u8] {
        &self.key
    }

    pub fn entry<'a>(&'a self, bytes: &'a [u8]) -> Entry<'a> {
        Entry { key: &self.key, form: self.form, value: &bytes[self.value.clone()], is_new: self.is_new }
    }
}

/// The entry of a block that has this key.
pub fn find<'a>(block: &'a [u8], key: &'a [u8]) -> Result<Option<Entry<'a>>> {
    let mut decoder = Decoder::new();
    let found = decoder.skip_to(block, key)?.filter(|(shared, suffix)| key[*shared..] == **suffix);
    Ok(found.map(|_| Entry { key, form: decoder.form, value: &block[decoder.value], is_new: decoder.is_new }))
}

/// Brings the first bytes into the CPU's cache all at once. In a search each read decides where the next one is, so
/// its cache misses would otherwise come one after another.
#[inline]
pub fn prefetch(bytes: &[u8]) {
    black_box(
        bytes[..bytes.len().min(PREFETCHED_BYTES)].iter().step_by(CACHE_LINE_BYTES).fold(0, |all, byte| all | byte),
    );
}

/// The length of the prefix that two keys share, found a word at a time.
#[inline]
pub fn shared_length(one: &[u8], other: &[u8]) -> usize {
    let mut length = 0;
    for (one, other) in one.as_chunks::<8>().0.iter().zip(other.as_chunks::<8>().0) {
        match u64::from_le_bytes(*one) ^ u64::from_le_bytes(*other) {
            0 => length += 8,
            difference => return length + difference.trailing_zeros() as usize / 8,
        }
    }
    length + one[length..].iter().zip(&other[length..]).take_while(|(one, other)| one == other).count()
}

/// For short keys this is faster than a call to `memcmp`.
#[inline]
pub fn compare(one: &[u8], other: &[u8]) -> Ordering {
    let length = shared_length(one, other);
    one.get(length).cmp(&other.get(length))
}

#[inline]
pub fn is_before(one: &[u8], other: &[u8]) -> bool {
    compare(one, other).is_lt()
}

/// Locates a long value in a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pointer {
    pub address: u64,
    pub length: u32,
    pub checksum: u32,
}

impl Pointer {
    const BYTES: usize = 16;

    pub fn encode(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        let mut rest = &mut bytes[..];
        rest.put_u64_le(self.address);
        rest.put_u32_le(self.length);
        rest.put_u32_le(self.checksum);
        bytes
    }

    fn decode(mut bytes: &[u8]) -> Result<Self> {
        if bytes.len() != Self::BYTES {
            return Err(Error::damaged("a pointer is malformed"));
        }
        Ok(Self { address: bytes.get_u64_le(), length: bytes.get_u32_le(), checksum: bytes.get_u32_le() })
    }
}
