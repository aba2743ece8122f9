//! Upgrades of the data directory and the backup that [`format1`] describes.
//!
//! They are from 2020, so the real program upgrades the directory and then refuses the clock. It
//! expires nothing, and a server on a clock of that time can check what it left.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use lapsedb::{Backend, Server};
use rustix::process::Signal;
use tempfile::TempDir;
use tonic::Code;

use super::{copy_directory, disk::Tmpfs, files};
use crate::support::{
    format1::{Fixture, Origin},
    *,
};

const DRAFT: &str = "format-2.draft";

async fn check(fixture: &Fixture, directory: &Path) {
    let answers = fixture.answers("data.json");
    let (server, clock, client) = answers.serve(Backend::Directory(directory.to_owned())).await;
    answers.check_reads(&client).await;
    assert_eq!(client.on("ballast").list().await.len(), 18);
    answers.check_writes(&client, &clock, Origin::Upgrade).await;
    server.stop().await;
}

/// The cheaper part of [`check`], for tests that repeat it.
async fn check_finished(fixture: &Fixture, directory: &Path) {
    let answers = fixture.answers("data.json");
    let (server, _, client) = answers.serve(Backend::Directory(directory.to_owned())).await;
    answers.check_reads(&client).await;
    for id in ["victim", "0", "16"] {
        client.on("ballast").get(id).await.unwrap();
    }
    server.stop().await;
    assert_eq!(names(directory), ["engine", "format", "high-water", "lock"]);
    assert_eq!(format(directory), "lapsedb 2\n");
}

fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn format(directory: &Path) -> String {
    fs::read_to_string(directory.join("format")).unwrap()
}

fn checksums(directory: &Path) -> BTreeMap<PathBuf, u32> {
    files(directory).into_iter().map(|path| (path.clone(), crc32fast::hash(&fs::read(path).unwrap()))).collect()
}

fn copy(directory: &Path) -> TempDir {
    let copy = TempDir::new().unwrap();
    copy_directory(directory, copy.path());
    copy
}

/// Returns all that the program said.
async fn refusal(command: &mut Command) -> String {
    let mut process = Process::spawn(command);
    assert!(process.exit().await.code().is_some_and(|code| code != 0), "{}", process.log());
    process.log()
}

async fn upgrade(directory: &Path) {
    let log = refusal(&mut Process::on(directory)).await;
    assert!(log.contains("has been upgraded to format 2") && log.contains("--accept-clock"), "{log}");
}

async fn assert_refused_and_unchanged(command: &mut Command, directory: &Path, words: &[&str]) {
    let before = (names(directory), checksums(directory));
    let log = refusal(command).await;
    assert!(words.iter().all(|words| log.contains(words)), "{log}");
    assert_eq!((names(directory), checksums(directory)), before);
}

fn restore(fixture: &Fixture, directory: &Path) -> Command {
    let mut command = lapsedb();
    command.args(["restore", "--force", "--accept-clock"]).arg(fixture.path("backup")).arg("--data-dir").arg(directory);
    command
}

/// The real program, under a limit on the size of files.
fn limited(kibibytes: u32, directory: &Path) -> Command {
    let mut command = Command::new("bash");
    let script = format!(r#"ulimit -f {kibibytes}; exec "$0" serve --listen 127.0.0.1:0 --data-dir "$1""#);
    command.env_remove("LAPSEDB_POSTGRES").args(["-c", &script, env!("CARGO_BIN_EXE_lapsedb")]).arg(directory);
    command
}

#[tokio::test]
async fn a_directory_keeps_all_that_the_old_program_gave_out() {
    let fixture = Fixture::unpack();
    let data = fixture.path("data");
    let holds_deleted_item = || {
        let holds = |path| memchr::memmem::find(&fs::read(path).unwrap(), b"of a deleted container").is_some();
        files(&data).into_iter().any(holds)
    };
    assert!(holds_deleted_item());
    upgrade(&data).await;
    assert!(!holds_deleted_item());
    check(&fixture, &data).await;
}

#[tokio::test]
async fn a_backup_keeps_all_but_its_ack_ids() {
    let fixture = Fixture::unpack();
    let output = restore(&fixture, &fixture.path("restored")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let answers = fixture.answers("data.json");
    let (server, clock, client) = answers.serve(Backend::Directory(fixture.path("restored"))).await;
    client.on("deleted").delete_container(true).await.unwrap();
    answers.check_reads(&client).await;
    answers.check_writes(&client, &clock, Origin::Restore).await;
    server.stop().await;
}

#[tokio::test]
async fn an_upgrade_goes_on_from_the_state_after_each_step() {
    fn rename(data: &Path, name: &str) {
        fs::rename(data.join(DRAFT).join(name), data.join(name)).unwrap();
    }
    let fixture = Fixture::unpack();
    let upgraded = copy(&fixture.path("data"));
    upgrade(upgraded.path()).await;

    let steps: [&dyn Fn(&Path); 12] = [
        &|data| fs::create_dir(data.join(DRAFT)).unwrap(),
        &|data| copy_directory(upgraded.path(), &data.join(DRAFT)),
        &|data| fs::write(data.join("format.new"), "lapsedb 2\n").unwrap(),
        &|data| fs::rename(data.join("format.new"), data.join("format")).unwrap(),
        &|data| fs::remove_file(data.join("engine/manifest")).unwrap(),
        &|data| fs::remove_dir_all(data.join("engine")).unwrap(),
        &|data| rename(data, "engine"),
        &|data| fs::remove_file(data.join("high-water")).unwrap(),
        &|data| rename(data, "high-water"),
        &|data| fs::remove_file(data.join(DRAFT).join("format")).unwrap(),
        &|data| fs::remove_file(data.join(DRAFT).join("lock")).unwrap(),
        &|data| fs::remove_dir(data.join(DRAFT)).unwrap(),
    ];
    for step in steps {
        step(&fixture.path("data"));
        check_finished(&fixture, copy(&fixture.path("data")).path()).await;
    }
}

#[tokio::test]
async fn an_upgrade_that_is_killed_again_and_again_gives_the_same() {
    let fixture = Fixture::unpack();
    let start = Instant::now();
    upgrade(copy(&fixture.path("data")).path()).await;
    let duration = start.elapsed();

    let (mut interrupted, mut rounds) = (0, 0);
    while interrupted < 10 {
        rounds += 1;
        assert!(rounds <= 100, "only {interrupted} kills came during an upgrade");
        let data = copy(&fixture.path("data"));
        let before = checksums(data.path());
        for _ in 0..6 {
            let mut process = Process::spawn(&mut Process::on(data.path()));
            tokio::time::sleep(duration.mul_f64(rand::random())).await;
            process.signal(Signal::KILL);
            process.exit().await;
            interrupted += usize::from(data.path().join(DRAFT).exists());
            if format(data.path()) != "lapsedb 1\n" {
                break;
            }
            // The old program can still open it.
            let after = checksums(data.path());
            assert!(before.iter().all(|(path, checksum)| after.get(path) == Some(checksum)));
        }
        check_finished(&fixture, data.path()).await;
    }
}

#[tokio::test]
async fn a_write_that_fails_changes_no_file() {
    let fixture = Fixture::unpack();
    let data = fixture.path("data");
    // The first fails as the draft is made, and the others in its first and in a later commit.
    for kibibytes in [0, 100, 10_000] {
        let words = ["disk is full or failing; nothing was changed", "File too large"];
        assert_refused_and_unchanged(&mut limited(kibibytes, &data), &data, &words).await;
    }
    check(&fixture, &data).await;
}

#[tokio::test]
#[ignore = "needs root, to mount a small file system"]
async fn too_little_room_changes_no_file_and_the_room_asked_for_is_enough() {
    let fixture = Fixture::unpack();
    let disk = Tmpfs(TempDir::new().unwrap());
    let data = disk.0.path();
    disk.mount("size=30m");
    copy_directory(&fixture.path("data"), data);
    let words = ["needs 28 MB of free space", "MB; nothing was changed"];
    assert_refused_and_unchanged(&mut Process::on(data), data, &words).await;
    disk.mount("remount,size=45m");
    check(&fixture, data).await;
}

#[tokio::test]
async fn a_damaged_body_costs_only_its_item() {
    let fixture = Fixture::unpack();
    let segment = fixture.path("data/engine/0000000000000000.log");
    let mut bytes = fs::read(&segment).unwrap();
    let place = memchr::memmem::find(&bytes, b"damage here").unwrap();
    bytes[place] ^= 1;
    fs::write(segment, bytes).unwrap();
    let log = refusal(&mut Process::on(&fixture.path("data"))).await;
    assert_eq!(log.matches("a damaged body is left behind").count(), 1, "{log}");

    let (server, _, client) = fixture.answers("data.json").serve(Backend::Directory(fixture.path("data"))).await;
    let ballast = client.on("ballast");
    refused(ballast.get("victim").await, Code::DataLoss, "DATA_DAMAGED");
    ballast.upsert(item("victim", None)).await.unwrap();
    server.stop().await;
    check(&fixture, &fixture.path("data")).await;
}

#[tokio::test]
async fn other_damage_is_refused_and_changes_no_file() {
    let fixture = Fixture::unpack();
    let data = fixture.path("data");
    let run = files(&data).into_iter().find(|path| path.extension().is_some_and(|ending| ending == "run")).unwrap();
    let mut bytes = fs::read(&run).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(run, bytes).unwrap();
    assert_refused_and_unchanged(&mut Process::on(&data), &data, &["is damaged", ".run fails a checksum"]).await;
}

#[tokio::test]
async fn a_directory_that_an_old_server_has_open_is_refused() {
    let fixture = Fixture::unpack();
    let data = fixture.path("data");
    // This is the lock that the old program holds.
    let lock = File::open(data.join("lock")).unwrap();
    lock.try_lock().unwrap();
    assert_refused_and_unchanged(&mut Process::on(&data), &data, &["in use by another lapsedb process"]).await;
}

#[tokio::test]
async fn a_restore_does_not_upgrade_a_directory_that_it_refuses() {
    let fixture = Fixture::unpack();
    let data = fixture.path("data");
    assert_refused_and_unchanged(&mut restore(&fixture, &data), &data, &["restore into an empty one"]).await;
}

#[tokio::test]
async fn an_operators_own_files_are_kept() {
    let fixture = Fixture::unpack();
    let kept = fixture.path("data/upgrade/backup");
    fs::create_dir(fixture.path("data/upgrade")).unwrap();
    fs::write(&kept, "precious").unwrap();
    let (config, _clock) = fixture.answers("data.json").config(Backend::Directory(fixture.path("data")));
    Server::start(config).await.unwrap().stop().await;
    assert_eq!((format(&fixture.path("data")), fs::read(kept).unwrap()), ("lapsedb 2\n".into(), b"precious".into()));
}
