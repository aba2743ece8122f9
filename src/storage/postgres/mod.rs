//! The backend for several nodes: everything is in PostgreSQL, and the nodes share nothing else.
//!
//! A transaction locks its shard's row, so commits to a shard are serial. Nodes find each
//! other's work and commits by polling that table, and take their time from the database.
//!
//! No statement's cost may depend on the planner's statistics. `column = ANY($2)` after the shard
//! can be planned as a walk of the whole shard, so sets of rows are fetched by one probe for each
//! element of an array, and deleted by the row addresses that such probes find.

mod connection;
mod contention;
mod database;
mod pools;
mod read;
mod rows;
mod session;
mod url;
mod write;

use std::{path::Path, sync::Arc};

use tokio::sync::OwnedSemaphorePermit;

pub use self::{
    connection::{Connection, Failure, LONG_STATEMENT_TIMEOUT, Statement},
    database::Upgrade,
};
use self::{
    contention::Contention,
    database::Database,
    session::{Inner, Session},
};
use super::{Lane, Snapshot, Storage, Traits, Transaction};
use crate::{
    clock::Clock,
    model::{Name, Result, Timestamp},
};

/// Shards are locked one to a transaction, so that one that is held elsewhere holds up no other.
const WRITERS: usize = 6;

pub struct Postgres(Arc<Inner>);

impl Postgres {
    /// Connects, creates or upgrades the schema, and has `clock` follow the database's.
    pub fn connect(url: &str, authority: Option<&Path>, clock: Clock, upgrade: Upgrade) -> Result<Self> {
        let database = Database::open(url, authority, clock, upgrade)?;
        Ok(Self(Arc::new(Inner { database, contention: Contention::default() })))
    }

    fn connection(&self) -> Result<Connection> {
        self.0.database.connection()
    }

    fn session(&self, begin: &'static str, _snapshot_slot: Option<OwnedSemaphorePermit>) -> Result<Box<Session>> {
        let mut connection = self.connection()?;
        connection.begin(begin);
        Ok(Box::new(Session { connection, locked: Vec::new(), inner: self.0.clone(), _snapshot_slot }))
    }
}

impl Storage for Postgres {
    fn traits(&self) -> Traits {
        Traits { writers: WRITERS, shards_per_transaction: 1, shared: true, blocks: true }
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>> {
        Ok(self.session(
            "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY",
            Some(self.0.database.pools.snapshot_slot()?),
        )?)
    }

    fn begin(&self, _: Lane) -> Result<Box<dyn Transaction>> {
        Ok(self.session("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '50ms'", None)?)
    }

    fn tend(&self) -> Result<()> {
        self.0.database.check()
    }

    fn disk_bytes(&self) -> Result<u64> {
        let sql = "SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
            WHERE relnamespace = 'lapsedb'::regnamespace AND relkind = 'r'";
        Ok(self.connection()?.query(sql, &[], rows::first::<i64>)?.into_iter().sum::<i64>().cast_unsigned())
    }

    fn overdue(&self, time: Timestamp) -> Result<Vec<Name>> {
        let sql = "SELECT shard FROM lapsedb.shards WHERE wake_ms < $1";
        let names = self.0.database.upkeep_query(sql, &[&time.0], rows::first::<String>)?;
        Ok(names.into_iter().map(Name::from).collect())
    }

    fn signals(&self, names: &[Name]) -> Result<Vec<Option<u64>>> {
        let sql = "SELECT shard, signal FROM lapsedb.shards WHERE shard = ANY($1)";
        let names: Vec<&str> = names.iter().map(|name| &**name).collect();
        let found = self
            .connection()?
            .query(sql, &[&names], |row| Ok((row.try_get::<_, String>(0)?, rows::unsigned(row, 1)?)))?;
        Ok(rows::arrange(found, names).collect())
    }
}
