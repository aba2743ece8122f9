//! Upgrades a PostgreSQL schema of version 1, in one transaction that rewrites no item or event.
//!
//! The table that every commit of an old node locks first is renamed, so from the moment of the
//! upgrade such a node can write nothing. Until that moment old nodes go on serving.

use std::{slice, time::Instant};

use prost::Message;
use tokio_postgres::error::SqlState;

use super::{format1, purpose::Purpose};
use crate::{
    model::{Error, Reason, Result},
    storage::{
        postgres::{COMPRESSION, Connection, Failure, LONG_STATEMENT_TIMEOUT, Statement, Upgrade},
        records::ShardRecord,
    },
};

const BATCH_CONTAINERS: i64 = 500;

/// An old node takes its first lock on `containers`, so taking that one first cannot deadlock with it.
const LOCK: &str = "LOCK lapsedb.containers, lapsedb.items, lapsedb.events, lapsedb.leases";
/// Old nodes queue up behind a lock that is waiting, so the wait is cut short. It must outlast
/// `deadlock_timeout`, one second by default, after which an autovacuum gives way.
const LIMIT_LOCK_WAIT: &str = "SET LOCAL lock_timeout = '1500ms'; SAVEPOINT unlocked";
/// The database does the sleeping, because other nodes end a transaction that is idle.
const LET_OLD_NODES_SERVE: &str = "ROLLBACK TO unlocked; SELECT pg_sleep(5)";

const BEFORE: &str = r#"
    ALTER TABLE lapsedb.containers RENAME TO shards;
    ALTER INDEX lapsedb.containers_pkey RENAME TO shards_pkey;
    ALTER TABLE lapsedb.shards RENAME container TO shard;
    ALTER TABLE lapsedb.items RENAME container TO shard;
    ALTER TABLE lapsedb.events RENAME container TO shard;
    ALTER TABLE lapsedb.leases RENAME container TO shard;
    ALTER TABLE lapsedb.shards ADD settings bytea, ADD state bytea, ADD signal_ms bigint, ADD change_id bigint;
    ALTER TABLE lapsedb.items ADD header bytea, ADD expire_at_ms bigint;
    ALTER TABLE lapsedb.events ADD header bytea;
    ALTER TABLE lapsedb.leases ADD reason bytea;
    DROP INDEX lapsedb.leases_by_return;
    CREATE TABLE lapsedb.entries (
        shard    text COLLATE "C" NOT NULL,
        key      bytea   NOT NULL,
        ordinal  integer NOT NULL,
        shard_id bigint  NOT NULL,
        entry    bytea   NOT NULL,
        long_key bytea,
        PRIMARY KEY (shard, key, ordinal)
    );
    CREATE INDEX entries_in_order ON lapsedb.entries (shard_id, entry);
    CREATE TABLE lapsedb.changes (
        shard  text COLLATE "C" NOT NULL,
        number bigint NOT NULL,
        record bytea  NOT NULL,
        PRIMARY KEY (shard, number)
    );
    CREATE TABLE lapsedb.bodies (
        shard    text COLLATE "C" NOT NULL,
        revision bigint NOT NULL,
        body     bytea,
        event    bigint,
        PRIMARY KEY (shard, revision)
    );
    CREATE TABLE lapsedb.subscriptions (
        shard  text COLLATE "C" NOT NULL,
        id     bigint NOT NULL,
        record bytea  NOT NULL,
        PRIMARY KEY (shard, id)
    ) WITH (fillfactor = 50)"#;

/// Each reads a whole table.
const INDEXES: [&str; 4] = [
    "CREATE INDEX shards_by_wake ON lapsedb.shards (wake_ms)",
    "CREATE INDEX shards_by_signal ON lapsedb.shards (signal_ms)",
    "CREATE INDEX items_by_expire_at ON lapsedb.items (shard, expire_at_ms, revision) WHERE expire_at_ms IS NOT NULL",
    "CREATE INDEX leases_by_return ON lapsedb.leases (shard, subscription, return_ms, sequence) WHERE attempt >= 0",
];

const AFTER: &str = "ALTER TABLE lapsedb.shards DROP record; UPDATE lapsedb.schema_version SET version = 2";

pub fn schema_upgrade(purpose: Purpose) -> Upgrade {
    match purpose {
        Purpose::Serve => |connection| upgrade(connection, Purpose::Serve),
        Purpose::Restore => |connection| upgrade(connection, Purpose::Restore),
    }
}

/// Of nodes that start together, one upgrades the schema and the others wait for it.
fn upgrade(connection: &mut Connection, purpose: Purpose) -> Result<()> {
    tracing::info!("upgrading the schema to version 2");
    connection.begin("BEGIN ISOLATION LEVEL READ COMMITTED");
    connection.flush().map_err(failed)?;
    wait_for(connection, "LOCK lapsedb.schema_version IN EXCLUSIVE MODE").map_err(failed)?;
    let version =
        connection.query("SELECT max(version) FROM lapsedb.schema_version", &[], |row| row.try_get::<_, i32>(0));
    if version.map_err(failed)? == [1] {
        if purpose == Purpose::Restore {
            let sql = "SELECT DISTINCT (record ->> 'restoring')::boolean FROM lapsedb.containers";
            purpose.check(&connection.query(sql, &[], |row| row.try_get(0)).map_err(failed)?)?;
        }
        lock_tables(connection).and_then(|()| connection.script(BEFORE)).map_err(failed)?;
        INDEXES.into_iter().try_for_each(|sql| wait_for(connection, sql)).map_err(failed)?;
        let mut after = String::new();
        while let Some(last) = convert_containers(connection, &after)? {
            after = last;
        }
        connection.script(COMPRESSION).and_then(|()| connection.script(AFTER)).map_err(failed)?;
    }
    connection.commit()?;
    tracing::info!("the schema has been upgraded to version 2");
    Ok(())
}

fn lock_tables(connection: &Connection) -> Result<(), Failure> {
    let is_contention =
        |failure: &Failure| failure.is(&SqlState::LOCK_NOT_AVAILABLE) || failure.is(&SqlState::T_R_DEADLOCK_DETECTED);
    let start = Instant::now();
    connection.script(LIMIT_LOCK_WAIT)?;
    while let Err(failure) = wait_for(connection, LOCK) {
        if !is_contention(&failure) || start.elapsed() > LONG_STATEMENT_TIMEOUT {
            return Err(failure);
        }
        tracing::warn!("the upgrade is waiting for a long transaction to end, such as a backup");
        connection.script(LET_OLD_NODES_SERVE)?;
    }
    connection.script("RELEASE unlocked; SET LOCAL lock_timeout = 0")
}

fn wait_for(connection: &Connection, sql: &'static str) -> Result<(), Failure> {
    connection.pipeline(LONG_STATEMENT_TIMEOUT, slice::from_ref(&Statement { sql, parameters: Vec::new() })).map(drop)
}

/// Converts the next few containers' records, and returns the name of the last.
fn convert_containers(connection: &Connection, after: &str) -> Result<Option<String>> {
    let sql = "SELECT shard, record::text FROM lapsedb.shards WHERE shard > $1 ORDER BY shard LIMIT $2";
    let found = connection.query(sql, &[&after, &BATCH_CONTAINERS], |row| Ok((row.try_get(0)?, row.try_get(1)?)));
    let found: Vec<(String, String)> = found.map_err(failed)?;
    let mut statements = Vec::new();
    for (name, json) in &found {
        let shard = serde_json::from_str::<format1::Container>(json).map_err(Error::damaged)?.into_shard()?;
        let ShardRecord { settings, state, subscriptions } = (&shard).into();
        let ids: Vec<i64> = shard.subscriptions.iter().map(|subscription| subscription.id.cast_signed()).collect();
        let records: Vec<Vec<u8>> = subscriptions.iter().map(Message::encode_to_vec).collect();
        statements.push(Statement {
            sql: "WITH added AS (INSERT INTO lapsedb.subscriptions SELECT $1, * FROM unnest($4::bigint[], $5::bytea[]))
                  UPDATE lapsedb.shards SET settings = $2, state = $3, record = NULL WHERE shard = $1",
            parameters: vec![
                Box::new(name),
                Box::new(settings.encode_to_vec()),
                Box::new(state.encode_to_vec()),
                Box::new(ids),
                Box::new(records),
            ],
        });
    }
    connection.pipeline(LONG_STATEMENT_TIMEOUT, &statements).map_err(failed)?;
    Ok(found.last().map(|(name, _)| name.clone()))
}

fn failed(failure: Failure) -> Error {
    let message = format!("the schema cannot be upgraded to version 2 ({}); nothing was changed", failure.describe());
    Error::new(Reason::SchemaVersion, message)
}
