//! Secondary indexes: their life, uniqueness, and what they save. `plans` shows that they change no row.

use lapsedb::proto::*;
use tonic::Code;

use super::*;

async fn orders(shard_count: i32, count: usize) -> Node {
    let node =
        with_container(CreateContainerRequest { partition_key_path: "/user".into(), ..sharded(shard_count, -1) }).await;
    let order = |id| {
        format!(r#"{{"id":"{id}","user":{},"total":{id},"kind":"k{}","tags":["t{}"]}}"#, id % 50, id % 7, id % 500)
    };
    node.load((0..count).map(order)).await;
    node
}

async fn names(client: &Client) -> Vec<String> {
    let listed = client.admin().list_indexes(ListIndexesRequest { container: client.name() }).await.unwrap();
    listed.into_inner().indexes.into_iter().map(|index| index.name).collect()
}

#[tokio::test]
async fn an_index_is_built_in_every_shard_survives_a_restart_and_is_deleted() {
    let node = orders(3, 5000).await;
    assert_eq!(node.start_index("total", &["/total"], false).await.unwrap().state(), IndexState::Building);
    let node = node.restart().await;
    let index = node.built_index("total").await;
    assert_eq!(
        (index.state(), &index.paths[..], &*index.container),
        (IndexState::Ready, &["/total".to_owned()][..], "c")
    );
    refused(node.start_index("total", &["/kind"], false).await, Code::AlreadyExists, "INDEX_EXISTS");
    node.create_index("kind", &["/kind"], false).await;
    assert_eq!(names(&node).await, ["kind", "total"]);

    let text = "SELECT VALUE COUNT(1) FROM c WHERE c.total >= 4000";
    let reply = query(&node, text).await.unwrap();
    assert_eq!((&*reply.rows[0], reply.request_charge), ("1000", 1000.0));
    node.delete_index("total").await.unwrap();
    refused(node.delete_index("total").await, Code::NotFound, "INDEX_NOT_FOUND");
    assert_eq!(
        (names(&node).await, query(&node, text).await.unwrap().request_charge),
        (vec!["kind".to_owned()], 5000.0)
    );

    // Entries that the old one has left must not show in a new one of the same name.
    node.create_index("total", &["/kind", "/total"], false).await;
    let reply = query(&node, "SELECT VALUE c.total FROM c WHERE c.kind = 'k0' AND c.total < 10").await.unwrap();
    assert_eq!((reply.rows.len(), reply.request_charge), (2, 2.0));
}

#[tokio::test]
async fn paths_into_one_object_find_their_own_values_whatever_its_size() {
    let node = Node::with_default(None).await;
    node.create_index("i", &["/a/x", "/a/b/x", "/b/x", "/a/b/y/[]"], false).await;
    let item = |(id, bytes): (usize, usize)| {
        let pad = format!(r#""pad":"{}""#, "x".repeat(bytes));
        format!(r#"{{"id":"{id}","a":{{"x":0,"b":{{{pad},"x":2,"y":[4]}},"x":1}},"b":{{{pad},"x":3}}}}"#)
    };
    node.load([0, 1000, 100_000].into_iter().enumerate().map(item)).await;
    let text = "SELECT VALUE c.id FROM c WHERE c.a.x = 1 AND c.a.b.x = 2 AND c.b.x = 3 AND ARRAY_CONTAINS(c.a.b.y, 4)";
    assert_eq!(query(&node, text).await.unwrap().rows, [r#""0""#, r#""1""#, r#""2""#]);
    // An item that was read and did not match would cost more.
    assert_eq!(query(&node, &text.replace("= 3", "= 2")).await.unwrap().request_charge, 1.0);
}

#[tokio::test]
async fn a_bad_definition_is_refused() {
    let node = Node::with_default(None).await;
    let many = ["/a", "/b", "/c", "/d", "/e", "/f", "/g", "/h", "/i"];
    for paths in
        [&[][..], &["a"], &["/[]"], &["/a/?"], &["/a/*"], &["/a[]"], &["/a", "/'a'"], &["/a/[]", "/b/[]"], &many]
    {
        refused(node.start_index("i", paths, false).await, Code::InvalidArgument, "INVALID_INDEX");
    }
    refused(node.start_index("", &["/a"], false).await, Code::InvalidArgument, "INVALID_NAME");
    for number in 0..32 {
        node.start_index(&number.to_string(), &["/a"], false).await.unwrap();
    }
    refused(node.start_index("i", &["/a"], false).await, Code::FailedPrecondition, "TOO_MANY_INDEXES");
}

#[tokio::test]
async fn a_page_costs_the_rows_that_it_returns() {
    let node = orders(1, 3000).await;
    for (name, paths) in [("total", &["/total"][..]), ("kind", &["/kind", "/total"]), ("tags", &["/tags/[]"])] {
        node.create_index(name, paths, false).await;
    }
    for (rest, plan, most) in [
        ("WHERE c.total IN (5, 7)", r#"index "total": 2 values"#, 2.0),
        ("WHERE c.total = 7 AND c.user = 7", r#"index "total": 1 value"#, 1.0),
        ("WHERE c.total BETWEEN 100 AND 900", r#"index "total": 1 range"#, 10.0),
        ("WHERE STARTSWITH(c.kind, 'k3')", r#"index "kind": 1 range"#, 10.0),
        ("WHERE ARRAY_CONTAINS(c.tags, 't9')", r#"index "tags": 1 value"#, 6.0),
        ("ORDER BY c.total", r#"index "total": 1 range, in order"#, 11.0),
        ("ORDER BY c.total DESC", r#"index "total": 1 range, in order"#, 12.0),
        ("WHERE c.kind = 'k1' ORDER BY c.total DESC", r#"index "kind": 1 range, in order"#, 19.0),
        ("ORDER BY c.kind DESC, c.total DESC", r#"index "kind": 1 range, in order"#, 19.0),
        ("WHERE c.user IN (1, 2)", "scan of 2 partitions", 10.0),
        ("WHERE c.user = 1 AND c.id IN ('1', '51', '2')", "lookup of 3 keys", 2.0),
    ] {
        let text = format!("SELECT VALUE c.id FROM c {rest}");
        assert_eq!(node.explain(&text).await, plan, "{rest}");
        let mut request =
            QueryItemsRequest { container: node.name(), query: text, page_size: 10, ..Default::default() };
        for _ in 0..3 {
            let page = node.items().query_items(request.clone()).await.unwrap().into_inner();
            assert!(!page.rows.is_empty() && page.request_charge <= most, "{rest}: {page:?}");
            request.page_token = page.next_page_token;
        }
    }
    assert_eq!(node.explain("SELECT * FROM c WHERE c.other = 1").await, "scan of the container");
}

#[tokio::test]
async fn what_expires_next_needs_no_index() {
    let node = with_container(CreateContainerRequest { expire_at_path: "/at".into(), ..sharded(2, 500) }).await;
    node.load((0..2000).map(|id| item(id, [None, Some(-1), Some(1000 + id)][id as usize % 3]))).await;
    node.load([item("own", Some(7)), format!(r#"{{"id":"capped","at":{}}}"#, Node::START_MILLIS / 1000 + 9)]).await;
    let text = "SELECT TOP 2 VALUE c.id FROM c WHERE IS_DEFINED(EXPIRE_TIME(c)) ORDER BY EXPIRE_TIME(c)";
    assert_eq!(node.explain(text).await, "expiry indexes, in order");
    let reply = query(&node, text).await.unwrap();
    assert_eq!(reply.rows, [r#""own""#, r#""capped""#]);
    let reply =
        query(&node, "SELECT VALUE c.id FROM c WHERE EXPIRE_TIME(c) < GetCurrentTimestamp() + 60000").await.unwrap();
    assert_eq!((reply.rows.len(), reply.request_charge), (2, 2.0));
}

#[tokio::test]
async fn a_sort_with_no_index_scans_once_and_shows_nothing_that_has_gone() {
    let node = Node::with_default(Some(-1)).await;
    node.load((0..500).map(|id| format!(r#"{{"id":"{id}","n":{id},"ttl":{}}}"#, if id == 12 { 1 } else { -1 }))).await;
    let query = "SELECT VALUE c.n FROM c ORDER BY c.n".to_owned();
    let mut request = QueryItemsRequest { container: node.name(), query, page_size: 10, ..Default::default() };
    let first = node.items().query_items(request.clone()).await.unwrap().into_inner();
    node.delete("11").await.unwrap();
    node.advance(1000);
    request.page_token = first.next_page_token;
    let second = node.items().query_items(request.clone()).await.unwrap().into_inner();
    assert_eq!(second.rows, [10, 13, 14, 15, 16, 17, 18, 19, 20, 21].map(|n| n.to_string()));
    assert!(first.request_charge == 500.0 && second.request_charge < 30.0, "{second:?}");

    // The token does not depend on what the node remembers.
    let node = node.restart().await;
    assert_eq!(node.items().query_items(request).await.unwrap().into_inner().rows, second.rows);
}

#[tokio::test]
async fn a_unique_index_holds_within_a_partition_and_among_live_items() {
    let node = with_container(CreateContainerRequest { default_time_to_live: Some(-1), ..partitioned("/team") }).await;
    node.create_index("mail", &["/mail"], true).await;
    let user = |id, team, rest| format!(r#"{{"id":"{id}","team":"{team}"{rest}}}"#);
    let is_refused = async |json| drop(refused(node.upsert(json).await, Code::AlreadyExists, "UNIQUE_INDEX_VIOLATED"));
    node.create(user("a", "x", r#","mail":1,"ttl":5"#)).await.unwrap();
    node.upsert(user("a", "x", r#","mail":1,"ttl":5,"again":true"#)).await.unwrap();
    node.create(user("b", "y", r#","mail":1"#)).await.unwrap();
    is_refused(user("b", "x", r#","mail":1.0"#)).await;
    node.create(user("c", "x", "")).await.unwrap();
    is_refused(user("d", "x", r#","mail":null"#)).await;

    // Writes of one commit see each other, and a batch that fails claims nothing.
    let upsert = |id, mail| whole(OperationType::Upsert, user(id, "x", mail));
    let clash = batch(&node, "x", vec![upsert("e", r#","mail":2"#), upsert("f", r#","mail":2"#)]).await;
    assert_eq!(metadata(&refused(clash, Code::AlreadyExists, "UNIQUE_INDEX_VIOLATED"), "operation"), "1");
    let writes = [("f", r#","mail":2"#), ("g", r#","mail":2"#), ("f", r#","mail":3"#), ("g", r#","mail":2"#)];
    let results = bulk(&node, writes.map(|(id, mail)| upsert(id, mail)).into()).await;
    assert_eq!(results.iter().map(|result| result.error.is_some()).collect::<Vec<_>>(), [false, true, false, false]);

    node.advance(5000);
    node.create(user("b", "x", r#","mail":1"#)).await.unwrap();
}

#[tokio::test]
async fn an_expired_item_that_waits_for_the_purge_blocks_no_one() {
    let (node, expired) = with_unpurged_item().await;
    node.create_index("any", &["/absent"], true).await;
    assert_eq!(node.stats().await.pending_purge_count, Some(1));
    let reply = query(&node, "SELECT VALUE c.id FROM c ORDER BY c.absent").await.unwrap();
    assert!(!reply.rows.contains(&format!("{:?}", expired.id)));
}

#[tokio::test]
async fn a_unique_index_that_meets_duplicates_fails_in_every_shard_and_enforces_nothing() {
    let node = orders(4, 3000).await;
    node.create(r#"{"id":"twin","user":7,"total":2957}"#).await.unwrap();
    node.start_index("total", &["/total"], true).await.unwrap();
    let index = node.built_index("total").await;
    assert!(index.state() == IndexState::Failed && index.failure.contains(r#""2957" and "twin""#), "{index:?}");
    node.load((0..50).map(|user| format!(r#"{{"id":"again","user":{user},"total":{user}}}"#))).await;
    assert_eq!(node.explain("SELECT * FROM c WHERE c.total = 1").await, "scan of the container");
}

#[tokio::test]
async fn an_item_with_too_many_values_is_refused_or_fails_the_build() {
    let node = Node::with_default(None).await;
    let tagged = |count| format!(r#"{{"id":"{count}","tags":{:?}}}"#, (0..count).collect::<Vec<_>>());
    node.create(tagged(1001)).await.unwrap();
    node.start_index("tags", &["/tags/[]"], false).await.unwrap();
    assert!(node.built_index("tags").await.failure.contains(r#"over 1000 values at /tags/[]; its id is "1001""#));

    node.delete("1001").await.unwrap();
    node.create_index("again", &["/tags/[]"], false).await;
    node.create(tagged(1000)).await.unwrap();
    refused(node.create(tagged(1001)).await, Code::InvalidArgument, "TOO_MANY_INDEX_ENTRIES");
}

#[tokio::test]
async fn a_touch_moves_an_item_in_an_index_on_its_time() {
    let node = Node::with_default(None).await;
    node.create_index("recent", &["/kind", "/_ts"], false).await;
    node.load(["a", "b"].map(|id| format!(r#"{{"id":"{id}","kind":1}}"#))).await;
    node.advance(2000);
    node.touch("b", None).await.unwrap();
    let text = format!("SELECT VALUE c.id FROM c WHERE c.kind = 1 AND c._ts > {}", Node::START_MILLIS / 1000 + 1);
    let reply = query(&node, &text).await.unwrap();
    assert_eq!((&reply.rows[..], reply.request_charge), (&[r#""b""#.to_owned()][..], 1.0));
}

#[tokio::test]
async fn an_array_index_takes_large_neighbours_and_is_unique_by_element() {
    let node = with_container(partitioned("/p")).await;
    node.create_index("codes", &["/codes/[]", "/note"], true).await;
    let coded =
        |id, codes: Vec<u32>| format!(r#"{{"id":"{id}","p":1,"codes":{codes:?},"note":"{}"}}"#, "x".repeat(40_000));
    node.load([coded("a", (0..1000).collect()), coded("b", vec![]), coded("c", vec![])]).await;
    refused(node.create(coded("d", vec![5000, 999])).await, Code::AlreadyExists, "UNIQUE_INDEX_VIOLATED");
}

#[tokio::test]
async fn an_index_does_not_stand_in_for_a_smaller_partition() {
    let partition_key_paths = vec!["/tenant".into(), "/user".into()];
    let node = with_container(CreateContainerRequest { partition_key_paths, ..Default::default() }).await;
    node.create_index("i", &["/tenant", "/x"], false).await;
    assert_eq!(
        node.explain("SELECT * FROM c WHERE c.tenant = 1 ORDER BY c.x").await,
        r#"index "i": 1 range, in order"#
    );
    assert_eq!(
        node.explain("SELECT * FROM c WHERE c.tenant = 1 AND c.user = 1 ORDER BY c.x").await,
        "scan of 1 partition"
    );
}

#[tokio::test]
async fn two_random_sorts_that_begin_together_each_have_every_row() {
    let node = orders(1, 200).await;
    let query = "SELECT VALUE c.id FROM c ORDER BY RAND()".to_owned();
    let mut request = QueryItemsRequest { container: node.name(), query, page_size: 100, ..Default::default() };
    let page =
        async |request: &QueryItemsRequest| node.items().query_items(request.clone()).await.unwrap().into_inner();
    let (first, _other) = (page(&request).await, page(&request).await);
    request.page_token = first.next_page_token;
    let all: std::collections::HashSet<_> = first.rows.into_iter().chain(page(&request).await.rows).collect();
    assert_eq!(all.len(), 200);
}

#[tokio::test]
async fn isolated_items_with_many_entries_are_removed_a_few_to_a_commit() {
    const COUNT: usize = 48;
    let node = Node::start_with(|config| config.http_listen = Some(config.listen)).await;
    let commit_count = async || {
        let text = metrics::scrape(&node, "").await;
        text.lines().find_map(|line| line.strip_prefix("lapsedb_commit_seconds_count ")?.parse::<usize>().ok()).unwrap()
    };
    // Every entry holds the id, so those of one item come to over a turn's share of bytes.
    let (id, tags) = (|number| format!("{number:01000}"), (0..600).collect::<Vec<_>>());
    let items = |tags: &[i32]| {
        (0..COUNT).map(|number| format!(r#"{{"id":"{}","p":1,"tags":{tags:?}}}"#, id(number))).collect::<Vec<_>>()
    };
    for way in ["expiry", "DeleteItems", "bulk", "overwrite", "index"] {
        let client = node.on(way);
        client
            .create_container_with(CreateContainerRequest { default_time_to_live: Some(60), ..partitioned("/p") })
            .await
            .unwrap();
        // Both a build and a write must note how many entries an item has.
        if way == "expiry" {
            client.load(items(&tags)).await;
        }
        client.create_index("tags", &["/tags/[]"], false).await;
        if way != "expiry" {
            client.load(items(&tags)).await;
        }
        let before = commit_count().await;
        match way {
            "expiry" => {
                node.advance(60_000);
                client.purged().await;
            }
            "DeleteItems" => {
                let request = DeleteItemsRequest { container: client.name(), partition_key: key(1) };
                assert_eq!(client.items().delete_items(request).await.unwrap().into_inner().deleted_count, 48);
            }
            "bulk" => {
                let delete = |number| Operation { partition_key: key(1), ..by_id(OperationType::Delete, &id(number)) };
                assert!(bulk(&client, (0..COUNT).map(delete).collect()).await.iter().all(|each| each.error.is_none()));
            }
            "overwrite" => client.load(items(&[])).await,
            _ => {
                // The build of another shares the pass that empties it.
                client.delete_index("tags").await.unwrap();
                client.create_index("p", &["/p"], false).await;
            }
        }
        // A command of a bulk write has 16 operations.
        let least = if matches!(way, "bulk" | "overwrite") { COUNT / 16 } else { COUNT };
        assert!(commit_count().await - before >= least, "{way}");
    }
}

#[tokio::test]
async fn a_list_of_ids_with_their_partition_keys_reads_only_those_items() {
    let node = orders(3, 5000).await;
    let pairs: Vec<_> = (0..200).map(|id| format!("(c.id = '{id}' AND c.user = {})", id % 50)).collect();
    let text = format!("SELECT VALUE COUNT(1) FROM c WHERE {}", pairs.join(" OR "));
    let reply = query(&node, &text).await.unwrap();
    assert_eq!(
        (&*reply.rows[0], reply.request_charge, &*node.explain(&text).await),
        ("200", 200.0, "lookup of 200 keys")
    );
}

#[tokio::test]
async fn a_batch_that_would_change_too_many_entries_is_refused() {
    let node = with_container(partitioned("/p")).await;
    node.create_index("tags", &["/tags/[]"], false).await;
    let tags: Vec<_> = (0..1000).collect();
    let upserts = |count| -> Vec<Operation> {
        (0..count)
            .map(|id| whole(OperationType::Upsert, format!(r#"{{"id":"{id}","p":"a","tags":{tags:?}}}"#)))
            .collect()
    };
    batch(&node, "a", upserts(2)).await.unwrap();
    batch(&node, "a", (0..60).flat_map(|_| upserts(1)).collect()).await.unwrap();
    refused(batch(&node, "a", upserts(99)).await, Code::InvalidArgument, "BATCH_TOO_LARGE");
    assert_eq!(node.stats().await.live_item_count(), 2);
}
