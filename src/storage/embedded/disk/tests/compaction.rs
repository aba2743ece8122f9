//! What lets the engine scale: bounded memory, and compactions that neither hold nor rewrite everything.

use super::*;
use crate::storage::embedded::disk::{compaction::Compaction, table::Page};

fn compact_all(disk: &Disk) {
    flush(disk);
    let mut compaction = Compaction::of_all_runs(&disk.tree);
    while compaction.step().unwrap() {
        disk.tree.close_removed_files();
    }
}

/// What the tables keep in memory outside the cache's budget.
fn footer_bytes(disk: &Disk) -> usize {
    let version = disk.tree.version();
    let footers = version.tables().map(|table| &table.footer);
    let pages = |pages: &[Page]| size_of_val(pages);
    footers
        .map(|footer| footer.first_key.len() + footer.last_key.len() + pages(&footer.index) + pages(&footer.filter))
        .sum()
}

#[test]
fn long_keys_take_little_memory() {
    const KEY_COUNT: u32 = 6000;
    // Neighbours differ only at their ends, so that no separator is short.
    let key = |number: u32| [numbered(1, number / 50), vec![7; 3000], numbered(1, number)].concat();
    let store = Store::new(1 << 20);
    for first in (0..KEY_COUNT).step_by(1000) {
        store.commit((first..first + 1000).map(|number| set(key(2 * number), number.to_be_bytes())).collect()).unwrap();
    }
    flush(&store);

    // Reopened with a cache of 512 KiB, which is far less than the indexes take.
    let Store { disk, fake, clock } = store;
    drop(disk);
    let store = Store::open(fake, clock, 4 * KIB);
    assert!(store.tree.version().tables().any(|table| table.footer.index.len() > table.footer.leaf_count + 1));
    for number in 0..KEY_COUNT {
        assert_eq!(store.view().get(&key(2 * number)).unwrap().unwrap(), number.to_be_bytes()[..]);
        assert_eq!(store.view().get(&key(2 * number + 1)).unwrap(), None);
    }
    store.tend().unwrap();
    assert!(store.tree.cache.bytes() <= 512 * KIB, "{}", store.tree.cache.bytes());
    assert!(footer_bytes(&store) < 5 * KEY_COUNT as usize, "{}", footer_bytes(&store));
}

#[test]
fn pages_that_do_not_fit_in_the_cache_are_read_again_and_pins_end_with_their_tables() {
    let store = Store::new(128);
    for first in (0..20_000).step_by(200) {
        store.write((first..first + 200).map(|number| set(numbered(1, number), [1])).collect());
    }
    flush(&store);
    let filter_bytes: usize = store.tree.version().tables().map(|table| table.footer.filter_bytes).sum();
    assert!(filter_bytes > 128 * 128);
    assert!((0..20_000).all(|number| store.view().get(&numbered(1, number)).unwrap().is_some()));
    assert!(store.tree.cache.bytes() <= 128 * 128 && !store.tree.cache.try_pin(4 * KIB));

    for first in (0..20_000).step_by(200) {
        store.write((first..first + 200).map(|number| remove(numbered(1, number))).collect());
    }
    compact_all(&store);
    assert!(store.tree.cache.try_pin(96 * 128));
}

#[test]
fn a_compaction_rewrites_only_the_tables_that_other_runs_overlap() {
    let store = Store::new(KIB);
    for first in (0..5000).step_by(100) {
        store.write((first..first + 100).map(|number| set(numbered(1, number), [1; 100])).collect());
    }
    compact_all(&store);
    let (before, table_bytes) = (store.statistics().unwrap().compaction_bytes, store.tree.version().table_bytes());
    // The new run's range spans every table, but it has keys in only two.
    store.commit(vec![set([0], [2]), remove(numbered(1, 1000)), set(numbered(1, 4000), [2]), set([2], [2])]).unwrap();
    let expected = store.contents();
    compact_all(&store);
    let written = store.statistics().unwrap().compaction_bytes - before;
    assert!(written < table_bytes / 10, "{written} of {table_bytes}");
    assert!(store.tree.version().runs.len() == 1 && store.contents() == expected);
}

#[test]
fn a_compaction_needs_little_spare_disk() {
    let store = Store::new(KIB);
    for offset in 0..2 {
        for first in (0..3000).step_by(100) {
            store.write((first..first + 100).map(|number| set(numbered(1, 2 * number + offset), [1; 100])).collect());
        }
    }
    flush(&store);
    store.tree.close_removed_files();
    let (before, statistics) = (store.fake.machine().used_bytes(), store.statistics().unwrap());
    store.fake.machine().peak_bytes = 0;
    compact_all(&store);
    let (written, table_bytes) = (
        store.statistics().unwrap().compaction_bytes - statistics.compaction_bytes,
        store.tree.version().table_bytes(),
    );
    let extra = store.fake.machine().peak_bytes - before;
    assert!(written > table_bytes / 3 && extra < table_bytes / 10, "wrote {written} of {table_bytes} in {extra}");
}

#[test]
fn keys_that_are_written_in_order_are_not_rewritten_for_the_sake_of_scattered_ones() {
    let store = Store::new(16 * KIB);
    for first in (0..2000).step_by(500) {
        let scattered = (first..first + 500).map(|number: u32| set(numbered(1, number.reverse_bits()), [1; 70]));
        store
            .commit(scattered.chain((first..first + 500).map(|number| set(numbered(2, number), [1; 140]))).collect())
            .unwrap();
        flush(&store);
    }
    let (expected, table_bytes) = (store.contents(), store.tree.version().table_bytes());
    compact_all(&store);
    let written = store.statistics().unwrap().compaction_bytes;
    assert!(written < table_bytes / 2 && store.contents() == expected, "{written} of {table_bytes}");
}

#[test]
fn a_long_scan_leaves_the_cache_to_lookups_and_survives_a_failed_read_ahead() {
    let store = Store::new(1 << 20);
    store.commit((0..20_000).map(|number| set(numbered(1, number), [1; 100])).collect()).unwrap();
    flush(&store);
    let count = || store.view().count_keys(vec![1]..vec![2]).unwrap();
    assert_eq!(count(), 20_000);
    let (cached, table_bytes) = (store.tree.cache.bytes(), store.tree.version().table_bytes());
    assert!(cached < table_bytes / 20, "{cached} of {table_bytes}");

    // The index and the first blocks are cached by now, so every read is one ahead.
    store.fake.machine().planned = Some((fake::Fault::Error, fake::Calls::Reads, 3));
    assert!(count() == 20_000 && store.fake.machine().has_struck);
}
