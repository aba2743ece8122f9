//! The actor's step: take some containers, decide, commit once, and only then reply.
//!
//! The actor holds no state of its own. Each turn starts from the record that storage supplies
//! under its lock, so a failed commit leaves nothing to undo, and other nodes may take turns too.

use std::time::{Duration, Instant};

use super::{
    Shared,
    command::Command,
    mailbox::Work,
    turn::{self, Decision, Share},
};
use crate::{
    model::{Error, Result, Timestamp},
    storage::{Effect, Lock, Transaction},
};

/// What one step does at most, shared evenly among its containers. Each still gets one command.
const STEP: Share = Share { commands: usize::MAX, weight: 1024, purge: 512, bytes: 4 << 20 };
/// How long a container's background work rests after a fault.
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// A step that is decided, and not yet committed.
pub struct Step<'a> {
    shared: &'a Shared,
    transaction: Result<Box<dyn Transaction>>,
    works: Vec<Work>,
    /// With each one's place in `works`.
    decisions: Vec<(usize, Decision)>,
}

pub fn run(shared: &Shared) {
    while shared.mailbox.wait(&shared.time) {
        if let Some(step) = Step::decide(shared) {
            step.commit();
        }
    }
}

impl<'a> Step<'a> {
    /// `None` if no container is ready.
    pub fn decide(shared: &'a Shared) -> Option<Self> {
        let mut works = shared.mailbox.take(shared.time.now(), shared.traits.containers_per_transaction);
        if works.is_empty() {
            return None;
        }
        let share = STEP.divided(works.len());
        let mut transaction = shared.storage.begin();
        let (mut decisions, mut bytes) = (Vec::new(), 0);
        for (place, work) in works.iter_mut().enumerate() {
            if bytes >= STEP.bytes {
                work.skipped = true;
                continue;
            }
            let decision = match &mut transaction {
                Ok(transaction) => take_turn(shared, &mut **transaction, work, share),
                Err(error) => Err(error.clone()),
            };
            match decision {
                Ok(None) => {}
                Ok(Some(decision)) => {
                    bytes += decision.bytes;
                    decisions.push((place, decision));
                }
                Err(error) => fail(shared, work, &error),
            }
        }
        Some(Self { shared, transaction, works, decisions })
    }

    pub fn commit(self) {
        let Self { shared, transaction, mut works, decisions } = self;
        let (mut changes, mut results) = (Vec::new(), Vec::new());
        for (place, decision) in decisions {
            let deadlines: Vec<Timestamp> = decision.changes.expirations.iter().map(|event| event.deadline).collect();
            results.push((
                place,
                decision.changes.container.clone(),
                decision.changes.effect,
                deadlines,
                decision.replies,
            ));
            changes.push(decision.changes);
        }

        let start = Instant::now();
        let durable = changes.iter().any(|changes| changes.effect != Effect::Hint);
        let outcome = transaction.and_then(|transaction| transaction.commit(changes));
        if durable && outcome.is_ok() {
            shared.timings.commit.observe(start.elapsed().as_secs_f64());
        }

        let now = shared.time.now();
        for (place, container, effect, deadlines, replies) in results {
            match &outcome {
                Ok(()) if effect == Effect::Delete => shared.hubs.remove(&container.name),
                Ok(()) => {
                    shared.hubs.publish(&container);
                    for deadline in deadlines {
                        shared.timings.expiry_lag.observe(now.since(deadline).as_secs_f64());
                    }
                }
                Err(error) => rest(shared, &mut works[place], error),
            }
            replies.send(&outcome);
        }
        shared.mailbox.give_back(works);
    }
}

/// `None` if there is nothing to commit: the container is absent, or locked by another node.
fn take_turn(
    shared: &Shared,
    transaction: &mut dyn Transaction,
    work: &mut Work,
    share: Share,
) -> Result<Option<Decision>> {
    let decision = match transaction.lock(&work.name, work.commands.front().is_some_and(Command::creates))? {
        Lock::Held(container) => {
            let share = Share { commands: shared.mailbox.top_up(work), ..share };
            Some(turn::take(shared, transaction, container, &mut work.commands, share)?)
        }
        Lock::Absent => turn::take_absent(shared, &work.name, &mut work.commands),
        Lock::Busy => {
            work.wake_time = Some(shared.time.now());
            return Ok(None);
        }
    };
    work.wake_time = decision.as_ref().and_then(|decision| decision.changes.wake_time);
    Ok(decision)
}

/// Refuses a container's waiting commands, none of which has had any effect.
fn fail(shared: &Shared, work: &mut Work, error: &Error) {
    work.commands.drain(..).for_each(|command| command.refuse(error.clone()));
    rest(shared, work, error);
}

fn rest(shared: &Shared, work: &mut Work, error: &Error) {
    // While storage as a whole is failing, that has been logged once, and is enough.
    if *shared.health.borrow() == super::Health::Serving {
        tracing::error!(container = ?&*work.name, %error, "a step failed");
    }
    work.wake_time = Some(shared.time.now() + RETRY_DELAY);
}
