//! Fills the backlogs of subscriptions through their filters.

use std::collections::HashMap;

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};

use super::store::Store;
use crate::{
    model::{Lease, Name, Result, Sequence},
    quota::{Holder, RoundRobin},
    store::{
        chores::Chore,
        command::{Filtered, Request},
        filter::{EventFilter, FILTER_SLICE},
        view::{Scope, View},
    },
};

/// How many filters run at once in the background.
const FILTERS: usize = 4;

/// The filters that are due a slice. Containers take turns, and no filter is queued twice or while it runs.
#[derive(Default)]
struct Schedule {
    queue: RoundRobin<Chore>,
    /// Those that are queued or running, and whether each has been asked for since its last slice began.
    known: HashMap<Chore, bool>,
}

impl Schedule {
    fn add(&mut self, chore: Chore) {
        if self.known.insert(chore.clone(), true).is_none() {
            self.queue.push(Holder::Container(chore.shard.container.clone()), chore);
        }
    }

    fn begin(&mut self) -> Option<Chore> {
        self.queue.pop().inspect(|chore| _ = self.known.insert(chore.clone(), false))
    }

    fn end(&mut self, chore: Chore) {
        if self.known.remove(&chore) == Some(true) {
            self.add(chore);
        }
    }
}

impl Store {
    /// Runs for ever, and keeps each filter up with its log. A failure is reported by the actor, and the
    /// work comes up again.
    pub async fn run_filters(self) {
        let (store, mut schedule, mut slices) = (&self, Schedule::default(), FuturesUnordered::new());
        loop {
            while slices.len() < FILTERS
                && let Some(chore) = schedule.begin()
            {
                slices.push(async move {
                    store.filter_slice(&chore).map(drop).await;
                    chore
                });
            }
            tokio::select! {
                chores = self.inner.actor.chores.filters.take() => chores.into_iter().for_each(|chore| schedule.add(chore)),
                Some(chore) = slices.next() => schedule.end(chore),
            }
        }
    }

    /// Has a filter judge the next slice of its log. Returns how far it has got, if it was behind.
    pub async fn filter_slice(&self, Chore { shard, subscription }: &Chore) -> Result<Option<Sequence>> {
        let (_only, name) = (self.local(shard).await?.filters.lock(subscription).await, subscription.clone());
        let judge = move |view: View| {
            let part = view.first();
            let behind = part
                .shard
                .live_subscriptions()
                .find(|each| each.name == name && each.is_filter_behind(&part.shard.state.log));
            let Some((subscription, filter)) = behind.and_then(|each| Some((each, each.options.filter.clone()?)))
            else {
                return Ok(None);
            };
            let (events, until) =
                EventFilter::of(subscription).scan(&view, part, subscription.delivered, FILTER_SLICE)?;
            let matches = events.iter().map(|event| Lease::new(event.sequence, 0, event.record_time)).collect();
            Ok(Some(Filtered {
                epoch: part.shard.epoch(),
                subscription: subscription.id,
                filter,
                after: subscription.delivered,
                until,
                matches,
            }))
        };
        let Some(filtered) = self.read_view(&shard.container, Scope::One(shard.number), judge).await? else {
            return Ok(None);
        };
        let until = filtered.until;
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

#[cfg(test)]
mod tests {
    use super::*;

    fn chore(container: &str, number: u8) -> Chore {
        Chore { shard: Name::from(container.to_owned()).shard(number), subscription: "s".to_owned().into() }
    }

    #[test]
    fn containers_take_turns() {
        let mut schedule = Schedule::default();
        (0..64).for_each(|number| schedule.add(chore("busy", number)));
        schedule.add(chore("quiet", 0));
        assert_eq!(
            [(); 3].map(|()| schedule.begin().unwrap()),
            [chore("busy", 0), chore("quiet", 0), chore("busy", 1)]
        );
    }

    #[test]
    fn a_filter_that_is_asked_for_while_it_runs_goes_again_once_it_has_ended() {
        let (mut schedule, only) = (Schedule::default(), chore("c", 0));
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
