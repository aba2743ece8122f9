//! Writes the new data directory of `lapsedb check --salvage`.
//!
//! As in a restore, each container is marked as unfinished until all are written, so that no server starts on
//! part of them.

use std::{path::Path, sync::Arc};

use crate::{
    model::{Error, Reason, Result, Shard},
    storage::{
        Changes, Effect, Lane, Storage,
        embedded::{Embedded, disk::Options},
    },
};

const COMMIT_BYTES: usize = 4 << 20;

pub struct Salvage {
    storage: Embedded,
    pending: Option<Changes>,
    pending_bytes: usize,
}

impl Salvage {
    pub fn create(path: &Path) -> Result<Self> {
        if path.join("format").exists() {
            let message = format!("{path:?} already holds a store; salvage into a new directory");
            return Err(Error::new(Reason::StoreNotEmpty, message));
        }
        Ok(Self { storage: Embedded::on_disk_with(path, Options::default())?, pending: None, pending_bytes: 0 })
    }

    /// Adds about `bytes` to the next commit of `shard`.
    pub fn add(&mut self, shard: &Shard, bytes: usize, change: impl FnOnce(&mut Changes)) -> Result<()> {
        change(self.pending.get_or_insert_with(|| Changes::new(Arc::new(shard.clone()), Effect::Durable)));
        self.pending_bytes += bytes;
        if self.pending_bytes < COMMIT_BYTES { Ok(()) } else { self.commit(shard) }
    }

    /// Commits what was added, and leaves the shard as it is given here.
    pub fn commit(&mut self, shard: &Shard) -> Result<()> {
        let shard = marked(shard, true);
        let pending = self.pending.take().unwrap_or_else(|| Changes::new(shard.clone(), Effect::Durable));
        self.pending_bytes = 0;
        self.storage.begin(Lane::Slow)?.commit(vec![Changes { shard, ..pending }])
    }

    pub fn finish(self) -> Result<()> {
        let transaction = self.storage.begin(Lane::Slow)?;
        let shards = transaction.all_shards()?;
        transaction.commit(shards.iter().map(|shard| Changes::new(marked(shard, false), Effect::Durable)).collect())?;
        self.storage.close()
    }
}

fn marked(shard: &Shard, is_unfinished: bool) -> Arc<Shard> {
    let mut shard = shard.clone();
    Arc::make_mut(&mut shard.settings).restoring = is_unfinished;
    Arc::new(shard)
}
