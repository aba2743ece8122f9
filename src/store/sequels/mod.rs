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
    query::{Page, Run, Sequel, SequelKind, SequelReader},
};

/// An index that gives the order makes a sequel needless, unless the page has had to read this many items beyond its own.
const LEAST_SURPLUS: usize = 1024;

/// For one page of a query that can have a sequel.
pub struct Paging {
    id: SequelId,
    kind: SequelKind,
    /// What an earlier page left, whether or not it serves this one.
    known: Option<Arc<Sequel>>,
    is_following: bool,
}

impl Paging {
    /// `query` is the same for all the pages of one query. `None` if this page can do nothing for the next.
    pub fn new(sequels: &Sequels, query: u128, kind: SequelKind, view: &View, run: &Run) -> Result<Option<Self>> {
        let is_first = run.position().is_none();
        // Most of these have only one page, and counting the live items is not free.
        if kind == SequelKind::Rows && is_first {
            return Ok(None);
        }
        let revisions = view.parts.iter().map(|part| part.shard.state.last_revision);
        let id = SequelId {
            query,
            revisions: (kind != SequelKind::Items).then(|| revisions.sum()),
            live_count: (kind == SequelKind::Rows).then(|| expiry::count_live(view)).transpose()?,
        };
        let known = if is_first { None } else { sequels.get(id, view.first().now) };
        Ok(Some(Self { id, kind, known, is_following: false }))
    }

    /// For a query that streams: the list of keys, or the note that it was given up.
    pub fn key_list(&self, view: &View, run: &Run) -> Option<Arc<Sequel>> {
        let place = place_reached(view, run)?;
        self.known.clone().filter(|list| list.is_abandoned() || list.after(&place, 0).is_some())
    }

    /// For any other: has the run follow the known sequel, if that serves its page. Returns the items to push into it.
    pub fn follow(&mut self, run: &mut Run) -> Result<Option<SequelReader>> {
        let known = self.known.as_ref().zip(run.position()).filter(|_| !run.streams());
        let Some(reader) = known.and_then(|(known, position)| known.after(position, run.demand())) else {
            return Ok(None);
        };
        self.is_following = true;
        run.follow(reader)
    }

    /// Has a run that follows none gather a sequel, where that is likely to be of use.
    pub fn gather(&self, sequels: &Sequels, view: &View, run: &mut Run) {
        // On a busy container, the groups' sequel would be untrue before its first use.
        if self.is_following || run.streams() || (self.kind == SequelKind::Groups && self.known.is_none()) {
            return;
        }
        // Most callers never read as far as memory holds, so it spills only for one that has.
        let spills = self.known.as_ref().is_some_and(|known| !known.is_abandoned());
        run.begin_sequel(spills.then(|| sequels.new_spill(view.settings().name.container.clone())));
    }

    /// Whether what the run has gathered from these candidates is worth keeping.
    pub fn is_worth_keeping(candidates: &Candidates, run: &Run) -> bool {
        !candidates.are_sorted() || candidates.scanned() > run.demand().saturating_add(LEAST_SURPLUS)
    }

    /// `sequel` is what this page has gathered, or its list of keys.
    pub fn finish(self, sequels: &Sequels, view: &View, page: &Page, sequel: Option<Arc<Sequel>>) {
        // A sequel whose remaining items have all gone would give the same empty page for ever.
        if self.is_following && page.resume.is_some() && !page.rows.is_empty() {
            return;
        }
        // Its id tells the next page whether there has been a new revision.
        let sequel = sequel.or_else(|| (self.kind == SequelKind::Groups).then(|| Arc::new(Sequel::abandoned())));
        sequels.set(self.id, sequel.filter(|_| page.resume.is_some()), view.first().now);
    }
}
