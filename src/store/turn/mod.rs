//! One shard's turn: everything that is decided about it at one instant, for one commit.
//!
//! A turn purges a slice of what is due, ages the log, runs some commands, and deletes the events
//! that no one needs. It reads storage through its own uncommitted changes, so each command sees the
//! ones before it. It only reads the commands, so a turn that fails can be run again.

pub mod admin;
mod batch;
mod claims;
mod dead_letters;
mod feed;
pub mod indexes;
mod items;
mod leases;
mod log;
mod postdating;
mod purge;
mod share;
mod slot;
mod subscriptions;
mod unique;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use foldhash::fast::RandomState;
use indexmap::IndexMap;

pub use self::share::Share;
use self::{claims::Claims, slot::Slot};
use super::{
    command::{Answer, Command, Request},
    local::{Local, Locals},
    time::Time,
};
use crate::{
    clock::Clock,
    model::{Error, Event, ItemKey, Name, Probation, Reason, RequestUnits, Result, Sequence, Shard, Timestamp},
    storage::{Changes, Effect, FeedChanges, LeaseChange, Snapshot},
};

/// What the actor gives each turn.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub storage: &'a dyn Snapshot,
    pub locals: &'a Locals,
    pub time: &'a Time,
    pub share: Share,
}

pub struct Decision {
    pub changes: Changes,
    /// To the first few commands, in order. They must not be sent before the commit.
    pub answers: Vec<Result<Answer>>,
    pub bytes: usize,
    pub is_in_mass_expiry: bool,
    /// Whether it has left work that is due already.
    pub is_behind: bool,
}

struct Turn<'a> {
    storage: &'a dyn Snapshot,
    local: Arc<Local>,
    /// What reads had spent, and this turn has put in the budget.
    billed: RequestUnits,
    clock: &'a Clock,
    /// How long its conditions have taken to judge.
    judging: Duration,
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
    items: IndexMap<ItemKey, Slot, RandomState>,
    claims: Claims,
    /// Whether a write has left an item that is expired already.
    has_written_expired: bool,
    /// Whether the purge has taken many items, or as many as it may.
    is_in_mass_expiry: bool,
    expirations: Vec<Event>,
    leases: BTreeMap<(u64, Sequence), LeaseChange>,
    /// Events that have lost a lease, and so may no longer be needed.
    released: BTreeSet<Sequence>,
    removed_events: Vec<Event>,
    feed: FeedChanges,
}

/// Runs a shard's turn on the first few of `commands`.
pub fn take(context: Context, stored: &Shard, commands: &VecDeque<Command>) -> Result<Decision> {
    let mut turn = Turn::new(context, stored, context.time.read(stored.state.floor));
    let answers = turn.run(commands).inspect_err(|_| turn.abandon())?;
    Ok(turn.finish(answers))
}

impl<'a> Turn<'a> {
    fn new(context: Context<'a>, stored: &'a Shard, (now, probation): (Timestamp, Option<Probation>)) -> Self {
        let (local, mut shard) = (context.locals.get(stored), stored.clone());
        let budget = &mut shard.state.budget;
        budget.rewind(now);
        let billed = local.bill(budget);
        budget.refill(now);
        Self {
            storage: context.storage,
            local,
            billed,
            clock: context.time.clock(),
            judging: Duration::ZERO,
            stored,
            shard,
            now,
            probation,
            started: context.time.started(),
            share: context.share,
            bytes: 0,
            patch_bytes: 0,
            effect: if stored.heartbeat_time() <= now { Effect::Durable } else { Effect::Hint },
            items: IndexMap::default(),
            claims: Claims::default(),
            has_written_expired: false,
            is_in_mass_expiry: false,
            expirations: Vec::new(),
            leases: BTreeMap::new(),
            released: BTreeSet::new(),
            removed_events: Vec::new(),
            feed: FeedChanges::default(),
        }
    }

    fn run(&mut self, commands: &VecDeque<Command>) -> Result<Vec<Result<Answer>>> {
        let (count, keys) = self.share.choose(commands, &self.shard);
        let commands = commands.iter().take(count);
        let pulled = commands.clone().filter_map(|command| match &command.request {
            Request::Pull { subscription, .. } => Some(subscription),
            _ => None,
        });
        let pulled = BTreeSet::from_iter(pulled);
        self.before_commands(|subscription| pulled.contains(subscription))?;
        let operations = commands.clone().flat_map(|command| command.request.operations());
        self.load_items(keys, operations.clone())?;
        self.prefetch_for(operations)?;
        let mut answers = Vec::with_capacity(commands.len());
        for command in commands {
            if self.meets_unstored_expiry(command.request.operations()) {
                break;
            }
            match self.obey(command) {
                Err(error) if error.is_fault() => return Err(error),
                answer => answers.push(answer),
            }
            if self.bytes >= self.share.bytes {
                break;
            }
        }
        self.after_commands().map(|()| answers)
    }

    /// `is_shown` says whether the commands show a subscription's backlog.
    fn before_commands(&mut self, is_shown: impl Fn(&Name) -> bool) -> Result<()> {
        self.stored.settings.check_restored()?;
        self.follow_probation();
        self.trim_changes()?;
        self.purge()?;
        self.pass_over_early_events();
        self.trim()?;
        self.drop_backlogs(is_shown)?;
        self.find_dead_letters()
    }

    fn after_commands(&mut self) -> Result<()> {
        self.pass_over_early_events();
        self.redate()?;
        self.pass_over_items()?;
        self.pass_for_feed()?;
        self.delete_unneeded_events()
    }

    /// For a turn that will not be committed.
    fn abandon(&self) {
        self.local.unbill(self.billed);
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
            Request::BulkWrite(operations) => self.write_each(operations).map(Answer::BulkWritten),
            Request::Batch(operations) => {
                ticket.reserve_reply(self.reply_bytes(operations))?;
                self.batch(operations).map(Answer::Batch)
            }
            Request::DeleteItems { partition, after } => self.delete_items(partition, after.as_ref()),
            Request::Barrier => {
                self.make_time_durable();
                Ok(Answer::Done)
            }
            Request::Pull { subscription, max_count, lease, reply_bytes, is_for_push } => {
                if *is_for_push
                    && self.shard.subscriptions[self.shard.find_subscription(subscription)?].options.push.is_none()
                {
                    return Err(Error::new(Reason::InvalidPush, "the subscription has no push_endpoint"));
                }
                self.pull(subscription, *max_count, *lease, reply_bytes, ticket).map(Answer::Leased)
            }
            Request::UpdateLeases { subscription, ids, update } => {
                self.update_leases(subscription, ids, update).map(Answer::LeasesUpdated)
            }
            Request::Admit(filtered) => {
                self.admit(filtered);
                Ok(Answer::Done)
            }
            Request::Redrive { subscription, choice, drop } => self.redrive(subscription, choice, *drop),
            Request::Admin { .. } | Request::Join(_) => {
                Err(Error::internal("an admin's change had no turn of its own"))
            }
        }
    }

    /// For an answer that rests on what has expired by now, though it changes nothing.
    fn make_time_durable(&mut self) {
        if self.stored.state.floor < self.now {
            self.effect = Effect::Durable;
        }
    }

    fn finish(self, answers: Vec<Result<Answer>>) -> Decision {
        let Self { bytes, is_in_mass_expiry, now, .. } = self;
        let changes = self.into_changes();
        let is_behind = changes.wake_time.is_some_and(|time| time <= now);
        Decision { changes, answers, bytes, is_in_mass_expiry, is_behind }
    }

    fn into_changes(mut self) -> Changes {
        if self.effect == Effect::Delete {
            return Changes::new(Arc::new(self.shard), Effect::Delete);
        }
        let (entries, feed) = (self.take_entry_changes(), self.take_feed_changes());
        let mut items = Vec::with_capacity(self.items.len());
        items.extend(self.items.into_values().filter_map(Slot::into_change));
        let (before, after) = (&self.stored.state, &mut self.shard.state);
        let changed =
            !(items.is_empty() && entries.is_empty() && self.expirations.is_empty() && self.leases.is_empty());
        // A revision that was drawn has been shown, even if its item was deleted again.
        if changed
            || (after.log, after.feed) != (before.log, before.feed)
            || after.last_revision != before.last_revision
        {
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
            entries,
            removed_events: self.removed_events,
            feed,
            leases: self.leases.into_values().collect(),
            ..Changes::new(Arc::new(self.shard), self.effect)
        }
    }
}
