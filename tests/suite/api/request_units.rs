//! Charges, throttling, and the purge's share.

use std::time::{Duration, Instant};

use lapsedb::proto::*;
use tonic::Code;
use tonic_types::StatusExt;

use super::*;

#[tokio::test]
async fn every_reply_has_its_charge_and_the_purge_is_metered_as_a_delete() {
    let node = Node::with_default(Some(10)).await;
    let (mut items, container, json, id) = (node.items(), || node.name(), || sized("a", 3072), || "a".to_owned());
    let upsert =
        || UpsertItemRequest { container: container(), json: json(), etag: String::new(), ..Default::default() };
    let operations = vec![change(PatchOperationType::Replace, "/id", "\"a\"")];
    macro_rules! charge {
        ($call:expr) => {
            $call.await.unwrap().into_inner().request_charge
        };
    }
    let charges = [
        charge!(items.create_item(CreateItemRequest { container: container(), json: json() })),
        charge!(items.get_item(GetItemRequest { container: container(), id: id(), partition_key: None })),
        charge!(items.replace_item(ReplaceItemRequest {
            container: container(),
            json: json(),
            etag: String::new(),
            ..Default::default()
        })),
        charge!(items.upsert_item(upsert())),
        charge!(items.touch_item(TouchItemRequest { container: container(), id: id(), ..Default::default() })),
        charge!(items.patch_item(PatchItemRequest {
            container: container(),
            id: id(),
            operations,
            ..Default::default()
        })),
        charge!(items.list_items(ListItemsRequest { container: container(), ..Default::default() })),
        charge!(items.delete_item(DeleteItemRequest { container: container(), id: id(), ..Default::default() })),
        charge!(items.list_items(ListItemsRequest { container: container(), ..Default::default() })),
        charge!(items.upsert_item(upsert())),
    ];
    assert_eq!(charges, [6.48, 1.09, 12.96, 12.96, 12.96, 12.96, 1.09, 6.48, 1.0, 6.48]);

    node.advance(10_000);
    node.purged().await;
    let stats = node.restart().await.stats().await;
    assert_eq!((stats.user_request_units, stats.purge_request_units), (Some(74.46), Some(6.48)));
}

#[tokio::test]
async fn a_query_is_metered_once_on_either_side_of_what_is_answered_without_a_thread() {
    let node = with_container(CreateContainerRequest { partition_key_path: "/user".into(), ..sharded(2, -1) }).await;
    node.load((0..300).map(|id| format!(r#"{{"id":"{id}","user":{}}}"#, id / 10))).await;
    let (before, mut charged) = (node.stats().await.user_request_units.unwrap(), 0.0);
    let heavy = "(c.user = 0 OR RegexMatch(c.id, c.id))";
    for (users, filter) in [(1, "true"), (5, "true"), (12, "true"), (200, "true"), (3, heavy)] {
        let list: Vec<_> = (0..users).map(|user| user.to_string()).collect();
        let text = format!("SELECT VALUE COUNT(1) FROM c WHERE c.user IN ({}) AND {filter}", list.join(","));
        let (reply, count) = (query(&node, &text).await.unwrap(), 10 * users.min(30));
        assert_eq!((reply.rows, reply.request_charge), (vec![count.to_string()], f64::from(count)), "{text}");
        charged += reply.request_charge;
    }
    assert_eq!(node.stats().await.user_request_units, Some(before + charged));
}

#[tokio::test]
async fn a_throttled_request_writes_nothing_and_its_delay_is_enough() {
    let node = Node::start().await;
    node.create_container_with(provisioned(400, None)).await.unwrap();
    // It costs three seconds' budget, and still gets through.
    node.create(sized("large", 2 << 20)).await.unwrap();

    // Each is given a time of its own.
    for (outcome, delay) in [
        (node.create(item("a", None)).await.map(drop), 2126),
        (node.get("large").await.map(drop), 2226),
        (query(&node, "SELECT * FROM c").await.map(drop), 2326),
    ] {
        let status = refused(outcome, Code::ResourceExhausted, "THROTTLED");
        assert_eq!(status.get_details_retry_info().unwrap().retry_delay.unwrap().as_millis(), delay);
    }
    node.advance(2125);
    refused(node.create(item("a", None)).await, Code::ResourceExhausted, "THROTTLED");
    node.advance(1);
    node.create(item("a", None)).await.unwrap();
}

#[tokio::test]
async fn reads_and_writes_share_one_budget_that_holds_a_second() {
    let node = Node::start().await;
    node.create_container_with(provisioned(400, None)).await.unwrap();
    node.create(item("a", None)).await.unwrap();
    node.advance(60_000);
    for _ in 0..399 {
        node.get("a").await.unwrap();
    }
    node.create(item("b", None)).await.unwrap();
    refused(node.get("a").await, Code::ResourceExhausted, "THROTTLED");
    refused(node.create(item("c", None)).await, Code::ResourceExhausted, "THROTTLED");
}

#[tokio::test]
async fn a_saturated_container_hides_items_at_once_and_purges_when_the_load_stops() {
    let node = Node::start().await;
    node.create_container_with(provisioned(400, Some(1))).await.unwrap();
    node.load((0..80).map(|id| item(id, None))).await;
    let mut subscriber = node.watch_all().await;

    for _ in 0..30 {
        node.advance(100);
        while node.upsert(item("load", Some(-1))).await.is_ok() {}
    }
    let stats = node.stats().await;
    assert_eq!(
        (stats.live_item_count, stats.pending_purge_count, stats.expiration_count),
        (Some(1), Some(80), Some(0))
    );
    node.advance(100);
    refused(node.get("0").await, Code::NotFound, "ITEM_NOT_FOUND");
    assert_eq!(query(&node, "SELECT VALUE COUNT(1) FROM c").await.unwrap().rows, ["1"]);

    // The first second refills the requests' bucket, so the purge can never be why one is throttled.
    node.advance(1400);
    let partly =
        eventually("some of the purge", async || node.stats().await.expiration_count.filter(|count| *count > 0)).await;
    assert!((35..45).contains(&partly), "{partly}");
    node.advance(600);
    assert_eq!(subscriber.take(80).await.last().unwrap().sequence, 80);
    node.load((0..80).map(|id| item(id, None))).await;
    assert_eq!(node.stats().await.purge_request_units, Some(396.0));
}

#[tokio::test]
async fn going_serverless_lets_a_starved_purge_run() {
    let (node, _) = with_unpurged_item().await;
    let update =
        UpdateContainerRequest { container: node.name(), request_units_per_second: Some(0), ..Default::default() };
    node.admin().update_container(update).await.unwrap();
    assert_eq!(ids(&node.watch_all().await.take(1).await), ["a"]);
}

#[tokio::test]
async fn a_scan_goes_into_debt_for_one_item_only() {
    let node = Node::with_default(None).await;
    node.load((0..1000).map(|id| item(id, None))).await;
    let update =
        UpdateContainerRequest { container: node.name(), request_units_per_second: Some(400), ..Default::default() };
    node.admin().update_container(update).await.unwrap();

    let list = ListItemsRequest { container: node.name(), page_size: 1000, ..Default::default() };
    let start = Instant::now();
    let page = node.items().list_items(list).await.unwrap().into_inner();
    assert_eq!((page.items.len(), page.request_charge, page.next_page_token.is_empty()), (400, 400.0, false));

    // It is held back, so that the next one finds some budget.
    assert!(start.elapsed() >= Duration::from_millis(100));
    node.advance(1000);
    let start = Instant::now();
    let request = QueryItemsRequest {
        container: node.name(),
        query: "SELECT * FROM c".into(),
        page_size: 1000,
        ..Default::default()
    };
    assert_eq!(node.items().query_items(request).await.unwrap().into_inner().rows.len(), 400);
    assert!(start.elapsed() >= Duration::from_millis(100));

    // A count cannot end its page early, so it waits for the budget as it goes.
    node.advance(1000);
    let client = Client::clone(&node);
    let count = tokio::spawn(async move { query(&client, "SELECT VALUE COUNT(c._ts) FROM c").await });
    for (spent, wait) in [(6150.0, 500), (6350.0, 1000)] {
        eventually("the count to pay", async || (node.stats().await.user_request_units >= Some(spent)).then_some(()))
            .await;
        assert!(!count.is_finished());
        node.advance(wait);
    }
    let counted = count.await.unwrap().unwrap();
    assert_eq!((&*counted.rows[0], counted.request_charge), ("1000", 1000.0));
}

#[tokio::test]
async fn isolated_counts_that_wait_for_their_budgets_keep_no_one_else_out() {
    let node = Node::with_default(None).await;
    let mut counts = tokio::task::JoinSet::new();
    for name in 0..8 {
        let client = node.on(&name.to_string());
        client.create_container(None).await;
        client.load((0..500).map(|id| item(id, None))).await;
        let request_units_per_second = Some(400);
        let update =
            UpdateContainerRequest { container: client.name(), request_units_per_second, ..Default::default() };
        client.admin().update_container(update).await.unwrap();
        counts.spawn(async move { query(&client, "SELECT VALUE COUNT(c._ts) FROM c").await });
    }
    for _ in 0..5 {
        refused(counts.join_next().await.unwrap().unwrap(), Code::ResourceExhausted, "THROTTLED");
    }
    assert_eq!(query(&node, "SELECT VALUE COUNT(1) FROM c").await.unwrap().rows, ["0"]);
    node.advance(1000);
    assert!(counts.join_all().await.into_iter().all(|count| count.unwrap().rows == ["500"]));
}
