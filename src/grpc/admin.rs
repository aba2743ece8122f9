//! `AdminService` and `TestClockService`. Each change is logged with the name of its token.

use std::{sync::Arc, time::Duration};

use futures_util::stream;
use tonic::{Code, Request, Response, Status, body::Body};
use tower::Service;

use super::{
    Services,
    convert::{self, SETTING_RANGE, count, non_empty, read_duration},
    methods::Method,
    open, open_container,
    paging::{self, Listing},
    streaming::{Recipient, Replies},
};
use crate::{
    access::Caller,
    model::{Error, Name, PartitionKeyPath, Reason, Result, Settings, SettingsUpdate, Throughput, Ttl, limits},
    proto::{
        admin_service_server::{AdminService, AdminServiceServer},
        test_clock_service_server::TestClockService,
        *,
    },
    store::{SubscriptionStats, TtlChange},
};

const DEFAULT_HORIZON: Duration = Duration::from_secs(24 * 60 * 60);
const DEFAULT_BUCKETS: u32 = 48;
const BUCKETS: u32 = 500;
/// The end of the year 9000: with the longest TTL on top, a deadline still fits a protobuf timestamp.
const LATEST_TEST_TIME: Duration = Duration::from_secs(221_876_928_000);

type Reply<T> = Result<Response<T>, Status>;

macro_rules! audit {
    ($caller:expr, $name:expr, $($fields:tt)+) => {
        tracing::info!(target: "lapsedb::audit", token = ?$caller.name(), container = ?&$name, $($fields)+)
    };
}

/// Answers a call on a task of its own. The actor commits a change even if its caller has left, and
/// the log must still show it.
pub(super) async fn call(
    services: Arc<Services>,
    method: &'static Method,
    request: http::Request<Body>,
) -> http::Response<Body> {
    let answer = tokio::spawn(async move {
        let caller = request.extensions().get::<Caller>().cloned();
        let Ok(response) = AdminServiceServer::new(services).call(request).await;
        if Status::from_header_map(response.headers()).is_some_and(|status| status.code() == Code::Unknown) {
            let token = caller.as_ref().map(Caller::name);
            tracing::warn!(target: "lapsedb::audit", ?token, method = method.name, "a change may have been made");
        }
        response
    });
    answer.await.unwrap_or_else(|error| Status::from(Error::uncertain(error)).into_http())
}

impl Services {
    async fn change_ttl(
        &self,
        caller: &Caller,
        name: &Name,
        change: TtlChange,
        validate_only: bool,
    ) -> Result<(Option<Container>, Option<i64>)> {
        if validate_only {
            let (container, expiring) = self.store.preview_default_ttl(name, change.default, change.etag).await?;
            return Ok((Some(convert::container(&container)), count(expiring)));
        }
        let (seconds, force) = (change.default.map(Ttl::seconds), change.force);
        let container = self.store.set_default_ttl(name, change).await?;
        match seconds {
            Some(seconds) => audit!(caller, **name, seconds, force, "default TTL set"),
            None => audit!(caller, **name, "default TTL removed"),
        }
        Ok((Some(convert::container(&container)), None))
    }

    async fn subscriptions(&self, container: &Name, only: Option<Name>) -> Result<Vec<Subscription>> {
        let describe = |SubscriptionStats { subscription, backlog_count, oldest_event_age }| Subscription {
            name: subscription.name.to_string(),
            container: container.to_string(),
            max_backlog_age: subscription.max_backlog_age.map(convert::duration),
            backlog_count: count(backlog_count),
            delivered_count: count(subscription.lease_count),
            oldest_event_age: oldest_event_age.map(convert::duration),
            dropped_count: count(subscription.dropped_count),
            create_time: Some(convert::timestamp(subscription.create_time)),
        };
        Ok(self.store.subscriptions(container, only).await?.into_iter().map(describe).collect())
    }
}

fn read_settings(
    throughput: Option<i32>,
    key_only_events: Option<bool>,
    retention: Option<prost_types::Duration>,
) -> Result<SettingsUpdate> {
    Ok(SettingsUpdate {
        throughput: throughput.map(Throughput::new).transpose()?,
        key_only_events,
        event_retention: read_duration("event_retention", retention, SETTING_RANGE)?,
    })
}

#[tonic::async_trait]
impl AdminService for Arc<Services> {
    type BackupStream = Replies<BackupResponse>;

    async fn create_container(&self, request: Request<CreateContainerRequest>) -> Reply<CreateContainerResponse> {
        let (caller, name, request) = open_container(request, |request| &request.container)?;
        let settings = Settings {
            partition_key_path: PartitionKeyPath::new(&request.partition_key_path)?,
            default_ttl: request.default_time_to_live.map(Ttl::new).transpose()?,
            others: read_settings(
                Some(request.request_units_per_second),
                Some(request.key_only_events),
                request.event_retention,
            )?,
        };
        let container = self.store.create_container(&name, settings).await?;
        audit!(caller, *name, default_ttl = request.default_time_to_live, "container created");
        Ok(Response::new(CreateContainerResponse { container: Some(convert::container(&container)) }))
    }

    async fn get_container(&self, request: Request<GetContainerRequest>) -> Reply<GetContainerResponse> {
        let (_, name, _) = open_container(request, |request| &request.container)?;
        let container = self.store.container(&name).await?;
        Ok(Response::new(GetContainerResponse { container: Some(convert::container(&container)) }))
    }

    async fn list_containers(&self, request: Request<ListContainersRequest>) -> Reply<ListContainersResponse> {
        let (caller, request) = open(request)?;
        let (size, listing) = (paging::size("page_size", request.page_size)?, Listing::new([&b"containers"[..]]));
        let after =
            listing.position(&request.page_token)?.map(|name| Name::new("page_token", &String::from_utf8_lossy(&name)));
        // A token holds a name, so it must be one that the caller may see: the page is cut after the filter.
        let limit = if caller.require_unscoped().is_ok() { size + 1 } else { usize::MAX };
        let mut containers = self.store.containers(after.transpose()?, limit).await?;
        containers.retain(|container| caller.may_use(&container.name));
        let last = (containers.len() > size).then(|| containers[size - 1].name.as_bytes());
        Ok(Response::new(ListContainersResponse {
            next_page_token: listing.token(last),
            containers: containers.iter().take(size).map(|container| convert::container(container)).collect(),
        }))
    }

    async fn update_container(&self, request: Request<UpdateContainerRequest>) -> Reply<UpdateContainerResponse> {
        let (caller, name, request) = open_container(request, |request| &request.container)?;
        let update = read_settings(request.request_units_per_second, request.key_only_events, request.event_retention)?;
        let container = self.store.update_container(&name, update, non_empty(request.etag)).await?;
        audit!(
            caller,
            *name,
            request_units_per_second = request.request_units_per_second,
            key_only_events = update.key_only_events,
            event_retention_seconds = update.event_retention.map(|retention| retention.as_secs()),
            "container updated"
        );
        Ok(Response::new(UpdateContainerResponse { container: Some(convert::container(&container)) }))
    }

    async fn delete_container(&self, request: Request<DeleteContainerRequest>) -> Reply<DeleteContainerResponse> {
        let (caller, name, request) = open_container(request, |request| &request.container)?;
        self.store.delete_container(&name, request.force, non_empty(request.etag)).await?;
        audit!(caller, *name, force = request.force, "container deleted");
        Ok(Response::new(DeleteContainerResponse {}))
    }

    async fn set_default_time_to_live(
        &self,
        request: Request<SetDefaultTimeToLiveRequest>,
    ) -> Reply<SetDefaultTimeToLiveResponse> {
        let (caller, name, request) = open_container(request, |request| &request.container)?;
        let change = TtlChange {
            default: Some(Ttl::new(request.seconds)?),
            force: request.force,
            etag: non_empty(request.etag),
        };
        let (container, expiring_item_count) = self.change_ttl(&caller, &name, change, request.validate_only).await?;
        Ok(Response::new(SetDefaultTimeToLiveResponse { container, expiring_item_count }))
    }

    async fn reset_default_time_to_live(
        &self,
        request: Request<ResetDefaultTimeToLiveRequest>,
    ) -> Reply<ResetDefaultTimeToLiveResponse> {
        let (caller, name, request) = open_container(request, |request| &request.container)?;
        let change = TtlChange { default: Some(Ttl::NEVER), force: request.force, etag: non_empty(request.etag) };
        let (container, expiring_item_count) = self.change_ttl(&caller, &name, change, request.validate_only).await?;
        Ok(Response::new(ResetDefaultTimeToLiveResponse { container, expiring_item_count }))
    }

    async fn remove_default_time_to_live(
        &self,
        request: Request<RemoveDefaultTimeToLiveRequest>,
    ) -> Reply<RemoveDefaultTimeToLiveResponse> {
        let (caller, name, request) = open_container(request, |request| &request.container)?;
        let change = TtlChange { default: None, force: false, etag: non_empty(request.etag) };
        let (container, _) = self.change_ttl(&caller, &name, change, false).await?;
        Ok(Response::new(RemoveDefaultTimeToLiveResponse { container }))
    }

    async fn get_container_stats(
        &self,
        request: Request<GetContainerStatsRequest>,
    ) -> Reply<GetContainerStatsResponse> {
        let (_, name, _) = open_container(request, |request| &request.container)?;
        let stats = self.store.stats(&name).await?;
        let container = &stats.container;
        Ok(Response::new(GetContainerStatsResponse {
            container: Some(convert::container(container)),
            live_item_count: count(stats.live_item_count()),
            pending_purge_count: count(stats.pending_purge_count),
            item_bytes: count(container.item_bytes),
            purge_lag: Some(convert::duration(stats.purge_lag)),
            user_request_units: Some(stats.spent_by_users.rounded()),
            purge_request_units: Some(container.budget.spent_by_purge.rounded()),
            expiration_count: count(container.log.last),
            retained_expiration_count: count(container.log.last - container.log.trimmed),
            read_time: Some(convert::timestamp(stats.time)),
        }))
    }

    async fn forecast_expirations(
        &self,
        request: Request<ForecastExpirationsRequest>,
    ) -> Reply<ForecastExpirationsResponse> {
        let (_, name, request) = open_container(request, |request| &request.container)?;
        let proposed = request.default_time_to_live.map(Ttl::new).transpose()?;
        let horizon = read_duration("horizon", request.horizon, SETTING_RANGE)?.unwrap_or(DEFAULT_HORIZON);
        let buckets = match u32::try_from(request.bucket_count) {
            Ok(0) => DEFAULT_BUCKETS,
            Ok(buckets @ ..=BUCKETS) => buckets,
            _ => Err(Error::new(Reason::InvalidBucketCount, format!("bucket_count must be from 1 to {BUCKETS}")))?,
        };
        let forecast = self.store.forecast(&name, proposed, horizon, buckets).await?;
        Ok(Response::new(ForecastExpirationsResponse {
            start_time: Some(convert::timestamp(forecast.start)),
            bucket_width: Some(convert::duration(forecast.width)),
            bucket_counts: forecast.counts.into_iter().map(u64::cast_signed).collect(),
            immediate_count: count(forecast.immediate_count),
            truncate_time: forecast.truncated.map(convert::timestamp),
        }))
    }

    async fn create_subscription(
        &self,
        request: Request<CreateSubscriptionRequest>,
    ) -> Reply<CreateSubscriptionResponse> {
        let (caller, name, request) = open_container(request, |request| &request.container)?;
        let subscription = Name::new("subscription", &request.subscription)?;
        let max_backlog_age = read_duration("max_backlog_age", request.max_backlog_age, SETTING_RANGE)?;
        self.store.subscribe(&name, subscription.clone(), request.from_oldest, max_backlog_age).await?;
        audit!(caller, *name, subscription = ?&*subscription, "subscription created");
        Ok(Response::new(CreateSubscriptionResponse {
            subscription: self.subscriptions(&name, Some(subscription)).await?.pop(),
        }))
    }

    async fn get_subscription(&self, request: Request<GetSubscriptionRequest>) -> Reply<GetSubscriptionResponse> {
        let (_, name, request) = open_container(request, |request| &request.container)?;
        let only = Name::new("subscription", &request.subscription)?;
        Ok(Response::new(GetSubscriptionResponse { subscription: self.subscriptions(&name, Some(only)).await?.pop() }))
    }

    async fn list_subscriptions(&self, request: Request<ListSubscriptionsRequest>) -> Reply<ListSubscriptionsResponse> {
        let (_, name, _) = open_container(request, |request| &request.container)?;
        Ok(Response::new(ListSubscriptionsResponse { subscriptions: self.subscriptions(&name, None).await? }))
    }

    async fn delete_subscription(
        &self,
        request: Request<DeleteSubscriptionRequest>,
    ) -> Reply<DeleteSubscriptionResponse> {
        let (caller, name, request) = open_container(request, |request| &request.container)?;
        let subscription = Name::new("subscription", &request.subscription)?;
        self.store.unsubscribe(&name, subscription.clone(), request.force).await?;
        audit!(caller, *name, subscription = ?&*subscription, force = request.force, "subscription deleted");
        Ok(Response::new(DeleteSubscriptionResponse {}))
    }

    async fn backup(&self, request: Request<BackupRequest>) -> Reply<Self::BackupStream> {
        let recipient = Recipient::of(&request);
        let (caller, _) = open(request)?;
        let backup = self.store.backup().await?;
        tracing::info!(target: "lapsedb::audit", token = ?caller.name(), "backup started");
        let pieces = stream::try_unfold((self.clone(), caller, backup), async |(services, caller, backup)| {
            let next = services.until_ended(&caller, services.store.continue_backup(backup)).await?;
            Ok(next.map(|(data, backup)| {
                let (record_count, total_record_count) =
                    (backup.record_count.cast_signed(), backup.total_record_count.cast_signed());
                (BackupResponse { data: data.into(), record_count, total_record_count }, (services, caller, backup))
            }))
        });
        Ok(Response::new(recipient.send(pieces)))
    }
}

#[tonic::async_trait]
impl TestClockService for Arc<Services> {
    async fn advance_time(&self, request: Request<AdvanceTimeRequest>) -> Reply<AdvanceTimeResponse> {
        let clock = self.store.clock().manual().ok_or_else(|| {
            Error::new(Reason::NoTestClock, "this server runs on the real clock; start one with --test-clock")
        })?;
        let left = (std::time::UNIX_EPOCH + LATEST_TEST_TIME).duration_since(clock.now()).unwrap_or_default();
        let duration =
            read_duration("duration", request.into_inner().duration, Duration::ZERO..=limits::DURATION.min(left))?;
        clock.advance(duration.unwrap_or_default());
        Ok(Response::new(AdvanceTimeResponse { time: Some(convert::timestamp(self.store.now())) }))
    }
}
