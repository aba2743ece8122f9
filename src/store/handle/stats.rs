//! Figures about containers and subscriptions, read from snapshots.

use std::{sync::Arc, time::Duration};

use super::store::Store;
use crate::{
    model::{Header, Index, Name, RequestUnits, Result, Shard, Subscription, Timestamp, Ttl},
    quota::Holder,
    storage::Snapshot,
    store::{local::Local, view::View},
};

/// How many entries of each index a forecast reads, and how many at a time.
const FORECAST_ITEMS: usize = 100_000;
const FORECAST_CHUNK: usize = 2000;

pub struct Stats {
    pub shard: Arc<Shard>,
    pub time: Timestamp,
    pub pending_purge_count: u64,
    pub purge_lag: Duration,
    pub spent_by_users: RequestUnits,
    /// On this node, since it started.
    pub throttled_count: u64,
}

impl Stats {
    pub fn live_item_count(&self) -> u64 {
        self.shard.state.items.count - self.pending_purge_count
    }
}

pub struct SubscriptionStats {
    pub subscription: Subscription,
    pub backlog_count: u64,
    pub oldest_event_age: Option<Duration>,
}

pub struct Forecast {
    pub start: Timestamp,
    pub width: Duration,
    pub counts: Vec<u64>,
    pub immediate_count: u64,
    pub truncated: Option<Timestamp>,
}

impl Store {
    pub async fn stats(&self, name: &Name) -> Result<Stats> {
        self.read_long(name, |view| stats(&*view.snapshot, &view.shard, view.now, Some(&view.local))).await
    }

    /// Every container's figures, for monitoring. That must work while commits fail, so this does
    /// not wait for its time to be durable.
    pub async fn all_stats(&self) -> Result<Vec<(Stats, Vec<SubscriptionStats>)>> {
        let (slot, inner) = (self.inner.lanes.metrics.take(Holder::Anyone).await?, self.inner.clone());
        let read = move || {
            let (_slot, snapshot, now) = (slot, inner.reader.storage.snapshot()?, inner.reader.time.now());
            let figures = |shard: &Arc<Shard>| {
                let local = inner.reader.locals.find(shard.name());
                Ok((stats(&*snapshot, shard, now, local.as_deref())?, subscriptions(&*snapshot, shard, now, None)?))
            };
            snapshot.all_shards()?.iter().map(figures).collect()
        };
        self.inner.pool.run_alone(read).await
    }

    /// All of a container's subscriptions by name, or only the one named.
    pub async fn subscriptions(&self, name: &Name, only: Option<Name>) -> Result<Vec<SubscriptionStats>> {
        self.read_view(name, move |view| subscriptions(&*view.snapshot, &view.shard, view.now, only.as_ref())).await
    }

    /// When the live items would expire, under the present default or a proposed one.
    pub async fn forecast(
        &self,
        name: &Name,
        proposed: Option<Ttl>,
        horizon: Duration,
        buckets: u32,
    ) -> Result<Forecast> {
        let width = Duration::from_millis((horizon.as_millis() as u64).div_ceil(buckets.into()));
        self.read_long(name, move |view| forecast(view, proposed, width, buckets)).await
    }
}

fn stats(snapshot: &dyn Snapshot, shard: &Arc<Shard>, now: Timestamp, local: Option<&Local>) -> Result<Stats> {
    let (mut pending_purge_count, mut purge_lag) = (0, Duration::ZERO);
    for index in Index::BOTH {
        let head = shard.state.items.heads[index as usize];
        if let Some(horizon) = shard.settings.policy.horizon(index, now).filter(|horizon| head.time <= *horizon) {
            pending_purge_count += snapshot.count(shard, index, head, horizon)?;
            let oldest = snapshot.index(shard, index, head, horizon, 1)?;
            let deadline = oldest.first().and_then(|header| shard.settings.deadline(header));
            purge_lag = purge_lag.max(now.since(deadline.unwrap_or(now)));
        }
    }
    let spent_by_users = shard.state.budget.spent_by_users + local.map(Local::unbilled).unwrap_or_default();
    let throttled_count = local.map_or(0, Local::throttled_count);
    Ok(Stats { shard: shard.clone(), time: now, pending_purge_count, purge_lag, spent_by_users, throttled_count })
}

fn subscriptions(
    snapshot: &dyn Snapshot,
    shard: &Shard,
    now: Timestamp,
    only: Option<&Name>,
) -> Result<Vec<SubscriptionStats>> {
    let mut chosen: Vec<&Subscription> = match only {
        Some(name) => vec![&shard.subscriptions[shard.find_subscription(name)?]],
        None => shard.live_subscriptions().collect(),
    };
    chosen.sort_by_key(|subscription| &subscription.name);
    let describe = |subscription: &Subscription| {
        let mut oldest = subscription.delivered + 1;
        if subscription.lease_count > 0 {
            let first = snapshot.leases(shard, subscription.id, subscription.first_lease, 1)?;
            oldest = first.first().map_or(oldest, |lease| lease.sequence);
        }
        Ok(SubscriptionStats {
            subscription: subscription.clone(),
            backlog_count: subscription.backlog_count(&shard.state.log),
            oldest_event_age: snapshot.events_at(shard, &[oldest])?.pop().map(|event| now.since(event.record_time)),
        })
    };
    chosen.into_iter().map(describe).collect()
}

fn forecast(view: &View, proposed: Option<Ttl>, width: Duration, buckets: u32) -> Result<Forecast> {
    let View { snapshot, shard, now, .. } = view;
    let policy = shard.settings.policy.changed(proposed.or(shard.settings.policy.default_ttl()), *now);
    let mut forecast =
        Forecast { start: *now, width, counts: vec![0; buckets as usize], immediate_count: 0, truncated: None };
    for index in Index::BOTH {
        let mut from = shard.first_live(index, *now);
        let Some(until) = policy.horizon(index, *now + width * buckets) else { continue };
        for chunk in 1..=FORECAST_ITEMS / FORECAST_CHUNK {
            let found = snapshot.index(shard, index, from, until, FORECAST_CHUNK)?;
            let mut deadline = *now;
            for (_, position) in found.iter().filter_map(Header::position) {
                (from, deadline) = (position.next(), policy.deadline(index, position.time).unwrap_or(*now));
                // A period includes its end, as an item is expired at its deadline.
                let period = deadline.since(*now).as_millis().div_ceil(width.as_millis()) as usize;
                match period.checked_sub(1).and_then(|bucket| forecast.counts.get_mut(bucket)) {
                    Some(count) => *count += 1,
                    None => forecast.immediate_count += 1,
                }
            }
            if found.len() < FORECAST_CHUNK {
                break;
            }
            if chunk * FORECAST_CHUNK == FORECAST_ITEMS {
                forecast.truncated = Some(forecast.truncated.map_or(deadline, |time| time.min(deadline)));
            }
        }
    }
    Ok(forecast)
}
