//! What the handle can ask of the actor.

use std::{sync::Arc, time::Duration};

use tokio::sync::oneshot;

use crate::model::{
    AckId, Container, Error, Lease, Name, Operation, Outcome, RequestUnits, Result, Settings, SettingsUpdate,
    Timestamp, Ttl,
};

/// Roughly what a command takes beyond its payload, with the call that waits for it.
const OVERHEAD_BYTES: usize = 1024;

pub type Reply<T> = oneshot::Sender<Result<T>>;

pub enum Command {
    Write(Operation, Reply<Outcome>),
    Batch(Vec<Operation>, Reply<Vec<Outcome>>),
    /// Makes the present time durable in the container.
    Barrier(Reply<()>),
    Pull {
        subscription: Name,
        max_count: usize,
        lease: Duration,
        reply: Reply<Leased>,
    },
    /// Renews leases, or with no `lease` finishes them.
    Settle {
        subscription: Name,
        ids: Vec<AckId>,
        lease: Option<Duration>,
        reply: Reply<Settled>,
    },
    /// Has a turn to itself, so that its guards see storage as it is.
    Admin {
        change: Admin,
        etag: Option<String>,
        reply: Reply<Arc<Container>>,
    },
}

pub enum Admin {
    Create(Settings),
    Update(SettingsUpdate),
    SetDefaultTtl { default: Option<Ttl>, force: bool },
    Delete { force: bool },
    Subscribe { name: Name, from_oldest: bool, max_backlog_age: Option<Duration> },
    Unsubscribe { name: Name, force: bool },
}

pub struct Leased {
    pub leases: Vec<Lease>,
    pub epoch: u64,
    pub subscription: u64,
    pub dropped_count: u64,
    /// When to ask again, unless the container signals first.
    pub ready_time: Timestamp,
    pub charge: RequestUnits,
}

pub struct Settled {
    pub stale: Vec<AckId>,
    pub charge: RequestUnits,
}

impl Command {
    pub fn bytes(&self) -> usize {
        OVERHEAD_BYTES
            + match self {
                Self::Write(operation, _) => operation.bytes(),
                Self::Batch(operations, _) => operations.iter().map(Operation::bytes).sum(),
                Self::Settle { ids, .. } => size_of_val(&ids[..]),
                Self::Barrier(_) | Self::Pull { .. } | Self::Admin { .. } => 0,
            }
    }

    pub fn operations(&self) -> &[Operation] {
        match self {
            Self::Write(operation, _) => std::slice::from_ref(operation),
            Self::Batch(operations, _) => operations,
            _ => &[],
        }
    }

    /// How many records it may touch.
    pub fn weight(&self) -> usize {
        match self {
            Self::Batch(operations, _) => operations.len(),
            Self::Pull { max_count, .. } => max_count / 4 + 1,
            Self::Settle { ids, .. } => ids.len() / 4 + 1,
            Self::Write(..) | Self::Barrier(_) | Self::Admin { .. } => 1,
        }
    }

    pub fn is_admin(&self) -> bool {
        matches!(self, Self::Admin { .. })
    }

    pub fn creates(&self) -> bool {
        matches!(self, Self::Admin { change: Admin::Create(_), .. })
    }

    pub fn refuse(self, error: Error) {
        // A caller that has left needs no answer.
        match self {
            Self::Write(_, reply) => drop(reply.send(Err(error))),
            Self::Batch(_, reply) => drop(reply.send(Err(error))),
            Self::Barrier(reply) => drop(reply.send(Err(error))),
            Self::Pull { reply, .. } => drop(reply.send(Err(error))),
            Self::Settle { reply, .. } => drop(reply.send(Err(error))),
            Self::Admin { reply, .. } => drop(reply.send(Err(error))),
        }
    }
}

/// Waits for a reply. Only an actor that has died drops one unanswered.
pub async fn answer<T>(answer: oneshot::Receiver<Result<T>>) -> Result<T> {
    answer.await.unwrap_or_else(|_| Err(Error::uncertain("the store stopped")))
}
