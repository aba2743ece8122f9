//! The features that have no row of their own, through each interface, at two sizes.
//!
//! Each does its work once on every item, so ten times the items should take ten times as long. Only counts are
//! checked here: what the items hold is left to the tests.

mod command_line;
mod grpc;
mod http;

use std::{
    fs::{self, File},
    io::Write,
    time::Instant,
};

use anyhow::{Context, Result, ensure};

use super::lapsedb::{Client, Node, RESIDENT};
use crate::{
    item::Item,
    process,
    work::{Store, Trial, bounded},
};

/// The two sizes, as shares of `--items`.
const DIVISORS: [u64; 2] = [50, 5];

pub async fn run(trial: &mut Trial<'_>) -> Result<()> {
    for divisor in DIVISORS {
        let (directory, [cosmos, _]) = (process::data_directory(&trial.options.directory)?, process::free_addresses()?);
        let (path, items) = (directory.path(), (trial.items / divisor).max(1));
        let timer = &mut Timer { trial, items };

        let text: String = (0..items).map(|index| Item::resident(index, 0).json() + "\n").collect();
        let copy = async {
            let mut file = File::create(path.join("copy"))?;
            file.write_all(text.as_bytes()).and_then(|()| file.sync_all())?;
            Ok(fs::read(path.join("copy"))?.len() as u64 * items / text.len() as u64)
        };
        timer.time("Copy: write the items to a file, sync it, and read it", copy).await?;

        let (data, listen) = (path.join("data"), cosmos.to_string());
        let flags = ["--data-dir".as_ref(), data.as_os_str(), "--cosmos-listen".as_ref(), listen.as_ref()];
        let node = Node::start_with(&timer.trial.options.server, flags).await?;
        let rows = async {
            let client = Client::connect(&[node.address]).await?.create_container(RESIDENT).await?;
            timer.time("Bulk load", async { client.load(items).await.map(|()| items) }).await?;
            timer.trial.quiesce(&node.process).await?;
            command_line::transfers(timer, &node, path).await?;
            grpc::run(timer, &client).await?;
            http::run(timer, node.http_address, cosmos).await
        };
        rows.await.with_context(|| node.process.log_tail())?;
        drop(node);
        command_line::from_backup(timer, path).await?;
    }
    Ok(())
}

struct Timer<'a, 'b> {
    trial: &'a mut Trial<'b>,
    items: u64,
}

impl Timer<'_, '_> {
    /// `work` returns how many items it has done, which must be all.
    async fn time(&mut self, title: &'static str, work: impl Future<Output = Result<u64>>) -> Result<()> {
        let start = Instant::now();
        let count = bounded(title, self.trial.whole_store_limit(), work).await.context(title)?;
        ensure!(count == self.items, "{title}: {count} of {} items", self.items);
        self.trial.report.record_feature(title, self.items, start.elapsed());
        Ok(())
    }
}
