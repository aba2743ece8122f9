//! The TTL rules, and changes of the default.

use std::time::Duration;

use lapsedb::proto::*;
use tonic::Code;

use crate::support::*;

const CENTURY: u64 = 100 * 365 * 24 * 60 * 60 * 1000;
const ITEMS: [(&str, Option<i32>); 3] = [("none", None), ("never", Some(-1)), ("own", Some(20))];

/// Moves time on from `elapsed`, and checks each of `ITEMS` just before and at each deadline.
async fn expect_deadlines(node: &Node, client: &Client, mut elapsed: u64, deadlines: [Option<u64>; 3]) {
    let mut moments: Vec<u64> = deadlines.iter().flatten().flat_map(|deadline| [deadline - 1, *deadline]).collect();
    moments.retain(|moment| *moment >= elapsed);
    moments.sort_unstable();
    let start = millis(client.stats().await.read_time) - elapsed as i64;
    for moment in moments.into_iter().chain([100_000]) {
        node.advance(moment - std::mem::replace(&mut elapsed, moment));
        for ((id, _), deadline) in ITEMS.into_iter().zip(deadlines) {
            match client.get(id).await {
                found if deadline.is_some_and(|deadline| deadline <= moment) => {
                    drop(refused(found, Code::NotFound, "ITEM_NOT_FOUND"))
                }
                found => {
                    let shown = found.unwrap().expire_time.map(|time| (millis(Some(time)) - start) as u64);
                    assert_eq!(shown, deadline, "{id} in {} at {moment}", client.container);
                }
            }
        }
    }
    let logged = client.log().await.into_iter().map(|event| event.item.unwrap());
    let mut logged: Vec<_> = logged.map(|item| (item.id, (millis(item.expire_time) - start) as u64)).collect();
    logged.sort();
    let expected = ITEMS.into_iter().zip(deadlines).filter_map(|((id, _), deadline)| Some((id.to_owned(), deadline?)));
    assert_eq!(logged, expected.collect::<Vec<_>>(), "{}", client.container);
}

async fn filled(node: &Node, name: &str, default: Option<i32>) -> Client {
    let client = node.on(name);
    client.create_container(default).await;
    client.load(ITEMS.map(|(id, ttl)| item(id, ttl))).await;
    client
}

/// The rule table's row for a default, in milliseconds from the write.
fn row(default: Option<i32>) -> [Option<u64>; 3] {
    match default {
        None => [None, None, None],
        Some(-1) => [None, None, Some(20_000)],
        Some(seconds) => [Some(seconds as u64 * 1000), None, Some(20_000)],
    }
}

#[tokio::test]
async fn all_nine_cells_hold_just_before_and_at_the_deadline() {
    let node = Node::start().await;
    for (name, default, lasting) in [("off", None, 3), ("on", Some(-1), 2), ("ten", Some(10), 1)] {
        let client = filled(&node, name, default).await;
        expect_deadlines(&node, &client, 0, row(default)).await;
        node.advance(CENTURY);
        assert_eq!(client.list().await.len(), lasting);
    }
}

#[tokio::test]
async fn every_change_applies_to_existing_items_from_their_own_last_write() {
    let node = Node::start().await;
    let defaults = [None, Some(-1), Some(10), Some(30)];
    for (from, to) in defaults.into_iter().flat_map(|from| defaults.map(|to| (from, to))) {
        let client = filled(&node, &format!("{from:?} to {to:?}"), from).await;
        node.advance(5000);
        assert_eq!(client.set_default(to, false).await.unwrap().default_time_to_live, to);
        expect_deadlines(&node, &client, 5000, row(to)).await;
    }
}

#[tokio::test]
async fn a_change_that_would_expire_items_needs_force_and_is_their_deadline() {
    let node = Node::start().await;
    for (from, to, count, deadlines) in [
        (None, Some(10), 2, [Some(25_000), None, Some(25_000)]),
        (None, Some(-1), 1, [None, None, Some(25_000)]),
        (Some(-1), Some(25), 1, [Some(25_000), None, Some(20_000)]),
        (Some(99), Some(1), 1, [Some(25_000), None, Some(20_000)]),
    ] {
        let client = filled(&node, &format!("{from:?} to {to:?}"), from).await;
        node.advance(25_000);
        let status = refused(client.set_default(to, false).await, Code::FailedPrecondition, "WOULD_EXPIRE_ITEMS");
        assert_eq!(metadata(&status, "expiring_item_count"), count.to_string());

        let preview = SetDefaultTimeToLiveRequest {
            container: client.name(),
            seconds: to.unwrap(),
            validate_only: true,
            ..Default::default()
        };
        let preview = client.admin().set_default_time_to_live(preview).await.unwrap().into_inner();
        assert_eq!((preview.expiring_item_count, preview.container.unwrap().default_time_to_live), (Some(count), to));
        assert_eq!(client.stats().await.container.unwrap().default_time_to_live, from);

        client.set_default(to, true).await.unwrap();
        expect_deadlines(&node, &client, 25_000, deadlines).await;
    }
}

#[tokio::test]
async fn each_bad_ttl_is_refused_even_while_ttl_is_off() {
    let node = Node::with_default(None).await;
    for ttl in ["0", "-2", "null", "\"60\"", "1.5", "2147483648", "1e400", "true"] {
        let status =
            refused(node.create(format!(r#"{{"id":"a","ttl":{ttl}}}"#)).await, Code::InvalidArgument, "INVALID_TTL");
        assert!(status.message().contains("seconds from 1 to 2147483647"));
    }
    for seconds in [0, -2, i32::MIN] {
        refused(node.set_default(Some(seconds), true).await, Code::InvalidArgument, "INVALID_TTL");
        refused(node.touch("a", Some(seconds)).await, Code::InvalidArgument, "INVALID_TTL");
        let request = CreateContainerRequest { default_time_to_live: Some(seconds), ..Default::default() };
        refused(node.on("other").create_container_with(request).await, Code::InvalidArgument, "INVALID_TTL");
    }
    assert_eq!(node.list().await, []);
}

#[tokio::test]
async fn a_whole_number_is_a_ttl_however_it_is_spelt() {
    let node = Node::with_default(Some(-1)).await;
    for ttl in ["60", "60.0", "6e1"] {
        let written = node.upsert(format!(r#"{{"id":"a","ttl":{ttl}}}"#)).await.unwrap();
        assert_eq!(millis(written.expire_time), Node::START_MILLIS + 60_000);
        assert!(written.json.starts_with(&format!(r#"{{"id":"a","ttl":{ttl},"#)));
    }
}

#[tokio::test]
async fn the_largest_ttl_survives_a_restart() {
    let node = Node::with_default(Some(i32::MAX)).await;
    node.load([item("inherits", None), item("own", Some(i32::MAX))]).await;
    let node = node.restart().await;
    assert_eq!(node.stats().await.container.unwrap().default_time_to_live, Some(i32::MAX));
    node.advance(i32::MAX as u64 * 1000 - 1);
    assert_eq!(node.list().await.len(), 2);
    node.advance(1);
    assert_eq!((node.list().await.len(), node.log().await.len()), (0, 2));
}

#[tokio::test]
async fn writes_restart_the_countdown_and_reads_do_not() {
    let node = Node::with_default(Some(10)).await;
    node.load(["read", "upserted", "touched"].map(|id| item(id, None))).await;
    node.advance(9000);
    assert!(!node.get("read").await.unwrap().json.contains("ttl"));
    node.upsert(item("upserted", None)).await.unwrap();
    node.touch("touched", None).await.unwrap();
    node.advance(9999);
    assert_eq!((node.list().await.len(), node.log().await.len()), (2, 1));
    node.advance(1);
    assert_eq!((node.list().await.len(), node.log().await.len()), (0, 3));
}

#[tokio::test]
async fn downtime_counts() {
    let node = Node::with_default(Some(10)).await;
    node.create(item("a", None)).await.unwrap();
    let node = node.restart_after(|clock| clock.advance(Duration::from_secs(3600))).await;
    let event = node.watch_all().await.take(1).await.remove(0);
    assert_eq!(millis(event.item.unwrap().expire_time), Node::START_MILLIS + 10_000);
    assert_eq!(millis(event.record_time), Node::START_MILLIS + 3_600_000);
}

#[tokio::test]
async fn a_glitch_of_the_clock_wipes_nothing() {
    let node = Node::with_default(Some(3600)).await;
    node.create(item("a", None)).await.unwrap();
    let year = Duration::from_secs(365 * 24 * 3600);
    node.clock.set_wall(node.clock.now() + year);
    node.advance(299_000);
    node.clock.set_wall(node.clock.now() - year);
    node.advance(2000);
    node.get("a").await.unwrap();

    node.clock.set_wall(node.clock.now() + year);
    node.advance(300_000);
    refused(node.get("a").await, Code::NotFound, "ITEM_NOT_FOUND");
}

#[tokio::test]
async fn a_forecast_counts_each_period_under_either_setting() {
    let node = Node::with_default(Some(100)).await;
    node.load([item("old", None), item("own", Some(70)), item("never", Some(-1))]).await;
    node.advance(50_000);
    node.create(item("new", None)).await.unwrap();
    for (default_time_to_live, immediate, counts) in
        [(None, 0, [1, 1, 0, 1]), (Some(30), 1, [1, 1, 0, 0]), (Some(-1), 0, [1, 0, 0, 0])]
    {
        let request = ForecastExpirationsRequest {
            container: node.name(),
            default_time_to_live,
            horizon: seconds(100),
            bucket_count: 4,
        };
        let forecast = node.admin().forecast_expirations(request).await.unwrap().into_inner();
        assert_eq!((forecast.immediate_count, &forecast.bucket_counts[..]), (Some(immediate), &counts[..]));
        assert_eq!((forecast.bucket_width, forecast.truncate_time), (seconds(25), None));
    }
}

/// All items are in one shard of 64, where a limit that the shards shared would show first.
#[tokio::test]
async fn a_forecast_counts_every_item_of_long_indexes() {
    let layout = CreateContainerRequest { expire_at_path: "/at".into(), ..super::sharded(64, 100) };
    let node = super::with_container(CreateContainerRequest { partition_key_path: "/key".into(), ..layout }).await;
    for round in 0..3 {
        node.load((0..1100).map(|number| item(format!("{round}-{number}"), None))).await;
        node.advance(20_000);
    }
    node.load((0..2000).map(|number| item(number, Some(1 + number / 20)))).await;

    // An absolute deadline, even one beyond the horizon, makes the shard read each entry.
    for is_capped in [false, true] {
        if is_capped {
            node.create(r#"{"id":"capped","ttl":-1,"at":"2100-01-01T00:00:00Z"}"#).await.unwrap();
        }
        for (default_time_to_live, immediate, counts) in
            [(None, 0, [400, 1500, 1500, 1500]), (Some(40), 2200, [1500, 400, 400, 400]), (Some(-1), 0, [400; 4])]
        {
            let request = ForecastExpirationsRequest {
                container: node.name(),
                default_time_to_live,
                horizon: seconds(80),
                bucket_count: 4,
            };
            let forecast = node.admin().forecast_expirations(request).await.unwrap().into_inner();
            assert_eq!((forecast.immediate_count, &forecast.bucket_counts[..]), (Some(immediate), &counts[..]));
            assert_eq!(forecast.truncate_time, None);
        }
    }
}
