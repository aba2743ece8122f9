//! The backend of a single node: typed records in an ordered key-value [`Engine`].
//!
//! Readers never ask the engine for a view. They take the one that the last commit published after
//! its sync, together with the container records of that moment, so they can see neither half of
//! a commit nor one that is not yet durable.

mod disk;
pub mod engine;
mod layout;
pub mod memory;
mod reader;

use std::{collections::HashSet, ops::ControlFlow, path::Path, sync::Arc};

use imbl::OrdMap;
use parking_lot::{Mutex, RwLock};

use self::{
    engine::{Engine, View, Write},
    layout::{Key, Table},
};
use super::{Changes, Effect, Lock, Snapshot, Storage, Traits, Transaction};
use crate::model::{Body, Container, Error, Header, ItemKey, Name, Result};

/// How many keys of a deleted container one commit removes.
const SWEEP_SLICE: usize = 2048;
/// Roughly what the keys and headers of one item or event take.
const RECORD_OVERHEAD_BYTES: u64 = 200;

pub struct Embedded(Arc<Inner>);

struct Inner {
    published: RwLock<Arc<State>>,
    /// Held through a commit. It holds the containers whose records are newer in memory.
    writing: Mutex<HashSet<Name>>,
    engine: Box<dyn Engine>,
}

struct State {
    view: Arc<dyn View>,
    containers: OrdMap<Name, Arc<Container>>,
}

impl Embedded {
    /// Opens the store in a directory, or creates one there.
    pub fn on_disk(path: &Path) -> Result<Self> {
        Self::new(Box::new(disk::Disk::open(path)?))
    }

    pub fn in_memory() -> Result<Self> {
        Self::new(Box::new(memory::Memory::default()))
    }

    pub fn new(engine: Box<dyn Engine>) -> Result<Self> {
        let view = engine.view();
        let records = reader::collect(&*view, Table::Containers.all().range(), usize::MAX, |_, value| {
            layout::decode::<Arc<Container>>(value)
        })?;
        let containers = records.into_iter().map(|container| (container.name.clone(), container)).collect();
        let published = RwLock::new(Arc::new(State { view, containers }));
        Ok(Self(Arc::new(Inner { published, writing: Mutex::default(), engine })))
    }

    fn reader(&self) -> Box<Reader> {
        Box::new(Reader { state: self.0.state(), inner: self.0.clone() })
    }

    /// Removes what a deleted container held, a slice to a commit so that the actor gets its turns.
    fn sweep(&self, container: u64) -> Result<()> {
        for table in Table::CONTENTS {
            let mut range = table.of(container).range();
            loop {
                let mut writes = Vec::new();
                self.0.state().view.scan_keys(range.clone(), &mut |key| {
                    writes.push(Key { bytes: key.into() }.remove());
                    if writes.len() < SWEEP_SLICE { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
                })?;
                let Some(last) = writes.last() else { break };
                range.start = last.key.to_vec();
                self.0.commit(Some(writes), &[])?;
            }
        }
        self.0.commit(Some(vec![Table::Deleted.of(container).remove()]), &[])
    }
}

impl Inner {
    fn state(&self) -> Arc<State> {
        self.published.read().clone()
    }

    /// Makes `writes` durable, if there are any to make, and then publishes them with `changes`.
    fn commit(&self, writes: Option<Vec<Write>>, changes: &[Changes]) -> Result<()> {
        let mut unsaved = self.writing.lock();
        let state = self.state();
        let view = match writes {
            Some(writes) => self.engine.commit(writes).map(|()| self.engine.view())?,
            None => state.view.clone(),
        };
        let mut containers = state.containers.clone();
        for Changes { container, effect, .. } in changes {
            match effect {
                Effect::Delete => containers.remove(&container.name),
                _ => containers.insert(container.name.clone(), container.clone()),
            };
            match effect {
                Effect::Hint => unsaved.insert(container.name.clone()),
                _ => unsaved.remove(&container.name),
            };
        }
        *self.published.write() = Arc::new(State { view, containers });
        parking_lot::MutexGuard::unlock_fair(unsaved);
        Ok(())
    }
}

impl Storage for Embedded {
    fn traits(&self) -> Traits {
        Traits { writers: 1, containers_per_transaction: 128, shared: false, blocks: self.0.engine.blocks() }
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>> {
        Ok(self.reader())
    }

    fn item_at_hand(&self, name: &Name, key: &ItemKey, most_bytes: usize) -> Option<(Arc<Container>, Header, Body)> {
        let State { view, containers } = &*self.0.state();
        let container = containers.get(name)?;
        let value = view.get_cached(&layout::item(container.identity(), key).bytes)?;
        let header =
            layout::decode_header(key.clone(), &value).ok().filter(|header| header.bytes as usize <= most_bytes)?;
        let body = view.get_cached(&layout::body(container.identity(), header.revision).bytes)?;
        Some((container.clone(), header, Body(body)))
    }

    fn begin(&self) -> Result<Box<dyn Transaction>> {
        Ok(self.reader())
    }

    fn tend(&self) -> Result<()> {
        self.0.engine.tend()
    }

    fn reclaim(&self) -> Result<()> {
        // Both come from one state, so that whatever is not counted as live has been swept.
        let state = self.0.state();
        let identity = |key: &[u8], _: &[u8]| key[1..].try_into().map(u64::from_be_bytes).map_err(Error::damaged);
        let deleted = reader::collect(&*state.view, Table::Deleted.all().range(), usize::MAX, identity)?;
        let live_bytes = |container: &Arc<Container>| {
            let records = container.item_count + container.log.stored_count + 1;
            container.item_bytes + container.log.stored_bytes + records * RECORD_OVERHEAD_BYTES
        };
        let live_bytes = state.containers.values().map(live_bytes).sum();
        drop(state);
        for container in deleted {
            self.sweep(container)?;
        }
        self.0.engine.reclaim(live_bytes, &|| self.0.commit(Some(Vec::new()), &[]))
    }

    fn disk_bytes(&self) -> Result<u64> {
        Ok(self.0.engine.disk_bytes())
    }

    fn close(&self) -> Result<()> {
        let unsaved = std::mem::take(&mut *self.0.writing.lock());
        let state = self.0.state();
        let records = unsaved.iter().filter_map(|name| state.containers.get(name).cloned());
        self.reader().commit(records.map(|record| Changes::new(record, Effect::Durable)).collect())?;
        self.0.engine.close()
    }
}

/// A snapshot. The actor is the only writer of containers, so it is the actor's transaction too.
struct Reader {
    state: Arc<State>,
    inner: Arc<Inner>,
}

impl Transaction for Reader {
    fn lock(&mut self, name: &Name, _creating: bool) -> Result<Lock> {
        Ok(self.container(name)?.map_or(Lock::Absent, Lock::Held))
    }

    fn commit(self: Box<Self>, changes: Vec<Changes>) -> Result<()> {
        let mut writes = Vec::new();
        for changes in changes.iter().filter(|changes| changes.effect != Effect::Hint) {
            layout::translate(changes, &mut writes)?;
        }
        self.inner.commit((!writes.is_empty()).then_some(writes), &changes)
    }
}
