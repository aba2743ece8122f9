//! The store's threads: the actor's, and those that tend storage beside it.

use std::{
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{
    actor::{Actor, Health},
    relay::Relay,
    sequels::Sequels,
};
use crate::{
    model::{Error, Reason, Result},
    storage::Lane,
};

/// A shard is with one thread at a time, so it takes this many slow shards to delay another.
const SLOW_THREADS: usize = 3;
const TEND_INTERVAL: Duration = Duration::from_millis(250);
const RECLAIM_INTERVAL: Duration = Duration::from_secs(1);
/// How late another node must be with a shard's work before this one takes it over.
const TAKEOVER_DELAY: Duration = Duration::from_millis(100);
/// A thread may be waiting for a disk or a database that does not answer, and is safe to abandon.
const LONGEST_STOP: Duration = Duration::from_millis(1500);

/// They run until the actor's mailbox is closed.
#[derive(Default)]
pub struct Threads(Vec<JoinHandle<()>>);

impl Threads {
    pub fn spawn(actor: &Arc<Actor>, sequels: Arc<Sequels>) -> Result<Self> {
        let (mut threads, traits) = (Self::default(), actor.storage.traits());
        let running = Arc::new(());
        let lanes = std::iter::repeat_n(Lane::Fast, traits.writers).chain([Lane::Slow; SLOW_THREADS]);
        for (lane, running) in lanes.zip(std::iter::repeat_n(running, traits.writers + SLOW_THREADS)) {
            threads.add(actor, "lapsedb-actor", move |actor| {
                actor.run(lane);
                // Only the actor may commit, so the last of its threads to end is the one that closes storage.
                if Arc::into_inner(running).is_some() {
                    actor.finish();
                }
            })?;
        }
        threads.add(actor, "lapsedb-tend", |actor| repeat(actor, || tend(actor)))?;
        threads.add(actor, "lapsedb-reclaim", move |actor| repeat(actor, || reclaim(actor, &sequels)))?;
        if traits.shared {
            threads.add(actor, "lapsedb-signals", |actor| {
                let mut relay = Relay::default();
                repeat(actor, || {
                    // A failure is reported by `tend`, and the next success relays all that was missed.
                    let _ = relay.poll(&*actor.storage, &actor.locals);
                    relay.interval()
                })
            })?;
        }
        Ok(threads)
    }

    /// Has the threads that are resting look at the mailbox.
    pub fn wake(&self) {
        self.0.iter().for_each(|handle| handle.thread().unpark());
    }

    /// Waits a bounded time for them to end.
    pub fn join(self) {
        let start = Instant::now();
        while !self.0.iter().all(JoinHandle::is_finished) && start.elapsed() < LONGEST_STOP {
            thread::sleep(Duration::from_millis(1));
        }
        self.0.into_iter().filter(JoinHandle::is_finished).for_each(|handle| drop(handle.join()));
    }

    fn add(&mut self, actor: &Arc<Actor>, name: &str, run: impl FnOnce(&Actor) + Send + 'static) -> Result<()> {
        struct Watched(Arc<Actor>);
        impl Drop for Watched {
            fn drop(&mut self) {
                if thread::panicking() {
                    self.0.mailbox.close();
                    self.0.health.send_replace(Health::Dead);
                }
            }
        }
        let watched = Watched(actor.clone());
        let handle = thread::Builder::new().name(name.to_owned()).spawn(move || run(&watched.0));
        self.0.push(handle.map_err(|error| {
            actor.mailbox.close();
            Error::new(Reason::ThreadFailed, format!("a thread cannot be started: {error}"))
        })?);
        Ok(())
    }
}

/// `work` returns how long to rest after it.
fn repeat(actor: &Actor, mut work: impl FnMut() -> Duration) {
    while !actor.mailbox.is_closed() {
        thread::park_timeout(work());
    }
}

fn tend(actor: &Actor) -> Duration {
    let outcome = actor.storage.tend().and_then(|()| take_over(actor));
    let (found, error) = match (outcome, actor.storage.partial_outage()) {
        (Err(error), _) => (Health::Failing, Some(error)),
        (Ok(()), Some(error)) => (Health::Degraded, Some(error)),
        (Ok(()), None) => (Health::Serving, None),
    };
    actor.health.send_if_modified(|health| {
        if [found, Health::Dead].contains(health) || actor.mailbox.is_closed() {
            return false;
        }
        match error {
            Some(error) if found == Health::Degraded => tracing::error!(%error, "some shards cannot be reached"),
            Some(error) => tracing::error!(%error, "storage is failing"),
            None => tracing::info!("storage is back"),
        }
        *health = found;
        true
    });
    // Subscribers of a container cannot read while any of its shards is away, and must not lose events by it.
    if matches!(*actor.health.borrow(), Health::Failing | Health::Degraded) {
        actor.time.restart();
    }
    TEND_INTERVAL
}

fn take_over(actor: &Actor) -> Result<()> {
    if actor.storage.traits().shared {
        // A thousandth of the time that has passed: far more than real clocks drift.
        actor.time.shed_drift(if actor.time.clock().manual().is_some() {
            Duration::ZERO
        } else {
            TEND_INTERVAL / 1000
        });
        let now = actor.time.now();
        for name in actor.storage.overdue(now - TAKEOVER_DELAY)? {
            actor.mailbox.wake_by(&name, now);
        }
    }
    Ok(())
}

fn reclaim(actor: &Actor, sequels: &Sequels) -> Duration {
    sequels.reclaim(actor.time.now());
    if *actor.health.borrow() == Health::Serving
        && let Err(error) = actor.storage.reclaim()
        && !actor.mailbox.is_closed()
    {
        tracing::error!(%error, "space could not be given back");
    }
    RECLAIM_INTERVAL
}
