//! Each limit, on it and past it, and malformed input.

use lapsedb::proto::*;
use tonic::Code;

use super::*;

fn nested(depth: usize) -> String {
    format!(r#"{{"id":"a","key":1,"deep":{}{}}}"#, "[".repeat(depth - 1), "]".repeat(depth - 1))
}

fn keyed(id: &str, key: &str) -> String {
    format!(r#"{{"id":"{id}","key":{key}}}"#)
}

fn quoted(length: usize) -> String {
    format!("\"{}\"", "k".repeat(length))
}

fn padded(bytes: usize) -> String {
    sized("a", bytes - 8).replacen('{', r#"{"key":1,"#, 1)
}

#[tokio::test]
async fn an_item_past_a_limit_is_refused_by_name_and_one_on_it_is_stored() {
    let node = Node::start().await;
    node.create_container_with(partitioned("/key")).await.unwrap();
    for (json, reason, named) in [
        (padded((2 << 20) + 1), "ITEM_TOO_LARGE", "2 MiB"),
        (padded(5 << 20), "REQUEST_TOO_LARGE", "2 MiB"),
        (nested(129), "ITEM_TOO_DEEP", "128"),
        (nested(500_000), "ITEM_TOO_DEEP", "128"),
        (keyed(&"é".repeat(512), "1"), "INVALID_ID", "1023"),
        (keyed("", "1"), "INVALID_ID", "1023"),
        (keyed("a/b", "1"), "INVALID_ID", "/"),
        (keyed("a\\\\b", "1"), "INVALID_ID", "\\"),
        (keyed("a", &quoted(2049)), "INVALID_PARTITION_KEY", "2048"),
        (keyed("a", "9007199254740992"), "INVALID_PARTITION_KEY", "2^53"),
        (keyed("a", "-9007199254740993"), "INVALID_PARTITION_KEY", "2^53"),
        (keyed("a", "[1]"), "INVALID_PARTITION_KEY", "string, number, bool or null"),
        (keyed("a", r#"1,"key":1"#), "REPEATED_PROPERTY", "key"),
        (keyed("a", r#"1,"id":"b""#), "REPEATED_PROPERTY", "id"),
        (keyed("a", r#"1,"ttl":1,"ttl":2"#), "REPEATED_PROPERTY", "ttl"),
        (r#"{"key":1}"#.into(), "INVALID_ID", "`id`"),
        (String::new(), "INVALID_JSON", "line 1"),
        ("{\"id\":\"a\",\n\"key\":}".into(), "INVALID_JSON", "line 2"),
        (keyed("a", "1") + "{}", "INVALID_JSON", "trailing"),
        (quoted(100_000), "INVALID_JSON", "one JSON object"),
    ] {
        let status = refused(node.upsert(json).await, Code::InvalidArgument, reason);
        assert!(status.message().contains(named), "{}", status.message());
    }
    assert_eq!(node.stats().await.item_bytes, Some(0));

    let with_system_properties = padded(2 << 20).replacen('{', r#"{ "_ts": 1, "_rid": "r", "#, 1);
    for json in
        [with_system_properties, nested(128), keyed(&"i".repeat(1023), &quoted(2048)), keyed("a", "9007199254740991")]
    {
        let written = node.upsert(json).await.unwrap();
        let get = GetItemRequest {
            container: node.name(),
            id: written.id.clone(),
            partition_key: written.partition_key.clone(),
        };
        assert_eq!(node.items().get_item(get).await.unwrap().into_inner().item, Some(written));
    }
}

#[tokio::test]
async fn a_bad_address_is_refused() {
    let node = Node::with_default(None).await;
    let list = key(Vec::<prost_types::Value>::new());
    for partition_key in
        [key(9_007_199_254_740_992.0), key(f64::NAN), key("k".repeat(2049)), list, Some(Default::default())]
    {
        let get = GetItemRequest { container: node.name(), id: "a".into(), partition_key };
        refused(node.items().get_item(get).await, Code::InvalidArgument, "INVALID_PARTITION_KEY");
    }
    for id in [String::new(), "i".repeat(1024), "é".repeat(1 << 20)] {
        refused(node.get(&id).await, Code::InvalidArgument, "INVALID_ID");
    }
}

#[tokio::test]
async fn a_bad_container_is_refused() {
    let node = Node::start().await;
    for name in ["", &"n".repeat(256), "a/b/c", "a/", "/a", "a /b", "a\\b", "a#", "a?", "a\n", "a "] {
        refused(node.on(name).create_container_with(Default::default()).await, Code::InvalidArgument, "INVALID_NAME");
    }
    for path in ["key", "/", "/a//b", "/a/", "/a/*", "/ttl", "/_ts", "/id/a", &format!("/{}", "p".repeat(256))] {
        refused(
            node.create_container_with(partitioned(path)).await,
            Code::InvalidArgument,
            "INVALID_PARTITION_KEY_PATH",
        );
    }
    for throughput in [-1, 1, 399] {
        refused(
            node.create_container_with(provisioned(throughput, None)).await,
            Code::InvalidArgument,
            "INVALID_THROUGHPUT",
        );
    }
    for retention in [0, -1, 1 << 31, i64::MAX] {
        let request = CreateContainerRequest { event_retention: seconds(retention), ..Default::default() };
        refused(node.create_container_with(request).await, Code::InvalidArgument, "INVALID_DURATION");
    }
    assert_eq!(
        node.admin().list_containers(ListContainersRequest::default()).await.unwrap().into_inner().containers,
        []
    );
    node.on(&"😀".repeat(255)).create_container(None).await;
}

#[tokio::test]
async fn a_page_token_works_only_for_its_own_request() {
    let node = Node::with_default(None).await;
    node.on("other").create_container(None).await;
    node.load((0..3).map(|id| item(id, None))).await;
    let first = ListItemsRequest { container: node.name(), page_size: 1, ..Default::default() };
    let token = node.items().list_items(first.clone()).await.unwrap().into_inner().next_page_token;
    let next = |page_token: &str| ListItemsRequest { page_token: page_token.into(), ..first.clone() };

    for request in [
        next("nonsense!"),
        next("AAAA"),
        next(&token[1..]),
        ListItemsRequest { container: "other".into(), ..next(&token) },
        ListItemsRequest { partition_key: key("0"), ..next(&token) },
    ] {
        refused(node.items().list_items(request).await, Code::InvalidArgument, "INVALID_PAGE_TOKEN");
    }
    let query = QueryItemsRequest {
        container: node.name(),
        query: "SELECT * FROM c".into(),
        page_token: token.clone(),
        ..Default::default()
    };
    refused(node.items().query_items(query).await, Code::InvalidArgument, "INVALID_PAGE_TOKEN");
    let containers = ListContainersRequest { page_size: 0, page_token: token.clone() };
    refused(node.admin().list_containers(containers).await, Code::InvalidArgument, "INVALID_PAGE_TOKEN");
    refused(
        node.items().list_items(ListItemsRequest { page_size: -1, ..next(&token) }).await,
        Code::InvalidArgument,
        "INVALID_PAGE_SIZE",
    );
    assert_eq!(node.items().list_items(next(&token)).await.unwrap().into_inner().items[0].id, "1");
}

#[tokio::test]
async fn a_patch_has_one_to_ten_operations() {
    let node = Node::with_default(None).await;
    node.create(item("a", None)).await.unwrap();
    let increments = |count| vec![change(PatchOperationType::Increment, "/n", "1"); count];
    for count in [0, 11] {
        assert!(
            refused(patch(&node, "a", increments(count)).await, Code::InvalidArgument, "INVALID_PATCH")
                .message()
                .contains("10")
        );
    }
    assert!(patch(&node, "a", increments(10)).await.unwrap().json.contains(r#""n":10,"#));
}
