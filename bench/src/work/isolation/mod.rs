//! One client against the others: what a greedy client costs the server and a well-behaved client.
//!
//! Each of the [`cases`] runs on a new node, from a thread of its own, while the [`bystander`] uses
//! another container. A server that fails calls, hangs or dies gives figures, and not an error.

mod bystander;
mod calls;
mod cases;

use std::{
    fmt::Display,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use futures_util::future::LocalBoxFuture;
use tokio::{
    runtime::Builder,
    sync::oneshot,
    time::{Instant, sleep_until},
};

pub use self::cases::CASES;
use super::{Trial, bounded};
use crate::{options::Options, report::CaseFigures, stats, systems::lapsedb::Node};

/// A smoke run has this many times fewer of each thing, and fewer bytes in each.
const SMOKE_DIVISOR: usize = 50;

/// How long a case may take, with its preparation.
pub fn case_limit(options: &Options) -> Duration {
    Duration::from_secs(90) + 2 * options.run_length()
}

pub struct Case {
    title: &'static str,
    run: fn(Arc<Run>) -> LocalBoxFuture<'static, Result<()>>,
}

/// What a case and the bystander share.
struct Run {
    address: SocketAddr,
    divisor: usize,
    length: Duration,
    /// When the bystander's first item is due. Nothing can be timed before that.
    earliest_start: Instant,
    /// When the timed period began, by both clocks. It lasts until the case returns.
    start: OnceLock<(Instant, SystemTime)>,
    failures: AtomicU64,
}

impl Run {
    /// A count or a size, reduced in a smoke run.
    fn scaled(&self, full: usize) -> usize {
        full.div_ceil(self.divisor)
    }

    /// Ends the case's preparation, and begins the timed period.
    async fn begin(&self) {
        sleep_until(self.earliest_start).await;
        self.start.get_or_init(|| (Instant::now(), SystemTime::now()));
    }

    /// Whether the load should go on.
    fn is_on(&self) -> bool {
        self.start.get().is_none_or(|(start, _)| start.elapsed() < self.length)
    }

    /// Waits out what is left of the run's length.
    async fn finish(&self) -> Result<()> {
        if let Some((start, _)) = self.start.get() {
            sleep_until(*start + self.length).await;
        }
        Ok(())
    }

    /// Counts the failure of a well-behaved call. Only the first is shown.
    fn check<T>(&self, outcome: Result<T, impl Display>) -> Option<T> {
        let count = |error: &_| {
            if self.failures.fetch_add(1, Relaxed) == 0 {
                eprintln!("LapseDB: a well-behaved call failed: {error:#}");
            }
        };
        outcome.inspect_err(count).ok()
    }
}

impl Trial<'_> {
    pub async fn isolation(&mut self, case: &Case, node: &Node) -> Result<()> {
        let bystander = bystander::Bystander::connect(node.address).await?;
        let run = Arc::new(Run {
            address: node.address,
            divisor: if self.options.smoke { SMOKE_DIVISOR } else { 1 },
            length: self.options.run_length(),
            earliest_start: Instant::now() + Duration::from_secs(bystander::TTL_SECONDS.into()),
            start: OnceLock::new(),
            failures: AtomicU64::new(0),
        });
        let (runtime, (sender, load)) = (Builder::new_current_thread().enable_all().build()?, oneshot::channel());
        let (greedy, shared, limit) = (case.run, run.clone(), case_limit(self.options));
        thread::spawn(move || sender.send(runtime.block_on(bounded("the case", limit, greedy(shared)))));
        let (outcome, timings) = bystander.time(&run, load).await;

        let error = outcome?.err().map(|error| format!("{error:#}"));
        self.report.record_case(CaseFigures {
            title: case.title,
            peak_megabytes: node.process.megabytes("VmHWM").ok(),
            write: stats::percentile(&timings.writes, 99),
            lag: stats::percentile(&timings.lags, 99),
            failures: run.failures.load(Relaxed),
            error: error.clone(),
        });
        // A smoke run is too small to trouble a server, so an error there means that the case is broken.
        ensure!(!(self.options.smoke && error.is_some()), "{}: {}", case.title, error.unwrap_or_default());
        Ok(())
    }
}
