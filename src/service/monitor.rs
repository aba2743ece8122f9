//! The control plane's reads: settings and statistics, and nothing of any item.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use super::call::Call;
use crate::{
    access::Role,
    model::{Error, Name, Reason, Result, SecondaryIndex, Settings, Ttl, checked_duration, limits},
    store::{Forecast, Stats, SubscriptionStats},
};

pub(super) const SETTING_RANGE: RangeInclusive<Duration> = Duration::from_secs(1)..=limits::DURATION;
const DEFAULT_HORIZON: Duration = Duration::from_secs(24 * 60 * 60);
const DEFAULT_BUCKETS: u32 = 48;
const BUCKETS: u32 = 500;

/// A call that may look at one container.
pub struct Monitor {
    pub(super) call: Call,
    pub(super) name: Name,
}

impl Call {
    pub fn monitor(self, container: &str) -> Result<Monitor> {
        Ok(Monitor { name: self.admit(Role::Monitor, container)?, call: self })
    }
}

impl Monitor {
    pub async fn settings(&self) -> Result<Arc<Settings>> {
        self.call.store.settings(&self.name).await
    }

    pub async fn stats(&self) -> Result<Stats> {
        self.call.store.stats(&self.name).await
    }

    /// A `bucket_count` of zero stands for the default.
    pub async fn forecast(
        &self,
        proposed: Option<Ttl>,
        horizon: Option<Duration>,
        bucket_count: i32,
    ) -> Result<Forecast> {
        let horizon = checked_duration("horizon", horizon, SETTING_RANGE)?.unwrap_or(DEFAULT_HORIZON);
        let buckets = match u32::try_from(bucket_count) {
            Ok(0) => DEFAULT_BUCKETS,
            Ok(buckets @ ..=BUCKETS) => buckets,
            _ => {
                return Err(Error::new(
                    Reason::InvalidBucketCount,
                    format!("bucket_count must be from 1 to {BUCKETS}"),
                ));
            }
        };
        self.call.store.forecast(&self.name, proposed, horizon, buckets).await
    }

    pub async fn index(&self, index: &str) -> Result<SecondaryIndex> {
        let name = Name::new("index", index)?;
        Ok(self.shown_index(self.settings().await?.find_index(&name)?))
    }

    /// All of the container's indexes by name.
    pub async fn indexes(&self) -> Result<Vec<SecondaryIndex>> {
        let mut indexes: Vec<_> = self.settings().await?.live_indexes().map(|index| self.shown_index(index)).collect();
        indexes.sort_by(|one, other| one.definition.name.cmp(&other.definition.name));
        Ok(indexes)
    }

    /// All of the container's subscriptions by name.
    pub async fn subscriptions(&self) -> Result<Vec<SubscriptionStats>> {
        self.shown_subscriptions(None).await
    }

    pub async fn subscription(&self, subscription: &str) -> Result<SubscriptionStats> {
        let mut found = self.shown_subscriptions(Some(Name::new("subscription", subscription)?)).await?;
        found.pop().ok_or_else(|| Error::internal("a subscription was found and not listed"))
    }

    /// A failure names an item's id, which may itself be a secret, as a session's is.
    fn shown_index(&self, index: &SecondaryIndex) -> SecondaryIndex {
        let mut index = index.clone();
        if !self.call.caller.has(Role::Admin) {
            index.failure = index.failure.map(|_| "an item could not be added; an admin can see which".to_owned());
        }
        index
    }

    /// Only an admin sees more of a webhook's URL than its origin, since the rest may hold a credential.
    async fn shown_subscriptions(&self, only: Option<Name>) -> Result<Vec<SubscriptionStats>> {
        let mut found = self.call.store.subscriptions(&self.name, only).await?;
        if !self.call.caller.has(Role::Admin) {
            for push in found.iter_mut().filter_map(|each| Arc::make_mut(&mut each.options).push.as_mut()) {
                let url: http::Uri = push.endpoint.parse().unwrap_or_default();
                let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
                push.endpoint =
                    format!("{}://{}{port}/...", url.scheme_str().unwrap_or_default(), url.host().unwrap_or_default());
            }
        }
        Ok(found)
    }
}
