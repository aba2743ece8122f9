//! Stores that the released program of format 1 made, and what it answered about them.
//!
//! `tests/fixtures/make_upgrade_1.py` made the archive by driving that program, on a clock in 2020:
//!
//! | Name                       | Holds                                               |
//! | -------------------------- | --------------------------------------------------- |
//! | `data`                     | A data directory, as SIGKILL left it                |
//! | `backup`                   | A backup of it, from before `deleted` was deleted   |
//! | `schema.sql`               | A dump of a PostgreSQL database with a like history |
//! | `data.json`, `schema.json` | The program's replies and tokens, as [`Answers`]    |
//!
//! The container `c` was restored twice, so it has three epochs, each with items, long keys and
//! events. Its subscription `s` has acknowledged two events and holds leases on the next four.
//! `queue` has a deleted subscription whose leases are not yet cleared away. The directory also
//! holds the item of the container `deleted`, and in `ballast` 17 MB from before a checkpoint.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use lapsedb::{Backend, Config, ManualClock, Server, proto::*};
use prost::Message;
use serde::Deserialize;
use tempfile::TempDir;
use tonic::Code;

use super::{Client, eventually, item, millis, refused, seconds};

/// An unpacked copy of the archive.
pub struct Fixture(TempDir);

impl Fixture {
    pub fn unpack() -> Self {
        let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/upgrade-1.tar.gz");
        let directory = TempDir::new().unwrap();
        assert!(
            Command::new("tar").arg("-xzf").arg(archive).arg("-C").arg(directory.path()).status().unwrap().success()
        );
        Self(directory)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn answers(&self, name: &str) -> Answers {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }
}

/// What the old program said of the container `c`. Messages are in base64.
#[derive(Deserialize)]
pub struct Answers {
    /// Just after the last commit, in seconds.
    time: u64,
    container: String,
    items: Vec<String>,
    /// The token that follows each item but the last.
    list_tokens: Vec<String>,
    queries: Vec<SecondPage>,
    log: Vec<String>,
    leased: Vec<String>,
}

#[derive(Deserialize)]
struct SecondPage {
    query: String,
    token: String,
    rows: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Upgrade,
    /// It begins an epoch, so ack ids are refused.
    Restore,
}

fn decode<M: Message + Default>(text: &str) -> M {
    M::decode(&BASE64_STANDARD.decode(text).unwrap()[..]).unwrap()
}

fn decode_all<M: Message + Default>(texts: &[String]) -> Vec<M> {
    texts.iter().map(|text| decode(text)).collect()
}

impl Answers {
    /// A server's settings, with its clock where the old program stopped.
    pub fn config(&self, backend: Backend) -> (Config, ManualClock) {
        let clock = ManualClock::new(SystemTime::UNIX_EPOCH + Duration::from_secs(self.time));
        let mut config = Config::for_test(&clock);
        config.backend = backend;
        (config, clock)
    }

    pub async fn serve(&self, backend: Backend) -> (Server, ManualClock, Client) {
        let (config, clock) = self.config(backend);
        let server = Server::start(config).await.unwrap();
        let client = Client::new(&server.endpoint());
        (server, clock, client)
    }

    /// Asserts that every read gives what the old program gave. It changes nothing.
    pub async fn check_reads(&self, client: &Client) {
        let old: Container = decode(&self.container);
        let container = Container {
            partition_key_paths: vec![old.partition_key_path.clone()],
            shard_count: 1,
            change_feed: ChangeFeed::Off.into(),
            ..old
        };
        assert_eq!(client.stats().await.container, Some(container));
        let (items, log) = (decode_all::<Item>(&self.items), decode_all::<Expiration>(&self.log));
        assert_eq!((items.len(), log.len()), (30, 12));
        assert_eq!(client.list().await, items);
        assert_eq!(client.log().await, log);

        for item in &items {
            let (id, partition_key) = (item.id.clone(), item.partition_key.clone());
            let reply = client.items().get_item(GetItemRequest { container: client.name(), id, partition_key }).await;
            assert_eq!(reply.unwrap().into_inner().item.as_ref(), Some(item));
        }
        for (place, token) in self.list_tokens.iter().enumerate() {
            let request =
                ListItemsRequest { container: client.name(), page_token: token.clone(), ..Default::default() };
            assert_eq!(client.items().list_items(request).await.unwrap().into_inner().items, items[place + 1..]);
        }
        for SecondPage { query, token, rows } in &self.queries {
            let (container, query, page_token) = (client.name(), query.clone(), token.clone());
            let request = QueryItemsRequest { container, query, page_token, page_size: 5, ..Default::default() };
            assert_eq!((&client.items().query_items(request).await.unwrap().into_inner().rows, rows.len()), (rows, 5));
        }
        for pair in log.windows(2) {
            let request = WatchExpirationsRequest { cursor: pair[0].cursor.clone(), ..Default::default() };
            assert_eq!(client.watch(request).await.unwrap().take(1).await, pair[1..]);
        }

        refused(client.on("deleted").get("a").await, Code::NotFound, "CONTAINER_NOT_FOUND");
        let request = ListSubscriptionsRequest { container: "queue".into() };
        assert_eq!(client.admin().list_subscriptions(request).await.unwrap().into_inner().subscriptions, []);
    }

    /// Uses the old program's ack ids and etags, and lets every deadline pass.
    pub async fn check_writes(&self, client: &Client, clock: &ManualClock, origin: Origin) {
        self.check_leases(client, clock, origin).await;

        let items = decode_all::<Item>(&self.items);
        let (lasting, mut expiring): (Vec<_>, Vec<_>) = items.into_iter().partition(|item| item.expire_time.is_none());
        for Item { id, partition_key, etag, .. } in lasting.clone() {
            let touch =
                TouchItemRequest { container: client.name(), id, partition_key, etag, ttl: None, ..Default::default() };
            client.items().touch_item(touch.clone()).await.unwrap();
            assert!(client.items().touch_item(touch).await.unwrap_err().message().contains("etag"));
        }

        clock.advance(Duration::from_secs(7000));
        let summary = |item: &Item| (millis(item.expire_time), item.etag.clone(), item.json.clone());
        let mut expired: Vec<_> = client.log().await.drain(self.log.len()..).map(|event| event.item.unwrap()).collect();
        expired.sort_by_key(summary);
        expiring.sort_by_key(summary);
        assert_eq!(expired.iter().map(summary).collect::<Vec<_>>(), expiring.iter().map(summary).collect::<Vec<_>>());
        assert_eq!(client.list().await.len(), lasting.len());

        // Once the deleted subscription's leases are gone, nothing keeps the 5,000 events of `queue`.
        clock.advance(Duration::from_secs(2 * 24 * 60 * 60));
        eventually("the events of `queue` to be deleted", async || {
            let mut pieces = client.admin().backup(BackupRequest::default()).await.unwrap().into_inner();
            (pieces.message().await.unwrap().unwrap().total_record_count < 100).then_some(())
        })
        .await;
        let recreated = client.on("deleted");
        recreated.create_container(None).await;
        recreated.create(item("a", None)).await.unwrap();
    }

    async fn check_leases(&self, client: &Client, clock: &ManualClock, origin: Origin) {
        let (container, subscription) = (client.name(), "s".to_owned());
        let pull = async || {
            let (container, subscription) = (container.clone(), subscription.clone());
            let request =
                PullExpirationsRequest { container, subscription, max_count: 99, lease: seconds(600), wait: None };
            let deliveries = client.expirations().pull_expirations(request).await.unwrap().into_inner().deliveries;
            deliveries.into_iter().map(|each| (each.expiration.unwrap(), each.attempt)).collect::<Vec<_>>()
        };
        let log = decode_all::<Expiration>(&self.log);
        let attempts =
            |events: &[Expiration], attempt| events.iter().map(|each| (each.clone(), attempt)).collect::<Vec<_>>();
        assert_eq!(pull().await, attempts(&log[6..], 1));

        let ack_ids: Vec<_> = decode_all::<Delivery>(&self.leased).into_iter().map(|each| each.ack_id).collect();
        let request = AcknowledgeExpirationsRequest {
            container: container.clone(),
            subscription: subscription.clone(),
            ack_ids: ack_ids[..2].to_vec(),
        };
        let acknowledged = client.expirations().acknowledge_expirations(request).await;
        let unacknowledged = if origin == Origin::Upgrade {
            acknowledged.unwrap();
            let (container, subscription) = (container.clone(), subscription.clone());
            let request = ModifyLeasesRequest {
                container,
                subscription,
                ack_ids: ack_ids[2..3].to_vec(),
                lease: seconds(0),
                ..Default::default()
            };
            assert_eq!(client.expirations().modify_leases(request).await.unwrap().into_inner().stale_ack_ids, [""; 0]);
            assert_eq!(pull().await, attempts(&log[4..5], 2));
            &log[5..6]
        } else {
            assert_eq!(acknowledged.unwrap_err().code(), Code::InvalidArgument);
            &log[2..6]
        };
        // The old program's leases run out just before those that were granted here.
        clock.advance(Duration::from_secs(599));
        assert_eq!(pull().await, attempts(unacknowledged, 2));
    }
}
