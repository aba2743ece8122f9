//! Some of a sequel's entries, packed into one buffer.

use serde::{Deserialize, Serialize};

/// A position and its payload.
pub type Entry<'a> = (&'a [u8], &'a [u8]);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Block {
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    slots: Vec<Slot>,
}

/// Where an entry lies in the buffer. A position often ends in its item's key, and then the two overlap.
#[derive(Debug, Serialize, Deserialize)]
struct Slot {
    start: u32,
    position_end: u32,
    payload_start: u32,
    end: u32,
}

impl Block {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len() + self.slots.len() * size_of::<Slot>()
    }

    pub fn get(&self, index: usize) -> Option<Entry<'_>> {
        self.slots.get(index).map(|slot| self.entry(slot))
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.slots.iter().map(|slot| self.entry(slot))
    }

    /// For one that is sorted: how many entries are not after a position.
    pub fn count_up_to(&self, position: &[u8]) -> usize {
        self.slots.partition_point(|slot| slot.position(&self.bytes) <= position)
    }

    pub fn push(&mut self, (position, payload): Entry<'_>) {
        let start = self.bytes.len() as u32;
        self.bytes.extend_from_slice(position);
        if !position.ends_with(payload) {
            self.bytes.extend_from_slice(payload);
        }
        let end = self.bytes.len() as u32;
        let (position_end, payload_start) = (start + position.len() as u32, end - payload.len() as u32);
        self.slots.push(Slot { start, position_end, payload_start, end });
    }

    pub fn sort(&mut self) {
        self.slots.sort_unstable_by_key(|slot| slot.position(&self.bytes));
    }

    /// It changes the order of the entries, of which there must be some.
    pub fn median_position(&mut self) -> &[u8] {
        let middle = self.len() / 2;
        self.slots.select_nth_unstable_by_key(middle, |slot| slot.position(&self.bytes)).1.position(&self.bytes)
    }

    pub fn shrink_to_fit(&mut self) {
        self.bytes.shrink_to_fit();
        self.slots.shrink_to_fit();
    }

    fn entry(&self, slot: &Slot) -> Entry<'_> {
        (slot.position(&self.bytes), &self.bytes[slot.payload_start as usize..slot.end as usize])
    }
}

impl Slot {
    fn position<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[self.start as usize..self.position_end as usize]
    }
}
