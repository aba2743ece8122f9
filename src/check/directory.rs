//! Reads a data directory for the audit, and verifies that its keys agree with each other.
//!
//! An item that can expire has its header stored twice or more, under its key and in an expiry index. If a damaged
//! block has taken one copy, the other is used.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ops::{ControlFlow, Range},
};

use prost::Message;

use super::{
    audit::{Audit, Lost, Tally},
    finding::Summary,
};
use crate::{
    model::{Body, Event, FeedEntry, Header, ItemKey, Kind, Lease, Result},
    storage::{
        embedded::{
            disk::Inspection,
            entries,
            layout::{self, Key, PREFIX_BYTES, SETTINGS, STATE, Table},
        },
        records::{
            EntriesRecord, EventRecord, FeedEntryRecord, HeaderRecord, LeaseRecord, SettingsRecord, StateRecord, decode,
        },
    },
};

pub fn check(files: &Inspection, mut audit: Audit) -> Result<Summary> {
    files.faults.iter().for_each(|fault| audit.found(None, None, fault));
    let deleted = shard_ids(files, &[Table::Deleted])?;
    let stored = shard_ids(files, &[Table::Shards, Table::Items, Table::Indexes, Table::Events])?;
    for &id in stored.difference(&deleted) {
        let tally = begin(files, id, &mut audit)?;
        let mut shard =
            ShardReader { files, id, audit: &mut audit, tally, body_count: 0, entry_counts: [0; 2], change_count: 0 };
        shard.feed()?;
        shard.items()?;
        shard.events()?;
        shard.leases()?;
        shard.end()?;
    }
    audit.finish()
}

fn shard_ids(files: &Inspection, tables: &[Table]) -> Result<BTreeSet<u64>> {
    let mut ids = BTreeSet::new();
    for table in tables {
        let mut range = table.all().range();
        while let Some(id) = files.view.first_key(range.clone())?.and_then(|key| number_at(&key, 1)) {
            ids.insert(id);
            range.start = table.of(id).range().end;
        }
    }
    Ok(ids)
}

fn begin(files: &Inspection, id: u64, audit: &mut Audit) -> Result<Tally> {
    let mut entries = Vec::new();
    each(files, Table::Shards.of(id).range(), |key, value| {
        entries.extend(value.map(|value| (key.to_vec(), value.to_vec())));
        Ok(())
    })?;
    let stand_in = audit.stand_in(id);
    let mut replace_if_lost = |part: u8, record: Vec<u8>| {
        let key = Table::Shards.of(id).push(&[part]).into_vec();
        let missing = entries.binary_search_by(|(stored, _)| stored.cmp(&key)).err();
        missing.inspect(|index| entries.insert(*index, (key, record))).is_some()
    };
    let lost = Lost {
        settings: replace_if_lost(SETTINGS, SettingsRecord::from(&*stand_in.settings).encode_to_vec()),
        state: replace_if_lost(STATE, StateRecord::from(&stand_in.state).encode_to_vec()),
    };
    Ok(match layout::read_shards(&entries).map(|mut shards| shards.pop()) {
        Ok(Some(shard)) => audit.begin((*shard).clone(), lost),
        Err(error) if error.kind() != Kind::DataLoss => return Err(error),
        _ => audit.begin(stand_in, Lost { settings: true, state: true }),
    })
}

struct ShardReader<'a, 'b> {
    files: &'a Inspection,
    id: u64,
    audit: &'a mut Audit<'b>,
    tally: Tally,
    /// How many bodies the records so far point at.
    body_count: u64,
    /// How many entries of secondary indexes, and lists of those, belong to the items so far.
    entry_counts: [u64; 2],
    /// How many entries of the change feed belong to the records so far.
    change_count: u64,
}

impl ShardReader<'_, '_> {
    fn feed(&mut self) -> Result<()> {
        each(self.files, Table::Feed.of(self.id).range(), |_, value| {
            let Some(entry) = value.and_then(read_change) else {
                self.found(None, "an entry of its change feed is damaged");
                return Ok(());
            };
            let mut body = None;
            if self.tally.stated().is_some_and(|shard| shard.state.feed.has_logged(&entry)) {
                let has_ended_one = entry.ended.is_some_and(|ended| self.change(ended.revision).is_some());
                self.change_count += u64::from(!entry.is_write()) + u64::from(has_ended_one);
                body = entry.kept_body().and_then(|kept| self.body(kept.body_revision));
            }
            self.audit.change(&mut self.tally, &entry, body.as_ref());
            Ok(())
        })
    }

    fn change(&self, number: u64) -> Option<FeedEntry> {
        read_change(&self.files.view.get(&Table::Feed.of(self.id).number(number).bytes).ok()??)
    }

    /// Each item has the entry of its last write, unless a pass has yet to reach it.
    fn latest_change(&mut self, header: &Header) {
        let Some(shard) = self.tally.stated().filter(|shard| shard.may_have_feed_entries()) else { return };
        let is_owed =
            shard.keeps_feed() && (shard.settings.feed_pass.is_none() || header.revision > shard.state.feed.since);
        if self.change(header.revision).is_some_and(|entry| entry.item.key == header.key) {
            self.change_count += 1;
        } else if is_owed {
            self.found(Some(&header.key), "the item is missing from its change feed");
        }
    }

    fn items(&mut self) -> Result<()> {
        let (mut indexed_count, mut superseded) = (0, HashSet::new());
        each(self.files, Table::Items.of(self.id).range(), |stored_key, value| {
            let key = ItemKey::from_bytes(&stored_key[PREFIX_BYTES..]);
            let Some(header) = value.and_then(|value| decode::<HeaderRecord>(value).ok()) else {
                self.found(Some(&key), "the item's header is damaged");
                return Ok(());
            };
            let header = header.with_key(key);
            let mut is_missing = false;
            for index_key in header.positions().map(|(index, at)| layout::index(self.id, index).position(at)) {
                let is_indexed = self.record::<HeaderRecord, Header>(index_key.clone()).as_ref() == Some(&header);
                indexed_count += u64::from(is_indexed);
                is_missing |= !is_indexed && !self.files.is_in_gap(&index_key.bytes);
            }
            if is_missing {
                if self.files.is_in_gap(stored_key) {
                    superseded.insert(header.key);
                    return Ok(());
                }
                self.found(Some(&header.key), "the item is missing from its expiry index");
            }
            self.item(header)
        })?;
        if self.files.view.count_keys(Table::Indexes.of(self.id).range())? != indexed_count {
            self.unmatched_index_entries(superseded)?;
        }
        Ok(())
    }

    /// `superseded` are the items whose header is an older one, which a lost block had replaced or removed.
    fn unmatched_index_entries(&mut self, superseded: HashSet<ItemKey>) -> Result<()> {
        let mut recovered = HashMap::new();
        each(self.files, Table::Indexes.of(self.id).range(), |index_key, value| {
            let Some(indexed) = value.and_then(|value| decode::<HeaderRecord>(value).ok()).map(Header::from) else {
                self.found(None, "an entry of an expiry index is damaged");
                return Ok(());
            };
            let item_key = layout::item(self.id, &indexed.key);
            let is_in_gap = self.files.is_in_gap(&item_key.bytes);
            let stored = self.record::<HeaderRecord, HeaderRecord>(item_key);
            let is_in_place =
                indexed.positions().any(|(index, at)| *layout::index(self.id, index).position(at).bytes == *index_key);
            if is_in_place && stored.as_ref().is_some_and(|stored| stored.with_key(indexed.key.clone()) == indexed) {
                return Ok(());
            }
            let is_wanted = is_in_gap && (stored.is_none() || superseded.contains(&indexed.key));
            // An item with an absolute deadline has two entries.
            match recovered.get(&indexed.key) {
                None if is_wanted => {
                    recovered.insert(indexed.key.clone(), indexed.revision);
                    return self.item(indexed);
                }
                Some(revision) if *revision == indexed.revision => return Ok(()),
                _ => {}
            }
            if !self.files.is_in_gap(index_key) {
                self.found(Some(&indexed.key), "an expiry index has a version of the item that is not stored");
            }
            Ok(())
        })
    }

    fn item(&mut self, header: Header) -> Result<()> {
        let body = self.body(header.body_revision);
        self.latest_change(&header);
        self.entries(&header, body.as_ref());
        self.audit.item(&mut self.tally, header, body)
    }

    fn entries(&mut self, header: &Header, body: Option<&Body>) {
        let list =
            self.record::<EntriesRecord, EntriesRecord>(Table::EntryLists.of(self.id).number(header.body_revision));
        let listed = list.map(|list| list.values).unwrap_or_default();
        let is_stored = |value: &&Vec<u8>| {
            self.files.view.get(&entries::entry(self.id, value, &header.key).bytes).is_ok_and(|found| found.is_some())
        };
        let stored_count = listed.iter().filter(is_stored).count();
        self.entry_counts =
            [self.entry_counts[0] + stored_count as u64, self.entry_counts[1] + u64::from(!listed.is_empty())];
        if stored_count < listed.len() || body.is_some_and(|body| !self.tally.is_indexed_by(header, body, &listed)) {
            self.found(Some(&header.key), "the item's entries in the secondary indexes are wrong");
        }
    }

    /// The audit notices those that cannot be read by the gap that they leave.
    fn events(&mut self) -> Result<()> {
        each(self.files, Table::Events.of(self.id).range(), |_, value| {
            let Some(event) = value.and_then(|value| decode::<EventRecord>(value).ok()).map(Event::from) else {
                return Ok(());
            };
            let body = if event.has_body { self.body(event.item.body_revision) } else { Some(Body::default()) };
            self.audit.event(&mut self.tally, event, body)
        })
    }

    fn leases(&mut self) -> Result<()> {
        let (mut lease_count, mut matched_count) = (0, 0);
        each(self.files, Table::Leases.of(self.id).range(), |key, value| {
            let lease = value.and_then(|value| decode::<LeaseRecord>(value).ok()).map(Lease::from);
            let Some((subscription, lease)) = number_at(key, PREFIX_BYTES).zip(lease) else { return Ok(()) };
            let by_time = layout::returns(self.id, subscription).position(lease.position());
            lease_count += 1;
            matched_count += u64::from(self.record::<LeaseRecord, Lease>(by_time).as_ref() == Some(&lease));
            self.audit.lease(&mut self.tally, subscription, lease)
        })?;
        if [matched_count, self.files.view.count_keys(Table::Returns.of(self.id).range())?] != [lease_count; 2] {
            self.found(None, "its leases disagree with their index by return time");
        }
        Ok(())
    }

    fn end(mut self) -> Result<()> {
        let stored_count = self.files.view.count_keys(Table::Bodies.of(self.id).range())?;
        if stored_count > self.body_count {
            let unused_count = stored_count - self.body_count;
            self.found(None, &format!("no item or expiration refers to {unused_count} of its bodies"));
        }
        let count = |table: Table| self.files.view.count_keys(table.of(self.id).range());
        if [count(Table::Entries)?, count(Table::EntryLists)?] != self.entry_counts {
            self.found(None, "its secondary indexes have entries that belong to no item");
        }
        if self.tally.stated().is_some()
            && self.files.view.count_keys(Table::Feed.of(self.id).range())? > self.change_count
        {
            self.found(None, "its change feed has entries that belong to no item");
        }
        self.audit.end(self.tally)
    }

    fn body(&mut self, revision: u64) -> Option<Body> {
        self.body_count += 1;
        self.files.view.get(&layout::body(self.id, revision).bytes).ok().flatten().map(Body)
    }

    fn record<R: Message + Default + Into<T>, T>(&self, key: Key) -> Option<T> {
        decode::<R>(&self.files.view.get(&key.bytes).ok()??).ok().map(Into::into)
    }

    fn found(&mut self, item: Option<&ItemKey>, message: &str) {
        self.audit.found(Some(&self.tally), item, message);
    }
}

/// Visits every key of a range, with its value unless that is damaged.
fn each(
    files: &Inspection,
    mut range: Range<Vec<u8>>,
    mut visit: impl FnMut(&[u8], Option<&[u8]>) -> Result<()>,
) -> Result<()> {
    let step_past = |key: &[u8], start: &mut Vec<u8>| {
        key.clone_into(start);
        start.push(0);
    };
    loop {
        let mut visited = Ok(());
        let scanned = files.view.scan(range.clone(), &mut { usize::MAX }, &mut |key, value| {
            step_past(key, &mut range.start);
            visited = visit(key, Some(value));
            Ok(if visited.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        });
        let Err(error) = scanned else { return visited };
        let damaged = files.view.first_key(range.clone())?.ok_or(error)?;
        visit(&damaged, None)?;
        step_past(&damaged, &mut range.start);
    }
}

fn read_change(value: &[u8]) -> Option<FeedEntry> {
    decode::<FeedEntryRecord>(value).and_then(TryInto::try_into).ok()
}

fn number_at(key: &[u8], offset: usize) -> Option<u64> {
    key.get(offset..)?.first_chunk().copied().map(u64::from_be_bytes)
}
