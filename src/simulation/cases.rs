//! Corners that a random run hardly ever reaches, each scripted on the same disk and clock.

use std::{pin::pin, sync::Arc, time::Instant};

use futures_util::FutureExt;

use super::{
    clock::{Clock, HOUR, SECOND, duration},
    disk::Disk,
    request::{Answer, Edit, Key, Options, QueueOptions, Request, Value, Verb, name, partition_key, schema},
    tasks::{Call, Tasks},
};
use crate::{
    model::{
        Action, Body, ChangeFeed, Document, IndexDefinition,
        IndexState::{Failed, Ready},
        ItemKey, Result, Start, limits,
    },
    quota::{Holder, NestedQuota},
    storage::Lane,
    store::{Admin, FeedRequest, PullRequest, Step, Store, Ticket, WatchRequest},
};

struct Rig {
    clock: Clock,
    disk: Disk,
    store: Store,
}

impl Rig {
    /// One container, whose items live for a second.
    fn new(rate: i32) -> Self {
        let (clock, disk) = (Clock::new(), Disk::new(None));
        let store = Store::open(disk.boot(), clock.manual.clone().into(), true).unwrap();
        let rig = Self { clock, disk, store };
        let options = Options { rate, key_only: false, feed: Default::default(), retention: HOUR };
        rig.send(Request::Create { default: Some(1), options, shard_count: 1 }).unwrap();
        rig
    }

    fn step(&self) {
        for lane in [Lane::Fast, Lane::Slow] {
            self.store.actor().decide(lane).into_iter().for_each(Step::commit);
        }
    }

    /// Runs a call that needs at most one step.
    fn call<T>(&self, call: impl Future<Output = T>) -> T {
        let mut call = pin!(call);
        call.as_mut().now_or_never().unwrap_or_else(|| {
            self.step();
            call.now_or_never().unwrap()
        })
    }

    fn send(&self, request: Request) -> Result<Answer> {
        self.call(request.send(self.store.clone(), name(0).shard(0)))
    }

    fn write_largest(&self, id: usize) {
        let document = Document {
            key: ItemKey::new(&partition_key(0), &id.to_string()).unwrap(),
            ttl: None,
            body: Body(vec![b' '; limits::ITEM_BYTES].into()),
            expire_at: None,
            schema: schema(1),
        };
        self.call(self.store.write(&name(0), &schema(1), Action::Create(document).into())).unwrap();
    }

    fn expiration_count(&self) -> u64 {
        self.store.actor().storage.snapshot().unwrap().shard(&name(0).shard(0)).unwrap().unwrap().state.log.last
    }
}

#[test]
fn a_budget_refills_after_a_restart_with_the_clock_set_back() {
    let mut rig = Rig::new(400);
    let read = |rig: &Rig| rig.send(Request::Get(Key { partition: 0, id: 9 })).unwrap_err().reason();
    // Reads move the budget's time on, but not the time that a restart goes on from.
    rig.clock.advance(HOUR);
    read(&rig);
    rig.clock.advance(SECOND);
    rig.step();
    rig.store.abandon();
    rig.store.actor().finish();
    rig.clock.step(-HOUR);
    rig.store = Store::open(rig.disk.boot(), rig.clock.manual.clone().into(), true).unwrap();

    for _ in 0..1000 {
        rig.clock.advance(10);
        assert_eq!(read(&rig), "ITEM_NOT_FOUND");
        rig.step();
    }
    for id in 0..3 {
        rig.clock.advance(10 * SECOND);
        rig.write_largest(id);
    }
}

#[test]
fn a_slice_of_the_purge_is_bounded_in_bytes() {
    let mut rig = Rig::new(0);
    (0..20).for_each(|id| rig.write_largest(id));
    rig.clock.advance(SECOND);
    for expected in [16, 20] {
        rig.step();
        assert_eq!(rig.expiration_count(), expected);
    }
}

#[test]
fn a_crowd_of_containers_that_fall_due_together_holds_up_no_other_and_none_starves() {
    const CROWD: usize = 300;
    const ITEMS: u16 = 100;
    let mut rig = Rig::new(0);
    let options = Options { rate: 0, key_only: false, feed: Default::default(), retention: HOUR };
    let create = |id| Edit::new(Key { partition: 0, id }, Verb::Create(Value::default()));
    for number in 1..=CROWD {
        let requests = [
            Request::Create { default: Some(1), options, shard_count: 1 },
            Request::Batch((0..ITEMS).map(create).collect()),
        ];
        for request in requests {
            rig.call(request.send(rig.store.clone(), name(number).shard(0))).unwrap();
        }
    }
    rig.clock.advance(1);
    rig.send(upsert(0)).unwrap();
    let expired = |rig: &Rig| {
        let shards = rig.store.actor().storage.snapshot().unwrap().all_shards().unwrap();
        let crowd = shards.iter().filter(|shard| shard.name().container != name(0));
        Vec::from_iter(crowd.map(|shard| shard.state.log.last))
    };

    // Two steps are enough for an expiry and one for a write, both at the start and when the crowd is behind.
    rig.clock.advance(SECOND);
    for count in 1..=14 {
        (0..2).for_each(|_| rig.step());
        assert_eq!(rig.expiration_count(), count);
        rig.send(upsert(0)).unwrap();
        rig.clock.advance(SECOND);
    }
    assert!(expired(&rig).iter().all(|count| *count > 0));
    assert!(expired(&rig).iter().any(|count| *count < ITEMS.into()));
    (0..40).for_each(|_| rig.step());
    assert_eq!(expired(&rig), [u64::from(ITEMS); CROWD]);
}

#[test]
fn ttl_can_be_turned_off_however_far_behind_the_purge_is() {
    let mut rig = Rig::new(400);
    rig.write_largest(0);
    rig.clock.advance(SECOND);
    let mut change = |default| {
        rig.clock.advance(1);
        rig.send(Request::SetDefault { default, force: true }).map_err(|error| error.reason())
    };
    for _ in 0..limits::PAST_SETTINGS {
        assert_eq!(change(Some(1)), Ok(Answer::Done));
    }
    assert_eq!(change(Some(1)), Err("PURGE_BEHIND"));
    assert_eq!(change(None), Ok(Answer::Done));
    assert_eq!(change(None), Ok(Answer::Done));
    assert_eq!(rig.expiration_count(), 0);
}

#[test]
fn a_refused_renewal_stays_refused_after_a_power_cut() {
    let mut rig = Rig::new(400);
    let edit = |verb| Request::Write(Edit::new(Key { partition: 0, id: 9 }, verb));
    rig.send(edit(Verb::Create(Value::default()))).unwrap();
    // The debt keeps the purge waiting, so that the refusal is all that its step has to commit.
    rig.write_largest(0);
    rig.clock.advance(3 * SECOND);
    assert_eq!(rig.send(edit(Verb::Touch(None))).unwrap_err().reason(), "ITEM_NOT_FOUND");
    assert_eq!(rig.expiration_count(), 0);

    rig.clock.step(-HOUR);
    rig.store = Store::open(rig.disk.boot(), rig.clock.manual.clone().into(), true).unwrap();
    assert_eq!(rig.send(edit(Verb::Touch(None))).unwrap_err().reason(), "ITEM_NOT_FOUND");
}

#[test]
fn one_event_wakes_one_of_many_waiting_pulls() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (_entered, mut rig, mut tasks) = (runtime.enter(), Rig::new(0), Tasks::default());
    rig.send(Request::Subscribe { queue: 0, start: Start::Now, options: Default::default() }).unwrap();
    rig.send(upsert(0)).unwrap();
    let pull = Request::Pull { queue: 0, max_count: 1, lease: HOUR, wait: HOUR };
    for _ in 0..20 {
        tasks.spawn(
            Call::new(0, pull.clone(), &rig.clock),
            pull.clone().send(rig.store.clone(), name(0).shard(0)).boxed_local(),
        );
    }
    assert!(tasks.poll(&rig.clock).is_empty());
    rig.step();
    assert!(tasks.poll(&rig.clock).is_empty());

    // Moving a manual clock wakes all that sleeps on it.
    rig.clock.advance(SECOND);
    assert!(tasks.poll(&rig.clock).is_empty());
    rig.step();
    assert_eq!((rig.expiration_count(), tasks.woken_count()), (1, 1));
    tasks.poll(&rig.clock);
    rig.step();
    assert_eq!(tasks.poll(&rig.clock).len(), 1);
}

fn turn_feed_on(rig: &Rig) -> FeedRequest {
    rig.send(Request::Update(Options { rate: 0, key_only: false, feed: ChangeFeed::Latest, retention: HOUR })).unwrap();
    FeedRequest { feed: None, start: Start::Oldest, partition: None, key_filter: None }
}

#[test]
fn a_write_wakes_the_readers_of_the_feed_and_not_those_of_expirations() {
    let rig = Rig::new(0);
    let mut changes = rig.call(rig.store.watch_feed(&name(0), turn_feed_on(&rig))).unwrap();
    let request = WatchRequest { start: Start::Now, partition: None, id_prefix: String::new(), condition: None };
    let mut expirations = rig.call(rig.store.watch(&name(0), request)).unwrap();
    rig.call(changes.read(1, 1)).unwrap();
    rig.call(expirations.read(1)).unwrap();
    rig.send(upsert(0)).unwrap();
    assert_eq!([changes.ready().now_or_never(), expirations.ready().now_or_never()], [Some(()), None]);
}

#[test]
fn a_page_of_a_feed_that_is_being_filled_is_refused_and_not_empty() {
    let rig = Rig::new(0);
    (0..600).for_each(|id| drop(rig.send(upsert(id)).unwrap()));
    let mut changes = rig.call(rig.store.watch_feed(&name(0), turn_feed_on(&rig))).unwrap();
    assert_eq!(rig.call(changes.read_page(1000, 1 << 20)).unwrap_err().reason(), "CHANGE_FEED_BUILDING");
    rig.step();
    assert_eq!(rig.call(changes.read_page(1000, 1 << 20)).unwrap().changes.len(), 600);
}

#[test]
fn a_write_whose_deadline_has_passed_is_not_applied_though_its_caller_still_waits() {
    let rig = Rig::new(0);
    let late = rig.store.with(Arc::new(Ticket::new(Some(Instant::now()), None)));
    assert_eq!(rig.call(upsert(0).send(late, name(0).shard(0))).unwrap_err().reason(), "DEADLINE_EXCEEDED");
    assert_eq!(rig.send(Request::Get(Key { partition: 0, id: 0 })).unwrap_err().reason(), "ITEM_NOT_FOUND");
}

#[test]
fn a_long_patch_waits_in_the_slow_lane_and_holds_up_no_other_container() {
    let rig = Rig::new(0);
    let options = Options { rate: 0, key_only: false, feed: Default::default(), retention: HOUR };
    rig.call(Request::Create { default: None, options, shard_count: 1 }.send(rig.store.clone(), name(1).shard(0)))
        .unwrap();
    let json = format!(r#"{{"id":"0000","part":0,"number":0,"pad":"{}"}}"#, "x".repeat(1 << 20));
    let large = Document::parse(&json, &schema(1)).unwrap();
    rig.call(rig.store.write(&name(0), &schema(1), Action::Create(large).into())).unwrap();

    let increment = || Request::Write(Edit::new(Key { partition: 0, id: 0 }, Verb::Increment));
    let calls = [(upsert(1), 0), (increment(), 0), (increment(), 0), (upsert(0), 1)];
    let mut calls =
        calls.map(|(request, container)| request.send(rig.store.clone(), name(container).shard(0)).boxed_local());
    assert!(calls.iter_mut().all(|call| call.now_or_never().is_none()));
    rig.store.actor().decide(Lane::Fast).unwrap().commit();
    let [slow @ .., other] = &mut calls;
    assert!(other.now_or_never().is_some() && slow.iter_mut().all(|call| call.now_or_never().is_none()));

    // The turn that was dropped has left no trace, so each increment counts once.
    (0..2).for_each(|_| rig.step());
    let Some(Ok(Answer::Items(items, _))) = (&mut slow[2]).now_or_never() else { panic!("it was not answered") };
    assert!(items[0].as_ref().unwrap().body.text().unwrap().contains(r#""number":2,"#));
}

#[test]
fn a_write_that_many_indexes_must_parse_waits_in_the_slow_lane() {
    let rig = Rig::new(0);
    let paths = Vec::from_iter((0..8).map(|number| format!("/wide/p{number}")));
    let definition = IndexDefinition::new("wide", &paths, false).unwrap();
    rig.call(rig.store.administer(&name(0), Admin::CreateIndex(definition), None, None)).unwrap();
    for (bytes, is_fast) in [(100 << 10, true), (1 << 20, false)] {
        let json = format!(r#"{{"id":"0000","part":0,"wide":{{"pad":"{}"}}}}"#, "x".repeat(bytes));
        let (container, schema) = (name(0), schema(1));
        let upsert = Action::Upsert(Document::parse(&json, &schema).unwrap());
        let mut call = pin!(rig.store.write(&container, &schema, upsert.into()));
        assert!(call.as_mut().now_or_never().is_none());
        rig.store.actor().decide(Lane::Fast).unwrap().commit();
        let outcome = call.as_mut().now_or_never();
        assert_eq!(outcome.is_some(), is_fast);
        outcome.unwrap_or_else(|| rig.call(call)).unwrap();
    }
}

#[test]
fn a_pull_that_goes_back_to_waiting_gives_up_the_room_for_its_reply() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (_entered, rig) = (runtime.enter(), Rig::new(0));
    rig.send(Request::Subscribe { queue: 0, start: Start::Now, options: Default::default() }).unwrap();
    let quota = Arc::new(NestedQuota::new(0, 1 << 20, 1 << 20, 1 << 20));
    let ticket = Arc::new(Ticket::new(None, Some((quota.clone(), Holder::Connection(0)))));
    ticket.reserve_reply(1 << 20).unwrap();
    assert!(quota.is_short());

    let pull = Request::Pull { queue: 0, max_count: 1, lease: HOUR, wait: HOUR };
    let mut pull = pin!(pull.send(rig.store.with(ticket), name(0).shard(0)));
    assert!(pull.as_mut().now_or_never().is_none());
    rig.step();
    assert!(pull.as_mut().now_or_never().is_none() && !quota.is_short());
}

#[test]
fn a_push_that_crosses_the_removal_of_its_webhook_uses_up_no_attempt() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (_entered, mut rig) = (runtime.enter(), Rig::new(0));
    rig.send(Request::Subscribe { queue: 0, start: Start::Now, options: Default::default() }).unwrap();
    rig.send(upsert(0)).unwrap();
    rig.clock.advance(SECOND);
    let (lease, wait) = (duration(HOUR), duration(0));
    let pull = |is_for_push| PullRequest { subscription: name(0), max_count: 1, lease, wait, shard: None, is_for_push };
    assert!(rig.call(rig.store.pull(&name(0), pull(true))).is_err());
    assert_eq!(rig.call(rig.store.pull(&name(0), pull(false))).unwrap().deliveries[0].ack_id.attempt, 1);
}

#[test]
fn an_item_is_dated_again_though_the_pass_outlasts_the_probation() {
    let mut rig = Rig::new(0);
    let (key, written) = (Key { partition: 0, id: 0 }, rig.clock.now);
    rig.clock.step(1000 * HOUR);
    rig.send(Request::Write(Edit::new(key, Verb::Create(Value { ttl: Some(600), ..Value::default() })))).unwrap();
    rig.clock.step(-999 * HOUR);
    rig.clock.advance(SECOND);
    rig.step();
    rig.clock.advance(300 * SECOND);
    (0..3).for_each(|_| rig.step());
    let Ok(Answer::Items(items, _)) = rig.send(Request::Get(key)) else { panic!("the item is gone") };
    assert_eq!(items[0].as_ref().unwrap().deadline.unwrap().0, written + HOUR + 600 * SECOND);
}

#[test]
fn what_a_filter_found_in_a_deleted_container_does_not_count_in_its_successor() {
    let mut rig = Rig::new(0);
    let options = QueueOptions { is_filtered: true, ..Default::default() };
    let subscribe = Request::Subscribe { queue: 0, start: Start::Now, options };
    rig.send(subscribe.clone()).unwrap();
    rig.send(upsert(0)).unwrap();
    rig.clock.advance(SECOND);
    rig.step();

    let options = Options { rate: 0, key_only: false, feed: Default::default(), retention: HOUR };
    let create = Request::Create { default: Some(1), options, shard_count: 1 };
    let mut calls = [Request::Delete { force: true }, create, subscribe, Request::Filter { queue: 0 }]
        .map(|request| request.send(rig.store.clone(), name(0).shard(0)).boxed_local());
    assert!(calls.iter_mut().all(|call| call.now_or_never().is_none()));
    (0..4).for_each(|_| rig.step());
    assert!(matches!(rig.send(Request::Backlog { queue: 0 }), Ok(Answer::Backlog { count: 0, .. })));
}

#[test]
fn indexes_that_are_created_one_after_another_share_a_pass() {
    let rig = Rig::new(0);
    (0..5000).for_each(|id| drop(rig.send(upsert(id)).unwrap()));
    for (index, path, is_unique) in [("a", "/number", false), ("b", "/id", true), ("c", "/number", true)] {
        let definition = IndexDefinition::new(index, &[path.to_owned()], is_unique).unwrap();
        rig.call(rig.store.administer(&name(0), Admin::CreateIndex(definition), None, None)).unwrap();
    }
    // A pass takes ten steps.
    (0..10).for_each(|_| rig.step());
    let settings = rig.call(rig.store.settings(&name(0))).unwrap();
    assert!(settings.indexes.iter().map(|index| index.state).eq([Ready, Ready, Failed]));
}

#[test]
fn a_build_waits_for_a_full_disk_also_while_another_index_is_emptied() {
    let rig = Rig::new(0);
    (0..2000).for_each(|id| drop(rig.send(upsert(id)).unwrap()));
    let administer = |admin| drop(rig.call(rig.store.administer(&name(0), admin, None, None)).unwrap());
    let [old, new, newer] =
        ["old", "new", "newer"].map(|index| IndexDefinition::new(index, &["/number".to_owned()], false).unwrap());
    let keys_after_steps = || {
        (0..10).for_each(|_| rig.step());
        rig.disk.key_count()
    };
    administer(Admin::CreateIndex(old.clone()));
    keys_after_steps();
    [new, newer].map(Admin::CreateIndex).into_iter().for_each(administer);
    rig.disk.state().is_full = true;
    administer(Admin::DeleteIndex(old.name));
    assert_eq!(rig.disk.key_count(), keys_after_steps());
}

fn upsert(id: u16) -> Request {
    Request::Write(Edit::new(Key { partition: 0, id }, Verb::Upsert(Value::default())))
}
