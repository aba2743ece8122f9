//! A transaction on one connection. [`super::read`] and [`super::write`] give it its statements.

use std::{sync::Arc, time::Instant};

use tokio::sync::OwnedSemaphorePermit;

use super::{
    connection::{Connection, Failure, Statement},
    contention::Contention,
    database::Database,
    rows::{self, ShardRow},
};
use crate::model::{Name, Shard};

/// What all sessions share.
pub struct Inner {
    pub database: Database,
    pub contention: Contention,
}

pub struct Session {
    pub connection: Connection,
    /// The shards whose rows it holds, as they were stored. One that it is creating is `None`.
    pub locked: Vec<(Name, Option<Arc<Shard>>)>,
    pub inner: Arc<Inner>,
    pub _snapshot_slot: Option<OwnedSemaphorePermit>,
}

/// Selects what [`rows::shard_row`] reads, and then the time.
macro_rules! select_shards {
    ($rest:literal) => {
        concat!(
            "SELECT settings, state,
                    ARRAY(SELECT record FROM lapsedb.subscriptions WHERE shard = shards.shard ORDER BY id),
                    clock_timestamp()
             FROM lapsedb.shards WHERE ",
            $rest
        )
    };
}
pub(super) use select_shards;

impl Session {
    /// Reads a shard's row, and with it the time by which the shard will be judged. With `lock`, that
    /// runs first, and the row counts only if it was locked. It must be a statement of its own: one
    /// that waited for the lock would see the subscriptions as they were before the wait.
    pub fn shard_row(&self, name: &str, lock: Option<Statement>) -> Result<Option<ShardRow>, Failure> {
        let asked = Instant::now();
        let sql = select_shards!("shard = $1");
        let mut found =
            self.connection.query_after(lock, sql, &[&name], |row| Ok((rows::shard_row(row)?, row.try_get(3)?)))?;
        Ok(found.pop().map(|(row, time)| {
            self.inner.database.clock.follow(time, asked);
            row
        }))
    }
}
