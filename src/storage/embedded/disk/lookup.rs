//! Finds the newest entry of one key, or of many.
//!
//! A lookup is a chain of CPU cache misses: a filter, an index page, the block cache and a block. Each tells where
//! the next one is, so they cannot overlap. Those of different keys can. So many keys take each link of the chain
//! together, and a link's memory is fetched for all of them before it is searched for any.

use std::{borrow::Cow, hint::black_box};

use smallvec::SmallVec;

use super::{
    bloom::KeyHash,
    cache::{Access, Cached},
    entry::{self, Entry},
    file_system::ReadMode,
    index::{Extent, Index},
    memtable::Memtable,
    run::Run,
    sources::Sources,
    table::Table,
};
use crate::model::Result;

/// The blocks of this many keys fit the CPU's nearest caches.
const GROUP: usize = 16;

/// A key that has not been found yet.
struct Wanted<'a> {
    /// Its number among the keys that were asked for.
    place: usize,
    key: &'a [u8],
    hash: KeyHash,
}

/// Gives `read` the newest entry of a key, which may be a tombstone.
pub fn find<T>(sources: Sources, key: &[u8], mode: ReadMode, read: impl FnOnce(Entry) -> T) -> Result<Option<T>> {
    let (hash, access) = (KeyHash::of(key), Access::Cached(mode));
    // The misses on the filters overlap only if the words are all loaded before any is tested.
    let tables = sources.runs.iter().rev().filter_map(|run| run.table_of(key));
    let tables: SmallVec<[_; 16]> = tables.map(|table| (table, table.pinned_filter_word(hash))).collect();
    for memtable in sources.memtables.iter().rev().filter(|memtable| memtable.filter.may_hold(hash)) {
        if let Some(entry) = entry::find(memtable.block_of(key), key)? {
            return Ok(Some(read(entry)));
        }
    }
    for (table, word) in tables {
        if hash.matches(word.map_or_else(|| table.filter_word(hash, access), Ok)?) {
            let block = block_at(table, extent_of(&leaf_of(table, key, mode)?, key), mode)?;
            if let Some(entry) = entry::find(&block, key)? {
                return Ok(Some(read(entry)));
            }
        }
    }
    Ok(None)
}

/// Gives `read` the place and the newest entry of each key that has one, in any order. Damage fails only the keys
/// that it hides.
pub fn find_all<'a>(
    sources: Sources,
    keys: impl Iterator<Item = (usize, &'a [u8])>,
    mut read: impl FnMut(usize, Result<Entry>),
) {
    let mut wanted: Vec<_> = keys.map(|(place, key)| Some(Wanted { place, key, hash: KeyHash::of(key) })).collect();
    for memtable in sources.memtables.iter().rev() {
        search_memtable(memtable, &mut wanted, &mut read);
    }
    for run in sources.runs.iter().rev() {
        wanted.retain(Option::is_some);
        search_run(run, &mut wanted, &mut read);
    }
}

fn search_memtable(memtable: &Memtable, wanted: &mut [Option<Wanted>], read: &mut impl FnMut(usize, Result<Entry>)) {
    let mut blocks = Vec::new();
    for slot in wanted {
        if let Some(Wanted { key, .. }) = slot.as_ref().filter(|wanted| memtable.filter.may_hold(wanted.hash)) {
            blocks.push((memtable.block_of(key), slot));
        }
    }
    for group in blocks.chunks_mut(GROUP) {
        prefetch_all(group.iter().map(|(block, _)| *block));
        group.iter_mut().for_each(|(block, slot)| search_block(Ok(block), slot, read));
    }
}

fn search_run(run: &Run, wanted: &mut [Option<Wanted>], read: &mut impl FnMut(usize, Result<Entry>)) {
    const MODE: ReadMode = ReadMode::Blocking;
    let in_range = |number: usize| {
        let Wanted { key, hash, .. } = *wanted[number].as_ref()?;
        Some((number, key, hash, run.table_of(key)?))
    };
    let candidates: Vec<_> = (0..wanted.len()).filter_map(in_range).collect();
    let words: Vec<_> = candidates.iter().map(|(_, _, hash, table)| table.pinned_filter_word(*hash)).collect();
    let mut passed = Vec::with_capacity(candidates.len());
    for ((number, key, hash, table), word) in candidates.into_iter().zip(words) {
        match word.map_or_else(|| table.filter_word(hash, Access::BLOCKING), Ok) {
            Ok(word) => passed.extend(hash.matches(word).then_some((number, key, table))),
            Err(error) => search_block(Err(error), &mut wanted[number], read),
        }
    }

    let (mut leaves, mut extents, mut blocks) = (Vec::new(), Vec::new(), Vec::new());
    for group in passed.chunks(GROUP) {
        leaves.extend(group.iter().map(|(_, key, table)| leaf_of(table, key, MODE)));
        prefetch_all(leaves.iter().flatten().map(|leaf| &leaf[..]));
        extents.extend(leaves.drain(..).zip(group).map(|(leaf, (_, key, _))| leaf.map(|leaf| extent_of(&leaf, key))));
        blocks.extend(extents.drain(..).zip(group).map(|(extent, (.., table))| block_at(table, extent?, MODE)));
        prefetch_all(blocks.iter().flatten().map(|block| &block[..]));
        for (block, (number, ..)) in blocks.drain(..).zip(group) {
            search_block(block.as_deref().map_err(Clone::clone), &mut wanted[*number], read);
        }
    }
}

/// Empties the slot if the block has its key, or is damaged.
fn search_block(block: Result<&[u8]>, slot: &mut Option<Wanted>, read: &mut impl FnMut(usize, Result<Entry>)) {
    if let Some(Wanted { place, key, .. }) = *slot
        && let Some(found) = block.and_then(|block| entry::find(block, key)).transpose()
    {
        read(place, found);
        *slot = None;
    }
}

fn leaf_of<'a>(table: &'a Table, key: &[u8], mode: ReadMode) -> Result<Cow<'a, Cached>> {
    let access = Access::Cached(mode);
    Ok(table.leaf(table.search(key, access)?, access)?.unwrap_or_default())
}

fn extent_of(leaf: &[u8], key: &[u8]) -> Option<Extent> {
    let index = Index::new(leaf);
    index.child(index.search(key))
}

fn block_at(table: &Table, extent: Option<Extent>, mode: ReadMode) -> Result<Cached> {
    extent.map_or(Ok(Cached::default()), |extent| table.block(extent, mode))
}

/// Brings them into the CPU's cache. It reads one byte of each first, so that the misses on their pages overlap.
fn prefetch_all<'a>(all: impl Iterator<Item = &'a [u8]> + Clone) {
    black_box(all.clone().filter_map(<[u8]>::first).fold(0, |all, byte| all | byte));
    all.for_each(entry::prefetch);
}
