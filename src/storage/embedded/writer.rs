//! Commits changes to the engine, and publishes what is durable.
//!
//! Readers never ask the engine for a view. They take the one that the last commit published after
//! its sync, together with the shards of that moment, so they can see neither half of a commit nor
//! one that is not yet durable. Only the actor's next step may see it sooner, and that is committed after it.

use std::{
    collections::HashMap,
    ops::{ControlFlow, Range},
    sync::Arc,
};

use imbl::OrdMap;
use parking_lot::{FairMutex, Mutex, MutexGuard, RwLock};

use super::{
    engine::{Engine, View, Write},
    entries,
    layout::{self, Key, Table},
};
use crate::{
    model::{Error, Result, Shard, ShardName},
    storage::{Changes, Effect},
};

/// How many keys of a deleted shard one commit removes.
const DELETE_SLICE: usize = 2048;
/// Roughly what the keys and headers of one item or event take.
const RECORD_OVERHEAD_BYTES: u64 = 200;
/// The same for one item in one secondary index, or one entry of the change feed.
const ENTRY_BYTES: u64 = 64;

/// For each shard that has hints in memory only, the shard as the engine has it.
type Saved = HashMap<ShardName, Arc<Shard>>;

type WithNextState<'a> = &'a mut dyn FnMut(Published);

pub struct Writer {
    published: RwLock<Arc<Published>>,
    /// Held through a commit.
    saved: Mutex<Saved>,
    pub engine: Box<dyn Engine>,
    /// Held by the reader of a large body.
    pub large_read: FairMutex<()>,
}

#[derive(Clone)]
pub struct Published {
    pub view: Arc<dyn View>,
    pub shards: OrdMap<ShardName, Arc<Shard>>,
    live: LiveBytes,
}

/// The estimate of the live data, by which the engine collects garbage.
#[derive(Clone, Copy)]
struct LiveBytes {
    shards: u64,
    /// Deleted shards count until their keys are removed, since a collection can free nothing of them before.
    /// It is `None` at a start, until those of the last run have been removed.
    deleted: Option<u64>,
}

impl Writer {
    pub fn new(engine: Box<dyn Engine>) -> Result<Self> {
        let view = engine.view();
        let shards = layout::read_shards(&read_all(&*view, Table::Shards.all().range())?)?;
        let live = LiveBytes { shards: shards.iter().map(|shard| live_bytes(shard)).sum(), deleted: None };
        let shards = shards.into_iter().map(|shard| (shard.name().clone(), shard)).collect();
        let published = RwLock::new(Arc::new(Published { view, shards, live }));
        Ok(Self { published, saved: Mutex::default(), engine, large_read: FairMutex::default() })
    }

    pub fn published(&self) -> Arc<Published> {
        self.published.read().clone()
    }

    /// Waits until the commit that is under way, if any, has ended.
    pub fn wait_for_commit(&self) {
        MutexGuard::unlock_fair(self.saved.lock());
    }

    /// Commits changes that were decided from the state `read`. While it waits for the disk, it may call `meanwhile`
    /// with the state that it will publish.
    pub fn commit(&self, read: &Published, changes: &[Changes], meanwhile: Option<WithNextState>) -> Result<()> {
        let mut saved = self.saved.lock();
        let outcome = self.commit_locked(&mut saved, read, changes, meanwhile);
        MutexGuard::unlock_fair(saved);
        outcome
    }

    fn commit_locked(
        &self,
        saved: &mut Saved,
        read: &Published,
        changes: &[Changes],
        meanwhile: Option<WithNextState>,
    ) -> Result<()> {
        let (latest, mut writes) =
            (self.published(), Vec::with_capacity(changes.iter().map(layout::typical_write_count).sum()));
        for changes in changes {
            let name = changes.shard.name();
            let stored = latest.shards.get(name);
            if stored.map(Arc::as_ptr) != read.shards.get(name).map(Arc::as_ptr) {
                return Err(Error::internal("a commit was refused, because its shard has changed since it was read"));
            }
            changes.check_follows(stored.map(Arc::as_ref))?;
            if changes.effect != Effect::Hint {
                layout::translate(changes, saved.get(name).or(stored).map(Arc::as_ref), &mut writes);
            }
            if !changes.entries.is_empty() {
                entries::translate(&*latest.view, changes.shard.id(), &changes.entries, &mut writes)?;
            }
        }

        let mut next = latest.with_shards_of(changes);
        if !writes.is_empty() {
            match meanwhile {
                Some(meanwhile) => {
                    self.engine.commit_overlapping(writes, &mut |view| meanwhile(Published { view, ..next.clone() }))?
                }
                None => self.engine.commit(writes)?,
            }
            next.view = self.engine.view();
        }
        for Changes { shard, effect, .. } in changes {
            match (effect, latest.shards.get(shard.name())) {
                (Effect::Hint, Some(before)) => drop(saved.entry(shard.name().clone()).or_insert(before.clone())),
                _ => drop(saved.remove(shard.name())),
            }
        }
        self.publish(next);
        Ok(())
    }

    /// The caller holds the lock.
    fn publish(&self, published: Published) {
        let estimate = published.live.deleted.map(|deleted| published.live.shards + deleted);
        *self.published.write() = Arc::new(published);
        estimate.into_iter().for_each(|bytes| self.engine.set_live_bytes(bytes));
    }

    /// Commits writes that change no shard, and publishes a fresh view even if there are none.
    fn commit_upkeep(&self, writes: Vec<Write>) -> Result<()> {
        let saved = self.saved.lock();
        self.engine.commit(writes)?;
        self.publish(Published { view: self.engine.view(), ..Published::clone(&self.published()) });
        MutexGuard::unlock_fair(saved);
        Ok(())
    }

    /// Saves the hints. The lock is held throughout, so that they cannot overwrite a later commit.
    pub fn close(&self) -> Result<()> {
        let mut saved = self.saved.lock();
        let latest = self.published();
        let unsaved = saved.keys().filter_map(|name| latest.shards.get(name).cloned());
        let changes: Vec<_> = unsaved.map(|shard| Changes::new(shard, Effect::Durable)).collect();
        self.commit_locked(&mut saved, &latest, &changes, None)?;
        self.engine.close()
    }

    pub fn reclaim(&self) -> Result<()> {
        // Both come from one state, so that the bytes are those of the shards that are removed here.
        let published = self.published();
        let (deleted, deleted_bytes) =
            (read_all(&*published.view, Table::Deleted.all().range())?, published.live.deleted);
        drop(published);
        let mut writes = Vec::new();
        for (key, _) in deleted {
            self.delete_contents(key[1..].try_into().map(u64::from_be_bytes).map_err(Error::damaged)?, &mut writes)?;
        }
        if !writes.is_empty() {
            self.commit_upkeep(writes)?;
        }
        if deleted_bytes != Some(0) {
            let _saved = self.saved.lock();
            let mut published = Published::clone(&self.published());
            published.live.deleted = Some(published.live.deleted.unwrap_or(0) - deleted_bytes.unwrap_or(0));
            self.publish(published);
        }
        self.engine.reclaim(&|| self.commit_upkeep(Vec::new()))
    }

    /// Removes what a deleted shard held, a slice to a commit so that the actor gets its turns. It leaves the last of
    /// its `writes` uncommitted, so that small shards share a commit.
    fn delete_contents(&self, shard: u64, writes: &mut Vec<Write>) -> Result<()> {
        for table in Table::CONTENTS {
            let mut range = table.of(shard).range();
            loop {
                if writes.len() >= DELETE_SLICE {
                    self.commit_upkeep(std::mem::take(writes))?;
                }
                self.published().view.scan_keys(range.clone(), &mut |key| {
                    writes.push(Key { bytes: key.into() }.remove());
                    if writes.len() < DELETE_SLICE { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
                })?;
                let Some(last) = writes.get(DELETE_SLICE - 1) else { break };
                range.start = [&last.key[..], &[0]].concat();
            }
        }
        writes.push(Table::Deleted.of(shard).remove());
        Ok(())
    }
}

impl Published {
    fn with_shards_of(&self, changes: &[Changes]) -> Self {
        let Self { view, mut shards, mut live } = self.clone();
        for Changes { shard, effect, .. } in changes {
            let before = match effect {
                Effect::Delete => shards.remove(shard.name()),
                Effect::Hint | Effect::Durable => shards.insert(shard.name().clone(), shard.clone()),
            };
            let bytes_before = before.as_deref().map_or(0, live_bytes);
            live.shards -= bytes_before;
            match effect {
                Effect::Delete => live.deleted = live.deleted.map(|deleted| deleted + bytes_before),
                Effect::Hint | Effect::Durable => live.shards += live_bytes(shard),
            }
        }
        Self { view, shards, live }
    }
}

fn live_bytes(shard @ Shard { state, settings, .. }: &Shard) -> u64 {
    let index_count = settings.maintained_indexes().count() as u64 + u64::from(shard.keeps_feed());
    state.items.bytes
        + state.items.count * index_count * ENTRY_BYTES
        + state.feed.log.map_or(0, |log| log.body_bytes + log.count * RECORD_OVERHEAD_BYTES)
        + state.log.stored_bytes
        + (state.items.count + state.log.stored_count + 1) * RECORD_OVERHEAD_BYTES
}

fn read_all(view: &dyn View, range: Range<Vec<u8>>) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut entries = Vec::new();
    view.scan(range, &mut { usize::MAX }, &mut |key, value| {
        entries.push((key.to_vec(), value.to_vec()));
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(entries)
}
