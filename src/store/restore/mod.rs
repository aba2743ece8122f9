//! Filling an empty store from a backup, or adding one of its containers to any store.
//!
//! The file is read twice. [`inspect`] checks all of it before anything is written. [`restore`]
//! then marks each container as unfinished until all are loaded, so a restore that is killed leaves
//! a store that refuses to serve, and that the next restore clears. One that is killed while it
//! takes the marks off has loaded everything, and the next restore takes off the rest.

mod frames;
mod shift;
mod writer;

use std::{io::Read, sync::Arc};

use self::{
    frames::{Frames, open, out_of_order},
    shift::Shift,
    writer::Writer,
};
use super::time::check_clock;
use crate::{
    clock::Clock,
    model::{Body, Error, Feed, FeedEntry, Header, ItemKey, Name, Reason, Result, Shard, Timestamp, quote},
    query::entry::Entries,
    storage::{Changes, Effect, EntryChange, ItemChange, LeaseChange, Storage, backup::Frame},
};

/// What a backup holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contents {
    pub time: Timestamp,
    pub container_count: u64,
    pub item_count: u64,
    pub event_count: u64,
    /// Items that were live when the backup was taken, and have come due since.
    pub due_count: u64,
    /// Those of them that are past an absolute deadline, which turning TTL off does not save.
    pub absolute_due_count: u64,
    /// Items, events and changes whose bodies were damaged when the backup was taken.
    pub damaged_count: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options<'a> {
    /// Restores only this one, beside whatever others the store has.
    pub container: Option<&'a Name>,
    /// Ends every container's TTL at the time of the backup.
    pub ttl_off: bool,
    /// Allows a backup that is over 30 days old by the clock.
    pub accept_clock: bool,
    /// Moves the times of a backup that is ahead of the clock back, so that it is of the present.
    pub shed_lead: bool,
}

impl Options<'_> {
    pub fn check_clock(&self, clock: &Clock, backup_time: Timestamp) -> Result<()> {
        if self.accept_clock { Ok(()) } else { check_clock(clock, backup_time, "the backup") }
    }

    fn concerns(&self, shard: &Shard) -> bool {
        self.container.is_none_or(|name| *name == shard.name().container)
    }

    /// A store has one time, so a container that is added must not move it for its `neighbours`.
    fn check_neighbours(&self, clock: &Clock, backup_time: Timestamp, neighbours: &[Arc<Shard>]) -> Result<()> {
        neighbours.iter().try_for_each(|shard| shard.settings.check_restored())?;
        let Some(last_commit) = neighbours.iter().map(|shard| shard.state.commit_time).max() else { return Ok(()) };
        // The restore counts as a commit, so the next start could no longer make this check.
        if !self.accept_clock {
            check_clock(clock, last_commit, "the last commit")?;
        }
        let now = (Timestamp(0) + clock.read().wall).max(floor(neighbours));
        if backup_time > now && !self.shed_lead {
            let message = format!(
                "the backup of {backup_time} is ahead of the store's time, {now}, so the items of the other \
                 containers would expire early; pass --shed-lead to move it back"
            );
            return Err(Error::new(Reason::ClockAhead, message));
        }
        Ok(())
    }
}

fn floor(shards: &[Arc<Shard>]) -> Timestamp {
    shards.iter().map(|shard| shard.state.floor).max().unwrap_or(Timestamp(0))
}

/// The store's time, if that is ahead of the clock. A container that is added is judged by it.
pub fn time_ahead(storage: &dyn Storage, clock: &Clock) -> Result<Option<Timestamp>> {
    let mut shards = storage.snapshot()?.all_shards()?;
    shards.retain(|shard| !shard.settings.restoring);
    Ok(Some(floor(&shards)).filter(|floor| *floor > Timestamp(0) + clock.read().wall))
}

/// Checks a whole backup, and counts all of it or `only` one container. `damaged` is told the container and key of each body that it lacks.
pub fn inspect(
    input: impl Read,
    only: Option<&Name>,
    now: Timestamp,
    mut damaged: impl FnMut(&Name, &ItemKey),
) -> Result<Contents> {
    let (mut frames, time) = open(input, only)?;
    let mut contents = Contents {
        time,
        container_count: 0,
        item_count: 0,
        event_count: 0,
        due_count: 0,
        absolute_due_count: 0,
        damaged_count: 0,
    };
    let (mut feed, mut settings) = (Feed::OFF, None);
    while let Some(frame) = frames.next()? {
        match (frame, &settings) {
            (Frame::Shard(shard), _) => {
                contents.container_count +=
                    u64::from(shard.name().number == 0 && !shard.name().container.is_database_record());
                (feed, settings) = (shard.state.feed, Some(shard.settings));
            }
            (Frame::Feed(entries), Some(settings)) => {
                let keeps_body = |entry: &FeedEntry| feed.has_logged(entry) && entry.kept_body().is_some();
                for (entry, _) in entries.iter().filter(|(entry, body)| keeps_body(entry) && body.0.is_empty()) {
                    contents.damaged_count += 1;
                    damaged(&settings.name.container, &entry.item.key);
                }
            }
            (Frame::Items(items), Some(settings)) => {
                for (header, _) in items.iter().filter(|(_, body)| body.0.is_empty()) {
                    contents.damaged_count += 1;
                    damaged(&settings.name.container, &header.key);
                }
                contents.item_count += items.len() as u64;
                for (header, _) in items.iter().filter(|(header, _)| !settings.is_expired(header, time)) {
                    contents.due_count += u64::from(settings.is_expired(header, now));
                    contents.absolute_due_count += u64::from(header.expire_at.is_some_and(|deadline| deadline <= now));
                }
            }
            (Frame::Events(events), Some(settings)) => {
                for (event, _) in events.iter().filter(|(event, body)| event.has_body && body.0.is_empty()) {
                    contents.damaged_count += 1;
                    damaged(&settings.name.container, &event.item.key);
                }
                contents.event_count += events.len() as u64;
            }
            (Frame::Leases { .. }, Some(_)) => {}
            _ => return Err(out_of_order()),
        }
    }
    Ok(contents)
}

/// Loads a backup. `clock` is the one that `storage` was opened with.
pub fn restore(storage: &dyn Storage, clock: &Clock, input: impl Read, options: Options) -> Result<()> {
    let (frames, time) = open(input, options.container)?;
    options.check_clock(clock, time)?;
    let (shards, neighbours): (Vec<_>, Vec<_>) =
        storage.snapshot()?.all_shards()?.into_iter().partition(|shard| options.concerns(shard));
    options.check_neighbours(clock, time, &neighbours)?;
    let (unfinished, others): (Vec<_>, Vec<_>) = shards.iter().partition(|shard| shard.settings.restoring);
    let is_of_this_backup = |shard: &&Arc<Shard>| {
        // Shedding a lead takes the floor back by an amount that depends on when it was done.
        (shard.state.floor == time || options.shed_lead)
            && !(options.ttl_off && shard.settings.policy.default_ttl().is_some())
    };
    if others.is_empty() {
        clear_unfinished(storage, options)?;
        load(storage, frames, time, Timestamp(0) + clock.read().wall, options).inspect_err(|_| {
            // If this fails too, the marks remain, and the first error is the one to report.
            let _ = clear_unfinished(storage, options);
        })?;
    } else if !unfinished.first().is_some_and(|first| others.iter().any(|other| run(other) == run(first)))
        || !unfinished.iter().all(is_of_this_backup)
    {
        return Err(occupied(options));
    }

    finish(storage, &marked(storage, options)?, options)?;
    storage.close()
}

/// The same number for all the shards that one restore loaded.
fn run(shard: &Shard) -> u64 {
    shard.epoch() ^ shard.id()
}

fn load(
    storage: &dyn Storage,
    mut frames: Frames<impl Read>,
    time: Timestamp,
    now: Timestamp,
    options: Options,
) -> Result<()> {
    let shift = (options.shed_lead && now < time).then(|| Shift { lead: time.since(now), now });
    let (run, mut current, mut writer) = (rand::random::<u64>(), None, Writer::new(storage, occupied(options)));
    while let Some(mut frame) = frames.next()? {
        if let Frame::Shard(shard) = &mut frame {
            let (id, state) = (shard.id(), &mut shard.state);
            (state.floor, state.commit_time) = (time, time.max(now));
            let settings = Arc::make_mut(&mut shard.settings);
            settings.restoring = true;
            settings.restart_passes();
            settings.epochs.begin(run ^ id, state.last_revision, state.log.last);
            if options.ttl_off && settings.policy.default_ttl().is_some() {
                shard.set_default_ttl(None, time);
            }
        }
        shift.inspect(|shift| shift.frame(&mut frame));
        if let Frame::Shard(shard) = &frame {
            current = Some(Arc::new(Shard::clone(shard)));
        }
        let mut changes = Changes::new(current.clone().ok_or_else(out_of_order)?, Effect::Durable);
        match frame {
            Frame::Feed(entries) => {
                for (entry, body) in entries {
                    let kept = entry.kept_body().filter(|_| changes.shard.state.feed.has_logged(&entry));
                    changes.feed.added_bodies.extend(kept.map(|kept| (kept.body_revision, body)));
                    changes.feed.added.push(entry);
                }
            }
            Frame::Items(items) => {
                items.into_iter().for_each(|(header, body)| load_item(&mut changes, header, body));
            }
            Frame::Events(events) => changes.restored_events = events,
            Frame::Leases { subscription, leases } => {
                let add = |lease| LeaseChange { subscription, old: None, new: Some(lease) };
                changes.leases = leases.into_iter().map(add).collect();
            }
            Frame::Start { .. } | Frame::Shard(_) | Frame::End => {}
        }
        writer.add(changes)?;
    }
    writer.commit()
}

/// Adds an item that the store does not have, with its entries. A backup holds none, since they follow from it.
pub fn load_item(changes: &mut Changes, mut header: Header, body: Body) {
    let settings = &changes.shard.settings;
    if !settings.indexes.is_empty() {
        let values = Entries::of(settings, &header, &body).values;
        header.set_entry_count(values.len());
        changes.entries.push(EntryChange {
            key: header.key.clone(),
            old: None,
            new: Some(header.body_revision),
            values,
        });
    }
    changes.items.push(ItemChange { old: None, new: Some(header), body: Some(body) });
}

/// Takes the marks off.
fn finish(storage: &dyn Storage, shards: &[Arc<Shard>], options: Options) -> Result<()> {
    let mut writer = Writer::new(storage, occupied(options));
    for shard in shards {
        let mut finished = Shard::clone(shard);
        Arc::make_mut(&mut finished.settings).restoring = false;
        let wake_time = Some(finished.wake_time(shard.state.floor, shard.state.floor));
        writer.add(Changes { wake_time, ..Changes::new(Arc::new(finished), Effect::Durable) })?;
    }
    writer.commit()
}

fn marked(storage: &dyn Storage, options: Options) -> Result<Vec<Arc<Shard>>> {
    let mut shards = storage.snapshot()?.all_shards()?;
    shards.retain(|shard| shard.settings.restoring && options.concerns(shard));
    Ok(shards)
}

fn clear_unfinished(storage: &dyn Storage, options: Options) -> Result<()> {
    let mut writer = Writer::new(storage, occupied(options));
    marked(storage, options)?.into_iter().try_for_each(|shard| writer.add(Changes::new(shard, Effect::Delete)))?;
    writer.commit()?;
    // A restored shard keeps its id, so nothing of a deleted one may be left to remove later.
    storage.reclaim()
}

fn occupied(options: Options) -> Error {
    match options.container {
        None => Error::new(
            Reason::StoreNotEmpty,
            "the store has containers; restore into an empty one, or add one with --container",
        ),
        Some(name) => {
            let message =
                format!("the store has a container {}; delete it first, or restore into another store", quote(name));
            Error::new(Reason::ContainerExists, message)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{NewContainer, ShardName, Start},
        storage::{backup::Encoder, embedded::Embedded},
        store::{Admin, Store, WatchRequest},
    };

    fn backup(time: Timestamp) -> Vec<u8> {
        let container = |(epoch, name)| {
            Frame::Shard(Box::new(Shard::new(ShardName::from(name), &NewContainer::default(), epoch, time)))
        };
        let frames = [Frame::Start { time }, container((1, "a")), container((2, "b")), Frame::End];
        let mut encoder = Encoder::default();
        frames.iter().flat_map(|frame| encoder.encode(frame)).collect()
    }

    fn marks(storage: &dyn Storage) -> Vec<bool> {
        storage.snapshot().unwrap().all_shards().unwrap().iter().map(|shard| shard.settings.restoring).collect()
    }

    #[test]
    fn a_restore_that_was_killed_while_finishing_is_completed_by_the_same_backup_only() {
        let (storage, file) = (Embedded::in_memory().unwrap(), backup(Timestamp(5)));
        let (frames, time) = open(&file[..], None).unwrap();
        let (clock, options) = (Clock::system(), Options { accept_clock: true, ..Options::default() });
        load(&storage, frames, time, time, options).unwrap();
        finish(&storage, &storage.snapshot().unwrap().all_shards().unwrap()[..1], options).unwrap();

        let another = restore(&storage, &clock, &backup(Timestamp(6))[..], options);
        assert_eq!(another.unwrap_err().reason(), "STORE_NOT_EMPTY");
        assert_eq!(marks(&storage), [false, true]);
        restore(&storage, &clock, &file[..], options).unwrap();
        assert_eq!(marks(&storage), [false, false]);
    }

    #[test]
    fn a_killed_restore_of_one_container_is_completed_without_harm_to_the_others() {
        let (storage, file, clock) = (Embedded::in_memory().unwrap(), backup(Timestamp(5)), Clock::system());
        let names = ["a", "b"].map(|name| Name::from(name.to_owned()));
        let [a, b] =
            names.each_ref().map(|name| Options { container: Some(name), accept_clock: true, ..Options::default() });
        restore(&storage, &clock, &file[..], a).unwrap();
        let first = storage.snapshot().unwrap().all_shards().unwrap();
        let (frames, time) = open(&file[..], b.container).unwrap();
        load(&storage, frames, time, time, b).unwrap();
        assert_eq!(marks(&storage), [false, true]);

        assert_eq!(restore(&storage, &clock, &file[..], a).unwrap_err().reason(), "RESTORING");
        restore(&storage, &clock, &file[..], b).unwrap();
        assert_eq!(marks(&storage), [false, false]);
        assert_eq!(storage.snapshot().unwrap().all_shards().unwrap()[..1], first);
    }

    /// Its position may be past the restored log's end, so it would miss the next expirations.
    #[tokio::test]
    async fn a_watch_that_slept_through_a_deletion_and_a_restore_ends() {
        let (file, clock, name) = (backup(Timestamp(5)), Clock::system(), Name::from("a".to_owned()));
        let options = Options { container: Some(&name), accept_clock: true, ..Options::default() };
        let store = Store::start(Box::new(Embedded::in_memory().unwrap()), clock.clone(), false).unwrap();
        restore(&*store.actor().storage, &clock, &file[..], options).unwrap();
        let request = WatchRequest { start: Start::Now, partition: None, id_prefix: String::new(), condition: None };
        let mut watch = store.watch(&name, request).await.unwrap();
        watch.read(1).await.unwrap();

        store.administer(&name, Admin::Delete { force: true }, None, None).await.unwrap();
        restore(&*store.actor().storage, &clock, &file[..], options).unwrap();
        assert_eq!(watch.read(1).await.err().unwrap().reason(), "CONTAINER_NOT_FOUND");
        store.abandon();
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_refused() {
        let file = backup(Timestamp(5));
        assert_eq!(inspect(&file[..], None, Timestamp(9), |_, _| {}).unwrap().container_count, 2);
        for place in 0..file.len() {
            assert!(inspect(&file[..place], None, Timestamp(9), |_, _| {}).is_err());
            for bit in 0..8 {
                let mut flipped = file.clone();
                flipped[place] ^= 1 << bit;
                assert!(inspect(&flipped[..], None, Timestamp(9), |_, _| {}).is_err());
            }
        }
    }
}
