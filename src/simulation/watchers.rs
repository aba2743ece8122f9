//! Subscribers that follow a container's logs with a cursor. They read at random, so most are often stalled.

use futures_util::FutureExt;

use super::{
    clock::SECOND,
    driver::Driver,
    log::Logged,
    model::{Model, Verdict},
    request::{condition, partition_key},
};
use crate::{
    model::{Cursor, Error, Start, Timestamp},
    store::{Watch, WatchRequest},
};

#[derive(Default)]
pub struct Watcher {
    /// Lost at a restart, while the cursor is kept.
    pub watch: Option<Watch>,
    container: usize,
    partition: Option<u8>,
    is_filtered: bool,
    /// The earliest record time that the open watch wants.
    since: i64,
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
            self.report.count(error.reason(), 1);
            watcher.cursor.take_if(|_| self.dice.one_in(2));
        }
        self.watchers[index] = watcher;
    }

    fn connect(&mut self, watcher: &mut Watcher) -> Result<(), Error> {
        let start = match &watcher.cursor {
            Some((_, cursor)) => Start::After(cursor.to_string().parse()?),
            None => {
                watcher.container = self.dice.below(self.models.len());
                watcher.partition = self.dice.pick(&[None, None, Some(self.partitions[watcher.container][0])]);
                watcher.is_filtered = self.dice.one_in(4);
                let time = Timestamp(self.clock.now - self.dice.pick(&[-SECOND, 0, SECOND, 10 * SECOND]));
                [Start::Now, Start::Oldest, Start::At(time)][self.dice.below(3)].clone()
            }
        };
        watcher.since = if let Start::At(time) = start { time.0 } else { 0 };
        let expected = self.shards(watcher).and_then(|models| match &start {
            _ if watcher.is_filtered && models[0].options.key_only => Err("FILTER_NEEDS_ITEM"),
            Start::After(_) => self.positions(watcher, false),
            start => models.iter().map(|model| model.log.position(start)).collect(),
        });
        let (partition, condition) = (watcher.partition.map(partition_key), watcher.is_filtered.then(condition));
        let request = WatchRequest { start: start.clone(), partition, id_prefix: String::new(), condition };
        let watch = self.store.watch(&self.names[watcher.container].container, request).now_or_never().unwrap();
        let found = watch.as_ref().map(|watch| self.sequences(watcher, watch.cursor())).map_err(Error::reason);
        check!(Resumable, found == expected, "{start:?} began at {found:?}, not {expected:?}");
        let watch = watch.inspect_err(|error| self.check_oldest_cursor(watcher, false, error))?;
        (watcher.cursor, watcher.watch) =
            (Some((self.shards(watcher).unwrap()[0].generation, watch.cursor().clone())), Some(watch));
        Ok(())
    }

    fn follow(&mut self, watcher: &mut Watcher, mut watch: Watch) -> Result<(), Error> {
        let woken = watch.ready().now_or_never().is_some();
        let bytes = self.dice.pick(&[1, 2000, 100_000]);
        let read = if woken { watch.read(bytes).now_or_never().unwrap() } else { Ok(Vec::new()) };
        // A watch that was open learns that its own container is gone.
        let from = self
            .positions(watcher, true)
            .map_err(|reason| if reason == "FOREIGN_CURSOR" { "CONTAINER_NOT_FOUND" } else { reason });
        let agreed = from.as_ref().err().copied() == read.as_ref().err().map(Error::reason);
        check!(Resumable, agreed, "a watch from {from:?} got {read:?}");
        let read = read.inspect_err(|error| self.check_oldest_cursor(watcher, true, error))?;

        let (models, from, until) =
            (self.shards(watcher).unwrap(), from.unwrap(), self.reached(watcher, watch.cursor(), !woken));
        let last: Vec<u64> = models.iter().map(|model| model.log.last()).collect();
        check!(Resumable, from != until || until == last, "a watch stayed at {from:?} of {last:?}");
        let passes = |event: &Logged| {
            watcher.partition.is_none_or(|only| event.entry.key.partition == only)
                && (!watcher.is_filtered || event.passes_filter())
                && watcher.since <= event.recorded
        };
        for (shard, model) in models.iter().enumerate() {
            let (from, until) = (from[shard], until[shard]);
            check!(Resumable, (from..=last[shard]).contains(&until), "a watch went {from} to {until} of {last:?}");
            let found = || read.iter().filter(|each| usize::from(each.shard) == shard);
            let expected = (from + 1..=until).filter(|sequence| passes(model.log.event(*sequence)));
            let same = expected.eq(found().map(|each| each.sequence))
                && found().all(|each| model.log.event(each.sequence).is(each));
            check!(Resumable, same, "a watch from {from} to {until} got {read:?}");
        }
        // An event's own cursor is after those that came up to it, and before the others.
        for (index, each) in read.iter().enumerate() {
            let at = self.sequences(watcher, &each.cursor);
            let is_right = read
                .iter()
                .enumerate()
                .all(|(other, event)| (event.sequence <= at[usize::from(event.shard)]) == (other <= index));
            check!(Resumable, is_right, "the cursor of {each:?} does not divide {read:?} there");
        }
        let generation = models[0].generation;
        self.report.count("events watched", read.len());
        self.report.digest(until);
        (watcher.cursor, watcher.watch) = (Some((generation, watch.cursor().clone())), Some(watch));
        Ok(())
    }

    fn shards(&self, watcher: &Watcher) -> Verdict<Vec<&Model>> {
        self.models[self.siblings(watcher.container)]
            .iter()
            .map(|model| model.as_ref().ok_or("CONTAINER_NOT_FOUND"))
            .collect()
    }

    fn sequences(&self, watcher: &Watcher, cursor: &Cursor) -> Vec<u64> {
        (0..self.siblings(watcher.container).len()).map(|shard| cursor.position(shard as u8).unwrap()).collect()
    }

    /// How far a watcher has got in each shard. An open watch of one partition `skips` the other shards, which do not wake it and cannot end it.
    fn reached(&self, watcher: &Watcher, cursor: &Cursor, skips: bool) -> Vec<u64> {
        let reached = |(index, sequence): (usize, u64)| match &self.models[index] {
            Some(model) if skips && watcher.partition.is_some() && index != watcher.container => model.log.last(),
            _ => sequence,
        };
        self.siblings(watcher.container).zip(self.sequences(watcher, cursor)).map(reached).collect()
    }

    /// Where the watcher's cursor is, or why it cannot go on from there.
    fn positions(&self, watcher: &Watcher, is_open: bool) -> Verdict<Vec<u64>> {
        let (models, (generation, cursor)) = (self.shards(watcher)?, watcher.cursor.as_ref().unwrap());
        let positions = self.reached(watcher, cursor, is_open);
        if *generation != models[0].generation {
            Err("FOREIGN_CURSOR")
        } else if models.iter().zip(&positions).any(|(model, position)| *position < model.log.trimmed) {
            Err("CURSOR_TRIMMED")
        } else {
            Ok(positions)
        }
    }

    /// The cursor that a refusal offers must skip only what has been trimmed.
    fn check_oldest_cursor(&self, watcher: &Watcher, is_open: bool, error: &Error) {
        let (Some((_, cursor)), "CURSOR_TRIMMED") = (&watcher.cursor, error.reason()) else { return };
        let offered =
            error.metadata().iter().find(|(key, _)| *key == "oldest_cursor").map(|(_, text)| text.parse().unwrap());
        let models = self.shards(watcher).unwrap();
        let expected = models
            .iter()
            .zip(self.reached(watcher, cursor, is_open))
            .map(|(model, position)| position.max(model.log.trimmed));
        let agreed = offered.is_some_and(|offered| expected.eq(self.sequences(watcher, &offered)));
        check!(Resumable, agreed, "a watch at {cursor:?} ended with {error:?}");
    }
}
