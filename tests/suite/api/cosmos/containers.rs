//! Databases, containers' definitions and offers.

use lapsedb::proto::*;
use serde_json::{Value, json};

use super::{Account, CONTAINER, ITEMS, KEY};
use crate::support::*;

async fn settings(account: &Account) -> Container {
    let request = GetContainerRequest { container: "shop/c".into() };
    account.node.admin().get_container(request).await.unwrap().into_inner().container.unwrap()
}

async fn indexes(account: &Account) -> Vec<(Vec<String>, bool)> {
    let listed = account.node.admin().list_indexes(ListIndexesRequest { container: "shop/c".into() }).await.unwrap();
    listed.into_inner().indexes.into_iter().map(|index| (index.paths, index.unique)).collect()
}

#[tokio::test]
async fn a_definition_reads_back_and_is_enforced() {
    let composite = |path| json!([[{"path": "/a", "order": "ascending"}, {"path": path, "order": "descending"}]]);
    let given = json!({
        "partitionKey": {"paths": ["/user"], "kind": "Hash", "version": 1},
        "defaultTtl": 60,
        "uniqueKeyPolicy": {"uniqueKeys": [{"paths": ["/email"]}]},
        "indexingPolicy": {"indexingMode": "consistent", "automatic": true, "includedPaths": [{"path": "/a/?"}],
            "excludedPaths": [{"path": "/*"}], "compositeIndexes": composite("/b")},
    });
    let mut account = Account::with(given.clone()).await;
    account.node = account.node.restart().await;
    let mut read = account.get(CONTAINER, &[]).await.is(200).body;
    given.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(read[name], *value, "{name}"));
    assert_eq!(indexes(&account).await, [(vec!["/a".into(), "/b".into()], false), (vec!["/email".into()], true)]);
    account.upsert(json!({"id": "1", "user": "ada", "email": "x"})).await.is(201);
    account.upsert(json!({"id": "2", "user": "ada", "email": "x"})).await.fails(409, 0, "unique");
    account.upsert(json!({"id": "2", "user": "bob", "email": "x"})).await.is(201);

    for (name, value) in [
        ("id", json!("d")),
        ("partitionKey", json!({"paths": ["/id"]})),
        ("partitionKey", json!({"paths": ["/user"], "version": 2})),
        ("uniqueKeyPolicy", json!({"uniqueKeys": [{"paths": ["/phone"]}]})),
    ] {
        let mut changed = read.clone();
        changed[name] = value;
        account.send(&format!("PUT {CONTAINER}"), &[], changed).await.fails(400, 0, "cannot be changed");
    }
    read["indexingPolicy"]["compositeIndexes"] = composite("/c");
    account.send(&format!("PUT {CONTAINER}"), &[("if-match", "\"stale\"")], read.clone()).await.is(412);
    account
        .send(&format!("PUT {CONTAINER}"), &[("if-match", read["_etag"].as_str().unwrap())], read.clone())
        .await
        .is(200);
    assert_eq!(indexes(&account).await, [(vec!["/a".into(), "/c".into()], false), (vec!["/email".into()], true)]);
}

#[tokio::test]
async fn a_replaced_definition_forces_the_ttl_and_leaves_other_settings() {
    let account = Account::with(json!({"defaultTtl": 60})).await;
    let update = UpdateContainerRequest {
        container: "shop/c".into(),
        request_units_per_second: Some(5000),
        event_retention: seconds(77),
        ..Default::default()
    };
    account.node.admin().update_container(update).await.unwrap();
    account.upsert(json!({"id": "a", "user": "ada"})).await.is(201);
    account.node.advance(10_000);

    let mut definition = json!({"id": "c", "partitionKey": {"paths": ["/user"]}, "defaultTtl": 5});
    assert_eq!(account.send(&format!("PUT {CONTAINER}"), &[], definition.clone()).await.is(200).body["defaultTtl"], 5);
    definition["defaultTtl"] = Value::Null;
    assert_eq!(account.send(&format!("PUT {CONTAINER}"), &[], definition).await.is(200).body.get("defaultTtl"), None);
    account.get(&format!("{ITEMS}/a"), &[(KEY, r#"["ada"]"#)]).await.fails(404, 0, "expired");
    let after = settings(&account).await;
    assert_eq!(
        (after.default_time_to_live, after.request_units_per_second, after.event_retention),
        (None, Some(5000), seconds(77))
    );
}

#[tokio::test]
async fn what_is_lacking_is_refused_by_name() {
    let account = Account::with(json!({})).await;
    for (member, value, words) in [
        ("vectorEmbeddingPolicy", json!({"vectorEmbeddings": [{"path": "/v"}]}), "vector"),
        ("indexingPolicy", json!({"fullTextIndexes": [{"path": "/t"}]}), "full-text"),
        ("computedProperties", json!([{"name": "n", "query": "SELECT VALUE 1 FROM c"}]), "computed"),
        ("analyticalStorageTtl", json!(-1), "analytical"),
        ("partitionKey", Value::Null, "partitionKey"),
        ("uniqueKeyPolicy", json!({"uniqueKeys": 1}), "uniqueKeys"),
        ("uniqueKeyPolicy", json!([{"paths": ["/u"]}]), "uniqueKeyPolicy"),
        ("indexingPolicy", json!(5), "indexingPolicy"),
        ("indexingPolicy", json!({"indexingMode": "eager"}), "indexingMode"),
        ("partitionKey", json!({"paths": ["/id"], "version": 7}), "version"),
        (
            "conflictResolutionPolicy",
            json!({"mode": "Custom", "conflictResolutionProcedure": "p"}),
            "stored procedures",
        ),
        ("dataMaskingPolicy", json!({"includedPaths": [{"path": "/"}]}), "masking"),
        ("defaultTtl", json!(0), "INVALID_TTL"),
    ] {
        let mut definition = json!({"id": "d", "partitionKey": {"paths": ["/id"]}});
        definition[member] = value;
        account.send("POST /dbs/shop/colls", &[], definition).await.fails(400, 0, words);
    }
    for (path, words) in [
        ("colls/c/sprocs", "stored procedures"),
        ("colls/c/triggers", "triggers"),
        ("colls/c/udfs/f", "udfs"),
        ("users", "users"),
    ] {
        account.get(&format!("/dbs/shop/{path}"), &[]).await.fails(400, 0, words);
    }
    account.get("/addresses/", &[]).await.fails(400, 0, "gateway");
    let post = format!("POST {ITEMS}");
    account
        .send(&post, &[("x-ms-documentdb-pre-trigger-include", "t")], json!({"id": "a"}))
        .await
        .fails(400, 0, "triggers");
    account.send_bytes(&post, &[], vec![0x80, 1]).await.fails(400, 0, "binary JSON");
    account.send_bytes(&post, &[("x-ms-cosmos-is-batch-request", "True")], vec![0x81, 1]).await.fails(
        400,
        0,
        "HybridRow",
    );
    assert_eq!(account.get(ITEMS, &[]).await.body["_count"], 0);
}

#[tokio::test]
async fn both_apis_see_the_same_databases() {
    let account = Account::with(json!({})).await;
    account.node.create_container(Some(9)).await;
    assert_eq!(account.get("/dbs/default/colls/c", &[]).await.is(200).body["defaultTtl"], 9);
    account.send("POST /dbs", &[], json!({"id": "shop"})).await.is(409);
    account.send("POST /dbs/none/colls", &[], json!({"id": "c", "partitionKey": {"paths": ["/id"]}})).await.is(404);

    let first = account.get("/dbs", &[("x-ms-max-item-count", "1")]).await;
    let second = account.get("/dbs", &[("x-ms-continuation", first.header("x-ms-continuation"))]).await;
    assert_eq!([&first.body["Databases"][0]["id"], &second.body["Databases"][0]["id"]], ["default", "shop"]);
    let found = account.query("/dbs", "SELECT VALUE r.id FROM root r WHERE r.id > 'e'", &[]).await;
    assert_eq!(found.body["Databases"], json!(["shop"]));

    account.send("POST /dbs", &[], json!({"id": "abcdef=="})).await.fails(400, 0, "resource id");
    account.send("DELETE /dbs/shop", &[("if-match", "\"stale\"")], Value::Null).await.is(412);
    account.send("DELETE /dbs/default", &[], Value::Null).await.is(400);
    account.send("DELETE /dbs/shop", &[], Value::Null).await.is(204);
    account.get(CONTAINER, &[]).await.fails(404, 1003, "database");
    account.get("/dbs/default/colls/absent", &[]).await.fails(404, 0, "container");
    account.get(ITEMS, &[]).await.fails(404, 1003, "container");
}

#[tokio::test]
async fn an_offer_is_the_budget() {
    let account = Account::start(|_| {}).await;
    account.send("POST /dbs", &[("x-ms-offer-throughput", "700")], json!({"id": "shop"})).await.is(201);
    let autoscale = [("x-ms-cosmos-offer-autopilot-settings", r#"{"maxThroughput": 4000}"#)];
    let created =
        account.send("POST /dbs/shop/colls", &autoscale, json!({"id": "c", "partitionKey": {"paths": ["/id"]}})).await;
    assert_eq!(
        (account.get("/offers", &[]).await.body["_count"].as_u64(), settings(&account).await.request_units_per_second),
        (Some(2), Some(4000))
    );
    let text = format!("SELECT * FROM r WHERE r.resource = {}", created.body["_self"]);
    let mut offer = account.query("/offers", &text, &[]).await.body["Offers"][0].take();
    assert_eq!(offer["content"]["offerAutopilotSettings"], json!({"maxThroughput": 4000}));

    offer["content"]["offerThroughput"] = 1000.into();
    account.send(&format!("PUT /{}", offer["_self"].as_str().unwrap()), &[], offer.clone()).await.fails(
        400,
        0,
        "autoscale",
    );
    offer["content"] = json!({"offerThroughput": 400});
    let replaced =
        account.send(&format!("PUT /{}", offer["_self"].as_str().unwrap()), &[], offer.clone()).await.is(200);
    assert_eq!(
        (&replaced.body["content"]["offerThroughput"], replaced.body["content"].get("offerAutopilotSettings")),
        (&json!(400), None)
    );
    account.upsert(sized("a", 2 << 20).parse().unwrap()).await.is(201);
    let throttled = account.upsert(json!({"id": "b"})).await.is(429);
    account.node.advance(throttled.header("x-ms-retry-after-ms").parse().unwrap());
    assert_eq!(account.upsert(json!({"id": "b"})).await.is(201).header("x-ms-request-charge"), "4.95");
}

#[tokio::test]
async fn a_client_is_told_when_its_container_was_recreated() {
    let account = Account::with(json!({})).await;
    let old = account.get(CONTAINER, &[]).await.body;
    let ranges = format!("/{}pkranges", old["_self"].as_str().unwrap());
    let etag = account.get(&ranges, &[]).await.is(200).header("etag").to_owned();
    account.get(&ranges, &[("if-none-match", &etag)]).await.is(304);

    account.send(&format!("DELETE {CONTAINER}"), &[], Value::Null).await.is(204);
    account.send("POST /dbs/shop/colls", &[], old.clone()).await.is(201);
    account.get(&ranges, &[]).await.is(404);
    let intended = [("x-ms-cosmos-intended-collection-rid", old["_rid"].as_str().unwrap())];
    account.send(&format!("POST {ITEMS}"), &intended, json!({"id": "a"})).await.fails(400, 1024, "recreated");
}

#[tokio::test]
async fn the_indexes_and_the_definition_follow_each_other() {
    let policy = |names: std::ops::Range<u8>| json!({"compositeIndexes": names.map(|n| json!([{"path": "/a"}, {"path": format!("/b{n}")}])).collect::<Value>()});
    let unique = json!({"uniqueKeys": [{"paths": ["/email"]}]});
    let account = Account::with(json!({"indexingPolicy": policy(0..20), "uniqueKeyPolicy": unique})).await;
    let mut definition = account.get(CONTAINER, &[]).await.body;
    for (names, status, count) in [(20..40, 200, 21), (40..72, 400, 21), (0..1, 200, 2)] {
        definition["indexingPolicy"] = policy(names);
        account.send(&format!("PUT {CONTAINER}"), &[], definition.clone()).await.is(status);
        assert_eq!(indexes(&account).await.len(), count);
    }
    let listed = account.node.admin().list_indexes(ListIndexesRequest { container: "shop/c".into() }).await.unwrap();
    let delete = DeleteIndexRequest { container: "shop/c".into(), index: listed.get_ref().indexes[1].name.clone() };
    account.node.admin().delete_index(delete).await.unwrap();
    assert_eq!(account.get(CONTAINER, &[]).await.body["uniqueKeyPolicy"], json!({"uniqueKeys": []}));
    assert_eq!(account.send(&format!("PUT {CONTAINER}"), &[], definition).await.body["uniqueKeyPolicy"], unique);
}
