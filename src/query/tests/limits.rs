use super::super::budget::Budget;
use super::super::like;
use super::super::limits::{MAX_PAGE_BYTES, MAX_TEXT_BYTES};
use super::{Item, NOW_MILLIS, QueryError, Timestamp, joined, pages, parse, rows, store, stored_item};
use crate::query::{Allowance, Query};

const MEBIBYTE: usize = 1 << 20;

fn on_a_small_stack(test: impl FnOnce() + Send + 'static) {
    let thread = std::thread::Builder::new().stack_size(2 * MEBIBYTE);
    thread.spawn(test).unwrap().join().unwrap();
}

/// Items whose `text` is long, and differs only at its end.
fn large_items(count: usize, bytes: usize) -> Vec<super::Stored> {
    let text = "x".repeat(bytes);
    store((0..count).map(|id| format!(r#"{{"id":{id},"text":"{text}{id}"}}"#)))
}

#[test]
fn nesting_is_limited_before_the_stack_is() {
    on_a_small_stack(|| {
        let deepest = format!(r#"{}1{}"#, r#"{"a":"#.repeat(128), "}".repeat(128));
        let items = store([deepest]);
        for (opening, closing) in [
            ("(", ")"),
            ("[", "]"),
            ("{a:", "}"),
            ("ABS(", ")"),
            ("c[", "]"),
            ("1 IN (", ")"),
            ("NOT ", ""),
            ("- ", ""),
            ("~", ""),
            ("IIF(true, 1, ", ")"),
            ("false ? 1 : ", ""),
        ] {
            let nested = |depth| {
                let nested = format!("{}c{}", opening.repeat(depth), closing.repeat(depth));
                format!("SELECT DISTINCT VALUE {nested} FROM c GROUP BY {nested}")
            };
            rows(&nested(127), &items).expect(opening);
            for depth in [128, 2_000] {
                let error = parse(&nested(depth)).unwrap_err();
                assert_eq!(<&str>::from(error.reason()), "QUERY_TOO_COMPLEX", "{opening}");
            }
        }
    });
}

#[test]
fn subqueries_and_joins_are_limited_before_the_stack_is() {
    on_a_small_stack(|| {
        let items = store([r#"{"a":[1]}"#]);
        let nested =
            |opening: &str, inner: &str, closing: &str, depth| opening.repeat(depth) + inner + &closing.repeat(depth);
        let joins =
            |count: usize, source: &str| (1..=count).map(|n| source.replace('#', &n.to_string())).collect::<String>();
        let texts = |depth: usize| {
            [
                nested("SELECT DISTINCT VALUE ARRAY(", "SELECT 1", ") ORDER BY 1", depth),
                nested("SELECT TOP 5 * FROM (", "SELECT * FROM c", ")", 2 * depth - 20),
                format!(
                    "SELECT VALUE {} FROM c{}",
                    nested("[", "c", "]", 127),
                    joins(4 * depth + 3, " JOIN x# IN c.a")
                ),
                format!("SELECT 1 FROM c{}", joins(depth + 11, " JOIN (SELECT VALUE x FROM x IN c.a) y#")),
            ]
        };
        for (allowed, refused) in texts(31).iter().zip(texts(32)) {
            assert_eq!(rows(allowed, &items).expect(allowed).len(), 1);
            assert_eq!(<&str>::from(parse(&refused).unwrap_err().reason()), "QUERY_TOO_COMPLEX", "{refused}");
        }
        let wrapped =
            nested(&format!("SELECT VALUE {} FROM (", nested("[", "r", "]", 60)), "SELECT VALUE 1", ") r", 20);
        let error = rows(&format!("SELECT DISTINCT * FROM ({wrapped})"), &items).unwrap_err();
        assert!(error.to_string().contains("nesting in a value"), "{error}");
    });
}

#[test]
fn a_join_that_explodes_is_refused_on_its_first_page() {
    let items = store([format!(r#"{{"a":[{}]}}"#, ["0"; 1025].join(","))]);
    let refusal = |text: &str| super::page(&parse(text).unwrap(), &items, 1, 1, None).unwrap_err().to_string();
    assert!(refusal("SELECT x FROM c JOIN x IN c.a JOIN y IN c.a").contains("rows of joins"));
    let long = format!("'{}'", "x".repeat(100_000));
    for subquery in [
        "ARRAY(SELECT VALUE # FROM x IN c.a)",
        "EXISTS(SELECT VALUE # FROM x IN c.a ORDER BY x)",
        "EXISTS(SELECT VALUE # FROM x IN c.a GROUP BY RAND() ORDER BY 1)",
    ] {
        let text = format!("SELECT VALUE IS_DEFINED({}) FROM c", subquery.replace('#', &long));
        assert!(refusal(&text).contains("bytes of values built"), "{subquery}");
    }
}

#[test]
fn the_rows_of_a_join_do_not_add_up_in_memory() {
    let items = store([format!(r#"{{"text":"{}","a":[{}]}}"#, "x".repeat(100_000), ["0"; 400].join(","))]);
    let text = "SELECT VALUE COUNT({text: c.text}) FROM c JOIN x IN c.a";
    assert_eq!(rows(text, &items).unwrap(), ["400"]);
}

#[test]
fn a_function_pays_before_it_builds_or_matches() {
    let items = large_items(1, MEBIBYTE / 8);
    for (expression, cause) in [
        ("REPLACE(c.text, 'x', c.text)", "bytes of values built"),
        ("StringJoin(StringSplit(c.text, 'x'), c.text)", "bytes of values built"),
        ("RegexMatch(c.text, '[xy]{1000}z')", "steps of work"),
        ("RegexMatch('x', c.text)", "bytes in a regular expression"),
        ("RegexMatch('x', '(x{1000}){1000}')", "bytes in a compiled regular expression"),
        (&format!("RegexMatch('x', '{}', 'i')", r"[\\s\\S]".repeat(100)), "compiling regular expressions"),
    ] {
        let error = rows(&format!("SELECT VALUE {expression} FROM c"), &items).unwrap_err();
        assert!(error.to_string().contains(cause), "{expression}: {error}");
    }
}

#[test]
fn the_work_after_the_scan_is_limited_in_all() {
    let budget = Budget::default();
    let rows = (0..100).take_while(|_| budget.work(200 * MEBIBYTE).and_then(|()| budget.renew()).is_ok());
    assert_eq!(rows.count(), 10);
}

#[test]
fn long_chains_are_not_nesting() {
    on_a_small_stack(|| {
        for (first, link, expected) in [
            ("0", "+1", "20000"),
            ("true", " AND true", "true"),
            ("false", " OR 1=2", "false"),
            ("c.a", ".a", ""),
            ("c.a", "??2", "2"),
        ] {
            let text = format!("SELECT VALUE {first}{} FROM c", link.repeat(20_000));
            assert_eq!(rows(&text, &store(["{}"])).unwrap().concat(), expected);
        }
    });
}

#[test]
fn the_text_and_its_keys_are_limited() {
    let text = format!("SELECT 1 --{}", "x".repeat(MAX_TEXT_BYTES));
    assert!(parse(&text[..MAX_TEXT_BYTES]).is_ok());
    assert_eq!(parse(&text).unwrap_err(), QueryError::TextTooLong);
    let text = format!("SELECT * FROM c ORDER BY c.a{}", ", c.a".repeat(32));
    assert_eq!(<&str>::from(parse(&text).unwrap_err().reason()), "QUERY_TOO_COMPLEX");
}

#[test]
fn the_work_on_one_item_is_limited() {
    let items = large_items(1, MEBIBYTE);
    let repeated = |part: &str, count| vec![part; count].join(",");
    for expression in [
        format!("CONCAT({})", repeated("c.text", 100)),
        format!("[{}]", repeated("c", 100)),
        format!("1 IN ({})", repeated("c", 1_000)),
    ] {
        let error = rows(&format!("SELECT VALUE {expression} FROM c"), &items).unwrap_err();
        assert_eq!(<&str>::from(error.reason()), "QUERY_TOO_COMPLEX");
    }
}

#[test]
fn like_is_not_exponential_and_pays_for_its_work() {
    let (text, pattern) = ("a".repeat(2_000), "%a".repeat(100) + "b");
    let budget = Budget::default();
    assert_eq!(like::matches(&text, &pattern, None, &budget), Ok(false));
    budget.work(255 * MEBIBYTE).unwrap();
    let quadratic = format!("%{}b", "a".repeat(1_000));
    assert!(like::matches(&text, &quadratic, None, &budget).is_err());
}

#[test]
fn pages_are_cut_by_bytes_and_the_largest_item_fits() {
    let items = large_items(2, 2 * MEBIBYTE);
    for text in [
        "SELECT * FROM c",
        "SELECT * FROM c ORDER BY c.text",
        "SELECT DISTINCT * FROM c",
        "SELECT c.text FROM c GROUP BY c.text",
    ] {
        let pages = pages(text, &items, 100, usize::MAX).unwrap();
        for page in &pages {
            let resume_bytes = page.resume.as_ref().map_or(0, Vec::len);
            assert!(page.rows.concat().len() + resume_bytes < MAX_PAGE_BYTES);
        }
        let rows = joined(pages);
        assert!(rows.len() == 2 && rows[0] != rows[1], "{text}");
    }
    for text in ["SELECT VALUE [c, c] FROM c", "SELECT VALUE [c, c] FROM c ORDER BY c.id"] {
        assert_eq!(rows(text, &items), Err(QueryError::RowTooLarge));
    }
}

#[test]
fn a_row_that_did_not_fit_is_resumed_even_if_it_was_the_last() {
    let mut run = parse("SELECT * FROM c").unwrap().start(9, None, 0).unwrap();
    for (key, json) in large_items(2, 2 * MEBIBYTE) {
        let _ = run.push(&key, &json).unwrap();
    }
    assert!(run.finish(true).unwrap().resume.is_some());
}

#[test]
fn only_what_must_be_held_at_once_meets_the_memory_limit() {
    let items = large_items(40, MEBIBYTE / 8);
    let wide = format!("[{}]", ["c.text"; 16].join(","));
    let sorted = format!("SELECT VALUE {wide} FROM c ORDER BY c.id OFFSET 38 LIMIT 9");
    let last = rows(&sorted, &items).unwrap();
    assert!(last.len() == 2 && last[0].ends_with("x38\"]"));

    let maxima = ["MAX(c.text)"; 8].join(",");
    let grouped = format!("SELECT VALUE ARRAY_LENGTH([{maxima}]) FROM c GROUP BY c.id");
    let error = rows(&format!("{grouped} ORDER BY c.id"), &items).unwrap_err();
    assert_eq!(error, QueryError::MemoryLimit);
    assert_eq!(rows(&grouped, &items).unwrap(), ["8"; 40]);

    let inner = format!("SELECT VALUE {wide} FROM c ORDER BY c.id");
    assert_eq!(rows(&format!("SELECT VALUE 1 FROM ({inner})"), &items), Err(QueryError::MemoryLimit));
    assert_eq!(rows(&format!("SELECT VALUE 1 FROM ({inner} OFFSET 1 LIMIT 1)"), &items).unwrap(), ["1"]);
    assert_eq!(rows(&format!("SELECT VALUE COUNT(1) FROM ({inner})"), &items).unwrap(), ["40"]);
}

#[test]
fn resume_data_is_checked() {
    let items = store(["{}"; 3]);
    let first = &pages("SELECT TOP 9 * FROM c", &items, 1, 1).unwrap()[0];
    let resume = first.resume.clone().unwrap();
    for (text, resume) in [
        ("SELECT TOP 9 * FROM c", Vec::new()),
        ("SELECT TOP 9 * FROM c", resume[..resume.len() - 1].to_vec()),
        ("SELECT TOP 9 * FROM c", [&resume[..], &[0]].concat()),
        ("SELECT TOP 2 * FROM c", resume.clone()),
        ("SELECT * FROM c", resume),
    ] {
        let error = parse(text).unwrap().start(1, Some(&resume), 0).unwrap_err();
        assert_eq!(error, QueryError::InvalidPageToken);
    }
}

#[test]
fn values_that_are_evaluated_ahead_take_little_more_memory_than_their_items() {
    let text = format!("SELECT VALUE MAX('{}') FROM c WHERE c.n = 1", "x".repeat(10_000));
    let precomputer = parse(&text).unwrap().start(1, None, NOW_MILLIS).unwrap().precomputer(false).unwrap();
    let Item { header, body, .. } = stored_item(r#"{"id":"a","n":1}"#);
    let shard = crate::model::Shard::new("c".into(), &Default::default(), 1, Timestamp(NOW_MILLIS));
    let mut bodies = vec![Some(body.clone()); 1000];
    let ready = precomputer.run(&shard.settings, &vec![header; 1000], &mut bodies);
    assert!(ready.get(0).is_some() && ready.bytes() < 1 << 20);
    assert!(ready.get(999).is_none() && bodies[999] == Some(body));
}

#[test]
fn gathering_later_rows_does_not_use_up_the_work_that_a_page_needs() {
    let items = store((0..600).map(|number| format!(r#"{{"n":{number}}}"#)));
    let dear = "LENGTH(REPLICATE('x', 1000))";
    for text in [
        format!("SELECT VALUE {dear} FROM c GROUP BY c.n ORDER BY c.n"),
        format!("SELECT VALUE {dear} FROM (SELECT TOP 600 VALUE c.n FROM c) n GROUP BY n"),
    ] {
        let query = Query::parse_within(&text, &[], Allowance::SMALL).unwrap();
        let mut run = query.start(3, None, NOW_MILLIS).unwrap();
        run.begin_sequel(None);
        items.iter().for_each(|(key, json)| _ = run.push(key, json).unwrap());
        let (page, sequel) = run.finish_with_sequel(true).unwrap();
        assert!(page.rows == ["1000"; 3] && page.resume.is_some() && sequel.unwrap().is_cut_short(), "{text}");
    }
}

#[test]
fn a_partial_match_reads_a_wide_object_once() {
    let members = Vec::from_iter((0..20_000).map(|number| format!(r#""p{number}":{number}"#))).join(",");
    // Of repeated names the last wins, on both sides.
    let items = store([(0, 0), (0, 1), (1, 0)].map(|(held, wanted)| {
        format!(r#"{{"a":[{{"x":2,{members},"x":{held}}}],"part":{{"x":3,{members},"x":{wanted}}}}}"#)
    }));
    assert_eq!(
        rows("SELECT VALUE ARRAY_CONTAINS(c.a, c.part, true) FROM c", &items).unwrap(),
        ["true", "false", "false"]
    );
}
