//! A query that several indexes could serve costs about what the best of them does.

use lapsedb::proto::*;

use super::*;

const ITEMS: usize = 6000;

/// Nearly all are active. `n` rises as they were written, and the first thousand have no `rank`.
async fn users(shard_count: i32) -> Node {
    let node = with_container(sharded(shard_count, -1)).await;
    let user = |n: usize| {
        let (status, rank) = (if n % 1000 == 999 { "gone" } else { "active" }, format!(r#","rank":{n}"#));
        let rank = if n < 1000 { "" } else { &rank };
        format!(r#"{{"id":"{n}","status":"{status}","email":"e{n}","team":{},"n":{n}{rank}}}"#, n % 30)
    };
    node.load((0..ITEMS).map(user)).await;
    for name in ["status", "email", "team", "n", "rank"] {
        node.create_index(name, &[&format!("/{name}")], false).await;
    }
    node
}

/// All its rows, and their charge.
async fn read(node: &Node, text: &str) -> (Vec<String>, f64) {
    let mut request =
        QueryItemsRequest { container: node.name(), query: text.into(), page_size: 10, ..Default::default() };
    let (mut rows, mut charge) = (Vec::new(), 0.0);
    loop {
        let page = node.items().query_items(request.clone()).await.unwrap().into_inner();
        rows.extend(page.rows);
        (charge, request.page_token) = (charge + page.request_charge, page.next_page_token);
        if request.page_token.is_empty() {
            return (rows, charge);
        }
    }
}

#[tokio::test]
async fn the_narrowest_index_is_found_whatever_the_order_of_their_creation() {
    for shard_count in [1, 3] {
        let node = users(shard_count).await;
        for (select, filter, rest, count, most) in [
            ("VALUE c.n", "c.status = 'active' AND c.email = 'e4000'", "", 1, 50.0),
            ("VALUE c.n", "c.status = 'active' AND c.n BETWEEN 3000 AND 3149", "", 150, 300.0),
            ("VALUE c.n", "c.status = 'active' AND c.team = 7", "", 200, 400.0),
            ("VALUE c.n", "c.status = 'gone' AND c.n >= 0", "", 6, 6.0),
            ("VALUE SUM(c.n)", "c.status = 'active' AND c.team = 7", "", 1, 200.0),
            ("VALUE c.n", "c.status = 'active' AND c.team = 7", "ORDER BY c.email", 200, 600.0),
            ("TOP 5 VALUE c.n", "c.status = 'active'", "ORDER BY c.n DESC", 5, 20.0),
            ("VALUE c.n", "c.status = 'active'", "ORDER BY c.n DESC OFFSET 0 LIMIT 5000", 5000, 7000.0),
            ("VALUE c.n", "c.n % 100 = 0", "ORDER BY c.status, c.team", 60, 13_000.0),
            ("VALUE c.n", "c.team < 4", "ORDER BY c.n", 800, 4000.0),
            ("TOP 5 VALUE c.n", "c.status = 'gone'", "ORDER BY c.n", 5, 50.0),
            ("TOP 5 VALUE c.n", "c.n < 300", "ORDER BY c.rank DESC", 5, 500.0),
            ("TOP 25 VALUE c.n", "c.team = 7", "ORDER BY c.n DESC", 25, 500.0),
            ("VALUE c.n", "c.email = 'e5' OR c.n = 5 OR c.status = 'gone'", "", 7, 7.0),
            ("VALUE c.n", "c.n < 5 OR c.n >= 5995", "", 10, 11.0),
            ("VALUE c.n", "'e5' = null OR c.email = 'e5'", "", 1, 1.0),
            ("TOP 5 VALUE c.n", "c.n > 3000 OR (c.n = 3000 AND c.id > '')", "ORDER BY c.n", 5, 20.0),
            ("TOP 25 VALUE c.n", "c.status = 'active'", "ORDER BY c.status, c.n DESC", 25, 80.0),
            ("VALUE MAX(c.n)", "true", "", 1, 10.0),
            ("VALUE MIN(c.rank)", "true", "", 1, 10.0),
            ("VALUE MAX(c.n)", "c.status = 'active'", "", 1, 10.0),
            ("VALUE MIN(c.n)", "c.status = 'gone'", "", 1, 50.0),
        ] {
            let text = format!("SELECT {select} FROM c WHERE {filter} {rest}");
            let (rows, charge) = read(&node, &text).await;
            assert!(rows.len() == count && charge <= most, "{text}: {} rows for {charge}", rows.len());
            // The planner does not see through the operator.
            let hidden = text.replace("c.", "(c ?? 0).");
            assert_eq!(node.explain(&hidden).await, "scan of the container");
            assert_eq!(rows, read(&node, &hidden).await.0, "{text}");
        }
    }
}

#[tokio::test]
async fn a_plan_names_the_indexes_that_may_be_used() {
    let node = users(1).await;
    node.create_index("both", &["/team", "/status"], false).await;
    for (filter, plan) in [
        ("c.email = 'e' AND c.n > 5", r#"index "email": 1 value; or index "n": 1 range"#),
        ("c.status = 'gone' AND c.team = 1", r#"index "both": 1 value"#),
        ("c.email = 'e' OR c.n IN (1, 2)", r#"indexes "email", "n": 3 values"#),
        ("c.email = 'e' OR c.other = 1", "scan of the container"),
    ] {
        assert_eq!(node.explain(&format!("SELECT * FROM c WHERE {filter}")).await, plan);
    }
}

#[tokio::test]
async fn an_order_whose_start_has_no_rows_is_given_up_even_for_a_rival_that_is_too_long_to_list() {
    let node = Node::with_default(None).await;
    for name in ["old", "n"] {
        node.create_index(name, &[&format!("/{name}")], false).await;
    }
    node.load((0..90_000).map(|n| format!(r#"{{"id":"{n}","n":{n},"old":{}}}"#, n < 66_000))).await;
    let (rows, charge) = read(&node, "SELECT TOP 2 VALUE c.n FROM c WHERE c.old ORDER BY c.n DESC").await;
    assert_eq!(rows, ["65999", "65998"]);
    assert!((66_000.0..90_000.0).contains(&charge), "{charge}");
}

/// One partition, in which the ids rise with `n`.
async fn history(count: usize) -> Node {
    let node = with_container(CreateContainerRequest { partition_key_path: "/p".into(), ..sharded(1, -1) }).await;
    node.create_index("n", &["/n"], false).await;
    node.create_index("sku", &["/lines/[]/sku"], false).await;
    node.load(
        (0..count).map(|n| format!(r#"{{"id":"{n:05}","p":1,"n":{n},"lines":[{{"qty":1,"sku":{n}}},{{"sku":-1}}]}}"#)),
    )
    .await;
    node
}

#[tokio::test]
async fn a_scan_gives_way_to_a_range_whose_keys_lie_far_ahead() {
    let node = history(15_000).await;
    for (text, first, most) in [
        ("SELECT TOP 10 VALUE c.n FROM c WHERE c.n >= 10000", "10000", 1000.0),
        ("SELECT VALUE c.n FROM c WHERE c.p = 1 AND c.n >= 14900", "14900", 300.0),
        ("SELECT VALUE COUNT(1) FROM c WHERE c.p = 1 AND (c.n < 50 OR c.n >= 14900)", "150", 1200.0),
    ] {
        let (rows, charge) = read(&node, text).await;
        assert!(rows[0] == first && charge <= most, "{text}: {rows:?} for {charge}");
    }
}

#[tokio::test]
async fn the_forms_that_query_builders_write_use_their_indexes() {
    let node = history(100).await;
    for rest in [
        "JOIN (SELECT VALUE l FROM l IN c.lines WHERE l.sku = 7) m",
        "JOIN (SELECT VALUE l FROM l IN c.lines) m WHERE m.sku = 7",
        "JOIN (SELECT VALUE EXISTS(SELECT VALUE l FROM l IN c.lines WHERE l.sku = 7)) AS v0 WHERE v0",
        "JOIN l IN c.lines WHERE l.sku BETWEEN 7 AND 7.5",
        "WHERE ARRAY_CONTAINS(c.lines, {qty: 1, sku: 7}, true)",
        "WHERE ARRAY_CONTAINS([7], c.n, true) = true",
        "WHERE ARRAY_CONTAINS(c.lines, {sku: 7}, true) AND ARRAY_CONTAINS(c.lines, {sku: -1}, true)",
        "WHERE ARRAY_CONTAINS(c.lines, {sku: -1}, true) AND ARRAY_CONTAINS(c.lines, {sku: 7}, true)",
    ] {
        assert_eq!(
            read(&node, &format!("SELECT VALUE c.n FROM c {rest}")).await,
            (vec!["7".to_owned()], 1.0),
            "{rest}"
        );
    }
    let nested = "SELECT VALUE r.n FROM (SELECT VALUE root FROM root) AS r WHERE r.n = 7";
    assert_eq!(read(&node, nested).await, (vec!["7".to_owned()], 1.0));
    assert_eq!(read(&node, "SELECT VALUE COUNT(c) + COUNT(c.id) FROM c").await, (vec!["200".to_owned()], 1.0));
}

#[tokio::test]
async fn many_empty_ranges_do_not_pass_for_a_wide_one() {
    let node = with_container(sharded(16, -1)).await;
    node.create_index("i", &["/device", "/n"], false).await;
    node.load((0..3000).map(|n| format!(r#"{{"id":"{n}","device":{},"n":{n}}}"#, n % 300))).await;
    let devices = Vec::from_iter((0..300).map(|device| device.to_string())).join(",");
    let (rows, charge) =
        read(&node, &format!("SELECT VALUE c.n FROM c WHERE c.device IN ({devices}) AND c.n >= 2995")).await;
    assert_eq!((rows.len(), charge), (5, 5.0));
}

#[tokio::test]
async fn a_first_page_is_read_in_order_past_an_index_that_nearly_all_items_match() {
    let node = with_container(sharded(2, -1)).await;
    for name in ["done", "n"] {
        node.create_index(name, &[&format!("/{name}")], false).await;
    }
    node.load((0..3000).map(|n| format!(r#"{{"id":"{n}","done":{},"n":{n},"ttl":{}}}"#, n == 2999, 100 + n))).await;
    for (rest, first) in [
        ("NOT c.done ORDER BY c.n DESC", "2998"),
        ("NOT c.done AND IS_DEFINED(EXPIRE_TIME(c)) ORDER BY EXPIRE_TIME(c)", "0"),
        ("c.done AND IS_DEFINED(EXPIRE_TIME(c)) ORDER BY EXPIRE_TIME(c)", "2999"),
    ] {
        let query = format!("SELECT VALUE c.n FROM c WHERE {rest}");
        let request = QueryItemsRequest { container: node.name(), query, page_size: 10, ..Default::default() };
        let page = node.items().query_items(request).await.unwrap().into_inner();
        assert!(page.rows[0] == first && page.request_charge < 60.0, "{rest}: {page:?}");
    }
}
