//! Joins and subqueries.

use super::{QueryError, cases, joined, page, pages, parse, partitions, rows, store, stored_item};

const ITEMS: [&str; 3] = [
    r#"{"id":"a","n":1,"tags":["x","y"],"lines":[{"sku":"tea","qty":2},{"sku":"jam","qty":1}],"at":"2026-03-04T05:06:07Z"}"#,
    r#"{"id":"b","n":3,"tags":[],"lines":[{"sku":"tea","qty":5}],"at":"2026-03-06T00:00:00Z"}"#,
    r#"{"id":"c"}"#,
];

/// Checks each query at several page sizes. Without an `ORDER BY` of its own, its rows are sorted as text.
fn check(table: &str) {
    for (text, expected) in cases(table) {
        let whole = rows(text, &store(ITEMS)).unwrap_or_else(|error| panic!("{text}: {error}"));
        for page_size in [1, 2] {
            assert_eq!(joined(pages(text, &store(ITEMS), page_size, 1).unwrap()), whole, "{text} by {page_size}");
        }
        let mut actual = whole;
        if text.rsplit_once("ORDER BY").is_none_or(|(_, rest)| rest.matches(')').count() > rest.matches('(').count()) {
            actual.sort();
        }
        assert_eq!(actual.join(" "), expected, "{text}");
    }
}

#[test]
fn from_takes_a_path_or_walks_an_array() {
    check(
        r#"
        SELECT VALUE l.sku FROM l IN c.lines => "jam" "tea" "tea"
        SELECT VALUE l.qty FROM c.lines[0] l => 2 5
        SELECT * FROM c["tags"] => ["x","y"] []
        SELECT * FROM c.tags[1] => "y"
        SELECT VALUE tags[0] FROM c.tags => "x"
        SELECT * FROM t IN c.tags WHERE t > 'x' => "y"
        SELECT * FROM x IN c.lines[0] =>
        SELECT * FROM x IN c.id =>
        SELECT * FROM x IN @list => "a" 1 {"b":1.0}
        SELECT VALUE x + y FROM x IN [1, 2] JOIN y IN [10] => 11 12
        SELECT * FROM x IN (SELECT VALUE [2, 1]) => 1 2
        "#,
    );
}

#[test]
fn a_join_makes_a_row_of_each_combination() {
    check(
        r#"
        SELECT c.id, t FROM c JOIN t IN c.tags => {"id":"a","t":"x"} {"id":"a","t":"y"}
        SELECT VALUE t || l.sku FROM c JOIN t IN c.tags INNER JOIN l IN c.lines => "xjam" "xtea" "yjam" "ytea"
        SELECT VALUE [c.id, f.qty] FROM c JOIN c.lines[1] f => ["a",1]
        SELECT VALUE SUM(l.qty) FROM c JOIN l IN c.lines => 8
        SELECT VALUE [l.sku, COUNT(1)] FROM c JOIN l IN c.lines GROUP BY l.sku => ["jam",1] ["tea",2]
        SELECT VALUE l.qty FROM c JOIN l IN c.lines ORDER BY l.qty DESC => 5 2 1
        SELECT VALUE c.id FROM c JOIN l IN c.lines ORDER BY c.id => "a" "a" "b"
        SELECT DISTINCT VALUE c.id FROM c JOIN l IN c.lines => "a" "b"
        SELECT VALUE l.qty FROM c JOIN l IN c.lines OFFSET 1 LIMIT 1 => 1
        SELECT SUM(q) FROM c JOIN (SELECT VALUE l.qty FROM l IN c.lines WHERE l.sku = "tea") q => {"$1":7}
        SELECT VALUE v FROM root JOIN (SELECT VALUE COUNT(1) FROM root JOIN l IN root["lines"]) AS v => 0 1 2
        SELECT VALUE p.k FROM c JOIN p IN (SELECT VALUE ObjectToArray(c.lines[1])) => "qty" "sku"
        SELECT VALUE p.v FROM c JOIN p IN ObjectToArray(c.lines[1]) => "jam" 1
        SELECT VALUE n FROM c JOIN ARRAY_LENGTH(c.tags) n => 0 2
        SELECT VALUE q FROM c JOIN (SELECT TOP 1 VALUE l.qty FROM l IN c.lines) q => 2 5
        "#,
    );
}

#[test]
fn a_subquery_in_an_expression_sees_the_outer_row() {
    check(
        r#"
        SELECT VALUE c.id FROM c WHERE EXISTS(SELECT VALUE l FROM l IN c.lines WHERE l.sku = "jam") => "a"
        SELECT VALUE [EXISTS(SELECT VALUE undefined), EXISTS(SELECT undefined), NOT EXISTS(SELECT 1 WHERE false)] => [false,true,true]
        SELECT VALUE ARRAY(SELECT VALUE l.sku FROM l IN c.lines) FROM c => ["tea","jam"] ["tea"] []
        SELECT VALUE ARRAY(SELECT VALUE l.qty FROM l IN c.lines ORDER BY l.sku OFFSET 1 LIMIT 5) FROM c => [2] [] []
        SELECT VALUE ARRAY(SELECT DISTINCT VALUE x FROM x IN (SELECT VALUE [3, 1, 3.0, 2])) => [3,1,2]
        SELECT VALUE ARRAY(SELECT TOP 0 VALUE 1) => []
        SELECT VALUE (SELECT VALUE MAX(l.qty) FROM l IN c.lines) FROM c => 2 5
        SELECT VALUE (SELECT c.n + 1 AS m WHERE c.n > 1).m FROM c => 4
        SELECT VALUE FIRST(SELECT VALUE l.sku FROM l IN c.lines) FROM c => "tea" "tea"
        SELECT VALUE LAST(SELECT VALUE l.sku FROM l IN c.lines) FROM c => "jam" "tea"
        SELECT VALUE c.id FROM c WHERE ALL(SELECT VALUE l FROM l IN c.lines WHERE l.qty > 1) => "b" "c"
        SELECT VALUE ARRAY(SELECT VALUE c FROM c IN c.tags) FROM c WHERE c.n = 1 => ["x","y"]
        SELECT VALUE SUM((SELECT VALUE COUNT(1) FROM l IN c.lines)) FROM c => 3
        SELECT VALUE (SELECT VALUE COUNT(1) FROM t IN c.tags) FROM c GROUP BY c.tags => 0 0 2
        SELECT VALUE EXISTS(SELECT 1 FROM t IN c.tags) FROM c GROUP BY EXISTS(SELECT 1 FROM t IN c.tags) => false true
        "#,
    );
    let several = rows("SELECT VALUE (SELECT VALUE t FROM t IN c.tags) FROM c", &store(ITEMS));
    assert_eq!(several, Err(QueryError::SeveralRows));
}

#[test]
fn a_subquery_in_from_spans_all_items() {
    check(
        r#"
        SELECT VALUE COUNT(1) FROM (SELECT DISTINCT VALUE l.sku FROM l IN c.lines) AS d => 2
        SELECT VALUE r.m FROM (SELECT c.n * 2 AS m FROM c) r WHERE r.m > 2 => 6
        SELECT VALUE l.qty FROM (SELECT TOP 1 * FROM c ORDER BY c.n DESC) r JOIN l IN r.lines => 5
        SELECT VALUE r.id FROM (SELECT TOP 2 * FROM c) r ORDER BY r.id DESC => "b" "a"
        SELECT VALUE COUNT(1) FROM (SELECT * FROM (SELECT * FROM l IN c.lines OFFSET 1 LIMIT 9) OFFSET 1 LIMIT 9) => 1
        SELECT VALUE COUNT(1) FROM (SELECT TOP 0 * FROM c) => 0
        SELECT VALUE g.sku FROM (SELECT l.sku, SUM(l.qty) total FROM l IN c.lines GROUP BY l.sku) g WHERE g.total > 1 => "tea"
        SELECT VALUE n + 1 FROM (SELECT VALUE s FROM (SELECT VALUE COUNT(1) FROM c) s) n => 4
        "#,
    );
    let sorted = "SELECT VALUE r.qty FROM (SELECT * FROM l IN c.lines ORDER BY l.qty DESC) r";
    assert_eq!(joined(pages(sorted, &store(ITEMS), 1, 1).unwrap()), ["5", "2", "1"]);
}

#[test]
fn a_subquery_that_has_reached_its_limit_ends_the_scan() {
    let mut run = parse("SELECT VALUE COUNT(1) FROM (SELECT TOP 1 * FROM c)").unwrap().start(9, None, 0).unwrap();
    assert!(run.push_item((&stored_item(ITEMS[0])).into(), &[], None).unwrap().is_break() && !run.needs_items());
    let page = run.finish(false).unwrap();
    assert_eq!((page.rows, page.resume), (vec!["1".to_owned()], None));
}

#[test]
fn the_rows_of_one_item_come_once_while_its_neighbours_come_and_go() {
    let query = parse("SELECT VALUE x FROM x IN c.a").unwrap();
    let [early, lasting, late] =
        <[_; 3]>::try_from(store([r#"{"a":[1,2]}"#, r#"{"a":[3,4,5]}"#, r#"{"a":[6]}"#])).unwrap();
    let (mut seen, mut resume) = (Vec::new(), None);
    // An item is written before the one in which the first page ended, and is deleted half read.
    let without = [lasting.clone(), late.clone()];
    for items in [&without[..], &[early, lasting, late], &without, &without, &without] {
        let next = page(&query, items, 1, usize::MAX, resume.as_deref()).unwrap();
        seen.extend(next.rows);
        resume = next.resume;
    }
    assert_eq!(seen, ["3", "1", "4", "5", "6"]);
}

#[test]
fn only_the_filter_on_the_items_pins_the_partition() {
    let table = "
        SELECT t FROM c JOIN t IN c.tags WHERE c.p = 1 => 1
        SELECT * FROM (SELECT TOP 1 * FROM (SELECT * FROM c WHERE c.p = 1)) r WHERE r.p = 2 => 1
        SELECT * FROM (SELECT TOP 1 * FROM c) c WHERE c.p = 1 =>
        SELECT t FROM c JOIN t IN c.tags WHERE t.p = 1 =>
        SELECT * FROM c.inner c WHERE c.p = 1 =>
        SELECT n FROM c JOIN (SELECT VALUE COUNT(1) FROM c WHERE c.p = 1) n =>
    ";
    for (text, expected) in cases(table) {
        assert_eq!(partitions(text, "/p"), expected, "{text}");
    }
}

#[test]
fn what_a_loop_keeps_follows_the_loops_around_it() {
    check(
        r#"
        SELECT VALUE c.id || t || l.sku FROM c JOIN t IN c.tags JOIN l IN c.lines => "axjam" "axtea" "ayjam" "aytea"
        SELECT VALUE c.n * 100 + l.qty * 10 + n FROM c JOIN l IN c.lines JOIN n IN [l.qty, 0] => 110 111 120 122 350 355
        SELECT VALUE ARRAY(SELECT VALUE t || l.sku FROM t IN c.tags) FROM c JOIN l IN c.lines => ["xjam","yjam"] ["xtea","ytea"] []
        SELECT VALUE l.qty + (SELECT VALUE SUM(m.qty + c.n) FROM m IN c.lines) FROM c JOIN l IN c.lines => 13 6 7
        SELECT VALUE ARRAY(SELECT VALUE COUNT(1) + n FROM t IN c.tags GROUP BY t) FROM c JOIN n IN [c.n, 5] WHERE c.n = 1 => [2,2] [6,6]
        SELECT VALUE ARRAY(SELECT VALUE l.sku || "!" FROM n IN [1, 2]) FROM l IN c.lines GROUP BY l.sku => ["jam!","jam!"] ["tea!","tea!"]
        SELECT VALUE COUNT(1) FROM (SELECT DISTINCT VALUE RAND() * 2 FROM c JOIN l IN c.lines) => 3
        SELECT VALUE l.qty FROM c JOIN l IN c.lines WHERE l.qty > 0 OR (SELECT VALUE n FROM n IN [1, 2]) => 1 2 5
        "#,
    );
}

#[test]
fn what_a_loop_does_not_change_is_read_once() {
    let lines = Vec::from_iter((0..20_000).map(|number| format!(r#"{{"sku":"s{number}","qty":{}}}"#, number % 10)));
    let order = format!(r#"{{"status":"paid","least":5,"lines":[{}]}}"#, lines.join(","));
    let items = store([format!(r#"{{"sale":{order},"sales":[{order}]}}"#)]);
    for rest in [
        "l IN c.sale.lines WHERE c.sale.status = 'paid' AND l.qty > 5",
        "l IN c.sale.lines WHERE l.qty > ARRAY_LENGTH(c.sale.lines) / 4000",
        "l IN c.sale.lines WHERE l.qty > (SELECT VALUE MAX(m.qty) - 4 FROM m IN c.sale.lines)",
        "l IN c.sale.lines WHERE EXISTS(SELECT 1 FROM n IN [0] WHERE c.sale.least + n < l.qty)",
        "s IN c.sales JOIN l IN s.lines WHERE l.qty > s.least",
    ] {
        assert_eq!(rows(&format!("SELECT VALUE COUNT(1) FROM c JOIN {rest}"), &items).expect(rest), ["8000"], "{rest}");
    }
}
