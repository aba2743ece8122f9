//! Reading and writing one item.

use http::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    names::{Container, Names},
    reply::{Reply, quoted},
    request::{Bounded, Request, bare_etag, invalid, parse, required_etag},
};
use crate::{
    model::{Address, Error, Item, Outcome, PartitionKey, Reason, Result, WriteOptions, json, patch::PatchOperation},
    service::{Addressed, Write, WriteRequest},
};

/// The service refuses more than 10, and says so.
const MOST_PATCH_OPERATIONS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Verb {
    Create,
    Upsert,
    Read,
    Replace,
    Patch,
    Delete,
}

/// An operation on an item, from a request of its own or from a batch.
pub struct Operation<'a> {
    pub verb: Verb,
    pub id: Option<String>,
    pub partition: Option<PartitionKey>,
    pub body: &'a str,
    pub if_match: Option<&'a str>,
    pub if_none_match: Option<&'a str>,
}

#[derive(Deserialize)]
struct PatchBody<'a> {
    #[serde(borrow)]
    operations: Bounded<PatchStep<'a>, MOST_PATCH_OPERATIONS>,
    condition: Option<String>,
}

#[derive(Deserialize)]
struct PatchStep<'a> {
    op: String,
    path: String,
    /// SDKs leave out a null.
    #[serde(borrow)]
    value: Option<&'a RawValue>,
    from: Option<String>,
}

impl Operation<'_> {
    pub fn request(self, container: &Container) -> Result<WriteRequest> {
        let Self { verb, id, partition, body, if_match, if_none_match } = self;
        let address = || Address::new(id.as_deref().unwrap_or_default(), partition.as_ref());
        let (mut condition, mut parameters) = (String::new(), Vec::new());
        let write = match verb {
            Verb::Create => Write::Create(body.to_owned()),
            Verb::Upsert => Write::Upsert(body.to_owned()),
            Verb::Replace => Write::Replace(body.to_owned()),
            Verb::Read => Write::Get(address()?),
            Verb::Delete => Write::Delete(address()?),
            Verb::Patch => {
                let operations;
                (operations, condition) = read_patch(body)?;
                Write::Patch(address()?, operations)
            }
        };
        if let Some(etag) = if_none_match.filter(|_| !matches!(verb, Verb::Create | Verb::Read)) {
            if !condition.is_empty() {
                return Err(invalid("a patch takes a condition or if-none-match, not both"));
            }
            condition = "@etag != '\"*\"' AND c._etag != @etag".to_owned();
            parameters.push(("@etag".to_owned(), json::quote(&quoted(bare_etag(etag)))));
        }
        let etag = if_match.filter(|_| verb != Verb::Create).and_then(required_etag);
        let id = id.filter(|_| verb == Verb::Replace);
        let addressed = Some(Addressed { rid: container.rid, partition, id });
        Ok(WriteRequest {
            write,
            condition,
            parameters,
            options: WriteOptions { etag, ..Default::default() },
            addressed,
        })
    }
}

/// The operations and the condition. The JavaScript SDK may send the bare array.
fn read_patch(body: &str) -> Result<(Vec<PatchOperation>, String)> {
    let PatchBody { operations: Bounded(steps), condition } = match body.trim_start().starts_with('[') {
        true => PatchBody { operations: parse(body, "a patch")?, condition: None },
        false => parse(body, "a patch")?,
    };
    let read = |PatchStep { op, path, value, from }| {
        let json = value.map_or("null", RawValue::get).to_owned();
        Ok(match (&*op.to_ascii_lowercase(), from) {
            ("add", _) => PatchOperation::Add { path, json },
            ("set", _) => PatchOperation::Set { path, json },
            ("replace", _) => PatchOperation::Replace { path, json },
            ("incr", _) => PatchOperation::Increment { path, json },
            ("remove", _) => PatchOperation::Remove { path },
            ("move", Some(from)) => PatchOperation::Move { from, path },
            _ => {
                let message = "a patch's op must be add, set, replace, remove, incr, or move with a from";
                return Err(Error::new(Reason::InvalidPatch, message));
            }
        })
    };
    Ok((steps.into_iter().map(read).collect::<Result<_>>()?, condition.unwrap_or_default()))
}

pub fn status(outcome: &Outcome) -> StatusCode {
    match outcome {
        Outcome { item: None, .. } => StatusCode::NO_CONTENT,
        Outcome { is_new: true, .. } => StatusCode::CREATED,
        _ => StatusCode::OK,
    }
}

/// Whether a client's etag stands for this version.
pub fn is_known(etag: Option<&str>, item: &Item) -> bool {
    etag.is_some_and(|etag| ["*", &String::from(item.etag)].contains(&bare_etag(etag)))
}

fn item_reply(status: StatusCode, item: &Item, has_body: bool, container: &Container, names: &Names) -> Result<Reply> {
    names.remember(container, &item.header.key);
    let body = if has_body { item.resource(container.rid)? } else { String::new() };
    Ok(Reply::new(status, body).with("etag", quoted(&String::from(item.etag))))
}

pub async fn read(request: &Request<'_>, names: &Names) -> Result<Reply> {
    let (container, partition) = (names.container(request).await?, request.partition_key()?);
    let id = names.item_id(request, &container, partition.as_ref()).await?;
    let reader = request.call.clone().reader(&container.name)?;
    let (item, charge) = reader.get(&Address::new(&id, partition.as_ref())?).await?;
    let is_known = is_known(request.header("if-none-match"), &item);
    let status = if is_known { StatusCode::NOT_MODIFIED } else { StatusCode::OK };
    let reply = item_reply(status, &item, !is_known, &container, names)?;
    Ok(container.with_session(reply.charged(charge), item.header.revision))
}

pub async fn write(request: &Request<'_>, names: &Names, verb: Verb) -> Result<Reply> {
    let (container, partition) = (names.container(request).await?, request.partition_key()?);
    let id = match verb {
        Verb::Create | Verb::Upsert => None,
        _ => Some(names.item_id(request, &container, partition.as_ref()).await?),
    };
    let writer = request.call.clone().writer(&container.name)?;
    let (body, if_match, if_none_match) =
        (request.text()?, request.header("if-match"), request.header("if-none-match"));
    let outcome =
        writer.write(Operation { verb, id, partition, body, if_match, if_none_match }.request(&container)?).await?;
    let reply = match &outcome.item {
        Some(item) => item_reply(status(&outcome), item, request.wants_body(), &container, names)?,
        None => Reply::new(status(&outcome), ""),
    };
    Ok(container.with_session(reply.charged(outcome.charge), outcome.last_revision))
}

pub async fn delete_partition(request: &Request<'_>, names: &Names) -> Result<Reply> {
    let writer = request.call.clone().writer(&names.container(request).await?.name)?;
    let needed = || Error::new(Reason::MissingPartitionKey, "the request needs a partition key");
    let partition = request.partition_key()?.ok_or_else(needed)?;
    // Over gRPC a prefix would do. Cosmos DB refuses one, so its clients do not expect to delete so much.
    names.check_whole_key(request, &partition).await?;
    let (_, charge) = writer.delete_items(&partition).await?;
    Ok(Reply::new(StatusCode::OK, "").charged(charge))
}
