//! `lapsedb apply`.

use std::fs;

use serde_json::json;

use super::*;

/// The file that the docs show.
fn example() -> String {
    let page = include_str!("../../../docs/apply.md");
    page.split("```json\n").nth(1).unwrap().split("```").next().unwrap().to_owned()
}

impl Shell {
    async fn apply(&self, containers: Value, flags: &str) -> Finished {
        self.feed(format!("apply - {flags}").trim_end(), json!({ "containers": containers }).to_string()).await
    }

    /// All that the server shows of its containers, their etags included.
    async fn everything(&self) -> String {
        let mut shown = self.run("container list").await.ok();
        for name in self.run("container list").await.column("name") {
            for kind in ["index", "subscription"] {
                shown += &self.run(&format!("{kind} list {}", name.as_str().unwrap())).await.ok();
            }
        }
        shown
    }
}

/// Each as `action kind name`.
fn steps(finished: Finished) -> Vec<String> {
    let step = |step: Value| ["action", "kind", "name"].map(|field| step[field].as_str().unwrap().to_owned()).join(" ");
    finished.ok().lines().map(|line| step(line.parse().unwrap())).collect()
}

async fn empty() -> (Node, Shell) {
    let node = Node::start_with(|config| config.push_allow = vec!["127.0.0.1".into()]).await;
    let shell = Shell::new(node.server.endpoint());
    (node, shell)
}

#[tokio::test]
async fn the_example_is_made_once_however_it_is_saved() {
    let (_node, shell) = empty().await;
    fs::write(shell.path("file"), example()).unwrap();
    let planned = shell.run("apply file --dry-run").await.ok();
    assert_eq!(shell.everything().await, "");
    assert_eq!(shell.run("apply file").await.ok(), planned);

    let carts = shell.json("container show shop/carts").await;
    for (field, value) in [
        ("partition_key_path", json!("/user")),
        ("default_time_to_live", json!(1800)),
        ("event_retention_seconds", json!(7 * 86_400)),
        ("change_feed", json!("latest")),
        ("shard_count", json!(4)),
    ] {
        assert_eq!(carts[field], value, "{field}");
    }
    assert_eq!(shell.json("index show shop/carts by-state").await["state"], "ready");
    assert_eq!(shell.json("subscription show shop/carts mailer").await["max_attempts"], 5);

    let (before, windows) = (shell.everything().await, format!("\u{feff}{}", example().replace('\n', "\r\n")));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    for bytes in
        [example().into_bytes(), windows.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
    {
        fs::write(shell.path("file"), bytes).unwrap();
        assert_eq!(shell.run("apply file --force --prune").await.ok(), "");
    }
    assert_eq!(shell.everything().await, before);
}

#[tokio::test]
async fn every_setting_is_changed_and_goes_back_to_its_default_when_it_is_left_out() {
    let (_node, shell) = empty().await;
    let receiver = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}/", receiver.local_addr().unwrap());
    let plain = json!([{ "name": "default/c", "subscriptions": [{ "name": "s" }] }]);
    let full = json!([{
        "name": "c", "default_time_to_live": "never", "request_units_per_second": 400, "event_retention": 200_000,
        "change_feed": "CHANGE_FEED_ALL_VERSIONS",
        "subscriptions": [{ "name": "s", "filter": "c.a = 1", "max_attempts": 3, "max_backlog_age": "1h",
            "push_endpoint": endpoint, "push_secret_file": "secret" }],
    }]);
    let key_only = json!([{ "name": "c", "key_only_events": true, "subscriptions": [{ "name": "s" }] }]);
    fs::write(shell.path("secret"), format!("{SECRET}\r\n")).unwrap();
    assert_eq!(steps(shell.apply(plain.clone(), "").await), ["create container c", "create subscription s"]);
    let subscription = shell.json("subscription show c s").await;

    // The filter reads items, so each of these two needs the other order of steps.
    for file in [&full, &key_only, &full] {
        let printed = shell.apply(file.clone(), "--force").await.ok();
        assert!(printed.lines().count() == 3 && !printed.contains(SECRET), "{printed}");
        assert_eq!(shell.apply(file.clone(), "").await.ok(), "");
    }
    assert_eq!(shell.json("subscription show c s").await["push_endpoint"], endpoint);
    assert_eq!(shell.json("container show c").await["request_units_per_second"], 400);

    shell.apply(plain.clone(), "").await.fails(5, "webhook");
    shell.apply(plain, "--force").await.ok();
    assert_eq!(shell.json("subscription show c s").await, subscription);
    let (mut reset, mut fresh) = (shell.json("container list").await, shell.json("container create d").await);
    for field in ["name", "etag"] {
        (reset[field], fresh[field]) = Default::default();
    }
    assert_eq!(reset, fresh);
}

#[tokio::test]
async fn nothing_is_expired_or_deleted_without_force() {
    let (node, shell) = empty().await;
    let start = json!({
        "name": "c", "default_time_to_live": "1h", "change_feed": "latest",
        "indexes": [{ "name": "i", "paths": ["/a"] }], "subscriptions": [{ "name": "s" }],
    });
    shell.apply(json!([start, { "name": "spare" }]), "").await.ok();
    node.load([item("a", None), item("b", None)]).await;
    node.advance(120_000);
    let before = shell.everything().await;
    let with = |field: &str, value: Value| {
        let mut container = start.clone();
        container[field] = value;
        json!([{ "name": "harmless" }, container])
    };
    for (file, flags, loss) in [
        (with("default_time_to_live", json!("1m")), "", "expires 2 live items"),
        (with("default_time_to_live", json!("10m")), "", "can shorten the lives of 2 live items"),
        (with("key_only_events", json!(true)), "", "JSON"),
        (with("subscriptions", json!([{ "name": "s", "filter": "c.id = 'a'" }])), "", "filter"),
        (with("event_retention", json!("1h")), "", "retention"),
        (with("change_feed", json!("off")), "", "change feed"),
        (with("indexes", json!(null)), "", r#"delete index "i""#),
        (with("indexes", json!([{ "name": "i", "paths": ["/a"], "unique": true }])), "", "built again"),
        (with("subscriptions", json!([])), "", r#"delete subscription "s""#),
        (with("subscriptions", json!([{ "name": "s", "max_backlog_age": "9d" }])), "", "max_backlog_age"),
        (with("name", json!("c")), "--prune", r#"delete container "spare""#),
    ] {
        shell.apply(file.clone(), flags).await.fails(5, loss).fails(5, "--force");
        let losses = shell.apply(file, &format!("--dry-run --force {flags}")).await.column("loss");
        assert_eq!(losses.iter().filter(|loss| loss.is_string()).count(), 1, "{loss}");
    }
    assert_eq!((shell.everything().await, node.list().await.len()), (before, 2));

    // A longer TTL needs no force, and a container that is not named stays.
    assert_eq!(steps(shell.apply(with("default_time_to_live", json!("2h")), "").await).len(), 2);
    assert_eq!(shell.run("container list").await.column("name"), ["c", "harmless", "spare"]);

    let file = json!([{
        "name": "c", "default_time_to_live": 60, "change_feed": "all-versions",
        "indexes": [{ "name": "i", "paths": ["/b"] }], "subscriptions": [{ "name": "new" }],
    }]);
    shell.apply(file.clone(), "--force --prune").await.ok();
    assert_eq!(node.purged().await.live_item_count, Some(0));
    assert_eq!(shell.json("subscription list c").await["backlog_count"], 2);
    assert_eq!(shell.json("index list c").await["paths"], json!(["/b"]));
    assert_eq!(shell.run("container list").await.column("name"), ["c"]);
    assert_eq!(shell.apply(file, "--prune").await.ok(), "");
}

#[tokio::test]
async fn what_is_fixed_at_creation_is_refused_even_with_force() {
    let (_node, shell) = with_default(None).await;
    let before = shell.everything().await;
    for (field, value) in
        [("shard_count", json!(2)), ("partition_key_path", json!("/k")), ("expire_at_path", json!("/at"))]
    {
        let file = json!([{ "name": "first" }, { "name": "c", field: value }]);
        shell.apply(file, "--force").await.fails(5, field).fails(5, "fixed at creation");
    }
    assert_eq!(shell.everything().await, before);
}

#[tokio::test]
async fn a_fault_anywhere_in_the_file_is_named_and_nothing_is_changed() {
    let (_node, shell) = empty().await;
    for (container, message) in [
        (
            r#"{"name":"c","ttl":5}"#,
            r#"container "c": the field "ttl" is unknown; the fields are name, partition_key_path"#,
        ),
        (r#"{"name":"c","container":"d"}"#, r#""container" is unknown"#),
        (r#"{"name":"c","typo":null}"#, r#""typo" is unknown"#),
        (r#"{"name":"c","indexes":[{"name":"i","path":"/a"}]}"#, r#"index "i" of container "c": the field "path""#),
        (r#"{"name":"c","subscriptions":[{"name":"s","filer":""}]}"#, r#""filer" is unknown"#),
        (r#"{"name":"c","shard_count":1,"shard_count":2}"#, "given twice"),
        (r#"{"name":"default/first"}"#, "named twice"),
        (r#"{"shard_count":1}"#, "entry 2 of containers: it needs a name"),
        (r#"{"name":"c","indexes":{}}"#, "indexes must be a list"),
        (r#"{"name":"c","shard_count":65}"#, "shard_count must be"),
        (r#"{"name":"c","shard_count":1.5}"#, "shard_count"),
        (r#"{"name":"c","key_only_events":"yes"}"#, "key_only_events: invalid type"),
        (r#"{"name":"c","default_time_to_live":0}"#, "default_time_to_live: a TTL is"),
        (r#"{"name":"c","event_retention":"10M"}"#, "minutes or months"),
        (r#"{"name":"c","change_feed":"on"}"#, "one of off, latest, all_versions"),
        (r#"{"name":"c","subscriptions":[{"name":"s","filter":"c.a ="}]}"#, r#"subscription "s" of"#),
        (r#"{"name":"c","subscriptions":[{"name":"s","push_endpoint":"http://127.0.0.1:0/"}]}"#, "push_secret"),
        ("\n{\"name\":\"c\",}", "line 2"),
    ] {
        shell.feed("apply -", format!(r#"{{"containers":[{{"name":"first"}},{container}]}}"#)).await.fails(2, message);
    }
    for (file, message) in
        [("", "not JSON"), ("{}", "list of containers"), (r#"{"container":[]}"#, "unknown"), ("[]", "object")]
    {
        shell.feed("apply - --prune --force", file).await.fails(2, message);
    }
    shell.feed("apply -", b"{\"containers\":[{\"name\":\"caf\xe9\"}]}").await.fails(2, "not valid UTF-8");
    shell.run("apply absent").await.fails(1, "cannot be read");
    assert_eq!(shell.everything().await, "");
}

#[tokio::test]
async fn a_step_that_fails_says_how_far_it_got_and_a_second_run_goes_on() {
    let (node, shell) = with_default(None).await;
    let hook = json!({ "name": "s", "push_endpoint": "http://127.0.0.1:0/", "push_secret": SECRET });
    let failed = shell.apply(json!([{ "name": "d", "partition_key_path": "/k", "subscriptions": [hook] }]), "").await;
    assert_eq!(failed.fails(2, r#"after 1 of 2 changes, could not create subscription "s""#).stdout.lines().count(), 1);

    // Containers are worked on together, and a failure in one neither leaves another half done nor lets any be deleted.
    let other = |number| json!({ "name": format!("n{number}"), "subscriptions": [{ "name": "a" }, { "name": "b" }] });
    let mut many = Vec::from_iter((0..10).map(other));
    many.push(json!({ "name": "d", "partition_key_path": "/k", "subscriptions": [hook] }));
    let failed = shell.apply(many.into(), "--prune --force").await.fails(2, "after 30 of 32 changes");
    assert!(failed.stdout.lines().all(|line| line.contains(r#""action":"create""#)));
    node.on("c").stats().await;

    node.on("d").load([r#"{"id":"a","k":1}"#, r#"{"id":"b","k":1}"#].map(str::to_owned)).await;
    let file = json!([{ "name": "d", "partition_key_path": "/k", "indexes": [{ "name": "i", "paths": ["/v"], "unique": true }] }]);
    shell.apply(file.clone(), "").await.fails(5, r#"index "i" of container "d": the index failed"#);
    shell.apply(file.clone(), "").await.fails(5, "it has failed");
    shell.run("item delete d b --partition-key-json 1").await.ok();
    assert_eq!(steps(shell.apply(file, "--force").await), ["delete index i", "create index i"]);
}
