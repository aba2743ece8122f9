//! The engine's tests, and what they share.

mod compaction;
pub mod crashing;
mod damage;
mod erasure;
mod fake;
mod full_disk;
mod garbage;
mod model;
mod power_cuts;

use std::{
    collections::BTreeMap,
    ops::{ControlFlow, Deref, Range},
    path::Path,
    sync::Arc,
    time::Duration,
};

use rand::{RngExt, rngs::SmallRng};

use self::fake::Fake;
use super::{
    Disk, Options, background, flush,
    garbage::{Goal, collect},
    state::Job,
};
use crate::{
    clock::ManualClock,
    model::Result,
    storage::embedded::engine::{Engine, View, Write},
};

type Contents = BTreeMap<Vec<u8>, Vec<u8>>;

const DIRECTORY: &str = "/data";
const ERASE_WITHIN: Duration = Duration::from_secs(100);
/// With this as its unit of size, the engine makes tables of 8 KiB and segments of 16 KiB.
const KIB: u64 = 1024;

fn options(fake: &Fake, clock: &ManualClock, mib: u64) -> Options {
    let file_system = Arc::new(fake.clone());
    Options { file_system, mib, has_threads: false, ..Options::new(clock.clone().into(), ERASE_WITHIN) }
}

/// A small engine on the fake file system, whose background jobs run only when the test says so.
struct Store {
    disk: Disk,
    fake: Fake,
    clock: ManualClock,
}

impl Deref for Store {
    type Target = Disk;

    fn deref(&self) -> &Disk {
        &self.disk
    }
}

impl Store {
    fn new(mib: u64) -> Self {
        Self::open(Fake::new(0), ManualClock::default(), mib)
    }

    fn open(fake: Fake, clock: ManualClock, mib: u64) -> Self {
        Self { disk: Disk::open_with(Path::new(DIRECTORY), options(&fake, &clock, mib)).unwrap(), fake, clock }
    }

    fn after_power_cut(self) -> Self {
        let (mib, Self { disk, fake, clock }) = (self.tree.folder.mib, self);
        fake.machine().stop();
        drop(disk);
        fake.machine().cut_power();
        Self::open(fake, clock, mib)
    }

    /// Commits, and then does the background work that has become due.
    fn write(&self, writes: Vec<Write>) {
        self.commit(writes).unwrap();
        run_due_jobs(self);
    }

    fn contents(&self) -> Contents {
        contents(&*self.view()).unwrap()
    }
}

fn is_due(disk: &Disk, job: Job) -> bool {
    let state = disk.tree.state.lock();
    disk.tree.folder.check().is_ok() && state.is_due(job, disk.tree.usage(&state))
}

fn must_stall(disk: &Disk) -> bool {
    let state = disk.tree.state.lock();
    state.must_stall(disk.tree.usage(&state))
}

fn run_due_jobs(disk: &Disk) {
    for _ in 0..1000 {
        let Some(job) = Job::ALL.into_iter().find(|job| is_due(disk, *job)) else { return };
        background::run(job, &disk.tree, &disk.clock);
    }
    panic!("background work never ends");
}

fn flush(disk: &Disk) {
    flush::flush(&disk.tree).unwrap();
}

/// Relocates every value.
fn erase(disk: &Disk) -> Result<()> {
    collect(&disk.tree, Goal::Erase { now: disk.clock.now() })
}

fn set(key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> Write {
    Write { key: key.into().into(), value: Some(value.into().into()), is_new: false }
}

fn remove(key: impl Into<Vec<u8>>) -> Write {
    Write { key: key.into().into(), value: None, is_new: false }
}

fn numbered(prefix: u8, number: u32) -> Vec<u8> {
    [&[prefix][..], &number.to_be_bytes()].concat()
}

/// Commits one value that stays in its entry and one that stays in the WAL.
fn commit_pair(disk: &Disk, number: u8) {
    disk.commit(vec![set([1, number], [number; 20]), set([2, number], [number; 400])]).unwrap();
}

/// Reads every key of a range, by both scans and by lookup.
fn read(view: &dyn View, range: Range<Vec<u8>>) -> Result<Contents> {
    let (mut contents, mut keys) = (Contents::new(), Vec::new());
    view.scan(range.clone(), &mut { usize::MAX }, &mut |key, value| {
        assert!(view.get(key)?.as_deref() == Some(value));
        assert!(view.get_cached(key).is_none_or(|found| found == value));
        contents.insert(key.to_vec(), value.to_vec());
        Ok(ControlFlow::Continue(()))
    })?;
    view.scan_keys(range, &mut |key| {
        keys.push(key.to_vec());
        ControlFlow::Continue(())
    })?;
    assert!(contents.keys().eq(&keys));
    Ok(contents)
}

fn contents(view: &dyn View) -> Result<Contents> {
    read(view, vec![]..vec![u8::MAX])
}

/// Some keys are prefixes of others, and some share more bytes than an entry can state.
fn random_key(random: &mut SmallRng) -> Vec<u8> {
    let mut key = vec![7; [0, 0, 9, 300][random.random_range(0..4)]];
    key.extend((0..random.random_range(1..4)).map(|_| random.random_range(0..4u8)));
    key
}

/// Makes up to `most` writes, and applies them to the model.
fn random_writes(random: &mut SmallRng, model: &mut Contents, most: usize) -> Vec<Write> {
    let mut writes = BTreeMap::new();
    for _ in 0..random.random_range(1..=most) {
        let length = [0, 30, 255, 256, 900][random.random_range(0..5)];
        let value = random.random_bool(0.6).then(|| vec![random.random_range(1..=u8::MAX); length]);
        writes.insert(random_key(random), value);
    }
    let apply = |(key, value): (Vec<u8>, Option<Vec<u8>>)| {
        let old = match &value {
            Some(value) => model.insert(key.clone(), value.clone()),
            None => model.remove(&key),
        };
        Write { is_new: old.is_none() && random.random_bool(0.8), key: key.into(), value: value.map(Into::into) }
    };
    writes.into_iter().map(apply).rev().collect()
}

fn count_from_environment(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |count| count.parse().unwrap())
}
