//! Queries over a real store. The language itself is tested beside its code.

use std::collections::BTreeMap;

use lapsedb::proto::*;
use tonic::Code;

use super::*;

async fn orders() -> Node {
    let node = Node::start().await;
    node.create_container_with(partitioned("/user")).await.unwrap();
    node.load((0..90).map(|id| format!(r#"{{"id":"{id:02}","user":{},"total":{id}}}"#, id % 3))).await;
    node
}

#[tokio::test]
async fn a_query_filters_groups_and_takes_parameters() {
    let node = orders().await;
    let request = QueryItemsRequest {
        container: node.name(),
        query: "select o.user, sum(o.total) as spent from o where o.total < @limit group by o.user".into(),
        parameters: vec![QueryParameter { name: "@limit".into(), json: "6".into() }],
        ..Default::default()
    };
    let reply = node.items().query_items(request).await.unwrap().into_inner();
    assert_eq!(reply.rows, [r#"{"user":0,"spent":3}"#, r#"{"user":1,"spent":5}"#, r#"{"user":2,"spent":7}"#]);
    assert_eq!((reply.request_charge, &*reply.next_page_token), (90.0, ""));
    assert_eq!(
        query(&node, "SELECT VALUE GetCurrentTimestamp()").await.unwrap().rows,
        [Node::START_MILLIS.to_string()]
    );
    node.on("large").create_container(None).await;
    node.on("large").create(sized("a", 1 << 20)).await.unwrap();
    for text in ["SELECT 1", "SELECT TOP 0 * FROM c"] {
        let reply = query(&node.on("large"), text).await.unwrap();
        assert_eq!((reply.request_charge, &*reply.next_page_token), (1.0, ""), "{text}");
    }
}

#[tokio::test]
async fn an_equality_on_the_partition_key_reads_only_that_partition() {
    let node = orders().await;
    for (filter, count, charge) in [
        ("c.user = 1.0 AND c.total > 3", "29", 30.0),
        ("c.user = 1 OR c.other", "30", 90.0),
        ("c.user = '1'", "0", 1.0),
    ] {
        let reply = query(&node, &format!("SELECT VALUE COUNT(1) FROM c WHERE {filter}")).await.unwrap();
        assert_eq!((&*reply.rows[0], reply.request_charge), (count, charge), "{filter}");
    }
    let request = QueryItemsRequest {
        container: node.name(),
        query: "SELECT DISTINCT VALUE c.user FROM c".into(),
        partition_key: key(2.0),
        ..Default::default()
    };
    assert_eq!(node.items().query_items(request).await.unwrap().into_inner().rows, ["2"]);
}

#[tokio::test]
async fn the_joined_rows_of_one_item_span_pages() {
    let node = Node::with_default(None).await;
    node.load((0..5).map(|id| format!(r#"{{"id":"{id}","seats":{:?}}}"#, Vec::from_iter(10 * id..11 * id)))).await;
    for text in [
        "SELECT VALUE s FROM c JOIN s IN c.seats",
        "SELECT VALUE s FROM s IN c.seats ORDER BY s DESC",
        "SELECT VALUE s FROM (SELECT TOP 4 * FROM c WHERE c.id > '0') r JOIN s IN r.seats",
    ] {
        let mut request =
            QueryItemsRequest { container: node.name(), query: text.into(), page_size: 3, ..Default::default() };
        let mut rows = Vec::new();
        loop {
            let page = node.items().query_items(request.clone()).await.unwrap().into_inner();
            rows.extend(page.rows);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                break;
            }
        }
        rows.sort();
        assert_eq!(rows.join(" "), "10 20 21 30 31 32 40 41 42 43", "{text}");
    }
}

#[tokio::test]
async fn a_bad_query_says_what_and_where() {
    let node = orders().await;
    for (text, reason, named) in [
        ("SELECT *\nFROM c WHERE c.a = = 1".to_owned(), "QUERY_SYNTAX", "line 2, column 20"),
        ("SELECT udf.tax(c.total) FROM c".to_owned(), "QUERY_UNSUPPORTED", "UDF"),
        (format!("SELECT VALUE {}1", "(".repeat(100_000)), "QUERY_TOO_COMPLEX", "nesting"),
        (format!("SELECT VALUE 1{}", " ".repeat(512 << 10)), "QUERY_TOO_COMPLEX", "512"),
        ("SELECT VALUE @missing".to_owned(), "QUERY_PARAMETER", "@missing"),
    ] {
        let status = refused(query(&node, &text).await, Code::InvalidArgument, reason);
        assert!(status.message().contains(named), "{}", status.message());
    }
}

#[tokio::test]
async fn rows_are_cut_to_fit_a_default_client() {
    let node = Node::with_default(None).await;
    node.load((0..3).map(|id| sized(id, 2 << 20))).await;
    for text in ["SELECT * FROM c", "SELECT * FROM c ORDER BY c.pad DESC"] {
        let page = query(&node, text).await.unwrap();
        assert_eq!((page.rows.len(), page.next_page_token.is_empty()), (1, false));
    }
    refused(query(&node, "SELECT c.pad AS a, c.pad AS b FROM c").await, Code::InvalidArgument, "ROW_TOO_LARGE");
}

#[tokio::test]
async fn paging_misses_and_repeats_no_lasting_item_while_others_expire_and_change() {
    let node = Node::start().await;
    // The empty query stands for ListItems. The lasting items share a few sort keys.
    for (name, text) in
        [("list", ""), ("scan", "SELECT VALUE c.id FROM c"), ("sort", "SELECT VALUE c.id FROM c ORDER BY c.rank DESC")]
    {
        let client = node.on(name);
        client.create_container(Some(-1)).await;
        let version = |id: u32, round: u32| match id % 3 {
            0 => format!(r#"{{"id":"{id}","rank":{},"round":{round}}}"#, id % 4),
            1 => format!(r#"{{"id":"{id}","rank":{},"ttl":{}}}"#, id % 4, 1 + id % 20),
            _ => format!(r#"{{"id":"{id}","rank":{}}}"#, (id + round) % 5),
        };
        client.load((0..300).map(|id| version(id, 0))).await;

        let (mut seen, mut page_token) = (BTreeMap::<u32, u32>::new(), String::new());
        for round in 1.. {
            let ids: Vec<String>;
            (ids, page_token) = if text.is_empty() {
                let request =
                    ListItemsRequest { container: client.name(), page_size: 11, page_token, ..Default::default() };
                let page = client.items().list_items(request).await.unwrap().into_inner();
                (page.items.into_iter().map(|item| item.id).collect(), page.next_page_token)
            } else {
                let request = QueryItemsRequest {
                    container: client.name(),
                    query: text.into(),
                    page_size: 11,
                    page_token,
                    ..Default::default()
                };
                let page = client.items().query_items(request).await.unwrap().into_inner();
                (page.rows, page.next_page_token)
            };
            ids.iter().for_each(|id| *seen.entry(id.trim_matches('"').parse().unwrap()).or_default() += 1);
            if page_token.is_empty() {
                break;
            }
            node.advance(1000);
            client.load((0..300).filter(|id| id % 3 != 1 && id % 7 == round % 7).map(|id| version(id, round))).await;
            client.upsert(version(1000 + 3 * round, round)).await.unwrap();
        }
        assert!((0..300).step_by(3).all(|id| seen.get(&id) == Some(&1)), "{name}: {seen:?}");
        assert!((1..300).step_by(3).any(|id| !seen.contains_key(&id)), "{name}: nothing expired in time");
    }
}
