//! Candidates in the order in which a scan would meet them: shard by shard, and by the rank of their keys.
//!
//! So a page token means the same whatever the plan, and an item that lasts comes once however its indexed values
//! change. The entries of one value are in that order already. Those of a range are [listed](super::listed),
//! and where they are too many, this scans.

use std::{collections::VecDeque, ops::Range};

use super::entries::{SHORTEST_READ, take_first};
use crate::{
    model::{Header, ItemKey, Result, prefixed},
    query::{Access, Run, entry},
    store::view::View,
};

pub struct ByKey {
    /// In order.
    work: VecDeque<Work>,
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
    pub fn new(view: &View, access: &Access, prefixes: &[Vec<u8>], run: &Run) -> Result<Self> {
        let after = run.position().filter(|_| run.streams()).map(ItemKey::from_bytes);
        let first = after.as_ref().and_then(|key| view.part_of(key.as_bytes())).unwrap_or(0);
        let mut work = VecDeque::new();
        for part in first..view.parts.len() {
            let rank = |key: &[u8]| view.snapshot.rank(&ItemKey::from_bytes(key));
            let after = after.clone().filter(|_| part == first);
            let start = after.as_ref().map(|key| [rank(key.as_bytes()).as_bytes(), &[0]].concat()).unwrap_or_default();
            let mut prefixes: Vec<_> =
                prefixes.iter().filter(|prefix| prefix.is_empty() || view.part_of(prefix) == Some(part)).collect();
            prefixes.sort_by_cached_key(|prefix| rank(prefix));

            let sorted = |keys: Vec<ItemKey>| {
                let ranked = keys.into_iter().map(|key| (view.snapshot.rank(&key), key));
                let mut keys: Vec<_> = ranked.filter(|(rank, _)| rank.as_bytes() >= &start[..]).collect();
                keys.sort_unstable_by(|one, other| one.0.cmp(&other.0));
                keys.dedup();
                vec![List { keys: keys.into(), unread: Range::default() }]
            };
            let of_value = |value: &[u8], prefix: &[u8]| {
                let range = prefixed([value, rank(prefix).as_bytes()].concat());
                List { keys: VecDeque::new(), unread: range.start.max([value, &start].concat())..range.end }
            };
            let lists = match access {
                _ if prefixes.is_empty() => continue,
                Access::Keys(keys) => Some(sorted(
                    keys.iter().filter(|key| view.part_of(key.as_bytes()) == Some(part)).cloned().collect(),
                )),
                Access::Index(index) if index.are_points => {
                    let everywhere = Vec::new();
                    let prefixes = if index.pins_partition { vec![&everywhere] } else { prefixes.clone() };
                    let values = index
                        .ranges
                        .iter()
                        .flat_map(|range| prefixes.iter().map(|prefix| of_value(&range.start, prefix)));
                    Some(values.chain([of_value(&entry::damaged_value(index.id), &[])]).collect())
                }
                Access::Scan | Access::Counters | Access::Index(_) | Access::Deadlines { .. } => None,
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
        Ok(Self { work })
    }

    /// Up to about `limit` items of one shard, or `None` after the last.
    pub fn next(&mut self, view: &View, limit: usize) -> Result<Option<(usize, Vec<Header>)>> {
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
                    view.snapshot.headers(&view.parts[*part].shard, &keys)?
                };
                (*part, headers.into_iter().flatten().collect(), lists.is_empty())
            }
        };
        if has_ended {
            self.work.pop_front();
        }
        Ok(Some((part, headers)))
    }
}

/// Takes the least keys off the lists, and drops those that have ended.
fn merge(view: &View, part: usize, lists: &mut Vec<List>, limit: usize) -> Result<Vec<ItemKey>> {
    let share = SHORTEST_READ.max(limit / lists.len().div_ceil(2).max(1));
    let used_up = lists.iter_mut().filter(|list| list.keys.is_empty() && !list.unread.is_empty());
    let (queues, ranges): (Vec<_>, _) = used_up.map(|List { keys, unread }| (keys, unread)).unzip();
    for (keys, found) in queues.into_iter().zip(take_first(&*view.snapshot, &view.parts[part].shard, ranges, share)?) {
        keys.extend(found.into_iter().map(|entry| (view.snapshot.rank(&entry.key), entry.key)));
    }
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
