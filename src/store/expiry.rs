//! Exact answers from the expiry indexes: what has expired, and what a new default would expire.
//!
//! Usually an index's expired entries are a prefix of it, and storage can count them. But an item with an
//! absolute deadline has two entries, and a backdated one can be live among expired ones. In a shard that has
//! either kind, each entry is read and judged.

use std::ops::ControlFlow::{self, Break, Continue};

use super::view::{ShardView, View};
use crate::{
    model::{Header, Index, Position, Result, Shard, Timestamp, Ttl},
    storage::Snapshot,
};

const LONGEST_CHUNK: usize = 2000;

/// Visits the entries between two bounds that are both included, in chunks that start small.
pub fn walk(
    snapshot: &dyn Snapshot,
    shard: &Shard,
    (index, mut from, until): (Index, Position, Timestamp),
    mut visit: impl FnMut(&Header) -> Result<ControlFlow<()>>,
) -> Result<ControlFlow<()>> {
    let mut limit = 1;
    while from != Position::END && from.time <= until {
        let found = snapshot.index(shard, index, from, until, limit)?;
        for header in &found {
            if visit(header)?.is_break() {
                return Ok(Break(()));
            }
        }
        let last = found.get(limit - 1).and_then(|last| last.position_in(index));
        (from, limit) = (last.map_or(Position::END, Position::next), LONGEST_CHUNK.min(limit * 16));
    }
    Ok(Continue(()))
}

/// How many items wait for the purge at `now`, and since when the oldest has.
pub fn count_expired(snapshot: &dyn Snapshot, shard: &Shard, now: Timestamp) -> Result<(u64, Timestamp)> {
    let (settings, items) = (&shard.settings, &shard.state.items);
    let (mut count, mut since) = (0, now);
    for index in Index::ALL {
        let from = items.first(index);
        let Some(until) = settings.policy.horizon(index, now).filter(|until| from.time <= *until) else { continue };
        let mut walked = 0;
        let _ = walk(snapshot, shard, (index, from, until), |header| {
            let deadline = settings.deadline(header).filter(|deadline| *deadline <= now);
            let deadline = deadline.filter(|deadline| header.owes_deadline_to(index, *deadline));
            since = deadline.map_or(since, |deadline| since.min(deadline.max(header.update_time)));
            walked += u64::from(deadline.is_some());
            // An item that was written after its deadline may have waited for less than those behind it.
            let is_oldest = deadline.is_some_and(|deadline| header.update_time <= deadline);
            Ok(if items.is_countable() && is_oldest { Break(()) } else { Continue(()) })
        })?;
        count += if items.is_countable() && walked > 0 { snapshot.count(shard, index, from, until)? } else { walked };
    }
    Ok((count, since))
}

/// How many items of the view's shards are live.
pub fn count_live(view: &View) -> Result<u64> {
    let live =
        |part: &ShardView| Ok(part.shard.state.items.count - count_expired(&*view.snapshot, &part.shard, part.now)?.0);
    view.parts.iter().map(live).sum()
}

/// Visits the live items that a new default would expire at once.
pub fn walk_doomed(
    snapshot: &dyn Snapshot,
    shard: &Shard,
    default: Option<Ttl>,
    now: Timestamp,
    mut visit: impl FnMut() -> ControlFlow<()>,
) -> Result<ControlFlow<()>> {
    let proposed = shard.proposed(default, now);
    for range in doomed_ranges(shard, default, now) {
        let is_doomed = |header: &Header| !shard.settings.is_expired(header, now) && proposed.is_expired(header, now);
        if walk(snapshot, shard, range, |header| Ok(if is_doomed(header) { visit() } else { Continue(()) }))?.is_break()
        {
            return Ok(Break(()));
        }
    }
    Ok(Continue(()))
}

pub fn count_doomed(snapshot: &dyn Snapshot, shard: &Shard, default: Option<Ttl>, now: Timestamp) -> Result<u64> {
    if shard.state.items.is_countable() {
        return doomed_ranges(shard, default, now)
            .map(|(index, from, until)| snapshot.count(shard, index, from, until))
            .sum();
    }
    let mut count = 0;
    let visit = || {
        count += 1;
        Continue(())
    };
    walk_doomed(snapshot, shard, default, now, visit).map(|_| count)
}

fn doomed_ranges(
    shard: &Shard,
    default: Option<Ttl>,
    now: Timestamp,
) -> impl Iterator<Item = (Index, Position, Timestamp)> {
    let proposed = shard.proposed(default, now).policy;
    let range = move |index| Some((index, shard.first_live(index, now), proposed.horizon(index, now)?));
    Index::OF_TTL.into_iter().filter_map(range).filter(|(_, from, until)| from.time <= *until)
}
