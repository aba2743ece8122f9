//! Queries, one at a time, with and without indexes. Every answer is checked.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Trial;
use crate::{
    order::{Orders, Query, Shape},
    process::Process,
    report::Metric,
};

/// A run repeats its query for this share of `--seconds`, and its figure is the median.
const SHARE_OF_RUN: u32 = 8;

/// A client of one collection of orders.
pub trait QueryStore {
    type Row;

    async fn load_orders(&self, orders: Orders) -> Result<()>;

    /// Returns once they serve queries.
    async fn create_indexes(&self, orders: Orders, indexes: &[&[&str]]) -> Result<()>;

    /// The rows of every page. `index` is the order that a query for one is about.
    async fn query(&self, orders: Orders, query: Query, index: u64) -> Result<Vec<Self::Row>>;

    /// This is not timed.
    fn decode(row: Self::Row) -> Result<Value>;
}

impl Trial<'_> {
    pub fn orders(&self, shape: Shape) -> Orders {
        Orders { shape, count: self.options.query_items }
    }

    pub async fn queries(&mut self, store: &impl QueryStore, server: &Process, orders: Orders) -> Result<()> {
        eprintln!("{}: loading {} {} orders", self.system, orders.count, orders.shape);
        store.load_orders(orders).await?;
        self.time_queries(store, server, orders, &Query::UNINDEXED).await?;
        let start = Instant::now();
        store.create_indexes(orders, &crate::order::INDEXES).await?;
        self.record(Metric::IndexBuild { shape: orders.shape }, start.elapsed().as_secs_f64() * 1e3);
        self.time_queries(store, server, orders, &Query::INDEXED).await
    }

    async fn time_queries(
        &mut self,
        store: &impl QueryStore,
        server: &Process,
        orders: Orders,
        queries: &[Query],
    ) -> Result<()> {
        self.quiesce(server).await?;
        for &query in queries {
            // The first fills the caches.
            time(store, orders, query).await?;
            for _ in 0..self.options.runs {
                let (start, mut times) = (Instant::now(), Vec::new());
                while times.is_empty() || start.elapsed() < self.options.run_length() / SHARE_OF_RUN {
                    times.push(time(store, orders, query).await?);
                }
                times.sort_unstable();
                self.record(Metric::Query { shape: orders.shape, query }, times[times.len() / 2].as_secs_f64() * 1e3);
            }
        }
        Ok(())
    }
}

/// Runs a query about a random order, and checks its answer.
pub async fn time<S: QueryStore>(store: &S, orders: Orders, query: Query) -> Result<Duration> {
    let (index, start) = (fastrand::u64(..orders.count), Instant::now());
    let rows = store.query(orders, query, index).await?;
    let elapsed = start.elapsed();

    let total = |row| {
        let row = S::decode(row)?;
        row.get("order").unwrap_or(&row)["total"].as_u64().with_context(|| format!("the row {row} has no total"))
    };
    let mut totals = rows.into_iter().map(total).collect::<Result<Vec<_>>>()?;
    if !query.is_sorted() {
        totals.sort_unstable();
    }
    ensure!(totals == orders.answer(query, index), "{query:?} of order {index} gave {} wrong rows", totals.len());
    Ok(elapsed)
}
