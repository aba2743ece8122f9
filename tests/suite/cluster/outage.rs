//! While the database is away, and after.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use rustix::process::Signal;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use super::*;

pub async fn until_health(client: &Client, wanted: ServingStatus) {
    eventually(wanted.as_str_name(), async || {
        let reply = HealthClient::new(client.channel.clone()).check(HealthCheckRequest::default()).await;
        (reply.unwrap().into_inner().status() == wanted).then_some(())
    })
    .await;
}

async fn survives(take_away: impl AsyncFnOnce(&mut Database)) {
    let mut database = Database::start().await;
    let ([node, mut early, mut late], [client, early_client, late_client]) = nodes(&database.url()).await;
    client.create_container(Some(-1)).await;
    let kept = client.create(item("kept", None)).await.unwrap();
    client.create(item("brief", Some(2))).await.unwrap();
    take_away(&mut database).await;

    let stop = async |process: &mut Process| {
        process.signal(Signal::TERM);
        let status = tokio::time::timeout(Duration::from_secs(5), process.exit()).await;
        assert!(status.expect("an exit within five seconds").success());
    };
    // These calls start before the nodes have noticed.
    let (write, read, _, ()) =
        tokio::join!(client.create(item("a", None)), client.get("kept"), early_client.get("kept"), stop(&mut early));
    refused(write, Code::Unavailable, "DATABASE_UNAVAILABLE");
    refused(read, Code::Unavailable, "DATABASE_UNAVAILABLE");
    until_health(&client, ServingStatus::NotServing).await;
    refused(client.create(item("b", None)).await, Code::Unavailable, "DATABASE_UNAVAILABLE");
    refused(client.watch(Default::default()).await, Code::Unavailable, "DATABASE_UNAVAILABLE");
    until_health(&late_client, ServingStatus::NotServing).await;
    stop(&mut late).await;

    database.resume().await;
    until_health(&client, ServingStatus::Serving).await;
    assert_eq!(id(&client.watch_all().await.take(1).await[0]), "brief");
    assert_eq!(client.list().await, [kept]);
    client.create(item("a", None)).await.unwrap();
    assert_eq!(node.log().matches("storage is failing").count(), 1, "{}", node.log());
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn nodes_report_a_stopped_database_and_recover() {
    survives(async |database| database.crash()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn nodes_report_a_frozen_database_and_recover() {
    survives(Database::freeze).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn nodes_leave_a_frozen_primary_for_its_promoted_standby() {
    let mut primary = Database::start().await;
    let standby = primary.synchronous_standby().await;
    let url = Database::url_of(&[primary.port, standby.port]);
    let (_node, [client]) = nodes(&url).await;
    client.create_container(None).await;
    let written = client.create(item("a", None)).await.unwrap();

    primary.freeze().await;
    assert!(standby.value::<bool>("SELECT pg_promote()").await);
    let (_node, [newcomer]) = nodes(&url).await;
    assert_eq!(newcomer.get("a").await.unwrap(), written);
    eventually("a write", async || client.upsert(item("b", None)).await.ok()).await;
    assert_eq!(newcomer.list().await.len(), 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_commit_that_no_standby_confirms_is_neither_acknowledged_nor_shown() {
    let primary = Database::start().await;
    let mut standby = primary.synchronous_standby().await;
    let (_node, [client]) = nodes(&Database::url_of(&[standby.port, primary.port])).await;
    client.create_container(None).await;

    standby.crash();
    refused(client.create(item("a", None)).await, Code::Unknown, "COMMIT_UNCERTAIN");
    until_health(&client, ServingStatus::NotServing).await;
    assert!(refused(client.get("a").await, Code::Unavailable, "DATABASE_UNAVAILABLE").message().contains("standby"));
    assert_eq!(primary.value::<i64>("SELECT count(*) FROM lapsedb.items").await, 0);

    standby.resume().await;
    until_health(&client, ServingStatus::Serving).await;
    client.get("a").await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_read_only_database_is_an_outage_until_it_takes_writes() {
    let database = Database::start().await;
    let pooler = pooler::Pooler::start(&database, 20, "trust").await;
    let ((_direct, [direct]), (_pooled, [pooled])) = (nodes(&database.url()).await, nodes(&pooler.url()).await);
    direct.create_container(None).await;
    set_read_only(&database, true).await;
    for client in [&direct, &pooled] {
        until_health(client, ServingStatus::NotServing).await;
        let status = refused(client.upsert(item("a", None)).await, Code::Unavailable, "DATABASE_UNAVAILABLE");
        assert!(status.message().contains("read-only"), "{status:?}");
    }
    set_read_only(&database, false).await;
    for client in [&direct, &pooled] {
        until_health(client, ServingStatus::Serving).await;
        client.upsert(item("a", None)).await.unwrap();
    }

    // Only new sessions get this setting, and the node's check keeps its old one.
    let session = database.session().await;
    session.batch_execute("ALTER DATABASE postgres SET default_transaction_read_only = on").await.unwrap();
    let others = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE application_name = 'lapsedb' AND query IN ('COMMIT', 'ROLLBACK')";
    session.batch_execute(others).await.unwrap();
    eventually("a refused write", async || {
        let status = direct.upsert(item("a", None)).await.err();
        session.batch_execute(others).await.unwrap();
        status.filter(|status| status.message().contains("read-only"))
    })
    .await;
    until_health(&direct, ServingStatus::NotServing).await;
}

async fn set_read_only(database: &Database, read_only: bool) {
    database.execute(&format!("ALTER SYSTEM SET default_transaction_read_only = {read_only}")).await;
    database.execute("SELECT pg_reload_conf()").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn nodes_leave_a_primary_that_turns_read_only() {
    let primary = Database::start().await;
    let standby = primary.synchronous_standby().await;
    let ([node], [client]) = nodes(&Database::url_of(&[primary.port, standby.port])).await;
    client.create_container(None).await;

    assert!(standby.value::<bool>("SELECT pg_promote()").await);
    set_read_only(&primary, true).await;
    eventually("a move", async || node.log().contains("another host").then_some(())).await;
    client.create(item("a", None)).await.unwrap();
    assert_eq!(standby.value::<i64>("SELECT count(*) FROM lapsedb.items").await, 1);
}

const MARK: &str = "cut this commit";

/// Relays to the database, and cuts the first connection to commit something with [`MARK`] in it.
async fn cutting_relay(port: u16, deliver_commit: bool) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (relay_port, cut) = (listener.local_addr().unwrap().port(), Arc::new(AtomicBool::new(false)));
    let relay = async move |mut node: TcpStream, cut: Arc<AtomicBool>| -> std::io::Result<()> {
        let mut database = TcpStream::connect(("127.0.0.1", port)).await?;
        let (mut request, mut reply, mut marked) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
        loop {
            tokio::select! {
                length = node.read(&mut request) => {
                    let sent = &request[..length?];
                    let has = |text: &str| memchr::memmem::find(sent, text.as_bytes()).is_some();
                    marked |= has(MARK);
                    let cutting = marked && has("COMMIT\0") && !cut.swap(true, SeqCst);
                    if sent.is_empty() || (cutting && !deliver_commit) {
                        return Ok(());
                    }
                    database.write_all(sent).await?;
                    if cutting {
                        return database.read(&mut reply).await.map(drop);
                    }
                }
                length = database.read(&mut reply) => match length? {
                    0 => return Ok(()),
                    length => node.write_all(&reply[..length]).await?,
                }
            }
        }
    };
    tokio::spawn(async move {
        while let Ok((node, _)) = listener.accept().await {
            let cut = cut.clone();
            tokio::spawn(async move { relay(node, cut).await });
        }
    });
    relay_port
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_commit_without_an_answer_is_unknown_and_never_repeated() {
    let database = Database::start().await;
    let (_node, [direct]) = nodes(&database.url()).await;
    direct.create_container(None).await;
    for (id, delivered) in [("arrived", true), ("lost", false)] {
        direct.create(format!(r#"{{"id":"{id}","note":"{MARK}","count":0}}"#)).await.unwrap();
        let (_node, [client]) = nodes(&Database::url_of(&[cutting_relay(database.port, delivered).await])).await;
        let (r#type, path, json) = (PatchOperationType::Increment.into(), "/count".into(), "1".into());
        let operations = vec![PatchOperation { r#type, path, json, from: String::new() }];
        let request = PatchItemRequest { container: client.name(), id: id.into(), operations, ..Default::default() };
        refused(client.items().patch_item(request.clone()).await, Code::Unknown, "COMMIT_UNCERTAIN");

        let next = client.items().patch_item(request).await.unwrap().into_inner().item.unwrap();
        assert!(next.json.contains(&format!(r#""count":{},"#, 1 + u8::from(delivered))), "{}", next.json);
    }
}
