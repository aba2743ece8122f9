//! `ExpirationService`.

use futures_util::{Stream, StreamExt};

use super::{
    convert::{self, non_empty, read_duration, read_partition_key, read_time},
    wire::Framed,
};
use crate::{
    model::{AckId, Result},
    proto::*,
    service::{self, Call, LeaseChange, PageRequest, Peeked, PullOptions, StartOptions, WatchOptions},
};

pub async fn watch_expirations(
    call: Call,
    request: WatchExpirationsRequest,
) -> Result<impl Stream<Item = Result<Framed>>> {
    let (subscriber, partition) = (call.subscriber(&request.container)?, read_partition_key(request.partition_key)?);
    let time = read_time("start_time", request.start_time)?;
    let start = StartOptions { from_oldest: request.from_oldest, cursor: non_empty(request.cursor), time };
    let options = WatchOptions { start, partition, id_prefix: request.id_prefix, filter: non_empty(request.filter) };
    let replies = subscriber.watch(options).await?;
    Ok(replies.map(|reply| {
        let (expirations, cursor) = reply?;
        let last = WatchExpirationsResponse { cursor: cursor.to_string(), ..Default::default() };
        // Each expiration has a cursor of about the same length.
        let bytes = expirations.iter().map(|each| each.item.reply_bytes() + last.cursor.len()).sum();
        let parts = expirations.into_iter().map(|expiration| {
            Ok(WatchExpirationsResponse { expirations: vec![convert::expiration(expiration)?], ..Default::default() })
        });
        Framed::of_parts(bytes, parts.chain([Ok(last)]))
    }))
}

pub async fn pull_expirations(call: Call, request: PullExpirationsRequest) -> Result<PullExpirationsResponse> {
    let options = PullOptions {
        max_count: request.max_count,
        lease: read_duration(request.lease),
        wait: read_duration(request.wait),
    };
    let pulled = call.subscriber(&request.container)?.pull(&request.subscription, options).await?;
    let delivery = |service::Delivery { expiration, ack_id }| {
        let attempt = ack_id.attempt.try_into().unwrap_or(i32::MAX);
        Ok(Delivery { expiration: Some(convert::expiration(expiration)?), ack_id: ack_id.to_string(), attempt })
    };
    Ok(PullExpirationsResponse {
        deliveries: pulled.deliveries.into_iter().map(delivery).collect::<Result<_>>()?,
        request_charge: pulled.charge.rounded(),
        dropped_count: pulled.dropped_count.cast_signed(),
    })
}

pub async fn acknowledge_expirations(
    call: Call,
    request: AcknowledgeExpirationsRequest,
) -> Result<AcknowledgeExpirationsResponse> {
    let charge = call.subscriber(&request.container)?.acknowledge(&request.subscription, &request.ack_ids).await?;
    Ok(AcknowledgeExpirationsResponse { request_charge: charge.rounded() })
}

pub async fn modify_leases(call: Call, request: ModifyLeasesRequest) -> Result<ModifyLeasesResponse> {
    let (subscriber, lease) = (call.subscriber(&request.container)?, read_duration(request.lease));
    let change = LeaseChange { lease, reason: non_empty(request.reason), dead_letter: request.dead_letter };
    let (stale, charge) = subscriber.modify_leases(&request.subscription, &request.ack_ids, change).await?;
    Ok(ModifyLeasesResponse {
        stale_ack_ids: stale.iter().map(AckId::to_string).collect(),
        request_charge: charge.rounded(),
    })
}

pub async fn peek_expirations(call: Call, request: PeekExpirationsRequest) -> Result<PeekExpirationsResponse> {
    let (subscriber, page) =
        (call.subscriber(&request.container)?, PageRequest { size: request.page_size, token: request.page_token });
    let (found, next_page_token) = subscriber.peek(&request.subscription, request.dead_letters, page).await?;
    let held = |Peeked { expiration, lease }| {
        let lease = lease.filter(|lease| lease.attempt > 0);
        let time = lease.as_ref().map(|lease| convert::timestamp(lease.return_time));
        Ok(HeldExpiration {
            expiration: Some(convert::expiration(expiration)?),
            attempt_count: lease.as_ref().map_or(0, |lease| lease.attempt.try_into().unwrap_or(i32::MAX)),
            reason: lease.and_then(|lease| lease.reason).as_deref().unwrap_or_default().to_owned(),
            return_time: time.filter(|_| !request.dead_letters),
            dead_letter_time: time.filter(|_| request.dead_letters),
        })
    };
    Ok(PeekExpirationsResponse { expirations: found.into_iter().map(held).collect::<Result<_>>()?, next_page_token })
}
