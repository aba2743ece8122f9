//! A shard: the unit of commit. A container has one, which holds all of its items.
//!
//! It has three parts, which are stored apart because they change at different rates. Cloning a
//! shard shares its settings and subscriptions until they are changed.

use std::{sync::Arc, time::Duration};

use super::{
    Error, Index, Name, NewContainer, Policy, Position, Reason, Result, Sequence, Settings, SettingsUpdate, State,
    Subscription, Timestamp, Ttl, quote,
};

/// An idle shard commits the time this often, so that a start can tell idleness from a wrong clock.
const HEARTBEAT: Duration = Duration::from_secs(24 * 60 * 60);
/// After a start nothing is trimmed or dropped for this long, so that subscribers can return.
const GRACE_AFTER_START: Duration = Duration::from_secs(60 * 60);
/// Trimming is never urgent, so it waits this long to share a commit.
const TRIM_SLACK: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub struct Shard {
    /// Its copy of the container's settings.
    pub settings: Arc<Settings>,
    pub state: State,
    /// In the order of their ids.
    pub subscriptions: Arc<Vec<Subscription>>,
}

impl Shard {
    pub fn new(name: Name, container: NewContainer, epoch: u64, now: Timestamp) -> Self {
        let policy = Policy::new(container.default_ttl, now);
        let settings = Settings::new(name, container.partition_key_path, policy, epoch, now);
        let mut shard =
            Self { settings: Arc::new(settings), state: State::new(epoch, now), subscriptions: Arc::default() };
        shard.update(container.others);
        shard
    }

    /// Its container's name.
    pub fn name(&self) -> &Name {
        &self.settings.name
    }

    /// Tells this shard from any other, also from one that had the same name before.
    pub fn id(&self) -> u64 {
        self.settings.epochs.first
    }

    pub fn update(&mut self, update: SettingsUpdate) {
        self.revise_settings().update(update);
        self.state.budget.set_throughput(self.settings.throughput);
    }

    pub fn set_default_ttl(&mut self, default: Option<Ttl>, now: Timestamp) {
        self.revise_settings().policy = self.settings.policy.changed(default, now);
        self.forget_past_ttls();
    }

    /// Forgets the earlier defaults under which no stored item expired.
    pub fn forget_past_ttls(&mut self) {
        if !self.settings.policy.past.is_empty() {
            let mut policy = self.settings.policy.clone();
            policy.forget(self.state.items.heads);
            if policy != self.settings.policy {
                Arc::make_mut(&mut self.settings).policy = policy;
            }
        }
    }

    fn revise_settings(&mut self) -> &mut Settings {
        let settings = Arc::make_mut(&mut self.settings);
        settings.revision = self.state.next_revision();
        settings
    }

    /// No stored item has an earlier deadline.
    pub fn first_deadline(&self) -> Option<Timestamp> {
        let occupied = Index::BOTH.into_iter().zip(self.state.items.heads).filter(|(_, head)| *head != Position::END);
        occupied.filter_map(|(index, head)| self.settings.policy.deadline(index, head.time)).min()
    }

    /// Where the items that are live at `now` begin in `index`.
    pub fn first_live(&self, index: Index, now: Timestamp) -> Position {
        let head = self.state.items.heads[index as usize];
        self.settings.policy.horizon(index, now).map_or(head, |horizon| head.max(Position::after(horizon)))
    }

    /// The ranges of the indexes whose live items a new default would expire at once.
    pub fn would_expire(&self, default: Option<Ttl>, now: Timestamp) -> Vec<(Index, Position, Timestamp)> {
        let proposed = self.settings.policy.changed(default, now);
        let range = |index| Some((index, self.first_live(index, now), proposed.horizon(index, now)?));
        Index::BOTH.into_iter().filter_map(range).filter(|(_, from, until)| from.time <= *until).collect()
    }

    pub fn live_subscriptions(&self) -> impl Iterator<Item = &Subscription> {
        self.subscriptions.iter().filter(|subscription| !subscription.deleted)
    }

    /// A subscription's index in `subscriptions`.
    pub fn find_subscription(&self, name: &Name) -> Result<usize> {
        let found = self.subscriptions.iter().position(|each| !each.deleted && each.name == *name);
        found.ok_or_else(|| {
            let message = format!("the container has no subscription {}; create it first", quote(name));
            Error::new(Reason::SubscriptionNotFound, message)
        })
    }

    pub fn subscriptions_mut(&mut self) -> &mut Vec<Subscription> {
        Arc::make_mut(&mut self.subscriptions)
    }

    /// How far events may be deleted: past retention, and handed out by every subscription.
    pub fn deletable(&self) -> Sequence {
        self.live_subscriptions().map(|subscription| subscription.delivered).fold(self.state.log.trimmed, Sequence::min)
    }

    /// The earliest that an event can pass retention, on a server that `started` then.
    pub fn trim_time(&self, started: Timestamp) -> Option<Timestamp> {
        let log = &self.state.log;
        (log.trimmed < log.last).then(|| age_out(log.retained_since, self.settings.event_retention, started))
    }

    /// The earliest that part of a subscription's backlog can be dropped.
    pub fn drop_time(&self, subscription: &Subscription, started: Timestamp) -> Option<Timestamp> {
        if subscription.deleted {
            return Some(Timestamp(0));
        }
        let age = subscription.max_backlog_age.filter(|_| subscription.backlog_count(&self.state.log) > 0)?;
        Some(age_out(subscription.backlog_since, age, started))
    }

    pub fn heartbeat_time(&self) -> Timestamp {
        self.state.commit_time + HEARTBEAT
    }

    /// When the shard next needs a turn, if no request comes first.
    pub fn wake_time(&self, started: Timestamp, now: Timestamp) -> Timestamp {
        let paid_for = |deadline| self.state.budget.purge_wait().map_or(deadline, |wait| wait.max(deadline));
        let purge = self.first_deadline().map(paid_for);
        let deletion = (self.state.log.deleted < self.deletable()).then_some(now);
        let postdating = self.state.postdating.map(|postdating| postdating.wake_time(now));
        let drops = self.subscriptions.iter().filter_map(|each| self.drop_time(each, started));
        let trims = drops.chain(self.trim_time(started)).map(|time| time + TRIM_SLACK);
        trims.chain(purge).chain(deletion).chain(postdating).fold(self.heartbeat_time(), Timestamp::min)
    }
}

fn age_out(recorded: Timestamp, age: Duration, started: Timestamp) -> Timestamp {
    (recorded + age).max(started + age.min(GRACE_AFTER_START))
}
