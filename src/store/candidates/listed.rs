//! Candidates that were found in some other order, and then sorted into the order of a scan.
//!
//! That takes reading them all, so the list is kept as a [`Sequel`], and later pages read only their own items. An item
//! that matched then and lasts comes once. One that has come to match since may be missed, as it is by a scan that
//! has passed its key.

use std::{ops::RangeInclusive, sync::Arc};

use super::deadlines::Deadlines;
use crate::{
    model::{Header, Index, ItemKey, Result, Timestamp},
    query::{Run, Sequel, SequelBuilder, SequelReader},
    store::view::View,
};

/// Reading and sorting this many entries costs about as much as judging one item.
const ENTRIES_PER_ITEM: u64 = 16;
pub const GATHERED_CHUNK: usize = 4096;

/// Where a key stands in a scan: its shard, and then its rank.
fn place(part: usize, rank: &ItemKey) -> Vec<u8> {
    [&[part as u8], rank.as_bytes()].concat()
}

/// The place up to which a query has had its items, if it streams and has had any.
pub fn place_reached(view: &View, run: &Run) -> Option<Vec<u8>> {
    Some(place_of(view, &ItemKey::from_bytes(run.position().filter(|_| run.streams())?)))
}

pub fn place_of(view: &View, key: &ItemKey) -> Vec<u8> {
    place(view.part_of(key.as_bytes()).unwrap_or(0), &view.snapshot.rank(key))
}

/// A list that is being made.
pub struct KeyList {
    sequel: SequelBuilder,
    after: Option<Vec<u8>>,
    /// How many more keys it may be offered before a scan would be cheaper. `None` once it has been given up.
    room: Option<u64>,
}

impl KeyList {
    pub fn new(view: &View, run: &Run, most: u64) -> Self {
        let after = place_reached(view, run);
        Self { sequel: SequelBuilder::new(after.as_deref(), None), after, room: Some(most) }
    }

    /// How many keys of a range are worth listing.
    pub fn most_of_range(view: &View, run: &Run) -> u64 {
        // A page that streams costs a scan less, the more items match.
        let most = match run.streams() {
            true => (ENTRIES_PER_ITEM * view.item_count()).saturating_mul(run.demand() as u64).isqrt(),
            false => view.item_count() / 3,
        };
        most.max(GATHERED_CHUNK as u64)
    }

    pub fn of_deadlines(view: &View, range: &RangeInclusive<Timestamp>, run: &Run) -> Result<Self> {
        let mut list = Self::new(view, run, Self::most_of_range(view, run));
        for part in list.first_part()..view.parts.len() {
            for mut stream in Index::ALL.into_iter().filter_map(|index| Deadlines::within(view, part, index, range)) {
                let mut has_more = true;
                while !list.is_abandoned() && has_more {
                    let (headers, bound) = stream.next(view, GATHERED_CHUNK)?;
                    headers.iter().for_each(|header| list.push(part, &view.snapshot.rank(&header.key), &header.key));
                    has_more = bound.is_some();
                }
            }
        }
        Ok(list)
    }

    /// The query has had all the items of the parts before this one.
    pub fn first_part(&self) -> usize {
        self.after.as_ref().map_or(0, |after| after[0].into())
    }

    /// Whether the query has had this item already.
    pub fn has_passed(&self, part: usize, rank: &ItemKey) -> bool {
        let after = self.after.as_ref().and_then(|after| after.split_first());
        after.is_some_and(|(first, rest)| (part, rank.as_bytes()) <= (usize::from(*first), rest))
    }

    pub fn push(&mut self, part: usize, rank: &ItemKey, key: &ItemKey) {
        if !self.has_passed(part, rank) {
            self.sequel.push(&place(part, rank), key.as_bytes());
        }
        self.pass_over();
    }

    /// Counts a key that was read for it.
    pub fn pass_over(&mut self) {
        self.room = self.room.and_then(|room| room.checked_sub(1)).filter(|_| !self.sequel.is_cut_short());
    }

    pub fn abandon(&mut self) {
        self.room = None;
    }

    pub fn is_abandoned(&self) -> bool {
        self.room.is_none()
    }

    /// One that was given up is kept too, so that later pages do not try again.
    pub fn finish(self) -> Arc<Sequel> {
        if self.is_abandoned() { Arc::new(Sequel::abandoned()) } else { self.sequel.finish() }
    }
}

/// Reads a list that is whole.
pub struct Listed {
    reader: SequelReader,
    last_key: Option<ItemKey>,
}

impl Listed {
    pub fn new(reader: SequelReader) -> Self {
        Self { reader, last_key: None }
    }

    /// Up to `limit` items of one shard, or `None` after the last.
    pub fn next(&mut self, view: &View, limit: usize, reads_body: bool) -> Result<Option<(usize, Vec<Header>)>> {
        let Some((shard, part)) = self.reader.peek().map(|(place, key)| (place[0], view.part_of(key))) else {
            return Ok(None);
        };
        let mut keys = Vec::new();
        while let Some((_, key)) = self.reader.peek().filter(|(place, _)| place[0] == shard && keys.len() < limit) {
            // An item has an entry for each element of an array.
            if keys.last().or(self.last_key.as_ref()).is_none_or(|last| last.as_bytes() != key) {
                keys.push(ItemKey::from_bytes(key));
            }
            self.reader.advance()?;
        }
        self.last_key = keys.last().cloned();
        let Some(part) = part else { return Ok(Some((0, Vec::new()))) };
        view.read_ahead(keys.iter().map(|key| (part, key)), reads_body);
        Ok(Some((part, view.snapshot.headers(&view.parts[part].shard, &keys)?.into_iter().flatten().collect())))
    }
}
