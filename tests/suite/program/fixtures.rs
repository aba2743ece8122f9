//! Stores and backups of every released format, which every later version must open whole.
//!
//! To add a format's fixtures, run the last test here with `LAPSEDB_FIXTURE` set to a path such
//! as `tests/fixtures/format-2`, and list that format in [`FORMATS`].

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, SystemTime},
};

use lapsedb::{Backend, Config, ManualClock, Server, proto::*};
use tempfile::TempDir;
use tonic::Code;

use super::files;
use crate::support::*;

const FORMATS: [&str; 1] = ["format-1"];
/// In 2020, so that the real clock is always later.
const START: Duration = Duration::from_secs(1_600_000_000);
/// How long [`fill`] takes on its clock.
const FILLED: Duration = Duration::from_secs(12);

fn order(id: &str, rest: &str) -> String {
    format!(r#"{{"id":"{id}","buyer":{{"number":7}},"total":9007199254740993,"note":"{}"{rest}}}"#, "n".repeat(300))
}

async fn serve(directory: &Path, elapsed: Duration) -> (Server, ManualClock, Client) {
    let clock = ManualClock::new(SystemTime::UNIX_EPOCH + START + elapsed);
    let mut config = Config::for_test(&clock);
    config.backend = Backend::Directory(directory.to_owned());
    let server = Server::start(config).await.unwrap();
    let client = Client::new(&server.endpoint());
    (server, clock, client)
}

async fn pull(client: &Client, max_count: i32) -> Vec<Delivery> {
    let request =
        PullExpirationsRequest { container: client.name(), subscription: "s".into(), max_count, ..Default::default() };
    client.expirations().pull_expirations(request).await.unwrap().into_inner().deliveries
}

/// Leaves one of every kind of record: some in a run, and some only in the log.
async fn fill(directory: &Path, clock: &ManualClock, client: &Client) {
    let request = CreateContainerRequest {
        partition_key_path: "/buyer/number".into(),
        default_time_to_live: Some(100),
        ..Default::default()
    };
    client.create_container_with(request).await.unwrap();
    let request = CreateSubscriptionRequest {
        container: client.name(),
        subscription: "s".into(),
        max_backlog_age: seconds(9000),
        ..Default::default()
    };
    client.admin().create_subscription(request).await.unwrap();
    client
        .load([
            order("inherits", ""),
            order("never", r#","ttl":-1"#),
            order("first", r#","ttl":1"#),
            order("second", r#","ttl":2"#),
        ])
        .await;
    clock.advance(Duration::from_secs(10));
    assert_eq!(pull(client, 1).await.len(), 1);

    // Giving back this container's space writes everything so far to a run.
    let waste = client.on("waste");
    waste.create_container(None).await;
    waste.load((0..20).map(|id| sized(id, 2 << 20))).await;
    let is_large = |path: &Path| !path.ends_with("reserve") && path.metadata().is_ok_and(|file| file.len() > 4 << 20);
    let large = || files(directory).iter().any(|path| is_large(path));
    assert!(large());
    waste.delete_container(true).await.unwrap();
    eventually("the space to be given back", async || (!large()).then_some(())).await;

    client.create(order("own", r#","ttl":50"#)).await.unwrap();
    let starved = client.on("starved");
    let request = CreateContainerRequest {
        default_time_to_live: Some(2),
        request_units_per_second: 400,
        key_only_events: true,
        event_retention: seconds(500),
        ..Default::default()
    };
    starved.create_container_with(request).await.unwrap();
    starved.create(item("unpurged", None)).await.unwrap();
    starved.create(sized("ballast", 2 << 20)).await.unwrap();
    clock.advance(Duration::from_secs(2));
    starved.set_default(None, false).await.unwrap();
}

async fn check(directory: &Path, fixture: &Path) {
    let (server, clock, client) = serve(directory, FILLED).await;
    let stored: Vec<String> = client.list().await.into_iter().map(|item| item.json).collect();
    let log = client.log().await;
    let events = log.iter().map(|event| format!("{} {}", event.cursor, event.item.as_ref().unwrap().json));
    let expected = fs::read_to_string(fixture.with_extension("txt")).unwrap();
    assert_eq!(stored.into_iter().chain(events).collect::<Vec<_>>(), expected.lines().collect::<Vec<_>>());

    let starved = client.on("starved");
    let stats = starved.stats().await;
    let settings = stats.container.unwrap();
    assert_eq!((stats.pending_purge_count, stats.user_request_units), (Some(2), Some(1254.95)));
    assert_eq!(
        (settings.default_time_to_live, settings.request_units_per_second, settings.event_retention),
        (None, Some(400), seconds(500))
    );
    refused(client.on("waste").get("0").await, Code::NotFound, "CONTAINER_NOT_FOUND");

    let attempts = |deliveries: Vec<Delivery>| {
        deliveries.into_iter().map(|each| (each.expiration.unwrap().sequence, each.attempt)).collect::<Vec<_>>()
    };
    assert_eq!(attempts(pull(&client, 9).await), [(2, 1)]);
    clock.advance(Duration::from_secs(88));
    let mut subscriber =
        client.watch(WatchExpirationsRequest { cursor: log[1].cursor.clone(), ..Default::default() }).await.unwrap();
    let later: Vec<_> = subscriber
        .take(2)
        .await
        .into_iter()
        .map(|event| event.item.unwrap())
        .map(|item| (item.id, millis(item.expire_time)))
        .collect();
    assert_eq!(later, [("own".to_owned(), 1_600_000_060_000), ("inherits".to_owned(), 1_600_000_100_000)]);
    assert_eq!(attempts(pull(&client, 9).await), [(1, 2), (2, 2), (3, 1), (4, 1)]);
    assert_eq!(
        starved.watch_all().await.take(1).await[0].item.as_ref().map(|item| (&*item.id, &*item.json)),
        Some(("unpurged", ""))
    );
    drop(subscriber);
    server.stop().await;
}

fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// The archive holds the directory `data` and the file `backup`.
async fn check_archive(fixture: &Path) {
    let directory = TempDir::new().unwrap();
    let path = |name| directory.path().join(name);
    run(Command::new("tar").arg("-xzf").arg(fixture.with_extension("tar.gz")).arg("-C").arg(directory.path()));
    check(&path("data"), fixture).await;
    run(lapsedb()
        .args(["restore", "--force", "--accept-clock"])
        .arg(path("backup"))
        .arg("--data-dir")
        .arg(path("restored")));
    check(&path("restored"), fixture).await;
}

#[tokio::test]
async fn every_released_format_opens_whole() {
    for format in FORMATS {
        check_archive(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(format)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_present_format_makes_a_fixture_that_opens_whole() {
    let directory = TempDir::new().unwrap();
    let path = |name| directory.path().join(name);
    let fixture = std::env::var("LAPSEDB_FIXTURE").map_or_else(|_| path("fixture"), PathBuf::from);
    let (server, clock, client) = serve(&path("data"), Duration::ZERO).await;
    fill(&path("data"), &clock, &client).await;

    let items = client.list().await.into_iter().map(|item| item.json + "\n");
    let events = client.log().await.into_iter().map(|event| format!("{} {}\n", event.cursor, event.item.unwrap().json));
    fs::write(fixture.with_extension("txt"), items.chain(events).collect::<String>()).unwrap();
    run(lapsedb().arg("backup").arg(path("backup")).args(["--endpoint", &server.endpoint()]));
    server.stop().await;

    let mut tar = Command::new("tar");
    run(tar.arg("-czf").arg(fixture.with_extension("tar.gz")).arg("-C").arg(directory.path()).args(["data", "backup"]));
    check_archive(&fixture).await;
}
