//! etcd, with a lease for each item. It syncs every write by default.

use std::{process::Command, sync::Arc, time::SystemTime};

use anyhow::{Context, Result};
use etcd_client::{Client, Event, KvClient, LeaseGrantOptions, PutOptions, WatchFilterType, WatchOptions};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{
    item::{self, Item},
    process::{self, Process},
    work::{CONNECTIONS, Expirations, IN_FLIGHT, Store, Trial},
};

/// etcd is made for small data sets, and grants leases one durable call at a time.
const RESIDENT_LIMIT: u64 = 20_000;
/// The largest that etcd advises, because it keeps every overwritten version.
const QUOTA_BYTES: u64 = 8 << 30;

/// How many items etcd holds when the others hold `items`.
pub fn resident(items: u64) -> u64 {
    items.min(RESIDENT_LIMIT)
}

pub async fn run(trial: Trial<'_>) -> Result<()> {
    let directory = process::data_directory(&trial.options.directory)?;
    let [url, peer_url] = process::free_addresses()?.map(|address| format!("http://{address}"));
    let mut command = Command::new(process::find("etcd")?);
    command
        .args(["--listen-client-urls", &url, "--advertise-client-urls", &url])
        .args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url])
        .args(["--initial-cluster", &format!("default={peer_url}")])
        .args(["--quota-backend-bytes", &QUOTA_BYTES.to_string(), "--data-dir"])
        .arg(directory.path().join("data"));
    let mut server = Process::spawn(command)?;
    let etcd = server.ready(async || Etcd::connect(&url).await).await?;

    let mut trial = Trial { items: resident(trial.items), ..trial };
    let rows = async {
        trial.load(&etcd).await?;
        trial.quiesce(&server).await?;
        trial.common_rows(&etcd).await
    };
    rows.await.with_context(|| server.log_tail())
}

#[derive(Clone)]
struct Etcd {
    url: Arc<str>,
    clients: Arc<[Client]>,
}

impl Etcd {
    async fn connect(url: &str) -> Result<Self> {
        let mut clients = Vec::new();
        for _ in 0..CONNECTIONS {
            let mut client = Client::connect([url], None).await?;
            client.get("ready", None).await?;
            clients.push(client);
        }
        Ok(Self { url: url.into(), clients: clients.into() })
    }

    fn client(&self, lane: usize) -> &Client {
        &self.clients[lane % self.clients.len()]
    }

    fn keys(&self, lane: usize) -> KvClient {
        self.client(lane).kv_client()
    }

    async fn grant(&self, lane: usize, item: Item) -> Result<()> {
        let options = LeaseGrantOptions::new().with_id(lease(item));
        let seconds = item.life().as_secs().try_into()?;
        self.client(lane).lease_client().grant(seconds, Some(options)).await?;
        Ok(())
    }
}

impl Store for Etcd {
    async fn load(&self, count: u64) -> Result<()> {
        let create = async |index| {
            let (lane, item) = (index as usize, Item::resident(index, 0));
            self.grant(lane, item).await?;
            self.upsert(lane, item).await.map(drop)
        };
        stream::iter(0..count).map(create).buffer_unordered(IN_FLIGHT).try_collect().await
    }

    /// A resident item keeps its lease, which spares etcd a second call. A lease's deadline is not
    /// reported, so it is counted from when the lease was asked for.
    async fn upsert(&self, lane: usize, item: Item) -> Result<SystemTime> {
        let deadline = SystemTime::now() + item.life();
        if item.ttl.is_some() {
            self.grant(lane, item).await?;
        }
        let options = PutOptions::new().with_lease(lease(item));
        self.keys(lane).put(item::id(item.index), item.json(), Some(options)).await?;
        Ok(deadline)
    }

    async fn get(&self, lane: usize, index: u64) -> Result<u32> {
        let reply = self.keys(lane).get(item::id(index), None).await?;
        let found = reply.kvs().first();
        let pair = found.with_context(|| format!("item {} is missing", item::id(index)))?;
        item::verify(index, pair.value_str()?)
    }

    async fn watch(&self) -> Result<Expirations> {
        let mut client = Client::connect([&self.url], None).await?;
        let options = WatchOptions::new().with_all_keys().with_prev_key().with_filters([WatchFilterType::NoPut]);
        let mut watch = client.watch("", Some(options)).await?;
        watch.message().await?.context("the watch ended before it was confirmed")?;
        // The stream holds on to the client, whose connection it uses.
        let groups = stream::try_unfold((client, watch), async |(client, mut watch)| {
            let reply = watch.message().await?.context("the watch ended")?;
            let indexes = reply.events().iter().map(verify).collect::<Result<_>>()?;
            Ok(Some((indexes, (client, watch))))
        });
        Ok(groups.boxed())
    }
}

/// The id of an item's lease. Zero would ask etcd to choose.
fn lease(item: Item) -> i64 {
    item.index as i64 + 1
}

/// Checks an event's body, and returns its item's index.
fn verify(event: &Event) -> Result<u64> {
    let pair = event.prev_kv().context("an event has no item")?;
    let index = item::index(pair.key_str()?)?;
    item::verify(index, pair.value_str()?)?;
    Ok(index)
}
