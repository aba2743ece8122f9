//! Starting and stopping.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    os::unix::fs::PermissionsExt,
    process::Command,
    time::{Duration, SystemTime},
};

use lapsedb::proto::{test_clock_service_client::TestClockServiceClient, *};
use rustix::process::Signal;
use tempfile::TempDir;
use tonic::Code;

use crate::support::*;

/// Asserts that the server refuses to start, in one line.
async fn refusal(command: &mut Command) -> String {
    let mut process = Process::spawn(command);
    assert!(!process.exit().await.success());
    let log = process.log();
    assert_eq!(log.lines().count(), 1, "{log}");
    log
}

#[tokio::test]
async fn an_item_expires_on_the_real_clock() {
    let directory = TempDir::new().unwrap();
    let (_server, client) = Process::start(&mut Process::on(directory.path())).await;
    client.create_container(Some(1)).await;
    let mut subscriber = client.watch(Default::default()).await.unwrap();
    let written = client.create(r#"{"id":"a","total":1.0}"#).await.unwrap();

    let expiration = subscriber.take(1).await.remove(0);
    assert!(SystemTime::now() >= SystemTime::try_from(written.expire_time.unwrap()).unwrap());
    assert_eq!(expiration.item.unwrap().json, written.json);
    refused(client.get("a").await, Code::NotFound, "ITEM_NOT_FOUND");
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_ends_streams_and_waits_for_no_one() {
    let directory = TempDir::new().unwrap();
    let (mut server, client) = Process::start(&mut Process::on(directory.path())).await;
    let address = server.address("grpc").await;
    client.create_container(None).await;
    client.load((0..100).map(|id| sized(id, 100_000))).await;
    let mut reading = client.watch_all().await;
    let _not_reading = Client::new(&format!("http://{address}")).watch_all().await;
    let _silent = TcpStream::connect(&address).unwrap();
    client.set_default(Some(1), true).await.unwrap();
    reading.take(100).await;

    server.signal(Signal::TERM);
    refused(reading.end().await, Code::Unavailable, "SHUTTING_DOWN");
    let status = tokio::time::timeout(Duration::from_secs(5), server.exit()).await;
    assert!(status.expect("an exit within five seconds").success());
}

#[tokio::test]
async fn a_taken_port_is_one_line() {
    let (directory, taken) = (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = taken.local_addr().unwrap().to_string();
    for flag in ["--listen", "--admin-listen", "--http-listen"] {
        let line = refusal(Process::on(directory.path()).args([flag, &address])).await;
        assert!(line.contains(&format!("cannot listen on {address}")), "{line}");
    }
}

#[tokio::test]
async fn a_directory_in_use_is_one_line() {
    let directory = TempDir::new().unwrap();
    let (_first, client) = Process::start(&mut Process::on(directory.path())).await;
    assert!(refusal(Process::command().env("LAPSEDB_DATA_DIR", directory.path())).await.contains("is in use"));
    client.create_container(None).await;
}

#[tokio::test]
async fn a_newer_format_is_one_line() {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("format"), "lapsedb 3\n").unwrap();
    assert!(refusal(&mut Process::on(directory.path())).await.contains("format 3, which is newer"));
}

#[tokio::test]
async fn a_directory_of_other_files_is_left_alone() {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("thesis.txt"), "").unwrap();
    assert!(refusal(&mut Process::on(directory.path())).await.contains("holds other files"));
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[tokio::test]
async fn the_data_directory_is_private() {
    let directory = TempDir::new().unwrap();
    fs::set_permissions(directory.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let _server = Process::start(&mut Process::on(directory.path())).await;
    assert_eq!(fs::metadata(directory.path()).unwrap().permissions().mode() & 0o777, 0o700);
}

#[tokio::test]
async fn the_test_clock_passes_ninety_days_in_one_call() {
    const NINETY_DAYS: i32 = 90 * 24 * 60 * 60;
    let (_server, client) = Process::start(Process::command().arg("--test-clock")).await;
    let mut clock = TestClockServiceClient::new(client.channel.clone());
    client.create_container(Some(NINETY_DAYS)).await;
    client.create(item("a", None)).await.unwrap();

    clock.advance_time(AdvanceTimeRequest { duration: seconds(i64::from(NINETY_DAYS) - 1) }).await.unwrap();
    client.get("a").await.unwrap();
    clock.advance_time(AdvanceTimeRequest { duration: seconds(1) }).await.unwrap();
    refused(client.get("a").await, Code::NotFound, "ITEM_NOT_FOUND");
    assert_eq!(client.log().await.len(), 1);
    refused(
        clock.advance_time(AdvanceTimeRequest { duration: seconds(-1) }).await,
        Code::InvalidArgument,
        "INVALID_DURATION",
    );
}

#[tokio::test]
async fn the_test_clock_never_touches_a_real_store() {
    let directory = TempDir::new().unwrap();
    assert!(refusal(Process::on(directory.path()).arg("--test-clock")).await.contains("throwaway"));
    let (_server, client) = Process::start(&mut Process::on(directory.path())).await;
    let advanced = TestClockServiceClient::new(client.channel).advance_time(AdvanceTimeRequest::default()).await;
    refused(advanced, Code::FailedPrecondition, "NO_TEST_CLOCK");
}

#[tokio::test]
async fn a_misspelt_log_level_does_not_silence_the_log() {
    assert!(refusal(Process::command().args(["--test-clock", "--log", "warning"])).await.contains("not \"warning\""));
}

#[tokio::test]
async fn a_test_token_guards_a_test_server_and_no_other() {
    const TOKEN: &str = "sixteen-letters!";
    let (server, client) =
        Process::start(Process::command().env("LAPSEDB_TEST_CLOCK", "true").env("LAPSEDB_TEST_TOKEN", TOKEN)).await;
    let mut clock = TestClockServiceClient::new(client.channel.clone());
    let mut request = tonic::Request::new(AdvanceTimeRequest { duration: seconds(1) });
    refused(clock.advance_time(*request.get_ref()).await, Code::Unauthenticated, "TOKEN_MISSING");
    request.metadata_mut().insert("authorization", format!("Bearer {TOKEN}").parse().unwrap());
    clock.advance_time(request).await.unwrap();
    assert!(!server.log().contains(TOKEN));

    let directory = TempDir::new().unwrap();
    assert!(
        refusal(Process::on(directory.path()).env("LAPSEDB_TEST_TOKEN", TOKEN)).await.contains("needs --test-clock")
    );
    // A CI system gives an empty value for a secret that is not set.
    for weak in ["", "short", "sixteen letters!"] {
        assert!(
            refusal(Process::command().arg("--test-clock").env("LAPSEDB_TEST_TOKEN", weak))
                .await
                .contains("at least 16")
        );
    }
}
