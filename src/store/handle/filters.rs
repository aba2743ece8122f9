//! Fills the backlogs of subscriptions through their filters.

use std::{collections::HashMap, time::Instant};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::sync::OwnedMutexGuard;
use xxhash_rust::xxh3::xxh3_64;

use super::store::Store;
use crate::{
    model::{Lease, Name, Result, Sequence, ShardName, Subscription},
    quota::{Holder, RoundRobin},
    store::{
        chores::Chore,
        command::{Filtered, Request},
        filter::{EventFilter, FILTER_SLICE, LONGEST_SCAN},
        memo::MemoizedSnapshot,
        view::{Scope, ShardView, View},
    },
};

/// In the background, how many shards have their filters run at once, and how many are under way with those that wait for
/// their commit. That is more than one container has, so one whose commits are held up delays no other.
const JUDGED_AT_ONCE: usize = 4;
const UNDER_WAY: usize = 128;

/// What a filter has found, or why it could not read the log, and the filter's lock if this holds it.
type Finding = (Result<Option<Filtered>>, Option<OwnedMutexGuard<()>>);

/// The shards whose filters are due a slice. Containers take turns, and no shard is queued twice or while it runs.
#[derive(Default)]
struct Schedule {
    queue: RoundRobin<ShardName>,
    /// Those that are queued or running, and whether each has been asked for since its last slice began.
    known: HashMap<ShardName, bool>,
}

impl Schedule {
    fn add(&mut self, shard: ShardName) {
        if self.known.insert(shard.clone(), true).is_none() {
            self.queue.push(Holder::Container(shard.container.clone()), shard);
        }
    }

    fn begin(&mut self) -> Option<ShardName> {
        self.queue.pop().inspect(|shard| _ = self.known.insert(shard.clone(), false))
    }

    fn end(&mut self, shard: ShardName) {
        if self.known.remove(&shard) == Some(true) {
            self.add(shard);
        }
    }
}

impl Store {
    /// Runs for ever, and keeps each filter up with its log. A failure is reported by the actor, and the
    /// work comes up again.
    pub async fn run_filters(self) {
        let (store, mut schedule) = (&self, Schedule::default());
        let (mut judging, mut committing) = (FuturesUnordered::new(), FuturesUnordered::new());
        loop {
            while judging.len() < JUDGED_AT_ONCE
                && judging.len() + committing.len() < UNDER_WAY
                && let Some(shard) = schedule.begin()
            {
                judging.push(async move { (store.judge_shard(&shard).await.unwrap_or_default(), shard) });
            }
            tokio::select! {
                shards = self.inner.actor.chores.filters.take() => shards.into_iter().for_each(|shard| schedule.add(shard)),
                Some((found, shard)) = judging.next() => {
                    committing.push(async move { (store.admit_all(&shard, found).await, shard) });
                }
                Some((_, shard)) = committing.next() => schedule.end(shard),
            }
        }
    }

    /// Has the filters of a shard judge a slice each, as far as time allows. They share their reads.
    pub async fn judge_shard(&self, name: &ShardName) -> Result<Vec<Finding>> {
        self.read_view(&name.container, Scope::One(name.number), |view| Ok(judge_all(view))).await
    }

    /// They can share a commit. A filter that could not read the log does not stop the others.
    pub async fn admit_all(&self, shard: &ShardName, found: Vec<Finding>) -> Result<()> {
        let admit = async |(filtered, _lock): Finding| self.admit(shard, filtered?).await;
        join_all(found.into_iter().map(admit)).await.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    /// Has one filter judge the next slice of its log. Returns how far it has got, if it was behind.
    pub async fn filter_slice(&self, Chore { shard, subscription }: &Chore) -> Result<Option<Sequence>> {
        let (_only, name) = (self.local(shard).await?.filters.lock(subscription).await, subscription.clone());
        let judge_one = move |view: View| {
            view.first().shard.chosen_subscriptions(Some(&name)).next().map_or(Ok(None), |each| judge(&view, each))
        };
        self.admit(shard, self.read_view(&shard.container, Scope::One(shard.number), judge_one).await?).await
    }

    async fn admit(&self, shard: &ShardName, filtered: Option<Filtered>) -> Result<Option<Sequence>> {
        let Some(filtered @ Filtered { until, .. }) = filtered else { return Ok(None) };
        self.ask(shard.clone(), Request::Admit(filtered)).await.map(|_| Some(until))
    }

    /// Has a container's filters, or `only` one subscription's, judge all that has been recorded by now.
    pub(super) async fn finish_filtering(&self, name: &Name, only: Option<Name>) -> Result<()> {
        let behind = move |view: View| {
            let mut behind = Vec::new();
            for shard in view.shards() {
                let log = &shard.state.log;
                for subscription in shard.chosen_subscriptions(only.as_ref()).filter(|each| each.is_filter_behind(log))
                {
                    behind.push((
                        Chore { shard: shard.name().clone(), subscription: subscription.name.clone() },
                        log.last,
                    ));
                }
            }
            Ok(behind)
        };
        for (chore, last) in self.read_view(name, Scope::All, behind).await? {
            while self.filter_slice(&chore).await?.is_some_and(|until| until < last) {}
        }
        Ok(())
    }
}

fn judge_all(mut view: View) -> Vec<Finding> {
    let (ShardView { shard, local, .. }, mut found) = (view.first().clone(), Vec::new());
    let behind = shard.live_subscriptions().filter(|each| each.is_filter_behind(&shard.state.log));
    // Each kind has its own time, so that those that keep up do not wait for all that are catching up.
    let (near, far): (Vec<_>, Vec<_>) =
        behind.partition(|each| shard.state.log.last - each.delivered <= FILTER_SLICE as u64);
    if near.len() + far.len() > 1 {
        view.snapshot = Box::new(MemoizedSnapshot::new(view.snapshot));
    }
    for (kind, is_far) in [(near, false), (far, true)] {
        // Any progress changes which one goes first, so that a slow one cannot starve the rest.
        let progress: u64 = kind.iter().map(|each| each.delivered).fold(0, u64::wrapping_add);
        let (first, start, mut match_count) = (xxh3_64(&progress.to_le_bytes()) as usize, Instant::now(), 0);
        for subscription in kind.iter().cycle().skip(first % kind.len().max(1)).take(kind.len()) {
            // A pull may be running it. That may not have seen the latest events, so one that is near goes on.
            let lock = local.filters.try_lock(&subscription.name);
            if lock.is_some() || !is_far {
                let filtered = judge(&view, subscription);
                match_count += filtered.iter().flatten().map(|filtered| filtered.matches.len()).sum::<usize>();
                found.push((filtered, lock));
            }
            if start.elapsed() > LONGEST_SCAN || match_count >= FILTER_SLICE {
                break;
            }
        }
    }
    found
}

/// Judges the next slice of the log in a view of one shard, if the subscription's filter is behind.
fn judge(view: &View, subscription: &Subscription) -> Result<Option<Filtered>> {
    let (part, after) = (view.first(), subscription.delivered);
    let is_behind = subscription.is_filter_behind(&part.shard.state.log);
    let Some(filter) = subscription.options.filter.clone().filter(|_| is_behind) else { return Ok(None) };
    let (events, until) = EventFilter::of(subscription).scan(view, part, after, FILTER_SLICE)?;
    let matches = events.iter().map(|event| Lease::new(event.sequence, 0, event.record_time)).collect();
    Ok(Some(Filtered { epoch: part.shard.epoch(), subscription: subscription.id, filter, after, until, matches }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shard(container: &str, number: u8) -> ShardName {
        Name::from(container.to_owned()).shard(number)
    }

    #[test]
    fn containers_take_turns() {
        let mut schedule = Schedule::default();
        (0..64).for_each(|number| schedule.add(shard("busy", number)));
        schedule.add(shard("quiet", 0));
        assert_eq!(
            [(); 3].map(|()| schedule.begin().unwrap()),
            [shard("busy", 0), shard("quiet", 0), shard("busy", 1)]
        );
    }

    #[test]
    fn a_shard_that_is_asked_for_while_it_runs_goes_again_once_it_has_ended() {
        let (mut schedule, only) = (Schedule::default(), shard("c", 0));
        schedule.add(only.clone());
        for is_asked_for in [true, false] {
            schedule.add(only.clone());
            assert_eq!(schedule.begin(), Some(only.clone()));
            is_asked_for.then(|| schedule.add(only.clone()));
            assert_eq!(schedule.begin(), None);
            schedule.end(only.clone());
            assert_eq!(schedule.queue.peek().is_some(), is_asked_for);
        }
        assert!(schedule.known.is_empty());
    }
}
