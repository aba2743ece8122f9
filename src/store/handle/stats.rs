//! Figures about containers and subscriptions, summed over their shards.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::store::Store;
use crate::{
    model::{Name, RequestUnits, Result, Settings, Shard, Subscription, SubscriptionOptions, Timestamp},
    quota::{Holder, Permit},
    storage::Snapshot,
    store::{
        expiry,
        filter::{EventFilter, FILTER_SLICE},
        local::Local,
        view::{Scope, ShardView},
    },
};

/// How many slices of the log a count judges for a filter that is behind. A slow moment can cut one short.
const COUNTED_SLICES: usize = 8;
/// How many events one call judges so, shared evenly among the filters and shards that are behind.
const COUNTED_EVENTS: usize = 4 * COUNTED_SLICES * FILTER_SLICE;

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
    /// not wait for its time to be durable. The next call waits until the permit is dropped.
    pub async fn all_stats(&self) -> Result<(Vec<(Stats, Vec<SubscriptionStats>)>, Permit)> {
        let (slot, inner) = (self.inner.lanes.metrics.take(Holder::Anyone).await?, self.inner.clone());
        let read = move || {
            let (snapshot, now) = (inner.reader.storage.snapshot()?, inner.reader.time.now());
            let figures = |shards: &[Arc<Shard>]| {
                let (mut stats, mut subscriptions) = (Stats::new(&shards[0].settings, now), BTreeMap::new());
                for shard in shards {
                    stats.add(&*snapshot, shard, now, inner.reader.locals.find(shard.name()).as_deref())?;
                    add_subscriptions(&mut subscriptions, &*snapshot, shard, None, now)?;
                }
                Ok((stats, subscriptions.into_values().collect()))
            };
            snapshot
                .all_shards()?
                .chunk_by(|one, other| one.name().container == other.name().container)
                .filter(|shards| !shards[0].name().container.is_database_record())
                .map(figures)
                .collect::<Result<_>>()
                .map(|all| (all, slot))
        };
        self.inner.pool.run_alone(read).await
    }

    /// All of a container's subscriptions by name, or only the one named.
    pub async fn subscriptions(&self, name: &Name, only: Option<Name>) -> Result<Vec<SubscriptionStats>> {
        self.read_view(name, Scope::All, move |view| {
            only.as_ref().map(|only| view.first().shard.find_subscription(only)).transpose()?;
            let (mut found, mut behind) = (BTreeMap::new(), Vec::new());
            for part @ ShardView { shard, now, .. } in &view.parts {
                add_subscriptions(&mut found, &*view.snapshot, shard, only.as_ref(), *now)?;
                let is_behind = |each: &&Subscription| each.is_filter_behind(&shard.state.log);
                behind.extend(shard.chosen_subscriptions(only.as_ref()).filter(is_behind).map(|each| (part, each)));
            }
            // What was recorded a moment ago counts, though the filter has not got to it.
            let share = (COUNTED_EVENTS / behind.len().max(1)).max(1);
            for (part, subscription) in behind {
                let stats = SubscriptionStats::among(&mut found, subscription);
                let (filter, mut after) = (EventFilter::of(subscription), subscription.delivered);
                let end = part.shard.state.log.last.min(after + share as u64);
                for _ in 0..COUNTED_SLICES {
                    let (matches, reached) =
                        filter.scan(&view, part, after, FILTER_SLICE.min((end - after) as usize))?;
                    after = reached;
                    stats.backlog_count += matches.len() as u64;
                    stats.oldest_event_age =
                        stats.oldest_event_age.max(matches.first().map(|event| part.now.since(event.record_time)));
                    if after == end {
                        break;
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
}

/// Adds one shard's figures. It reads storage at most twice, however many subscriptions there are.
fn add_subscriptions(
    all: &mut BTreeMap<Name, SubscriptionStats>,
    snapshot: &dyn Snapshot,
    shard: &Shard,
    only: Option<&Name>,
    now: Timestamp,
) -> Result<()> {
    let (log, leasing) = (&shard.state.log, shard.chosen_subscriptions(only).filter(|each| each.lease_count > 0));
    let wanted = Vec::from_iter(leasing.map(|each| (each.id, each.first_lease)));
    let mut first_leases =
        if wanted.is_empty() { Vec::new() } else { snapshot.first_leases(shard, &wanted)? }.into_iter();
    let oldest = Vec::from_iter(shard.chosen_subscriptions(only).map(|each| match each.lease_count {
        0 => (each.fresh_count(log) > 0).then_some(each.delivered + 1),
        _ => first_leases.next()?,
    }));
    let distinct = Vec::from_iter(BTreeSet::from_iter(oldest.iter().flatten().copied()));
    let events = if distinct.is_empty() { Vec::new() } else { snapshot.events_at(shard, &distinct)? };

    for (subscription, oldest) in shard.chosen_subscriptions(only).zip(oldest) {
        let stats = SubscriptionStats::among(all, subscription);
        let age = events.iter().find(|event| Some(event.sequence) == oldest).map(|event| now.since(event.record_time));
        stats.oldest_event_age = stats.oldest_event_age.max(age);
        stats.backlog_count += subscription.backlog_count(log);
        stats.delivered_count += subscription.lease_count - subscription.unattempted_count;
        stats.dropped_count += subscription.dropped_count;
        stats.dead_letter_count += subscription.dead_letters.count;
    }
    Ok(())
}
