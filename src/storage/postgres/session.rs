//! A transaction on one connection. [`super::read`], [`super::lock`] and [`super::write`] give it its statements.

use std::{cell::RefCell, sync::Arc, time::Instant};

use tokio::sync::OwnedSemaphorePermit;
use tokio_postgres::Row;

use super::{
    connection::{Connection, Failure},
    contention::Contention,
    database::Database,
    key,
    read_ahead::ReadAhead,
    rows::{self, ShardRow},
    workers::LostWorkers,
};
use crate::model::{Shard, ShardName};

/// What all sessions share.
pub struct Inner {
    pub database: Database,
    pub contention: Contention,
    pub lost_workers: LostWorkers,
}

pub struct Session {
    pub connection: Connection,
    pub locked: Vec<Locked>,
    pub ahead: RefCell<ReadAhead>,
    /// How many of those it has queued for. On Citus, only an admin's change queues for more than one.
    pub queued_count: usize,
    /// A wait for a lock has failed, which has ended the transaction.
    pub has_given_up: bool,
    /// Whether its snapshots on Citus's workers must be of one instant.
    pub is_aligned: bool,
    pub inner: Arc<Inner>,
    pub _snapshot_slot: Option<OwnedSemaphorePermit>,
}

/// A shard whose row the session holds.
pub struct Locked {
    pub name: ShardName,
    pub key: String,
    /// `None` if the session is creating it.
    pub stored: Option<Arc<Shard>>,
}

/// Selects what [`rows::shard_row`] reads, and then the time. Citus asks all of its workers, unless the
/// condition is on both tables, as it is with `only`.
macro_rules! select_shards {
    (only $condition:literal) => {
        select_shards!($condition, $condition)
    };
    ($rest:literal $(, $inner:literal)?) => {
        concat!(
            "SELECT settings, state,
                    ARRAY(SELECT record FROM lapsedb.subscriptions WHERE shard = shards.shard", $(" AND ", $inner,)? " ORDER BY id),
                    change_id, shard, clock_timestamp()
             FROM lapsedb.shards WHERE ",
            $rest
        )
    };
}
pub(super) use select_shards;

impl Session {
    pub fn find_locked(&self, name: &ShardName) -> Option<&Locked> {
        self.locked.iter().find(|locked| locked.name == *name)
    }

    /// The `shard` column.
    pub fn key(&self, shard: &Shard) -> String {
        self.find_locked(shard.name()).map_or_else(|| key::of(shard.name()), |locked| locked.key.clone())
    }

    /// Takes the answer to a [`select_shards`], and with it the time by which they will be judged.
    pub fn shard_rows(&self, found: &[Row], asked: Instant) -> Result<Vec<ShardRow>, Failure> {
        // On Citus it is a worker's time. Only the coordinator's is followed, which the check reads.
        if let Some(row) = found.first().filter(|_| !self.connection.is_citus()) {
            self.inner.database.clock.follow(row.try_get(5)?, asked);
        }
        Ok(found.iter().map(rows::shard_row).collect::<Result<_, _>>()?)
    }
}
