//! Changes to a container's settings and subscriptions, and their guards.

use std::time::Duration;

use super::Turn;
use crate::{
    model::{Error, Index, Name, Position, Reason, Result, Subscription, Timestamp, Ttl, limits, quote},
    storage::Effect,
    store::{admin::would_expire, command::Admin},
};

impl Turn<'_> {
    pub(super) fn administer(&mut self, change: Admin, etag: Option<&str>) -> Result<()> {
        self.container.check_etag(etag)?;
        match change {
            Admin::Create(_) => {
                let message = format!("the container {} exists; choose another name", quote(&self.container.name));
                return Err(Error::new(Reason::ContainerExists, message));
            }
            Admin::Update(update) => self.container.update(update),
            Admin::SetDefaultTtl { default, force } => self.set_default_ttl(default, force)?,
            Admin::Delete { force } => return self.delete(force),
            Admin::Subscribe { name, from_oldest, max_backlog_age } => {
                self.subscribe(name, from_oldest, max_backlog_age)?
            }
            Admin::Unsubscribe { name, force } => self.unsubscribe(&name, force)?,
        }
        self.effect = Effect::Durable;
        Ok(())
    }

    fn set_default_ttl(&mut self, default: Option<Ttl>, force: bool) -> Result<()> {
        if !force && self.holds_any(self.container.doomed_by(default, self.now))? {
            return Err(would_expire(None));
        }
        // Turning TTL off is always possible. Nothing expires while it is, so that adds one period at most.
        if default.is_some() && self.container.policy.past_count() >= limits::PAST_SETTINGS {
            let message = format!(
                "items that expired under {} earlier TTL settings still wait for the purge; let it catch up, \
                 or raise request_units_per_second",
                limits::PAST_SETTINGS
            );
            return Err(Error::new(Reason::PurgeBehind, message));
        }
        self.container.set_default_ttl(default, self.now);
        Ok(())
    }

    fn delete(&mut self, force: bool) -> Result<()> {
        let container = &self.container;
        // Items that wait for the purge are absent, but their expirations are owed to subscriptions.
        let owed = |subscription: &Subscription| subscription.backlog_count(&container.log) + container.item_count > 0;
        let live = Index::BOTH.map(|index| (index, container.first_live(index, self.now), Timestamp::MAX));
        let unindexed = container.item_count > container.index_counts.iter().sum();
        if !force && (unindexed || container.live_subscriptions().any(owed) || self.holds_any(live)?) {
            let message = "the container holds items or unacknowledged expirations; set force to delete them too";
            return Err(Error::new(Reason::ContainerNotEmpty, message));
        }
        self.effect = Effect::Delete;
        Ok(())
    }

    /// One seek in each stretch.
    fn holds_any(&self, stretches: impl IntoIterator<Item = (Index, Position, Timestamp)>) -> Result<bool> {
        for (index, from, until) in stretches {
            if from != Position::END && !self.storage.index(self.stored, index, from, until, 1)?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn subscribe(&mut self, name: Name, from_oldest: bool, max_backlog_age: Option<Duration>) -> Result<()> {
        if self.container.find_subscription(&name).is_ok() {
            let message = format!("the subscription {} exists; choose another name", quote(&name));
            return Err(Error::new(Reason::SubscriptionExists, message));
        }
        if self.container.live_subscriptions().count() >= limits::SUBSCRIPTIONS {
            let message = format!("a container can have at most {} subscriptions; delete one", limits::SUBSCRIPTIONS);
            return Err(Error::new(Reason::TooManySubscriptions, message));
        }
        let log = self.container.log;
        let delivered = if from_oldest { log.trimmed } else { log.last };
        let id = self.container.next_revision();
        self.container.subscriptions.push(Subscription {
            id,
            name,
            create_time: self.now,
            max_backlog_age,
            delivered,
            lease_count: 0,
            lease_head: Position::END,
            first_lease: delivered + 1,
            backlog_since: if from_oldest { log.retained_since } else { self.now },
            dropped_count: 0,
            deleted: false,
        });
        Ok(())
    }

    fn unsubscribe(&mut self, name: &Name, force: bool) -> Result<()> {
        let place = self.container.find_subscription(name)?;
        let subscription = &mut self.container.subscriptions[place];
        let backlog = subscription.backlog_count(&self.container.log);
        if backlog > 0 && !force {
            let message = format!("the subscription has a backlog of {backlog}; set force to delete it anyway");
            return Err(Error::new(Reason::SubscriptionNotEmpty, message).with("backlog_count", backlog));
        }
        subscription.deleted = true;
        self.container.signal = self.container.signal.wrapping_add(1);
        Ok(())
    }
}
