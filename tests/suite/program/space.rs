//! Disk space is given back with no one's help.

use std::{os::unix::fs::MetadataExt, path::Path, time::Duration};

use lapsedb::proto::*;
use tempfile::TempDir;
use tokio::task::JoinSet;

use super::files;
use crate::support::*;

const MIB: u64 = 1 << 20;
/// What the docs promise of a store that holds nothing.
const EMPTY_STORE_BYTES: u64 = 64 * MIB;

fn disk_bytes(directory: &Path) -> u64 {
    files(directory).iter().filter_map(|path| path.metadata().ok()).map(|file| file.blocks() * 512).sum()
}

/// About 50 MiB that does not compress.
async fn write(client: &Client, first_id: u32) {
    let noise = hex::encode(std::iter::repeat_with(rand::random::<u8>).take(5000).collect::<Vec<_>>());
    client.load((first_id..first_id + 5000).map(|id| format!(r#"{{"id":"{id}","noise":"{noise}"}}"#))).await;
}

async fn shrinks(directory: &Path) {
    let start = std::time::Instant::now();
    while disk_bytes(directory) > EMPTY_STORE_BYTES {
        assert!(start.elapsed() < Duration::from_secs(600), "it still takes {} MiB", disk_bytes(directory) / MIB);
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    println!("shrank to {} MiB in {:.0?}", disk_bytes(directory) / MIB, start.elapsed());
}

fn short_lived() -> CreateContainerRequest {
    CreateContainerRequest { default_time_to_live: Some(1), event_retention: seconds(1), ..Default::default() }
}

#[tokio::test]
#[ignore = "takes a minute"]
async fn after_every_item_has_expired_and_after_a_container_is_deleted() {
    let directory = TempDir::new().unwrap();
    let (_server, client) = Process::start(&mut Process::on(directory.path())).await;
    client.create_container_with(CreateContainerRequest { default_time_to_live: None, ..short_lived() }).await.unwrap();
    for expire in [true, false] {
        client.set_default(None, false).await.unwrap();
        for round in 0..10 {
            write(&client, round * 5000).await;
        }
        assert!(disk_bytes(directory.path()) > 6 * EMPTY_STORE_BYTES);
        if expire {
            client.set_default(Some(1), true).await.unwrap();
        } else {
            client.delete_container(true).await.unwrap();
        }
        shrinks(directory.path()).await;
    }
}

#[tokio::test]
#[ignore = "takes a minute"]
async fn steady_churn_reaches_a_plateau() {
    const ROUNDS: u32 = 80;
    let directory = TempDir::new().unwrap();
    let (_server, client) = Process::start(&mut Process::on(directory.path())).await;
    let lasting = client.on("lasting");
    client.create_container_with(short_lived()).await.unwrap();
    lasting.create_container(None).await;

    let (mut peaks, mut pace) = ([0; 4], tokio::time::interval(Duration::from_secs(1)));
    pace.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    for round in 0..ROUNDS {
        pace.tick().await;
        write(&client, round * 5000).await;
        // One lasting item in each file, so that no file can simply be dropped.
        lasting.create(sized(round, 1000)).await.unwrap();
        let peak = &mut peaks[(round * 4 / ROUNDS) as usize];
        *peak = disk_bytes(directory.path()).max(*peak);
    }
    println!("the peaks of the four quarters, in MiB: {:?}", peaks.map(|peak| peak / MIB));
    assert!(peaks[3] < peaks[0].max(peaks[1]) * 3 / 2, "{peaks:?}");
    assert_eq!(lasting.list().await.len(), ROUNDS as usize);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes a minute"]
async fn skewed_overwrites_stay_within_the_space_budget() {
    const ITEMS: u64 = 2000;
    const ITEM_BYTES: u64 = 100_000;
    let directory = TempDir::new().unwrap();
    let (_server, client) = Process::start(&mut Process::on(directory.path())).await;
    client.create_container(None).await;
    client.load((0..ITEMS).map(|id| sized(id, ITEM_BYTES as usize))).await;

    let mut streams = JoinSet::new();
    for _ in 0..8 {
        let client = client.clone();
        streams.spawn(async move {
            let pick = || rand::random_range(0..if rand::random_bool(0.9) { 40 } else { ITEMS });
            for _ in 0..15 {
                client.load((0..200).map(|_| sized(pick(), ITEM_BYTES as usize))).await;
            }
        });
    }
    let mut peak = 0;
    while !streams.is_empty() {
        peak = disk_bytes(directory.path()).max(peak);
        streams.try_join_next().transpose().unwrap();
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    println!("the peak was {} MB", peak / 1_000_000);
    assert!(peak <= ITEMS * ITEM_BYTES * 5 / 2 + 256_000_000);
}
