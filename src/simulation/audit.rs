//! Checks of the whole state: that an idle store owes nothing, and that storage equals the model.

use std::collections::BTreeSet;

use super::{
    Guarantee,
    clock::SECOND,
    driver::Driver,
    log::{Log, Moment},
    model::Entry,
    queue::Queue,
    request::{Key, Request},
};
use crate::storage::embedded::engine::Engine;

/// Trimming and dropping may wait this long to share a commit.
const SLACK: i64 = SECOND;

impl Driver {
    /// The actor has nothing to do, so nothing may be due.
    pub fn check_idle(&mut self) {
        self.check_countdowns();
        let now = self.clock.now;
        let late = Moment { now: now - SLACK, started: self.started };
        for model in self.models.iter().flatten() {
            if let Some(entry) = model.expired(now).next() {
                check!(Once, !model.is_serverless(), "{entry:?} has no event at {now}, and the actor is idle");
                // By then any debt is paid, and the bucket has filled and overflowed.
                let rested = model.filled + (4 - model.tokens.min(0.0) as i64 / 200) * SECOND;
                let last_event = model.log.events.last().map_or(0, |event| event.recorded);
                let waits = now < rested.max(last_event + 2 * SECOND);
                check!(RequestUnits, waits, "{entry:?} has no event at {now}, though the budget is unused");
                self.report.count("idle with the purge starved", 1);
            }
            let log = &model.log;
            let overdue =
                log.trimmed < log.last() && late.is_past(log.event(log.trimmed + 1).recorded, model.options.retention);
            check!(Resumable, !overdue, "event {} is past retention at {now}, and not trimmed", log.trimmed + 1);
            for queue in log.queues.values() {
                let oldest = queue.backlog.keys().next().zip(queue.options.max_age);
                let overdue = oldest.is_some_and(|(sequence, age)| late.is_past(log.event(*sequence).recorded, age));
                check!(Subscriptions, !overdue, "{oldest:?} is past its age at {now}, and not dropped");
                let run_out = queue
                    .backlog
                    .iter()
                    .find(|(_, waiting)| queue.options.is_exhausted(waiting) && waiting.available <= now);
                check!(
                    Subscriptions,
                    run_out.is_none(),
                    "{run_out:?} has had its last attempt by {now}, and is no dead letter"
                );
            }
        }
        for call in self.tasks.calls().filter(|call| !call.request.is_read()) {
            let Request::Pull { queue, wait, .. } = call.request else {
                Guarantee::Isolated.broken(format!("{call:?} is unanswered, and the actor is idle"));
            };
            check!(Subscriptions, self.clock.monotonic < call.monotonic + wait, "{call:?} waits for too long");
            let queue = self.models[call.container].as_ref().and_then(|model| model.log.queues.get(&queue));
            // A sleep does not feel a jump of the clock, so a lease may then be noticed late.
            let steady = call.jumps == self.clock.jumps;
            let asleep = queue.is_none_or(|queue| {
                queue.backlog.values().any(|waiting| !waiting.has_lease || (steady && waiting.available <= now))
            });
            check!(Subscriptions, !asleep, "{call:?} was not woken by {now}");
        }
    }

    pub fn check_departures(&mut self) {
        let snapshot = self.store.actor().storage.snapshot().unwrap();
        for (name, model) in self.names.iter().zip(&mut self.models) {
            let (Some(model), Some(record)) = (model, snapshot.shard(name).unwrap()) else { continue };
            model.check_departures(&*snapshot, &record);
            model.number_changes(&*snapshot, &record);
        }
    }

    /// A power cut may come at any moment, so whatever time has been shown to have passed is saved.
    pub fn check_floors(&self) {
        let snapshot = self.store.actor().storage.snapshot().unwrap();
        for (name, model) in self.names.iter().zip(&self.models) {
            let (Some(model), Some(record)) = (model, snapshot.shard(name).unwrap()) else { continue };
            check!(
                Final,
                model.floor <= record.state.floor.0,
                "{} has passed, and {:?} is saved",
                model.floor,
                record.state.floor
            );
        }
    }

    /// Every item, with its body and deadline, is in storage just as in the model.
    pub fn check_items(&mut self, guarantee: Guarantee) {
        let snapshot = self.store.actor().storage.snapshot().unwrap();
        for index in 0..self.models.len() {
            let record = snapshot.shard(&self.names[index]).unwrap();
            let expected = self.models[index].as_ref().map(|model| model.entries.values().cloned().collect::<Vec<_>>());
            let found = record.map(|record| {
                let headers = snapshot.scan(&record, &[], None, usize::MAX).unwrap();
                let bodies = snapshot.bodies(&record, &headers).unwrap();
                headers
                    .into_iter()
                    .zip(bodies)
                    .map(|(header, body)| record.settings.item(header, body.unwrap_or_default()))
                    .collect::<Vec<_>>()
            });
            let pairs = || expected.iter().flatten().zip(found.iter().flatten());
            if expected.as_ref().map(Vec::len) != found.as_ref().map(Vec::len)
                || !pairs().all(|(entry, item)| entry.is(item, true))
            {
                let keys: Vec<Key> = found.iter().flatten().map(|item| Key::of(&item.header.key)).collect();
                guarantee.broken(format!("container {index} holds {keys:?}: {found:?}, not {expected:?}"));
            }
            for (entry, item) in pairs().filter(|(entry, _)| entry.etag.is_none()) {
                self.learn_etag(index, entry, &item.etag.to_string());
            }
        }
    }

    /// An idle store keeps the events that are retained or unacknowledged, and no key beyond its need.
    pub fn check_space(&mut self) {
        self.store.actor().storage.reclaim().unwrap();
        let snapshot = self.store.actor().storage.snapshot().unwrap();
        let mut keys = 0;
        for (name, model) in self.names.iter().zip(&self.models) {
            let (Some(model), Some(record)) = (model, snapshot.shard(name).unwrap()) else { continue };
            let Log { trimmed, queues, .. } = &model.log;
            let held = queues.values().flat_map(|queue| queue.backlog.keys().chain(&queue.dead));
            let needed: BTreeSet<u64> =
                held.copied().chain(model.events_in_feed()).chain(trimmed + 1..=model.log.last()).collect();
            let stored: BTreeSet<u64> =
                snapshot.events(&record, 0, usize::MAX).unwrap().iter().map(|event| event.sequence).collect();
            check!(Subscriptions, stored == needed, "the events {stored:?} are stored, not {needed:?}");
            let counted = (record.state.items.count, record.state.log.stored_count);
            check!(Exact, counted == (model.entries.len() as u64, needed.len() as u64), "the record has {counted:?}");

            let indexed = model.entries.values().filter(|entry| entry.value.ttl != Some(-1)).count();
            let bodies = needed.iter().filter(|sequence| model.log.event(**sequence).with_body).count();
            let indexed = indexed + model.entries.values().filter(|entry| entry.value.expire_at.is_some()).count();
            let leases = |queue: &Queue| {
                queue.dead.len()
                    + queue.backlog.values().filter(|waiting| waiting.has_lease || queue.options.is_filtered).count()
            };
            let leases: usize = queues.values().map(leases).sum();
            keys += model.check_idle_feed(
                &*snapshot,
                &record,
                Moment { now: self.clock.now - SLACK, started: self.started },
            );
            // An item has its entries in the secondary indexes, and a list of them.
            let indexes = record.settings.maintained_indexes();
            let is_of_tags = indexes.flat_map(|index| &index.definition.paths).any(|path| path.has_array());
            let further_tags = |entry: &Entry| if is_of_tags { entry.key.tags().len().saturating_sub(1) } else { 0 };
            let index_count = model.has_index.iter().filter(|has| **has).count();
            if index_count > 0 {
                keys += model.entries.values().map(|entry| 1 + index_count + further_tags(entry)).sum::<usize>();
            }
            keys += 2 + queues.len() + 2 * model.entries.len() + indexed + needed.len() + bodies + 2 * leases;
        }
        let held = self.disk.key_count();
        check!(Isolated, held == keys, "storage holds {held} keys, and needs {keys}");
        let findings = crate::check::tests::findings(self.disk.view());
        check!(Durable, findings.is_empty(), "`lapsedb check` finds {findings:?}");
    }
}
