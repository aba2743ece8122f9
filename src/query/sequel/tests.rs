use std::{ops::Range, sync::Arc};

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;
use crate::model::Result;

const BUFFER_BYTES: usize = 64 << 10;

#[derive(Debug)]
struct Memory {
    bytes: Vec<u8>,
    room: usize,
}

impl Spill for Memory {
    fn append(&mut self, bytes: Vec<u8>) -> Option<Range<u64>> {
        self.room = self.room.checked_sub(bytes.len())?;
        let start = self.bytes.len() as u64;
        self.bytes.extend(bytes);
        Some(start..self.bytes.len() as u64)
    }

    fn read(&self, extent: Range<u64>) -> Result<Vec<u8>> {
        Ok(self.bytes[extent.start as usize..extent.end as usize].to_vec())
    }
}

type Entries = Vec<(Vec<u8>, Vec<u8>)>;

fn gathered(entries: &Entries, floor: Option<&[u8]>, room: Option<usize>) -> Arc<Sequel> {
    let spill = room.map(|room| Box::new(Memory { bytes: Vec::new(), room }) as _);
    let mut builder = SequelBuilder::new(floor, spill).with_buffer(BUFFER_BYTES);
    entries.iter().for_each(|(position, payload)| builder.push(position, payload));
    builder.finish()
}

fn read_all(mut reader: SequelReader) -> Entries {
    let mut entries = Vec::new();
    while let Some((position, payload)) = reader.peek() {
        entries.push((position.to_vec(), payload.to_vec()));
        reader.advance().unwrap();
    }
    entries
}

#[test]
fn it_has_every_entry_between_its_floor_and_its_ceiling_however_much_it_can_spill() {
    let mut random = StdRng::seed_from_u64(1);
    let (mut whole_count, mut cut_count) = (0, 0);
    for room in [None, Some(0), Some(30_000), Some(100_000), Some(usize::MAX)] {
        for (count, position_count) in [(10, 5), (5000, 40), (5000, u16::MAX), (40_000, u16::MAX)] {
            let entry = |number: u16| {
                let position = random.random_range(0..position_count).to_be_bytes().to_vec();
                let payload =
                    if number.is_multiple_of(2) { position[1..].to_vec() } else { number.to_le_bytes().into() };
                (position, payload)
            };
            let mut entries: Entries = (0..count).map(entry).collect();
            let sequel = gathered(&entries, Some(&[0, 1]), room);
            assert!(sequel.after(&[0, 0], 0).is_none() && sequel.memory_bytes() <= 2 * BUFFER_BYTES);

            entries.retain(|(position, _)| sequel.ceiling().is_none_or(|ceiling| &position[..] < ceiling));
            entries.sort();
            for after in [[0, 1], [0, 3], (position_count / 50).max(2).to_be_bytes()] {
                let mut found = read_all(sequel.after(&after, 0).unwrap());
                assert!(found.is_sorted_by_key(|(position, _)| position));
                found.sort();
                assert!(found.iter().eq(entries.iter().filter(|(position, _)| position[..] > after[..])));
            }
            *(if sequel.ceiling().is_some() { &mut cut_count } else { &mut whole_count }) +=
                usize::from(sequel.has_spilled());
        }
    }
    assert!(whole_count > 0 && cut_count > 0, "{whole_count} {cut_count}");
}

#[test]
fn one_that_was_cut_short_serves_only_a_page_of_whole_groups() {
    let entries = (0..6000_u16).map(|step| (vec![(step % 40) as u8], vec![0xff; 30])).collect();
    let sequel = gathered(&entries, None, None);
    let ceiling = usize::from(sequel.ceiling().unwrap()[0]);
    assert!(ceiling > 1 && sequel.after(&[], ceiling).is_none());
    assert_eq!(read_all(sequel.after(&[], ceiling - 1).unwrap()).len(), 150 * ceiling);
}
