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
    query::{IndexAccess, IndexOrder, entry},
    storage::Entry,
    store::view::View,
};

/// Past this many ranges each reads less ahead, which bounds the memory of the entries that wait.
const MANY_RANGES: usize = 1024;
/// One call makes no more reads than this, so that the query can stop between calls if its caller has left.
const MOST_READS: usize = 128;

/// An item's key, with the index of its shard in [`View::parts`].
pub type Located = (usize, ItemKey);

pub struct MergedEntries {
    ranges: Vec<OrderedEntries>,
    /// For each range that has not ended: a position before which it has no more rows, and its number.
    bounds: BTreeSet<(Vec<u8>, usize)>,
    /// Entries that have been read, each with a position before which it has no row.
    waiting: BinaryHeap<Reverse<(Vec<u8>, Located)>>,
}

impl MergedEntries {
    /// `after` is the position of the last row of the page before, or empty.
    pub fn new(parts: Range<usize>, index: &IndexAccess, order: IndexOrder, after: &[u8]) -> Self {
        let unordered = IndexOrder { skipped: 0, count: 0, is_descending: false, settles_ties: false };
        let damaged = |part| OrderedEntries::new(part, prefixed(entry::damaged_value(index.id)), unordered, &[]);
        let of_part =
            |part| index.ranges.iter().map(move |range| OrderedEntries::new(part, range.clone(), order, after));
        let ranges: Vec<_> = parts.clone().map(damaged).chain(parts.flat_map(of_part)).collect();
        Self {
            bounds: (0..ranges.len()).map(|number| (Vec::new(), number)).collect(),
            ranges,
            waiting: BinaryHeap::new(),
        }
    }

    /// Up to about `limit` of the next items, and a position before which no later one has a row. That is `None` at the end.
    pub fn next(&mut self, view: &View, limit: usize) -> Result<(Vec<Located>, Option<Vec<u8>>)> {
        let (mut found, mut read_count) = (Vec::new(), 0);
        while found.len() < limit && read_count < MOST_READS {
            let bound = self.bounds.first().map(|(bound, _)| bound);
            if self.waiting.peek().is_some_and(|Reverse((position, _))| bound.is_none_or(|bound| position <= bound)) {
                found.extend(self.waiting.pop().map(|Reverse((_, item))| item));
                continue;
            }
            let Some((_, number)) = self.bounds.pop_first() else { break };
            let (others, range) = (self.bounds.len(), &mut self.ranges[number]);
            let share =
                ((limit - found.len()) / (others + 1)).max(if others > MANY_RANGES { 2 } else { SHORTEST_READ });
            let (entries, bound) = range.next(&*view.snapshot, &view.parts[range.part].shard, share)?;
            self.bounds.extend(bound.map(|bound| (bound, number)));
            read_count += 1;
            if others == 0 && self.waiting.is_empty() {
                found.extend(entries.into_iter().map(|entry| (range.part, entry.key)));
                break;
            }
            let placed = |entry: Entry| Reverse((range.position_of(&*view.snapshot, &entry), (range.part, entry.key)));
            self.waiting.extend(entries.into_iter().map(placed));
        }
        let waiting = self.waiting.peek().map(|Reverse((position, _))| position);
        Ok((found, self.bounds.first().map(|(bound, _)| bound).into_iter().chain(waiting).min().cloned()))
    }
}
