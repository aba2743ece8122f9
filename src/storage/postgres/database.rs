//! Which host is the database, and whether it is there.
//!
//! One connection is kept for a check, a few times a second. Only the check moves to another host
//! or declares an outage. Either ends every wait on the old host, and during an outage calls fail at
//! once and do not queue up.

use std::{
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use tokio_postgres::error::SqlState;
use tokio_util::sync::CancellationToken;

use super::{
    connection::{Connection, Convert, Failure, Parameters, unavailable},
    pools::Pools,
    rows,
};
use crate::{
    clock::Clock,
    model::{Error, Reason, Result},
};

/// Brings a schema of an earlier version up to date.
pub type Upgrade = fn(&mut Connection) -> Result<()>;

const SCHEMA_VERSION: i32 = 2;
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);

/// Ends the sessions of nodes that froze while they held a lock: PostgreSQL's own idle timeout
/// misses one that froze half way through sending a statement or reading a result. Also finds
/// commits that no standby confirms. Those are left alone, since ending one would reveal it.
const CHECK: &str = "
    SELECT clock_timestamp(), (SELECT max(version) FROM lapsedb.schema_version),
           count(CASE WHEN wait_event IN ('ClientRead', 'ClientWrite') THEN pg_terminate_backend(pid) END),
           count(*) FILTER (WHERE wait_event = 'SyncRep')
    FROM pg_stat_activity
    WHERE application_name = current_setting('application_name') AND datname = current_database()
      AND usename = session_user AND backend_xid IS NOT NULL
      AND state_change < statement_timestamp() - interval '3 seconds'";

pub struct Database {
    pub clock: Clock,
    checker: Mutex<Option<Connection>>,
    route: Mutex<Route>,
    pub pools: Pools,
}

#[derive(Clone, Default)]
struct Route {
    host: usize,
    outage: Option<Error>,
    abandoned: CancellationToken,
}

impl Database {
    pub fn open(url: &str, authority: Option<&Path>, clock: Clock, upgrade: Upgrade) -> Result<Self> {
        let pools = Pools::new(url, authority)?;
        let database = Self { clock, checker: Mutex::default(), route: Mutex::default(), pools };
        prepare_schema(&mut database.find_primary()?, upgrade)?;
        database.check()?;
        Ok(database)
    }

    pub fn connection(&self) -> Result<Connection> {
        let Route { host, outage, abandoned } = self.route.lock().clone();
        outage.map_or_else(|| Ok(self.pools.connect(host, abandoned)?), Err)
    }

    pub fn check(&self) -> Result<()> {
        let asked = Instant::now();
        let found = self.upkeep_query(CHECK, &[], |row| {
            Ok((row.try_get::<_, SystemTime>(0)?, row.try_get(1)?, rows::unsigned(row, 2)?, rows::unsigned(row, 3)?))
        });
        let outcome = found.map_err(Error::from).and_then(|found| {
            found.into_iter().try_for_each(|(time, version, ended, unconfirmed)| {
                self.clock.follow(time, asked);
                if ended > 0 {
                    tracing::warn!(count = ended, "ended the transactions of a node that has stopped responding");
                }
                check_version(version).map_err(|error| unavailable(&error.to_string()))?;
                if unconfirmed > 0 { Err(unavailable("commits are waiting for a synchronous standby")) } else { Ok(()) }
            })
        });
        let mut route = self.route.lock();
        route.outage = outcome.clone().err();
        if outcome.is_err() {
            std::mem::take(&mut route.abandoned).cancel();
        }
        outcome
    }

    /// Runs a statement that is safe to repeat on the check's connection, or failing that on a new
    /// one: one broken connection is no outage.
    pub fn upkeep_query<T>(
        &self,
        sql: &str,
        parameters: Parameters,
        convert: impl Convert<T>,
    ) -> Result<Vec<T>, Failure> {
        let mut checker = self.checker.lock();
        let ask = |connection: Connection, checker: &mut Option<Connection>| {
            connection.query_within(CHECK_TIMEOUT, sql, parameters, &convert).inspect(|_| *checker = Some(connection))
        };
        match checker.take().map(|connection| ask(connection, &mut checker)) {
            Some(Ok(found)) => Ok(found),
            _ => ask(self.find_primary()?, &mut checker),
        }
    }

    /// Connects to the first host that accepts writes, starting from the last that did.
    fn find_primary(&self) -> Result<Connection, Failure> {
        let (last, count) = (self.route.lock().host, self.pools.host_count());
        let connect = |host| self.pools.connect(host, CancellationToken::new());
        connect(last).or_else(|failure| {
            let mut others = (1..count).map(|step| (last + step) % count);
            let (host, connection) = others.find_map(|host| Some((host, connect(host).ok()?))).ok_or(failure)?;
            tracing::info!(number = host + 1, "another host in the URL is the primary");
            let mut route = self.route.lock();
            route.host = host;
            std::mem::take(&mut route.abandoned).cancel();
            Ok(connection)
        })
    }
}

fn prepare_schema(connection: &mut Connection, upgrade: Upgrade) -> Result<()> {
    // Of nodes that start together one creates the schema, and the others collide with it.
    const COLLISIONS: [SqlState; 4] =
        [SqlState::UNIQUE_VIOLATION, SqlState::DUPLICATE_SCHEMA, SqlState::DUPLICATE_TABLE, SqlState::DUPLICATE_OBJECT];
    let holds = |sql| connection.query(sql, &[], rows::first::<bool>).map(|found| found == [true]);
    if !holds("SELECT current_setting('server_encoding') IN ('UTF8', 'SQL_ASCII')")? {
        let message = "the database's encoding cannot hold every name; create it with ENCODING 'UTF8'";
        return Err(Error::new(Reason::InvalidConfiguration, message));
    }
    if !holds("SELECT to_regclass('lapsedb.schema_version') IS NOT NULL")?
        && let Err(failure) = connection.script(include_str!("schema.sql"))
        && !COLLISIONS.iter().any(|state| failure.is(state))
    {
        let message = format!("the schema `lapsedb` cannot be created: {}", failure.describe());
        return Err(Error::new(Reason::SchemaNotCreated, message));
    }
    let versions = connection.query("SELECT max(version) FROM lapsedb.schema_version", &[], rows::first)?;
    versions
        .into_iter()
        .try_for_each(|found| if found < SCHEMA_VERSION { upgrade(connection) } else { check_version(found) })
}

fn check_version(found: i32) -> Result<()> {
    if found == SCHEMA_VERSION {
        return Ok(());
    }
    let message = format!(
        "the database has schema version {found}, and this program reads version {SCHEMA_VERSION}; upgrade lapsedb"
    );
    Err(Error::new(Reason::SchemaVersion, message))
}
