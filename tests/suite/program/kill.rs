//! SIGKILL at random moments, under load and during recovery.
//!
//! Clients note what the server has told them, and each restart must honour all of it.
//! `LAPSEDB_KILL_ROUNDS` sets the number of rounds.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    process::Command,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use lapsedb::proto::*;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tempfile::TempDir;
use tokio::{task::JoinSet, time::sleep};
use tonic::{Code, Status};

use crate::support::*;

const LEDGER_WRITERS: usize = 4;
const LEDGER_KEYS: usize = 20;

#[derive(Default)]
struct Told {
    /// The states that a ledger item may be in: the acknowledged one, and one that was in flight.
    ledger: HashMap<String, Vec<Option<u64>>>,
    version: u64,
    /// Holds are written once each, and expire. True if the write was acknowledged.
    holds: Vec<bool>,
    /// Holds that were reported absent in this round.
    gone: HashSet<usize>,
    events: Vec<Expiration>,
    finished: HashSet<u64>,
}

type Notes = Arc<Mutex<Told>>;

/// Rewrites and deletes lasting items. Some are large, so that kills meet flushes and garbage collections.
async fn keep_ledger(client: Client, notes: Notes, writer: usize, mut random: SmallRng) -> Result<(), Status> {
    loop {
        let id = format!("{writer}-{}", random.random_range(..LEDGER_KEYS));
        let state = {
            let told = &mut *notes.lock().unwrap();
            told.version += 1;
            let states = told.ledger.entry(id.clone()).or_insert(vec![None]);
            let state = (states[0].is_none() || random.random_bool(0.8)).then_some(told.version);
            states.push(state);
            state
        };
        match state {
            Some(version) => {
                let pad = "x".repeat(if random.random_bool(0.2) { 300_000 } else { 500 });
                client.upsert(format!(r#"{{"id":"{id}","version":{version},"pad":"{pad}"}}"#)).await?;
            }
            None => client.delete(&id).await?,
        }
        notes.lock().unwrap().ledger.insert(id, vec![state]);
    }
}

async fn write_holds(client: Client, notes: Notes) -> Result<(), Status> {
    loop {
        let hold = {
            let holds = &mut notes.lock().unwrap().holds;
            holds.push(false);
            holds.len() - 1
        };
        client.create(item(hold, (hold % 2 == 0).then_some(1))).await?;
        notes.lock().unwrap().holds[hold] = true;
    }
}

async fn read_holds(client: Client, notes: Notes, mut random: SmallRng) -> Result<(), Status> {
    loop {
        // Those that follow the last one logged are the nearest to their deadlines.
        let hold = {
            let told = notes.lock().unwrap();
            let hold = told.events.last().map_or(0, hold_of) + random.random_range(..20_usize);
            (told.holds.get(hold) == Some(&true)).then_some(hold)
        };
        match (hold, client.get(&hold.unwrap_or(0).to_string()).await) {
            (Some(hold), Err(status)) if status.code() == Code::NotFound => notes.lock().unwrap().gone.extend([hold]),
            (_, Err(status)) if status.code() != Code::NotFound => return Err(status),
            _ => sleep(Duration::from_millis(1)).await,
        }
    }
}

/// Raising or removing the default is what would bring an item back.
async fn change_default(client: Client, mut random: SmallRng) -> Result<(), Status> {
    loop {
        sleep(Duration::from_millis(random.random_range(0..200))).await;
        client.set_default([Some(1), Some(1), Some(3600), None][random.random_range(..4_usize)], true).await?;
    }
}

async fn follow(client: Client, notes: Notes) -> Result<(), Status> {
    let cursor = notes.lock().unwrap().events.last().map(|event| event.cursor.clone()).unwrap_or_default();
    let mut subscriber =
        client.watch(WatchExpirationsRequest { from_oldest: cursor.is_empty(), cursor, ..Default::default() }).await?;
    loop {
        let reply = subscriber.reply().await?;
        notes.lock().unwrap().events.extend(reply.expirations);
    }
}

/// One pull and its acknowledgement.
async fn work(client: &Client, notes: &Notes) -> Result<(), Status> {
    let (container, subscription) = (client.name(), "workers".to_owned());
    let pull = PullExpirationsRequest {
        container: container.clone(),
        subscription: subscription.clone(),
        lease: seconds(1),
        wait: seconds(1),
        max_count: 1000,
    };
    let deliveries = client.expirations().pull_expirations(pull).await?.into_inner().deliveries;
    let sequences: Vec<u64> =
        deliveries.iter().map(|delivery| delivery.expiration.as_ref().unwrap().sequence).collect();
    assert!(
        !sequences.iter().any(|sequence| notes.lock().unwrap().finished.contains(sequence)),
        "an acknowledged event returned"
    );
    if !deliveries.is_empty() {
        let ack_ids = deliveries.into_iter().map(|delivery| delivery.ack_id).collect();
        client
            .expirations()
            .acknowledge_expirations(AcknowledgeExpirationsRequest { container, subscription, ack_ids })
            .await?;
        notes.lock().unwrap().finished.extend(sequences);
    }
    Ok(())
}

/// Erasing so often makes kills meet compactions and relocations too.
fn serve(directory: &Path) -> Command {
    let mut command = Process::on(directory);
    command.args(["--erase-within", "5s"]);
    command
}

fn hold_of(event: &Expiration) -> usize {
    event.item.as_ref().unwrap().id.parse().unwrap()
}

async fn check_durable_and_final(client: &Client, notes: &Notes) {
    let version = |item: Item| {
        (item.id, serde_json::from_str::<serde_json::Value>(&item.json).unwrap()["version"].as_u64().unwrap())
    };
    let ledger: HashMap<String, u64> = client.on("ledger").list().await.into_iter().map(version).collect();
    let live: Vec<usize> = client.list().await.iter().map(|item| item.id.parse().unwrap()).collect();

    let told = &mut *notes.lock().unwrap();
    for (id, states) in &mut told.ledger {
        let found = ledger.get(id).copied();
        assert!(states.contains(&found), "durable: {id} is {found:?}, not one of {states:?}");
        *states = vec![found];
    }
    told.gone.extend(told.events.iter().rev().take(10_000).map(hold_of));
    assert_eq!(live.iter().find(|hold| told.gone.contains(hold)), None, "final: a hold is back");
    told.gone.clear();
}

#[tokio::test(flavor = "multi_thread")]
async fn no_acknowledged_write_is_lost_no_item_returns_and_each_expiry_is_logged_once() {
    let rounds: u32 = std::env::var("LAPSEDB_KILL_ROUNDS").map_or(20, |rounds| rounds.parse().unwrap());
    let (directory, notes, mut random) = (TempDir::new().unwrap(), Notes::default(), SmallRng::seed_from_u64(1));
    let (mut server, mut client) = Process::start(&mut serve(directory.path())).await;
    client.create_container(Some(1)).await;
    client.on("ledger").create_container(None).await;
    let subscribe =
        CreateSubscriptionRequest { container: client.name(), subscription: "workers".into(), ..Default::default() };
    client.admin().create_subscription(subscribe).await.unwrap();

    let (mut recovery, mut recovery_kills) = (Duration::from_millis(20), 0);
    for _ in 0..rounds {
        let mut load = JoinSet::new();
        for writer in 0..LEDGER_WRITERS {
            load.spawn(keep_ledger(client.on("ledger"), notes.clone(), writer, SmallRng::from_rng(&mut random)));
            load.spawn(write_holds(client.clone(), notes.clone()));
        }
        load.spawn(read_holds(client.clone(), notes.clone(), SmallRng::from_rng(&mut random)));
        load.spawn(change_default(client.clone(), SmallRng::from_rng(&mut random)));
        load.spawn(follow(client.clone(), notes.clone()));
        let (worker, worked) = (client.clone(), notes.clone());
        load.spawn(async move {
            loop {
                work(&worker, &worked).await?;
            }
        });

        sleep(Duration::from_millis(random.random_range(20..500))).await;
        assert!(
            load.try_join_next().map(Result::unwrap).is_none(),
            "a client failed before the kill: {}",
            server.log()
        );
        drop(server);
        load.join_all().await;

        while random.random_bool(0.4) {
            let recovering = Process::spawn(&mut serve(directory.path()));
            sleep(recovery.mul_f64(random.random())).await;
            recovery_kills += u32::from(!recovering.log().contains("serving"));
        }
        let start = Instant::now();
        (server, client) = Process::start(&mut serve(directory.path())).await;
        recovery = start.elapsed();
        check_durable_and_final(&client, &notes).await;
    }

    client.set_default(Some(1), true).await.unwrap();
    eventually("every hold to expire", async || (client.stats().await.live_item_count == Some(0)).then_some(())).await;
    let log = client.log().await;
    eventually("the workers to finish", async || {
        work(&client, &notes).await.unwrap();
        let get = GetSubscriptionRequest { container: client.name(), subscription: "workers".into() };
        (client.admin().get_subscription(get).await.unwrap().into_inner().subscription?.backlog_count == Some(0))
            .then_some(())
    })
    .await;

    let told = notes.lock().unwrap();
    assert!(log.iter().map(|event| event.sequence).eq(1..=log.len() as u64), "resumable: the log has a gap");
    assert!(!told.events.is_empty() && log.starts_with(&told.events), "resumable: the subscriber saw another log");
    let logged: HashSet<usize> = log.iter().map(hold_of).collect();
    assert_eq!(logged.len(), log.len(), "once: a hold is logged twice");
    assert_eq!(
        (0..told.holds.len()).find(|hold| told.holds[*hold] && !logged.contains(hold)),
        None,
        "once: a hold is not logged"
    );
    println!(
        "{rounds} kills under load, {recovery_kills} in recovery: {} ledger writes, {} expirations",
        told.version,
        log.len()
    );
}
