//! What a container's log and its subscriptions should hold.
//!
//! The store chooses when to purge, trim and drop, and which events a pull gets. The model follows
//! those choices, and checks that each was allowed. [`super::audit`] checks that none is overdue.

use std::collections::BTreeMap;

use super::{
    clock::{HOUR, MINUTE, SECOND},
    model::{Entry, Model, Verdict},
    request::{Held, Key},
};
use crate::{
    model::{AckId, Expiration, Shard},
    storage::Snapshot,
};

#[derive(Default)]
pub struct Log {
    /// Every event ever recorded. An event's sequence is its index plus one.
    pub events: Vec<Logged>,
    pub trimmed: u64,
    pub queues: BTreeMap<usize, Queue>,
}

#[derive(Debug)]
pub struct Logged {
    pub entry: Entry,
    pub recorded: i64,
    pub with_body: bool,
}

/// A subscription.
pub struct Queue {
    pub generation: u64,
    pub max_age: Option<i64>,
    pub backlog: BTreeMap<u64, Waiting>,
    pub dropped: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Waiting {
    pub attempts: u64,
    pub available: i64,
}

/// When a step ran, on a server that `started` earlier.
#[derive(Clone, Copy)]
pub struct Moment {
    pub now: i64,
    pub started: i64,
}

impl Moment {
    /// Whether an event is past an age. Nothing is for an hour after a start, or for that age.
    pub fn is_past(self, event: &Logged, age: i64) -> bool {
        event.recorded + age <= self.now && self.started + age.min(HOUR) <= self.now
    }
}

impl Logged {
    pub fn is(&self, expiration: &Expiration) -> bool {
        self.entry.is(&expiration.item, self.with_body)
            && !expiration.is_damaged
            && expiration.record_time.0 == self.recorded
    }
}

impl Waiting {
    /// From the second attempt on an event waits at least a second, doubling up to ten minutes.
    fn lease(&mut self, length: i64, now: i64) {
        let backoff = if self.attempts < 2 { 0 } else { (SECOND << (self.attempts - 2).min(20)).min(10 * MINUTE) };
        self.available = now + length.max(backoff);
    }
}

impl Log {
    pub fn last(&self) -> u64 {
        self.events.len() as u64
    }

    pub fn event(&self, sequence: u64) -> &Logged {
        &self.events[sequence as usize - 1]
    }

    pub fn queue(&mut self, queue: usize) -> Verdict<&mut Queue> {
        self.queues.get_mut(&queue).ok_or("SUBSCRIPTION_NOT_FOUND")
    }

    pub fn subscribe(&mut self, queue: usize, generation: u64, from_oldest: bool, max_age: Option<i64>) -> Verdict<()> {
        if self.queues.contains_key(&queue) {
            return Err("SUBSCRIPTION_EXISTS");
        }
        let after = if from_oldest { self.trimmed } else { self.last() };
        let backlog = (after + 1..=self.last()).map(|sequence| (sequence, Waiting::default())).collect();
        self.queues.insert(queue, Queue { generation, max_age, backlog, dropped: 0 });
        Ok(())
    }

    pub fn deliver(&mut self, queue: usize, id: AckId, expiration: &Expiration, lease: i64, now: i64) {
        let waiting = self.queues.get_mut(&queue).and_then(|queue| queue.backlog.get_mut(&id.sequence));
        let Some(waiting) = waiting else {
            super::Guarantee::Subscriptions.broken(format!("{id:?} is not in the backlog"));
        };
        check!(Subscriptions, waiting.available <= now, "{id:?} was delivered at {now}, during {waiting:?}");
        check!(Subscriptions, id.attempt == waiting.attempts + 1, "{id:?} follows {waiting:?}");
        waiting.attempts += 1;
        waiting.lease(lease, now);
        let event = self.event(id.sequence);
        let same = expiration.cursor.sequence == id.sequence && event.is(expiration);
        check!(Subscriptions, same, "{expiration:?} was delivered for {event:?}");
    }

    /// Returns the ids whose leases could not be changed.
    pub fn update_leases(&mut self, queue: usize, ids: &[Held], lease: Option<i64>, now: i64) -> Verdict<Vec<AckId>> {
        let queue = self.queue(queue)?;
        if ids.iter().any(|(generation, _)| *generation != queue.generation) {
            return Err("FOREIGN_ACK_ID");
        }
        let mut stale = Vec::new();
        for (_, id) in ids {
            match (lease, queue.backlog.get_mut(&id.sequence)) {
                (None, _) => drop(queue.backlog.remove(&id.sequence)),
                (Some(length), Some(waiting)) if waiting.attempts == id.attempt => waiting.lease(length, now),
                (Some(_), _) => stale.push(*id),
            }
        }
        Ok(stale)
    }
}

impl Model {
    /// Takes the events that a step recorded. Each must be of an item that has expired and has none.
    pub fn follow_purge(&mut self, snapshot: &dyn Snapshot, record: &Shard, now: i64) -> usize {
        let (before, last) = (self.log.last(), record.state.log.last);
        if before == last {
            return 0;
        }
        let events = snapshot.events(record, before, usize::MAX).unwrap();
        let rising = before < last && events.iter().map(|event| event.sequence).eq(before + 1..=last);
        check!(Resumable, rising, "the log went from {before} to {last} with {events:?}");
        for event in events {
            let entry = self.entries.remove(&Key::of(&event.item.key));
            let owed = |entry: &Entry| entry.deadline <= now && entry.written == event.item.update_time.0;
            let Some(entry) = entry.clone().filter(owed) else {
                super::Guarantee::Once.broken(format!("{event:?} was recorded at {now} for {entry:?}"));
            };
            let logged = Logged { entry, recorded: now, with_body: !self.options.key_only };
            let body = snapshot.event_bodies(record, std::slice::from_ref(&event)).map(|mut bodies| bodies.remove(0));
            let expiration = body.map(|body| record.settings.expiration(event, body));
            check!(Once, expiration.as_ref().is_ok_and(|each| logged.is(each)), "{expiration:?} is not {logged:?}");

            self.lapsed.extend(logged.entry.etag.clone());
            self.log.events.push(logged);
            let sequence = self.log.last();
            self.log.queues.values_mut().for_each(|queue| _ = queue.backlog.insert(sequence, Waiting::default()));
        }
        self.floor = now;
        (last - before) as usize
    }

    pub fn follow_trim(&mut self, record: &Shard, moment: Moment) -> usize {
        let (before, trimmed) = (self.log.trimmed, record.state.log.trimmed);
        check!(Resumable, (before..=self.log.last()).contains(&trimmed), "trimming went from {before} to {trimmed}");
        let allowed = trimmed == before || moment.is_past(self.log.event(trimmed), self.options.retention);
        check!(Resumable, allowed, "event {trimmed} was trimmed within retention, at {}", moment.now);
        self.log.trimmed = trimmed;
        (trimmed - before) as usize
    }

    /// Without a record, as after a deletion, all that could be dropped is taken to have been.
    pub fn follow_drops(&mut self, record: Option<&Shard>, moment: Moment) -> usize {
        let mut count = 0;
        for (number, queue) in &mut self.log.queues {
            let stored = record.map(|record| {
                let found = record.subscriptions.iter().rfind(|each| each.name.parse() == Ok(*number));
                found.map(|subscription| subscription.dropped_count)
            });
            while stored.is_none_or(|stored| stored > Some(queue.dropped))
                && let (Some(oldest), Some(age)) = (queue.backlog.first_entry(), queue.max_age)
                && moment.is_past(&self.log.events[*oldest.key() as usize - 1], age)
            {
                oldest.remove();
                queue.dropped += 1;
                count += 1;
            }
            let agreed = stored.is_none_or(|stored| stored == Some(queue.dropped));
            check!(Subscriptions, agreed, "{stored:?} events were dropped, and {} could be", queue.dropped);
        }
        count
    }
}
