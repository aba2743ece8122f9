//! The real engine on a file system that fails and loses power, held against a map.
//!
//! A seed is the life of one store, from its creation through several power cuts. In each round the engine
//! starts and works until a fault strikes at a random call. Then the process is killed, and the power may be
//! cut too. `LAPSEDB_POWER_CUTS` sets the number of cuts, and `LAPSEDB_POWER_CUT_SEED` the first seed.

use std::collections::BTreeSet;

use rand::SeedableRng;

use super::{
    fake::{Calls, Fault},
    *,
};
use crate::{
    model::Kind,
    storage::embedded::disk::{compaction::Compaction, directory::read_high_water},
};

const CUTS_PER_SEED: u64 = 10;
/// So small that a few commits fill a segment or a table.
const MIB: u64 = 128;

type Verdict = std::result::Result<(), String>;

struct Life {
    fake: Fake,
    clock: ManualClock,
    random: SmallRng,
    has_threads: bool,
    /// What the engine has acknowledged or shown.
    durable: Contents,
    /// The same with a commit whose outcome is unknown.
    uncertain: Option<Contents>,
    high_water: u64,
}

impl Life {
    fn new(seed: u64, has_threads: bool) -> Self {
        let (fake, clock, random) = (Fake::new(seed), ManualClock::default(), SmallRng::seed_from_u64(!seed));
        Self { fake, clock, random, has_threads, durable: Contents::new(), uncertain: None, high_water: 0 }
    }

    fn run(&mut self) -> Verdict {
        let mut cuts = 0;
        while cuts < CUTS_PER_SEED {
            if let Some(disk) = self.start()? {
                self.work(&disk)?;
                self.fake.machine().stop();
            }
            if self.random.random() {
                self.fake.machine().cut_power();
                cuts += 1;
            } else {
                self.fake.machine().restart();
            }
        }
        while self.start()?.is_none() {
            self.fake.machine().restart();
        }
        Ok(())
    }

    fn plan_fault(&mut self, most_syncs: u32) {
        // With threads, a commit would stall for a flush that waits for the test to tend the engine.
        let no_space = if self.has_threads { Fault::Error } else { Fault::NoSpace(self.random.random_range(1..5)) };
        let fault = [Fault::Stop, Fault::Stop, Fault::Error, no_space][self.random.random_range(0..4)];
        let (calls, most) =
            if self.random.random() { (Calls::Syncs, most_syncs) } else { (Calls::All, 4 * most_syncs) };
        self.fake.machine().planned = Some((fault, calls, self.random.random_range(0..most)));
    }

    /// Opens the store and checks it. Returns `None` if a fault struck during the start.
    fn start(&mut self) -> std::result::Result<Option<Disk>, String> {
        let is_new = self.fake.machine().files().iter().all(|(path, _)| !path.ends_with("format"));
        if self.random.random_bool(if is_new { 0.7 } else { 0.2 }) {
            self.plan_fault(if is_new { 10 } else { 5 });
        }
        self.fake.machine().phase = if is_new { "creation" } else { "start" };
        let options = Options { has_threads: self.has_threads, ..options(&self.fake, &self.clock, MIB) };
        let opened = Disk::open_with(Path::new(DIRECTORY), options);
        let has_struck = {
            let mut machine = self.fake.machine();
            (machine.planned, machine.phase) = (None, "work");
            machine.has_struck
        };
        let disk = match opened {
            Err(error) if error.kind() == Kind::DataLoss || !has_struck => return Err(format!("no start: {error}")),
            Ok(disk) if !has_struck => disk,
            _ => return Ok(None),
        };

        let found = contents(&*disk.view()).map_err(|error| format!("a read fails: {error}"))?;
        if found != self.durable && Some(&found) != self.uncertain.as_ref() {
            return Err("the store holds neither what was acknowledged nor that with the commit in flight".into());
        }
        if read_high_water(&self.fake, Path::new(DIRECTORY)).unwrap() < self.high_water {
            return Err("the high-water mark went back".into());
        }
        (self.durable, self.uncertain) = (found, None);
        Ok(Some(disk))
    }

    fn work(&mut self, disk: &Disk) -> Verdict {
        let (most_steps, most_syncs) = [(3, 3), (10, 10), (60, 40), (60, 400)][self.random.random_range(0..4)];
        self.plan_fault(most_syncs);
        let mut compaction = None;
        for _ in 0..self.random.random_range(0..most_steps) {
            match self.random.random_range(0..20) {
                _ if disk.has_failed() => break,
                0 => self.tend(disk),
                1..9 if self.has_threads => {
                    disk.set_live_bytes(self.random.random_range(0..20_000));
                    self.clock.advance(ERASE_WITHIN / 4);
                    self.tend(disk);
                }
                1 | 2 => drop(flush::flush(&disk.tree)),
                3 => drop(flush::merge_memtables(&disk.tree)),
                // Commits and flushes come between the steps of a compaction.
                4..7 => {
                    compaction = compaction.or_else(|| Compaction::due(&disk.tree));
                    compaction.take_if(|compaction| !compaction.step().unwrap_or(false));
                }
                7 => {
                    compaction = None;
                    drop(if self.random.random() { erase(disk) } else { collect(&disk.tree, Goal::Space) });
                }
                _ if !self.has_threads && must_stall(disk) => drop(flush::flush(&disk.tree)),
                _ => {
                    if !self.commit(disk)? && self.random.random() {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    fn tend(&mut self, disk: &Disk) {
        let end = disk.tree.version().wal_end();
        if disk.tend().is_ok() && !self.fake.machine().has_struck {
            self.high_water = end;
        }
    }

    /// Returns whether the commit was acknowledged.
    fn commit(&mut self, disk: &Disk) -> std::result::Result<bool, String> {
        let mut after = self.durable.clone();
        let (writes, end, mut shown) =
            (random_writes(&mut self.random, &mut after, 4), disk.tree.version().wal_end(), None);
        let outcome = match self.random.random_bool(0.2) {
            true => disk.commit_overlapping(writes, &mut |view| shown = Some((view, disk.tree.version().wal_end()))),
            false => disk.commit(writes),
        };
        if let Some((view, visible_end)) = shown {
            if visible_end != end || (outcome.is_err() && !disk.has_failed()) {
                return Err("a commit was visible before its sync, or writing went on after it failed".into());
            } else if outcome.is_ok() && contents(&*view).is_ok_and(|found| found != after) {
                return Err("the view during a commit is not the one that it leaves".into());
            }
        }
        match &outcome {
            Ok(()) => self.durable = after,
            Err(error) if !self.fake.machine().has_struck => return Err(format!("a commit fails: {error}")),
            Err(error) if error.kind() == Kind::Uncertain => self.uncertain = Some(after),
            Err(_) => {}
        }
        Ok(outcome.is_ok())
    }
}

fn run_seeds(cuts: u64, has_threads: bool) {
    let first = count_from_environment("LAPSEDB_POWER_CUT_SEED", 0);
    for seed in first..first + cuts.div_ceil(CUTS_PER_SEED) {
        Life::new(seed, has_threads).run().unwrap_or_else(|failure| panic!("seed {seed}: {failure}"));
    }
}

#[test]
fn durable_through_power_cuts_kills_and_failed_calls() {
    run_seeds(count_from_environment("LAPSEDB_POWER_CUTS", 1000), false);
}

/// Here the seed does not decide the order in which the threads run.
#[test]
fn durable_through_power_cuts_with_the_background_threads() {
    run_seeds(count_from_environment("LAPSEDB_POWER_CUTS", 1000) / 5, true);
}

/// Finds every sync that the engine makes, and runs the test above with each one turned off.
#[test]
fn the_power_cuts_notice_the_loss_of_any_one_sync() {
    let mut syncs = BTreeSet::new();
    for seed in 0..60 {
        let mut life = Life::new(seed, false);
        life.run().unwrap();
        syncs.append(&mut life.fake.machine().syncs_seen);
    }
    // Recovery also runs on a new store, where it has nothing to sync. The same lines are tested as "start".
    syncs.retain(|sync| !(sync.starts_with("creation") && sync.ends_with("truncate wal")));
    assert!(syncs.len() >= 20, "{syncs:#?}");
    syncs.retain(|sync| {
        let failure = (0..1000).find_map(|seed| {
            let mut life = Life::new(seed, false);
            life.fake.machine().ignored_sync = Some(sync.clone());
            Some((seed, life.run().err()?))
        });
        println!("{sync}: {failure:?}");
        failure.is_none()
    });
    assert!(syncs.is_empty(), "nothing fails without these: {syncs:#?}");
}
