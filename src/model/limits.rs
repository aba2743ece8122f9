//! The limits that users can meet. `docs/api.md` lists them.

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// An item's compact JSON, without system properties.
pub const ITEM_BYTES: usize = 2 * MIB;
pub const ITEM_DEPTH: usize = 128;
pub const ID_BYTES: usize = 1023;
pub const PARTITION_KEY_BYTES: usize = 2048;
pub const PATH_BYTES: usize = 256;
pub const KEY_PATHS: usize = 3;
pub const SHARDS: u8 = 64;
pub const INDEXES: usize = 32;
pub const INDEX_PATHS: usize = 8;
/// The distinct values that one item has in one index.
pub const INDEXED_ELEMENTS: usize = 1000;
pub const NAME_CHARACTERS: usize = 255;

pub const BATCH_OPERATIONS: usize = 100;
pub const BATCH_BYTES: usize = 2 * MIB;
/// Of the items that one batch changes, old and new together. Any one item can be rewritten within it.
pub const BATCH_INDEX_ENTRIES: usize = 100_000;
pub const BULK_OPERATIONS: usize = 1000;
pub const GET_KEYS: usize = 1000;

pub const DEFAULT_PAGE_SIZE: usize = 100;
pub const PAGE_SIZE: usize = 1000;
/// The items of one reply, which leaves room for its framing within a client's default 4 MiB.
pub const REPLY_BYTES: usize = 3 * MIB;

pub const SUBSCRIPTIONS: usize = 100;
pub const ACK_IDS: usize = 1000;
pub const FILTER_BYTES: usize = 4 * KIB;
/// What a worker says of an expiration that it hands back.
pub const REASON_BYTES: usize = KIB;
pub const DEFAULT_LEASE: Duration = Duration::from_secs(30);
pub const LEASE: Duration = Duration::from_secs(12 * 60 * 60);
pub const PULL_WAIT: Duration = Duration::from_secs(5 * 60);

/// Earlier TTL settings whose expired items still wait for the purge.
pub const PAST_SETTINGS: usize = 100;
/// Retentions, ages and horizons share the range of a TTL.
pub const DURATION: Duration = Duration::from_secs(i32::MAX as u64);
