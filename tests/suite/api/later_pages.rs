//! The later pages of queries that sort or group: that they are right, and that they do not read everything again.

use lapsedb::proto::*;

use super::{
    scans::{ITEM_COUNT, loaded},
    *,
};

/// The rows of all pages, and the charge of the dearest page after the second.
async fn rows_and_later_charge(node: &Node, text: &str, between: impl AsyncFnMut(usize)) -> (Vec<String>, f64) {
    let (rows, charges) = rows_and_charges(node, text, between).await;
    (rows, charges.into_iter().skip(2).fold(0.0, f64::max))
}

async fn rows_in_one_page(node: &Node, text: &str) -> Vec<String> {
    let request =
        QueryItemsRequest { container: node.name(), query: text.into(), page_size: 1000, ..Default::default() };
    node.items().query_items(request).await.unwrap().into_inner().rows
}

/// In pages of 100.
async fn rows_and_charges(node: &Node, text: &str, mut between: impl AsyncFnMut(usize)) -> (Vec<String>, Vec<f64>) {
    let mut request =
        QueryItemsRequest { container: node.name(), query: text.to_owned(), page_size: 100, ..Default::default() };
    let (mut rows, mut charges) = (Vec::new(), Vec::new());
    loop {
        let page = node.items().query_items(request.clone()).await.unwrap().into_inner();
        rows.extend(page.rows);
        charges.push(page.request_charge);
        if page.next_page_token.is_empty() {
            return (rows, charges);
        }
        request.page_token = page.next_page_token;
        between(charges.len()).await;
    }
}

#[tokio::test]
async fn later_pages_of_groups_and_distinct_rows_read_only_their_items() {
    let node = loaded(3).await;
    for text in [
        "SELECT c.n % 857 AS n, COUNT(1) AS count, SUM(c.n) AS sum FROM c GROUP BY c.n % 857",
        "SELECT n, COUNT(1) AS count FROM c JOIN n IN (SELECT VALUE [c.n % 900, c.n % 900, c.n % 899]) GROUP BY n",
        "SELECT VALUE SUM(c.n) FROM c GROUP BY c.n % 1000 OFFSET 50 LIMIT 870",
        "SELECT DISTINCT VALUE c.n % 857 FROM c",
        "SELECT DISTINCT VALUE c.n % 857 FROM c ORDER BY c.n % 857 DESC",
    ] {
        let whole = rows_in_one_page(&node, text).await;
        let (rows, charge) = rows_and_later_charge(&node, text, async |_| {}).await;
        assert!(rows.len() >= 857 && rows == whole, "{text}");
        assert!((100.0..1500.0).contains(&charge), "{text}: {charge}");
    }
}

#[tokio::test]
async fn a_later_page_of_groups_counts_new_items_and_no_expired_ones() {
    let node = loaded(3).await;
    let text = "SELECT VALUE COUNT(1) FROM c GROUP BY FLOOR(c.n / 6)";
    let change = async |page_count| match page_count {
        3 => node.advance(900_000),
        6 => node.load((0..1000).map(|group| format!(r#"{{"id":"new-{group}","n":{}}}"#, 6 * group))).await,
        _ => {}
    };
    let (counts, _) = rows_and_later_charge(&node, text, change).await;
    assert_eq!(counts, [["6"; 300].as_slice(), &["2"; 300], &["3"; 400]].concat());
}

#[tokio::test]
async fn an_item_that_a_quiet_touch_moves_to_a_later_group_is_counted_there() {
    let node = loaded(1).await;
    let text = "SELECT VALUE COUNT(1) FROM c GROUP BY c._ts, FLOOR(c.n / 6)";
    let touch = async |page_count| {
        if page_count == 3 {
            node.advance(5000);
            let request =
                TouchItemRequest { container: node.name(), id: "3000".into(), keep_etag: true, ..Default::default() };
            node.items().touch_item(request).await.unwrap();
        }
    };
    let (counts, _) = rows_and_later_charge(&node, text, touch).await;
    assert_eq!(counts.iter().map(|count| count.parse::<usize>().unwrap()).sum::<usize>(), ITEM_COUNT);
}

const SORTED_GROUPS: &str = "SELECT VALUE COUNT(1) FROM c GROUP BY FLOOR(c.n / 6) ORDER BY MIN(c.n) DESC";

#[tokio::test]
async fn rows_whose_order_depends_on_several_items_are_remembered() {
    let node = loaded(3).await;
    for text in [
        "SELECT c.n % 857 AS n, COUNT(1) AS count FROM c GROUP BY c.n % 857 ORDER BY COUNT(1)",
        "SELECT DISTINCT VALUE SUM(c.n) FROM c GROUP BY c.n % 857",
        "SELECT DISTINCT VALUE c.n % 857 FROM c ORDER BY c.id",
        "SELECT VALUE s.id FROM (SELECT TOP 900 c.id FROM c ORDER BY c.n DESC) s",
        "SELECT VALUE COUNT(1) FROM (SELECT DISTINCT VALUE c.n % 2000 FROM c) n GROUP BY n % 857",
    ] {
        let whole = rows_in_one_page(&node, text).await;
        let (rows, charge) = rows_and_later_charge(&node, text, async |_| {}).await;
        assert!(rows.len() >= 857 && rows == whole, "{text}");
        assert_eq!(charge, 1.0, "{text}");
    }
}

#[tokio::test]
async fn remembered_rows_are_dropped_after_an_expiry_a_write_or_a_delete() {
    let node = loaded(3).await;
    let change = async |page_count| match page_count {
        3 => node.advance(900_000),
        5 => node.load((0..1000).map(|group| format!(r#"{{"id":"new-{group}","n":{}}}"#, 6 * group + 1))).await,
        8 => node.delete("new-0").await.map(drop).unwrap(),
        _ => {}
    };
    let (counts, _) = rows_and_later_charge(&node, SORTED_GROUPS, change).await;
    // The expiry raises each group's least `n`, which moves it up by less than one place.
    assert_eq!(counts, [["6"; 300].as_slice(), &["2"; 200], &["3"; 499], &["2"]].concat());
}

#[tokio::test]
async fn a_sort_that_an_index_serves_in_part_reads_its_ties_once() {
    let node = loaded(1).await;
    node.create_index("rare", &["/rare"], false).await;
    let (rows, charges) =
        rows_and_charges(&node, "SELECT VALUE c.n FROM c ORDER BY c.rare, c.n DESC", async |_| {}).await;
    let (rare, usual): (Vec<_>, Vec<_>) = (0..6000).rev().partition(|n| n % 100 == 0);
    assert!(rows.into_iter().eq(usual.into_iter().chain(rare).map(|n| n.to_string())));
    assert!(charges.iter().sum::<f64>() < 4.0 * 6000.0, "{charges:?}");
}

#[tokio::test]
async fn a_result_too_large_for_memory_is_read_with_few_scans() {
    // Each key takes 2 KB, so those of all the items would fill the memory for a query three times.
    const COUNT: usize = 26_000;
    let node = with_container(sharded(2, 600)).await;
    node.load((0..COUNT).map(|id| format!(r#"{{"id":"{id:01000}","n":{}}}"#, id * 7 % COUNT))).await;
    let is_scan = |charge: &&f64| **charge >= COUNT as f64;

    let (rows, charges) = rows_and_charges(&node, "SELECT VALUE c.n FROM c ORDER BY c.n", async |_| {}).await;
    assert!(rows.into_iter().eq((0..COUNT).map(|n| n.to_string())));
    assert_eq!(charges.iter().filter(is_scan).count(), 2);

    let text = "SELECT VALUE COUNT(1) FROM c GROUP BY c.n % 2000";
    let (counts, charges) = rows_and_charges(&node, text, async |_| {}).await;
    assert_eq!(counts, ["13"; 2000]);
    assert_eq!(charges.iter().filter(is_scan).count(), 3);
}

#[tokio::test]
async fn a_sort_that_an_index_serves_in_full_sees_new_items_however_many_it_has_passed_over() {
    let node = loaded(1).await;
    node.create_index("n", &["/n"], false).await;
    let text = "SELECT VALUE c.n FROM c WHERE c.n + 0 BETWEEN 3400 AND 3900 ORDER BY c.n";
    let add = async |_| node.load([r#"{"id":"new","n":3550.5}"#.to_owned()]).await;
    let (rows, _) = rows_and_charges(&node, text, add).await;
    assert_eq!((rows.len(), &*rows[151]), (502, "3550.5"));
}
