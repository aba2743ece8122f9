//! Finds the duplicates that a unique index forbids, among the stored items and those that the turn has written.

use std::{ops::Range, slice};

use super::{Turn, slot::Slot};
use crate::{
    model::{Action, Body, Error, Header, ItemKey, Operation, Result, SecondaryIndex, prefixed},
    query::entry::{self, Entries},
    storage::{Direction, Lane},
};

/// A search for a duplicate costs about as much as writing this many bytes.
const PROBE_COST: usize = 2 << 10;
/// An item that needs more searches than this goes to the slow lane.
const FAST_PROBES: usize = 128;
/// The most claims that are looked up ahead of their writes.
const PREFETCHED_CLAIMS: usize = 4096;

impl Turn<'_> {
    /// Whether it has claims to look up, and each read is a round trip.
    pub(super) fn needs_prefetch(&self) -> bool {
        self.shard.settings.maintained_indexes().any(|index| index.definition.is_unique) && self.storage.is_remote()
    }

    /// Looks up the claims that these operations are likely to make. A patch mostly leaves the unique values as they are.
    pub(super) fn prefetch_for<'o>(&mut self, operations: impl Iterator<Item = &'o Operation>) -> Result<()> {
        if !self.needs_prefetch() {
            return Ok(());
        }
        let written = |operation: &Operation| match &operation.action {
            Action::Create(document) | Action::Replace(document) | Action::Upsert(document) => {
                Some((document.header(0, self.now), document.body.clone()))
            }
            Action::Patch(..) => {
                self.items.get(operation.key()).and_then(|slot| slot.present.clone().zip(slot.body.clone()))
            }
            Action::Get(_) | Action::Delete(_) | Action::Touch(..) => None,
        };
        self.prefetch_claims(operations.filter_map(written).collect::<Vec<_>>().into_iter())
    }

    /// Looks up the claims of several items in one read.
    pub(super) fn prefetch_claims(&mut self, items: impl Iterator<Item = (Header, Body)>) -> Result<()> {
        let settings = self.shard.settings.clone();
        let claims_of = |(header, body): (Header, Body)| {
            let unique = || settings.maintained_indexes().filter(|index| index.definition.is_unique);
            let values = Entries::in_indexes(unique(), &settings, &header, &body).values;
            let forbidden = unique().flat_map(|index| forbidden(index, &values));
            forbidden.map(|value| self.claim(&value, &header.key)).collect::<Vec<_>>()
        };
        let claims: Vec<_> = items.flat_map(claims_of).take(PREFETCHED_CLAIMS).collect();
        self.look_up(&claims)
    }

    /// Another live item of the partition that has one of an item's `values` in this index, if that is unique.
    pub(super) fn find_duplicate(
        &mut self,
        index: &SecondaryIndex,
        key: &ItemKey,
        values: &[Vec<u8>],
    ) -> Result<Option<ItemKey>> {
        let (claims, forbidden): (Vec<_>, Vec<_>) =
            forbidden(index, values).map(|value| (self.claim(&value, key), value)).unzip();
        if claims.len() > FAST_PROBES && self.share.lane == Lane::Fast {
            return Err(Error::slow_path());
        }
        self.bytes += PROBE_COST * claims.len();
        self.look_up(&claims)?;
        for (value, claim) in forbidden.iter().zip(&claims) {
            let stored = self.claims.stored.get(claim).into_iter().flatten().map(|other| (other.clone(), true));
            let made = self.claims.made.get(claim).into_iter().flatten().map(|other| (other.clone(), false));
            for (other, is_stored) in stored.chain(made).filter(|(other, _)| other != key).collect::<Vec<_>>() {
                if !self.items.contains_key(&other) {
                    let header = self.storage.headers(self.stored, slice::from_ref(&other))?.pop().flatten();
                    self.items.insert(other.clone(), Slot::new(header));
                }
                let has_value = self.items[&other].entries.as_ref().map_or(is_stored, |values| values.contains(value));
                if has_value && self.live(&other).is_some() {
                    return Ok(Some(other));
                }
            }
        }
        Ok(None)
    }

    /// Notes that an item now has these values.
    pub(super) fn note_claims(&mut self, key: &ItemKey, values: &[Vec<u8>]) {
        for index in self.shard.settings.indexes.iter().filter(|index| index.definition.is_unique) {
            for value in values.iter().filter(|value| value.first() == Some(&index.id)) {
                let claimants = self.claims.made.entry(self.claim(value, key)).or_default();
                if !claimants.contains(key) {
                    claimants.push(key.clone());
                }
            }
        }
    }

    fn look_up(&mut self, claims: &[Vec<u8>]) -> Result<()> {
        let unknown: Vec<_> =
            claims.iter().filter(|claim| !self.claims.stored.contains_key(*claim)).cloned().map(prefixed).collect();
        let ranges: Vec<_> = unknown.iter().map(|Range { start, end }| (self.stored, &start[..]..&end[..])).collect();
        let found = self.storage.entries(&ranges, Direction::Forwards, usize::MAX)?;
        for (range, entries) in unknown.into_iter().zip(found) {
            self.claims.stored.insert(range.start, entries.into_iter().map(|entry| entry.key).collect());
        }
        Ok(())
    }

    fn claim(&self, value: &[u8], key: &ItemKey) -> Vec<u8> {
        [value, self.storage.rank(&ItemKey::from_bytes(key.split().0)).as_bytes()].concat()
    }
}

/// The values that no other item of the partition may have in an index, if an item has these.
fn forbidden(index: &SecondaryIndex, values: &[Vec<u8>]) -> impl Iterator<Item = Vec<u8>> {
    let own = values.iter().filter(|value| index.definition.is_unique && value.first() == Some(&index.id));
    own.flat_map(|value| entry::equivalents(&index.definition.paths, value))
}
