//! Containers of several shards.

use std::collections::{BTreeMap, BTreeSet};

use lapsedb::proto::*;
use tonic::Code;

use super::{worker::*, *};

fn numbered(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{number:03}")).collect()
}

async fn loaded(shard_count: i32, count: usize) -> Node {
    let node = with_container(sharded(shard_count, 10)).await;
    node.load(numbered(count).into_iter().map(|id| item(id, None))).await;
    node
}

#[tokio::test]
async fn the_count_is_fixed_at_creation_and_divides_the_budget() {
    let node = Node::start().await;
    for count in [-1, 65, 256] {
        refused(node.create_container_with(sharded(count, 1)).await, Code::InvalidArgument, "INVALID_SHARD_COUNT");
    }
    let budget = |request_units_per_second| CreateContainerRequest { request_units_per_second, ..sharded(64, 1) };
    refused(node.create_container_with(budget(25_599)).await, Code::InvalidArgument, "INVALID_THROUGHPUT");
    assert_eq!(node.create_container_with(budget(25_600)).await.unwrap().shard_count, 64);
    let update =
        UpdateContainerRequest { container: node.name(), request_units_per_second: Some(400), ..Default::default() };
    refused(node.admin().update_container(update).await, Code::InvalidArgument, "INVALID_THROUGHPUT");

    node.create(sized("a", 1 << 20)).await.unwrap();
    refused(node.upsert(item("a", None)).await, Code::ResourceExhausted, "THROTTLED");
    node.upsert(item("b", None)).await.unwrap();

    for count in [1, 3, 64] {
        refused(node.create_container_with(sharded(count, 1)).await, Code::AlreadyExists, "CONTAINER_EXISTS");
    }
    assert_eq!(node.on("d").create_container(None).await.shard_count, 1);
    let listed = node.admin().list_containers(ListContainersRequest::default()).await.unwrap().into_inner();
    assert_eq!(listed.containers.iter().map(|each| &*each.name).collect::<Vec<_>>(), ["c", "d"]);
}

#[tokio::test]
async fn reads_cover_every_shard() {
    let node = loaded(7, 100).await.restart().await;
    let mut request = ListItemsRequest { container: node.name(), page_size: 9, ..Default::default() };
    let mut items = Vec::new();
    while items.is_empty() || !request.page_token.is_empty() {
        let page = node.items().list_items(request.clone()).await.unwrap().into_inner();
        items.extend(page.items);
        request.page_token = page.next_page_token;
    }
    assert_eq!(items.iter().map(|item| &item.etag).collect::<BTreeSet<_>>().len(), 100);
    assert_eq!((items.len(), node.get("042").await.unwrap().id), (100, "042".into()));

    assert_eq!(query(&node, "SELECT VALUE COUNT(1) FROM c").await.unwrap().rows, ["100"]);
    assert_eq!(query(&node, "SELECT VALUE c.id FROM c WHERE c.id = '007'").await.unwrap().rows, [r#""007""#]);
    assert_eq!(
        query(&node, "SELECT TOP 2 VALUE c.id FROM c ORDER BY c.id DESC").await.unwrap().rows,
        [r#""099""#, r#""098""#]
    );
    assert_eq!(node.stats().await.live_item_count, Some(100));
    let forecast = ForecastExpirationsRequest {
        container: node.name(),
        horizon: seconds(20),
        bucket_count: 2,
        ..Default::default()
    };
    assert_eq!(node.admin().forecast_expirations(forecast).await.unwrap().into_inner().bucket_counts, [100, 0]);

    let keys = ["099", "absent", "000", "050", "000"].map(|id| ItemKey { id: id.into(), partition_key: None }).to_vec();
    let found = node.items().get_items(GetItemsRequest { container: node.name(), keys }).await.unwrap().into_inner();
    assert_eq!(found.items.iter().map(|item| &*item.id).collect::<Vec<_>>(), ["099", "000", "050", "000"]);
}

#[tokio::test]
async fn a_ttl_change_is_guarded_by_every_shard_and_changes_all_or_none() {
    let node = loaded(8, 40).await;
    node.advance(5000);
    node.load(numbered(39).into_iter().map(|id| item(id, None))).await;
    let refusal = refused(node.set_default(Some(3), false).await, Code::FailedPrecondition, "WOULD_EXPIRE_ITEMS");
    assert_eq!(metadata(&refusal, "expiring_item_count"), "1");
    node.advance(4000);
    assert_eq!(node.list().await.len(), 40);

    node.set_default(Some(2), true).await.unwrap();
    let log = node.log().await;
    assert_eq!(sorted_ids(&log), numbered(40));
    assert!(log.iter().all(|each| millis(each.item.as_ref().unwrap().expire_time) == Node::START_MILLIS + 9000));
}

#[tokio::test]
async fn changes_and_writes_that_race_all_finish() {
    let node = loaded(16, 1).await;
    let change = |seconds| node.set_default(Some(seconds), false);
    let (changes, ()) = tokio::join!(
        futures_util::future::try_join_all((100..120).map(change)),
        node.load(numbered(900).into_iter().map(|id| item(id, None))),
    );
    assert_eq!(changes.unwrap().iter().map(|each| &each.etag).collect::<BTreeSet<_>>().len(), 20);
    let deadlines: BTreeSet<_> = node.list().await.iter().map(|item| millis(item.expire_time)).collect();
    let default = node.stats().await.container.unwrap().default_time_to_live();
    assert_eq!(deadlines, [Node::START_MILLIS + i64::from(default) * 1000].into());
}

#[tokio::test]
async fn resumable_across_shards_from_every_cursor() {
    let node = loaded(4, 30).await;
    node.advance(10_000);
    let log = node.log().await;
    let mut last = BTreeMap::new();
    for each in &log {
        assert_eq!(last.insert(each.shard, each.sequence).unwrap_or(0) + 1, each.sequence);
    }
    assert_eq!((last.len(), last.values().sum::<u64>()), (4, 30));
    for (index, each) in log.iter().enumerate() {
        let mut rest =
            node.watch(WatchExpirationsRequest { cursor: each.cursor.clone(), ..Default::default() }).await.unwrap();
        assert_eq!(sorted_ids(&rest.take(29 - index).await), sorted_ids(&log[index + 1..]));
    }
    let mut one = node
        .watch(WatchExpirationsRequest { from_oldest: true, partition_key: key("017"), ..Default::default() })
        .await
        .unwrap();
    assert_eq!(ids(&one.take(1).await), ["017"]);

    let mut open = node.watch(WatchExpirationsRequest::default()).await.unwrap();
    node.delete_container(true).await.unwrap();
    refused(open.end().await, Code::NotFound, "CONTAINER_NOT_FOUND");
    node.create_container_with(sharded(4, 1)).await.unwrap();
    let stale = WatchExpirationsRequest { cursor: open.cursor, ..Default::default() };
    refused(node.watch(stale).await, Code::InvalidArgument, "FOREIGN_CURSOR");
}

#[tokio::test]
async fn a_subscription_covers_every_shard() {
    let node = loaded(8, 50).await;
    let worker = Worker::subscribe(&node, "s", Default::default()).await.unwrap();
    let other = Worker::subscribe(&node, "other", Default::default()).await.unwrap();
    let waiting = worker.wait();
    node.advance(10_000);
    let mut deliveries = waiting.await.unwrap().unwrap().deliveries;
    node.purged().await;
    deliveries.extend(worker.pull(100).await);
    assert_eq!(delivered(&deliveries), numbered(50));
    assert_eq!(other.pull(20).await.len(), 20);

    let mixed = [ack_ids(&deliveries), ack_ids(&other.pull(1).await)].concat();
    refused(worker.acknowledge(mixed).await, Code::InvalidArgument, "FOREIGN_ACK_ID");
    assert_eq!((worker.describe().await.backlog_count, worker.peek(false).await.len()), (Some(50), 50));
    worker.acknowledge(ack_ids(&deliveries)).await.unwrap();
    assert_eq!(worker.describe().await.backlog_count, Some(0));

    // All were recorded at one instant, so a delivery's cursor passes over only its own shard's earlier ones.
    let first = deliveries[0].expiration.as_ref().unwrap();
    let mut rest =
        node.watch(WatchExpirationsRequest { cursor: first.cursor.clone(), ..Default::default() }).await.unwrap();
    assert!(!ids(&rest.take(49).await).contains(&&*first.item.as_ref().unwrap().id));
}

#[tokio::test]
async fn a_container_can_be_recreated_with_another_count() {
    let node = Node::start().await;
    for count in [8, 2, 64, 1] {
        node.create_container_with(sharded(count, 10)).await.unwrap();
        assert_eq!(node.list().await, []);
        node.load(numbered(20).into_iter().map(|id| item(id, None))).await;
        node.touch("013", None).await.unwrap();
        refused(node.delete_container(false).await, Code::FailedPrecondition, "CONTAINER_NOT_EMPTY");
        node.delete_container(true).await.unwrap();
        refused(node.get("013").await, Code::NotFound, "CONTAINER_NOT_FOUND");
    }
}

#[tokio::test]
async fn a_pull_that_asks_its_shards_together_keeps_to_its_count_and_its_bytes() {
    for (item_bytes, max_count, filter) in [(100, 25, ""), (200_000, 1000, ""), (200_000, 1000, "true")] {
        let node = with_container(sharded(8, 1)).await;
        let request = CreateSubscriptionRequest { filter: filter.into(), ..Default::default() };
        let worker = Worker::subscribe(&node, "s", request).await.unwrap();
        for id in numbered(60) {
            node.upsert(sized(id, item_bytes)).await.unwrap();
        }
        node.advance(1000);
        node.purged().await;
        let mut ids = Vec::new();
        while ids.len() < 60 {
            let items = worker.pull(max_count).await.into_iter().flat_map(|delivery| delivery.expiration?.item);
            let items = Vec::from_iter(items);
            assert!((1..=max_count as usize).contains(&items.len()) && items.len() * item_bytes <= 3 << 20);
            ids.extend(items.into_iter().map(|item| item.id));
        }
        ids.sort();
        assert_eq!(ids, numbered(60));
    }
}
