//! Subscribers that follow a log with a cursor. They read at random, so most are often stalled.

use futures_util::FutureExt;

use super::{Guarantee, driver::Driver, log::Logged, request::partition_key};
use crate::{
    model::{Cursor, Error},
    store::{Filter, Start, Watch},
};

#[derive(Default)]
pub struct Watcher {
    /// Lost at a restart, while the cursor is kept.
    pub watch: Option<Watch>,
    container: usize,
    partition: Option<u8>,
    /// With the generation of the container that it came from.
    cursor: Option<(u64, Cursor)>,
}

impl Driver {
    pub fn move_watcher(&mut self) {
        self.report.count("operations", 1);
        let index = self.dice.below(self.watchers.len());
        let mut watcher = std::mem::take(&mut self.watchers[index]);
        let outcome = match watcher.watch.take().filter(|_| !self.dice.one_in(10)) {
            Some(watch) => self.follow(&mut watcher, watch),
            None => self.connect(&mut watcher),
        };
        self.trace(|| format!("watcher {index} of {} is at {:?}: {outcome:?}", watcher.container, watcher.cursor));
        if let Err(error) = outcome {
            self.check_refusal(&watcher, &error);
            self.report.count(error.reason(), 1);
            watcher.cursor.take_if(|_| self.dice.one_in(2));
        }
        self.watchers[index] = watcher;
    }

    fn connect(&mut self, watcher: &mut Watcher) -> Result<(), Error> {
        let start = match watcher.cursor {
            Some((_, cursor)) => Start::After(cursor.to_string().parse()?),
            None => {
                watcher.container = self.dice.below(self.models.len());
                watcher.partition = self.dice.pick(&[None, None, Some(0)]);
                self.dice.pick(&[Start::Now, Start::Oldest])
            }
        };
        let filter = Filter::new(watcher.partition.map(partition_key).as_ref(), String::new());
        let watch = self.store.watch(&self.names[watcher.container], start, filter).now_or_never().unwrap()?;
        let expected = self.models[watcher.container].as_ref().and_then(|model| match start {
            Start::Now => Some((model.generation, model.log.last())),
            Start::Oldest => Some((model.generation, model.log.trimmed)),
            Start::After(cursor) => {
                let usable = self.refusal(watcher).is_none();
                usable.then_some((model.generation, cursor.sequence))
            }
        });
        let position = watch.cursor().sequence;
        check!(Resumable, expected.is_some_and(|(_, at)| at == position), "{start:?} began at {position}");
        watcher.cursor = expected.map(|(generation, _)| (generation, watch.cursor()));
        watcher.watch = Some(watch);
        Ok(())
    }

    fn follow(&mut self, watcher: &mut Watcher, mut watch: Watch) -> Result<(), Error> {
        let from = watch.cursor().sequence;
        let woken = watch.ready().now_or_never().is_some();
        let bytes = self.dice.pick(&[1, 2000, 100_000]);
        let read = if woken { watch.read(bytes).now_or_never().unwrap()? } else { Vec::new() };
        let (refusal, until) = (self.refusal(watcher), watch.cursor().sequence);
        let (Some(model), None) = (&self.models[watcher.container], refusal) else {
            Guarantee::Resumable.broken(format!("a watch after {from} got {read:?}, not {refusal:?}"));
        };
        let last = model.log.last();
        check!(Resumable, until <= last && (from < until || until == last), "a watch went {from} to {until} of {last}");

        let passes = |event: &Logged| watcher.partition.is_none_or(|only| event.entry.key.partition == only);
        let expected = (from + 1..=until).filter(|sequence| passes(model.log.event(*sequence)));
        let whole = expected.eq(read.iter().map(|expiration| expiration.cursor.sequence));
        let same = whole && read.iter().all(|each| model.log.event(each.cursor.sequence).is(each));
        check!(Resumable, same, "a watch from {from} to {until} got {read:?}");
        self.report.count("events watched", read.len());
        self.report.digest(until);
        (watcher.cursor, watcher.watch) = (Some((model.generation, watch.cursor())), Some(watch));
        Ok(())
    }

    /// Why the watcher cannot go on from its cursor.
    fn refusal(&self, watcher: &Watcher) -> Option<&'static str> {
        let Some(model) = &self.models[watcher.container] else { return Some("CONTAINER_NOT_FOUND") };
        match watcher.cursor? {
            (generation, _) if generation != model.generation => Some("FOREIGN_CURSOR"),
            (_, cursor) => (cursor.sequence < model.log.trimmed).then_some("CURSOR_TRIMMED"),
        }
    }

    fn check_refusal(&self, watcher: &Watcher, error: &Error) {
        let agreed = match (self.refusal(watcher), error.reason()) {
            // A watch that was open learns that its own container is gone.
            (Some("FOREIGN_CURSOR"), "CONTAINER_NOT_FOUND") => true,
            (Some("CURSOR_TRIMMED"), "CURSOR_TRIMMED") => {
                let oldest = error.metadata().iter().find(|(key, _)| *key == "oldest_cursor");
                let oldest = oldest.and_then(|(_, cursor)| cursor.parse::<Cursor>().ok());
                oldest.map(|cursor| cursor.sequence)
                    == self.models[watcher.container].as_ref().map(|model| model.log.trimmed)
            }
            (expected, reason) => expected == Some(reason),
        };
        check!(Resumable, agreed, "a watch at {:?} ended with {error:?}", watcher.cursor);
    }
}
