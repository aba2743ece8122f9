//! Every key of the embedded backend, and how changes become writes to them.
//!
//! | Key                                               | Value       |
//! | ------------------------------------------------- | ----------- |
//! | 0, container                                      | `Container` |
//! | 1, container                                      | nothing: it is deleted, and being swept |
//! | 2, container, item key                            | `Header` without its key |
//! | 3, container, revision                            | JSON        |
//! | 4, container, index, time, revision               | `Header`    |
//! | 5, container, sequence                            | `Event`     |
//! | 6, container, subscription, sequence              | `Lease`     |
//! | 7, container, subscription, return time, sequence | `Lease`     |
//!
//! A container is its identity. Numbers take eight bytes, big-endian, and values are in postcard.
//! A body is written once and stays in place when its item expires: the event points at it.

use std::{collections::HashSet, ops::Range};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::engine::{KeyBytes, Write};
use crate::{
    model::{Body, Error, Event, Header, Index, ItemKey, Lease, Position, Result, Revision, Sequence, Timestamp, Ttl},
    storage::{Changes, Effect},
};

#[derive(Clone, Copy)]
pub enum Table {
    Containers = 0,
    Deleted = 1,
    Items = 2,
    Bodies = 3,
    Indexes = 4,
    Events = 5,
    Leases = 6,
    Returns = 7,
}

impl Table {
    /// All that a container holds.
    pub const CONTENTS: [Self; 6] =
        [Self::Items, Self::Bodies, Self::Indexes, Self::Events, Self::Leases, Self::Returns];

    pub fn all(self) -> Key {
        let mut bytes = KeyBytes::new();
        bytes.push(self as u8);
        Key { bytes }
    }

    pub fn of(self, container: u64) -> Key {
        self.all().number(container)
    }
}

/// A key, or the prefix of some.
#[derive(Clone)]
pub struct Key {
    pub bytes: KeyBytes,
}

/// The length of a table's tag and a container.
pub const PREFIX_BYTES: usize = 9;

impl Key {
    pub fn push(mut self, bytes: &[u8]) -> Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    pub fn number(self, number: u64) -> Self {
        self.push(&number.to_be_bytes())
    }

    /// Flipping the sign bit makes negative times sort first.
    pub fn position(self, position: Position) -> Self {
        self.number(position.time.0.cast_unsigned() ^ (1 << 63)).number(position.number)
    }

    pub fn into_vec(self) -> Vec<u8> {
        self.bytes.into_vec()
    }

    /// All keys with this prefix.
    pub fn range(self) -> Range<Vec<u8>> {
        let mut end = self.bytes.to_vec();
        // No tag is 255, so one byte always remains.
        while end.pop_if(|byte| *byte == u8::MAX).is_some() {}
        if let Some(last) = end.last_mut() {
            *last += 1;
        }
        self.into_vec()..end
    }

    /// The keys with this prefix from `number` on.
    pub fn range_from(self, number: u64) -> Range<Vec<u8>> {
        self.clone().number(number).into_vec()..self.range().end
    }

    /// The keys with this prefix between two bounds that are both included.
    pub fn between(self, from: Position, until: Timestamp) -> Range<Vec<u8>> {
        self.clone().position(from).into_vec()..self.position(Position::after(until)).into_vec()
    }

    /// Sets a key that may be present.
    pub fn set(self, value: impl Into<Bytes>) -> Write {
        self.write(value, false)
    }

    /// Sets a key that is absent.
    pub fn add(self, value: impl Into<Bytes>) -> Write {
        self.write(value, true)
    }

    fn write(self, value: impl Into<Bytes>, is_new: bool) -> Write {
        Write { key: self.bytes, value: Some(value.into()), is_new }
    }

    pub fn remove(self) -> Write {
        Write { key: self.bytes, value: None, is_new: false }
    }
}

pub fn item(container: u64, key: &ItemKey) -> Key {
    Table::Items.of(container).push(key.as_bytes())
}

pub fn body(container: u64, revision: Revision) -> Key {
    Table::Bodies.of(container).number(revision)
}

pub fn index(container: u64, index: Index) -> Key {
    Table::Indexes.of(container).push(&[index as u8])
}

pub fn event(container: u64, sequence: Sequence) -> Key {
    Table::Events.of(container).number(sequence)
}

pub fn leases(container: u64, subscription: u64) -> Key {
    Table::Leases.of(container).number(subscription)
}

pub fn returns(container: u64, subscription: u64) -> Key {
    Table::Returns.of(container).number(subscription)
}

pub fn encode(value: &impl Serialize) -> Result<Bytes> {
    match postcard::to_slice(value, &mut [0; 128]) {
        Ok(short) => Ok(Bytes::copy_from_slice(short)),
        Err(_) => postcard::to_stdvec(value).map(Bytes::from).map_err(Error::damaged),
    }
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(Error::damaged)
}

pub fn decode_header(key: ItemKey, value: &[u8]) -> Result<Header> {
    let (revision, write_time, ttl, bytes): (Revision, Timestamp, Option<Ttl>, u32) = decode(value)?;
    Ok(Header { key, revision, write_time, ttl, bytes })
}

/// Adds the writes that make `changes`.
pub fn translate(changes: &Changes, writes: &mut Vec<Write>) -> Result<()> {
    let container = changes.container.identity();
    let mut batch = Batch { container, writes };
    if changes.effect == Effect::Delete {
        batch.writes.extend([Table::Containers.of(container).remove(), Table::Deleted.of(container).set("")]);
        return Ok(());
    }
    batch.writes.push(Table::Containers.of(container).set(encode(&changes.container)?));

    // One commit must not write a key twice, as it would for an item that expires and is recreated.
    let (mut rewritten, mut expired) = (HashSet::new(), HashSet::new());
    if !changes.expirations.is_empty() {
        rewritten.extend(changes.items.iter().filter_map(|change| Some(&change.new.as_ref()?.0.key)));
    }
    for expiration in &changes.expirations {
        let key = &expiration.item.key;
        let is_rewritten = rewritten.contains(key);
        expired.extend(is_rewritten.then_some(key));
        batch.remove_item(&expiration.item, is_rewritten, expiration.has_body);
        batch.writes.push(event(container, expiration.sequence).add(encode(expiration)?));
    }
    for change in &changes.items {
        if let Some(old) = &change.old {
            batch.remove_item(old, change.new.is_some(), false);
        }
        if let Some((header, body)) = &change.new {
            batch.add_item(header, body, change.old.is_none() && !expired.contains(&header.key))?;
        }
    }
    for (restored, json) in &changes.restored_events {
        batch.writes.push(event(container, restored.sequence).add(encode(restored)?));
        batch.writes.extend(restored.has_body.then(|| body(container, restored.item.revision).add(json.0.clone())));
    }
    for removed in &changes.removed_events {
        batch.remove_event(removed);
    }
    for (subscription, change) in &changes.leases {
        batch.change_lease(*subscription, change.old, change.new)?;
    }
    Ok(())
}

struct Batch<'a> {
    container: u64,
    writes: &'a mut Vec<Write>,
}

impl Batch<'_> {
    fn index_entry(&self, header: &Header) -> Option<Key> {
        header.position().map(|(which, position)| index(self.container, which).position(position))
    }

    fn add_item(&mut self, header: &Header, json: &Body, is_new: bool) -> Result<()> {
        let fields = encode(&(header.revision, header.write_time, header.ttl, header.bytes))?;
        self.writes.push(item(self.container, &header.key).write(fields, is_new));
        self.writes.push(body(self.container, header.revision).add(json.0.clone()));
        if let Some(entry) = self.index_entry(header) {
            self.writes.push(entry.add(encode(header)?));
        }
        Ok(())
    }

    fn remove_item(&mut self, header: &Header, keep_key: bool, keep_body: bool) {
        self.writes.extend((!keep_key).then(|| item(self.container, &header.key).remove()));
        self.writes.extend((!keep_body).then(|| body(self.container, header.revision).remove()));
        self.writes.extend(self.index_entry(header).map(Key::remove));
    }

    fn remove_event(&mut self, removed: &Event) {
        self.writes.push(event(self.container, removed.sequence).remove());
        self.writes.extend(removed.has_body.then(|| body(self.container, removed.item.revision).remove()));
    }

    fn change_lease(&mut self, subscription: u64, old: Option<Lease>, new: Option<Lease>) -> Result<()> {
        let by_sequence = |lease: Lease| leases(self.container, subscription).number(lease.sequence);
        let by_time = |lease: Lease| returns(self.container, subscription).position(lease.position());
        let moved = old.map(|old| old.position()) != new.map(|new| new.position());
        if let Some(old) = old {
            self.writes.extend(moved.then(|| by_time(old).remove()));
            self.writes.extend(new.is_none().then(|| by_sequence(old).remove()));
        }
        if let Some(new) = new {
            let value = encode(&new)?;
            self.writes
                .extend([by_sequence(new).write(value.clone(), old.is_none()), by_time(new).write(value, moved)]);
        }
        Ok(())
    }
}
