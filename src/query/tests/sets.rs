//! A long list of constants gives the same answers as a search, for less work.

use super::*;
use crate::query::{Allowance, budget::Budget, set::LazySet};

const VALUES: &str = r#"null true false 0 -0.0 1 1.0 1e0 -1 0.1 9007199254740992 9007199254740993 9007199254740992.0 1e300 1e999
    "" "1" "a" "\u0061" "\u0000" "é" [] [1] [1.0] {} {"a":1,"b":2} {"b":2.0,"a":1}"#;

#[test]
fn a_long_list_answers_as_its_comparisons_do() {
    let long = format!(r#""{}""#, "x".repeat(2000));
    let [plain, escaped] = ["x", r"\u0078"].map(|letter| format!(r#""{}""#, letter.repeat(1000)));
    let values: Vec<&str> = VALUES.split_whitespace().chain([&long[..], &plain, &escaped]).collect();
    let items = store(values.iter().map(|value| format!(r#"{{"v":{value}}}"#)).chain(["{}".to_owned()]));
    for value in values {
        let list = format!("{value},-5,11,12,13,14,15,16,17");
        let parameters = [("@list".to_owned(), format!("[{list}]")), ("@one".to_owned(), value.to_owned())];
        let rows = |expression: &str| {
            let query = Query::parse(&format!("SELECT VALUE [{expression}] FROM c"), &parameters).unwrap();
            page(&query, &items, 100, usize::MAX, None).unwrap().rows
        };
        assert_eq!(rows(&format!("c.v IN ({})", list.replacen(value, "@one", 1))), rows("c.v = @one"), "{value}");
        let constants = list.replacen(value, "@one", 1);
        for array in ["@list", &format!("[{constants}]")] {
            assert_eq!(
                rows(&format!("ARRAY_CONTAINS({array}, c.v)")),
                rows("ARRAY_CONTAINS([@list][0], c.v)"),
                "{value}"
            );
        }
        for (start, end) in [("false", ""), ("7", ""), ("c.v = 0", " OR c.v > 0"), ("true", " OR c.w = 1")] {
            let chain = |path: &str| {
                let branches =
                    ["@one", "11", "1", "1.0 AND c.w", "'a' AND false", "'a' AND true", "-1", "null", "@one"];
                format!("{start}{}{end}", branches.map(|branch| format!(" OR {path} = {branch}")).concat())
            };
            assert_eq!(rows(&chain("c.v")), rows(&chain("[c.v][0]")), "{value} {start}");
        }
        for array in
            ["c.v", "[c.v]", "[c.v, -5, -5.0, 11, 12, 13, 14, 15, 16]", "[17, 16, 15, 14, 13, 12, 11, -5, c.v]"]
        {
            for name in ["ARRAY_CONTAINS_ANY", "ARRAY_CONTAINS_ALL"] {
                let searched = rows(&format!("{name}({array}, {constants}, 10 + 1)"));
                assert_eq!(rows(&format!("{name}({array}, {constants}, 11)")), searched, "{name} {array} {value}");
            }
        }
    }
}

#[test]
fn a_list_is_read_once_and_only_by_a_query_that_may_take_its_time() {
    let (set, small) = (LazySet::default(), Budget::new(Allowance::SMALL));
    let elements = || (0..10_000).map(|number| Some(number.to_string().into()));
    let unread = || -> std::iter::Empty<_> { panic!("the list was read") };
    assert!(set.get(unread, &small).is_none());
    assert_eq!(set.get(elements, &Budget::default()).map(|set| set.len()), Some(10_000));
    assert_eq!(set.get(unread, &small).map(|set| set.len()), Some(10_000));
}

#[test]
fn an_array_is_read_once_however_many_constants_are_looked_for() {
    let numbers = |range: std::ops::Range<u32>| range.map(|number| number.to_string()).collect::<Vec<_>>().join(",");
    let items = store([format!(r#"{{"v":[{}]}}"#, numbers(0..20_000))]);
    let (absent, present) = (numbers(20_000..22_000), numbers(18_000..20_000));
    let text = format!("SELECT VALUE [ARRAY_CONTAINS_ANY(c.v, {absent}), ARRAY_CONTAINS_ALL(c.v, {present})] FROM c");
    assert_eq!(page(&Query::parse(&text, &[]).unwrap(), &items, 100, usize::MAX, None).unwrap().rows, ["[false,true]"]);
}

#[test]
fn a_long_chain_of_equalities_tries_only_the_branches_that_can_be_true() {
    let items = store([format!(r#"{{"n":2999,"v":"{}"}}"#, "x".repeat(200_000))]);
    let branches: Vec<_> = (0..3000).map(|number| format!("(c.v = '{number}' AND c.n = {number})")).collect();
    let text = format!("SELECT VALUE {} FROM c", branches.join(" OR "));
    assert_eq!(page(&Query::parse(&text, &[]).unwrap(), &items, 100, usize::MAX, None).unwrap().rows, ["false"]);
}
