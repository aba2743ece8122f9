//! What waits for the actor: a queue of commands and a timer for each shard.
//!
//! Shards with work take turns in the order in which they became ready, so a busy one cannot crowd
//! out another. Those that only a timer has woken become ready [a few at a time](super::overdue).
//! A shard is with at most one of the actor's threads at a time. The mailbox sets no bound of its
//! own: each command's ticket holds its share of memory.
//!
//! On storage that other nodes share, a transaction costs round trips, so lightly loaded shards share one. The
//! first of them *leads* it, and the others [wait](super::linger) for it to take them along, or to end. A shard that
//! needs a transaction of its own does not wait, and nor do enough light ones to fill another.
//!
//! An admin's change needs all of a container's shards. It has a place in each one's queue, and a shard
//! that comes to it is set aside until the last has. Those places are taken at one moment, so any two
//! changes are in the same order in every queue, and neither can wait for the other.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::{
    command::Command,
    linger::Linger,
    overdue::{Overdue, Place, Waiting},
    time::Time,
};
use crate::{
    model::{Error, Operation, Result, ShardName, Timestamp},
    storage::{Lane, Wanted},
};

/// A group of commands is not split below this, since each part costs a sync.
const SMALLEST_SPLIT: usize = 32;
/// A shard is lightly loaded if its commands weigh less than this, and have fewer bytes than that.
const LIGHT_WEIGHT: usize = 32;
const LIGHT_BYTES: usize = 128 << 10;
/// When this many shards are ready or overdue, they do not wait for a leader.
const CROWD: usize = 32;
/// How many slots the ready shards that only a timer has woken may fill: one step's worth.
const TIMER_SLOTS: usize = 128;
/// A shard that is behind fills this many and any other one, so that its turn does enough to be worth its overhead.
const SLOTS_WHEN_BEHIND: usize = 8;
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
    queues: HashMap<ShardName, Queue>,
    /// By [`Lane`].
    ready: [VecDeque<ShardName>; 2],
    timers: BTreeSet<(Timestamp, ShardName)>,
    overdue: Overdue,
    /// The sum of the queues' `filled_slots`.
    filled_slots: usize,
    linger: Linger,
    /// A time by which some sleeping thread will look at the shards that wait for a leader.
    alarm: Option<Instant>,
    closed: bool,
}

#[derive(Default)]
struct Queue {
    commands: VecDeque<Command>,
    /// How many commands the last turn was offered.
    last_offer: usize,
    /// In `overdue` or `ready`, with the actor, or set aside.
    active: bool,
    /// In `timers`, unless the queue is active.
    timer: Option<Timestamp>,
    place_in_overdue: Option<Place>,
    /// Zero unless it has gone from `overdue` to `ready`, and is still there.
    filled_slots: usize,
    /// If its turns have been leaving work that was due: the timer that the first of them set.
    behind_since: Option<Timestamp>,
    goes_alone: bool,
}

/// A shard that the actor has taken. It gives back the commands that it did not get to.
pub struct Work {
    pub name: ShardName,
    pub commands: VecDeque<Command>,
    pub wake_time: Option<Timestamp>,
    pub postponed: Option<Postponed>,
    /// Its next turn is likely to be long or to fail, and should share no transaction.
    pub goes_alone: bool,
    /// Its last turn left work that was due.
    pub is_behind: bool,
    /// When it got its lock, if it leads.
    led_since: Option<Instant>,
}

fn is_light(commands: &VecDeque<Command>) -> bool {
    let (mut weight, mut bytes) = (0, 0);
    commands.iter().all(|Command { request, .. }| {
        weight += request.weight();
        bytes += request.operations().iter().map(Operation::bytes).sum::<usize>();
        weight < LIGHT_WEIGHT && bytes < LIGHT_BYTES && !request.needs_own_turn()
    })
}

fn slots(is_behind: bool) -> usize {
    if is_behind { SLOTS_WHEN_BEHIND } else { 1 }
}

impl Work {
    /// Its part of a step's background work, against those of the others.
    pub fn slots(&self) -> usize {
        slots(self.is_behind)
    }

    pub fn is_light(&self) -> bool {
        !self.goes_alone && is_light(&self.commands)
    }

    /// The items that its commands will read.
    pub fn wanted(&self) -> impl Iterator<Item = Wanted> {
        self.commands.iter().flat_map(|command| command.request.operations()).map(|operation| Wanted {
            shard: self.name.clone(),
            key: operation.key().clone(),
            with_body: operation.may_read_body(),
        })
    }

    /// Answers the commands up to the next change by an admin, which may create the container, and
    /// must leave all of its queues together.
    pub fn refuse(&mut self, error: &Error, is_gathered: bool) {
        let rest = self.commands.iter().skip(is_gathered.into());
        let count =
            usize::from(is_gathered) + rest.take_while(|command| command.request.rendezvous().is_none()).count();
        for command in self.commands.drain(..count) {
            let error = if command.is_abandoned() { Error::timed_out() } else { error.clone() };
            command.answer(Err(error));
        }
    }

    /// Whether its next command is an admin's change to this many shards.
    pub fn is_at_change(&self, shard_count: usize) -> bool {
        let rendezvous = self.commands.front().and_then(|command| command.request.rendezvous());
        rendezvous.is_some_and(|rendezvous| usize::from(rendezvous.shard_count) == shard_count)
    }
}

/// Why a shard did not have its turn.
#[derive(Clone, Copy)]
pub enum Postponed {
    /// It goes first in the next step.
    StepWasFull,
    NeedsSlowLane,
}

impl Mailbox {
    /// Queues commands for some shards, all at one moment. Those of one shard stay in order.
    pub fn send<C: IntoIterator<Item = Command>>(&self, sent: impl IntoIterator<Item = (ShardName, C)>) -> Result<()> {
        let state = &mut *self.state.lock();
        if state.closed {
            return Err(Error::shutting_down());
        }
        for (name, commands) in sent {
            let queue = state.queues.entry(name.clone()).or_default();
            queue.commands.extend(commands);
            let was_overdue = queue.place_in_overdue.take().and_then(|place| state.overdue.remove(place)).is_some();
            if !std::mem::replace(&mut queue.active, true) || was_overdue {
                if let Some(time) = queue.timer {
                    state.timers.remove(&(time, name.clone()));
                }
                state.ready[Lane::Fast as usize].push_back(name);
            }
        }
        self.call_thread(state);
        Ok(())
    }

    /// Gives a shard a turn by `time`.
    pub fn wake_by(&self, name: &ShardName, time: Timestamp) {
        if self.state.lock().set_timer(name, time) {
            self.changed[Lane::Fast as usize].notify_one();
        }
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
            // Read first, so that the wait cannot end unnoticed between the two.
            let alarm = state.linger.end().filter(|_| !state.ready[Lane::Fast as usize].is_empty());
            if state.next_ready(lane).is_some() {
                return true;
            }
            if lane == Lane::Slow {
                changed.wait(&mut state);
                continue;
            }
            let next = state.timers.first().filter(|_| time.clock().manual().is_none());
            let sleep = next.map_or(LONGEST_SLEEP, |(next, _)| time.until(*next).min(LONGEST_SLEEP));
            let wake = Instant::now() + sleep;
            state.alarm = alarm.or(state.alarm);
            changed.wait_until(&mut state, alarm.map_or(wake, |alarm| alarm.min(wake)));
            state.alarm.take_if(|set| Some(*set) == alarm);
        }
        false
    }

    /// Takes up to `most` of the shards that are ready at `now`, or else all the shards of one container
    /// that have come to an admin's change. In that case it also returns true. With `leads` it takes one
    /// shard, which becomes the leader if it is lightly loaded.
    pub fn take(&self, lane: Lane, now: Timestamp, most: usize, leads: bool) -> (Vec<Work>, bool) {
        let state = &mut *self.state.lock();
        state.fire_timers(now);
        let most = if leads { 1 } else { most };
        let (mut taken, mut is_gathered) = (Vec::<Work>::new(), false);
        while taken.len() < most
            && !is_gathered
            && let Some(name) = state.next_ready(lane).and_then(|index| state.ready[lane as usize].remove(index))
        {
            let first = state.queues.get(&name).and_then(|queue| queue.commands.front());
            match first.and_then(|command| command.request.rendezvous()).filter(|each| each.shard_count > 1) {
                None => taken.push(state.work(name)),
                Some(rendezvous) if rendezvous.arrived.load(Relaxed) + 1 < rendezvous.shard_count => {
                    rendezvous.arrived.fetch_add(1, Relaxed);
                    state.free_slots(&name);
                }
                Some(_) if !taken.is_empty() => {
                    state.ready[lane as usize].push_front(name);
                    break;
                }
                Some(rendezvous) => {
                    // If the step does not get to the change, they gather again.
                    rendezvous.arrived.store(0, Relaxed);
                    taken =
                        (0..rendezvous.shard_count).map(|number| state.work(name.container.shard(number))).collect();
                    is_gathered = true;
                }
            }
        }
        if let Some(leader) = taken.first().filter(|first| leads && first.is_light()) {
            state.linger.start(&leader.name);
        }
        self.call_thread(state);
        if !state.ready[Lane::Slow as usize].is_empty() {
            self.changed[Lane::Slow as usize].notify_one();
        }
        (taken, is_gathered)
    }

    /// Takes the lightly loaded among the next `most` shards, for a leader that has its lock and is still so itself.
    pub fn take_along(&self, leader: &mut Work, now: Timestamp, most: usize) -> Vec<Work> {
        let state = &mut *self.state.lock();
        leader.commands.append(&mut state.queues.entry(leader.name.clone()).or_default().commands);
        if !leader.is_light() {
            state.linger.stop(&leader.name);
            self.call_thread(state);
            return Vec::new();
        }
        leader.led_since = Some(Instant::now());
        state.linger.start(&leader.name);
        state.fire_timers(now);
        let ready = &mut state.ready[Lane::Fast as usize];
        let (light, others): (Vec<_>, Vec<_>) =
            ready.drain(..most.min(ready.len())).partition(|name| state.queues.get(name).is_some_and(Queue::is_light));
        others.into_iter().rev().for_each(|name| ready.push_front(name));
        self.call_thread(state);
        light.into_iter().map(|name| state.work(name)).collect()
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

    /// The weight of the commands that wait for these shards, and for those that are ready. It stops counting at `most`.
    pub fn waiting_weight(&self, taken: &[Work], most: usize) -> usize {
        let state = self.state.lock();
        let names = taken.iter().map(|work| &work.name).chain(&state.ready[Lane::Fast as usize]).take(most);
        let queued = names.filter_map(|name| state.queues.get(name)).flat_map(|queue| &queue.commands);
        let commands = taken.iter().flat_map(|work| &work.commands).chain(queued);
        commands.take(most).map(|command| command.request.weight()).sum()
    }

    pub fn give_back(&self, works: Vec<Work>) {
        let state = &mut *self.state.lock();
        // In reverse, so that those for which the step had no room keep their order at the front.
        for Work { name, mut commands, wake_time, postponed, goes_alone, is_behind, led_since } in
            works.into_iter().rev()
        {
            state.linger.stop(&name);
            led_since.inspect(|since| state.linger.observe(since.elapsed()));
            if state.closed {
                commands.drain(..).for_each(|command| command.answer(Err(Error::shutting_down())));
            }
            let queue = state.queues.entry(name.clone()).or_default();
            if !commands.is_empty() {
                commands.append(&mut queue.commands);
                queue.commands = commands;
            }
            queue.timer = queue.timer.into_iter().chain(wake_time).min();
            queue.behind_since = queue.behind_since.or(queue.timer).filter(|_| is_behind);
            queue.goes_alone = goes_alone;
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
        // Also for the timers.
        self.changed[Lane::Fast as usize].notify_one();
    }

    /// Wakes a thread if a shard can have its turn, or waits for a leader with no alarm set for it.
    fn call_thread(&self, state: &State) {
        let has_alarm = || state.alarm.zip(state.linger.end()).is_some_and(|(alarm, end)| alarm <= end);
        let has_ready = || !has_alarm() || state.next_ready(Lane::Fast).is_some();
        let can_admit = state.overdue.len() > 0 && state.filled_slots < TIMER_SLOTS;
        if can_admit || (!state.ready[Lane::Fast as usize].is_empty() && has_ready()) {
            self.changed[Lane::Fast as usize].notify_one();
        }
    }
}

impl Queue {
    fn is_light(&self) -> bool {
        !self.goes_alone && is_light(&self.commands)
    }
}

impl State {
    /// The place in a lane of the first shard that does not wait for a leader.
    fn next_ready(&self, lane: Lane) -> Option<usize> {
        let ready = &self.ready[lane as usize];
        let lingers = lane == Lane::Fast && ready.len() + self.overdue.len() < CROWD && self.linger.end().is_some();
        ready.iter().position(|name| !(lingers && self.queues.get(name).is_some_and(Queue::is_light)))
    }

    /// For a shard that has left `ready`.
    fn free_slots(&mut self, name: &ShardName) {
        self.filled_slots -= self.queues.get_mut(name).map_or(0, |queue| std::mem::take(&mut queue.filled_slots));
    }

    fn work(&mut self, name: ShardName) -> Work {
        let queue = self.queues.entry(name.clone()).or_default();
        let (commands, wake_time) = (std::mem::take(&mut queue.commands), queue.timer.take());
        let (goes_alone, is_behind) = (queue.goes_alone, queue.behind_since.is_some());
        self.free_slots(&name);
        Work { name, commands, wake_time, postponed: None, goes_alone, is_behind, led_since: None }
    }

    /// False if it has one that is as early.
    fn set_timer(&mut self, name: &ShardName, time: Timestamp) -> bool {
        let queue = self.queues.entry(name.clone()).or_default();
        if queue.timer.is_some_and(|timer| timer <= time) {
            return false;
        }
        let earlier = queue.timer.replace(time);
        if !queue.active {
            if let Some(earlier) = earlier {
                self.timers.remove(&(earlier, name.clone()));
            }
            self.timers.insert((time, name.clone()));
        }
        true
    }

    fn fire_timers(&mut self, now: Timestamp) {
        while self.timers.first().is_some_and(|(time, _)| *time <= now)
            && let Some((time, name)) = self.timers.pop_first()
        {
            let queue = self.queues.entry(name.clone()).or_default();
            let (since, slots) = (queue.behind_since.unwrap_or(time), slots(queue.behind_since.is_some()));
            (queue.active, queue.place_in_overdue) = (true, Some(self.overdue.push(Waiting { name, since, slots })));
        }
        // However many shards have callers, the timers get half of the queue.
        while self.filled_slots < TIMER_SLOTS.max(self.ready[Lane::Fast as usize].len() / 2)
            && let Some(Waiting { name, slots, .. }) = self.overdue.pop()
        {
            let queue = self.queues.entry(name.clone()).or_default();
            (queue.place_in_overdue, queue.filled_slots) = (None, slots);
            self.filled_slots += slots;
            self.ready[Lane::Fast as usize].push_back(name);
        }
    }
}
