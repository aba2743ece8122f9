//! Databases.

use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    definition::Definition,
    listing,
    names::Names,
    offers::Offer,
    reply::{Reply, quoted},
    request::Request,
};
use crate::{
    model::{DatabaseRid, Error, Result},
    service::Database,
};

#[derive(Deserialize)]
struct Body {
    id: String,
}

fn resource(Database { name, record }: &Database) -> Value {
    let rid = DatabaseRid::of(name);
    json!({
        "id": &**name,
        "_rid": rid.to_string(),
        "_self": rid.link(),
        "_etag": quoted(&record.as_ref().map_or(rid.to_string(), |record| record.etag())),
        "_ts": record.as_ref().map_or(0, |record| record.create_time.epoch_seconds()),
        "_colls": "colls/",
        "_users": "users/",
    })
}

pub async fn create(request: &Request<'_>) -> Result<Reply> {
    let Body { id } = request.json("a database").await?;
    let admin = request.call.clone().database_admin(&id)?;
    let database = admin.create(Offer::requested(request)?.options(Definition::default())).await?;
    Ok(Reply::resource(StatusCode::CREATED, &resource(&database)))
}

pub async fn read(request: &Request<'_>, names: &Names) -> Result<Reply> {
    let database = request.catalog.database(&names.database(request).await?).await?;
    Ok(Reply::resource(StatusCode::OK, &resource(&database)))
}

pub async fn list(request: &Request<'_>) -> Result<Reply> {
    let databases = request.catalog.databases().await?.into_iter().map(|each| (each.name.to_string(), each));
    listing::list(request, String::new(), "Databases", databases.collect(), resource).await
}

pub async fn delete(request: &Request<'_>, names: &Names) -> Result<Reply> {
    let name = names.database(request).await?;
    let admin = request.call.clone().database_admin(&name)?;
    if let Some(etag) = request.if_match()
        && resource(&request.catalog.database(&name).await?)["_etag"] != quoted(&etag)
    {
        return Err(Error::stale_etag("database"));
    }
    admin.delete(true).await?;
    Ok(Reply::new(StatusCode::NO_CONTENT, ""))
}
