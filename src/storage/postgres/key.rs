//! The `shard` column, which starts every key, and by whose hash Citus places a row.
//!
//! A container's first shard has the container's name. The others add `#`, their number and two letters,
//! as in `carts#7fa`. The letters are chosen so that the hashes of one container's shards spread evenly,
//! which random ones would not. They are part of the stored format, with or without Citus.

use crate::model::{Name, ShardName};

/// The top bits of a hash are its *place*. Citus cuts the hashes into equal ranges, and deals those to its
/// workers in turn, so a few adjacent bits of the place pick the worker.
const PLACE_BITS: u32 = 6;
/// The bits of the first shard's place that each bit of a shard's number flips. These are the columns of
/// Pascal's triangle modulo 2, so the first 2^n shards take all the values of any n adjacent bits.
const FLIPS: [u32; PLACE_BITS as usize] = [0b11_1111, 0b10_1010, 0b00_1100, 0b00_1000, 0b11_0000, 0b10_0000];

pub fn of(name: &ShardName) -> String {
    if name.number == 0 {
        return name.container.to_string();
    }
    let flips = FLIPS.iter().enumerate().filter(|(bit, _)| name.number >> bit & 1 == 1);
    let wanted = flips.fold(place(&name.container), |place, (_, flip)| place ^ flip);
    let mut key = format!("{}#{}", &*name.container, name.number);
    let stem = key.len();
    // For one shard in 40,000 no letters fit. It keeps the last, and so has a random place.
    for letters in ('a'..='z').flat_map(|first| ('a'..='z').map(move |second| [first, second])) {
        key.truncate(stem);
        key.extend(letters);
        if place(&key) == wanted {
            break;
        }
    }
    key
}

pub fn name(key: &str) -> ShardName {
    let numbered = key.split_once('#').and_then(|(container, rest)| {
        Some((container, rest.trim_end_matches(|letter: char| letter.is_ascii_lowercase()).parse().ok()?))
    });
    let (container, number) = numbered.unwrap_or((key, 0));
    Name::from(container.to_owned()).shard(number)
}

fn place(key: &str) -> u32 {
    hash(key.as_bytes()) >> (u32::BITS - PLACE_BITS)
}

/// PostgreSQL's `hashtext` on a little-endian machine. It is Bob Jenkins's lookup3 with another seed and
/// another last block, so no library has it.
pub fn hash(text: &[u8]) -> u32 {
    let add = |state: &mut [u32; 3], block: &[u8; 12]| {
        for (word, bytes) in state.iter_mut().zip(block.as_chunks().0) {
            *word = word.wrapping_add(u32::from_le_bytes(*bytes));
        }
    };
    let mut state = [0x9e37_79b9_u32.wrapping_add(3_923_095).wrapping_add(text.len() as u32); 3];
    let (blocks, rest) = text.as_chunks();
    for block in blocks {
        add(&mut state, block);
        for (round, bits) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
            let [this, next, last] = [round % 3, (round + 1) % 3, (round + 2) % 3];
            state[this] = state[this].wrapping_sub(state[last]) ^ state[last].rotate_left(bits);
            state[last] = state[last].wrapping_add(state[next]);
        }
    }
    let mut block = [0; 12];
    block[..rest.len()].copy_from_slice(rest);
    block[8..].rotate_right(1);
    add(&mut state, &block);
    for (round, bits) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let [this, last] = [(round + 2) % 3, (round + 1) % 3];
        state[this] = (state[this] ^ state[last]).wrapping_sub(state[last].rotate_left(bits));
    }
    state[2]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_is_postgresqls() {
        let texts = ["c", "hello world", "hello world!", "héllo world, and more than that"];
        assert_eq!(texts.map(|text| hash(text.as_bytes())), [1903644986, 1021725223, 1400155871, 49588601]);
    }

    #[test]
    fn a_key_gives_its_name_back() {
        for shard in ["a", "a 1b", "a#1", "é b#63"].map(ShardName::from) {
            assert_eq!(name(&of(&shard)), shard);
        }
    }

    #[test]
    fn workers_get_equal_numbers_of_a_containers_shards() {
        for container in ["c", "carts", "a much longer name than one block"].map(|name| Name::from(name.to_owned())) {
            for (shards, ranges, workers) in [(2, 32, 2), (6, 4, 2), (16, 32, 2), (16, 32, 8), (64, 64, 64)] {
                let mut held = vec![0; workers];
                for number in 0..shards {
                    held[((place(&of(&container.shard(number))) as usize * ranges) >> PLACE_BITS) % workers] += 1;
                }
                assert_eq!(held, vec![usize::from(shards) / workers; workers], "{container:?} in {ranges} ranges");
            }
        }
    }
}
