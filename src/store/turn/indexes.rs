//! Secondary indexes: keeping them in step with writes, building them, and the admin's changes to them.

use std::slice;

use super::{Turn, items::FAST_BYTES, share::KEY_COST, slot::Slot};
use crate::{
    model::{
        Body, Error, Header, IndexDefinition, IndexState, ItemKey, Name, Pass, Reason, Result, SecondaryIndex, Shard,
        limits, quote,
    },
    query::entry::Entries,
    storage::{Effect, EntryChange, Lane},
    store::cut::cut,
};

/// A number's or a short string's, in an index.
const TYPICAL_VALUE_BYTES: usize = 16;
/// Parsing a byte is this many times less work than writing it.
const PARSING_DISCOUNT: usize = 4;

pub(super) fn create(turns: &mut [Turn], definition: &IndexDefinition) -> Result<()> {
    let settings = &turns[0].shard.settings;
    if settings.find_index(&definition.name).is_ok() {
        let message = format!("the index {} exists; choose another name", quote(&definition.name));
        return Err(Error::new(Reason::IndexExists, message));
    }
    let is_free = |id: &u8| turns.iter().all(|turn| turn.shard.settings.indexes.iter().all(|index| index.id != *id));
    let Some(id) = (0..u8::MAX).find(is_free).filter(|_| settings.live_indexes().count() < limits::INDEXES) else {
        return Err(Error::too_many_indexes());
    };
    turns.iter_mut().for_each(|turn| turn.shard.indexes_mut().push(SecondaryIndex::new(id, definition.clone())));
    Ok(())
}

pub(super) fn delete(turns: &mut [Turn], name: &Name) -> Result<()> {
    let id = turns[0].shard.settings.find_index(name)?.id;
    change(turns, id, |index| {
        (index.state, index.pass, index.failure) = (IndexState::Deleted, Some(Pass::START), None)
    });
    Ok(())
}

/// The builds that have ended in all of a container's shards, or failed in one, each with its failure.
pub fn verdicts<'a>(shards: impl Iterator<Item = &'a Shard> + Clone) -> Vec<(u8, Option<String>)> {
    let building = shards
        .clone()
        .take(1)
        .flat_map(|first| &first.settings.indexes)
        .filter(|index| index.state == IndexState::Building);
    let verdict = |&SecondaryIndex { id, .. }| {
        let mut copies = shards.clone().flat_map(|shard| &shard.settings.indexes).filter(move |index| index.id == id);
        let failure = copies.clone().find_map(|index| index.failure.clone());
        (failure.is_some() || copies.all(SecondaryIndex::awaits_verdict)).then_some((id, failure))
    };
    building.filter_map(verdict).collect()
}

/// `turns` are those of all the container's shards.
pub(super) fn end_builds(turns: &mut [Turn]) {
    for (id, failure) in verdicts(turns.iter().map(|turn| &turn.shard)) {
        let (state, pass) =
            if failure.is_some() { (IndexState::Failed, Some(Pass::START)) } else { (IndexState::Ready, None) };
        change(turns, id, |index| (index.state, index.pass, index.failure) = (state, pass.clone(), failure.clone()));
    }
}

fn change(turns: &mut [Turn], id: u8, change: impl Fn(&mut SecondaryIndex)) {
    for turn in turns {
        turn.shard.indexes_mut().iter_mut().filter(|index| index.id == id).for_each(&change);
        turn.effect = Effect::Durable;
    }
}

impl Turn<'_> {
    /// Gives a write's new version its entries. It changes nothing if it fails, and nothing may fail after it.
    pub(super) fn index(&mut self, header: &mut Header, body: &Body) -> Result<()> {
        if self.shard.settings.indexes.is_empty() {
            return Ok(());
        }
        let settings = self.shard.settings.clone();
        let Entries { values, mut refusals } = self.entries_of(header, body)?;
        refusals.pop().map_or(Ok(()), |(_, refusal)| Err(refusal))?;
        for index in settings.maintained_indexes() {
            if self.find_duplicate(index, &header.key, &values)?.is_some() {
                let name = quote(&index.definition.name);
                let message = format!("another item of the partition has the same values in the unique index {name}");
                return Err(Error::new(Reason::UniqueIndexViolated, message));
            }
        }
        header.set_entry_count(values.len());
        self.set_entries(&header.key, values);
        Ok(())
    }

    /// Does a slice of a pass. A pass gives each item the entries that a write would, which fills every index that is
    /// building, and empties every one that is no longer maintained. So one slice serves all the passes that have come
    /// to it, and the build that is furthest behind goes first, to catch up with the others.
    pub(super) fn pass_over_items(&mut self) -> Result<()> {
        let (now, storage) = (self.now, self.storage);
        let is_due = |index: &SecondaryIndex| index.pass.as_ref().is_some_and(|pass| pass.resume_time <= now);
        if self.effect == Effect::Delete || !self.shard.settings.indexes.iter().any(is_due) {
            return Ok(());
        }
        // The pass of a deleted index waits too, since it would fill the one that is building.
        if storage.is_disk_full() && self.shard.settings.maintained_indexes().any(|index| index.pass.is_some()) {
            for index in self.shard.indexes_mut().iter_mut().filter(|index| is_due(index)) {
                index.pass = index.pass.as_ref().map(|pass| pass.paused(now));
            }
        }
        let settings = self.shard.settings.clone();
        let rank = |pass: &Pass| pass.after.as_ref().map(|key| storage.rank(key));
        let due = settings.indexes.iter().filter(|index| is_due(index));
        let due = due.filter_map(|index| Some((index.is_maintained(), index.pass.as_ref()?)));
        let Some((_, first)) = due.min_by_key(|(is_build, pass)| (!is_build, rank(pass))) else { return Ok(()) };

        let next = self.pass_slice(first.after.as_ref())?.map(|last| Pass { after: Some(last), ..Pass::START });
        let (start, end) = (rank(first), next.as_ref().map(rank));
        let is_served = |pass: &Pass| start <= rank(pass) && end.as_ref().is_none_or(|end| rank(pass) < *end);
        for index in self.shard.indexes_mut().iter_mut().filter(|index| is_due(index)) {
            if index.pass.as_ref().is_some_and(is_served) {
                index.pass.clone_from(&next);
            }
        }
        self.shard.indexes_mut().retain(|each| each.state != IndexState::Deleted || each.pass.is_some());
        self.effect = Effect::Durable;
        if settings.schema.shard_count == 1 {
            end_builds(slice::from_mut(self));
        }
        Ok(())
    }

    /// Returns the last key that it did, unless there are no more.
    fn pass_slice(&mut self, after: Option<&ItemKey>) -> Result<Option<ItemKey>> {
        let mut headers = self.storage.scan(self.stored, &[], after, self.share.purge)?;
        let need_body = Entries::need_body(&self.shard.settings);
        let (count, bytes) =
            cut(&headers, self.share.bytes, |header| if need_body { header.bytes as usize } else { 0 });
        let is_last = count == headers.len() && count < self.share.purge;
        headers.truncate(count);
        let bodies = if need_body { self.storage.bodies(self.stored, &headers)? } else { Vec::new() };
        let mut bodies = bodies.into_iter().map(Option::unwrap_or_default).chain(std::iter::repeat(Body::default()));
        let is_checked = |index: &SecondaryIndex| index.pass.is_some() && index.definition.is_unique;
        if self.shard.settings.maintained_indexes().any(is_checked) && self.needs_prefetch() {
            self.prefetch_claims(headers.iter().cloned().zip(bodies.clone()))?;
        }
        let (end, settings) = (self.bytes + self.share.bytes, self.shard.settings.clone());

        for (place, stored) in headers.iter().enumerate() {
            if self.bytes >= end {
                return Ok(Some(headers[place - 1].key.clone()));
            }
            let body = bodies.next().unwrap_or_default();
            let slot = self.items.entry(stored.key.clone()).or_insert_with(|| Slot::new(Some(stored.clone())));
            let Some(header) = slot.present.clone() else { continue };
            // A write in this turn has made its entries, and checked them.
            if slot.entries.is_some() && slot.stored != slot.present {
                continue;
            }
            let Entries { values, refusals } = self.entries_of(&header, &body)?;
            let id = || quote(stored.key.id());
            if self.live(&stored.key).is_some() {
                refusals
                    .into_iter()
                    .for_each(|(index, refusal)| self.fail_build(index, format!("{refusal}; its id is {}", id())));
                for index in settings.maintained_indexes().filter(|index| index.pass.is_some()) {
                    let Some(other) = self.find_duplicate(index, &stored.key, &values)? else { continue };
                    let (other, id) = (quote(other.id()), id());
                    self.fail_build(
                        index.id,
                        format!("the items {other} and {id} of one partition have the same values"),
                    );
                }
            }
            let count = values.len();
            self.set_entries(&stored.key, values);
            if let Some(present) = &mut self.items[&stored.key].present {
                present.set_entry_count(count);
            }
        }
        self.bytes += bytes;
        // Items that this turn creates are not in the scan, and were indexed as they were written.
        Ok(headers.pop().filter(|_| !is_last).map(|last| last.key))
    }

    fn entries_of(&mut self, header: &Header, body: &Body) -> Result<Entries> {
        let cost = body.0.len() * Entries::parse_count(&self.shard.settings) / PARSING_DISCOUNT;
        if self.share.lane == Lane::Fast && cost > FAST_BYTES {
            return Err(Error::slow_path());
        }
        self.bytes += cost;
        Ok(Entries::of(&self.shard.settings, header, body))
    }

    fn fail_build(&mut self, id: u8, failure: String) {
        for index in
            self.shard.indexes_mut().iter_mut().filter(|index| index.id == id && index.state == IndexState::Building)
        {
            index.failure.get_or_insert(failure.clone());
            index.pass = None;
        }
    }

    fn set_entries(&mut self, key: &ItemKey, values: Vec<Vec<u8>>) {
        self.note_claims(key, &values);
        self.bytes += values.iter().map(|value| KEY_COST * (value.len() + key.as_bytes().len())).sum::<usize>();
        let slot = self.items.entry(key.clone()).or_default();
        slot.entries = Some(values);
        if let Some(old) = slot.present.clone() {
            self.count_removed_entries(&old);
        }
    }

    /// Charges the turn for taking an item out of the indexes. With arrays, that can be far more work than its body is.
    pub(super) fn count_removed_entries(&mut self, item: &Header) {
        let count = usize::from(item.entry_count);
        self.bytes += count * KEY_COST * (TYPICAL_VALUE_BYTES + item.key.as_bytes().len());
    }

    pub(super) fn take_entry_changes(&mut self) -> Vec<EntryChange> {
        if self.stored.settings.indexes.is_empty() && self.shard.settings.indexes.is_empty() {
            return Vec::new();
        }
        let mut changes = Vec::with_capacity(self.items.len());
        let mut add = |key: &ItemKey, old: Option<&Header>, slot: &mut Slot| {
            let (old, new) = (old.map(|old| old.body_revision), slot.present.as_ref().map(|new| new.body_revision));
            let values = slot.entries.take().filter(|_| new.is_some());
            if values.is_some() || (old.is_some() && new.is_none()) {
                changes.push(EntryChange { key: key.clone(), old, new, values: values.unwrap_or_default() });
            }
        };
        // The slot of an item that has moved to the log no longer has it as stored.
        for event in &self.expirations {
            self.items
                .get_mut(&event.item.key)
                .into_iter()
                .for_each(|slot| add(&event.item.key, Some(&event.item), slot));
        }
        for (key, slot) in &mut self.items {
            add(key, slot.stored.clone().as_ref(), slot);
        }
        changes
    }
}
