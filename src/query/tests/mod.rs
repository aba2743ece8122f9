//! Tests of the language through its public interface, with a list standing in for the store.

mod conditions;
mod expressions;
mod functions;
mod joins;
mod limits;
mod prefilter;
mod properties;
mod sets;
mod statements;

use super::{Query, QueryError, page::Page};
use crate::model::{Document, Epochs, Item, Timestamp};

const NOW_MILLIS: i64 = 1_700_000_000_123;

/// An item and its key.
type Stored = (Vec<u8>, String);

/// Keys descend, since a scan's order need not be that of their bytes.
fn store(items: impl IntoIterator<Item = impl ToString>) -> Vec<Stored> {
    let keys = (0..u32::MAX).rev().map(|key| key.to_be_bytes().to_vec());
    let items = items.into_iter().map(|item| item.to_string());
    keys.zip(items).collect()
}

/// An item as the store has it, written just now.
fn stored_item(json: &str) -> Item {
    let document = Document::parse(json, &Default::default()).unwrap();
    let (header, body) = (document.header(1, Timestamp(NOW_MILLIS)), document.body);
    let deadline = header.ttl.and_then(|ttl| ttl.duration()).map(|life| header.update_time + life);
    Item { header, body, etag: Epochs::new(0xe1).etag(1), deadline, source: None }
}

fn parse(text: &str) -> Result<Query, QueryError> {
    let parameters = [("@two", "2"), ("@name", r#""name""#), ("@list", r#"[1, "a", {"b": 1.0}]"#)];
    let parameters = parameters.map(|(name, json)| (name.to_owned(), json.to_owned()));
    Query::parse(text, &parameters)
}

/// The values of the partitions that a query reads, in a container with this key path.
fn partitions(text: &str, path: &str) -> String {
    let schema = crate::model::Schema::new(&[path], None, 1).unwrap();
    let plan = parse(text).unwrap().plan(&schema, [].into_iter(), None, NOW_MILLIS);
    let values = plan.partitions.iter().flatten().map(|key| key.components()[0].to_json().unwrap());
    values.collect::<Vec<_>>().join(" ")
}

/// Makes one page as the server does, pausing if it can once it has scanned `patience` items.
fn page(
    query: &Query,
    items: &[Stored],
    page_size: usize,
    patience: usize,
    resume: Option<&[u8]>,
) -> Result<Page, QueryError> {
    let mut run = query.clone().start(page_size, resume, NOW_MILLIS)?;
    let after = run.position().filter(|_| run.streams()).map(<[u8]>::to_vec);
    let is_ahead = |(key, _): &&Stored| after.as_ref().is_none_or(|after| key < after);
    for (scanned, (key, json)) in items.iter().filter(is_ahead).enumerate() {
        if (scanned >= patience && run.can_pause()) || run.push(key, json)?.is_break() {
            return run.finish(false);
        }
    }
    run.finish(true)
}

fn pages(text: &str, items: &[Stored], page_size: usize, patience: usize) -> Result<Vec<Page>, QueryError> {
    let query = parse(text)?;
    let mut pages = vec![page(&query, items, page_size, patience, None)?];
    while let Some(resume) = &pages[pages.len() - 1].resume {
        assert!(pages.len() <= 8 * items.len() + 2, "{text} does not end");
        pages.push(page(&query, items, page_size, patience, Some(resume))?);
    }
    Ok(pages)
}

fn joined(pages: Vec<Page>) -> Vec<String> {
    pages.into_iter().flat_map(|page| page.rows).collect()
}

fn rows(text: &str, items: &[Stored]) -> Result<Vec<String>, QueryError> {
    pages(text, items, usize::MAX, usize::MAX).map(joined)
}

/// The lines of a table of `input => expected`.
fn cases(table: &str) -> impl Iterator<Item = (&str, &str)> {
    let lines = table.lines().filter(|line| !line.trim().is_empty());
    lines.map(|line| {
        let (input, expected) = line.split_once("=>").unwrap();
        (input.trim(), expected.trim())
    })
}

#[test]
fn queries_and_runs_can_cross_threads() {
    fn is_shareable<T: Send + Sync + 'static>() {}
    is_shareable::<Query>();
    is_shareable::<super::Condition>();
    is_shareable::<super::Run>();
}
