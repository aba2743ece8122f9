//! `ExpirationService`.

use futures_util::{Stream, StreamExt};

use super::convert::{self, non_empty, read_duration, read_partition_key};
use crate::{
    model::{AckId, Result},
    proto::*,
    service::{self, Call, PullOptions},
};

pub async fn watch_expirations(
    call: Call,
    request: WatchExpirationsRequest,
) -> Result<impl Stream<Item = Result<WatchExpirationsResponse>>> {
    let (subscriber, partition) = (call.subscriber(&request.container)?, read_partition_key(request.partition_key)?);
    let replies =
        subscriber.watch(request.from_oldest, non_empty(request.cursor), partition, request.id_prefix).await?;
    Ok(replies.map(|reply| {
        let (expirations, cursor) = reply?;
        let expirations = expirations.into_iter().map(convert::expiration).collect::<Result<_>>()?;
        Ok(WatchExpirationsResponse { expirations, cursor: cursor.to_string() })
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
    let (stale, charge) = subscriber.modify_leases(&request.subscription, &request.ack_ids, lease).await?;
    Ok(ModifyLeasesResponse {
        stale_ack_ids: stale.iter().map(AckId::to_string).collect(),
        request_charge: charge.rounded(),
    })
}
