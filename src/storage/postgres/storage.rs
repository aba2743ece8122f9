//! The storage contract, on PostgreSQL.

use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;

use super::{
    Postgres,
    connection::{BEGIN_SNAPSHOT, BEGIN_WRITE, Connection},
    key, rows,
    session::{Inner, Session},
};
use crate::{
    model::{Error, Result, ShardName, Timestamp},
    storage::{Lane, Snapshot, Storage, Traits, Transaction},
};

const SHARDS_PER_TRANSACTION: usize = 32;

impl Postgres {
    fn connection(&self) -> Result<Connection> {
        self.0.database.connection()
    }

    fn session(&self, begin: &'static str, _snapshot_slot: Option<OwnedSemaphorePermit>) -> Result<Box<Session>> {
        let mut connection = self.connection()?;
        connection.begin(begin);
        Ok(Box::new(Session {
            connection,
            locked: Vec::new(),
            ahead: Default::default(),
            queued_count: 0,
            has_given_up: false,
            is_aligned: false,
            inner: self.0.clone(),
            _snapshot_slot,
        }))
    }
}

impl Storage for Postgres {
    fn traits(&self) -> Traits {
        let pools = &self.0.database.pools;
        // Shards that are on several workers would need a commit in two phases.
        let shards_per_transaction = if pools.has_found_citus() { 1 } else { SHARDS_PER_TRANSACTION };
        Traits { writers: pools.writers(), shards_per_transaction, shared: true, blocks: true }
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>> {
        Ok(self.session(BEGIN_SNAPSHOT, Some(self.0.database.pools.snapshot_slot()?))?)
    }

    fn aligned_snapshot(&self) -> Result<Box<dyn Snapshot>> {
        let mut session = self.session(BEGIN_SNAPSHOT, Some(self.0.database.pools.snapshot_slot()?))?;
        session.is_aligned = true;
        Ok(session)
    }

    fn begin(&self, _: Lane) -> Result<Box<dyn Transaction>> {
        Ok(self.session(BEGIN_WRITE, None)?)
    }

    fn tend(&self) -> Result<()> {
        self.0.database.check()
    }

    fn partial_outage(&self) -> Option<Error> {
        self.0.lost_workers.outage()
    }

    fn can_reach(&self, name: &ShardName) -> bool {
        self.partial_outage().is_none() || self.0.lost_workers.check(&key::of(name)).is_ok()
    }

    fn disk_bytes(&self) -> Result<u64> {
        self.partial_outage().map_or(Ok(()), Err)?;
        let connection = self.connection()?;
        let sql = if connection.is_citus() {
            "SELECT sum(citus_total_relation_size(logicalrelid))::bigint
             FROM pg_dist_partition JOIN pg_class ON oid = logicalrelid WHERE relnamespace = 'lapsedb'::regnamespace"
        } else {
            "SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
             WHERE relnamespace = 'lapsedb'::regnamespace AND relkind = 'r'"
        };
        Ok(connection.query(sql, &[], rows::first::<i64>)?.into_iter().sum::<i64>().cast_unsigned())
    }

    fn overdue(&self, time: Timestamp) -> Result<Vec<ShardName>> {
        let sql = "SELECT shard FROM lapsedb.shards WHERE wake_ms < $1";
        let Inner { database, lost_workers, .. } = &*self.0;
        let ask_all = || Ok(database.upkeep_query(sql, &[&time.0], rows::first::<String>)?);
        let keys = match lost_workers.outage().map_or_else(ask_all, Err) {
            Err(_) if database.pools.has_found_citus() => lost_workers.survey(database, time)?,
            found => found?,
        };
        Ok(keys.iter().map(|key| key::name(key)).collect())
    }

    fn signals(&self, names: &[ShardName]) -> Result<Vec<Option<u64>>> {
        let sql = "SELECT shard, signal FROM lapsedb.shards WHERE shard = ANY($1)";
        let names: Vec<String> = names.iter().map(key::of).collect();
        let found = self
            .connection()?
            .query(sql, &[&names], |row| Ok((row.try_get::<_, String>(0)?, rows::unsigned(row, 1)?)))?;
        Ok(rows::arrange(found, &names).collect())
    }

    fn recent_signals(&self, age: Duration, most: usize) -> Result<Option<Vec<(ShardName, u64)>>> {
        if self.partial_outage().is_some() {
            return Ok(None);
        }
        let sql = "SELECT shard, signal FROM lapsedb.shards WHERE signal_ms >= $1 LIMIT $2";
        let since = Timestamp(0) + self.0.database.clock.read().wall.saturating_sub(age);
        let found = self.connection()?.query(sql, &[&since.0, &(most as i64 + 1)], |row| {
            Ok((key::name(row.try_get(0)?), rows::unsigned(row, 1)?))
        })?;
        Ok(Some(found).filter(|found| found.len() <= most))
    }
}
