//! `restore --accept-clock` and `--shed-lead`. They run on PostgreSQL too, as the API tests do.

use std::time::{Duration, SystemTime};

use lapsedb::{Backend, Config, ManualClock, Server, proto::*};

use super::{
    backup::{Site, YEAR, ids, sorted},
    *,
};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

fn serve(location: &str, shell: &Shell) -> Command {
    let mut command = Process::command();
    command.args(location.split(' ')).current_dir(shell.directory.path());
    command
}

async fn serve_at(time: SystemTime, backend: Backend) -> (Server, ManualClock, Client) {
    let clock = ManualClock::new(time);
    let mut config = Config::for_test(&clock);
    config.backend = backend;
    let server = Server::start(config).await.unwrap();
    let client = Client::new(&server.endpoint());
    (server, clock, client)
}

async fn is_unmade(backend: &Backend) -> bool {
    match backend {
        Backend::Directory(path) => !path.exists(),
        Backend::Postgres { url, .. } => {
            let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await.unwrap();
            tokio::spawn(connection);
            client.query_one("SELECT to_regnamespace('lapsedb') IS NULL", &[]).await.unwrap().get(0)
        }
        _ => unreachable!(),
    }
}

async fn lead(process: &mut Process) -> f64 {
    let (_, metrics) = fetch(process.address("http").await, "GET /metrics", "").await;
    metrics.lines().find_map(|line| line.strip_prefix("lapsedb_clock_lead_seconds ")).unwrap().parse().unwrap()
}

fn in_millis(time: SystemTime) -> i64 {
    millis(Some(time.into()))
}

#[tokio::test]
async fn a_backup_over_30_days_old_needs_accept_clock_and_then_serve_does_not() {
    let then = SystemTime::now() - 31 * DAY;
    let site = Site::at(then).await;
    let Site { shell, client, .. } = &site;
    client.create_container(Some(YEAR)).await;
    client.create(item("kept", None)).await.unwrap();
    shell.run("backup backup").await.ok();

    let (location, backend) = site.new_store().await;
    let before = SystemTime::now() - Duration::from_secs(1);
    let refusal = shell.run(&format!("restore backup {location} --force")).await.fails(5, "--accept-clock").stderr;
    let time_after = |words| {
        let time = refusal.split_once(words).unwrap().1.split_once(',').unwrap().0;
        humantime::parse_rfc3339(time).unwrap()
    };
    assert!((before..SystemTime::now()).contains(&time_after("the clock shows ")), "{refusal}");
    assert_eq!(in_millis(time_after("the backup at ")) / 1000, in_millis(then) / 1000);
    assert!(is_unmade(&backend).await);

    shell.run(&format!("restore backup {location} --accept-clock")).await.ok();
    let (_process, restored) = Process::start(&mut serve(&location, shell)).await;
    assert_eq!(restored.list().await, client.list().await);
}

#[tokio::test]
async fn a_younger_backup_needs_no_flag_and_has_no_lead_to_shed() {
    let site = Site::at(SystemTime::now() - 29 * DAY).await;
    site.client.create_container(Some(YEAR)).await;
    site.client.create(item("kept", None)).await.unwrap();
    site.shell.run("backup backup").await.ok();
    for flags in ["", " --shed-lead"] {
        let (location, _) = site.new_store().await;
        site.shell.run(&format!("restore backup {location}{flags}")).await.ok();
        let (_process, restored) = Process::start(&mut serve(&location, &site.shell)).await;
        assert_eq!(restored.list().await, site.client.list().await);
    }
}

/// A site whose time was right an hour ago, when `before` was written, and is now 60 years ahead. That
/// is so far that shedding the lead takes the countdown of `before` back past 1970.
async fn ahead() -> Site {
    let site = Site::at(SystemTime::now() - Duration::from_secs(3600)).await;
    site.client.create_container(Some(61 * YEAR)).await;
    site.client.create(item("before", None)).await.unwrap();
    site.advance(60 * YEAR as u64);
    site
}

#[tokio::test]
async fn the_lead_is_kept_unless_it_is_shed() {
    let site = ahead().await;
    site.shell.run("backup backup").await.ok();
    let year = f64::from(YEAR);
    for (flags, expected) in [("", 59.0 * year..61.0 * year), (" --shed-lead", -1.0..1.0)] {
        let (location, _) = site.new_store().await;
        site.shell.run(&format!("restore backup {location}{flags}")).await.ok();
        let (mut process, restored) = Process::start(&mut serve(&location, &site.shell)).await;
        restored.create(item("new", None)).await.unwrap();
        let lead = lead(&mut process).await;
        assert!(expected.contains(&lead), "{lead}");
    }
}

#[tokio::test]
async fn after_a_shed_lead_everything_has_the_life_that_it_had_left() {
    let site = ahead().await;
    let Site { shell, client, .. } = &site;
    shell.run("container update c --event-retention 10h").await.ok();
    shell.run("subscription create c s --max-backlog-age 20h").await.ok();
    client.load([item("leased", Some(1)), item("waiting", Some(2)), item("own", Some(50_000))]).await;
    client.load([item("inherits", None), item("never", Some(-1))]).await;
    site.advance(2);
    let log = client.log().await;
    assert_eq!(shell.run("subscription pull c s --limit 1 --lease 10m").await.column("id"), ["leased"]);
    // The debt holds up the purge, so `gone` is expired and still stored, under a TTL that is now off.
    let starved = client.on("starved");
    shell.run("container create starved --ttl 1 --request-units 400").await.ok();
    starved.create(item("gone", None)).await.unwrap();
    starved.create(sized("large", 2 << 20).replace(r#""pad":"xxxxxxxxx"#, r#""ttl":-1,"pad":""#)).await.unwrap();
    site.advance(1);
    starved.set_default(None, false).await.unwrap();
    assert_eq!(starved.stats().await.pending_purge_count, Some(1));
    shell.run("backup backup").await.ok();

    let (location, backend) = site.new_store().await;
    let before = SystemTime::now();
    shell.run(&format!("restore backup {location} --shed-lead")).await.ok();
    let restore_times = in_millis(before) - 1000..=in_millis(SystemTime::now());
    // The store's time goes on from that of the restore, since this clock is behind it.
    let (server, clock, restored) = serve_at(before - Duration::from_secs(1), backend).await;
    let there = Shell::new(server.endpoint());
    let now = millis(restored.stats().await.read_time);
    assert!(restore_times.contains(&now), "{now} is not in {restore_times:?}");
    let shed = in_millis(site.clock.now()) - now;

    let (old_items, new_items) = (sorted(client).await, sorted(&restored).await);
    assert_eq!(ids(&restored).await, ["before", "inherits", "never", "own"]);
    for (old, new) in old_items.iter().zip(&new_items) {
        let deadline = |item: &Item| item.expire_time.map(|time| millis(Some(time)));
        assert_eq!((&new.etag, deadline(new)), (&old.etag, deadline(old).map(|time| time - shed)));
        let update_time = millis(old.update_time) - if old.id == "before" { 0 } else { shed };
        assert_eq!(millis(new.update_time), update_time);
        assert_eq!(new.json.parse::<Value>().unwrap()["_ts"], update_time / 1000);
    }
    let etag = old_items[2].etag.clone();
    let touch = TouchItemRequest { container: restored.name(), id: "never".into(), etag, ..Default::default() };
    restored.items().touch_item(touch).await.unwrap();
    let stats = restored.on("starved").stats().await;
    assert_eq!((stats.live_item_count, stats.pending_purge_count), (Some(1), Some(1)));

    let from_first = WatchExpirationsRequest { cursor: log[0].cursor.clone(), ..Default::default() };
    let second = restored.watch(from_first).await.unwrap().take(1).await.remove(0);
    assert_eq!((&second.cursor, millis(second.record_time)), (&log[1].cursor, millis(log[1].record_time) - shed));

    // The lease and both events began one second before the backup.
    let mut age = 1;
    let mut advance_to =
        |seconds: u64| clock.advance(Duration::from_secs(seconds - std::mem::replace(&mut age, seconds)));
    let pull = async || there.run("subscription pull c s --lease 10m").await.column("id");
    advance_to(599);
    assert_eq!(pull().await, ["waiting"]);
    advance_to(600);
    assert_eq!(pull().await, ["leased"]);
    let expired: Vec<_> = restored.on("starved").log().await.into_iter().map(|event| event.item.unwrap().id).collect();
    assert_eq!(expired, ["gone"]);

    advance_to(10 * 3600 - 1);
    assert_eq!(restored.log().await.len(), 2);
    advance_to(10 * 3600 + 2);
    let is_trimmed = async || (restored.stats().await.retained_expiration_count == Some(0)).then_some(());
    eventually("the events to pass retention", is_trimmed).await;

    advance_to(50_000 - 3);
    restored.get("own").await.unwrap();
    advance_to(50_000 - 2);
    assert_eq!(restored.log().await[0].item.as_ref().unwrap().id, "own");

    let dropped = async || there.json("subscription list c").await["dropped_count"].to_string().replace('"', "");
    advance_to(20 * 3600 - 1);
    assert_eq!(dropped().await, "0");
    advance_to(20 * 3600 + 2);
    eventually("the backlog to be dropped", async || (dropped().await == "2").then_some(())).await;

    advance_to(YEAR as u64 - 3);
    restored.get("before").await.unwrap();
    advance_to(YEAR as u64 - 2);
    assert_eq!(restored.log().await.pop().unwrap().item.unwrap().id, "before");
}

#[tokio::test]
async fn a_killed_restore_sheds_the_lead_once_when_it_is_run_again() {
    let site = ahead().await;
    let shell = &site.shell;
    site.client.load((0..3000).map(|id| sized(id, 1000))).await;
    shell.run("backup backup").await.ok();

    // An empty store is made first. A limit on file size then kills the restore a third of the way in.
    serve_at(SystemTime::now(), Backend::Directory(shell.path("data"))).await.0.stop().await;
    let script = r#"ulimit -c 0 -f 1024; exec "$0" restore backup --data-dir data --shed-lead"#;
    let mut limited = Command::new("bash");
    limited.args(["-c", script, env!("CARGO_BIN_EXE_lapsedb")]).env_remove("LAPSEDB_POSTGRES");
    let killed = Job::spawn(limited.current_dir(shell.directory.path())).finish().await;
    assert_eq!(killed.code, None, "{killed:?}");

    let before = in_millis(SystemTime::now());
    shell.run("restore backup --data-dir data --shed-lead").await.ok();
    let (mut process, restored) = Process::start(&mut Process::on(&shell.path("data"))).await;
    assert!(lead(&mut process).await.abs() < 1.0);
    assert_eq!(restored.list().await.len(), 3001);
    let start = millis(restored.get("0").await.unwrap().expire_time) - 61 * i64::from(YEAR) * 1000;
    assert!((before..=in_millis(SystemTime::now())).contains(&start));
}
