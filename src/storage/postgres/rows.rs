//! Between the model's types and columns.

use std::{borrow::Borrow, collections::HashMap, hash::Hash, sync::Arc};

use prost::Message;
use sha2::{Digest, Sha256};
use tokio_postgres::{
    Error as RowError, Row,
    types::{FromSql, FromSqlOwned, Type},
};

use crate::{
    model::{Body, Event, Header, ItemKey, Lease, Result, Shard, Timestamp, Ttl},
    storage::{
        Entry,
        records::{HeaderRecord, ShardRecord, decode},
    },
};

/// A longer partition key is hashed, since an index entry must fit a third of a page.
const INDEXED_PARTITION_BYTES: usize = 512;
/// Each value of a hierarchical key is hashed alone, so that its prefixes stay prefixes.
const INDEXED_LEVEL_BYTES: usize = 170;
/// No value of a key starts with this, and it is not the last byte either.
const HASHED: u8 = 0x80;

/// What the `key` column starts with, for the items whose keys start with a partition key or a prefix.
pub fn indexed_prefix(prefix: &[u8]) -> Vec<u8> {
    let shorten = |piece: &[u8], longest| match piece.len() <= longest {
        true => piece.to_vec(),
        false => [&[HASHED][..], &Sha256::digest(piece)].concat(),
    };
    let (mut indexed, mut length) = (Vec::new(), 0);
    for level in ItemKey::levels(prefix) {
        indexed.extend(shorten(level, INDEXED_LEVEL_BYTES));
        length += level.len();
    }
    indexed.extend(shorten(&prefix[length..], INDEXED_PARTITION_BYTES));
    indexed
}

/// The `key` column.
pub fn indexed_key(key: &ItemKey) -> Vec<u8> {
    let (partition, id) = key.split();
    [&indexed_prefix(partition), id].concat()
}

/// The `long_key` column.
pub fn long_key(key: &ItemKey) -> Option<&[u8]> {
    let partition = key.split().0;
    (partition.len() > INDEXED_LEVEL_BYTES && indexed_prefix(partition) != partition).then(|| key.as_bytes())
}

/// The `header` column.
pub fn header_record(header: &Header) -> Option<Vec<u8>> {
    let is_plain = header.countdown_start == header.update_time
        && header.postdating.is_zero()
        && header.expire_at.is_none()
        && header.entry_count == 0
        && header.body_revision == header.revision;
    (!is_plain).then(|| HeaderRecord::without_key(header).encode_to_vec())
}

impl FromSql<'_> for HeaderRecord {
    fn from_sql(_: &Type, bytes: &[u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        Ok(decode(bytes)?)
    }

    fn accepts(column: &Type) -> bool {
        *column == Type::BYTEA
    }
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

/// A shard's records, still encoded. The settings and the state are absent in a row that is being created.
pub struct ShardRow {
    settings: Option<Vec<u8>>,
    state: Option<Vec<u8>>,
    subscriptions: Vec<Vec<u8>>,
    pub change_id: Option<i64>,
    pub key: String,
}

/// From `settings, state`, an array of subscriptions, and `change_id, shard`.
pub fn shard_row(row: &Row) -> Result<ShardRow, RowError> {
    let (settings, state, subscriptions) = (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
    Ok(ShardRow { settings, state, subscriptions, change_id: row.try_get(3)?, key: row.try_get(4)? })
}

impl ShardRow {
    pub fn decode(self) -> Result<Option<Arc<Shard>>> {
        let Self { settings: Some(settings), state: Some(state), subscriptions, .. } = self else { return Ok(None) };
        let subscriptions = subscriptions.iter().map(|record| decode(record)).collect::<Result<_>>()?;
        let record = ShardRecord { settings: decode(&settings)?, state: decode(&state)?, subscriptions };
        Ok(Some(Arc::new(record.try_into()?)))
    }
}

/// From `key, revision, write_ms, ttl, bytes, header`.
pub fn header(row: &Row) -> Result<Header, RowError> {
    let (key, revision) = (ItemKey::from_bytes(row.try_get(0)?), unsigned(row, 1)?);
    if let Some(record) = row.try_get::<_, Option<HeaderRecord>>(5)? {
        return Ok(record.with_key(key));
    }
    let ttl = row.try_get::<_, Option<i32>>(3)?.and_then(|seconds| Ttl::new(seconds).ok());
    Ok(Header {
        ttl,
        ..Header::new(key, revision, Timestamp(row.try_get(2)?), row.try_get(4).map(i32::cast_unsigned)?)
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

/// From `sequence, attempt, return_ms, reason`.
pub fn lease(row: &Row) -> Result<Lease, RowError> {
    // It is stored as bytes, since text cannot hold a NUL.
    let reason = row.try_get::<_, Option<&[u8]>>(3)?.map(|reason| String::from_utf8_lossy(reason).into());
    Ok(Lease { reason, ..Lease::new(unsigned(row, 0)?, unsigned(row, 1)?, Timestamp(row.try_get(2)?)) })
}

/// From `entry, key, long_key`.
pub fn entry(row: &Row) -> Result<Entry, RowError> {
    let (entry, key): (&[u8], &[u8]) = (row.try_get(0)?, row.try_get(1)?);
    let value = entry.strip_suffix(key).unwrap_or(entry).to_vec();
    Ok(Entry { value, key: ItemKey::from_bytes(row.try_get::<_, Option<&[u8]>>(2)?.unwrap_or(key)) })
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
