//! Carrying on while some of Citus's workers are away.
//!
//! A statement that spans workers fails if any of them does. When the search for overdue shards fails, it is
//! sent to each worker apart, until all of them answer again. That also tells which shards are out of reach.
//! Calls on those fail at once, so that they cannot keep the writers from the others.

use parking_lot::RwLock;
use tokio_postgres::Row;

use super::{
    database::{CHECK_TIMEOUT, Database},
    failure::unavailable,
    key,
};
use crate::model::{Error, Result, Timestamp};

/// It must end a wait for a silent worker within `CHECK_TIMEOUT`.
const CONNECT_TIMEOUT: &str = "SET LOCAL citus.node_connection_timeout = '2s'";

/// A row for each worker: its overdue shards or else its failure, and the bounds of its ranges of hashes.
const SURVEY: &str = "
    WITH workers AS MATERIALIZED (
        SELECT nodename, nodeport, array_agg(shardminvalue::integer) AS lows, array_agg(shardmaxvalue::integer) AS highs,
               format('SELECT ARRAY(%s)', string_agg(
                   format('SELECT shard FROM %s WHERE wake_ms < %s', shard_name(logicalrelid, shardid), $1::bigint),
                   ' UNION ALL ')) AS command
        FROM pg_dist_shard JOIN pg_dist_shard_placement USING (shardid)
        WHERE logicalrelid = 'lapsedb.shards'::regclass GROUP BY nodename, nodeport)
    SELECT CASE WHEN success THEN result::text[] END, result, lows, highs
    FROM (SELECT array_agg(nodename) AS names, array_agg(nodeport) AS ports, array_agg(command) AS commands
          FROM workers) AS asked,
         master_run_on_worker(names, ports, commands, true)
         JOIN workers ON (nodename, nodeport) = (node_name, node_port)";

#[derive(Default)]
pub struct LostWorkers(RwLock<Vec<Worker>>);

struct Worker {
    /// `None` if it has failed.
    overdue: Option<Vec<String>>,
    failure: String,
    ranges: Vec<(i32, i32)>,
}

impl Worker {
    fn from_row(row: &Row) -> Result<Self, tokio_postgres::Error> {
        let (lows, highs): (Vec<i32>, Vec<i32>) = (row.try_get(2)?, row.try_get(3)?);
        Ok(Self { overdue: row.try_get(0)?, failure: row.try_get(1)?, ranges: lows.into_iter().zip(highs).collect() })
    }

    fn holds(&self, key: &str) -> bool {
        let hash = key::hash(key.as_bytes()).cast_signed();
        self.ranges.iter().any(|&(low, high)| (low..=high).contains(&hash))
    }

    fn error(&self) -> Error {
        unavailable(&format!("a Citus worker is away: {}", self.failure))
    }
}

impl LostWorkers {
    /// `None` while all workers answer.
    pub fn outage(&self) -> Option<Error> {
        self.0.read().first().map(Worker::error)
    }

    /// Fails if the shard with this key is on one of them.
    pub fn check(&self, key: &str) -> Result<()> {
        self.0.read().iter().find(|worker| worker.holds(key)).map_or(Ok(()), |worker| Err(worker.error()))
    }

    /// Returns the keys of the overdue shards on the workers that answer, and fails if none does.
    pub fn survey(&self, database: &Database, time: Timestamp) -> Result<Vec<String>> {
        let workers = database.upkeep(|connection| {
            connection.defer(CONNECT_TIMEOUT);
            connection.query_within(CHECK_TIMEOUT, SURVEY, &[&time.0], Worker::from_row)
        })?;
        let (living, lost): (Vec<_>, Vec<_>) = workers.into_iter().partition(|worker| worker.overdue.is_some());
        *self.0.write() = lost;
        match self.outage() {
            Some(error) if living.is_empty() => Err(error),
            _ => Ok(living.into_iter().flat_map(|worker| worker.overdue).flatten().collect()),
        }
    }
}
