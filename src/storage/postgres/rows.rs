//! Between the model's types and columns.

use std::{
    borrow::{Borrow, Cow},
    collections::HashMap,
    hash::Hash,
    sync::Arc,
};

use sha2::{Digest, Sha256};
use tokio_postgres::{Error as RowError, Row, types::FromSqlOwned};

use crate::{
    model::{Body, Event, Header, ItemKey, Lease, Result, Shard, Timestamp, Ttl},
    storage::records::{ShardRecord, decode},
};

/// A longer partition prefix is hashed, since an index entry must fit a third of a page.
const INDEXED_PARTITION_BYTES: usize = 512;
/// No partition prefix starts with this, and it is not the last byte either.
const HASHED: u8 = 0x80;

/// What the `key` column of a partition's items starts with.
pub fn indexed_partition(prefix: &[u8]) -> Cow<'_, [u8]> {
    if prefix.len() <= INDEXED_PARTITION_BYTES {
        prefix.into()
    } else {
        [&[HASHED][..], &Sha256::digest(prefix)].concat().into()
    }
}

/// The `key` column.
pub fn indexed_key(key: &ItemKey) -> Vec<u8> {
    let (partition, id) = key.split();
    [&indexed_partition(partition), id].concat()
}

/// The `long_key` column.
pub fn long_key(key: &ItemKey) -> Option<&[u8]> {
    (key.split().0.len() > INDEXED_PARTITION_BYTES).then(|| key.as_bytes())
}

pub fn first<T: FromSqlOwned>(row: &Row) -> Result<T, RowError> {
    row.try_get(0)
}

pub fn unsigned(row: &Row, column: usize) -> Result<u64, RowError> {
    row.try_get(column).map(i64::cast_unsigned)
}

pub fn signed(numbers: impl IntoIterator<Item = u64>) -> Vec<i64> {
    numbers.into_iter().map(u64::cast_signed).collect()
}

/// A shard's records, still encoded. The first two are absent in a row that is being created.
pub struct ShardRow(Option<Vec<u8>>, Option<Vec<u8>>, Vec<Vec<u8>>);

/// From `settings, state` and an array of subscriptions.
pub fn shard_row(row: &Row) -> Result<ShardRow, RowError> {
    Ok(ShardRow(row.try_get(0)?, row.try_get(1)?, row.try_get(2)?))
}

impl ShardRow {
    pub fn decode(self) -> Result<Option<Arc<Shard>>> {
        let Self(Some(settings), Some(state), subscriptions) = self else { return Ok(None) };
        let subscriptions = subscriptions.iter().map(|record| decode(record)).collect::<Result<_>>()?;
        let record = ShardRecord { settings: decode(&settings)?, state: decode(&state)?, subscriptions };
        Ok(Some(Arc::new(record.try_into()?)))
    }
}

/// From `key, revision, write_ms, ttl, bytes` and the start of the countdown.
pub fn header(row: &Row) -> Result<Header, RowError> {
    let revision = unsigned(row, 1)?;
    Ok(Header {
        key: ItemKey::from_bytes(row.try_get(0)?),
        revision,
        // A body is in its item's row, so it needs no number of its own.
        body_revision: revision,
        update_time: Timestamp(row.try_get(2)?),
        ttl: row.try_get::<_, Option<i32>>(3)?.and_then(|seconds| Ttl::new(seconds).ok()),
        bytes: row.try_get(4).map(i32::cast_unsigned)?,
        countdown_start: Timestamp(row.try_get(5)?),
    })
}

/// From a header's columns, then `sequence, deadline_ms, record_ms`, and whether there is a body.
pub fn event(row: &Row) -> Result<Event, RowError> {
    Ok(Event {
        item: header(row)?,
        sequence: unsigned(row, 6)?,
        deadline: Timestamp(row.try_get(7)?),
        record_time: Timestamp(row.try_get(8)?),
        has_body: row.try_get(9)?,
    })
}

/// From `sequence, attempt, return_ms`.
pub fn lease(row: &Row) -> Result<Lease, RowError> {
    Ok(Lease { sequence: unsigned(row, 0)?, attempt: unsigned(row, 1)?, return_time: Timestamp(row.try_get(2)?) })
}

/// From a number and a body.
pub fn numbered_body(row: &Row) -> Result<(u64, Body), RowError> {
    Ok((unsigned(row, 0)?, Body(row.try_get::<_, Option<Vec<u8>>>(1)?.unwrap_or_default().into())))
}

/// Puts what a statement found in the order in which it was asked for.
pub fn arrange<'a, K, Q, V>(
    found: impl IntoIterator<Item = (K, V)>,
    asked: impl IntoIterator<Item = &'a Q>,
) -> impl Iterator<Item = Option<V>>
where
    K: Borrow<Q> + Eq + Hash,
    Q: Eq + Hash + ?Sized + 'a,
    V: Clone,
{
    let found: HashMap<K, V> = found.into_iter().collect();
    asked.into_iter().map(move |key| found.get(key).cloned())
}
