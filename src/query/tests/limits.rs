use super::super::budget::Budget;
use super::super::like;
use super::super::limits::{MAX_PAGE_BYTES, MAX_TEXT_BYTES};
use super::{QueryError, joined, pages, parse, rows, store};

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
