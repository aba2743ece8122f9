//! Upgrades of the PostgreSQL schema that [`format1`] describes.

use std::{fs, process::Output};

use futures_util::future::join_all;
use lapsedb::Backend;
use rustix::process::Signal;
use tokio_postgres::error::SqlState;

use super::*;
use crate::support::format1::{Fixture, Origin};

/// What an old node's commit begins with, and statements on each of the other tables.
const OLD_STATEMENTS: [&str; 5] = [
    "SELECT record FROM lapsedb.containers WHERE container = 'c' FOR UPDATE",
    "INSERT INTO lapsedb.containers (container) VALUES ('c') ON CONFLICT DO NOTHING",
    "DELETE FROM lapsedb.items WHERE container = 'none'",
    "DELETE FROM lapsedb.events WHERE container = 'none'",
    "DELETE FROM lapsedb.leases WHERE container = 'none'",
];

/// Every table, column, index and constraint, and the version.
const SHAPE: &str = "
    SELECT array_agg(line ORDER BY line) FROM (
        SELECT concat_ws(' ', relname, relkind, reloptions, pg_get_indexdef(oid))
        FROM pg_class WHERE relnamespace = 'lapsedb'::regnamespace
        UNION ALL
        SELECT concat_ws(' ', table_name, rank() OVER (PARTITION BY table_name ORDER BY ordinal_position),
                         column_name, data_type, is_nullable, collation_name, column_default)
        FROM information_schema.columns WHERE table_schema = 'lapsedb'
        UNION ALL
        SELECT concat_ws(' ', conname, pg_get_constraintdef(oid))
        FROM pg_constraint WHERE connamespace = 'lapsedb'::regnamespace AND contype <> 'n'
        UNION ALL
        SELECT concat_ws(' ', attrelid::regclass, attname, attcompression) FROM pg_attribute WHERE attcompression = 'l'
        UNION ALL
        SELECT 'version ' || version FROM lapsedb.schema_version
    ) AS lines (line)";

async fn old_database() -> (Fixture, Database) {
    let (fixture, database) = (Fixture::unpack(), Database::start().await);
    database.execute(&fs::read_to_string(fixture.path("schema.sql")).unwrap()).await;
    (fixture, database)
}

fn backend(database: &Database) -> Backend {
    Backend::Postgres { url: database.url(), authority: None }
}

async fn check(fixture: &Fixture, database: &Database) {
    let answers = fixture.answers("schema.json");
    let (server, clock, client) = answers.serve(backend(database)).await;
    answers.check_reads(&client).await;
    answers.check_writes(&client, &clock, Origin::Upgrade).await;
    server.stop().await;
}

/// The shape and the containers' records of a schema of version 1.
async fn old_state(database: &Database) -> (Vec<String>, Vec<String>) {
    let records = "SELECT array_agg(containers::text ORDER BY container) FROM lapsedb.containers";
    (database.value(SHAPE).await, database.value(records).await)
}

fn restore(fixture: &Fixture, database: &Database) -> Output {
    let mut command = lapsedb();
    command.args(["restore", "--force", "--accept-clock", "--postgres", &database.url()]).arg(fixture.path("backup"));
    command.output().unwrap()
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_schema_keeps_all_that_the_old_program_gave_out_and_equals_a_fresh_one() {
    let (fixture, database) = old_database().await;
    check(&fixture, &database).await;
    assert_eq!(database.value::<i64>("SELECT count(*) FROM lapsedb.leases WHERE shard = 'queue'").await, 0);

    let fresh = Database::start().await;
    let _nodes = nodes::<1>(&fresh.url()).await;
    assert_eq!(database.value::<Vec<String>>(SHAPE).await, fresh.value::<Vec<String>>(SHAPE).await);
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn several_nodes_may_start_together() {
    let (fixture, database) = old_database().await;
    let answers = fixture.answers("schema.json");
    // This holds them all up until each has found version 1.
    let holder = database.session().await;
    holder.batch_execute("BEGIN; LOCK lapsedb.schema_version IN EXCLUSIVE MODE").await.unwrap();
    let release = async {
        database.until("SELECT count(*) = 4 FROM pg_locks WHERE NOT granted").await;
        holder.batch_execute("COMMIT").await.unwrap();
    };
    let (servers, ()) = tokio::join!(join_all((0..4).map(|_| answers.serve(backend(&database)))), release);
    for (server, _, client) in servers {
        answers.check_reads(&client).await;
        server.stop().await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn more_containers_than_one_batch_are_all_converted() {
    let (_, database) = old_database().await;
    database
        .execute(
            r#"INSERT INTO lapsedb.containers
               SELECT 'c' || number, replace(record::text, '"name":"c"', '"name":"c' || number || '"')::json, signal
               FROM lapsedb.containers, generate_series(1, 1200) AS number WHERE container = 'c'"#,
        )
        .await;
    assert!(refusal(&mut serve(&database.url())).await.contains("has been upgraded"));
    let converted = "SELECT count(*) FROM lapsedb.shards JOIN lapsedb.subscriptions USING (shard)
                     WHERE settings IS NOT NULL AND state IS NOT NULL";
    assert_eq!(database.value::<i64>(converted).await, 1202);
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_kill_or_a_failure_midway_changes_nothing() {
    let (fixture, database) = old_database().await;
    let before = old_state(&database).await;
    // The upgrade waits in this trigger, with its tables altered and the container `c` converted.
    let pause = |statement| {
        format!(
            "CREATE OR REPLACE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN {statement}; RETURN NEW; END';
             CREATE OR REPLACE TRIGGER pause BEFORE UPDATE ON lapsedb.containers
                 FOR EACH ROW WHEN (OLD.container = 'queue') EXECUTE FUNCTION pause()"
        )
    };
    database.execute(&pause("PERFORM pg_advisory_xact_lock(1)")).await;
    let holder = database.session().await;
    holder.batch_execute("SELECT pg_advisory_lock(1)").await.unwrap();
    let mut node = Process::spawn(&mut serve(&database.url()));
    database.until("SELECT count(*) = 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted").await;
    node.signal(Signal::KILL);
    node.exit().await;
    drop(holder);
    assert_eq!(old_state(&database).await, before);

    database.execute(&pause("RAISE disk_full")).await;
    let log = refusal(&mut serve(&database.url())).await;
    assert!(log.contains("(disk_full); nothing was changed"), "{log}");
    assert_eq!(old_state(&database).await, before);

    database.execute("DROP FUNCTION pause CASCADE").await;
    check(&fixture, &database).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn old_nodes_work_while_the_upgrade_waits_and_fail_after_it() {
    let (fixture, database) = old_database().await;
    let (old_node, backup) = (database.session().await, database.session().await);
    let statements = join_all(OLD_STATEMENTS.map(|sql| old_node.prepare(sql))).await;
    let statements: Vec<_> = statements.into_iter().map(Result::unwrap).collect();
    backup.batch_execute("BEGIN; SELECT FROM lapsedb.containers").await.unwrap();

    let mut node = Process::spawn(&mut serve(&database.url()));
    database.until("SELECT count(*) = 1 FROM pg_locks WHERE NOT granted").await;
    for statement in &statements {
        let outcome = tokio::time::timeout(PATIENCE, old_node.execute(statement, &[])).await;
        outcome.expect("the upgrade to give way").unwrap();
    }
    backup.batch_execute("COMMIT").await.unwrap();
    node.exit().await;
    assert!(node.log().contains("waiting for a long transaction") && node.log().contains("has been upgraded"));

    for statement in &statements {
        let error = old_node.execute(statement, &[]).await.unwrap_err();
        assert!([SqlState::UNDEFINED_TABLE, SqlState::UNDEFINED_COLUMN].contains(error.code().unwrap()), "{error:?}");
    }
    check(&fixture, &database).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_restore_upgrades_an_empty_schema_and_leaves_another_alone() {
    let (fixture, database) = old_database().await;
    let before = old_state(&database).await;
    let output = restore(&fixture, &database);
    assert!(String::from_utf8_lossy(&output.stderr).contains("restore into an empty one"), "{output:?}");
    assert_eq!(old_state(&database).await, before);

    database.execute("TRUNCATE lapsedb.containers, lapsedb.items, lapsedb.events, lapsedb.leases").await;
    let output = restore(&fixture, &database);
    assert!(output.status.success(), "{output:?}");
    let answers = fixture.answers("data.json");
    let (server, clock, client) = answers.serve(backend(&database)).await;
    client.on("deleted").delete_container(true).await.unwrap();
    answers.check_writes(&client, &clock, Origin::Restore).await;
    server.stop().await;
}
