//! `ExpirationService`.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tonic::{Request, Response, Status};

use super::{
    Services, convert, open_container, paging,
    streaming::{Recipient, Replies},
};
use crate::{
    model::{AckId, Error, Name, Reason, Result, limits},
    proto::{expiration_service_server::ExpirationService, *},
    store::{self, Filter, PullRequest, Start, Watch},
};

const HEARTBEAT: Duration = Duration::from_secs(15);
/// A watch's reply when the outbox has room, and when it has none. Each stream keeps a buffer as
/// large as its largest reply.
const REPLY_BYTES: usize = 128 << 10;
const SMALL_REPLY_BYTES: usize = 16 << 10;

type Reply<T> = Result<Response<T>, Status>;

impl Services {
    /// Waits for expirations to send, or for `heartbeat`.
    async fn next_expirations(
        &self,
        watch: &mut Watch,
        heartbeat: impl Future<Output = ()>,
    ) -> Result<WatchExpirationsResponse> {
        let mut heartbeat = pin!(heartbeat);
        loop {
            // A heartbeat reads too, so that nothing rests on a wake-up arriving.
            let beat = tokio::select! {
                biased;
                () = &mut heartbeat => true,
                () = watch.ready() => false,
            };
            let mut room = self.outbox.try_room();
            let expirations = loop {
                match watch.read(if room.is_some() { REPLY_BYTES } else { SMALL_REPLY_BYTES }, room.is_some()).await? {
                    Some(expirations) => break expirations,
                    None => room = self.outbox.room().await,
                }
            };
            if beat || !expirations.is_empty() {
                let expirations = expirations.into_iter().map(convert::expiration).collect::<Result<_>>()?;
                return Ok(WatchExpirationsResponse { expirations, cursor: watch.cursor().to_string() });
            }
        }
    }
}

fn read_ack_ids(ids: &[String]) -> Result<Vec<AckId>> {
    if !(1..=limits::ACK_IDS).contains(&ids.len()) {
        let message = format!("ack_ids must have 1 to {} ids, not {}", limits::ACK_IDS, ids.len());
        return Err(Error::new(Reason::InvalidAckId, message));
    }
    ids.iter().map(|id| id.parse()).collect()
}

#[tonic::async_trait]
impl ExpirationService for Arc<Services> {
    type WatchExpirationsStream = Replies<WatchExpirationsResponse>;

    async fn watch_expirations(
        &self,
        request: Request<WatchExpirationsRequest>,
    ) -> Reply<Self::WatchExpirationsStream> {
        let recipient = Recipient::of(&request);
        let (caller, name, request) = open_container(request, |request| &request.container)?;
        let start = match (request.from_oldest, convert::non_empty(request.cursor)) {
            (false, None) => Start::Now,
            (true, None) => Start::Oldest,
            (false, Some(cursor)) => Start::After(cursor.parse()?),
            (true, Some(_)) => Err(Error::new(Reason::InvalidCursor, "set either from_oldest or cursor, not both"))?,
        };
        if request.id_prefix.len() > limits::ID_BYTES {
            Err(Error::new(Reason::InvalidId, format!("id_prefix must be at most {} bytes", limits::ID_BYTES)))?;
        }
        let filter = Filter::new(convert::read_partition_key(request.partition_key)?.as_ref(), request.id_prefix);
        let place =
            self.watches.clone().try_acquire_owned().map_err(|_| Error::overloaded("too many watches are open"))?;
        let watch = self.store.watch(&name, start, filter).await?;

        let first = WatchExpirationsResponse { expirations: Vec::new(), cursor: watch.cursor().to_string() };
        let heartbeat = self.store.clock().sleep(HEARTBEAT);
        let rest = stream::try_unfold(
            (self.clone(), caller, watch, heartbeat, place),
            async |(services, caller, mut watch, heartbeat, place)| {
                let reply = services.until_ended(&caller, services.next_expirations(&mut watch, heartbeat)).await?;
                let heartbeat = services.store.clock().sleep(HEARTBEAT);
                Ok(Some((reply, (services, caller, watch, heartbeat, place))))
            },
        );
        Ok(Response::new(recipient.send(stream::iter([Ok(first)]).chain(rest))))
    }

    async fn pull_expirations(&self, request: Request<PullExpirationsRequest>) -> Reply<PullExpirationsResponse> {
        let (caller, name, request) = open_container(request, |request| &request.container)?;
        let lease = convert::read_duration("lease", request.lease, Duration::from_secs(1)..=limits::LEASE)?;
        let pull = PullRequest {
            subscription: Name::new("subscription", &request.subscription)?,
            max_count: paging::size("max_count", request.max_count)?,
            lease: lease.unwrap_or(limits::DEFAULT_LEASE),
            wait: convert::read_duration("wait", request.wait, Duration::ZERO..=limits::PULL_WAIT)?.unwrap_or_default(),
        };
        let pulled = self.until_ended(&caller, self.store.pull(&name, pull)).await?;
        let delivery = |store::Delivery { expiration, ack_id }| {
            let attempt = ack_id.attempt.try_into().unwrap_or(i32::MAX);
            Ok(Delivery { expiration: Some(convert::expiration(expiration)?), ack_id: ack_id.to_string(), attempt })
        };
        Ok(Response::new(PullExpirationsResponse {
            deliveries: pulled.deliveries.into_iter().map(delivery).collect::<Result<_>>()?,
            request_charge: pulled.charge.rounded(),
            dropped_count: pulled.dropped_count.cast_signed(),
        }))
    }

    async fn acknowledge_expirations(
        &self,
        request: Request<AcknowledgeExpirationsRequest>,
    ) -> Reply<AcknowledgeExpirationsResponse> {
        let (_, name, request) = open_container(request, |request| &request.container)?;
        let subscription = Name::new("subscription", &request.subscription)?;
        let charge = self.store.acknowledge(&name, subscription, read_ack_ids(&request.ack_ids)?).await?;
        Ok(Response::new(AcknowledgeExpirationsResponse { request_charge: charge.rounded() }))
    }

    async fn modify_leases(&self, request: Request<ModifyLeasesRequest>) -> Reply<ModifyLeasesResponse> {
        let (_, name, request) = open_container(request, |request| &request.container)?;
        let subscription = Name::new("subscription", &request.subscription)?;
        let lease = convert::read_duration("lease", request.lease, Duration::ZERO..=limits::LEASE)?.unwrap_or_default();
        let (stale, charge) =
            self.store.modify_leases(&name, subscription, read_ack_ids(&request.ack_ids)?, lease).await?;
        let stale_ack_ids = stale.iter().map(AckId::to_string).collect();
        Ok(Response::new(ModifyLeasesResponse { stale_ack_ids, request_charge: charge.rounded() }))
    }
}
