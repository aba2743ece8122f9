//! Backups through pipes, and of one container.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use lapsedb::proto::*;
use serde_json::json;
use tonic::Code;

use super::{
    backup::{Site, YEAR, ids, sorted},
    *,
};

/// With the containers `shop/carts`, of three shards, and `other`.
async fn two_containers() -> Site {
    let site = Site::an_hour_ago().await;
    site.shell.run(&format!("container create shop/carts --shards 3 --ttl {YEAR}")).await.ok();
    site.shell.run("container create other").await.ok();
    site.shell.run("subscription create shop/carts s").await.ok();
    site.shell.run("index create shop/carts pads /absent").await.ok();
    site.client.on("shop/carts").load((0..40).map(|id| sized(id, 50_000)).chain([item("brief", Some(1))])).await;
    site.client.on("other").create(item("old", None)).await.unwrap();
    site.advance(1);
    site.client.on("shop/carts").purged().await;
    site
}

#[tokio::test]
async fn a_backup_is_piped_into_a_restore() {
    let site = two_containers().await;
    let ((location, backend), (reader, writer)) = (site.new_store().await, std::io::pipe().unwrap());
    let backup = Job::adopt(site.shell.command("backup -").stdout(writer).stderr(Stdio::piped()).spawn().unwrap());
    let spool = TempDir::new().unwrap();
    let mut restore = site.shell.command(&format!("restore - {location}"));
    restore.env("TMPDIR", spool.path()).stdin(reader).stdout(Stdio::piped()).stderr(Stdio::piped());
    let restore = Job::adopt(restore.spawn().unwrap());
    assert_eq!(restore.finish().await.column("item_count"), [41]);
    backup.finish().await.fails(0, "2 containers, 41 items and 1 expiration");
    assert_eq!(fs::read_dir(spool.path()).unwrap().count(), 0);

    let (_server, restored) = site.serve(backend).await;
    for name in ["shop/carts", "other"] {
        assert_eq!(sorted(&restored.on(name)).await, sorted(&site.client.on(name)).await);
    }
}

#[tokio::test]
async fn a_broken_pipe_is_a_failure_at_either_end() {
    let site = two_containers().await;
    let shell = &site.shell;
    let writer = std::io::pipe().unwrap().1;
    let unread = Job::adopt(shell.command("backup -").stdout(writer).stderr(Stdio::piped()).spawn().unwrap());
    unread.finish().await.fails(1, "incomplete");

    shell.run("backup backup").await.ok();
    let sound = fs::read(shell.path("backup")).unwrap();
    assert_eq!(shell.feed("restore - --dry-run", sound.clone()).await.column("container_count"), [2]);
    shell.feed("restore - --data-dir data", &sound[..sound.len() - 1]).await.fails(2, "cut short");
    shell.feed("restore - --data-dir data", "").await.fails(2, "not a lapsedb backup");
    Job::spawn(shell.command("restore - --data-dir data").env("TMPDIR", "absent")).finish().await.fails(1, "TMPDIR");
    assert_eq!(shell.files(), ["backup"]);
}

#[tokio::test]
async fn one_container_is_saved_alone() {
    let site = two_containers().await;
    site.shell.run("backup backup --container absent").await.fails(3, "absent");
    site.shell.run("backup backup --container=").await.fails(2, "required");
    let summary = site.shell.json("backup backup --container shop/carts").await;
    assert_eq!((&summary["container_count"], &summary["item_count"]), (&json!(1), &json!(40)));
    site.shell.run("check backup").await.ok();

    let (server, restored) = site.restored("").await;
    let there = Shell::new(server.endpoint());
    assert_eq!(there.run("container list").await.column("name"), ["shop/carts"]);
    for words in ["subscription list shop/carts", "index list shop/carts"] {
        assert_eq!(there.run(words).await.ok(), site.shell.run(words).await.ok());
    }
    assert_eq!(sorted(&restored.on("shop/carts")).await, sorted(&site.client.on("shop/carts")).await);
}

#[tokio::test]
async fn a_token_for_one_container_saves_only_that() {
    let mut shell = Shell::new("");
    let token = shell.run("token create nightly --tokens tokens --role backup --container c").await.ok();
    let admin = shell.run("token create admin --tokens tokens --role admin").await.ok();
    let node = Node::start_with(|config| config.tokens = Some(shell.path("tokens"))).await;
    shell.endpoint = node.server.endpoint();
    shell.run(&format!("container create c --token {}", admin.trim())).await.ok();
    let run = async |words: &str| shell.run(&format!("{words} --token {}", token.trim())).await;
    run("backup backup").await.fails(6, "limited to some containers");
    run("backup backup --container d").await.fails(6, "may not use");
    run("container delete c").await.fails(6, "lacks the role admin");
    run("backup backup --container default/c").await.ok();
}

#[tokio::test]
async fn a_deleted_container_comes_back_and_the_others_keep_their_later_writes() {
    let site = two_containers().await;
    site.shell.run("backup backup").await.ok();
    let (location, backend) = site.new_store().await;
    let restore = async |flags: &str| site.shell.run(&format!("restore backup {location} {flags}")).await;
    restore("--container other").await.ok();
    restore("--container absent").await.fails(3, "the backup has no container");
    assert_eq!(restore("--container shop/carts").await.column("item_count"), [40]);
    restore("--container shop/carts --force").await.fails(4, "delete it first");

    let (server, client) = site.serve(backend.clone()).await;
    client.on("other").create(item("new", None)).await.unwrap();
    client.on("shop/carts").create(item("unsaved", None)).await.unwrap();
    Shell::new(server.endpoint()).run("container delete shop/carts --force").await.ok();
    // Nodes on PostgreSQL may go on serving.
    let (server, client) = if location.starts_with("--postgres") {
        restore("--container shop/carts").await.ok();
        (server, client)
    } else {
        server.stop().await;
        restore("--container shop/carts").await.ok();
        site.shell.run(&location.replace("--data-dir", "check")).await.ok();
        site.serve(backend).await
    };
    assert_eq!(ids(&client.on("other")).await, ["new", "old"]);
    assert_eq!(sorted(&client.on("shop/carts")).await, sorted(&site.client.on("shop/carts")).await);

    let mut watch = client.on("shop/carts").watch(Default::default()).await.unwrap();
    site.advance(YEAR as u64);
    assert_eq!(watch.take(40).await.len(), 40);
    assert_eq!(Shell::new(server.endpoint()).json("subscription show shop/carts s").await["backlog_count"], 41);
}

#[tokio::test]
async fn an_added_container_and_its_store_must_agree_on_the_time() {
    let (present, future) =
        (Site::an_hour_ago().await, Site::at(SystemTime::now() + Duration::from_secs(86_400)).await);
    for (site, name) in [(&present, "present"), (&future, "future")] {
        site.client.on(name).create_container(Some(7200)).await;
        site.client.on(name).create(item("a", None)).await.unwrap();
        site.shell.run(&format!("backup {}", present.shell.path(name).display())).await.ok();
    }
    let restore = async |words: String| present.shell.run(&format!("restore {words}")).await;

    let (location, backend) = present.new_store().await;
    restore(format!("present {location}")).await.ok();
    restore(format!("future {location} --container future")).await.fails(5, "would expire early");
    restore(format!("future {location} --container future --shed-lead")).await.ok();
    let (_server, client) = present.serve(backend).await;
    assert_eq!([ids(&client.on("present")).await, ids(&client.on("future")).await], [["a"]; 2]);

    let (location, backend) = present.new_store().await;
    restore(format!("future {location}")).await.ok();
    restore(format!("present {location} --container present")).await.fails(5, "1 item would expire at once");
    let (_server, client) = present.serve(backend).await;
    let get = GetContainerRequest { container: "present".into() };
    refused(client.admin().get_container(get).await, Code::NotFound, "CONTAINER_NOT_FOUND");
}
