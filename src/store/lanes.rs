//! Slots for the reads that keep a snapshot for long, and on a networked backend a connection.
//!
//! Each kind has slots of its own, so that one kind cannot block another, and containers share them.

use std::time::Duration;

use crate::{
    model::{Error, Result},
    quota::{Holder, Permit, Quota},
};

/// How long a read waits for a slot before it is refused.
pub const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub struct Lanes {
    /// Queries of one partition, statistics, forecasts and previews.
    pub short_reads: Slots,
    /// Queries of a whole container.
    pub scans: Slots,
    /// Queries that go at the pace of their container's budget, which can take hours.
    pub paced_queries: Slots,
    pub backups: Slots,
    pub metrics: Slots,
}

pub struct Slots {
    quota: Quota,
    users: &'static str,
}

impl Default for Lanes {
    fn default() -> Self {
        let slots = |for_one, total, users| Slots { quota: Quota::new(for_one, total), users };
        Self {
            short_reads: slots(4, 6, "queries and counts"),
            scans: slots(3, 4, "queries of whole containers"),
            paced_queries: slots(2, 3, "throttled queries"),
            backups: slots(6, 6, "backups"),
            metrics: slots(1, 1, "scrapes"),
        }
    }
}

impl Slots {
    pub async fn take(&self, holder: Holder) -> Result<Permit> {
        let slot = tokio::time::timeout(LONGEST_WAIT, self.quota.take(holder, 1)).await;
        slot.map_err(|_| Error::overloaded(&format!("too many {} are running", self.users)))
    }

    pub fn try_take(&self, holder: Holder) -> Option<Permit> {
        self.quota.try_take(holder, 1)
    }
}
