//! A container's settings: what admins choose, and what seldom changes.

use std::time::Duration;

use super::{
    Body, DeadlineSource, Epochs, Error, Event, Expiration, Header, Item, Name, PartitionKeyPath, Policy, Reason,
    Result, Revision, Throughput, Timestamp, Ttl,
};

const DEFAULT_RETENTION: Duration = Duration::from_secs(24 * 60 * 60);

/// What a new container is given.
#[derive(Clone, Debug)]
pub struct NewContainer {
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

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub name: Name,
    pub partition_key_path: PartitionKeyPath,
    pub create_time: Timestamp,
    pub epochs: Epochs,
    pub policy: Policy,
    pub throughput: Throughput,
    pub key_only_events: bool,
    pub event_retention: Duration,
    /// Names this version of the settings, in their etag.
    pub revision: Revision,
    /// Set while a restore is filling the container.
    pub restoring: bool,
}

impl Settings {
    pub fn new(name: Name, partition_key_path: PartitionKeyPath, policy: Policy, epoch: u64, now: Timestamp) -> Self {
        Self {
            name,
            partition_key_path,
            create_time: now,
            epochs: Epochs::new(epoch),
            policy,
            throughput: Throughput::default(),
            key_only_events: false,
            event_retention: DEFAULT_RETENTION,
            revision: 0,
            restoring: false,
        }
    }

    pub fn update(&mut self, update: SettingsUpdate) {
        self.throughput = update.throughput.unwrap_or(self.throughput);
        self.key_only_events = update.key_only_events.unwrap_or(self.key_only_events);
        self.event_retention = update.event_retention.unwrap_or(self.event_retention);
    }

    pub fn etag(&self) -> String {
        self.epochs.etag(self.revision)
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

    pub fn deadline(&self, header: &Header) -> Option<Timestamp> {
        let (index, position) = header.position()?;
        self.policy.deadline(index, position.time)
    }

    pub fn is_expired(&self, header: &Header, now: Timestamp) -> bool {
        self.deadline(header).is_some_and(|deadline| deadline <= now)
    }

    /// A stored item as callers see it.
    pub fn item(&self, header: Header, body: Body) -> Item {
        let source = match (self.policy.default_ttl(), header.ttl) {
            (None, _) => DeadlineSource::TtlOff,
            (_, None) => DeadlineSource::ContainerDefault,
            _ => DeadlineSource::ItemTtl,
        };
        let (etag, deadline) = (self.epochs.etag(header.revision), self.deadline(&header));
        Item { etag, deadline, source: Some(source), header, body }
    }

    /// A stored event as subscribers see it. It has no `body` if that is damaged.
    pub fn expiration(&self, event: Event, body: Option<Body>) -> Expiration {
        let (etag, is_damaged, body) =
            (self.epochs.etag(event.item.revision), body.is_none(), body.unwrap_or_default());
        Expiration {
            cursor: self.epochs.cursor(event.sequence),
            item: Item { header: event.item, body, etag, deadline: Some(event.deadline), source: None },
            is_damaged,
            record_time: event.record_time,
        }
    }
}
