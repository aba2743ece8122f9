//! A container's record: its settings, its clock and every counter that a commit moves.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Body, Budget, DeadlineSource, Epochs, Error, Event, Expiration, Header, Index, Item, Name, PartitionKeyPath,
    Policy, Position, Reason, Result, Revision, Sequence, Subscription, Throughput, Timestamp, Ttl, quote,
};

const DEFAULT_RETENTION: Duration = Duration::from_secs(24 * 60 * 60);
/// After a start nothing is trimmed or dropped for this long, so that subscribers can return.
const GRACE_AFTER_START: Duration = Duration::from_secs(60 * 60);
/// Trimming is never urgent, so it waits this long to share a commit.
const TRIM_SLACK: Duration = Duration::from_secs(1);

/// What a new container is given.
#[derive(Clone, Debug)]
pub struct Settings {
    pub partition_key_path: PartitionKeyPath,
    pub default_ttl: Option<Ttl>,
    pub others: SettingsUpdate,
}

/// The settings that an update can change. `None` leaves one as it is.
#[derive(Clone, Copy, Debug, Default)]
pub struct SettingsUpdate {
    pub throughput: Option<Throughput>,
    pub key_only_events: Option<bool>,
    pub event_retention: Option<Duration>,
}

/// Where a container's log of expirations stands. `swept <= trimmed <= last`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Log {
    pub last: Sequence,
    pub last_time: Timestamp,
    /// Events up to here are past retention, and cannot be watched.
    pub trimmed: Sequence,
    /// No event after `trimmed` was recorded before this.
    pub retained_since: Timestamp,
    /// Events up to here have been deleted, except those with a lease on them.
    pub swept: Sequence,
    pub stored_count: u64,
    pub stored_bytes: u64,
}

impl Log {
    pub fn count_in(&mut self, event: &Event) {
        self.stored_count += 1;
        self.stored_bytes += u64::from(event.body_bytes());
    }

    pub fn count_out(&mut self, event: &Event) {
        self.stored_count -= 1;
        self.stored_bytes -= u64::from(event.body_bytes());
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Container {
    pub name: Name,
    pub partition_key_path: PartitionKeyPath,
    pub create_time: Timestamp,
    pub epochs: Epochs,
    pub policy: Policy,
    pub budget: Budget,
    pub key_only_events: bool,
    pub event_retention: Duration,
    /// The revision of the settings, for their etag.
    pub settings_revision: Revision,
    /// The time of the last durable commit. What had expired by then is expired for good.
    pub time: Timestamp,
    pub last_revision: Revision,
    /// Stored items, expired or not.
    pub item_count: u64,
    pub item_bytes: u64,
    pub index_counts: [u64; 2],
    /// Each index has no entry before its head. Scans start here, past what has been deleted.
    pub heads: [Position; 2],
    pub log: Log,
    pub subscriptions: Vec<Subscription>,
    /// Changes whenever a waiting subscriber should look again.
    pub signal: u64,
    /// Set while a restore is filling the container.
    pub restoring: bool,
}

impl Container {
    pub fn new(name: Name, settings: Settings, epoch: u64, now: Timestamp) -> Self {
        let mut container = Self {
            name,
            partition_key_path: settings.partition_key_path,
            create_time: now,
            epochs: Epochs::new(epoch),
            policy: Policy::new(settings.default_ttl, now),
            budget: Budget::new(Throughput::default(), now),
            key_only_events: false,
            event_retention: DEFAULT_RETENTION,
            settings_revision: 0,
            time: now,
            last_revision: 0,
            item_count: 0,
            item_bytes: 0,
            index_counts: [0; 2],
            heads: [Position::END; 2],
            log: Log {
                last: 0,
                last_time: now,
                trimmed: 0,
                retained_since: now,
                swept: 0,
                stored_count: 0,
                stored_bytes: 0,
            },
            subscriptions: Vec::new(),
            signal: epoch,
            restoring: false,
        };
        container.update(settings.others);
        container
    }

    pub fn identity(&self) -> u64 {
        self.epochs.identity()
    }

    pub fn etag(&self) -> String {
        self.epochs.etag(self.settings_revision)
    }

    pub fn check_etag(&self, etag: Option<&str>) -> Result<()> {
        match etag {
            Some(etag) if etag != self.etag() => Err(Error::stale_etag("container")),
            _ => Ok(()),
        }
    }

    pub fn check_restored(&self) -> Result<()> {
        if self.restoring {
            let message = "a restore into this store has not finished; wait for it, or run it again";
            return Err(Error::new(Reason::Restoring, message));
        }
        Ok(())
    }

    pub fn next_revision(&mut self) -> Revision {
        self.last_revision += 1;
        self.last_revision
    }

    pub fn update(&mut self, update: SettingsUpdate) {
        self.budget.set_throughput(update.throughput.unwrap_or(self.budget.throughput()));
        self.key_only_events = update.key_only_events.unwrap_or(self.key_only_events);
        self.event_retention = update.event_retention.unwrap_or(self.event_retention);
        self.settings_revision = self.next_revision();
    }

    pub fn set_default_ttl(&mut self, default: Option<Ttl>, now: Timestamp) {
        self.policy = self.policy.changed(default, now);
        self.policy.forget(self.heads);
        self.settings_revision = self.next_revision();
    }

    pub fn deadline(&self, header: &Header) -> Option<Timestamp> {
        let (index, position) = header.position()?;
        self.policy.deadline(index, position.time)
    }

    pub fn is_expired(&self, header: &Header, now: Timestamp) -> bool {
        self.deadline(header).is_some_and(|deadline| deadline <= now)
    }

    /// No stored item has an earlier deadline.
    pub fn first_deadline(&self) -> Option<Timestamp> {
        let occupied = Index::BOTH.into_iter().zip(self.heads).filter(|(_, head)| *head != Position::END);
        occupied.filter_map(|(index, head)| self.policy.deadline(index, head.time)).min()
    }

    /// Where the items that are live at `now` begin in `index`.
    pub fn first_live(&self, index: Index, now: Timestamp) -> Position {
        let head = self.heads[index as usize];
        self.policy.horizon(index, now).map_or(head, |horizon| head.max(Position::after(horizon)))
    }

    /// The stretches of the indexes whose live items a new default would expire at once.
    pub fn doomed_by(&self, default: Option<Ttl>, now: Timestamp) -> Vec<(Index, Position, Timestamp)> {
        let proposed = self.policy.changed(default, now);
        let stretch = |index| Some((index, self.first_live(index, now), proposed.horizon(index, now)?));
        Index::BOTH.into_iter().filter_map(stretch).filter(|(_, from, until)| from.time <= *until).collect()
    }

    pub fn count_in(&mut self, header: &Header) {
        self.item_count += 1;
        self.item_bytes += u64::from(header.bytes);
        if let Some((index, position)) = header.position() {
            self.index_counts[index as usize] += 1;
            self.heads[index as usize] = self.heads[index as usize].min(position);
        }
    }

    pub fn count_out(&mut self, header: &Header) {
        self.item_count -= 1;
        self.item_bytes -= u64::from(header.bytes);
        if let Some((index, _)) = header.position() {
            self.index_counts[index as usize] -= 1;
            if self.index_counts[index as usize] == 0 {
                self.heads[index as usize] = Position::END;
            }
        }
    }

    pub fn item(&self, header: Header, body: Body) -> Item {
        let source = match (self.policy.default_ttl(), header.ttl) {
            (None, _) => DeadlineSource::TtlOff,
            (_, None) => DeadlineSource::ContainerDefault,
            _ => DeadlineSource::ItemTtl,
        };
        Item {
            etag: self.epochs.etag(header.revision),
            deadline: self.deadline(&header),
            source: Some(source),
            header,
            body,
        }
    }

    pub fn expiration(&self, event: Event, body: Body) -> Expiration {
        let etag = self.epochs.etag(event.item.revision);
        Expiration {
            cursor: self.epochs.cursor(event.sequence),
            item: Item { header: event.item, body, etag, deadline: Some(event.deadline), source: None },
            record_time: event.record_time,
        }
    }

    pub fn live_subscriptions(&self) -> impl Iterator<Item = &Subscription> {
        self.subscriptions.iter().filter(|subscription| !subscription.deleted)
    }

    /// A subscription's place in `subscriptions`.
    pub fn find_subscription(&self, name: &Name) -> Result<usize> {
        let found = self.subscriptions.iter().position(|each| !each.deleted && each.name == *name);
        found.ok_or_else(|| {
            let message = format!("the container has no subscription {}; create it first", quote(name));
            Error::new(Reason::SubscriptionNotFound, message)
        })
    }

    /// How far events may be deleted: past retention, and handed out by every subscription.
    pub fn sweepable(&self) -> Sequence {
        self.live_subscriptions().map(|subscription| subscription.delivered).fold(self.log.trimmed, Sequence::min)
    }

    /// The earliest that an event can pass retention, on a server that `started` then.
    pub fn trim_time(&self, started: Timestamp) -> Option<Timestamp> {
        (self.log.trimmed < self.log.last).then(|| age_out(self.log.retained_since, self.event_retention, started))
    }

    /// The earliest that part of a subscription's backlog can be dropped.
    pub fn drop_time(&self, subscription: &Subscription, started: Timestamp) -> Option<Timestamp> {
        if subscription.deleted {
            return Some(Timestamp(0));
        }
        let age = subscription.max_backlog_age.filter(|_| subscription.backlog_count(&self.log) > 0)?;
        Some(age_out(subscription.backlog_since, age, started))
    }

    /// When the container next needs a turn, if no request comes first.
    pub fn wake_time(&self, started: Timestamp) -> Option<Timestamp> {
        let purge =
            self.first_deadline().map(|deadline| self.budget.purge_wait().map_or(deadline, |wait| wait.max(deadline)));
        let sweep = (self.log.swept < self.sweepable()).then_some(Timestamp(0));
        let drops = self.subscriptions.iter().filter_map(|each| self.drop_time(each, started));
        let trims = drops.chain(self.trim_time(started)).map(|time| time + TRIM_SLACK);
        trims.chain(purge).chain(sweep).min()
    }
}

fn age_out(recorded: Timestamp, age: Duration, started: Timestamp) -> Timestamp {
    (recorded + age).max(started + age.min(GRACE_AFTER_START))
}
