//! Finds the rare matches of a query that streams, by reading the container in the order of the disk.
//!
//! Such a query takes its items in the order of their keys, so that each comes once, and that costs a random read for
//! each. When few of them match, it is several times cheaper to read all in the order of the disk, list the keys of
//! the matches, and then take only those. The list narrows the candidates as an index would, and decides nothing.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    candidates::{Candidates, KeyList},
    scan::{Batch, Feeder, Judge, Retrieved},
    view::View,
};
use crate::{
    clock::Clock,
    model::{RequestUnits, Result},
    parallel,
    query::{Plan, Run, Sequel, Stored},
};

/// A read in the order of the keys costs about this many in the order of the disk.
const RANDOM_READ_COST: u64 = 4;
/// How many items a page must have looked at, for its matches to say how rare they are.
const SMALLEST_SAMPLE: usize = 1000;
/// A prescan returns nothing until it ends. It is given up if its pace says that it would take longer than this.
const LONGEST: Duration = Duration::from_secs(10);
/// Its pace is judged once it has had this share of its time.
const TRIAL_SHARE: u32 = 32;
/// After this many batches it lets go of the helper threads, which other work may be wanting.
const BATCHES_PER_ROUND: usize = 32;
/// So many bodies of a usual size stay in the CPU's cache until they have been judged.
const BODIES_PER_READ: usize = 256;

/// Each thread takes the next batch, and then reads and judges that by itself.
struct Prescan<'a> {
    feeder: Mutex<&'a mut Feeder>,
    run: &'a Run,
    caller: &'a Weak<()>,
    found: Mutex<Found>,
    is_over: AtomicBool,
    /// Whether it is too slow, after this many items.
    is_late: &'a (dyn Fn(usize) -> bool + Sync),
}

struct Found {
    list: KeyList,
    /// For each shard, what it costs to have read the items that were ruled out.
    costs: Vec<RequestUnits>,
    retrieved: Retrieved,
}

/// Whether it would cost less than the rest of a page that has looked at `scanned` items.
pub fn is_worthwhile(view: &View, run: &Run, scanned: usize) -> bool {
    let items_per_row = (scanned / (run.taken_count() + 1)) as u64;
    let rest = view.item_count().saturating_sub(scanned as u64).min(items_per_row.saturating_mul(run.demand() as u64));
    // A provisioned container's page must end when its budget does.
    view.settings().throughput.is_serverless()
        && scanned >= SMALLEST_SAMPLE
        && items_per_row > 2 * RANDOM_READ_COST
        && rest * RANDOM_READ_COST > view.item_count()
}

/// Lists the matches, or gives up. Unless it gives up, the judge pays for the items that it has ruled out; the others
/// are paid for when the run takes them. It leaves the feeder with other candidates.
///
/// `time_left` is until the caller's deadline, half of which is kept for a page in the order of the keys.
pub fn list_matches(
    feeder: &mut Feeder,
    judge: &mut Judge,
    plan: &Plan,
    clock: &Clock,
    time_left: Option<Duration>,
) -> Result<Arc<Sequel>> {
    let (view, start) = (&feeder.view, clock.read().monotonic);
    let (item_count, limit) = (view.item_count(), time_left.map_or(LONGEST, |left| LONGEST.min(left / 2)));
    let is_late = |scanned: usize| {
        let (elapsed, share_done) = (clock.read().monotonic.saturating_sub(start), scanned as f64 / item_count as f64);
        elapsed > limit / TRIAL_SHARE && elapsed > limit.mul_f64(share_done.min(1.0))
    };
    let list = KeyList::new(view, &judge.run, item_count / RANDOM_READ_COST);
    let found = Found { list, costs: vec![RequestUnits(0.0); view.parts.len()], retrieved: judge.retrieved };
    feeder.change_to(Candidates::in_disk_order(view, plan));
    let prescan = Prescan {
        feeder: Mutex::new(feeder),
        run: &judge.run,
        caller: &judge.caller,
        found: Mutex::new(found),
        is_over: AtomicBool::new(false),
        is_late: &is_late,
    };
    while !prescan.is_over.load(Relaxed) {
        let take = |batches: &[()]| batches.iter().map(|()| prescan.take_batch()).collect();
        parallel::map_parts(&[(); BATCHES_PER_ROUND], 1, take).into_iter().collect::<Result<()>>()?;
    }

    let Found { mut list, costs, retrieved } = prescan.found.into_inner();
    // A budget that an admin has set meanwhile would be left deep in debt.
    if feeder.view.parts.iter().any(|part| part.local.is_provisioned()) {
        list.abandon();
    }
    if !list.is_abandoned() {
        for (part, cost) in feeder.view.parts.iter().zip(costs) {
            part.spend(cost)?;
            judge.charge += cost;
        }
        judge.retrieved = retrieved;
    }
    Ok(list.finish())
}

impl Prescan<'_> {
    fn take_batch(&self) -> Result<()> {
        if self.is_over.load(Relaxed) {
            return Ok(());
        }
        let batch = self.feeder.lock().next();
        let goes_on = batch.and_then(|batch| batch.map_or(Ok(false), |batch| self.sift(&batch)));
        self.is_over.fetch_or(!matches!(goes_on, Ok(true)), Relaxed);
        goes_on.map(drop)
    }

    /// False if the prescan is given up.
    fn sift(&self, batch @ Batch { part, part_index, headers, ranks, .. }: &Batch) -> Result<bool> {
        let mut verdicts = Vec::with_capacity(headers.len());
        for headers in headers.chunks(BODIES_PER_READ) {
            let bodies = batch.bodies(verdicts.len()..verdicts.len() + headers.len())?;
            for (header, body) in headers.iter().zip(bodies) {
                // An item that is damaged, or on which the query fails, is left to the run, which reports it in its
                // place. After a failure no more are tried, since each might take as long to fail.
                let has_rows = |body| self.run.has_rows_of(Stored::Parts(&part.shard.settings, header, &body));
                let Some(is_match) = body.map_or(Some(true), has_rows).filter(|_| self.caller.strong_count() > 0)
                else {
                    self.found.lock().list.abandon();
                    return Ok(false);
                };
                verdicts.push(is_match);
            }
        }

        let Found { list, costs, retrieved } = &mut *self.found.lock();
        for ((header, rank), is_match) in headers.iter().zip(ranks).zip(verdicts) {
            match is_match {
                _ if list.has_passed(*part_index, rank) => {}
                true => list.push(*part_index, rank, &header.key),
                false => {
                    costs[*part_index] += RequestUnits::read(header.bytes);
                    retrieved.add(header);
                }
            }
        }
        if (self.is_late)(batch.scanned) {
            list.abandon();
        }
        Ok(!list.is_abandoned())
    }
}
