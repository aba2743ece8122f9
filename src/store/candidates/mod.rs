//! The items that a query must judge, a chunk at a time, as its plan finds them.
//!
//! They come [in the order of their keys](by_key), as a scan has them, or else [in the order of the query's
//! rows](by_position) so that it can stop early.

mod by_key;
mod by_position;
mod deadlines;
mod entries;
mod sequels;

use std::sync::Arc;

use self::{
    by_key::ByKey,
    by_position::{ByPosition, Stream},
};
pub use self::{by_position::Chunk, sequels::Sequels};
use super::view::View;
use crate::{
    model::{Index, ItemKey, Result},
    query::{Access, Plan, Run, Sequel},
};

pub struct Candidates {
    source: Source,
    /// What the keys of the plan's partitions start with, in order. One empty prefix is all of the container.
    prefixes: Vec<Vec<u8>>,
    scanned: usize,
    first_chunk: usize,
}

enum Source {
    ByKey(ByKey),
    ByPosition(ByPosition),
}

const LONGEST_CHUNK: usize = 1024;

impl Candidates {
    pub fn new(view: &View, plan: Plan, run: &Run, sequel: Option<Arc<Sequel>>) -> Result<Self> {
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
                Source::ByPosition(ByPosition::new(vec![Stream::Sequel(sequel, after.to_vec())], true, true))
            }
            (Access::Index(index), _) if let Some(order) = index.order.filter(|_| index.pins_partition) => {
                Source::ByPosition(ByPosition::new(
                    Stream::of_index(parts(), index, order, after),
                    true,
                    index.has_array,
                ))
            }
            (Access::Deadlines { range, is_ordered }, _) if run.takes_any_order() => {
                let streams = Stream::of_deadlines(view, range, if *is_ordered { after } else { &[] });
                Source::ByPosition(ByPosition::new(streams, *is_ordered, false))
            }
            // Items lie on disk in about the order of their countdowns, and far from the order of their keys.
            (Access::Scan, _)
                if plan.scans_container() && run.takes_any_order() && run.reads_body() && all_have_countdowns(view) =>
            {
                let stream = |part, index| Stream::Deadlines(deadlines::Deadlines::all(view, part, index));
                let streams = parts().flat_map(|part| Index::OF_TTL.map(|index| stream(part, index)));
                Source::ByPosition(ByPosition::new(streams.collect(), false, false))
            }
            (access, _) => Source::ByKey(ByKey::new(view, access, &prefixes, run)?),
        };
        let mut candidates = Self { source, prefixes, scanned: 0, first_chunk: LONGEST_CHUNK };
        if run.streams() || candidates.are_sorted() {
            candidates.first_chunk = run.demand().saturating_add(1);
        }
        Ok(candidates)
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
    pub fn next(&mut self, view: &View) -> Result<Option<Chunk>> {
        let limit = self.scanned.max(self.first_chunk).min(LONGEST_CHUNK);
        let found = match &mut self.source {
            Source::ByKey(source) => {
                source.next(view, limit)?.map(|(part, headers)| Chunk { part, headers, bound: None })
            }
            Source::ByPosition(source) => source.next(view, limit)?,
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
    let after = prefixes.partition_point(|prefix| &prefix[..] <= key.as_bytes());
    prefixes[..after].last().is_some_and(|prefix| key.as_bytes().starts_with(prefix))
}

/// An item whose `ttl` is -1 is in neither index of countdowns.
fn all_have_countdowns(view: &View) -> bool {
    view.parts
        .iter()
        .map(|part| &part.shard.state.items)
        .all(|items| Index::OF_TTL.map(|index| items.index_counts[index as usize]).iter().sum::<u64>() == items.count)
}
