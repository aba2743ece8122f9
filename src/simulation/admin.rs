//! What an admin's change should do to the models of all of a container's shards.

use super::{
    driver::Driver,
    model::{Model, Verdict},
    queue::Queue,
    request::Request,
    tasks::Call,
};
use crate::model::{Start, Timestamp};

impl Driver {
    /// Changes nothing if it is refused.
    pub fn administer(&mut self, call: &Call, now: i64) -> Verdict<()> {
        let (generation, siblings) = (self.generations, self.siblings(call.container));
        let slots = &mut self.models[siblings.clone()];
        if let (Request::Create { default, options, .. }, None) = (&call.request, &slots[0]) {
            slots.fill_with(|| Some(Model::new(generation, *default, *options, now)));
            return Ok(());
        }
        let mut models: Vec<&mut Model> = slots.iter_mut().flatten().collect();
        let first = models.first().ok_or("CONTAINER_NOT_FOUND")?;
        check!(Final, models.iter().all(|model| model.floor <= now), "{call:?} was decided at {now}, which had passed");
        let positions = |models: &[&mut Model], start| {
            models.iter().map(|model| model.log.position(start)).collect::<Verdict<Vec<u64>>>()
        };
        match call.request {
            Request::Create { .. } => return Err("CONTAINER_EXISTS"),
            Request::Update(options) => {
                if options.key_only && first.log.queues.values().any(|queue| queue.options.is_filtered) {
                    return Err("FILTER_NEEDS_ITEM");
                }
                for model in models {
                    if model.options.feed != options.feed {
                        model.history = Default::default();
                    }
                    (model.options, model.tokens) = (options, model.tokens.min(0.0));
                }
            }
            Request::SetDefault { default, force } => {
                if !force && models.iter().any(|model| model.doomed(default, now) > 0) {
                    return Err("WOULD_EXPIRE_ITEMS");
                }
                self.report.count(if models.len() > 1 { "TTL changes of several shards" } else { "TTL changes" }, 1);
                models.into_iter().for_each(|model| model.set_default(default, now));
            }
            Request::Delete { force } => {
                let holds = |model: &&mut Model| {
                    let owed = |queue: &Queue| queue.backlog.len() + queue.dead.len() + model.entries.len() > 0;
                    model.log.queues.values().any(owed) || model.live(now).next().is_some()
                };
                if !force && models.iter().any(holds) {
                    return Err("CONTAINER_NOT_EMPTY");
                }
                slots.fill_with(|| None);
                self.report.count("containers deleted", 1);
            }
            Request::Subscribe { queue, ref start, options } => {
                if first.log.queues.contains_key(&queue) {
                    return Err("SUBSCRIPTION_EXISTS");
                } else if options.is_filtered && first.options.key_only {
                    return Err("FILTER_NEEDS_ITEM");
                }
                for (position, model) in positions(&models, start)?.into_iter().zip(models) {
                    let (backlog, start) = (
                        model.log.backlog_after(position, options),
                        if let Start::At(time) = start { time.0 } else { 0 },
                    );
                    let new = Queue {
                        generations: vec![generation],
                        options,
                        start,
                        backlog,
                        dead: Default::default(),
                        dropped: 0,
                    };
                    model.log.queues.insert(queue, new);
                }
            }
            Request::LimitAttempts { queue, max_attempts } => {
                for model in models {
                    model.log.queue(queue)?.options.max_attempts = max_attempts;
                }
            }
            Request::Seek { queue, time, force } => {
                let (options, start) = (models[0].log.queue(queue)?.options, Start::At(Timestamp(time)));
                let positions = positions(&models, &start)?;
                let skipped =
                    |model: &Model, position: u64| model.log.queues[&queue].backlog.range(..=position).count() as u64;
                if !force && models.iter().zip(&positions).any(|(model, position)| skipped(model, *position) > 0) {
                    return Err("WOULD_SKIP_EXPIRATIONS");
                }
                for (model, position) in models.into_iter().zip(positions) {
                    let (skipped, backlog) = (skipped(model, position), model.log.backlog_after(position, options));
                    let queue = model.log.queue(queue)?;
                    (queue.backlog, queue.start, queue.dropped) = (backlog, 0, queue.dropped + skipped);
                    queue.generations.push(generation);
                }
                self.report.count("seeks", 1);
            }
            Request::Unsubscribe { queue, force } => {
                for model in &mut models {
                    let queue = model.log.queue(queue)?;
                    if !force && queue.backlog.len() + queue.dead.len() > 0 {
                        return Err("SUBSCRIPTION_NOT_EMPTY");
                    }
                }
                models.into_iter().for_each(|model| drop(model.log.queues.remove(&queue)));
            }
            Request::CreateIndex { index, .. } if first.has_index[index] => return Err("INDEX_EXISTS"),
            Request::DeleteIndex { index } if !first.has_index[index] => return Err("INDEX_NOT_FOUND"),
            Request::CreateIndex { index, .. } | Request::DeleteIndex { index } => {
                models.into_iter().for_each(|model| model.has_index[index] ^= true)
            }
            Request::EndBuilds => {}
            _ => unreachable!("{call:?} is not an admin's change"),
        }
        if matches!(call.request, Request::Update(_) | Request::Delete { .. }) {
            let waiting = self.tasks.calls().filter(|other| siblings.contains(&other.container));
            waiting.for_each(|other| other.unmetered = false);
        }
        Ok(())
    }
}
