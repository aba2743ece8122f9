//! Items, alone and in batches.

use serde_json::{Value, json};

use super::{Account, CONTAINER, ITEMS, KEY};
use crate::support::sized;

const ADA: (&str, &str) = (KEY, r#"["ada"]"#);
const BATCH: (&str, &str) = ("x-ms-cosmos-is-batch-request", "True");

fn statuses(body: &Value) -> Vec<u64> {
    body.as_array().unwrap().iter().map(|result| result["statusCode"].as_u64().unwrap()).collect()
}

#[tokio::test]
async fn each_write_has_its_status_and_honours_its_etag() {
    let (account, item) = (Account::with(json!({"defaultTtl": 10})).await, json!({"id": "a b", "user": "ada", "n": 1}));
    let (post, path) = (format!("POST {ITEMS}"), format!("{ITEMS}/a%20b"));
    let created = account.send(&post, &[ADA], item.clone()).await.is(201);
    let etag = created.header("etag");
    assert!(etag.starts_with('"') && created.body["_etag"] == etag);
    assert_eq!(account.get(&path, &[ADA]).await.is(200).body, created.body);
    account.get(&path, &[ADA, ("if-none-match", etag)]).await.is(304);
    account.send(&post, &[ADA], item.clone()).await.is(409);
    account.send(&post, &[(KEY, r#"["bob"]"#)], item.clone()).await.fails(400, 1001, "partition key");
    account.send(&post, &[ADA], sized("big", (2 << 20) + 1).parse().unwrap()).await.is(413);

    let put = format!("PUT {path}");
    account.send(&put, &[ADA, ("if-none-match", etag)], item.clone()).await.is(412);
    account.send(&put, &[ADA], json!({"id": "other", "user": "ada"})).await.fails(400, 0, "id");
    let minimal =
        account.send(&put, &[ADA, ("if-match", etag), ("prefer", "return=minimal")], created.body.clone()).await;
    assert_eq!((minimal.status, &minimal.body), (200, &Value::Null));
    account.send(&put, &[ADA, ("if-match", etag)], item.clone()).await.is(412);

    let patch = |etag: &str| {
        let condition = format!("from x where x._etag = {}", json!(etag));
        json!({"operations": [{"op": "incr", "path": "/n", "value": 2}], "condition": condition})
    };
    account.send(&format!("PATCH {path}"), &[ADA], patch(etag)).await.is(412);
    assert_eq!(
        account.send(&format!("PATCH {path}"), &[ADA], patch(minimal.header("etag"))).await.is(200).body["n"],
        3
    );

    account.upsert(item.clone()).await.is(200);
    account.node.advance(10_000);
    account.get(&path, &[ADA]).await.is(404);
    account.upsert(item).await.is(201);
    account.send(&format!("DELETE {path}"), &[ADA], Value::Null).await.is(204);
    account.send(&format!("DELETE {path}"), &[ADA], Value::Null).await.is(404);
}

#[tokio::test]
async fn an_item_is_found_by_its_self_link_after_a_restart() {
    let mut account = Account::with(json!({})).await;
    account.upsert(json!({"id": "a", "user": "ada"})).await;
    let item = account.upsert(json!({"id": "b", "user": "ada"})).await.body;
    let link = format!("/{}", item["_self"].as_str().unwrap());
    account.node = account.node.restart().await;
    assert_eq!(account.get(&link, &[ADA]).await.is(200).body, item);

    account.upsert(json!({"id": "b", "user": "bob"})).await;
    account.send(&format!("DELETE {link}"), &[(KEY, r#"["bob"]"#)], Value::Null).await.is(404);
    account.send(&format!("DELETE {link}"), &[ADA], Value::Null).await.is(204);
    account.send(&format!("POST {CONTAINER}/operations/partitionkeydelete"), &[ADA], Value::Null).await.is(200);
    assert_eq!(account.get(ITEMS, &[]).await.each("/user"), json!(["bob"]));
}

#[tokio::test]
async fn an_item_that_a_page_has_shown_is_found_by_its_self_link_with_no_search() {
    let account = Account::with(json!({})).await;
    let client = account.node.on("shop/c");
    client.load((0..100).map(|id| json!({"id": id.to_string(), "user": "ada"}).to_string())).await;
    let python = ("user-agent", "azsdk-python-cosmos/4");
    let one = account.query(ITEMS, "SELECT * FROM c WHERE c.id = '7'", &[ADA, python]).await;
    let first = account.get(ITEMS, &[ADA, python, ("a-im", "Incremental Feed"), ("x-ms-max-item-count", "1")]).await;
    for page in [one, first] {
        let (item, before) = (&page.body["Documents"][0], client.stats().await.user_request_units());
        assert_eq!(account.get(&format!("/{}", item["_self"].as_str().unwrap()), &[ADA]).await.body["id"], item["id"]);
        assert_eq!(client.stats().await.user_request_units() - before, 1.0);
    }
}

#[tokio::test]
async fn a_key_may_be_missing_or_hierarchical() {
    let account = Account::with(json!({"partitionKey": {"paths": ["/user", "/day"]}})).await;
    assert_eq!(account.get(CONTAINER, &[]).await.body["partitionKey"]["kind"], "MultiHash");
    for (key, item) in
        [(r#"["ada",1]"#, json!({"id": "a", "user": "ada", "day": 1})), ("[null,{}]", json!({"id": "a", "user": null}))]
    {
        let created = account.send(&format!("POST {ITEMS}"), &[(KEY, key)], item).await.is(201);
        assert_eq!(account.get(&format!("{ITEMS}/a"), &[(KEY, key)]).await.body, created.body);
    }
    let is_object = [(KEY, "[{},2]")];
    account
        .send(&format!("POST {ITEMS}"), &is_object, json!({"id": "a", "user": {"name": "ada"}, "day": 2}))
        .await
        .is(201);
    account
        .send(&format!("PATCH {ITEMS}/a"), &is_object, json!([{"op": "set", "path": "/n", "value": 1}]))
        .await
        .is(200);
    account.get(&format!("{ITEMS}/a"), &[ADA]).await.fails(400, 1001, "/day");
    account
        .send(&format!("POST {ITEMS}"), &[ADA], json!({"id": "b", "user": "ada", "day": 1}))
        .await
        .fails(400, 1001, "key");
    account
        .send(&format!("POST {CONTAINER}/operations/partitionkeydelete"), &[ADA], Value::Null)
        .await
        .fails(400, 1001, "/day");
    assert_eq!(account.query(ITEMS, "SELECT c.day FROM c", &[ADA]).await.each("/day"), json!([1]));
}

#[tokio::test]
async fn a_batch_is_all_or_nothing() {
    let (account, headers) = (Account::with(json!({})).await, [ADA, BATCH, ("x-ms-cosmos-batch-atomic", "True")]);
    let mut operations = vec![
        json!({"operationType": "Create", "resourceBody": {"id": "a", "user": "ada"}}),
        json!({"operationType": "Patch", "id": "a", "resourceBody": {"operations": [{"op": "set", "path": "/n", "value": 1}]}}),
        json!({"operationType": "Delete", "id": "b"}),
        json!({"operationType": "Read", "id": "a"}),
    ];
    let failed = account.send(&format!("POST {ITEMS}"), &headers, json!(operations)).await.is(207);
    assert_eq!(statuses(&failed.body), [424, 424, 404, 424]);
    operations.remove(2);
    let done = account.send(&format!("POST {ITEMS}"), &headers, json!(operations)).await.is(200);
    assert_eq!((statuses(&done.body), &done.body[2]["resourceBody"]["n"]), (vec![201, 200, 200], &json!(1)));
    account.send(&format!("POST {ITEMS}"), &headers, json!(vec![&operations[2]; 101])).await.fails(400, 0, "100");
}

#[tokio::test]
async fn bulk_operations_stand_alone_and_keep_the_order_of_each_item() {
    let account = Account::with(json!({})).await;
    let write = |kind, user, n| json!({"operationType": kind, "partitionKey": json!([user]).to_string(), "resourceBody": {"id": "a", "user": user, "n": n}});
    let read = json!({"operationType": "Read", "partitionKey": ADA.1, "id": "a"});
    let operations = json!([
        write("Create", "ada", 1),
        write("Create", "ada", 2),
        write("Upsert", "bob", 3),
        write("Upsert", "ada", 4),
        read
    ]);
    let (post, goes_on) = (format!("POST {ITEMS}"), [BATCH, ("x-ms-cosmos-batch-continue-on-error", "true")]);
    let done = account.send(&post, &goes_on, operations.clone()).await.is(207);
    assert_eq!((statuses(&done.body), &done.body[4]["resourceBody"]["n"]), (vec![201, 409, 201, 200, 200], &json!(4)));
    assert_eq!(statuses(&account.send(&post, &[BATCH], operations).await.body), [409, 424, 424, 424, 424]);

    let conditional =
        |name: &str, etag: &Value| json!({"operationType": "Read", "partitionKey": ADA.1, "id": "a", name: etag});
    let reads = json!([conditional("ifMatch", &json!("stale")), conditional("ifNoneMatch", &done.body[4]["eTag"])]);
    assert_eq!(statuses(&account.send(&post, &goes_on, reads).await.body), [412, 304]);

    account.upsert(json!({"id": "a", "user": "ada", "pad": "x".repeat(2_000_000)})).await.is(200);
    assert_eq!(statuses(&account.send(&post, &goes_on, json!(vec![read; 4])).await.body), [200, 200, 429, 429]);
}
