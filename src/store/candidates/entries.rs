//! Reads ranges of a secondary index: as they are stored, or in the order of a query's rows.
//!
//! Rows that tie are in the order of their keys, also when the sort descends. So a descending read goes back from
//! one value to the next, and forwards through the entries of a value that it has to split.

use std::ops::Range;

use crate::{
    model::{ItemKey, Result, prefixed},
    query::{IndexOrder, entry},
    storage::{Direction, Entry, Snapshot},
    store::view::View,
};

/// The least that each of many ranges or streams reads at once.
pub const SHORTEST_READ: usize = 8;

/// Whether a key starts with one of some prefixes, which are in order.
pub fn is_among(prefixes: &[Vec<u8>], key: &ItemKey) -> bool {
    // Comparing with an empty vector is many times slower than with any other on processors with AVX-512.
    if prefixes.first().is_some_and(Vec::is_empty) {
        return true;
    }
    let after = prefixes.partition_point(|prefix| &prefix[..] <= key.as_bytes());
    prefixes[..after].last().is_some_and(|prefix| key.as_bytes().starts_with(prefix))
}

/// The entries of one value whose keys start with `prefix`.
pub fn of_value(view: &View, value: &[u8], prefix: &[u8]) -> Range<Vec<u8>> {
    prefixed([value, view.snapshot.rank(&ItemKey::from_bytes(prefix)).as_bytes()].concat())
}

/// Reads the first entries of each range, and takes them off it. A range is empty once a read has come up short.
/// Each comes with the index of its part in the view.
pub fn take_first(view: &View, ranges: Vec<(usize, &mut Range<Vec<u8>>)>, limit: usize) -> Result<Vec<Vec<Entry>>> {
    let all = read(view, ranges.iter().map(|(part, range)| (*part, &**range)), Direction::Forwards, limit)?;
    for ((_, range), found) in ranges.into_iter().zip(&all) {
        match found.get(limit - 1) {
            Some(last) => range.start = [&last.value, view.snapshot.rank(&last.key).as_bytes(), &[0]].concat(),
            None => *range = Range::default(),
        }
    }
    Ok(all)
}

/// It does not ask storage for the ranges that are empty.
fn read<'a>(
    view: &View,
    ranges: impl Iterator<Item = (usize, &'a Range<Vec<u8>>)> + Clone,
    direction: Direction,
    limit: usize,
) -> Result<Vec<Vec<Entry>>> {
    let wanted = ranges.clone().filter(|(_, range)| !range.is_empty());
    let wanted: Vec<_> =
        wanted.map(|(part, range)| (&*view.parts[part].shard, &range.start[..]..&range.end[..])).collect();
    let mut found = view.snapshot.entries(&wanted, direction, limit)?.into_iter();
    Ok(ranges.map(|(_, range)| if range.is_empty() { Vec::new() } else { found.next().unwrap_or_default() }).collect())
}

/// Some entries, and a position before which no later one has a row. That is `None` if there are no more.
pub type Stretch = (Vec<Entry>, Option<Vec<u8>>);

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

    /// The next stretch of each of some ranges.
    pub fn next_of_each(all: &mut [Self], view: &View, limit: usize) -> Result<Vec<Stretch>> {
        let later = take_first(view, all.iter_mut().map(|each| (each.part, &mut each.forwards)).collect(), limit)?;
        let nothing = Range::default();
        let ranges = all.iter().zip(&later);
        let ranges =
            ranges.map(|(each, found)| (each.part, if found.len() < limit { &each.backwards } else { &nothing }));
        let earlier = read(view, ranges, Direction::Backwards, limit)?;
        let join = |((each, later), earlier): ((&mut Self, _), _)| each.join(&*view.snapshot, later, earlier, limit);
        Ok(all.iter_mut().zip(later).zip(earlier).map(join).collect())
    }

    /// `found` was read forwards, and `earlier` backwards if that came up short.
    fn join(
        &mut self,
        snapshot: &dyn Snapshot,
        mut found: Vec<Entry>,
        mut earlier: Vec<Entry>,
        limit: usize,
    ) -> Stretch {
        if let Some(last) = found.get(limit - 1) {
            let bound = self.position_of(snapshot, last);
            return (found, Some(bound));
        }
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
        (found, bound)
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
