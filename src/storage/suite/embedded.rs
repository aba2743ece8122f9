//! What only the embedded backend promises.

use super::*;

#[test]
fn the_embedded_backend_refuses_a_commit_from_a_stale_read() {
    let storage = Embedded::in_memory().unwrap();
    let container = create(&storage, "c");
    let mut stale = storage.begin(Lane::Fast).unwrap();
    stale.lock(container.name(), false).unwrap();
    commit(&storage, &container, |changes| Arc::make_mut(&mut changes.shard).state.signal = 7);

    let refusal = stale.commit(vec![Changes::new(container.clone(), Effect::Durable)]).unwrap_err();
    assert!(refusal.to_string().contains("has changed since it was read"), "{refusal}");
    assert_eq!(storage.signals(&["c".into()]).unwrap(), [Some(7)]);
}

#[test]
fn a_long_walk_over_tombstones_leaves_the_fast_lane_and_a_seek_stops_short() {
    const COUNT: u64 = 40_000;
    let directory = tempfile::TempDir::new().unwrap();
    let storage = Embedded::on_disk(directory.path()).unwrap();
    let container = create(&storage, "c");
    let items: Vec<_> =
        (1..=COUNT).map(|number| item(&text("p"), &number.to_string(), number, number as i64, None)).collect();
    put(&storage, &container, &items);
    commit(&storage, &container, |changes| {
        changes.items = items[..items.len() - 1].iter().map(|item| change(Some(item), None)).collect()
    });

    let first = |lane| {
        let mut transaction = storage.begin(lane).unwrap();
        transaction.lock(container.name(), false).unwrap();
        transaction.index(&container, Index::Inherited, START, Timestamp::MAX, 1)
    };
    assert!(first(Lane::Fast).unwrap_err().is_slow_path());
    assert_eq!(revisions(&first(Lane::Slow).unwrap()), [COUNT]);

    let snapshot = storage.snapshot().unwrap();
    let seek = |from: &Position| {
        snapshot.seek(&container, Index::Inherited, *from, Timestamp::MAX).ok().filter(|to| to != from)
    };
    let hops: Vec<_> = std::iter::successors(Some(START), seek).skip(1).map(|position| position.number).collect();
    assert!(hops.len() > 1 && hops.last() == Some(&COUNT), "{hops:?}");
}

#[test]
fn a_cached_snapshot_limits_the_bodies_of_all_its_calls_together() {
    let storage = Embedded::in_memory().unwrap();
    let container = create(&storage, "c");
    let (header, _) = plain("a", 1);
    let header = Header { bytes: 40_000, ..header };
    put(&storage, &container, &[(header.clone(), Body(vec![b'x'; 40_000].into()))]);

    let snapshot = storage.cached_snapshot().unwrap();
    let read = || snapshot.bodies(&container, std::slice::from_ref(&header));
    assert!(read().unwrap()[0].is_some());
    assert!(read().unwrap_err().is_slow_path());
}
