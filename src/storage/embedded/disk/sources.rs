//! Some sorted runs and memtables, which are read as one.

use std::sync::Arc;

use super::{memtable::Memtable, run::Run};

/// Both lists are oldest first, and every run is older than every memtable.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub runs: &'a [Run],
    pub memtables: &'a [Arc<Memtable>],
}

impl Sources<'_> {
    pub fn entry_count(self) -> usize {
        let memtables = self.memtables.iter().map(|memtable| memtable.entry_count);
        self.runs.iter().map(Run::entry_count).chain(memtables).sum()
    }
}
