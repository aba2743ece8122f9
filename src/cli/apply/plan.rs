//! Compares what is wanted with what the server has. It changes nothing.

use std::collections::HashSet;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use tonic::Code;

use super::{
    fields::{self, Change},
    file::place,
    rehearsal::{Made, Wanted},
    step::{CONTAINERS_AT_ONCE, Request, Step},
};
use crate::{
    cli::{
        connection::{Connection, call},
        exit::Exit,
        output::counted,
    },
    proto::*,
};

/// The steps, in the order in which they must be taken.
pub async fn plan(connection: &Connection, wanted: &[Wanted], prune: bool) -> Result<Vec<Step>> {
    let planned = stream::iter(wanted).map(|wanted| container(connection, wanted));
    let mut steps = planned.buffered(CONTAINERS_AT_ONCE).try_concat().await?;
    if prune {
        steps.extend(unnamed(connection, wanted).await?);
    }
    Ok(steps)
}

async fn container(connection: &Connection, wanted: &Wanted) -> Result<Vec<Step>> {
    let Made { request, result } = &wanted.container;
    match call!(connection.admin.get_container(GetContainerRequest { container: result.name.clone() })) {
        Ok(found) => existing(connection, &found.container.unwrap_or_default(), wanted).await,
        Err(status) if status.code() == Code::NotFound => {
            let changes = fields::changes("Container", &Container::default(), result)?;
            let request = CreateContainerRequest { container: result.name.clone(), ..request.clone() };
            let creation = Step { request: Request::CreateContainer(request), changes, loss: None };
            Ok([creation].into_iter().chain(subscriptions(&[], wanted)?).chain(indexes(&[], wanted)?).collect())
        }
        Err(status) => Err(status.into()),
    }
}

async fn existing(connection: &Connection, live: &Container, wanted: &Wanted) -> Result<Vec<Step>> {
    let (result, container) = (&wanted.container.result, || live.name.clone());
    let (changes, others) = fields::updatable("Container", fields::changes("Container", live, result)?)?;
    let (ttl, fixed): (Vec<_>, Vec<_>) = others.into_iter().partition(|change| change.field == "default_time_to_live");
    check_fixed(&fixed, &place(&live.name, None))?;

    let found = call!(connection.admin.list_subscriptions(ListSubscriptionsRequest { container: container() }))?;
    let mut steps = subscriptions(&found.subscriptions, wanted)?;
    if !changes.is_empty() {
        // With the etag, what was judged to lose nothing is what is changed.
        let request = UpdateContainerRequest { container: container(), etag: live.etag.clone(), ..Default::default() };
        let request = Request::UpdateContainer(fields::update("Container", request, result, &changes)?);
        // A filter that reads items cannot go with key-only events, so whichever of them goes away goes first.
        let position = if result.key_only_events() { steps.len() } else { 0 };
        steps.insert(position, Step { request, changes, loss: container_loss(live, result) });
    }
    // After the subscriptions, so that a new one hears of what this expires.
    if !ttl.is_empty() {
        steps.push(Step {
            request: Request::SetTtl { container: container(), seconds: result.default_time_to_live },
            changes: ttl,
            loss: ttl_loss(connection, live, result).await?,
        });
    }
    let found = call!(connection.admin.list_indexes(ListIndexesRequest { container: container() }))?;
    steps.extend(indexes(&found.indexes, wanted)?);
    Ok(steps)
}

fn check_fixed(fixed: &[Change], place: &str) -> Result<()> {
    let Some(Change { field, from, to }) = fixed.first() else { return Ok(()) };
    Err(Exit::Refused.because(format!(
        "{place} has {field} {from} and the file means {to}, but that is fixed at creation; correct the file, \
         or delete it yourself. Nothing was changed"
    )))
}

fn length(duration: Option<prost_types::Duration>) -> (i64, i32) {
    duration.map_or((i64::MAX, 0), |duration| (duration.seconds, duration.nanos))
}

fn container_loss(live: &Container, wanted: &Container) -> Option<String> {
    let losses = [
        (
            length(wanted.event_retention) < length(live.event_retention),
            "discards what is older than the new retention",
        ),
        (wanted.change_feed < live.change_feed, "discards what the change feed no longer keeps"),
        (wanted.key_only_events() && !live.key_only_events(), "discards the JSON of each item that expires"),
    ];
    join(losses)
}

fn join<const N: usize>(losses: [(bool, &str); N]) -> Option<String> {
    let found: Vec<_> = losses.into_iter().filter_map(|(applies, loss)| applies.then_some(loss)).collect();
    (!found.is_empty()).then(|| found.join(", and "))
}

/// A file is often applied with no one watching, so a TTL that would expire items a moment later counts too.
async fn ttl_loss(connection: &Connection, live: &Container, wanted: &Container) -> Result<Option<String>> {
    let (Some(seconds), container) = (wanted.default_time_to_live, wanted.name.clone()) else { return Ok(None) };
    // As unsigned, -1 is the longest. Turning TTL on starts the items' own.
    if live.default_time_to_live.is_some_and(|before| before.cast_unsigned() <= seconds.cast_unsigned()) {
        return Ok(None);
    }
    let request = SetDefaultTimeToLiveRequest {
        container: container.clone(),
        seconds,
        validate_only: true,
        ..Default::default()
    };
    let expiring = call!(connection.admin.set_default_time_to_live(request))?.expiring_item_count();
    Ok(match (expiring, stats(connection, container).await?.live_item_count()) {
        (0, 0) => None,
        (0, count) => Some(format!("can shorten the lives of {}", counted(count, "live item"))),
        (count, _) => Some(format!("expires {} at once", counted(count, "live item"))),
    })
}

async fn stats(connection: &Connection, container: String) -> Result<GetContainerStatsResponse> {
    let request = GetContainerStatsRequest { container };
    Ok(call!(connection.admin.get_container_stats(request))?)
}

/// Deletions come first, here and for indexes, to make room within the limit on their number.
fn subscriptions(live: &[Subscription], wanted: &Wanted) -> Result<Vec<Step>> {
    let (mut steps, container) = (Vec::new(), || wanted.container.result.name.clone());
    for live in live.iter().filter(|live| wanted.subscriptions.iter().all(|made| made.result.name != live.name)) {
        let request =
            DeleteSubscriptionRequest { container: container(), subscription: live.name.clone(), force: true };
        let (backlog, dead_letters) = (live.backlog_count(), counted(live.dead_letter_count(), "dead letter"));
        let loss = format!("deletes it, with a backlog of {backlog} and {dead_letters}");
        steps.push(Step::deletion(Request::DeleteSubscription(request), loss));
    }
    for Made { request, result } in &wanted.subscriptions {
        let Some(live) = live.iter().find(|live| live.name == result.name) else {
            let changes = fields::changes("Subscription", &Subscription::default(), result)?;
            let request = CreateSubscriptionRequest { container: container(), ..request.clone() };
            steps.push(Step { request: Request::CreateSubscription(request), changes, loss: None });
            continue;
        };
        let (changes, fixed) = fields::updatable("Subscription", fields::changes("Subscription", live, result)?)?;
        check_fixed(&fixed, &place(&container(), Some(("subscription", &live.name))))?;
        if changes.is_empty() {
            continue;
        }
        let update = UpdateSubscriptionRequest {
            container: container(),
            subscription: live.name.clone(),
            // The server never shows a secret, so it cannot be compared. It goes with a new endpoint.
            push_secret: Some(request.push_secret.clone())
                .filter(|secret| !secret.is_empty() && live.push_endpoint != result.push_endpoint),
            ..Default::default()
        };
        let loss = join([
            (
                length(result.max_backlog_age) < length(live.max_backlog_age),
                "drops the unacknowledged expirations that are older than the new max_backlog_age",
            ),
            (
                result.filter != live.filter && !result.filter.is_empty(),
                "passes over what the new filter does not match",
            ),
            (
                result.push_endpoint.is_empty() && !live.push_endpoint.is_empty(),
                "removes its webhook, and forgets the secret",
            ),
        ]);
        let request = Request::UpdateSubscription(fields::update("Subscription", update, result, &changes)?);
        steps.push(Step { request, changes, loss });
    }
    Ok(steps)
}

/// An index cannot be updated, so one that differs or has failed is deleted and created again.
fn indexes(live: &[Index], wanted: &Wanted) -> Result<Vec<Step>> {
    let (mut steps, mut kept, container) = (Vec::new(), Vec::new(), || wanted.container.result.name.clone());
    for live in live {
        let loss = match wanted.indexes.iter().find(|made| made.result.name == live.name) {
            None if live.unique => "deletes it, and its values need no longer be unique",
            None => "deletes it",
            Some(_) if live.state() == IndexState::Failed => "it has failed, and is deleted to be built again",
            Some(made) if !fields::changes("Index", live, &made.result)?.is_empty() => {
                "it is deleted to be built again, and serves and enforces nothing meanwhile"
            }
            Some(_) => {
                kept.push(&live.name);
                continue;
            }
        };
        let request = DeleteIndexRequest { container: container(), index: live.name.clone() };
        steps.push(Step::deletion(Request::DeleteIndex(request), loss.to_owned()));
    }
    for Made { request, result } in wanted.indexes.iter().filter(|made| !kept.contains(&&made.result.name)) {
        let changes = fields::changes("Index", &Index::default(), result)?;
        let request = CreateIndexRequest { container: container(), ..request.clone() };
        steps.push(Step { request: Request::CreateIndex(request), changes, loss: None });
    }
    Ok(steps)
}

async fn unnamed(connection: &Connection, wanted: &[Wanted]) -> Result<Vec<Step>> {
    let named: HashSet<_> = wanted.iter().map(|wanted| &wanted.container.result.name).collect();
    let (mut steps, mut request) = (Vec::new(), ListContainersRequest { page_size: 1000, ..Default::default() });
    loop {
        let page = call!(connection.admin.list_containers(request))?;
        for Container { name: container, etag, .. } in
            page.containers.into_iter().filter(|live| !named.contains(&live.name))
        {
            let items = counted(stats(connection, container.clone()).await?.live_item_count(), "live item");
            let loss = format!("deletes it, with {items}, and any expirations, backlogs and dead letters");
            let request = DeleteContainerRequest { container, etag, force: true };
            steps.push(Step::deletion(Request::DeleteContainer(request), loss));
        }
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            return Ok(steps);
        }
    }
}
