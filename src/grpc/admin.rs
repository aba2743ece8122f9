//! `AdminService`'s methods for containers and backups, and `TestClockService`.

use futures_util::{Stream, TryStreamExt};

use super::convert::{self, container, count, non_empty, read_change_feed, read_duration};
use crate::{
    model::{Error, Reason, Result, Schema, Ttl},
    proto::*,
    service::{Call, ContainerOptions, PageRequest, TtlChange},
};

pub async fn create_container(call: Call, request: CreateContainerRequest) -> Result<CreateContainerResponse> {
    let (admin, default_ttl) =
        (call.admin(&request.container)?, request.default_time_to_live.map(Ttl::new).transpose()?);
    let options = ContainerOptions {
        definition: None,
        request_units_per_second: Some(request.request_units_per_second),
        key_only_events: Some(request.key_only_events),
        event_retention: read_duration(request.event_retention),
        change_feed: read_change_feed(request.change_feed)?,
    };
    let key_paths = match (non_empty(request.partition_key_path), request.partition_key_paths) {
        (None, paths) => paths,
        (Some(path), paths) if paths.is_empty() || paths == [&*path] => vec![path],
        _ => {
            return Err(Error::new(
                Reason::InvalidPartitionKeyPath,
                "set either partition_key_path or partition_key_paths, not both",
            ));
        }
    };
    let schema = Schema::new(&key_paths, non_empty(request.expire_at_path).as_deref(), request.shard_count)?;
    let settings = admin.create(schema, default_ttl, options, Vec::new()).await?;
    Ok(CreateContainerResponse { container: Some(container(&settings)) })
}

pub async fn get_container(call: Call, request: GetContainerRequest) -> Result<GetContainerResponse> {
    let settings = call.monitor(&request.container)?.settings().await?;
    Ok(GetContainerResponse { container: Some(container(&settings)) })
}

pub async fn list_containers(call: Call, request: ListContainersRequest) -> Result<ListContainersResponse> {
    let (found, next_page_token) =
        call.list_containers(PageRequest { size: request.page_size, token: request.page_token }).await?;
    Ok(ListContainersResponse {
        containers: found.iter().map(|settings| container(settings)).collect(),
        next_page_token,
    })
}

pub async fn update_container(call: Call, request: UpdateContainerRequest) -> Result<UpdateContainerResponse> {
    let options = ContainerOptions {
        definition: None,
        request_units_per_second: request.request_units_per_second,
        key_only_events: request.key_only_events,
        event_retention: read_duration(request.event_retention),
        change_feed: read_change_feed(request.change_feed)?,
    };
    let settings = call.admin(&request.container)?.update(options, non_empty(request.etag)).await?;
    Ok(UpdateContainerResponse { container: Some(container(&settings)) })
}

pub async fn delete_container(call: Call, request: DeleteContainerRequest) -> Result<DeleteContainerResponse> {
    call.admin(&request.container)?.delete(request.force, non_empty(request.etag)).await?;
    Ok(DeleteContainerResponse {})
}

pub async fn set_default_time_to_live(
    call: Call,
    request: SetDefaultTimeToLiveRequest,
) -> Result<SetDefaultTimeToLiveResponse> {
    let SetDefaultTimeToLiveRequest { container: name, seconds, force, etag, validate_only } = request;
    let admin = call.admin(&name)?;
    let change = TtlChange { default: Some(Ttl::new(seconds)?), force, etag: non_empty(etag), validate_only };
    let (settings, expiring) = admin.change_ttl(change).await?;
    Ok(SetDefaultTimeToLiveResponse {
        container: Some(container(&settings)),
        expiring_item_count: expiring.and_then(count),
    })
}

pub async fn reset_default_time_to_live(
    call: Call,
    request: ResetDefaultTimeToLiveRequest,
) -> Result<ResetDefaultTimeToLiveResponse> {
    let ResetDefaultTimeToLiveRequest { container: name, force, etag, validate_only } = request;
    let change = TtlChange { default: Some(Ttl::NEVER), force, etag: non_empty(etag), validate_only };
    let (settings, expiring) = call.admin(&name)?.change_ttl(change).await?;
    Ok(ResetDefaultTimeToLiveResponse {
        container: Some(container(&settings)),
        expiring_item_count: expiring.and_then(count),
    })
}

pub async fn remove_default_time_to_live(
    call: Call,
    request: RemoveDefaultTimeToLiveRequest,
) -> Result<RemoveDefaultTimeToLiveResponse> {
    let change = TtlChange { default: None, force: false, etag: non_empty(request.etag), validate_only: false };
    let (settings, _) = call.admin(&request.container)?.change_ttl(change).await?;
    Ok(RemoveDefaultTimeToLiveResponse { container: Some(container(&settings)) })
}

pub async fn get_container_stats(call: Call, request: GetContainerStatsRequest) -> Result<GetContainerStatsResponse> {
    let stats = call.monitor(&request.container)?.stats().await?;
    Ok(GetContainerStatsResponse {
        container: Some(container(&stats.settings)),
        live_item_count: count(stats.live_item_count),
        pending_purge_count: count(stats.pending_purge_count),
        item_bytes: count(stats.item_bytes),
        purge_lag: Some(convert::duration(stats.purge_lag)),
        user_request_units: Some(stats.spent_by_users.rounded()),
        purge_request_units: Some(stats.spent_by_purge.rounded()),
        expiration_count: count(stats.expiration_count),
        retained_expiration_count: count(stats.retained_expiration_count),
        read_time: Some(convert::timestamp(stats.time)),
    })
}

pub async fn forecast_expirations(
    call: Call,
    request: ForecastExpirationsRequest,
) -> Result<ForecastExpirationsResponse> {
    let (monitor, proposed) =
        (call.monitor(&request.container)?, request.default_time_to_live.map(Ttl::new).transpose()?);
    let forecast = monitor.forecast(proposed, read_duration(request.horizon), request.bucket_count).await?;
    Ok(ForecastExpirationsResponse {
        start_time: Some(convert::timestamp(forecast.start)),
        bucket_width: Some(convert::duration(forecast.width)),
        bucket_counts: forecast.counts.into_iter().map(u64::cast_signed).collect(),
        immediate_count: count(forecast.immediate_count),
        truncate_time: forecast.truncated.map(convert::timestamp),
    })
}

pub async fn backup(call: Call, request: BackupRequest) -> Result<impl Stream<Item = Result<BackupResponse>>> {
    Ok(call.backup(non_empty(request.container)).await?.map_ok(|piece| BackupResponse {
        data: piece.data.into(),
        record_count: piece.record_count.cast_signed(),
        total_record_count: piece.total_record_count.cast_signed(),
    }))
}

pub async fn advance_time(call: Call, request: AdvanceTimeRequest) -> Result<AdvanceTimeResponse> {
    Ok(AdvanceTimeResponse { time: Some(convert::timestamp(call.advance_time(read_duration(request.duration))?)) })
}
