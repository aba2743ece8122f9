//! Reads several sorted runs and memtables as one, and chooses which of them to merge.

use std::sync::Arc;

use super::{
    cache::Access,
    cursor::Cursor,
    entry::{Entry, Form, is_before, shared_length},
    file_system::ReadMode,
    lookup,
    sources::Sources,
    table::Table,
    yielding::Yielder,
};
use crate::model::{Error, Result};

/// Each merge makes an entry's run or memtable about this many times larger.
const FAN_IN: usize = 4;
/// A seek reads every source, so it is tried this seldom, in case it saves nothing.
const LOOKUPS_PER_SEEK: usize = 64;

impl<'a> Sources<'a> {
    pub fn merge(self, start: &[u8], access: Access) -> Result<Merge<'a>> {
        let mut cursors = Vec::with_capacity(self.runs.len() + self.memtables.len());
        for run in self.runs {
            let start = start.max(&run.start);
            cursors.extend(Cursor::in_tables(run.tables_from(start), start, access)?);
        }
        for memtable in self.memtables {
            cursors.extend(Cursor::in_memtable(memtable, start)?);
        }
        let order = (0..cursors.len()).map(|cursor| Ranked { cursor, shared: 0 }).collect();
        let mut merge = Merge { order, cursors, duplicates: 0, yielder: Yielder::default() };
        (0..merge.order.len()).for_each(|rank| merge.sift(rank, Ranked { cursor: rank, shared: 0 }));
        merge.count_duplicates();
        Ok(merge)
    }
}

/// What is older than the inputs of a merge. It is asked about the merge's entries in order.
pub struct Older<'a> {
    sources: Sources<'a>,
    /// The sources have no key from the last one that was asked about up to this one.
    next_key: Vec<u8>,
    lookup_count: usize,
}

impl<'a> Older<'a> {
    pub fn new(sources: Sources<'a>) -> Self {
        Self { sources, next_key: Vec::new(), lookup_count: 0 }
    }

    /// Whether the merge must keep `entry`. A tombstone is kept only if it may have something here to hide.
    pub fn need(&mut self, entry: Entry) -> bool {
        if entry.form != Form::Tombstone {
            return true;
        }
        if !entry.is_new {
            return !(self.sources.runs.is_empty() && self.sources.memtables.is_empty());
        }
        // The key was said to be absent before the merged entries. If that were trusted and false, dropping
        // the tombstone would bring an old value back, so it is checked.
        match self.has_value(entry.key) {
            Ok(true) => {
                let error = Error::internal("a write that was marked as new replaced a key");
                tracing::error!(%error, "a tombstone is kept");
                true
            }
            Ok(false) => false,
            Err(_) => true,
        }
    }

    /// Such keys mostly come in long stretches in which nothing is older, and one seek then answers for all.
    fn has_value(&mut self, key: &[u8]) -> Result<bool> {
        if is_before(key, &self.next_key) {
            return Ok(false);
        }
        self.lookup_count += 1;
        if self.lookup_count.is_multiple_of(LOOKUPS_PER_SEEK) {
            let merge = self.sources.merge(key, Access::BLOCKING)?;
            self.next_key = merge.entry().map_or(vec![u8::MAX], |next| next.key.to_vec());
        }
        Ok(lookup::find(self.sources, key, ReadMode::Blocking, |older| older.form != Form::Tombstone)? == Some(true))
    }
}

/// Yields the newest entry of each key in order, tombstones included.
pub struct Merge<'a> {
    /// Oldest first.
    cursors: Vec<Cursor<'a>>,
    /// The cursors that have an entry left. The last has the least key, and of equal keys the newest entry.
    order: Vec<Ranked>,
    /// How many cursors are at the least key.
    duplicates: usize,
    yielder: Yielder,
}

#[derive(Clone, Copy)]
struct Ranked {
    cursor: usize,
    /// The length of the prefix that its key shares with the next lesser one. For the least key, that is the one
    /// that the merge has just passed.
    shared: usize,
}

impl<'a> Merge<'a> {
    /// Its `is_new` is that of the key's oldest entry, since it stands for them all.
    #[inline]
    pub fn entry(&self) -> Option<Entry<'_>> {
        let mut entry = self.cursors[self.order.last()?.cursor].entry();
        if self.duplicates > 1 {
            entry.is_new = self.cursors[self.order[self.order.len() - self.duplicates].cursor].entry().is_new;
        }
        Some(entry)
    }

    #[inline]
    pub fn advance(&mut self) -> Result<()> {
        self.move_on(Cursor::advance)
    }

    /// For background work.
    #[inline]
    pub fn advance_yielding(&mut self) -> Result<()> {
        self.yielder.count_entry();
        self.advance()
    }

    /// The table that the next entries are exactly those of, because no other source has a key in its range.
    pub fn whole_table(&self) -> Option<&'a Arc<Table>> {
        let (first, others) = self.order.split_last()?;
        let table = self.cursors[first.cursor].at_start_of_table()?;
        others
            .last()
            .is_none_or(|other| is_before(&table.footer.last_key, self.cursors[other.cursor].key()))
            .then_some(table)
    }

    /// Advances past the table that [`Self::whole_table`] returned.
    pub fn skip_table(&mut self) -> Result<()> {
        self.move_on(Cursor::skip_table)
    }

    #[inline]
    fn move_on(&mut self, step: impl Fn(&mut Cursor<'a>) -> Result<bool>) -> Result<()> {
        for _ in 0..self.duplicates {
            let rank = self.order.len() - 1;
            let cursor = self.order[rank].cursor;
            if step(&mut self.cursors[cursor])? {
                self.sift(rank, Ranked { cursor, shared: self.cursors[cursor].shared() });
            } else {
                self.order.pop();
            }
        }
        self.count_duplicates();
        Ok(())
    }

    #[inline]
    fn count_duplicates(&mut self) {
        // A key that is no less than another, and is all prefix of it, is the same key.
        let is_duplicate = |next: &&Ranked| next.shared == self.cursors[next.cursor].key().len();
        self.duplicates =
            self.order.split_last().map_or(0, |(_, others)| 1 + others.iter().rev().take_while(is_duplicate).count());
    }

    /// Puts a cursor where it belongs among those before `rank`, which is free. Most keys of a run follow each
    /// other with no other run's between, so this takes fewer comparisons than a heap would.
    ///
    /// Of two keys that are both after a third, the one that shares more with the third is the lesser. So the keys
    /// themselves are read only when they share as much.
    #[inline]
    fn sift(&mut self, mut rank: usize, mut this: Ranked) {
        while rank > 0 {
            let other = self.order[rank - 1];
            if this.shared > other.shared {
                break;
            }
            if this.shared == other.shared {
                let (key, other_key) = (self.cursors[this.cursor].key(), self.cursors[other.cursor].key());
                let shared = this.shared + shared_length(&key[this.shared..], &other_key[this.shared..]);
                if (key.get(shared), other.cursor) < (other_key.get(shared), this.cursor) {
                    self.order[rank - 1].shared = shared;
                    break;
                }
                this.shared = shared;
            }
            self.order[rank] = other;
            rank -= 1;
        }
        self.order[rank] = this;
    }
}

/// The size-tiered policy. Of sources that are oldest first, it chooses those from the oldest one that has at
/// most a third as many entries as all those after it, if that makes at least four.
pub fn choose<T>(sources: &[T], entry_count: impl Fn(&T) -> usize) -> Option<&[T]> {
    let mut newer: usize = sources.iter().map(&entry_count).sum();
    let first = sources.iter().map(entry_count).position(|count| {
        newer -= count;
        newer >= (FAN_IN - 1) * count
    })?;
    Some(&sources[first..]).filter(|chosen| chosen.len() >= FAN_IN)
}
