//! Commits a restore's changes. Those of small shards go together, since a sync for each would take most of the time.

use crate::{
    model::{Error, Result},
    storage::{Changes, Lane, Lock, Storage},
};

/// What is gathered for one commit, at most, before the frame that takes it past this.
const COMMIT_BYTES: usize = 256 << 10;
/// What an item, an event, a change or a lease counts for beside its body.
const RECORD_BYTES: usize = 256;

pub struct Writer<'a> {
    storage: &'a dyn Storage,
    /// For a shard that something else has created meanwhile.
    occupied: Error,
    gathered: Vec<Changes>,
    bytes: usize,
}

impl<'a> Writer<'a> {
    pub fn new(storage: &'a dyn Storage, occupied: Error) -> Self {
        Self { storage, occupied, gathered: Vec::new(), bytes: 0 }
    }

    /// Takes changes to a shard. If the last were to the same one, these must only add records to it.
    pub fn add(&mut self, changes: Changes) -> Result<()> {
        let Changes { items, restored_events, leases, feed, .. } = &changes;
        let bodies = items.iter().flat_map(|change| &change.body).chain(restored_events.iter().map(|(_, body)| body));
        let bodies = bodies.chain(feed.added_bodies.iter().map(|(_, body)| body));
        let bytes = bodies.map(|body| body.0.len()).sum::<usize>()
            + (items.len() + restored_events.len() + leases.len() + feed.added.len()) * RECORD_BYTES;

        let is_full = self.gathered.len() >= self.storage.traits().shards_per_transaction;
        match self.gathered.last_mut().filter(|last| last.shard.name() == changes.shard.name()) {
            Some(last) => {
                last.items.extend(changes.items);
                last.entries.extend(changes.entries);
                last.restored_events.extend(changes.restored_events);
                last.leases.extend(changes.leases);
                last.feed.added.extend(changes.feed.added);
                last.feed.added_bodies.extend(changes.feed.added_bodies);
            }
            None => {
                if is_full {
                    self.commit()?;
                }
                self.gathered.push(changes);
            }
        }
        self.bytes += bytes;
        if self.bytes >= COMMIT_BYTES { self.commit() } else { Ok(()) }
    }

    /// Makes all that it has taken durable.
    pub fn commit(&mut self) -> Result<()> {
        'attempt: while !self.gathered.is_empty() {
            let mut transaction = self.storage.begin(Lane::Slow)?;
            for Changes { shard, .. } in &self.gathered {
                match transaction.lock(shard.name(), true)? {
                    Lock::Busy => continue 'attempt,
                    Lock::Held(stored) if stored.settings.epochs != shard.settings.epochs => {
                        return Err(self.occupied.clone());
                    }
                    Lock::Held(_) | Lock::Absent => {}
                }
            }
            transaction.commit(std::mem::take(&mut self.gathered))?;
        }
        self.bytes = 0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{
        model::{Lease, Name, NewContainer, Shard, Timestamp},
        storage::{Effect, LeaseChange, embedded::Embedded},
    };

    #[test]
    fn it_commits_when_it_has_many_shards_or_many_records() {
        let storage = Embedded::in_memory().unwrap();
        let (mut writer, most) =
            (Writer::new(&storage, Error::internal("occupied")), storage.traits().shards_per_transaction);
        let shard = |id: usize| {
            Arc::new(Shard::new(
                Name::from(format!("c{id}")).shard(0),
                &NewContainer::default(),
                id as u64,
                Timestamp(0),
            ))
        };
        let stored_count = || storage.snapshot().unwrap().all_shards().unwrap().len();
        for id in 0..=most {
            assert_eq!(stored_count(), 0);
            writer.add(Changes::new(shard(id), Effect::Durable)).unwrap();
        }
        let count = COMMIT_BYTES / RECORD_BYTES;
        for sequence in 0..count as u64 {
            assert_eq!(stored_count(), most);
            let lease = LeaseChange { subscription: 1, old: None, new: Some(Lease::new(sequence, 1, Timestamp(0))) };
            writer.add(Changes { leases: vec![lease], ..Changes::new(shard(most), Effect::Durable) }).unwrap();
        }
        assert_eq!(stored_count(), most + 1);
        assert_eq!(storage.snapshot().unwrap().leases(&shard(most), 1, 0, usize::MAX).unwrap().len(), count);
    }
}
