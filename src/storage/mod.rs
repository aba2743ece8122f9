//! Where containers are kept.
//!
//! A backend stores what the store decides and knows no TTL rule. Its operations work on sets, so
//! that a step of the actor costs a networked backend a few round trips. All of them block.

pub mod embedded;
pub mod postgres;
#[cfg(test)]
mod suite;

use std::sync::Arc;

use crate::model::{
    Body, Container, Event, Header, Index, ItemKey, Lease, Name, PartitionKey, Position, Result, Sequence, Timestamp,
};

pub trait Storage: Send + Sync {
    fn traits(&self) -> Traits;

    /// The whole store as of its last durable commit.
    fn snapshot(&self) -> Result<Box<dyn Snapshot>>;

    /// An item of that same state with its container, if it is there, has at most `most_bytes`, and can
    /// be read without waiting for I/O. `None` says nothing: ask a snapshot.
    fn item_at_hand(&self, _name: &Name, _key: &ItemKey, _most_bytes: usize) -> Option<(Arc<Container>, Header, Body)> {
        None
    }

    fn begin(&self) -> Result<Box<dyn Transaction>>;

    /// Does a little upkeep and reports whether commits can succeed. Called a few times a second.
    fn tend(&self) -> Result<()>;

    /// Gives back the space of deleted data. It may take long, and is called again when it returns.
    fn reclaim(&self) -> Result<()> {
        Ok(())
    }

    fn disk_bytes(&self) -> Result<u64>;

    /// Containers whose wake time is before `time`: the node that last wrote them may be gone.
    fn overdue(&self, _time: Timestamp) -> Result<Vec<Name>> {
        Ok(Vec::new())
    }

    /// Each container's [`Container::signal`], if it exists, to notice other nodes' commits.
    fn signals(&self, names: &[Name]) -> Result<Vec<Option<u64>>> {
        let snapshot = self.snapshot()?;
        names.iter().map(|name| Ok(snapshot.container(name)?.map(|container| container.signal))).collect()
    }

    /// Saves what was not durable. No commit follows.
    fn close(&self) -> Result<()> {
        Ok(())
    }
}

/// How a backend wants to be driven.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// How many transactions may be open at once, on different containers.
    pub writers: usize,
    /// How many containers one transaction may lock.
    pub containers_per_transaction: usize,
    /// Whether other nodes write to it too.
    pub shared: bool,
    /// Whether a read can wait for I/O, and so needs a thread of its own.
    pub blocks: bool,
}

/// An unchanging view. Its methods take a container that came from the same view.
pub trait Snapshot: Send {
    fn container(&self, name: &Name) -> Result<Option<Arc<Container>>>;

    /// In order of their names' bytes.
    fn containers(&self, after: Option<&Name>, limit: usize) -> Result<Vec<Arc<Container>>>;

    /// One answer for each key.
    fn headers(&self, container: &Container, keys: &[ItemKey]) -> Result<Vec<Option<Header>>>;

    /// Items in an order of the backend's own, which is fixed and keeps each partition together.
    fn scan(
        &self,
        container: &Container,
        partition: Option<&PartitionKey>,
        after: Option<&ItemKey>,
        limit: usize,
    ) -> Result<Vec<Header>>;

    /// One body for each header.
    fn bodies(&self, container: &Container, headers: &[Header]) -> Result<Vec<Body>>;

    /// The items of an index, in order, between two bounds that are both included.
    fn index(
        &self,
        container: &Container,
        index: Index,
        from: Position,
        until: Timestamp,
        limit: usize,
    ) -> Result<Vec<Header>>;

    fn count(&self, container: &Container, index: Index, from: Position, until: Timestamp) -> Result<u64>;

    /// Stored events in order.
    fn events(&self, container: &Container, after: Sequence, limit: usize) -> Result<Vec<Event>>;

    /// Those of the events that are stored, in the order asked for.
    fn events_at(&self, container: &Container, sequences: &[Sequence]) -> Result<Vec<Event>>;

    /// One body for each event; an empty one if it has none.
    fn event_bodies(&self, container: &Container, events: &[Event]) -> Result<Vec<Body>>;

    /// A subscription's leases, by sequence.
    fn leases(&self, container: &Container, subscription: u64, from: Sequence, limit: usize) -> Result<Vec<Lease>>;

    /// Those of the leases that exist, in the order asked for.
    fn leases_at(&self, container: &Container, subscription: u64, sequences: &[Sequence]) -> Result<Vec<Lease>>;

    /// A subscription's leases by return time, between two bounds that are both included.
    fn returning(
        &self,
        container: &Container,
        subscription: u64,
        from: Position,
        until: Timestamp,
        limit: usize,
    ) -> Result<Vec<Lease>>;
}

/// Reads the latest state of the containers that it has locked. Dropping it changes nothing.
pub trait Transaction: Snapshot {
    /// Keeps other nodes from changing a container, or with `creating` from creating it.
    fn lock(&mut self, name: &Name, creating: bool) -> Result<Lock>;

    /// Applies each container's changes atomically, and returns once they are durable. After an
    /// error of the kind `Uncertain` they may have been applied; after any other, they were not.
    fn commit(self: Box<Self>, changes: Vec<Changes>) -> Result<()>;
}

pub enum Lock {
    Held(Arc<Container>),
    Absent,
    /// Another node has held it for a while. Try again later.
    Busy,
}

/// What one commit does to one container, in the order of the fields.
#[derive(Debug)]
pub struct Changes {
    /// The new record.
    pub container: Arc<Container>,
    pub effect: Effect,
    /// For [`Storage::overdue`].
    pub wake_time: Option<Timestamp>,
    /// Each moves a stored item into the log.
    pub expirations: Vec<Event>,
    /// At most one for each key.
    pub items: Vec<Change<Header, (Header, Body)>>,
    /// Events that a restore brings along.
    pub restored_events: Vec<(Event, Body)>,
    pub removed_events: Vec<Event>,
    /// By subscription; at most one for each lease.
    pub leases: Vec<(u64, Change<Lease, Lease>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Only hints and statistics changed, in the record alone. A crash may lose that.
    Hint,
    Durable,
    /// Removes the container and all that it holds.
    Delete,
}

#[derive(Clone, Debug)]
pub struct Change<Old, New> {
    pub old: Option<Old>,
    pub new: Option<New>,
}

impl Changes {
    pub fn new(container: Arc<Container>, effect: Effect) -> Self {
        Self {
            container,
            effect,
            wake_time: None,
            expirations: Vec::new(),
            items: Vec::new(),
            restored_events: Vec::new(),
            removed_events: Vec::new(),
            leases: Vec::new(),
        }
    }
}
