//! What a shard's log and its subscriptions should hold.
//!
//! The store chooses when to purge, trim, drop and make dead letters, and which events a pull gets. The model follows
//! those choices, and checks that each was allowed. [`super::audit`] checks that none is overdue.

use std::collections::BTreeMap;

use super::{
    Report,
    clock::HOUR,
    feed::Made,
    model::{Entry, Model, Verdict},
    queue::{Queue, Waiting},
    request::{Key, QueueOptions, THRESHOLD},
};
use crate::{
    model::{AckId, Cause, Expiration, Shard, Start},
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

/// When a step ran, on a server that `started` earlier.
#[derive(Clone, Copy)]
pub struct Moment {
    pub now: i64,
    pub started: i64,
}

impl Moment {
    /// Whether what was recorded then is past an age. Nothing is for an hour after a start, or for that age.
    pub fn is_past(self, recorded: i64, age: i64) -> bool {
        recorded + age <= self.now && self.started + age.min(HOUR) <= self.now
    }
}

impl Logged {
    /// One without its item cannot be judged.
    pub fn passes_filter(&self) -> bool {
        !self.with_body || self.entry.value.number < THRESHOLD
    }

    pub fn is(&self, expiration: &Expiration) -> bool {
        self.entry.is(&expiration.item, self.with_body)
            && !expiration.is_damaged
            && expiration.record_time.0 == self.recorded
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

    /// The last event before a start.
    pub fn position(&self, start: &Start) -> Verdict<u64> {
        match start {
            Start::Oldest => Ok(self.trimmed),
            Start::At(time) if self.trimmed > 0 && time.0 <= self.event(self.trimmed).recorded => Err("CURSOR_TRIMMED"),
            Start::At(time) => Ok(self.events.partition_point(|event| event.recorded < time.0) as u64),
            _ => Ok(self.last()),
        }
    }

    /// The backlog of a subscription that begins after `position`.
    pub fn backlog_after(&self, position: u64, options: QueueOptions) -> BTreeMap<u64, Waiting> {
        let matches = (position + 1..=self.last())
            .filter(|sequence| !options.is_filtered || self.event(*sequence).passes_filter());
        matches.map(|sequence| (sequence, Waiting::default())).collect()
    }

    pub fn deliver(&mut self, queue: usize, id: AckId, expiration: &Expiration, lease: i64, now: i64) {
        let Queue { backlog, options, .. } = self.queues.get_mut(&queue).unwrap();
        let Some(waiting) = backlog.get_mut(&id.sequence) else {
            super::Guarantee::Subscriptions.broken(format!("{id:?} is not in the backlog"));
        };
        check!(Subscriptions, waiting.available <= now, "{id:?} was delivered at {now}, during {waiting:?}");
        check!(Subscriptions, id.attempt == waiting.attempts + 1, "{id:?} follows {waiting:?}");
        check!(Subscriptions, !options.is_exhausted(waiting), "{id:?} follows the last attempt");
        waiting.attempts += 1;
        options.lease(waiting, lease, now);
        let event = self.event(id.sequence);
        let same = (expiration.shard, expiration.sequence) == (id.shard, id.sequence) && event.is(expiration);
        check!(Subscriptions, same, "{expiration:?} was delivered for {event:?}");
    }
}

impl Model {
    /// Takes the events that a step recorded. Each must be of an item that has expired and has none.
    pub fn follow_purge(&mut self, snapshot: &dyn Snapshot, record: &Shard, now: i64, report: &mut Report) -> usize {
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
            let (sequence, passes) = (self.log.last() + 1, logged.passes_filter());
            for queue in self.log.queues.values_mut().filter(|queue| queue.start <= now) {
                match passes || !queue.options.is_filtered {
                    true => drop(queue.backlog.insert(sequence, Waiting::default())),
                    false => report.count("events filtered out", 1),
                }
            }
            let entry = logged.entry.clone();
            self.record([Made { cause: Cause::Expire, entry, time: now, batch: None, event: Some(sequence) }]);
            self.log.events.push(logged);
        }
        self.floor = now;
        (last - before) as usize
    }

    pub fn follow_trim(&mut self, record: &Shard, moment: Moment) -> usize {
        let (before, trimmed) = (self.log.trimmed, record.state.log.trimmed);
        check!(Resumable, (before..=self.log.last()).contains(&trimmed), "trimming went from {before} to {trimmed}");
        let allowed = trimmed == before || moment.is_past(self.log.event(trimmed).recorded, self.options.retention);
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
                && let (Some(oldest), Some(age)) = (queue.backlog.first_entry(), queue.options.max_age)
                && moment.is_past(self.log.events[*oldest.key() as usize - 1].recorded, age)
            {
                oldest.remove();
                queue.dropped += 1;
                count += 1;
            }
        }
        count
    }

    /// Takes each last attempt that has run out, and whose lease is gone, to have become a dead letter.
    pub fn follow_dead_letters(&mut self, snapshot: &dyn Snapshot, record: &Shard, now: i64) {
        for (number, queue) in &mut self.log.queues {
            // After a seek in this step, the leases are those of the one that it ended.
            let named = || record.subscriptions.iter().filter(|each| each.name.parse() == Ok(*number));
            let run_out = queue
                .backlog
                .iter()
                .filter(|(_, waiting)| queue.options.is_exhausted(waiting) && waiting.available <= now);
            for (sequence, attempts) in
                run_out.map(|(sequence, waiting)| (*sequence, waiting.attempts)).collect::<Vec<_>>()
            {
                let mut leases = named().flat_map(|each| snapshot.leases_at(record, each.id, &[sequence]).unwrap());
                if !leases.any(|lease| lease.attempt == attempts) {
                    queue.make_dead_letter(sequence);
                }
            }
        }
    }

    /// The step's commands have been applied, so what has left each backlog must be just what the model says.
    pub fn check_departures(&self, snapshot: &dyn Snapshot, record: &Shard) {
        for stored in record.live_subscriptions() {
            let queue = &self.log.queues[&stored.name.parse().unwrap()];
            let letters = snapshot.leases(record, stored.dead_letters.id, 0, usize::MAX).unwrap();
            let agreed = letters.iter().map(|letter| &letter.sequence).eq(&queue.dead);
            check!(Subscriptions, agreed, "the dead letters are {letters:?}, not {:?}", queue.dead);
            let dropped = stored.dropped_count;
            check!(
                Subscriptions,
                dropped == queue.dropped,
                "{dropped} events were dropped, and {} could be",
                queue.dropped
            );
        }
    }
}
