//! Metrics for Prometheus. Calls are counted as they happen, and the store's figures are read at a scrape.

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use prometheus_client::{
    encoding::text::{encode_eof, encode_registry},
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

use crate::{
    access::Caller,
    model::ChangeFeed,
    push::Tallies,
    storage::EngineStatistics,
    store::{Health, Stats, Store, SubscriptionStats},
};

type Fixed<const N: usize> = [(&'static str, &'static str); N];
type Labels = Vec<(&'static str, String)>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;
type Counters = Family<Labels, Counter<f64, AtomicU64>>;

pub struct Metrics {
    registry: Registry,
    requests: Family<Fixed<2>, Counter>,
    latency: Family<Fixed<1>, Histogram, fn() -> Histogram>,
    pub pushes: Arc<Tallies>,
}

impl Metrics {
    pub fn new(store: &Store) -> Self {
        let mut registry = Registry::with_prefix("lapsedb");
        let requests = register(&mut registry, "requests", "Calls that have ended, by method and status code");
        let latency: Family<_, _, fn() -> Histogram> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.000_25, 2.0, 16)));
        registry.register("request_seconds", "Time until a call's reply begins", latency.clone());
        registry.register("commit_seconds", "Time that a commit takes, with its sync", store.commit_seconds());
        registry.register(
            "expiry_lag_seconds",
            "Time from a deadline until its expiration is durable",
            store.expiry_lag_seconds(),
        );
        let pushes = Arc::<Tallies>::default();
        registry.register("push_seconds", "Time that a post to a webhook takes", pushes.seconds.clone());
        Self { registry, requests, latency, pushes }
    }

    pub fn count_request(&self, method: &'static str, code: &'static str) {
        self.requests.get_or_create(&[("method", method), ("code", code)]).inc();
    }

    pub fn observe_latency(&self, method: &'static str, latency: Duration) {
        self.latency.get_or_create(&[("method", method)]).observe(latency.as_secs_f64());
    }

    pub async fn render(self: &Arc<Self>, store: &Store, caller: &Caller) -> String {
        let mut scraped = Registry::with_prefix("lapsedb");
        let mut gauge = |name, help, value| register::<Gauge<f64, AtomicU64>>(&mut scraped, name, help).set(value);
        let serving = *store.health().borrow() == Health::Serving;
        gauge("serving", "1 while commits can succeed on every shard", f64::from(serving));
        gauge("clock_lead_seconds", "How far the store's time is ahead of the wall clock", store.clock_lead());
        // What cannot be read during an outage is left out, and the rest is still served.
        if let Ok(bytes) = store.disk_bytes().await {
            gauge("disk_bytes", "Space that the store takes", bytes as f64);
        }
        if let Some(engine) = store.engine_statistics() {
            describe_engine(scraped.sub_registry_with_prefix("engine"), engine);
        }
        let (figures, metrics, caller) = (store.all_stats().await, self.clone(), caller.clone());
        // With thousands of containers this takes long enough to hold up the calls on the same worker.
        let encode = move || {
            let (mut figures, slot) = figures.map(|(all, slot)| (all, Some(slot))).unwrap_or_default();
            if slot.is_some() {
                metrics.describe_pushes(&mut scraped, &figures, &caller);
            }
            figures.retain(|(stats, _)| caller.may_use(&stats.settings.name.container));
            describe_containers(&mut scraped, &figures);

            let mut text = String::new();
            // Writing to a string cannot fail.
            let _ = [&metrics.registry, &scraped].into_iter().try_for_each(|each| encode_registry(&mut text, each));
            let _ = encode_eof(&mut text);
            text
        };
        tokio::task::spawn_blocking(encode).await.unwrap_or_default()
    }

    /// `figures` has every subscription, so the counts of any other are forgotten.
    fn describe_pushes(&self, registry: &mut Registry, figures: &[(Stats, Vec<SubscriptionStats>)], caller: &Caller) {
        let pushes: Counters = register(registry, "pushes", "This node's attempts to post to a webhook, by outcome");
        let mut held = Vec::new();
        for (stats, subscriptions) in figures {
            let container = &stats.settings.name.container;
            for each in subscriptions.iter().filter(|each| each.options.push.is_some()) {
                let tally = self.pushes.of(container, &each.name);
                if caller.may_use(container) {
                    for (outcome, count) in [("accepted", &tally.accepted), ("failed", &tally.failed)] {
                        let labels = [("container", &**container), ("subscription", &each.name), ("outcome", outcome)];
                        let labels = labels.map(|(key, value)| (key, value.to_owned())).into();
                        pushes.get_or_create(&labels).inc_by(count.get() as f64);
                    }
                }
                held.push(tally);
            }
        }
        self.pushes.forget_unheld();
    }
}

fn describe_engine(registry: &mut Registry, engine: EngineStatistics) {
    for (name, help, value) in [
        ("sorted_runs", "Sorted runs on disk, each of which a lookup may consult", engine.run_count as f64),
        ("garbage_bytes", "What the files hold beyond the estimate of the live data", engine.garbage_bytes as f64),
        ("memory_bytes", "Memory that the memtables and the block cache take", engine.memory_bytes as f64),
        ("oldest_unerased_seconds", "No dead data in any file is older than this", engine.unerased_age.as_secs_f64()),
        ("disk_full", "1 while writes that add data are refused", f64::from(engine.is_full)),
    ] {
        register::<Gauge<f64, AtomicU64>>(registry, name, help).set(value);
    }
    for (name, help, value) in [
        ("flushes", "Flushes of the memtables", engine.flush_count as f64),
        ("compactions", "Compactions that have finished", engine.compaction_count as f64),
        ("garbage_collections", "Garbage collections that have finished", engine.collection_count as f64),
        ("stalls", "Commits that waited for background work", engine.stall_count as f64),
        ("stall_seconds", "Time that they waited", engine.stall_time.as_secs_f64()),
    ] {
        register::<Counter<f64, AtomicU64>>(registry, name, help).inc_by(value);
    }
    let written: Counters = register(registry, "written_bytes", "Bytes written to files, by their cause");
    for (cause, bytes) in [
        ("commit", engine.wal_bytes),
        ("flush", engine.flush_bytes),
        ("compaction", engine.compaction_bytes),
        ("relocation", engine.relocation_bytes),
    ] {
        written.get_or_create(&vec![("cause", cause.to_owned())]).inc_by(bytes as f64);
    }
}

fn describe_containers(registry: &mut Registry, figures: &[(Stats, Vec<SubscriptionStats>)]) {
    let items: Gauges = register(registry, "live_items", "Items that have not expired");
    let backlog: Gauges = register(registry, "purge_backlog_items", "Expired items that wait for the purge");
    let lag: Gauges = register(registry, "purge_lag_seconds", "How long the oldest of them has waited");
    let expirations: Counters = register(registry, "expirations", "Expirations recorded");
    let changes: Gauges = register(registry, "retained_changes", "Changes that a feed of all versions keeps");
    let versions: Gauges = register(registry, "retained_version_bytes", "Overwritten and deleted JSON that they keep");
    let units: Counters = register(registry, "request_units", "Request units spent, by users and by the purge");
    let throttled: Counters = register(registry, "throttled", "Requests and bulk writes that this node has throttled");
    let unacknowledged: Gauges = register(registry, "subscription_backlog_events", "Expirations not yet acknowledged");
    let age: Gauges = register(registry, "subscription_oldest_event_seconds", "Age of the oldest of them");
    let dropped: Counters = register(
        registry,
        "subscription_dropped",
        "Expirations that left the backlog unacknowledged, other than as dead letters",
    );
    let dead: Gauges = register(registry, "subscription_dead_letters", "Dead letters that are kept");

    for (stats, subscriptions) in figures {
        let container = vec![("container", stats.settings.name.container.to_string())];
        let with = |key, value: &str| [container.clone(), vec![(key, value.to_owned())]].concat();
        items.get_or_create(&container).set(stats.live_item_count as f64);
        backlog.get_or_create(&container).set(stats.pending_purge_count as f64);
        lag.get_or_create(&container).set(stats.purge_lag.as_secs_f64());
        expirations.get_or_create(&container).inc_by(stats.expiration_count as f64);
        if stats.settings.change_feed == ChangeFeed::AllVersions {
            changes.get_or_create(&container).set(stats.retained_change_count as f64);
            versions.get_or_create(&container).set(stats.retained_change_bytes as f64);
        }
        units.get_or_create(&with("spender", "user")).inc_by(stats.spent_by_users.rounded());
        units.get_or_create(&with("spender", "purge")).inc_by(stats.spent_by_purge.rounded());
        throttled.get_or_create(&container).inc_by(stats.throttled_count as f64);
        for each in subscriptions {
            let labels = with("subscription", &each.name);
            unacknowledged.get_or_create(&labels).set(each.backlog_count as f64);
            age.get_or_create(&labels).set(each.oldest_event_age.unwrap_or_default().as_secs_f64());
            dead.get_or_create(&labels).set(each.dead_letter_count as f64);
            dropped.get_or_create(&labels).inc_by(each.dropped_count as f64);
        }
    }
}

fn register<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}
