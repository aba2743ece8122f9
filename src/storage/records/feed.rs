//! The records of a change feed: an entry, and where the feed stands.

use prost::Message;

use super::item::HeaderRecord;
use crate::model::{Cause, ChangeLog, Error, Feed, FeedEntry, Header, Result, Timestamp, Version};

/// A cause is stored as its place in this list.
const CAUSES: [Cause; 4] = [Cause::Create, Cause::Replace, Cause::Delete, Cause::Expire];

#[derive(Clone, PartialEq, Message)]
pub struct FeedEntryRecord {
    #[prost(uint64, tag = 1)]
    number: u64,
    /// How many numbers before this one its batch began.
    #[prost(uint64, tag = 2)]
    batch_offset: u64,
    #[prost(uint32, tag = 3)]
    cause: u32,
    /// This and the deadline count from the item's update time.
    #[prost(sint64, tag = 4)]
    time: i64,
    #[prost(message, required, tag = 5)]
    item: HeaderRecord,
    #[prost(sint64, optional, tag = 6)]
    deadline: Option<i64>,
    #[prost(message, optional, tag = 7)]
    ended: Option<VersionRecord>,
    #[prost(uint64, optional, tag = 8)]
    event: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
struct VersionRecord {
    #[prost(uint64, tag = 1)]
    revision: u64,
    /// How many revisions before that one the body was written.
    #[prost(uint64, tag = 2)]
    body_age: u64,
    #[prost(uint32, tag = 3)]
    bytes: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct FeedRecord {
    #[prost(uint64, tag = 1)]
    since: u64,
    #[prost(int64, tag = 2)]
    since_time: i64,
    #[prost(message, optional, tag = 3)]
    log: Option<ChangeLogRecord>,
}

#[derive(Clone, PartialEq, Message)]
struct ChangeLogRecord {
    #[prost(uint64, tag = 1)]
    trimmed: u64,
    #[prost(int64, tag = 2)]
    trimmed_time: i64,
    #[prost(int64, tag = 3)]
    retained_since: i64,
    #[prost(uint64, tag = 4)]
    deleted: u64,
    #[prost(uint64, tag = 5)]
    count: u64,
    #[prost(uint64, tag = 6)]
    body_bytes: u64,
    #[prost(uint64, tag = 7)]
    released_event: u64,
}

impl From<&FeedEntry> for FeedEntryRecord {
    fn from(entry: &FeedEntry) -> Self {
        let offset = |time: Timestamp| time.0.wrapping_sub(entry.item.update_time.0);
        Self {
            number: entry.number,
            batch_offset: entry.number.wrapping_sub(entry.batch),
            cause: entry.cause as u32,
            time: offset(entry.time),
            item: (&entry.item).into(),
            deadline: entry.deadline.map(offset),
            ended: entry.ended.map(|Version { revision, body_revision, bytes }| VersionRecord {
                revision,
                body_age: revision.wrapping_sub(body_revision),
                bytes,
            }),
            event: entry.event,
        }
    }
}

impl TryFrom<FeedEntryRecord> for FeedEntry {
    type Error = Error;

    fn try_from(record: FeedEntryRecord) -> Result<Self> {
        let item = Header::from(record.item);
        let time = |offset: i64| Timestamp(item.update_time.0.wrapping_add(offset));
        Ok(Self {
            number: record.number,
            batch: record.number.wrapping_sub(record.batch_offset),
            cause: *CAUSES.get(record.cause as usize).ok_or_else(|| Error::damaged("a change has no known cause"))?,
            time: time(record.time),
            deadline: record.deadline.map(time),
            item,
            ended: record.ended.map(|VersionRecord { revision, body_age, bytes }| Version {
                revision,
                body_revision: revision.wrapping_sub(body_age),
                bytes,
            }),
            event: record.event,
        })
    }
}

impl From<&Feed> for FeedRecord {
    fn from(feed: &Feed) -> Self {
        let log = feed.log.map(|log| ChangeLogRecord {
            trimmed: log.trimmed,
            trimmed_time: log.trimmed_time.0,
            retained_since: log.retained_since.0,
            deleted: log.deleted,
            count: log.count,
            body_bytes: log.body_bytes,
            released_event: log.released_event,
        });
        Self { since: feed.since, since_time: feed.since_time.0, log }
    }
}

impl From<FeedRecord> for Feed {
    fn from(record: FeedRecord) -> Self {
        let log = record.log.map(|log| ChangeLog {
            trimmed: log.trimmed,
            trimmed_time: Timestamp(log.trimmed_time),
            retained_since: Timestamp(log.retained_since),
            deleted: log.deleted,
            count: log.count,
            body_bytes: log.body_bytes,
            released_event: log.released_event,
        });
        Self { since: record.since, since_time: Timestamp(record.since_time), log }
    }
}
