//! The engine against a map, across flushes, compactions, garbage collections and restarts.

use std::thread;

use rand::SeedableRng;
use tempfile::TempDir;

use super::*;
use crate::{model::Kind, storage::embedded::disk::compaction::Compaction};

#[test]
fn it_acts_as_a_map_and_a_view_never_changes() {
    for seed in 0..count_from_environment("LAPSEDB_ENGINE_SEEDS", 4) {
        let (mut store, mut random) = (Store::new([128, KIB][seed as usize % 2]), SmallRng::seed_from_u64(seed));
        let mut model = Contents::new();
        let mut earlier = (store.view(), model.clone());
        for _ in 0..500 {
            let most = [2, 60][random.random_range(0..2)];
            store.write(random_writes(&mut random, &mut model, most));
            let (one, other) = (random_key(&mut random), random_key(&mut random));
            assert!(store.view().get(&one).unwrap().as_deref() == model.get(&one).map(|value| &value[..]), "{seed}");
            match random.random_range(0..100) {
                0..6 => flush(&store),
                6 => erase(&store).unwrap(),
                7 => collect(&store.tree, Goal::Space).unwrap(),
                // A compaction that is given up leaves its inputs cut short.
                8..12 => _ = Compaction::of_all_runs(&store.tree).step().unwrap(),
                12..14 => store = store.after_power_cut(),
                14..16 => {
                    assert!(contents(&*earlier.0).unwrap() == earlier.1, "{seed}");
                    earlier = (store.view(), model.clone());
                }
                16..26 if one < other => {
                    let found = read(&*store.view(), one.clone()..other.clone()).unwrap();
                    assert!(found.iter().eq(model.range(one..other)), "{seed}");
                }
                26..40 => {
                    let earlier = store.view().earlier_key(&one).unwrap();
                    assert!(earlier < one || earlier.is_empty(), "{seed}");
                }
                _ => {}
            }
        }
        assert!(store.contents() == model, "{seed}");
    }
}

#[test]
fn background_threads_beside_commits_bring_no_old_value_back() {
    let (directory, clock, mut random) = (TempDir::new().unwrap(), ManualClock::default(), SmallRng::seed_from_u64(0));
    let options = Options { mib: KIB, ..Options::new(clock.clone().into(), ERASE_WITHIN) };
    let (disk, mut model) = (Disk::open_with(directory.path(), options.clone()).unwrap(), Contents::new());
    disk.set_live_bytes(100 * KIB);
    while disk.statistics().unwrap().collection_count < 30 {
        let before = model.clone();
        let writes = random_writes(&mut random, &mut model, 30);
        for Write { key, .. } in &writes {
            assert!(disk.view().get(key).unwrap().as_deref() == before.get(&key[..]).map(|value| &value[..]));
        }
        disk.commit(writes).unwrap();
        clock.advance(ERASE_WITHIN / 100);
        disk.tend().unwrap();
        thread::yield_now();
    }
    drop(disk);
    assert!(contents(&*Disk::open_with(directory.path(), options).unwrap().view()).unwrap() == model);
}

#[test]
fn a_new_key_and_its_tombstone_leave_nothing() {
    let store = Store::new(KIB);
    commit_pair(&store, 0);
    flush(&store);
    store.commit(vec![Write { is_new: true, ..set([1, 5], [0]) }]).unwrap();
    store.commit(vec![remove([1, 5])]).unwrap();
    flush(&store);
    assert_eq!(store.tree.version().sources().entry_count(), 2);
}

#[test]
fn a_key_that_is_falsely_said_to_be_new_does_not_bring_its_old_value_back() {
    let store = Store::new(KIB);
    store.commit(vec![set([1], "old"), set([200], "old")]).unwrap();
    flush(&store);
    store.commit((0..=u8::MAX).map(|key| Write { is_new: true, ..set([key], "new") }).collect()).unwrap();
    store.commit((0..=u8::MAX).map(|key| remove([key])).collect()).unwrap();
    flush(&store);
    assert!(store.contents().is_empty());
}

#[test]
fn many_keys_at_once_give_what_each_gives_alone() {
    let (store, mut random) = (Store::new(KIB), SmallRng::seed_from_u64(0));
    let key = |number: u64| [&[7][..], &number.to_be_bytes()].concat();
    for round in 0..60_u8 {
        let first = random.random_range(0..300);
        let write = |number| match random.random_range(0..8) {
            0 => remove(key(number)),
            kind => set(key(number), [vec![round; [9, 300][kind % 2]], key(number)].concat()),
        };
        store.write((first..first + 40).map(write).collect());
        if round % 7 == 0 {
            flush(&store);
        }
        let numbers: Vec<u64> = (0..[5, 200][usize::from(round % 2)]).map(|_| random.random_range(0..350)).collect();
        let (view, alone) = (store.view(), |number: &u64| store.view().get(&key(*number)).unwrap());
        assert!(view.get_numbered(&[7], &numbers).into_iter().map(Result::unwrap).eq(numbers.iter().map(alone)));
        let keys: Vec<_> = numbers.iter().map(|number| key(*number).into()).collect();
        assert!(view.get_many(&keys).into_iter().map(Result::unwrap).eq(numbers.iter().map(alone)));
    }
}

#[test]
fn a_commit_that_writes_a_key_twice_is_refused() {
    let store = Store::new(KIB);
    assert_eq!(store.commit(vec![set([1], "one"), set([2], ""), remove([1])]).unwrap_err().kind(), Kind::Internal);
    assert!(store.contents().is_empty());
}
