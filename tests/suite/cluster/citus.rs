//! What only Citus can show. These need a coordinator with two workers; `.ci/citus` runs them.

use std::{
    collections::BTreeSet,
    env, fs,
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use lapsedb::Backend;
use tonic::{Code, Status};
use tonic_health::pb::health_check_response::ServingStatus;

use super::{
    outage::until_health,
    shards::{check_log, lock_second_shard},
    *,
};
use crate::support::format1::{Fixture, Origin};

async fn back_up(client: &Client) -> Result<(), Status> {
    let mut pieces = client.admin().backup(BackupRequest::default()).await?.into_inner();
    while pieces.message().await?.is_some() {}
    Ok(())
}

fn run_script(variable: &str) {
    let script = env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set"));
    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success(), "{script}");
}

#[tokio::test]
#[ignore = "needs Citus in LAPSEDB_TEST_CITUS"]
async fn each_of_two_workers_holds_about_half_of_every_container() {
    const COUNT: i64 = 1000;
    let database = Database::on_citus().await;
    database.execute("DO $$ BEGIN EXECUTE format('ALTER DATABASE %I RESET ALL', current_database()); END $$").await;
    let (_nodes, [client, ..]) = nodes::<3>(&database.url()).await;
    for name in ["c", "carts", "sessions", "holds", "a name that is longer than the others"] {
        let client = client.on(name);
        create_sharded(&client, 16, 3600).await;
        client.load((0..COUNT).map(|id| item(id, None))).await;
        let held = "SELECT array_agg(held) FROM (
            SELECT sum(result::bigint)::bigint AS held
            FROM run_command_on_placements('lapsedb.items', 'SELECT count(*) FROM %s') GROUP BY nodename, nodeport) AS workers";
        let held: Vec<i64> = database.value(held).await;
        println!("{name}: {held:?}");
        assert!(held.len() == 2 && held.iter().all(|count| (400..=600).contains(count)), "{name}: {held:?}");
        client.delete_container(true).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs Citus in LAPSEDB_TEST_CITUS"]
async fn a_schema_of_version_1_is_upgraded_and_distributed() {
    let (fixture, database) = (Fixture::unpack(), Database::on_citus().await);
    database.execute(&fs::read_to_string(fixture.path("schema.sql")).unwrap()).await;
    let answers = fixture.answers("schema.json");
    let (server, clock, client) = answers.serve(Backend::Postgres { url: database.url(), authority: None }).await;
    answers.check_reads(&client).await;
    answers.check_writes(&client, &clock, Origin::Upgrade).await;
    server.stop().await;

    let local = "SELECT array_agg(relname::text) FROM pg_class
        WHERE relnamespace = 'lapsedb'::regnamespace AND relkind = 'r'
          AND (pg_relation_size(oid) > 0 OR oid NOT IN (SELECT logicalrelid FROM pg_dist_partition))";
    assert_eq!(database.value::<Vec<String>>(local).await, ["schema_version"]);
}

#[tokio::test]
#[ignore = "needs Citus in LAPSEDB_TEST_CITUS"]
async fn no_read_or_backup_shows_a_change_that_has_reached_only_some_workers() {
    let database = Database::on_citus().await;
    let (_node, [client]) = nodes(&database.url()).await;
    create_sharded(&client, 2, 3600).await;
    client.load((0..10).map(|id| item(id, None))).await;
    let (session, second) = (database.session().await, "lapsedb.shards WHERE shard <> 'c'");
    let save = async |table| session.batch_execute(&format!("CREATE TABLE {table} AS SELECT * FROM {second}")).await;
    let put_back = async |table| {
        let script = format!("DELETE FROM {second}; INSERT INTO lapsedb.shards SELECT * FROM {table}");
        session.batch_execute(&script).await.unwrap();
    };
    save("before").await.unwrap();
    client.set_default(None, false).await.unwrap();
    save("after").await.unwrap();

    // As between the two workers' commits: of a change of the TTL, and then of the creation.
    for state in ["before", "before WHERE false"] {
        put_back(state).await;
        let list = ListItemsRequest { container: client.name(), ..Default::default() };
        refused(client.items().list_items(list).await, Code::Unavailable, "DATABASE_UNAVAILABLE");
        refused(back_up(&client).await, Code::Unavailable, "DATABASE_UNAVAILABLE");
    }
    let finish = async {
        database
            .until(
                "SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = current_database() AND query = 'ROLLBACK'",
            )
            .await;
        put_back("after").await;
    };
    let (items, backup, ()) = tokio::join!(client.list(), back_up(&client), finish);
    backup.unwrap();
    assert!(items.len() == 10 && items.iter().all(|item| item.expire_time.is_none()));
}

#[tokio::test]
#[ignore = "needs Citus in LAPSEDB_TEST_CITUS"]
async fn a_workers_clock_dates_no_write_and_expires_no_item() {
    let database = Database::on_citus().await;
    let (_node, [client]) = nodes(&database.url()).await;
    create_sharded(&client, 2, 40).await;
    client.load((0..10).map(|id| item(id, None))).await;
    // A larger step would be on probation, and so not followed in any case.
    for command in [
        "ALTER FUNCTION pg_catalog.clock_timestamp RENAME TO true_time",
        "CREATE FUNCTION pg_catalog.clock_timestamp() RETURNS timestamptz RETURN true_time() + interval '50 s'",
    ] {
        let locally = format!("DO $do$ BEGIN SET LOCAL citus.enable_ddl_propagation = off; {command}; END $do$");
        let run = format!("SELECT bool_and(success) FROM run_command_on_workers($${locally} $$)");
        assert!(database.value::<bool>(&run).await, "{command}");
    }
    let seen: SystemTime = database.value("SELECT clock_timestamp() FROM lapsedb.shards WHERE shard = 'c'").await;
    assert!(seen > SystemTime::now() + Duration::from_secs(40));

    // A new node has no statement that was planned before the change.
    let (_node, [client]) = nodes(&database.url()).await;
    for id in 10..20 {
        let written = client.create(item(id, None)).await.unwrap().update_time.unwrap();
        assert!(SystemTime::try_from(written).unwrap() < SystemTime::now() + Duration::from_secs(1));
    }
    assert_eq!(client.list().await.len(), 20);
}

#[tokio::test]
#[ignore = "needs Citus in LAPSEDB_TEST_CITUS"]
async fn a_backup_begins_only_when_no_commit_is_under_way() {
    let database = Database::on_citus().await;
    let (_node, [client]) = nodes(&database.url()).await;
    create_sharded(&client, 2, 3600).await;
    let session = lock_second_shard(&database).await;
    refused(back_up(&client).await, Code::Unavailable, "DATABASE_UNAVAILABLE");
    session.batch_execute("COMMIT").await.unwrap();
    back_up(&client).await.unwrap();
    client.create(item("a", None)).await.unwrap();
}

#[tokio::test]
#[ignore = "needs Citus in LAPSEDB_TEST_CITUS"]
async fn a_write_whose_worker_is_lost_in_the_commit_is_not_acknowledged() {
    let database = Database::on_citus().await;
    let (_node, [client]) = nodes(&database.url()).await;
    client.create_container(None).await;
    let die = "CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(1); RETURN NULL; END'";
    database.execute(die).await;
    let at_commit = "SELECT bool_and(success) FROM run_command_on_placements('lapsedb.items',
        'CREATE CONSTRAINT TRIGGER die AFTER INSERT ON %s INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION public.die()')";
    assert!(database.value::<bool>(at_commit).await);
    refused(client.create(item("a", None)).await, Code::Unknown, "COMMIT_UNCERTAIN");
    assert_eq!(client.list().await, []);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Citus in LAPSEDB_TEST_CITUS, LAPSEDB_TEST_KILL_WORKER and LAPSEDB_TEST_START_WORKER"]
async fn a_killed_worker_stops_only_its_own_shards_and_loses_nothing() {
    let database = Database::on_citus().await;
    let (_nodes, clients) = nodes::<2>(&database.url()).await;
    create_sharded(&clients[0], 16, 2).await;
    let write = async |round: usize| {
        let create = async |number: usize| clients[number % 2].create(item(format!("{round}-{number}"), None)).await;
        join_all((0..60).map(create)).await
    };
    let mut outcomes = write(0).await;
    let kill = tokio::task::spawn_blocking(|| run_script("LAPSEDB_TEST_KILL_WORKER"));
    outcomes.extend(write(1).await);
    kill.await.unwrap();
    let during = write(2).await;
    run_script("LAPSEDB_TEST_START_WORKER");

    assert!((15..=45).contains(&during.iter().filter(|outcome| outcome.is_ok()).count()), "{during:?}");
    for failure in during.iter().filter(|outcome| outcome.is_err()) {
        refused(failure.clone(), Code::Unavailable, "DATABASE_UNAVAILABLE");
    }
    for client in &clients {
        eventually("the worker", async || client.admin().list_containers(ListContainersRequest::default()).await.ok())
            .await;
    }
    outcomes.extend(during.into_iter().chain(write(3).await.into_iter().map(|outcome| Ok(outcome.unwrap()))));
    eventually("the last deadline", async || clients[0].list().await.is_empty().then_some(())).await;

    let log = clients[1].log().await;
    let acknowledged: BTreeSet<_> = outcomes.iter().flatten().map(|item| &*item.id).collect();
    let uncertain =
        outcomes.iter().filter(|outcome| outcome.as_ref().is_err_and(|status| status.code() == Code::Unknown));
    assert!(check_log(&log).is_superset(&acknowledged) && log.len() <= acknowledged.len() + uncertain.count());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Citus in LAPSEDB_TEST_CITUS, LAPSEDB_TEST_KILL_WORKER and LAPSEDB_TEST_START_WORKER"]
async fn while_a_worker_is_away_nodes_serve_wake_watches_and_take_over_on_the_other() {
    /// Brings the worker back for the next test, also if this one fails.
    struct Outage;
    impl Drop for Outage {
        fn drop(&mut self) {
            run_script("LAPSEDB_TEST_START_WORKER");
        }
    }
    let database = Database::on_citus().await;
    let ([victim, survivor], [writer, client]) = nodes(&database.url()).await;
    // More than are polled by name.
    let names: Vec<_> = (0..40).map(|number| format!("c{number}")).collect();
    let mut watches = Vec::new();
    for name in &names {
        writer.on(name).create_container(Some(-1)).await;
        watches.push(client.on(name).watch(Default::default()).await.unwrap());
    }
    let outage = Outage;
    run_script("LAPSEDB_TEST_KILL_WORKER");
    for node in [&victim, &survivor] {
        eventually("the log line", async || node.log().contains("some shards cannot be reached").then_some(())).await;
    }
    until_health(&client, ServingStatus::Serving).await;

    let write_all =
        async |id| join_all(names.iter().map(async |name| writer.on(name).create(item(id, Some(2))).await)).await;
    let mut living = Vec::new();
    for (outcome, watch) in write_all("woken").await.into_iter().zip(watches) {
        match outcome {
            Ok(_) => living.push(watch),
            failure => drop(refused(failure, Code::Unavailable, "DATABASE_UNAVAILABLE")),
        }
    }
    assert!((10..=30).contains(&living.len()), "{}", living.len());
    for watch in &mut living {
        // Sooner than a heartbeat would find it.
        let woken = tokio::time::timeout(Duration::from_secs(6), watch.take(1)).await;
        assert_eq!(id(&woken.unwrap()[0]), "woken");
    }
    write_all("orphaned").await;
    drop(victim);
    for watch in &mut living {
        assert_eq!(id(&watch.take(1).await[0]), "orphaned");
    }

    drop(outage);
    eventually("the log line", async || survivor.log().contains("storage is back").then_some(())).await;
    for name in &names {
        client.on(name).create(item("later", None)).await.unwrap();
    }
}
