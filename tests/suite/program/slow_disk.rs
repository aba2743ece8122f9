//! A disk that is slow or hangs: stopping on one, and callers that give up waiting for it.

use std::{collections::HashSet, fs, path::PathBuf, process::Command, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use lapsedb::proto::*;
use rustix::process::Signal;
use tempfile::TempDir;
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};
use tonic::{Code, Status};

use crate::support::*;

/// Ample time for the server to act on what it has been sent, where nothing shows that it has.
const MOMENT: Duration = Duration::from_millis(500);

/// A server with the container `c`.
struct Served {
    server: Process,
    client: Client,
    directory: TempDir,
}

/// strace, attached to a server. The delays end when it is dropped.
struct Delays {
    _strace: Process,
    trace: PathBuf,
}

/// A write whose sync does not return until it is released.
struct HungCommit {
    delays: Delays,
    write: JoinHandle<Result<Item, Status>>,
}

impl Served {
    async fn start() -> Self {
        let directory = TempDir::new().unwrap();
        let (server, client) = Process::start(&mut Process::on(&directory.path().join("data"))).await;
        client.create_container(None).await;
        Self { server, client, directory }
    }

    /// Starts another server on the data of one that has exited.
    async fn restart(&mut self) {
        (self.server, self.client) = Process::start(&mut Process::on(&self.directory.path().join("data"))).await;
    }

    /// Holds up each of these system calls for so many milliseconds before it starts.
    async fn delay(&self, delays: &[(&str, u32)]) -> Delays {
        let (mut command, trace) = (Command::new("strace"), self.directory.path().join("trace"));
        command.args(["-f", "-s", "4096", "-p", &self.server.id().to_string(), "-o"]).arg(&trace);
        command.arg("--trace=pread64,pwrite64,fdatasync,exit_group");
        command.args(delays.iter().map(|(call, millis)| format!("--inject={call}:delay_enter={millis}ms")));
        let strace = Process::spawn(&mut command);
        eventually("strace to attach", async || strace.log().contains("attached").then_some(())).await;
        Delays { _strace: strace, trace }
    }

    async fn hang_a_commit(&self) -> HungCommit {
        let (delays, client) = (self.delay(&[("fdatasync", 120_000)]).await, self.client.clone());
        let write = tokio::spawn(async move { client.create(item("hung-write", None)).await });
        delays.until_traced("hung-write").await;
        HungCommit { delays, write }
    }

    /// Asserts that none of [`writes`] has been applied.
    async fn assert_unchanged(&self) {
        // A container's commands run in order, so these come after any that the server kept.
        self.client.create(item("marker", None)).await.unwrap();
        let mut applied: Vec<_> = self.client.list().await.into_iter().map(|item| item.id).collect();
        applied.retain(|id| id != "hung-write" && id != "marker");
        if self.client.on("new").create_container_with(Default::default()).await.is_err() {
            applied.push("a new container".into());
        }
        if self.client.stats().await.container.unwrap().default_time_to_live.is_some() {
            applied.push("a default TTL".into());
        }
        assert_eq!(applied, [""; 0], "these were applied");
    }
}

impl Delays {
    async fn until_traced(&self, text: &str) {
        let is_traced = || String::from_utf8_lossy(&fs::read(&self.trace).unwrap()).contains(text);
        eventually(text, async || is_traced().then_some(())).await;
    }
}

impl HungCommit {
    async fn release(self) {
        drop(self.delays);
        self.write.await.unwrap().unwrap();
    }
}

/// A write of each kind, with its method.
fn writes() -> [(&'static str, Bytes); 5] {
    let container = || "c".to_owned();
    let create =
        |id| vec![Operation { r#type: OperationType::Create.into(), json: item(id, None), ..Default::default() }];
    let batch = ExecuteBatchRequest {
        container: container(),
        partition_key: Some("batch".into()),
        operations: create("batch"),
    };
    let default = SetDefaultTimeToLiveRequest { container: container(), seconds: 3600, ..Default::default() };
    let new = CreateContainerRequest { container: "new".into(), ..Default::default() };
    [
        ("ItemService/CreateItem", framed(&CreateItemRequest { container: container(), json: item("unary", None) })),
        ("ItemService/ExecuteBatch", framed(&batch)),
        ("ItemService/BulkWrite", framed(&BulkWriteRequest { container: container(), operations: create("bulk") })),
        ("AdminService/SetDefaultTimeToLive", framed(&default)),
        ("AdminService/CreateContainer", framed(&new)),
    ]
}

async fn send_writes(raw: &RawClient, headers: &[(&str, &str)]) -> Vec<RawCall> {
    join_all(writes().map(|(method, body)| raw.send(method, headers, body))).await
}

/// The caller stays and resets nothing, so only the server can enforce the timeout.
#[tokio::test]
#[ignore = "needs strace"]
async fn a_write_that_times_out_behind_a_slow_commit_is_told_so_and_never_applied() {
    let mut served = Served::start().await;
    let raw = RawClient::connect(served.server.address("grpc").await).await;
    let commit = served.hang_a_commit().await;
    let mut calls = send_writes(&raw, &[("grpc-timeout", "300m")]).await;
    let answers = join_all(calls.iter_mut().map(|call| timeout(Duration::from_secs(5), call.end()))).await;
    commit.release().await;

    served.assert_unchanged().await;
    for answer in answers {
        refused(answer.expect("an answer while the commit hangs"), Code::DeadlineExceeded, "DEADLINE_EXCEEDED");
    }
}

#[tokio::test]
#[ignore = "needs strace"]
async fn a_write_that_is_cancelled_behind_a_slow_commit_is_never_applied() {
    let mut served = Served::start().await;
    let raw = RawClient::connect(served.server.address("grpc").await).await;
    let commit = served.hang_a_commit().await;
    let mut calls = send_writes(&raw, &[]).await;
    sleep(MOMENT).await;
    calls.iter_mut().for_each(RawCall::reset);
    sleep(MOMENT).await;
    commit.release().await;
    served.assert_unchanged().await;
}

#[tokio::test]
#[ignore = "needs strace"]
async fn a_write_whose_connection_closes_behind_a_slow_commit_is_never_applied() {
    let mut served = Served::start().await;
    let raw = RawClient::connect(served.server.address("grpc").await).await;
    let commit = served.hang_a_commit().await;
    let _calls = send_writes(&raw, &[]).await;
    sleep(MOMENT).await;
    drop(raw);
    sleep(MOMENT).await;
    commit.release().await;
    served.assert_unchanged().await;
}

#[tokio::test]
#[ignore = "needs strace"]
async fn sigterm_exits_within_five_seconds_though_a_sync_hangs() {
    let mut served = Served::start().await;
    served.client.create(item("acknowledged", None)).await.unwrap();
    let commit = served.hang_a_commit().await;
    served.server.signal(Signal::TERM);
    // strace keeps the thread that it delays from ending, so the exit is seen in its trace first.
    let exit = timeout(Duration::from_secs(5), commit.delays.until_traced("exit_group(")).await;
    exit.expect("an exit within five seconds");
    drop(commit.delays);
    assert_eq!(served.server.exit().await.code(), Some(0));
    commit.write.await.unwrap().expect_err("a write that was never synced is not acknowledged");

    served.restart().await;
    served.client.get("acknowledged").await.unwrap();
}

/// A shutdown that saved statistics by itself could overwrite the record that the touch commits, and
/// so hand out the touch's revision again. Bodies are stored by revision.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs strace"]
async fn durable_sigterm_on_a_slow_disk_reuses_no_revision() {
    let mut served = Served::start().await;
    let (client, doomed) = (served.client.clone(), served.client.on("doomed"));
    doomed.create_container(None).await;
    // A touch with a new `ttl` reads it, and it is long enough to come from a file, which the delay slows.
    let original = client.create(sized("touched", 1000)).await.unwrap();
    let others: Vec<_> = (0..300).map(|name| client.on(&name.to_string())).collect();
    join_all(others.iter().map(|other| other.create_container(None))).await;
    // A refused write is charged, and leaves statistics that are not yet saved.
    for each in others.iter().chain([&client]) {
        refused(each.delete("absent").await, Code::NotFound, "ITEM_NOT_FOUND");
    }

    // The removal of the deleted container's keys holds the log for six seconds. Meanwhile the
    // shutdown gives up on the touch, at 3.5 s, and the touch finishes its read, at 4.8 s.
    let delays = served.delay(&[("fdatasync", 6000), ("pread64", 4800)]).await;
    doomed.delete_container(false).await.unwrap();
    let touch = tokio::spawn(async move { client.touch("touched", Some(9000)).await });
    delays.until_traced("pread64(").await;
    served.server.signal(Signal::TERM);
    delays.until_traced("exit_group(").await;
    drop(delays);
    assert_eq!(served.server.exit().await.code(), Some(0));
    let acknowledged = touch.await.unwrap().ok();

    served.restart().await;
    let mut written = Vec::new();
    for id in 0..5 {
        written.push(served.client.create(sized(id, 1000)).await.unwrap());
    }
    let touched = served.client.get("touched").await.unwrap();
    assert!(touched.json.starts_with(r#"{"id":"touched","#), "its body is now {:.20}", touched.json);
    assert!(acknowledged.is_none_or(|touch| touch.etag == touched.etag));

    // An etag ends with its revision, which must be new even where the rest of the etag differs.
    let revision = |item: &Item| item.etag.rsplit('.').next().unwrap().to_owned();
    let mut revisions = HashSet::from([revision(&original), revision(&touched)]);
    for item in written {
        assert!(revisions.insert(revision(&item)), "{} repeats a revision", item.etag);
        assert_eq!(served.client.get(&item.id).await.unwrap(), item);
    }
}
