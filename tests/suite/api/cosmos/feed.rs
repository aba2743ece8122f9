//! The change feed.

use lapsedb::{Backend, proto::UpdateContainerRequest};
use serde_json::{Value, json};

use super::{Account, Answer, CONTAINER, ITEMS, KEY};
use crate::{cli::Shell, support::*};

const LATEST: (&str, &str) = ("a-im", "Incremental Feed");
const ALL_VERSIONS: (&str, &str) = ("a-im", "Full-Fidelity Feed");

async fn after(account: &Account, mode: (&str, &str), last: &Answer) -> Answer {
    account.get(ITEMS, &[mode, ("if-none-match", last.header("etag"))]).await
}

#[tokio::test]
async fn the_latest_versions_come_once_in_the_order_of_their_last_writes() {
    let account = Account::with(json!({"defaultTtl": -1})).await;
    for item in
        [json!({"id": "a"}), json!({"id": "b", "user": 1}), json!({"id": "c", "ttl": 1}), json!({"id": "a", "n": 2})]
    {
        account.upsert(item).await;
    }
    account.node.advance(5000);
    let first = account.get(ITEMS, &[LATEST, ("x-ms-max-item-count", "1")]).await.is(200);
    let second = after(&account, LATEST, &first).await.is(200);
    assert_eq!([first.each("/id"), second.each("/n")], [json!(["b"]), json!([2])]);
    assert!(first.each("/_lsn")[0].as_u64().unwrap() < second.each("/_lsn")[0].as_u64().unwrap());
    assert_eq!(second.header("etag"), format!("\"{}\"", second.each("/_lsn")[0]));
    assert_eq!(first.header("lsn"), second.each("/_lsn")[0].to_string());
    let idle = after(&account, LATEST, &second).await.is(304);
    assert_eq!(account.get(ITEMS, &[LATEST, (KEY, "[1]")]).await.each("/id"), json!(["b"]));

    let now = account.get(ITEMS, &[LATEST, ("if-none-match", "*")]).await.is(304);
    account.upsert(json!({"id": "d"})).await;
    let since = httpdate::fmt_http_date(account.node.clock.now());
    for page in [
        after(&account, LATEST, &idle).await,
        after(&account, LATEST, &now).await,
        account.get(ITEMS, &[LATEST, ("if-modified-since", &since)]).await,
    ] {
        assert_eq!(page.each("/id"), json!(["d"]));
    }
    account.get(ITEMS, &[ALL_VERSIONS]).await.fails(400, 0, "CHANGE_FEED_OFF");
}

#[tokio::test]
async fn an_expiry_is_a_delete_that_says_so_and_has_its_item() {
    let account = Account::with(json!({"defaultTtl": 5, "changeFeedPolicy": {"retentionDuration": 10}})).await;
    let start = account.get(ITEMS, &[ALL_VERSIONS, ("if-none-match", "*")]).await.is(304);
    for (id, n) in [("a", 1), ("a", 2), ("b", 3)] {
        account.upsert(json!({"id": id, "user": "ada", "n": n})).await;
    }
    account.send(&format!("DELETE {ITEMS}/b"), &[(KEY, r#"["ada"]"#)], Value::Null).await.is(204);
    account.node.advance(5000);
    let page = eventually("the expiry", async || {
        Some(after(&account, ALL_VERSIONS, &start).await).filter(|page| page.body["_count"] == 5)
    })
    .await;
    assert_eq!(page.each("/metadata/operationType"), json!(["create", "replace", "create", "delete", "delete"]));
    assert_eq!(page.each("/metadata/timeToLiveExpired"), json!([null, null, null, null, true]));
    assert_eq!(
        [page.each("/current/n"), page.each("/previous/n")],
        [json!([1, 2, 3, null, null]), json!([null, null, null, 3, 2])]
    );
    let expiry = &page.body["Documents"][4]["metadata"];
    assert_eq!([&expiry["id"], &expiry["partitionKey"]], [&json!("a"), &json!({"user": "ada"})]);
}

#[tokio::test]
async fn a_container_made_over_grpc_says_how_to_turn_its_feed_on() {
    let account = Account::start(|_| {}).await;
    account.node.on("shop/c").create_container_with(Default::default()).await.unwrap();
    account.get(ITEMS, &[LATEST]).await.fails(400, 0, "change_feed");
}

#[tokio::test]
async fn a_position_is_refused_once_a_restore_or_a_new_container_has_undone_it() {
    let mut account = Account::with(json!({})).await;
    let write = async |account: &Account, ids: &str| {
        for id in ids.chars() {
            account.upsert(json!({"id": id, "_lsn": 1})).await.is(201);
        }
    };
    write(&account, "ab").await;
    let (kept, shell) = (account.get(ITEMS, &[LATEST]).await, Shell::new(account.node.server.endpoint()));
    shell.run("backup backup").await.ok();
    write(&account, "c").await;
    let undone = after(&account, LATEST, &kept).await;

    shell.run("restore backup --data-dir restored").await.ok();
    let mut stopped = account.node.stop().await;
    stopped.config.backend = Backend::Directory(shell.path("restored"));
    account.node = stopped.start().await;
    write(&account, "def").await;
    after(&account, LATEST, &undone).await.fails(400, 0, "FOREIGN_CURSOR");
    let page = after(&account, LATEST, &kept).await.is(200);
    assert_eq!(page.each("/id"), json!(["d", "e", "f"]));
    assert_eq!(page.text.matches(r#""_lsn""#).count(), 3);
    account.get(&format!("/{}", page.each("/_self")[0].as_str().unwrap()), &[(KEY, "[{}]")]).await.is(200);

    let definition = account.get(CONTAINER, &[]).await.body;
    account.send(&format!("DELETE {CONTAINER}"), &[], Value::Null).await.is(204);
    account.send("POST /dbs/shop/colls", &[], definition).await.is(201);
    write(&account, "uvwxyz").await;
    after(&account, LATEST, &kept).await.fails(400, 0, "FOREIGN_CURSOR");
}

#[tokio::test]
async fn all_versions_are_kept_until_a_definition_says_otherwise() {
    let account = Account::with(json!({"changeFeedPolicy": {"retentionDuration": 10}})).await;
    for (policy, shown, status) in [
        (Value::Null, json!({"retentionDuration": 10}), 304),
        (json!({"retentionDuration": 0}), Value::Null, 400),
        (json!({"retentionDuration": 20}), json!({"retentionDuration": 20}), 304),
    ] {
        let definition = json!({"id": "c", "partitionKey": {"paths": ["/user"]}, "changeFeedPolicy": policy});
        assert_eq!(account.send(&format!("PUT {CONTAINER}"), &[], definition).await.body["changeFeedPolicy"], shown);
        account.get(ITEMS, &[ALL_VERSIONS, ("if-none-match", "*")]).await.is(status);
    }
    let shorten =
        UpdateContainerRequest { container: "shop/c".into(), event_retention: seconds(60), ..Default::default() };
    account.node.admin().update_container(shorten).await.unwrap();
    assert_eq!(account.get(CONTAINER, &[]).await.body["changeFeedPolicy"]["retentionDuration"], 1);
}
