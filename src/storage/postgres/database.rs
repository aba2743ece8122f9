//! Which host is the database, and whether it is there.
//!
//! One connection is kept for a check, a few times a second. Only the check moves to another host
//! or declares an outage. Either ends every wait on the old host, and during an outage calls fail at
//! once and do not queue up.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use tokio_postgres::error::SqlState;
use tokio_util::sync::CancellationToken;

use super::{
    citus,
    connection::{Connection, Convert, Failure, Parameters},
    failure::{refused, unavailable},
    liveness::{END_FROZEN, stalled_sessions},
    pools::Pools,
    rows,
    token::LOCK_CLASS,
};
use crate::{
    clock::Clock,
    model::{Error, Reason, Result},
};

/// Brings a schema of an earlier version up to date.
pub type Upgrade = fn(&mut Connection) -> Result<()>;

const SCHEMA_VERSION: i32 = 2;
/// Part of both a new schema and an upgrade.
pub const COMPRESSION: &str = include_str!("compression.sql");
pub const CHECK_TIMEOUT: Duration = Duration::from_secs(3);

/// Reading the table of locks holds up the whole server for a moment, so this says whether there is a need.
const CHECK: &str = concat!(
    "SELECT clock_timestamp(), (SELECT max(version) FROM lapsedb.schema_version),
            current_setting('transaction_read_only')::boolean, EXISTS (SELECT FROM ",
    stalled_sessions!(),
    ")"
);

const MISSING_PRIVILEGES: &str = "
    SELECT privilege || ' on lapsedb.' || relname
    FROM pg_class, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS privilege
    WHERE relnamespace = 'lapsedb'::regnamespace AND relkind = 'r' AND relname <> 'schema_version'
      AND NOT has_table_privilege(pg_class.oid, privilege)";

pub struct Database {
    pub clock: Clock,
    checker: Mutex<Option<Connection>>,
    route: Mutex<Route>,
    /// A new session was read-only. The check's own may be older than the setting, and so not show it.
    seen_read_only: AtomicBool,
    pub pools: Pools,
}

#[derive(Clone, Default)]
struct Route {
    host: usize,
    outage: Option<Error>,
    abandoned: CancellationToken,
}

impl Database {
    pub fn open(pools: Pools, clock: Clock, upgrade: Upgrade) -> Result<Self> {
        let (checker, route, seen_read_only) = Default::default();
        let database = Self { clock, checker, route, seen_read_only, pools };
        let prepare = || prepare_schema(&mut database.find_primary()?, upgrade);
        match prepare().and_then(|()| database.check()) {
            Ok(()) => Ok(database),
            // A running node's callers can try another node. At a start there is only the setting to mend.
            Err(error) if error.reason() == <&str>::from(Reason::DatabaseRefused) => {
                Err(Error::new(Reason::InvalidConfiguration, error.to_string()))
            }
            Err(error) => Err(error),
        }
    }

    pub fn connection(&self) -> Result<Connection> {
        let Route { host, outage, abandoned } = self.route.lock().clone();
        outage.map_or(Ok(()), Err)?;
        self.pools.connect(host, abandoned).map_err(|failure| {
            self.seen_read_only.fetch_or(matches!(failure, Failure::ReadOnly), Relaxed);
            failure.into()
        })
    }

    pub fn check(&self) -> Result<()> {
        let outcome = self.examine();
        let mut route = self.route.lock();
        route.outage = outcome.clone().err();
        if outcome.is_err() {
            std::mem::take(&mut route.abandoned).cancel();
        }
        outcome
    }

    fn examine(&self) -> Result<()> {
        let asked = Instant::now();
        let found = self.upkeep(|connection| {
            let found = connection.query_within(CHECK_TIMEOUT, CHECK, &[], |row| {
                Ok((row.try_get::<_, SystemTime>(0)?, row.try_get(1)?, row.try_get(2)?, row.try_get(3)?))
            })?;
            if self.seen_read_only.swap(false, Relaxed) || found.iter().any(|&(_, _, read_only, _)| read_only) {
                // The host still answers, so a connection that is in use would otherwise go on reading from it.
                std::mem::take(&mut self.route.lock().abandoned).cancel();
                return Err(Failure::ReadOnly);
            }
            Ok(found)
        })?;
        found.into_iter().try_for_each(|(time, version, _, stalled)| {
            self.clock.follow(time, asked);
            check_version(version).map_err(|error| unavailable(&error.to_string()))?;
            if stalled { self.end_frozen() } else { Ok(()) }
        })
    }

    fn end_frozen(&self) -> Result<()> {
        let parameters: Parameters = &[&i64::from(LOCK_CLASS), &self.pools.writing_tokens()];
        let counts = |row: &_| Ok((rows::unsigned(row, 0)?, rows::unsigned(row, 1)?));
        self.upkeep_query(END_FROZEN, parameters, counts)?.into_iter().try_for_each(|(ended, unconfirmed)| {
            if ended > 0 {
                tracing::warn!(count = ended, "ended the transactions of a node that has stopped responding");
            }
            if unconfirmed > 0 { Err(unavailable("commits are waiting for a synchronous standby")) } else { Ok(()) }
        })
    }

    /// Runs a statement that is safe to repeat on the check's connection.
    pub fn upkeep_query<T>(
        &self,
        sql: &str,
        parameters: Parameters,
        convert: impl Convert<T>,
    ) -> Result<Vec<T>, Failure> {
        self.upkeep(|connection| connection.query_within(CHECK_TIMEOUT, sql, parameters, &convert))
    }

    /// If `work` fails on the check's connection it is tried on a new one: one broken connection is no outage.
    pub fn upkeep<T>(&self, work: impl Fn(&Connection) -> Result<T, Failure>) -> Result<T, Failure> {
        let mut checker = self.checker.lock();
        let attempt = |connection: Connection, checker: &mut Option<Connection>| {
            let outcome = work(&connection);
            if outcome.is_ok() {
                *checker = Some(connection)
            } else {
                connection.discard()
            }
            outcome
        };
        match checker.take().map(|connection| attempt(connection, &mut checker)) {
            Some(Ok(found)) => Ok(found),
            _ => attempt(self.find_primary()?, &mut checker),
        }
    }

    /// Connects to the first host that accepts writes, starting from the last that did.
    fn find_primary(&self) -> Result<Connection, Failure> {
        let (last, count) = (self.route.lock().host, self.pools.host_count());
        let connect = |host| self.pools.connect(host, CancellationToken::new());
        connect(last).or_else(|mut failure| {
            let found = (1..count).map(|step| (last + step) % count).find_map(|host| match connect(host) {
                Ok(connection) => Some((host, connection)),
                Err(other) => {
                    // Waiting would not mend a refusal, so that is the failure to report.
                    if other.is_refusal() {
                        failure = other;
                    }
                    None
                }
            });
            let (host, connection) = found.ok_or(failure)?;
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
    if !holds("SELECT to_regclass('lapsedb.schema_version') IS NOT NULL")? {
        let mut script = [include_str!("schema.sql"), COMPRESSION].concat();
        // Even with `IF NOT EXISTS` this needs a privilege on the database, which a schema's owner may lack.
        if holds("SELECT to_regnamespace('lapsedb') IS NOT NULL")? {
            script = script.replace("CREATE SCHEMA IF NOT EXISTS lapsedb;", "");
        }
        if let Err(failure) = connection.script(&script)
            && !COLLISIONS.iter().any(|state| failure.is(state))
        {
            let message = format!("the schema `lapsedb` cannot be created: {}", failure.describe());
            return Err(Error::new(Reason::SchemaNotCreated, message));
        }
    }
    let versions = connection.query("SELECT max(version) FROM lapsedb.schema_version", &[], rows::first)?;
    versions
        .into_iter()
        .try_for_each(|found| if found < SCHEMA_VERSION { upgrade(connection) } else { check_version(found) })?;
    let missing = connection.query(MISSING_PRIVILEGES, &[], rows::first::<String>)?;
    if !missing.is_empty() {
        return Err(refused(&format!("the role lacks {}", missing.join(", "))));
    }
    citus::distribute(connection)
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
