//! Subscriptions and their workers.

use std::collections::BTreeSet;

use lapsedb::proto::*;
use tonic::Code;

use super::{worker::*, *};

/// Each delivery's sequence and attempt.
fn attempts(deliveries: &[Delivery]) -> Vec<(u64, i32)> {
    deliveries.iter().map(|delivery| (delivery.expiration.as_ref().unwrap().sequence, delivery.attempt)).collect()
}

async fn expire(node: &Node, count: u32) {
    node.load((0..count).map(|id| item(id, None))).await;
    node.advance(1000);
    node.purged().await;
}

/// A subscription with a backlog, in a container that retains events for a minute.
async fn backlog(count: u32) -> (Node, Worker) {
    let node = Node::start().await;
    let request =
        CreateContainerRequest { default_time_to_live: Some(1), event_retention: seconds(60), ..Default::default() };
    node.create_container_with(request).await.unwrap();
    let worker = Worker::subscribe(&node, "s", Default::default()).await.unwrap();
    expire(&node, count).await;
    (node, worker)
}

#[tokio::test]
async fn an_unacknowledged_event_returns_after_its_lease_and_an_acknowledged_one_never() {
    let (node, worker) = backlog(3).await;
    let first = worker.pull_with(Default::default()).await.unwrap();
    assert_eq!((attempts(&first.deliveries), first.request_charge), (vec![(1, 1), (2, 1), (3, 1)], 3.0));
    assert_eq!(first.deliveries[0].expiration.as_ref(), node.log().await.first());
    for _ in 0..2 {
        assert_eq!(worker.acknowledge(ack_ids(&first.deliveries[1..2])).await.unwrap(), 1.0);
    }

    let node = node.restart().await;
    let worker = Worker { client: Client::clone(&node), ..worker };
    node.advance(29_999);
    assert_eq!(worker.pull(10).await, []);
    node.advance(1);
    assert_eq!(attempts(&worker.pull(10).await), [(1, 2), (3, 2)]);

    // The first worker's late answer still counts.
    worker.acknowledge(ack_ids(&first.deliveries)).await.unwrap();
    node.advance(3_600_000);
    assert_eq!((worker.pull(10).await, worker.describe().await.backlog_count), (Vec::new(), Some(0)));
}

#[tokio::test]
async fn a_lease_is_extended_or_handed_back_only_by_its_holder() {
    let (node, worker) = backlog(2).await;
    let first =
        worker.pull_with(PullExpirationsRequest { lease: seconds(5), ..Default::default() }).await.unwrap().deliveries;
    assert!(worker.modify(&first[..1], 100).await.is_empty() && worker.modify(&first[1..], 0).await.is_empty());
    let second = worker.pull(10).await;
    assert_eq!(attempts(&second), [(2, 2)]);
    assert_eq!(worker.modify(&first[1..], 0).await, ack_ids(&first[1..]));
    worker.acknowledge(ack_ids(&second)).await.unwrap();

    node.advance(99_999);
    assert_eq!(worker.pull(10).await, []);
    node.advance(1);
    assert_eq!(attempts(&worker.pull(10).await), [(1, 2)]);
}

#[tokio::test]
async fn an_event_that_always_fails_backs_off_and_blocks_no_other() {
    let (node, worker) = backlog(1).await;
    let mut poison = worker.pull(1).await;
    for (attempt, backoff) in (2..).zip([0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 600, 600]) {
        worker.modify(&poison, 0).await;
        if backoff > 0 {
            node.create(item("other", None)).await.unwrap();
            node.advance(backoff * 1000 - 1);
            let others = worker.pull(10).await;
            assert!(attempts(&others).iter().all(|(sequence, attempt)| *sequence > 1 && *attempt == 1));
            if !others.is_empty() {
                worker.acknowledge(ack_ids(&others)).await.unwrap();
            } else {
                node.delete("other").await.unwrap();
            }
            node.advance(1);
        }
        poison = worker.pull(1).await;
        assert_eq!(attempts(&poison), [(1, attempt)]);
    }
    assert_eq!((worker.describe().await.backlog_count, node.stats().await.expiration_count), (Some(1), Some(12)));
}

#[tokio::test]
async fn a_long_poll_ends_with_an_event_a_returned_lease_or_its_wait() {
    let (node, worker) = backlog(0).await;
    node.create(item("a", None)).await.unwrap();
    let waiting = worker.wait();
    node.advance(1000);
    let first = waiting.await.unwrap().unwrap().deliveries;

    let waiting = worker.wait();
    worker.modify(&first, 0).await;
    assert_eq!(attempts(&waiting.await.unwrap().unwrap().deliveries), [(1, 2)]);

    let waiting = worker.wait();
    node.advance(30_000);
    let third = waiting.await.unwrap().unwrap().deliveries;
    worker.acknowledge(ack_ids(&third)).await.unwrap();

    let waiting = worker.wait();
    eventually("the wait to run out", async || {
        node.advance(50_000);
        waiting.is_finished().then_some(())
    })
    .await;
    assert_eq!(waiting.await.unwrap().unwrap().deliveries, []);

    let waiting = worker.wait();
    worker.delete(false).await.unwrap();
    refused(waiting.await.unwrap(), Code::NotFound, "SUBSCRIPTION_NOT_FOUND");
}

#[tokio::test(flavor = "multi_thread")]
async fn three_workers_finish_every_event_though_one_dies_holding_leases() {
    const EVENTS: u32 = 2000;
    let (node, worker) = backlog(EVENTS).await;
    let work = |rounds: usize| {
        let worker = Worker { client: Client::new(&node.server.endpoint()), ..worker.clone() };
        tokio::spawn(async move {
            let mut finished = Vec::new();
            for round in 1.. {
                let deliveries = worker.pull(37).await;
                if deliveries.is_empty() || round == rounds {
                    return (finished, attempts(&deliveries));
                }
                worker.acknowledge(ack_ids(&deliveries)).await.unwrap();
                finished.extend(attempts(&deliveries));
            }
            unreachable!()
        })
    };
    let (mut finished, held) = work(3).await.unwrap();
    for _ in 0..2 {
        let (first, second) = tokio::try_join!(work(0), work(0)).unwrap();
        finished.extend(first.0.into_iter().chain(second.0));
        node.advance(30_000);
    }
    finished.sort_unstable();
    let expected =
        (1..=u64::from(EVENTS)).map(|sequence| (sequence, if held.contains(&(sequence, 1)) { 2 } else { 1 }));
    assert_eq!((finished, held.len()), (expected.collect(), 37));
    assert_eq!(worker.describe().await.backlog_count, Some(0));
}

#[tokio::test]
async fn each_subscription_gets_every_event_from_where_it_starts() {
    let (node, _) = backlog(2).await;
    let from_now = Worker::subscribe(&node, "now", Default::default()).await.unwrap();
    let from_oldest =
        Worker::subscribe(&node, "all", CreateSubscriptionRequest { from_oldest: true, ..Default::default() })
            .await
            .unwrap();
    refused(Worker::subscribe(&node, "all", Default::default()).await, Code::AlreadyExists, "SUBSCRIPTION_EXISTS");
    expire(&node, 1).await;

    let pulled = from_now.pull(10).await;
    assert_eq!(
        (attempts(&pulled), attempts(&from_oldest.pull(10).await)),
        (vec![(3, 1)], vec![(1, 1), (2, 1), (3, 1)])
    );
    refused(from_oldest.acknowledge(ack_ids(&pulled)).await, Code::InvalidArgument, "FOREIGN_ACK_ID");
    let listed = node
        .admin()
        .list_subscriptions(ListSubscriptionsRequest { container: node.name() })
        .await
        .unwrap()
        .into_inner();
    let listed: Vec<_> = listed
        .subscriptions
        .iter()
        .map(|each| (&*each.name, each.backlog_count.unwrap(), each.delivered_count.unwrap()))
        .collect();
    assert_eq!(listed, [("all", 3, 3), ("now", 1, 1), ("s", 3, 0)]);
}

/// How many events storage holds, as a backup counts them.
async fn stored_events(client: &Client) -> i64 {
    client
        .admin()
        .backup(BackupRequest::default())
        .await
        .unwrap()
        .into_inner()
        .message()
        .await
        .unwrap()
        .unwrap()
        .total_record_count
}

#[tokio::test]
async fn unacknowledged_events_and_only_those_outlive_retention() {
    let (node, worker) = backlog(10).await;
    let pulled = worker.pull(8).await;
    worker.acknowledge(ack_ids(&pulled[1..])).await.unwrap();
    node.advance(1_000_000);
    eventually("events to be deleted", async || (stored_events(&node).await == 3).then_some(())).await;
    assert_eq!(node.log().await, []);
    let described = worker.describe().await;
    assert_eq!((described.backlog_count, described.oldest_event_age), (Some(3), seconds(1000)));

    let late = worker.pull(10).await;
    assert_eq!((attempts(&late), &late[0].expiration), (vec![(1, 2), (9, 1), (10, 1)], &pulled[0].expiration));
    worker.acknowledge(ack_ids(&late)).await.unwrap();
    assert_eq!((stored_events(&node).await, worker.describe().await.oldest_event_age), (0, None));
}

#[tokio::test]
async fn max_backlog_age_drops_and_counts() {
    let (node, _) = backlog(0).await;
    let worker = Worker::subscribe(
        &node,
        "aging",
        CreateSubscriptionRequest { max_backlog_age: seconds(100), ..Default::default() },
    )
    .await
    .unwrap();
    expire(&node, 3).await;
    worker.pull(1).await;
    node.advance(49_000);
    expire(&node, 1).await;
    node.advance(51_000);

    eventually("the drop", async || (worker.describe().await.dropped_count == Some(3)).then_some(())).await;
    let pulled = worker.pull_with(Default::default()).await.unwrap();
    assert_eq!((attempts(&pulled.deliveries), pulled.dropped_count), (vec![(4, 1)], 3));
}

#[tokio::test]
async fn a_drop_waits_a_second_for_others_unless_a_pull_would_show_the_event() {
    let (node, _) = backlog(0).await;
    let request = CreateSubscriptionRequest { max_backlog_age: seconds(100), ..Default::default() };
    let worker = Worker::subscribe(&node, "aging", request).await.unwrap();
    expire(&node, 1).await;
    expire(&node, 1).await;
    // The first goes without a wait, since the subscription is a second older than it.
    for millis in [99_000, 1000] {
        node.advance(millis);
        node.upsert(item("turn", Some(-1))).await.unwrap();
        assert_eq!(worker.describe().await.dropped_count, Some(1));
    }
    let pulled = worker.pull_with(Default::default()).await.unwrap();
    assert_eq!((pulled.deliveries, pulled.dropped_count), (vec![], 2));
}

#[tokio::test]
async fn a_backlog_is_deleted_only_by_force() {
    let (node, worker) = backlog(5).await;
    let pulled = worker.pull(2).await;
    assert_eq!(
        metadata(
            &refused(worker.delete(false).await, Code::FailedPrecondition, "SUBSCRIPTION_NOT_EMPTY"),
            "backlog_count"
        ),
        "5"
    );
    refused(node.delete_container(false).await, Code::FailedPrecondition, "CONTAINER_NOT_EMPTY");
    node.advance(100_000);
    worker.delete(true).await.unwrap();
    eventually("events to be deleted", async || (stored_events(&node).await == 0).then_some(())).await;

    let again = Worker::subscribe(&node, "s", Default::default()).await.unwrap();
    refused(again.acknowledge(ack_ids(&pulled)).await, Code::InvalidArgument, "FOREIGN_ACK_ID");
    node.delete_container(false).await.unwrap();
}

#[tokio::test]
async fn a_pull_is_cut_by_bytes_and_bad_requests_are_refused() {
    let (node, worker) = backlog(0).await;
    node.load((0..3).map(|id| sized(id, 2 << 20))).await;
    node.advance(1000);
    let mut sequences = BTreeSet::new();
    for _ in 0..3 {
        let pulled = worker.pull(10).await;
        assert!(pulled.len() == 1 && sequences.insert(attempts(&pulled)[0]));
    }
    for ids in [Vec::new(), vec!["nonsense".into()], vec![String::new(); 1001]] {
        refused(worker.acknowledge(ids).await, Code::InvalidArgument, "INVALID_ACK_ID");
    }
    for (lease, wait) in [(0, 0), (43_201, 0), (1, -1), (1, 301)] {
        let request = PullExpirationsRequest { lease: seconds(lease), wait: seconds(wait), ..Default::default() };
        refused(worker.pull_with(request).await, Code::InvalidArgument, "INVALID_DURATION");
    }
    for number in 1..100 {
        Worker::subscribe(&node, &number.to_string(), Default::default()).await.unwrap();
    }
    refused(
        Worker::subscribe(&node, "more", Default::default()).await,
        Code::FailedPrecondition,
        "TOO_MANY_SUBSCRIPTIONS",
    );
}
