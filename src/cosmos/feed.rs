//! The change feed, in both of Cosmos DB's modes. A reply's etag is the cursor.
//!
//! Some clients read an etag as an `lsn`. So where a cursor is only its container's id and a revision, the etag is its `lsn`.

use std::sync::Arc;

use http::StatusCode;
use serde_json::{Map, Value, json};

use super::{
    names::{Container, Names},
    query::span,
    reply::{Reply, quoted},
    request::{Request, bare_etag, invalid},
};
use crate::{
    model::{
        Cause, Change, ChangeFeed, Cursor, Epochs, Error, Result, Schema, Timestamp,
        json::{self, Child},
        quote,
    },
    service::{FeedOptions, KeyFilter, StartOptions},
};

pub async fn read(request: &Request<'_>, names: &Names) -> Result<Reply> {
    let (container, mode) = (names.container(request).await?, request.header("a-im").unwrap_or_default());
    let reader = request.call.clone().feed_reader(&container.name)?;
    let feed = match &*mode.to_ascii_lowercase() {
        "incremental feed" => ChangeFeed::Latest,
        "full-fidelity feed" => ChangeFeed::AllVersions,
        _ => return Err(invalid(format!("a-im must be Incremental Feed or Full-Fidelity Feed, not {}", quote(mode)))),
    };
    let options = FeedOptions {
        feed: Some(feed),
        start: start(request, &container)?,
        partition: request.partition_key()?,
        key_filter: span(request, names).await?.map(|span| Arc::new(move |key: &_| span.contains(key)) as KeyFilter),
        max_count: request.page_size()?,
    };
    let page = reader.read(options).await?;
    let (settings, last_revision) = request.catalog.container_and_revision(&container.name).await?;
    if request.is_from_python() {
        page.changes.iter().for_each(|change| names.remember(&container, &change.item.header.key));
    }
    // The Java SDK's processor asks for the latest versions in the form that all versions have.
    let is_bare = feed == ChangeFeed::Latest && request.header("x-ms-cosmos-changefeed-wire-format-version").is_none();
    let row = |change| if is_bare { latest(change, &container) } else { version(change, &container, &settings.schema) };
    let reply = match page.changes.iter().map(row).collect::<Result<Vec<_>>>()? {
        rows if rows.is_empty() => Reply::new(StatusCode::NOT_MODIFIED, ""),
        rows => Reply::page(container.rid, "Documents", &rows, ""),
    };
    let number = page.cursor.position(0).ok().filter(|number| cursor_of(*number, &container) == page.cursor);
    let position = number.map_or_else(|| page.cursor.to_string(), |number| container.lsn(number).to_string());
    // A client takes this for the end of the feed, and works out its lag from it.
    let lsn = page.changes.iter().map(|change| change.number).fold(last_revision, u64::max);
    Ok(container.with_session(reply, lsn).charged(page.charge).with("etag", quoted(&position)))
}

/// The cursor that a revision stands for. It is refused if the container has several shards, or if a restore has undone it.
fn cursor_of(number: u64, container: &Container) -> Cursor {
    Cursor::new([(&Epochs::new(container.id).of_feed(), number)])
}

fn start(request: &Request, container: &Container) -> Result<StartOptions> {
    let mut start = StartOptions::default();
    match (request.header("if-none-match").map(bare_etag), request.header("if-modified-since")) {
        (Some("*"), _) => {}
        (Some("0"), _) => start.from_oldest = true,
        (Some(etag), _) if let Ok(lsn) = etag.parse::<u64>() => {
            // One from before the container's first becomes a revision far past its last, and is refused as that.
            let revision = lsn.wrapping_sub(container.lsn(0)) % (1 << 53);
            start.cursor = Some(cursor_of(revision, container).to_string())
        }
        (Some(cursor), _) => start.cursor = Some(cursor.to_owned()),
        (None, Some(date)) => {
            let time = chrono::DateTime::parse_from_rfc2822(date)
                .map_err(|_| invalid(format!("if-modified-since cannot be {}", quote(date))))?;
            start.time = Some(Timestamp(time.timestamp_millis().max(0)));
        }
        (None, None) => start.from_oldest = true,
    }
    Ok(start)
}

/// The item, with its `_lsn`.
fn latest(change: &Change, container: &Container) -> Result<String> {
    let item = change.item.resource(container.rid)?;
    // Cosmos DB's feed has no way to say that a body is lost, and to pass over it would lose the change unnoticed.
    let mut members =
        item.strip_suffix('}').ok_or_else(|| Error::item_damaged(change.item.header.key.id()))?.to_owned();
    // An item that was copied from a feed has an `_lsn` of its own.
    if members.contains(r#""_lsn":"#) {
        let member =
            |child: Child| (child.name() != "_lsn").then(|| format!("{}:{}", json::quote(&child.name()), child.value));
        members = format!("{{{}", json::children(&item).filter_map(member).collect::<Vec<_>>().join(","));
    }
    Ok(format!(r#"{members},"_lsn":{}}}"#, container.lsn(change.number)))
}

fn version(change: &Change, container: &Container, schema: &Schema) -> Result<String> {
    let kind = match change.cause {
        Cause::Create => "create",
        Cause::Replace => "replace",
        Cause::Delete | Cause::Expire => "delete",
    };
    let mut metadata =
        json!({"operationType": kind, "lsn": container.lsn(change.number), "crts": change.time.epoch_seconds()});
    if kind != "delete" {
        return Ok(format!(r#"{{"current":{},"metadata":{metadata}}}"#, latest(change, container)?));
    }
    let (key, mut components) = (&change.item.header.key, Map::new());
    for (path, value) in schema.key_paths.iter().zip(key.partition_key().components()) {
        let value: Option<Value> = value.to_json().and_then(|json| json.parse().ok());
        components.extend(value.map(|value| (path.names.join("/"), value)));
    }
    (metadata["id"], metadata["partitionKey"]) = (key.id().into(), components.into());
    metadata["previousImageLSN"] = container.lsn(change.item.header.revision).into();
    if change.cause == Cause::Expire {
        metadata["timeToLiveExpired"] = true.into();
    }
    let previous = change.item.resource(container.rid)?;
    let name = if previous.is_empty() { "" } else { r#","previous":"# };
    Ok(format!(r#"{{"current":{{}}{name}{previous},"metadata":{metadata}}}"#))
}
