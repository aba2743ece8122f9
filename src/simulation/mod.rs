//! A seeded simulation of the real store against a small model. `docs/simulation.md` describes it.
//!
//! One thread plays every part. The [`driver`] draws [`request`]s and polls the handle's futures as
//! [`tasks`], steps the actor, moves the [`clock`] and fails the [`disk`]. Each answer is judged by
//! the [`model`], which shares no rule with the store. A broken promise unwinds as a [`Violation`].

/// Ends the run unless a guarantee holds.
macro_rules! check {
    ($guarantee:ident, $holds:expr, $($message:tt)+) => {
        if !$holds {
            $crate::simulation::Guarantee::$guarantee.broken(format!($($message)+));
        }
    };
}

mod admin;
mod audit;
mod cases;
mod clock;
mod countdowns;
mod disk;
mod driver;
mod feed;
mod judge;
mod log;
mod model;
mod queue;
mod reads;
mod request;
mod tasks;
mod watchers;
mod workload;

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    panic,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use self::{
    disk::{Disk, Fault},
    driver::Driver,
};

/// How many operations `cargo test` runs.
const OPERATIONS: u64 = 200_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Guarantee {
    Exact,
    Final,
    Durable,
    Once,
    Resumable,
    Isolated,
    Subscriptions,
    Changes,
    RequestUnits,
}

impl Guarantee {
    fn broken(self, message: String) -> ! {
        // Unlike a panic this prints nothing, since a planted fault is expected to end here.
        panic::resume_unwind(Box::new(Violation { guarantee: Some(self), message }))
    }
}

#[derive(Debug)]
struct Violation {
    /// `None` for a panic, which has printed its own message.
    guarantee: Option<Guarantee>,
    message: String,
}

/// What happened in a run.
#[derive(Debug, Default, PartialEq)]
struct Report {
    counts: BTreeMap<&'static str, u64>,
    /// Of the outcomes, their order and their times.
    digest: u64,
}

impl Report {
    fn count(&mut self, what: &'static str, count: usize) {
        *self.counts.entry(what).or_default() += count as u64;
    }

    fn digest(&mut self, value: impl Hash) {
        let mut hasher = DefaultHasher::new();
        (self.digest, value).hash(&mut hasher);
        self.digest = hasher.finish();
    }
}

fn run(seed: u64, disk: Disk, tracing: bool) -> Result<Report, Violation> {
    // Nothing drives this runtime, so timers can be made, but only the manual clock ends a sleep.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _entered = runtime.enter();
    panic::catch_unwind(panic::AssertUnwindSafe(|| Driver::new(seed, disk, tracing).run())).map_err(|payload| {
        match payload.downcast() {
            Ok(violation) => *violation,
            Err(_) => Violation { guarantee: None, message: "the run panicked".to_owned() },
        }
    })
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

fn passes(seed: u64, tracing: bool) -> Report {
    run(seed, Disk::new(None), tracing).unwrap_or_else(|Violation { guarantee, message }| {
        let name = guarantee.map_or("a panic".to_owned(), |guarantee| format!("{guarantee:?}"));
        panic!("seed {seed} failed with {name}: {message}\nreplay it with LAPSEDB_SIMULATION_SEED={seed}")
    })
}

#[test]
fn guarantees_hold() {
    if let Some(seed) = setting("LAPSEDB_SIMULATION_SEED") {
        println!("{:#?}", passes(seed, true).counts);
        return;
    }
    let wanted = setting("LAPSEDB_SIMULATION_OPERATIONS").unwrap_or(OPERATIONS);
    let (seeds, done) = (AtomicU64::new(setting("LAPSEDB_SIMULATION_FIRST_SEED").unwrap_or(0)), AtomicU64::new(0));
    let total = parking_lot::Mutex::new(Report::default());
    std::thread::scope(|scope| {
        for _ in 0..setting("LAPSEDB_SIMULATION_THREADS").unwrap_or(1) {
            scope.spawn(|| {
                while done.load(Relaxed) < wanted {
                    let report = passes(seeds.fetch_add(1, Relaxed), false);
                    done.fetch_add(report.counts["operations"], Relaxed);
                    let mut total = total.lock();
                    total.count("seeds", 1);
                    report.counts.into_iter().for_each(|(what, count)| total.count(what, count as usize));
                }
            });
        }
    });
    let counts = total.into_inner().counts;
    println!("{counts:#?}");
    for what in [
        "CONTAINER_NOT_EMPTY",
        "CONDITION_FAILED",
        "CURSOR_TRIMMED",
        "WOULD_SKIP_EXPIRATIONS",
        "TTL changes of several shards",
        "backdated items among expired ones",
        "dead letters",
        "dead letters redriven",
        "events filtered out",
        "items deleted by partition",
        "seeks",
        "writes skipped",
        "writes that were expired at once",
        "ETAG_MISMATCH",
        "THROTTLED",
        "WOULD_EXPIRE_ITEMS",
        "calls abandoned",
        "changes missed",
        "changes read",
        "changes trimmed",
        "latest versions read",
        "reads of a feed that was being filled",
        "commits that failed but were applied",
        "events dropped from a backlog",
        "events delivered again",
        "events watched",
        "idle with the purge starved",
        "items dated again",
        "operations on an expired item",
        "power cuts",
        "queries beside an index",
        "queries that can unite two indexes",
        "queries whose indexes are rivals",
        "reads that waited for a commit",
        "steps decided during a commit",
        "stops in the middle of a step",
    ] {
        let reached = counts.get(what).is_some_and(|count| *count > 0);
        assert!(reached || wanted < OPERATIONS, "the workload no longer reaches: {what}");
    }
}

#[test]
fn guarantees_hold_on_the_real_engine() {
    let (first, mut total) = (setting("LAPSEDB_SIMULATION_FIRST_SEED").unwrap_or(0), Report::default());
    for seed in first..first + setting("LAPSEDB_SIMULATION_ENGINE_SEEDS").unwrap_or(4) {
        let report =
            run(seed, Disk::with_real_engine(seed), false).unwrap_or_else(|failure| panic!("seed {seed}: {failure:?}"));
        report.counts.into_iter().for_each(|(what, count)| total.count(what, count as usize));
    }
    println!("{:#?}", total.counts);
    assert!(total.counts.get("power cuts").is_some_and(|cuts| *cuts > 0));
}

#[test]
fn a_seed_repeats_itself() {
    assert_eq!(passes(7, false), passes(7, false));
    assert_ne!(passes(7, false).digest, passes(8, false).digest);
}

/// A fault may break several guarantees, and a run ends at the first, so seeds are tried until one names it.
fn catches(guarantee: Guarantee, fault: Fault) {
    let mut others = Vec::new();
    for seed in 0..200 {
        match run(seed, Disk::new(Some(fault)), false) {
            Err(violation) if violation.guarantee == Some(guarantee) => return println!("{}", violation.message),
            other => others.push(other.err()),
        }
    }
    panic!("{guarantee:?} missed {fault:?}: {others:#?}");
}

#[test]
fn exact_catches_an_item_that_outlives_its_deadline() {
    catches(Guarantee::Exact, Fault::LateWriteTime);
}

#[test]
fn final_catches_a_floor_that_is_not_saved() {
    catches(Guarantee::Final, Fault::ForgottenFloor);
}

#[test]
fn durable_catches_a_commit_that_is_not_synced() {
    catches(Guarantee::Durable, Fault::NoSync);
}

#[test]
fn once_catches_an_event_for_a_renewed_item() {
    catches(Guarantee::Once, Fault::KeptIndexEntry);
}

#[test]
fn resumable_catches_a_gap_in_the_log() {
    catches(Guarantee::Resumable, Fault::LostEvent);
}

#[test]
fn isolated_catches_a_container_that_waits_for_others() {
    catches(Guarantee::Isolated, Fault::OneContainerToAStep);
}

#[test]
fn subscriptions_catch_a_lease_that_is_never_removed() {
    catches(Guarantee::Subscriptions, Fault::KeptLease);
}

#[test]
fn changes_catch_a_change_that_is_not_stored() {
    catches(Guarantee::Changes, Fault::LostChange);
}

#[test]
fn changes_catch_a_batch_that_is_split() {
    catches(Guarantee::Changes, Fault::ForgottenBatch);
}
