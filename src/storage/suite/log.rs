//! Checks of the log of expirations, and of leases.

use super::*;

pub fn an_expiration_moves_its_item_into_the_log(storage: &dyn Storage) {
    let container = create(storage, "c");
    let [mut first, second, again] = [plain("a", 1), plain("b", 2), plain("a", 3)];
    // Too large, even compressed, to be stored beside its key.
    first.1 = Body(StdRng::seed_from_u64(1).random_iter().take(1 << 16).collect());
    first.0.bytes = 1 << 16;
    put(storage, &container, &[first.clone(), second.clone()]);
    let events = vec![event(1, &second, false), event(2, &first, true)];
    commit(storage, &container, |changes| {
        (changes.expirations, changes.items) = (events.clone(), vec![change(None, Some(&again))]);
    });
    assert_eq!(contents(storage, &container), [again]);

    let snapshot = storage.snapshot().unwrap();
    assert_eq!(revisions(&snapshot.index(&container, Index::Inherited, START, Timestamp::MAX, ALL).unwrap()), [3]);
    assert_eq!(snapshot.events(&container, 0, ALL).unwrap(), events);
    assert_eq!(snapshot.events(&container, 0, 1).unwrap(), events[..1]);
    assert_eq!(snapshot.events(&container, 1, ALL).unwrap(), events[1..]);
    assert_eq!(snapshot.event_bodies(&container, &events).unwrap(), [Body::default(), first.1].map(Some));
}

pub fn restored_events_are_kept_until_removed(storage: &dyn Storage) {
    let container = create(storage, "c");
    let items = [plain("a", 1), plain("a", 2), plain("b", 3)];
    let events = [event(3, &items[0], true), event(256, &items[1], true), event(257, &items[2], false)];
    let bodies = [items[0].1.clone(), items[1].1.clone(), Body::default()];
    commit(storage, &container, |changes| {
        changes.restored_events = events.clone().into_iter().zip(bodies.clone()).collect()
    });
    assert_eq!(storage.snapshot().unwrap().event_bodies(&container, &events).unwrap(), bodies.map(Some));

    commit(storage, &container, |changes| changes.removed_events = vec![events[1].clone()]);
    let (snapshot, [first, _, last]) = (storage.snapshot().unwrap(), events);
    assert_eq!(snapshot.events(&container, 0, ALL).unwrap(), [first.clone(), last.clone()]);
    assert_eq!(snapshot.events_at(&container, &[257, 256, 4, 3]).unwrap(), [last, first]);
    assert_eq!(contents(storage, &container), []);
}

pub fn leases_are_found_by_sequence_and_by_return(storage: &dyn Storage) {
    let container = create(storage, "c");
    let lease = |sequence, attempt, millis| Lease {
        reason: (attempt == 2).then(|| "a\0b".into()),
        ..Lease::new(sequence, attempt, Timestamp(millis))
    };
    let [one, two, three, renewed] = [lease(1, 1, 30), lease(2, 1, -10), lease(3, 0, 30), lease(2, 2, 40)];
    commit(storage, &container, |changes| {
        changes.leases =
            vec![grant(7, one.clone()), grant(7, two.clone()), grant(7, three.clone()), grant(8, one.clone())]
    });
    let snapshot = storage.snapshot().unwrap();
    assert_eq!(snapshot.leases(&container, 7, 0, ALL).unwrap(), [one.clone(), two.clone(), three.clone()]);
    assert_eq!(snapshot.leases(&container, 7, 2, 1).unwrap(), vec![two.clone()]);
    assert_eq!(snapshot.leases(&container, 7, u64::MAX, 1).unwrap(), []);
    assert_eq!(snapshot.first_leases(&container, &[(8, 0), (9, 0), (7, 2)]).unwrap(), [Some(1), None, Some(2)]);
    assert_eq!(snapshot.leases_at(&container, 7, &[3, 9, 1]).unwrap(), [three.clone(), one.clone()]);
    assert_eq!(snapshot.returning(&container, 7, START, Timestamp(30), 2).unwrap(), [two.clone(), one.clone()]);
    assert_eq!(snapshot.returning(&container, 7, START, Timestamp(29), ALL).unwrap(), vec![two.clone()]);
    assert_eq!(snapshot.returning(&container, 7, three.position(), Timestamp(30), ALL).unwrap(), vec![three.clone()]);

    commit(storage, &container, |changes| {
        changes.leases = vec![
            LeaseChange { subscription: 7, old: Some(one.clone()), new: None },
            LeaseChange { subscription: 7, old: Some(two.clone()), new: Some(renewed.clone()) },
        ];
    });
    let snapshot = storage.snapshot().unwrap();
    assert_eq!(
        snapshot.returning(&container, 7, START, Timestamp::MAX, ALL).unwrap(),
        [three.clone(), renewed.clone()]
    );
    assert_eq!(snapshot.leases(&container, 8, 0, ALL).unwrap(), [one]);
}

pub fn a_touch_keeps_its_body_through_to_the_log(storage: &dyn Storage) {
    let (container, stored) = (create(storage, "c"), plain("a", 1));
    put(storage, &container, std::slice::from_ref(&stored));
    let new = Header { revision: 2, update_time: Timestamp(5), countdown_start: Timestamp(9), ..stored.0.clone() };
    commit(storage, &container, |changes| {
        changes.items = vec![ItemChange { old: Some(stored.0), new: Some(new), body: None }]
    });

    let [touched] = &contents(storage, &container)[..] else { panic!("one item was stored") };
    assert_eq!((touched.0.revision, touched.0.countdown_start, &touched.1), (2, Timestamp(9), &stored.1));
    let from = Position { time: Timestamp(9), number: 0 };
    let snapshot = storage.snapshot().unwrap();
    assert_eq!(
        snapshot.seek(&container, Index::Inherited, START, Timestamp(99)).unwrap(),
        Position { number: 2, ..from }
    );
    assert_eq!(snapshot.seek(&container, Index::Inherited, START, Timestamp(8)).unwrap(), from);

    commit(storage, &container, |changes| changes.expirations = vec![event(1, touched, true)]);
    let snapshot = storage.snapshot().unwrap();
    assert_eq!(
        snapshot.event_bodies(&container, &snapshot.events(&container, 0, ALL).unwrap()).unwrap(),
        [Some(stored.1)]
    );
}
