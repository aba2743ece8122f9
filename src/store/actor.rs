//! The actor's step: take some shards, decide, commit once, and only then reply.
//!
//! The actor holds no state of its own. Each turn starts from the shard that storage supplies under
//! its lock, so a failed commit leaves nothing to undo, and other nodes may take turns too.
//!
//! Under a heavy load it decides the next step while it waits for the disk, from the state that the commit will
//! leave. That step is committed only after this one, so nothing that rests on either is shown before it is durable.
//!
//! Steps run in two lanes. Every shard starts in the fast one, where a step is short. A turn that
//! meets long work there, such as a patch of a large item or a walk over many tombstones, is dropped
//! and run again in the slow lane, which has threads of its own. So it holds up no other shard.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::sync::watch;

use super::{
    chores::Chores,
    command::{Answer, Command},
    local::Locals,
    mailbox::{Mailbox, Postponed, Work},
    time::Time,
    turn::{self, Context, Decision, Share},
};
use crate::{
    model::{Error, Result, Shard, Timestamp},
    storage::{Changes, Effect, Lane, Lock, Storage, Transaction},
};

/// What one step does at most, shared among its shards. Each still gets one command.
/// Larger steps would make bulk writes a little faster, and every other shard wait longer behind them.
const STEP: Share = Share { commands: usize::MAX, weight: 1024, purge: 512, bytes: 4 << 20, lane: Lane::Fast };
/// A step that has been deciding for this long, as on a slow disk, takes no further shard.
const LONGEST_DECISION: Duration = Duration::from_millis(10);
/// How long a shard's background work rests after a fault.
const RETRY_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Serving,
    /// Some shards cannot be reached. No other node would do better, so this one goes on serving the rest.
    Degraded,
    /// Commits fail. A database may come back; a disk needs a restart.
    Failing,
    /// One of the store's threads has panicked.
    Dead,
}

pub struct Actor {
    pub storage: Arc<dyn Storage>,
    pub time: Arc<Time>,
    pub mailbox: Arc<Mailbox>,
    pub locals: Arc<Locals>,
    pub chores: Chores,
    pub health: watch::Sender<Health>,
    pub commit_seconds: Histogram,
    /// From an item's deadline until its expiration is durable.
    pub expiry_lag_seconds: Histogram,
}

/// A step that is decided, and not yet committed.
pub struct Step<'a> {
    actor: &'a Actor,
    transaction: Result<Box<dyn Transaction>>,
    works: Vec<Work>,
    /// With each one's index in `works`.
    decisions: Vec<(usize, Decision)>,
}

impl Actor {
    pub fn new(storage: Arc<dyn Storage>, time: Time) -> Self {
        let mailbox = Arc::new(Mailbox::default());
        let seconds = || Histogram::new(exponential_buckets(0.000_25, 2.0, 20));
        Self {
            locals: Arc::new(Locals::new(mailbox.clone(), storage.traits().shared)),
            storage,
            time: Arc::new(time),
            mailbox,
            chores: Chores::default(),
            health: watch::Sender::new(Health::Serving),
            commit_seconds: seconds(),
            expiry_lag_seconds: seconds(),
        }
    }

    /// Makes steps until the mailbox is closed.
    pub fn run(&self, lane: Lane) {
        while self.mailbox.wait(lane, &self.time) {
            let mut next = self.decide(lane);
            while let Some(step) = next {
                next = step.commit_and_decide(if lane == Lane::Fast { Overlap::UnderLoad } else { Overlap::Never });
            }
        }
    }

    /// Makes one last step, for a heartbeat that is due, and closes storage. No step may be under way.
    pub fn finish(&self) {
        if *self.health.borrow() == Health::Serving {
            self.decide(Lane::Fast).into_iter().for_each(Step::commit);
        }
        if let Err(error) = self.storage.close() {
            tracing::debug!(%error, "statistics were not saved");
        }
    }

    /// `None` if no shard is ready.
    pub fn decide(&self, lane: Lane) -> Option<Step<'_>> {
        self.decide_in(lane, || self.storage.begin(lane))
    }

    fn decide_in(&self, lane: Lane, begin: impl FnOnce() -> Result<Box<dyn Transaction>>) -> Option<Step<'_>> {
        let traits = self.storage.traits();
        let most = if lane == Lane::Fast { traits.shards_per_transaction } else { 1 };
        let leads = traits.shared && most > 1;
        let (mut works, is_gathered) = self.mailbox.take(lane, self.time.now(), most, leads);
        let is_leader = works.first().map(|first| leads && first.is_light())?;
        let mut transaction = begin();
        if let (Ok(open), [only]) = (&transaction, &works[..])
            && traits.shared
            && only.is_light()
        {
            open.read_ahead(only.wanted().collect());
        }
        if is_leader {
            transaction = transaction.and_then(|mut open| self.lead(&mut *open, &mut works, most).map(|()| open));
        }
        // Commands that came later would need reads of their own.
        let tops_up = !is_leader || works.len() == 1;
        let (count, slots) = (works.len(), works.iter().map(Work::slots).sum());
        let (mut decisions, mut bytes) = (Vec::new(), 0);
        let end = self.time.clock().read().monotonic + LONGEST_DECISION;
        let together = if is_gathered { works.len() } else { 1 };
        for (index, group) in works.chunks_mut(together).enumerate() {
            if index > 0 && (bytes >= STEP.bytes || self.time.clock().read().monotonic > end) {
                group.iter_mut().for_each(|work| work.postponed = Some(Postponed::StepWasFull));
                continue;
            }
            let share = Share { lane, ..STEP.divided(count, group[0].slots(), slots) };
            let decided = match &mut transaction {
                Ok(transaction) => self.take_turns(&mut **transaction, group, share, tops_up),
                Err(error) => Err(error.clone()),
            };
            match decided {
                Ok(decided) => {
                    for ((index, work), decision) in (index..).zip(group).zip(decided) {
                        (work.wake_time, bytes) = (self.wake_time(&decision.changes), bytes + decision.bytes);
                        (work.goes_alone, work.is_behind) = (decision.is_in_mass_expiry, decision.is_behind);
                        decisions.push((index, decision));
                    }
                }
                Err(error) if error.is_slow_path() => {
                    group.iter_mut().for_each(|work| work.postponed = Some(Postponed::NeedsSlowLane));
                }
                // None of the commands has had any effect.
                Err(error) => {
                    for work in group {
                        work.refuse(&error, work.is_at_change(together));
                        self.rest(work, &error);
                    }
                }
            }
        }
        Some(Step { actor: self, transaction, works, decisions })
    }

    /// Waits for the lock of the one shard in `works`, and adds the lightly loaded ones that are ready and free
    /// by then. So none waits behind another's lock. One that was not free leads next, and so cannot starve.
    fn lead(&self, transaction: &mut dyn Transaction, works: &mut Vec<Work>, most: usize) -> Result<()> {
        if !matches!(transaction.lock(&works[0].name, false)?, Lock::Held(_)) {
            return Ok(());
        }
        let others = self.mailbox.take_along(&mut works[0], self.time.now(), most - 1);
        if others.is_empty() {
            return Ok(());
        }
        works.extend(others);
        transaction.read_ahead(works.iter().flat_map(Work::wanted).collect());
        let mut held = transaction.lock_free(&Vec::from_iter(works.iter().map(|work| work.name.clone())))?.into_iter();
        let mut skipped: Vec<_> = works.extract_if(.., |_| held.next() == Some(false)).collect();
        skipped.iter_mut().for_each(|work| work.postponed = Some(Postponed::StepWasFull));
        if !skipped.is_empty() {
            self.mailbox.give_back(skipped);
        }
        Ok(())
    }

    /// `group` is one shard, or all that have gathered for an admin's change. There is a decision for
    /// each, or for none if one is absent or locked by another node.
    fn take_turns(
        &self,
        transaction: &mut dyn Transaction,
        group: &mut [Work],
        mut share: Share,
        tops_up: bool,
    ) -> Result<Vec<Decision>> {
        let creating = group[0].commands.front().is_some_and(|command| command.request.creation().is_some());
        let mut stored = Vec::new();
        // In order, so that two nodes cannot each hold a lock that the other needs.
        for index in 0..group.len() {
            match transaction.lock(&group[index].name, creating && stored.is_empty())? {
                Lock::Held(shard) => stored.push(shard),
                Lock::Absent => group[index].wake_time = None,
                Lock::Busy => {
                    group.iter_mut().for_each(|work| (work.wake_time, work.goes_alone) = (Some(self.time.now()), true));
                    return Ok(Vec::new());
                }
            }
        }
        if let ([work], [_], true) = (&mut *group, &stored[..], tops_up) {
            share.commands = self.mailbox.top_up(work);
        }
        let context = Context { storage: &*transaction, locals: &self.locals, time: &self.time, share };
        if group[0].is_at_change(group.len()) {
            return turn::admin::administer(context, &stored, group);
        }
        match stored.first() {
            Some(shard) => Ok(vec![turn::take(context, shard, &group[0].commands)?]),
            None => {
                group[0].refuse(&Error::container_not_found(&group[0].name.container), false);
                Ok(Vec::new())
            }
        }
    }

    /// Nodes that all woke for each of a shard's deadlines would queue for its lock, and all but one find nothing to do.
    fn wake_time(&self, Changes { wake_time, effect, shard, .. }: &Changes) -> Option<Timestamp> {
        wake_time.filter(|_| *effect != Effect::Hint || !self.locals.can_leave_to_another_node(shard, &self.time))
    }

    fn rest(&self, work: &mut Work, error: &Error) {
        // An outage has been logged once, and that is enough.
        if *self.health.borrow() == Health::Serving {
            tracing::error!(container = ?&*work.name.container, shard = work.name.number, %error, "a step failed");
        }
        (work.wake_time, work.goes_alone) = (Some(self.time.now() + RETRY_DELAY), true);
    }
}

/// When a step decides the next one while it waits for the disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Overlap {
    Never,
    /// When enough commands are waiting to fill half a step. With fewer, the next step does better to gather more
    /// during the sync.
    UnderLoad,
    #[cfg(test)]
    Always,
}

/// What is left to do for one shard once its changes are committed.
struct Decided {
    /// Its index among the step's works.
    index: usize,
    shard: Arc<Shard>,
    effect: Effect,
    /// Those of its expirations.
    deadlines: Vec<Timestamp>,
    answered: Vec<(Command, Result<Answer>)>,
}

impl Decided {
    /// Whether the next step may be decided before this is durable. Not after an admin's change: that a container
    /// exists, or does not, is answered at once. Nor with a provisioned budget, whose copy for readers must follow
    /// each commit before the next turn bills it.
    fn can_be_built_on(&self) -> bool {
        self.shard.settings.throughput.is_serverless()
            && self.answered.iter().all(|(command, _)| command.request.rendezvous().is_none())
    }
}

impl Step<'_> {
    pub fn commit(self) {
        self.commit_and_decide(Overlap::Never);
    }

    /// Returns the next step, if it has decided that meanwhile.
    pub fn commit_and_decide(self, overlap: Overlap) -> Option<Self> {
        let Self { actor, transaction, mut works, decisions } = self;
        let (mut all_changes, mut results) = (Vec::new(), Vec::new());
        for (index, Decision { changes, answers, .. }) in decisions {
            let Changes { shard, effect, expirations, .. } = &changes;
            let deadlines: Vec<Timestamp> =
                expirations.iter().map(|event| event.deadline.max(event.item.update_time)).collect();
            let answered: Vec<_> = works[index].commands.drain(..answers.len()).zip(answers).collect();
            results.push(Decided { index, shard: shard.clone(), effect: *effect, deadlines, answered });
            all_changes.push(changes);
        }

        let (start, mut next) = (Instant::now(), None);
        let durable = all_changes.iter().any(|changes| changes.effect != Effect::Hint);
        let is_wanted = match overlap {
            Overlap::UnderLoad if actor.storage.traits().shared => false,
            Overlap::UnderLoad => actor.mailbox.waiting_weight(&works, STEP.weight) >= STEP.weight / 2,
            _ => overlap != Overlap::Never,
        };
        let overlaps = is_wanted && results.iter().all(Decided::can_be_built_on);
        let outcome = transaction.and_then(|transaction| match overlaps {
            false => transaction.commit(all_changes),
            true => transaction.commit_overlapping(all_changes, &mut |transaction| {
                actor.mailbox.give_back(std::mem::take(&mut works));
                next = actor.decide_in(Lane::Fast, || Ok(transaction));
            }),
        });
        if durable && outcome.is_ok() {
            actor.commit_seconds.observe(start.elapsed().as_secs_f64());
        }

        let now = actor.time.now();
        for Decided { index, shard, effect, deadlines, answered } in results {
            match &outcome {
                Ok(()) if effect == Effect::Delete => actor.locals.remove(shard.name()),
                Ok(()) => {
                    actor.locals.publish(&shard, effect == Effect::Durable);
                    actor.chores.follow(&shard, now);
                    for deadline in deadlines {
                        actor.expiry_lag_seconds.observe(now.since(deadline).as_secs_f64());
                    }
                }
                // After an overlap the shards have been given back already, and `works` is empty.
                Err(error) => works.get_mut(index).into_iter().for_each(|work| actor.rest(work, error)),
            }
            // A refusal waits for the commit too, since it may rest on an earlier command's change.
            answered.into_iter().for_each(|(command, answer)| command.answer(outcome.clone().and(answer)));
        }
        // What was decided on top of a failed commit is dropped. Its commands have had no effect, and are run again.
        if let Err(error) = &outcome
            && let Some(dropped) = next.take()
        {
            works = dropped.works;
            works.iter_mut().for_each(|work| actor.rest(work, error));
        }
        actor.mailbox.give_back(works);
        next
    }
}
