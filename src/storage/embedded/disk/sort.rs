//! Sorts the writes of a commit.
//!
//! Keys with the same first byte tend to share a long prefix, and are often in order already. So each such group
//! is sorted by itself, on a number that is made of the bytes after that prefix.

use super::entry::shared_length;
use crate::{
    model::{Error, Result},
    storage::embedded::engine::Write,
};

/// It fails if two have the same key.
pub fn by_key(writes: &[Write]) -> Result<Vec<&Write>> {
    let mut groups: Vec<Vec<&Write>> = Vec::new();
    for write in writes {
        let number = write.key.first().map_or(0, |first| usize::from(*first) + 1);
        if groups.len() <= number {
            groups.resize_with(number + 1, Vec::new);
        }
        groups[number].push(write);
    }
    let (mut sorted, mut ranked) = (Vec::with_capacity(writes.len()), Vec::new());
    for group in groups.iter().filter(|group| !group.is_empty()) {
        let first = &group[0].key[..];
        let shared = group.iter().fold(first.len(), |length, write| shared_length(&first[..length], &write.key));
        ranked.extend(group.iter().map(|write| (abbreviate(&write.key[shared..]), *write)));
        ranked.sort_unstable_by_key(|(start, _)| *start);
        for ties in ranked.chunk_by_mut(|one, next| one.0 == next.0).filter(|ties| ties.len() > 1) {
            ties.sort_unstable_by_key(|(_, write)| &write.key[shared..]);
            if ties.array_windows().any(|[one, next]| one.1.key == next.1.key) {
                return Err(Error::internal("one commit writes a key twice"));
            }
        }
        sorted.extend(ranked.drain(..).map(|(_, write)| write));
    }
    Ok(sorted)
}

/// The first bytes, as a number. Where two of these differ, they are in the order of the bytes.
fn abbreviate(bytes: &[u8]) -> u128 {
    let (mut start, length) = ([0; 16], bytes.len().min(16));
    start[..length].copy_from_slice(&bytes[..length]);
    u128::from_be_bytes(start)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::SliceRandom};

    use super::*;

    #[test]
    fn it_orders_any_keys_and_refuses_a_repeated_one() {
        for seed in 0..200 {
            let random = &mut SmallRng::seed_from_u64(seed);
            // Mostly zeros, so that keys share long prefixes, and some differ only in their length.
            let mut key =
                || (0..random.random_range(0..50)).map(|_| 255 * u8::from(random.random_bool(0.05))).collect();
            let keys: BTreeSet<Vec<u8>> = (0..=seed).map(|_| key()).collect();
            let mut writes: Vec<_> =
                keys.iter().map(|key| Write { key: key[..].into(), value: None, is_new: false }).collect();
            writes.shuffle(random);
            assert!(by_key(&writes).unwrap().iter().map(|write| &write.key[..]).eq(&keys), "seed {seed}");
            writes.push(writes[0].clone());
            assert!(by_key(&writes).is_err(), "seed {seed}");
        }
    }
}
