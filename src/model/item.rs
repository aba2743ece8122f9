//! Items and their expirations, as they are stored and as callers see them.

use std::fmt::Write;

use super::{Body, Cursor, Index, ItemKey, Position, Result, Revision, Sequence, Timestamp, Ttl};

/// All that is stored of an item but its body, and all that the rules need.
#[derive(Clone, Debug, PartialEq)]
pub struct Header {
    pub key: ItemKey,
    pub revision: Revision,
    /// The revision that wrote the body. A touch makes a new revision, and keeps the body.
    pub body_revision: Revision,
    pub update_time: Timestamp,
    /// The TTL counts from here. It is the update time, unless the item is postdated.
    pub countdown_start: Timestamp,
    pub ttl: Option<Ttl>,
    /// The body's length.
    pub bytes: u32,
}

impl Header {
    /// Where the item is indexed; nowhere if its `ttl` is -1.
    pub fn position(&self) -> Option<(Index, Position)> {
        let (index, time) = match self.ttl {
            None => (Index::Inherited, self.countdown_start),
            Some(ttl) => (Index::Own, self.countdown_start + ttl.duration()?),
        };
        Some((index, Position { time, number: self.revision }))
    }

    /// At least as many bytes as the item takes in a reply.
    pub fn reply_bytes(&self) -> usize {
        self.bytes as usize + self.envelope_bytes()
    }

    /// The key twice, since the id may be the partition key; then etags, times and a cursor.
    fn envelope_bytes(&self) -> usize {
        2 * self.key.as_bytes().len() + 300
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
    pub etag: String,
    pub deadline: Option<Timestamp>,
    /// `None` in an expiration.
    pub source: Option<DeadlineSource>,
}

impl Item {
    /// The body with `_etag` and `_ts` added.
    pub fn json(&self) -> Result<String> {
        let Some(properties) = self.body.text()?.strip_suffix('}') else {
            return Ok(String::new());
        };
        let mut json = String::with_capacity(properties.len() + self.etag.len() + 40);
        json.extend([properties, r#","_etag":""#, &self.etag, r#"","_ts":"#]);
        // Writing to a string cannot fail.
        let _ = write!(json, "{}}}", self.header.update_time.epoch_seconds());
        Ok(json)
    }
}

/// An expiration as subscribers see it.
#[derive(Clone, Debug, PartialEq)]
pub struct Expiration {
    pub cursor: Cursor,
    pub item: Item,
    /// The item's body cannot be read, and so is empty.
    pub is_damaged: bool,
    pub record_time: Timestamp,
}
