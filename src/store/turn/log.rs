//! How events leave the log.
//!
//! *Trimming* ends an event's retention: watchers can no longer reach it. *Dropping* takes it out of
//! one subscription's backlog unacknowledged. It is *deleted* once it is trimmed and in no
//! backlog or dead letter, so one event that is never acknowledged keeps only itself on disk.

use super::Turn;
use crate::{
    model::{Event, Name, Result, Sequence, Subscription, Timestamp},
    storage::Effect,
};

impl Turn<'_> {
    pub(super) fn trim(&mut self) -> Result<()> {
        if self.shard.trim_time(self.started).is_none_or(|time| time > self.now) {
            return Ok(());
        }
        let cutoff = self.now - self.shard.settings.event_retention;
        for event in self.events_after(self.shard.state.log.trimmed, self.share.purge)? {
            self.shard.state.log.retained_since = event.record_time;
            if event.record_time > cutoff {
                break;
            }
            (self.shard.state.log.trimmed, self.shard.state.log.trimmed_time) = (event.sequence, event.record_time);
        }
        Ok(())
    }

    /// Drops what has passed a `max_backlog_age`, and all that a deleted subscription has left.
    pub(super) fn drop_backlogs(&mut self, is_shown: impl Fn(&Name) -> bool) -> Result<()> {
        let mut allowance = self.share.purge;
        for index in 0..self.shard.subscriptions.len() {
            let subscription = &self.shard.subscriptions[index];
            let due = self.shard.drop_time(subscription, is_shown(&subscription.name), self.started);
            if allowance > 0 && due.is_some_and(|time| time <= self.now) {
                let age = subscription.options.max_backlog_age.filter(|_| !subscription.deleted);
                let dropped = self.drop_backlog(index, age.map_or(Timestamp::MAX, |age| self.now - age), allowance)?;
                allowance -= dropped;

                self.shard.subscriptions_mut()[index].dropped_count += dropped as u64;
                let subscription = &self.shard.subscriptions[index];
                if dropped > 0 && !subscription.deleted {
                    self.effect = Effect::Durable;
                    let (container, subscription) = (&*self.shard.name().container, &*subscription.name);
                    tracing::warn!(
                        ?container,
                        ?subscription,
                        dropped,
                        "max_backlog_age dropped unacknowledged expirations"
                    );
                }
            }
        }
        let is_gone = |subscription: &Subscription| {
            subscription.deleted && subscription.lease_count + subscription.dead_letters.count == 0
        };
        if self.shard.subscriptions.iter().any(is_gone) {
            self.shard.subscriptions_mut().retain(|subscription| !is_gone(subscription));
            self.effect = Effect::Durable;
        }
        Ok(())
    }

    /// Drops up to `limit` events recorded by `cutoff`, and returns how many.
    fn drop_backlog(&mut self, index: usize, cutoff: Timestamp, limit: usize) -> Result<usize> {
        let subscription = self.shard.subscriptions[index].clone();
        let leases = self.storage.leases(self.stored, subscription.id, subscription.first_lease, limit)?;
        let sequences: Vec<Sequence> = leases.iter().map(|lease| lease.sequence).collect();
        let mut backlog = self.storage.events_at(self.stored, &sequences)?;
        if subscription.deleted {
            let letters = subscription.dead_letters;
            if letters.count > 0 {
                for letter in self.storage.leases(self.stored, letters.id, letters.first, limit)? {
                    self.shard.subscriptions_mut()[index].dead_letters.first = letter.sequence;
                    self.change_dead_letter(index, Some(letter), None);
                }
            }
        } else if subscription.options.filter.is_none() {
            backlog.extend(self.events_after(subscription.delivered, limit - leases.len())?);
        }
        for (dropped, event) in backlog.iter().enumerate() {
            let subscription = &mut self.shard.subscriptions_mut()[index];
            subscription.backlog_since = event.record_time;
            if event.record_time > cutoff {
                return Ok(dropped);
            }
            match leases.get(dropped) {
                Some(lease) => {
                    subscription.first_lease = lease.sequence;
                    self.change_lease(index, Some(lease.clone()), None);
                }
                None => subscription.delivered = event.sequence,
            }
        }
        Ok(backlog.len())
    }

    pub(super) fn delete_unneeded_events(&mut self) -> Result<()> {
        let deleted = self.shard.state.log.deleted;
        let until = self.shard.deletable().min(self.stored.state.log.last).min(deleted + self.share.purge as u64);
        let mut unneeded: Vec<Sequence> = self.released.range(..=deleted).copied().chain(deleted + 1..=until).collect();
        self.shard.state.log.deleted = deleted.max(until);

        for (id, count, first) in self.shard.subscriptions.iter().flat_map(Subscription::lease_sets) {
            if count > 0 && unneeded.last().is_some_and(|last| *last >= first) {
                let leases = self.leases_at(id, &unneeded)?;
                unneeded.retain(|sequence| !leases.contains_key(sequence));
            }
        }
        if !unneeded.is_empty() {
            self.removed_events = self.storage.events_at(self.stored, &unneeded)?;
            self.removed_events.iter().for_each(|event| self.shard.state.log.remove(event));
        }
        Ok(())
    }

    /// The log after a point that has not been deleted, this turn's expirations included.
    pub(super) fn events_after(&self, after: Sequence, limit: usize) -> Result<Vec<Event>> {
        let stored_count = usize::try_from(self.stored.state.log.last.saturating_sub(after)).unwrap_or(usize::MAX);
        let mut events = match limit.min(stored_count) {
            0 => Vec::new(),
            count => self.storage.events(self.stored, after, count)?,
        };
        let recent = self.expirations.iter().filter(|event| event.sequence > after);
        events.extend(recent.take(limit - events.len()).cloned());
        Ok(events)
    }
}
