//! Garbage collection and the space budget.

use std::thread;

use parking_lot::Mutex;
use rand::SeedableRng;

use super::{
    fake::{Calls, Fault},
    *,
};
use crate::storage::embedded::disk::file_system::{FileSystem, OpenMode};

/// Makes a store of 400 KiB, in which every segment has a live value and little else.
fn sparse_store() -> Store {
    let store = Store::new(KIB);
    for number in 0..50 {
        commit_pair(&store, number);
        store.write(vec![set([3], vec![number; 8 * KIB as usize])]);
    }
    store
}

#[test]
fn space_comes_back_though_each_segment_has_a_live_value() {
    let store = sparse_store();
    let expected = store.contents();
    store.set_live_bytes(250 * KIB);
    assert!(!is_due(&store, Job::CollectGarbage), "the files are not yet twice the live data");

    let published = Mutex::new(store.view());
    store.set_live_bytes(30 * KIB);
    run_due_jobs(&store);
    assert!(store.disk_bytes() < 80 * KIB && store.fake.machine().used_bytes() > 400 * KIB);
    let renew = || {
        *published.lock() = store.view();
        Ok(())
    };
    store.reclaim(&renew).unwrap();
    assert!(store.fake.machine().used_bytes() < 80 * KIB);
    assert!(store.contents() == expected);
}

#[test]
fn tombstones_are_collected_once_scans_have_lost_enough_time_to_them() {
    let store = Store::new(1 << 16);
    store.write((0..20_000).map(|number| set(numbered(1, number), [])).collect());
    flush(&store);
    store.write((0..10_000).map(|number| remove(numbered(1, number))).collect());
    let skipped_by_scan = |_| {
        let mut left = usize::MAX;
        store.view().scan(vec![1]..vec![2], &mut left, &mut |_, _| Ok(ControlFlow::Break(()))).unwrap();
        run_due_jobs(&store);
        usize::MAX - left
    };
    assert_eq!((0..25).map(skipped_by_scan).collect::<Vec<_>>(), [[10_000; 19].as_slice(), &[0; 6]].concat());
    assert_eq!(store.statistics().unwrap().collection_count, 1);
}

#[test]
fn dropping_tombstones_does_not_put_off_the_collection_of_space() {
    let store = sparse_store();
    store.set_live_bytes(250 * KIB);
    collect(&store.tree, Goal::Tombstones).unwrap();
    store.set_live_bytes(store.disk_bytes() / 3);
    collect(&store.tree, Goal::Tombstones).unwrap();
    assert!(is_due(&store, Job::CollectGarbage));
}

#[test]
fn a_collection_needs_little_spare_disk() {
    let store = Store::new(KIB);
    for number in 0..100 {
        store.write(vec![set([1, number], [1; 8000]), set([2], [1; 8500])]);
    }
    let before = store.fake.machine().used_bytes();
    store.fake.machine().peak_bytes = 0;
    collect(&store.tree, Goal::Space).unwrap();
    let extra = store.fake.machine().peak_bytes - before;
    assert!(store.statistics().unwrap().relocation_bytes > 400 * KIB && extra < 150 * KIB, "{extra}");
}

#[test]
fn neighbouring_values_are_relocated_with_few_reads() {
    let store = Store::new(1 << 20);
    store.write((0..2000).map(|number| set(numbered(1, number), number.to_be_bytes().repeat(100))).collect());
    store.write((0..2000).step_by(2).map(|number| remove(numbered(1, number))).collect());
    let expected = store.contents();
    store.fake.machine().planned = Some((Fault::Stop, Calls::Reads, 100));
    erase(&store).unwrap();
    store.fake.machine().planned = None;
    assert!(store.statistics().unwrap().relocation_bytes == 400_000 && store.contents() == expected);
}

#[test]
fn reading_ahead_is_not_misled_by_padding_whether_or_not_it_was_written() {
    for room in [u64::MAX, 100 * KIB] {
        let store = Store::new(1 << 20);
        for first in [0, 50] {
            let mut machine = store.fake.machine();
            machine.capacity = machine.used_bytes().saturating_add(room);
            drop(machine);
            store.commit((first..first + 50).map(|number| set([1, number], [number + 1; 400])).collect()).unwrap();
            store.fake.machine().capacity = u64::MAX;
            store.tree.rotate_wal().unwrap();
        }
        let expected = store.contents();
        erase(&store).unwrap();
        assert!(store.contents() == expected);
    }
}

#[test]
fn a_collection_that_fails_is_tried_again() {
    let store = sparse_store();
    store.set_live_bytes(30 * KIB);
    store.fake.machine().planned = Some((Fault::Error, Calls::Reads, 0));
    run_due_jobs(&store);
    assert!(store.fake.machine().has_struck && store.disk_bytes() > 400 * KIB);
    assert!(!must_stall(&store), "writers must not wait for a collection that is not running");

    store.tend().unwrap();
    run_due_jobs(&store);
    assert!(store.disk_bytes() < 80 * KIB, "{}", store.disk_bytes());
}

#[test]
fn a_low_estimate_does_not_keep_collection_running_nor_keep_dead_data() {
    let store = Store::new(KIB);
    store.set_live_bytes(0);
    (0..1000).for_each(|number| store.write(vec![set(numbered(1, number), [1; 1000])]));
    let collections = store.statistics().unwrap().collection_count;
    assert!((1..25).contains(&collections), "{collections}");

    store.write((0..1000).map(|number| remove(numbered(1, number))).collect());
    assert!(store.disk_bytes() < 32 * KIB, "{}", store.disk_bytes());
}

#[test]
fn deleting_most_of_the_store_does_not_stall_writers() {
    let store = Store::new(KIB);
    store.set_live_bytes(1000 * KIB);
    (0..100).for_each(|number| store.write(vec![set([1, number], [1; 10_000])]));
    store.commit((0..100).map(|number| remove([1, number])).collect()).unwrap();
    store.set_live_bytes(0);
    assert!(is_due(&store, Job::CollectGarbage) && !must_stall(&store));
}

/// Only the commits after the high-water mark can be lost unnoticed. No removed segment may depend on them.
#[test]
fn a_segment_is_removed_only_once_its_replacement_needs_nothing_of_the_wal() {
    let store = sparse_store();
    let expected = store.contents();
    collect(&store.tree, Goal::Space).unwrap();
    assert!(store.statistics().unwrap().relocation_bytes > 0);
    store.commit(vec![remove([2, 0])]).unwrap();

    let files = store.fake.machine().files();
    let (last, _) = files.iter().rfind(|(path, _)| path.extension().is_some_and(|ending| ending == "wal")).unwrap();
    store.fake.open(last, OpenMode::Create).unwrap().sync_data().unwrap();
    assert!(store.after_power_cut().contents() == expected);
}

#[test]
fn skewed_overwrites_stay_within_the_space_budget_however_late_collection_runs() {
    const VALUE_BYTES: usize = 1000;
    const LIVE_BYTES: u64 = 200 * VALUE_BYTES as u64;
    let (store, mut random) = (Store::new(KIB), SmallRng::seed_from_u64(0));
    store.set_live_bytes(LIVE_BYTES);
    for round in 0..5000 {
        if must_stall(&store) {
            run_due_jobs(&store);
        }
        let number = if round < 200 { round } else { random.random_range(0..if round % 10 == 0 { 200 } else { 4 }) };
        store.commit(vec![set(numbered(1, number), [1; VALUE_BYTES])]).unwrap();
        flush::merge_memtables(&store.tree).unwrap();
        if is_due(&store, Job::Flush) {
            flush(&store);
        }
    }
    let (peak, statistics) = (store.fake.machine().peak_bytes, store.statistics().unwrap());
    assert!(peak <= LIVE_BYTES * 5 / 2 + 244 * KIB, "{peak}");
    assert!(statistics.relocation_bytes < statistics.wal_bytes / 4, "{statistics:?}");
}

#[test]
fn a_commit_over_the_budget_waits_for_the_collection_and_is_counted() {
    let store = sparse_store();
    (0..5).for_each(|_| store.write(vec![set([3], vec![1; 8 * KIB as usize])]));
    store.set_live_bytes(30 * KIB);
    assert!(must_stall(&store));
    thread::scope(|scope| {
        let writer = scope.spawn(|| store.commit(vec![set([4], [0])]).map(|()| store.disk_bytes()));
        // This is true once it has woken the waiting commit, which then finds that it must wait on.
        while !store.tree.progress.notify_one() {
            assert!(!writer.is_finished(), "the commit did not wait");
            thread::yield_now();
        }
        run_due_jobs(&store);
        assert!(writer.join().unwrap().unwrap() < 256 * KIB);
    });
    assert_eq!(store.statistics().unwrap().stall_count, 1);
}
