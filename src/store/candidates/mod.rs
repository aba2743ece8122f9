//! The items that a query must judge, a chunk at a time, as its plan finds them.
//!
//! They come [in the order of their keys](by_key), as a scan has them, or else [in the order of the query's
//! rows](by_position) so that it can stop early.

mod by_entry;
mod by_key;
mod by_position;
mod deadlines;
mod entries;
mod listed;

use std::sync::Arc;

use self::{
    by_entry::MergedEntries,
    by_key::ByKey,
    by_position::{ByPosition, Stream},
    listed::Listed,
};
pub use self::{
    by_position::Chunk,
    listed::{KeyList, place_reached},
};
use super::view::View;
use crate::{
    model::{ItemKey, Result},
    query::{Access, Plan, Run, Sequel, SequelReader},
};

pub struct Candidates {
    source: Source,
    /// What the keys of the plan's partitions start with, in order. One empty prefix is all of the container.
    prefixes: Vec<Vec<u8>>,
    scanned: usize,
    first_chunk: usize,
    longest_chunk: usize,
    /// The list of keys that they come from, or that was given up, for the next page.
    pub list: Option<Arc<Sequel>>,
}

enum Source {
    ByKey(ByKey),
    Listed(Listed),
    ByPosition(ByPosition),
}

const LONGEST_CHUNK: usize = 1024;
/// Items in the order of the disk are so quick to read that handing over a shorter chunk would be much of its cost.
const DISK_ORDER_CHUNK: usize = 4096;

impl Candidates {
    /// A query that streams may have a [`KeyList`]'s `list`, and any other a `sequel` of items.
    pub fn new(
        view: &View,
        plan: &Plan,
        run: &Run,
        mut list: Option<Arc<Sequel>>,
        sequel: Option<SequelReader>,
    ) -> Result<Self> {
        let mut prefixes = match &plan.partitions {
            None => vec![Vec::new()],
            Some(partitions) => partitions.iter().map(|each| view.prefix(Some(each))).collect::<Result<_>>()?,
        };
        prefixes.sort_unstable();
        prefixes.dedup();
        let parts = || 0..view.parts.len();
        let after = run.position().unwrap_or_default();
        let source = match (&plan.access, sequel) {
            (_, Some(sequel)) => {
                Source::ByPosition(ByPosition::new(vec![Stream::Sequel(sequel)], true, run.has_joins()))
            }
            (Access::Index(index), _) if let Some(order) = index.order.filter(|_| index.pins_partition) => {
                Source::ByPosition(ByPosition::new(
                    vec![Stream::Entries(MergedEntries::new(parts(), index, order, after))],
                    true,
                    index.has_array,
                ))
            }
            (Access::Deadlines { range, is_ordered }, _) if run.takes_any_order() => {
                let streams = Stream::of_deadlines(view, range, if *is_ordered { after } else { &[] });
                Source::ByPosition(ByPosition::new(streams, *is_ordered, false))
            }
            (Access::Scan, _) if plan.scans_container() && run.takes_any_order() && run.reads_body() => {
                return Ok(Self::in_disk_order(view));
            }
            (access, _) => {
                if list.is_none() && plan.has_range() && run.needs_items() {
                    list = Some(KeyList::of_range(view, access, run)?.finish());
                }
                match list.as_ref().and_then(|list| list.after(&place_reached(view, run).unwrap_or_default(), 0)) {
                    Some(reader) => Source::Listed(Listed::new(reader)),
                    None => Source::ByKey(ByKey::new(view, access, &prefixes, run)?),
                }
            }
        };
        let mut candidates =
            Self { source, prefixes, scanned: 0, first_chunk: LONGEST_CHUNK, longest_chunk: LONGEST_CHUNK, list };
        if run.streams() || candidates.are_sorted() {
            // One more tells that the page is not the last, and a descending read gives back the last that it reads.
            let descends =
                matches!(&plan.access, Access::Index(index) if index.order.is_some_and(|order| order.is_descending));
            candidates.first_chunk = run.demand().saturating_add(1 + usize::from(descends));
        }
        Ok(candidates)
    }

    /// Every item of the container.
    pub fn in_disk_order(view: &View) -> Self {
        let source = Source::ByPosition(ByPosition::new(Stream::in_disk_order(view), false, false));
        Self {
            source,
            prefixes: vec![Vec::new()],
            scanned: 0,
            first_chunk: DISK_ORDER_CHUNK,
            longest_chunk: DISK_ORDER_CHUNK,
            list: None,
        }
    }

    /// Whether they come in the order of the query's rows.
    pub fn are_sorted(&self) -> bool {
        matches!(&self.source, Source::ByPosition(source) if source.is_sorted)
    }

    /// How many items it has looked at, expired ones included.
    pub fn scanned(&self) -> usize {
        self.scanned
    }

    /// Live items only, and `None` after the last. Chunks start at what one page needs, and grow.
    pub fn next(&mut self, view: &View, reads_body: bool) -> Result<Option<Chunk>> {
        let wanted = match self.scanned {
            // A sort is often only a few rows short of its page after the first.
            1.. if self.are_sorted() => self.scanned.abs_diff(self.first_chunk).max(self.first_chunk.div_ceil(8)),
            scanned => scanned.max(self.first_chunk),
        };
        let (limit, unsorted) =
            (wanted.min(self.longest_chunk), |(part, headers)| Chunk { part, headers, bound: None });
        let found = match &mut self.source {
            Source::ByKey(source) => source.next(view, limit, reads_body)?.map(unsorted),
            Source::Listed(source) => source.next(view, limit, reads_body)?.map(unsorted),
            Source::ByPosition(source) => source.next(view, limit, reads_body)?,
        };
        Ok(found.map(|mut chunk| {
            self.scanned += chunk.headers.len().max(1);
            chunk
                .headers
                .retain(|header| view.parts[chunk.part].is_live(header) && is_among(&self.prefixes, &header.key));
            chunk
        }))
    }
}

fn is_among(prefixes: &[Vec<u8>], key: &ItemKey) -> bool {
    // Comparing with an empty vector is many times slower than with any other on processors with AVX-512.
    if prefixes.first().is_some_and(Vec::is_empty) {
        return true;
    }
    let after = prefixes.partition_point(|prefix| &prefix[..] <= key.as_bytes());
    prefixes[..after].last().is_some_and(|prefix| key.as_bytes().starts_with(prefix))
}
