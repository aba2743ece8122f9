//! A Bloom filter that keeps all the bits of a key in one word, so a test is one read of memory.

use serde::{Deserialize, Serialize};

/// About one absent key in a hundred passes.
const BITS_PER_KEY: usize = 12;
const BITS_SET: u32 = 5;
const WORD_BYTES: usize = 8;

/// Hashed once, and tested against the filter of every run.
#[derive(Clone, Copy)]
pub struct KeyHash {
    hash: u64,
    bits: u64,
}

impl KeyHash {
    pub fn of(key: &[u8]) -> Self {
        let hash = xxhash_rust::xxh3::xxh3_64(key);
        Self { hash, bits: (0..BITS_SET).fold(0, |bits, place| bits | 1 << (hash >> (6 * place) & 63)) }
    }

    /// The high bits choose the word, as the low ones chose the bits.
    fn word(self, word_count: usize) -> usize {
        ((u128::from(self.hash) * word_count as u128) >> 64) as usize
    }
}

#[derive(Serialize, Deserialize)]
pub struct Filter(#[serde(with = "serde_bytes")] Vec<u8>);

impl Filter {
    pub fn new(key_count: usize) -> Self {
        Self(vec![0; (key_count * BITS_PER_KEY).div_ceil(64) * WORD_BYTES])
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub fn insert(&mut self, key: KeyHash) {
        let (words, _) = self.0.as_chunks_mut::<WORD_BYTES>();
        if let Some(word) = words.get_mut(key.word(words.len())) {
            *word = (u64::from_le_bytes(*word) | key.bits).to_le_bytes();
        }
    }

    pub fn may_hold(&self, key: KeyHash) -> bool {
        let (words, _) = self.0.as_chunks::<WORD_BYTES>();
        words.get(key.word(words.len())).is_some_and(|word| u64::from_le_bytes(*word) & key.bits == key.bits)
    }
}
