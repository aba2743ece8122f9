//! LapseDB's queries and indexes, and the rows that only it has among them.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::lapsedb::{Client, Node, upsert};
use crate::{
    item::{self, RESIDENT_TTL},
    options::Row,
    order::{INDEXES, NARROW, Orders, PAGE_SIZE, PAGED_ROWS, Query, Shape, TOP},
    proto::{self, item_service_client::ItemServiceClient},
    report::Metric,
    work::{
        Trial,
        queries::{self, QueryStore},
    },
};

pub const ROWS: [Row; 3] = [Row::Query, Row::ScanLag, Row::Indexed];
const BATCH_ORDERS: u64 = 1000;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub async fn measure(trial: &mut Trial<'_>, node: &mut Node) -> Result<()> {
    let (client, options) = (Client::connect(&[node.address]).await?, trial.options);
    for shape in options.shapes().into_iter().filter(|_| options.has_row(Row::Query)) {
        trial.queries(&create(&client, &shape.to_string()).await?, &node.process, trial.orders(shape)).await?;
    }
    let orders = trial.orders(Shape::Flat);
    if options.has_row(Row::ScanLag) {
        let scanned = create(&client, "scanned").await?;
        scanned.load_orders(orders).await?;
        trial.quiesce(&node.process).await?;
        let probes = trial.plant(&client.create_container("probes").await?, trial.lag_seconds()).await?;
        while Instant::now() < probes.last_due {
            queries::time(&scanned, orders, Query::Filter).await?;
            queries::time(&scanned, orders, Query::Group).await?;
        }
        trial.record_runs(Metric::LagDuringScans, probes).await?;
    }
    for run in trial.runs(Row::Indexed) {
        for indexes in [0, 2] {
            let doomed = create(&client, &format!("indexed-{run}-{indexes}")).await?;
            doomed.create_indexes(orders, &INDEXES[..indexes]).await?;
            trial.quiesce(&node.process).await?;
            let start = Instant::now();
            doomed.load_orders(orders).await?;
            trial.record(Metric::OrderLoad { indexes }, orders.count as f64 / start.elapsed().as_secs_f64());
            trial.quiesce(&node.process).await?;
            trial.record(Metric::OrderExpiry { indexes }, expire_all(&doomed, orders).await?);
        }
    }
    Ok(())
}

async fn create(client: &Client, name: &str) -> Result<Client> {
    let request = proto::CreateContainerRequest {
        container: name.to_owned(),
        partition_key_path: "/customer".to_owned(),
        default_time_to_live: Some(RESIDENT_TTL.as_secs().try_into()?),
        ..Default::default()
    };
    client.admin().create_container(request).await?;
    Ok(client.on(name))
}

/// Returns how many events a second reached a subscriber.
async fn expire_all(doomed: &Client, orders: Orders) -> Result<f64> {
    let mut expirations =
        doomed.watch_with(|event| item::index(&event.item.as_ref().context("an event has no item")?.id)).await?;
    sleep(Duration::from_secs(1)).await;
    let (start, mut expired) = (Instant::now(), Vec::new());
    doomed.force_default_ttl(1).await?;
    while (expired.len() as u64) < orders.count {
        expired.extend(expirations.try_next().await?.context("the stream of events ended")?);
    }
    let per_second = orders.count as f64 / start.elapsed().as_secs_f64();
    expired.sort_unstable();
    ensure!(expired.into_iter().eq(0..orders.count), "the orders did not each have one event");
    Ok(per_second)
}

impl QueryStore for Client {
    type Row = String;

    async fn load_orders(&self, orders: Orders) -> Result<()> {
        let batch = move |first: u64| {
            (first..orders.count.min(first + BATCH_ORDERS)).map(|index| upsert(orders.json(index))).collect()
        };
        self.bulk_write((0..orders.count).step_by(BATCH_ORDERS as usize).map(batch), None).await.map(drop)
    }

    async fn create_indexes(&self, orders: Orders, indexes: &[&[&str]]) -> Result<()> {
        for names in indexes {
            let paths = names.iter().map(|name| format!("/{}", orders.path(name, '/'))).collect();
            let request =
                proto::CreateIndexRequest { container: self.container(), index: names.join("-"), paths, unique: false };
            self.admin().create_index(request).await?;
        }
        loop {
            let listed = self.admin().list_indexes(proto::ListIndexesRequest { container: self.container() }).await?;
            let mut states = listed.into_inner().indexes.into_iter().map(|index| index.state());
            match states.find(|state| *state != proto::IndexState::Ready) {
                None => return Ok(()),
                Some(state) => ensure!(state == proto::IndexState::Building, "an index is {state:?}"),
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn query(&self, orders: Orders, query: Query, index: u64) -> Result<Vec<String>> {
        let [email, status, total, placed, region] =
            ["email", "status", "total", "placed", "region"].map(|name| format!("c.{}", orders.path(name, '.')));
        let query = match query {
            Query::Partitions => {
                format!(
                    "SELECT * FROM c WHERE c.customer IN ('{}', '{}')",
                    orders.customer(index),
                    orders.customer(index + 1)
                )
            }
            Query::Equality | Query::Filter => format!("SELECT * FROM c WHERE {email} = '{}'", Orders::email(index)),
            Query::Top => format!("SELECT TOP {TOP} * FROM c ORDER BY {total} DESC"),
            Query::Maximum => format!("SELECT MAX({total}) AS total FROM c"),
            Query::Either => format!("SELECT * FROM c WHERE {email} = '{}' OR {total} = {index}", Orders::email(index)),
            Query::TwoIndexes => format!(
                "SELECT * FROM c WHERE {status} = 'paid' AND {total} >= {index} AND {total} < {}",
                index + NARROW
            ),
            Query::FilteredTop => format!("SELECT TOP {TOP} * FROM c WHERE {status} = 'paid' ORDER BY {total} DESC"),
            Query::PagedSort => format!("SELECT c.id, {total} FROM c WHERE {status} = 'held' ORDER BY {placed} DESC"),
            Query::PagedRange => format!("SELECT c.id, {total} FROM c WHERE {total} < {PAGED_ROWS}"),
            Query::Count => "SELECT COUNT(1) AS total FROM c".to_owned(),
            Query::Group => format!("SELECT {region}, SUM({total}) AS total FROM c GROUP BY {region}"),
        };
        let (container, page_size) = (self.container(), PAGE_SIZE.cast_signed());
        let mut request = proto::QueryItemsRequest { container, query, page_size, ..Default::default() };
        let (mut service, mut rows) = (ItemServiceClient::new(self.channel(0)), Vec::new());
        loop {
            let page = service.query_items(request.clone()).await?.into_inner();
            rows.extend(page.rows);
            if page.next_page_token.is_empty() {
                return Ok(rows);
            }
            request.page_token = page.next_page_token;
        }
    }

    fn decode(row: String) -> Result<Value> {
        Ok(serde_json::from_str(&row)?)
    }
}
