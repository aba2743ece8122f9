//! The backend of a single node: typed records in an ordered key-value [`engine`].
//!
//! [`layout`] turns changes into writes of keys, the [`writer`] commits and publishes them, and a
//! [`reader`] reads one published state.

pub mod disk;
pub mod engine;
pub mod entries;
pub mod layout;
pub mod memory;
mod reader;
mod writer;

use std::{path::Path, sync::Arc};

use self::{
    engine::Engine,
    reader::{Effort, Reader},
    writer::Writer,
};
use super::{EngineStatistics, Lane, Snapshot, Storage, Traits, Transaction};
use crate::model::Result;

pub struct Embedded(Arc<Writer>);

impl Embedded {
    #[cfg(test)]
    pub fn on_disk(path: &Path) -> Result<Self> {
        Self::on_disk_with(path, disk::Options::default())
    }

    /// Opens the store in a directory, or creates one there.
    pub fn on_disk_with(path: &Path, options: disk::Options) -> Result<Self> {
        Self::new(Box::new(disk::Disk::open_with(path, options)?))
    }

    pub fn in_memory() -> Result<Self> {
        Self::new(Box::new(memory::Memory::default()))
    }

    pub fn new(engine: Box<dyn Engine>) -> Result<Self> {
        Ok(Self(Arc::new(Writer::new(engine)?)))
    }
}

impl Storage for Embedded {
    fn traits(&self) -> Traits {
        Traits { writers: 1, shards_per_transaction: 128, shared: false, blocks: self.0.engine.blocks() }
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>> {
        Ok(Reader::new(&self.0, Effort::Any))
    }

    fn cached_snapshot(&self) -> Option<Box<dyn Snapshot>> {
        Some(Reader::new(&self.0, Effort::Cached))
    }

    fn begin(&self, lane: Lane) -> Result<Box<dyn Transaction>> {
        if lane == Lane::Fast {
            return Ok(Reader::new(&self.0, Effort::FewTombstones));
        }
        // A commit that overlaps the next step gives up its shards before it publishes them.
        self.0.wait_for_commit();
        Ok(Reader::new(&self.0, Effort::Any))
    }

    fn has_failed(&self) -> bool {
        self.0.engine.has_failed()
    }

    fn tend(&self) -> Result<()> {
        self.0.engine.tend()
    }

    fn reclaim(&self) -> Result<()> {
        self.0.reclaim()
    }

    fn disk_bytes(&self) -> Result<u64> {
        Ok(self.0.engine.disk_bytes())
    }

    fn engine_statistics(&self) -> Option<EngineStatistics> {
        self.0.engine.statistics()
    }

    fn close(&self) -> Result<()> {
        self.0.close()
    }
}
