//! What the handle can ask of the actor.

use std::{sync::Arc, time::Duration};

use tokio::sync::oneshot;

use super::ticket::Ticket;
use crate::model::{
    AckId, Error, Lease, Name, NewContainer, Operation, Outcome, RequestUnits, Result, SettingsUpdate, Shard,
    Timestamp, Ttl,
};

/// Told by the actor how an admin's change ended, even if its caller has left by then.
pub type Witness = Box<dyn FnOnce(&Admin, Option<&Error>) + Send>;

pub struct Command {
    pub request: Request,
    pub ticket: Arc<Ticket>,
    reply: oneshot::Sender<Result<Answer>>,
}

pub enum Request {
    Write(Operation),
    /// A write whose outcome has no body, so that it can wait for its reader at little cost.
    BulkWrite(Operation),
    Batch(Vec<Operation>),
    /// Makes the present time durable in the shard.
    Barrier,
    Pull {
        subscription: Name,
        max_count: usize,
        lease: Duration,
    },
    /// Renews leases, or with no `lease` acknowledges their expirations.
    UpdateLeases {
        subscription: Name,
        ids: Vec<AckId>,
        lease: Option<Duration>,
    },
    /// Has a turn to itself, so that its guards see storage as it is.
    Admin {
        change: Admin,
        etag: Option<String>,
        witness: Option<Witness>,
    },
}

#[derive(Debug)]
pub enum Admin {
    Create(NewContainer),
    Update(SettingsUpdate),
    /// A `default` of `None` turns TTL off.
    SetDefaultTtl {
        default: Option<Ttl>,
        force: bool,
    },
    Delete {
        force: bool,
    },
    Subscribe {
        name: Name,
        from_oldest: bool,
        max_backlog_age: Option<Duration>,
    },
    Unsubscribe {
        name: Name,
        force: bool,
    },
}

/// Each request has one kind of answer.
pub enum Answer {
    Written(Outcome),
    Batch(Vec<Outcome>),
    Barrier,
    Leased(Leased),
    LeasesUpdated(LeasesUpdated),
    Administered(Arc<Shard>),
}

pub struct Leased {
    pub leases: Vec<Lease>,
    pub epoch: u64,
    pub subscription: u64,
    pub dropped_count: u64,
    /// When to ask again, unless the shard signals first.
    pub ready_time: Timestamp,
    pub charge: RequestUnits,
}

pub struct LeasesUpdated {
    /// The ids that had no effect.
    pub stale: Vec<AckId>,
    pub charge: RequestUnits,
}

/// The answer to a command that has been sent. Dropping it withdraws the command, unless the actor
/// has already taken that into a commit.
pub struct Pending(oneshot::Receiver<Result<Answer>>);

impl Pending {
    pub async fn answer(self) -> Result<Answer> {
        // Only an actor that has died drops a command unanswered.
        self.0.await.unwrap_or_else(|_| Err(Error::uncertain("the store stopped")))
    }
}

impl Command {
    pub fn new(request: Request, ticket: Arc<Ticket>) -> (Self, Pending) {
        let (reply, answer) = oneshot::channel();
        (Self { request, ticket, reply }, Pending(answer))
    }

    /// Whether its caller has left, or its deadline has passed.
    pub fn is_abandoned(&self) -> bool {
        self.reply.is_closed() || self.ticket.is_overdue()
    }

    pub fn answer(self, answer: Result<Answer>) {
        if let Request::Admin { change, witness: Some(witness), .. } = self.request {
            witness(&change, answer.as_ref().err());
        }
        // A caller that has left needs no answer.
        let _ = self.reply.send(answer);
    }
}

impl Request {
    pub fn operations(&self) -> &[Operation] {
        match self {
            Self::Write(operation) | Self::BulkWrite(operation) => std::slice::from_ref(operation),
            Self::Batch(operations) => operations,
            _ => &[],
        }
    }

    /// How many records it may change.
    pub fn weight(&self) -> usize {
        match self {
            Self::Batch(operations) => operations.len(),
            Self::Pull { max_count, .. } => max_count / 4 + 1,
            Self::UpdateLeases { ids, .. } => ids.len() / 4 + 1,
            Self::Write(_) | Self::BulkWrite(_) | Self::Barrier | Self::Admin { .. } => 1,
        }
    }

    pub fn is_admin(&self) -> bool {
        matches!(self, Self::Admin { .. })
    }

    pub fn creates(&self) -> bool {
        matches!(self, Self::Admin { change: Admin::Create(_), .. })
    }
}
