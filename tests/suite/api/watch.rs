//! `WatchExpirations`.

use std::time::Duration;

use lapsedb::proto::*;
use tonic::Code;

use super::*;

fn after(cursor: &str) -> WatchExpirationsRequest {
    WatchExpirationsRequest { cursor: cursor.into(), ..Default::default() }
}

async fn retaining(retention: i64) -> Node {
    let node = Node::start().await;
    let request = CreateContainerRequest {
        default_time_to_live: Some(1),
        event_retention: seconds(retention),
        ..Default::default()
    };
    node.create_container_with(request).await.unwrap();
    node
}

/// Writes items and lets them expire, which takes a second.
async fn expire(node: &Node, ids: &[&str]) {
    node.load(ids.iter().map(|id| item(id, None))).await;
    node.advance(1000);
    node.purged().await;
}

async fn retained(node: &Node, count: i64) {
    eventually("the trim", async || (node.stats().await.retained_expiration_count == Some(count)).then_some(())).await;
}

#[tokio::test]
async fn a_watch_starts_from_now_the_oldest_or_a_cursor() {
    let node = Node::with_default(Some(1)).await;
    let beginning = node.watch(Default::default()).await.unwrap().cursor;
    expire(&node, &["a", "b"]).await;
    let mut from_now = node.watch(Default::default()).await.unwrap();
    expire(&node, &["c"]).await;
    assert_eq!(ids(&from_now.take(1).await), ["c"]);

    let log = node.log().await;
    assert_eq!((ids(&log), log.iter().map(|event| event.sequence).collect()), (vec!["a", "b", "c"], vec![1, 2, 3]));
    let node = node.restart().await;
    for (index, cursor) in [&beginning, &log[0].cursor, &log[1].cursor].into_iter().enumerate() {
        assert_eq!(node.watch(after(cursor)).await.unwrap().take(3 - index).await, log[index..]);
    }
}

#[tokio::test]
async fn events_come_in_the_order_of_their_deadlines() {
    let node = Node::with_default(Some(3)).await;
    node.load([item("inherits", None), item("late", Some(4)), item("early", Some(2))]).await;
    node.advance(10_000);
    assert_eq!(ids(&node.log().await), ["early", "inherits", "late"]);
}

#[tokio::test]
async fn resumable_at_the_edge_of_retention_and_on_either_side() {
    let node = retaining(60).await;
    let beginning = node.watch(Default::default()).await.unwrap().cursor;
    expire(&node, &["a"]).await;
    node.advance(9000);
    expire(&node, &["b", "c"]).await;
    let log = node.log().await;

    // A write gives the container a turn. That trims once an event is a second past retention, and so not for each event.
    node.advance(50_999);
    node.upsert(item("turn", Some(-1))).await.unwrap();
    assert_eq!(node.watch(after(&beginning)).await.unwrap().take(3).await, log);
    node.advance(1);
    node.upsert(item("turn", Some(-1))).await.unwrap();

    let status = refused(node.watch(after(&beginning)).await, Code::OutOfRange, "CURSOR_TRIMMED");
    assert_eq!((metadata(&status, "oldest_cursor"), &*metadata(&status, "missed_count")), (log[0].cursor.clone(), "1"));
    assert_eq!(node.watch(after(&log[0].cursor)).await.unwrap().take(2).await, log[1..]);
    assert_eq!(node.watch(after(&log[1].cursor)).await.unwrap().take(1).await, log[2..]);
    assert_eq!(node.log().await, log[1..]);

    // With the whole log trimmed, a cursor at its end has still missed nothing.
    node.advance(60_000);
    retained(&node, 0).await;
    let mut subscriber = node.watch(after(&log[2].cursor)).await.unwrap();
    expire(&node, &["d"]).await;
    assert_eq!(subscriber.take(1).await[0].sequence, 4);
}

#[tokio::test]
async fn trimming_waits_after_a_start() {
    for (retention, grace) in [(60, 60_000), (86_400, 3_600_000)] {
        let node = retaining(retention).await;
        expire(&node, &["a"]).await;
        let node = node.restart_after(|clock| clock.advance(Duration::from_secs(1_000_000))).await;
        node.advance(grace - 1);
        node.upsert(item("turn", Some(-1))).await.unwrap();
        assert_eq!(ids(&node.log().await), ["a"]);
        node.advance(1001);
        retained(&node, 0).await;
    }
}

#[tokio::test]
async fn resumable_a_subscriber_that_falls_behind_retention_is_told() {
    let node = retaining(60).await;
    let mut stalled = Client::new(&node.server.endpoint()).watch_all().await;
    node.load((0..200).map(|id| sized(id, 100_000))).await;
    node.advance(1000);
    node.purged().await;
    node.advance(61_000);
    retained(&node, 0).await;

    let mut sequences = Vec::new();
    let outcome = loop {
        match stalled.reply().await {
            Ok(reply) => sequences.extend(reply.expirations.iter().map(|event| event.sequence)),
            failed => break failed,
        }
    };
    let status = refused(outcome, Code::OutOfRange, "CURSOR_TRIMMED");
    assert!(sequences.iter().copied().eq(1..=sequences.len() as u64));
    assert_eq!(metadata(&status, "missed_count"), (200 - sequences.len()).to_string());
}

#[tokio::test]
async fn a_cursor_from_elsewhere_is_refused() {
    let (node, other) = (Node::with_default(Some(1)).await, Node::with_default(Some(1)).await);
    let recreated = node.watch_all().await.cursor;
    node.delete_container(false).await.unwrap();
    node.create_container(Some(1)).await;
    node.on("sibling").create_container(None).await;
    let own = node.watch_all().await.cursor;

    for cursor in
        [recreated, other.watch_all().await.cursor, node.on("sibling").watch_all().await.cursor, own.clone() + "7"]
    {
        refused(node.watch(after(&cursor)).await, Code::InvalidArgument, "FOREIGN_CURSOR");
    }
    for cursor in ["7", "é", &own[1..], &format!("{own}-x"), &format!("{own}99999999999999999999")] {
        refused(node.watch(after(cursor)).await, Code::InvalidArgument, "INVALID_CURSOR");
    }
    refused(
        node.watch(WatchExpirationsRequest { from_oldest: true, ..after(&own) }).await,
        Code::InvalidArgument,
        "INVALID_CURSOR",
    );
}

#[tokio::test]
async fn filters_pass_over_events_and_a_heartbeat_keeps_the_cursor_fresh() {
    let node = Node::start().await;
    node.create_container_with(partitioned("/user")).await.unwrap();
    let filtered = |partition_key, prefix: &str| {
        node.watch(WatchExpirationsRequest { partition_key, id_prefix: prefix.into(), ..Default::default() })
    };
    let mut by_user = filtered(key(1.0), "").await.unwrap();
    let mut by_prefix = filtered(None, "hold:").await.unwrap();
    let mut by_both = filtered(key(2.0), "hold:").await.unwrap();
    let mut quiet = filtered(key("nobody"), "").await.unwrap();

    let items = [("hold:a", 1), ("cart:b", 2), ("cart:c", 1), ("hold:d", 2)];
    node.load(items.map(|(id, user)| format!(r#"{{"id":"{id}","user":{user},"ttl":1}}"#))).await;
    node.advance(1000);
    assert_eq!(ids(&by_user.take(2).await), ["hold:a", "cart:c"]);
    assert_eq!(ids(&by_prefix.take(2).await), ["hold:a", "hold:d"]);
    let last = by_both.take(1).await;
    assert_eq!(ids(&last), ["hold:d"]);

    node.advance(14_000);
    let heartbeat =
        tokio::time::timeout(Duration::from_secs(10), quiet.reply()).await.expect("a heartbeat by the test's clock");
    assert_eq!(
        heartbeat.unwrap(),
        WatchExpirationsResponse { expirations: Vec::new(), cursor: last[0].cursor.clone() }
    );
}

#[tokio::test]
async fn key_only_events_carry_no_json() {
    let node = Node::with_default(Some(1)).await;
    expire(&node, &["whole"]).await;
    let update = UpdateContainerRequest { container: node.name(), key_only_events: Some(true), ..Default::default() };
    node.admin().update_container(update).await.unwrap();
    let written = node.create(item("bare", None)).await.unwrap();
    node.advance(1000);

    let log = node.log().await;
    assert!(log[0].item.as_ref().unwrap().json.starts_with(r#"{"id":"whole""#));
    assert_eq!(log[1].item, Some(Item { json: String::new(), deadline_source: 0, ..written }));
}

#[tokio::test]
async fn large_events_reach_a_client_with_default_limits() {
    let node = Node::with_default(Some(1)).await;
    let mut subscriber = node.watch_all().await;
    node.load((0..50).map(|id| sized(id, 100_000)).chain((50..53).map(|id| sized(id, 2 << 20)))).await;
    node.advance(1000);
    for (id, event) in subscriber.take(53).await.into_iter().enumerate() {
        let expected = sized(id, if id < 50 { 100_000 } else { 2 << 20 });
        assert!(event.item.unwrap().json.starts_with(expected.trim_end_matches('}')));
    }
}

#[tokio::test]
async fn a_mass_expiry_takes_many_steps_and_leaves_no_gap() {
    const MASS: u64 = 10_000;
    let node = Node::with_default(Some(1)).await;
    node.load((0..MASS).map(|id| item(id, (id % 2 == 0).then_some(1)))).await;
    let mut subscriber = node.watch_all().await;
    node.advance(1000);

    let events = subscriber.take(MASS as usize).await;
    assert!(events.iter().map(|event| event.sequence).eq(1..=MASS));
    assert_eq!(ids(&events).into_iter().collect::<std::collections::HashSet<_>>().len(), MASS as usize);
    assert_eq!(node.stats().await.item_bytes, Some(0));
}
