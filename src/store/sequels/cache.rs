//! The sequels of the queries that callers are paging through. Losing one only costs its next page a scan.

use std::{path::PathBuf, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::spill::SpillFile;
use crate::{
    model::{Name, Timestamp},
    query::{Sequel, Spill},
    quota::{Holder, Quota},
};

const MOST_BYTES: usize = 64 << 20;
const MOST_SEQUELS: usize = 256;
/// Of temporary files: for one container's queries, and in all.
const CONTAINER_SPILL_BYTES: usize = 2 << 30;
const NODE_SPILL_BYTES: usize = 3 << 30;
/// A caller that gives up says nothing, so a sequel that has a file is dropped when it has been unused for this long.
const LONGEST_IDLE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq)]
pub struct SequelId {
    /// A hash of the query, and of what its first page drew.
    pub query: u128,
    /// If any new revision makes the sequel untrue: the sum of the shards' last ones.
    pub revisions: Option<u64>,
    /// If any delete or expiry does too. With no new revision, the same count means the same items.
    pub live_count: Option<u64>,
}

struct Kept {
    id: SequelId,
    sequel: Arc<Sequel>,
    memory_bytes: usize,
    last_use: Timestamp,
}

pub struct Sequels {
    /// The one that was used longest ago comes first. A query has at most one.
    kept: Mutex<Vec<Kept>>,
    /// Closing a large file is slow, so those that have one wait here for [`Self::reclaim`].
    dropped: Mutex<Vec<Arc<Sequel>>>,
    spill_folder: PathBuf,
    spill_quota: Quota,
}

impl Default for Sequels {
    fn default() -> Self {
        // `/tmp` is often in memory.
        let spill_folder = std::env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        let (kept, dropped) = Default::default();
        Self { kept, dropped, spill_folder, spill_quota: Quota::new(CONTAINER_SPILL_BYTES, NODE_SPILL_BYTES) }
    }
}

impl Sequels {
    pub fn get(&self, id: SequelId, now: Timestamp) -> Option<Arc<Sequel>> {
        let mut kept = self.kept.lock();
        let found = kept.extract_if(.., |each| each.id == id).next()?;
        Some(kept.push_mut(Kept { last_use: now, ..found }).sequel.clone())
    }

    pub fn insert(&self, id: SequelId, sequel: Arc<Sequel>, now: Timestamp) {
        let mut kept = self.kept.lock();
        self.discard(kept.extract_if(.., |each| each.id.query == id.query));
        kept.push(Kept { id, memory_bytes: sequel.memory_bytes(), sequel, last_use: now });
        while kept.len() > MOST_SEQUELS || kept.iter().map(|each| each.memory_bytes).sum::<usize>() > MOST_BYTES {
            self.discard(kept.drain(..1));
        }
    }

    pub fn remove(&self, query: u128) {
        self.discard(self.kept.lock().extract_if(.., |each| each.id.query == query));
    }

    /// Room for a query's next sequel. It drops the last one, whose file would count against the same quota.
    pub fn new_spill(&self, query: u128, container: Name) -> Box<dyn Spill> {
        let last: Vec<_> = self.kept.lock().extract_if(.., |each| each.id.query == query).collect();
        drop(last);
        Box::new(SpillFile::new(self.spill_folder.clone(), self.spill_quota.empty(Holder::Container(container))))
    }

    /// Closes the files of the sequels that were dropped, or are idle.
    pub fn reclaim(&self, now: Timestamp) {
        let is_idle = |each: &mut Kept| each.sequel.has_spilled() && now.since(each.last_use) >= LONGEST_IDLE;
        self.discard(self.kept.lock().extract_if(.., is_idle));
        let dropped = std::mem::take(&mut *self.dropped.lock());
        drop(dropped);
    }

    fn discard(&self, kept: impl Iterator<Item = Kept>) {
        self.dropped.lock().extend(kept.map(|kept| kept.sequel).filter(|sequel| sequel.has_spilled()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::query::SequelBuilder;

    #[test]
    fn a_file_is_closed_once_its_sequel_is_removed_or_has_been_idle() {
        let sequels = Sequels::default();
        let id = |query| SequelId { query, revisions: None, live_count: None };
        let [replaced, idle, used, small] = [(0, 20), (1, 20), (2, 20), (3, 1)].map(|(query, count)| {
            let spill = sequels.new_spill(query, Name::new("container", "orders").unwrap());
            let mut builder = SequelBuilder::new(None, Some(spill)).with_buffer(200);
            (0..count).for_each(|position| builder.push(&[position], &[]));
            let sequel = builder.finish();
            sequels.insert(id(query), sequel.clone(), Timestamp(0));
            Arc::downgrade(&sequel)
        });
        let are_open = || [&replaced, &idle, &used, &small].map(|sequel| sequel.strong_count() > 0);
        sequels.remove(0);
        sequels.get(id(2), Timestamp(1));
        sequels.reclaim(Timestamp(119_999));
        assert_eq!(are_open(), [false, true, true, true]);
        sequels.reclaim(Timestamp(120_000));
        assert_eq!(are_open(), [false, false, true, true]);
    }
}
