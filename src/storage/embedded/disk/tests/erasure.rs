//! Erased: dead keys and values leave every file in time.

use super::{
    fake::{Calls, Fault},
    *,
};

impl Store {
    fn has(&self, marker: &str) -> bool {
        let files = self.fake.machine().files();
        files.iter().any(|(_, bytes)| memchr::memmem::find(bytes, marker.as_bytes()).is_some())
    }

    fn wait(&self, time: Duration) {
        self.clock.advance(time);
        self.tend().unwrap();
        run_due_jobs(self);
    }

    fn unerased_age(&self) -> Duration {
        self.statistics().unwrap().unerased_age
    }
}

/// A first byte of its own keeps the marker from being shortened by the prefix that keys share.
fn marked(first: u8, marker: &str, padding: usize) -> Vec<u8> {
    [&[first], marker.as_bytes(), &vec![b'.'; padding]].concat()
}

#[test]
fn erased_wherever_the_data_was_when_it_died() {
    let moves: [fn(&Disk); 3] = [|_| {}, flush, |disk| erase(disk).unwrap()];
    for move_data in moves {
        let store = Store::new(KIB);
        // Enough lasting data that every file is dense, and tables are large enough to be reused.
        let fill = |prefix| {
            store.write((0..200).map(|number| set(numbered(prefix, number), vec![1; 100 + number as usize])).collect())
        };
        fill(1);
        store
            .commit(vec![
                set(marked(2, "deleted-key", 0), marked(0, "deleted-short", 0)),
                set([3], marked(0, "deleted-long", 300)),
                set([4], marked(0, "replaced-short", 0)),
                set([5], marked(0, "replaced-long", 300)),
                set(marked(6, "lasting-key", 0), marked(0, "lasting-long", 3000)),
            ])
            .unwrap();
        fill(7);
        move_data(&store);
        let deaths = vec![remove(marked(2, "deleted-key", 0)), remove([3]), set([4], "other"), set([5], [1; 300])];
        store.write(deaths);
        let expected = store.contents();

        let dead = ["deleted-key", "deleted-short", "deleted-long", "replaced-short", "replaced-long"];
        store.wait(ERASE_WITHIN / 4);
        assert!(dead.iter().all(|marker| store.has(marker)) && store.unerased_age() == ERASE_WITHIN / 4);
        store.wait(ERASE_WITHIN / 4);
        assert_eq!(dead.iter().find(|marker| store.has(marker)), None);
        assert!(store.has("lasting-key") && store.has("lasting-long") && store.unerased_age().is_zero());

        let store = store.after_power_cut();
        assert!(!dead.iter().any(|marker| store.has(marker)) && store.contents() == expected);
    }
}

#[test]
fn erased_though_every_long_value_beside_it_lives() {
    let store = Store::new(KIB);
    store.write(vec![set([1], "secret"), set([2], [1; 20_000])]);
    store.write(vec![remove([1])]);
    store.wait(ERASE_WITHIN / 2);
    assert!(!store.has("secret"));
}

#[test]
fn erased_even_as_a_tombstone_in_a_table_that_nothing_overlaps() {
    let store = Store::new(KIB);
    store.commit(vec![set([0], [0])]).unwrap();
    flush(&store);
    let lasting = (0..40).map(|number| set(numbered(2, number), [1; 100]));
    store.write(lasting.chain([remove(marked(1, "secret", 0))]).collect());
    store.wait(ERASE_WITHIN / 2);
    assert!(!store.has("secret"));
}

#[test]
fn erased_on_time_across_restarts() {
    let mut store = Store::new(KIB);
    // A long idle time before the commits does not count against them.
    store.wait(10 * ERASE_WITHIN);
    store.write(vec![set([1], "secret")]);
    store.write(vec![remove([1])]);
    for tenths in 1..5 {
        store.wait(ERASE_WITHIN / 10);
        store = store.after_power_cut();
        assert!(store.has("secret") && store.unerased_age() == ERASE_WITHIN / 10 * tenths);
    }
    store.wait(ERASE_WITHIN / 10);
    assert!(!store.has("secret"));
}

#[test]
fn erased_on_time_though_the_wall_clock_steps_back() {
    for restarts in [false, true] {
        let mut store = Store::new(KIB);
        store.write(vec![set([1], "secret")]);
        store.write(vec![remove([1])]);
        store.clock.set_wall(store.clock.now() - 1000 * ERASE_WITHIN);
        if restarts {
            store = store.after_power_cut();
        }
        store.wait(ERASE_WITHIN / 2);
        assert!(!store.has("secret"));
    }
}

#[test]
fn an_erasure_that_fails_is_not_counted_and_is_tried_again() {
    let store = Store::new(KIB);
    store.write(vec![set([1], "secret"), set([2], [1; 300])]);
    store.write(vec![remove([1])]);
    for call in 0.. {
        store.fake.machine().planned = Some((Fault::Error, Calls::Reads, call));
        if erase(&store).is_ok() {
            assert!(call > 1 && !store.has("secret"));
            break;
        }
        store.clock.advance(ERASE_WITHIN);
        store.tend().unwrap();
        assert!(store.has("secret") && store.unerased_age() >= ERASE_WITHIN && is_due(&store, Job::CollectGarbage));
    }
}

#[test]
fn an_erasure_rewrites_only_what_holds_dead_data_and_an_idle_store_writes_nothing() {
    let store = Store::new(KIB);
    for first in (0..2000).step_by(20) {
        store.write(
            (first..first + 20).map(|number| set(numbered(1, number), vec![1; 200 + number as usize % 100])).collect(),
        );
    }
    erase(&store).unwrap();
    erase(&store).unwrap();
    let written = || store.statistics().map(|all| all.compaction_bytes + all.relocation_bytes).unwrap();
    let before = written();
    store.write(vec![remove(numbered(1, 1099))]);
    store.wait(ERASE_WITHIN / 2);
    assert!((1..store.disk_bytes() / 8).contains(&(written() - before)), "{}", written() - before);

    let files = store.fake.machine().files();
    (0..3).for_each(|_| store.wait(ERASE_WITHIN));
    assert!(store.fake.machine().files() == files);
}

#[test]
fn frequent_erasures_do_not_pile_up_files() {
    let store = Store::new(KIB);
    for number in 0..100 {
        store.write(vec![set([1, number], [1; 300])]);
        store.wait(ERASE_WITHIN / 2);
    }
    assert!(store.tree.version().files().count() < 30);
}

#[test]
fn a_view_keeps_reading_what_has_been_erased_from_the_directory() {
    let store = Store::new(KIB);
    store.write(vec![set([1], marked(0, "secret", 300))]);
    let view = store.view();
    store.write(vec![remove([1])]);
    store.wait(ERASE_WITHIN / 2);
    assert!(!store.has("secret") && view.get(&[1]).unwrap().unwrap() == marked(0, "secret", 300));
}
