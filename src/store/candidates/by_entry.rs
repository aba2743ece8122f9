//! Merges ranges of a secondary index, in any number of shards, into the order of the query's rows.
//!
//! Every range must be read at least once for a page. So the entries are merged first, and only those that come next
//! have their items read.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
    ops::Range,
};

use super::entries::{OrderedEntries, SHORTEST_READ};
use crate::{
    model::{ItemKey, Result, prefixed},
    query::{IndexAccess, IndexOrder},
    storage::Entry,
    store::view::View,
};

/// Past this many ranges each reads less ahead, which bounds the memory of the entries that wait.
const MANY_RANGES: usize = 1024;
/// One call reads about this many ranges at most, so that the query can stop between calls if its caller has left.
const MOST_READS: usize = 256;

/// An item's key, with the index of its shard in [`View::parts`].
pub type Located = (usize, ItemKey);

pub struct MergedEntries {
    /// Shard by shard. Each shard has one more, of its damaged items.
    ranges: Vec<OrderedEntries>,
    /// How many of them are likely to have entries.
    spread: usize,
    /// How many have been read at least once.
    begun_count: usize,
    /// For each of those that has not ended: a position before which it has no more rows, and its number.
    bounds: BTreeSet<(Vec<u8>, usize)>,
    /// Entries that have been read, each with a position before which it has no row.
    waiting: BinaryHeap<Reverse<(Vec<u8>, Located)>>,
}

impl MergedEntries {
    /// `after` is the position of the last row of the page before, or empty.
    pub fn new(parts: Range<usize>, index: &IndexAccess, order: IndexOrder, after: &[u8]) -> Self {
        let unordered = IndexOrder { skipped: 0, count: 0, is_descending: false, settles_ties: false };
        let of_part = |part| {
            let damaged =
                index.damaged_values().map(move |value| OrderedEntries::new(part, prefixed(value), unordered, &[]));
            index.ranges.iter().map(move |range| OrderedEntries::new(part, range.clone(), order, after)).chain(damaged)
        };
        let spread = (parts.len() * index.ranges.len()).max(1);
        let (bounds, waiting) = Default::default();
        Self { ranges: parts.flat_map(of_part).collect(), spread, begun_count: 0, bounds, waiting }
    }

    /// Up to about `limit` of the next items, and a position before which no later one has a row. That is `None` at the end.
    pub fn next(&mut self, view: &View, limit: usize) -> Result<(Vec<Located>, Option<Vec<u8>>)> {
        let (mut found, mut read_count) = (Vec::new(), 0);
        while found.len() < limit && read_count < MOST_READS {
            let count = MOST_READS.min(self.ranges.len() - self.begun_count);
            let numbers = if count > 0 {
                self.begun_count += count;
                self.begun_count - count..self.begun_count
            } else if let Some(item) = self.take_waiting() {
                found.push(item);
                continue;
            } else if let Some((_, number)) = self.bounds.pop_first() {
                number..number + 1
            } else {
                break;
            };
            read_count += numbers.len();
            if let Some(next) = self.read(view, numbers, limit - found.len())? {
                found.extend(next);
                break;
            }
        }
        if self.begun_count < self.ranges.len() {
            return Ok((found, Some(Vec::new())));
        }
        let waiting = self.waiting.peek().map(|Reverse((position, _))| position);
        Ok((found, self.bounds.first().map(|(bound, _)| bound).into_iter().chain(waiting).min().cloned()))
    }

    /// The least entry that waits, unless a range may have a lesser one.
    fn take_waiting(&mut self) -> Option<Located> {
        let Reverse((position, _)) = self.waiting.peek()?;
        let is_next = self.bounds.first().is_none_or(|(bound, _)| position <= bound);
        is_next.then(|| self.waiting.pop())?.map(|Reverse((_, item))| item)
    }

    /// Reads on in some ranges. If there is no other range to merge with, their items need not wait, and it
    /// returns them.
    fn read(&mut self, view: &View, numbers: Range<usize>, wanted: usize) -> Result<Option<Vec<Located>>> {
        let spread = if numbers.len() == 1 && self.begun_count == self.ranges.len() {
            self.bounds.len() + 1
        } else {
            self.spread
        };
        let share = (wanted / spread).max(if spread > MANY_RANGES { 2 } else { SHORTEST_READ });
        let stretches = OrderedEntries::next_of_each(&mut self.ranges[numbers.clone()], view, share)?;
        let mut next = (spread == 1).then(Vec::new);
        for (number, (entries, bound)) in numbers.zip(stretches) {
            self.bounds.extend(bound.map(|bound| (bound, number)));
            let (range, part) = (&self.ranges[number], self.ranges[number].part);
            let placed = |entry: Entry| Reverse((range.position_of(&*view.snapshot, &entry), (part, entry.key)));
            match &mut next {
                Some(next) => next.extend(entries.into_iter().map(|entry| (part, entry.key))),
                None => self.waiting.extend(entries.into_iter().map(placed)),
            }
        }
        Ok(next)
    }
}
