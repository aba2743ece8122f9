//! Candidates in the order in which a scan would meet them: shard by shard, and by the rank of their keys.
//!
//! So a page token means the same whatever the plan, and an item that lasts comes once however its indexed values
//! change. The entries of one value are in that order already. Those of a range are [listed](super::listed),
//! and where they are too many, this scans.

use std::{collections::VecDeque, ops::Range};

use super::entries::{SHORTEST_READ, of_value, take_first};
use crate::{
    model::{Header, ItemKey, Result},
    query::{Access, IndexAccess, Run},
    store::view::View,
};

/// Remote storage is asked about this many times more shards at once, each time that the last have not filled the page.
const READ_AHEAD_GROWTH: usize = 8;
/// But about no more than this many lists.
const MOST_LISTS_AHEAD: usize = 256;

pub struct ByKey {
    /// In order.
    work: VecDeque<Work>,
    /// How many at the front of that have been read ahead, and how many will be next time.
    ahead_count: usize,
    next_ahead_count: usize,
}

#[derive(Clone, Copy)]
pub enum Through<'a> {
    Scan,
    Keys(&'a [ItemKey]),
    Points(&'a IndexAccess),
}

impl<'a> From<&'a Access> for Through<'a> {
    fn from(access: &'a Access) -> Self {
        match access {
            Access::Keys(keys) => Self::Keys(keys),
            Access::Index(index) if index.are_points => Self::Points(index),
            Access::Scan | Access::Counters | Access::Index(_) | Access::Deadlines { .. } => Self::Scan,
        }
    }
}

enum Work {
    Scan { part: usize, prefix: Vec<u8>, after: Option<ItemKey> },
    Merge { part: usize, lists: Vec<List> },
}

/// Keys in order, each after its rank.
#[derive(Default)]
struct List {
    keys: VecDeque<(ItemKey, ItemKey)>,
    /// The entries that follow those.
    unread: Range<Vec<u8>>,
}

impl ByKey {
    pub fn new(view: &View, through: Through, prefixes: &[Vec<u8>], run: &Run) -> Self {
        let after = run.position().filter(|_| run.streams()).map(ItemKey::from_bytes);
        let first = after.as_ref().and_then(|key| view.part_of(key.as_bytes())).unwrap_or(0);
        let mut work = VecDeque::new();
        for part in first..view.parts.len() {
            let rank = |key: &[u8]| view.snapshot.rank(&ItemKey::from_bytes(key));
            let after = after.clone().filter(|_| part == first);
            let start = after.as_ref().map(|key| [rank(key.as_bytes()).as_bytes(), &[0]].concat()).unwrap_or_default();
            let mut prefixes = view.prefixes_in(part, prefixes);
            prefixes.sort_by_cached_key(|prefix| rank(prefix));

            let sorted = |keys: Vec<ItemKey>| {
                let ranked = keys.into_iter().map(|key| (view.snapshot.rank(&key), key));
                let mut keys: Vec<_> = ranked.filter(|(rank, _)| rank.as_bytes() >= &start[..]).collect();
                keys.sort_unstable_by(|one, other| one.0.cmp(&other.0));
                keys.dedup();
                vec![List { keys: keys.into(), unread: Range::default() }]
            };
            let list_of = |value: &[u8], prefix: &[u8]| {
                let range = of_value(view, value, prefix);
                List { keys: VecDeque::new(), unread: range.start.max([value, &start].concat())..range.end }
            };
            let lists = match through {
                _ if prefixes.is_empty() => continue,
                Through::Keys(keys) => Some(sorted(
                    keys.iter().filter(|key| view.part_of(key.as_bytes()) == Some(part)).cloned().collect(),
                )),
                Through::Points(index) => {
                    let everywhere = Vec::new();
                    let prefixes = if index.pins_partition { vec![&everywhere] } else { prefixes.clone() };
                    let values = index
                        .ranges
                        .iter()
                        .flat_map(|range| prefixes.iter().map(|prefix| list_of(&range.start, prefix)));
                    Some(values.chain(index.damaged_values().map(|value| list_of(&value, &[]))).collect())
                }
                Through::Scan => None,
            };
            match lists {
                Some(lists) => work.push_back(Work::Merge { part, lists }),
                None => work.extend(prefixes.into_iter().map(|prefix| Work::Scan {
                    part,
                    prefix: prefix.clone(),
                    after: after.clone(),
                })),
            }
        }
        Self { work, ahead_count: 1, next_ahead_count: READ_AHEAD_GROWTH }
    }

    /// Up to about `limit` items of one shard, or `None` after the last.
    pub fn next(&mut self, view: &View, limit: usize, reads_body: bool) -> Result<Option<(usize, Vec<Header>)>> {
        if self.ahead_count == 0 && view.snapshot.is_remote() {
            self.read_ahead(view, limit, reads_body)?;
        }
        let (part, headers, has_ended) = match self.work.front_mut() {
            None => return Ok(None),
            Some(Work::Scan { part, prefix, after }) => {
                let headers = view.snapshot.scan(&view.parts[*part].shard, prefix, after.as_ref(), limit)?;
                *after = headers.get(limit - 1).map(|last| last.key.clone());
                (*part, headers, after.is_none())
            }
            Some(Work::Merge { part, lists }) => {
                let keys = merge(view, *part, lists, limit)?;
                let headers = if keys.is_empty() {
                    Vec::new()
                } else {
                    view.read_ahead(keys.iter().map(|key| (*part, key)), reads_body);
                    view.snapshot.headers(&view.parts[*part].shard, &keys)?
                };
                (*part, headers.into_iter().flatten().collect(), lists.is_empty())
            }
        };
        if has_ended {
            self.work.pop_front();
            self.ahead_count = self.ahead_count.saturating_sub(1);
        }
        Ok(Some((part, headers)))
    }

    /// Reads the first keys of the next few shards, and then their items, so that a shard takes no round trip of its own.
    fn read_ahead(&mut self, view: &View, limit: usize, reads_body: bool) -> Result<()> {
        let mut all = Vec::new();
        for work in self.work.iter_mut().take(self.next_ahead_count) {
            match work {
                Work::Merge { part, lists } if all.len() + lists.len() <= MOST_LISTS_AHEAD => {
                    all.extend(lists.iter_mut().map(|list| (*part, list)));
                    self.ahead_count += 1;
                }
                _ => break,
            }
        }
        self.next_ahead_count = self.next_ahead_count.saturating_mul(READ_AHEAD_GROWTH);
        let share = SHORTEST_READ.max(limit / all.len().div_ceil(2).max(1));
        fill(view, all.iter_mut().map(|(part, list)| (*part, &mut **list)), share)?;
        let keys = all.iter().flat_map(|(part, list)| list.keys.iter().map(|(_, key)| (*part, key)));
        view.read_ahead(keys.take(limit), reads_body);
        Ok(())
    }
}

/// Reads on in those of the lists that are used up. Each comes with the index of its part in the view.
fn fill<'a>(view: &View, lists: impl Iterator<Item = (usize, &'a mut List)>, share: usize) -> Result<()> {
    let used_up = lists.filter(|(_, list)| list.keys.is_empty() && !list.unread.is_empty());
    let (queues, ranges): (Vec<_>, _) = used_up.map(|(part, List { keys, unread })| (keys, (part, unread))).unzip();
    for (keys, found) in queues.into_iter().zip(take_first(view, ranges, share)?) {
        keys.extend(found.into_iter().map(|entry| (view.snapshot.rank(&entry.key), entry.key)));
    }
    Ok(())
}

/// Takes the least keys off the lists, and drops those that have ended.
fn merge(view: &View, part: usize, lists: &mut Vec<List>, limit: usize) -> Result<Vec<ItemKey>> {
    let share = SHORTEST_READ.max(limit / lists.len().div_ceil(2).max(1));
    fill(view, lists.iter_mut().map(|list| (part, list)), share)?;
    // Past the last key that a list has read, it may have others that come first.
    let reach = |list: &List| {
        list.keys.get(share - 1).or(list.keys.back().filter(|_| !list.unread.is_empty())).map(|last| last.0.clone())
    };
    let (end, mut taken) = (lists.iter().filter_map(reach).min(), Vec::new());
    for List { keys, .. } in lists.iter_mut() {
        let count = keys.partition_point(|(rank, _)| end.as_ref().is_none_or(|end| rank <= end));
        taken.extend(keys.drain(..count));
    }
    lists.retain(|list| !list.keys.is_empty() || !list.unread.is_empty());
    taken.sort_by(|one, other| one.0.cmp(&other.0));
    taken.dedup();
    Ok(taken.into_iter().map(|(_, key)| key).collect())
}
