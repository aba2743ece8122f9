//! Any node serves any request.

use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;
use tonic::Code;

use super::*;

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn page_tokens_cursors_and_ack_ids_work_on_every_node() {
    let database = Database::start_or_use_citus().await;
    let (_nodes, clients) = nodes::<3>(&database.url()).await;
    let [first, second, third] = &clients;
    first.create_container(None).await;
    subscribe(second).await;
    third.load((0..6).map(|id| item(id, None))).await;

    let (container, mut listed, mut rows) = (first.name(), Vec::new(), Vec::new());
    let mut list = ListItemsRequest { container: container.clone(), page_size: 2, ..Default::default() };
    let query = "SELECT VALUE c.id FROM c ORDER BY c.id DESC".into();
    let mut query = QueryItemsRequest { container, query, page_size: 2, ..Default::default() };
    for client in &clients {
        let page = client.items().list_items(list.clone()).await.unwrap().into_inner();
        listed.extend(page.items.into_iter().map(|item| item.id));
        list.page_token = page.next_page_token;
        let page = client.items().query_items(query.clone()).await.unwrap().into_inner();
        rows.extend(page.rows);
        query.page_token = page.next_page_token;
    }
    assert_eq!((listed.concat(), rows.concat().replace('"', "")), ("012345".into(), "543210".into()));

    second.set_default(Some(1), true).await.unwrap();
    let log = first.watch_all().await.take(6).await;
    let resumed = third.watch(WatchExpirationsRequest { cursor: log[1].cursor.clone(), ..Default::default() }).await;
    assert_eq!(resumed.unwrap().take(4).await, log[2..]);

    let deliveries = pull(first, 6).await;
    hand_back(second, &deliveries[5..]).await;
    acknowledge(third, &deliveries[..5]).await;
    assert_eq!(backlog(first).await, 1);
    let again = pull(third, 6).await;
    assert_eq!((again.len(), again[0].attempt, &again[0].expiration), (1, 2, &deliveries[5].expiration));
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn another_nodes_commit_wakes_a_watch_and_a_long_poll() {
    let database = Database::start_or_use_citus().await;
    let (_nodes, [writer, watcher, worker]) = nodes(&database.url()).await;
    writer.create_container(Some(1)).await;
    subscribe(&writer).await;
    let mut subscriber = watcher.watch(Default::default()).await.unwrap();
    let (deliveries, _) = tokio::join!(pull(&worker, 1), writer.create(item("a", None)));
    // The next reply is not a heartbeat.
    assert_eq!(subscriber.reply().await.unwrap().expirations, [deliveries[0].expiration.clone().unwrap()]);

    let later = async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        hand_back(&writer, &deliveries).await;
    };
    assert_eq!(tokio::join!(pull(&worker, 1), later).0[0].attempt, 2);

    writer.delete_container(true).await.unwrap();
    refused(subscriber.end().await, Code::NotFound, "CONTAINER_NOT_FOUND");
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_node_notices_that_another_has_recreated_a_container() {
    let database = Database::start_or_use_citus().await;
    let (_nodes, [first, second]) = nodes(&database.url()).await;
    let request = CreateContainerRequest { partition_key_path: "/user".into(), ..Default::default() };
    let attempts = [&first, &second].map(|client| client.create_container_with(request.clone()));
    let codes: Vec<_> =
        join_all(attempts).await.into_iter().filter_map(|outcome| Some(outcome.err()?.code())).collect();
    assert_eq!(codes, [Code::AlreadyExists]);
    first.create(r#"{"id":"a","user":"u"}"#).await.unwrap();

    second.delete_container(true).await.unwrap();
    second.create_container(None).await;
    let written = first.create(item("b", None)).await.unwrap();
    assert_eq!(second.list().await, [written]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn nodes_share_one_budget_for_writes_and_for_reads() {
    const RATE: f64 = 400.0;
    let database = Database::start_or_use_citus().await;
    let (_nodes, clients) = nodes::<3>(&database.url()).await;
    for (container, cost) in [("writes", 2.0 * 98.29), ("reads", 20.28)] {
        let (clients, start) = (clients.each_ref().map(|client| client.on(container)), Instant::now());
        let request = CreateContainerRequest { request_units_per_second: RATE as i32, ..Default::default() };
        clients[0].create_container_with(request).await.unwrap();
        clients[0].create(sized("a", 256 << 10)).await.unwrap();

        // Each node alone asks for more than the rate, even at 20 calls a second.
        let spend = async |client: &Client| {
            let (mut spent, mut throttled) = (0.0, 0);
            while start.elapsed() < Duration::from_secs(5) || throttled == 0 {
                assert!(start.elapsed() < PATIENCE, "{container} were never throttled");
                match if container == "reads" {
                    client.get("a").await.map(drop)
                } else {
                    client.touch("a", None).await.map(drop)
                } {
                    Ok(()) => spent += cost,
                    outcome => {
                        refused(outcome, Code::ResourceExhausted, "THROTTLED");
                        throttled += 1;
                        tokio::time::sleep(Duration::from_millis(10)).await;
                    }
                }
            }
            spent
        };
        let spent: f64 = join_all(clients.iter().map(spend)).await.into_iter().sum();
        // A bucket starts with a second's worth, and reads overdraw it by what has not been billed.
        let earned = RATE * (start.elapsed().as_secs_f64() + 1.0);
        println!("{container}: spent {spent:.0} of {earned:.0}");
        assert!((RATE..earned + 2.0 * RATE).contains(&spent), "{container} spent {spent} of {earned}");
        eventually("every node's reads to be billed", async || {
            (clients[1].stats().await.user_request_units? >= spent).then_some(())
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn containers_that_are_locked_elsewhere_hold_up_no_other() {
    let database = Database::start_or_use_citus().await;
    let (_node, [free]) = nodes(&database.url()).await;
    free.create_container(Some(1)).await;
    // More than a node has writers.
    let locked: Vec<_> = (0..20).map(|number| free.on(&format!("locked{number}"))).collect();
    join_all(locked.iter().map(|client| client.create_container(None))).await;
    let session = database.session().await;
    session.batch_execute("BEGIN; UPDATE lapsedb.shards SET signal = signal WHERE shard <> 'c'").await.unwrap();

    let write_all = || {
        tokio::spawn(join_all(
            locked.clone().into_iter().map(|client| async move { client.create(item("a", None)).await }),
        ))
    };
    let waiting = write_all();
    database
        .until("SELECT count(*) > 0 FROM pg_stat_activity WHERE state = 'active' AND query LIKE '%AS locked'")
        .await;
    free.create(item("a", None)).await.unwrap();
    assert_eq!(id(&free.watch_all().await.take(1).await[0]), "a");
    assert_eq!(locked[0].list().await, []);
    assert!(!waiting.is_finished());
    for outcome in waiting.await.unwrap() {
        refused(outcome, Code::Unavailable, "CONTAINER_LOCKED");
    }

    let waiting = write_all();
    session.batch_execute("COMMIT").await.unwrap();
    assert!(waiting.await.unwrap().iter().all(Result::is_ok));
}

#[tokio::test]
#[ignore = "needs faketime, and PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_wrong_clock_on_a_node_changes_nothing() {
    // The faketime program would stay as the node's parent, and take its signals.
    let library =
        Command::new("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]).output().expect("faketime");
    let library = String::from_utf8(library.stdout).unwrap();
    let database = Database::start_or_use_citus().await;
    let (_node, [right]) = nodes(&database.url()).await;
    right.create_container(Some(-1)).await;
    let lasting = right.create(item("lasting", Some(600))).await.unwrap();

    for offset in ["+400d", "-400d"] {
        let mut command = serve(&database.url());
        command.env("LD_PRELOAD", library.trim()).env("FAKETIME", offset).env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        let (process, wrong) = Process::start(&mut command).await;
        let line: serde_json::Value = serde_json::from_str(process.log().lines().next().unwrap()).unwrap();
        let its_time = humantime::parse_rfc3339(line["timestamp"].as_str().unwrap()).unwrap();
        let error = its_time.elapsed().unwrap_or_else(|ahead| ahead.duration());
        assert!(error > Duration::from_secs(399 * 24 * 60 * 60), "faketime had no effect");

        let mut subscriber = wrong.watch(Default::default()).await.unwrap();
        let before = SystemTime::now() - Duration::from_secs(1);
        let written = wrong.create(item(offset, Some(1))).await.unwrap();
        let after = SystemTime::now() + Duration::from_secs(1);
        assert!((before..after).contains(&SystemTime::try_from(written.update_time.unwrap()).unwrap()));
        assert_eq!(id(&subscriber.take(1).await[0]), offset);
        assert_eq!(wrong.list().await, std::slice::from_ref(&lasting));
    }
    assert_eq!(right.log().await.len(), 2);
}
