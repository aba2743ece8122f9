//! The store's threads: the actor's, and those that tend storage beside it.

use std::{
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{Health, Shared, actor, thread_failure};
use crate::model::Result;

const TEND_INTERVAL: Duration = Duration::from_millis(250);
const RECLAIM_INTERVAL: Duration = Duration::from_secs(1);
/// How often other nodes' commits are looked for, while a subscriber waits on this one.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(15);
/// How late another node must be with a container's work before this one takes it over.
const TAKEOVER_DELAY: Duration = Duration::from_millis(100);
/// A thread may be waiting for a disk or a database that does not answer, and is safe to abandon.
const LONGEST_STOP: Duration = Duration::from_millis(1500);

pub fn spawn_threads(shared: &Arc<Shared>) -> Result<()> {
    for _ in 0..shared.traits.writers {
        spawn(shared, "lapsedb-actor", actor::run)?;
    }
    spawn(shared, "lapsedb-tend", |shared| repeat(shared, TEND_INTERVAL, tend))?;
    spawn(shared, "lapsedb-reclaim", |shared| repeat(shared, RECLAIM_INTERVAL, reclaim))?;
    if shared.traits.shared {
        spawn(shared, "lapsedb-signals", |shared| repeat(shared, SIGNAL_INTERVAL, relay_signals))?;
    }
    Ok(())
}

/// Ends the threads of a store whose mailbox is closed, and closes its storage.
pub fn stop_threads(threads: Vec<JoinHandle<()>>, shared: &Shared) {
    let start = Instant::now();
    threads.iter().for_each(|handle| handle.thread().unpark());
    let wait_for = |threads: &[JoinHandle<()>]| {
        while !threads.iter().all(JoinHandle::is_finished) && start.elapsed() < LONGEST_STOP {
            thread::sleep(Duration::from_millis(1));
        }
    };
    wait_for(&threads[..shared.traits.writers.min(threads.len())]);
    if let Err(error) = shared.storage.close() {
        tracing::debug!(%error, "statistics were not saved");
    }
    wait_for(&threads);
    threads.into_iter().filter(JoinHandle::is_finished).for_each(|handle| drop(handle.join()));
}

fn spawn(shared: &Arc<Shared>, name: &str, run: fn(&Shared)) -> Result<()> {
    struct Watched(Arc<Shared>);
    impl Drop for Watched {
        fn drop(&mut self) {
            if thread::panicking() {
                self.0.mailbox.close();
                self.0.health.send_replace(Health::Dead);
            }
        }
    }
    let watched = Watched(shared.clone());
    let handle = thread::Builder::new().name(name.to_owned()).spawn(move || run(&watched.0));
    shared.threads.lock().push(handle.map_err(thread_failure)?);
    Ok(())
}

fn repeat(shared: &Shared, interval: Duration, work: fn(&Shared)) {
    while !shared.mailbox.is_closed() {
        work(shared);
        thread::park_timeout(interval);
    }
}

fn tend(shared: &Shared) {
    let outcome = shared.storage.tend().and_then(|()| take_over(shared));
    shared.health.send_if_modified(|health| {
        match (*health, outcome) {
            (Health::Serving, Err(error)) if !shared.mailbox.is_closed() => {
                tracing::error!(%error, "storage is failing");
                *health = Health::Failing;
            }
            (Health::Failing, Ok(())) => {
                tracing::info!("storage is back");
                *health = Health::Serving;
            }
            _ => return false,
        }
        true
    });
    if *shared.health.borrow() == Health::Failing {
        shared.time.restart();
    }
}

fn take_over(shared: &Shared) -> Result<()> {
    if shared.traits.shared {
        // A thousandth of the time that has passed: far more than real clocks drift.
        shared.time.shed_drift(if shared.time.clock().manual().is_some() {
            Duration::ZERO
        } else {
            TEND_INTERVAL / 1000
        });
        let now = shared.time.now();
        for name in shared.storage.overdue(now - TAKEOVER_DELAY)? {
            shared.mailbox.wake_by(&name, now);
        }
    }
    Ok(())
}

fn reclaim(shared: &Shared) {
    if *shared.health.borrow() == Health::Serving
        && let Err(error) = shared.storage.reclaim()
        && !shared.mailbox.is_closed()
    {
        tracing::error!(%error, "space could not be given back");
    }
}

fn relay_signals(shared: &Shared) {
    let (names, hubs) = shared.hubs.watched();
    // A failure is reported by `tend`, and the next success relays all that was missed.
    if !names.is_empty()
        && let Ok(signals) = shared.storage.signals(&names)
    {
        for ((name, hub), signal) in names.iter().zip(hubs).zip(signals) {
            hub.signal(signal);
            if signal.is_none() {
                shared.hubs.remove(name);
            }
        }
    }
}
