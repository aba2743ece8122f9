//! Changes to a container's settings and subscriptions, and their guards.

use std::time::Duration;

use super::Turn;
use crate::{
    model::{
        Error, Index, Name, Position, Postdating, Reason, Result, State, Subscription, Timestamp, Ttl, limits, quote,
    },
    storage::Effect,
    store::command::Admin,
};

impl Turn<'_> {
    pub(super) fn administer(&mut self, change: &Admin, etag: Option<&str>) -> Result<()> {
        self.shard.settings.check_etag(etag)?;
        match *change {
            Admin::Create(_) => {
                let message = format!("the container {} exists; choose another name", quote(&self.shard.settings.name));
                return Err(Error::new(Reason::ContainerExists, message));
            }
            Admin::Update(update) => self.shard.update(update),
            Admin::SetDefaultTtl { default, force } => self.set_default_ttl(default, force)?,
            Admin::Delete { force } => return self.delete(force),
            Admin::Subscribe { ref name, from_oldest, max_backlog_age } => {
                self.subscribe(name.clone(), from_oldest, max_backlog_age)?
            }
            Admin::Unsubscribe { ref name, force } => self.unsubscribe(name, force)?,
        }
        self.effect = Effect::Durable;
        Ok(())
    }

    fn set_default_ttl(&mut self, default: Option<Ttl>, force: bool) -> Result<()> {
        if !force && self.holds_any(self.shard.would_expire(default, self.now))? {
            return Err(Error::would_expire(None));
        }
        // Turning TTL off is always possible. Nothing expires while it is, so that adds one period at most.
        if default.is_some() && self.shard.settings.policy.past.len() >= limits::PAST_SETTINGS {
            let message = format!(
                "items that expired under {} earlier TTL settings still wait for the purge; let it catch up, \
                 or raise request_units_per_second",
                limits::PAST_SETTINGS
            );
            return Err(Error::new(Reason::PurgeBehind, message));
        }
        self.shard.set_default_ttl(default, self.now);
        // Whether an item outlives a probation depends on the default.
        self.shard.state.postdating.iter_mut().for_each(Postdating::begin_pass);
        Ok(())
    }

    fn delete(&mut self, force: bool) -> Result<()> {
        let (shard, State { items, log, .. }) = (&self.shard, &self.shard.state);
        // Items that wait for the purge are absent, but their expirations are owed to subscriptions.
        let owed = |subscription: &Subscription| subscription.backlog_count(log) + items.count > 0;
        let live = Index::BOTH.map(|index| (index, shard.first_live(index, self.now), Timestamp::MAX));
        let unindexed = items.count > items.index_counts.iter().sum();
        if !force && (unindexed || shard.live_subscriptions().any(owed) || self.holds_any(live)?) {
            let message = "the container holds items or unacknowledged expirations; set force to delete them too";
            return Err(Error::new(Reason::ContainerNotEmpty, message));
        }
        self.effect = Effect::Delete;
        Ok(())
    }

    /// One seek in each range.
    fn holds_any(&self, ranges: impl IntoIterator<Item = (Index, Position, Timestamp)>) -> Result<bool> {
        for (index, from, until) in ranges {
            if from != Position::END && !self.storage.index(self.stored, index, from, until, 1)?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn subscribe(&mut self, name: Name, from_oldest: bool, max_backlog_age: Option<Duration>) -> Result<()> {
        if self.shard.find_subscription(&name).is_ok() {
            let message = format!("the subscription {} exists; choose another name", quote(&name));
            return Err(Error::new(Reason::SubscriptionExists, message));
        }
        if self.shard.live_subscriptions().count() >= limits::SUBSCRIPTIONS {
            let message = format!("a container can have at most {} subscriptions; delete one", limits::SUBSCRIPTIONS);
            return Err(Error::new(Reason::TooManySubscriptions, message));
        }
        let log = self.shard.state.log;
        let delivered = if from_oldest { log.trimmed } else { log.last };
        let id = self.shard.state.next_revision();
        self.shard.subscriptions_mut().push(Subscription {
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
        let index = self.shard.find_subscription(name)?;
        let backlog = self.shard.subscriptions[index].backlog_count(&self.shard.state.log);
        if backlog > 0 && !force {
            let message = format!("the subscription has a backlog of {backlog}; set force to delete it anyway");
            return Err(Error::new(Reason::SubscriptionNotEmpty, message).with("backlog_count", backlog));
        }
        self.shard.subscriptions_mut()[index].deleted = true;
        self.shard.state.wake_subscribers();
        Ok(())
    }
}
