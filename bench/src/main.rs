//! Gives LapseDB and its peers the same work on loopback, checks the results, and prints a table.
//!
//! `systems` starts each server and speaks to it, `work` holds the measurements, and `report`
//! turns their figures into the table and the plot. One system runs at a time.

mod item;
mod options;
mod order;
mod process;
mod proto;
mod report;
mod stats;
mod systems;
mod work;

use std::{fs, sync::LazyLock, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::signal::unix::{SignalKind, signal};

use options::Options;
use report::Report;

/// LapseDB's allocator, so that the ceiling differs from it only in doing nothing.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::from_command_line();
    if let Some(address) = options.serve_ceiling {
        return systems::ceiling::serve(address, options.ceiling_files.as_deref()).await;
    }
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    // Dropping the run stops its servers and removes their directories.
    tokio::select! {
        result = run(&options) => result,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
        _ = hangup.recv() => bail!("the terminal closed"),
    }
}

async fn run(options: &Options) -> Result<()> {
    let selected = systems::select(options)?;
    if process::is_in_memory(&options.directory)? {
        eprintln!("warning: --directory is on tmpfs, where a sync costs nothing");
    }

    // Otherwise the first load would pay for making them.
    LazyLock::force(&item::CARTS);

    let mut report = Report::default();
    let mut failed = Vec::new();
    for system in selected {
        let start = Instant::now();
        // One system's failure does not cost the figures of the others.
        if let Err(error) = systems::run(system, options, &mut report).await {
            eprintln!("{system}: FAILED: {error:?}");
            failed.push(system.to_string());
        }
        eprintln!("{system}: took {:.0?}", start.elapsed());
    }

    print!("{}", report.table(options));
    if let Some(svg) = report.plot() {
        let path = &options.plot;
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::write(path, svg))
            .with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("wrote {}", path.display());
    }
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}
