//! Containers of several shards, on several nodes.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::{join_all, select_all};
use rustix::process::Signal;
use tonic::Code;

use super::*;

/// Asserts that each shard's events are numbered from 1 without a gap, and that no item expired twice.
pub fn check_log(log: &[Expiration]) -> BTreeSet<&str> {
    let mut last = BTreeMap::new();
    for expiration in log {
        assert_eq!(last.insert(expiration.shard, expiration.sequence).unwrap_or(0) + 1, expiration.sequence);
    }
    let ids: BTreeSet<_> = log.iter().map(id).collect();
    assert_eq!(ids.len(), log.len(), "an expiry was logged twice");
    ids
}

/// A session that holds the row of the last of two shards.
pub async fn lock_second_shard(database: &Database) -> tokio_postgres::Client {
    let key: String = database.value("SELECT shard FROM lapsedb.shards WHERE shard <> 'c'").await;
    let session = database.session().await;
    session
        .batch_execute(&format!("BEGIN; SELECT FROM lapsedb.shards WHERE shard = '{key}' FOR UPDATE"))
        .await
        .unwrap();
    session
}

async fn until_first_shard_is_locked(database: &Database) {
    let session = database.session().await;
    let probe = "SELECT FROM lapsedb.shards WHERE shard = 'c' FOR UPDATE NOWAIT";
    eventually("a lock", async || session.batch_execute(probe).await.err()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn every_node_changes_the_ttl_while_every_node_writes() {
    const WRITERS: usize = 24;
    const ITEMS_EACH: usize = 25;
    let database = Database::start_or_use_citus().await;
    let (_nodes, clients) = nodes::<3>(&database.url()).await;
    create_sharded(&clients[0], 16, 3600).await;

    let write = async |writer: usize| {
        for count in 0..ITEMS_EACH {
            clients[writer % 3].create(item(format!("{writer}-{count}"), None)).await.unwrap();
        }
    };
    let change = async |node: usize| {
        for round in 0..8 {
            clients[node].set_default([Some(-1), None, Some(600 + round)][node], true).await.unwrap();
            // All items are judged by one setting, so either all have a deadline or none has.
            let page = ListItemsRequest { container: clients[node].name(), page_size: 1000, ..Default::default() };
            let items = clients[(node + 1) % 3].items().list_items(page).await.unwrap().into_inner().items;
            assert!(items.iter().map(|item| item.expire_time.is_some()).collect::<BTreeSet<_>>().len() <= 1);
        }
    };
    tokio::join!(join_all((0..WRITERS).map(write)), join_all((0..3).map(change)));
    assert_eq!(clients[1].list().await.len(), WRITERS * ITEMS_EACH);

    let mut subscriber = clients[2].watch_all().await;
    clients[0].set_default(Some(1), true).await.unwrap();
    let log = subscriber.take(WRITERS * ITEMS_EACH).await;
    check_log(&log);
    assert_eq!(log.iter().map(|expiration| expiration.shard).collect::<BTreeSet<_>>().len(), 16);
    clients[1].set_default(Some(3600), false).await.unwrap();
    assert_eq!(clients[0].list().await, []);
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_node_notices_that_another_has_recreated_a_container_with_another_shard_count() {
    let database = Database::start_or_use_citus().await;
    let (_nodes, [admin, writer, reader, changer]) = nodes(&database.url()).await;
    for shard_count in [4, 16, 3, 1, 8] {
        create_sharded(&admin, shard_count, 3600).await;
        // Each of these nodes last saw the container before this one.
        let written = join_all((0..20).map(|id| writer.create(item(id, None)))).await;
        for (id, written) in written.into_iter().enumerate().rev() {
            assert_eq!(reader.get(&id.to_string()).await.unwrap(), written.unwrap());
        }
        assert_eq!(changer.set_default(Some(600), true).await.unwrap().shard_count, shard_count);
        assert_eq!(admin.list().await.len(), 20);
        admin.delete_container(true).await.unwrap();
    }
    assert_eq!(database.value::<i64>("SELECT count(*) FROM lapsedb.shards").await, 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_watch_of_more_shards_than_are_polled_by_name_sees_each_commit_and_the_deletion() {
    let database = Database::start_or_use_citus().await;
    let (_nodes, [writer, watcher]) = nodes(&database.url()).await;
    create_sharded(&writer, 64, 1).await;
    let mut subscriber = watcher.watch_all().await;
    for name in ["a", "b"] {
        writer.create(item(name, None)).await.unwrap();
        // The next reply is not a heartbeat.
        assert_eq!(subscriber.reply().await.unwrap().expirations.iter().map(id).collect::<Vec<_>>(), [name]);
    }
    writer.delete_container(true).await.unwrap();
    refused(subscriber.reply().await, Code::NotFound, "CONTAINER_NOT_FOUND");
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_shard_that_is_locked_elsewhere_fails_an_admins_change_and_holds_up_no_other() {
    let database = Database::start_or_use_citus().await;
    let (_node, [client]) = nodes(&database.url()).await;
    create_sharded(&client, 2, 3600).await;
    let session = lock_second_shard(&database).await;
    refused(client.set_default(None, true).await, Code::Unavailable, "CONTAINER_LOCKED");

    let writes = (0..20).map(|id| Box::pin(client.create(item(id, None))));
    let (first, _, others) = select_all(writes).await;
    assert!(first.unwrap().expire_time.is_some());
    session.batch_execute("COMMIT").await.unwrap();
    assert!(join_all(others).await.iter().all(Result::is_ok));
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_node_that_freezes_in_an_admins_change_loses_its_shards() {
    let database = Database::start_or_use_citus().await;
    let ([frozen, survivor], [admin, client]) = nodes(&database.url()).await;
    create_sharded(&client, 2, 3600).await;
    let session = lock_second_shard(&database).await;
    let change = tokio::spawn(async move { admin.set_default(None, true).await });
    until_first_shard_is_locked(&database).await;
    frozen.signal(Signal::STOP);
    session.batch_execute("COMMIT").await.unwrap();

    for written in join_all((0..20).map(|id| client.create(item(id, None)))).await {
        assert!(written.unwrap().expire_time.is_some());
    }
    eventually("the log line", async || survivor.log().contains("stopped responding").then_some(())).await;
    frozen.signal(Signal::CONT);
    refused(change.await.unwrap(), Code::Unavailable, "DATABASE_UNAVAILABLE");
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn lightly_loaded_shards_share_a_transaction_and_one_that_is_damaged_fails_alone() {
    let database = Database::start().await;
    let (_node, [client]) = nodes(&database.url()).await;
    create_sharded(&client, 16, 3600).await;
    let write_all = async || join_all((0..64).map(|id| client.upsert(item(id, None)))).await;
    eventually("a shared transaction", async || {
        assert!(write_all().await.iter().all(Result::is_ok));
        let shared = "SELECT count(DISTINCT shard) > count(DISTINCT xmin::text) FROM lapsedb.items";
        database.value::<bool>(shared).await.then_some(())
    })
    .await;

    let damaged: i64 = database.value("SELECT count(*) FROM lapsedb.items WHERE shard LIKE 'c#1__'").await;
    database.execute(r"UPDATE lapsedb.shards SET state = '\xff' WHERE shard LIKE 'c#1__'").await;
    assert_eq!(write_all().await.iter().filter(|outcome| outcome.is_err()).count() as i64, damaged);
    assert!(damaged > 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn lightly_loaded_shards_share_transactions_that_are_slow_too() {
    const WRITERS: usize = 32;
    let database = Database::start().await;
    let (_node, [client]) = nodes(&database.url()).await;
    create_sharded(&client, 16, 3600).await;
    let delay = "
        CREATE FUNCTION delay() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.03); RETURN NULL; END';
        CREATE TRIGGER delay AFTER UPDATE ON lapsedb.shards EXECUTE FUNCTION delay()";
    database.execute(delay).await;
    let write = async |writer: usize| {
        for count in 0..40 {
            client.create(item(format!("{writer}-{count}"), None)).await.unwrap();
        }
    };
    join_all((0..WRITERS).map(write)).await;
    // Two groups take turns, so it is at best half of the writers.
    let each: i64 = database.value("SELECT count(*) / count(DISTINCT xmin::text) FROM lapsedb.items").await;
    assert!(each > WRITERS as i64 / 4, "{each} writes to a transaction");
}
