//! Webhooks.

use std::collections::HashSet;

use lapsedb::proto::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tonic::Code;

use super::{worker::*, *};

const OTHER_SECRET: &str = "whsec_YW5vdGhlciBzZWNyZXQgZm9yIHRoZSB0ZXN0cw==";

async fn allowing(hosts: &[&str], container: CreateContainerRequest) -> Node {
    let node = Node::start_with(|config| {
        config.push_allow = hosts.iter().map(ToString::to_string).collect();
        config.http_listen = "127.0.0.1:0".parse().ok();
    })
    .await;
    node.create_container_with(container).await.unwrap();
    node
}

fn to(endpoint: &str) -> CreateSubscriptionRequest {
    CreateSubscriptionRequest { push_endpoint: endpoint.into(), push_secret: SECRET.into(), ..Default::default() }
}

async fn pushing(max_attempts: Option<i32>) -> (Node, Worker, Receiver) {
    let (node, receiver) = (allowing(&["127.0.0.1", "localhost"], sharded(1, 1)).await, Receiver::start().await);
    let worker = Worker::subscribe(&node, "s", CreateSubscriptionRequest { max_attempts, ..to(&receiver.url()) }).await;
    (node, worker.unwrap(), receiver)
}

async fn expire(node: &Node, ids: std::ops::Range<usize>) {
    node.load(ids.map(|id| item(id, None))).await;
    node.advance(1000);
}

async fn drained(worker: &Worker) {
    eventually("an empty backlog", async || (worker.describe().await.backlog_count() == 0).then_some(())).await;
}

/// Waits for the only expiration in the backlog, or the only dead letter, to have this reason.
async fn failed(worker: &Worker, dead: bool, reason: &str) -> HeldExpiration {
    eventually(reason, async || worker.peek(dead).await.pop().filter(|held| held.reason.contains(reason))).await
}

fn now(node: &Node) -> i64 {
    millis(Some(node.clock.now().into()))
}

#[tokio::test]
async fn an_expiration_is_posted_signed_and_with_its_digits_and_a_2xx_acknowledges_it() {
    let (node, mut receiver) = (allowing(&["localhost"], partitioned("/k")).await, Receiver::start().await);
    let endpoint = format!("http://localhost:{}/a?b=c", receiver.address.port());
    let worker = Worker::subscribe(&node, "s\"", to(&endpoint)).await.unwrap();
    let created = node.create(r#"{"z":9007199254740993,"id":"a\"é","k":7,"f":1.0E2,"ttl":1}"#).await.unwrap();
    node.advance(1250);

    let post = receiver.next().await;
    assert_eq!(
        (&*post.line, &post.headers["content-type"]),
        ("POST /a?b=c HTTP/1.1", &"application/json".parse().unwrap())
    );
    assert!(post.is_signed_with(SECRET) && !post.is_signed_with(OTHER_SECRET));
    assert!(post.body.contains(&created.json), "{}", post.body);
    let data = json!({
        "container": "c", "subscription": "s\"", "attempt": 1, "shard": 0, "sequence": 1,
        "cursor": node.log().await[0].cursor, "record_time": "2027-01-15T08:00:02Z",
        "id": "a\"é", "partition_key": 7, "etag": created.etag, "update_time": "2027-01-15T08:00:00.750Z",
        "expire_time": "2027-01-15T08:00:01.750Z", "item": created.json.parse::<serde_json::Value>().unwrap(),
    });
    let expected = json!({"type": "item.expired", "timestamp": "2027-01-15T08:00:02Z", "data": data});
    assert_eq!(post.body.parse::<serde_json::Value>().unwrap(), expected);
    assert_eq!(worker.describe().await.backlog_count(), 1);
    post.answer("202 Accepted");
    drained(&worker).await;
}

#[tokio::test]
async fn a_key_only_expiration_has_a_null_item_and_a_filter_applies() {
    let node = allowing(&["127.0.0.1"], CreateContainerRequest { key_only_events: true, ..sharded(1, 1) }).await;
    let mut receiver = Receiver::start().await;
    let request = CreateSubscriptionRequest { filter: "c.id = '7'".into(), ..to(&receiver.url()) };
    let worker = Worker::subscribe(&node, "s", request).await.unwrap();
    expire(&node, 0..10).await;
    let post = receiver.next().await;
    assert_eq!((&post.data()["id"], post.data().get("item")), (&json!("7"), Some(&json!(null))));
    post.accept();
    drained(&worker).await;
    assert!(receiver.is_quiet());
}

#[tokio::test]
async fn a_failure_backs_off_under_one_id_until_it_is_a_dead_letter_and_no_reply_is_kept() {
    let (node, worker, mut receiver) = pushing(Some(4)).await;
    let elsewhere = Receiver::start().await;
    expire(&node, 0..1).await;
    let id = receiver.next().await.answer_with("HTTP/1.1 500 PRIVATE\r\ncontent-length: 7\r\n\r\nPRIVATE".into());
    assert_eq!(receiver.next().await.answer(&format!("307 PRIVATE\r\nlocation: {}", elsewhere.url())), id);
    assert_eq!(millis(failed(&worker, false, "redirect").await.return_time), now(&node) + 1000);

    node.advance(1000);
    assert_eq!(receiver.next().await.answer("429 PRIVATE\r\nretry-after: 90"), id);
    assert_eq!(millis(failed(&worker, false, "refused").await.return_time), now(&node) + 90_000);

    node.advance(90_000);
    assert_eq!(receiver.next().await.answer_with("PRIVATE\r\n\r\n".into()), id);
    let dead = failed(&worker, true, "HTTP").await;
    assert!(dead.attempt_count == 4 && !dead.reason.contains("PRIVATE") && elsewhere.is_quiet());

    worker.redrive(Default::default()).await.unwrap();
    assert_eq!(receiver.next().await.accept(), id);
    drained(&worker).await;
    let (_, metrics) = fetch(node.server.http_address().unwrap(), "GET /metrics", "").await;
    for line in [
        r#"lapsedb_pushes_total{container="c",subscription="s",outcome="failed"} 4"#,
        r#"lapsedb_pushes_total{container="c",subscription="s",outcome="accepted"} 1"#,
        "lapsedb_push_seconds_count 5",
    ] {
        assert!(metrics.contains(line), "{line}");
    }
}

#[tokio::test]
async fn an_endpoint_that_is_down_uses_up_few_attempts_and_gets_the_rest_after_the_pause() {
    let (node, worker, mut receiver) = pushing(Some(1)).await;
    expire(&node, 0..100).await;
    let mut failed_count = 0;
    eventually("the pause", async || {
        while !receiver.is_quiet() {
            receiver.next().await.answer("503 Busy");
            failed_count += 1;
        }
        let subscription = worker.describe().await;
        let is_paused = subscription.delivered_count() == 0 && subscription.dead_letter_count() == failed_count;
        (failed_count >= 8 && is_paused).then_some(())
    })
    .await;

    node.advance(2000);
    for _ in failed_count..100 {
        receiver.next().await.accept();
    }
    drained(&worker).await;
    assert!(failed_count < 16 && worker.describe().await.dead_letter_count() == failed_count, "{failed_count}");
}

#[tokio::test]
async fn the_time_and_the_bytes_of_a_reply_are_bounded() {
    let (node, worker, mut receiver) = pushing(Some(1)).await;
    expire(&node, 0..1).await;
    let _unanswered = receiver.next().await;
    node.advance(15_000);
    failed(&worker, true, "in time").await;

    worker.redrive(Default::default()).await.unwrap();
    receiver.next().await.answer(&format!("200 OK\r\nlong: {}", "x".repeat(1 << 20)));
    failed(&worker, true, "HTTP").await;

    // Neither body ever ends.
    for sent in [0, 1 << 20] {
        expire(&node, 1..2).await;
        let reply = format!("HTTP/1.1 200 OK\r\ncontent-length: 999999999\r\n\r\n{}", "x".repeat(sent));
        receiver.next().await.answer_with(reply);
        drained(&worker).await;
    }
    assert_eq!(worker.describe().await.dead_letter_count(), 1);
}

#[tokio::test]
async fn ids_differ_between_shards_subscriptions_containers_recreations_and_seeks() {
    let (node, mut receiver) = (allowing(&["127.0.0.1"], sharded(4, 1)).await, Receiver::start().await);
    let (other, request, mut ids) = (node.on("other"), to(&receiver.url()), HashSet::new());
    let mut receive = async |count| {
        for _ in 0..count {
            assert!(ids.insert(receiver.next().await.accept()));
        }
    };
    for _ in 0..2 {
        other.create_container_with(sharded(4, 1)).await.unwrap();
        let mut workers = Vec::new();
        for (client, name) in [(&*node, "s"), (&*node, "t"), (&other, "s")] {
            workers.push(Worker::subscribe(client, name, request.clone()).await.unwrap());
        }
        other.load((0..20).map(|id| item(id, None))).await;
        let time = Some(node.clock.now().into());
        expire(&node, 0..20).await;
        receive(60).await;
        drained(&workers[2]).await;
        workers[2].seek(SeekSubscriptionRequest { time, ..Default::default() }).await.unwrap();
        receive(20).await;
        for worker in workers {
            worker.delete(true).await.unwrap();
        }
        other.delete_container(true).await.unwrap();
    }
}

#[tokio::test]
async fn endpoints_that_hang_hold_a_few_posts_each_and_delay_no_other() {
    let (node, worker, mut quick) = pushing(None).await;
    let mut hanging = Receiver::start().await;
    for name in 0..20 {
        Worker::subscribe(&node, &name.to_string(), to(&hanging.url())).await.unwrap();
    }
    expire(&node, 0..500).await;
    let mut held = Vec::new();
    while held.len() < 20 * 8 {
        held.push(hanging.next().await);
    }
    for _ in 0..500 {
        quick.next().await.accept();
    }
    drained(&worker).await;
    assert!(quick.is_quiet() && hanging.is_quiet());
}

/// Both ends of every post are in this process, and the soft limit is often 1,024.
fn allow_many_descriptors() {
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors.current.map(|soft| soft.max(8192)), ..descriptors })
        .unwrap();
}

#[tokio::test]
async fn a_container_can_post_while_others_hang_on_all_the_shared_posts() {
    allow_many_descriptors();
    let (node, _, mut quick) = pushing(None).await;
    let (mut hanging, mut held, mut workers) = (Receiver::start().await, Vec::new(), Vec::new());
    for (numbers, count) in [(0..135, 1000), (135..165, 1030)] {
        for container in numbers.map(|number| node.on(&number.to_string())) {
            container.create_container(Some(1)).await;
            workers.push(Worker::subscribe(&container, "s", to(&hanging.url())).await.unwrap());
            container.load((0..8).map(|id| item(id, None))).await;
        }
        node.advance(1000);
        while held.len() < count {
            held.push(hanging.next().await);
        }
    }
    expire(&node, 0..20).await;
    for _ in 0..20 {
        quick.next().await.accept();
    }
    for worker in &workers[..10] {
        assert!(worker.peek(false).await.iter().all(|each| each.reason.is_empty()), "a post had to time out first");
    }
}

#[tokio::test]
async fn containers_whose_endpoints_all_hang_leave_room_for_another() {
    allow_many_descriptors();
    let (node, _, mut quick) = pushing(None).await;
    let mut hanging = Receiver::start().await;
    for container in ["first", "second"].map(|name| node.on(name)) {
        container.create_container(Some(1)).await;
        for name in 0..100 {
            Worker::subscribe(&container, &name.to_string(), to(&hanging.url())).await.unwrap();
        }
        container.load((0..8).map(|id| item(id, None))).await;
    }
    node.advance(1000);
    let mut held = Vec::new();
    while held.len() < 800 {
        held.push(hanging.next().await);
    }
    expire(&node, 0..100).await;
    for _ in 0..100 {
        quick.next().await.accept();
    }
    while !hanging.is_quiet() {
        held.push(hanging.next().await);
    }
    assert!(held.len() < 1000, "{} of the node's 1,024 shared posts hang", held.len());
}

#[tokio::test]
async fn at_most_64_posts_are_under_way_and_one_that_waits_keeps_its_lease() {
    let (node, worker, mut receiver) = pushing(Some(1)).await;
    expire(&node, 0..1000).await;
    // Quick replies open the window, until more is leased than can be posted.
    let (mut posted, mut held) = (HashSet::new(), Vec::new());
    while posted.len() < 300 {
        posted.insert(receiver.next().await.accept());
    }
    while held.len() < 64 {
        held.push(receiver.next().await);
    }
    let under_way: HashSet<_> = held.iter().map(|post| post.data()["sequence"].as_u64().unwrap()).collect();
    let is_waiting = |each: &HeldExpiration| {
        each.attempt_count == 1 && !under_way.contains(&each.expiration.as_ref().unwrap().sequence)
    };
    let waiting = async || {
        let (container, subscription) = (node.name(), worker.subscription.clone());
        let request = PeekExpirationsRequest { container, subscription, page_size: 1000, ..Default::default() };
        let mut backlog = node.expirations().peek_expirations(request).await.unwrap().into_inner().expirations;
        backlog.retain(is_waiting);
        backlog
    };
    eventually("the acknowledgements", async || (worker.describe().await.backlog_count() == 700).then_some(())).await;
    eventually("leases that wait", async || waiting().await.pop()).await;
    node.advance(10_000);
    let is_renewed = |each: &HeldExpiration| millis(each.return_time) == now(&node) + 30_000;
    eventually("the renewals", async || waiting().await.iter().all(is_renewed).then_some(())).await;
    assert!(receiver.is_quiet());

    posted.extend(held.into_iter().map(Post::accept));
    while posted.len() < 1000 {
        assert!(posted.insert(receiver.next().await.accept()));
    }
    drained(&worker).await;
    assert_eq!(worker.describe().await.dead_letter_count(), 0);
}

#[tokio::test]
async fn a_subscription_holds_at_most_16_mib_and_goes_on_when_it_has_room() {
    let (node, worker, mut slow) = pushing(None).await;
    let mut quick = Receiver::start().await;
    Worker::subscribe(&node, "quick", to(&quick.url())).await.unwrap();
    for id in 0..9 {
        node.create(sized(id, 2 << 20)).await.unwrap();
    }
    node.advance(1000);
    // These come first, since the slow one gets its whole share only while no other holds much.
    for _ in 0..9 {
        quick.next().await.accept();
    }
    let mut held = Vec::new();
    for _ in 0..7 {
        held.push(slow.next().await);
    }
    assert_eq!(worker.describe().await.delivered_count(), 7);
    assert!(held[0].body.len() > 2 << 20 && held[0].is_signed_with(SECRET));
    held.into_iter().for_each(|post| drop(post.accept()));
    for _ in 0..2 {
        slow.next().await.accept();
    }
    drained(&worker).await;
}

#[tokio::test]
async fn a_push_outlives_a_restart_unless_its_host_is_no_longer_allowed() {
    let (node, worker, mut receiver) = pushing(None).await;
    expire(&node, 0..1).await;
    let unanswered = receiver.next().await;
    let node = node.restart().await;
    let again = receiver.next().await;
    assert_eq!((again.id(), &again.data()["attempt"]), (unanswered.id(), &json!(2)));
    assert!(again.is_signed_with(SECRET));

    let mut stopped = node.stop().await;
    stopped.config.push_allow = vec!["localhost".into()];
    let node = stopped.start().await;
    node.advance(1000);
    failed(&Worker { client: node.on("c"), ..worker }, false, "--push-allow").await;
    assert!(receiver.is_quiet());
}

#[tokio::test]
async fn an_update_changes_the_target_or_ends_the_posts() {
    let (node, worker, first) = pushing(None).await;
    let mut second = Receiver::start().await;
    let empty = UpdateSubscriptionRequest { push_secret: Some(String::new()), ..Default::default() };
    refused(worker.update(empty).await, Code::InvalidArgument, "INVALID_PUSH");
    let (push_endpoint, push_secret) = (Some(second.url()), Some(OTHER_SECRET.into()));
    for (update, secret) in [
        (UpdateSubscriptionRequest { push_endpoint, ..Default::default() }, SECRET),
        (UpdateSubscriptionRequest { push_secret, ..Default::default() }, OTHER_SECRET),
    ] {
        assert!(!format!("{:?}", worker.update(update).await.unwrap()).contains(&secret[6..]));
        expire(&node, 0..1).await;
        let post = second.next().await;
        assert!(post.is_signed_with(secret));
        post.accept();
        drained(&worker).await;
    }
    worker
        .update(UpdateSubscriptionRequest { push_endpoint: Some(String::new()), ..Default::default() })
        .await
        .unwrap();
    expire(&node, 0..1).await;
    assert_eq!(worker.wait().await.unwrap().unwrap().deliveries[0].attempt, 1);
    assert!(first.is_quiet() && second.is_quiet());
}

#[tokio::test]
async fn a_bad_target_is_refused_when_it_is_set() {
    let receiver = Receiver::start().await;
    let (closed, good) = (Node::with_default(None).await, receiver.url());
    refused(Worker::subscribe(&closed, "s", to(&good)).await, Code::InvalidArgument, "INVALID_PUSH");

    let node = allowing(&[&receiver.address.to_string()], sharded(1, 1)).await;
    let worker = Worker::subscribe(&node, "s", Default::default()).await.unwrap();
    for (endpoint, secret, cause) in [
        (&*good.replace("127.0.0.1", "localhost"), SECRET, "--push-allow"),
        (&good.replace("//", "//user:PRIVATE@"), SECRET, "password"),
        (&good, "", "each need the other"),
        ("", SECRET, "each need the other"),
        (&good, &SECRET[6..], "whsec_"),
        (&good, "whsec_PRIVATE0", "24 to 64"),
        (&good, "whsec_PRIVATE, and not in base64 at all", "base64"),
    ] {
        let create = CreateSubscriptionRequest { push_secret: secret.into(), ..to(endpoint) };
        let (push_endpoint, push_secret) = (Some(endpoint.into()), Some(secret.into()));
        let update = UpdateSubscriptionRequest { push_endpoint, push_secret, ..Default::default() };
        for outcome in [Worker::subscribe(&node, "t", create).await.map(drop), worker.update(update).await.map(drop)] {
            let status = refused(outcome, Code::InvalidArgument, "INVALID_PUSH");
            assert!(status.message().contains(cause) && !status.message().contains("PRIVATE"), "{status}");
        }
    }
}
