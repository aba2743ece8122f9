//! Finds the rare matches of a query that streams, by reading the container in the order of the disk.
//!
//! Such a query takes its items in the order of their keys, so that each comes once, and that costs a random read for
//! each. When few of them match, it is several times cheaper to read all in the order of the disk, list the keys of
//! the matches, and then take only those. The list narrows the candidates as an index would, and decides nothing.

use std::time::Duration;

use super::{candidates::KeyList, view::View};
use crate::{model::Timestamp, query::Run};

/// A read in the order of the keys costs about this many in the order of the disk.
const RANDOM_READ_COST: u64 = 4;
/// How many items a page must have looked at, for its matches to say how rare they are.
const SMALLEST_SAMPLE: usize = 1000;
/// A prescan returns nothing until it ends. It is given up if its pace says that it would take longer than this.
const LONGEST: Duration = Duration::from_secs(10);
/// Its pace is judged once it has had this share of its time.
const TRIAL_SHARE: u32 = 32;

pub struct Prescan {
    pub list: KeyList,
    pub has_seen_all: bool,
    item_count: u64,
    start: Timestamp,
    limit: Duration,
}

impl Prescan {
    /// Whether it would cost less than the rest of a page that has looked at `scanned` items.
    pub fn is_worthwhile(view: &View, run: &Run, scanned: usize) -> bool {
        let items_per_row = (scanned / (run.taken_count() + 1)) as u64;
        let rest =
            view.item_count().saturating_sub(scanned as u64).min(items_per_row.saturating_mul(run.demand() as u64));
        // A provisioned container's page must end when its budget does.
        view.settings().throughput.is_serverless()
            && scanned >= SMALLEST_SAMPLE
            && items_per_row > 2 * RANDOM_READ_COST
            && rest * RANDOM_READ_COST > view.item_count()
    }

    /// `time_left` is until the caller's deadline, half of which is kept for a page in the order of the keys.
    pub fn new(view: &View, run: &Run, now: Timestamp, time_left: Option<Duration>) -> Self {
        let (item_count, limit) = (view.item_count(), time_left.map_or(LONGEST, |left| LONGEST.min(left / 2)));
        let list = KeyList::new(view, run, item_count / RANDOM_READ_COST);
        Self { list, has_seen_all: false, item_count, start: now, limit }
    }

    pub fn check_pace(&mut self, scanned: usize, now: Timestamp) {
        let (elapsed, share_done) = (now.since(self.start), scanned as f64 / self.item_count as f64);
        if elapsed > self.limit / TRIAL_SHARE && elapsed > self.limit.mul_f64(share_done.min(1.0)) {
            self.list.abandon();
        }
    }

    pub fn is_over(&self) -> bool {
        self.has_seen_all || self.list.is_abandoned()
    }
}
