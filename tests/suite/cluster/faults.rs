//! Three nodes under load, through the loss of nodes and of the database.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use rustix::process::Signal;
use tokio::{task::JoinSet, time::sleep};
use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::*;

const WRITERS_PER_NODE: usize = 4;
const TAKEOVER_MILLIS: i64 = 5000;

/// What a writer knows of one item, whose id no other write has.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Written,
    /// Its creation was refused, or its deletion acknowledged.
    Absent,
    Doubtful,
}

#[derive(Default)]
struct History {
    clients: Vec<Client>,
    fates: HashMap<String, Fate>,
    acknowledged: [usize; 3],
    /// What a subscriber saw, moving from node to node by its cursor.
    seen: Vec<Expiration>,
    /// How many reads found an expired item absent.
    confirmed: usize,
    over: bool,
}

#[derive(Clone, Default)]
struct Load(Arc<Mutex<History>>);

/// Whether the server promised that nothing was written. A lost connection promises nothing.
fn surely_refused(status: &Status) -> bool {
    match status.get_details_error_info() {
        Some(_) if status.code() == Code::Unavailable => true,
        Some(info) if info.reason != "COMMIT_UNCERTAIN" => panic!("unexpected {status:?}"),
        _ => false,
    }
}

impl Load {
    fn with<T>(&self, change: impl FnOnce(&mut History) -> T) -> T {
        change(&mut self.0.lock().unwrap())
    }

    fn client(&self, node: usize) -> Option<Client> {
        self.with(|history| (!history.over).then(|| history.clients[node % 3].clone()))
    }

    async fn write(self, writer: usize) {
        for (count, (kind, ttl)) in
            [("short", 1), ("kept", -1), ("short", 1), ("deleted", 600)].iter().cycle().enumerate()
        {
            let Some(client) = self.client(writer) else { return };
            let id = format!("{kind}-{writer}-{count}");
            let mut fate = match client.create(item(&id, Some(*ttl))).await {
                Ok(_) => Fate::Written,
                Err(status) if surely_refused(&status) => Fate::Absent,
                Err(_) => Fate::Doubtful,
            };
            self.with(|history| history.acknowledged[writer % 3] += usize::from(fate == Fate::Written));
            if *kind == "deleted" && fate == Fate::Written {
                fate = match client.delete(&id).await {
                    Ok(()) => Fate::Absent,
                    Err(status) if surely_refused(&status) => Fate::Written,
                    Err(_) => Fate::Doubtful,
                };
            }
            self.with(|history| history.fates.insert(id, fate));
            sleep(Duration::from_millis(if fate == Fate::Doubtful { 100 } else { 5 })).await;
        }
    }

    /// Asks one node for the item that was last seen to expire.
    async fn read(self, node: usize) {
        while let Some(client) = self.client(node) {
            if let Some(id) = self.with(|history| history.seen.last().map(|last| id(last).to_owned())) {
                let status = client.get(&id).await.expect_err("an expired item is back");
                self.with(|history| history.confirmed += usize::from(status.code() == Code::NotFound));
            }
            sleep(Duration::from_millis(20)).await;
        }
    }

    async fn watch(self, mut cursor: String) {
        for client in (0..).map_while(|node| self.client(node)) {
            let request = WatchExpirationsRequest { cursor: cursor.clone(), ..Default::default() };
            let follow = async {
                let mut subscriber = client.watch(request).await?;
                loop {
                    let reply = subscriber.reply().await?;
                    cursor = reply.cursor;
                    self.with(|history| history.seen.extend(reply.expirations));
                }
            };
            let outcome: Result<Result<(), Status>, _> = tokio::time::timeout(Duration::from_secs(1), follow).await;
            if let Ok(Err(status)) = outcome {
                surely_refused(&status);
                sleep(Duration::from_millis(20)).await;
            }
        }
    }

    /// Waits until each of these nodes has taken writes, and something written since has expired.
    async fn progress(&self, nodes: &[usize]) {
        let (before, since) = (self.with(|history| history.acknowledged), now());
        let moved = |history: &mut History| {
            nodes.iter().all(|node| history.acknowledged[*node] > before[*node] + 50)
                && history.seen.last().is_some_and(|last| millis(last.item.as_ref().unwrap().update_time) > since)
        };
        eventually("progress", async || self.with(moved).then_some(())).await;
    }
}

fn now() -> i64 {
    millis(Some(SystemTime::now().into()))
}

/// Stops a node at a moment when it holds the container's lock.
async fn freeze_in_transaction(database: &Database, node: &Process) {
    let holder = "SELECT state_change < clock_timestamp() - interval '1 second'
        FROM pg_stat_activity JOIN lapsedb.shards ON shards.xmax = backend_xid
        WHERE shard = 'c' AND wait_event = 'ClientRead' AND state_change < clock_timestamp() - interval '50 ms'";
    let session = database.session().await;
    eventually("a freeze inside a transaction", async || {
        node.signal(Signal::STOP);
        loop {
            sleep(Duration::from_millis(100)).await;
            match session.query_opt(holder, &[]).await.unwrap().map(|row| row.get(0)) {
                Some(true) => return Some(()),
                Some(false) => {}
                None => break,
            }
        }
        node.signal(Signal::CONT);
        sleep(Duration::from_millis(rand::random_range(0..20))).await;
        None
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn nothing_is_lost_repeated_or_revived_by_a_kill_a_freeze_a_restart_or_a_failover() {
    let mut primary = Database::start().await;
    let standby = primary.synchronous_standby().await;
    let url = Database::url_of(&[primary.port, standby.port]);
    let (mut processes, clients) = nodes::<3>(&url).await;
    clients[0].create_container(Some(-1)).await;

    let (load, mut tasks) = (Load::default(), JoinSet::new());
    load.with(|history| history.clients = clients.to_vec());
    tasks.spawn(load.clone().watch(clients[0].watch_all().await.cursor));
    (0..3 * WRITERS_PER_NODE).for_each(|writer| drop(tasks.spawn(load.clone().write(writer))));
    (0..3).for_each(|node| drop(tasks.spawn(load.clone().read(node))));
    load.progress(&[0, 1, 2]).await;

    processes[0].signal(Signal::KILL);
    load.progress(&[1, 2]).await;
    freeze_in_transaction(&primary, &processes[1]).await;
    load.progress(&[2]).await;
    eventually("the takeover's log line", async || processes[2].log().contains("stopped responding").then_some(()))
        .await;
    let database_was_up_until = now();
    processes[1].signal(Signal::CONT);
    let client;
    (processes[0], client) = Process::start(&mut serve(&url)).await;
    load.with(|history| history.clients[0] = client);
    load.progress(&[0, 1, 2]).await;

    primary.crash();
    primary.resume().await;
    load.progress(&[0, 1, 2]).await;

    primary.crash();
    assert!(standby.value::<bool>("SELECT pg_promote()").await);
    load.progress(&[0, 1, 2]).await;
    load.with(|history| history.over = true);
    tasks.join_all().await;

    let History { clients, fates, seen, confirmed, .. } = load.with(std::mem::take);
    let live = eventually("the last deadline", async || {
        let live: HashSet<_> = clients[0].list().await.into_iter().map(|item| item.id).collect();
        (!live.iter().any(|id| id.starts_with("short"))).then_some(live)
    })
    .await;
    let log = clients[1].log().await;
    let logged: HashSet<_> = log.iter().map(id).collect();
    assert!(log.iter().map(|expiration| expiration.sequence).eq(1..=log.len() as u64), "the log has a gap");
    assert_eq!(logged.len(), log.len(), "an expiry was logged twice");
    assert!(log.starts_with(&seen), "a subscriber saw another history");
    assert!(confirmed > 0);
    assert!(logged.iter().all(|id| id.starts_with("short") && fates.contains_key(*id)));
    for (id, fate) in fates.iter().filter(|(_, fate)| **fate != Fate::Doubtful) {
        assert_eq!(live.contains(id) || logged.contains(&**id), *fate == Fate::Written, "{id} was {fate:?}");
    }
    let stats = clients[2].stats().await;
    assert_eq!((stats.live_item_count, stats.expiration_count), (Some(live.len() as i64), Some(log.len() as i64)));

    let times = log.iter().map(|each| (millis(each.item.as_ref().unwrap().expire_time), millis(each.record_time)));
    let lags = times.filter(|(deadline, _)| *deadline < database_was_up_until).map(|(deadline, time)| time - deadline);
    let lag = lags.max().unwrap();
    let uncertain = fates.values().filter(|fate| **fate == Fate::Doubtful).count();
    println!("{} items, {uncertain} uncertain, {} expirations, longest takeover {lag} ms", fates.len(), log.len());
    assert!(lag <= TAKEOVER_MILLIS, "an expiry waited {lag} ms for another node to take over");
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn a_node_that_never_saw_a_container_carries_on_its_expiries() {
    let database = Database::start().await;
    let ([writer, _idle], [client, survivor]) = nodes(&database.url()).await;
    client.create_container(Some(2)).await;
    client.create(item("a", None)).await.unwrap();
    writer.signal(Signal::KILL);

    // Any call to the survivor would tell it of the container.
    database.until("SELECT count(*) = 1 FROM lapsedb.events").await;
    let expiration = survivor.log().await.remove(0);
    assert!(millis(expiration.record_time) - millis(expiration.item.unwrap().expire_time) <= TAKEOVER_MILLIS);
}
