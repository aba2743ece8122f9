//! Gathers a sequel's entries, in any order and in bounded memory.

use std::{mem, sync::Arc};

use super::{
    block::Block,
    runs::{Sequel, Spill, SpilledBlock},
};

/// Past this it spills a run. If it cannot, it keeps the lower half, and a page beyond those scans again.
const BUFFER_BYTES: usize = 16 << 20;
/// A buffer is cut into this many blocks. A page reads at least one of each run.
const BLOCKS_PER_RUN: usize = 512;

#[derive(Debug)]
pub struct SequelBuilder {
    sequel: Sequel,
    buffer: Block,
    buffer_limit: usize,
    can_spill: bool,
    pushed_count: usize,
}

impl SequelBuilder {
    /// It leaves out the positions up to `floor`.
    pub fn new(floor: Option<&[u8]>, spill: Option<Box<dyn Spill>>) -> Self {
        let can_spill = spill.is_some();
        let sequel = Sequel { floor: floor.map(<[u8]>::to_vec), spill, ..Sequel::default() };
        Self { sequel, buffer: Block::default(), buffer_limit: BUFFER_BYTES, can_spill, pushed_count: 0 }
    }

    #[cfg(test)]
    pub fn with_buffer(self, buffer_limit: usize) -> Self {
        Self { buffer_limit, ..self }
    }

    /// Whether it has been given more than `count` entries above its floor.
    pub fn has_more_than(&self, count: usize) -> bool {
        self.pushed_count > count
    }

    pub fn is_cut_short(&self) -> bool {
        self.sequel.ceiling.is_some()
    }

    /// Says that it may lack some positions from this one on.
    pub fn cut_at(&mut self, position: &[u8]) {
        if self.is_below_ceiling(position) {
            self.sequel.ceiling = Some(position.to_vec());
        }
    }

    pub fn push(&mut self, position: &[u8], payload: &[u8]) {
        if Some(position) > self.sequel.floor.as_deref() {
            self.pushed_count += 1;
            self.keep(position, payload);
        }
    }

    fn keep(&mut self, position: &[u8], payload: &[u8]) {
        if !self.is_below_ceiling(position) {
            return;
        }
        self.buffer.push((position, payload));
        if self.buffer.bytes() > self.buffer_limit {
            self.sequel.has_overflowed = true;
            let mut full = mem::take(&mut self.buffer);
            // What stays in memory of the spilled blocks has a limit too.
            self.can_spill =
                self.can_spill && self.sequel.memory_bytes() < self.buffer_limit / 2 && self.spill(&mut full).is_some();
            if !self.can_spill {
                self.cut_at(full.median_position());
                full.entries().for_each(|(position, payload)| self.keep(position, payload));
            }
        }
    }

    pub fn finish(mut self) -> Arc<Sequel> {
        self.buffer.sort();
        self.buffer.shrink_to_fit();
        // A spill that failed in its first run holds nothing of use.
        self.sequel.spill.take_if(|_| self.sequel.spilled.is_empty());
        Arc::new(Sequel { resident: Arc::new(self.buffer), ..self.sequel })
    }

    fn is_below_ceiling(&self, position: &[u8]) -> bool {
        self.sequel.ceiling().is_none_or(|ceiling| position < ceiling)
    }

    fn spill(&mut self, buffer: &mut Block) -> Option<()> {
        buffer.sort();
        let (spill, mut run, mut block) = (self.sequel.spill.as_mut()?, Vec::new(), Block::default());
        for (count, entry) in (1..).zip(buffer.entries()) {
            block.push(entry);
            if block.bytes() >= self.buffer_limit / BLOCKS_PER_RUN || count == buffer.len() {
                let extent = spill.append(postcard::to_stdvec(&mem::take(&mut block)).ok()?)?;
                run.push(SpilledBlock { last_position: entry.0.into(), extent });
            }
        }
        self.sequel.spilled.push(run);
        Some(())
    }
}
