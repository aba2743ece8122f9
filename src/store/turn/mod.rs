//! One container's turn: everything that is decided about it at one instant, for one commit.
//!
//! A turn purges a slice of what is due, ages the log, runs some commands, and sweeps. It reads
//! storage through its own uncommitted changes, so each command sees the ones before it. Replies,
//! refusals included, wait in [`Replies`] for the commit, since they may rest on those changes.

mod admin;
mod items;
mod leases;
mod log;
mod purge;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

use super::{
    Shared,
    command::{Admin, Command, Reply},
    hub::Hub,
};
use crate::{
    model::{Container, Error, Event, ItemKey, Kind, Lease, Name, Reason, Result, Sequence, Timestamp},
    storage::{Change, Changes, Effect, Snapshot},
};

/// How much a turn may do.
#[derive(Clone, Copy)]
pub struct Share {
    pub commands: usize,
    /// Of commands; see [`Command::weight`].
    pub weight: usize,
    /// Items to purge, and likewise events to trim, drop or sweep.
    pub purge: usize,
    /// Of bodies read and written.
    pub bytes: usize,
}

impl Share {
    pub fn divided(self, parts: usize) -> Self {
        Self {
            weight: self.weight.div_ceil(parts),
            purge: self.purge.div_ceil(parts),
            bytes: self.bytes.div_ceil(parts),
            ..self
        }
    }
}

pub struct Decision {
    pub changes: Changes,
    pub replies: Replies,
    pub bytes: usize,
}

type Deferred = Box<dyn FnOnce(&Result<()>)>;

/// Answers that wait for a commit.
#[derive(Default)]
pub struct Replies(Vec<Deferred>);

impl Replies {
    /// Keeps an answer. A fault of storage is also returned, and ends the turn.
    fn defer<T: 'static>(&mut self, reply: Reply<T>, answer: Result<T>) -> Result<()> {
        let fault = answer.as_ref().err().filter(|error| error.is_fault()).cloned();
        self.0.push(Box::new(move |commit| drop(reply.send(commit.clone().and(answer)))));
        fault.map_or(Ok(()), Err)
    }

    /// A reader has written nothing, so it may retry however the commit ended.
    fn defer_barrier(&mut self, reply: Reply<()>) {
        let for_reader = |error: Error| match error.kind() {
            Kind::Uncertain => {
                let message = "storage failed while this read waited for a commit; retry";
                Error::new(Reason::StorageFailed, message)
            }
            _ => error,
        };
        self.0.push(Box::new(move |commit| drop(reply.send(commit.clone().map_err(for_reader)))));
    }

    pub fn send(self, commit: &Result<()>) {
        self.0.into_iter().for_each(|reply| reply(commit));
    }
}

struct Turn<'a> {
    storage: &'a dyn Snapshot,
    hub: Arc<Hub>,
    /// The record as storage has it, and as this turn will leave it.
    stored: &'a Container,
    container: Container,
    now: Timestamp,
    started: Timestamp,
    share: Share,
    bytes: usize,
    effect: Effect,
    items: HashMap<ItemKey, items::Slot>,
    expirations: Vec<Event>,
    leases: BTreeMap<(u64, Sequence), Change<Lease, Lease>>,
    /// Events that have lost a lease, and so may no longer be needed.
    released: BTreeSet<Sequence>,
    removed_events: Vec<Event>,
}

/// Runs a container's turn on the first few of `commands`. After an error, those are answered.
pub fn take(
    shared: &Shared,
    storage: &dyn Snapshot,
    stored: Arc<Container>,
    commands: &mut VecDeque<Command>,
    share: Share,
) -> Result<Decision> {
    stored.check_restored()?;
    let mut turn = Turn {
        storage,
        hub: shared.hubs.get(&stored),
        stored: &stored,
        container: Container::clone(&stored),
        now: shared.time.now_after(stored.time),
        started: shared.time.started(),
        share,
        bytes: 0,
        effect: Effect::Hint,
        items: HashMap::new(),
        expirations: Vec::new(),
        leases: BTreeMap::new(),
        released: BTreeSet::new(),
        removed_events: Vec::new(),
    };
    turn.container.budget.rewind(turn.now);
    turn.hub.settle(&mut turn.container.budget);
    turn.container.budget.refill(turn.now);

    let mut replies = Replies::default();
    match turn.run(commands, &mut replies) {
        Ok(()) => Ok(Decision { bytes: turn.bytes, changes: turn.finish(), replies }),
        Err(error) => {
            replies.send(&Err(error.clone()));
            Err(error)
        }
    }
}

/// The turn of a container that does not exist: only its creation can succeed.
pub fn take_absent(shared: &Shared, name: &Name, commands: &mut VecDeque<Command>) -> Option<Decision> {
    // A creation needs a lock of its own, which only one at the front of the queue has.
    match commands.pop_front()? {
        Command::Admin { change: Admin::Create(settings), reply, .. } => {
            let container = Arc::new(Container::new(name.clone(), settings, rand::random(), shared.time.now()));
            let mut replies = Replies::default();
            replies.defer(reply, Ok(container.clone())).ok()?;
            Some(Decision { changes: Changes::new(container, Effect::Durable), replies, bytes: 0 })
        }
        first => {
            let others = commands.iter().take_while(|command| !command.creates()).count();
            for command in [first].into_iter().chain(commands.drain(..others)) {
                command.refuse(Error::container_not_found(name));
            }
            None
        }
    }
}

impl Turn<'_> {
    fn run(&mut self, commands: &mut VecDeque<Command>, replies: &mut Replies) -> Result<()> {
        self.purge()?;
        self.trim()?;
        self.drop_backlogs()?;

        let count = self.command_count(commands);
        self.load_items(commands.iter().take(count).flat_map(Command::operations))?;
        for _ in 0..count {
            let Some(command) = commands.pop_front() else { break };
            self.obey(command, replies)?;
            if self.bytes >= self.share.bytes {
                break;
            }
        }
        self.sweep()
    }

    /// How many commands fit the share: at least one, and an admin's change alone.
    fn command_count(&self, commands: &VecDeque<Command>) -> usize {
        let (mut weight, mut bytes) = (0, 0);
        let fits = |command: &&Command| {
            weight += command.weight();
            bytes += command.bytes();
            !command.is_admin() && weight <= self.share.weight && bytes <= self.share.bytes
        };
        commands.iter().take(self.share.commands).take_while(fits).count().max(1)
    }

    fn obey(&mut self, command: Command, replies: &mut Replies) -> Result<()> {
        match command {
            Command::Write(operation, reply) => replies.defer(reply, self.write(operation)),
            Command::Batch(operations, reply) => replies.defer(reply, self.batch(operations)),
            Command::Barrier(reply) => {
                self.make_time_durable();
                replies.defer_barrier(reply);
                Ok(())
            }
            // Leasing to a worker that has left would only delay the expirations.
            Command::Pull { reply, .. } if reply.is_closed() => Ok(()),
            Command::Pull { subscription, max_count, lease, reply } => {
                replies.defer(reply, self.pull(&subscription, max_count, lease))
            }
            Command::Settle { subscription, ids, lease, reply } => {
                replies.defer(reply, self.settle(&subscription, ids, lease))
            }
            Command::Admin { change, etag, reply } => {
                let changed = self.administer(change, etag.as_deref());
                replies.defer(reply, changed.map(|()| Arc::new(self.container.clone())))
            }
        }
    }

    /// For an answer that rests on what has expired by now, though it changes nothing.
    fn make_time_durable(&mut self) {
        if self.stored.time < self.now {
            self.effect = Effect::Durable;
        }
    }

    fn finish(mut self) -> Changes {
        let items: Vec<_> = self.items.into_values().filter_map(items::Slot::into_change).collect();
        let changed = !(items.is_empty() && self.expirations.is_empty() && self.leases.is_empty());
        if self.effect == Effect::Delete {
            return Changes::new(Arc::new(self.container), Effect::Delete);
        }
        // A revision that was drawn has been shown, even if its item was deleted again.
        if changed || self.container.log != self.stored.log || self.container.last_revision != self.stored.last_revision
        {
            self.effect = Effect::Durable;
        }
        if self.effect == Effect::Durable {
            self.container.time = self.now;
        }
        self.container.policy.forget(self.container.heads);
        Changes {
            wake_time: self.container.wake_time(self.started),
            expirations: self.expirations,
            items,
            removed_events: self.removed_events,
            leases: self.leases.into_iter().map(|((subscription, _), change)| (subscription, change)).collect(),
            ..Changes::new(Arc::new(self.container), self.effect)
        }
    }
}
