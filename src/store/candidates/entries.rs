//! Reads one range of a secondary index: as it is stored, or in the order of a query's rows.
//!
//! Rows that tie are in the order of their keys, also when the sort descends. So a descending read goes back from
//! one value to the next, and forwards through the entries of a value that it has to split.

use std::ops::Range;

use crate::{
    model::{Result, Shard, prefixed},
    query::{IndexOrder, entry},
    storage::{Direction, Entry, Snapshot},
};

/// The least that each of many ranges or streams reads at once.
pub const SHORTEST_READ: usize = 8;

/// Reads the first entries of a range, and takes them off it. It is empty once a read has come up short.
pub fn take_first(
    snapshot: &dyn Snapshot,
    shard: &Shard,
    range: &mut Range<Vec<u8>>,
    limit: usize,
) -> Result<Vec<Entry>> {
    if Range::is_empty(range) {
        return Ok(Vec::new());
    }
    let found = snapshot.entries(shard, &range.start..&range.end, Direction::Forwards, limit)?;
    match found.get(limit - 1) {
        Some(last) => range.start = [&last.value, snapshot.rank(&last.key).as_bytes(), &[0]].concat(),
        None => *range = Range::default(),
    }
    Ok(found)
}

pub struct OrderedEntries {
    pub part: usize,
    order: IndexOrder,
    /// The length of the index's id and the skipped components.
    skipped_bytes: usize,
    /// What is left to read forwards, and after that backwards.
    forwards: Range<Vec<u8>>,
    backwards: Range<Vec<u8>>,
}

impl OrderedEntries {
    /// It leaves out what it can of the entries whose rows are not after the position `after`.
    pub fn new(part: usize, range: Range<Vec<u8>>, order: IndexOrder, after: &[u8]) -> Self {
        let skipped_bytes = 1 + entry::length(&range.start[1..], order.skipped);
        let sort_keys = oriented(after, order);
        let (length, is_whole) = entry::exact_length(&sort_keys, order.count);
        let group = prefixed([&range.start[..skipped_bytes], &sort_keys[..length]].concat());
        let is_split = is_whole && order.settles_ties;
        let next = if is_split { [&group.start, &after[length..], &[0]].concat() } else { group.start.clone() };
        let (forwards, backwards) = match (order.is_descending, is_split) {
            (false, _) => (next.max(range.start)..range.end, Range::default()),
            (true, false) => (Range::default(), range.start..range.end.min(group.end)),
            (true, true) => (
                next.max(range.start.clone())..group.end.min(range.end.clone()),
                range.start..range.end.min(group.start),
            ),
        };
        Self { part, order, skipped_bytes, forwards, backwards }
    }

    /// The next entries, and a position before which no later one has a row. That is `None` if there are no more.
    pub fn next(
        &mut self,
        snapshot: &dyn Snapshot,
        shard: &Shard,
        limit: usize,
    ) -> Result<(Vec<Entry>, Option<Vec<u8>>)> {
        let mut found = take_first(snapshot, shard, &mut self.forwards, limit)?;
        if let Some(last) = found.get(limit - 1) {
            let bound = self.position_of(snapshot, last);
            return Ok((found, Some(bound)));
        }
        let mut earlier = match &self.backwards {
            range if range.is_empty() => Vec::new(),
            range => snapshot.entries(shard, &range.start..&range.end, Direction::Backwards, limit)?,
        };
        let mut bound = None;
        if let Some(last) = earlier.get(limit - 1).cloned() {
            let (group, is_split) = self.group(&last);
            bound = Some(self.position(group));
            self.backwards.end = if is_split {
                earlier.retain(|entry| entry.value != group);
                self.forwards = prefixed(group.to_vec());
                group.to_vec()
            } else {
                [&last.value, snapshot.rank(&last.key).as_bytes()].concat()
            };
        }
        found.extend(earlier);
        Ok((found, bound))
    }

    /// As much of the position of an entry's rows as the entry tells.
    pub fn position_of(&self, snapshot: &dyn Snapshot, entry: &Entry) -> Vec<u8> {
        let (group, is_split) = self.group(entry);
        let mut position = self.position(group);
        if is_split {
            position.extend(snapshot.rank(&entry.key).as_bytes());
        }
        position
    }

    /// The start of an entry's value as far as it follows the sort keys, and whether its ties are in order.
    fn group<'a>(&self, entry: &'a Entry) -> (&'a [u8], bool) {
        let (length, is_whole) =
            entry::exact_length(entry.value.get(self.skipped_bytes..).unwrap_or_default(), self.order.count);
        (&entry.value[..entry.value.len().min(self.skipped_bytes + length)], is_whole && self.order.settles_ties)
    }

    fn position(&self, group: &[u8]) -> Vec<u8> {
        oriented(group.get(self.skipped_bytes..).unwrap_or_default(), self.order)
    }
}

/// Turns components into the start of a position, or the other way.
fn oriented(bytes: &[u8], order: IndexOrder) -> Vec<u8> {
    bytes.iter().map(|byte| if order.is_descending { !byte } else { *byte }).collect()
}
