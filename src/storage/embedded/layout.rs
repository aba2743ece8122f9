//! Every key of the embedded backend, and how changes become writes to them.
//!
//! | Key                                           | Value                                    |
//! | --------------------------------------------- | ---------------------------------------- |
//! | 0, shard, 0                                   | `SettingsRecord`                         |
//! | 0, shard, 1                                   | `StateRecord`                            |
//! | 0, shard, 2, subscription                     | `SubscriptionRecord`                     |
//! | 1, shard                                      | nothing: its contents are being deleted  |
//! | 2, shard, item key                            | `HeaderRecord` without its key           |
//! | 3, shard, revision                            | JSON                                     |
//! | 4, shard, index, time, revision               | `HeaderRecord`                           |
//! | 5, shard, sequence                            | `EventRecord`                            |
//! | 6, shard, subscription, sequence              | `LeaseRecord`                            |
//! | 7, shard, subscription, return time, sequence | `LeaseRecord`                            |
//! | 8, shard, indexed value, item key             | the value's length, in two bytes         |
//! | 9, shard, revision                            | `EntriesRecord`                          |
//! | 10, shard, number                             | `FeedEntryRecord`                        |
//!
//! A shard is its id, and dead letters are leases under an id of their own. The first number and the part or
//! index take one byte, and all others eight, big-endian. Tables 8 and 9 are written by `entries`.
//!
//! A body is written once. It stays where it is when its item is touched, and when the
//! item expires: the new header or the event points at it. It also stays while the change feed's log keeps it.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use foldhash::HashSet;
use prost::Message;

use super::engine::{INLINE_KEY_BYTES, KeyBytes, Write};
use crate::{
    model::{
        Error, Event, Header, Index, ItemKey, Lease, Position, Result, Revision, Sequence, Shard, Timestamp, prefixed,
    },
    storage::{
        Changes, Effect, FeedChanges, ItemChange, LeaseChange,
        records::{
            EventRecord, FeedEntryRecord, HeaderRecord, LeaseRecord, SettingsRecord, ShardRecord, StateRecord,
            SubscriptionRecord, decode,
        },
    },
};

pub const SETTINGS: u8 = 0;
pub const STATE: u8 = 1;
const SUBSCRIPTION: u8 = 2;

#[derive(Clone, Copy)]
pub enum Table {
    Shards = 0,
    Deleted = 1,
    Items = 2,
    Bodies = 3,
    Indexes = 4,
    Events = 5,
    Leases = 6,
    Returns = 7,
    Entries = 8,
    EntryLists = 9,
    Feed = 10,
}

impl Table {
    /// All that a shard holds.
    pub const CONTENTS: [Self; 9] = [
        Self::Items,
        Self::Bodies,
        Self::Indexes,
        Self::Events,
        Self::Leases,
        Self::Returns,
        Self::Entries,
        Self::EntryLists,
        Self::Feed,
    ];

    #[inline]
    pub fn all(self) -> Key {
        Key { bytes: KeyBytes::from_slice(&[self as u8]) }
    }

    #[inline]
    pub fn of(self, shard: u64) -> Key {
        self.key(shard, [])
    }

    /// A commit makes several keys for each item, and this is much quicker than pushing their parts.
    #[inline(always)]
    fn key<const N: usize>(self, shard: u64, parts: [&[u8]; N]) -> Key {
        let (mut bytes, mut length) = ([0; INLINE_KEY_BYTES], PREFIX_BYTES);
        bytes[0] = self as u8;
        bytes[1..PREFIX_BYTES].copy_from_slice(&shard.to_be_bytes());
        for part in parts {
            let Some(room) = bytes.get_mut(length..length + part.len()) else {
                return Key { bytes: [&bytes[..PREFIX_BYTES], &parts.concat()].concat().into() };
            };
            room.copy_from_slice(part);
            length += part.len();
        }
        Key { bytes: KeyBytes::from_buf_and_len(bytes, length) }
    }
}

/// A key, or the prefix of some.
#[derive(Clone)]
pub struct Key {
    pub bytes: KeyBytes,
}

/// The length of a table's tag and a shard's id.
pub const PREFIX_BYTES: usize = 9;

impl Key {
    #[inline(always)]
    pub fn push(mut self, bytes: &[u8]) -> Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    #[inline]
    pub fn number(self, number: u64) -> Self {
        self.push(&number.to_be_bytes())
    }

    #[inline]
    pub fn position(self, position: Position) -> Self {
        self.push(&position_bytes(position))
    }

    pub fn into_vec(self) -> Vec<u8> {
        self.bytes.into_vec()
    }

    /// All keys with this prefix.
    pub fn range(self) -> Range<Vec<u8>> {
        prefixed(self.into_vec())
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

pub fn item(shard: u64, key: &ItemKey) -> Key {
    Table::Items.key(shard, [key.as_bytes()])
}

pub fn body(shard: u64, revision: Revision) -> Key {
    Table::Bodies.key(shard, [&revision.to_be_bytes()])
}

pub fn index(shard: u64, index: Index) -> Key {
    Table::Indexes.of(shard).push(&[index as u8])
}

pub fn event(shard: u64, sequence: Sequence) -> Key {
    Table::Events.key(shard, [&sequence.to_be_bytes()])
}

pub fn leases(shard: u64, subscription: u64) -> Key {
    Table::Leases.of(shard).number(subscription)
}

pub fn returns(shard: u64, subscription: u64) -> Key {
    Table::Returns.of(shard).number(subscription)
}

/// Flipping the sign bit makes negative times sort first.
#[inline]
fn position_bytes(Position { time, number }: Position) -> [u8; 16] {
    (u128::from(time.0.cast_unsigned() ^ (1 << 63)) << 64 | u128::from(number)).to_be_bytes()
}

/// The position at the end of a key of an index.
pub fn position_in(key: &[u8]) -> Option<Position> {
    let (rest, number) = key.split_last_chunk()?;
    let time = u64::from_be_bytes(*rest.last_chunk()?) ^ (1 << 63);
    Some(Position { time: Timestamp(time.cast_signed()), number: u64::from_be_bytes(*number) })
}

/// Puts shards together from all the entries of their table, in order.
pub fn read_shards(entries: &[(Vec<u8>, Vec<u8>)]) -> Result<Vec<Arc<Shard>>> {
    let read = |entries: &[(Vec<u8>, Vec<u8>)]| {
        let part = |key: &[u8]| key.get(PREFIX_BYTES).copied();
        match entries {
            [(first, settings), (second, state), subscriptions @ ..]
                if (part(first), part(second)) == (Some(SETTINGS), Some(STATE)) =>
            {
                let subscriptions = subscriptions.iter().map(|(_, value)| decode(value)).collect::<Result<_>>()?;
                ShardRecord { settings: decode(settings)?, state: decode(state)?, subscriptions }
                    .try_into()
                    .map(Arc::new)
            }
            _ => Err(Error::damaged("a container's settings or state are missing")),
        }
    };
    entries.chunk_by(|(one, _), (other, _)| one.get(..PREFIX_BYTES) == other.get(..PREFIX_BYTES)).map(read).collect()
}

/// About as many as [`translate`] adds.
pub fn typical_write_count(changes: &Changes) -> usize {
    1 + 5 * changes.items.len()
        + 3 * changes.expirations.len()
        + 2 * (changes.leases.len() + changes.removed_events.len())
}

/// Adds the writes that make `changes`. `saved` is the shard as the engine has it.
pub fn translate(changes: &Changes, saved: Option<&Shard>, writes: &mut Vec<Write>) {
    let mut batch = Batch { shard: changes.shard.id(), writes };
    if changes.effect == Effect::Delete {
        return batch.delete_shard(saved);
    }
    batch.change_shard(changes, saved);

    // One commit must not write a key twice, as it would for an item that expires and is recreated.
    let (mut rewritten, mut expired) = (HashSet::default(), HashSet::default());
    if !changes.expirations.is_empty() {
        rewritten.extend(changes.items.iter().filter_map(|change| Some(&change.new.as_ref()?.key)));
    }
    for expiration in &changes.expirations {
        let key = &expiration.item.key;
        let is_rewritten = rewritten.contains(key);
        expired.extend(is_rewritten.then_some(key));
        batch.remove_header(&expiration.item, is_rewritten, None);
        batch.writes.extend((!expiration.has_body).then(|| batch.body_of(&expiration.item).remove()));
        batch.add_event(expiration);
    }
    for ItemChange { old, new, body } in &changes.items {
        if let Some(old) = old {
            batch.remove_header(old, new.is_some(), new.as_ref());
            let is_unneeded = (new.is_none() || body.is_some()) && !changes.keeps_ended_bodies();
            batch.writes.extend(is_unneeded.then(|| batch.body_of(old).remove()));
        }
        if let Some(new) = new {
            batch.add_header(new, old.is_none() && !expired.contains(&new.key), old.as_ref());
            batch.writes.extend(body.as_ref().map(|body| batch.body_of(new).add(body.0.clone())));
        }
    }
    for (restored, body) in &changes.restored_events {
        batch.add_event(restored);
        batch.writes.extend(restored.has_body.then(|| batch.body_of(&restored.item).add(body.0.clone())));
    }
    for removed in &changes.removed_events {
        batch.writes.push(event(batch.shard, removed.sequence).remove());
        batch.writes.extend(removed.has_body.then(|| batch.body_of(&removed.item).remove()));
    }
    changes.leases.iter().for_each(|change| batch.change_lease(change));
    batch.change_feed(&changes.feed, saved.map_or(0, |saved| saved.state.last_revision));
}

struct Batch<'a> {
    shard: u64,
    writes: &'a mut Vec<Write>,
}

impl Batch<'_> {
    fn part(&self, part: u8) -> Key {
        Table::Shards.of(self.shard).push(&[part])
    }

    fn body_of(&self, header: &Header) -> Key {
        body(self.shard, header.body_revision)
    }

    /// An item's keys in the indexes, and whether the `other` version of it has each too. That can be so
    /// if they share a revision.
    fn index_entries<'h>(
        &self,
        header: &Header,
        other: Option<&'h Header>,
    ) -> impl Iterator<Item = (Key, bool)> + use<'h> {
        let shard = self.shard;
        header.positions().map(move |(which, position)| {
            let is_shared = other.is_some_and(|other| other.position_in(which) == Some(position));
            (Table::Indexes.key(shard, [&[which as u8], &position_bytes(position)]), is_shared)
        })
    }

    fn change_shard(&mut self, changes: &Changes, saved: Option<&Shard>) {
        if let Some(settings) = changes.changed_settings(saved) {
            self.writes.push(self.part(SETTINGS).set(SettingsRecord::from(settings).encode_to_vec()));
        }
        self.writes.push(self.part(STATE).set(StateRecord::from(&changes.shard.state).encode_to_vec()));
        let (changed, gone) = changes.changed_subscriptions(saved);
        for subscription in changed {
            let record = SubscriptionRecord::from(subscription).encode_to_vec();
            self.writes.push(self.part(SUBSCRIPTION).number(subscription.id).set(record));
        }
        for id in gone {
            self.writes.push(self.part(SUBSCRIPTION).number(id).remove());
        }
    }

    fn delete_shard(&mut self, saved: Option<&Shard>) {
        let marker = Table::Deleted.of(self.shard).set("");
        self.writes.extend([self.part(SETTINGS).remove(), self.part(STATE).remove(), marker]);
        for subscription in saved.iter().flat_map(|saved| saved.subscriptions.iter()) {
            self.writes.push(self.part(SUBSCRIPTION).number(subscription.id).remove());
        }
    }

    fn add_header(&mut self, header: &Header, is_new: bool, old: Option<&Header>) {
        let record = HeaderRecord::without_key(header).encode_to_vec();
        for (key, is_shared) in self.index_entries(header, old) {
            self.writes.push(key.write(HeaderRecord::add_key(&header.key, &record), !is_shared));
        }
        self.writes.push(item(self.shard, &header.key).write(record, is_new));
    }

    fn remove_header(&mut self, header: &Header, is_overwritten: bool, new: Option<&Header>) {
        if !is_overwritten {
            self.writes.push(item(self.shard, &header.key).remove());
        }
        for (key, _) in self.index_entries(header, new).filter(|(_, is_shared)| !is_shared) {
            self.writes.push(key.remove());
        }
    }

    fn add_event(&mut self, added: &Event) {
        self.writes.push(event(self.shard, added.sequence).add(EventRecord::from(added).encode_to_vec()));
    }

    /// No entry after `last_saved` can exist yet.
    fn change_feed(
        &mut self,
        FeedChanges { added, removed, added_bodies, trimmed }: &FeedChanges,
        last_saved: Revision,
    ) {
        let (shard, key) = (self.shard, |number| Table::Feed.of(self.shard).number(number));
        for entry in added {
            let record = FeedEntryRecord::from(entry).encode_to_vec();
            self.writes.push(key(entry.number).write(record, entry.number > last_saved));
        }
        self.writes.extend(removed.iter().map(|number| key(*number).remove()));
        self.writes.extend(added_bodies.iter().map(|(revision, added)| body(shard, *revision).add(added.0.clone())));
        let released = trimmed.iter().filter_map(|entry| entry.kept_body());
        self.writes.extend(released.map(|version| body(shard, version.body_revision).remove()));
    }

    fn change_lease(&mut self, LeaseChange { subscription, old, new }: &LeaseChange) {
        let by_sequence = |lease: &Lease| leases(self.shard, *subscription).number(lease.sequence);
        let by_time = |lease: &Lease| returns(self.shard, *subscription).position(lease.position());
        let moved = old.as_ref().map(Lease::position) != new.as_ref().map(Lease::position);
        if let Some(old) = old {
            self.writes.extend(moved.then(|| by_time(old).remove()));
            self.writes.extend(new.is_none().then(|| by_sequence(old).remove()));
        }
        if let Some(new) = new {
            let value = Bytes::from(LeaseRecord::from(new).encode_to_vec());
            self.writes
                .extend([by_sequence(new).write(value.clone(), old.is_none()), by_time(new).write(value, moved)]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_its_parts_in_order_whether_or_not_it_fits_inline() {
        for length in 0..2 * INLINE_KEY_BYTES {
            let part = vec![7; length];
            let pushed = Table::Items.all().number(5).push(&[1, 2]).push(&part);
            assert_eq!(Table::Items.key(5, [&[1, 2], &part]).into_vec(), pushed.into_vec());
        }
    }
}
