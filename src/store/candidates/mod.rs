//! The items that a query must judge, a chunk at a time, as its plan finds them.
//!
//! They come [in the order of their keys](by_key), as a scan has them, or else [in the order of the query's
//! rows](by_position) so that it can stop early. Where several indexes could give them, those [race].

mod by_entry;
mod by_key;
mod by_position;
mod deadlines;
mod entries;
mod listed;
mod race;

use std::sync::Arc;

use foldhash::HashSet;

use self::{
    by_entry::MergedEntries,
    by_key::{ByKey, Through},
    by_position::{ByPosition, Stream},
    listed::{Listed, place_of},
    race::{FIRST_ROUND, Race, Standing},
};
pub use self::{
    by_position::Chunk,
    listed::{KeyList, place_reached},
};
use super::view::View;
use crate::{
    model::{ItemKey, Result},
    query::{Access, IndexAccess, Plan, Run, Sequel, SequelReader},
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
    challenge: Option<Challenge>,
    /// The items that it gave before its present source took over, and during a challenge.
    given: HashSet<ItemKey>,
}

/// A race beside a query that can stop early, and so may need few of its index's entries however many there are. The race
/// goes on only as far as the query's items prove not to fill its page.
struct Challenge {
    race: Race,
    /// A page that has looked at no more items than this has been cheap.
    expected_count: usize,
    /// For a query that streams: the place at which its page began.
    start: Option<Vec<u8>>,
    /// For an index that was chosen for its order alone: a narrower one, for when the rows are not near its start.
    fallback: Option<ByKey>,
}

enum Source {
    ByKey(ByKey),
    Listed(Listed),
    ByPosition(ByPosition),
}

/// How many entries of each index a challenge may read, for each item that the page has needed beyond the expected.
const ENTRIES_PER_WASTED_ITEM: usize = 4;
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
        let race =
            |index: &IndexAccess, most| Race::new(view, run, &prefixes, [index].into_iter().chain(&plan.rivals), most);
        let challenge_to = |index: &IndexAccess| {
            let narrower = plan.rivals.first()?;
            let fallback = (narrower.are_points && narrower.narrowness() > index.narrowness())
                .then(|| ByKey::new(view, Through::Points(narrower), &prefixes, run));
            let start = run.streams().then(|| place_reached(view, run).unwrap_or_default());
            Some(Challenge { race: race(index, None), expected_count: run.demand().saturating_mul(2), start, fallback })
        };
        let mut challenge = None;
        let source = match (&plan.access, sequel) {
            (_, Some(sequel)) => {
                Source::ByPosition(ByPosition::new(vec![Stream::Sequel(sequel)], true, run.has_joins()))
            }
            (Access::Index(index), _) if let Some(order) = index.usable_order() => {
                challenge = challenge_to(index);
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
                match access {
                    _ if list.is_some() || !run.needs_items() => {}
                    Access::Index(index) if index.are_points && (run.streams() || plan.rivals.is_empty()) => {
                        challenge = challenge_to(index);
                    }
                    Access::Index(index) => {
                        let most = (!index.are_points).then(|| KeyList::most_of_range(view, run));
                        list = Some(match race(index, most).run(view, usize::MAX)? {
                            Standing::Won(_, list) => list.finish(),
                            Standing::Undecided | Standing::AllTooLong => Arc::new(Sequel::abandoned()),
                        });
                    }
                    Access::Deadlines { range, .. } => list = Some(KeyList::of_deadlines(view, range, run)?.finish()),
                    Access::Scan | Access::Counters | Access::Keys(_) => {}
                }
                match list.as_ref().and_then(|list| list.after(&place_reached(view, run).unwrap_or_default(), 0)) {
                    Some(reader) => Source::Listed(Listed::new(reader)),
                    None => Source::ByKey(ByKey::new(view, access.into(), &prefixes, run)),
                }
            }
        };
        let mut candidates = Self { list, challenge, ..Self::from_source(source, prefixes, LONGEST_CHUNK) };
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
        Self::from_source(source, vec![Vec::new()], DISK_ORDER_CHUNK)
    }

    fn from_source(source: Source, prefixes: Vec<Vec<u8>>, chunk: usize) -> Self {
        let (list, challenge, given) = Default::default();
        Self { source, prefixes, scanned: 0, first_chunk: chunk, longest_chunk: chunk, list, challenge, given }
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
        self.run_challenge(view)?;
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
            if self.challenge.is_some() {
                self.given.extend(chunk.headers.iter().map(|header| header.key.clone()));
            } else if !self.given.is_empty() {
                chunk.headers.retain(|header| !self.given.contains(&header.key));
            }
            chunk
        }))
    }

    fn run_challenge(&mut self, view: &View) -> Result<()> {
        let Some(Challenge { race, expected_count, start, fallback }) = &mut self.challenge else { return Ok(()) };
        let source = match race
            .run(view, FIRST_ROUND + ENTRIES_PER_WASTED_ITEM * self.scanned.saturating_sub(*expected_count))?
        {
            Standing::Undecided => return Ok(()),
            Standing::Won(0, _) => None,
            Standing::Won(_, list) => {
                // A query that streams must have its items in order, so it cannot go back before one that it has had.
                let last_given = self.given.iter().map(|key| place_of(view, key)).max();
                let after = start.take().map(|start| last_given.unwrap_or(start)).unwrap_or_default();
                self.list.insert(list.finish()).after(&after, 0).map(Listed::new).map(Source::Listed)
            }
            Standing::AllTooLong => fallback.take().map(Source::ByKey),
        };
        match source {
            Some(source) => self.source = source,
            None => self.given = HashSet::default(),
        }
        self.challenge = None;
        Ok(())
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
