//! `AdminService`'s methods for subscriptions.

use super::convert::{self, count, non_empty, read_duration, read_time};
use crate::{
    model::Result,
    proto::*,
    service::{Call, StartOptions, SubscriptionRequest, SubscriptionStats},
};

pub async fn create(call: Call, request: CreateSubscriptionRequest) -> Result<CreateSubscriptionResponse> {
    let admin = call.admin(&request.container)?;
    let start = StartOptions {
        from_oldest: request.from_oldest,
        cursor: None,
        time: read_time("start_time", request.start_time)?,
    };
    let options = SubscriptionRequest {
        max_backlog_age: read_duration(request.max_backlog_age),
        max_attempts: request.max_attempts,
        filter: Some(request.filter),
        push_endpoint: Some(request.push_endpoint),
        push_secret: Some(request.push_secret),
    };
    let created = admin.subscribe(&request.subscription, start, options).await?;
    Ok(CreateSubscriptionResponse { subscription: Some(subscription(&request.container, created)) })
}

pub async fn get(call: Call, request: GetSubscriptionRequest) -> Result<GetSubscriptionResponse> {
    let found = call.monitor(&request.container)?.subscription(&request.subscription).await?;
    Ok(GetSubscriptionResponse { subscription: Some(subscription(&request.container, found)) })
}

pub async fn list(call: Call, request: ListSubscriptionsRequest) -> Result<ListSubscriptionsResponse> {
    let found = call.monitor(&request.container)?.subscriptions().await?;
    Ok(ListSubscriptionsResponse {
        subscriptions: found.into_iter().map(|each| subscription(&request.container, each)).collect(),
    })
}

pub async fn update(call: Call, request: UpdateSubscriptionRequest) -> Result<UpdateSubscriptionResponse> {
    let options = SubscriptionRequest {
        max_backlog_age: read_duration(request.max_backlog_age),
        max_attempts: request.max_attempts,
        filter: request.filter,
        push_endpoint: request.push_endpoint,
        push_secret: request.push_secret,
    };
    let updated = call.admin(&request.container)?.update_subscription(&request.subscription, options).await?;
    Ok(UpdateSubscriptionResponse { subscription: Some(subscription(&request.container, updated)) })
}

pub async fn seek(call: Call, request: SeekSubscriptionRequest) -> Result<SeekSubscriptionResponse> {
    let admin = call.admin(&request.container)?;
    let start =
        StartOptions { from_oldest: false, cursor: non_empty(request.cursor), time: read_time("time", request.time)? };
    let moved = admin.seek(&request.subscription, start, request.force).await?;
    Ok(SeekSubscriptionResponse { subscription: Some(subscription(&request.container, moved)) })
}

pub async fn redrive(call: Call, request: RedriveDeadLettersRequest) -> Result<RedriveDeadLettersResponse> {
    let RedriveDeadLettersRequest { container, subscription: name, sequences, shard, drop, force } = request;
    let admin = call.admin(&container)?;
    let count = admin.redrive(&name, shard, sequences, drop, force).await?.cast_signed();
    Ok(RedriveDeadLettersResponse {
        count,
        subscription: Some(subscription(&container, admin.subscription(&name).await?)),
    })
}

pub async fn delete(call: Call, request: DeleteSubscriptionRequest) -> Result<DeleteSubscriptionResponse> {
    call.admin(&request.container)?.unsubscribe(&request.subscription, request.force).await?;
    Ok(DeleteSubscriptionResponse {})
}

fn subscription(container: &str, stats: SubscriptionStats) -> Subscription {
    let options = &stats.options;
    Subscription {
        name: stats.name.to_string(),
        container: container.to_owned(),
        max_backlog_age: options.max_backlog_age.map(convert::duration),
        max_attempts: options.max_attempts.map(u32::cast_signed),
        filter: options.filter.as_ref().map(|filter| filter.text.clone()).unwrap_or_default(),
        push_endpoint: options.push.as_ref().map(|push| push.endpoint.clone()).unwrap_or_default(),
        backlog_count: count(stats.backlog_count),
        delivered_count: count(stats.delivered_count),
        oldest_event_age: stats.oldest_event_age.map(convert::duration),
        dropped_count: count(stats.dropped_count),
        dead_letter_count: count(stats.dead_letter_count),
        create_time: Some(convert::timestamp(stats.create_time)),
    }
}
