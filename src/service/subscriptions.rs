//! The control plane: subscriptions and their dead letters.

use std::time::Duration;

use super::{admin::Administrator, audit, expirations::StartOptions, monitor::SETTING_RANGE};
use crate::{
    access::Role,
    model::{
        Error, Filter, Name, Predicate, PushSecret, Reason, Result, Sequence, Start, SubscriptionUpdate,
        checked_duration, limits,
    },
    push,
    store::{Admin, SubscriptionStats},
};

/// A subscription's settings, not yet checked. `None` leaves one as it is, and zero or empty takes it away.
pub struct SubscriptionRequest {
    pub max_backlog_age: Option<Duration>,
    pub max_attempts: Option<i32>,
    pub filter: Option<String>,
    pub push_endpoint: Option<String>,
    pub push_secret: Option<String>,
}

impl Administrator {
    pub async fn subscribe(
        &self,
        subscription: &str,
        start: StartOptions,
        request: SubscriptionRequest,
    ) -> Result<SubscriptionStats> {
        let name = Name::new("subscription", subscription)?;
        checked_duration("max_backlog_age", request.max_backlog_age, SETTING_RANGE)?;
        self.change_subscription(
            &name,
            Admin::Subscribe { name: name.clone(), start: start.check()?, options: self.check(request).await? },
        )
        .await
    }

    pub async fn update_subscription(
        &self,
        subscription: &str,
        request: SubscriptionRequest,
    ) -> Result<SubscriptionStats> {
        let name = Name::new("subscription", subscription)?;
        // It would otherwise pass for no change, and the caller would believe that the old secret was gone.
        if request.push_secret.as_deref() == Some("") && request.push_endpoint.as_deref() != Some("") {
            return Err(Error::new(Reason::InvalidPush, "push_endpoint and push_secret each need the other"));
        }
        self.change_subscription(
            &name,
            Admin::UpdateSubscription { name: name.clone(), update: self.check(request).await? },
        )
        .await
    }

    pub async fn seek(&self, subscription: &str, start: StartOptions, force: bool) -> Result<SubscriptionStats> {
        let (name, start) = (Name::new("subscription", subscription)?, start.check()?);
        if start == Start::Now {
            return Err(Error::new(Reason::InvalidCursor, "a seek needs a cursor or a time"));
        }
        self.change_subscription(&name, Admin::Seek { name: name.clone(), start, force }).await
    }

    /// Redrives or drops the dead letters with these sequences in `shard`, or with none, all. Returns their number.
    pub async fn redrive(
        &self,
        subscription: &str,
        shard: Option<i32>,
        sequences: Vec<Sequence>,
        drop: bool,
        force: bool,
    ) -> Result<u64> {
        let name = Name::new("subscription", subscription)?;
        if sequences.len() > limits::ACK_IDS || (sequences.is_empty() && shard.is_some()) {
            let message = format!("sequences must have at most {}, and shard needs some", limits::ACK_IDS);
            return Err(Error::new(Reason::InvalidRequest, message));
        }
        // A list that came out empty by mistake must not discard them all.
        if drop && sequences.is_empty() && !force {
            let message = "this would drop every dead letter of the subscription; set force to go ahead";
            return Err(Error::new(Reason::SubscriptionNotEmpty, message));
        }
        let chosen =
            (!sequences.is_empty()).then(|| (shard.map(|number| number.try_into().unwrap_or(u8::MAX)), sequences));
        // It takes many commits, so it is logged before the first.
        audit::redrive_started(&self.call.caller, &self.name, &name, chosen.as_ref().map(|(_, some)| some.len()), drop);
        self.call.until_ended(self.call.store.redrive(&self.name, name, chosen, drop)).await
    }

    pub async fn unsubscribe(&self, subscription: &str, force: bool) -> Result<()> {
        self.change(Admin::Unsubscribe { name: Name::new("subscription", subscription)?, force }, None).await.map(drop)
    }

    async fn change_subscription(&self, name: &Name, change: Admin) -> Result<SubscriptionStats> {
        self.change(change, None).await?;
        self.subscription(name).await
    }

    async fn check(&self, request: SubscriptionRequest) -> Result<SubscriptionUpdate> {
        let SubscriptionRequest { max_backlog_age, max_attempts, filter, push_endpoint, push_secret } = request;
        let non_empty = |text: String| (!text.is_empty()).then_some(text);
        let (filter, push_endpoint, push_secret) =
            (filter.map(non_empty), push_endpoint.map(non_empty), push_secret.and_then(non_empty));
        // A filter's backlog count and a webhook both show what items hold.
        if matches!(filter, Some(Some(_))) || matches!(push_endpoint, Some(Some(_))) || push_secret.is_some() {
            self.call.caller.require(Role::Subscribe)?;
        }
        let push_secret = push_secret.map(PushSecret);
        push_endpoint.iter().flatten().try_for_each(|endpoint| self.call.service.check_push_endpoint(endpoint))?;
        push_secret.iter().try_for_each(push::check_secret)?;
        let age =
            |age: Duration| checked_duration("max_backlog_age", Some(age).filter(|age| !age.is_zero()), SETTING_RANGE);
        let attempts = |count: i32| match u32::try_from(count) {
            Ok(count) => Ok((count > 0).then_some(count)),
            Err(_) => Err(Error::new(Reason::InvalidMaxAttempts, "max_attempts must not be negative")),
        };
        Ok(SubscriptionUpdate {
            max_backlog_age: max_backlog_age.map(age).transpose()?,
            max_attempts: max_attempts.map(attempts).transpose()?,
            filter: match filter {
                Some(Some(text)) => Some(Some(Filter {
                    reads_body: self.call.read_filter(&self.name, &text).await?.0.reads_body(),
                    text,
                })),
                other => other.map(|_| None),
            },
            push_endpoint,
            push_secret,
        })
    }
}
