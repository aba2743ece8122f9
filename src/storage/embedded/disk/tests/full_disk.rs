//! A full disk: deletes go on out of the reserve, and the engine resumes by itself when there is room.

use super::*;

const CAPACITY: u64 = 1000 * KIB;

/// Writes as the store would, until the engine says that the disk is full. Returns the number of keys.
fn fill(store: &Store, value_bytes: usize) -> u32 {
    store.fake.machine().capacity = CAPACITY;
    let mut count = 0;
    while !store.is_full() {
        store.set_live_bytes(u64::from(count + 10) * value_bytes as u64);
        store.write((count..count + 10).map(|number| set(scattered(number), vec![1; value_bytes])).collect());
        store.reclaim(&|| Ok(())).unwrap();
        store.tend().unwrap();
        count += 10;
    }
    assert!(u64::from(count) * value_bytes as u64 > CAPACITY / 2, "only {count} fit");
    count
}

fn scattered(number: u32) -> Vec<u8> {
    numbered(1, number.reverse_bits())
}

#[test]
fn deletes_free_space_on_a_full_disk() {
    // Short values fill tables, and long ones fill segments. Every file keeps most of its data.
    for value_bytes in [200, 300] {
        let store = Store::new(KIB);
        let count = fill(&store, value_bytes);
        store.tend().unwrap();
        assert!(store.is_full());

        for first in (0..count).step_by(10) {
            store.set_live_bytes(u64::from(count - first / 5) * value_bytes as u64);
            store.write((first..first + 10).step_by(5).map(|number| remove(scattered(number))).collect());
            store.tend().unwrap();
        }
        assert!(!store.is_full(), "{value_bytes}");
        store.write(vec![set([2], [1; 5000])]);
        assert_eq!(store.after_power_cut().contents().len() as u32, count / 5 * 4 + 1);
    }
}

#[test]
fn when_another_program_fills_the_disk_commits_use_the_reserve_and_then_wait_for_room() {
    let store = Store::new(KIB);
    store.write(vec![set([1], [1; 2000])]);
    let used = store.fake.machine().used_bytes();
    store.fake.machine().capacity = used;

    store.write(vec![remove([1]), set([2], [1; 2000])]);
    assert!(store.is_full());
    let mut written = 1;
    let refusal = loop {
        match store.commit(vec![set([3, written], [1; 2000])]) {
            Ok(()) => written += 1,
            Err(error) => break error,
        }
    };
    assert!(refusal.is_disk_full() && !store.has_failed());
    store.fake.machine().capacity = 0;
    assert!(erase(&store).unwrap_err().is_disk_full() && store.tend().is_ok() && store.is_full());
    // A start needs no room.
    let store = store.after_power_cut();
    assert!(store.is_full());

    store.fake.machine().capacity = CAPACITY;
    store.tend().unwrap();
    assert!(!store.is_full());
    store.write(vec![set([4], [1; 2000])]);
    erase(&store).unwrap();
    assert_eq!(store.after_power_cut().contents().len(), usize::from(written) + 1);
}

#[test]
fn a_flush_that_finds_the_disk_full_leaves_no_file_and_is_tried_again() {
    let store = Store::new(KIB);
    store.commit((0..100).map(|number| set([1, number], [1; 200])).collect()).unwrap();
    store.tree.folder.reserve.release();
    let used = store.fake.machine().used_bytes();
    store.fake.machine().capacity = used + 12 * KIB;
    run_due_jobs(&store);
    assert!(store.tree.version().runs.is_empty() && store.fake.machine().used_bytes() == used);

    store.fake.machine().capacity = CAPACITY;
    store.tend().unwrap();
    run_due_jobs(&store);
    assert!(store.tree.version().memtables.is_empty() && store.contents().len() == 100);
}

/// A migration or a restore commits without ever tending the engine.
#[test]
fn a_commit_that_waits_for_a_flush_has_it_tried_again_and_is_refused_if_the_disk_is_still_full() {
    let fake = Fake::new(0);
    let options = Options { has_threads: true, ..options(&fake, &ManualClock::default(), KIB) };
    let disk = Disk::open_with(Path::new(DIRECTORY), options).unwrap();
    let flushing = disk.tree.flushing.lock();
    disk.commit((0..500).map(|number| set(numbered(1, number), [1; 200])).collect()).unwrap();
    let used = fake.machine().used_bytes();
    fake.machine().capacity = used;
    drop(flushing);

    assert!(disk.commit(vec![remove([2])]).unwrap_err().is_disk_full());
    fake.machine().capacity = CAPACITY;
    disk.commit(vec![remove([2])]).unwrap();
}
