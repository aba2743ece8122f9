//! The systems under test. Each module starts its servers, and takes them through their rows.

mod bare_files;
pub mod ceiling;
mod cosmos;
mod embedded;
pub mod etcd;
mod features;
pub mod lapsedb;
mod lapsedb_orders;
mod mongodb;
mod nats;
mod postgres;
mod shards;
mod valkey;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::{
    options::{Options, Row, System},
    process,
    report::Report,
    work::{Trial, bounded, isolation},
};

/// The systems that were asked for and take one of the rows asked for. It fails now, and not
/// minutes into the run, if a program that they need is missing.
pub fn select(options: &Options) -> Result<Vec<System>> {
    let mut selected = System::value_variants().to_vec();
    let takes = |system, row| rows(system).contains(&row) && (row != Row::Shards || system == System::Postgres);
    let is_wanted = |system| Row::value_variants().iter().any(|&row| takes(system, row) && options.has_row(row));
    selected.retain(|&system| options.has_system(system) && is_wanted(system));
    ensure!(!selected.is_empty(), "none of those systems takes any of those rows");
    for &system in &selected {
        for program in programs(system) {
            process::find(program)
                .with_context(|| format!("cannot run {system}: install it, or leave it out with --systems"))?;
        }
        ensure!(
            options.server.is_file() || !matches!(system, System::Lapsedb | System::Postgres),
            "there is no {}: build LapseDB with `cargo build --release`, or pass --server",
            options.server.display()
        );
    }
    Ok(selected)
}

pub async fn run(system: System, options: &Options, report: &mut Report) -> Result<()> {
    let trial = Trial { options, report, system, items: options.items };
    // Long steps have limits of their own. This one catches a hang between them.
    let run_limit = trial.whole_store_limit() + options.run_length() * 20;
    let mut limit = run_limit * (options.runs + 1) + Duration::from_secs(options.lag_wait);
    if system == System::Lapsedb && options.has_row(Row::Isolation) {
        limit += isolation::case_limit(options) * isolation::CASES.len() as u32;
    }
    if lapsedb_orders::ROWS.iter().any(|&row| options.has_row(row)) {
        limit += Duration::from_millis(options.query_items) * options.runs;
    }
    if system == System::Postgres {
        // It loads two containers, and some of its runs have a length of their own.
        limit *= 3;
    }
    bounded("the whole trial", limit, async {
        match system {
            System::Lapsedb => embedded::run(trial).await,
            System::Ceiling | System::DiskCeiling => ceiling::run(trial).await,
            System::Valkey => valkey::run(trial).await,
            System::Mongodb => mongodb::run(trial).await,
            System::Etcd => etcd::run(trial).await,
            System::Nats => nats::run(trial).await,
            System::CosmosdbServer => cosmos::run_peer(trial).await,
            System::Postgres => postgres::run(trial).await,
        }
    })
    .await
}

fn rows(system: System) -> &'static [Row] {
    match system {
        System::Lapsedb => Row::value_variants(),
        System::Ceiling | System::DiskCeiling => {
            &[Row::Upsert, Row::Get, Row::GetMany, Row::Stream, Row::Bulk, Row::HotKeys, Row::Touch]
        }
        System::Valkey => &[
            Row::Lag,
            Row::Upsert,
            Row::Get,
            Row::Bulk,
            Row::HotKeys,
            Row::Touch,
            Row::Stream,
            Row::GetMany,
            Row::Memory,
        ],
        System::Mongodb => &[Row::Lag, Row::Upsert, Row::Get, Row::Memory, Row::Query],
        System::Etcd => &[Row::Lag, Row::Upsert, Row::Get],
        System::Nats => &[Row::Lag],
        System::CosmosdbServer => &[Row::Cosmos],
        System::Postgres => &[Row::Lag, Row::Upsert, Row::Idle, Row::Shards],
    }
}

fn programs(system: System) -> &'static [&'static str] {
    match system {
        System::Lapsedb | System::Ceiling | System::DiskCeiling => &[],
        System::Valkey => &["valkey-server"],
        System::Mongodb => &["mongod"],
        System::Etcd => &["etcd"],
        System::Nats => &["nats-server"],
        System::CosmosdbServer => &["cosmosdb-server", "node"],
        System::Postgres => &["initdb", "postgres", "pgbench"],
    }
}
