//! The contract of [`Storage`], checked on every backend.

mod embedded;
mod items;
mod log;
#[path = "../../../tests/suite/support/postgres.rs"]
mod server;
mod shards;

use std::{sync::Arc, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng};

use self::{items::*, log::*, shards::*};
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
