use super::super::Condition;
use super::{NOW_MILLIS, cases, stored_item};
use crate::model::{Body, Item, Predicate, Timestamp};

const BODY: &str = r#"{"id":"a","ttl":600,"stock":0,"kind":"seat","at":{"zip":1}}"#;

fn condition(text: &str) -> crate::model::Result<Condition> {
    Condition::new("filter", text, &[("@kind".to_owned(), r#""seat""#.to_owned())])
}

fn check(item: &Item, table: &str) {
    for (text, expected) in cases(table) {
        let holds = condition(text).unwrap().holds(item, Timestamp(NOW_MILLIS)).unwrap();
        assert_eq!(holds.to_string(), expected, "{text}");
    }
}

#[test]
fn only_true_holds() {
    check(
        &stored_item(BODY),
        r#"
        c.kind = @kind AND c.at.zip = 1 => true
        from order_1 where order_1.stock = 0 => true
        FROM root AS r WHERE NOT IS_DEFINED(r.owner) => true
        EXISTS(SELECT 1 FROM x IN (SELECT VALUE [0, 1]) WHERE x = c.at.zip) => true
        (SELECT VALUE COUNT(1) FROM c) = 1 => true
        c.stock > 0 => false
        c.owner = "x" => false
        NOT (c.owner = "x") => false
        c.kind => false
        [c._ts, c._etag, c.ttl] = [1700000000, "00000000000000e1.1", 600] => true
        EXPIRE_TIME(c) - GetCurrentTimestamp() = 600000 => true
        "#,
    );
}

#[test]
fn an_item_without_a_body_has_the_properties_of_its_header() {
    let mut item = Item { body: Body::default(), ..stored_item(BODY) };
    check(
        &item,
        r#"c = {id: "a", _ts: 1700000000, _etag: "00000000000000e1.1", ttl: 600} AND NOT IS_DEFINED(c.kind) => true"#,
    );
    (item.header.ttl, item.deadline) = (None, None);
    check(
        &item,
        r#"c = {id: "a", _ts: 1700000000, _etag: "00000000000000e1.1"} AND NOT IS_DEFINED(EXPIRE_TIME(c)) => true"#,
    );
}

#[test]
fn the_body_is_read_only_if_the_header_is_not_enough() {
    let unreadable = Item { body: Body(vec![0xFF].into()), ..stored_item(BODY) };
    let table = r#"
        c.id = "a" AND c["ttl"] = 600 AND c._ts > 0 AND c._etag = "00000000000000e1.1" AND EXPIRE_TIME(c) > 0 => false
        true => false
        c.id = "a" OR LOWER(c.kind) = "seat" => true
        c[@kind] = 1 => true
        IS_OBJECT(c) => true
    "#;
    for (text, reads_body) in cases(table) {
        let condition = condition(text).unwrap();
        assert_eq!(condition.reads_body().to_string(), reads_body, "{text}");
        assert_eq!(condition.holds(&unreadable, Timestamp(0)).ok(), (!condition.reads_body()).then_some(true));
    }
}

#[test]
fn the_last_of_repeated_names_wins_however_it_is_spelled() {
    for members in [r#""n":1,"m":0,"n":2"#, r#""n":1,"\u006e":2"#, r#""\u006e":1,"n":2"#, r#""n":2,"m":{"n":1}"#] {
        check(&stored_item(&format!(r#"{{"id":"a",{members}}}"#)), "c.n = 2 AND c.id = 'a' AND c.n = 2 => true");
    }
}

#[test]
fn a_refusal_names_the_field_and_the_cause() {
    let table = "
        => expected an expression
        COUNT(1) > 0 => an aggregate belongs
        c.a = 1 ORDER BY c.a => expected an operator or the end
        c.a = 1, c.b = 2 => expected an operator or the end
        x.a = 1 => x is unknown
        FROM x WHERE c.a = 1 => c is unknown
        FROM x => expected WHERE
        c.a = @other => has no value
        EXPIRE_TIME(c.a) > 0 => EXPIRE_TIME takes the item
    ";
    for (text, expected) in cases(table) {
        let message = condition(text).unwrap_err().to_string();
        assert!(message.starts_with("filter: ") && message.contains(expected), "{text}: {message}");
    }
}

#[test]
fn the_work_is_bounded_but_enough_for_the_largest_item() {
    let item = stored_item(&format!(r#"{{"id":"a","text":"{}"}}"#, "x".repeat((2 << 20) - 20)));
    check(&item, "STARTSWITH(c.text, 'x') AND NOT CONTAINS(c.text, 'y') => true");
    let costly = condition(&["CONTAINS(c.text, 'y')"; 5].join(" OR ")).unwrap();
    assert_eq!(costly.holds(&item, Timestamp(0)).unwrap_err().reason(), "QUERY_TOO_COMPLEX");
}
