//! Every plan gives the rows that a scan gives, over random items and queries.

use std::collections::BTreeMap;

use lapsedb::proto::*;
use rand::{
    RngExt, SeedableRng,
    rngs::SmallRng,
    seq::{IndexedRandom, IteratorRandom},
};

use super::*;

const INDEXES: [&[&str]; 7] =
    [&["/a"], &["/b", "/a"], &["/p", "/b"], &["/tags/[]"], &["/lines/[]/sku", "/b"], &["/c/d"], &["/_ts"]];

/// `{x}` and `{y}` stand for random values.
const FILTERS: [&str; 55] = [
    "true",
    "true",
    "c.a = {x}",
    "c.a IN ({x}, {y})",
    "c.a = {x} OR c.a = {y}",
    "c.a > {x}",
    "{x} >= c.a",
    "c.a < {x} AND c.a >= {y}",
    "c.a BETWEEN {x} AND {y}",
    "STARTSWITH(c.a, {x})",
    "c.a LIKE 'a%'",
    "c.b = 1",
    "c.b IN (0, 2) AND c.a <= {x}",
    "c.b = 1 AND c.a = {x}",
    "c.p IN (0, 3, 'x', {})",
    "c.p = 1 AND c.b > 0",
    "c.p = 1 AND c.a = {x}",
    "c.p IN (1, 2) AND c.id IN ('1', '2', '3', '4')",
    "(c.id = '1' AND c.p = 1) OR (c.id IN ('2', '9') AND c.p = 2) OR (c.p = 0 AND c.id = '3')",
    "(c.id = '1' AND c.p = 1) OR (c.id = '2' AND c.p = 2) OR c.id = '3'",
    "c.b = 1 OR (c.b = 2 AND ((c.id = '1' AND c.p = 1) OR (c.id = '2' AND c.p = 2)))",
    "ARRAY_CONTAINS(c.tags, {x})",
    "ARRAY_CONTAINS_ANY(c.tags, {x}, {y})",
    "EXISTS(SELECT VALUE l FROM l IN c.lines WHERE l.sku IN ({x}, {y}))",
    "ARRAY_CONTAINS(c.lines, {sku: {x}}, true) AND c.b = 1",
    "c.c.d AND c._ts > 0",
    "NOT c.c.d AND c.b = 1",
    "IS_NULL(c.a) OR StringEquals(c.a, {x})",
    "NOT IS_DEFINED(c.a)",
    "IS_DEFINED(c.c.d) = false OR c.c.d = {x}",
    "NOT IS_DEFINED(c.a) OR c.a > {x}",
    "NOT IS_DEFINED(c.b) AND c.a >= {x}",
    "(NOT IS_DEFINED(c.p) AND c.id IN ('4', '11', '12')) OR (c.p = 1 AND c.id = '8')",
    "EXISTS(SELECT 1 FROM l IN c.lines WHERE NOT IS_DEFINED(l.sku))",
    "c.b = 1 AND c.c.d = {x}",
    "c.b = 2 AND ARRAY_CONTAINS(c.tags, {x}) AND c.a > {y}",
    "c.b IN (0, 1) AND c.c.d >= {x}",
    "c.p = 1 AND c.c.d = {x} AND ARRAY_CONTAINS(c.tags, {y})",
    "c.a = {x} OR ARRAY_CONTAINS(c.tags, {y})",
    "c.a < {x} OR (c.c.d = {y} OR c.a > {y})",
    "c.p IN (1, 2) AND (c.a = {x} OR c.c.d = {y})",
    "c.b = 1 AND (c.a = {x} OR c.c.d = {x})",
    "c.a = {x} OR (c.share > 0.5 AND (c.c.d = {x} OR c.share < 0.6))",
    "c.a > {x} OR (c.a = {x} AND c.share > 0.5)",
    "c.a IN ({x}, {y}) OR c.a < {y}",
    "c.p = 1 AND c.a >= {x}",
    "c.p IN (0, 2) AND (c.a < {x} OR c.c.d > {y})",
    "ARRAY_CONTAINS(c.tags, {x}, true) OR ARRAY_CONTAINS_ALL(c.tags, {y}, {x})",
    "ARRAY_CONTAINS([{x}, {y}, {k: 1, z: 2}], c.a, true)",
    "EXISTS(SELECT 1 FROM t IN c.tags WHERE t > {x}) AND EXISTS(SELECT 1 FROM t IN c.tags WHERE t < {y})",
    "EXISTS(SELECT 1 FROM c JOIN (SELECT VALUE l FROM l IN c.lines WHERE l.sku = {x}) m JOIN (SELECT VALUE c.a > {y}) v WHERE v)",
    "EXISTS(SELECT 1 FROM c JOIN (SELECT VALUE COUNT(1) FROM t IN c.tags WHERE t = {x}) n JOIN (SELECT VALUE c.a = {y}) v WHERE NOT v)",
    "{x} = null OR {y} OR c.a = {x}",
    "EXPIRE_TIME(c) > GetCurrentTimestamp() + 2000 AND c.a = {x}",
    "EXPIRE_TIME(c) <= GetCurrentTimestamp() + 4000",
];

/// `{f}` stands for a filter.
const QUERIES: [&str; 19] = [
    "SELECT VALUE c.id FROM c WHERE {f}",
    "SELECT TOP 9 VALUE c.id FROM c WHERE {f}",
    "SELECT COUNT(1) AS n, SUM(c.share) AS sum FROM c WHERE {f}",
    "SELECT VALUE MIN(c.a) FROM c WHERE {f}",
    "SELECT VALUE MAX(c.c.d) FROM c WHERE {f}",
    "SELECT VALUE c.id FROM (SELECT * FROM r WHERE r.share > 0.2) c WHERE {f} ORDER BY c.a DESC",
    "SELECT VALUE MIN(c.b) FROM c WHERE {f}",
    "SELECT TOP 3 VALUE c.id FROM c WHERE {f} ORDER BY c.c.d",
    "SELECT VALUE c.id FROM c WHERE {f} ORDER BY c.a",
    "SELECT VALUE c.id FROM c WHERE {f} ORDER BY c.a DESC",
    "SELECT VALUE c.id FROM c WHERE {f} ORDER BY c.a DESC OFFSET 5 LIMIT 20",
    "SELECT VALUE c.id FROM c WHERE {f} ORDER BY c.b DESC",
    "SELECT VALUE c.id FROM c WHERE {f} ORDER BY c.b, c.a",
    "SELECT VALUE c.id FROM c WHERE {f} ORDER BY c.b DESC, c.a DESC",
    "SELECT VALUE c.id FROM c WHERE {f} ORDER BY c.b, c.a DESC",
    "SELECT VALUE c.id FROM c WHERE {f} ORDER BY c.a, c.share",
    "SELECT DISTINCT VALUE c.b FROM c WHERE {f} ORDER BY c.b DESC",
    "SELECT c.id, t FROM c JOIN t IN c.tags WHERE {f} ORDER BY c.a DESC",
    "SELECT VALUE c.id FROM c WHERE {f} ORDER BY EXPIRE_TIME(c)",
];

fn value(random: &mut SmallRng) -> String {
    let long = |end| format!(r#""{}{end}""#, "a".repeat(length_of(end)));
    let short = [
        "null",
        "true",
        "false",
        "-1.5",
        "1",
        "1.0",
        "2",
        "9007199254740993",
        r#""""#,
        r#""a""#,
        r#""ab""#,
        r#""b""#,
        "[1]",
        "[2]",
        r#"{"k":1}"#,
    ];
    if random.random_ratio(1, 4) {
        long(random.random_range(0..6))
    } else {
        (*short.choose(random).unwrap()).to_owned()
    }
}

/// Around the length at which an index cuts a string short.
fn length_of(end: usize) -> usize {
    [93, 94, 95, 120, 120, 120][end]
}

fn document(random: &mut SmallRng, id: usize) -> String {
    // PostgreSQL orders a long partition key by its hash.
    let partition = match id % 7 {
        4 => String::new(),
        5 | 6 => format!(r#","p":"{}{}""#, "p".repeat(600), id % 3),
        number => format!(r#","p":{number}"#),
    };
    let mut json = format!(r#"{{"id":"{id}"{partition},"share":0.{}"#, random.random_range(1..100));
    let members = [
        format!(r#","a":{}"#, value(random)),
        format!(r#","b":{}"#, random.random_range(0..3)),
        format!(r#","tags":[{},{}]"#, value(random), value(random)),
        format!(r#","lines":[{{"sku":{}}},7,{{"sku":{}}}]"#, value(random), value(random)),
        format!(r#","c":{{"d":{}}}"#, value(random)),
        format!(r#","ttl":{}"#, random.random_range(1..9)),
    ];
    json.extend(members.into_iter().filter(|_| random.random_ratio(5, 6)));
    json + "}"
}

async fn container(client: Client, shard_count: i32) -> Client {
    let request = CreateContainerRequest { partition_key_path: "/p".into(), ..sharded(shard_count, 3600) };
    client.create_container_with(request).await.map(|_| client).unwrap()
}

async fn rows(client: &Client, query: &str, page_size: i32, mut between_pages: impl AsyncFnMut()) -> Vec<String> {
    let mut request =
        QueryItemsRequest { container: client.name(), query: query.into(), page_size, ..Default::default() };
    let mut rows = Vec::new();
    loop {
        let page = client
            .items()
            .query_items(request.clone())
            .await
            .unwrap_or_else(|error| panic!("{query}: {error}"))
            .into_inner();
        rows.extend(page.rows);
        if page.next_page_token.is_empty() {
            return rows;
        }
        request.page_token = page.next_page_token;
        between_pages().await;
    }
}

#[tokio::test]
async fn every_plan_gives_the_rows_of_a_scan() {
    for (seed, shard_count) in [(1, 1), (2, 3)] {
        let (node, mut random) = (Node::start().await, SmallRng::seed_from_u64(seed));
        let (client, mut plans) = (container(node.on("c"), shard_count).await, BTreeMap::<String, usize>::new());
        let mut indexes = INDEXES.iter().enumerate();
        for _ in 0..INDEXES.len() {
            client
                .load(
                    (0..150)
                        .map(|_| random.random_range(0..300))
                        .collect::<Vec<_>>()
                        .into_iter()
                        .map(|id| document(&mut random, id)),
                )
                .await;
            let (number, paths) = indexes.next().unwrap();
            client.create_index(&number.to_string(), paths, false).await;
            node.advance(700);
            for _ in 0..45 {
                let filter = FILTERS
                    .choose(&mut random)
                    .unwrap()
                    .replace("{x}", &value(&mut random))
                    .replace("{y}", &value(&mut random));
                let suits = |query: &&&str| !(query.contains("FROM (") && filter.contains("EXPIRE_TIME"));
                let query = QUERIES.iter().filter(suits).choose(&mut random).unwrap();
                // The planner sees neither through the operator nor past the first sort key.
                let hidden =
                    query.replace("{f}", &format!("(({filter}) ?? false)")).replace("ORDER BY ", "ORDER BY 0 + 0, ");
                let hidden = hidden.replace("MIN(", "MIN(undefined ?? ").replace("MAX(", "MAX(undefined ?? ");
                assert_eq!(client.explain(&hidden).await, "scan of the container");
                let query = query.replace("{f}", &format!("({filter})"));
                let plan = client.explain(&query).await;
                let page_size = *[3, 17, 1000].choose(&mut random).unwrap();
                // Of equal values that are spelt differently, `MIN` and `MAX` show any one.
                let respell = |rows: Vec<String>| {
                    Vec::from_iter(rows.into_iter().map(|row| if row == "1.0" { "1".into() } else { row }))
                };
                let (found, expected) = (
                    respell(rows(&client, &query, page_size, async || {}).await),
                    respell(rows(&client, &hidden, 1000, async || {}).await),
                );
                assert_eq!(found, expected, "seed {seed}, {plan}, pages of {page_size}: {query}");
                for part in plan.split(';') {
                    *plans.entry(part.replace(|letter: char| !letter.is_alphabetic(), "")).or_default() += 1;
                }
            }
        }
        let indexes =
            ["indexvalue", "indexrange", "indexrangeinorder", "indexesvalues", "orindexvalue", "orindexrange"];
        for kind in indexes.into_iter().chain(["scanofpartitions", "scanofthecontainer"]) {
            assert!(plans.contains_key(kind), "no query had the plan {kind}: {plans:?}");
        }
    }
}

#[tokio::test]
async fn an_item_that_lasts_and_keeps_its_sort_key_comes_once_while_others_change() {
    let (node, mut random) = (Node::start().await, SmallRng::seed_from_u64(3));
    let client = container(node.on("c"), 2).await;
    let lasting = |id, b| format!(r#"{{"id":"lasting-{id}","p":{},"a":{},"b":{b},"ttl":-1}}"#, id % 4, id % 9);
    client.load((0..60).map(|id| lasting(id, 0))).await;
    for paths in [None, Some(["/a"]), Some(["/b"])] {
        if let Some(paths) = paths {
            client.create_index(&paths[0][1..], &paths, false).await;
        }
        let filters = [
            "WHERE c.b >= 0",
            "WHERE c.b IN (0, 1, 2)",
            "WHERE c.b IN (0, 1, 2) AND c.a < 9",
            "WHERE c.a < 3 OR c.b >= 0",
        ];
        for rest in ["ORDER BY c.a", "ORDER BY c.a DESC"].into_iter().chain(filters) {
            let churn = async || {
                let others = (0..8).map(|_| random.random_range(0..80)).collect::<Vec<_>>();
                let mut writes: Vec<_> = others.into_iter().map(|id| document(&mut random, id)).collect();
                writes.extend((0..8).map(|_| lasting(random.random_range(0..60), random.random_range(0..3))));
                client.load(writes).await;
                node.advance(500);
            };
            let mut found = rows(&client, &format!("SELECT VALUE c.id FROM c {rest}"), 11, churn).await;
            found.retain(|id| id.contains("lasting"));
            let count = found.len();
            found.sort();
            found.dedup();
            assert_eq!((count, found.len()), (60, 60), "{paths:?} {rest}");
        }
    }
}
