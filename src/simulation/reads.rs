//! Holds the answer to a read against the models of its container's shards.

use super::{
    Guarantee,
    clock::duration,
    driver::Driver,
    model::{Entry, Model, Verdict},
    request::{Answer, Key, Request, Selection, TOP},
    tasks::Call,
};
use crate::model::IndexState;

impl Driver {
    /// A read is exact at the present time. If it waited for a commit, it is so in each shard at the later of
    /// that shard's floor and the time at which the read began.
    pub fn judge_read(&mut self, call: &Call, answer: &Verdict<Answer>) {
        // A query that waits for its budget answers from an old snapshot.
        if matches!(call.request, Request::Filter { .. }) || (call.request.is_query() && !call.unmetered) {
            return;
        }
        if self.models[call.container].is_none() {
            return check!(Exact, *answer == Err("CONTAINER_NOT_FOUND"), "{call:?} got {answer:?} from no container");
        }
        self.report.count("reads that waited for a commit", usize::from(call.waited));
        let shards = match call.request {
            Request::Get(_) | Request::List { partition: Some(_), .. } => call.container..call.container + 1,
            _ => self.siblings(call.container),
        };
        let snapshot = self.store.actor().storage.snapshot().unwrap();
        let indexes = &snapshot.shard(&self.names[call.container]).unwrap().unwrap().settings.clone().indexes;
        if let Request::Top { selection, .. } = call.request {
            let ready = indexes.iter().filter(|index| index.state == IndexState::Ready).count();
            let what = match (selection, ready) {
                (_, 0) => "queries with no index",
                (Selection::BelowAndFrom { .. }, 2) => "queries whose indexes are rivals",
                (Selection::BelowOr { .. }, 2) => "queries that can unite two indexes",
                _ => "queries beside an index",
            };
            self.report.count(what, 1);
        }
        let floors: Vec<i64> = self.names[shards.clone()]
            .iter()
            .map(|name| snapshot.shard(name).unwrap().unwrap().state.floor.0)
            .collect();
        let times = |began: i64| floors.iter().map(move |floor| began.max(*floor));
        let models = &mut self.models[shards];
        let is_right = |began: &&i64| {
            let shards: Vec<(&Model, i64)> = models.iter().flatten().zip(times(**began)).collect();
            is_exact(&shards, &call.request, answer)
        };
        let Some(&began) = call.poll_times.iter().find(is_right) else {
            let guarantee =
                if let Request::Backlog { .. } = call.request { Guarantee::Subscriptions } else { Guarantee::Exact };
            let entries: Vec<_> = models.iter().flatten().map(|model| &model.entries).collect();
            guarantee.broken(format!("{call:?} at {} got {answer:?} from {entries:?}", self.clock.now));
        };
        for (model, time) in models.iter_mut().flatten().zip(times(began)) {
            match call.request {
                Request::Get(key) => model.reveal(Some(key), time),
                // Once the disk has failed a scan goes by the clock alone, and promises nothing of what it leaves out.
                _ if self.disk.state().poisoned => {}
                Request::Count | Request::Top { .. } | Request::Stats | Request::List { .. } => {
                    model.reveal(None, time)
                }
                _ => {}
            }
        }
    }
}

/// Each shard is judged at its own time.
fn is_exact(shards: &[(&Model, i64)], request: &Request, answer: &Verdict<Answer>) -> bool {
    let live = || shards.iter().flat_map(|(model, now)| model.live(*now));
    match (request, answer) {
        (Request::Get(key), _) => match (live().find(|entry| entry.key == *key), answer) {
            (Some(entry), Ok(Answer::Items(items, _))) => items.iter().flatten().all(|item| entry.is(item, true)),
            (entry, answer) => entry.is_none() && *answer == Err("ITEM_NOT_FOUND"),
        },
        (Request::List { partition, after, size }, Ok(Answer::Page(items, resume, _))) => {
            let wanted = |entry: &&Entry| {
                partition.is_none_or(|partition| entry.key.partition == partition) && Some(entry.key) > *after
            };
            let mut live = live().filter(wanted);
            let shown = items.iter().all(|item| live.next().is_some_and(|entry| entry.is(item, true)));
            let last = items.last().map(|item| Key::of(&item.header.key));
            let rest = live.next().is_none_or(|next| resume.is_some_and(|resume| resume < next.key));
            let cut_short = items.len() < *size && resume.is_some() && shards[0].0.is_serverless();
            shown && rest && items.len() <= *size && !cut_short && (resume.is_none() || *resume >= last)
        }
        (Request::Count, Ok(Answer::Count(count, _))) => *count == live().count() as u64,
        (Request::Top { selection, is_descending }, Ok(Answer::Rows(rows, _))) => {
            let mut passed: Vec<&Entry> = live().filter(|entry| selection.passes(entry.key, &entry.value)).collect();
            passed.sort_by_key(|entry| (entry.value.number * if *is_descending { -1 } else { 1 }, entry.key));
            let row = |entry: &&Entry| format!(r#"[{},"{:04}"]"#, entry.key.partition, entry.key.id);
            passed.iter().take(TOP).map(row).eq(rows.iter().cloned())
        }
        (Request::Preview { default, least }, Ok(Answer::Count(count, _))) => {
            *count == shards.iter().map(|(model, now)| model.doomed(*default, *now)).sum::<u64>().max(*least)
        }
        (Request::Stats, Ok(answer)) => {
            let waits = shards
                .iter()
                .flat_map(|(model, now)| model.expired(*now).map(move |entry| now - entry.deadline.max(entry.written)));
            let waits: Vec<i64> = waits.collect();
            let lag = duration(waits.iter().copied().max().unwrap_or(0));
            *answer == Answer::Stats { live: live().count() as u64, pending: waits.len() as u64, lag }
        }
        (Request::Backlog { queue }, _) => {
            let (mut count, mut dead, mut oldest_age) = (0, 0, None);
            for (model, now) in shards {
                let Some(queue) = model.log.queues.get(queue) else { return *answer == Err("SUBSCRIPTION_NOT_FOUND") };
                let age = |sequence: &u64| duration(now - model.log.event(*sequence).recorded);
                (count, dead) = (count + queue.backlog.len() as u64, dead + queue.dead.len() as u64);
                oldest_age = oldest_age.max(queue.backlog.keys().next().map(age));
            }
            *answer == Ok(Answer::Backlog { count, dead, oldest_age })
        }
        _ => false,
    }
}
