//! Corners that a random run hardly ever reaches, each scripted on the same disk and clock.

use std::pin::pin;

use futures_util::FutureExt;

use super::{
    clock::{Clock, HOUR, SECOND},
    disk::Disk,
    request::{Answer, Edit, Key, Options, Request, Value, Verb, name, partition_key},
};
use crate::{
    model::{Action, Body, Document, ItemKey, PartitionKeyPath, Result, limits},
    storage::Lane,
    store::{Step, Store},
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
        let options = Options { rate, key_only: false, retention: HOUR };
        rig.send(Request::Create { default: Some(1), options }).unwrap();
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
        self.call(request.send(self.store.clone(), name(0)))
    }

    fn write_largest(&self, id: usize) {
        let document = Document {
            key: ItemKey::new(&partition_key(0), &id.to_string()).unwrap(),
            ttl: None,
            body: Body(vec![b' '; limits::ITEM_BYTES].into()),
            path: PartitionKeyPath::new("/part").unwrap(),
        };
        self.call(self.store.write(&name(0), Action::Create(document).into())).unwrap();
    }

    fn expiration_count(&self) -> u64 {
        self.store.actor().storage.snapshot().unwrap().shard(&name(0)).unwrap().unwrap().state.log.last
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
    let edit = |verb| Request::Write(Edit { key: Key { partition: 0, id: 9 }, verb, etag: None });
    rig.send(edit(Verb::Create(Value { number: 0, ttl: None }))).unwrap();
    // The debt keeps the purge waiting, so that the refusal is all that its step has to commit.
    rig.write_largest(0);
    rig.clock.advance(3 * SECOND);
    assert_eq!(rig.send(edit(Verb::Touch(None))).unwrap_err().reason(), "ITEM_NOT_FOUND");
    assert_eq!(rig.expiration_count(), 0);

    rig.clock.step(-HOUR);
    rig.store = Store::open(rig.disk.boot(), rig.clock.manual.clone().into(), true).unwrap();
    assert_eq!(rig.send(edit(Verb::Touch(None))).unwrap_err().reason(), "ITEM_NOT_FOUND");
}
