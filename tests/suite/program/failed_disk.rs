//! What a server still does after its disk has failed.

use std::time::{Duration, SystemTime};

use lapsedb::proto::*;
use rustix::process::{Resource, Rlimit, Signal, prlimit};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use crate::support::*;

/// Forbids the server to write to any file, and has it find that out.
async fn fail_disk(server: &Process, client: &Client) {
    prlimit(Some(server.id()), Resource::Fsize, Rlimit { current: Some(0), maximum: None }).unwrap();
    client.create(item("lost", None)).await.unwrap_err();
    refused(client.create(item("refused", None)).await, Code::Unavailable, "STORAGE_FAILED");
}

fn id_of(json: &str) -> String {
    json.parse::<serde_json::Value>().unwrap()["id"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn exact_after_a_disk_failure_list_query_and_export_return_the_live_items() {
    let directory = TempDir::new().unwrap();
    let (mut server, client) = Process::start(&mut Process::on(directory.path())).await;
    client.create_container(Some(-1)).await;
    client.load([item("a", None), item("c", Some(3600))]).await;
    let due = client.create(item("b", Some(4))).await.unwrap();
    fail_disk(&server, &client).await;
    let left = SystemTime::try_from(due.expire_time.unwrap()).unwrap().duration_since(SystemTime::now());
    sleep(left.expect("the disk fails before the deadline") + Duration::from_millis(100)).await;

    let list = client.items().list_items(ListItemsRequest { container: client.name(), ..Default::default() }).await;
    let list = list.map(|page| page.into_inner().items.into_iter().map(|item| item.id).collect());

    let query = QueryItemsRequest { container: client.name(), query: "SELECT * FROM c".into(), ..Default::default() };
    let query = client.items().query_items(query).await;
    let query = query.map(|page| page.into_inner().rows.iter().map(|row| id_of(row)).collect());

    let endpoint = format!("http://{}", server.address("grpc").await);
    let export = lapsedb().args(["export", "c"]).env("LAPSEDB_ENDPOINT", endpoint).output().unwrap();
    let export = match export.status.success() {
        true => Ok(String::from_utf8_lossy(&export.stdout).lines().map(id_of).collect()),
        false => Err(String::from_utf8_lossy(&export.stderr).into_owned()),
    };

    let [list, query] = [list, query].map(|outcome| outcome.map_err(|status| status.message().to_owned()));
    let mut found: [Result<Vec<String>, String>; 3] = [list, query, export];
    found.iter_mut().flatten().for_each(|ids| ids.sort());
    assert!(found.iter().all(|ids| ids.as_ref().is_ok_and(|ids| *ids == ["a", "c"])), "{found:?}");
}

#[tokio::test]
async fn a_health_watch_sends_the_status_at_once_and_then_only_its_changes() {
    for disk_fails in [false, true] {
        let directory = TempDir::new().unwrap();
        let (server, client) = Process::start(&mut Process::on(directory.path())).await;
        let watch = HealthClient::new(client.channel.clone()).watch(HealthCheckRequest::default()).await;
        let mut statuses = watch.unwrap().into_inner();
        let mut next = async || {
            let reply = timeout(PATIENCE, statuses.message()).await.expect("a status or the end");
            reply.ok().flatten().map(|reply| reply.status())
        };
        assert_eq!(next().await, Some(ServingStatus::Serving));

        client.create_container(None).await;
        if disk_fails {
            fail_disk(&server, &client).await;
            assert_eq!(next().await, Some(ServingStatus::NotServing));
            server.signal(Signal::TERM);
        } else {
            server.signal(Signal::TERM);
            assert_eq!(next().await, Some(ServingStatus::NotServing));
        }
        assert_eq!(next().await, None, "the disk failed first: {disk_fails}");
    }
}

#[tokio::test]
async fn a_server_whose_disk_has_failed_is_alive_and_not_ready() {
    let directory = TempDir::new().unwrap();
    let (mut server, client) = Process::start(&mut Process::on(directory.path())).await;
    let http = server.address("http").await;
    let probes = async || [fetch(&http, "GET /healthz", "").await.0, fetch(&http, "GET /readyz", "").await.0];
    client.create_container(None).await;
    assert_eq!(probes().await, [200, 200]);
    fail_disk(&server, &client).await;
    eventually("it not to be ready", async || (probes().await == [200, 503]).then_some(())).await;
}
