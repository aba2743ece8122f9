//! Holds each answer against the model: commands in the actor's order, and then reads.

use std::slice;

use super::{
    Guarantee,
    clock::held_step,
    driver::Driver,
    model::{Dating, Entry, Verdict},
    request::{Answer, Edit, Request, Verb},
    tasks::Call,
};
use crate::{
    model::{AckId, Item, Result},
    store::LeaseUpdate,
};

/// How many ack ids a worker remembers.
const HELD_IDS: usize = 24;

#[derive(Debug)]
pub enum Expected {
    Done,
    Items(Vec<Option<Entry>>, f64),
    Count(u64, f64),
    /// `None` if it is not known which.
    Stale(Option<Vec<AckId>>),
}

impl Driver {
    /// Judges what was answered by a step that decided at `time`, or between steps.
    pub fn judge(&mut self, mut answers: Vec<(Call, Result<Answer>)>, time: i64) {
        // A long poll may learn of a deletion before the one who asked for it does.
        let comes_last = |call: &Call, answer: &Result<Answer>| {
            call.request.is_read() || (matches!(call.request, Request::Pull { .. }) && answer.is_err())
        };
        answers.sort_by_key(|(call, answer)| comes_last(call, answer));
        let among = |wanted: fn(&Request) -> bool| -> Vec<usize> {
            answers.iter().filter(|(call, _)| wanted(&call.request)).map(|(call, _)| call.container).collect()
        };
        // A pull does not show what it leased if the same step went on to finish the event.
        let pulled = among(|request| matches!(request, Request::Pull { .. }));
        let updated = among(|request| matches!(request, Request::UpdateLeases { .. }));

        for (call, answer) in answers {
            if call.request.is_read() {
                self.follow_countdowns();
            }
            let outcome = answer.as_ref().map_or_else(|error| error.reason(), |_| "answered without an error");
            self.trace(|| format!("{call:?} at {time} -> {answer:?}"));
            self.report.count(outcome, 1);
            self.report.digest((outcome, time, call.container, answer.as_ref().map_or(0, |ok| ok.charge().to_bits())));
            self.served[call.container] = true;
            self.meter(&call, &answer, time);
            let contested = pulled.contains(&call.container) && updated.contains(&call.container);
            match answer {
                Err(error) if error.is_fault() => self.fault(call, &error),
                Err(error) if ["THROTTLED", "FILTERS_BEHIND"].contains(&error.reason()) => {}
                answer => {
                    let answer = answer.map_err(|error| error.reason());
                    self.check_final(&answer);
                    match call.request {
                        Request::Pull { .. } => self.judge_pull(&call, answer, time, contested),
                        _ if call.request.is_read() => self.judge_read(&call, &answer),
                        _ => self.judge_command(&call, &answer, time, contested),
                    }
                }
            }
        }
    }

    /// Only what requests have spent may throttle them.
    fn meter(&mut self, call: &Call, answer: &Result<Answer>, time: i64) {
        let Some(model) = &mut self.models[call.container] else { return };
        let throttled = answer.as_ref().is_err_and(|error| error.reason() == "THROTTLED");
        model.spend(answer.as_ref().map_or(if throttled { 0.0 } else { 1.0 }, Answer::charge), time);
        if throttled {
            // A read during the commit may have filled the model's bucket to a later time than the step's.
            let spent = !model.is_serverless() && (model.tokens <= 0.0 || time < model.filled);
            check!(RequestUnits, spent, "{call:?} was throttled at {time} with {} left", model.tokens);
        }
    }

    fn check_final(&self, answer: &Verdict<Answer>) {
        let items: Vec<&Item> = match answer {
            Ok(Answer::Items(items, _)) => items.iter().flatten().collect(),
            Ok(Answer::Page(items, ..)) => items.iter().collect(),
            _ => return,
        };
        let back = items
            .iter()
            .find(|item| self.models.iter().flatten().any(|model| model.lapsed.contains(&item.etag.to_string())));
        check!(Final, back.is_none(), "{back:?} had expired, and is back");
    }

    /// Applies a command other than a pull to the model.
    pub fn obey(&mut self, call: &Call, now: i64) -> Verdict<Expected> {
        self.generations += 1;
        if call.request.is_admin() {
            return self.administer(call, now).map(|()| Expected::Done);
        }
        let model = self.models[call.container].as_mut().ok_or("CONTAINER_NOT_FOUND")?;
        check!(Final, model.floor <= now, "{call:?} was decided at {now}, after {} had passed", model.floor);
        match call.request {
            Request::Write(_) | Request::Batch(_) => {
                let expired = |edit: &&Edit| model.entries.get(&edit.key).is_some_and(|entry| entry.deadline <= now);
                self.report.count("operations on an expired item", edits(&call.request).iter().filter(expired).count());
                let record = self.store.actor().storage.snapshot().unwrap().shard(&self.names[call.container]).unwrap();
                let (since, held) = (
                    record.as_ref().and_then(|record| Some(record.state.postdating?.since.0)),
                    record.and_then(|record| held_step(&record)),
                );
                let dating = Dating { now, probation: self.dating, since, held };
                model
                    .edit(edits(&call.request), dating, &mut self.report)
                    .map(|(entries, charge)| Expected::Items(entries, charge))
            }
            Request::DeleteItems { partition } => {
                let (count, charge) = model.delete_partition(partition, now);
                self.report.count("items deleted by partition", count as usize);
                Ok(Expected::Count(count, charge))
            }
            Request::UpdateLeases { queue, ref ids, ref update } => {
                let queue = model.log.queue(queue)?;
                // A last attempt that has run out may have become a dead letter before this, or by it.
                let is_known = queue.options.max_attempts.is_none() && !matches!(update, LeaseUpdate::Acknowledge);
                let stale = queue.update_leases(ids, update, now)?;
                self.report.count("dead letters", queue.dead.len());
                Ok(Expected::Stale(is_known.then_some(stale)))
            }
            Request::Redrive { queue, ref sequences, drop } => {
                let count = model.log.queue(queue)?.redrive(sequences, drop, now);
                self.report.count("dead letters redriven", count as usize);
                Ok(Expected::Count(count, 0.0))
            }
            _ => unreachable!("{call:?} is not a command"),
        }
    }

    fn judge_command(&mut self, call: &Call, answer: &Verdict<Answer>, time: i64, contested: bool) {
        let expected = self.obey(call, time);
        let agreed = match (&expected, answer) {
            (Err(expected), Err(reason)) => expected == reason,
            (Ok(Expected::Done), Ok(Answer::Done)) => true,
            (Ok(Expected::Stale(expected)), Ok(Answer::Stale(stale, _))) => {
                contested || expected.as_ref().is_none_or(|expected| expected == stale)
            }
            (Ok(Expected::Count(expected, cost)), Ok(Answer::Count(count, charge))) => {
                expected == count && (cost - charge).abs() < 1e-6
            }
            (Ok(Expected::Items(entries, cost)), Ok(Answer::Items(items, charge))) => {
                let right = (cost - charge).abs() < 1e-6;
                check!(RequestUnits, right, "{call:?} cost {charge}, not {cost}");
                let mut results = edits(&call.request).iter().zip(entries).zip(items);
                let same = |((edit, entry), item): ((&Edit, &Option<Entry>), &Option<Item>)| match (entry, item) {
                    (Some(entry), Some(item)) => {
                        if !matches!(edit.verb, Verb::Get) && !edit.options.keep_etag {
                            self.learn_etag(call.container, entry, &item.etag.to_string());
                        }
                        entry.is(item, !matches!(edit.verb, Verb::Touch(_)) || edit.options.return_item)
                    }
                    _ => entry.is_none() && item.is_none(),
                };
                entries.len() == items.len() && results.all(same)
            }
            _ => false,
        };
        if !agreed {
            let guarantee =
                if call.request.is_about_subscription() { Guarantee::Subscriptions } else { Guarantee::Exact };
            guarantee.broken(format!("{call:?} at {time} got {answer:?}, not {expected:?}"));
        }
    }

    pub fn learn_etag(&mut self, container: usize, entry: &Entry, etag: &str) {
        check!(Exact, self.etags.insert(etag.to_owned()), "the etag {etag} was given out twice");
        let present = self.models[container].as_mut().and_then(|model| model.entries.get_mut(&entry.key));
        if let Some(present) = present.filter(|present| present.version == entry.version) {
            present.etag = Some(etag.to_owned());
        }
    }

    fn judge_pull(&mut self, call: &Call, answer: Verdict<Answer>, time: i64, contested: bool) {
        let Request::Pull { queue, max_count, lease, wait } = call.request else { return };
        let model = self.models[call.container].as_mut().ok_or("CONTAINER_NOT_FOUND");
        let model = model.and_then(|model| model.log.queue(queue).map(drop).map(|()| model));
        let (model, deliveries) = match (model, answer) {
            (_, Ok(Answer::Pulled(deliveries, _))) if deliveries.is_empty() && wait > 0 => {
                let patient = contested || self.clock.monotonic >= call.monotonic + wait;
                return check!(Subscriptions, patient, "{call:?} gave up early");
            }
            (Ok(model), Ok(Answer::Pulled(deliveries, _))) => (model, deliveries),
            (Err(expected), Err(reason)) if expected == reason => return,
            (_, answer) => Guarantee::Subscriptions.broken(format!("{call:?} got {answer:?}")),
        };
        check!(Subscriptions, deliveries.len() <= max_count, "{call:?} got {} events", deliveries.len());
        let held = self.held.entry((call.container, queue)).or_default();
        for (id, expiration) in &deliveries {
            model.log.deliver(queue, *id, expiration, lease, time);
            held.push((model.log.queues[&queue].generation(), *id));
            self.report.count(if id.attempt == 1 { "events delivered" } else { "events delivered again" }, 1);
            self.report.digest((id.sequence, id.attempt));
        }
        held.drain(..held.len().saturating_sub(HELD_IDS));

        // A pull with room takes all that is there, and failing events leave room for new ones.
        let full = deliveries.len() == max_count;
        let fair = max_count == 1 || deliveries.iter().any(|(id, _)| id.attempt == 1);
        // But it may stop at what a filter has judged so far, or spend its room on finding dead letters.
        let options = model.log.queues[&queue].options;
        let may_stop = (options.is_filtered && !deliveries.is_empty()) || options.max_attempts.is_some();
        if model.is_serverless() && !(contested || may_stop || (full && fair)) {
            let mut backlog = model.log.queues[&queue].backlog.iter();
            let missed = backlog.find(|(sequence, waiting)| {
                model.log.event(**sequence).recorded < time && waiting.available <= time && !(full && waiting.has_lease)
            });
            check!(Subscriptions, missed.is_none(), "{call:?} at {time} passed over {missed:?}");
        }
    }
}

pub fn edits(request: &Request) -> &[Edit] {
    match request {
        Request::Write(edit) => slice::from_ref(edit),
        Request::Batch(edits) => edits,
        _ => &[],
    }
}
