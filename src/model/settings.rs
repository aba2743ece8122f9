//! A container's settings: what admins choose, and what seldom changes.

use std::{sync::Arc, time::Duration};

use super::{
    Body, ChangeFeed, Cursor, DeadlineSource, Epochs, Error, Event, Expiration, Header, IndexDefinition, IndexState,
    Item, Name, Pass, Policy, Reason, Result, Revision, Schema, SecondaryIndex, ShardName, Throughput, Timestamp, Ttl,
    quote,
};

pub const DEFAULT_RETENTION: Duration = Duration::from_secs(24 * 60 * 60);

/// What a new container is given.
#[derive(Clone, Debug, Default)]
pub struct NewContainer {
    pub schema: Arc<Schema>,
    pub default_ttl: Option<Ttl>,
    pub others: SettingsUpdate,
    /// They are ready from the start.
    pub indexes: Vec<IndexDefinition>,
}

/// The settings that an update can change. `None` leaves one as it is.
#[derive(Clone, Debug, Default)]
pub struct SettingsUpdate {
    pub definition: Option<Arc<str>>,
    pub throughput: Option<Throughput>,
    pub key_only_events: Option<bool>,
    pub event_retention: Option<Duration>,
    pub change_feed: Option<ChangeFeed>,
}

/// Each shard has a copy, with epochs, a revision and a history of the default that are its own.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub name: ShardName,
    pub schema: Arc<Schema>,
    pub create_time: Timestamp,
    pub epochs: Epochs,
    pub policy: Policy,
    /// Of the whole container.
    pub throughput: Throughput,
    pub key_only_events: bool,
    pub event_retention: Duration,
    pub change_feed: ChangeFeed,
    /// Gives the older items their entries in the feed, or once that is off takes all entries away.
    pub feed_pass: Option<Pass>,
    /// Names this version of the settings, in their etag. Callers see the first shard's.
    pub revision: Revision,
    /// Set while a restore is filling the container.
    pub restoring: bool,
    pub indexes: Vec<SecondaryIndex>,
    /// What a Cosmos DB client said of the container beyond these settings, as JSON. Only that front reads it.
    pub definition: Arc<str>,
}

impl Settings {
    pub fn new(name: ShardName, schema: Arc<Schema>, policy: Policy, epoch: u64, now: Timestamp) -> Self {
        Self {
            name,
            schema,
            create_time: now,
            epochs: Epochs::new(epoch),
            policy,
            throughput: Throughput::default(),
            key_only_events: false,
            event_retention: DEFAULT_RETENTION,
            change_feed: ChangeFeed::Off,
            feed_pass: None,
            revision: 0,
            restoring: false,
            indexes: Vec::new(),
            definition: Arc::default(),
        }
    }

    /// `Shard::update` sets the change feed, which has state too.
    pub(super) fn update(&mut self, update: &SettingsUpdate) {
        self.definition = update.definition.as_ref().unwrap_or(&self.definition).clone();
        self.throughput = update.throughput.unwrap_or(self.throughput);
        self.key_only_events = update.key_only_events.unwrap_or(self.key_only_events);
        self.event_retention = update.event_retention.unwrap_or(self.event_retention);
    }

    /// Tells the container from any other, also from one that had the same name before.
    pub fn container_id(&self) -> u64 {
        self.epochs.first.wrapping_sub(self.name.number.into())
    }

    pub fn shard_throughput(&self) -> Throughput {
        self.throughput.share(self.name.number, self.schema.shard_count)
    }

    pub fn etag(&self) -> String {
        self.epochs.etag(self.revision).into()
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

    /// Those that callers see.
    pub fn live_indexes(&self) -> impl Iterator<Item = &SecondaryIndex> {
        self.indexes.iter().filter(|index| index.state != IndexState::Deleted)
    }

    pub fn maintained_indexes(&self) -> impl Iterator<Item = &SecondaryIndex> {
        self.indexes.iter().filter(|index| index.is_maintained())
    }

    pub fn find_index(&self, name: &Name) -> Result<&SecondaryIndex> {
        self.live_indexes().find(|index| index.definition.name == *name).ok_or_else(|| {
            Error::new(Reason::IndexNotFound, format!("the container has no index {}; create it first", quote(name)))
        })
    }

    /// For a shard that is about to be loaded afresh, with entries in the maintained indexes alone. A build
    /// starts again, since another backend has the items in another order.
    pub fn restart_passes(&mut self) {
        self.feed_pass = self.feed_pass.as_ref().map(|_| Pass::START);
        self.indexes.retain(|index| index.state != IndexState::Deleted);
        for index in &mut self.indexes {
            index.pass = (index.state == IndexState::Building && index.is_maintained()).then_some(Pass::START);
        }
    }

    /// The earlier of the end of its TTL and its absolute deadline.
    pub fn deadline(&self, header: &Header) -> Option<Timestamp> {
        let by_ttl = header.ttl_position().and_then(|(index, position)| self.policy.deadline(index, position));
        by_ttl.into_iter().chain(header.expire_at).min()
    }

    pub fn is_expired(&self, header: &Header, now: Timestamp) -> bool {
        self.deadline(header).is_some_and(|deadline| deadline <= now)
    }

    /// A stored item as callers see it.
    pub fn item(&self, header: Header, body: Body) -> Item {
        let (etag, deadline) = (self.epochs.etag(header.revision), self.deadline(&header));
        let source = match (self.policy.default_ttl(), header.ttl) {
            _ if deadline.is_some() && deadline == header.expire_at => DeadlineSource::ExpireAt,
            (None, _) => DeadlineSource::TtlOff,
            (_, None) => DeadlineSource::ContainerDefault,
            _ => DeadlineSource::ItemTtl,
        };
        Item { etag, deadline, source: Some(source), header, body }
    }

    /// A stored event as subscribers see it. It has no `body` if that is damaged.
    pub fn expiration(&self, event: Event, body: Option<Body>) -> Expiration {
        let (etag, is_damaged, body) =
            (self.epochs.etag(event.item.revision), body.is_none(), body.unwrap_or_default());
        Expiration {
            shard: self.name.number,
            sequence: event.sequence,
            cursor: Cursor::after(
                &self.epochs,
                event.sequence,
                (self.schema.shard_count > 1).then_some((self.name.number, event.record_time)),
            ),
            item: Item { header: event.item, body, etag, deadline: Some(event.deadline), source: None },
            is_damaged,
            record_time: event.record_time,
        }
    }
}
