//! A [race](super::race) beside a query that is under way.
//!
//! A query that can stop early may need few candidates, however many its plan has. A partition is mostly small. So in
//! those cases the race goes on only as far as the query's own items prove to be many, and costs a fraction of them.

use std::{ptr, sync::Arc};

use foldhash::HashSet;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    by_key::{ByKey, Through},
    listed::{Listed, place_of, place_reached},
    race::{FIRST_ROUND, LONGEST_RIVAL, Race, Standing},
};
use crate::{
    model::{ItemKey, Result},
    query::{Access, Plan, Run, Sequel},
    store::view::View,
};

/// How many entries of each index the race may read, for each item that the page has needed beyond the expected.
const ENTRIES_PER_WASTED_ITEM: usize = 4;
/// Each page begins the race again, so a rival that is too long for one page would never win, however many there are. So
/// one later page in two, by a hash of its position, allows twice as much, one in four allows four times, and so on.
const MOST_DOUBLINGS: u32 = 6;
/// It ends when the keys that the query has had take this much memory.
const MOST_GIVEN_BYTES: usize = 8 << 20;

/// The items that a query has had during a challenge.
#[derive(Default)]
pub struct Given {
    pub keys: HashSet<ItemKey>,
    bytes: usize,
}

impl Given {
    pub fn add(&mut self, key: &ItemKey) {
        self.bytes += 2 * size_of::<ItemKey>() + key.as_bytes().len();
        self.keys.insert(key.clone());
    }
}

pub struct Challenge {
    race: Race,
    /// What the race may cost before any item is wasted.
    head_start: usize,
    /// A page that has looked at no more items than this has been cheap.
    expected_count: usize,
    entries_per_item: usize,
    /// For a query that streams: the place at which its page began.
    start: Option<Vec<u8>>,
    /// Whether the items come from the race's first index. If that wins, they go on as they are.
    is_first_in_use: bool,
    /// Where the plan was chosen for its order: a narrower index, for when the rows are not near its start.
    fallback: Option<ByKey>,
}

pub enum Verdict {
    Undecided,
    Stay,
    ChangeToList(Listed, Arc<Sequel>),
    ChangeToFallback(ByKey),
}

impl Challenge {
    pub fn new(view: &View, run: &Run, race: Race, head_start: usize) -> Self {
        let start = run.streams().then(|| place_reached(view, run).unwrap_or_default());
        let expected_count = run.demand().saturating_mul(2);
        let doublings = run.position().map_or(0, |position| xxh3_64(position).trailing_zeros().min(MOST_DOUBLINGS));
        let entries_per_item = ENTRIES_PER_WASTED_ITEM << doublings;
        Self { race, head_start, expected_count, entries_per_item, start, is_first_in_use: false, fallback: None }
    }

    /// By a plan's rivals, if it has any, to its index or its expiry indexes.
    pub fn of_rivals(view: &View, run: &Run, plan: &Plan, prefixes: &[Vec<u8>]) -> Option<Self> {
        plan.rivals.first()?;
        let own = if let Access::Index(index) = &plan.access { Some(index) } else { None };
        // The one that the plan would have had, but for the order. Only the entries of a value can be read without a list.
        let narrower = plan.rivals.iter().find(|rival| {
            (rival.are_points || rival.pins_partition) && own.is_none_or(|own| rival.narrowness() > own.narrowness())
        });
        let needs_list = |index| narrower.is_some_and(|narrower| ptr::eq(narrower, index) && !narrower.are_points);
        let indexes = own
            .into_iter()
            .chain(&plan.rivals)
            .map(|index| (index, if needs_list(index) { u64::MAX } else { LONGEST_RIVAL }));
        let fallback = narrower
            .filter(|index| index.are_points)
            .map(|index| ByKey::new(view, Through::Points(index), prefixes, run));
        let race = Race::new(view, run, prefixes, indexes);
        Some(Self { is_first_in_use: own.is_some(), fallback, ..Self::new(view, run, race, FIRST_ROUND) })
    }

    /// The query has looked at `scanned` items, and had those that are `given`.
    pub fn advance(&mut self, view: &View, scanned: usize, given: &Given) -> Result<Verdict> {
        let allowance = self.head_start + self.entries_per_item * scanned.saturating_sub(self.expected_count);
        Ok(match self.race.run(view, allowance)? {
            Standing::Undecided if given.bytes < MOST_GIVEN_BYTES => Verdict::Undecided,
            Standing::Won(0, _) if self.is_first_in_use => Verdict::Stay,
            Standing::Won(_, list) => {
                // A query that streams must have its items in order, so it cannot go back before one that it has had.
                let last_given = || given.keys.iter().map(|key| place_of(view, key)).max();
                let after = self.start.take().map(|start| last_given().unwrap_or(start));
                let reader = list.after(&after.unwrap_or_default(), 0);
                reader.map_or(Verdict::Stay, |reader| Verdict::ChangeToList(Listed::new(reader), list))
            }
            Standing::Undecided | Standing::AllTooLong => {
                self.fallback.take().map_or(Verdict::Stay, Verdict::ChangeToFallback)
            }
        })
    }
}
