//! The items that a query must judge, a chunk at a time, as its plan finds them.
//!
//! They come [in the order of their keys](by_key), as a scan has them, or else [in the order of the query's
//! rows](by_position) so that it can stop early. Where several indexes could give them, those [race].

mod by_entry;
mod by_key;
mod by_position;
mod challenge;
mod deadlines;
mod entries;
mod listed;
mod race;

use std::sync::Arc;

use self::{
    by_entry::MergedEntries,
    by_key::{ByKey, Through},
    by_position::{ByPosition, Stream},
    challenge::{Challenge, Given, Verdict},
    entries::is_among,
    listed::Listed,
    race::{LONGEST_RIVAL, Race, Standing},
};
pub use self::{
    by_position::Chunk,
    listed::{KeyList, place_reached},
};
use super::view::View;
use crate::{
    model::{Header, KeySpan, Result},
    query::{Access, IndexAccess, Plan, Run, Sequel, SequelReader},
};

pub struct Candidates {
    source: Source,
    /// What the keys of the plan's partitions start with, in order. One empty prefix is all of the container.
    prefixes: Vec<Vec<u8>>,
    span: Option<KeySpan>,
    scanned: usize,
    first_chunk: usize,
    longest_chunk: usize,
    /// The list of keys that they come from, or that was given up, for the next page.
    pub list: Option<Arc<Sequel>>,
    challenge: Option<Challenge>,
    /// The items that it gave before its present source took over, and during a challenge.
    given: Given,
    /// What the bounds of its source lack at their start.
    pinned_position: Vec<u8>,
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
        list: Option<Arc<Sequel>>,
        sequel: Option<SequelReader>,
    ) -> Result<Self> {
        let mut prefixes = match &plan.partitions {
            None => vec![Vec::new()],
            Some(partitions) => partitions.iter().map(|each| view.prefix(Some(each))).collect::<Result<_>>()?,
        };
        prefixes.sort_unstable();
        prefixes.dedup();
        let after = run.position().and_then(|after| after.strip_prefix(&plan.pinned_position[..])).unwrap_or_default();
        let by_position = |streams, is_sorted, may_repeat| {
            let source = Source::ByPosition(ByPosition::new(streams, is_sorted, may_repeat));
            Self {
                pinned_position: plan.pinned_position.clone(),
                ..Self::from_source(source, plan, prefixes.clone(), LONGEST_CHUNK)
            }
        };
        let mut candidates = match (&plan.access, sequel) {
            (_, Some(sequel)) => {
                Self { pinned_position: Vec::new(), ..by_position(vec![Stream::Sequel(sequel)], true, run.has_joins()) }
            }
            (Access::Index(index), _) if let Some(order) = index.usable_order() => {
                let entries = MergedEntries::new(0..view.parts.len(), index, order, after);
                let challenge = Challenge::of_rivals(view, run, plan, &prefixes);
                Self { challenge, ..by_position(vec![Stream::Entries(entries)], true, index.has_array) }
            }
            (Access::Deadlines { range, is_ordered }, _) if run.takes_any_order() => {
                let streams = Stream::of_deadlines(view, range, if *is_ordered { after } else { &[] });
                Self {
                    challenge: Challenge::of_rivals(view, run, plan, &prefixes),
                    ..by_position(streams, *is_ordered, false)
                }
            }
            _ => Self::by_key(view, plan, run, prefixes, list)?,
        };
        if run.streams() || candidates.are_sorted() {
            // One more tells that the page is not the last, and a descending read gives back the last that it reads.
            let descends =
                matches!(&plan.access, Access::Index(index) if index.order.is_some_and(|order| order.is_descending));
            candidates.first_chunk = run.demand().saturating_add(1 + usize::from(descends));
        }
        Ok(candidates)
    }

    /// In the order of a scan, unless all the items must be read and any order will do.
    fn by_key(
        view: &View,
        plan: &Plan,
        run: &Run,
        prefixes: Vec<Vec<u8>>,
        mut list: Option<Arc<Sequel>>,
    ) -> Result<Self> {
        let race = |first: Option<(&IndexAccess, u64)>| {
            let most = first.map_or(LONGEST_RIVAL, |(_, most)| most.min(LONGEST_RIVAL));
            Race::new(view, run, &prefixes, first.into_iter().chain(plan.rivals.iter().map(|rival| (rival, most))))
        };
        let mut challenge = None;
        match &plan.access {
            _ if !run.needs_items() || list.as_ref().is_some_and(|list| !list.is_abandoned()) => {}
            Access::Index(index) if index.are_points && (run.streams() || plan.rivals.is_empty()) => {
                challenge = Challenge::of_rivals(view, run, plan, &prefixes);
            }
            // A range with many entries is mostly quicker to scan for. If its keys prove to lie far ahead, it is listed after all.
            Access::Index(index) if run.streams() => {
                let (mut race, most) = (race(Some((index, u64::MAX))), KeyList::most_of_range(view, run) as usize);
                let head_start = if list.is_some() { 0 } else { race.least_cost() + most };
                let standing = race.run(view, head_start)?;
                challenge =
                    matches!(standing, Standing::Undecided).then(|| Challenge::new(view, run, race, head_start));
                list = Some(standing.into_list());
            }
            Access::Index(index) => {
                let most = if index.are_points { LONGEST_RIVAL } else { KeyList::most_of_range(view, run) };
                list = Some(race(Some((index, most))).run(view, usize::MAX)?.into_list());
            }
            Access::Deadlines { range, .. } if list.is_none() => {
                list = Some(KeyList::of_deadlines(view, range, run)?.finish())
            }
            Access::Scan if !plan.rivals.is_empty() => challenge = Some(Challenge::new(view, run, race(None), 0)),
            Access::Deadlines { .. } | Access::Scan | Access::Counters | Access::Keys(_) => {}
        }
        let reader = list.as_ref().and_then(|list| list.after(&place_reached(view, run).unwrap_or_default(), 0));
        let source = match (reader, Through::from(&plan.access)) {
            (Some(reader), _) => Source::Listed(Listed::new(reader)),
            (None, Through::Scan) if plan.partitions.is_none() && run.takes_any_order() && run.reads_body() => {
                return Ok(Self::in_disk_order(view, plan));
            }
            (None, through) => Source::ByKey(ByKey::new(view, through, &prefixes, run)),
        };
        Ok(Self { list, challenge, ..Self::from_source(source, plan, prefixes, LONGEST_CHUNK) })
    }

    /// For a plan that scans the container.
    pub fn in_disk_order(view: &View, plan: &Plan) -> Self {
        let source = Source::ByPosition(ByPosition::new(Stream::in_disk_order(view), false, false));
        Self::from_source(source, plan, vec![Vec::new()], DISK_ORDER_CHUNK)
    }

    fn from_source(source: Source, plan: &Plan, prefixes: Vec<Vec<u8>>, chunk: usize) -> Self {
        let (list, challenge, given, pinned_position) = Default::default();
        Self {
            source,
            prefixes,
            span: plan.span.clone(),
            scanned: 0,
            first_chunk: chunk,
            longest_chunk: chunk,
            list,
            challenge,
            given,
            pinned_position,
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
            chunk.headers.retain(|header| view.parts[chunk.part].is_live(header) && self.is_wanted(header));
            chunk.bound.iter_mut().for_each(|bound| _ = bound.splice(..0, self.pinned_position.iter().copied()));
            if self.challenge.is_some() {
                chunk.headers.iter().for_each(|header| self.given.add(&header.key));
            } else if !self.given.keys.is_empty() {
                chunk.headers.retain(|header| !self.given.keys.contains(&header.key));
            }
            chunk
        }))
    }

    fn is_wanted(&self, Header { key, .. }: &Header) -> bool {
        is_among(&self.prefixes, key) && self.span.as_ref().is_none_or(|span| span.contains(&key.partition_key()))
    }

    fn run_challenge(&mut self, view: &View) -> Result<()> {
        let Some(challenge) = &mut self.challenge else { return Ok(()) };
        match challenge.advance(view, self.scanned, &self.given)? {
            Verdict::Undecided => return Ok(()),
            Verdict::Stay => self.given = Given::default(),
            Verdict::ChangeToList(listed, list) => (self.source, self.list) = (Source::Listed(listed), Some(list)),
            Verdict::ChangeToFallback(by_key) => self.source = Source::ByKey(by_key),
        }
        self.challenge = None;
        Ok(())
    }
}
