//! Holds each answer against the model: commands in the actor's order, and then reads.

use std::slice;

use super::{
    Guarantee,
    clock::duration,
    driver::Driver,
    model::{Entry, Model, Verdict},
    request::{Answer, Edit, Request, Verb},
    tasks::Call,
};
use crate::model::{AckId, Item, Result};

/// How many ack ids a worker remembers.
const HELD_IDS: usize = 24;

#[derive(Debug)]
pub enum Expected {
    Done,
    Items(Vec<Option<Entry>>, f64),
    Stale(Vec<AckId>),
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
                Err(error) if error.reason() == "THROTTLED" => {}
                answer => {
                    let answer = answer.map_err(|error| error.reason());
                    self.check_final(&call, &answer);
                    match call.request {
                        Request::Pull { .. } => self.judge_pull(&call, answer, time, contested),
                        _ if call.request.is_read() => self.judge_read(&call, &answer, time),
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

    fn check_final(&self, call: &Call, answer: &Verdict<Answer>) {
        let items: Vec<&Item> = match answer {
            Ok(Answer::Items(items, _)) => items.iter().flatten().collect(),
            Ok(Answer::Page(items, ..)) => items.iter().collect(),
            _ => return,
        };
        let Some(model) = &self.models[call.container] else { return };
        let back = items.iter().find(|item| model.lapsed.contains(&item.etag));
        check!(Final, back.is_none(), "{back:?} had expired, and is back");
    }

    /// Applies a command other than a pull to the model.
    pub fn obey(&mut self, call: &Call, now: i64) -> Verdict<Expected> {
        self.generations += 1;
        let slot = &mut self.models[call.container];
        let Some(model) = slot else {
            let Request::Create { default, options } = call.request else { return Err("CONTAINER_NOT_FOUND") };
            *slot = Some(Model::new(self.generations, default, options, now));
            return Ok(Expected::Done);
        };
        check!(Final, model.floor <= now, "{call:?} was decided at {now}, after {} had passed", model.floor);
        match call.request {
            Request::Write(_) | Request::Batch(_) => {
                let expired = |edit: &&Edit| model.entries.get(&edit.key).is_some_and(|entry| entry.deadline <= now);
                self.report.count("operations on an expired item", edits(&call.request).iter().filter(expired).count());
                let (entries, charge) = model.edit(edits(&call.request), now, self.dating)?;
                return Ok(Expected::Items(entries, charge));
            }
            Request::UpdateLeases { queue, ref ids, lease } => {
                return model.log.update_leases(queue, ids, lease, now).map(Expected::Stale);
            }
            Request::Create { .. } => return Err("CONTAINER_EXISTS"),
            Request::Update(options) => {
                (model.options, model.tokens) = (options, model.tokens.min(0.0));
                let waiting = self.tasks.calls().filter(|other| other.container == call.container);
                waiting.for_each(|other| other.unmetered = false);
            }
            Request::SetDefault { default, force } => model.set_default(default, force, now)?,
            Request::Delete { force } => {
                let owed = model.log.queues.values().any(|queue| queue.backlog.len() + model.entries.len() > 0);
                if !force && (owed || model.live(now).next().is_some()) {
                    return Err("CONTAINER_NOT_EMPTY");
                }
                *slot = None;
                let waiting = self.tasks.calls().filter(|other| other.container == call.container);
                waiting.for_each(|other| other.unmetered = false);
                self.report.count("containers deleted", 1);
            }
            Request::Subscribe { queue, from_oldest, max_age } => {
                model.log.subscribe(queue, self.generations, from_oldest, max_age)?;
            }
            Request::Unsubscribe { queue, force } => {
                if !model.log.queue(queue)?.backlog.is_empty() && !force {
                    return Err("SUBSCRIPTION_NOT_EMPTY");
                }
                model.log.queues.remove(&queue);
            }
            _ => unreachable!("{call:?} is not a command"),
        }
        if let Request::SetDefault { .. } = call.request {
            self.report.count("TTL changes", 1);
        }
        Ok(Expected::Done)
    }

    fn judge_command(&mut self, call: &Call, answer: &Verdict<Answer>, time: i64, contested: bool) {
        let expected = self.obey(call, time);
        let agreed = match (&expected, answer) {
            (Err(expected), Err(reason)) => expected == reason,
            (Ok(Expected::Done), Ok(Answer::Done)) => true,
            (Ok(Expected::Stale(expected)), Ok(Answer::Stale(stale, _))) => {
                contested || expected == stale || matches!(call.request, Request::UpdateLeases { lease: None, .. })
            }
            (Ok(Expected::Items(entries, cost)), Ok(Answer::Items(items, charge))) => {
                let right = (cost - charge).abs() < 1e-6;
                check!(RequestUnits, right, "{call:?} cost {charge}, not {cost}");
                let mut results = edits(&call.request).iter().zip(entries).zip(items);
                let same = |((edit, entry), item): ((&Edit, &Option<Entry>), &Option<Item>)| match (entry, item) {
                    (Some(entry), Some(item)) => {
                        if !matches!(edit.verb, Verb::Get) {
                            self.learn_etag(call.container, entry, &item.etag);
                        }
                        entry.is(item, !matches!(edit.verb, Verb::Touch(_)))
                    }
                    _ => entry.is_none() && item.is_none(),
                };
                entries.len() == items.len() && results.all(same)
            }
            _ => false,
        };
        if !agreed {
            let guarantee = match call.request {
                Request::Subscribe { .. } | Request::Unsubscribe { .. } | Request::UpdateLeases { .. } => {
                    Guarantee::Subscriptions
                }
                _ => Guarantee::Exact,
            };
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
            held.push((model.log.queues[&queue].generation, *id));
            self.report.count(if id.attempt == 1 { "events delivered" } else { "events delivered again" }, 1);
            self.report.digest((id.sequence, id.attempt));
        }
        held.drain(..held.len().saturating_sub(HELD_IDS));

        // A pull with room takes all that is there, and failing events leave room for new ones.
        let full = deliveries.len() == max_count;
        let fair = max_count == 1 || deliveries.iter().any(|(id, _)| id.attempt == 1);
        if model.is_serverless() && !contested && !(full && fair) {
            let mut backlog = model.log.queues[&queue].backlog.iter();
            let missed = backlog.find(|(sequence, waiting)| {
                model.log.event(**sequence).recorded < time
                    && waiting.available <= time
                    && !(full && waiting.attempts > 0)
            });
            check!(Subscriptions, missed.is_none(), "{call:?} at {time} passed over {missed:?}");
        }
    }

    /// A read is exact at the present time, or if it waited for a step, at that step's.
    fn judge_read(&mut self, call: &Call, answer: &Verdict<Answer>, time: i64) {
        // A query that waits for its budget answers from an old snapshot.
        if matches!(call.request, Request::Count) && !call.unmetered {
            return;
        }
        let Some(model) = &mut self.models[call.container] else {
            return check!(Exact, *answer == Err("CONTAINER_NOT_FOUND"), "{call:?} got {answer:?} from no container");
        };
        self.report.count("reads that waited for a commit", usize::from(call.waited));
        let times = (call.waited && call.start <= time).then_some(time).into_iter().chain([self.clock.now]);
        let Some(time) = times.into_iter().find(|time| is_exact(model, &call.request, answer, *time)) else {
            let guarantee =
                if let Request::Backlog { .. } = call.request { Guarantee::Subscriptions } else { Guarantee::Exact };
            guarantee.broken(format!("{call:?} at {} got {answer:?} from {:?}", self.clock.now, model.entries));
        };
        match call.request {
            Request::Get(key) => model.reveal(Some(key), time),
            // Once the disk has failed a scan goes by the clock alone, and promises nothing of what it leaves out.
            _ if self.disk.state().poisoned => {}
            Request::Count | Request::Stats | Request::List { .. } => model.reveal(None, time),
            _ => {}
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

fn is_exact(model: &Model, request: &Request, answer: &Verdict<Answer>, now: i64) -> bool {
    match (request, answer) {
        (Request::Get(key), _) => match (model.entries.get(key).filter(|entry| now < entry.deadline), answer) {
            (Some(entry), Ok(Answer::Items(items, _))) => items.iter().flatten().all(|item| entry.is(item, true)),
            (entry, answer) => entry.is_none() && *answer == Err("ITEM_NOT_FOUND"),
        },
        (Request::List { partition, after, size }, Ok(Answer::Page(items, resume, _))) => {
            let wanted = |entry: &&Entry| {
                partition.is_none_or(|partition| entry.key.partition == partition) && Some(entry.key) > *after
            };
            let mut live = model.live(now).filter(wanted);
            let shown = items.iter().all(|item| live.next().is_some_and(|entry| entry.is(item, true)));
            let last = items.last().map(|item| super::request::Key::of(&item.header.key));
            let rest = live.next().is_none_or(|next| resume.is_some_and(|resume| resume < next.key));
            let cut_short = items.len() < *size && resume.is_some() && model.is_serverless();
            shown && rest && items.len() <= *size && !cut_short && (resume.is_none() || *resume >= last)
        }
        (Request::Count, Ok(Answer::Count(count, _))) => *count == model.live(now).count() as u64,
        (Request::Preview { default, least }, Ok(Answer::Count(count, _))) => {
            *count == model.doomed(*default, now).max(*least)
        }
        (Request::Stats, Ok(answer)) => {
            let oldest = model.expired(now).map(|entry| entry.deadline).min().unwrap_or(now);
            let (live, pending) = (model.live(now).count() as u64, model.expired(now).count() as u64);
            *answer == Answer::Stats { live, pending, lag: duration(now - oldest) }
        }
        (Request::Backlog { queue }, _) => {
            let expected = model.log.queues.get(queue).ok_or("SUBSCRIPTION_NOT_FOUND").map(|queue| {
                let age = |sequence: &u64| duration(now - model.log.event(*sequence).recorded);
                Answer::Backlog { count: queue.backlog.len() as u64, oldest_age: queue.backlog.keys().next().map(age) }
            });
            *answer == expected
        }
        _ => false,
    }
}
