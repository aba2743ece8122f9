//! Items and their expirations, as they are stored and as callers see them.

use std::{fmt::Write, time::Duration};

use super::{
    Body, ContainerRid, Cursor, Document, Etag, Index, ItemKey, Position, Result, Revision, Sequence, Timestamp, Ttl,
};

/// At least what an item takes in a reply, beside its body and its key: etags, times and a cursor.
pub const ENVELOPE_BYTES: usize = 300;

/// An item with no more index entries than this does not record their count, so building an index leaves its header alone.
const FEW_ENTRIES: usize = 16;

/// All that is stored of an item but its body, and all that the rules need.
#[derive(Clone, Debug, PartialEq)]
pub struct Header {
    pub key: ItemKey,
    pub revision: Revision,
    /// The revision that wrote the body. A touch makes a new revision, and keeps the body.
    pub body_revision: Revision,
    pub update_time: Timestamp,
    /// The TTL counts from here: the update time, or an earlier one if the write kept the deadline.
    pub countdown_start: Timestamp,
    /// What is added to that, if a step of the clock was on probation then.
    pub postdating: Duration,
    pub ttl: Option<Ttl>,
    /// The deadline at the container's `expire_at_path`.
    pub expire_at: Option<Timestamp>,
    /// The body's length.
    pub bytes: u32,
    /// How many entries it has in the secondary indexes, if that is more than a few, and else 0. It only tells a turn
    /// how much work removing them will be.
    pub entry_count: u16,
}

impl Header {
    /// Of an item that is written at `time`, with a new body and no deadline of its own.
    pub fn new(key: ItemKey, revision: Revision, time: Timestamp, bytes: u32) -> Self {
        Self {
            key,
            revision,
            body_revision: revision,
            update_time: time,
            countdown_start: time,
            postdating: Duration::ZERO,
            ttl: None,
            expire_at: None,
            bytes,
            entry_count: 0,
        }
    }

    pub fn set_entry_count(&mut self, count: usize) {
        self.entry_count = if count > FEW_ENTRIES { count.try_into().unwrap_or(u16::MAX) } else { 0 };
    }

    /// Where the item is indexed for its TTL; nowhere if its `ttl` is -1.
    pub fn ttl_position(&self) -> Option<(Index, Position)> {
        let start = self.countdown_start + self.postdating;
        let (index, time) = match self.ttl {
            None => (Index::Inherited, start),
            Some(ttl) => (Index::Own, start + ttl.duration()?),
        };
        Some((index, Position { time, number: self.revision }))
    }

    /// Where it is indexed for its TTL and for its absolute deadline. A deadline that had passed when it
    /// was written is indexed at the write, so that the purge need not go back over its own tombstones.
    pub fn positions(&self) -> impl Iterator<Item = (Index, Position)> + use<> {
        let absolute = self.expire_at.map(|time| Position { time: time.max(self.update_time), number: self.revision });
        self.ttl_position().into_iter().chain(absolute.map(|position| (Index::Absolute, position)))
    }

    /// Whether `deadline` comes from the item's entry in `index`, and not from its other one.
    pub fn owes_deadline_to(&self, index: Index, deadline: Timestamp) -> bool {
        (index == Index::Absolute) == (self.expire_at == Some(deadline))
    }

    pub fn position_in(&self, index: Index) -> Option<Position> {
        self.positions().find_map(|(each, position)| (each == index).then_some(position))
    }

    /// At least as many bytes as the item takes in a reply.
    pub fn reply_bytes(&self) -> usize {
        self.bytes as usize + self.envelope_bytes()
    }

    /// The key twice, since the id may be the partition key.
    fn envelope_bytes(&self) -> usize {
        2 * self.key.as_bytes().len() + ENVELOPE_BYTES
    }
}

impl Document {
    /// Its header, if it is written at `time`.
    pub fn header(&self, revision: Revision, time: Timestamp) -> Header {
        Header {
            ttl: self.ttl,
            expire_at: self.expire_at,
            ..Header::new(self.key.clone(), revision, time, self.body.0.len() as u32)
        }
    }
}

/// A stored expiration.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub sequence: Sequence,
    pub item: Header,
    pub deadline: Timestamp,
    pub record_time: Timestamp,
    /// False in a key-only event.
    pub has_body: bool,
}

impl Event {
    pub fn body_bytes(&self) -> u32 {
        if self.has_body { self.item.bytes } else { 0 }
    }

    /// At least as many bytes as the expiration takes in a reply.
    pub fn reply_bytes(&self) -> usize {
        self.body_bytes() as usize + self.item.envelope_bytes()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeadlineSource {
    TtlOff,
    ContainerDefault,
    ItemTtl,
    ExpireAt,
}

/// The damaged items that a page passed over.
#[derive(Debug, Default)]
pub struct Damage {
    pub count: u64,
    /// The first few, without bodies.
    pub items: Vec<Item>,
}

impl Damage {
    /// Few enough that, with the longest keys, they fit beside a full page.
    const LISTED: usize = 10;

    pub fn add(&mut self, item: Item) {
        self.count += 1;
        self.items.extend((self.items.len() < Self::LISTED).then_some(item));
    }
}

/// An item as callers see it.
#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub header: Header,
    /// Empty where only the key is wanted.
    pub body: Body,
    pub etag: Etag,
    pub deadline: Option<Timestamp>,
    /// `None` in an expiration.
    pub source: Option<DeadlineSource>,
}

impl Item {
    /// At least as many bytes as it takes in a reply.
    pub fn reply_bytes(&self) -> usize {
        self.body.0.len() + self.header.envelope_bytes()
    }

    /// The body with `_etag` and `_ts` added.
    pub fn json(&self) -> Result<String> {
        let Some(properties) = self.body.text()?.strip_suffix('}') else {
            return Ok(String::new());
        };
        let mut json = String::with_capacity(properties.len() + Etag::BYTES + 40);
        json += properties;
        json += r#","_etag":""#;
        self.etag.write_to(&mut json);
        json.extend([r#"","_ts":"#, itoa::Buffer::new().format(self.header.update_time.epoch_seconds()), "}"]);
        Ok(json)
    }

    /// The body with the system properties of Cosmos DB, whose etags are in quotes.
    pub fn resource(&self, container: ContainerRid) -> Result<String> {
        let Some(properties) = self.body.text()?.strip_suffix('}') else {
            return Ok(String::new());
        };
        let (rid, etag) = (container.item(&self.header.key), &self.etag);
        let link = container.item_link(rid);
        let mut json = String::with_capacity(properties.len() + 200);
        json += properties;
        // Writing to a string cannot fail.
        let _ = write!(
            json,
            r#","_rid":"{rid}","_self":"{link}","_etag":"\"{etag}\"","_attachments":"attachments/","_ts":{}}}"#,
            self.header.update_time.epoch_seconds()
        );
        Ok(json)
    }
}

/// An expiration as subscribers see it.
#[derive(Clone, Debug, PartialEq)]
pub struct Expiration {
    pub shard: u8,
    pub sequence: Sequence,
    pub cursor: Cursor,
    pub item: Item,
    /// The item's body cannot be read, and so is empty.
    pub is_damaged: bool,
    pub record_time: Timestamp,
}
