//! A Bloom filter that keeps all the bits of a key in one word, so a test is one read of memory.

/// At this size about one absent key in a hundred passes the filter.
const BITS_PER_KEY: usize = 12;
const BITS_SET: u32 = 5;
const WORD_BYTES: usize = 8;

/// A lookup hashes its key once, and tests the hash against every filter.
#[derive(Clone, Copy)]
pub struct KeyHash {
    hash: u64,
    bits: u64,
}

impl KeyHash {
    #[inline]
    pub fn of(key: &[u8]) -> Self {
        let hash = xxhash_rust::xxh3::xxh3_64(key);
        Self { hash, bits: (0..BITS_SET).fold(0, |bits, index| bits | 1 << (hash >> (6 * index) & 63)) }
    }

    /// The offset of the key's word in a filter of this length. The hash's high bits choose the word, since
    /// its low bits chose the bits within the word.
    pub fn offset(self, filter_bytes: usize) -> usize {
        ((u128::from(self.hash) * (filter_bytes / WORD_BYTES) as u128) >> 64) as usize * WORD_BYTES
    }

    /// Whether the key's word has all of the key's bits.
    pub fn matches(self, word: u64) -> bool {
        word & self.bits == self.bits
    }
}

/// A word past the end reads as zero, which matches no key.
#[inline]
pub fn word_at(bytes: &[u8], offset: usize) -> u64 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |word| u64::from_le_bytes(*word))
}

pub struct Filter(pub Vec<u8>);

impl Filter {
    /// The number of words is rounded up to five significant bits, so that it can be halved many times.
    pub fn new(most_keys: usize) -> Self {
        let words = (most_keys * BITS_PER_KEY).div_ceil(64);
        Self(vec![0; words.next_multiple_of(words.next_power_of_two().div_ceil(32)) * WORD_BYTES])
    }

    /// Halves the filter while it is twice what its keys need. Two neighbouring words become one.
    pub fn shrink_to(&mut self, key_count: usize) {
        while let (pairs @ [_, ..], []) = self.0.as_chunks::<{ 2 * WORD_BYTES }>()
            && pairs.len() * 64 >= key_count * BITS_PER_KEY
        {
            let join = |pair: &[u8; 2 * WORD_BYTES]| {
                let both = u128::from_le_bytes(*pair);
                (both as u64 | (both >> 64) as u64).to_le_bytes()
            };
            self.0 = pairs.iter().flat_map(join).collect();
        }
    }

    pub fn insert(&mut self, key: KeyHash) {
        let offset = key.offset(self.0.len());
        if let Some(word) = self.0[offset..].first_chunk_mut() {
            *word = (u64::from_le_bytes(*word) | key.bits).to_le_bytes();
        }
    }

    pub fn may_hold(&self, key: KeyHash) -> bool {
        key.matches(word_at(&self.0, key.offset(self.0.len())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_its_keys_and_few_others_however_large_it_began() {
        let hashes = |numbers: std::ops::Range<u32>| numbers.map(|number| KeyHash::of(&number.to_be_bytes()));
        for most_keys in [10_000, 25_000, 1_234_567] {
            let mut filter = Filter::new(most_keys);
            hashes(0..10_000).for_each(|hash| filter.insert(hash));
            filter.shrink_to(10_000);
            assert!(hashes(0..10_000).all(|hash| filter.may_hold(hash)));
            assert!(hashes(10_000..20_000).filter(|hash| filter.may_hold(*hash)).count() < 150);
            assert!(filter.0.len() < 30_000, "{most_keys}");
        }
    }
}
