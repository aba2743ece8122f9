//! The sync before each reply, and a disk that is full or failing.

use std::{fs, path::Path, process::Command};

use rustix::process::{Resource, Rlimit, Signal, prlimit};
use tempfile::TempDir;
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use crate::support::*;

async fn health(client: &Client) -> ServingStatus {
    HealthClient::new(client.channel.clone()).check(HealthCheckRequest::default()).await.unwrap().into_inner().status()
}

/// Attaches strace to all of a server's threads.
async fn trace(server: &Process, options: &[&str], output: &Path) -> Process {
    let mut strace = Command::new("strace");
    let strace = Process::spawn(strace.args(["-f", "-p", &server.id().to_string(), "-o"]).arg(output).args(options));
    eventually("strace to attach", async || strace.log().contains("attached").then_some(())).await;
    strace
}

#[tokio::test]
#[ignore = "needs strace"]
async fn durable_a_reply_is_sent_only_after_its_sync_has_returned() {
    let directory = TempDir::new().unwrap();
    let (server, client) = Process::start(&mut Process::on(&directory.path().join("data"))).await;
    client.create_container(None).await;
    let output = directory.path().join("trace");
    // Each sync is held up before it starts, so that a reply that did not wait would overtake it.
    let options = [
        "-s",
        "4096",
        "-e",
        "trace=pwrite64,write,writev,sendto,fdatasync",
        "-e",
        "inject=fdatasync:delay_enter=20000",
    ];
    let mut strace = trace(&server, &options, &output).await;
    for write in 0..20 {
        client.create(item(format!("marker-{write}-"), None)).await.unwrap();
    }
    strace.signal(Signal::TERM);
    strace.exit().await;

    let calls = String::from_utf8_lossy(&fs::read(output).unwrap()).into_owned();
    let calls: Vec<&str> = calls.lines().collect();
    for write in 0..20 {
        let marker = format!("marker-{write}-");
        // Only the reply has the system properties.
        let find =
            |reply| calls.iter().position(|call| call.contains(&marker) && call.contains("_etag") == reply).unwrap();
        let between = calls.get(find(false)..find(true)).unwrap_or_default();
        assert!(between.iter().any(|call| call.contains("fdatasync") && call.contains("= 0")), "{marker}");
    }
}

/// Writes until the disk gives out, and checks the server's conduct. Returns what was acknowledged.
async fn write_until_failure(server: &Process, client: &Client) -> usize {
    let mut written = 0;
    let failure = loop {
        assert!(written < 10_000, "the disk never failed");
        match tokio::time::timeout(PATIENCE, client.create(sized(written, 50_000).replace("xxxxxxxxxx", &noise())))
            .await
            .expect("no hang")
        {
            Ok(_) => written += 1,
            Err(status) => break status,
        }
    };
    assert!([Code::Unknown, Code::Unavailable].contains(&failure.code()), "{failure:?}");
    assert!(failure.message().contains("disk is failing"), "{failure:?}");

    refused(client.create(item("later", None)).await, Code::Unavailable, "STORAGE_FAILED");
    refused(client.get(&written.to_string()).await, Code::NotFound, "ITEM_NOT_FOUND");
    client.get("before").await.unwrap();
    eventually("NOT_SERVING", async || (health(client).await == ServingStatus::NotServing).then_some(())).await;
    eventually("the log line", async || server.log().contains("storage is failing").then_some(())).await;
    written
}

fn noise() -> String {
    format!("{:010}", rand::random::<u32>())
}

async fn start(directory: &Path) -> (Process, Client) {
    let (server, client) = Process::start(&mut Process::on(directory)).await;
    client.create_container(None).await;
    client.create(item("before", None)).await.unwrap();
    assert_eq!(health(&client).await, ServingStatus::Serving);
    (server, client)
}

async fn restart_and_check(mut server: Process, directory: &Path, written: usize) {
    server.signal(Signal::TERM);
    server.exit().await;
    let (_server, client) = Process::start(&mut Process::on(directory)).await;
    let stored: std::collections::HashSet<_> = client.list().await.into_iter().map(|item| item.id).collect();
    assert!(
        (0..written).all(|id| stored.contains(&id.to_string()))
            && stored.contains("before")
            && !stored.contains("later")
    );
    client.create(item("later", None)).await.unwrap();
}

#[tokio::test]
async fn durable_when_files_can_grow_no_further() {
    let directory = TempDir::new().unwrap();
    let (server, client) = start(directory.path()).await;
    prlimit(Some(server.id()), Resource::Fsize, Rlimit { current: Some(50_000), maximum: None }).unwrap();
    let written = write_until_failure(&server, &client).await;
    restart_and_check(server, directory.path(), written).await;
}

#[tokio::test]
#[ignore = "needs strace"]
async fn durable_when_a_sync_fails() {
    let directory = TempDir::new().unwrap();
    let data = directory.path().join("data");
    let (server, client) = start(&data).await;
    let options = ["-e", "trace=fdatasync", "-e", "inject=fdatasync:error=EIO:when=5+"];
    let _strace = trace(&server, &options, &directory.path().join("trace")).await;
    assert_eq!(write_until_failure(&server, &client).await, 4);
    restart_and_check(server, &data, 4).await;
}

pub struct Tmpfs(pub TempDir);

impl Tmpfs {
    pub fn mount(&self, options: &str) {
        assert!(
            Command::new("mount")
                .args(["-t", "tmpfs", "-o", options, "tmpfs"])
                .arg(self.0.path())
                .status()
                .unwrap()
                .success()
        );
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.0.path()).status();
    }
}

#[tokio::test]
#[ignore = "needs root, to mount a small file system"]
async fn a_full_disk_refuses_only_writes_that_add_data_and_heals_without_a_restart() {
    let disk = Tmpfs(TempDir::new().unwrap());
    disk.mount("size=100m");
    let data = disk.0.path().join("data");
    let (server, client) = start(&data).await;
    let fill = async |first: usize| {
        for id in first..first + 10_000 {
            let outcome = client.create(sized(id, 200_000)).await;
            if outcome.is_err() {
                refused(outcome, Code::ResourceExhausted, "DISK_FULL");
                return id;
            }
        }
        panic!("the disk never filled");
    };
    let accepts_writes = async || client.upsert(item("probe", None)).await.ok().map(drop);
    let brief = client.on("brief");
    brief.create_container(None).await;
    brief.create(item("expires", None)).await.unwrap();

    // The store's own data fills the disk, and deleting half of it makes room. No file is wholly dead then.
    let written = fill(0).await;
    assert!(written > 250, "{written}");
    client.touch("before", None).await.unwrap();
    assert_eq!(health(&client).await, ServingStatus::Serving);
    for id in (0..written).step_by(2) {
        client.delete(&id.to_string()).await.unwrap();
    }
    eventually("room after the deletes", accepts_writes).await;

    // Another program takes all that is left. Deletes and expiry go on.
    let other = disk.0.path().join("other");
    assert_eq!(fs::write(&other, vec![1; 100 << 20]).unwrap_err().kind(), std::io::ErrorKind::StorageFull);
    let last = fill(written).await;
    client.delete("1").await.unwrap();
    brief.set_default(Some(1), true).await.unwrap();
    assert_eq!(brief.watch_all().await.take(1).await.len(), 1);
    fs::remove_file(other).unwrap();
    eventually("room after the other file has gone", accepts_writes).await;
    assert!(server.log().contains("the disk is full") && server.log().contains("has room again"));

    drop(server);
    let (_server, client) = Process::start(&mut Process::on(&data)).await;
    let mut stored: Vec<usize> = client.list().await.iter().filter_map(|item| item.id.parse().ok()).collect();
    stored.sort_unstable();
    assert!(stored.into_iter().eq((3..written).step_by(2).chain(written..last)));
}
