//! Checks of items, their keys and their expiry indexes.

use super::*;

pub fn items_are_written_replaced_and_deleted(storage: &dyn Storage) {
    let container = create(storage, "c");
    let [first, nul, third] = [plain("a", 1), plain("a\0", 2), plain("a\0b", 3)];
    put(storage, &container, &[first.clone(), nul.clone(), third.clone()]);

    let mut large = item(&text("a"), "a", 4, 9, Some(i32::MAX));
    large.1 = Body(vec![b'x'; limits::ITEM_BYTES].into());
    large.0.bytes = limits::ITEM_BYTES as u32;
    commit(storage, &container, |changes| {
        changes.items = vec![change(Some(&first), Some(&large)), change(Some(&nul), None)];
    });
    assert!(contents(storage, &container) == [third.clone(), large.clone()]);

    let mut transaction = storage.begin(Lane::Fast).unwrap();
    transaction.lock(container.name(), false).unwrap();
    let keys = [&third, &nul, &first, &third].map(|(header, _)| header.key.clone());
    let expected = [Some(third.0.clone()), None, Some(large.0), Some(third.0.clone())];
    assert_eq!(transaction.headers(&container, &keys).unwrap(), expected);
    assert_eq!(
        transaction.bodies(&container, &[third.0.clone(), third.0]).unwrap(),
        [third.1.clone(), third.1].map(Some)
    );
    assert_eq!(transaction.headers(&container, &[]).unwrap(), []);
    assert_eq!(transaction.bodies(&container, &[]).unwrap(), []);
}

pub fn reading_ahead_changes_no_answer(storage: &dyn Storage) {
    let [one, other] = ["one", "other"].map(|name| create(storage, name));
    let [small, bodiless, mut large, absent, unwanted] =
        [("a", 1), ("b", 2), ("c", 3), ("d", 4), ("e", 5)].map(|(id, revision)| plain(id, revision));
    (large.0.bytes, large.1) = (1 << 20, Body(vec![b'x'; 1 << 20].into()));
    let stored = [small.clone(), bodiless.clone(), large.clone(), unwanted.clone()];
    put(storage, &one, &stored);
    let wanted = || {
        let items = [(&small, true), (&bodiless, false), (&large, true), (&absent, true)];
        let of = |shard: &Arc<Shard>| {
            items.map(|((header, _), with_body)| Wanted {
                shard: shard.name().clone(),
                key: header.key.clone(),
                with_body,
            })
        };
        Vec::from_iter([&one, &other].into_iter().flat_map(of))
    };
    let keys = [&absent, &small, &bodiless, &large, &unwanted].map(|(header, _)| header.key.clone());

    let snapshot = storage.snapshot().unwrap();
    snapshot.read_ahead(wanted());
    snapshot.shard(one.name()).unwrap();
    let headers = stored.clone().map(|(header, _)| header);
    assert!(snapshot.headers(&one, &keys).unwrap().into_iter().eq([None].into_iter().chain(headers.clone().map(Some))));
    assert!(snapshot.bodies(&one, &headers).unwrap() == stored.map(|(_, body)| Some(body)));
    assert_eq!(snapshot.headers(&other, &keys).unwrap(), vec![None; 5]);

    // What a transaction reads of a shard before it has the lock can change.
    if storage.traits().shared {
        let mut transaction = storage.begin(Lane::Fast).unwrap();
        transaction.read_ahead(wanted());
        transaction.lock(one.name(), false).unwrap();
        put(storage, &other, std::slice::from_ref(&absent));
        transaction.lock(other.name(), false).unwrap();
        assert_eq!(transaction.headers(&other, &keys[..1]).unwrap(), [Some(absent.0.clone())]);
    }
}

pub fn scans_resume_and_keep_partitions_together(storage: &dyn Storage) {
    let container = create(storage, "c");
    let others = [PartitionKey::Null, PartitionKey::Bool(true), PartitionKey::Number(-1.5), PartitionKey::Number(0.0)];
    let lengths = [0, 1, 2, 255, 509, 510, 511, limits::PARTITION_KEY_BYTES];
    let partitions: Vec<_> = others.into_iter().chain(lengths.map(|length| text(&"a".repeat(length)))).collect();
    let ids = ["a", "\0", "\0\0", "a\0", "\u{10FFFF}"];
    let keys = partitions.iter().flat_map(|partition| ids.map(|id| (partition, id)));
    let items: Vec<_> =
        keys.zip(1..).map(|((partition, id), revision)| item(partition, id, revision, 0, None)).collect();
    put(storage, &container, &items);
    assert_eq!(contents(storage, &container), items);

    let snapshot = storage.snapshot().unwrap();
    let one_by_one = |prefix: &[u8]| -> Vec<Header> {
        let next = |after: Option<&ItemKey>| snapshot.scan(&container, prefix, after, 1).unwrap().pop();
        std::iter::successors(next(None), |last| next(Some(&last.key))).take(items.len() + 1).collect()
    };
    let all = snapshot.scan(&container, &[], None, ALL).unwrap();
    assert_eq!(one_by_one(&[]), all);
    for partition in &partitions {
        let found = one_by_one(&partition.prefix());
        assert!(found.iter().all(|header| header.key.partition_key() == *partition));
        assert!(all.windows(ids.len()).any(|window| window == found), "{partition:?}");
    }
    assert_eq!(snapshot.scan(&container, &text("b").prefix(), None, ALL).unwrap(), []);
}

pub fn the_longest_keys_fit(storage: &dyn Storage) {
    // Random, so that a backend cannot compress them.
    let mut random = StdRng::seed_from_u64(1);
    let called: String = (0..limits::NAME_CHARACTERS).map(|_| random.random_range('\u{10000}'..=char::MAX)).collect();
    let mut noise = |bytes| -> String { (0..bytes).map(|_| random.random_range(']'..='~')).collect() };
    let container = create(storage, &called);
    let id = noise(limits::ID_BYTES);
    let partitions = [noise(limits::PARTITION_KEY_BYTES), noise(509), noise(510), id.clone()];
    let items: Vec<_> =
        partitions.iter().zip(1..).map(|(key, number)| item(&text(key), &id, number, 0, Some(1))).collect();
    put(storage, &container, &items);
    assert_eq!(contents(storage, &container), items);

    let events: Vec<_> = items.iter().map(|item| event(item.0.revision, item, true)).collect();
    let lease = Lease::new(1, 1, Timestamp(0));
    commit(storage, &container, |changes| {
        (changes.expirations, changes.leases) = (events.clone(), vec![grant(1, lease)])
    });
    assert_eq!(storage.snapshot().unwrap().events(&container, 0, ALL).unwrap(), events);
    assert_eq!(contents(storage, &container), []);
}

pub fn a_hierarchical_key_is_found_by_each_prefix(storage: &dyn Storage) {
    let container = create(storage, "c");
    let values = [text("a"), text(&"a".repeat(limits::PARTITION_KEY_BYTES)), PartitionKey::Missing];
    let key = |number: usize| [9, 3, 1].map(|place| values[number / place % 3].clone()).to_vec();
    let items: Vec<_> =
        (0..27).map(|number| item(&PartitionKey::List(key(number)), "id", number as u64 + 1, 0, None)).collect();
    put(storage, &container, &items);
    assert_eq!(contents(storage, &container), items);
    for (number, length) in (0..27).flat_map(|number| (1..=3).map(move |length| (number, length))) {
        let prefix = PartitionKey::List(key(number)[..length].to_vec());
        let found = storage.snapshot().unwrap().scan(&container, &prefix.prefix(), None, ALL).unwrap();
        assert_eq!(found.len(), [9, 3, 1][length - 1]);
        assert!(found.iter().all(|header| header.key.partition_key().components().starts_with(prefix.components())));
    }
}

pub fn an_absolute_deadline_has_an_index_of_its_own(storage: &dyn Storage) {
    let (container, (header, body)) = (create(storage, "c"), plain("a", 1));
    let old = Header { expire_at: Some(Timestamp(50)), ..header };
    put(storage, &container, &[(old.clone(), body), plain("b", 2)]);
    // A touch that keeps the etag leaves this index's entry where it is.
    let new = Header { update_time: Timestamp(5), countdown_start: Timestamp(5), ..old.clone() };
    commit(storage, &container, |changes| {
        changes.items = vec![ItemChange { old: Some(old), new: Some(new.clone()), body: None }]
    });

    let found = |index, until| {
        let snapshot = storage.snapshot().unwrap();
        let found = snapshot.index(&container, index, START, Timestamp(until), ALL).unwrap();
        assert_eq!(snapshot.count(&container, index, START, Timestamp(until)).unwrap(), found.len() as u64);
        found
    };
    assert_eq!((found(Index::Absolute, 49), found(Index::Absolute, 50)), (vec![], vec![new.clone()]));
    assert_eq!(revisions(&found(Index::Inherited, 50)), [2, 1]);
    let events = vec![event(1, &(new, Body::default()), true)];
    commit(storage, &container, |changes| changes.expirations = events.clone());
    assert_eq!((found(Index::Absolute, 50), revisions(&found(Index::Inherited, 50))), (vec![], vec![2]));
    assert_eq!(storage.snapshot().unwrap().events(&container, 0, ALL).unwrap(), events);
}

pub fn indexes_are_ordered_and_bounded(storage: &dyn Storage) {
    let container = create(storage, "c");
    let timed = |revision: u64, millis, ttl| item(&text("p"), &revision.to_string(), revision, millis, ttl);
    let inherited = [timed(1, 7, None), timed(2, -7, None), timed(3, 0, None), timed(4, 0, None), timed(5, -256, None)];
    put(storage, &container, &inherited);
    put(storage, &container, &[timed(6, -3000, Some(5)), timed(7, -2000, Some(1)), timed(8, 0, Some(-1))]);

    let walk = |index, from, until| {
        let snapshot = storage.snapshot().unwrap();
        let found = snapshot.index(&container, index, from, Timestamp(until), ALL).unwrap();
        assert_eq!(snapshot.count(&container, index, from, Timestamp(until)).unwrap(), found.len() as u64);
        assert_eq!(snapshot.index(&container, index, from, Timestamp(until), 2).unwrap(), found[..found.len().min(2)]);
        revisions(&found)
    };
    let at = |millis, number| Position { time: Timestamp(millis), number };
    assert_eq!(walk(Index::Inherited, START, i64::MAX), [5, 2, 3, 4, 1]);
    assert_eq!(walk(Index::Inherited, at(-7, 2), 0), [2, 3, 4]);
    assert_eq!(walk(Index::Inherited, at(0, 4), 6), [4]);
    assert_eq!(walk(Index::Inherited, at(0, u64::MAX), 7), [1]);
    assert_eq!(walk(Index::Inherited, at(7, 0), 0), [0; 0]);
    assert_eq!(walk(Index::Inherited, Position::END, i64::MAX), [0; 0]);
    assert_eq!(walk(Index::Own, START, i64::MAX), [7, 6]);
    assert_eq!(walk(Index::Own, START, -1000), [7]);

    let moved = item(&text("p"), "1", 9, 0, Some(1));
    commit(storage, &container, |changes| {
        changes.items = vec![change(Some(&inherited[0]), Some(&moved)), change(Some(&inherited[1]), None)];
    });
    assert_eq!(walk(Index::Inherited, START, i64::MAX), [5, 3, 4]);
    assert_eq!(walk(Index::Own, START, i64::MAX), [7, 9, 6]);
}

pub fn a_header_keeps_its_count_of_entries(storage: &dyn Storage) {
    let (container, (old, body)) = (create(storage, "c"), plain("a", 1));
    put(storage, &container, &[(old.clone(), body.clone())]);
    let new = Header { entry_count: 1000, ..old.clone() };
    commit(storage, &container, |changes| {
        changes.items = vec![ItemChange { old: Some(old), new: Some(new.clone()), body: None }]
    });
    assert_eq!(contents(storage, &container), [(new, body)]);
}

pub fn a_body_that_was_lost_costs_no_other(storage: &dyn Storage) {
    let (container, sound) = (create(storage, "c"), plain("b", 2));
    let lost = (plain("a", 1).0, Body::default());
    put(storage, &container, &[lost.clone(), sound.clone()]);
    let expected = [None, Some(sound.1.clone())];
    assert_eq!(storage.snapshot().unwrap().bodies(&container, &[lost.0.clone(), sound.0.clone()]).unwrap(), expected);

    let events = vec![event(1, &lost, true), event(2, &sound, true)];
    commit(storage, &container, |changes| changes.expirations = events.clone());
    assert_eq!(storage.snapshot().unwrap().event_bodies(&container, &events).unwrap(), expected);
}
