//! Checks of shards' own records, of snapshots and of transactions.

use super::*;

pub fn records_come_back_whole_and_in_byte_order(storage: &dyn Storage) {
    let [accent, lower, quoted, upper] = ["é", "a", "a'\" b", "Z"].map(|called| create(storage, called));
    let snapshot = storage.snapshot().unwrap();
    assert_eq!(snapshot.first_shards(None, ALL).unwrap(), [upper.clone(), lower.clone(), quoted.clone(), accent]);
    assert_eq!(snapshot.first_shards(Some(&name("Zz")), 2).unwrap(), [lower.clone(), quoted]);
    assert_eq!(snapshot.shard(&"A".into()).unwrap(), None);
    assert!(matches!(storage.begin(Lane::Fast).unwrap().lock(&"A".into(), false).unwrap(), Lock::Absent));

    let mut hinted = lower.clone();
    Arc::make_mut(&mut hinted).state.signal = u64::MAX;
    commit(storage, &lower, |changes| (changes.shard, changes.effect) = (hinted.clone(), Effect::Hint));
    assert!(
        matches!(storage.begin(Lane::Fast).unwrap().lock(lower.name(), true).unwrap(), Lock::Held(held) if held == hinted)
    );
    assert_eq!(
        storage.signals(&["a", "A", "Z"].map(ShardName::from)).unwrap(),
        [Some(u64::MAX), None, Some(upper.state.signal)]
    );
    storage.tend().unwrap();
    storage.disk_bytes().unwrap();
}

pub fn a_transaction_that_is_dropped_changes_nothing(storage: &dyn Storage) {
    assert!(matches!(storage.begin(Lane::Fast).unwrap().lock(&"c".into(), true).unwrap(), Lock::Absent));
    let mut transaction = storage.begin(Lane::Fast).unwrap();
    transaction.lock(&"d".into(), true).unwrap();
    transaction.commit(Vec::new()).unwrap();
    assert_eq!(storage.snapshot().unwrap().first_shards(None, ALL).unwrap(), []);
}

pub fn a_snapshot_does_not_change(storage: &dyn Storage) {
    let (container, old, new) = (create(storage, "c"), plain("a", 1), plain("a", 2));
    put(storage, &container, std::slice::from_ref(&old));
    let snapshot = storage.snapshot().unwrap();
    let container = snapshot.shard(container.name()).unwrap().unwrap();

    commit(storage, &container, |changes| changes.items = vec![change(Some(&old), Some(&new))]);
    commit(storage, &container, |changes| changes.effect = Effect::Delete);
    storage.reclaim().unwrap();
    assert_eq!(snapshot.shard(container.name()).unwrap().as_ref(), Some(&container));
    let headers = snapshot.scan(&container, &[], None, ALL).unwrap();
    assert_eq!((snapshot.bodies(&container, &headers).unwrap(), headers), (vec![Some(old.1)], vec![old.0]));
}

pub fn shards_are_found_by_container(storage: &dyn Storage) {
    let shards =
        |(called, count)| (0..count).map(move |number| create_shard(storage, name(called).shard(number), count));
    let all: Vec<_> = [("a", 11), ("a b", 2), ("a$", 1)].into_iter().flat_map(shards).collect();
    let snapshot = storage.snapshot().unwrap();
    assert_eq!(snapshot.all_shards().unwrap(), all);
    all.iter().for_each(|shard| put(storage, shard, &[plain("a", 1)]));
    assert!(all.iter().all(|shard| snapshot.scan(shard, &[], None, ALL).unwrap().is_empty()));
    assert_eq!(snapshot.shards_of(&name("a")).unwrap(), all[..11]);
    assert_eq!(snapshot.first_shards(Some(&name("a")), 2).unwrap(), [all[11].clone(), all[13].clone()]);
}

pub fn all_shards_can_be_seen_at_one_instant(storage: &dyn Storage) {
    let pair = [0, 1].map(|number| create_shard(storage, name("c").shard(number), 2));
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            for _ in 0..30 {
                let seen = storage.aligned_snapshot().unwrap().all_shards().unwrap();
                let [first, second] = [0, 1].map(|index| seen[index].state.signal - pair[index].state.signal);
                assert!([second, second + 1].contains(&first), "{first} and {second} commits");
            }
        });
        for shard in pair.iter().cycle().take_while(|_| !reader.is_finished()) {
            // A writer that has waited long for the reader must try again.
            let mut transaction = storage.begin(Lane::Fast).unwrap();
            let mut changes = loop {
                match transaction.lock(shard.name(), false).unwrap() {
                    Lock::Held(stored) => break Changes::new(stored, Effect::Durable),
                    _ => transaction = storage.begin(Lane::Fast).unwrap(),
                }
            };
            Arc::make_mut(&mut changes.shard).state.signal += 1;
            transaction.commit(vec![changes]).unwrap();
        }
    });
}

pub fn a_deleted_container_leaves_nothing_and_takes_nothing_else(storage: &dyn Storage) {
    let [doomed, neighbour] = ["c", "cc"].map(|called| {
        let (container, items) = (create(storage, called), [plain("a", 1), plain("b", 2)]);
        put(storage, &container, &items);
        let lease = grant(1, Lease::new(1, 1, Timestamp(0)));
        commit(storage, &container, |changes| {
            (changes.expirations, changes.leases) = (vec![event(1, &items[0], true)], vec![lease])
        });
        container
    });
    commit(storage, &doomed, |changes| changes.effect = Effect::Delete);
    assert_eq!(storage.snapshot().unwrap().shard(doomed.name()).unwrap(), None);
    let recreated = create(storage, "c");
    storage.reclaim().unwrap();

    let snapshot = storage.snapshot().unwrap();
    for (container, count) in [(recreated, 0), (neighbour, 1)] {
        let counts = [
            snapshot.scan(&container, &[], None, ALL).unwrap().len(),
            snapshot.index(&container, Index::Inherited, START, Timestamp::MAX, ALL).unwrap().len(),
            snapshot.events(&container, 0, ALL).unwrap().len(),
            snapshot.leases(&container, 1, 0, ALL).unwrap().len(),
        ];
        assert_eq!(counts, [count; 4]);
    }
}

pub fn subscriptions_are_added_changed_and_removed(storage: &dyn Storage) {
    let container = create(storage, "c");
    let subscription = |id, delivered| Subscription {
        options: Arc::new(SubscriptionOptions {
            max_backlog_age: (id == 2).then_some(Duration::new(3, 4)),
            max_attempts: Some(3),
            filter: Some(Filter { text: "c.a".into(), reads_body: true }),
            push: (id == 256)
                .then(|| PushTarget { endpoint: "https://a.example".into(), secret: PushSecret("s".into()) }),
        }),
        earlier_ids: vec![1],
        start_time: Timestamp(2),
        lease_count: 5,
        unattempted_count: 4,
        first_lease: 6,
        backlog_since: Timestamp(7),
        dropped_count: 8,
        dead_letters: DeadLetters { id: 9, count: 10, first: 11 },
        dead_letter_pass: Some(DeadLetterPass { from: START, until: Timestamp(12) }),
        ..Subscription::new(id, name(&id.to_string()), delivered, Timestamp(1))
    };
    for next in
        [vec![subscription(2, 0), subscription(256, 0)], vec![subscription(256, 9), subscription(300, 0)], vec![]]
    {
        commit(storage, &container, |changes| *Arc::make_mut(&mut changes.shard).subscriptions_mut() = next.clone());
        assert_eq!(*storage.snapshot().unwrap().shard(container.name()).unwrap().unwrap().subscriptions, next);
    }
}

pub fn a_reused_revision_or_sequence_is_refused(storage: &dyn Storage) {
    let (container, items) = (create(storage, "c"), [plain("a", 1), plain("b", 2)]);
    put(storage, &container, &items);
    commit(storage, &container, |changes| changes.expirations = vec![event(1, &items[0], true)]);

    type Fault<'a> = &'a dyn Fn(&mut Changes);
    let faults: [(&str, Fault); 4] = [
        ("reuse a revision", &|changes| changes.shard = container.clone()),
        ("reuse a revision", &|changes| changes.items = vec![change(None, Some(&plain("c", 2)))]),
        ("sequence number", &|changes| changes.expirations = vec![event(1, &items[1], true)]),
        ("take the time back", &|changes| Arc::make_mut(&mut changes.shard).state.floor = Timestamp(-6)),
    ];
    for (cause, fault) in faults {
        let refusal = try_commit(storage, &container, fault).unwrap_err();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
    assert_eq!(contents(storage, &container), items[1..]);
}
