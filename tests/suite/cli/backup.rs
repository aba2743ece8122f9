//! Backup and restore. `restore` counts due items by the real clock, so these servers start behind it.

use std::{
    collections::HashSet,
    fs,
    os::unix::fs::PermissionsExt,
    time::{Duration, SystemTime},
};

use lapsedb::{Backend, Config, ManualClock, Server, proto::*};
use tonic::Code;

use super::*;

pub const YEAR: i32 = 365 * 24 * 60 * 60;

pub(super) struct Site {
    pub clock: ManualClock,
    pub shell: Shell,
    server: Server,
    pub client: Client,
}

impl Site {
    pub async fn an_hour_ago() -> Self {
        Self::at(SystemTime::now() - Duration::from_secs(3600)).await
    }

    pub async fn at(time: SystemTime) -> Self {
        let clock = ManualClock::new(time);
        let server = Server::start(Config::for_test(&clock)).await.unwrap();
        Self { shell: Shell::new(server.endpoint()), client: Client::new(&server.endpoint()), server, clock }
    }

    pub fn advance(&self, seconds: u64) {
        self.clock.advance(Duration::from_secs(seconds));
    }

    /// Restores the file `backup` into a new store, and serves that.
    pub async fn restored(&self, flags: &str) -> (Server, Client) {
        let (location, backend) = self.new_store().await;
        self.shell.run(format!("restore backup {location} {flags}").trim_end()).await.ok();
        self.serve(backend).await
    }

    /// The flag that names a store that does not exist yet, and the same store for a server.
    pub async fn new_store(&self) -> (String, Backend) {
        match std::env::var("LAPSEDB_TEST_POSTGRES") {
            Ok(server) => {
                let url = new_database(&server).await;
                (format!("--postgres {url}"), Backend::Postgres { url, authority: None })
            }
            Err(_) => {
                let name = format!("data-{}", self.shell.files().len());
                (format!("--data-dir {name}"), Backend::Directory(self.shell.path(name)))
            }
        }
    }

    pub async fn serve(&self, backend: Backend) -> (Server, Client) {
        let mut config = Config::for_test(&self.clock);
        config.backend = backend;
        let server = Server::start(config).await.unwrap();
        let client = Client::new(&server.endpoint());
        (server, client)
    }
}

/// Backends list in different orders.
pub async fn sorted(client: &Client) -> Vec<Item> {
    let mut items = client.list().await;
    items.sort_by(|left, right| left.id.cmp(&right.id));
    items
}

pub async fn ids(client: &Client) -> Vec<String> {
    sorted(client).await.into_iter().map(|item| item.id).collect()
}

#[tokio::test]
async fn a_backup_is_private_and_replaces_nothing_unasked() {
    let (node, shell) = with_default(None).await;
    node.create(item("a", None)).await.unwrap();
    fs::write(shell.path("backup"), "precious").unwrap();
    shell.run("backup backup").await.fails(4, "--force");
    assert_eq!(fs::read(shell.path("backup")).unwrap(), b"precious");
    shell.run("backup missing/backup").await.fails(1, "cannot be written");
    assert_eq!(shell.json("backup backup --force").await["item_count"], 1);
    assert_eq!(fs::metadata(shell.path("backup")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(shell.json("restore backup --dry-run").await["container_count"], 1);
    assert_eq!(shell.files(), ["backup"]);
}

#[tokio::test]
async fn a_restore_keeps_items_settings_events_subscriptions_and_leases() {
    let site = Site::an_hour_ago().await;
    let Site { shell, client, .. } = &site;
    shell.run(&format!("container create c --ttl {YEAR} --event-retention 9d --request-units 900000")).await.ok();
    shell.run("container create empty --partition-key-path /a/b --key-only-events").await.ok();
    shell.run("subscription create c s --max-backlog-age 30d").await.ok();
    client.load((1..=4).map(|id| item(id, Some(id))).chain([format!("{EXACT}}}")])).await;
    site.advance(4);
    client.load((10..2500).map(|id| item(id, (id % 2 == 0).then_some(-1)))).await;
    site.advance(1);
    let log = client.log().await;
    assert_eq!(shell.run("subscription pull c s --limit 1 --ack").await.column("id"), ["1"]);
    let leased = shell.json("subscription pull c s --limit 1 --lease 1m").await;
    shell.run("backup backup").await.ok();

    let (server, restored) = site.restored("").await;
    let there = Shell::new(server.endpoint());
    assert_eq!(sorted(&restored).await, sorted(client).await);
    assert_eq!(restored.log().await, log);
    for words in ["container list", "subscription list c"] {
        assert_eq!(there.run(words).await.ok(), shell.run(words).await.ok());
    }
    there.run(&format!("subscription ack c s {}", leased["ack_id"].as_str().unwrap())).await.fails(2, "restore");
    assert_eq!(there.run("subscription pull c s --ack").await.column("id"), ["3", "4"]);
    site.advance(60);
    let again = there.json("subscription pull c s --ack").await;
    assert_eq!((&again["id"], &again["attempt"]), (&leased["id"], &2.into()));
    site.advance(YEAR as u64);
    assert_eq!(restored.purged().await.live_item_count, Some(1245));
}

#[tokio::test]
async fn a_backup_under_writes_is_one_instant() {
    let site = Site::an_hour_ago().await;
    let containers = ["a", "m", "z"].map(|name| site.client.on(name));
    for client in &containers {
        client.create_container(None).await;
    }
    containers[1].load((0..2000).map(|id| sized(id, 2000))).await;
    // At any instant, `a` is level with `z` or one round ahead.
    let write = async |round: u64| {
        for client in [&containers[0], &containers[2]] {
            client.upsert(format!(r#"{{"id":"counter","round":{round}}}"#)).await.unwrap();
            client.create(item(round, None)).await.unwrap();
        }
    };
    write(0).await;
    tokio::select! {
        finished = site.shell.run("backup backup") => drop(finished.ok()),
        () = async { for round in 1..u64::MAX { write(round).await } } => unreachable!(),
    }

    let (_server, restored) = site.restored("").await;
    let mut rounds = Vec::new();
    for client in [restored.on("a"), restored.on("z")] {
        let round = client.get("counter").await.unwrap().json.parse::<Value>().unwrap()["round"].as_i64().unwrap();
        let count = client.list().await.len() as i64;
        assert!((1..=2).contains(&(count - round)), "{count} items in round {round}");
        assert_eq!(client.stats().await.live_item_count, Some(count));
        rounds.push(round);
    }
    assert!((0..=1).contains(&(rounds[0] - rounds[1])), "{rounds:?}");
    assert_eq!(restored.on("m").list().await.len(), 2000);
}

#[tokio::test]
async fn shards_and_dead_letters_are_restored_and_an_absolute_deadline_needs_force_even_with_ttl_off() {
    let site = Site::an_hour_ago().await;
    let Site { shell, client, .. } = &site;
    shell.run("container create c --ttl 10m --expire-at /at --shards 5").await.ok();
    let start = millis(client.create(item("own", Some(1))).await.unwrap().update_time) / 1000;
    client.load((0..20).map(|id| item(id, None)).chain([format!(r#"{{"id":"absolute","at":{}}}"#, start + 60)])).await;
    shell.run("subscription create c s").await.ok();
    site.advance(1);
    let ack_ids = vec![shell.json("subscription pull c s --wait 1m").await["ack_id"].as_str().unwrap().to_owned()];
    let (container, subscription) = (client.name(), "s".to_owned());
    let give_up =
        ModifyLeasesRequest { container, subscription, ack_ids, reason: "why".into(), dead_letter: true, lease: None };
    client.expirations().modify_leases(give_up).await.unwrap();
    assert_eq!(shell.json("backup backup").await["container_count"], 1);
    shell.run("check backup").await.ok();
    shell
        .run("restore backup --data-dir data --ttl-off")
        .await
        .fails(5, "1 item would expire at once even with TTL off");
    site.advance(3600);

    let (_server, kept) = site.restored("--ttl-off --force").await;
    assert_eq!((ids(&kept).await.len(), kept.log().await.len()), (20, 2));
    let peek = PeekExpirationsRequest {
        container: kept.name(),
        subscription: "s".into(),
        dead_letters: true,
        ..Default::default()
    };
    assert_eq!(kept.expirations().peek_expirations(peek).await.unwrap().into_inner().expirations[0].reason, "why");
}

#[tokio::test]
async fn due_items_need_force_or_ttl_off() {
    let site = Site::an_hour_ago().await;
    let Site { shell, client, .. } = &site;
    shell.run("container create c --ttl 10m --request-units 400").await.ok();
    client.load([item("due", None), item("own", Some(900)), item("later", Some(YEAR)), item("gone", Some(1))]).await;
    // This debt holds up the purge, so that the backup has an item that is expired and still stored.
    client.create(sized("large", 2 << 20)).await.unwrap();
    site.advance(1);
    assert_eq!(client.stats().await.pending_purge_count, Some(1));
    assert_eq!(shell.json("backup backup").await["item_count"], 5);
    shell.run("restore backup --data-dir data").await.fails(5, "3 items would expire at once");
    assert_eq!(shell.files(), ["backup"]);
    site.advance(3600);

    let (_server, kept) = site.restored("--ttl-off").await;
    assert_eq!(ids(&kept).await, ["due", "large", "later", "own"]);
    site.advance(10);
    assert_eq!(kept.stats().await.container.unwrap().default_time_to_live, None);
    assert_eq!(kept.log().await.into_iter().map(|event| event.item.unwrap().id).collect::<Vec<_>>(), ["gone"]);

    let (server, forced) = site.restored("--force").await;
    Shell::new(server.endpoint()).run("container update c --request-units 0").await.ok();
    assert_eq!(ids(&forced).await, ["later"]);
    assert_eq!(forced.log().await.len(), 4);
}

#[tokio::test]
async fn a_cut_or_damaged_backup_leaves_nothing() {
    let site = Site::an_hour_ago().await;
    site.client.create_container(None).await;
    site.client.load((0..30).map(|id| sized(id, 50_000))).await;
    site.shell.run("backup backup").await.ok();
    let sound = fs::read(site.shell.path("backup")).unwrap();
    let places = [0, 17, 30, sound.len() / 2, sound.len() - 9, sound.len() - 1];
    let flipped = places.map(|place| [&sound[..place], &[!sound[place]], &sound[place + 1..]].concat());
    for bytes in places.map(|place| sound[..place].to_vec()).into_iter().chain(flipped).chain([sound.repeat(2)]) {
        fs::write(site.shell.path("backup"), bytes).unwrap();
        site.shell.run("restore backup --data-dir new/data --force").await.fails(2, "the backup file");
        assert_eq!(site.shell.files(), ["backup"]);
    }
}

#[tokio::test]
async fn a_store_that_is_in_use_or_not_empty_is_refused() {
    let site = Site::an_hour_ago().await;
    site.client.create_container(None).await;
    site.shell.run("backup backup").await.ok();
    let (server, client) = site.serve(Backend::Directory(site.shell.path("data"))).await;
    client.on("other").create_container(None).await;
    site.shell.run("restore backup --data-dir data").await.fails(5, "in use");
    server.stop().await;
    site.shell.run("restore backup --data-dir data --force").await.fails(5, "restore into an empty one");

    let (server, _) = site.serve(Backend::Directory(site.shell.path("data"))).await;
    assert_eq!(Shell::new(server.endpoint()).run("container list").await.column("name"), ["other"]);
}

#[tokio::test]
async fn names_from_after_the_backup_are_refused_and_never_reused() {
    let site = Site::an_hour_ago().await;
    let expire_one = async |client: &Client| {
        let etag = client.create(item("a", None)).await.unwrap().etag;
        site.advance(1);
        (etag, client.log().await.pop().unwrap().cursor)
    };
    let from = |cursor: &str| WatchExpirationsRequest { cursor: cursor.into(), ..Default::default() };
    site.client.create_container(Some(1)).await;
    let (_, before) = expire_one(&site.client).await;
    site.shell.run("backup backup").await.ok();
    let mut later = vec![expire_one(&site.client).await];

    for _ in 0..2 {
        let (_server, restored) = site.restored("").await;
        let (etag, cursor) = expire_one(&restored).await;
        assert_eq!(restored.watch(from(&before)).await.unwrap().take(1).await[0].cursor, cursor);
        for (_, foreign) in &later {
            refused(restored.watch(from(foreign)).await, Code::InvalidArgument, "FOREIGN_CURSOR");
        }
        later.push((etag, cursor));
    }
    let (etags, cursors): (HashSet<_>, HashSet<_>) = later.into_iter().unzip();
    assert_eq!((etags.len(), cursors.len()), (3, 3));
    site.server.stop().await;
}

#[tokio::test]
async fn a_restore_that_is_killed_refuses_to_serve_until_it_is_run_again() {
    let site = Site::an_hour_ago().await;
    let shell = &site.shell;
    site.client.create_container(None).await;
    site.client.load((0..3000).map(|id| sized(id, 5000))).await;
    shell.run("backup backup").await.ok();

    // An empty store is made first. A limit on file size then kills the restore midway. It allows the
    // engine's reserve.
    site.serve(Backend::Directory(shell.path("data"))).await.0.stop().await;
    let mut limited = Command::new("bash");
    limited.args([
        "-c",
        r#"ulimit -c 0 -f 10240; exec "$0" restore backup --data-dir data"#,
        env!("CARGO_BIN_EXE_lapsedb"),
    ]);
    let killed = Job::spawn(limited.env_remove("LAPSEDB_POSTGRES").current_dir(shell.directory.path())).finish().await;
    assert_eq!(killed.code, None, "{killed:?}");
    let mut server = Process::spawn(&mut Process::on(&shell.path("data")));
    assert!(!server.exit().await.success());
    assert!(server.log().contains("has not finished"), "{}", server.log());

    shell.run("restore backup --data-dir data").await.ok();
    let (_server, restored) = site.serve(Backend::Directory(shell.path("data"))).await;
    assert_eq!(restored.list().await, site.client.list().await);
}

#[tokio::test]
async fn a_restore_has_its_indexes_ready_and_enforced() {
    let site = Site::an_hour_ago().await;
    site.shell.json("container create c --partition-key-path /user").await;
    let seat = |id, seat| format!(r#"{{"id":"{id}","user":1,"seat":{seat}}}"#);
    site.client.load((0..2000).map(|id| seat(id, id))).await;
    site.client.create_index("seats", &["/seat"], true).await;
    site.shell.run("backup backup").await.ok();

    let (_server, client) = site.restored("").await;
    let query = "SELECT VALUE c.id FROM c WHERE c.seat = 7".to_owned();
    let request = QueryItemsRequest { container: client.name(), query, ..Default::default() };
    let reply = client.items().query_items(request).await.unwrap().into_inner();
    assert_eq!((reply.rows.len(), reply.request_charge), (1, 1.0));
    refused(client.create(seat(5000, 7)).await, Code::AlreadyExists, "UNIQUE_INDEX_VIOLATED");
}
