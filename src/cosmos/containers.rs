//! Containers, and what each has beside its items: one partition key range, and no conflicts.

use std::sync::Arc;

use http::StatusCode;
use serde_json::{Value, json};

use super::{
    definition::{Definition, Given, is_composite, resource},
    listing,
    names::{Names, rid_of, with_database_path},
    offers::Offer,
    reply::{Reply, quoted},
    request::{Request, bare_etag, crosses_partitions, invalid},
};
use crate::{
    model::{
        ChangeFeed, DEFAULT_RETENTION, DatabaseRid, Error, IndexState, Name, Reason, Result, Schema, Settings, limits,
    },
    service::ContainerOptions,
};

fn reply(status: StatusCode, settings: &Settings, resource: &Value) -> Reply {
    with_database_path(Reply::resource(status, resource), settings.name.container.split_database().0)
}

pub async fn create(request: &Request<'_>, names: &Names) -> Result<Reply> {
    let (database, Given { id, default_ttl, definition }) =
        (names.database(request).await?, Given::parse(request.text()?)?);
    let admin = request.call.clone().admin(&Name::in_database(&database, &id)?)?;
    request.catalog.database(&database).await?;
    let (schema, retention) = (definition.schema()?, definition.feed_retention()?.filter(|kept| !kept.is_zero()));
    let indexes = [definition.unique_indexes()?, definition.composite_indexes()?].concat();
    let options = ContainerOptions {
        change_feed: Some(if retention.is_some() { ChangeFeed::AllVersions } else { ChangeFeed::Latest }),
        // Expirations are kept for the same time, so it is never shortened.
        event_retention: retention.map(|retention| retention.max(DEFAULT_RETENTION)),
        ..Offer::requested(request)?.options(definition)
    };
    let settings = admin.create(schema, default_ttl, options, indexes).await?;
    Ok(reply(StatusCode::CREATED, &settings, &resource(&settings)))
}

pub async fn read(request: &Request<'_>, names: &Names) -> Result<Reply> {
    let settings = match names.settings(request).await {
        // A client is told if it is the database that is absent.
        Err(error) if error.is(Reason::ContainerNotFound) => {
            return request.catalog.database(&names.database(request).await?).await.and(Err(error));
        }
        settings => settings?,
    };
    let mut resource = resource(&settings);
    let wants = ["populatequotainfo", "populatepartitionstatistics"]
        .map(|what| request.is_set(&format!("x-ms-documentdb-{what}")));
    if wants == [false; 2] {
        return Ok(reply(StatusCode::OK, &settings, &resource));
    }
    let stats = request.call.clone().monitor(&settings.name.container)?.stats().await?;
    let (count, kib) = (stats.live_item_count, stats.item_bytes.div_ceil(1024));
    if wants[1] {
        resource["statistics"] = json!([{"id": "0", "sizeInKB": kib, "documentCount": count, "partitionKeys": []}]);
    }
    let usage = format!("documentsSize={kib};documentsCount={count};collectionSize={kib};");
    let is_building = settings.indexes.iter().any(|index| index.state == IndexState::Building);
    Ok(reply(StatusCode::OK, &settings, &resource)
        .with("x-ms-documentdb-collection-index-transformation-progress", if is_building { 0 } else { 100 })
        .with("x-ms-resource-usage", usage)
        .with("x-ms-resource-quota", "documentsSize=-1;documentsCount=-1;collectionSize=-1;"))
}

/// The definition is replaced whole, so one without `defaultTtl` turns TTL off.
pub async fn replace(request: &Request<'_>, names: &Names) -> Result<Reply> {
    let (settings, Given { id, default_ttl, mut definition }) =
        (names.settings(request).await?, Given::parse(request.text()?)?);
    let (admin, old) = (request.call.clone().admin(&settings.name.container)?, Definition::stored(&settings));
    settings.check_etag(request.if_match().as_deref())?;
    let key_names = |schema: &Schema| schema.key_paths.iter().map(|path| path.names.clone()).collect::<Vec<_>>();
    if id != settings.name.container.split_database().1
        || key_names(&definition.schema()?) != key_names(&settings.schema)
        || definition.hash_version().is_some_and(|version| version != old.hash_version().unwrap_or(2))
    {
        return Err(invalid("a container's id and partition key cannot be changed"));
    }
    let (fixed, mut wanted) = (old.unique_indexes()?, definition.unique_indexes()?);
    if !wanted.iter().all(|index| fixed.contains(index)) {
        return Err(invalid("a container's unique keys cannot be changed"));
    }
    wanted.extend(definition.composite_indexes()?);
    let present = || settings.live_indexes().map(|index| &index.definition);
    let unwanted: Vec<_> = present().filter(|index| is_composite(index) && !wanted.contains(index)).collect();
    wanted.retain(|index| settings.find_index(&index.name).is_err());
    if present().count() + wanted.len() - unwanted.len() > limits::INDEXES {
        return Err(Error::too_many_indexes());
    }

    let retention = definition.feed_retention()?;
    let change_feed = retention.map(|kept| {
        if kept.is_zero() { settings.change_feed.min(ChangeFeed::Latest) } else { ChangeFeed::AllVersions }
    });
    definition.inherit(&old);
    let options = ContainerOptions {
        change_feed,
        // A definition shows the retention in whole minutes, and one that is written back must not change it.
        event_retention: retention.filter(|kept| kept.as_secs() >= settings.event_retention.as_secs() + 60),
        definition: Some(definition.to_stored()),
        ..Default::default()
    };
    admin.redefine(default_ttl, options, request.if_match()).await?;
    // If this is cut short, the same request finishes it.
    for index in unwanted {
        admin.delete_index(&index.name).await?;
    }
    for index in wanted {
        admin.add_index(index).await?;
    }
    let settings = admin.settings().await?;
    Ok(reply(StatusCode::OK, &settings, &resource(&settings)))
}

pub async fn delete(request: &Request<'_>, names: &Names) -> Result<Reply> {
    let settings = names.settings(request).await?;
    request.call.clone().admin(&settings.name.container)?.delete(true, request.if_match()).await?;
    Ok(Reply::new(StatusCode::NO_CONTENT, ""))
}

pub async fn list(request: &Request<'_>, names: &Names) -> Result<Reply> {
    let database = request.catalog.database(&names.database(request).await?).await?.name;
    let with_id = |settings: Arc<Settings>| (settings.name.container.split_database().1.to_owned(), settings);
    let containers = request.catalog.containers_in(&database).await?.into_iter().map(with_id).collect();
    let parent = DatabaseRid::of(&database).to_string();
    let page = listing::list(request, parent, "DocumentCollections", containers, |settings| resource(settings)).await?;
    Ok(with_database_path(page, &database))
}

pub async fn read_ranges(request: &Request<'_>, names: &Names) -> Result<Reply> {
    let settings = names.settings(request).await?;
    let (rid, etag) = (rid_of(&settings), settings.container_id().to_string());
    // SDKs ask again until they are told that nothing has changed.
    if request.header("if-none-match").map(bare_etag) == Some(&etag) {
        return Ok(Reply::new(StatusCode::NOT_MODIFIED, "").with("etag", quoted(&etag)));
    }
    let range = json!({
        "id": "0",
        "minInclusive": "",
        "maxExclusive": "FF",
        "parents": [],
        "ridPrefix": 0,
        "throughputFraction": 1,
        "status": "online",
        "_rid": rid.range().to_string(),
        "_self": format!("{}pkranges/{}/", rid.link(), rid.range()),
        "_etag": quoted(&etag),
        "_ts": settings.create_time.epoch_seconds(),
    });
    Ok(Reply::page(rid, "PartitionKeyRanges", &[range.to_string()], "").with("etag", quoted(&etag)))
}

/// Every write is made in one place, so none conflicts with another.
pub async fn list_conflicts(request: &Request<'_>, names: &Names) -> Result<Reply> {
    if request.is_unrouted_query() && !request.may_cross_partitions() {
        return Err(crosses_partitions());
    }
    listing::list(request, names.container(request).await?.rid.to_string(), "Conflicts", Vec::new(), Value::clone).await
}

pub fn no_conflict() -> Error {
    Error::new(Reason::ItemNotFound, "there is no such conflict")
}
