//! Watches, and the workers of subscriptions.

use std::time::Duration;

use futures_util::Stream;

use super::{
    call::Call,
    paging::{self, Listing, PageRequest},
    stream,
};
use crate::{
    access::Role,
    model::{
        AckId, Cursor, Error, Expiration, Name, PartitionKey, Reason, RequestUnits, Result, Start, Timestamp,
        checked_duration, limits,
    },
    query::{Condition, Conditions},
    store::{LeaseUpdate, Peeked, PullRequest, Pulled, WatchRequest},
};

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

/// At most one may be set. With none, the start is now.
#[derive(Default)]
pub struct StartOptions {
    pub from_oldest: bool,
    pub cursor: Option<String>,
    pub time: Option<Timestamp>,
}

pub struct WatchOptions {
    pub start: StartOptions,
    pub partition: Option<PartitionKey>,
    pub id_prefix: String,
    pub filter: Option<String>,
}

/// With no `lease`, or one of zero, the expirations are handed back.
pub struct LeaseChange {
    pub lease: Option<Duration>,
    pub reason: Option<String>,
    pub dead_letter: bool,
}

impl StartOptions {
    pub(super) fn check(self) -> Result<Start> {
        match (self.from_oldest, self.cursor, self.time) {
            (false, None, None) => Ok(Start::Now),
            (true, None, None) => Ok(Start::Oldest),
            (false, Some(cursor), None) => cursor.parse().map(Start::After),
            (false, None, Some(time)) => Ok(Start::At(time)),
            _ => Err(Error::new(Reason::InvalidCursor, "set only one of from_oldest, a cursor and a time")),
        }
    }
}

impl Call {
    /// Also returns the memory of its regular expressions.
    pub(super) async fn read_filter(&self, name: &Name, text: &str) -> Result<(Condition, usize)> {
        if text.len() > limits::FILTER_BYTES {
            return Err(Error::new(
                Reason::InvalidFilter,
                format!("filter must be at most {} bytes", limits::FILTER_BYTES),
            ));
        }
        let (text, mut conditions) = (text.to_owned(), Conditions::default());
        let read = move || Ok((conditions.read("filter", text, Vec::new())?, conditions.pattern_bytes()));
        self.parse(name, true, read).await?
    }

    pub fn subscriber(self, container: &str) -> Result<Subscriber> {
        Ok(Subscriber { name: self.admit(Role::Subscribe, container)?, call: self })
    }
}

impl Subscriber {
    /// Each reply has the cursor after it. The first comes at once and has no expirations.
    pub async fn watch(
        self,
        WatchOptions { start, partition, id_prefix, filter }: WatchOptions,
    ) -> Result<impl Stream<Item = Result<(Vec<Expiration>, Cursor)>>> {
        let Self { call, name } = self;
        let start = start.check()?;
        let (condition, filter_bytes) = match filter {
            Some(filter) => {
                call.read_filter(&name, &filter).await.map(|(condition, bytes)| (Some(condition), bytes))?
            }
            None => (None, 0),
        };
        if id_prefix.len() > limits::ID_BYTES {
            return Err(Error::new(Reason::InvalidId, format!("id_prefix must be at most {} bytes", limits::ID_BYTES)));
        }
        let (store, request) = (call.store.clone(), WatchRequest { start, partition, id_prefix, condition });
        stream::follow(call, name.clone(), filter_bytes, async move { store.watch(&name, request).await }).await
    }

    pub async fn pull(&self, subscription: &str, options: PullOptions) -> Result<Pulled> {
        let Self { call, name } = self;
        let lease = checked_duration("lease", options.lease, Duration::from_secs(1)..=limits::LEASE)?;
        let request = PullRequest {
            is_for_push: false,
            subscription: Name::new("subscription", subscription)?,
            max_count: paging::size("max_count", options.max_count)?,
            lease: lease.unwrap_or(limits::DEFAULT_LEASE),
            wait: checked_duration("wait", options.wait, Duration::ZERO..=limits::PULL_WAIT)?.unwrap_or_default(),
            shard: None,
        };
        // A pull that had to wait for room goes on with what is left of its wait.
        let clock = || call.store.clock().read().monotonic;
        let end = clock() + request.wait;
        let pull = || call.store.pull(name, PullRequest { wait: end.saturating_sub(clock()), ..request.clone() });
        call.until_ended(call.with_room(pull)).await
    }

    pub async fn acknowledge(&self, subscription: &str, ids: &[String]) -> Result<RequestUnits> {
        let subscription = Name::new("subscription", subscription)?;
        Ok(self
            .call
            .store
            .update_leases(&self.name, subscription, read_ack_ids(ids)?, LeaseUpdate::Acknowledge)
            .await?
            .1)
    }

    /// Returns the ids that had no effect.
    pub async fn modify_leases(
        &self,
        subscription: &str,
        ids: &[String],
        LeaseChange { lease, reason, dead_letter }: LeaseChange,
    ) -> Result<(Vec<AckId>, RequestUnits)> {
        let subscription = Name::new("subscription", subscription)?;
        let lease = checked_duration("lease", lease, Duration::ZERO..=limits::LEASE)?.unwrap_or_default();
        if reason.as_ref().is_some_and(|reason| reason.len() > limits::REASON_BYTES) {
            return Err(Error::new(
                Reason::InvalidRequest,
                format!("reason must be at most {} bytes", limits::REASON_BYTES),
            ));
        }
        let update = match (lease, reason.map(Into::into), dead_letter) {
            (Duration::ZERO, reason, false) => LeaseUpdate::HandBack { delay: Duration::ZERO, reason },
            (Duration::ZERO, reason, true) => LeaseUpdate::DeadLetter { reason },
            (lease, None, false) => LeaseUpdate::Extend(lease),
            _ => {
                return Err(Error::new(
                    Reason::InvalidRequest,
                    "reason and dead_letter end a lease, so they take no `lease`",
                ));
            }
        };
        self.call.store.update_leases(&self.name, subscription, read_ack_ids(ids)?, update).await
    }

    /// A page of a backlog or of its dead letters, and the token of the next.
    pub async fn peek(
        &self,
        subscription: &str,
        dead_letters: bool,
        page: PageRequest,
    ) -> Result<(Vec<Peeked>, String)> {
        let (Self { call, name }, subscription) = (self, Name::new("subscription", subscription)?);
        let listing = Listing::new([b"peek", name.as_bytes(), subscription.as_bytes(), &[dead_letters.into()]]);
        let after = listing.position(&page.token)?.and_then(|position| postcard::from_bytes(&position).ok());
        let (after, size) = (after.unwrap_or_default(), page.size()?);
        let (found, next) =
            call.with_room(|| call.store.peek(name, subscription.clone(), dead_letters, after, size)).await?;
        Ok((found, listing.token(next.and_then(|next| postcard::to_stdvec(&next).ok()).as_deref())))
    }
}

fn read_ack_ids(ids: &[String]) -> Result<Vec<AckId>> {
    if !(1..=limits::ACK_IDS).contains(&ids.len()) {
        let message = format!("ack_ids must have 1 to {} ids, not {}", limits::ACK_IDS, ids.len());
        return Err(Error::new(Reason::InvalidAckId, message));
    }
    ids.iter().map(|id| id.parse()).collect()
}
