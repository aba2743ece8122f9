//! Bounds the memory of replies that their clients have not yet taken.
//!
//! A reply waits for room in its connection's share before it is built, so a client that reads slowly
//! only waits. But bytes that are queued for a client that does not read at all can be freed only by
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

use crate::quota::{Holder, Permit, Quota};

const CONNECTION_BYTES: usize = 64 << 20;
const TOTAL_BYTES: usize = 128 << 20;
/// Every connection has this much whatever others hold, so its small replies never wait for them.
const MINIMUM_BYTES: usize = 256 << 10;
/// How long a connection must have taken nothing to count as stuck.
const STUCK: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A large reply is handed over in pieces, so that a slow client can be told from a stuck one.
const PIECE_BYTES: usize = 64 << 10;

pub struct Outbox {
    quota: Quota,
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

/// An encoded reply. It counts against its connection until its last piece has been sent.
pub struct Outgoing {
    rest: Bytes,
    unsent: Option<Unsent>,
}

struct Unsent {
    permit: Permit,
    connection: Arc<Connection>,
}

struct LastPiece {
    bytes: Bytes,
    _unsent: Unsent,
}

impl Default for Outbox {
    fn default() -> Self {
        let quota = Quota::new(CONNECTION_BYTES, TOTAL_BYTES).with_minimum(MINIMUM_BYTES);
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
                if freed >= TOTAL_BYTES / 4 {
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

    pub(super) fn empty_permit(&self) -> Permit {
        self.outbox.quota.empty(self.holder())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.outbox.connections.lock().remove(&self.id);
    }
}

impl Outgoing {
    pub(super) fn new(bytes: Bytes, permit: Option<Permit>, connection: &Arc<Connection>) -> Self {
        let unsent = permit.map(|permit| {
            let (bytes, progress) = &mut *connection.unsent.lock();
            if *bytes == 0 {
                *progress = Instant::now();
            }
            *bytes += permit.amount();
            Unsent { permit, connection: connection.clone() }
        });
        Self { rest: bytes, unsent }
    }
}

/// The transport asks for a piece once the client has made room for the one before.
impl Iterator for Outgoing {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        if let Some(unsent) = self.unsent.as_ref().filter(|_| self.rest.len() > PIECE_BYTES) {
            // The first piece is taken without any help from the client.
            if self.rest.len() < unsent.permit.amount() {
                unsent.connection.unsent.lock().1 = Instant::now();
            }
            return Some(self.rest.split_to(PIECE_BYTES));
        }
        let bytes = Some(std::mem::take(&mut self.rest)).filter(|bytes| !bytes.is_empty())?;
        Some(match self.unsent.take() {
            Some(unsent) => Bytes::from_owner(LastPiece { bytes, _unsent: unsent }),
            None => bytes,
        })
    }
}

impl AsRef<[u8]> for LastPiece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        let unsent = &mut *self.connection.unsent.lock();
        *unsent = (unsent.0 - self.permit.amount(), Instant::now());
    }
}
