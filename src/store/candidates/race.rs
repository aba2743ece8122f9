//! Finds which of several indexes gives a query the fewest candidates, by listing their entries side by side.
//!
//! The planner keeps no statistics, so it cannot know that `c.email = @e` says more than `c.status = "active"`. But an
//! entry costs far less to read than an item. The first list to end is the shortest, and holds every match.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use super::{
    entries::{SHORTEST_READ, is_among, of_value, take_first},
    listed::{GATHERED_CHUNK, KeyList},
};
use crate::{
    model::{Result, prefixed},
    query::{IndexAccess, Run, Sequel},
    storage::Entry,
    store::view::View,
};

/// The first round reads about this many entries of each index.
pub const FIRST_ROUND: usize = 32;
/// A longer list is given up, unless the query has no other way to use its index.
pub const LONGEST_RIVAL: u64 = 64 << 10;
/// Beginning to read a range costs about as much as this many of its entries.
const ENTRIES_PER_SEEK: usize = 8;
/// Of one index, in one read.
const MOST_RANGES: usize = 32;

pub struct Race {
    /// In the order of the planner's choice.
    runners: Vec<Runner>,
    /// Those of the plan's partitions.
    prefixes: Vec<Vec<u8>>,
}

struct Runner {
    list: KeyList,
    /// Each range has the index of its part in the view.
    unread: VecDeque<(usize, Range<Vec<u8>>)>,
    entry_count: usize,
    /// The work so far, in entries.
    cost: usize,
}

pub enum Standing {
    Undecided,
    /// With the place of its index among those that raced.
    Won(usize, Arc<Sequel>),
    AllTooLong,
}

impl Standing {
    /// The winner's, or else one that says that it was given up.
    pub fn into_list(self) -> Arc<Sequel> {
        if let Self::Won(_, list) = self { list } else { Arc::new(Sequel::abandoned()) }
    }
}

impl Race {
    /// Each index comes with the most entries that it may list. A list's memory has a limit too.
    pub fn new<'a>(
        view: &View,
        run: &Run,
        prefixes: &[Vec<u8>],
        indexes: impl Iterator<Item = (&'a IndexAccess, u64)>,
    ) -> Self {
        let runner = |(index, most): (&IndexAccess, u64)| {
            let (list, mut unread) = (KeyList::new(view, run, most), VecDeque::new());
            for part in list.first_part()..view.parts.len() {
                let own = view.prefixes_in(part, prefixes);
                if own.is_empty() {
                    continue;
                }
                for range in &index.ranges {
                    match index.pins_partition || !index.are_points {
                        true => unread.push_back((part, range.clone())),
                        false => unread.extend(own.iter().map(|prefix| (part, of_value(view, &range.start, prefix)))),
                    }
                }
                unread.extend(index.damaged_values().map(|value| (part, prefixed(value))));
            }
            Runner { list, unread, entry_count: 0, cost: 0 }
        };
        Self { runners: indexes.map(runner).collect(), prefixes: prefixes.to_vec() }
    }

    /// What the first index costs even if it has no entry.
    pub fn least_cost(&self) -> usize {
        self.runners.first().map_or(0, |first| first.unread.len() * ENTRIES_PER_SEEK)
    }

    /// Goes on until it is decided, or each index has cost as much as this many entries.
    pub fn run(&mut self, view: &View, allowance: usize) -> Result<Standing> {
        loop {
            let whole = self.runners.iter().enumerate().filter(|(_, each)| each.is_in() && each.unread.is_empty());
            if let Some((place, _)) = whole.min_by_key(|(_, each)| each.entry_count) {
                return Ok(Standing::Won(place, self.runners.swap_remove(place).list.finish()));
            }
            let Some(cost) = self.runners.iter().filter(|each| each.is_in()).map(|each| each.cost).min() else {
                return Ok(Standing::AllTooLong);
            };
            if cost >= allowance {
                return Ok(Standing::Undecided);
            }
            // The rounds grow, so that a short list ends the race before the long ones have cost much more.
            let round = if self.runners.len() == 1 { usize::MAX } else { FIRST_ROUND.max(3 * cost) };
            self.read(view, cost, round.min(allowance - cost).clamp(FIRST_ROUND, GATHERED_CHUNK))?;
        }
    }

    /// Reads about `round` entries of each index that is not yet that far past `cost`, all in one call.
    fn read(&mut self, view: &View, cost: usize, round: usize) -> Result<()> {
        let range_count = (round / (2 * ENTRIES_PER_SEEK)).min(MOST_RANGES);
        let mut behind =
            Vec::from_iter(self.runners.iter_mut().filter(|each| each.is_in() && each.cost < cost + round));
        let widest = behind.iter().map(|each| each.unread.len().min(range_count)).max().unwrap_or(1);
        let ranges = behind.iter_mut().flat_map(|each| each.unread.iter_mut().take(range_count));
        let ranges = ranges.map(|(part, range)| (*part, range)).collect();
        let mut found = take_first(view, ranges, SHORTEST_READ.max(round / widest))?.into_iter();
        for Runner { list, unread, entry_count, cost } in behind {
            let read = Vec::from_iter(unread.drain(..range_count.min(unread.len())));
            for ((part, _), entries) in read.iter().zip(found.by_ref()) {
                for Entry { key, .. } in &entries {
                    if is_among(&self.prefixes, key) {
                        list.push(*part, &view.snapshot.rank(key), key);
                        *entry_count += 1;
                    } else {
                        list.pass_over();
                    }
                }
                *cost += entries.len() + ENTRIES_PER_SEEK;
            }
            read.into_iter().filter(|(_, range)| !range.is_empty()).for_each(|rest| unread.push_front(rest));
        }
        Ok(())
    }
}

impl Runner {
    fn is_in(&self) -> bool {
        !self.list.is_abandoned()
    }
}
