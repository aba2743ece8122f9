//! One shard's turn: everything that is decided about it at one instant, for one commit.
//!
//! A turn purges a slice of what is due, ages the log, runs some commands, and deletes the events
//! that no one needs. It reads storage through its own uncommitted changes, so each command sees the
//! ones before it. It only reads the commands, so a turn that fails can be run again.

mod admin;
mod items;
mod leases;
mod log;
mod postdating;
mod purge;
mod slot;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

use self::slot::Slot;
use super::{
    command::{Admin, Answer, Command, Request},
    local::Local,
    time::Time,
};
use crate::{
    model::{Error, Event, ItemKey, Name, Operation, Probation, Result, Sequence, Shard, Timestamp},
    storage::{Changes, Effect, Lane, LeaseChange, Snapshot},
};

/// A byte of a key costs this many of a body, since storage holds it several times, and hashes and sorts it.
const KEY_COST: usize = 8;

/// How much a turn may do.
#[derive(Clone, Copy)]
pub struct Share {
    pub commands: usize,
    /// Of commands; see [`Request::weight`].
    pub weight: usize,
    /// Items to purge, and likewise events to trim, drop or delete.
    pub purge: usize,
    /// Of bodies read, written and scanned by patches.
    pub bytes: usize,
    pub lane: Lane,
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
    /// To the first few commands, in order. They must not be sent before the commit.
    pub answers: Vec<Result<Answer>>,
    pub bytes: usize,
}

struct Turn<'a> {
    storage: &'a dyn Snapshot,
    local: &'a Local,
    /// The shard as storage has it, and as this turn will leave it.
    stored: &'a Shard,
    shard: Shard,
    now: Timestamp,
    probation: Option<Probation>,
    started: Timestamp,
    share: Share,
    bytes: usize,
    /// How many bytes the present command's patches have scanned.
    patch_bytes: usize,
    effect: Effect,
    items: HashMap<ItemKey, Slot>,
    expirations: Vec<Event>,
    leases: BTreeMap<(u64, Sequence), LeaseChange>,
    /// Events that have lost a lease, and so may no longer be needed.
    released: BTreeSet<Sequence>,
    removed_events: Vec<Event>,
}

/// Runs a shard's turn on the first few of `commands`.
pub fn take(
    storage: &dyn Snapshot,
    local: &Local,
    time: &Time,
    stored: &Shard,
    commands: &VecDeque<Command>,
    share: Share,
) -> Result<Decision> {
    stored.settings.check_restored()?;
    let (now, probation) = time.read(stored.state.floor);
    let mut turn = Turn {
        storage,
        local,
        stored,
        shard: stored.clone(),
        now,
        probation,
        started: time.started(),
        share,
        bytes: 0,
        patch_bytes: 0,
        effect: if stored.heartbeat_time() <= now { Effect::Durable } else { Effect::Hint },
        items: HashMap::new(),
        expirations: Vec::new(),
        leases: BTreeMap::new(),
        released: BTreeSet::new(),
        removed_events: Vec::new(),
    };
    let budget = &mut turn.shard.state.budget;
    budget.rewind(now);
    let billed = local.bill(budget);
    budget.refill(now);

    let answers = turn.run(commands).inspect_err(|_| local.unbill(billed))?;
    Ok(Decision { bytes: turn.bytes, changes: turn.finish(), answers })
}

/// The turn of a shard that does not exist: only its creation can succeed.
pub fn take_absent(name: &Name, now: Timestamp, commands: &mut VecDeque<Command>) -> Option<Decision> {
    let first = commands.front()?;
    if let (Request::Admin { change: Admin::Create(container), .. }, false) = (&first.request, first.is_abandoned()) {
        let shard = Arc::new(Shard::new(name.clone(), container.clone(), rand::random(), now));
        let changes =
            Changes { wake_time: Some(shard.wake_time(now, now)), ..Changes::new(shard.clone(), Effect::Durable) };
        return Some(Decision { changes, answers: vec![Ok(Answer::Administered(shard))], bytes: 0 });
    }
    // A creation needs a lock of its own, which only one at the front of the queue has.
    let count = 1 + commands.iter().skip(1).take_while(|command| !command.request.creates()).count();
    for command in commands.drain(..count) {
        let error = if command.is_abandoned() { Error::timed_out() } else { Error::container_not_found(name) };
        command.answer(Err(error));
    }
    None
}

impl Turn<'_> {
    fn run(&mut self, commands: &VecDeque<Command>) -> Result<Vec<Result<Answer>>> {
        self.follow_probation();
        self.purge()?;
        self.trim()?;
        self.drop_backlogs()?;

        let commands = commands.iter().take(self.command_count(commands));
        self.load_items(commands.clone().flat_map(|command| command.request.operations()))?;
        let mut answers = Vec::with_capacity(commands.len());
        for command in commands {
            match self.obey(command) {
                Err(error) if error.is_fault() => return Err(error),
                answer => answers.push(answer),
            }
            if self.bytes >= self.share.bytes {
                break;
            }
        }
        self.redate()?;
        self.delete_unneeded_events()?;
        Ok(answers)
    }

    /// How many commands fit the share: at least one, and an admin's change alone.
    fn command_count(&self, commands: &VecDeque<Command>) -> usize {
        let (mut weight, mut bytes) = (0, 0);
        let fits = |command: &&Command| {
            weight += command.request.weight();
            let cost = |operation: &Operation| operation.bytes() + KEY_COST * operation.key().as_bytes().len();
            bytes += command.request.operations().iter().map(cost).sum::<usize>();
            !command.request.is_admin() && weight <= self.share.weight && bytes <= self.share.bytes
        };
        commands.iter().take(self.share.commands).take_while(fits).count().max(1)
    }

    fn obey(&mut self, command: &Command) -> Result<Answer> {
        if command.is_abandoned() {
            return Err(Error::timed_out());
        }
        self.patch_bytes = 0;
        let Command { request, ticket, .. } = command;
        match request {
            Request::Write(operation) => {
                ticket.reserve_reply(self.reply_bytes(request.operations()))?;
                self.write(operation).map(Answer::Written)
            }
            Request::BulkWrite(operation) => {
                self.write(operation).map(|outcome| Answer::Written(outcome.without_body()))
            }
            Request::Batch(operations) => {
                ticket.reserve_reply(self.reply_bytes(operations))?;
                self.batch(operations).map(Answer::Batch)
            }
            Request::Barrier => {
                self.make_time_durable();
                Ok(Answer::Barrier)
            }
            Request::Pull { subscription, max_count, lease } => {
                self.pull(subscription, *max_count, *lease, ticket).map(Answer::Leased)
            }
            Request::UpdateLeases { subscription, ids, lease } => {
                self.update_leases(subscription, ids, *lease).map(Answer::LeasesUpdated)
            }
            Request::Admin { change, etag, .. } => {
                self.administer(change, etag.as_deref())?;
                Ok(Answer::Administered(Arc::new(self.shard.clone())))
            }
        }
    }

    /// For an answer that rests on what has expired by now, though it changes nothing.
    fn make_time_durable(&mut self) {
        if self.stored.state.floor < self.now {
            self.effect = Effect::Durable;
        }
    }

    fn finish(mut self) -> Changes {
        if self.effect == Effect::Delete {
            return Changes::new(Arc::new(self.shard), Effect::Delete);
        }
        let items: Vec<_> = self.items.into_values().filter_map(Slot::into_change).collect();
        let (before, after) = (&self.stored.state, &mut self.shard.state);
        let changed = !(items.is_empty() && self.expirations.is_empty() && self.leases.is_empty());
        // A revision that was drawn has been shown, even if its item was deleted again.
        if changed || after.log != before.log || after.last_revision != before.last_revision {
            self.effect = Effect::Durable;
        }
        if self.effect == Effect::Durable {
            (after.floor, after.commit_time) = (self.now, self.now);
        }
        self.shard.forget_past_ttls();
        Changes {
            wake_time: Some(self.shard.wake_time(self.started, self.now)),
            expirations: self.expirations,
            items,
            removed_events: self.removed_events,
            leases: self.leases.into_values().collect(),
            ..Changes::new(Arc::new(self.shard), self.effect)
        }
    }
}
