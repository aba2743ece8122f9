//! The block cache, which bounds the memory that tables take however many keys they hold.
//!
//! A lookup tests a filter page of every sorted run, so even a cache hit for each would be a large share of
//! its cost. Filter and index pages are therefore pinned in their tables when they are first read, as long
//! as a budget lasts. Past that they share the cache with the data blocks.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use foldhash::fast::RandomState;

use super::file_system::ReadMode;

/// Pinned pages and cached blocks share this. As blocks of one size replace those of another, the allocator can hold
/// more than twice this much memory for them.
const TOTAL_MIB: u64 = 128;
const PINNED_MIB: u64 = 96;
const TYPICAL_BLOCK_BYTES: u64 = 2048;
/// About what the cache and the allocator spend on a block, beside its bytes.
const BLOCK_OVERHEAD_BYTES: u64 = 256;

/// A table's number, and the offset of a block or a page in it.
pub type BlockId = (u64, u64);

/// A block or a page. Its reference count lies beside its bytes. That of `Bytes` would cost each lookup one more miss
/// in the CPU's cache.
pub type Cached = Arc<[u8]>;

pub struct Cache {
    blocks: quick_cache::sync::Cache<BlockId, Cached, BlockWeight, RandomState>,
    pinned_bytes: AtomicU64,
    mib: u64,
}

#[derive(Clone)]
struct BlockWeight;

impl quick_cache::Weighter<BlockId, Cached> for BlockWeight {
    fn weight(&self, _: &BlockId, block: &Cached) -> u64 {
        block.len() as u64 + BLOCK_OVERHEAD_BYTES
    }
}

/// How the blocks of a table are read.
#[derive(Clone, Copy)]
pub enum Access {
    Cached(ReadMode),
    /// A compaction reads each block once and in order, so it reads ahead and leaves the cache alone.
    Sequential,
}

impl Access {
    pub const BLOCKING: Self = Self::Cached(ReadMode::Blocking);
}

impl Cache {
    pub fn new(mib: u64) -> Self {
        let (block_count, capacity) =
            ((TOTAL_MIB * mib / (TYPICAL_BLOCK_BYTES + BLOCK_OVERHEAD_BYTES)) as usize, (TOTAL_MIB - PINNED_MIB) * mib);
        let (hasher, lifecycle) = Default::default();
        let blocks = quick_cache::sync::Cache::with(block_count, capacity, BlockWeight, hasher, lifecycle);
        Self { blocks, pinned_bytes: AtomicU64::new(0), mib }
    }

    pub fn get(&self, id: BlockId) -> Option<Cached> {
        self.blocks.get(&id)
    }

    pub fn insert(&self, id: BlockId, block: Cached) {
        self.blocks.insert(id, block);
    }

    /// Takes `bytes` from the budget for pinned pages, if it has that much left.
    pub fn try_pin(&self, bytes: u64) -> bool {
        let add = |pinned| Some(pinned + bytes).filter(|total| *total <= PINNED_MIB * self.mib);
        self.pinned_bytes.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    pub fn unpin(&self, bytes: u64) {
        self.pinned_bytes.fetch_sub(bytes, Relaxed);
    }

    /// Gives the blocks whatever the pinned pages do not use.
    pub fn rebalance(&self) {
        self.blocks.set_capacity(TOTAL_MIB * self.mib - self.pinned_bytes.load(Relaxed));
    }

    pub fn bytes(&self) -> u64 {
        self.blocks.weight() + self.pinned_bytes.load(Relaxed)
    }
}
