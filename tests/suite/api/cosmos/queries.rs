//! Queries, and the parts of a container that they can be limited to.

use lapsedb::proto::*;
use serde_json::json;

use super::{Account, ITEMS, KEY};

const ACROSS: (&str, &str) = ("x-ms-documentdb-query-enablecrosspartition", "True");

#[tokio::test]
async fn a_query_pages_across_partitions_and_shards_if_that_is_allowed() {
    let account = Account::start(|_| {}).await;
    account
        .node
        .on("shop/c")
        .create_container_with(CreateContainerRequest { shard_count: 4, ..Default::default() })
        .await
        .unwrap();
    for n in 0..5 {
        account.upsert(json!({"id": n.to_string(), "n": n})).await.is(201);
    }
    let (text, mut pages, mut token) = ("SELECT c.n FROM c ORDER BY c.n DESC", Vec::new(), Some(String::new()));
    while let Some(continuation) = token {
        let page = account
            .query(ITEMS, text, &[ACROSS, ("x-ms-max-item-count", "2"), ("x-ms-continuation", &continuation)])
            .await;
        pages.push(page.each("/n"));
        token = page.headers.get("x-ms-continuation").map(|token| token.to_str().unwrap().to_owned());
    }
    assert_eq!(json!(pages), json!([[4, 3], [2, 1], [0]]));

    account.query(ITEMS, text, &[]).await.fails(400, 0, "Cross partition");
    assert_eq!(account.query(ITEMS, text, &[(KEY, r#"["3"]"#)]).await.each("/n"), json!([3]));
    assert_eq!(account.query(ITEMS, "SELECT c.n FROM c WHERE c.id = '2'", &[]).await.each("/n"), json!([2]));
    account.query(ITEMS, "SELECT VectorDistance(c.v, [1]) FROM c", &[ACROSS]).await.fails(400, 0, "VectorDistance");
    for (text, has_value) in [("SELECT c.value FROM c", false), ("select distinct top @n value c.n from c", true)] {
        let plan = account.query(ITEMS, text, &[("x-ms-cosmos-is-query-plan-request", "True")]).await.is(200);
        assert_eq!(plan.body["queryInfo"]["hasSelectValue"], has_value);
    }
}

#[tokio::test]
async fn a_query_sees_the_system_properties_that_a_read_does() {
    let account = Account::with(json!({})).await;
    let index = CreateIndexRequest {
        container: "shop/c".into(),
        index: "i".into(),
        paths: vec!["/_etag".into()],
        unique: false,
    };
    account.node.admin().create_index(index).await.unwrap();
    let item = account.upsert(json!({"id": "a", "user": "ada"})).await.body;
    assert_eq!(account.query(ITEMS, "SELECT * FROM c", &[ACROSS]).await.each(""), json!([item]));
    for name in ["_rid", "_self", "_etag", "_attachments", "_ts"] {
        let text = format!("SELECT VALUE c.{name} FROM c WHERE c.{name} = {}", item[name]);
        assert_eq!(account.query(ITEMS, &text, &[ACROSS]).await.each(""), json!([item[name]]), "{name}");
    }
}

#[tokio::test]
async fn a_span_of_effective_keys_limits_every_form_of_query() {
    let account = Account::with(json!({"partitionKey": {"paths": ["/user", "/id"]}})).await;
    for (user, id) in [("a", "1"), ("a", "2"), ("b", "3")] {
        account.upsert(json!({"id": id, "user": user, "tags": [id]})).await.is(201);
    }
    let span = [
        ("x-ms-start-epk", "3A5381E1114EB8D3FCC90795045B49B7"),
        ("x-ms-end-epk", "3A5381E1114EB8D3FCC90795045B49B7FF"),
    ];
    for (text, rows) in [
        ("SELECT VALUE COUNT(1) FROM c", json!([2])),
        ("SELECT VALUE c.id FROM c WHERE c.id = '1' OR c.id = '3'", json!(["1"])),
        ("SELECT VALUE t FROM t IN c.tags ORDER BY t DESC", json!(["2", "1"])),
        ("SELECT VALUE MAX(x) FROM (SELECT DISTINCT VALUE c.id FROM c) x", json!(["2"])),
        ("SELECT VALUE MAX(x) FROM (SELECT VALUE c.id FROM c) x", json!(["2"])),
    ] {
        let page = account.query(ITEMS, text, &span).await;
        assert_eq!(page.each(""), rows, "{text}");
        assert!(page.header("x-ms-request-charge").parse::<f64>().unwrap() <= 2.0, "{text} paid for other items");
    }
    let changes = account.get(ITEMS, &[span[0], span[1], ("a-im", "Incremental Feed")]).await;
    assert_eq!(changes.each("/id"), json!(["1", "2"]));
}

#[tokio::test]
async fn a_filter_finds_the_items_that_have_no_key_in_their_one_partition() {
    let account = Account::with(json!({})).await;
    for item in [
        json!({"id": "absent"}),
        json!({"id": "object", "user": {"name": "ada"}}),
        json!({"id": "null", "user": null}),
        json!({"id": "absent", "user": "ada"}),
    ] {
        account.upsert(item).await.is(201);
    }
    for (filter, ids, charge) in [
        ("c.user = {name: 'ada'}", json!(["object"]), "2"),
        ("NOT IS_DEFINED(c.user)", json!(["absent"]), "2"),
        // As the Python SDK writes `read_items`.
        ("(c.id = 'absent' AND IS_DEFINED(c.user) = false) OR (c.id = 'x' AND c.user = 'ada')", json!(["absent"]), "1"),
    ] {
        let page = account.query(ITEMS, &format!("SELECT VALUE c.id FROM c WHERE {filter}"), &[ACROSS]).await;
        assert_eq!((page.each(""), page.header("x-ms-request-charge")), (ids, charge), "{filter}");
    }
}
