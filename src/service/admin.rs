//! The control plane: containers and their TTL.

use std::{ops::Deref, sync::Arc, time::Duration};

use super::{
    audit,
    call::Call,
    monitor::{Monitor, SETTING_RANGE},
};
use crate::{
    access::Role,
    model::{
        ChangeFeed, Error, IndexDefinition, NewContainer, Reason, Result, Schema, Settings, SettingsUpdate, Throughput,
        Timestamp, Ttl, checked_duration, limits,
    },
    store::Admin,
};

/// The end of the year 9000: with the longest TTL on top, a deadline still fits a protobuf timestamp.
const LATEST_TEST_TIME: Duration = Duration::from_secs(221_876_928_000);

/// A call that may manage one container, and so may also look at it.
pub struct Administrator(pub(super) Monitor);

impl Deref for Administrator {
    type Target = Monitor;

    fn deref(&self) -> &Monitor {
        &self.0
    }
}

/// The settings that an update can change, not yet checked. `None` leaves one as it is.
#[derive(Default)]
pub struct ContainerOptions {
    pub request_units_per_second: Option<i32>,
    pub key_only_events: Option<bool>,
    pub event_retention: Option<Duration>,
    pub definition: Option<Arc<str>>,
    pub change_feed: Option<ChangeFeed>,
}

pub struct TtlChange {
    /// `None` turns TTL off.
    pub default: Option<Ttl>,
    pub force: bool,
    pub etag: Option<String>,
    /// Changes nothing, and counts the items that would expire.
    pub validate_only: bool,
}

impl ContainerOptions {
    fn check(self) -> Result<SettingsUpdate> {
        Ok(SettingsUpdate {
            definition: self.definition,
            throughput: self.request_units_per_second.map(Throughput::new).transpose()?,
            key_only_events: self.key_only_events,
            event_retention: checked_duration("event_retention", self.event_retention, SETTING_RANGE)?,
            change_feed: self.change_feed,
        })
    }
}

impl Call {
    pub fn admin(self, container: &str) -> Result<Administrator> {
        Ok(Administrator(Monitor { name: self.admit(Role::Admin, container)?, call: self }))
    }

    /// Moves a test clock, and returns the new time.
    pub fn advance_time(&self, duration: Option<Duration>) -> Result<Timestamp> {
        self.caller.require(Role::Admin).and_then(|()| self.caller.require_unscoped())?;
        let clock = self.store.clock().manual().ok_or_else(|| {
            Error::new(Reason::NoTestClock, "this server runs on the real clock; start one with --test-clock")
        })?;
        let left = (std::time::UNIX_EPOCH + LATEST_TEST_TIME).duration_since(clock.now()).unwrap_or_default();
        clock.advance(
            checked_duration("duration", duration, Duration::ZERO..=limits::DURATION.min(left))?.unwrap_or_default(),
        );
        Ok(self.store.now())
    }
}

impl Administrator {
    pub async fn create(
        &self,
        schema: Schema,
        default_ttl: Option<Ttl>,
        options: ContainerOptions,
        indexes: Vec<IndexDefinition>,
    ) -> Result<Arc<Settings>> {
        if indexes.len() > limits::INDEXES {
            return Err(Error::too_many_indexes());
        }
        let container = NewContainer { schema: Arc::new(schema), default_ttl, others: options.check()?, indexes };
        container.others.throughput.unwrap_or_default().check_division(container.schema.shard_count)?;
        let SettingsUpdate { change_feed, key_only_events, .. } = container.others;
        change_feed.unwrap_or_default().check_with(key_only_events.unwrap_or_default())?;
        self.change(Admin::Create(container), None).await
    }

    pub async fn update(&self, options: ContainerOptions, etag: Option<String>) -> Result<Arc<Settings>> {
        self.change(Admin::Update(options.check()?), etag).await
    }

    /// Makes an update and a forced change of the default in one commit.
    pub async fn redefine(
        &self,
        default: Option<Ttl>,
        options: ContainerOptions,
        etag: Option<String>,
    ) -> Result<Arc<Settings>> {
        self.change(Admin::Redefine { default, update: options.check()? }, etag).await
    }

    pub async fn delete(&self, force: bool, etag: Option<String>) -> Result<()> {
        self.change(Admin::Delete { force }, etag).await.map(drop)
    }

    /// Returns the settings after the change, and the count if it was only validated.
    pub async fn change_ttl(&self, change: TtlChange) -> Result<(Arc<Settings>, Option<u64>)> {
        let TtlChange { default, force, etag, validate_only } = change;
        if validate_only {
            let (settings, count) = self.call.store.preview_default_ttl(&self.name, default, etag).await?;
            return Ok((settings, Some(count)));
        }
        Ok((self.change(Admin::SetDefaultTtl { default, force }, etag).await?, None))
    }

    pub(super) async fn change(&self, change: Admin, etag: Option<String>) -> Result<Arc<Settings>> {
        let witness = audit::witness(&self.call.caller, &self.name);
        self.call.store.administer(&self.name, change, etag, Some(witness)).await
    }
}
