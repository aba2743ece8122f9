//! Reading without the actor.
//!
//! A snapshot and the time are enough to say that an item is live. They are not enough to say that
//! it has expired: a renewal or a TTL change may be on its way to disk, and after a crash the clock
//! may be earlier. Only the shard's time floor decides that. A reader that finds an item due, but not
//! by the floor, needs a *barrier*: the actor commits the present time, and the reader judges its
//! whole page by the snapshot that holds that commit.

use std::sync::Arc;

use super::{
    local::{Local, Locals},
    time::Time,
};
use crate::{
    model::{Error, Header, ItemKey, Name, PartitionKey, RequestUnits, Result, Shard, Timestamp},
    storage::{Snapshot, Storage},
};

/// All that reads need.
pub struct Reader {
    pub storage: Arc<dyn Storage>,
    pub time: Arc<Time>,
    pub locals: Arc<Locals>,
}

/// One shard at one instant.
pub struct View {
    pub snapshot: Box<dyn Snapshot>,
    pub shard: Arc<Shard>,
    pub local: Arc<Local>,
    pub now: Timestamp,
    /// False once the disk has failed. A scan then leaves out what is due by the clock, since it
    /// could otherwise return nothing at all until the restart.
    pub can_commit: bool,
}

/// A piece of a scan.
pub struct Chunk {
    pub live: Vec<Header>,
    /// How many items were looked at, expired ones included.
    pub scanned: usize,
    /// The key after which the scan goes on, unless it has ended.
    pub resume_after: Option<ItemKey>,
}

impl Reader {
    pub fn view(&self, name: &Name) -> Result<View> {
        self.view_in(self.storage.snapshot()?, name)
    }

    pub fn view_in(&self, snapshot: Box<dyn Snapshot>, name: &Name) -> Result<View> {
        let shard = snapshot.shard(name)?.ok_or_else(|| Error::container_not_found(name))?;
        shard.settings.check_restored()?;
        let (local, now) = (self.locals.get(&shard), self.time.now_after(shard.state.floor));
        Ok(View { snapshot, shard, local, now, can_commit: true })
    }
}

impl View {
    pub fn is_live(&self, header: &Header) -> bool {
        !self.shard.settings.is_expired(header, self.now)
    }

    pub fn needs_barrier_for(&self, header: &Header) -> bool {
        !self.is_live(header) && !self.shard.settings.is_expired(header, self.shard.state.floor)
    }

    /// Whether a scan could meet an item that needs a barrier.
    pub fn needs_barrier(&self) -> bool {
        let is_any_due = || self.shard.first_deadline().is_some_and(|deadline| deadline <= self.now);
        self.can_commit && self.shard.state.floor < self.now && is_any_due()
    }

    /// Looks at up to `limit` items, and stops once the live ones among them have `bytes`.
    pub fn scan(
        &self,
        partition: Option<&PartitionKey>,
        after: Option<&ItemKey>,
        limit: usize,
        bytes: usize,
    ) -> Result<Chunk> {
        let mut found = self.snapshot.scan(&self.shard, partition, after, limit)?;
        let mut total = 0;
        let full_at = found.iter().position(|header| {
            total += if self.is_live(header) { header.bytes as usize } else { 0 };
            total >= bytes
        });
        let scanned = full_at.map_or(found.len(), |index| index + 1);
        let has_ended = scanned == found.len() && scanned < limit;
        found.truncate(scanned);
        let resume_after = found.last().filter(|_| !has_ended).map(|last| last.key.clone());
        found.retain(|header| self.is_live(header));
        Ok(Chunk { live: found, scanned, resume_after })
    }

    pub fn spend(&self, cost: RequestUnits) -> Result<()> {
        self.local.spend(&self.shard, self.now, cost)
    }
}
