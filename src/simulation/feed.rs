//! What a shard's change feed should hold, and readers that follow it.
//!
//! The model says which changes each step made, and takes their numbers from storage. Readers go through the handle.

use std::collections::VecDeque;

use futures_util::FutureExt;

use super::{
    Guarantee,
    clock::SECOND,
    driver::Driver,
    log::Moment,
    model::{Entry, Model},
    request::{Key, partition_key},
};
use crate::{
    model::{Cause, Change, ChangeFeed, Cursor, Error, FeedEntry, Item, Revision, Shard, Start, Timestamp},
    storage::Snapshot,
    store::{FeedRead, FeedRequest, FeedWatch},
};

/// A change that the model has made.
#[derive(Clone, Debug)]
pub struct Made {
    pub cause: Cause,
    pub entry: Entry,
    pub time: i64,
    /// The same for the changes of one batch.
    pub batch: Option<u64>,
    pub event: Option<u64>,
}

/// It is empty unless all versions are kept, and starts again whenever the setting changes.
#[derive(Default)]
pub struct History {
    /// Those of the last step, which have no number yet. Its expiries are first.
    unnumbered: Vec<Made>,
    retained: VecDeque<(Revision, Made)>,
    /// The last number that was discarded, once that is known.
    trimmed: Option<Revision>,
    /// When the feed was turned on. A version from before counts as recorded then.
    start_time: i64,
}

#[derive(Default)]
pub struct FeedFollower {
    /// Lost at a restart, while the cursor is kept.
    pub watch: Option<FeedWatch>,
    container: usize,
    feed: ChangeFeed,
    partition: Option<u8>,
    /// The earliest time that the open watch wants.
    since: i64,
    /// With the generation of the container that it came from.
    cursor: Option<(u64, Cursor)>,
}

impl Made {
    fn is(&self, cause: Cause, time: Timestamp, item: &Item) -> bool {
        (self.cause, self.time) == (cause, time.0) && self.entry.is(item, true)
    }
}

impl Model {
    pub fn record(&mut self, changes: impl IntoIterator<Item = Made>) {
        if self.options.feed == ChangeFeed::AllVersions {
            self.history.unnumbered.extend(changes);
        }
    }

    /// The expirations that must stay, because a retained change shows their items.
    pub fn events_in_feed(&self) -> impl Iterator<Item = u64> {
        self.history.retained.iter().filter_map(|(_, made)| made.event)
    }

    /// Follows the trimming of a step, before its commands are applied.
    pub fn follow_feed_trim(&mut self, record: &Shard, moment: Moment) -> usize {
        let (History { retained, trimmed, .. }, before) = (&mut self.history, self.options);
        let Some((log, trimmed)) = record.state.feed.log.zip(trimmed.as_mut()) else { return 0 };
        if record.settings.change_feed != before.feed {
            return 0;
        }
        let count = retained.partition_point(|(number, _)| *number <= log.trimmed);
        for (number, made) in retained.drain(..count) {
            check!(Changes, moment.is_past(made.time, before.retention), "{made:?} was trimmed at {}", moment.now);
            *trimmed = number;
        }
        check!(Changes, *trimmed == log.trimmed, "the feed is trimmed to {}, which is no change", log.trimmed);
        count
    }

    /// Storage must have logged just the changes that the model made.
    pub fn number_changes(&mut self, snapshot: &dyn Snapshot, record: &Shard) {
        self.history.start_time = record.state.feed.since_time.0;
        let (History { unnumbered, retained, trimmed, .. }, log) = (&mut self.history, record.state.feed.log);
        let Some(log) = log.filter(|_| self.options.feed == ChangeFeed::AllVersions) else { return };
        let trimmed = *trimmed.get_or_insert(log.trimmed);
        let after = retained.back().map_or(trimmed, |(number, _)| *number);
        for entry in snapshot.feed(record, after + 1..Revision::MAX, usize::MAX).unwrap() {
            // A step's expiries and its writes each keep their order, and an item's expiry comes before its writes.
            let is_next = |made: &Made| {
                made.entry.key == Key::of(&entry.item.key) || made.event.is_some() == entry.event.is_some()
            };
            let made = unnumbered.iter().position(is_next).map(|index| unnumbered.remove(index));
            let Some(made) =
                made.clone().filter(|made| made.is(entry.cause, entry.time, &shown(snapshot, record, &entry)))
            else {
                Guarantee::Changes.broken(format!("{entry:?} was logged for {made:?}"));
            };
            retained.push_back((entry.number, made));
        }
        check!(Changes, unnumbered.is_empty(), "{unnumbered:?} were not logged");
    }

    /// Nothing is overdue in an idle store, and its feed has no entry beyond its need. Returns how many keys it takes.
    pub fn check_idle_feed(&self, snapshot: &dyn Snapshot, record: &Shard, late: Moment) -> usize {
        let (retained, feed) = (&self.history.retained, record.state.feed);
        let overdue = retained.front().filter(|(_, made)| late.is_past(made.time, self.options.retention));
        check!(Changes, overdue.is_none(), "{overdue:?} is past retention, and not trimmed");
        let stored = snapshot.feed(record, 0..Revision::MAX, usize::MAX).unwrap();
        let logged = || stored.iter().filter(|entry| feed.has_logged(entry));
        let least = if self.options.feed == ChangeFeed::Off { 0 } else { self.entries.len() };
        let is_needed = (least..=least + 2 * retained.len()).contains(&stored.len());
        check!(Changes, is_needed && logged().count() == retained.len(), "the feed has {} entries", stored.len());
        stored.len() + logged().filter_map(FeedEntry::kept_body).count()
    }

    /// What a reader should be given, from the position `after` on.
    fn changes_after(
        &self,
        follower: &FeedFollower,
        after: Revision,
        now: i64,
    ) -> Vec<(Revision, &Entry, Option<&Made>)> {
        let mut changes: Vec<_> = if follower.feed == ChangeFeed::Latest {
            let revision = |entry: &Entry| entry.etag.as_ref().unwrap().rsplit_once('.').unwrap().1.parse().unwrap();
            let wanted = self.live(now).filter(|entry| follower.since <= entry.made.max(self.history.start_time));
            wanted.map(|entry| (revision(entry), entry, None)).collect()
        } else {
            let retained = self.history.retained.iter().filter(|(_, made)| follower.since <= made.time);
            retained.map(|(number, made)| (*number, &made.entry, Some(made))).collect()
        };
        changes.retain(|(number, entry, _)| {
            *number > after && follower.partition.is_none_or(|only| entry.key.partition == only)
        });
        changes.sort_by_key(|(number, ..)| *number);
        changes
    }
}

fn shown(snapshot: &dyn Snapshot, record: &Shard, entry: &FeedEntry) -> Item {
    let body = snapshot.feed_bodies(record, std::slice::from_ref(&entry.item)).unwrap().remove(0);
    Item { deadline: entry.deadline, ..record.settings.item(entry.item.clone(), body.unwrap_or_default()) }
}

impl Driver {
    pub fn move_feed_follower(&mut self) {
        self.report.count("operations", 1);
        let index = self.dice.below(self.feed_followers.len());
        let mut follower = std::mem::take(&mut self.feed_followers[index]);
        let outcome = match follower.watch.take().filter(|_| !self.dice.one_in(10)) {
            Some(watch) => self.read_feed(&mut follower, watch),
            None => self.open_feed(&mut follower),
        };
        self.trace(|| format!("feed follower {index} is at {:?}: {outcome:?}", follower.cursor));
        if let Err(error) = outcome {
            self.report.count(if error.reason() == "CURSOR_TRIMMED" { "changes missed" } else { error.reason() }, 1);
            follower.cursor.take_if(|_| self.dice.one_in(2));
        }
        self.feed_followers[index] = follower;
    }

    fn feed_models(&self, follower: &FeedFollower) -> Vec<&Model> {
        self.models[self.siblings(follower.container)].iter().flatten().collect()
    }

    /// The reason for which a follower must be refused, if any.
    fn feed_refusal(&self, follower: &FeedFollower, is_open: bool) -> Option<&'static str> {
        let models = self.feed_models(follower);
        let Some(first) = models.first() else { return Some("CONTAINER_NOT_FOUND") };
        let is_foreign = follower.cursor.as_ref().is_some_and(|(generation, _)| *generation != first.generation);
        let is_trimmed = |(_, cursor): &(u64, Cursor)| {
            // An open watch of one partition skips the other shards.
            let own = (is_open && follower.partition.is_some())
                .then(|| follower.container - self.siblings(follower.container).start);
            let mut shards = (0..).zip(&models).filter(|(shard, _)| own.is_none_or(|own| own == usize::from(*shard)));
            follower.feed == ChangeFeed::AllVersions
                && shards.any(|(shard, model)| cursor.position(shard).ok() < model.history.trimmed)
        };
        match () {
            () if is_foreign && is_open => Some("CONTAINER_NOT_FOUND"),
            () if first.options.feed < follower.feed => Some("CHANGE_FEED_OFF"),
            () if is_foreign => Some("FOREIGN_CURSOR"),
            () => follower.cursor.as_ref().is_some_and(is_trimmed).then_some("CURSOR_TRIMMED"),
        }
    }

    fn open_feed(&mut self, follower: &mut FeedFollower) -> Result<(), Error> {
        follower.feed = self.dice.pick(&[ChangeFeed::Latest, ChangeFeed::AllVersions]);
        let start = match &follower.cursor {
            Some((_, cursor)) => Start::After(cursor.to_string().parse()?),
            None => {
                follower.container = self.dice.pick(&[0, 0, 1, 2]);
                follower.partition = self.dice.pick(&[None, None, Some(self.partitions[follower.container][0])]);
                let time = Timestamp(self.clock.now - self.dice.pick(&[0, 1, SECOND, 10 * SECOND]));
                [Start::Now, Start::Oldest, Start::At(time)][self.dice.below(3)].clone()
            }
        };
        let (feed, partition) = (Some(follower.feed), follower.partition.map(partition_key));
        let request = FeedRequest { feed, start: start.clone(), partition, key_filter: None };
        let watch = self.store.watch_feed(&self.names[follower.container].container, request).now_or_never().unwrap();
        let (found, expected) = (watch.as_ref().err().map(Error::reason), self.feed_refusal(follower, false));
        let is_too_early = matches!(start, Start::At(_)) && (found, expected) == (Some("CURSOR_TRIMMED"), None);
        check!(Changes, found == expected || is_too_early, "{start:?} was refused with {found:?}, not {expected:?}");
        let (watch, models) = (watch?, self.feed_models(follower));

        follower.since = 0;
        for (shard, model) in (0..).zip(&models) {
            let position = watch.cursor().position(shard).unwrap();
            for (number, entry, made) in model.changes_after(follower, 0, self.clock.now) {
                let is_wanted = match (&start, made) {
                    (Start::At(time), Some(made)) => Some(time.0 <= made.time),
                    // An import, a touch that keeps the etag, and turning the feed on each have a time of their own.
                    (Start::At(time), None) => (time.0 <= entry.made).then_some(true),
                    (Start::After(cursor), _) => Some(cursor.position(shard).unwrap() < number),
                    (start, _) => Some(*start == Start::Oldest),
                };
                let is_right = is_wanted.is_none_or(|is_wanted| is_wanted == (position < number));
                check!(Changes, is_right, "{start:?} began at {position}, beside {number}: {entry:?}");
            }
        }
        // A step that was decided earlier may be committed only now, with changes from before the start.
        follower.since = if let Start::At(time) = start { time.0 } else { 0 };
        (follower.cursor, follower.watch) = (Some((models[0].generation, watch.cursor().clone())), Some(watch));
        Ok(())
    }

    fn read_feed(&mut self, follower: &mut FeedFollower, mut watch: FeedWatch) -> Result<(), Error> {
        let (is_woken, before, now) = (watch.ready().now_or_never().is_some(), watch.cursor().clone(), self.clock.now);
        let (count, bytes) = (self.dice.pick(&[1, 3, 100]), self.dice.pick(&[1, 2000, 100_000]));
        let Some(read) = watch.read(count, bytes).now_or_never() else {
            // It waits for a barrier, and its caller leaves.
            self.note_abandoned(self.siblings(follower.container));
            follower.watch = Some(watch);
            return Ok(());
        };
        let (found, expected) = (read.as_ref().err().map(Error::reason), self.feed_refusal(follower, true));
        let models = self.feed_models(follower);
        let is_throttled = (found, expected) == (Some("THROTTLED"), None) && !models[0].is_serverless();
        check!(Changes, found == expected || is_throttled, "a read from {before} got {read:?}, not {expected:?}");
        let FeedRead { changes, charge, is_behind, is_building } = read?;
        check!(Changes, is_woken || changes.is_empty(), "a reader at {before} was not woken for {changes:?}");
        check!(Changes, !is_behind || before != *watch.cursor(), "a reader stayed at {before}");

        for (shard, model) in (0..).zip(&models) {
            let [from, until] = [&before, watch.cursor()].map(|cursor| cursor.position(shard).unwrap());
            let owed = model.changes_after(follower, from, now);
            let (passed, rest) = owed.split_at(owed.partition_point(|(number, ..)| *number <= until));
            let found: Vec<&Change> = changes.iter().filter(|change| change.shard == shard).collect();
            let is_same = |(&(number, entry, made), change): (&(Revision, &Entry, Option<&Made>), &&Change)| {
                (number, Ok(number)) == (change.number, change.cursor.position(shard))
                    && made
                        .map_or(entry.is(&change.item, true), |made| made.is(change.cause, change.time, &change.item))
            };
            let is_exact = from <= until && passed.len() == found.len() && passed.iter().zip(&found).all(is_same);
            check!(Changes, is_exact, "a read from {from} to {until} got {found:?}, not {passed:?}");
            check!(Changes, rest.is_empty() || is_behind || is_building, "a reader has caught up before {rest:?}");
            let batch = |(.., made): &(Revision, &Entry, Option<&Made>)| made.and_then(|made| made.batch);
            let open = passed.last().and_then(batch);
            let is_split = open.is_some() && rest.iter().any(|next| batch(next) == open);
            check!(Changes, !is_split, "a read split a batch after {until}");
        }
        let name = if follower.feed == ChangeFeed::Latest { "latest versions read" } else { "changes read" };
        self.report.count(name, changes.len());
        self.report.count("reads of a feed that was being filled", is_building.into());
        self.report.digest(changes.len());
        let siblings = self.siblings(follower.container);
        for model in self.models[siblings].iter_mut().flatten() {
            model.spend(charge.0, now);
        }
        follower.cursor.iter_mut().for_each(|(_, cursor)| cursor.clone_from(watch.cursor()));
        follower.watch = Some(watch);
        Ok(())
    }
}
