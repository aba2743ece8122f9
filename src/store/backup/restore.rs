//! Filling an empty store from a backup.
//!
//! The file is read twice. [`inspect`] checks all of it before anything is written. [`restore`]
//! then marks each container as unfinished until all are loaded, so a restore that is killed leaves
//! a store that refuses to serve, and that the next restore clears. One that is killed while it
//! takes the marks off has loaded everything, and the next restore takes off the rest.

use std::{io::Read, sync::Arc};

use super::format::{Decoder, Frame, refusal};
use crate::{
    model::{Body, Container, Error, Reason, Result, Timestamp},
    storage::{Change, Changes, Effect, Lock, Storage},
    store::all_containers,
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
}

pub fn inspect(input: impl Read, now: Timestamp) -> Result<Contents> {
    let (mut frames, time) = open(input)?;
    let mut contents = Contents { time, container_count: 0, item_count: 0, event_count: 0, due_count: 0 };
    let mut container = None;
    while let Some(frame) = frames.next()? {
        match (frame, &container) {
            (Frame::Container(next), _) => {
                contents.container_count += 1;
                container = Some(next);
            }
            (Frame::Items(items), Some(container)) => {
                contents.item_count += items.len() as u64;
                let deadlines = items.iter().filter_map(|(header, _)| container.deadline(header));
                contents.due_count += deadlines.filter(|deadline| time < *deadline && *deadline <= now).count() as u64;
            }
            (Frame::Events(events), Some(_)) => contents.event_count += events.len() as u64,
            (Frame::Leases { .. }, Some(_)) => {}
            _ => return Err(out_of_order()),
        }
    }
    Ok(contents)
}

/// Loads a backup. With `ttl_off`, every container's TTL ends at the time of the backup.
pub fn restore(storage: &dyn Storage, input: impl Read, ttl_off: bool) -> Result<()> {
    let (frames, time) = open(input)?;
    let containers = all_containers(&*storage.snapshot()?)?;
    let (unfinished, others): (Vec<_>, Vec<_>) = containers.iter().partition(|container| container.restoring);
    if others.is_empty() {
        clear_unfinished(storage)?;
        load(storage, frames, time, ttl_off).inspect_err(|_| {
            // If this fails too, the marks remain, and the first error is the one to report.
            let _ = clear_unfinished(storage);
        })?;
    } else if !unfinished.first().is_some_and(|first| others.iter().any(|other| run(other) == run(first)))
        || unfinished.iter().any(|each| each.time != time || ttl_off && each.policy.default_ttl().is_some())
    {
        return Err(not_empty());
    }

    let containers = all_containers(&*storage.snapshot()?)?;
    for container in containers.into_iter().filter(|container| container.restoring) {
        let finished = Container { restoring: false, ..Container::clone(&container) };
        let wake_time = finished.wake_time(finished.time);
        commit(storage, Changes { wake_time, ..Changes::new(Arc::new(finished), Effect::Durable) })?;
    }
    storage.close()
}

/// The same number for all the containers that one restore loaded.
fn run(container: &Container) -> u64 {
    container.epochs.present() ^ container.identity()
}

fn load(storage: &dyn Storage, mut frames: Decoder<impl Read>, time: Timestamp, ttl_off: bool) -> Result<()> {
    let run: u64 = rand::random();
    let mut current = None;
    while let Some(frame) = frames.next()? {
        if let Frame::Container(container) = &frame {
            let mut container = Container { time, restoring: true, ..Container::clone(container) };
            container.epochs.begin(run ^ container.identity(), container.last_revision, container.log.last);
            if ttl_off && container.policy.default_ttl().is_some() {
                container.set_default_ttl(None, time);
            }
            current = Some(Arc::new(container));
        }
        let mut changes = Changes::new(current.clone().ok_or_else(out_of_order)?, Effect::Durable);
        match frame {
            Frame::Items(items) => {
                changes.items = items
                    .into_iter()
                    .map(|(header, body)| Change { old: None, new: Some((header, Body(body))) })
                    .collect();
            }
            Frame::Events(events) => {
                changes.restored_events = events.into_iter().map(|(event, body)| (event, Body(body))).collect();
            }
            Frame::Leases { subscription, leases } => {
                changes.leases =
                    leases.into_iter().map(|lease| (subscription, Change { old: None, new: Some(lease) })).collect();
            }
            Frame::Start { .. } | Frame::Container(_) | Frame::End => {}
        }
        commit(storage, changes)?;
    }
    Ok(())
}

fn clear_unfinished(storage: &dyn Storage) -> Result<()> {
    for container in all_containers(&*storage.snapshot()?)?.into_iter().filter(|container| container.restoring) {
        commit(storage, Changes::new(container, Effect::Delete))?;
    }
    // A restored container keeps its identity, so nothing of a deleted one may be left to sweep.
    storage.reclaim()
}

fn commit(storage: &dyn Storage, changes: Changes) -> Result<()> {
    loop {
        let mut transaction = storage.begin()?;
        match transaction.lock(&changes.container.name, true)? {
            Lock::Busy => {}
            Lock::Held(stored) if stored.epochs != changes.container.epochs => return Err(not_empty()),
            Lock::Held(_) | Lock::Absent => return transaction.commit(vec![changes]),
        }
    }
}

fn open<R: Read>(input: R) -> Result<(Decoder<R>, Timestamp)> {
    let mut frames = Decoder::new(input)?;
    match frames.next()? {
        Some(Frame::Start { time }) => Ok((frames, time)),
        _ => Err(out_of_order()),
    }
}

fn out_of_order() -> Error {
    refusal("has its parts out of order")
}

fn not_empty() -> Error {
    Error::new(Reason::StoreNotEmpty, "the store has containers; restore into an empty one")
}

#[cfg(test)]
mod tests {
    use super::{super::format::Encoder, *};
    use crate::{
        model::{Name, PartitionKeyPath, Settings},
        storage::embedded::Embedded,
    };

    fn backup(time: Timestamp) -> Vec<u8> {
        let container = |(epoch, name)| {
            let partition_key_path = PartitionKeyPath::new("").unwrap();
            let settings = Settings { partition_key_path, default_ttl: None, others: Default::default() };
            Frame::Container(Box::new(Container::new(Name::new("name", name).unwrap(), settings, epoch, time)))
        };
        let frames = [Frame::Start { time }, container((1, "a")), container((2, "b")), Frame::End];
        let mut encoder = Encoder::default();
        frames.iter().flat_map(|frame| encoder.encode(frame).unwrap()).collect()
    }

    fn marks(storage: &dyn Storage) -> Vec<bool> {
        all_containers(&*storage.snapshot().unwrap()).unwrap().iter().map(|container| container.restoring).collect()
    }

    #[test]
    fn a_restore_that_was_killed_while_finishing_is_completed_by_the_same_backup_only() {
        let (storage, file) = (Embedded::in_memory().unwrap(), backup(Timestamp(5)));
        let (frames, time) = open(&file[..]).unwrap();
        load(&storage, frames, time, false).unwrap();
        let first = all_containers(&*storage.snapshot().unwrap()).unwrap().remove(0);
        let finished = Container { restoring: false, ..Container::clone(&first) };
        commit(&storage, Changes::new(Arc::new(finished), Effect::Durable)).unwrap();

        assert_eq!(restore(&storage, &backup(Timestamp(6))[..], false).unwrap_err().reason(), "STORE_NOT_EMPTY");
        assert_eq!(marks(&storage), [false, true]);
        restore(&storage, &file[..], false).unwrap();
        assert_eq!(marks(&storage), [false, false]);
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_refused() {
        let file = backup(Timestamp(5));
        assert_eq!(inspect(&file[..], Timestamp(9)).unwrap().container_count, 2);
        for place in 0..file.len() {
            assert!(inspect(&file[..place], Timestamp(9)).is_err());
            for bit in 0..8 {
                let mut flipped = file.clone();
                flipped[place] ^= 1 << bit;
                assert!(inspect(&flipped[..], Timestamp(9)).is_err());
            }
        }
    }
}
