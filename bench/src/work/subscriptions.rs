//! Webhooks, filters and seeks. They have a node of their own, whose log holds one event for each item.

use std::{
    collections::HashSet,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use tokio::{sync::mpsc, time::sleep};
use tonic::transport::Channel;

use super::{BulkStore, Expirations, Store, Trial, bounded, first_batches, webhook::Receiver};
use crate::{
    item::{self, Item},
    options::{Row, System},
    process,
    proto::{self, admin_service_client::AdminServiceClient, expiration_service_client::ExpirationServiceClient},
    report::Metric,
    stats::{Figure, percentile},
    systems::lapsedb::{Client, Node, channel},
};

pub const ROWS: [Row; 4] = [Row::PushLag, Row::Push, Row::Filter, Row::Seek];
const LOG: &str = "log";
const PROBES: &str = "probes";
/// The name that [`Client`] pulls from.
const SUBSCRIPTION: &str = "workers";
const SECRET: &str = "whsec_YSBzZWNyZXQgZm9yIHRoZSBiZW5jaG1hcmsgYWxvbmU=";
/// One item in this many has revision 1, which the filter asks for.
const MATCH_EVERY: u64 = 100;
const SEEKS: usize = 100;
const POLL: Duration = Duration::from_millis(5);

impl Trial<'_> {
    pub async fn subscription_rows(&mut self) -> Result<()> {
        let directory = process::data_directory(&self.options.directory)?;
        let data = directory.path().join("data");
        let flags = ["--data-dir".as_ref(), data.as_os_str(), "--push-allow".as_ref(), "127.0.0.1".as_ref()];
        let node = Node::start_with(&self.options.server, flags).await?;
        self.measure_subscriptions(&node).await.with_context(|| node.process.log_tail())
    }

    async fn measure_subscriptions(&mut self, node: &Node) -> Result<()> {
        let (client, channel) = (Client::connect(&[node.address]).await?, channel(node.address).await?);
        if self.options.has_row(Row::PushLag) {
            let client = client.create_container(PROBES).await?;
            let queue = Queue { client, channel: channel.clone(), container: PROBES };
            let probes = self.plant(&queue, self.lag_seconds()).await?;
            self.record_runs(Metric::PushLag, probes).await?;
        }
        if ![Row::Push, Row::Filter, Row::Seek].iter().any(|&row| self.options.has_row(row)) {
            return Ok(());
        }
        let log = Queue { client: client.create_container(LOG).await?, channel, container: LOG };
        eprintln!("{}: loading and expiring {} items", self.system, self.items);
        let period = bounded("filling the log", self.whole_store_limit(), log.fill(self.items)).await?;
        self.quiesce(&node.process).await?;

        for _ in self.runs(Row::Push) {
            let (ours, bare) = log.push_rates(self.items, self.options.run_length()).await?;
            self.record(Metric::Push, ours);
            self.report.record(Metric::Push, System::Ceiling, bare);
        }
        for _ in self.runs(Row::Filter) {
            let per_second = bounded("filtering", self.whole_store_limit(), log.filter_rate(self.items)).await?;
            self.record(Metric::Filter, per_second);
        }
        for _ in self.runs(Row::Seek) {
            self.record(Metric::Seek, log.seek_p99(self.items, period).await?);
        }
        Ok(())
    }
}

/// A container and its one subscription. As a [`Store`], it follows expiries through a webhook.
#[derive(Clone)]
struct Queue {
    client: Client,
    channel: Channel,
    container: &'static str,
}

impl Queue {
    /// Returns when the first event had not yet been recorded, and when the last had.
    async fn fill(&self, count: u64) -> Result<[SystemTime; 2]> {
        let mark = |item: Item| Item { revision: item.index.is_multiple_of(MATCH_EVERY).into(), ..item };
        self.client
            .upsert_batches(first_batches(count).map(move |batch| batch.into_iter().map(mark).collect()))
            .await?;
        sleep(Duration::from_secs(1)).await;
        let start = SystemTime::now();
        self.client.force_default_ttl(1).await?;
        while self.client.stats().await?.expiration_count() < count as i64 {
            sleep(Duration::from_millis(500)).await;
        }
        Ok([start, SystemTime::now()])
    }

    /// LapseDB's posts a second, and a bare client's with one of the same bodies.
    async fn push_rates(&self, events: u64, length: Duration) -> Result<(f64, f64)> {
        let (count, sample) = (Arc::new(AtomicU64::new(0)), Arc::new(OnceLock::new()));
        let (counter, kept) = (count.clone(), sample.clone());
        let receiver = Receiver::start(move |body| {
            kept.get_or_init(|| body);
            counter.fetch_add(1, Ordering::Relaxed);
        })
        .await?;
        let start = Instant::now();
        self.subscribe(pushing_to(&receiver)).await?;
        while start.elapsed() < length && count.load(Ordering::Relaxed) < events {
            sleep(POLL).await;
        }
        // Only what has been acknowledged counts.
        let finished = events - self.client.backlog().await? as u64;
        let ours = finished as f64 / start.elapsed().as_secs_f64();
        ensure!(finished <= count.load(Ordering::Relaxed), "events were acknowledged that never came");
        self.unsubscribe().await?;

        let body = sample.get().context("no post came")?;
        verify(body)?;
        Ok((ours, receiver.bare_rate(body.clone(), length).await?))
    }

    /// The events scanned a second, until one worker has pulled and acknowledged all that match.
    async fn filter_rate(&self, events: u64) -> Result<f64> {
        let (start, mut found) = (Instant::now(), HashSet::new());
        self.subscribe(proto::CreateSubscriptionRequest { filter: "c.revision = 1".into(), ..Default::default() })
            .await?;
        while (found.len() as u64) < events.div_ceil(MATCH_EVERY) {
            for index in self.client.pull_and_acknowledge(0).await? {
                ensure!(index.is_multiple_of(MATCH_EVERY) && found.insert(index), "{} was delivered", item::id(index));
            }
        }
        let per_second = events as f64 / start.elapsed().as_secs_f64();
        self.unsubscribe().await?;
        Ok(per_second)
    }

    /// In milliseconds, of seeks to random times in the period in which the events were recorded.
    async fn seek_p99(&self, events: u64, [first, last]: [SystemTime; 2]) -> Result<f64> {
        self.subscribe(Default::default()).await?;
        let (span, mut times) = (last.duration_since(first)?, Vec::new());
        for _ in 0..SEEKS {
            let (time, (container, subscription)) = (first + span.mul_f64(fastrand::f64()), self.names());
            let request = proto::SeekSubscriptionRequest {
                container,
                subscription,
                time: Some(time.into()),
                force: true,
                ..Default::default()
            };
            let start = Instant::now();
            let moved = self.admin().seek_subscription(request).await?.into_inner().subscription;
            times.push(Figure::exact(start.elapsed().as_secs_f64() * 1e3));

            let (container, subscription) = self.names();
            let request = proto::PeekExpirationsRequest { container, subscription, page_size: 1, ..Default::default() };
            let mut page =
                ExpirationServiceClient::new(self.channel.clone()).peek_expirations(request).await?.into_inner();
            let backlog = moved.context("a reply has no subscription")?.backlog_count() as u64;
            let next = page.expirations.pop().and_then(|held| held.expiration);
            ensure!(next.as_ref().map_or(events + 1, |next| next.sequence) + backlog == events + 1, "a wrong backlog");
            if let Some(recorded) = next.and_then(|next| next.record_time) {
                ensure!(SystemTime::try_from(recorded)? + Duration::from_millis(1) > time, "a seek went too far back");
            }
        }
        self.unsubscribe().await?;
        Ok(percentile(&times, 99).context("no seeks")?.value)
    }

    async fn subscribe(&self, request: proto::CreateSubscriptionRequest) -> Result<()> {
        let (container, subscription) = self.names();
        let request = proto::CreateSubscriptionRequest { container, subscription, from_oldest: true, ..request };
        Ok(self.admin().create_subscription(request).await.map(drop)?)
    }

    async fn unsubscribe(&self) -> Result<()> {
        let (container, subscription) = self.names();
        let request = proto::DeleteSubscriptionRequest { container, subscription, force: true };
        Ok(self.admin().delete_subscription(request).await.map(drop)?)
    }

    fn names(&self) -> (String, String) {
        (self.container.into(), SUBSCRIPTION.into())
    }

    fn admin(&self) -> AdminServiceClient<Channel> {
        AdminServiceClient::new(self.channel.clone())
    }
}

impl Store for Queue {
    async fn load(&self, count: u64) -> Result<()> {
        self.client.load(count).await
    }

    async fn upsert(&self, lane: usize, item: Item) -> Result<SystemTime> {
        self.client.upsert(lane, item).await
    }

    async fn get(&self, lane: usize, index: u64) -> Result<u32> {
        self.client.get(lane, index).await
    }

    async fn watch(&self) -> Result<Expirations> {
        let (sender, bodies) = mpsc::unbounded_channel();
        let receiver = Receiver::start(move |body| drop(sender.send(body))).await?;
        self.subscribe(pushing_to(&receiver)).await?;
        let indexes = stream::unfold((bodies, receiver), async |(mut bodies, receiver)| {
            Some((verify(&bodies.recv().await?).map(|index| vec![index]), (bodies, receiver)))
        });
        Ok(indexes.boxed())
    }
}

fn pushing_to(receiver: &Receiver) -> proto::CreateSubscriptionRequest {
    proto::CreateSubscriptionRequest { push_endpoint: receiver.url(), push_secret: SECRET.into(), ..Default::default() }
}

/// Checks a post's item, and returns its index.
fn verify(body: &[u8]) -> Result<u64> {
    let data = &serde_json::from_slice::<serde_json::Value>(body)?["data"];
    let index = item::index(data["id"].as_str().context("a post has no id")?)?;
    // The item's own text is the end of the body, and a parser would reorder its properties.
    let text = str::from_utf8(body)?.split_once(r#","item":"#).and_then(|(_, rest)| rest.strip_suffix("}}"));
    item::verify(index, text.context("a post has no item")?)?;
    Ok(index)
}
