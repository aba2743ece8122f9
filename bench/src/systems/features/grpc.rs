//! The features that a program reaches through its stubs.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use tokio::time::sleep;

use super::Timer;
use crate::{
    item::{self, Item},
    proto::{self, change_feed_service_client::ChangeFeedServiceClient, item_service_client::ItemServiceClient},
    systems::lapsedb::{Client, upsert},
    work::{self, IN_FLIGHT, Store},
};

/// Or fewer, if they are large.
const BATCH_ITEMS: usize = 100;
const ITEMS_PER_CONTAINER: u64 = 20;
/// Each watcher takes this many events, and stands for as many items.
const EVENTS_PER_WATCHER: u64 = 200;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub async fn run(timer: &mut Timer<'_, '_>, client: &Client) -> Result<()> {
    let (items, container) = (timer.items, || client.container());
    timer.time("List, 1,000 to a page", list(client)).await?;
    let forecast = async {
        let horizon = Some(prost_types::Duration { seconds: 2 * item::RESIDENT_TTL.as_secs().cast_signed(), nanos: 0 });
        let request = proto::ForecastExpirationsRequest { container: container(), horizon, ..Default::default() };
        Ok(client
            .admin()
            .forecast_expirations(request)
            .await?
            .into_inner()
            .bucket_counts
            .iter()
            .sum::<i64>()
            .try_into()?)
    };
    timer.time("Forecast", forecast).await?;

    let patch = |item: Item| proto::Operation {
        r#type: proto::OperationType::Patch.into(),
        id: item::id(item.index),
        patch: vec![proto::PatchOperation {
            r#type: proto::PatchOperationType::Increment.into(),
            path: "/revision".to_owned(),
            json: "1".to_owned(),
            from: String::new(),
        }],
        ..Default::default()
    };
    let conditional = |item: Item| proto::Operation { condition: "c.revision = 1".to_owned(), ..upsert(item.json()) };
    for (title, write) in [("Bulk patch", patch as fn(_) -> _), ("Bulk upsert with a condition", conditional)] {
        let requests = work::first_batches(items).map(move |batch| batch.into_iter().map(write).collect());
        timer.time(title, client.bulk_write(requests, None)).await?;
    }
    batches(timer, client).await?;
    timer.time("Turning the change feed on, and reading it", read_feed(client, items)).await?;
    timer.time("Building an index, and counting through it", build_index(client)).await?;
    watchers(timer, client).await?;

    let create = async |first: u64| {
        client.create_container(&format!("many-{first}")).await.map(|_| ITEMS_PER_CONTAINER.min(items - first))
    };
    timer.time("Creating a container for every 20 items", sum(items, ITEMS_PER_CONTAINER, IN_FLIGHT, create)).await
}

/// Calls `work` with the first of every `step` items, several at once, and adds up its counts.
async fn sum(items: u64, step: u64, in_flight: usize, work: impl AsyncFn(u64) -> Result<u64>) -> Result<u64> {
    let counts = stream::iter((0..items).step_by(step as usize)).map(|first| work(first)).buffer_unordered(in_flight);
    counts.try_fold(0, async |total, count| Ok(total + count)).await
}

async fn list(client: &Client) -> Result<u64> {
    let mut request = proto::ListItemsRequest { container: client.container(), page_size: 1000, ..Default::default() };
    let mut count = 0;
    loop {
        let page = ItemServiceClient::new(client.channel(0)).list_items(request.clone()).await?.into_inner();
        count += page.items.len() as u64;
        if page.next_page_token.is_empty() {
            return Ok(count);
        }
        request.page_token = page.next_page_token;
    }
}

/// Each batch has a partition of its own, whose key is the items' revision.
async fn batches(timer: &mut Timer<'_, '_>, client: &Client) -> Result<()> {
    let (items, container) = (timer.items, || "batches".to_owned());
    let request = proto::CreateContainerRequest {
        container: container(),
        partition_key_path: "/revision".to_owned(),
        ..Default::default()
    };
    client.admin().create_container(request).await?;
    let (service, key) = (ItemServiceClient::new(client.channel(0)), |first: u64| Some((first as f64).into()));
    let size = BATCH_ITEMS.min(work::batch_items());
    let (size, in_flight) = (size as u64, work::in_flight(size));
    let write = async |first: u64| {
        let operations =
            (first..items.min(first + size)).map(|index| upsert(Item::resident(index, first as u32).json()));
        let request = proto::ExecuteBatchRequest {
            container: container(),
            partition_key: key(first),
            operations: operations.collect(),
        };
        Ok(service.clone().execute_batch(request).await?.into_inner().results.len() as u64)
    };
    timer.time("Batches of 100", sum(items, size, in_flight, write)).await?;
    let delete = async |first: u64| {
        let request = proto::DeleteItemsRequest { container: container(), partition_key: key(first) };
        Ok(service.clone().delete_items(request).await?.into_inner().deleted_count.try_into()?)
    };
    timer.time("`DeleteItems` of partitions of 100", sum(items, size, in_flight, delete)).await
}

async fn read_feed(client: &Client, items: u64) -> Result<u64> {
    client.set_change_feed(proto::ChangeFeed::Latest).await?;
    let request = proto::WatchChangesRequest { container: client.container(), from_oldest: true, ..Default::default() };
    let mut replies = ChangeFeedServiceClient::new(client.channel(0)).watch_changes(request).await?.into_inner();
    let mut count = 0;
    while count < items {
        count += replies.message().await?.context("the feed ended")?.changes.len() as u64;
    }
    Ok(count)
}

/// Returns how many items a query then finds in it.
async fn build_index(client: &Client) -> Result<u64> {
    let (container, index, paths) = (client.container(), "revision".to_owned(), vec!["/revision".to_owned()]);
    let request = proto::GetIndexRequest { container: container.clone(), index: index.clone() };
    client.admin().create_index(proto::CreateIndexRequest { container, index, paths, unique: false }).await?;
    loop {
        match client.admin().get_index(request.clone()).await?.into_inner().index.context("no index")?.state() {
            proto::IndexState::Ready => break,
            state => ensure!(state == proto::IndexState::Building, "the index is {state:?}"),
        }
        sleep(POLL_INTERVAL).await;
    }
    let query = "SELECT VALUE COUNT(1) FROM c WHERE c.revision = 0".to_owned();
    let request = proto::QueryItemsRequest { container: client.container(), query, ..Default::default() };
    Ok(ItemServiceClient::new(client.channel(0)).query_items(request).await?.into_inner().rows.concat().parse()?)
}

async fn watchers(timer: &mut Timer<'_, '_>, client: &Client) -> Result<()> {
    let (watched, items) = (client.create_container("watched").await?, timer.items);
    watched.load(EVENTS_PER_WATCHER).await?;
    let watches = try_join_all((0..items.div_ceil(EVENTS_PER_WATCHER)).map(|_| watched.watch())).await?;
    // By then the items are old enough to expire at once.
    sleep(Duration::from_secs(1)).await;
    let follow = async |mut watch: work::Expirations| {
        let mut seen = Vec::new();
        while (seen.len() as u64) < EVENTS_PER_WATCHER {
            seen.extend(watch.try_next().await?.context("a watch ended")?);
        }
        seen.sort_unstable();
        ensure!(seen.into_iter().eq(0..EVENTS_PER_WATCHER), "a watcher did not get each event once");
        Ok(())
    };
    let expire = async {
        watched.force_default_ttl(1).await?;
        try_join_all(watches.into_iter().map(follow)).await.map(|_| items)
    };
    timer.time("200 expirations to a watcher for every 200 items", expire).await
}
