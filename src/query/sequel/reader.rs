//! Reads a sequel's entries in order, by merging its runs.

use std::{
    cmp::Ordering,
    collections::{BinaryHeap, binary_heap::PeekMut},
    sync::Arc,
};

use super::{
    block::{Block, Entry},
    runs::Sequel,
};
use crate::model::{Error, Result};

#[derive(Clone, Debug)]
pub struct SequelReader {
    pub sequel: Arc<Sequel>,
    /// One for each run that has entries left.
    cursors: BinaryHeap<Cursor>,
}

/// The one at the least position is the greatest, and so is on top of the heap.
#[derive(Clone, Debug)]
struct Cursor {
    block: Arc<Block>,
    index: usize,
    /// The numbers of its run and its block, unless that is the resident one.
    spilled: Option<(usize, usize)>,
}

impl Sequel {
    /// The entries after a position. `None` unless it has those of the next `demand` positions, or all that there are,
    /// and can read them.
    pub fn after(self: &Arc<Self>, position: &[u8], demand: usize) -> Option<SequelReader> {
        if self.floor.as_deref() > Some(position) {
            return None;
        }
        let reader = SequelReader::new(self, position).ok()?;
        (self.ceiling.is_none() || reader.clone().has_more_positions_than(demand).ok()?).then_some(reader)
    }
}

impl SequelReader {
    fn new(sequel: &Arc<Sequel>, after: &[u8]) -> Result<Self> {
        let mut cursors = vec![Cursor { block: sequel.resident.clone(), index: 0, spilled: None }];
        for (run, blocks) in sequel.spilled.iter().enumerate() {
            cursors.extend(Cursor::load(sequel, run, blocks.partition_point(|block| &*block.last_position <= after))?);
        }
        cursors.iter_mut().for_each(|cursor| cursor.index = cursor.block.count_up_to(after));
        cursors.retain(|cursor| cursor.entry().is_some());
        Ok(Self { sequel: sequel.clone(), cursors: cursors.into() })
    }

    /// The next entry. The runs may have some past a ceiling that was set after they were written.
    pub fn peek(&self) -> Option<Entry<'_>> {
        self.cursors.peek()?.entry().filter(|(position, _)| self.sequel.ceiling().is_none_or(|end| *position < end))
    }

    pub fn advance(&mut self) -> Result<()> {
        let Some(mut cursor) = self.cursors.peek_mut() else { return Ok(()) };
        cursor.index += 1;
        if cursor.index == cursor.block.len() {
            match cursor.spilled.map_or(Ok(None), |(run, block)| Cursor::load(&self.sequel, run, block + 1))? {
                Some(next) => *cursor = next,
                None => drop(PeekMut::pop(cursor)),
            }
        }
        Ok(())
    }

    fn has_more_positions_than(mut self, count: usize) -> Result<bool> {
        let (mut seen_count, mut last) = (0, Vec::new());
        while let Some((position, _)) = self.peek().filter(|_| seen_count <= count) {
            if seen_count == 0 || position != last {
                seen_count += 1;
                position.clone_into(&mut last);
            }
            self.advance()?;
        }
        Ok(seen_count > count)
    }
}

impl Cursor {
    /// At the start of a spilled block, or `None` past the end of the run.
    fn load(sequel: &Sequel, run: usize, number: usize) -> Result<Option<Self>> {
        let (Some(spill), Some(block)) = (&sequel.spill, sequel.spilled[run].get(number)) else { return Ok(None) };
        let block = postcard::from_bytes(&spill.read(block.extent.clone())?).map_err(Error::internal)?;
        Ok(Some(Self { block: Arc::new(block), index: 0, spilled: Some((run, number)) }))
    }

    fn entry(&self) -> Option<Entry<'_>> {
        self.block.get(self.index)
    }

    fn position(&self) -> Option<&[u8]> {
        self.entry().map(|(position, _)| position)
    }
}

impl Ord for Cursor {
    fn cmp(&self, other: &Self) -> Ordering {
        other.position().cmp(&self.position())
    }
}

impl PartialOrd for Cursor {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Cursor {
    fn eq(&self, other: &Self) -> bool {
        self.position() == other.position()
    }
}

impl Eq for Cursor {}
