use super::{NOW_MILLIS, Query, cases, joined, pages, parse, partitions, rows, store, stored_item};
use crate::model::{Body, Item};

const ITEMS: [&str; 5] = [
    r#"{"id":"a","kind":"x","n":3,"at":{"zip":1}}"#,
    r#"{"id":"b","kind":"y","n":1.0,"at":{"zip":2}}"#,
    r#"{"id":"c","kind":"x","n":2}"#,
    r#"{"id":"d","n":1,"at":{"zip":1}}"#,
    r#"{"id":"e","kind":"y"}"#,
];

/// Checks each query at several page sizes. Its rows are written with spaces between them.
fn check(table: &str) {
    for (text, expected) in cases(table) {
        for page_size in [1, 2, 100] {
            let pages = pages(text, &store(ITEMS), page_size, usize::MAX);
            let pages = pages.unwrap_or_else(|error| panic!("{text}: {error}"));
            assert_eq!(joined(pages).join(" "), expected, "{text} by {page_size}");
        }
    }
}

#[test]
fn projections_and_filters() {
    check(
        r#"
        SELECT * FROM c WHERE c.n = 1 AND c.id < 'c' => {"id":"b","kind":"y","n":1.0,"at":{"zip":2}}
        select top 1 h.id, h.at.zip, h['kind'], h.n AS m, h.n o from holds h; => {"id":"a","zip":1,"kind":"x","m":3,"o":3}
        SELECT TOP 1 1, h.id, h.missing + 1, [7][0] FROM holds AS h => {"$1":1,"id":"a","$3":7}
        SELECT h FROM h WHERE h.id = 'e' => {"h":{"id":"e","kind":"y"}}
        SELECT c.missing FROM c WHERE c.n > 2 => {}
        SELECT VALUE c.at.zip FROM c -- those that have one => 1 2 1
        SELECT VALUE c.id FROM c WHERE c.kind != 'x' => "b" "e"
        SELECT VALUE c.id FROM c WHERE c.n =>
        SELECT 1 + 1 AS two => {"two":2}
        SELECT VALUE 1 WHERE false =>
        SELECT VALUE COUNT(1) => 1
        "#,
    );
    assert_eq!(rows("SELECT VALUE 1", &[]).unwrap(), ["1"]);
}

#[test]
fn ordering_and_slicing() {
    check(
        r#"
        SELECT VALUE c.id FROM c ORDER BY c.n, c.id ASC => "e" "b" "d" "c" "a"
        SELECT VALUE c.id FROM c ORDER BY c.kind DESC, -c.n => "e" "b" "a" "c" "d"
        SELECT TOP @two VALUE c.id FROM c ORDER BY c.id DESC => "e" "d"
        SELECT VALUE c.id FROM c ORDER BY c.id DESC OFFSET 1 LIMIT 3 => "d" "c" "b"
        SELECT VALUE c.at.zip FROM c OFFSET @two LIMIT 9 => 1
        SELECT VALUE c.id FROM c OFFSET 9 LIMIT 1 =>
        SELECT TOP 0 * FROM c =>
        SELECT TOP 0 COUNT(1) FROM c =>
        SELECT DISTINCT VALUE c.n FROM c => 1.0 2 3
        SELECT DISTINCT TOP 2 c.kind FROM c ORDER BY c.kind DESC => {"kind":"y"} {"kind":"x"}
        SELECT DISTINCT VALUE c.kind FROM c ORDER BY c.n => "y" "x"
        SELECT DISTINCT VALUE c.kind FROM c ORDER BY c.n DESC => "x" "y"
        "#,
    );
}

#[test]
fn values_of_every_type_have_one_order() {
    let ascending = r#"null false true -1e999 -9007199254740993 -9007199254740992 -0.5 0 2 10
        9007199254740992 9007199254740993 9007199254740995 9007199254740996 "" "a" "a\u0000" "ab"
        "é" [] [1] [1,1] [2] {} {"a":1} {"b":0}"#;
    let items = ascending.split_whitespace();
    let items = items.map(|value| format!(r#"{{"v":{value}}}"#));
    let mut items: Vec<_> = ["{}".to_owned()].into_iter().chain(items).collect();
    let stored = store(&items);
    assert_eq!(rows("SELECT * FROM c ORDER BY c.v", &stored).unwrap(), items);
    items.reverse();
    let descending = rows("SELECT * FROM c ORDER BY c.v DESC", &stored);
    assert_eq!(descending.unwrap(), items);
}

#[test]
fn aggregates_and_groups() {
    check(
        r#"
        SELECT COUNT(1), COUNT(*), count(c.n), SUM(c.n), AVG(c.n) FROM c => {"$1":5,"$2":5,"$3":4,"$4":7,"$5":1.75}
        SELECT VALUE [MIN(c.n), MAX(c.n), MIN(c.n ?? null), MAX(c.kind ?? c.n)] FROM c => [1.0,3,null,"y"]
        SELECT COUNT(1) n, SUM(c.n) s, AVG(c.n) a, MIN(c.n) m FROM c WHERE false => {"n":0,"s":0}
        SELECT SUM(c.n ?? 'x'), AVG(c.n ?? null) FROM c => {}
        SELECT VALUE COUNT(1) FROM c ORDER BY c.id => 5
        SELECT VALUE AVG(c.n) FROM c ORDER BY c.n => 1.75
        SELECT VALUE SUM(9007199254740993) + 1 FROM c => 45035996273704966
        SELECT c.kind, COUNT(1) AS n FROM c GROUP BY c.kind => {"n":1} {"kind":"x","n":2} {"kind":"y","n":2}
        SELECT VALUE UPPER(c.kind) FROM c GROUP BY c.kind => "X" "Y"
        SELECT VALUE [c.at.zip, SUM(c.n)] FROM c GROUP BY c.at => [2] [1,4] [2,1]
        SELECT VALUE [c.n % 2 = 0, COUNT(1)] FROM c WHERE c.n > 0 GROUP BY c.n % 2 => [true,1] [false,3]
        SELECT VALUE COUNT(1) FROM c GROUP BY c.kind, c.n OFFSET 3 LIMIT 9 => 1 1
        SELECT VALUE COUNT(1) FROM c WHERE false GROUP BY c.kind =>
        SELECT VALUE c.kind FROM c GROUP BY c.kind ORDER BY SUM(c.n) DESC => "x" "y"
        SELECT DISTINCT VALUE COUNT(1) FROM c GROUP BY c.kind => 1 2
        "#,
    );
}

fn check_refusals(reason: &str, table: &str) {
    for (text, expected) in cases(table) {
        let error = parse(text).expect_err(text);
        assert!(error.to_string().contains(expected), "{text}: {error}");
        assert_eq!(<&str>::from(error.reason()), reason, "{text}");
    }
}

#[test]
fn a_syntax_error_gives_its_place_and_what_was_expected() {
    check_refusals(
        "QUERY_SYNTAX",
        r#"
        => line 1, column 1: expected SELECT, found the end of the query
        SELECT FROM c => column 8: expected an expression, found FROM
        SELECT * FROM c WHERE c.a == 1 => column 28: expected an expression, found =
        SELECT * FROM c ORDER c.a => column 23: expected BY, found c
        SELECT * FROM c d e => column 19: expected an operator, a later clause or the end
        SELECT [1 2] => column 11: expected a comma or ], found 2
        SELECT (1 => expected ), found the end
        SELECT c. => expected the name of a property
        SELECT 1 NOT 2 => expected IN, BETWEEN or LIKE
        SELECT 1 IN () => expected a value
        SELECT 'a => column 8: expected a string
        SELECT '\ud800' => expected a string
        SELECT 1 /* => expected */
        SELECT 1x => expected a number
        SELECT # => found '#'
        SELECT 'a' LIKE 'a' ESCAPE 'ab' => expected one character
        SELECT TOP 1.5 * FROM c => expected a whole number
        SELECT * FROM c LIMIT 1 => expected OFFSET before LIMIT
        SELECT * FROM c OFFSET 1 => expected LIMIT
        SELECT TOP 1 * FROM c OFFSET 1 LIMIT 1 => either TOP or OFFSET
        SELECT * => needs FROM
        SELECT id FROM c => column 8: id is unknown
        SELECT holds.id FROM holds h => holds is unknown
        SELECT c.id => name the item with FROM c
        SELECT c.a.id, c.id FROM c => column 16: the name "id" is used twice
        SELECT {a: 1, 'a': 2} => used twice
        SELECT LOWER() => expected 1 argument for LOWER
        SELECT CONCAT('a') => expected 2 or more arguments
        SELECT * FROM c WHERE COUNT(1) > 1 => an aggregate belongs
        SELECT SUM(COUNT(1)) FROM c => an aggregate belongs
        SELECT c.id, COUNT(1) FROM c => GROUP BY
        SELECT * FROM c GROUP BY c.id => GROUP BY
        SELECT c.a FROM c GROUP BY c.a ORDER BY c.b => GROUP BY
        SELECT t, COUNT(1) FROM c JOIN t IN c.tags => GROUP BY
        SELECT EXISTS(SELECT 1 FROM t IN c.tags) FROM c GROUP BY c.id => GROUP BY
        SELECT EXPIRE_TIME(c) FROM c GROUP BY c.id => GROUP BY
        SELECT * FROM c JOIN t IN c.tags => SELECT * cannot go with JOIN
        SELECT c FROM c JOIN c IN c.tags => column 22: the name c is used twice
        SELECT c FROM c JOIN other => other is unknown
        SELECT t FROM c WHERE EXISTS(SELECT 1 FROM t IN c.tags) => t is unknown
        SELECT c.id FROM (SELECT * FROM c) r => c is unknown
        SELECT (SELECT 1 => expected an operator, a later clause or )
        SELECT * FROM c WHERE (SELECT VALUE 1) = COUNT(1) => an aggregate belongs
        SELECT EXPIRE_TIME(t) FROM t IN c.tags => EXPIRE_TIME takes the item
        SELECT DateTimeBin(1) => expected 2 to 4 arguments
        SELECT RegexMatch('a', '(?=a)') => column 8: the regular expression is not valid: look-around
        SELECT RegexMatch('a', 'a', 'g') => the modifiers
        "#,
    );
    let error = parse("SELECT\r\n  'é' +,").unwrap_err();
    assert!(error.to_string().contains("line 2, column 8"), "{error}");
}

#[test]
fn an_unsupported_feature_is_named() {
    check_refusals(
        "QUERY_UNSUPPORTED",
        "
        SELECT t FROM c LEFT JOIN t IN c.tags => LEFT JOIN (line 1, column 17)
        SELECT * FROM c WHERE c.a IN (SELECT 1) => a subquery in this place
        SELECT udf.tax(1) => UDF
        SELECT ST_AREA(1) => the function ST_AREA
        SELECT COUNT(DISTINCT c.a) FROM c => DISTINCT in an aggregate
        SELECT c.a FROM c GROUP BY c.a HAVING true => HAVING
        SELECT * FROM c WHERE c.a IS NULL => IS_NULL()
        SELECT * FROM c ORDER BY RANK Score(c.a) => RANK
        ",
    );
}

#[test]
fn parameters_are_checked() {
    check_refusals(
        "QUERY_PARAMETER",
        "
        SELECT @Two => has no value
        SELECT TOP @name 1 => whole number
        ",
    );
    let refused: [&[(&str, &str)]; 5] =
        [&[("a", "1")], &[("@", "1")], &[("@a", "")], &[("@a", "word")], &[("@a", "1"), ("@a", "1")]];
    for parameters in refused {
        let owned = parameters.iter();
        let owned = owned.map(|(name, json)| (name.to_string(), json.to_string()));
        let error = Query::parse("SELECT 1", &owned.collect::<Vec<_>>()).unwrap_err();
        assert_eq!(<&str>::from(error.reason()), "QUERY_PARAMETER", "{parameters:?}");
    }
}

#[test]
fn only_a_required_equality_pins_the_partition() {
    let table = r#"
        c.at.zip = 'a' => "a"
        -1.0 = c['at']["zip"] => -1
        c.n > 1 AND (true AND c.at.zip = @two) AND c.m => 2
        c.at.zip = null AND (c.a OR c.b) => null
        (c.a OR c.b) AND c.at.zip = true => true
        c.at.zip = 1 OR c.a =>
        c.a OR c.b AND c.at.zip = 1 =>
        c.at.zip = 1 AND c.a OR c.b =>
        NOT c.at.zip = 1 =>
        c.at.zip = 1 = false =>
        c.at.zip = 1 ?? true =>
        c.at.zip = 1 + 1 => 2
        c.at.zip IN (1, "b") => 1 "b"
        c.at.zip = 1 OR 2 = c.at.zip => 1 2
        c.at.zip = 1 OR c.at.zip > 2 =>
        c.at.zip NOT IN (1, 2) =>
        c.at.zip >= 1 =>
        c.at.zip = c.n =>
        c.at.zip = @list =>
        c.at = 1 AND c.at.zip.four = 1 AND @list.at.zip = 1 =>
        (c.id = 'a' AND c.at.zip = 1) OR (c.at.zip = 2 AND c.id = 'b') => 1 2
        (c.id = 'a' AND c.at.zip = 1) OR c.id = 'b' OR c.at.zip = 2 =>
    "#;
    for (filter, expected) in cases(table) {
        assert_eq!(partitions(&format!("SELECT * FROM c WHERE {filter}"), "/at/zip"), expected, "{filter}");
    }
}

#[test]
fn time_holds_still_across_pages() {
    let query = parse("SELECT VALUE GetCurrentTimestamp() FROM c").unwrap();
    let first = super::page(&query, &store(ITEMS), 1, 1, None).unwrap();
    let resume = first.resume.as_deref();
    let mut run = query.start(1, resume, NOW_MILLIS + 5).unwrap();
    assert!(run.push(b"key", ITEMS[1]).unwrap().is_break());
    assert_eq!(run.finish(true).unwrap().rows, first.rows);
}

#[test]
fn the_body_is_read_only_if_headers_are_not_enough() {
    let item = stored_item(r#"{"id":"a","ttl":6e1,"tags":[1]}"#);
    let table = r#"
        SELECT VALUE COUNT(1) FROM c ORDER BY c.tags => header 1
        SELECT VALUE [c.id, c._ts, c._etag, EXPIRE_TIME(c)] FROM c => header ["a",1700000000,"00000000000000e1.1",1700000060123]
        SELECT VALUE r FROM (SELECT TOP 1 VALUE c.id FROM c) r => header "a"
        SELECT VALUE COUNT(c.ttl) FROM c => body 1
        SELECT VALUE 1 FROM t IN c.tags => body 1
        SELECT VALUE c.id FROM c WHERE EXISTS(SELECT 1 FROM c JOIN t IN c.tags) => body "a"
        SELECT VALUE r.ttl FROM (SELECT * FROM c) r => body 6e1
        SELECT * FROM c => body {"id":"a","ttl":6e1,"tags":[1],"_etag":"00000000000000e1.1","_ts":1700000000}
    "#;
    for (text, expected) in cases(table) {
        let mut run = parse(text).unwrap().start(9, None, NOW_MILLIS).unwrap();
        let (reads, body) = if run.reads_body() { ("body", item.body.clone()) } else { ("header", Body::default()) };
        let _ = run.push_item((&Item { body, ..item.clone() }).into(), &[], None).unwrap();
        assert_eq!(format!("{reads} {}", run.finish(true).unwrap().rows.concat()), expected, "{text}");
    }
}
