//! Queries that no index serves, or that an index serves out of order: what their pages hold, and what they cost.

use lapsedb::proto::*;

use super::*;

pub const ITEM_COUNT: usize = 6000;

/// One in a hundred is rare. Their `ttl` puts them in either index of countdowns, or in none.
fn numbered(id: usize, version: usize) -> String {
    let (ttl, rare) = (["", r#","ttl":-1"#, r#","ttl":900"#][id % 3], id.is_multiple_of(100));
    format!(r#"{{"id":"{id}","n":{},"rare":{rare}{ttl}}}"#, (id + version) % ITEM_COUNT)
}

pub async fn loaded(shard_count: i32) -> Node {
    let node = with_container(sharded(shard_count, 600)).await;
    node.load((0..ITEM_COUNT).map(|id| numbered(id, 0))).await;
    node
}

/// The ids of all pages, sorted, and each page's charge.
async fn pages(
    node: &Node,
    filter: &str,
    page_size: i32,
    mut between: impl AsyncFnMut(usize),
) -> (Vec<usize>, Vec<f64>) {
    let query = format!("SELECT VALUE StringToNumber(c.id) FROM c WHERE {filter}");
    let mut request = QueryItemsRequest { container: node.name(), query, page_size, ..Default::default() };
    let (mut ids, mut charges) = (Vec::new(), Vec::new());
    loop {
        let page = node.items().query_items(request.clone()).await.unwrap().into_inner();
        ids.extend(page.rows.iter().map(|row| row.parse::<usize>().unwrap()));
        charges.push(page.request_charge);
        if page.next_page_token.is_empty() {
            ids.sort_unstable();
            return (ids, charges);
        }
        request.page_token = page.next_page_token;
        between(charges.len()).await;
    }
}

#[tokio::test]
async fn rare_matches_are_found_in_one_pass_and_come_once_though_they_are_rewritten() {
    let rare = || (0..ITEM_COUNT).step_by(100);
    for shard_count in [1, 3] {
        let node = loaded(shard_count).await;
        let rewrite = async |version| node.load(rare().map(|id| numbered(id, version))).await;
        let (ids, charges) = pages(&node, "c.rare", 25, rewrite).await;
        assert_eq!(ids, rare().collect::<Vec<_>>());
        assert_eq!(charges, [ITEM_COUNT as f64 - 35.0, 25.0, 10.0]);
    }
}

#[tokio::test]
async fn a_later_page_of_rare_matches_shows_none_that_has_expired_or_ceased_to_match() {
    let node = loaded(2).await;
    let end_all = async |_| {
        node.load((100..ITEM_COUNT).step_by(300).map(|id| item(id, None))).await;
        node.advance(900_000);
    };
    assert_eq!(pages(&node, "c.rare", 40, end_all).await.0.len(), 40);
}

#[tokio::test]
async fn a_node_that_has_lost_the_list_goes_on_from_the_token() {
    let mut node = loaded(2).await;
    node.create_index("n", &["/n"], false).await;
    for (filter, count) in [("c.rare", 60), ("c.n < 60", 60)] {
        let query = format!("SELECT VALUE c.id FROM c WHERE {filter}");
        let mut request = QueryItemsRequest { container: node.name(), query, page_size: 25, ..Default::default() };
        let first = node.items().query_items(request.clone()).await.unwrap().into_inner();
        node = node.restart().await;
        (request.page_token, request.page_size) = (first.next_page_token, 1000);
        let mut rows = [first.rows, node.items().query_items(request).await.unwrap().into_inner().rows].concat();
        assert_eq!(rows.len(), count, "{filter}");
        rows.sort();
        rows.dedup();
        assert_eq!(rows.len(), count, "{filter}");
    }
}

#[tokio::test]
async fn a_range_gives_each_item_once_however_wide_and_however_its_values_move() {
    let node = loaded(2).await;
    node.create_index("n", &["/n"], false).await;
    // The second has too many entries to list, and is scanned.
    for (filter, count, page_size) in [("c.n < 200", 200, 30), ("c.n < 6000", ITEM_COUNT, 1000)] {
        let shuffle = async |version| node.load((0..100).map(|id| numbered(id, 10 * version))).await;
        let (ids, charges) = pages(&node, filter, page_size, shuffle).await;
        assert_eq!(ids, (0..count).collect::<Vec<_>>(), "{filter}");
        assert!(charges.iter().all(|charge| *charge <= f64::from(page_size)), "{filter}: {charges:?}");
    }
}

#[tokio::test]
async fn a_count_of_all_items_reads_none_and_leaves_out_the_expired() {
    let node = loaded(3).await;
    let text = "SELECT COUNT(1) AS one, COUNT(*) + 1 AS next FROM c";
    assert_eq!(node.explain(text).await, "counters of the container");
    for live in [6000, 4000, 2000] {
        let reply = query(&node, text).await.unwrap();
        assert_eq!((reply.rows, reply.request_charge), (vec![format!(r#"{{"one":{live},"next":{}}}"#, live + 1)], 1.0));
        assert_eq!(query(&node, "SELECT VALUE COUNT(c.n) FROM c").await.unwrap().rows, [live.to_string()]);
        node.advance(600_000);
    }
    assert_eq!(query(&node, "SELECT VALUE COUNT(undefined) FROM c").await.unwrap().rows, ["0"]);
}

#[tokio::test]
async fn two_queries_that_begin_in_one_millisecond_each_keep_their_own_order() {
    let node = loaded(1).await;
    let query = "SELECT VALUE c.n FROM c WHERE c.rare ORDER BY c.n".to_owned();
    let request = QueryItemsRequest { container: node.name(), query, page_size: 40, ..Default::default() };
    let page = async |page_token| {
        node.items().query_items(QueryItemsRequest { page_token, ..request.clone() }).await.unwrap().into_inner()
    };
    for first in [page(String::new()).await, page(String::new()).await] {
        let last = page(first.next_page_token).await;
        assert_eq!((last.rows.len(), last.request_charge), (20, 20.0));
    }
}

#[tokio::test]
async fn a_search_for_rare_matches_that_is_given_up_costs_nothing() {
    // The matches seem rare at first, since those items come last in the order of the keys. They are also last on disk.
    let node = with_container(sharded(1, 600)).await;
    let json = |id: usize| format!(r#"{{"id":"1{id:04}","rare":{}}}"#, id >= ITEM_COUNT * 2 / 3);
    node.load((0..ITEM_COUNT).map(json)).await;
    let (ids, charges) = pages(&node, "c.rare", 900, async |_| {}).await;
    assert_eq!((ids.len(), charges.iter().sum::<f64>()), (ITEM_COUNT / 3, ITEM_COUNT as f64));
}

/// Only a serverless container's items are evaluated ahead of their turn.
#[tokio::test]
async fn items_that_are_evaluated_on_other_threads_give_the_same_pages() {
    let long = "x".repeat(20_000);
    let json = |id: usize| {
        let (note, tag) = (if id == 333 { &long[..] } else { "short" }, ["", r#","tag":"a""#, r#","tag":"b""#][id % 3]);
        format!(r#"{{"id":"{id}","n":{},"note":"{note}","list":[{id},1]{tag}}}"#, id * 7 % 600)
    };
    let texts = [
        "SELECT VALUE c.tag FROM c",
        "SELECT c.id, c.note FROM c WHERE c.tag = 'a' OFFSET 50 LIMIT 120",
        "SELECT VALUE [c.id, c.note] FROM c WHERE c.tag != 'a' ORDER BY c.n DESC",
        "SELECT VALUE c.id FROM c WHERE c.tag = 'b' ORDER BY c.note, c.id",
        "SELECT DISTINCT VALUE c.n % 200 FROM c",
        "SELECT c.tag, SUM(c.n) AS sum, MAX(c.note) AS note FROM c WHERE c.n > 5 GROUP BY c.tag ORDER BY SUM(c.n)",
        "SELECT VALUE (SELECT VALUE SUM(x) FROM x IN c.list WHERE x > 1) FROM c WHERE c.n < 500 ORDER BY c.n",
        "SELECT VALUE SUM(d.n) FROM (SELECT TOP 100 c.n FROM c WHERE c.tag = 'a' ORDER BY c.n) d WHERE d.n > 9",
        "SELECT VALUE d.n FROM (SELECT c.n, c.tag FROM c OFFSET 9 LIMIT 500) d WHERE d.tag = 'b'",
        "SELECT VALUE x FROM c JOIN x IN c.list WHERE c.tag = 'a'",
    ];
    let mut answers = Vec::new();
    for request_units_per_second in [0, 1_000_000] {
        let node = with_container(provisioned(request_units_per_second, None)).await;
        node.load((0..600).map(json)).await;
        node.create_index("n", &["/n"], false).await;
        for text in texts {
            let (container, query, mut rows) = (node.name(), text.to_owned(), Vec::new());
            let mut request = QueryItemsRequest { container, query, page_size: 150, ..Default::default() };
            while rows.is_empty() || !request.page_token.is_empty() {
                let page = node.items().query_items(request.clone()).await.unwrap().into_inner();
                assert!(!page.rows.is_empty() || !rows.is_empty(), "{text}");
                rows.push(page.rows);
                request.page_token = page.next_page_token;
            }
            answers.push((text, rows));
        }
    }
    let (serverless, provisioned) = answers.split_at(texts.len());
    serverless.iter().zip(provisioned).for_each(|(one, other)| assert!(one == other, "{}", one.0));
}
