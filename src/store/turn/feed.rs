//! Writing the change feed: recording changes, trimming the log, and the pass over the items that were there
//! before. `model::feed` has the design.

use std::sync::Arc;

use foldhash::HashSet;

use super::Turn;
use crate::{
    model::{Cause, ChangeFeed, Error, FeedEntry, Header, ItemKey, Pass, Result, Revision, Sequence, limits},
    storage::{Effect, FeedChanges},
};

/// The most entries of one batch: each operation may also expire the item that was in its place.
const BATCH_ENTRIES: usize = 2 * limits::BATCH_OPERATIONS;

impl FeedChanges {
    pub(super) fn mark(&self) -> [usize; 3] {
        [self.added.len(), self.removed.len(), self.added_bodies.len()]
    }

    /// Forgets what a batch that failed has recorded since the mark.
    pub(super) fn roll_back(&mut self, [added, removed, bodies]: [usize; 3]) {
        self.added.truncate(added);
        self.removed.truncate(removed);
        self.added_bodies.truncate(bodies);
    }

    /// Makes one batch of what was recorded since the mark.
    pub(super) fn join(&mut self, [added, ..]: [usize; 3]) {
        if let [first, others @ ..] = &mut self.added[added..] {
            others.iter_mut().for_each(|entry| entry.batch = first.number);
        }
    }
}

impl Turn<'_> {
    /// Records that `item` is now the present version, in place of the one that it `ended`.
    pub(super) fn record_write(&mut self, item: &Header, ended: Option<&Header>) {
        let cause = if ended.is_some() { Cause::Replace } else { Cause::Create };
        // A touch that keeps the etag makes no new version.
        if ended.is_none_or(|ended| ended.revision != item.revision) {
            self.record(cause, item, ended, None);
        }
    }

    /// Records that `item` was deleted, or that it expired with this `event`.
    pub(super) fn record_removal(&mut self, item: &Header, event: Option<Sequence>) {
        self.record(if event.is_some() { Cause::Expire } else { Cause::Delete }, item, Some(item), event);
    }

    fn record(&mut self, cause: Cause, item: &Header, ended: Option<&Header>, event: Option<Sequence>) {
        if !self.shard.may_have_feed_entries() {
            return;
        }
        let (is_write, is_logged) = (matches!(cause, Cause::Create | Cause::Replace), self.shard.is_logging());
        if !is_logged {
            self.feed.removed.extend(ended.map(|ended| ended.revision));
        }
        if is_logged || (is_write && self.shard.keeps_feed()) {
            let number = if is_write { item.revision } else { self.shard.state.next_revision() };
            let ended = ended.filter(|_| is_logged).map(Into::into);
            let entry = FeedEntry { number, batch: number, cause, ended, event, ..self.first_entry(item) };
            self.shard.state.feed.log.iter_mut().for_each(|log| log.add(&entry));
            self.shard.state.wake_feed_readers();
            self.feed.added.push(entry);
        }
    }

    /// That of an item that is created now.
    fn first_entry(&self, item: &Header) -> FeedEntry {
        FeedEntry {
            number: item.revision,
            batch: item.revision,
            cause: Cause::Create,
            time: self.now,
            item: item.clone(),
            deadline: self.shard.settings.deadline(item),
            ended: None,
            event: None,
        }
    }

    /// Call it before an item's body is replaced or deleted. One that this turn wrote would never reach storage.
    pub(super) fn keep_unstored_body(&mut self, key: &ItemKey) {
        if self.shard.is_logging()
            && let Some(slot) = self.items.get(key)
            && let (Some(present), Some(body)) = (&slot.present, &slot.body)
            && present.body_revision > self.stored.state.last_revision
        {
            self.feed.added_bodies.push((present.body_revision, body.clone()));
        }
    }

    /// Takes a slice of the log out that is past retention, or no longer kept. It must come before any change is
    /// recorded, since it may end the logging.
    pub(super) fn trim_changes(&mut self) -> Result<()> {
        let Some(mut log) = self.shard.state.feed.log else { return Ok(()) };
        if self.shard.change_trim_time(self.started).is_none_or(|time| time > self.now) {
            return Ok(());
        }
        // More than a turn can add, so that the trimming always catches up.
        let limit = 2 * (self.share.weight + self.share.purge) + BATCH_ENTRIES;
        let found = self.storage.feed(self.stored, log.deleted + 1..Revision::MAX, limit + BATCH_ENTRIES)?;
        if found.len() as u64 != log.count.min((limit + BATCH_ENTRIES) as u64) {
            return Err(Error::damaged("the change log disagrees with its count"));
        }
        let (settings, mut batch) = (&self.shard.settings, None);
        let (is_kept, cutoff) = (settings.change_feed == ChangeFeed::AllVersions, self.now - settings.event_retention);
        for (index, entry) in found.into_iter().enumerate() {
            if is_kept && entry.number > log.trimmed && entry.time > cutoff {
                (log.deleted, log.retained_since) = (log.trimmed, entry.time);
                break;
            } else if batch.replace(entry.batch) != Some(entry.batch) && index >= limit {
                break;
            }
            log.remove(&entry);
            self.feed.removed.extend(entry.ended.map(|ended| ended.revision));
            self.feed.removed.extend((!entry.is_write()).then_some(entry.number));
            self.feed.trimmed.push(entry);
        }
        self.shard.state.feed.log = Some(log);
        self.shard.close_empty_change_log();
        Ok(())
    }

    /// Does a slice of the pass that gives the older items their entries, or that takes all entries away.
    pub(super) fn pass_for_feed(&mut self) -> Result<()> {
        let Some(pass) = self.shard.settings.feed_pass.clone() else { return Ok(()) };
        let is_filling = self.shard.keeps_feed();
        let next = if self.now < pass.resume_time || self.effect == Effect::Delete {
            return Ok(());
        } else if is_filling && self.storage.is_disk_full() {
            Some(pass.paused(self.now))
        } else {
            let found = self.storage.scan(self.stored, &[], pass.after.as_ref(), self.share.purge)?;
            let feed = self.shard.state.feed;
            for stored in &found {
                // What ends a version in this turn has dealt with its entry.
                let present = self.items.get(&stored.key).map_or(Some(stored), |slot| slot.present.as_ref());
                if present.is_none_or(|present| present.revision != stored.revision) {
                    continue;
                } else if !is_filling {
                    self.feed.removed.push(stored.revision);
                } else if stored.revision <= feed.since {
                    self.feed.added.push(FeedEntry { time: feed.since_time, ..self.first_entry(stored) });
                }
            }
            self.effect = Effect::Durable;
            found.get(self.share.purge - 1).map(|last| Pass { after: Some(last.key.clone()), ..Pass::START })
        };
        if next.is_none() {
            self.shard.state.wake_feed_readers();
        }
        Arc::make_mut(&mut self.shard.settings).feed_pass = next;
        Ok(())
    }

    /// An entry that this turn both added and removed never reaches storage.
    pub(super) fn take_feed_changes(&mut self) -> FeedChanges {
        let mut feed = std::mem::take(&mut self.feed);
        let unstored = feed.removed.extract_if(.., |number| *number > self.stored.state.last_revision);
        let unstored: HashSet<Revision> = unstored.collect();
        if !unstored.is_empty() {
            feed.added.retain(|entry| !unstored.contains(&entry.number));
        }
        feed
    }
}
