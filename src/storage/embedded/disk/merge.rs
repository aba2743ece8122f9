//! Reading several runs as one, and choosing which to merge.

use std::{ops::ControlFlow, sync::Arc};

use super::{
    entry::{Entry, Form},
    run::{Access, Builder, Cursor, Run},
};
use crate::model::Result;

/// Each merge makes an entry's run about this many times larger.
const FAN_IN: usize = 4;

/// Visits the newest entry of each key from `start` on, removals too. `runs` are oldest first.
pub fn visit(
    runs: &[Arc<Run>],
    start: &[u8],
    access: Access,
    mut visit: impl FnMut(Entry) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let mut cursors = Vec::with_capacity(runs.len());
    for run in runs {
        cursors.extend(run.seek(start, access)?);
    }
    // The cursors that have an entry. The last has the least key, and of equal keys the newest entry.
    let mut order = Vec::with_capacity(cursors.len());
    for index in 0..cursors.len() {
        order.push(index);
        settle(&mut order, index, &cursors);
    }
    while let Some(&newest) = order.last() {
        let mut entry = cursors[newest].entry();
        let mut oldest = order.len() - 1;
        while oldest > 0 && cursors[order[oldest - 1]].key() == entry.key {
            oldest -= 1;
            entry.is_new = cursors[order[oldest]].entry().is_new;
        }
        if visit(entry)?.is_break() {
            break;
        }
        for behind in (1..=order.len() - oldest).rev() {
            let place = order.len() - behind;
            if cursors[order[place]].advance()? {
                settle(&mut order, place, &cursors);
            } else {
                order.remove(place);
            }
        }
    }
    Ok(())
}

/// Moves the cursor at `place` to where it belongs among those before it. Most keys of a run follow
/// each other with no other run's between, so this seldom takes a second comparison.
fn settle(order: &mut [usize], mut place: usize, cursors: &[Cursor]) {
    while place > 0 {
        let (other, this) = (order[place - 1], order[place]);
        if (cursors[this].key(), other) < (cursors[other].key(), this) {
            break;
        }
        order.swap(place - 1, place);
        place -= 1;
    }
}

/// Makes one run of several. A removal is kept only if it may have something older to hide.
/// `check` is called for each entry, and can abandon the merge.
pub fn merge(runs: &[Arc<Run>], are_oldest: bool, mut builder: Builder, check: impl Fn() -> Result<()>) -> Result<Run> {
    visit(runs, &[], Access::ONCE, |mut entry| {
        entry.is_new |= are_oldest;
        if !(entry.is_new && entry.form == Form::Removed) {
            builder.push(entry)?;
        }
        check().map(ControlFlow::Continue)
    })?;
    builder.finish(runs.last().map_or(0, |run| run.log_end))
}

pub fn entry_count(runs: &[Arc<Run>]) -> usize {
    runs.iter().map(|run| run.entry_count()).sum()
}

/// The runs from the oldest one that has at most a third as many entries as all those after it,
/// if that makes at least four.
pub fn choose(runs: &[Arc<Run>]) -> Option<&[Arc<Run>]> {
    let mut newer = entry_count(runs);
    let first = runs.iter().position(|run| {
        newer -= run.entry_count();
        newer >= (FAN_IN - 1) * run.entry_count()
    })?;
    Some(&runs[first..]).filter(|chosen| chosen.len() >= FAN_IN)
}
