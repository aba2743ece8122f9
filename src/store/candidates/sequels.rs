//! The sequels of the queries that callers are paging through. Losing one only costs its next page a scan.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;

use crate::query::Sequel;

const MOST_BYTES: usize = 64 << 20;
const MOST_SEQUELS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub struct SequelId {
    /// A hash of the query, and of what its first page drew.
    pub query: u128,
    /// If any new revision ends the sequel: the sum of the shards' last ones.
    pub revisions: Option<u64>,
}

/// The one that was used longest ago comes first. A query has at most one.
#[derive(Default)]
pub struct Sequels(Mutex<VecDeque<(SequelId, Arc<Sequel>)>>);

impl Sequels {
    pub fn get(&self, id: SequelId) -> Option<Arc<Sequel>> {
        let mut sequels = self.0.lock();
        let place = sequels.iter().position(|(each, _)| *each == id)?;
        let found = sequels.remove(place)?;
        sequels.push_back(found.clone());
        Some(found.1)
    }

    pub fn set(&self, id: SequelId, sequel: Option<Arc<Sequel>>) {
        let mut sequels = self.0.lock();
        sequels.retain(|(each, _)| each.query != id.query);
        sequels.extend(sequel.map(|sequel| (id, sequel)));
        while sequels.len() > MOST_SEQUELS
            || sequels.iter().map(|(_, sequel)| sequel.bytes()).sum::<usize>() > MOST_BYTES
        {
            sequels.pop_front();
        }
    }
}
