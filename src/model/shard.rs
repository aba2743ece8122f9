//! A shard: the unit of commit. It holds a fixed share of a container's partitions.
//!
//! It has three parts, which are stored apart because they change at different rates. Cloning a
//! shard shares its settings and subscriptions until they are changed.

use std::{sync::Arc, time::Duration};

use super::{
    AckId, ChangeFeed, ChangeLog, Error, Feed, Header, Index, IndexDefinition, IndexState, Name, NewContainer, Pass,
    Period, Policy, Position, Reason, Result, SecondaryIndex, Sequence, Settings, SettingsUpdate, ShardName, State,
    Subscription, Timestamp, Ttl, quote,
};

/// An idle shard commits the time this often, so that a start can tell idleness from a wrong clock.
const HEARTBEAT: Duration = Duration::from_secs(24 * 60 * 60);
/// After a start nothing is trimmed or dropped for this long, so that subscribers can return.
const GRACE_AFTER_START: Duration = Duration::from_secs(60 * 60);
/// Trimming is never urgent, so it waits this long to share a commit.
const TRIM_SLACK: Duration = Duration::from_secs(1);
/// Filters, pushes and the end of a build run beside the actor, on the node that made the last commit. While they have work
/// the shard takes a turn this often, so that another node takes over if that one dies.
const HANDOVER_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub struct Shard {
    /// Its copy of the container's settings.
    pub settings: Arc<Settings>,
    pub state: State,
    /// In the order of their ids.
    pub subscriptions: Arc<Vec<Subscription>>,
}

impl Shard {
    /// `container_id` is random, and the same for all the shards of a container.
    pub fn new(name: ShardName, container: &NewContainer, container_id: u64, now: Timestamp) -> Self {
        let (policy, epoch) = (Policy::new(container.default_ttl, now), container_id.wrapping_add(name.number.into()));
        let settings = Settings::new(name, container.schema.clone(), policy, epoch, now);
        let mut shard =
            Self { settings: Arc::new(settings), state: State::new(epoch, now), subscriptions: Arc::default() };
        shard.update(&container.others, now);
        let ready = |(id, definition): (u8, &IndexDefinition)| SecondaryIndex {
            state: IndexState::Ready,
            pass: None,
            ..SecondaryIndex::new(id, definition.clone())
        };
        shard.indexes_mut().extend((0..u8::MAX).zip(&container.indexes).map(ready));
        shard
    }

    pub fn name(&self) -> &ShardName {
        &self.settings.name
    }

    /// Tells this shard from any other, also from one that had the same name before.
    pub fn id(&self) -> u64 {
        self.settings.epochs.first
    }

    /// Unlike [`Self::id`], this also tells the shard from a copy of it that a restore has put in its place.
    /// What a node remembers of a shard is keyed by this.
    pub fn epoch(&self) -> u64 {
        self.settings.epochs.present()
    }

    pub fn container_id(&self) -> u64 {
        self.settings.container_id()
    }

    pub fn update(&mut self, update: &SettingsUpdate, now: Timestamp) {
        if let Some(feed) = update.change_feed.filter(|feed| *feed != self.settings.change_feed) {
            self.set_change_feed(feed, now);
        }
        self.revise_settings().update(update);
        self.state.budget.set_throughput(self.settings.shard_throughput());
    }

    fn set_change_feed(&mut self, new: ChangeFeed, now: Timestamp) {
        let (was_kept, last) = (self.keeps_feed(), self.state.last_revision);
        Arc::make_mut(&mut self.settings).change_feed = new;
        let State { feed, log, .. } = &mut self.state;
        if new == ChangeFeed::AllVersions {
            // What is left of an earlier log stays unreadable, and goes on being deleted.
            let (deleted, count, body_bytes, released_event) = feed
                .log
                .map_or((last, 0, 0, log.last), |old| (old.deleted, old.count, old.body_bytes, old.released_event));
            let (trimmed, trimmed_time, retained_since) = (last, now, now);
            feed.log =
                Some(ChangeLog { trimmed, trimmed_time, retained_since, deleted, count, body_bytes, released_event });
        }
        if !was_kept {
            (feed.since, feed.since_time) = (last, now);
        }
        if was_kept != self.keeps_feed() {
            self.begin_feed_pass();
        }
        self.close_empty_change_log();
        self.state.wake_feed_readers();
    }

    /// For a shard that is loaded with its items, and without its feed's entries.
    pub fn restart_feed(&mut self) {
        let feed = std::mem::take(&mut Arc::make_mut(&mut self.settings).change_feed);
        (self.state.feed, Arc::make_mut(&mut self.settings).feed_pass) = (Feed::OFF, None);
        if feed != ChangeFeed::Off {
            self.set_change_feed(feed, self.state.floor);
        }
    }

    /// Ends a log that has been emptied, unless all versions are still kept.
    pub fn close_empty_change_log(&mut self) {
        let Some(log) = self.state.feed.log.as_mut().filter(|log| log.count == 0) else { return };
        log.deleted = log.trimmed;
        if self.settings.change_feed != ChangeFeed::AllVersions {
            self.state.feed.log = None;
            if !self.keeps_feed() {
                self.begin_feed_pass();
            }
        }
    }

    fn begin_feed_pass(&mut self) {
        Arc::make_mut(&mut self.settings).feed_pass = (self.state.items.count > 0).then_some(Pass::START);
    }

    /// Whether a write gives its item an entry in the feed.
    pub fn keeps_feed(&self) -> bool {
        self.settings.change_feed != ChangeFeed::Off || self.is_logging()
    }

    /// Whether the change feed has a log, which takes every version of every item.
    pub fn is_logging(&self) -> bool {
        self.state.feed.log.is_some()
    }

    pub fn may_have_feed_entries(&self) -> bool {
        self.keeps_feed() || self.settings.feed_pass.is_some()
    }

    pub fn set_default_ttl(&mut self, default: Option<Ttl>, now: Timestamp) {
        self.revise_settings().policy = self.settings.policy.changed(default, now, self.state.last_revision);
        // Items that the purge has stepped over may have expired in the period that has just ended.
        self.state.items.heads = Index::ALL.map(|index| self.state.items.first(index));
        self.forget_past_ttls();
    }

    /// The settings as they would be after a change of the default.
    pub fn proposed(&self, default: Option<Ttl>, now: Timestamp) -> Settings {
        let policy = self.settings.policy.changed(default, now, self.state.last_revision);
        Settings { policy, ..Settings::clone(&self.settings) }
    }

    pub fn add_item(&mut self, header: &Header) {
        let (policy, items) = (&self.settings.policy, &mut self.state.items);
        items.add(header);
        for (index, position) in header.positions() {
            let is_spared_by = |period: &Period| period.last_revision < header.revision;
            let is_among_expired = policy.past_horizon(index) >= Some(position.time);
            if is_among_expired && policy.past.iter().any(is_spared_by) {
                items.backdated[index as usize] = items.backdated[index as usize].min(position);
            }
            // If an import kept moving the head back, the purge would never get past the items that it brought.
            if !(is_among_expired && policy.past.iter().all(is_spared_by)) {
                items.heads[index as usize] = items.heads[index as usize].min(position);
            }
        }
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
        if self.settings.policy.past.is_empty() {
            let items = &mut self.state.items;
            (items.heads, items.backdated) = (Index::ALL.map(|index| items.first(index)), [Position::END; 3]);
        }
    }

    fn revise_settings(&mut self) -> &mut Settings {
        let settings = Arc::make_mut(&mut self.settings);
        settings.revision = self.state.next_revision();
        settings
    }

    /// No stored item has an earlier deadline, unless this has passed.
    pub fn first_deadline(&self) -> Option<Timestamp> {
        let occupied = Index::ALL.into_iter().zip(self.state.items.heads).filter(|(_, head)| *head != Position::END);
        occupied.filter_map(|(index, head)| self.settings.policy.deadline(index, Position { number: 0, ..head })).min()
    }

    /// No item that is live at `now` lies before this in `index`.
    pub fn first_live(&self, index: Index, now: Timestamp) -> Position {
        let head = self.state.items.heads[index as usize];
        let first = self.settings.policy.horizon(index, now).map_or(head, |horizon| head.max(Position::after(horizon)));
        first.min(self.state.items.backdated[index as usize])
    }

    pub fn live_subscriptions(&self) -> impl Iterator<Item = &Subscription> {
        self.subscriptions.iter().filter(|subscription| !subscription.deleted)
    }

    /// The live ones, or `only` that of one name.
    pub fn chosen_subscriptions(&self, only: Option<&Name>) -> impl Iterator<Item = &Subscription> {
        self.live_subscriptions().filter(move |each| only.is_none_or(|only| each.name == *only))
    }

    /// A subscription's index in `subscriptions`.
    pub fn find_subscription(&self, name: &Name) -> Result<usize> {
        let found = self.subscriptions.iter().position(|each| !each.deleted && each.name == *name);
        found.ok_or_else(|| {
            let message = format!("the container has no subscription {}; create it first", quote(name));
            Error::new(Reason::SubscriptionNotFound, message)
        })
    }

    /// Refuses an ack id that a subscription did not give out. One from before a seek passes.
    pub fn check_ack_id(&self, subscription: &Subscription, id: &AckId) -> Result<()> {
        let is_its_own = (id.subscription == subscription.id && id.sequence <= subscription.delivered)
            || subscription.earlier_ids.contains(&id.subscription);
        if is_its_own && (id.epoch, id.shard) == (self.settings.epochs.present(), self.name().number) {
            return Ok(());
        }
        Err(Error::new(
            Reason::ForeignAckId,
            "an ack id is from another subscription, or from before a restore; pull again",
        ))
    }

    pub fn subscriptions_mut(&mut self) -> &mut Vec<Subscription> {
        Arc::make_mut(&mut self.subscriptions)
    }

    pub fn indexes_mut(&mut self) -> &mut Vec<SecondaryIndex> {
        &mut Arc::make_mut(&mut self.settings).indexes
    }

    /// How far events may be deleted: past retention, handed out by every subscription, and not in the feed.
    pub fn deletable(&self) -> Sequence {
        let delivered = self.live_subscriptions().map(|subscription| subscription.delivered);
        delivered.chain(self.state.feed.log.map(|log| log.released_event)).fold(self.state.log.trimmed, Sequence::min)
    }

    /// When the log is next trimmed, on a server that `started` then. A busy shard does that once in a while, and not in
    /// every turn.
    pub fn trim_time(&self, started: Timestamp) -> Option<Timestamp> {
        let log = &self.state.log;
        (log.trimmed < log.last)
            .then(|| age_out(log.retained_since, self.settings.event_retention, started) + TRIM_SLACK)
    }

    /// When the change log is next trimmed, which is also once in a while.
    pub fn change_trim_time(&self, started: Timestamp) -> Option<Timestamp> {
        let log = self.state.feed.log.filter(|log| log.count > 0)?;
        Some(match self.settings.change_feed == ChangeFeed::AllVersions && log.deleted == log.trimmed {
            true => age_out(log.retained_since, self.settings.event_retention, started) + TRIM_SLACK,
            false => Timestamp(0),
        })
    }

    /// When part of a subscription's backlog is next dropped. That is put off as trimming is, unless the backlog
    /// `is_shown`: a pull must not be given what is too old.
    pub fn drop_time(&self, subscription: &Subscription, is_shown: bool, started: Timestamp) -> Option<Timestamp> {
        if subscription.deleted {
            return Some(Timestamp(0));
        }
        let age = subscription.options.max_backlog_age.filter(|_| subscription.backlog_count(&self.state.log) > 0)?;
        Some(age_out(subscription.backlog_since, age, started) + if is_shown { Duration::ZERO } else { TRIM_SLACK })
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
        let drops = self.subscriptions.iter().filter_map(|each| self.drop_time(each, false, started));
        let trims = drops.chain(self.trim_time(started));
        let deliveries = self.live_subscriptions().flat_map(|subscription| {
            let (log, again) = (&self.state.log, now + HANDOVER_INTERVAL);
            let push = subscription.options.push.as_ref().map(|_| subscription.ready_time(log));
            let push = push.map(|time| if time <= now { again } else { time });
            let filter = subscription.is_filter_behind(log).then_some(again);
            [push, filter, subscription.dead_letter_pass.map(|pass| pass.from.time)].into_iter().flatten()
        });
        let pass = self.settings.indexes.iter().filter_map(|index| Some(index.pass.as_ref()?.resume_time.max(now)));
        let verdict = self.settings.indexes.iter().any(SecondaryIndex::awaits_verdict).then(|| now + HANDOVER_INTERVAL);
        let times = trims.chain(purge).chain(deletion).chain(postdating).chain(deliveries).chain(pass).chain(verdict);
        let feed_pass = self.settings.feed_pass.as_ref().map(|pass| pass.resume_time);
        let feed = self.change_trim_time(started).into_iter().chain(feed_pass).map(|time| time.max(now));
        times.chain(feed).fold(self.heartbeat_time(), Timestamp::min)
    }
}

fn age_out(recorded: Timestamp, age: Duration, started: Timestamp) -> Timestamp {
    (recorded + age).max(started + age.min(GRACE_AFTER_START))
}
