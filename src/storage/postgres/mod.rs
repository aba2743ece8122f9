//! The backend for several nodes: everything is in PostgreSQL, and the nodes share nothing else.
//!
//! A transaction locks its shard's row, so commits to a shard are serial. Nodes find each
//! other's work and commits by polling that table, and take their time from the database.
//!
//! No statement's cost may depend on the planner's statistics. `column = ANY($2)` after the shard
//! can be planned as a walk of the whole shard, so sets of rows are fetched by one probe for each
//! element of an array, and deleted by the row addresses that such probes find.
//!
//! Citus must be able to send a statement to one worker. So each use of a table has `shard = $1`, and an
//! `INSERT ... SELECT` takes its `shard` from a table. A subscript in an `UPDATE` crashes Citus 13.2.

mod citus;
mod connection;
mod contention;
mod database;
mod failure;
mod feed;
mod host;
mod key;
mod link;
mod liveness;
mod lock;
mod pools;
mod read;
mod read_ahead;
mod rows;
mod runtime;
mod session;
mod socket;
mod sql;
mod storage;
mod token;
mod trust;
mod url;
mod workers;
mod write;

use std::{path::Path, sync::Arc};

pub use self::{
    connection::{Connection, Failure, LONG_STATEMENT_TIMEOUT, Statement},
    database::{COMPRESSION, Upgrade},
    link::LINK_DESCRIPTORS,
    pools::DEFAULT_CONNECTIONS,
};
use self::{contention::Contention, database::Database, pools::Pools, session::Inner, workers::LostWorkers};
use crate::{clock::Clock, model::Result};

pub struct Postgres(Arc<Inner>);

impl Postgres {
    /// Connects, creates or upgrades the schema, and has `clock` follow the database's.
    pub fn connect(
        url: &str,
        authority: Option<&Path>,
        connections: usize,
        clock: Clock,
        upgrade: Upgrade,
    ) -> Result<Self> {
        let database = Database::open(Pools::new(url, authority, connections)?, clock, upgrade)?;
        Ok(Self(Arc::new(Inner { database, contention: Contention::default(), lost_workers: LostWorkers::default() })))
    }
}
