//! A long list of constants gives the same answers as a search, for less work.

use super::*;
use crate::query::{Allowance, budget::Budget, set::LazySet};

const VALUES: &str = r#"null true false 0 -0.0 1 1.0 1e0 -1 0.1 9007199254740992 9007199254740993 9007199254740992.0 1e300 1e999
    "" "1" "a" "\u0061" "\u0000" "é" [] [1] [1.0] {} {"a":1,"b":2} {"b":2.0,"a":1}"#;

#[test]
fn a_long_list_answers_as_its_comparisons_do() {
    let long = format!(r#""{}""#, "x".repeat(2000));
    let values: Vec<&str> = VALUES.split_whitespace().chain([&long[..]]).collect();
    let items = store(values.iter().map(|value| format!(r#"{{"v":{value}}}"#)).chain(["{}".to_owned()]));
    for value in values {
        let list = format!("{value},-5,11,12,13,14,15,16,17");
        let parameters = [("@list".to_owned(), format!("[{list}]")), ("@one".to_owned(), value.to_owned())];
        let rows = |expression: &str| {
            let query = Query::parse(&format!("SELECT VALUE [{expression}] FROM c"), &parameters).unwrap();
            page(&query, &items, 100, usize::MAX, None).unwrap().rows
        };
        assert_eq!(rows(&format!("c.v IN ({})", list.replacen(value, "@one", 1))), rows("c.v = @one"), "{value}");
        assert_eq!(rows("ARRAY_CONTAINS(@list, c.v)"), rows("ARRAY_CONTAINS([@list][0], c.v)"), "{value}");
    }
}

#[test]
fn a_list_is_read_once_and_only_by_a_query_that_may_take_its_time() {
    let (set, small) = (LazySet::default(), Budget::new(Allowance::SMALL));
    let elements = || (0..10_000).map(|number| Some(number.to_string().into()));
    let unread = || -> std::iter::Empty<_> { panic!("the list was read") };
    assert_eq!(set.contains(&Some("7".into()), unread, &small), None);
    assert_eq!(set.contains(&Some("7".into()), elements, &Budget::default()), Some(true));
    assert_eq!(set.contains(&Some("-7".into()), unread, &small), Some(false));
}
