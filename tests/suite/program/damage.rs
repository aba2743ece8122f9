//! Damaged files, as an operator meets them. The engine's own tests go through every file.

use std::{fs, path::Path};

use rustix::process::Signal;
use tempfile::TempDir;
use tonic::Code;

use super::{copy_directory, files};
use crate::support::*;

const FIRST_SEGMENT: &str = "engine/0000000000000000.wal";

/// Flips a bit of `text` in each file that has it, and asserts that there was one.
fn flip(directory: &Path, text: &str) {
    let flipped = files(directory).into_iter().filter(|path| {
        let mut bytes = fs::read(path).unwrap();
        let found = memchr::memmem::find(&bytes, text.as_bytes()).inspect(|offset| bytes[*offset] ^= 1);
        found.inspect(|_| fs::write(path, bytes).unwrap()).is_some()
    });
    assert!(flipped.count() > 0);
}

async fn stop(mut server: Process) {
    server.signal(Signal::TERM);
    assert!(server.exit().await.success());
}

#[tokio::test]
async fn a_damaged_wal_or_a_missing_file_is_a_refusal_to_start() {
    let original = TempDir::new().unwrap();
    let (server, client) = Process::start(&mut Process::on(original.path())).await;
    client.create_container(None).await;
    for id in 0..10 {
        client.create(item(format!("item-{id}"), None)).await.unwrap();
    }
    stop(server).await;

    let damages: [&dyn Fn(&Path); 7] = [
        &|store| flip(store, "item-5"),
        &|store| fs::File::options().write(true).open(store.join(FIRST_SEGMENT)).unwrap().set_len(1000).unwrap(),
        &|store| fs::remove_file(store.join(FIRST_SEGMENT)).unwrap(),
        &|store| fs::remove_file(store.join("engine/manifest")).unwrap(),
        &|store| fs::remove_dir_all(store.join("engine")).unwrap(),
        &|store| fs::remove_file(store.join("high-water")).unwrap(),
        &|store| fs::remove_file(store.join("format")).unwrap(),
    ];
    for damage in damages {
        let store = TempDir::new().unwrap();
        copy_directory(original.path(), store.path());
        damage(store.path());
        // The first attempt must not tidy the store into one that a second accepts.
        for _ in 0..2 {
            let mut server = Process::spawn(&mut Process::on(store.path()));
            assert!(!server.exit().await.success());
            assert!(server.log().contains("is damaged") && server.log().lines().count() == 1, "{}", server.log());
        }
    }
}

#[tokio::test]
async fn a_damaged_body_is_data_loss_for_its_item_alone() {
    let directory = TempDir::new().unwrap();
    let (server, client) = Process::start(&mut Process::on(directory.path())).await;
    client.create_container(None).await;
    client.create(sized("victim", 1000).replace("xxxx\"", "mark\"")).await.unwrap();
    let manifest = || fs::read(directory.path().join("engine/manifest")).unwrap();
    let first_manifest = manifest();
    // Enough that a start does not replay it.
    client.load((0..70).map(|id| sized(id, 1 << 20))).await;
    eventually("a flush", async || (manifest() != first_manifest).then_some(())).await;
    stop(server).await;

    flip(directory.path(), "mark\"");
    let (_server, client) = Process::start(&mut Process::on(directory.path())).await;
    refused(client.get("victim").await, Code::DataLoss, "DATA_DAMAGED");
    client.get("0").await.unwrap();
    client.upsert(item("victim", None)).await.unwrap();
}
