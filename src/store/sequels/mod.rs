//! Which [`Sequel`] a page follows, and which it leaves for the next.

mod cache;
mod spill;

use std::sync::Arc;

use self::cache::SequelId;
pub use self::cache::Sequels;
use super::{
    candidates::{Candidates, place_reached},
    expiry,
    view::View,
};
use crate::{
    model::Result,
    query::{Page, Plan, Run, Sequel, SequelKind, SequelReader},
};

/// A page whose items come in the order of its rows reads up to one chunk too many. It keeps a sequel only if it has had
/// this many rows beyond its own, which means that they tie in the index.
const LEAST_TIES: usize = 2048;

/// For one page of a query that can have a sequel.
pub struct Paging {
    query: u128,
    kind: SequelKind,
    /// A first page does without, since it can take a count.
    id: Option<SequelId>,
    /// What an earlier page left, whether or not it serves this one.
    known: Option<Arc<Sequel>>,
    is_following: bool,
}

impl Paging {
    /// `query` is the same for all the pages of one query.
    pub fn new(sequels: &Sequels, query: u128, kind: SequelKind, view: &View, run: &Run) -> Result<Self> {
        let id = run.position().map(|_| identify(query, kind, view)).transpose()?;
        let known = id.and_then(|id| sequels.get(id, view.first().now));
        Ok(Self { query, kind, id, known, is_following: false })
    }

    /// For a query that streams: the list of keys, or the note that it was given up.
    pub fn key_list(&self, view: &View, run: &Run) -> Option<Arc<Sequel>> {
        let place = place_reached(view, run)?;
        self.known.clone().filter(|list| list.is_abandoned() || list.after(&place, 0).is_some())
    }

    /// For any other: has the run follow the known sequel, if that serves its page, or else gather one if that is likely
    /// to be of use. It returns the items of a sequel that names some, which are then the page's only candidates.
    pub fn begin(&mut self, sequels: &Sequels, view: &View, run: &mut Run) -> Result<Option<SequelReader>> {
        if run.streams() {
            return Ok(None);
        }
        let known = self.known.take();
        let served = known.as_ref().zip(run.position()).and_then(|(known, after)| known.after(after, run.demand()));
        if let Some(reader) = served {
            self.is_following = true;
            return run.follow(reader);
        }
        // Unless the last page saw the same items, a sequel that any write ends would be untrue before its first use.
        if self.kind == SequelKind::Items || known.is_some() {
            // Most callers never read as far as memory holds, so it spills only for one that has. With joins, a page
            // must remember the items that it has had, and only the limit on memory bounds those.
            let spills =
                known.is_some_and(|known| known.has_overflowed) && !run.has_joins() && self.kind != SequelKind::Rows;
            run.begin_sequel(spills.then(|| sequels.new_spill(self.query, view.settings().name.container.clone())));
        }
        Ok(None)
    }

    /// The most rows that a page may gather from these candidates and still do without a sequel.
    pub fn surplus(candidates: &Candidates, plan: &Plan, run: &Run) -> usize {
        let many = run.demand().saturating_add(LEAST_TIES);
        match (candidates.are_sorted(), run.has_joins()) {
            (false, _) => 0,
            // The filter may have passed few of the ties, and each page would read them all again.
            (true, false) if plan.reads_all_ties() && candidates.scanned() > many => run.demand().saturating_mul(2),
            (true, false) => many,
            // One chunk can have any number of rows.
            (true, true) => usize::MAX,
        }
    }

    /// `sequel` is what this page has gathered, or its list of keys.
    pub fn finish(self, sequels: &Sequels, view: &View, page: &Page, sequel: Option<Arc<Sequel>>) {
        // A sequel whose remaining items have all gone would give the same empty page for ever.
        if self.is_following && page.resume.is_some() && !page.rows.is_empty() {
            return;
        }
        // The id of an empty one tells the next page whether the items have changed.
        let sequel = sequel.or_else(|| (self.kind != SequelKind::Items).then(|| Arc::new(Sequel::abandoned())));
        let id = || self.id.or_else(|| identify(self.query, self.kind, view).ok());
        match sequel.filter(|_| page.resume.is_some()).and_then(|sequel| Some((id()?, sequel))) {
            Some((id, sequel)) => sequels.insert(id, sequel, view.first().now),
            _ => sequels.remove(self.query),
        }
    }
}

fn identify(query: u128, kind: SequelKind, view: &View) -> Result<SequelId> {
    let revisions = view.parts.iter().map(|part| part.shard.state.last_revision);
    Ok(SequelId {
        query,
        revisions: (kind != SequelKind::Items).then(|| revisions.sum()),
        live_count: (kind == SequelKind::Rows).then(|| expiry::count_live(view)).transpose()?,
    })
}
