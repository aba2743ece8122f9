//! What waits for the actor: a queue of commands and a timer for each shard.
//!
//! Shards with work take turns in the order in which they became ready, so a busy one cannot crowd
//! out another. A shard is with at most one of the actor's threads at a time. The mailbox sets no
//! bound of its own: each command's ticket holds its share of memory.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use super::{command::Command, time::Time};
use crate::{
    model::{Error, Name, Result, Timestamp},
    storage::Lane,
};

/// A group of commands is not split below this, since each part costs a sync.
const SMALLEST_SPLIT: usize = 32;
/// The actor looks at the clock at least this often, in case it has stepped or the machine has slept.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Mailbox {
    state: Mutex<State>,
    /// By [`Lane`].
    changed: [Condvar; 2],
}

#[derive(Default)]
struct State {
    queues: HashMap<Name, Queue>,
    /// By [`Lane`].
    ready: [VecDeque<Name>; 2],
    timers: BTreeSet<(Timestamp, Name)>,
    closed: bool,
}

#[derive(Default)]
struct Queue {
    commands: VecDeque<Command>,
    /// How many commands the last turn was offered.
    last_offer: usize,
    /// In `ready`, or with the actor.
    active: bool,
    /// In `timers`, unless the queue is active.
    timer: Option<Timestamp>,
}

/// A shard that the actor has taken. It gives back the commands that it did not get to.
pub struct Work {
    pub name: Name,
    pub commands: VecDeque<Command>,
    pub wake_time: Option<Timestamp>,
    pub postponed: Option<Postponed>,
}

/// Why a shard did not have its turn.
#[derive(Clone, Copy)]
pub enum Postponed {
    /// It goes first in the next step.
    StepWasFull,
    NeedsSlowLane,
}

impl Mailbox {
    /// The commands stay in order.
    pub fn send(&self, name: &Name, commands: impl IntoIterator<Item = Command>) -> Result<()> {
        let state = &mut *self.state.lock();
        if state.closed {
            return Err(Error::shutting_down());
        }
        let queue = state.queues.entry(name.clone()).or_default();
        queue.commands.extend(commands);
        if !std::mem::replace(&mut queue.active, true) {
            if let Some(time) = queue.timer {
                state.timers.remove(&(time, name.clone()));
            }
            state.ready[Lane::Fast as usize].push_back(name.clone());
            self.changed[Lane::Fast as usize].notify_one();
        }
        Ok(())
    }

    /// Gives a shard a turn by `time`.
    pub fn wake_by(&self, name: &Name, time: Timestamp) {
        self.state.lock().set_timer(name, time);
        self.changed[Lane::Fast as usize].notify_one();
    }

    /// Has the actor look at the clock.
    pub fn nudge(&self) {
        let _state = self.state.lock();
        self.changed[Lane::Fast as usize].notify_all();
    }

    /// Refuses the commands that are waiting, and all later ones.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        // In a fixed order, so that a simulation's seed repeats itself.
        let queues: BTreeMap<_, _> = state.queues.iter_mut().collect();
        for command in queues.into_values().flat_map(|queue| queue.commands.drain(..)) {
            command.answer(Err(Error::shutting_down()));
        }
        self.changed.iter().for_each(|changed| _ = changed.notify_all());
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().closed
    }

    /// Blocks until some shard is ready, or returns false because the mailbox has closed.
    pub fn wait(&self, lane: Lane, time: &Time) -> bool {
        let (mut state, changed) = (self.state.lock(), &self.changed[lane as usize]);
        while !state.closed {
            if lane == Lane::Fast {
                state.fire_timers(time.now());
            }
            if !state.ready[lane as usize].is_empty() {
                return true;
            }
            if lane == Lane::Slow {
                changed.wait(&mut state);
                continue;
            }
            let next = state.timers.first().filter(|_| time.clock().manual().is_none());
            let sleep = next.map_or(LONGEST_SLEEP, |(next, _)| time.until(*next).min(LONGEST_SLEEP));
            changed.wait_for(&mut state, sleep);
        }
        false
    }

    /// Takes up to `most` of the shards that are ready at `now`.
    pub fn take(&self, lane: Lane, now: Timestamp, most: usize) -> Vec<Work> {
        let state = &mut *self.state.lock();
        state.fire_timers(now);
        let ready = &mut state.ready[lane as usize];
        let taken = ready.drain(..most.min(ready.len())).map(|name| {
            let queue = state.queues.entry(name.clone()).or_default();
            Work { name, commands: std::mem::take(&mut queue.commands), wake_time: queue.timer.take(), postponed: None }
        });
        let taken = taken.collect();
        if !state.ready[Lane::Fast as usize].is_empty() {
            self.changed[Lane::Fast as usize].notify_one();
        }
        taken
    }

    /// Adds the commands that came while the actor waited for the shard's lock, and returns how many
    /// the turn should run.
    ///
    /// That is about half of those in circulation: the ones waiting, and the ones last answered,
    /// whose callers are about to send more. With all of them in one group, the network would rest
    /// while the actor works, and the actor while the network does.
    pub fn top_up(&self, work: &mut Work) -> usize {
        let mut state = self.state.lock();
        let queue = state.queues.entry(work.name.clone()).or_default();
        work.commands.append(&mut queue.commands);
        let waiting = work.commands.len();
        queue.last_offer = waiting.min(SMALLEST_SPLIT.max((waiting + queue.last_offer).div_ceil(2)));
        queue.last_offer
    }

    pub fn give_back(&self, works: Vec<Work>) {
        let state = &mut *self.state.lock();
        // In reverse, so that those for which the step had no room keep their order at the front.
        for Work { name, mut commands, wake_time, postponed } in works.into_iter().rev() {
            if state.closed {
                commands.drain(..).for_each(|command| command.answer(Err(Error::shutting_down())));
            }
            let queue = state.queues.entry(name.clone()).or_default();
            if !commands.is_empty() {
                commands.append(&mut queue.commands);
                queue.commands = commands;
            }
            queue.timer = queue.timer.into_iter().chain(wake_time).min();
            queue.active = postponed.is_some() || !queue.commands.is_empty();
            match (postponed, queue.timer) {
                (Some(Postponed::StepWasFull), _) => state.ready[Lane::Fast as usize].push_front(name),
                (Some(Postponed::NeedsSlowLane), _) => {
                    state.ready[Lane::Slow as usize].push_back(name);
                    self.changed[Lane::Slow as usize].notify_one();
                }
                _ if queue.active => state.ready[Lane::Fast as usize].push_back(name),
                (_, Some(time)) => drop(state.timers.insert((time, name))),
                (_, None) => drop(state.queues.remove(&name)),
            }
        }
        self.changed[Lane::Fast as usize].notify_one();
    }
}

impl State {
    fn set_timer(&mut self, name: &Name, time: Timestamp) {
        let queue = self.queues.entry(name.clone()).or_default();
        if queue.timer.is_some_and(|timer| timer <= time) {
            return;
        }
        let earlier = queue.timer.replace(time);
        if !queue.active {
            if let Some(earlier) = earlier {
                self.timers.remove(&(earlier, name.clone()));
            }
            self.timers.insert((time, name.clone()));
        }
    }

    fn fire_timers(&mut self, now: Timestamp) {
        while self.timers.first().is_some_and(|(time, _)| *time <= now)
            && let Some((_, name)) = self.timers.pop_first()
        {
            self.queues.entry(name.clone()).or_default().active = true;
            self.ready[Lane::Fast as usize].push_back(name);
        }
    }
}
