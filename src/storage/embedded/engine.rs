//! The ordered key-value store beneath the embedded backend: files, or memory.

use std::{
    ops::{ControlFlow, Range},
    sync::Arc,
};

use bytes::Bytes;
use smallvec::SmallVec;

use crate::{model::Result, storage::EngineStatistics};

/// Most keys fit without an allocation.
pub type KeyBytes = SmallVec<[u8; INLINE_KEY_BYTES]>;
pub const INLINE_KEY_BYTES: usize = 56;

/// Sets a key, or without a value removes it.
#[derive(Clone, Debug)]
pub struct Write {
    pub key: KeyBytes,
    pub value: Option<Bytes>,
    /// Says that the key is absent, which lets its tombstone be dropped sooner. It is always safe to say no.
    pub is_new: bool,
}

pub type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>;
pub type Meanwhile<'a> = &'a mut dyn FnMut(Arc<dyn View>);
pub type VisitKey<'a> = &'a mut dyn FnMut(&[u8]) -> ControlFlow<()>;

pub trait View: Send + Sync {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>>;

    /// The value, if there is one and it can be read without waiting for I/O.
    fn get_cached(&self, key: &[u8]) -> Option<Bytes> {
        self.get(key).ok()?
    }

    /// A copy in which a scan, and the search for an earlier key, fail rather than wait for I/O. `None` if they never wait.
    fn without_waiting(&self) -> Option<Box<dyn View>> {
        None
    }

    /// One answer for each key.
    fn get_many(&self, keys: &[KeyBytes]) -> Vec<Result<Option<Bytes>>> {
        keys.iter().map(|key| self.get(key)).collect()
    }

    /// One answer for each key that is `prefix` and then one of the numbers, big-endian.
    fn get_numbered(&self, prefix: &[u8], numbers: &[u64]) -> Vec<Result<Option<Bytes>>> {
        numbers.iter().map(|number| self.get(&[prefix, &number.to_be_bytes()].concat())).collect()
    }

    /// Visits keys and values in order. A scan also steps over the tombstones of removed keys, which
    /// takes time and finds nothing. Each one lowers `tombstones`, and at zero the scan gives up. It
    /// then returns the key that it had reached, before which it has visited everything.
    fn scan(&self, range: Range<Vec<u8>>, tombstones: &mut usize, visit: Visit) -> Result<Option<Vec<u8>>>;

    /// The same without reading the values, which may be large or damaged.
    fn scan_keys(&self, range: Range<Vec<u8>>, visit: VisitKey) -> Result<()>;

    /// A key before `key`, with few others between the two. It is empty if there are few before `key` at all.
    fn earlier_key(&self, key: &[u8]) -> Result<Vec<u8>>;

    fn first_key(&self, range: Range<Vec<u8>>) -> Result<Option<Vec<u8>>> {
        let mut first = None;
        self.scan_keys(range, &mut |key| {
            first = Some(key.to_vec());
            ControlFlow::Break(())
        })?;
        Ok(first)
    }

    fn count_keys(&self, range: Range<Vec<u8>>) -> Result<u64> {
        let mut count = 0;
        self.scan_keys(range, &mut |_| {
            count += 1;
            ControlFlow::Continue(())
        })?;
        Ok(count)
    }
}

pub trait Engine: Send + Sync {
    /// Everything committed so far. Never called during a commit.
    fn view(&self) -> Arc<dyn View>;

    /// Applies writes to distinct keys atomically and durably. Never called twice at once.
    fn commit(&self, writes: Vec<Write>) -> Result<()>;

    /// The same. While it waits for its sync, it may call `meanwhile` with the view that the commit will leave. If it
    /// fails after that, all writing has ended.
    fn commit_overlapping(&self, writes: Vec<Write>, _meanwhile: Meanwhile) -> Result<()> {
        self.commit(writes)
    }

    /// Whether a read can wait for I/O.
    fn blocks(&self) -> bool;

    /// Whether a failed write has ended all writing until a restart.
    fn has_failed(&self) -> bool {
        false
    }

    /// Whether the disk is full. Commits still succeed out of a reserve, which the caller must keep for deletes.
    fn is_full(&self) -> bool {
        false
    }

    /// Takes an estimate of the live data, by which it decides when to collect garbage and to slow commits.
    fn set_live_bytes(&self, _live_bytes: u64) {}

    /// Does a little upkeep, and reports whether commits can succeed.
    fn tend(&self) -> Result<()> {
        Ok(())
    }

    /// Closes removed files, which frees their space. Old views keep them open, so it calls `renew` to
    /// have those replaced.
    fn reclaim(&self, _renew: &dyn Fn() -> Result<()>) -> Result<()> {
        Ok(())
    }

    fn disk_bytes(&self) -> u64 {
        0
    }

    fn statistics(&self) -> Option<EngineStatistics> {
        None
    }

    /// No commit follows.
    fn close(&self) -> Result<()> {
        Ok(())
    }
}
