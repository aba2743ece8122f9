//! SIGHUP, and a tokens file that goes bad. `api::tls` renews certificates.

use std::fs;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::*;

async fn logs(server: &Process, text: &str, times: usize) {
    eventually(text, async || (server.log().matches(text).count() >= times).then_some(())).await;
}

#[tokio::test]
async fn sighup_does_not_end_a_server_with_nothing_to_reload() {
    let (mut server, client) = Process::start(Process::command().arg("--test-clock")).await;
    server.signal(Signal::HUP);
    logs(&server, "reloading", 1).await;
    client.create_container(None).await;
    server.signal(Signal::TERM);
    assert!(server.exit().await.success());
}

#[tokio::test]
async fn sighup_reloads_the_tokens_and_a_bad_file_keeps_the_last_ones() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("tokens");
    let token = lapsedb().args(["token", "create", "ops", "--role", "monitor"]).env("LAPSEDB_TOKENS", &path).output();
    let token = String::from_utf8(token.unwrap().stdout).unwrap();
    let mut server = Process::spawn(Process::command().arg("--test-clock").arg("--tokens").arg(&path));
    let endpoint = server.address("grpc").await;
    let list = || {
        let mut command = lapsedb();
        command.args(["container", "list", "--endpoint", &endpoint, "--token", token.trim()]);
        command.output().unwrap().status.code()
    };

    // The file has not changed, so only the signal can bring the line.
    server.signal(Signal::HUP);
    logs(&server, "tokens loaded", 1).await;

    let draft = directory.path().join("draft");
    fs::write(&draft, "<html>502 Bad Gateway</html>").and_then(|()| fs::rename(draft, &path)).unwrap();
    logs(&server, "the last ones stay in force", 1).await;
    server.signal(Signal::HUP);
    logs(&server, "the last ones stay in force", 2).await;
    assert_eq!(list(), Some(0));

    fs::remove_file(&path).unwrap();
    logs(&server, "tokens loaded", 2).await;
    assert_eq!(list(), Some(6));
}
