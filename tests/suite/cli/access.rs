//! Tokens and TLS.

use std::{fs, os::unix::fs::PermissionsExt};

use lapsedb::TlsFiles;
use serde_json::json;

use super::*;

#[tokio::test]
async fn tokens_are_created_used_listed_and_revoked() {
    let mut shell = Shell::new("");
    let admin = shell.run("token create admin --tokens tokens --role admin,subscribe").await.ok();
    let writer = shell.run("token create writer --tokens tokens --role write --role read --container c").await.ok();
    assert_eq!(shell.run("token create metrics --tokens tokens").await.ok().lines().count(), 1);
    shell.run("token create admin --tokens tokens").await.fails(4, "exists");
    assert_eq!(fs::metadata(shell.path("tokens")).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!fs::read_to_string(shell.path("tokens")).unwrap().contains(admin.trim()));
    let roles = shell.run("token list --tokens tokens").await.column("roles");
    assert_eq!(roles, [json!(["admin", "subscribe"]), json!(["write", "read"]), json!([])]);

    let node = Node::start_with(|config| config.tokens = Some(shell.path("tokens"))).await;
    shell.endpoint = node.server.address().to_string();
    fs::write(shell.path("admin"), &admin).unwrap();
    let as_writer = |words: &str| Job::spawn(shell.command(words).env("LAPSEDB_TOKEN", writer.trim()));
    shell.run("container list").await.fails(6, "LAPSEDB_TOKEN");
    as_writer("container create c").finish().await.fails(6, "lacks the role admin");
    as_writer("container create c --partition-key-path /k --token-file admin").finish().await.ok();
    shell.run(&format!("--token {} container list", admin.trim())).await.ok();

    // Without the admin role, import cannot ask for the partition key's path.
    fs::write(shell.path("items"), r#"{"id":"a","k":1} {"id":"a","k":2} {"id":"b","k":[]}"#).unwrap();
    as_writer("import c items").finish().await.fails(8, "record 3 (line 1, column 35): a partition key must be");
    assert_eq!(as_writer("export c").finish().await.column("k").len(), 2);

    let watch = shell.spawn("watch c --token-file admin");
    watch.says("watching").await;
    // A spoilt line must not hold up a revocation.
    let spoilt = std::fs::read_to_string(shell.path("tokens")).unwrap() + "{bad\n";
    std::fs::write(shell.path("tokens"), spoilt).unwrap();
    shell.run("token revoke admin --tokens tokens").await.ok();
    watch.finish().await.fails(6, "revoked");
    shell.run("token revoke admin --tokens tokens").await.fails(3, "no token");
}

#[tokio::test]
async fn a_token_can_be_made_to_expire() {
    let shell = Shell::new("");
    let in_a_day = || std::time::SystemTime::now() + std::time::Duration::from_secs(86_400);
    let earliest = in_a_day();
    shell.run("token create nightly --tokens tokens --role backup,monitor --expires-in 1d").await.ok();
    shell.run("token create lasting --tokens tokens").await.ok();
    shell.run("token create void --tokens tokens --expires-in 0").await.fails(2, "above zero");
    let times = shell.run("token list --tokens tokens").await.column("expire_time");
    let time: prost_types::Timestamp = times[0].as_str().unwrap().parse().unwrap();
    assert!(
        (earliest..=in_a_day()).contains(&std::time::SystemTime::try_from(time).unwrap())
            && times[1..] == [json!(null)],
        "{times:?}"
    );
}

#[tokio::test]
async fn a_token_is_never_shown() {
    let (_node, shell) = with_default(None).await;
    for (words, token, code) in [
        ("item get --help", "lapse_secret", 0),
        ("item get c a", "lapse_secret\u{7} é", 2),
        ("item get c a --token-file lapse_secret", "", 1),
        ("item get c a --endpoint http://a:lapse_secret@127.0.0.1:0", "", 2),
    ] {
        let finished = Job::spawn(shell.command(words).env("LAPSEDB_TOKEN", token)).finish().await;
        assert!(finished.code == Some(code) && !format!("{finished:?}").contains("lapse_secret"), "{finished:?}");
    }
}

#[tokio::test]
async fn tls_checks_both_sides() {
    let mut shell = Shell::new("");
    for name in ["server", "client"] {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        fs::write(shell.path(format!("{name}.pem")), made.cert.pem()).unwrap();
        fs::write(shell.path(format!("{name}.key")), made.signing_key.serialize_pem()).unwrap();
    }
    let (certificate, key) = (shell.path("server.pem"), shell.path("server.key"));
    let tls = TlsFiles { certificate, key, client_authority: Some(shell.path("client.pem")) };
    let node = Node::start_with(|config| config.tls = Some(tls)).await;
    shell.endpoint = node.server.address().to_string();

    let identity = "--tls-client-cert client.pem --tls-client-key client.key";
    assert_eq!(shell.json(&format!("container create c --tls-ca server.pem {identity}")).await["name"], "c");
    shell.run(&format!("container list --tls-ca client.pem {identity}")).await.fails(7, "certificate");
    shell.run("container list --tls-ca server.pem").await.fails(7, "connect");
    shell.run("container list").await.fails(7, "connect");
    shell.run("container list --tls-ca server.key").await.fails(2, "no PEM certificate");
    shell.run("container list --tls-ca server.pem --tls-client-key client.key").await.fails(2, "together");
}
