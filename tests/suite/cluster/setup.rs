//! Schemas, TLS, passwords, and moving between the two stores.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustix::process::Signal;
use tempfile::TempDir;
use tonic::Code;

use super::*;

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn nodes_start_together_on_an_empty_database() {
    let database = Database::start().await;
    // An unfinished creation holds all of them at the same statement.
    let session = database.session().await;
    session.batch_execute("BEGIN; CREATE SCHEMA lapsedb").await.unwrap();
    let release = async {
        database.until("SELECT count(*) = 4 FROM pg_stat_activity WHERE wait_event_type = 'Lock'").await;
        session.batch_execute("ROLLBACK").await.unwrap();
    };
    let url = database.url();
    let ((_nodes, clients), ()) = tokio::join!(nodes::<4>(&url), release);
    clients[0].create_container(None).await;
    for (id, client) in clients.iter().enumerate() {
        client.create(item(id, None)).await.unwrap();
    }
    assert_eq!(database.value::<i64>("SELECT count(*) FROM lapsedb.schema_version").await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_database_that_cannot_be_used_is_refused_in_one_line() {
    let database = Database::start().await;
    let (_node, [client]) = nodes(&database.url()).await;
    client.create_container(None).await;
    database.execute("INSERT INTO lapsedb.schema_version VALUES (3)").await;
    let status = eventually("the running node to notice", async || client.upsert(item("a", None)).await.err()).await;
    assert!(matches!(status.code(), Code::Unavailable | Code::Unknown), "{status:?}");

    database.execute("CREATE DATABASE latin TEMPLATE template0 ENCODING 'LATIN1'").await;
    database.execute("CREATE ROLE guest LOGIN").await;
    for (user, name, cause) in [
        ("test", "postgres", "has schema version 3"),
        ("test", "latin", "ENCODING 'UTF8'"),
        ("test", "absent", "does not exist"),
        ("guest", "template1", "cannot be created: permission denied"),
    ] {
        let said = refusal(&mut serve(&format!("postgres://{user}@127.0.0.1:{}/{name}", database.port))).await;
        assert!(said.lines().count() == 1 && said.contains(cause), "{said}");
    }
}

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn tls_checks_the_authority_and_the_name() {
    let (ours, key) = (authority("ours"), KeyPair::generate().unwrap());
    let certificate = CertificateParams::new(["localhost".to_owned()]).unwrap().signed_by(&key, &ours).unwrap();
    let database = Database::start_with(|database| {
        database.write("server.crt", &certificate.pem());
        database.write("server.key", &key.serialize_pem());
        database.write("pg_hba.conf", "local all all trust\nhostssl all all 127.0.0.1/32 trust\n");
        database.configure("ssl = on\n");
    })
    .await;
    fs::write(database.path("ours"), ours.pem()).unwrap();
    fs::write(database.path("theirs"), authority("theirs").pem()).unwrap();
    let command = |host: &str, port: u16, mode: &str, trusted: Option<&str>| {
        let mut command = serve(&format!("postgres://test@{host}:{port}/postgres?hostaddr=127.0.0.1&sslmode={mode}"));
        command.envs(trusted.map(|name| ("LAPSEDB_POSTGRES_CA", database.path(name))));
        command
    };

    let (_node, client) = Process::start(&mut command("localhost", database.port, "verify-full", Some("ours"))).await;
    client.create_container(None).await;
    let plain = Database::start().await;
    for (host, port, mode, trusted, cause) in [
        ("localhost", database.port, "require", Some("theirs"), "UnknownIssuer"),
        ("localhost", database.port, "require", None, "UnknownIssuer"),
        ("127.0.0.1", database.port, "require", Some("ours"), "not valid for name"),
        ("localhost", database.port, "disable", None, "no encryption"),
        ("localhost", database.port, "disable", Some("ours"), "needs TLS"),
        ("localhost", plain.port, "require", Some("ours"), "does not support TLS"),
    ] {
        let said = refusal(&mut command(host, port, mode, trusted)).await;
        assert!(said.lines().count() == 1 && said.contains(cause), "{cause}: {said}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn the_password_is_in_no_log_and_no_error() {
    const PASSWORD: &str = "correct-horse";
    let rules = "local all all trust\nhost all all 127.0.0.1/32 scram-sha-256\n";
    let mut database = Database::start_with(|database| database.write("pg_hba.conf", rules)).await;
    database.execute(&format!("CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'")).await;
    database.execute("CREATE DATABASE app OWNER app").await;
    let url = format!("postgres://app:{PASSWORD}@127.0.0.1:{}/app", database.port);
    let traced = |url: &str| {
        let mut command = Process::command();
        command.args(["--postgres", url, "--log", "trace"]);
        command
    };

    let (mut node, client) = Process::start(&mut traced(&url)).await;
    client.create_container(None).await;
    let mut said = vec![
        refusal(&mut traced(&url.replace(PASSWORD, &format!("{PASSWORD}-not")))).await,
        refusal(&mut traced(&format!("{url}?{PASSWORD}=1"))).await,
        refusal(&mut traced(&url.replace("postgres:", "mysql:"))).await,
        refusal(traced(&url).args(["--data-dir", "unused"])).await,
        String::from_utf8(serve(&url).arg("--help").output().unwrap().stdout).unwrap(),
    ];
    assert!(said[0].contains("password authentication failed"), "{}", said[0]);
    database.crash();
    said.push(format!("{:?}", refused(client.get("a").await, Code::Unavailable, "DATABASE_UNAVAILABLE")));
    said.push(refusal(&mut traced(&url)).await);
    node.signal(Signal::TERM);
    node.exit().await;
    said.push(node.log());
    for text in said {
        assert!(!text.is_empty() && !text.contains(PASSWORD), "{text}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_backup_moves_a_store_up_to_postgres_and_back() {
    let (database, directory) = (Database::start().await, TempDir::new().unwrap());
    let path = |name: &str| directory.path().join(name).to_str().unwrap().to_owned();
    let (mut node, mut client) = Process::start(Process::command().args(["--data-dir", &path("first")])).await;
    client.create_container(Some(3600)).await;
    subscribe(&client).await;
    client.load((0..3000).map(|id| sized(id, 500)).chain([sized("large", 2 << 20), item("forever", Some(-1))])).await;

    for (round, location) in [["--postgres", &database.url()], ["--data-dir", &path("second")]].iter().enumerate() {
        let mut subscriber = client.watch(Default::default()).await.unwrap();
        client.load((0..5).map(|id| item(format!("brief{id}"), Some(1)))).await;
        let last = subscriber.take(5).await.pop().unwrap();
        assert_eq!(last.sequence, 5 + 6 * round as u64);
        assert_eq!(pull(&client, 2).await.len(), 2);
        let before = (client.list().await, client.log().await, backlog(&client).await);

        let (file, endpoint) = (path(&format!("backup{round}")), format!("http://{}", node.address("grpc").await));
        for arguments in [["backup", &file, "--endpoint", &endpoint], ["restore", &file, location[0], location[1]]] {
            let output = lapsedb().args(arguments).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        (node, client) = Process::start(Process::command().args(location)).await;
        assert!(before == (client.list().await, client.log().await, backlog(&client).await));

        let mut resumed =
            client.watch(WatchExpirationsRequest { cursor: last.cursor, ..Default::default() }).await.unwrap();
        client.create(item("after", Some(1))).await.unwrap();
        assert_eq!(id(&resumed.take(1).await[0]), "after");
    }
}
