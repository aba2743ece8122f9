//! Erased: what no item or event holds any more is in no file of the data directory.

use std::{fs, path::Path, time::Duration};

use lapsedb::{Backend, proto::*};
use tempfile::TempDir;

use super::files;
use crate::support::*;

const DAY_MILLIS: u64 = 24 * 60 * 60 * 1000;

/// Whether a file has the marker. Files come and go during the search, so one that goes starts it again.
fn holds(directory: &Path, marker: &str) -> bool {
    loop {
        let before = files(directory);
        let has_marker =
            |path| fs::read(path).is_ok_and(|bytes| memchr::memmem::find(&bytes, marker.as_bytes()).is_some());
        if before.iter().any(has_marker) {
            return true;
        }
        if files(directory) == before {
            return false;
        }
    }
}

/// A short body stays beside its key, and a long one in the write-ahead log.
fn items(marker: &str, ttl: i32) -> [String; 2] {
    let item =
        |padding| format!(r#"{{"id":"{padding}-{marker}-id","ttl":{ttl},"note":"{marker}-body{:padding$}"}}"#, "");
    [item(0), item(1000)]
}

#[tokio::test]
async fn erased_within_a_day_however_the_data_died_and_across_a_restart() {
    let directory = TempDir::new().unwrap();
    let path = directory.path();
    let node = Node::start_with(|config| config.backend = Backend::Directory(path.to_owned())).await;
    let (key_only, doomed) = (node.on("key-only"), node.on("doomed"));
    let request = CreateContainerRequest { default_time_to_live: Some(-1), ..Default::default() };
    node.create_container_with(CreateContainerRequest { event_retention: seconds(1), ..request.clone() })
        .await
        .unwrap();
    let month = seconds(30 * 24 * 60 * 60);
    let request = CreateContainerRequest { key_only_events: true, event_retention: month, ..request };
    key_only.create_container_with(request).await.unwrap();
    doomed.create_container(Some(-1)).await;
    // An index has its strings with one added to each byte.
    let indexed = |marker: &str| marker.bytes().map(|byte| char::from(byte + 1)).collect::<String>();
    for client in [&*node, &key_only, &doomed] {
        client.create_index("notes", &["/note"], false).await;
    }

    node.load([items("lasting", -1), items("deleted", -1), items("replaced", -1), items("expired", 1)].concat()).await;
    key_only.load(items("keyed", 1)).await;
    doomed.load(items("doomed", -1)).await;
    for padding in [0, 1000] {
        node.delete(&format!("{padding}-deleted-id")).await.unwrap();
        node.upsert(item(format!("{padding}-replaced-id"), None)).await.unwrap();
    }
    doomed.delete_container(true).await.unwrap();
    for _ in 0..2 {
        node.advance(2000);
        node.purged().await;
    }
    key_only.purged().await;

    let dead = [
        "deleted-id",
        "deleted-body",
        "replaced-body",
        "expired-id",
        "expired-body",
        "keyed-body",
        "doomed-id",
        "doomed-body",
    ];
    let dead = [
        dead.map(String::from).to_vec(),
        ["deleted-body", "replaced-body", "expired-body", "keyed-body", "doomed-body"].map(indexed).to_vec(),
    ]
    .concat();
    let node = node.restart().await;
    assert_eq!(dead.iter().find(|marker| !holds(path, marker)), None);
    // The keys of the deleted container are removed in the background, perhaps after the first erasure began.
    eventually("the erasure", async || {
        node.advance(DAY_MILLIS / 2);
        tokio::time::sleep(Duration::from_millis(500)).await;
        (!dead.iter().any(|marker| holds(path, marker))).then_some(())
    })
    .await;
    assert!(
        ["lasting-body", "replaced-id", "keyed-id", &indexed("lasting-body")].iter().all(|marker| holds(path, marker))
    );
    assert_eq!((node.list().await.len(), node.on("key-only").log().await.len()), (4, 2));
}

#[tokio::test]
async fn erased_by_the_flag_on_an_idle_server_whose_metrics_show_it() {
    let directory = TempDir::new().unwrap();
    let (mut server, client) = Process::start(Process::on(directory.path()).args(["--erase-within", "5s"])).await;
    let address = server.address("http").await;
    let metric = async |name: &str| {
        let (_, text) = fetch(&address, "GET /metrics", "").await;
        let value = text.lines().find_map(|line| line.strip_prefix("lapsedb_engine_")?.strip_prefix(name));
        value.unwrap_or_else(|| panic!("{name} is not in {text}")).trim().parse::<f64>().unwrap()
    };
    client.create_container(Some(-1)).await;
    client.load([items("lasting", -1), items("secret", -1)].concat()).await;
    assert!(holds(directory.path(), "secret-body"));
    for padding in [0, 1000] {
        client.delete(&format!("{padding}-secret-id")).await.unwrap();
    }

    eventually("an age", async || (metric("oldest_unerased_seconds").await > 0.0).then_some(())).await;
    eventually("the erasure", async || (!holds(directory.path(), "secret")).then_some(())).await;
    eventually("no age", async || (metric("oldest_unerased_seconds").await == 0.0).then_some(())).await;
    eventually("the count", async || (metric("garbage_collections_total").await > 0.0).then_some(())).await;
    for cause in ["commit", "flush", "compaction", "relocation"] {
        assert!(metric(&format!(r#"written_bytes_total{{cause="{cause}"}}"#)).await > 0.0, "{cause}");
    }
    assert_eq!((metric("sorted_runs").await, metric("disk_full").await), (1.0, 0.0));
}

#[tokio::test]
async fn an_erasure_that_is_late_is_logged_and_too_short_a_time_is_refused() {
    let directory = TempDir::new().unwrap();
    let serve = |within| {
        let mut command = Process::on(directory.path());
        command.args(["--erase-within", within]);
        command
    };
    let mut refused = Process::spawn(&mut serve("4s"));
    assert!(!refused.exit().await.success() && refused.log().contains("at least 5 seconds"));

    // The commit is made a minute ago, as if the server had been down since.
    let node = Node::start_with(|config| {
        config.backend = Backend::Directory(directory.path().to_owned());
        config.clock = lapsedb::ManualClock::new(std::time::SystemTime::now() - Duration::from_secs(60)).into();
    })
    .await;
    node.create_container(None).await;
    node.stop().await;
    let (server, _) = Process::start(&mut serve("5s")).await;
    assert!(server.log().contains("erasure is late"), "{}", server.log());
}

#[tokio::test]
async fn erased_once_the_change_feed_has_let_go() {
    let directory = TempDir::new().unwrap();
    let path = directory.path();
    let node = Node::start_with(|config| config.backend = Backend::Directory(path.to_owned())).await;
    let (month, year) = (30 * 24 * 60 * 60, 365 * 24 * 60 * 60);
    let containers = [
        ("latest", ChangeFeed::Latest, 1),
        ("lowered", ChangeFeed::AllVersions, year),
        ("trimmed", ChangeFeed::AllVersions, month),
    ];
    for (name, feed, retention) in containers {
        let (client, marker) = (node.on(name), |fate| format!("{name}-{fate}"));
        let (change_feed, event_retention) = (feed.into(), seconds(retention));
        let request = CreateContainerRequest {
            change_feed,
            event_retention,
            default_time_to_live: Some(-1),
            ..Default::default()
        };
        client.create_container_with(request).await.unwrap();
        client.load([items(&marker("deleted"), -1), items(&marker("replaced"), -1)].concat()).await;
        for padding in [0, 1000] {
            client.delete(&format!("{padding}-{name}-deleted-id")).await.unwrap();
            client.upsert(item(format!("{padding}-{name}-replaced-id"), None)).await.unwrap();
        }
    }
    node.on("trimmed").load(items("trimmed-expired", 1)).await;
    node.on("lowered").set_change_feed(ChangeFeed::Off).await.unwrap();

    let dead = |name| ["deleted-id", "deleted-body", "replaced-body", "expired"].map(|part| format!("{name}-{part}"));
    let erase = async |markers: &[String]| {
        eventually("the erasure", async || {
            node.advance(DAY_MILLIS / 2);
            tokio::time::sleep(Duration::from_millis(500)).await;
            (!markers.iter().any(|marker| holds(path, marker))).then_some(())
        })
        .await;
    };
    erase(&[dead("latest"), dead("lowered")].concat()).await;
    assert!(dead("trimmed").iter().all(|marker| holds(path, marker)));
    node.advance(31 * DAY_MILLIS);
    erase(&dead("trimmed")).await;
    assert!(containers.iter().all(|(name, ..)| holds(path, &format!("{name}-replaced-id"))));
}
