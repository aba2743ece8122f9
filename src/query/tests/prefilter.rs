//! Ruling items out by their text never changes the rows.

use super::*;

const VALUES: [&str; 12] = [
    r#""oak""#,
    r#""\u006fak""#,
    r#""oak tree""#,
    r#""elm\n""#,
    r#""a/b""#,
    r#""a\/b""#,
    r#""é""#,
    r#""\u00e9""#,
    r#"["oak"]"#,
    r#"{"wood":"oak"}"#,
    "1.0",
    "null",
];

fn count(filter: &str, has_prefilter: bool) -> String {
    let mut run =
        parse(&format!("SELECT VALUE COUNT(1) FROM c WHERE {filter}")).unwrap().start(1, None, NOW_MILLIS).unwrap();
    if has_prefilter {
        run.begin_prefilter();
    }
    for (id, value) in VALUES.iter().enumerate() {
        let item = stored_item(&format!(r#"{{"id":"{id}","a":{value}}}"#));
        assert!(run.push_item((&item).into(), &[id as u8], None).unwrap().is_continue());
    }
    run.finish(true).unwrap().rows.concat()
}

#[test]
fn every_spelling_of_a_string_is_found() {
    let table = r#"
        c.a = 'oak' => 2
        c.a = '\u006Fak' => 2
        c.a != 'oak' => 10
        c.a IN ('oak', 'é') => 4
        c.a IN ('oak', 1) => 3
        c.a = 'oak' OR c.id = '2' => 3
        c.a = 'elm\n' => 1
        c.a = 'a/b' => 2
        c.a.wood = 'oak' => 1
        ARRAY_CONTAINS(c.a, 'oak') => 1
        NOT EXISTS(SELECT VALUE w FROM w IN c.a WHERE w = 'oak') => 11
        c.id = '3' => 1
        c._etag = '00000000000000e1.1' AND IS_DEFINED(c.a) => 12
    "#;
    for (filter, expected) in cases(table) {
        assert_eq!([count(filter, false), count(filter, true)], [expected; 2], "{filter}");
    }
}

#[test]
fn an_item_without_the_string_is_not_evaluated() {
    let (text, item) =
        ("SELECT * FROM c WHERE (SELECT VALUE w FROM w IN c.b) = 1 AND c.a = 'oak'", r#"{"id":"x","b":[1,2]}"#);
    let (mut run, item) = (parse(text).unwrap().start(1, None, NOW_MILLIS).unwrap(), stored_item(item));
    // Evaluating it fails, since the subquery has two rows.
    assert_eq!(run.has_rows_of((&item).into()), None);
    run.begin_prefilter();
    assert_eq!(run.has_rows_of((&item).into()), Some(false));
}
