//! The change feed: `watch --changes`, backups and salvage. They run on PostgreSQL too, as the API tests do.

use lapsedb::{Backend, Config, Server, proto::*};
use tonic::Code;

use super::{backup::Site, *};

fn oldest(feed: ChangeFeed) -> WatchChangesRequest {
    WatchChangesRequest { change_feed: feed.into(), from_oldest: true, ..Default::default() }
}

fn after(change: &Change) -> WatchChangesRequest {
    WatchChangesRequest { cursor: change.cursor.clone(), ..Default::default() }
}

/// Makes eight changes, which leave `kept` and `touched`, and take a second.
async fn make_changes(site: &Site) -> Vec<Change> {
    let Site { shell, client, .. } = site;
    shell.run("container create c --ttl -1 --change-feed all-versions").await.ok();
    for json in [sized("kept", 3000), item("deleted", None), item("expired", Some(1)), item("touched", None)] {
        client.create(json).await.unwrap();
    }
    client.upsert(item("kept", None)).await.unwrap();
    client.delete("deleted").await.unwrap();
    client.touch("touched", None).await.unwrap();
    site.advance(1);
    client.changes(oldest(ChangeFeed::AllVersions), 8).await
}

#[tokio::test]
async fn a_watch_prints_changes_with_their_causes() {
    let (node, shell) = with_default(Some(-1)).await;
    shell.run("watch c --changes").await.fails(5, "--change-feed latest");
    assert_eq!(shell.json("container update c --change-feed all-versions").await["change_feed"], "all-versions");
    let watch = shell.spawn("watch --changes c --limit 4");
    watch.says("watching").await;
    node.load([format!("{EXACT}}}"), item("b", Some(1))]).await;
    node.touch("a", None).await.unwrap();
    node.advance(1000);
    assert_eq!(watch.finish().await.column("cause"), ["create", "create", "replace", "expire"]);

    let latest = shell.run("watch c --changes=latest --from-oldest --limit 1").await.ok();
    assert!(latest.contains(EXACT) && latest.contains(r#""cause":"replace""#), "{latest}");
    let cursor = latest.parse::<Value>().unwrap()["cursor"].take();
    let words = format!("watch c --changes --cursor {} --limit 1", cursor.as_str().unwrap());
    assert_eq!(shell.run(&words).await.column("id"), ["b"]);
    shell.run("watch c --changes --id-prefix a").await.fails(2, "--id-prefix");
}

#[tokio::test]
async fn a_restore_keeps_the_feed_and_refuses_later_cursors() {
    let site = Site::an_hour_ago().await;
    let changes = make_changes(&site).await;
    let latest = site.client.changes(oldest(ChangeFeed::Latest), 2).await;
    site.shell.run("backup backup").await.ok();
    site.shell.run("check backup").await.ok();
    site.client.create(item("lost", None)).await.unwrap();
    let lost = site.client.changes(after(&changes[7]), 1).await;

    let (server, restored) = site.restored("").await;
    assert_eq!(restored.changes(oldest(ChangeFeed::AllVersions), 8).await, changes);
    assert_eq!(restored.changes(oldest(ChangeFeed::Latest), 2).await, latest);
    restored.delete("touched").await.unwrap();
    let later = restored.changes(after(&changes[7]), 1).await;
    assert_eq!((later[0].cause(), later[0].number), (ChangeCause::Delete, lost[0].number));
    refused(restored.watch_changes(after(&lost[0])).await.map(drop), Code::InvalidArgument, "FOREIGN_CURSOR");

    // What was restored can be backed up in its turn.
    let there = format!("--endpoint {}", server.endpoint());
    site.shell.run(&format!("backup backup --force {there}")).await.ok();
    site.shell.run("check backup").await.ok();
    let (_server, again) = site.restored("").await;
    assert_eq!(again.changes(oldest(ChangeFeed::AllVersions), 9).await, [changes, later].concat());
}

#[tokio::test]
async fn a_salvage_keeps_the_latest_versions_and_says_that_the_others_are_gone() {
    let site = Site::an_hour_ago().await;
    let changes = make_changes(&site).await;
    site.shell.run("backup backup").await.ok();
    site.shell.run("check backup --salvage salvaged").await.ok();
    site.shell.run("check salvaged").await.ok();

    let mut config = Config::for_test(&site.clock);
    config.backend = Backend::Directory(site.shell.path("salvaged"));
    let server = Server::start(config).await.unwrap();
    let salvaged = Client::new(&server.endpoint());
    let items = salvaged.changes(oldest(ChangeFeed::Latest), 2).await.into_iter().flat_map(|change| change.item);
    assert_eq!(items.map(|item| item.id).collect::<Vec<_>>(), ["kept", "touched"]);
    refused(salvaged.watch_changes(after(&changes[0])).await.map(drop), Code::OutOfRange, "CURSOR_TRIMMED");
    server.stop().await;
    site.shell.run("check salvaged").await.ok();
}
