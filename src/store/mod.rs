//! The store: one actor that makes every change, and the handle that both planes share.
//!
//! A write becomes a [`command`] in its container's queue in the [`mailbox`]. In each step the
//! [`actor`] gives some containers a [`turn`], commits all that they decided with one sync, and
//! only then replies. Reads take a [`view`] and skip the mailbox. Subscribers read the log at their
//! own pace, and a container's [`hub`] only wakes them.

mod actor;
mod admin;
pub mod backup;
mod command;
mod hub;
mod items;
mod mailbox;
mod pool;
mod query;
#[cfg(test)]
mod simulation;
mod stats;
mod time;
mod turn;
mod upkeep;
mod view;
mod watch;
mod workers;

use std::{sync::Arc, thread::JoinHandle};

use parking_lot::Mutex;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::sync::{Semaphore, oneshot, watch::Sender};

pub use self::{
    admin::TtlChange,
    items::PendingWrite,
    query::QueryRequest,
    stats::{Stats, SubscriptionStats},
    watch::{Filter, Start, Watch},
    workers::{Delivery, PullRequest},
};
use self::{
    command::{Command, Reply},
    hub::Hubs,
    mailbox::Mailbox,
    pool::Pool,
    time::Time,
};
use crate::{
    clock::Clock,
    model::{Container, Error, Name, Reason, Result, Timestamp},
    storage::{Snapshot, Storage, Traits},
};

/// A handle to the store. Its clones are the same store.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    storage: Box<dyn Storage>,
    traits: Traits,
    time: Time,
    mailbox: Mailbox,
    hubs: Hubs,
    pool: Pool,
    long_reads: Arc<Semaphore>,
    paced_reads: Arc<Semaphore>,
    timings: Timings,
    health: Sender<Health>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Serving,
    /// Commits fail. A database may come back; a disk needs a restart.
    Failing,
    /// One of the store's threads has panicked.
    Dead,
}

/// What only the actor can measure, in seconds.
pub struct Timings {
    pub commit: Histogram,
    /// From an item's deadline until its expiration is durable.
    pub expiry_lag: Histogram,
}

impl Store {
    /// Opens the store and starts its threads, which run until [`Self::close`].
    pub fn start(storage: Box<dyn Storage>, clock: Clock) -> Result<Self> {
        let store = Self::open(storage, clock)?;
        upkeep::spawn_threads(&store.0)?;
        Ok(store)
    }

    /// Opens the store with no thread behind it: the caller steps the actor.
    fn open(storage: Box<dyn Storage>, clock: Clock) -> Result<Self> {
        let containers = all_containers(&*storage.snapshot()?)?;
        let floor = containers.iter().map(|container| container.time).max().unwrap_or(Timestamp(0));
        let seconds = || Histogram::new(exponential_buckets(0.000_25, 2.0, 20));
        let shared = Arc::new(Shared {
            traits: storage.traits(),
            storage,
            time: Time::new(clock, floor),
            mailbox: Mailbox::default(),
            hubs: Hubs::default(),
            pool: Pool::default(),
            long_reads: Arc::new(Semaphore::new(view::LONG_READS)),
            paced_reads: Arc::new(Semaphore::new(view::PACED_READS)),
            timings: Timings { commit: seconds(), expiry_lag: seconds() },
            health: Sender::new(Health::Serving),
            threads: Mutex::default(),
        });
        for container in containers {
            container.check_restored()?;
            if let Some(time) = container.wake_time(shared.time.started()) {
                shared.mailbox.wake_by(&container.name, time);
            }
        }
        if let Some(manual) = shared.time.clock().manual() {
            manual.listen(Arc::<Shared>::downgrade(&shared));
        }
        Ok(Self(shared))
    }

    /// Refuses new and waiting commands, and blocks until the step in progress is over.
    pub fn close(&self) {
        self.0.mailbox.close();
        let threads = std::mem::take(&mut *self.0.threads.lock());
        upkeep::stop_threads(threads, &self.0);
    }

    /// Lets the store's threads end, and does not wait for them.
    pub fn abandon(&self) {
        self.0.mailbox.close();
        self.0.threads.lock().iter().for_each(|handle| handle.thread().unpark());
    }

    pub fn health(&self) -> tokio::sync::watch::Receiver<Health> {
        self.0.health.subscribe()
    }

    pub fn timings(&self) -> &Timings {
        &self.0.timings
    }

    pub fn clock(&self) -> &Clock {
        self.0.time.clock()
    }

    pub fn now(&self) -> Timestamp {
        self.0.time.now()
    }

    /// How many seconds the store's time is ahead of the wall clock.
    pub fn clock_lead(&self) -> f64 {
        self.0.time.lead()
    }

    pub async fn disk_bytes(&self) -> Result<u64> {
        self.read(|shared| shared.storage.disk_bytes()).await
    }

    /// Sends a command and waits for its reply, which comes once its effect is durable.
    async fn ask<T>(&self, name: &Name, command: impl FnOnce(Reply<T>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.0.mailbox.send(name, command(reply))?;
        command::answer(answer).await
    }
}

impl crate::clock::Listener for Shared {
    fn clock_moved(&self) {
        // Reading the time lets the timeline see each step when it happens.
        self.time.now();
        self.mailbox.nudge();
    }
}

fn all_containers(snapshot: &dyn Snapshot) -> Result<Vec<Arc<Container>>> {
    snapshot.containers(None, usize::MAX)
}

fn thread_failure(error: impl std::fmt::Display) -> Error {
    Error::new(Reason::ThreadFailed, format!("a thread of the store failed: {error}"))
}
