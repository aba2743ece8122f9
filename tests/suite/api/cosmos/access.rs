//! Signatures, keys and what each may do.

use std::time::{Duration, SystemTime};

use base64::{Engine, prelude::BASE64_STANDARD};
use lapsedb::{Backend, Config, Server, proto::*};
use serde_json::{Value, json};
use tonic::Code;

use super::{Account, CONTAINER, ITEMS, KEY, PUBLISHED_KEY};
use crate::{api::access::signed, support::*};

#[tokio::test]
async fn a_request_needs_a_right_and_recent_signature_and_a_loopback_host() {
    let mut account = Account::start(|_| {}).await;
    let read = account.get("/", &[("host", "localhost:9")]).await.is(200);
    assert_eq!(read.body["writableLocations"][0]["databaseAccountEndpoint"], "http://localhost:9/");
    account.get("/", &[("host", "example.com")]).await.fails(403, 0, "FOREIGN_HOST");
    account.get("/", &[("origin", "http://example.com")]).await.fails(403, 0, "FOREIGN_ORIGIN");
    account.get("/dbs", &[("authorization", "")]).await.fails(401, 0, "signature");
    account.get("/dbs", &[("authorization", "type%3Daad%26ver%3D1.0%26sig%3Dx")]).await.fails(401, 0, "Entra");

    let (now, minutes) = (SystemTime::now(), Duration::from_mins);
    for (time, status) in [(now - minutes(14), 200), (now - minutes(16), 403), (now + minutes(16), 403)] {
        account.get("/dbs", &[("x-ms-date", &httpdate::fmt_http_date(time))]).await.is(status);
    }
    let date = httpdate::fmt_http_date(now);
    let of_other_path = account.authorization("GET", "/dbs/other", &date);
    account.get("/dbs/default", &[("x-ms-date", &date), ("authorization", &of_other_path)]).await.is(401);
    account.key = BASE64_STANDARD.encode([7; 64]);
    account.get("/dbs", &[]).await.fails(401, 0, "TOKEN_INVALID");
}

#[tokio::test]
async fn a_key_is_a_caller_with_roles_and_containers() {
    let (directory, key) = (tempfile::tempdir().unwrap(), |byte| BASE64_STANDARD.encode([byte; 64]));
    let file = directory.path().join("keys");
    let reader = json!({"name": "reader", "key": key(2), "roles": ["read"], "containers": ["shop/c"]});
    let expired = json!({"name": "old", "key": key(3), "roles": ["read"], "expire_time": "2020-01-01T00:00:00Z"});
    let idle = json!({"name": "idle", "key": key(4), "roles": []});
    std::fs::write(&file, format!("\u{feff}{}\r\n{reader}\r\n{expired}\r\n{idle}\r\n", key(1))).unwrap();
    let mut account =
        Account::start(|config| (config.tokens, config.cosmos_keys) = (Some(file.clone()), Some(file.clone()))).await;
    account.get("/", &[]).await.is(401);
    let list = account.node.admin().list_containers(signed(&key(1), ListContainersRequest::default())).await;
    refused(list, Code::Unauthenticated, "TOKEN_INVALID");

    account.key = key(1);
    for database in ["shop", "secret"] {
        account.send("POST /dbs", &[("host", "db.example.com")], json!({"id": database})).await.is(201);
    }
    let mut links = Vec::new();
    for id in ["c", "d"] {
        let definition = json!({"id": id, "partitionKey": {"paths": ["/id"]}});
        let created =
            account.send("POST /dbs/shop/colls", &[("x-ms-offer-throughput", "400")], definition).await.is(201);
        links.push(format!("/{}", created.body["_self"].as_str().unwrap()));
        account.get(&links[links.len() - 1], &[]).await.is(200);
    }
    account.upsert(json!({"id": "a"})).await.is(201);

    account.key = key(2);
    account.get(CONTAINER, &[]).await.is(200);
    account.get(&format!("{ITEMS}/a"), &[(KEY, r#"["a"]"#)]).await.is(200);
    account.upsert(json!({"id": "a"})).await.fails(403, 0, "write");
    account.get(ITEMS, &[("a-im", "Incremental Feed")]).await.fails(403, 0, "subscribe");
    account.send(&format!("DELETE {CONTAINER}"), &[], Value::Null).await.fails(403, 0, "admin");
    for path in ["/dbs/shop/colls/d", "/dbs/shop/colls/d/docs", "/dbs/shop/colls/absent"] {
        account.get(path, &[]).await.is(403);
    }
    assert!(!account.get(&links[1], &[]).await.is(404).text.contains("shop"));
    account.get("/dbs/secret", &[]).await.is(404);
    for (path, count) in [("/dbs", 2), ("/dbs/shop/colls", 1), ("/offers", 1)] {
        assert_eq!(account.get(path, &[]).await.body["_count"], count, "{path}");
    }

    account.key = key(3);
    account.get("/", &[]).await.fails(401, 0, "TOKEN_EXPIRED");
    account.key = key(4);
    account.get("/dbs", &[]).await.is(403);
    std::fs::write(&file, key(1)).unwrap();
    eventually("the revocation", async || (account.get("/dbs", &[]).await.status == 401).then_some(())).await;
}

#[tokio::test]
async fn a_key_file_needs_a_key_of_its_own() {
    let directory = tempfile::tempdir().unwrap();
    let mut config = Config::new(Backend::Memory);
    (config.cosmos_listen, config.cosmos_keys) = (Some(config.listen), Some(directory.path().join("keys")));
    for (text, refusal) in
        [(PUBLISHED_KEY, Some("published key")), ("", Some("no key")), (&BASE64_STANDARD.encode([9; 48]), None)]
    {
        std::fs::write(directory.path().join("keys"), text).unwrap();
        let error = Server::start(config.clone()).await.err().map(|error| error.to_string());
        assert_eq!(error.as_ref().map(|error| error.contains(refusal.unwrap())), refusal.map(|_| true), "{error:?}");
    }
}

#[tokio::test]
async fn with_an_admin_address_it_changes_only_items() {
    let account = Account::start(|config| config.admin_listen = Some(config.listen)).await;
    let admin = Client::new(&format!("http://{}", account.node.server.admin_address().unwrap()));
    admin.on("shop/c").create_container_with(Default::default()).await.unwrap();
    account.upsert(json!({"id": "a"})).await.is(201);
    let definition = account.get(CONTAINER, &[]).await.is(200).body;
    for line in [
        "POST /dbs",
        "DELETE /dbs/shop",
        "POST /dbs/shop/colls",
        "PUT /dbs/shop/colls/c",
        "DELETE /dbs/shop/colls/c",
        "PUT /offers/AAAA",
    ] {
        account.send(line, &[], definition.clone()).await.fails(403, 0, "--admin-listen");
    }
}
