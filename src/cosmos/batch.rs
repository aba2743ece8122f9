//! Several operations in one request: a transactional batch, or bulk operations that each stand alone.

use std::{collections::HashSet, fmt::Write};

use futures_util::future::join_all;
use http::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    items::{self, Operation, Verb},
    names::{Container, Names},
    reply::{self, Reply, quoted},
    request::{Bounded, Request, partition_key},
};
use crate::{
    model::{Address, Error, Outcome, PartitionKey, Reason, RequestUnits, Result, json, limits},
    service::{WriteRequest, Writer},
};

/// How many bulk operations that return a stored item run at once. Each may bring 2 MiB.
const READS_AT_ONCE: usize = 8;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    operation_type: Verb,
    id: Option<String>,
    /// The JSON of an array, as text.
    partition_key: Option<String>,
    resource_body: Option<Box<RawValue>>,
    if_match: Option<String>,
    if_none_match: Option<String>,
}

/// `None` if it was not run, or was undone, because another failed.
type Verdict = Option<Result<Outcome>>;

impl Entry {
    fn request(&self, container: &Container, common: Option<&PartitionKey>) -> Result<WriteRequest> {
        let operation = Operation {
            verb: self.operation_type,
            id: self.id.clone(),
            partition: self.partition(common)?,
            body: self.resource_body.as_deref().map_or("", RawValue::get),
            if_match: self.if_match.as_deref().filter(|etag| !etag.is_empty()),
            if_none_match: self.if_none_match.as_deref().filter(|etag| !etag.is_empty()),
        };
        operation.request(container)
    }

    fn partition(&self, common: Option<&PartitionKey>) -> Result<Option<PartitionKey>> {
        Ok(self.partition_key.as_deref().map(partition_key).transpose()?.or(common.cloned()))
    }

    fn item_id(&self) -> Option<String> {
        #[derive(Deserialize)]
        struct Body {
            id: String,
        }
        match self.operation_type {
            Verb::Create | Verb::Upsert | Verb::Replace if let Some(body) = &self.resource_body => {
                serde_json::from_str(body.get()).ok().map(|Body { id }| id)
            }
            _ => self.id.clone(),
        }
    }
}

pub async fn execute(request: &Request<'_>, names: &Names) -> Result<Reply> {
    let (container, partition) = (names.container(request).await?, request.partition_key()?);
    let writer = request.call.clone().writer(&container.name)?;
    let Bounded::<Entry, { limits::BATCH_OPERATIONS }>(entries) = request.json("a batch").await?;
    let verdicts = match (request.is_set("x-ms-cosmos-batch-atomic"), &partition) {
        (true, None) => return Err(Error::new(Reason::MissingPartitionKey, "a batch needs a partition key")),
        (true, Some(partition)) => atomically(&writer, &container, partition, &entries).await?,
        (false, _) => Bulk { request, writer, container: &container, partition }.run(&entries).await,
    };

    let (mut body, mut charge, mut lsn) = (String::from("["), RequestUnits(0.0), None);
    for (index, (entry, verdict)) in entries.iter().zip(&verdicts).enumerate() {
        body += if index == 0 { "" } else { "," };
        describe(&mut body, entry, verdict, request.wants_body(), &container)?;
        if let Some(Ok(outcome)) = verdict {
            outcome.item.iter().for_each(|item| names.remember(&container, &item.header.key));
            (charge, lsn) = (charge + outcome.charge, lsn.max(Some(outcome.last_revision)));
        }
    }
    let has_failure = verdicts.iter().any(|verdict| !matches!(verdict, Some(Ok(_))));
    let reply = Reply::new(if has_failure { StatusCode::MULTI_STATUS } else { StatusCode::OK }, body + "]");
    let reply = reply.charged(charge).with("x-ms-item-count", entries.len());
    Ok(lsn.into_iter().fold(reply, |reply, lsn| container.with_session(reply, lsn)))
}

async fn atomically(
    writer: &Writer,
    container: &Container,
    partition: &PartitionKey,
    entries: &[Entry],
) -> Result<Vec<Verdict>> {
    match writer.batch(partition, entries.iter().map(|entry| entry.request(container, Some(partition))).collect()).await
    {
        Ok(outcomes) => Ok(outcomes.into_iter().map(|outcome| Some(Ok(outcome))).collect()),
        Err(error) => {
            let culprit =
                error.metadata().iter().find(|(key, _)| *key == "operation").and_then(|(_, index)| index.parse().ok());
            let culprit: usize = culprit.filter(|_| !error.is_fault()).ok_or_else(|| error.clone())?;
            Ok((0..entries.len()).map(|index| (index == culprit).then(|| Err(error.clone()))).collect())
        }
    }
}

struct Bulk<'a> {
    request: &'a Request<'a>,
    writer: Writer,
    container: &'a Container,
    partition: Option<PartitionKey>,
}

impl Bulk<'_> {
    /// Runs them in waves, each of which can share a commit. An item's operations keep their order.
    async fn run(&self, mut entries: &[Entry]) -> Vec<Verdict> {
        let goes_on = self.request.is_set("x-ms-cosmos-batch-continue-on-error");
        let (count, mut verdicts, mut bytes) = (entries.len(), Vec::new(), 0);
        while let Some(wave) =
            entries.split_off(..if goes_on { wave_length(entries) } else { 1 }).filter(|wave| !wave.is_empty())
        {
            if bytes > limits::REPLY_BYTES {
                // SDKs send these again.
                verdicts.resize(count, Some(Err(Error::overloaded("the reply is full"))));
                break;
            }
            let outcomes = join_all(wave.iter().map(|entry| self.one(entry))).await;
            bytes += outcomes
                .iter()
                .flatten()
                .flat_map(|outcome| &outcome.item)
                .map(|item| item.body.0.len())
                .sum::<usize>();
            let has_failed = outcomes.iter().any(Result::is_err);
            verdicts.extend(outcomes.into_iter().map(Some));
            if has_failed && !goes_on {
                break;
            }
        }
        verdicts.resize(count, None);
        verdicts
    }

    async fn one(&self, entry: &Entry) -> Result<Outcome> {
        if entry.operation_type != Verb::Read {
            return self.writer.write(entry.request(self.container, self.partition.as_ref())?).await;
        }
        let address =
            Address::new(entry.id.as_deref().unwrap_or_default(), entry.partition(self.partition.as_ref())?.as_ref())?;
        let (item, charge) = self.request.call.clone().reader(&self.container.name)?.get(&address).await?;
        if entry.if_match.as_deref().is_some_and(|etag| !etag.is_empty() && !items::is_known(Some(etag), &item)) {
            return Err(Error::stale_etag("item"));
        }
        Ok(Outcome { last_revision: item.header.revision, ..Outcome::new(Some(item), charge) })
    }
}

/// How many of the first entries have different ids, and return few enough stored items.
fn wave_length(entries: &[Entry]) -> usize {
    let (mut ids, mut reads) = (HashSet::new(), 0);
    let fits = |entry: &&Entry| {
        reads += usize::from(matches!(entry.operation_type, Verb::Read | Verb::Patch));
        reads <= READS_AT_ONCE && ids.insert(entry.item_id())
    };
    entries.iter().take_while(fits).count()
}

fn describe(out: &mut String, entry: &Entry, verdict: &Verdict, wants_body: bool, container: &Container) -> Result<()> {
    // Writing to a string cannot fail.
    let _ = match verdict {
        None => write!(out, r#"{{"statusCode":424,"requestCharge":0}}"#),
        Some(Err(error)) => {
            let ((status, substatus), message) = (reply::status(error), json::quote(error.message()));
            let (status, delay) = (status.as_u16(), reply::retry_millis(error).unwrap_or_default());
            write!(
                out,
                r#"{{"statusCode":{status},"subStatusCode":{substatus},"requestCharge":0,"retryAfterMilliseconds":{delay},"message":{message}}}"#
            )
        }
        Some(Ok(outcome)) => {
            let (mut members, mut status) = (String::new(), items::status(outcome));
            if let Some(item) = &outcome.item {
                members = format!(r#","eTag":{}"#, json::quote(&quoted(&String::from(item.etag))));
                let is_read = entry.operation_type == Verb::Read;
                if is_read && items::is_known(entry.if_none_match.as_deref(), item) {
                    status = StatusCode::NOT_MODIFIED;
                // A patch shows no body to a caller that may not read.
                } else if (wants_body || is_read) && !item.body.0.is_empty() {
                    members.extend([r#","resourceBody":"#, &item.resource(container.rid)?]);
                }
            }
            let (status, charge) = (status.as_u16(), outcome.charge.rounded());
            write!(out, r#"{{"statusCode":{status},"requestCharge":{charge}{members}}}"#)
        }
    };
    Ok(())
}
