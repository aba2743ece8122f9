//! The statements that write the change feed.
//!
//! A version's body is in its item's row until the item is overwritten or removed. If the feed's log needs it
//! then, it moves to `bodies`, or for an expiry to `events`, with a row in `bodies` that says so.

use prost::Message;

use super::{
    connection::{Statement, statement},
    rows,
    sql::{column, delete_each, insert, some},
};
use crate::{
    model::{FeedEntry, Header},
    storage::{Changes, FeedChanges, records::FeedEntryRecord},
};

/// They must run before the items' rows change.
pub fn statements<'a>(name: &'a str, changes: &'a Changes) -> [Option<Statement<'a>>; 5] {
    let feed = &changes.feed;
    [
        move_bodies(name, changes.ended_bodies().collect()),
        add_bodies(name, feed),
        remove_bodies(name, &feed.trimmed),
        remove_entries(name, &feed.removed),
        add_entries(name, &feed.added),
    ]
}

fn move_bodies<'a>(name: &'a str, headers: Vec<&Header>) -> Option<Statement<'a>> {
    let sql = "
        INSERT INTO lapsedb.bodies
        SELECT shard, body_revision, body
        FROM unnest($2::bytea[], $3::bigint[]) AS ended (wanted_key, body_revision),
        LATERAL (SELECT * FROM lapsedb.items WHERE shard = $1 AND key = wanted_key LIMIT 1) AS item";
    headers.first()?;
    Some(statement!(
        sql,
        name,
        column(&headers, |header| rows::indexed_key(&header.key)),
        column(&headers, |header| header.body_revision.cast_signed()),
    ))
}

fn add_bodies<'a>(name: &'a str, feed: &'a FeedChanges) -> Option<Statement<'a>> {
    let given = feed.added_bodies.iter().map(|(revision, body)| (*revision, Some(&body.0[..]), None));
    let expired = feed.added.iter().filter_map(|entry| Some((entry.item.body_revision, None, Some(entry.event?))));
    let bodies = some(given.chain(expired))?;
    Some(statement!(
        insert!("lapsedb.bodies", "$2::bigint[], $3::bytea[], $4::bigint[]", ""),
        name,
        column(&bodies, |(revision, ..)| revision.cast_signed()),
        column(&bodies, |&(_, body, _)| body),
        column(&bodies, |(.., event)| event.map(u64::cast_signed)),
    ))
}

fn remove_bodies<'a>(name: &'a str, trimmed: &[FeedEntry]) -> Option<Statement<'a>> {
    let sql = delete_each!("lapsedb.bodies", "unnest($2::bigint[]) AS wanted", "revision = wanted");
    let ended = trimmed.iter().filter_map(|entry| entry.event.and(entry.ended).or(entry.kept_body()));
    Some(statement!(sql, name, some(ended.map(|ended| ended.body_revision.cast_signed()))?))
}

fn remove_entries<'a>(name: &'a str, numbers: &[u64]) -> Option<Statement<'a>> {
    let sql = delete_each!("lapsedb.changes", "unnest($2::bigint[]) AS wanted", "number = wanted");
    Some(statement!(sql, name, some(numbers.iter().map(|number| number.cast_signed()))?))
}

fn add_entries<'a>(name: &'a str, entries: &[FeedEntry]) -> Option<Statement<'a>> {
    let sql = insert!(
        "lapsedb.changes",
        "$2::bigint[], $3::bytea[]",
        "ON CONFLICT (shard, number) DO UPDATE SET record = excluded.record"
    );
    entries.first()?;
    Some(statement!(
        sql,
        name,
        column(entries, |entry| entry.number.cast_signed()),
        column(entries, |entry| FeedEntryRecord::from(entry).encode_to_vec()),
    ))
}
