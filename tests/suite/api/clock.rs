//! A wall clock that steps forward, or is far ahead at a start.

use std::time::Duration;

use tonic::Code;

use super::*;

const MINUTE: u64 = 60_000;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// A server whose wall clock stepped forward by a day one minute ago. It then took writes of items
/// that live for ten minutes, by their own `ttl` and by the default, and of one that lives for two.
async fn on_probation() -> Node {
    let node = Node::with_default(Some(600)).await;
    node.create(item("before", None)).await.unwrap();
    node.clock.set_wall(node.clock.now() + DAY);
    node.advance(MINUTE);
    node.load([item("inherits", None), item("own", Some(600)), item("short", Some(120))]).await;
    node
}

async fn live(node: &Node) -> Vec<String> {
    let mut ids: Vec<_> = node.list().await.into_iter().map(|item| item.id).collect();
    ids.sort();
    ids
}

#[tokio::test]
async fn exact_a_write_during_probation_lives_its_ttl_when_the_step_holds() {
    let node = on_probation().await;
    node.advance(2 * MINUTE - 1);
    assert_eq!(live(&node).await, ["before", "inherits", "own", "short"]);
    node.advance(1);
    assert_eq!(live(&node).await, ["before", "inherits", "own"]);
    node.advance(8 * MINUTE - 1);
    assert_eq!(live(&node).await, ["inherits", "own"]);
    node.advance(1);
    assert_eq!(node.log().await.len(), 4);
}

#[tokio::test]
async fn exact_a_write_during_probation_lives_its_ttl_when_the_step_is_undone() {
    let node = on_probation().await;
    node.clock.set_wall(node.clock.now() - DAY);
    node.advance(1000);
    let deadline = Node::START_MILLIS + 11 * MINUTE as i64;
    for id in ["inherits", "own"] {
        let is_right = async || (millis(node.get(id).await.unwrap().expire_time) == deadline).then_some(());
        eventually("the deadline to be put right", is_right).await;
    }
    node.advance(10 * MINUTE - 1001);
    assert_eq!(live(&node).await, ["inherits", "own"]);
    node.advance(1);
    assert_eq!(node.log().await.len(), 4);
}

#[tokio::test]
async fn exact_a_write_during_probation_lives_its_ttl_across_a_restart() {
    let node = on_probation().await.restart().await;
    node.advance(2 * MINUTE - 1);
    node.get("short").await.unwrap();
    node.advance(8 * MINUTE);
    assert_eq!(live(&node).await, ["inherits", "own"]);
}

#[tokio::test]
async fn a_start_long_after_the_last_commit_is_refused_and_expires_nothing() {
    let node = Node::with_default(Some(600)).await;
    node.create(item("a", None)).await.unwrap();
    let (stopped, right) = (node.stop().await, Node::start_time());

    stopped.clock.set_wall(right + 30 * DAY + Duration::from_secs(1));
    let Err(refusal) = lapsedb::Server::start(stopped.config.clone()).await else { panic!("it started") };
    assert_eq!(refusal.reason(), "CLOCK_AHEAD");
    for part in ["2027-01-15T08:00:00Z", "2027-02-14T08:00:01Z", "--accept-clock"] {
        assert!(refusal.to_string().contains(part), "{refusal}");
    }

    stopped.clock.set_wall(right);
    let node = stopped.start().await;
    node.get("a").await.unwrap();
}

#[tokio::test]
async fn a_late_start_is_allowed_within_thirty_days_or_when_the_clock_is_accepted() {
    for (downtime, accept_clock) in [(30 * DAY, false), (400 * DAY, true)] {
        let node = Node::start_with(|config| config.accept_clock = accept_clock).await;
        node.create_container(Some(600)).await;
        node.create(item("a", None)).await.unwrap();
        let node = node.restart_after(|clock| clock.advance(downtime)).await;
        refused(node.get("a").await, Code::NotFound, "ITEM_NOT_FOUND");
    }
}

#[tokio::test]
async fn a_server_that_ran_idle_for_months_starts_again() {
    let node = Node::with_default(None).await;
    node.create(item("a", None)).await.unwrap();
    node.clock.advance(90 * DAY);
    node.restart().await.get("a").await.unwrap();
}
