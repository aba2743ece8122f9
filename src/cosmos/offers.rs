//! Offers: the throughput of a container or a database.
//!
//! A container's offer is its budget, and with autoscale the budget is the maximum. A database's is kept and read back.

use std::sync::Arc;

use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    definition::Definition,
    listing,
    names::rid_of,
    reply::{Reply, quoted},
    request::{Request, invalid, parse},
};
use crate::{
    model::{DatabaseRid, Error, OfferRid, Reason, Result, Settings},
    service::ContainerOptions,
};

const OFFER_BYTES: usize = 16 << 10;

/// An offer's `content`. With neither member the owner is serverless, and has no offer.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Offer {
    offer_throughput: Option<i32>,
    offer_autopilot_settings: Option<Autoscale>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Autoscale {
    max_throughput: i32,
    #[serde(flatten)]
    others: serde_json::Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Body {
    content: Offer,
    #[serde(default)]
    offer_resource_id: Value,
}

impl Offer {
    /// That of a request that creates a database or a container.
    pub fn requested(request: &Request) -> Result<Self> {
        let autoscale = request.header("x-ms-cosmos-offer-autopilot-settings");
        Ok(Self {
            offer_throughput: request.number("x-ms-offer-throughput")?,
            offer_autopilot_settings: autoscale.map(|json| parse(json, "autoscale settings")).transpose()?,
        })
    }

    /// The settings that store this offer, and its owner's definition.
    pub fn options(self, mut definition: Definition) -> ContainerOptions {
        let maximum = self.offer_autopilot_settings.as_ref().map(|autoscale| autoscale.max_throughput);
        definition.set_autoscale(self.offer_autopilot_settings.map(|autoscale| autoscale.others.into()));
        ContainerOptions {
            request_units_per_second: maximum.or(self.offer_throughput),
            definition: Some(definition.to_stored()),
            ..Default::default()
        }
    }
}

fn database_rid(owner: &Settings) -> DatabaseRid {
    DatabaseRid::of(owner.name.container.split_database().0)
}

fn offer_rid(owner: &Settings) -> OfferRid {
    if owner.name.container.is_database_record() { database_rid(owner).offer() } else { rid_of(owner).offer() }
}

/// The owner's resource id and link.
fn identify(owner: &Settings) -> (String, String) {
    match owner.name.container.is_database_record() {
        true => (database_rid(owner).to_string(), database_rid(owner).link()),
        false => (rid_of(owner).to_string(), rid_of(owner).link().to_string()),
    }
}

fn resource(owner: &Settings) -> Value {
    let (rid, (owner_rid, link), rate) = (offer_rid(owner), identify(owner), owner.throughput.per_second());
    let mut content = json!({"offerThroughput": rate, "offerIsRUPerMinuteThroughputEnabled": false});
    if let Some(Value::Object(mut autoscale)) = Definition::stored(owner).autoscale().cloned() {
        autoscale.insert("maxThroughput".into(), rate.into());
        // Cosmos DB shows the level at which it idles.
        (content["offerAutopilotSettings"], content["offerThroughput"]) = (autoscale.into(), (rate / 10).into());
    }
    json!({
        "id": rid.to_string(),
        "resource": link,
        "offerResourceId": owner_rid,
        "offerType": "Invalid",
        "offerVersion": "V2",
        "content": content,
        "_rid": rid.to_string(),
        "_self": format!("offers/{rid}/"),
        "_etag": quoted(&owner.etag()),
        "_ts": owner.create_time.epoch_seconds(),
    })
}

/// The containers and database records that have an offer.
async fn owners(request: &Request<'_>) -> Result<Vec<Arc<Settings>>> {
    let mut all = request.catalog.everything().await?;
    all.retain(|settings| !settings.throughput.is_serverless());
    Ok(all)
}

/// Of the offer in the path. An offer's id is short enough for two to share one, and then `owner_rid` must tell which.
async fn owner(request: &Request<'_>, owner_rid: Option<&str>) -> Result<Arc<Settings>> {
    let (wanted, mut found) = (OfferRid::parse(request.route.database()), owners(request).await?);
    found.retain(|owner| Some(offer_rid(owner)) == wanted);
    if found.len() > 1 {
        found.retain(|owner| Some(&*identify(owner).0) == owner_rid);
    }
    found.pop().ok_or_else(|| Error::new(Reason::ContainerNotFound, "no container or database has this offer"))
}

pub async fn list(request: &Request<'_>) -> Result<Reply> {
    let offers = owners(request).await?.into_iter().map(|owner| (offer_rid(&owner).to_string(), owner)).collect();
    listing::list(request, String::new(), "Offers", offers, |owner| resource(owner)).await
}

pub async fn read(request: &Request<'_>) -> Result<Reply> {
    Ok(Reply::resource(StatusCode::OK, &resource(&*owner(request, None).await?)))
}

pub async fn replace(request: &Request<'_>) -> Result<Reply> {
    if request.body.len() > OFFER_BYTES {
        return Err(Error::new(Reason::RequestTooLarge, "an offer must be at most 16 KiB"));
    }
    let Body { content, offer_resource_id } = request.json("an offer").await?;
    let owner = owner(request, offer_resource_id.as_str()).await?;
    owner.check_etag(request.if_match().as_deref())?;
    let (rate, maximum) = (
        owner.throughput.per_second(),
        content.offer_autopilot_settings.as_ref().map(|autoscale| autoscale.max_throughput),
    );
    if maximum == Some(rate) && content.offer_throughput.is_some_and(|level| level != rate / 10) {
        return Err(invalid("an offer with autoscale has no fixed throughput; change its maxThroughput"));
    }
    let (options, call) = (content.options(Definition::stored(&owner)), request.call.clone());
    if options.request_units_per_second.is_none_or(|rate| rate == 0) {
        return Err(invalid("an offer's content needs an offerThroughput or offerAutopilotSettings"));
    }
    // The definition is written back with it, so it must still be the one that was read.
    let (name, etag) = (&owner.name.container, Some(owner.etag()));
    let owner = match name.is_database_record() {
        true => call.database_admin(name.split_database().0)?.update(options, etag).await?,
        false => call.admin(name)?.update(options, etag).await?,
    };
    Ok(Reply::resource(StatusCode::OK, &resource(&owner)))
}
