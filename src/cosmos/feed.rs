//! The change feed, in both of Cosmos DB's modes. A reply's etag is the cursor.
//!
//! Some clients read an etag as an `lsn`. So where a cursor is only its container's id and a number, the etag is that number.

use std::{sync::Arc, time::UNIX_EPOCH};

use http::StatusCode;
use serde_json::{Map, Value, json};

use super::{
    names::{Container, Names, rid_of},
    query::span,
    reply::{Reply, quoted},
    request::{Request, bare_etag, invalid},
};
use crate::{
    model::{Cause, Change, ChangeFeed, Cursor, Epochs, Error, Result, Settings, Timestamp, quote},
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
    // The Java SDK's processor asks for the latest versions in the form that all versions have.
    let is_bare = feed == ChangeFeed::Latest && request.header("x-ms-cosmos-changefeed-wire-format-version").is_none();
    let row = |change| if is_bare { latest(change, &settings) } else { version(change, &settings) };
    let reply = match page.changes.iter().map(row).collect::<Result<Vec<_>>>()? {
        rows if rows.is_empty() => Reply::new(StatusCode::NOT_MODIFIED, ""),
        rows => Reply::page(container.rid, "Documents", &rows, ""),
    };
    let number = page.cursor.position(0).ok().filter(|number| cursor_of(*number, &container) == page.cursor);
    let position = number.map_or_else(|| page.cursor.to_string(), |number| number.to_string());
    // A client takes this for the end of the feed, and works out its lag from it.
    let lsn = page.changes.iter().map(|change| change.number).fold(last_revision, u64::max);
    Ok(container.with_session(reply, lsn).charged(page.charge).with("etag", quoted(&position)))
}

/// The cursor that a bare number stands for. It is refused if the container has several shards, or if a restore has undone it.
fn cursor_of(number: u64, container: &Container) -> Cursor {
    Cursor::new([(&Epochs::new(container.id).of_feed(), number)])
}

fn start(request: &Request, container: &Container) -> Result<StartOptions> {
    let mut start = StartOptions::default();
    match (request.header("if-none-match").map(bare_etag), request.header("if-modified-since")) {
        (Some("*"), _) => {}
        (Some(etag), _) if let Ok(number) = etag.parse() => {
            start.cursor = Some(cursor_of(number, container).to_string())
        }
        (Some(cursor), _) => start.cursor = Some(cursor.to_owned()),
        (None, Some(date)) => {
            let time = httpdate::parse_http_date(date)
                .map_err(|_| invalid(format!("if-modified-since cannot be {}", quote(date))))?;
            start.time = Some(Timestamp(0) + time.duration_since(UNIX_EPOCH).unwrap_or_default());
        }
        (None, None) => start.from_oldest = true,
    }
    Ok(start)
}

/// The item, with its `_lsn`.
fn latest(change: &Change, settings: &Settings) -> Result<String> {
    let mut json = change.item.resource(rid_of(settings))?;
    // Cosmos DB's feed has no way to say that a body is lost, and to pass over it would lose the change unnoticed.
    json.pop().ok_or_else(|| Error::item_damaged(change.item.header.key.id()))?;
    Ok(format!(r#"{json},"_lsn":{}}}"#, change.number))
}

fn version(change: &Change, settings: &Settings) -> Result<String> {
    let kind = match change.cause {
        Cause::Create => "create",
        Cause::Replace => "replace",
        Cause::Delete | Cause::Expire => "delete",
    };
    let mut metadata = json!({"operationType": kind, "lsn": change.number, "crts": change.time.epoch_seconds()});
    if kind != "delete" {
        return Ok(format!(r#"{{"current":{},"metadata":{metadata}}}"#, latest(change, settings)?));
    }
    let (key, mut components) = (&change.item.header.key, Map::new());
    for (path, value) in settings.schema.key_paths.iter().zip(key.partition_key().components()) {
        let value: Option<Value> = value.to_json().and_then(|json| json.parse().ok());
        components.extend(value.map(|value| (path.names.join("/"), value)));
    }
    (metadata["id"], metadata["partitionKey"]) = (key.id().into(), components.into());
    metadata["previousImageLSN"] = change.item.header.revision.into();
    if change.cause == Cause::Expire {
        metadata["timeToLiveExpired"] = true.into();
    }
    let previous = change.item.resource(rid_of(settings))?;
    let name = if previous.is_empty() { "" } else { r#","previous":"# };
    Ok(format!(r#"{{"current":{{}}{name}{previous},"metadata":{metadata}}}"#))
}
