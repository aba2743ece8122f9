//! Valkey, syncing its append-only file before every reply. Its events carry only the key.

use std::{
    process::Command,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use redis::{AsyncConnectionConfig, Cmd, IntoConnectionInfo, Value, aio::MultiplexedConnection, io::tcp::TcpSettings};
use rustix::process::Signal;

use crate::{
    item::{self, Item},
    process::{self, Process},
    report::Metric,
    work::{self, BulkStore, CONNECTIONS, Expirations, Store, Trial},
};

/// Valkey reads only a little of each connection between two syncs, so a pipeline on few
/// connections would measure the disk's latency and not Valkey.
const BULK_CONNECTIONS: usize = 16;

pub async fn run(mut trial: Trial<'_>) -> Result<()> {
    let directory = process::data_directory(&trial.options.directory)?;
    let [address, _] = process::free_addresses()?;
    let mut command = Command::new(process::find("valkey-server")?);
    command
        .args(["--bind", &address.ip().to_string(), "--port", &address.port().to_string()])
        .args(["--appendonly", "yes", "--appendfsync", "always", "--save", ""])
        .args(["--notify-keyspace-events", "Ex", "--dir"])
        .arg(directory.path());
    // SIGKILL would orphan a child that is rewriting the append-only file.
    let mut server = Process::spawn(command)?.stopped_by(Signal::TERM);
    let valkey = server.ready(async || Valkey::connect(&format!("redis://{address}")).await).await?;

    let rows = async {
        let per_second = trial.load(&valkey).await?;
        trial.record(Metric::Load, per_second);
        trial.quiesce(&server).await?;
        trial.common_rows(&valkey).await?;
        trial.bulk_rows(&valkey).await?;
        trial.memory(&server)
    };
    rows.await.with_context(|| server.log_tail())
}

#[derive(Clone)]
struct Valkey {
    client: Arc<redis::Client>,
    connections: Arc<[MultiplexedConnection]>,
}

impl Valkey {
    async fn connect(url: &str) -> Result<Self> {
        let tcp = TcpSettings::default().set_nodelay(true);
        let client = redis::Client::open(url.into_connection_info()?.set_tcp_settings(tcp))?;
        // A sync can outlast the client's default of half a second. Each run has its own limit.
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let mut connections = Vec::new();
        for _ in 0..BULK_CONNECTIONS {
            let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
            redis::cmd("PING").exec_async(&mut connection).await?;
            connections.push(connection);
        }
        Ok(Self { client: client.into(), connections: connections.into() })
    }

    /// Sends a command for each item, each of which must be answered with `expected`, and returns how many that was.
    async fn pipeline(
        &self,
        batches: impl Iterator<Item = Vec<Item>>,
        command: fn(Item, SystemTime) -> Result<Cmd>,
        expected: Value,
    ) -> Result<u64> {
        let write = async |(lane, batch): (usize, Vec<Item>)| {
            let (now, mut pipeline) = (SystemTime::now(), redis::pipe());
            for &item in &batch {
                pipeline.add_command(command(item, now)?);
            }
            let mut connection = self.connections[lane % BULK_CONNECTIONS].clone();
            let replies: Vec<Value> = pipeline.query_async(&mut connection).await?;
            ensure!(replies.iter().all(|reply| *reply == expected), "a command was not answered with {expected:?}");
            Ok(replies.len() as u64)
        };
        stream::iter(batches.enumerate())
            .map(write)
            .buffer_unordered(BULK_CONNECTIONS)
            .try_fold(0, async |total, count| Ok(total + count))
            .await
    }

    fn connection(&self, lane: usize) -> MultiplexedConnection {
        self.connections[lane % CONNECTIONS].clone()
    }
}

impl Store for Valkey {
    async fn load(&self, count: u64) -> Result<()> {
        self.upsert_batches(work::first_batches(count)).await.map(drop)
    }

    async fn upsert(&self, lane: usize, item: Item) -> Result<SystemTime> {
        let deadline = SystemTime::now() + item.life();
        set(item, deadline)?.exec_async(&mut self.connection(lane)).await?;
        Ok(deadline)
    }

    async fn get(&self, lane: usize, index: u64) -> Result<u32> {
        let mut connection = self.connection(lane);
        let json: String = redis::cmd("GET").arg(item::id(index)).query_async(&mut connection).await?;
        item::verify(index, &json)
    }

    async fn watch(&self) -> Result<Expirations> {
        let mut subscriber = self.client.get_async_pubsub().await?;
        subscriber.subscribe("__keyevent@0__:expired").await?;
        let index = |message: redis::Msg| Ok(vec![item::index(&message.get_payload::<String>()?)?]);
        Ok(subscriber.into_on_message().map(index).boxed())
    }
}

impl BulkStore for Valkey {
    async fn upsert_batches(&self, batches: impl Iterator<Item = Vec<Item>> + Send + 'static) -> Result<u64> {
        self.pipeline(batches, |item, now| set(item, now + item.life()), Value::Okay).await
    }

    /// Its protocol has no other way than that of its unary calls.
    async fn upsert_singly(&self, items: impl Iterator<Item = Item> + Send + 'static) -> Result<u64> {
        let writes = stream::iter(items.enumerate()).map(|(lane, item)| self.upsert(lane, item));
        writes.buffer_unordered(work::in_flight(1)).try_fold(0, async |total, _| Ok(total + 1)).await
    }

    async fn touch_batches(&self, batches: impl Iterator<Item = Vec<Item>> + Send + 'static) -> Result<u64> {
        let expire = |item: Item, _| Ok(Cmd::expire(item::id(item.index), item.life().as_secs().try_into()?));
        self.pipeline(batches, expire, Value::Int(1)).await
    }

    async fn get_many(&self, lane: usize, indexes: &[u64]) -> Result<()> {
        let ids: Vec<String> = indexes.iter().map(|&index| item::id(index)).collect();
        let items: Vec<String> = redis::cmd("MGET").arg(ids).query_async(&mut self.connection(lane)).await?;
        item::verify_all(indexes, items.iter().map(String::as_str))
    }
}

fn set(item: Item, deadline: SystemTime) -> Result<Cmd> {
    let milliseconds = deadline.duration_since(UNIX_EPOCH)?.as_millis() as u64;
    let mut command = redis::cmd("SET");
    command.arg(item::id(item.index)).arg(item.json()).arg("PXAT").arg(milliseconds);
    Ok(command)
}
