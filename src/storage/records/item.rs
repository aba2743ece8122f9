//! The records of what a shard holds: items' headers, events and leases. A body is its JSON text.

use std::time::Duration;

use bytes::Bytes;
use prost::{
    Message,
    encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint},
    length_delimiter_len,
};

use crate::model::{Error, Event, Header, ItemKey, Lease, Result, Timestamp, Ttl};

#[derive(Clone, PartialEq, Message)]
pub struct HeaderRecord {
    /// Left out where the record is stored under this key.
    #[prost(bytes = "bytes", tag = 1)]
    key: Bytes,
    #[prost(uint64, tag = 2)]
    revision: u64,
    #[prost(int64, tag = 3)]
    update_time: i64,
    #[prost(sint32, tag = 4)]
    ttl: i32,
    #[prost(uint32, tag = 5)]
    bytes: u32,
    /// How many revisions before this one the body was written.
    #[prost(uint64, tag = 6)]
    body_age: u64,
    /// How long after the update time the countdown starts.
    #[prost(sint64, tag = 7)]
    countdown_offset: i64,
    /// In milliseconds.
    #[prost(uint64, tag = 8)]
    postdating: u64,
    #[prost(int64, optional, tag = 9)]
    expire_at: Option<i64>,
    #[prost(uint32, tag = 10)]
    entry_count: u32,
}

impl HeaderRecord {
    const KEY_TAG: u32 = 1;

    /// Turns an encoded record without a key into one with it. The key is the first field.
    pub fn add_key(key: &ItemKey, without_key: &[u8]) -> Vec<u8> {
        // A vector with no spare room becomes `Bytes` without another allocation.
        let length = key.as_bytes().len();
        let mut record = Vec::with_capacity(1 + length_delimiter_len(length) + length + without_key.len());
        encode_key(Self::KEY_TAG, WireType::LengthDelimited, &mut record);
        encode_varint(length as u64, &mut record);
        [key.as_bytes(), without_key].into_iter().for_each(|part| record.extend_from_slice(part));
        record
    }

    /// Decodes a record that has its key. prost would allocate for that, which a scan can do without.
    pub fn read(mut record: &[u8]) -> Result<Header> {
        let is_key = decode_key(&mut record).is_ok_and(|field| field == (Self::KEY_TAG, WireType::LengthDelimited));
        let length = decode_varint(&mut record).ok().filter(|_| is_key);
        let key = length.and_then(|length| record.split_off(..length as usize));
        let key = key.ok_or_else(|| Error::damaged("a header has no key"))?;
        Ok(Self::decode(record).map_err(Error::damaged)?.with_key(ItemKey::from_bytes(key)))
    }

    pub fn without_key(header: &Header) -> Self {
        Self {
            key: Bytes::new(),
            revision: header.revision,
            update_time: header.update_time.0,
            ttl: header.ttl.map_or(0, Ttl::seconds),
            bytes: header.bytes,
            body_age: header.revision.wrapping_sub(header.body_revision),
            countdown_offset: header.countdown_start.0.wrapping_sub(header.update_time.0),
            postdating: header.postdating.as_millis() as u64,
            expire_at: header.expire_at.map(|time| time.0),
            entry_count: header.entry_count.into(),
        }
    }

    pub fn with_key(&self, key: ItemKey) -> Header {
        Header {
            key,
            revision: self.revision,
            body_revision: self.revision.wrapping_sub(self.body_age),
            update_time: Timestamp(self.update_time),
            countdown_start: Timestamp(self.update_time.wrapping_add(self.countdown_offset)),
            ttl: (self.ttl != 0).then(|| Ttl::new(self.ttl).unwrap_or(Ttl::NEVER)),
            postdating: Duration::from_millis(self.postdating),
            expire_at: self.expire_at.map(Timestamp),
            bytes: self.bytes,
            entry_count: self.entry_count.try_into().unwrap_or(u16::MAX),
        }
    }
}

impl From<&Header> for HeaderRecord {
    fn from(header: &Header) -> Self {
        Self { key: Bytes::copy_from_slice(header.key.as_bytes()), ..Self::without_key(header) }
    }
}

impl From<HeaderRecord> for Header {
    fn from(record: HeaderRecord) -> Self {
        record.with_key(ItemKey::from_bytes(&record.key))
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct EventRecord {
    #[prost(uint64, tag = 1)]
    sequence: u64,
    #[prost(message, required, tag = 2)]
    item: HeaderRecord,
    #[prost(int64, tag = 3)]
    deadline: i64,
    #[prost(int64, tag = 4)]
    record_time: i64,
    #[prost(bool, tag = 5)]
    key_only: bool,
}

impl From<&Event> for EventRecord {
    fn from(event: &Event) -> Self {
        Self {
            sequence: event.sequence,
            item: (&event.item).into(),
            deadline: event.deadline.0,
            record_time: event.record_time.0,
            key_only: !event.has_body,
        }
    }
}

impl From<EventRecord> for Event {
    fn from(record: EventRecord) -> Self {
        Self {
            sequence: record.sequence,
            item: record.item.into(),
            deadline: Timestamp(record.deadline),
            record_time: Timestamp(record.record_time),
            has_body: !record.key_only,
        }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct LeaseRecord {
    #[prost(uint64, tag = 1)]
    sequence: u64,
    #[prost(uint64, tag = 2)]
    attempt: u64,
    #[prost(int64, tag = 3)]
    return_time: i64,
    #[prost(string, optional, tag = 4)]
    reason: Option<String>,
}

impl From<&Lease> for LeaseRecord {
    fn from(lease: &Lease) -> Self {
        Self {
            sequence: lease.sequence,
            attempt: lease.attempt,
            return_time: lease.return_time.0,
            reason: lease.reason.as_deref().map(str::to_owned),
        }
    }
}

impl From<LeaseRecord> for Lease {
    fn from(record: LeaseRecord) -> Self {
        Self {
            sequence: record.sequence,
            attempt: record.attempt,
            return_time: Timestamp(record.return_time),
            reason: record.reason.map(Into::into),
        }
    }
}
