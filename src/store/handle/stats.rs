//! Figures about containers and subscriptions, summed over their shards.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::store::Store;
use crate::{
    model::{Name, RequestUnits, Result, Settings, Shard, Subscription, SubscriptionOptions, Timestamp},
    quota::Holder,
    storage::Snapshot,
    store::{
        expiry,
        filter::{EventFilter, FILTER_SLICE},
        local::Local,
        view::Scope,
    },
};

/// How many slices of the log a count judges for a filter that is behind. A slow moment can cut one short.
const COUNTED_SLICES: usize = 8;

pub struct Stats {
    pub settings: Arc<Settings>,
    pub time: Timestamp,
    pub live_item_count: u64,
    pub pending_purge_count: u64,
    pub item_bytes: u64,
    pub purge_lag: Duration,
    pub spent_by_users: RequestUnits,
    pub spent_by_purge: RequestUnits,
    pub expiration_count: u64,
    pub retained_expiration_count: u64,
    /// Of the change feed's log, and of the bodies that only it keeps.
    pub retained_change_count: u64,
    pub retained_change_bytes: u64,
    /// On this node, since it started.
    pub throttled_count: u64,
}

pub struct SubscriptionStats {
    pub name: Name,
    pub create_time: Timestamp,
    pub options: Arc<SubscriptionOptions>,
    pub backlog_count: u64,
    /// The part of the backlog that has had an attempt.
    pub delivered_count: u64,
    pub oldest_event_age: Option<Duration>,
    pub dropped_count: u64,
    pub dead_letter_count: u64,
}

impl Store {
    pub async fn stats(&self, name: &Name) -> Result<Stats> {
        self.read_long(name, |view| {
            let mut stats = Stats::new(view.settings(), view.first().now);
            view.parts
                .iter()
                .try_for_each(|part| stats.add(&*view.snapshot, &part.shard, part.now, Some(&part.local)))?;
            Ok(stats)
        })
        .await
    }

    /// Every container's figures, for monitoring. That must work while commits fail, so this does
    /// not wait for its time to be durable.
    pub async fn all_stats(&self) -> Result<Vec<(Stats, Vec<SubscriptionStats>)>> {
        let (slot, inner) = (self.inner.lanes.metrics.take(Holder::Anyone).await?, self.inner.clone());
        let read = move || {
            let (_slot, snapshot, now) = (slot, inner.reader.storage.snapshot()?, inner.reader.time.now());
            let figures = |shards: &[Arc<Shard>]| {
                let (mut stats, mut subscriptions) = (Stats::new(&shards[0].settings, now), BTreeMap::new());
                for shard in shards {
                    stats.add(&*snapshot, shard, now, inner.reader.locals.find(shard.name()).as_deref())?;
                    for subscription in shard.live_subscriptions() {
                        SubscriptionStats::among(&mut subscriptions, subscription).add(
                            &*snapshot,
                            shard,
                            subscription,
                            now,
                        )?;
                    }
                }
                Ok((stats, subscriptions.into_values().collect()))
            };
            snapshot
                .all_shards()?
                .chunk_by(|one, other| one.name().container == other.name().container)
                .filter(|shards| !shards[0].name().container.is_database_record())
                .map(figures)
                .collect()
        };
        self.inner.pool.run_alone(read).await
    }

    /// All of a container's subscriptions by name, or only the one named.
    pub async fn subscriptions(&self, name: &Name, only: Option<Name>) -> Result<Vec<SubscriptionStats>> {
        self.read_view(name, Scope::All, move |view| {
            only.as_ref().map(|only| view.first().shard.find_subscription(only)).transpose()?;
            let mut found = BTreeMap::new();
            for part in &view.parts {
                for subscription in
                    part.shard.live_subscriptions().filter(|each| only.as_ref().is_none_or(|only| each.name == *only))
                {
                    let stats = SubscriptionStats::among(&mut found, subscription);
                    stats.add(&*view.snapshot, &part.shard, subscription, part.now)?;
                    if !subscription.is_filter_behind(&part.shard.state.log) {
                        continue;
                    }
                    // What was recorded a moment ago counts, though the filter has not got to it.
                    let (mut after, last) = (subscription.delivered, part.shard.state.log.last);
                    let filter = EventFilter::of(subscription);
                    for _ in 0..COUNTED_SLICES {
                        let (matches, reached) = filter.scan(&view, part, after, FILTER_SLICE)?;
                        after = reached;
                        stats.backlog_count += matches.len() as u64;
                        stats.oldest_event_age =
                            stats.oldest_event_age.max(matches.first().map(|event| part.now.since(event.record_time)));
                        if after == last {
                            break;
                        }
                    }
                }
            }
            Ok(found.into_values().collect())
        })
        .await
    }
}

impl Stats {
    fn new(settings: &Arc<Settings>, time: Timestamp) -> Self {
        Self {
            settings: settings.clone(),
            time,
            live_item_count: 0,
            pending_purge_count: 0,
            item_bytes: 0,
            purge_lag: Duration::ZERO,
            spent_by_users: RequestUnits(0.0),
            spent_by_purge: RequestUnits(0.0),
            expiration_count: 0,
            retained_expiration_count: 0,
            retained_change_count: 0,
            retained_change_bytes: 0,
            throttled_count: 0,
        }
    }

    fn add(&mut self, snapshot: &dyn Snapshot, shard: &Shard, now: Timestamp, local: Option<&Local>) -> Result<()> {
        let ((expired_count, since), state) = (expiry::count_expired(snapshot, shard, now)?, &shard.state);
        self.live_item_count += state.items.count - expired_count;
        self.pending_purge_count += expired_count;
        self.item_bytes += state.items.bytes;
        self.purge_lag = self.purge_lag.max(now.since(since));
        self.spent_by_users += state.budget.spent_by_users + local.map(Local::unbilled).unwrap_or_default();
        self.spent_by_purge += state.budget.spent_by_purge;
        self.expiration_count += state.log.last;
        self.retained_change_count += shard.state.feed.log.map_or(0, |log| log.count);
        self.retained_change_bytes += shard.state.feed.log.map_or(0, |log| log.body_bytes);
        self.retained_expiration_count += state.log.last - state.log.trimmed;
        self.throttled_count += local.map_or(0, Local::throttled_count);
        Ok(())
    }
}

impl SubscriptionStats {
    fn among<'a>(all: &'a mut BTreeMap<Name, Self>, subscription: &Subscription) -> &'a mut Self {
        all.entry(subscription.name.clone()).or_insert_with(|| Self {
            name: subscription.name.clone(),
            create_time: subscription.create_time,
            options: subscription.options.clone(),
            backlog_count: 0,
            delivered_count: 0,
            oldest_event_age: None,
            dropped_count: 0,
            dead_letter_count: 0,
        })
    }

    fn add(
        &mut self,
        snapshot: &dyn Snapshot,
        shard: &Shard,
        subscription: &Subscription,
        now: Timestamp,
    ) -> Result<()> {
        let mut oldest = (subscription.fresh_count(&shard.state.log) > 0).then_some(subscription.delivered + 1);
        if subscription.lease_count > 0 {
            oldest = snapshot
                .leases(shard, subscription.id, subscription.first_lease, 1)?
                .first()
                .map(|lease| lease.sequence);
        }
        if let Some(oldest) = oldest {
            let age = snapshot.events_at(shard, &[oldest])?.pop().map(|event| now.since(event.record_time));
            self.oldest_event_age = self.oldest_event_age.max(age);
        }
        self.backlog_count += subscription.backlog_count(&shard.state.log);
        self.delivered_count += subscription.lease_count - subscription.unattempted_count;
        self.dropped_count += subscription.dropped_count;
        self.dead_letter_count += subscription.dead_letters.count;
        Ok(())
    }
}
