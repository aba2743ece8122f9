//! The measurements. Those in `lag` and `throughput` are the same code for every system.

mod feed;
pub mod isolation;
pub mod lag;
pub mod mass;
pub mod overload;
pub mod queries;
pub mod subscriptions;
pub mod throughput;
mod webhook;

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use futures_util::stream::BoxStream;
use tokio::time::timeout;

use crate::{
    item::{Item, item_bytes},
    options::{Options, Row, System},
    process::Process,
    report::{Metric, Report},
};

/// Requests in flight in a unary run.
pub const IN_FLIGHT: usize = 64;
/// Connections to a server whose protocol carries many requests on one.
pub const CONNECTIONS: usize = 2;
const BATCH_ITEMS: usize = 1000;
/// Large items come fewer to a batch, and fewer at once, so that they stay within these.
const BATCH_BYTES: usize = 2 << 20;
const IN_FLIGHT_BYTES: usize = 16 << 20;

const QUIET_LIMIT: Duration = Duration::from_secs(15);
const QUIET_WINDOW: Duration = Duration::from_millis(250);
const QUIET_CPU_PERCENT: f64 = 10.0;

/// The indexes of expired items, in the groups in which they arrive.
pub type Expirations = BoxStream<'static, Result<Vec<u64>>>;

/// A client of one system. Writes are durable when they return. `lane` picks a connection.
pub trait Store: Clone + Send + Sync + 'static {
    /// Writes the items `0..count` to an empty store, at revision 0.
    async fn load(&self, count: u64) -> Result<()>;

    /// Writes an item, and returns its deadline.
    fn upsert(&self, lane: usize, item: Item) -> impl Future<Output = Result<SystemTime>> + Send;

    /// Reads an item, checks its body, and returns its revision.
    fn get(&self, lane: usize, index: u64) -> impl Future<Output = Result<u32>> + Send;

    /// Follows expiries from now on, on a connection of its own, and checks any bodies they carry.
    async fn watch(&self) -> Result<Expirations>;
}

/// A store that can write and read many items in one round trip.
pub trait BulkStore: Store {
    /// Writes every batch, and returns the number of items acknowledged.
    async fn upsert_batches(&self, batches: impl Iterator<Item = Vec<Item>> + Send + 'static) -> Result<u64>;

    /// The same with one item to a request, and a fixed number of requests in flight.
    async fn upsert_singly(&self, items: impl Iterator<Item = Item> + Send + 'static) -> Result<u64>;

    /// Restarts the countdown of each item, and fails if one is missing.
    async fn touch_batches(&self, batches: impl Iterator<Item = Vec<Item>> + Send + 'static) -> Result<u64>;

    /// Reads some items in one call, and checks their bodies.
    fn get_many(&self, lane: usize, indexes: &[u64]) -> impl Future<Output = Result<()>> + Send;
}

pub fn batch_items() -> usize {
    BATCH_ITEMS.min(BATCH_BYTES / item_bytes())
}

/// How many requests are in flight, if each has this many items.
pub fn in_flight(items: usize) -> usize {
    IN_FLIGHT.min(IN_FLIGHT_BYTES / (items * item_bytes()))
}

/// The items `0..count` at revision 0.
pub fn first_batches(count: u64) -> impl Iterator<Item = Vec<Item>> + Send + 'static {
    (0..count).step_by(batch_items()).map(move |first| {
        let indexes = first..count.min(first + batch_items() as u64);
        indexes.map(|index| Item::resident(index, 0)).collect()
    })
}

/// Fails with a message about `what` if `work` takes longer than `limit`.
pub async fn bounded<T>(what: &str, limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, work).await.with_context(|| format!("{what} took over {limit:?}"))?
}

/// One system's turn: what to measure, and where its figures go. A method that is named for a row
/// does nothing if that row was not asked for.
pub struct Trial<'a> {
    pub options: &'a Options,
    pub report: &'a mut Report,
    pub system: System,
    /// Resident items.
    pub items: u64,
}

impl Trial<'_> {
    pub fn record(&mut self, metric: Metric, value: f64) {
        self.report.record(metric, self.system, value);
    }

    /// Writes the resident items, and returns how many that was a second.
    pub async fn load(&self, store: &impl Store) -> Result<f64> {
        eprintln!("{}: loading {} items", self.system, self.items);
        let start = Instant::now();
        bounded("the load", self.whole_store_limit(), store.load(self.items)).await?;
        Ok(self.items as f64 / start.elapsed().as_secs_f64())
    }

    /// Lets a server finish what earlier work left behind, such as compaction, within a limit.
    pub async fn quiesce(&self, server: &Process) -> Result<()> {
        let start = Instant::now();
        while server.cpu_percent(QUIET_WINDOW).await? > QUIET_CPU_PERCENT {
            if start.elapsed() > QUIET_LIMIT {
                eprintln!("{}: still busy after {QUIET_LIMIT:?}; going on", self.system);
                break;
            }
        }
        Ok(())
    }

    /// The rows that every store takes.
    pub async fn common_rows(&mut self, store: &impl Store) -> Result<()> {
        self.lag(store, Metric::Lag).await?;
        self.get(store).await?;
        self.upsert(store, Metric::Upsert).await
    }

    pub fn memory(&mut self, server: &Process) -> Result<()> {
        if self.options.has_row(Row::Memory) {
            self.record(Metric::PeakMemory, server.megabytes("VmHWM")?);
            self.record(Metric::CurrentMemory, server.megabytes("VmRSS")?);
        }
        Ok(())
    }

    pub async fn idle(&mut self, server: &Process) -> Result<()> {
        for _ in self.runs(Row::Idle) {
            self.record(Metric::Idle, server.cpu_percent(self.options.run_length()).await?);
        }
        Ok(())
    }

    /// The runs of a row: none if it was not asked for.
    pub fn runs(&self, row: Row) -> std::ops::Range<u32> {
        0..if self.options.has_row(row) { self.options.runs } else { 0 }
    }

    /// Ample time to write or to purge every item.
    pub fn whole_store_limit(&self) -> Duration {
        Duration::from_secs(60) + Duration::from_millis(self.items)
    }
}
