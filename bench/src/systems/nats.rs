//! NATS JetStream as a key-value bucket: a TTL on each message, and a limit marker for each that expires. It takes only
//! the row of expiry lag, so it keeps its default of syncing every two minutes.
//!
//! That needs so little of its text protocol that it is spoken here directly.

use std::{net::SocketAddr, process::Command, sync::Arc, time::SystemTime};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufStream},
    net::TcpStream,
    sync::Mutex,
};

use crate::{
    item::{self, Item},
    process::{self, Process},
    report::Metric,
    work::{self, Expirations, Store, Trial},
};

const STREAM: &str = "bench";
/// The least that it allows. A message's own TTL cannot be shorter than this.
const MARKER_TTL_NANOSECONDS: u64 = 1_000_000_000;

pub async fn run(mut trial: Trial<'_>) -> Result<()> {
    let directory = process::data_directory(&trial.options.directory)?;
    let [address, _] = process::free_addresses()?;
    let mut command = Command::new(process::find("nats-server")?);
    command
        .args([
            "--addr",
            &address.ip().to_string(),
            "--port",
            &address.port().to_string(),
            "--jetstream",
            "--store_dir",
        ])
        .arg(directory.path());
    let mut server = Process::spawn(command)?;
    let nats = server.ready(async || Nats::connect(address).await).await?;

    let rows = async {
        trial.load(&nats).await?;
        trial.quiesce(&server).await?;
        trial.lag(&nats, Metric::Lag).await
    };
    rows.await.with_context(|| server.log_tail())
}

#[derive(Clone)]
struct Nats {
    address: SocketAddr,
    connection: Arc<Mutex<Connection>>,
}

impl Nats {
    async fn connect(address: SocketAddr) -> Result<Self> {
        let mut connection = Connection::open(address).await?;
        let bucket = json!({
            "name": STREAM,
            "subjects": ["items.*"],
            "max_msgs_per_subject": 1,
            "allow_direct": true,
            "allow_rollup_hdrs": true,
            "allow_msg_ttl": true,
            "subject_delete_marker_ttl": MARKER_TTL_NANOSECONDS,
        });
        connection.send(&format!("$JS.API.STREAM.CREATE.{STREAM}"), "", &bucket.to_string()).await?;
        let created = connection.success().await?;
        ensure!(created["config"]["allow_msg_ttl"] == true, "a TTL on each message needs version 2.11 or later");
        Ok(Self { address, connection: Arc::new(connection.into()) })
    }

    /// Returns when the writes began.
    async fn write(&self, items: &[Item]) -> Result<SystemTime> {
        let mut connection = self.connection.lock().await;
        let start = SystemTime::now();
        for item in items {
            let ttl = format!("Nats-TTL: {}s\r\n", item.life().as_secs());
            connection.send(&format!("items.{}", item::id(item.index)), &ttl, &item.json()).await?;
        }
        for _ in items {
            connection.success().await?;
        }
        Ok(start)
    }
}

impl Store for Nats {
    async fn load(&self, count: u64) -> Result<()> {
        for batch in work::first_batches(count) {
            self.write(&batch).await?;
        }
        self.get(0, 0).await.map(drop)
    }

    /// A message's deadline is not reported, so it is counted from the request.
    async fn upsert(&self, _: usize, item: Item) -> Result<SystemTime> {
        Ok(self.write(&[item]).await? + item.life())
    }

    async fn get(&self, _: usize, index: u64) -> Result<u32> {
        let mut connection = self.connection.lock().await;
        connection.send(&format!("$JS.API.DIRECT.GET.{STREAM}.items.{}", item::id(index)), "", "").await?;
        item::verify(index, &connection.receive().await?.body)
    }

    async fn watch(&self) -> Result<Expirations> {
        let (watcher, mut connection) = (Connection::open(self.address).await?, self.connection.lock().await);
        let config = json!({ "deliver_subject": watcher.inbox, "deliver_policy": "new", "ack_policy": "none", "mem_storage": true });
        let consumer = json!({ "stream_name": STREAM, "config": config });
        connection.send(&format!("$JS.API.CONSUMER.CREATE.{STREAM}"), "", &consumer.to_string()).await?;
        connection.success().await?;
        let markers = stream::try_unfold(watcher, async |mut watcher| {
            let Message { subject, headers, .. } = watcher.receive().await?;
            let id = subject.strip_prefix("items.").filter(|_| headers.contains("Nats-Marker-Reason: MaxAge"));
            Ok(Some((id.into_iter().map(item::index).collect::<Result<_>>()?, watcher)))
        });
        Ok(markers.boxed())
    }
}

struct Connection {
    socket: BufStream<TcpStream>,
    /// The one subject that it subscribes to, and has its replies sent to.
    inbox: String,
}

struct Message {
    subject: String,
    headers: String,
    body: String,
}

impl Connection {
    async fn open(address: SocketAddr) -> Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let inbox = format!("inbox.{}", socket.local_addr()?.port());
        let options = json!({ "verbose": false, "headers": true, "no_responders": true });
        let mut socket = BufStream::new(socket);
        socket.write_all(format!("CONNECT {options}\r\nSUB {inbox} 1\r\n").as_bytes()).await?;
        socket.flush().await?;
        Ok(Self { socket, inbox })
    }

    /// Each line of `headers` has its ending.
    async fn send(&mut self, subject: &str, headers: &str, body: &str) -> Result<()> {
        let (inbox, headers) = (&self.inbox, format!("NATS/1.0\r\n{headers}\r\n"));
        let (split, length) = (headers.len(), headers.len() + body.len());
        let request = format!("HPUB {subject} {inbox} {split} {length}\r\n{headers}{body}\r\n");
        Ok(self.socket.write_all(request.as_bytes()).await?)
    }

    async fn receive(&mut self) -> Result<Message> {
        loop {
            let mut line = String::new();
            self.socket.flush().await?;
            self.socket.read_line(&mut line).await?;
            let (subject, split, length) = match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["MSG", subject, .., length] => (subject, 0, length.parse()?),
                ["HMSG", subject, .., split, length] => (subject, split.parse()?, length.parse::<usize>()?),
                ["PING"] => {
                    self.socket.write_all(b"PONG\r\n").await?;
                    continue;
                }
                ["INFO", ..] => continue,
                _ => bail!("the server said {line:?}"),
            };
            let mut headers = vec![0; length + "\r\n".len()];
            self.socket.read_exact(&mut headers).await?;
            headers.truncate(length);
            let body = String::from_utf8(headers.split_off(split))?;
            return Ok(Message { subject: subject.to_owned(), headers: String::from_utf8(headers)?, body });
        }
    }

    /// The next reply of the JetStream API, unless that is an error.
    async fn success(&mut self) -> Result<Value> {
        let Message { headers, body, .. } = self.receive().await?;
        let reply: Value = serde_json::from_str(&body).with_context(|| format!("the reply was {headers:?}"))?;
        ensure!(reply.get("error").is_none(), "the reply was {reply}");
        Ok(reply)
    }
}
