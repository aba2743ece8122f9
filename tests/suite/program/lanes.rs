//! Short reads, long scans and backups do not wait for one another.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;
use lapsedb::proto::{admin_service_client::AdminServiceClient, *};
use tempfile::TempDir;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tonic::{Code, Status, transport::Channel};

use crate::support::*;

const ITEMS: usize = 400;
const SCANS_PER_CONTAINER: usize = 3;

/// A server whose containers `c` and `d` each hold 4 MB.
struct Loaded {
    server: Process,
    clients: [Client; 2],
    _directory: TempDir,
}

impl Loaded {
    async fn start() -> Self {
        let directory = TempDir::new().unwrap();
        let (server, client) = Process::start(&mut Process::on(directory.path())).await;
        let clients = [client.on("c"), client.on("d")];
        for client in &clients {
            client.create_container(None).await;
            client.load((0..ITEMS).map(|id| sized(id, 10_000))).await;
        }
        Self { server, clients, _directory: directory }
    }
}

fn request(client: &Client, text: &str) -> QueryItemsRequest {
    QueryItemsRequest { container: client.name(), query: text.into(), ..Default::default() }
}

/// Its pattern almost matches at each place in each item, so it runs for minutes.
fn slow_request(client: &Client) -> QueryItemsRequest {
    request(client, &format!("SELECT VALUE COUNT(1) FROM c WHERE c.pad LIKE '%{}y'", "x".repeat(300)))
}

async fn rows(client: Client, request: QueryItemsRequest) -> Result<Vec<String>, Status> {
    Ok(client.items().query_items(request).await?.into_inner().rows)
}

/// Dropping the set cancels them.
fn slow_scans(clients: &[Client], each: usize) -> JoinSet<Result<Vec<String>, Status>> {
    let clients = clients.iter().flat_map(|client| std::iter::repeat_n(client, each));
    clients.map(|client| rows(client.clone(), slow_request(client))).collect()
}

async fn next_is_refused(scans: &mut JoinSet<Result<Vec<String>, Status>>) {
    let outcome = timeout(PATIENCE / 3, scans.join_next()).await.expect("a scan to be refused");
    refused(outcome.unwrap().unwrap(), Code::ResourceExhausted, "OVERLOADED");
}

async fn a_quick_scan_succeeds(client: &Client) {
    let count = rows(client.clone(), request(client, "SELECT VALUE COUNT(1) FROM c WHERE c.id != ''")).await;
    assert_eq!(count.unwrap(), [ITEMS.to_string()]);
}

/// The partition is named once by the request and once by the query's text.
async fn queries_of_one_partition_succeed(client: &Client) {
    let by_field = QueryItemsRequest { partition_key: Some("7".into()), ..request(client, "SELECT VALUE c.id FROM c") };
    for request in [by_field, request(client, "SELECT VALUE c.id FROM c WHERE c.id = '7'")] {
        assert_eq!(rows(client.clone(), request).await.unwrap(), [r#""7""#]);
    }
}

async fn series(address: &str) -> BTreeSet<String> {
    let (status, text) = fetch(address, "GET /metrics", "").await;
    assert_eq!(status, 200);
    let samples = text.lines().filter(|line| !line.starts_with('#'));
    samples.map(|line| line.rsplit_once(' ').unwrap().0.to_owned()).collect()
}

#[tokio::test]
async fn isolated_unread_backups_block_no_query_no_statistics_and_no_metrics() {
    let mut loaded = Loaded::start().await;
    let (grpc, http) = (loaded.server.address("grpc").await, loaded.server.address("http").await);
    let before = series(&http).await;
    assert!(before.contains(r#"lapsedb_live_items{container="c"}"#));

    let begin = async |_| {
        let endpoint = Channel::from_shared(format!("http://{grpc}")).unwrap().initial_stream_window_size(4096);
        AdminServiceClient::new(endpoint.connect_lazy()).backup(BackupRequest::default()).await
    };
    let (unread, refusals): (Vec<_>, Vec<_>) = join_all((0..6).map(begin)).await.into_iter().partition(Result::is_ok);
    assert!(!unread.is_empty());
    for refusal in refusals {
        refused(refusal, Code::ResourceExhausted, "OVERLOADED");
    }

    let client = &loaded.clients[0];
    let after = series(&http).await;
    assert_eq!(before.difference(&after).collect::<Vec<_>>(), [""; 0], "series have vanished");
    queries_of_one_partition_succeed(client).await;
    a_quick_scan_succeeds(client).await;
    assert_eq!(client.stats().await.live_item_count, Some(ITEMS as i64));
}

#[tokio::test]
#[ignore = "keeps four threads busy for several seconds"]
async fn isolated_slow_scans_block_no_query_of_one_partition() {
    let loaded = Loaded::start().await;
    let mut scans = slow_scans(&loaded.clients, 4);
    // A refusal shows that every slot for a scan is taken.
    next_is_refused(&mut scans).await;
    for client in &loaded.clients {
        queries_of_one_partition_succeed(client).await;
    }
}

#[tokio::test]
#[ignore = "keeps three threads busy for several seconds"]
async fn isolated_one_container_cannot_take_every_slot_for_a_scan() {
    let loaded = Loaded::start().await;
    let mut scans = slow_scans(&loaded.clients[..1], SCANS_PER_CONTAINER + 1);
    next_is_refused(&mut scans).await;
    a_quick_scan_succeeds(&loaded.clients[1]).await;
    assert!(timeout(Duration::from_secs(1), scans.join_next()).await.is_err(), "fewer than three were running");
}

#[tokio::test]
async fn isolated_a_slow_query_whose_caller_has_left_frees_its_slot() {
    let loaded = Loaded::start().await;
    let mut scans = slow_scans(&loaded.clients, SCANS_PER_CONTAINER);
    // Nothing shows that a query has begun, so they are given ample time to.
    sleep(Duration::from_secs(1)).await;
    assert!(scans.try_join_next().is_none());
    scans.shutdown().await;
    for client in &loaded.clients {
        a_quick_scan_succeeds(client).await;
    }
}

/// The caller stays and resets nothing, so only the server can end these.
#[tokio::test]
async fn isolated_a_slow_query_ends_at_its_timeout_and_frees_its_slot() {
    let mut loaded = Loaded::start().await;
    let raw = RawClient::connect(loaded.server.address("grpc").await).await;
    let mut calls = Vec::new();
    for client in loaded.clients.iter().cycle().take(2 * SCANS_PER_CONTAINER) {
        calls.push(raw.send("ItemService/QueryItems", &[("grpc-timeout", "1S")], framed(&slow_request(client))).await);
    }
    for call in &mut calls {
        let outcome = timeout(PATIENCE / 3, call.end()).await.expect("the server to end the query");
        refused(outcome, Code::DeadlineExceeded, "DEADLINE_EXCEEDED");
    }
    for client in &loaded.clients {
        a_quick_scan_succeeds(client).await;
    }
}
