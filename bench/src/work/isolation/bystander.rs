//! The well-behaved client. It writes short-lived items to its own container, watches them expire,
//! and now and then queries one partition.

use std::{
    collections::HashMap,
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use futures_util::StreamExt;
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, interval, timeout_at},
};
use tonic::transport::Channel;

use super::Run;
use crate::{
    item::Item,
    proto::{QueryItemsRequest, item_service_client::ItemServiceClient},
    stats::Figure,
    systems::lapsedb::{Client, channel},
    work::{Expirations, Store, bounded, lag::PROBES_PER_SECOND},
};

pub const TTL_SECONDS: u32 = 1;
const CONTAINER: &str = "bystander";
const WRITES_PER_QUERY: u64 = 20;
/// A call that takes longer than this has failed. Events are awaited for as long after the case.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Bystander {
    client: Client,
    queries: ItemServiceClient<Channel>,
    expirations: Expirations,
}

/// The milliseconds of each write that began, and each expiry that was due, in the timed period.
#[derive(Default)]
pub struct Timings {
    pub writes: Vec<Figure>,
    pub lags: Vec<Figure>,
}

struct Write {
    index: u64,
    start: SystemTime,
    took: Duration,
    /// Nothing, if the write failed.
    deadline: Option<SystemTime>,
}

impl Bystander {
    pub async fn connect(address: SocketAddr) -> Result<Self> {
        let client = Client::connect(&[address]).await?.create_container(CONTAINER).await?;
        let (queries, expirations) = (ItemServiceClient::new(channel(address).await?), client.watch().await?);
        Ok(Self { client, queries, expirations })
    }

    /// Works until `load` ends. No call waits for an earlier one, so a stall counts for all that it delays.
    pub async fn time<T>(self, run: &Arc<Run>, load: impl Future<Output = T>) -> (T, Timings) {
        let Self { client, queries, expirations } = self;
        let (sender, mut events) = mpsc::unbounded_channel();
        let (mut watcher, mut writes, mut reads) = (JoinSet::new(), JoinSet::new(), JoinSet::new());
        watcher.spawn(watch(run.clone(), expirations, sender));

        let (mut load, mut ticks) = (pin!(load), interval(Duration::from_secs(1) / PROBES_PER_SECOND));
        let outcome = loop {
            tokio::select! {
                outcome = &mut load => break outcome,
                _ = ticks.tick() => {}
            }
            let index = writes.len() as u64;
            writes.spawn(write(run.clone(), client.clone(), index));
            if index.is_multiple_of(WRITES_PER_QUERY) {
                reads.spawn(query(run.clone(), queries.clone()));
            }
        };
        let (end, give_up) = (SystemTime::now(), Instant::now() + PATIENCE);
        let period = run.start.get().map_or(end, |(_, start)| *start)..end;
        reads.join_all().await;

        let (mut timings, mut due) = (Timings::default(), HashMap::new());
        for Write { index, start, took, deadline } in writes.join_all().await {
            match deadline {
                _ if !period.contains(&start) => {}
                Some(_) => timings.writes.push(Figure::exact(milliseconds(took))),
                None if took >= PATIENCE => timings.writes.push(Figure::at_least(milliseconds(took))),
                // A quick refusal counts as a failure, and must not improve the percentile.
                None => {}
            }
            due.extend(deadline.filter(|deadline| period.contains(deadline)).map(|deadline| (index, deadline)));
        }
        let since = |deadline, time: SystemTime| milliseconds(time.duration_since(deadline).unwrap_or_default());
        while !due.is_empty()
            && let Ok(Some((index, arrival))) = timeout_at(give_up, events.recv()).await
        {
            timings.lags.extend(due.remove(&index).map(|deadline| Figure::exact(since(deadline, arrival))));
        }
        timings.lags.extend(due.into_values().map(|deadline| Figure::at_least(since(deadline, SystemTime::now()))));
        // Otherwise it could see the node stop, and report that as a failure.
        watcher.shutdown().await;
        (outcome, timings)
    }
}

async fn write(run: Arc<Run>, client: Client, index: u64) -> Write {
    let (start, item) = (SystemTime::now(), Item { index, revision: 0, ttl: Some(TTL_SECONDS) });
    let deadline = run.check(bounded("a write", PATIENCE, client.upsert(0, item)).await);
    Write { index, start, took: start.elapsed().unwrap_or_default(), deadline }
}

async fn query(run: Arc<Run>, mut items: ItemServiceClient<Channel>) {
    let query = "SELECT * FROM c WHERE c.id = 'a'".to_owned();
    let request = QueryItemsRequest { container: CONTAINER.to_owned(), query, ..Default::default() };
    run.check(bounded("a query of one partition", PATIENCE, async { Ok(items.query_items(request).await?) }).await);
}

/// Passes on the index of each expired item, with the time at which its event arrived.
async fn watch(run: Arc<Run>, mut expirations: Expirations, events: mpsc::UnboundedSender<(u64, SystemTime)>) {
    while let Some(indexes) = expirations.next().await.and_then(|group| run.check(group)) {
        let now = SystemTime::now();
        for index in indexes {
            let _ = events.send((index, now));
        }
    }
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}
