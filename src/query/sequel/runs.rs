//! A sequel as it is kept between pages: its sorted runs, and the range of positions that it has whole.

use std::{fmt::Debug, ops::Range, sync::Arc};

use super::block::Block;
use crate::model::Result;

/// What a sequel's payloads are, and so which changes to the items leave it true.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SequelKind {
    /// The key of each row's item. A page reads and judges its items afresh, so it never shows one that has expired
    /// or been deleted. It can miss one that was written since.
    Items,
    /// The same, where the items of one group or of one distinct row share a position. None of those may be missed,
    /// so it is untrue after a write.
    Groups,
    /// The rows themselves, where no one item says what its row's position is. It is untrue after a write, a delete
    /// or an expiry.
    Rows,
}

/// Room outside memory.
pub trait Spill: Debug + Send + Sync {
    /// Where it has put the bytes, or `None` if it can take no more.
    fn append(&mut self, bytes: Vec<u8>) -> Option<Range<u64>>;

    fn read(&self, extent: Range<u64>) -> Result<Vec<u8>>;
}

#[derive(Debug, Default)]
pub struct Sequel {
    /// The last run, which stays in memory.
    pub(super) resident: Arc<Block>,
    pub(super) spilled: Vec<Vec<SpilledBlock>>,
    pub(super) spill: Option<Box<dyn Spill>>,
    /// It lacks the positions up to this one, which were on earlier pages.
    pub(super) floor: Option<Vec<u8>>,
    /// It lacks the positions from this one on.
    pub(super) ceiling: Option<Vec<u8>>,
    /// Whether its entries were too many for memory.
    pub has_overflowed: bool,
}

#[derive(Debug)]
pub(super) struct SpilledBlock {
    pub(super) last_position: Box<[u8]>,
    pub(super) extent: Range<u64>,
}

impl Sequel {
    /// One that has no entries, and only says that they were not gathered.
    pub fn abandoned() -> Self {
        Self { ceiling: Some(Vec::new()), ..Self::default() }
    }

    pub fn is_abandoned(&self) -> bool {
        self.ceiling.as_ref().is_some_and(Vec::is_empty)
    }

    pub fn ceiling(&self) -> Option<&[u8]> {
        self.ceiling.as_deref()
    }

    pub fn has_spilled(&self) -> bool {
        !self.spilled.is_empty()
    }

    pub fn memory_bytes(&self) -> usize {
        self.resident.bytes() + self.spilled.iter().flatten().map(SpilledBlock::bytes).sum::<usize>()
    }
}

impl SpilledBlock {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.last_position.len()
    }
}
