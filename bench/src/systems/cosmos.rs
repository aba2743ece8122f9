//! Cosmos DB's REST protocol: LapseDB's front beside its own gRPC, and Vercel's cosmosdb-server, which keeps all in memory.
//!
//! The client does what an SDK must: it signs each request, and has one HTTP/1.1 connection for each that is in flight.

use std::{net::SocketAddr, process::Command, sync::Arc, time::SystemTime};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use hmac::{Hmac, KeyInit, Mac};
use http_body_util::{BodyExt, Full};
use hyper::{
    Request, Response,
    client::conn::http1::{self, SendRequest},
};
use hyper_util::rt::TokioIo;
use serde_json::json;
use sha2::Sha256;
use tokio::{net::TcpStream, sync::Mutex};

use super::lapsedb::{self, Node};
use crate::{
    item::{self, Item, RESIDENT_TTL},
    options::Row,
    process::{self, Process},
    report::Metric,
    work::{Expirations, IN_FLIGHT, Store, Trial, throughput},
};

/// The emulator's published key.
const KEY: &str = "C2y6yDjf5/R+ob0N8A7Cgv30VRDJIWEHLM+4QDU5DE2nQ9nDuVTqobD4b8mGGyPMbIZnqyMsEcaGQy67XIw/Jw==";
const CONTAINER: &str = "dbs/shop/colls/carts";
/// Both are loaded one request at a time.
const MOST_ITEMS: u64 = 20_000;

pub async fn run_front(trial: &mut Trial<'_>) -> Result<()> {
    let (directory, [address, _]) = (process::data_directory(&trial.options.directory)?, process::free_addresses()?);
    let (data, listen) = (directory.path().join("data"), address.to_string());
    let flags = ["--data-dir".as_ref(), data.as_os_str(), "--cosmos-listen".as_ref(), listen.as_ref()];
    let node = Node::start_with(&trial.options.server, flags).await?;
    let rows = async {
        let (rest, grpc) =
            (Client::connect(address).await?, lapsedb::Client::connect(&[node.address]).await?.on("shop/carts"));
        rest.load(trial.items.min(MOST_ITEMS)).await?;
        for _ in trial.runs(Row::Cosmos) {
            measure(trial, &rest, false).await?;
            measure(trial, &grpc, true).await?;
        }
        anyhow::Ok(())
    };
    rows.await.with_context(|| node.process.log_tail())
}

pub async fn run_peer(mut trial: Trial<'_>) -> Result<()> {
    let [address, _] = process::free_addresses()?;
    // Its command closes the connection after each reply, and only its library can keep one open.
    let library = process::find("cosmosdb-server")?.canonicalize()?.with_file_name("index.js");
    let mut command = Command::new(process::find("node")?);
    let script = "const [, library, port, host] = process.argv; require(library).createHttpServer({ keepAlive: true }).listen(port, host)";
    command.args(["--eval", script]).arg(library).args([address.port().to_string(), address.ip().to_string()]);
    let mut server = Process::spawn(command)?;
    let client = server.ready(async || Client::connect(address).await).await?;
    let rows = async {
        client.load(trial.items.min(MOST_ITEMS)).await?;
        for _ in trial.runs(Row::Cosmos) {
            measure(&mut trial, &client, false).await?;
        }
        anyhow::Ok(())
    };
    rows.await.with_context(|| server.log_tail())
}

async fn measure(trial: &mut Trial<'_>, store: &impl Store, over_grpc: bool) -> Result<()> {
    let (items, length) = (trial.items.min(MOST_ITEMS), trial.options.run_length());
    trial.record(Metric::CosmosGet { over_grpc }, throughput::gets(store, items, length).await?);
    let written = throughput::upserts(store, items, length, None).await?;
    written.read_back(store).await?;
    trial.record(Metric::CosmosUpsert { over_grpc }, written.per_second);
    Ok(())
}

#[derive(Clone)]
pub struct Client {
    host: Arc<str>,
    key: Hmac<Sha256>,
    connections: Arc<[Mutex<SendRequest<Full<Bytes>>>]>,
}

impl Client {
    pub async fn connect(address: SocketAddr) -> Result<Self> {
        let mut connections = Vec::new();
        for _ in 0..IN_FLIGHT {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            let (sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
            tokio::spawn(connection);
            connections.push(Mutex::new(sender));
        }
        let key = Hmac::new_from_slice(&BASE64_STANDARD.decode(KEY)?)?;
        Ok(Self { host: address.to_string().into(), key, connections: connections.into() })
    }

    /// Reads the `item` of `parent`, or with a `body` posts that to its list of `kind`.
    async fn send(
        &self,
        lane: usize,
        parent: &str,
        kind: &str,
        item: Option<&str>,
        body: Option<String>,
    ) -> Result<Bytes> {
        let key = item.map(|id| format!(r#"["{id}"]"#));
        let mut headers = Vec::from_iter(key.as_deref().map(|key| ("x-ms-documentdb-partitionkey", key)));
        headers.extend((item.is_some() && body.is_some()).then_some(("x-ms-documentdb-is-upsert", "true")));
        let item = item.filter(|_| body.is_none());
        Ok(self.exchange(lane, (parent, kind, item), &headers, body).await?.into_body())
    }

    /// Gets an item of `parent` or its list of `kind`, or with a `body` posts that.
    pub async fn exchange(
        &self,
        lane: usize,
        (parent, kind, item): (&str, &str, Option<&str>),
        headers: &[(&str, &str)],
        body: Option<String>,
    ) -> Result<Response<Bytes>> {
        let method = if body.is_some() { "POST" } else { "GET" };
        let (link, path) = match item {
            Some(id) => (format!("{parent}/{kind}/{id}"), format!("/{parent}/{kind}/{id}")),
            None => (parent.to_owned(), format!("/{parent}/{kind}").replace("//", "/")),
        };
        let date = httpdate::fmt_http_date(SystemTime::now());
        let text = format!("{}\n{kind}\n{link}\n{}\n\n", method.to_lowercase(), date.to_lowercase());
        let signature = BASE64_STANDARD.encode(self.key.clone().chain_update(text).finalize().into_bytes());
        let mut request =
            Request::builder().method(method).uri(path).header("host", &*self.host).header("x-ms-date", date).header(
                "authorization",
                format!("type%3Dmaster%26ver%3D1.0%26sig%3D{}", signature.replace('+', "%2B")),
            );
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let mut connection = self.connections[lane % IN_FLIGHT].lock().await;
        connection.ready().await?;
        let (head, body) = connection.send_request(request.body(body.unwrap_or_default().into())?).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        ensure!(head.status.is_success(), "{}: {}", head.status, String::from_utf8_lossy(&body));
        Ok(Response::from_parts(head, body))
    }
}

impl Store for Client {
    async fn load(&self, count: u64) -> Result<()> {
        let key = json!({"paths": ["/id"], "kind": "Hash"});
        let container = json!({"id": "carts", "partitionKey": key, "defaultTtl": RESIDENT_TTL.as_secs()});
        self.send(0, "", "dbs", None, Some(json!({"id": "shop"}).to_string())).await?;
        self.send(0, "dbs/shop", "colls", None, Some(container.to_string())).await?;
        let writes = stream::iter(0..count).map(|index| self.upsert(index as usize, Item::resident(index, 0)));
        writes.buffer_unordered(IN_FLIGHT).try_for_each(async |_| Ok(())).await
    }

    async fn upsert(&self, lane: usize, item: Item) -> Result<SystemTime> {
        let deadline = SystemTime::now() + item.life();
        self.send(lane, CONTAINER, "docs", Some(&item::id(item.index)), Some(item.json())).await.map(|_| deadline)
    }

    async fn get(&self, lane: usize, index: u64) -> Result<u32> {
        item::verify(index, str::from_utf8(&self.send(lane, CONTAINER, "docs", Some(&item::id(index)), None).await?)?)
    }

    async fn watch(&self) -> Result<Expirations> {
        bail!("this protocol has no stream of expirations")
    }
}
