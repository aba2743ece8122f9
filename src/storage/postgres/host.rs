//! The pool of links to one host.

use std::{
    ops::Deref,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tokio_util::sync::CancellationToken;

use super::{
    failure::Failure,
    link::{Connector, Link},
    token::OpenWrites,
};

pub struct Host {
    pub connector: Connector,
    pub writes: OpenWrites,
    /// Has the timers of those who wait for a link, and threads for rollbacks.
    pub runtime: Handle,
    idle: Mutex<Vec<Link>>,
    /// A permit for each link that may be in use. One is opened only if none is idle, so this bounds them all.
    room: Arc<Semaphore>,
}

/// A link that is in use. Dropping it closes the link.
pub struct Borrowed {
    link: Link,
    permit: OwnedSemaphorePermit,
}

impl Host {
    pub fn new(connector: Connector, most_links: usize, runtime: Handle) -> Self {
        let (writes, idle) = Default::default();
        Self { connector, writes, runtime, idle, room: Arc::new(Semaphore::new(most_links)) }
    }

    pub fn borrow(&self, timeout: Duration, abandoned: &CancellationToken) -> Result<Borrowed, Failure> {
        let start = Instant::now();
        let wait = || {
            let permit = abandoned.run_until_cancelled(self.room.clone().acquire_owned());
            self.runtime.block_on(async { tokio::time::timeout(timeout, permit).await }).ok()??.ok()
        };
        let permit = self.room.clone().try_acquire_owned().ok().or_else(wait).ok_or(Failure::TimedOut)?;
        // The session that was used last has its plans made, and its memory mapped and cached.
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find(|link| !link.is_closed());
        let link = idle.map_or_else(|| self.connector.open(timeout.saturating_sub(start.elapsed()), abandoned), Ok)?;
        Ok(Borrowed { link, permit })
    }

    /// The link must be in no transaction.
    pub fn give_back(&self, Borrowed { link, permit }: Borrowed) {
        self.idle.lock().push(link);
        drop(permit);
    }

    pub fn close_idle(&self) {
        self.idle.lock().clear();
    }
}

impl Deref for Borrowed {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}
