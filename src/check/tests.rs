//! Breaks each invariant beneath the checksums. The simulation shows that a sound store has no findings, and
//! `tests/suite/cli/check.rs` damages real files.

use std::sync::Arc;

use prost::Message;

use super::{Finding, Report, audit::Audit, directory};
use crate::{
    model::{
        Cause, ChangeFeed, Document, Event, FeedEntry, Lease, NewContainer, Position, SettingsUpdate, Shard,
        Subscription, Timestamp, Ttl,
    },
    storage::{
        Changes, Effect, ItemChange, LeaseChange,
        embedded::{
            disk::Inspection,
            engine::{Engine, View, Write},
            layout,
            memory::Memory,
        },
        records::HeaderRecord,
    },
};

const ID: u64 = 7;
const NOW: Timestamp = Timestamp(1000);

impl Report for Vec<Finding> {
    fn found(&mut self, finding: Finding) {
        self.push(finding);
    }
}

pub fn findings(view: Arc<dyn View>) -> Vec<Finding> {
    let mut findings = Vec::new();
    directory::check(&Inspection::of(view), Audit::new(&mut findings, None, NOW)).unwrap();
    findings
}

/// A shard with the item `a`, the expirations 1 and 2, and a lease on the first.
fn sound() -> Changes {
    let container = NewContainer { default_ttl: Some(Ttl::NEVER), ..Default::default() };
    let mut shard = Shard::new("c".into(), &container, ID, NOW);
    let mut changes = Changes::new(Arc::new(shard.clone()), Effect::Durable);
    for (id, sequence) in [("a", 0), ("b", 1), ("c", 2)] {
        let document = Document::parse(format!(r#"{{"id":"{id}"}}"#), &shard.settings.schema).unwrap();
        let (item, body) = (document.header(shard.state.next_revision(), NOW), document.body);
        if sequence == 0 {
            shard.add_item(&item);
            changes.items.push(ItemChange { old: None, new: Some(item), body: Some(body) });
        } else {
            let event = Event { sequence, item, deadline: NOW, record_time: NOW, has_body: true };
            shard.state.log.add(&event);
            shard.state.log.last = sequence;
            changes.restored_events.push((event, body));
        }
    }
    let (id, lease) = (shard.state.next_revision(), Lease::new(1, 1, NOW));
    let mut subscription = Subscription::new(id, "s".to_owned().into(), 1, NOW);
    subscription.count_lease(None, Some(&lease));
    shard.subscriptions_mut().push(subscription);
    changes.leases.push(LeaseChange { subscription: id, old: None, new: Some(lease) });
    Changes { shard: Arc::new(shard), ..changes }
}

fn messages(changes: &Changes, afterwards: Vec<Write>) -> String {
    let (engine, mut writes) = (Memory::default(), Vec::new());
    layout::translate(changes, None, &mut writes);
    engine.commit(writes).unwrap();
    engine.commit(afterwards).unwrap();
    findings(engine.view()).into_iter().map(|finding| finding.message + "\n").collect()
}

#[test]
fn counters_that_disagree_with_the_records_are_found() {
    assert_eq!(messages(&sound(), Vec::new()), "");
    type Break = fn(&mut Shard);
    let cases: [(Break, &str); _] = [
        (|shard| shard.state.items.count = 2, "counts 2 items, and 1 were found"),
        (|shard| shard.state.items.bytes += 1, "sizes or deadlines disagree"),
        (|shard| shard.state.items.heads[0] = Position::END, "before the head of its expiry index"),
        (|shard| shard.state.last_revision = 2, "has not given out"),
        (|shard| shard.state.log.last = 1, "past the end of its log"),
        (|shard| shard.state.log.last = 4, "expirations 3 to 4 are lost"),
        (|shard| shard.state.log.trimmed = 3, "out of order"),
        (|shard| shard.state.log.stored_bytes = 0, "log's size disagrees"),
        (|shard| (shard.state.log.deleted, shard.state.log.trimmed) = (2, 2), "past retention and has no lease"),
        (|shard| shard.subscriptions_mut()[0].lease_count = 2, "counts 2 unacknowledged deliveries, and 1"),
        (|shard| shard.subscriptions_mut()[0].dead_letters.count = 1, "counts 1 dead letters, and 0"),
        (|shard| Arc::make_mut(&mut Arc::make_mut(&mut shard.settings).schema).shard_count = 2, "its shard 1 is lost"),
        (|shard| Arc::make_mut(&mut Arc::make_mut(&mut shard.settings).schema).shard_count = 64, "in the wrong shard"),
        (|shard| shard.subscriptions_mut()[0].delivered = 0, "no expiration that was handed out"),
        (|shard| shard.subscriptions_mut()[0].first_lease = 2, "before the first that its subscription knows of"),
    ];
    for (spoil, expected) in cases {
        let mut changes = sound();
        spoil(Arc::make_mut(&mut changes.shard));
        let found = messages(&changes, Vec::new());
        assert!(found.contains(expected), "{expected}: {found}");
    }
}

#[test]
fn keys_that_disagree_with_each_other_are_found() {
    let changes = sound();
    let (header, lease) = (changes.items[0].new.clone().unwrap(), changes.leases[0].clone());
    let (index, position) = header.ttl_position().unwrap();
    let indexed = layout::index(ID, index);
    let cases = [
        (indexed.clone().position(position).remove(), "missing from its expiry index"),
        (indexed.position(position.next()).add(HeaderRecord::from(&header).encode_to_vec()), "an expiry index has"),
        (layout::item(ID, &header.key).remove(), "a version of the item that is not stored"),
        (layout::body(ID, header.revision).set(r#"{"id":"b"}"#), "the item is lost"),
        (layout::body(ID, 99).add("{}"), "refers to 1 of its bodies"),
        (layout::event(ID, 1).remove(), "expirations 1 to 1 are lost"),
        (layout::returns(ID, lease.subscription).position(lease.new.unwrap().position()).remove(), "by return time"),
        (layout::Table::Shards.of(ID).push(&[layout::SETTINGS]).remove(), "its settings are lost"),
        (layout::Table::Shards.of(ID).push(&[layout::STATE]).remove(), "its counters are lost"),
    ];
    for (write, expected) in cases {
        let found = messages(&changes, vec![write]);
        assert!(found.contains(expected), "{expected}: {found}");
    }
}

/// A shard that keeps all versions, whose item was created as revision 2 and replaced as revision 3.
fn with_feed() -> Changes {
    let others = SettingsUpdate { change_feed: Some(ChangeFeed::AllVersions), ..Default::default() };
    let mut shard = Shard::new("c".into(), &NewContainer { others, ..Default::default() }, ID, NOW);
    let mut changes = Changes::new(Arc::new(shard.clone()), Effect::Durable);
    let (document, mut ended) = (Document::parse(r#"{"id":"a"}"#, &shard.settings.schema).unwrap(), None);
    for cause in [Cause::Create, Cause::Replace] {
        let number = shard.state.next_revision();
        let item = document.header(number, NOW);
        let ended = ended.replace((&item).into());
        let entry = FeedEntry { number, batch: number, cause, time: NOW, item, deadline: None, ended, event: None };
        shard.state.feed.log.as_mut().unwrap().add(&entry);
        changes.feed.added.push(entry);
    }
    changes.feed.added_bodies.push((2, document.body.clone()));
    let item = document.header(3, NOW);
    shard.add_item(&item);
    changes.items.push(ItemChange { old: None, new: Some(item), body: Some(document.body) });
    Changes { shard: Arc::new(shard), ..changes }
}

#[test]
fn a_change_feed_that_disagrees_with_the_items_is_found() {
    let (changes, entry) = (with_feed(), |number| layout::Table::Feed.of(ID).number(number));
    assert_eq!(messages(&changes, Vec::new()), "");
    for (write, expected) in [
        (entry(3).remove(), "the item is missing from its change feed"),
        (entry(2).remove(), "its change log disagrees with its counters"),
        (entry(2).set(vec![0xff]), "an entry of its change feed is damaged"),
        (entry(1).add(Vec::new()), "entries that belong to no item"),
        (layout::body(ID, 2).remove(), "the version that change 3 ended has lost its JSON"),
    ] {
        let found = messages(&changes, vec![write]);
        assert!(found.contains(expected), "{expected}: {found}");
    }
}
