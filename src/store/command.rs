//! What the handle can ask of the actor.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::sync::oneshot;

use super::ticket::Ticket;
use crate::model::{
    AckId, Error, Event, Filter, IndexDefinition, ItemKey, Lease, Name, NewContainer, Operation, Outcome, PartitionKey,
    RequestUnits, Result, Sequence, Settings, SettingsUpdate, Start, SubscriptionOptions, SubscriptionUpdate,
    Timestamp, Ttl,
};

/// Told by the actor how an admin's change ended, even if its caller has left by then.
pub type Witness = Arc<dyn Fn(&Admin, Option<&Error>) + Send + Sync>;

pub struct Command {
    pub request: Request,
    pub ticket: Arc<Ticket>,
    reply: oneshot::Sender<Result<Answer>>,
}

pub enum Request {
    Write(Operation),
    /// A few independent writes, to different items. Their outcomes have no bodies, so that they can wait for their
    /// reader at little cost.
    BulkWrite(Vec<Operation>),
    Batch(Vec<Operation>),
    /// Deletes the next few live items of a partition, or of a prefix.
    DeleteItems {
        partition: PartitionKey,
        after: Option<ItemKey>,
    },
    /// Makes the present time durable in the shard.
    Barrier,
    Pull {
        subscription: Name,
        max_count: usize,
        lease: Duration,
        /// What the reply holds, from all the shards that are asked.
        reply_bytes: Arc<AtomicUsize>,
        is_for_push: bool,
    },
    UpdateLeases {
        subscription: Name,
        ids: Vec<AckId>,
        update: LeaseUpdate,
    },
    Admit(Filtered),
    /// Puts some dead letters back in the backlog, or drops them.
    Redrive {
        subscription: Name,
        choice: DeadLetterChoice,
        drop: bool,
    },
    /// It is sent to a container's first shard, and changes them all.
    Admin {
        change: Arc<Admin>,
        etag: Option<String>,
        witness: Option<Witness>,
        rendezvous: Arc<Rendezvous>,
    },
    /// Keeps the place of an admin's change in the queue of each of the other shards.
    Join(Arc<Rendezvous>),
}

/// A shard that comes to an admin's change waits in the mailbox until all the others have too.
pub struct Rendezvous {
    pub shard_count: u8,
    pub arrived: AtomicU8,
}

#[derive(Debug, strum::IntoStaticStr)]
pub enum Admin {
    Create(NewContainer),
    Update(SettingsUpdate),
    /// A `default` of `None` turns TTL off.
    SetDefaultTtl {
        default: Option<Ttl>,
        force: bool,
    },
    /// An update together with a forced change of the default, as when Cosmos DB replaces a definition.
    Redefine {
        default: Option<Ttl>,
        update: SettingsUpdate,
    },
    Delete {
        force: bool,
    },
    Subscribe {
        name: Name,
        start: Start,
        options: SubscriptionUpdate,
    },
    UpdateSubscription {
        name: Name,
        update: SubscriptionUpdate,
    },
    Seek {
        name: Name,
        start: Start,
        force: bool,
    },
    Unsubscribe {
        name: Name,
        force: bool,
    },
    CreateIndex(IndexDefinition),
    DeleteIndex(Name),
    /// Only brings the shards together, so that the indexes that they have all built can become ready.
    EndBuilds,
}

#[derive(Clone, Debug)]
pub enum LeaseUpdate {
    Acknowledge,
    Extend(Duration),
    /// The attempt has failed. The next waits for `delay`, or for its back-off if that is longer.
    HandBack {
        delay: Duration,
        reason: Option<Arc<str>>,
    },
    DeadLetter {
        reason: Option<Arc<str>>,
    },
}

/// A stretch of the log, as a subscription's filter has judged it.
pub struct Filtered {
    /// A container that is recreated gives out the same subscription ids again, but not this.
    pub epoch: u64,
    pub subscription: u64,
    pub filter: Filter,
    pub after: Sequence,
    pub until: Sequence,
    /// A lease with no attempt for each expiration that matches.
    pub matches: Vec<Lease>,
}

#[derive(Clone, Debug)]
pub enum DeadLetterChoice {
    /// The first few from this sequence on.
    From(Sequence),
    These(Vec<Sequence>),
}

/// Each request has one kind of answer.
pub enum Answer {
    Written(Outcome),
    BulkWritten(Vec<Result<Outcome>>),
    Batch(Vec<Outcome>),
    Deleted { count: u64, resume_after: Option<ItemKey>, charge: RequestUnits },
    Leased(Leased),
    LeasesUpdated(LeasesUpdated),
    Redriven { count: u64, resume_at: Option<Sequence> },
    Administered(Arc<Settings>),
    Done,
}

pub struct Leased {
    pub leases: Vec<(Lease, Event)>,
    pub shard: u8,
    pub epoch: u64,
    pub subscription: u64,
    pub options: Arc<SubscriptionOptions>,
    pub dropped_count: u64,
    /// When to ask again, unless the shard signals first.
    pub ready_time: Timestamp,
    pub is_filter_behind: bool,
    pub charge: RequestUnits,
    pub _share: ReplyShare,
}

/// One shard's part of the size of a pull's reply. Dropping it takes that part out again, so a turn that is not
/// committed leaves the room to its next attempt.
pub struct ReplyShare {
    total: Arc<AtomicUsize>,
    bytes: usize,
}

impl ReplyShare {
    pub fn of(total: &Arc<AtomicUsize>) -> Self {
        Self { total: total.clone(), bytes: 0 }
    }

    /// Adds `bytes` if `admit` accepts the size that the reply would then have, and returns whether it has.
    pub fn grow(&mut self, bytes: usize, admit: impl FnOnce(usize) -> Result<bool>) -> Result<bool> {
        let outcome = admit(self.total.fetch_add(bytes, Relaxed) + bytes);
        match outcome {
            Ok(true) => self.bytes += bytes,
            _ => _ = self.total.fetch_sub(bytes, Relaxed),
        }
        outcome
    }
}

impl Drop for ReplyShare {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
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
            Self::Write(operation) => std::slice::from_ref(operation),
            Self::BulkWrite(operations) | Self::Batch(operations) => operations,
            _ => &[],
        }
    }

    /// How many records it may change.
    pub fn weight(&self) -> usize {
        match self {
            Self::BulkWrite(operations) | Self::Batch(operations) => operations.len(),
            Self::Pull { max_count, .. } => max_count / 4 + 1,
            Self::UpdateLeases { ids, .. } => ids.len() / 4 + 1,
            Self::Admit(filtered) => filtered.matches.len() / 4 + 1,
            _ => 1,
        }
    }

    /// Whether it scans storage, which would not show what earlier commands of its turn had changed.
    pub fn needs_own_turn(&self) -> bool {
        matches!(self, Self::DeleteItems { .. } | Self::Redrive { .. } | Self::Admin { .. } | Self::Join(_))
    }

    pub fn rendezvous(&self) -> Option<&Rendezvous> {
        match self {
            Self::Admin { rendezvous, .. } | Self::Join(rendezvous) => Some(rendezvous),
            _ => None,
        }
    }

    /// The container that it creates.
    pub fn creation(&self) -> Option<&NewContainer> {
        match self {
            Self::Admin { change, .. } if let Admin::Create(container) = &**change => Some(container),
            _ => None,
        }
    }
}
