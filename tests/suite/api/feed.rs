//! `WatchChanges`.

use lapsedb::proto::{
    ChangeCause::*,
    ChangeFeed::{AllVersions, Latest, Off},
    *,
};
use tonic::Code;

use super::*;

fn keeping(feed: ChangeFeed) -> CreateContainerRequest {
    CreateContainerRequest { change_feed: feed.into(), default_time_to_live: Some(-1), ..Default::default() }
}

fn oldest(feed: ChangeFeed) -> WatchChangesRequest {
    WatchChangesRequest { change_feed: feed.into(), from_oldest: true, ..Default::default() }
}

fn after(cursor: &str) -> WatchChangesRequest {
    WatchChangesRequest { cursor: cursor.into(), ..Default::default() }
}

fn version(id: &str, number: usize) -> String {
    format!(r#"{{"id":"{id}","cart":"x","n":{number}}}"#)
}

/// Each one's cause, id and `n`.
fn summary(changes: &[Change]) -> Vec<(ChangeCause, &str, i64)> {
    let number = |item: &Item| serde_json::from_str::<serde_json::Value>(&item.json).unwrap()["n"].as_i64();
    let items = changes.iter().map(|change| (change.cause(), change.item.as_ref().unwrap()));
    items.map(|(cause, item)| (cause, &*item.id, number(item).unwrap_or(0))).collect()
}

#[tokio::test]
async fn all_versions_show_every_change_once_and_resume_after_any() {
    let node = with_container(keeping(AllVersions)).await;
    let mut live = node.watch_changes(Default::default()).await.unwrap();
    let first = node.create(version("a", 1)).await.unwrap();
    node.touch("a", None).await.unwrap();
    let request = TouchItemRequest { container: node.name(), id: "a".into(), keep_etag: true, ..Default::default() };
    node.items().touch_item(request).await.unwrap();
    node.upsert(version("a", 2)).await.unwrap();
    node.delete("a").await.unwrap();
    node.create(version("a", 3)).await.unwrap();
    node.touch("a", Some(1)).await.unwrap();
    node.advance(1000);

    let changes = live.take(7).await;
    let causes = [(Create, 1), (Replace, 1), (Replace, 2), (Delete, 2), (Create, 3), (Replace, 3), (Expire, 3)];
    assert_eq!(summary(&changes), causes.map(|(cause, number)| (cause, "a", number)));
    assert!(changes.is_sorted_by(|one, next| one.number < next.number));
    assert_eq!(changes[0].item, Some(Item { deadline_source: 0, ..first }));
    assert_eq!(changes[6].item, node.log().await[0].item);
    assert_eq!(millis(changes[6].record_time), Node::START_MILLIS + 1000);

    let node = node.restart().await;
    assert_eq!(node.changes(oldest(AllVersions), 7).await, changes);
    for (index, change) in changes.iter().enumerate() {
        assert_eq!(node.changes(after(&change.cursor), 6 - index).await, changes[index + 1..]);
    }
}

#[tokio::test]
async fn the_latest_versions_are_the_live_items_in_the_order_of_writing() {
    for feed in [Latest, AllVersions] {
        let node = with_container(keeping(feed)).await;
        for json in [version("a", 1), version("b", 1), version("c", 1), version("d", 1), version("a", 2)] {
            node.upsert(json).await.unwrap();
        }
        node.delete("b").await.unwrap();
        node.touch("c", Some(1)).await.unwrap();
        node.advance(1000);

        let mut watch = node.watch_changes(oldest(Latest)).await.unwrap();
        let changes = watch.reply().await.unwrap().changes;
        assert_eq!(summary(&changes), [(Create, "d", 1), (Replace, "a", 2)]);
        assert_eq!(changes[1].item, node.get("a").await.ok());
        node.upsert(version("d", 2)).await.unwrap();
        assert_eq!(summary(&watch.take(1).await), [(Replace, "d", 2)]);
    }
}

#[tokio::test]
async fn an_item_that_waits_for_the_purge_is_no_latest_version_and_expires_before_it_is_created_again() {
    let (node, _) = with_unpurged_item().await;
    node.set_change_feed(AllVersions).await.unwrap();
    node.create(r#"{"id":"a","n":2,"ttl":-1}"#).await.unwrap();
    node.advance(5000);
    assert_eq!(summary(&node.changes(oldest(AllVersions), 2).await), [(Expire, "a", 0), (Create, "a", 2)]);

    let (node, _) = with_unpurged_item().await;
    node.set_change_feed(Latest).await.unwrap();
    assert_eq!(summary(&node.changes(oldest(Latest), 1).await), [(Create, "ballast", 0)]);
}

#[tokio::test]
async fn a_batch_comes_whole_with_each_of_its_versions_and_a_failed_one_adds_nothing() {
    let node =
        with_container(CreateContainerRequest { partition_key_path: "/cart".into(), ..keeping(AllVersions) }).await;
    let upsert = |json| whole(OperationType::Upsert, json);
    let large = |number| version("a", number).replacen('{', &format!(r#"{{"pad":"{}","#, "x".repeat(5000)), 1);
    let missing = by_id(OperationType::Delete, "absent");
    batch(&node, "x", vec![upsert(version("lost", 1)), upsert(version("lost", 2)), missing]).await.unwrap_err();
    node.create(version("first", 0)).await.unwrap();
    let operations = (1..100).map(large).map(upsert).chain([by_id(OperationType::Delete, "a")]);
    batch(&node, "x", operations.collect()).await.unwrap();

    let mut watch = node.watch_changes(oldest(AllVersions)).await.unwrap();
    assert_eq!(summary(&watch.reply().await.unwrap().changes), [(Create, "first", 0)]);
    let replaced = (2..100).map(|number| (Replace, "a", number));
    let expected: Vec<_> = [(Create, "a", 1)].into_iter().chain(replaced).chain([(Delete, "a", 99)]).collect();
    assert_eq!(summary(&watch.reply().await.unwrap().changes), expected);
}

#[tokio::test]
async fn a_batch_that_deletes_more_than_fits_a_reply_is_split() {
    let node =
        with_container(CreateContainerRequest { partition_key_path: "/cart".into(), ..keeping(AllVersions) }).await;
    for id in ["a", "b", "c"] {
        node.create(version(id, 1).replacen('{', &format!(r#"{{"pad":"{}","#, "x".repeat(1_500_000)), 1))
            .await
            .unwrap();
    }
    let mut watch = node.watch_changes(Default::default()).await.unwrap();
    batch(&node, "x", ["a", "b", "c"].map(|id| by_id(OperationType::Delete, id)).into()).await.unwrap();
    assert_eq!(summary(&watch.take(3).await), ["a", "b", "c"].map(|id| (Delete, id, 1)));
}

#[tokio::test]
async fn once_on_the_feed_has_the_items_that_were_there_in_every_shard() {
    let node = with_container(sharded(3, -1)).await;
    let refusal = node.watch_changes(Default::default()).await.map(drop).unwrap_err();
    assert!(refusal.message().contains("--change-feed latest"), "{refusal}");
    refused(Err::<(), _>(refusal), Code::FailedPrecondition, "CHANGE_FEED_OFF");
    node.load((0..3000).map(|number| version(&format!("{number:04}"), 1))).await;

    // Turning it off leaves entries to be removed, which must not get in the way.
    for feed in [AllVersions, Off, Latest] {
        node.set_change_feed(feed).await.unwrap();
    }
    let mut watch = node.watch_changes(oldest(Latest)).await.unwrap();
    let changes = watch.take(3000).await;
    let mut ids: Vec<&str> = summary(&changes).into_iter().map(|(_, id, _)| id).collect();
    ids.sort_unstable();
    assert_eq!(ids, (0..3000).map(|number| format!("{number:04}")).collect::<Vec<_>>());
    assert_eq!(node.changes(after(&changes[1234].cursor), 3000 - 1235).await.len(), 3000 - 1235);
    let one = WatchChangesRequest { partition_key: key("0007"), ..oldest(Latest) };
    assert_eq!(summary(&node.changes(one, 1).await), [(Create, "0007", 1)]);

    refused(node.watch_changes(oldest(AllVersions)).await.map(drop), Code::FailedPrecondition, "CHANGE_FEED_OFF");
    node.set_change_feed(Off).await.unwrap();
    refused(watch.end().await, Code::FailedPrecondition, "CHANGE_FEED_OFF");
}

#[tokio::test]
async fn changes_pass_retention_and_the_latest_versions_stay() {
    let node = with_container(CreateContainerRequest { event_retention: seconds(10), ..keeping(AllVersions) }).await;
    let beginning = node.watch_changes(Default::default()).await.unwrap().cursor;
    node.load([version("a", 1), version("b", 1), item("brief", Some(1))]).await;
    node.upsert(version("a", 2)).await.unwrap();
    node.advance(1000);
    node.purged().await;
    node.advance(5000);
    node.upsert(version("b", 2)).await.unwrap();
    let since = |millis| WatchChangesRequest { start_time: at(Node::START_MILLIS + millis), ..Default::default() };
    assert_eq!(summary(&node.changes(since(1), 2).await), [(Expire, "brief", 0), (Replace, "b", 2)]);
    node.advance(7000);

    let refusal = eventually("the trim", async || node.watch_changes(after(&beginning)).await.err()).await;
    let offered = refusal.message().rsplit(' ').next().unwrap().to_owned();
    refused(Err::<(), _>(refusal), Code::OutOfRange, "CURSOR_TRIMMED");
    refused(node.watch_changes(since(1000)).await.map(drop), Code::OutOfRange, "CURSOR_TRIMMED");
    for request in [after(&offered), oldest(AllVersions), since(1001)] {
        assert_eq!(summary(&node.changes(request, 1).await), [(Replace, "b", 2)]);
    }
    let latest = |request| WatchChangesRequest { change_feed: Latest.into(), ..request };
    assert_eq!(summary(&node.changes(latest(after(&beginning)), 2).await), [(Replace, "a", 2), (Replace, "b", 2)]);
    assert_eq!(summary(&node.changes(latest(since(1)), 1).await), [(Replace, "b", 2)]);
}

#[tokio::test]
async fn changes_from_before_all_versions_were_kept_are_not_passed_over_in_silence() {
    let node = with_container(keeping(Latest)).await;
    let cursor = node.watch_changes(Default::default()).await.unwrap().cursor;
    node.create(version("a", 1)).await.unwrap();
    node.set_change_feed(AllVersions).await.unwrap();
    refused(node.watch_changes(after(&cursor)).await.map(drop), Code::OutOfRange, "CURSOR_TRIMMED");
    node.delete("a").await.unwrap();
    assert_eq!(summary(&node.changes(oldest(AllVersions), 1).await), [(Delete, "a", 1)]);
}

#[tokio::test]
async fn a_cursor_of_expirations_or_of_another_container_is_refused() {
    let node = with_container(keeping(Latest)).await;
    node.on("other").create_container_with(keeping(Latest)).await.unwrap();
    let other = node.on("other").watch_changes(Default::default()).await.unwrap().cursor;
    for cursor in [other, node.watch_all().await.cursor] {
        refused(node.watch_changes(after(&cursor)).await.map(drop), Code::InvalidArgument, "FOREIGN_CURSOR");
    }
    refused(node.watch_changes(after("x")).await.map(drop), Code::InvalidArgument, "INVALID_CURSOR");
    refused(node.watch_changes(oldest(Off)).await.map(drop), Code::InvalidArgument, "INVALID_CHANGE_FEED");
}

#[tokio::test]
async fn all_versions_and_key_only_events_are_refused_together() {
    let node = Node::start().await;
    let key_only = |feed| CreateContainerRequest { key_only_events: true, ..keeping(feed) };
    refused(node.create_container_with(key_only(AllVersions)).await, Code::InvalidArgument, "INVALID_CHANGE_FEED");
    assert_eq!(node.create_container_with(key_only(Latest)).await.unwrap().change_feed(), Latest);
    refused(node.set_change_feed(AllVersions).await, Code::InvalidArgument, "INVALID_CHANGE_FEED");

    let other = node.on("other");
    other.create_container_with(keeping(AllVersions)).await.unwrap();
    let update = UpdateContainerRequest { container: other.name(), key_only_events: Some(true), ..Default::default() };
    refused(node.admin().update_container(update).await, Code::InvalidArgument, "INVALID_CHANGE_FEED");
}

#[tokio::test]
async fn a_watch_waits_for_its_request_units() {
    let node = with_container(keeping(Latest)).await;
    node.load((0..1000).map(|number| version(&number.to_string(), 1))).await;
    let update =
        UpdateContainerRequest { container: node.name(), request_units_per_second: Some(400), ..Default::default() };
    node.admin().update_container(update).await.unwrap();
    let mut watch = node.watch_changes(oldest(Latest)).await.unwrap();
    let start = node.clock.now();
    let ticking = async {
        loop {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            node.advance(100);
        }
    };
    tokio::select! {
        () = ticking => {}
        changes = watch.take(1000) => assert_eq!(changes.len(), 1000),
    }
    assert!(node.clock.now().duration_since(start).unwrap().as_millis() >= 1400);
}
