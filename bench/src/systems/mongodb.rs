//! MongoDB as a one-node replica set, with journalled writes, a TTL index and a change stream.
//! Its events carry only the key, because keeping bodies for them would slow its writes.

use std::{net::SocketAddr, process::Command, sync::Arc, time::SystemTime};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use mongodb::{
    Client, Collection, IndexModel,
    bson::{self, DateTime, Document, RawDocumentBuf, doc, rawdoc},
};

use crate::{
    item::{self, CARTS, Item},
    options::Row,
    order::{NARROW, Orders, PAGE_SIZE, PAGED_ROWS, Query, TOP},
    process::{self, Process},
    report::Metric,
    work::{self, Expirations, IN_FLIGHT, Store, Trial, queries::QueryStore},
};

const NAME: &str = "bench";
const BATCH_ORDERS: usize = 1000;
const BATCHES_IN_FLIGHT: usize = 4;
/// A BSON document is its length in this many bytes, its fields, and a zero.
const LENGTH_BYTES: usize = 4;

pub async fn run(mut trial: Trial<'_>) -> Result<()> {
    let directory = process::data_directory(&trial.options.directory)?;
    let [address, _] = process::free_addresses()?;
    let mut command = Command::new(process::find("mongod")?);
    command
        .args(["--bind_ip", &address.ip().to_string(), "--port", &address.port().to_string()])
        .args(["--replSet", NAME, "--nounixsocket", "--quiet", "--dbpath"])
        .arg(directory.path());
    if trial.options.smoke {
        // The default is a minute, which is all that a smoke run has.
        command.args(["--setParameter", "ttlMonitorSleepSecs=1"]);
    }
    let mut server = Process::spawn(command)?;
    let mongodb = Mongodb::set_up(&mut server, address).await?;

    let rows = async {
        if [Row::Lag, Row::Upsert, Row::Get, Row::Memory].into_iter().any(|row| trial.options.has_row(row)) {
            let per_second = trial.load(&mongodb).await?;
            trial.record(Metric::Load, per_second);
            trial.quiesce(&server).await?;
            trial.common_rows(&mongodb).await?;
            trial.memory(&server)?;
        }
        for shape in trial.options.shapes().into_iter().filter(|_| trial.options.has_row(Row::Query)) {
            let collection = mongodb.collection.client().database(NAME).collection(&shape.to_string());
            trial.queries(&collection, &server, trial.orders(shape)).await?;
        }
        anyhow::Ok(())
    };
    rows.await.with_context(|| server.log_tail())
}

#[derive(Clone)]
struct Mongodb {
    collection: Collection<RawDocumentBuf>,
    /// Each cart as BSON, without its length.
    carts: Arc<[Vec<u8>]>,
}

impl Mongodb {
    async fn set_up(server: &mut Process, address: SocketAddr) -> Result<Self> {
        server.ready(async || Ok(tokio::net::TcpStream::connect(address).await?)).await?;
        // Each request in flight needs a connection, and so does the change stream.
        let pool = IN_FLIGHT + 1;
        let client = Client::with_uri_str(format!(
            "mongodb://{address}/?directConnection=true&w=1&journal=true&retryWrites=false\
             &minPoolSize={pool}&maxPoolSize={pool}"
        ))
        .await?;
        let admin = client.database("admin");
        let replica_set = doc! { "_id": NAME, "members": [{ "_id": 0, "host": address.to_string() }] };
        let initiate = doc! { "replSetInitiate": replica_set };
        server.ready(async || Ok(admin.run_command(initiate.clone()).await?)).await?;

        let database = client.database(NAME);
        let index = doc! { "name": "ttl", "key": { "deadline": 1 }, "expireAfterSeconds": 0 };
        let create_index = doc! { "createIndexes": NAME, "indexes": [index] };
        // This succeeds once the node has made itself primary.
        server.ready(async || Ok(database.run_command(create_index.clone()).await?)).await?;

        let encode = |cart| {
            let value: serde_json::Value = serde_json::from_str(&format!("{{{cart}}}"))?;
            Ok(bson::serialize_to_vec(&value)?.split_off(LENGTH_BYTES))
        };
        let carts = CARTS.iter().map(encode).collect::<Result<_>>()?;
        Ok(Self { collection: database.collection(NAME), carts })
    }

    /// Joins an item's own fields to its cart, which is already encoded.
    fn document(&self, item: Item, deadline: SystemTime) -> Result<RawDocumentBuf> {
        let head = rawdoc! {
            "_id": item::id(item.index),
            "revision": i64::from(item.revision),
            "deadline": DateTime::from_system_time(deadline),
        };
        let mut bytes = head.into_bytes();
        bytes.pop();
        bytes.extend(&self.carts[item::cart_number(item.index)]);
        let length = i32::try_from(bytes.len())?;
        bytes[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
        Ok(RawDocumentBuf::from_bytes(bytes)?)
    }
}

impl Store for Mongodb {
    async fn load(&self, count: u64) -> Result<()> {
        let insert = async |batch: Vec<Item>| {
            let now = SystemTime::now();
            let documents = batch.into_iter().map(|item| self.document(item, now + item.life()));
            let documents = documents.collect::<Result<Vec<_>>>()?;
            self.collection.insert_many(documents).ordered(false).await?;
            Ok(())
        };
        let batches = stream::iter(work::first_batches(count));
        batches.map(insert).buffer_unordered(BATCHES_IN_FLIGHT).try_collect().await
    }

    async fn upsert(&self, _: usize, item: Item) -> Result<SystemTime> {
        let deadline = SystemTime::now() + item.life();
        let (key, document) = (doc! { "_id": item::id(item.index) }, self.document(item, deadline)?);
        self.collection.replace_one(key, document).upsert(true).await?;
        Ok(deadline)
    }

    async fn get(&self, _: usize, index: u64) -> Result<u32> {
        let id = item::id(index);
        let found = self.collection.find_one(doc! { "_id": &id }).await?;
        let document = found.with_context(|| format!("item {id} is missing"))?;
        let cart = &self.carts[item::cart_number(index)];
        let intact = document.get_str("_id")? == id && document.as_bytes().ends_with(cart);
        ensure!(intact, "item {id} came back as {document:?}");
        Ok(document.get_i64("revision")?.try_into()?)
    }

    async fn watch(&self) -> Result<Expirations> {
        let deletes = doc! { "$match": { "operationType": "delete" } };
        let changes = self.collection.watch().pipeline([deletes]).await?;
        let indexes = changes.map(|change| {
            let key = change?.document_key.context("a change has no key")?;
            Ok(vec![item::index(key.get_str("_id")?)?])
        });
        Ok(indexes.boxed())
    }
}

impl QueryStore for Collection<RawDocumentBuf> {
    type Row = RawDocumentBuf;

    /// The index on `customer` stands for LapseDB's partition key.
    async fn load_orders(&self, orders: Orders) -> Result<()> {
        let document = |index| {
            let json = orders.json(index).replacen(r#""id""#, r#""_id""#, 1);
            Ok(bson::serialize_to_raw_document_buf(&serde_json::from_str::<serde_json::Value>(&json)?)?)
        };
        for first in (0..orders.count).step_by(BATCH_ORDERS) {
            self.insert_many((first..orders.count).take(BATCH_ORDERS).map(document).collect::<Result<Vec<_>>>()?)
                .await?;
        }
        self.create_index(IndexModel::builder().keys(doc! { "customer": 1 }).build()).await?;
        Ok(())
    }

    async fn create_indexes(&self, orders: Orders, indexes: &[&[&str]]) -> Result<()> {
        let keys = |names: &[&str]| names.iter().map(|name| (orders.path(name, '.'), 1.into())).collect::<Document>();
        Collection::create_indexes(self, indexes.iter().map(|names| IndexModel::builder().keys(keys(names)).build()))
            .await?;
        Ok(())
    }

    async fn query(&self, orders: Orders, query: Query, index: u64) -> Result<Vec<RawDocumentBuf>> {
        let [email, status, total, placed, region] =
            ["email", "status", "total", "placed", "region"].map(|name| orders.path(name, '.'));
        let find = match query {
            Query::Partitions => {
                self.find(doc! { "customer": { "$in": [orders.customer(index), orders.customer(index + 1)] } })
            }
            Query::Equality | Query::Filter => self.find(doc! { email: Orders::email(index) }),
            Query::Top => self.find(doc! {}).sort(doc! { total: -1 }).limit(TOP.cast_signed()),
            Query::Maximum => self.find(doc! {}).sort(doc! { &total: -1 }).limit(1).projection(doc! { total: 1 }),
            Query::Either => {
                self.find(doc! { "$or": [{ email: Orders::email(index) }, { total: index.cast_signed() }] })
            }
            Query::TwoIndexes => self.find(
                doc! { status: "paid", total: { "$gte": index.cast_signed(), "$lt": (index + NARROW).cast_signed() } },
            ),
            Query::FilteredTop => self.find(doc! { status: "paid" }).sort(doc! { total: -1 }).limit(TOP.cast_signed()),
            Query::PagedSort => {
                self.find(doc! { status: "held" }).sort(doc! { placed: -1 }).projection(doc! { total: 1 })
            }
            Query::PagedRange => {
                self.find(doc! { &total: { "$lt": PAGED_ROWS.cast_signed() } }).projection(doc! { total: 1 })
            }
            Query::Count => return Ok(vec![rawdoc! { "total": self.count_documents(doc! {}).await?.cast_signed() }]),
            Query::Group => {
                let group =
                    doc! { "$group": { "_id": format!("${region}"), "total": { "$sum": format!("${total}") } } };
                return Ok(self.aggregate([group]).with_type().await?.try_collect().await?);
            }
        };
        Ok(find.batch_size(PAGE_SIZE).await?.try_collect().await?)
    }

    fn decode(row: RawDocumentBuf) -> Result<serde_json::Value> {
        Ok(bson::deserialize_from_slice(row.as_bytes())?)
    }
}
