//! `lapsedb check`, on real files that are damaged in every way.

use std::{collections::BTreeMap, fs, time::Duration};

use lapsedb::{Backend, Config, ManualClock, Server};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;

const DAMAGED: Option<i32> = Some(8);
const ERASE_WITHIN: Duration = Duration::from_secs(100);

struct Site {
    clock: ManualClock,
    shell: Shell,
}

impl Site {
    /// The directory `data` and the file `backup` hold 300 items in `c` and 2,000 in `d`, and 100 expirations, of
    /// which 10 are leased. The directory `killed` has them in its WAL, and `data` in a table and a value file.
    async fn new() -> Self {
        let mut site = Self { clock: ManualClock::default(), shell: Shell::new("") };
        let (server, client) = site.serve("data").await;
        client.create_container(Some(3600)).await;
        site.shell.run("subscription create c s").await.ok();
        client.load((0..100).map(|number| item(format!("brief{number}"), Some(1)))).await;
        for size in [100, 400] {
            client.load((0..300).map(|number| sized(format!("{number:03}"), size))).await;
        }
        site.clock.advance(Duration::from_secs(1));
        assert_eq!(client.log().await.len(), 100);
        site.shell.run("subscription pull c s --limit 10").await.ok();
        site.shell.run("container create d").await.ok();
        let others: String = (0..2000).map(|number| sized(format!("d{number}"), 400) + "\n").collect();
        site.shell.feed("import d -", others).await.ok();
        site.shell.run("backup backup").await.ok();
        site.shell.run("check data").await.fails(5, "in use by another lapsedb process");
        site.copy("data", "killed");
        site.clock.advance(ERASE_WITHIN);
        let is_erased = || !site.shell.path("data/engine/0000000000000000.wal").exists();
        eventually("an erasure", async || is_erased().then_some(())).await;
        server.stop().await;
        site
    }

    async fn serve(&mut self, directory: &str) -> (Server, Client) {
        let mut config = Config::for_test(&self.clock);
        config.backend = Backend::Directory(self.shell.path(directory));
        config.erase_within = ERASE_WITHIN;
        let server = Server::start(config).await.unwrap();
        self.shell.endpoint = server.endpoint();
        (server, Client::new(&self.shell.endpoint))
    }

    /// The files that hold data, by their path within the directory.
    fn read(&self, directory: &str) -> BTreeMap<String, Vec<u8>> {
        let names = fs::read_dir(self.shell.path(directory).join("engine")).unwrap();
        let names = names.map(|entry| format!("engine/{}", entry.unwrap().file_name().display()));
        let names = names.filter(|name| !name.contains("reserve")).chain(["format".into(), "high-water".into()]);
        names.map(|name| (name.clone(), fs::read(self.shell.path(directory).join(name)).unwrap())).collect()
    }

    fn copy(&self, from: &str, to: &str) {
        let _ = fs::remove_dir_all(self.shell.path(to));
        fs::create_dir_all(self.shell.path(to).join("engine")).unwrap();
        self.read(from).iter().for_each(|(name, bytes)| fs::write(self.shell.path(to).join(name), bytes).unwrap());
    }

    fn flip(&self, file: &str, offset: impl FnOnce(&[u8]) -> usize) {
        let mut bytes = fs::read(self.shell.path(file)).unwrap();
        let offset = offset(&bytes);
        bytes[offset] ^= 4;
        fs::write(self.shell.path(file), bytes).unwrap();
    }

    fn only(&self, directory: &str, suffix: &str) -> String {
        let mut names: Vec<_> = self.read(directory).into_keys().filter(|name| name.ends_with(suffix)).collect();
        assert_eq!(names.len(), 1, "{names:?}");
        format!("{directory}/{}", names.remove(0))
    }

    /// Salvages into `new`, which must be sound, and returns the faults and the counts of items and expirations.
    async fn salvage(&self, path: &str) -> (String, [u64; 2]) {
        let _ = fs::remove_dir_all(self.shell.path("new"));
        let finished = self.shell.run(&format!("check {path} --salvage new")).await;
        let (faults, summary) = finished.stdout.split_at(finished.stdout.rfind('{').expect(&finished.stderr));
        assert_eq!(finished.code, if faults.is_empty() { Some(0) } else { DAMAGED }, "{finished:?}");
        let counts = |summary: Value| ["item_count", "expiration_count"].map(|name| summary[name].as_u64().unwrap());
        let again = self.shell.run("check new").await;
        assert_eq!(again.code, Some(0), "{again:?} after {finished:?}");
        assert_eq!(counts(again.stdout.parse().unwrap()), counts(summary.parse().unwrap()));
        (faults.to_owned(), counts(summary.parse().unwrap()))
    }
}

fn find(bytes: &[u8], text: &str) -> usize {
    memchr::memmem::rfind(bytes, text.as_bytes()).unwrap()
}

#[tokio::test]
async fn what_is_sound_passes_unchanged_and_is_copied_whole() {
    let mut site = Site::new().await;
    let (server, _) = site.serve("data").await;
    let items = site.shell.run("export c").await.ok();
    server.stop().await;
    for path in ["data", "killed", "backup"] {
        let before = [site.read("data"), site.read("killed")];
        assert_eq!(site.salvage(path).await, (String::new(), [2300, 100]));
        assert!(before == [site.read("data"), site.read("killed")]);

        let (server, client) = site.serve("new").await;
        assert_eq!(site.shell.run("export c").await.ok(), items);
        assert_eq!(client.log().await.len(), 100);
        assert_eq!(site.shell.json("subscription show c s").await["backlog_count"], 100);
        server.stop().await;
    }
    site.shell.run("check data --salvage new").await.fails(5, "already holds a store");
    site.shell.run("check . --salvage unmade").await.fails(5, "holds no store");
    site.shell.run("check absent --salvage unmade").await.fails(2, "cannot be read");
    assert!(!site.shell.path("unmade").exists());
}

#[tokio::test]
async fn a_damaged_body_is_named_and_costs_only_its_item() {
    let site = Site::new().await;
    site.flip(&site.only("data", ".values"), |bytes| find(bytes, r#""id":"123""#));
    let (faults, counts) = site.salvage("data").await;
    let fault: Value = faults.parse().unwrap();
    assert_eq!([&fault["container"], &fault["id"], &fault["partition_key"]], ["c", "123", "123"]);
    assert_eq!(counts, [2299, 100]);
}

#[tokio::test]
async fn any_damage_to_a_table_is_found_and_most_costs_no_item() {
    let (site, mut random) = (Site::new().await, StdRng::seed_from_u64(1));
    let mut whole_count = 0;
    for _ in 0..25 {
        site.copy("data", "hit");
        let table = site.only("hit", ".sst");
        site.flip(&table, |bytes| random.random_range(0..bytes.len() * 9 / 10));
        let (faults, [item_count, _]) = site.salvage("hit").await;
        assert!(faults.contains(&table["hit/".len()..]), "{faults}");
        // The expiry index stands in for a lost block of headers, and the other way round.
        whole_count += u32::from(item_count == 2300);
        assert!(item_count == 2300 || faults.contains("the item is lost") || faults.contains("index pages"));
    }
    assert!(whole_count >= 12, "{whole_count}");
}

#[tokio::test]
async fn lost_expirations_leave_no_gap_in_the_log() {
    let mut site = Site::new().await;
    site.flip(&site.only("data", ".sst"), |bytes| find(bytes, "brief50"));
    let (faults, [_, event_count]) = site.salvage("data").await;
    assert!(faults.contains("the expirations ") && event_count == 100, "{faults}");
    let (_server, client) = site.serve("new").await;
    let log = client.log().await;
    assert!(log.iter().all(|event| event.damaged == event.item.as_ref().unwrap().id.is_empty()));
    assert!(log.len() == 100 && (1..=48).contains(&log.iter().filter(|event| event.damaged).count()));
}

#[tokio::test]
async fn the_commits_after_a_damaged_one_are_kept() {
    let site = Site::new().await;
    site.flip(&site.only("killed", ".wal"), |bytes| find(bytes, r#""id":"123""#));
    let (faults, [item_count, event_count]) = site.salvage("killed").await;
    assert!(faults.contains("the WAL is damaged from position"), "{faults}");
    assert!(item_count >= 2000 && event_count == 100, "{faults}");
}

#[tokio::test]
async fn any_file_may_be_missing_or_empty() {
    let site = Site::new().await;
    for name in site.read("data").into_keys() {
        for spoil in [|path| fs::remove_file(path), |path| fs::write(path, "")] {
            site.copy("data", "hit");
            spoil(site.shell.path("hit").join(&name)).unwrap();
            let (faults, [item_count, _]) = site.salvage("hit").await;
            let was_empty = fs::read(site.shell.path("data").join(&name)).unwrap().is_empty();
            assert!(!faults.is_empty() || was_empty, "{name}");
            assert!(item_count == 2300 || name.starts_with("engine/") && !name.ends_with(".wal"), "{name}: {faults}");
        }
    }
}

#[tokio::test]
async fn a_damaged_backup_loses_one_frame_and_mixes_no_containers() {
    let mut site = Site::new().await;
    let sound = fs::read(site.shell.path("backup")).unwrap();
    let mut frames = vec![19];
    while let Some(length) = sound[*frames.last().unwrap()..].first_chunk() {
        frames.push(frames.last().unwrap() + 8 + u32::from_be_bytes(*length) as usize);
    }
    // Start; the shard, items, events and leases of c; the shard and three frames of items of d; End.
    assert!(frames.len() >= 10, "{frames:?}");
    for [start, end] in frames.array_windows() {
        for offset in [start + 4, end - 1] {
            fs::write(site.shell.path("hit"), &sound).unwrap();
            site.flip("hit", |_| offset);
            let (faults, [item_count, _]) = site.salvage("hit").await;
            assert_eq!(faults.matches("is damaged in the part").count(), 1, "{faults}");
            assert!(item_count >= 2300 - 1024, "{faults}");
        }
        let (server, _) = site.serve("new").await;
        assert!(!site.shell.run("export c").await.stdout.contains(r#""id":"d"#));
        server.stop().await;
    }
    fs::write(site.shell.path("cut"), &sound[..sound.len() - 100]).unwrap();
    let (faults, [item_count, _]) = site.salvage("cut").await;
    assert!(faults.contains("cut short") && faults.contains("it counts 2000 items") && item_count > 300, "{faults}");
}
