//! The contract of [`Storage`], checked on every backend.

mod embedded;
#[path = "../../../tests/suite/support/postgres.rs"]
mod server;

use std::{sync::Arc, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    Changes, Effect, ItemChange, Lane, LeaseChange, Lock, Storage, Wanted, embedded::Embedded, postgres::Postgres,
};
use crate::{
    clock::Clock,
    model::{
        Body, DeadLetterPass, DeadLetters, Event, Filter, Header, Index, ItemKey, Lease, Name, NewContainer,
        PartitionKey, Position, PushSecret, PushTarget, Result, Schema, Shard, ShardName, Subscription,
        SubscriptionOptions, Timestamp, Ttl, limits,
    },
};

macro_rules! on_every_backend {
    ($($check:ident),+ $(,)?) => {
        mod memory {
            $(#[test]
            fn $check() {
                super::$check(&super::Embedded::in_memory().unwrap());
            })+
        }
        mod disk {
            $(#[test]
            fn $check() {
                let directory = tempfile::TempDir::new().unwrap();
                super::$check(&super::Embedded::on_disk(directory.path()).unwrap());
            })+
        }
        mod postgres {
            $(#[test]
            #[ignore = "needs a PostgreSQL server in LAPSEDB_TEST_POSTGRES"]
            fn $check() {
                let runtime = tokio::runtime::Runtime::new().unwrap();
                super::$check(&super::connect(&runtime));
            })+
        }
    };
}

on_every_backend!(
    records_come_back_whole_and_in_byte_order,
    a_transaction_that_is_dropped_changes_nothing,
    a_snapshot_does_not_change,
    items_are_written_replaced_and_deleted,
    scans_resume_and_keep_partitions_together,
    the_longest_keys_fit,
    a_hierarchical_key_is_found_by_each_prefix,
    shards_are_found_by_container,
    all_shards_can_be_seen_at_one_instant,
    an_absolute_deadline_has_an_index_of_its_own,
    a_body_that_was_lost_costs_no_other,
    a_header_keeps_its_count_of_entries,
    a_touch_keeps_its_body_through_to_the_log,
    subscriptions_are_added_changed_and_removed,
    a_reused_revision_or_sequence_is_refused,
    indexes_are_ordered_and_bounded,
    an_expiration_moves_its_item_into_the_log,
    restored_events_are_kept_until_removed,
    leases_are_found_by_sequence_and_by_return,
    reading_ahead_changes_no_answer,
    a_deleted_container_leaves_nothing_and_takes_nothing_else,
);

const ALL: usize = usize::MAX;
const START: Position = Position { time: Timestamp(i64::MIN), number: 0 };

type Stored = (Header, Body);

fn connect(runtime: &tokio::runtime::Runtime) -> Postgres {
    let server = std::env::var("LAPSEDB_TEST_POSTGRES").expect("LAPSEDB_TEST_POSTGRES=postgres://user@host:port");
    let url = runtime.block_on(server::borrow_database(&server));
    Postgres::connect(&url, None, 30, Clock::system(), |_| unreachable!()).unwrap()
}

fn name(name: &str) -> Name {
    Name::new("container", name).unwrap()
}

fn create(storage: &dyn Storage, called: &str) -> Arc<Shard> {
    create_shard(storage, called.into(), 1)
}

fn create_shard(storage: &dyn Storage, name: ShardName, shard_count: u8) -> Arc<Shard> {
    let schema = Arc::new(Schema::new(&["/key"], Some("/at"), shard_count.into()).unwrap());
    let settings = NewContainer { schema, default_ttl: Some(Ttl::NEVER), ..Default::default() };
    let mut shard = Shard::new(name, &settings, rand::random(), Timestamp(-5));
    // The items of these tests count their revisions from 1.
    shard.state.last_revision = 0;
    let container = Arc::new(shard);
    let mut transaction = storage.begin(Lane::Fast).unwrap();
    assert!(matches!(transaction.lock(container.name(), true).unwrap(), Lock::Absent));
    transaction.commit(vec![Changes::new(container.clone(), Effect::Durable)]).unwrap();
    container
}

/// Commits changes to the shard as it is stored, with its counters moved past the numbers that they use.
fn commit(storage: &dyn Storage, container: &Arc<Shard>, fill: impl FnOnce(&mut Changes)) {
    try_commit(storage, container, |changes| {
        fill(changes);
        let state = &mut Arc::make_mut(&mut changes.shard).state;
        let revisions = changes.items.iter().filter_map(|change| Some(change.new.as_ref()?.revision));
        state.last_revision = revisions.fold(state.last_revision, u64::max);
        state.log.last += changes.expirations.len() as u64;
    })
    .unwrap();
}

fn try_commit(storage: &dyn Storage, container: &Arc<Shard>, fill: impl FnOnce(&mut Changes)) -> Result<()> {
    let mut transaction = storage.begin(Lane::Fast).unwrap();
    let Lock::Held(stored) = transaction.lock(container.name(), false).unwrap() else { panic!("it is not held") };
    let mut changes = Changes::new(stored, Effect::Durable);
    fill(&mut changes);
    transaction.commit(vec![changes])
}

fn put(storage: &dyn Storage, container: &Arc<Shard>, items: &[Stored]) {
    commit(storage, container, |changes| changes.items = items.iter().map(|item| change(None, Some(item))).collect());
}

fn change(old: Option<&Stored>, new: Option<&Stored>) -> ItemChange {
    ItemChange {
        old: old.map(|old| old.0.clone()),
        new: new.map(|new| new.0.clone()),
        body: new.map(|new| new.1.clone()),
    }
}

fn text(text: &str) -> PartitionKey {
    PartitionKey::String(text.to_owned())
}

fn item(partition: &PartitionKey, id: &str, revision: u64, write_millis: i64, ttl: Option<i32>) -> Stored {
    let body = Body(format!(r#"{{"revision":{revision}}}"#).into());
    let (key, ttl) = (ItemKey::new(partition, id).unwrap(), ttl.map(|seconds| Ttl::new(seconds).unwrap()));
    (Header { ttl, ..Header::new(key, revision, Timestamp(write_millis), body.0.len() as u32) }, body)
}

fn plain(id: &str, revision: u64) -> Stored {
    item(&text(id), id, revision, 0, None)
}

fn event(sequence: u64, (item, _): &Stored, has_body: bool) -> Event {
    Event { sequence, item: item.clone(), deadline: Timestamp(-2), record_time: Timestamp(-1), has_body }
}

fn grant(subscription: u64, lease: Lease) -> LeaseChange {
    LeaseChange { subscription, old: None, new: Some(lease) }
}

fn revisions(headers: &[Header]) -> Vec<u64> {
    headers.iter().map(|header| header.revision).collect()
}

/// Every item with its body, by revision.
fn contents(storage: &dyn Storage, container: &Shard) -> Vec<Stored> {
    let snapshot = storage.snapshot().unwrap();
    let mut headers = snapshot.scan(container, &[], None, ALL).unwrap();
    headers.sort_by_key(|header| header.revision);
    let bodies = snapshot.bodies(container, &headers).unwrap();
    headers.into_iter().zip(bodies.into_iter().map(Option::unwrap)).collect()
}

fn records_come_back_whole_and_in_byte_order(storage: &dyn Storage) {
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

fn a_transaction_that_is_dropped_changes_nothing(storage: &dyn Storage) {
    assert!(matches!(storage.begin(Lane::Fast).unwrap().lock(&"c".into(), true).unwrap(), Lock::Absent));
    let mut transaction = storage.begin(Lane::Fast).unwrap();
    transaction.lock(&"d".into(), true).unwrap();
    transaction.commit(Vec::new()).unwrap();
    assert_eq!(storage.snapshot().unwrap().first_shards(None, ALL).unwrap(), []);
}

fn a_snapshot_does_not_change(storage: &dyn Storage) {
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

fn items_are_written_replaced_and_deleted(storage: &dyn Storage) {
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

fn reading_ahead_changes_no_answer(storage: &dyn Storage) {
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

fn scans_resume_and_keep_partitions_together(storage: &dyn Storage) {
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

fn the_longest_keys_fit(storage: &dyn Storage) {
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

fn a_hierarchical_key_is_found_by_each_prefix(storage: &dyn Storage) {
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

fn shards_are_found_by_container(storage: &dyn Storage) {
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

fn all_shards_can_be_seen_at_one_instant(storage: &dyn Storage) {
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

fn an_absolute_deadline_has_an_index_of_its_own(storage: &dyn Storage) {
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

fn indexes_are_ordered_and_bounded(storage: &dyn Storage) {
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

fn an_expiration_moves_its_item_into_the_log(storage: &dyn Storage) {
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

fn restored_events_are_kept_until_removed(storage: &dyn Storage) {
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

fn leases_are_found_by_sequence_and_by_return(storage: &dyn Storage) {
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

fn a_deleted_container_leaves_nothing_and_takes_nothing_else(storage: &dyn Storage) {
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

fn a_header_keeps_its_count_of_entries(storage: &dyn Storage) {
    let (container, (old, body)) = (create(storage, "c"), plain("a", 1));
    put(storage, &container, &[(old.clone(), body.clone())]);
    let new = Header { entry_count: 1000, ..old.clone() };
    commit(storage, &container, |changes| {
        changes.items = vec![ItemChange { old: Some(old), new: Some(new.clone()), body: None }]
    });
    assert_eq!(contents(storage, &container), [(new, body)]);
}

fn a_touch_keeps_its_body_through_to_the_log(storage: &dyn Storage) {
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

fn subscriptions_are_added_changed_and_removed(storage: &dyn Storage) {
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

fn a_reused_revision_or_sequence_is_refused(storage: &dyn Storage) {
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

fn a_body_that_was_lost_costs_no_other(storage: &dyn Storage) {
    let (container, sound) = (create(storage, "c"), plain("b", 2));
    let lost = (plain("a", 1).0, Body::default());
    put(storage, &container, &[lost.clone(), sound.clone()]);
    let expected = [None, Some(sound.1.clone())];
    assert_eq!(storage.snapshot().unwrap().bodies(&container, &[lost.0.clone(), sound.0.clone()]).unwrap(), expected);

    let events = vec![event(1, &lost, true), event(2, &sound, true)];
    commit(storage, &container, |changes| changes.expirations = events.clone());
    assert_eq!(storage.snapshot().unwrap().event_bodies(&container, &events).unwrap(), expected);
}
