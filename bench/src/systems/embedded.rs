//! LapseDB on its embedded store, which takes every row.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::{
    cosmos, features,
    lapsedb::{Client, Node, RESIDENT},
    lapsedb_orders,
};
use crate::{
    options::Row,
    process,
    report::Metric,
    work::{Trial, isolation::CASES, subscriptions, throughput},
};

/// Writes before each SIGKILL, so that the start has a log to replay.
const WRITES_BEFORE_CRASH: Duration = Duration::from_secs(1);

pub async fn run(mut trial: Trial<'_>) -> Result<()> {
    let needs_residents = |row: Row| {
        !matches!(row, Row::Cosmos | Row::Features | Row::Feed | Row::Overload | Row::Isolation)
            && !subscriptions::ROWS.contains(&row)
            && !lapsedb_orders::ROWS.contains(&row)
    };
    if Row::value_variants().iter().any(|&row| needs_residents(row) && trial.options.has_row(row)) {
        on_new_node(&mut trial, measure).await?;
    }
    if lapsedb_orders::ROWS.iter().any(|&row| trial.options.has_row(row)) {
        on_new_node(&mut trial, lapsedb_orders::measure).await?;
    }
    if subscriptions::ROWS.iter().any(|&row| trial.options.has_row(row)) {
        trial.subscription_rows().await?;
    }
    if trial.options.has_row(Row::Feed) {
        on_new_node(&mut trial, async |trial, node| trial.feed(node).await).await?;
    }
    if trial.options.has_row(Row::Cosmos) {
        cosmos::run_front(&mut trial).await?;
    }
    if trial.options.has_row(Row::Features) {
        features::run(&mut trial).await?;
    }
    if trial.options.has_row(Row::Overload) {
        on_new_node(&mut trial, async |trial, node| trial.overload(node).await).await?;
    }
    if trial.options.has_row(Row::Isolation) {
        for case in &CASES {
            on_new_node(&mut trial, async |trial, node| trial.isolation(case, node).await).await?;
        }
    }
    Ok(())
}

async fn on_new_node(
    trial: &mut Trial<'_>,
    work: impl AsyncFnOnce(&mut Trial<'_>, &mut Node) -> Result<()>,
) -> Result<()> {
    let directory = process::data_directory(&trial.options.directory)?;
    let data = directory.path().join("data");
    let mut node = Node::start(&trial.options.server, "--data-dir", data).await?;
    work(trial, &mut node).await.with_context(|| node.process.log_tail())
}

async fn measure(trial: &mut Trial<'_>, node: &mut Node) -> Result<()> {
    let mut client = Client::connect(&[node.address]).await?.create_container(RESIDENT).await?;
    let per_second = trial.load(&client).await?;
    trial.record(Metric::Load, per_second);
    trial.quiesce(&node.process).await?;

    trial.idle(&node.process).await?;
    trial.common_rows(&client).await?;
    trial.lag_during_writes(&client).await?;
    trial.bulk_rows(&client).await?;
    trial.memory(&node.process)?;

    for _ in trial.runs(Row::Start) {
        let written = throughput::bulk_upserts(&client, trial.items, WRITES_BEFORE_CRASH).await?;
        let start = node.process.crash_and_restart()?;
        node.ready().await?;
        trial.record(Metric::Start, start.elapsed().as_secs_f64() * 1e3);

        client = Client::connect(&[node.address]).await?;
        written.read_back(&client).await?;
        let live = client.stats().await?.live_item_count();
        ensure!(live == trial.items as i64, "{live} of {} items survived SIGKILL", trial.items);
    }

    trial.mass_rows(&client, &node.process).await
}
