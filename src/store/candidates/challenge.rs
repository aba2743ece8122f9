//! A [race](super::race) beside a query that is under way.
//!
//! A query that can stop early may need few candidates, however many its plan has. A partition is mostly small. So in
//! those cases the race goes on only as far as the query's own items prove to be many, and costs a fraction of them.

use std::sync::Arc;

use foldhash::HashSet;

use super::{
    by_key::ByKey,
    listed::{Listed, place_of, place_reached},
    race::{Race, Standing},
};
use crate::{
    model::{ItemKey, Result},
    query::{Run, Sequel},
    store::view::View,
};

/// How many entries of each index the race may read, for each item that the page has needed beyond the expected.
const ENTRIES_PER_WASTED_ITEM: usize = 4;
/// It ends when the query has had this many items, since their keys are kept.
const MOST_GIVEN: usize = 64 << 10;

pub struct Challenge {
    race: Race,
    /// What the race may cost before any item is wasted.
    head_start: usize,
    /// A page that has looked at no more items than this has been cheap.
    expected_count: usize,
    /// For a query that streams: the place at which its page began.
    start: Option<Vec<u8>>,
    /// Whether the items come from the race's first index. If that wins, they go on as they are.
    pub is_first_in_use: bool,
    /// For an index that was chosen for its order alone: a narrower one, for when the rows are not near its start.
    pub fallback: Option<ByKey>,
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
        Self { race, head_start, expected_count, start, is_first_in_use: false, fallback: None }
    }

    /// The query has looked at `scanned` items, and had those that are `given`.
    pub fn advance(&mut self, view: &View, scanned: usize, given: &HashSet<ItemKey>) -> Result<Verdict> {
        let allowance = self.head_start + ENTRIES_PER_WASTED_ITEM * scanned.saturating_sub(self.expected_count);
        Ok(match self.race.run(view, allowance)? {
            Standing::Undecided if given.len() < MOST_GIVEN => Verdict::Undecided,
            Standing::Won(0, _) if self.is_first_in_use => Verdict::Stay,
            Standing::Won(_, list) => {
                // A query that streams must have its items in order, so it cannot go back before one that it has had.
                let last_given = || given.iter().map(|key| place_of(view, key)).max();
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
