//! Bounds the memory of replies that their clients have not yet taken.
//!
//! A reply waits for room in its container's share, and in its connection's share of that, before it
//! is built. So a client that reads slowly only waits.
//!
//! But bytes that are queued for a client that does not read at all can be freed only by
//! closing its connection. That is done when room is short, to connections that have long been stuck.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::quota::{Holder, NestedPermit, NestedQuota};

const CONNECTION_BYTES: usize = 48 << 20;
const CONTAINER_BYTES: usize = 96 << 20;
const TOTAL_BYTES: usize = 160 << 20;
/// A connection may have this much in small replies whatever others hold.
const MINIMUM_BYTES: usize = 256 << 10;
/// How long a connection must have taken nothing to count as stuck.
const STUCK: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub struct Outbox {
    quota: Arc<NestedQuota>,
    connections: Mutex<HashMap<u64, Weak<Connection>>>,
    last_id: AtomicU64,
}

/// One client's connection.
pub struct Connection {
    id: u64,
    outbox: Arc<Outbox>,
    close: CancellationToken,
    /// The bytes that are built and not yet sent, and when the client last took some.
    unsent: Mutex<(usize, Instant)>,
}

/// An encoded reply, which counts against its connection until the transport has sent or dropped it.
struct Unsent {
    bytes: Bytes,
    permit: NestedPermit,
    connection: Arc<Connection>,
}

impl Default for Outbox {
    fn default() -> Self {
        let quota = Arc::new(NestedQuota::new(MINIMUM_BYTES, CONNECTION_BYTES, CONTAINER_BYTES, TOTAL_BYTES));
        Self { quota, connections: Mutex::default(), last_id: AtomicU64::new(0) }
    }
}

impl Outbox {
    pub fn connection(self: &Arc<Self>, close: CancellationToken) -> Arc<Connection> {
        let (id, unsent) = (self.last_id.fetch_add(1, Relaxed), Mutex::new((0, Instant::now())));
        let connection = Arc::new(Connection { id, outbox: self.clone(), close, unsent });
        self.connections.lock().insert(id, Arc::downgrade(&connection));
        connection
    }

    /// Runs for ever.
    pub async fn close_stuck_connections(self: Arc<Self>) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if !self.quota.is_short() {
                continue;
            }
            let connections: Vec<_> = self.connections.lock().values().filter_map(Weak::upgrade).collect();
            let mut stuck: Vec<_> = connections.iter().map(|each| (*each.unsent.lock(), &each.close)).collect();
            stuck.retain(|((bytes, progress), close)| {
                *bytes > 0 && progress.elapsed() >= STUCK && !close.is_cancelled()
            });
            // The largest go first, so that few are closed.
            stuck.sort_by_key(|((bytes, _), _)| std::cmp::Reverse(*bytes));
            let mut freed = 0;
            for ((bytes, _), close) in stuck {
                tracing::warn!(bytes, "closing a connection that does not read its replies");
                close.cancel();
                freed += bytes;
                if freed >= CONTAINER_BYTES / 2 {
                    break;
                }
            }
        }
    }
}

impl Connection {
    pub(super) fn holder(&self) -> Holder {
        Holder::Connection(self.id)
    }

    pub(super) fn reply_quota(&self) -> Arc<NestedQuota> {
        self.outbox.quota.clone()
    }

    /// Ties the permit to the reply's bytes.
    pub(super) fn attach(self: &Arc<Self>, bytes: Bytes, permit: NestedPermit) -> Bytes {
        let (unsent, progress) = &mut *self.unsent.lock();
        if *unsent == 0 {
            *progress = Instant::now();
        }
        *unsent += permit.amount();
        Bytes::from_owner(Unsent { bytes, permit, connection: self.clone() })
    }

    /// Notes that the socket has taken bytes of a reply, so the client is reading.
    pub fn note_progress(&self) {
        self.unsent.lock().1 = Instant::now();
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.outbox.connections.lock().remove(&self.id);
    }
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.connection.unsent.lock().0 -= self.permit.amount();
    }
}
