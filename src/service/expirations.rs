//! Watches, and the workers of subscriptions.

use std::{pin::pin, time::Duration};

use futures_util::{Stream, StreamExt, stream};

use super::{call::Call, paging};
use crate::{
    access::Role,
    model::{
        AckId, Cursor, Error, Expiration, Name, PartitionKey, Reason, RequestUnits, Result, checked_duration, limits,
    },
    quota::Holder,
    store::{Filter, PullRequest, Pulled, Start, Watch},
};

const HEARTBEAT: Duration = Duration::from_secs(15);
/// A watch's reply, unless one event is larger.
const REPLY_BYTES: usize = 128 << 10;

/// A call that may read one container's expirations.
pub struct Subscriber {
    call: Call,
    name: Name,
}

/// Zero and `None` stand for the defaults.
pub struct PullOptions {
    pub max_count: i32,
    pub lease: Option<Duration>,
    pub wait: Option<Duration>,
}

impl Call {
    pub fn subscriber(self, container: &str) -> Result<Subscriber> {
        Ok(Subscriber { name: self.admit(Role::Subscribe, container)?, call: self })
    }
}

impl Subscriber {
    /// Each reply has the cursor after it. The first comes at once and has no expirations.
    pub async fn watch(
        self,
        from_oldest: bool,
        cursor: Option<String>,
        partition: Option<PartitionKey>,
        id_prefix: String,
    ) -> Result<impl Stream<Item = Result<(Vec<Expiration>, Cursor)>>> {
        let Self { call, name } = self;
        let start = match (from_oldest, cursor) {
            (false, None) => Start::Now,
            (true, None) => Start::Oldest,
            (false, Some(cursor)) => Start::After(cursor.parse()?),
            (true, Some(_)) => {
                return Err(Error::new(Reason::InvalidCursor, "set either from_oldest or cursor, not both"));
            }
        };
        if id_prefix.len() > limits::ID_BYTES {
            return Err(Error::new(Reason::InvalidId, format!("id_prefix must be at most {} bytes", limits::ID_BYTES)));
        }
        let slot = call.service.0.quotas.watches.try_take(Holder::Container(name.clone()), 1);
        let slot = slot.ok_or_else(|| Error::overloaded("too many watches are open"))?;
        let watch = call.store.watch(&name, start, Filter::new(partition.as_ref(), id_prefix)).await?;

        let (first, heartbeat) = ((Vec::new(), watch.cursor()), call.store.clock().sleep(HEARTBEAT));
        let rest = stream::try_unfold((call, watch, heartbeat, slot), async |(call, mut watch, heartbeat, slot)| {
            let expirations = call.until_ended(next_expirations(&call, &mut watch, heartbeat)).await?;
            call.wait_to_encode().await;
            let heartbeat = call.store.clock().sleep(HEARTBEAT);
            Ok(Some(((expirations, watch.cursor()), (call, watch, heartbeat, slot))))
        });
        Ok(stream::iter([Ok(first)]).chain(rest))
    }

    pub async fn pull(&self, subscription: &str, options: PullOptions) -> Result<Pulled> {
        let Self { call, name } = self;
        let lease = checked_duration("lease", options.lease, Duration::from_secs(1)..=limits::LEASE)?;
        let request = PullRequest {
            subscription: Name::new("subscription", subscription)?,
            max_count: paging::size("max_count", options.max_count)?,
            lease: lease.unwrap_or(limits::DEFAULT_LEASE),
            wait: checked_duration("wait", options.wait, Duration::ZERO..=limits::PULL_WAIT)?.unwrap_or_default(),
        };
        // A pull that had to wait for room goes on with what is left of its wait.
        let clock = || call.store.clock().read().monotonic;
        let end = clock() + request.wait;
        let pull = || call.store.pull(name, PullRequest { wait: end.saturating_sub(clock()), ..request.clone() });
        call.until_ended(call.with_room(pull)).await
    }

    pub async fn acknowledge(&self, subscription: &str, ids: &[String]) -> Result<RequestUnits> {
        let subscription = Name::new("subscription", subscription)?;
        Ok(self.call.store.update_leases(&self.name, subscription, read_ack_ids(ids)?, None).await?.1)
    }

    /// Returns the ids that had no effect.
    pub async fn modify_leases(
        &self,
        subscription: &str,
        ids: &[String],
        lease: Option<Duration>,
    ) -> Result<(Vec<AckId>, RequestUnits)> {
        let subscription = Name::new("subscription", subscription)?;
        let lease = checked_duration("lease", lease, Duration::ZERO..=limits::LEASE)?.unwrap_or_default();
        self.call.store.update_leases(&self.name, subscription, read_ack_ids(ids)?, Some(lease)).await
    }
}

/// Waits for expirations to send, or for `heartbeat`.
async fn next_expirations(
    call: &Call,
    watch: &mut Watch,
    heartbeat: impl Future<Output = ()>,
) -> Result<Vec<Expiration>> {
    let mut heartbeat = pin!(heartbeat);
    loop {
        // A heartbeat reads too, so that nothing rests on a wake-up arriving.
        let beat = tokio::select! {
            biased;
            () = &mut heartbeat => true,
            () = watch.ready() => false,
        };
        let expirations = loop {
            match watch.read(REPLY_BYTES).await {
                Ok(expirations) => break expirations,
                Err(error) => call.wait_for_room(error).await?,
            }
        };
        if beat || !expirations.is_empty() {
            return Ok(expirations);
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
