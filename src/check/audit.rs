//! Verifies the invariants between a shard's records, and works out the consistent shard that they add up to.
//!
//! A source gives each shard's change feed, its items, then its events in order, and then its leases.
//! The feed is verified, and not salvaged: a salvaged shard begins it again from its items.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    finding::{Finding, Report, Summary},
    salvage::Salvage,
};
use crate::{
    model::{
        Body, Document, Event, FeedEntry, Header, ItemKey, Items, Lease, Name, NewContainer, PartitionKey, Position,
        Result, SecondaryIndex, Sequence, SettingsUpdate, Shard, ShardName, State, Subscription, Timestamp, quote,
    },
    query::entry::Entries,
    storage::{Changes, LeaseChange},
    store::restore::load_item,
};

pub struct Audit<'a> {
    report: &'a mut dyn Report,
    salvage: Option<Salvage>,
    now: Timestamp,
    /// For each container so far, one of its shards, and the numbers of all that have been seen.
    containers: BTreeMap<Name, (Shard, BTreeSet<u8>)>,
    summary: Summary,
}

/// Which of a shard's own records were lost, and are stood in for by those of [`Audit::stand_in`].
#[derive(Clone, Copy, Default)]
pub struct Lost {
    pub settings: bool,
    pub state: bool,
}

/// One shard, while its records are being read.
pub struct Tally {
    stated: Shard,
    lost: Lost,
    /// The shard that holds just the sound records so far.
    kept: Shard,
    /// These count the damaged items too.
    seen: Items,
    seen_events: u64,
    /// The count and the bytes of the change log.
    seen_changes: (u64, u64),
    /// The events before the log's start, which only a lease may keep, and whether one was found.
    held: BTreeMap<Sequence, (Event, bool)>,
    broken: BTreeSet<&'static str>,
}

impl Tally {
    /// Whether all the records that the shard counts have been seen.
    pub fn is_complete(&self) -> bool {
        let leases = |shard: &Shard| {
            shard.subscriptions.iter().map(|each| each.lease_count + each.dead_letters.count).sum::<u64>()
        };
        let State { items, log, feed, .. } = &self.stated.state;
        !self.lost.state
            && self.seen_changes.0 == feed.log.map_or(0, |log| log.count)
            && (self.seen.count, self.seen_events, leases(&self.kept))
                == (items.count, log.stored_count, leases(&self.stated))
    }

    /// Whether an item with a sound body is listed under just the right values, in the indexes that are complete.
    pub fn is_indexed_by(&self, header: &Header, body: &Body, listed: &[Vec<u8>]) -> bool {
        let settings = &self.stated.settings;
        let index = |value: &[u8]| settings.indexes.iter().find(|index| value.first() == Some(&index.id));
        let is_complete = |value: &&Vec<u8>| index(value).is_some_and(SecondaryIndex::is_complete);
        let expected = || Entries::of(settings, header, body).values;
        self.lost.settings
            || (listed.iter().all(|value| index(value).is_some())
                && (settings.indexes.is_empty()
                    || expected().iter().filter(is_complete).eq(listed.iter().filter(is_complete))))
    }

    /// The shard, unless some of its own records are lost.
    pub fn stated(&self) -> Option<&Shard> {
        (!self.lost.settings && !self.lost.state).then_some(&self.stated)
    }

    fn require(&mut self, holds: bool, otherwise: &'static str) {
        self.broken.extend((!holds && !self.lost.state).then_some(otherwise));
    }

    fn note_revisions(&mut self, header: &Header) {
        let is_given_out =
            header.body_revision <= header.revision && header.revision <= self.stated.state.last_revision;
        self.require(is_given_out, "it has a revision that it has not given out");
        self.kept.state.last_revision = self.kept.state.last_revision.max(header.revision).max(header.body_revision);
    }

    fn matches(&self, header: &Header, body: &Body) -> bool {
        // Without the settings, it is not known where the partition key is.
        let parse = || Document::parse_leniently(body.text()?, &self.stated.settings.schema);
        let agrees =
            |found: Document| (&found.key, found.ttl, found.expire_at) == (&header.key, header.ttl, header.expire_at);
        body.0.len() == header.bytes as usize && (self.lost.settings || parse().is_ok_and(agrees))
    }
}

impl<'a> Audit<'a> {
    pub fn new(report: &'a mut dyn Report, salvage: Option<Salvage>, now: Timestamp) -> Self {
        Self { report, salvage, now, containers: BTreeMap::new(), summary: Summary::default() }
    }

    /// Reports a finding about a file, or with `tally` about a container.
    pub fn found(&mut self, tally: Option<&Tally>, item: Option<&ItemKey>, message: impl Into<String>) {
        let container = tally.map(|tally| tally.kept.name().container.clone());
        self.summary.finding_count += 1;
        self.report.found(Finding { container, item: item.cloned(), message: message.into() });
    }

    /// An empty shard, with the TTL off so that nothing expires by a rule that is not known.
    pub fn stand_in(&self, id: u64) -> Shard {
        Shard::new(stand_in_name(id), &NewContainer::default(), id, self.now)
    }

    pub fn begin(&mut self, stated: Shard, lost: Lost) -> Tally {
        let (mut kept, seen) = (stated.clone(), State::new(0, self.now).items);
        Arc::make_mut(&mut kept.settings).restart_passes();
        let log = &mut kept.state.log;
        (kept.state.items, log.last, log.stored_count, log.stored_bytes) = (seen, log.deleted, 0, 0);
        for subscription in kept.subscriptions_mut() {
            (subscription.lease_count, subscription.lease_head) = (0, Position::END);
            (subscription.unattempted_count, subscription.dead_letters.count) = (0, 0);
        }
        let (sibling, numbers) =
            self.containers.entry(stated.name().container.clone()).or_insert_with(|| (stated.clone(), BTreeSet::new()));
        let is_taken = sibling.container_id() != stated.container_id() || !numbers.insert(stated.name().number);
        if is_taken {
            let settings = Arc::make_mut(&mut kept.settings);
            (settings.name, Arc::make_mut(&mut settings.schema).shard_count) = (stand_in_name(stated.id()), 1);
        }
        let (held, broken) = Default::default();
        let tally = Tally { stated, lost, kept, seen, seen_events: 0, seen_changes: (0, 0), held, broken };
        let findings = [
            (is_taken, &*format!("its name, {}, is another container's too", quote(&tally.stated.name().container))),
            (lost.settings, "its settings are lost, so it has this name, the partition key path /id and no TTL"),
            (lost.state, "its counters are lost, so it is not known whether items are missing"),
            (tally.stated.settings.restoring, "a restore into it has not finished"),
        ];
        findings.into_iter().filter(|(holds, _)| *holds).for_each(|(_, text)| self.found(Some(&tally), None, text));
        tally
    }

    /// `body` is the one that only this entry keeps, if that can be read. An empty one was lost earlier.
    pub fn change(&mut self, tally: &mut Tally, entry: &FeedEntry, body: Option<&Body>) {
        let State { feed, last_revision, log, .. } = tally.stated.state;
        tally.require(entry.number <= last_revision, "a change has a number that it has not given out");
        tally.kept.state.last_revision = tally.kept.state.last_revision.max(entry.number);
        if !feed.has_logged(entry) {
            return tally.require(entry.is_write(), "it keeps a delete or an expiry that has left its change log");
        }
        tally.require(entry.event.is_none_or(|event| log.deleted < event), "a change has lost its expiration");
        let bytes = entry.kept_body().map(|kept| kept.bytes as usize);
        tally.seen_changes = (tally.seen_changes.0 + 1, tally.seen_changes.1 + bytes.unwrap_or(0) as u64);
        if bytes.is_some_and(|bytes| body.is_none_or(|body| ![0, bytes].contains(&body.0.len()))) {
            let message = format!("the version that change {} ended has lost its JSON", entry.number);
            self.found(Some(tally), Some(&entry.item.key), message);
        }
    }

    /// `body` is `None` if it cannot be read.
    pub fn item(&mut self, tally: &mut Tally, header: Header, body: Option<Body>) -> Result<()> {
        self.report.advance();
        tally.seen.add(&header);
        tally.note_revisions(&header);
        let is_after_head =
            header.positions().all(|(index, position)| tally.stated.state.items.first(index) <= position);
        let is_in_its_shard =
            tally.stated.settings.schema.shard_of(header.key.as_bytes()) == tally.stated.name().number;
        tally.require(is_in_its_shard, "an item is in the wrong shard");
        tally.require(is_after_head, "an item lies before the head of its expiry index");
        let Some(body) = body.filter(|body| tally.matches(&header, body)) else {
            self.found(Some(tally), Some(&header.key), "the item is lost, as its JSON is damaged");
            return Ok(());
        };
        tally.kept.add_item(&header);
        self.keep(tally, header.reply_bytes(), |changes| load_item(changes, header, body))
    }

    /// An empty body stands for one that was lost earlier, which a subscriber is told, and is no finding.
    pub fn event(&mut self, tally: &mut Tally, event: Event, body: Option<Body>) -> Result<()> {
        self.report.advance();
        if tally.lost.state && tally.seen_events == 0 {
            start_log(&mut tally.kept.state, event.sequence.saturating_sub(1));
        }
        tally.seen_events += 1;
        // One from `fill_log` has no item, and so no revision.
        if !event.item.key.id().is_empty() {
            tally.note_revisions(&event.item);
        }
        tally.require(event.sequence <= tally.stated.state.log.last, "an expiration lies past the end of its log");
        if event.sequence <= tally.kept.state.log.deleted {
            tally.held.insert(event.sequence, (event.clone(), false));
        }
        self.fill_log(tally, event.sequence.saturating_sub(1))?;
        let body = body.filter(|body| body.0.is_empty() || tally.matches(&event.item, body)).unwrap_or_else(|| {
            let message = format!("expiration {} has lost its JSON, and will come as damaged", event.sequence);
            self.found(Some(tally), Some(&event.item.key), message);
            Body::default()
        });
        self.keep_event(tally, event, body)
    }

    pub fn lease(&mut self, tally: &mut Tally, subscription: u64, lease: Lease) -> Result<()> {
        self.end_log(tally)?;
        let Lease { sequence, .. } = lease;
        let has_event = sequence > tally.kept.state.log.deleted || tally.held.contains_key(&sequence);
        let owns = |each: &Subscription| {
            each.dead_letters.id == subscription || (each.id == subscription && sequence <= each.delivered)
        };
        let Some(index) = tally.kept.subscriptions.iter().position(owns).filter(|_| has_event) else {
            tally.broken.insert("a lease has no subscription, or no expiration that was handed out");
            return Ok(());
        };
        let (stated, kept) = (&tally.stated.subscriptions[index], &mut tally.kept.subscriptions_mut()[index]);
        let is_after_heads = if kept.id == subscription {
            kept.count_lease(None, Some(&lease));
            stated.first_lease <= sequence && stated.lease_head <= lease.position()
        } else {
            (kept.dead_letters.count, kept.dead_letters.first) =
                (kept.dead_letters.count + 1, kept.dead_letters.first.min(sequence));
            stated.dead_letters.first <= sequence
        };
        tally.require(is_after_heads, "a lease lies before the first that its subscription knows of");
        tally.held.entry(sequence).and_modify(|(_, is_leased)| *is_leased = true);

        let change = LeaseChange { subscription, old: None, new: Some(lease) };
        self.keep(tally, size_of_val(&change), |changes| changes.leases.push(change))
    }

    pub fn end(&mut self, mut tally: Tally) -> Result<()> {
        self.end_log(&mut tally)?;
        let unneeded: Vec<Event> = std::mem::take(&mut tally.held)
            .into_values()
            .filter(|(_, is_leased)| !is_leased)
            .map(|held| held.0)
            .collect();
        tally.require(unneeded.is_empty(), "it keeps an expiration that is past retention and has no lease");
        self.compare(&mut tally);
        tally.kept.restart_feed();

        let Shard { settings, state, .. } = &mut tally.kept;
        unneeded.iter().for_each(|event| state.log.remove(event));
        self.summary.container_count +=
            u64::from(settings.name.number == 0 && !settings.name.container.is_database_record());
        self.summary.item_count += state.items.count;
        self.summary.event_count += state.log.stored_count;
        // Numbers that lost records had will be given out again, so their etags and cursors must not match.
        Arc::make_mut(settings).epochs.begin(rand::random(), state.last_revision, state.log.last);
        let Some(salvage) = &mut self.salvage else { return Ok(()) };
        salvage.commit(&tally.kept)?;
        salvage.add(&tally.kept, 0, |changes| changes.removed_events = unneeded)?;
        salvage.commit(&tally.kept)
    }

    pub fn finish(mut self) -> Result<Summary> {
        for (sibling, numbers) in self.containers.clone().into_values() {
            for number in (0..sibling.settings.schema.shard_count).filter(|number| !numbers.contains(number)) {
                let tally = self.begin(empty_like(&sibling, number, self.now), Lost::default());
                self.found(
                    Some(&tally),
                    None,
                    format!("its shard {number} is lost, and an empty one stands in for it"),
                );
                self.end(tally)?;
            }
        }
        self.salvage.map_or(Ok(()), Salvage::finish).map(|()| self.summary)
    }

    /// Reports where the shard's counters disagree with its records, and mends the rest of its state.
    fn compare(&mut self, tally: &mut Tally) {
        let (stated, seen, kept) = (tally.stated.state, tally.seen, tally.kept.state);
        let mut findings = Vec::new();
        if stated.items.count != seen.count && !tally.lost.state {
            findings.push(format!("it counts {} items, and {} were found", stated.items.count, seen.count));
        } else {
            let agree = (stated.items.bytes, stated.items.index_counts) == (seen.bytes, seen.index_counts);
            tally.require(agree, "its items' sizes or deadlines disagree with its counters");
        }
        if stated.log.stored_count != tally.seen_events && !tally.lost.state {
            let (counted, found) = (stated.log.stored_count, tally.seen_events);
            findings.push(format!("it counts {counted} stored expirations, and {found} were found"));
        } else {
            tally
                .require(stated.log.stored_bytes == kept.log.stored_bytes, "its log's size disagrees with its counter");
        }
        let changes = stated.feed.log.map_or((0, 0), |log| (log.count, log.body_bytes));
        tally.require(changes == tally.seen_changes, "its change log disagrees with its counters");
        let is_in_order = stated.log.deleted <= stated.log.trimmed && stated.log.trimmed <= stated.log.last;
        tally.require(is_in_order, "its log's positions are out of order");
        tally.kept.state.log.trimmed = kept.log.trimmed.clamp(kept.log.deleted, kept.log.last);

        for (index, stated) in tally.stated.subscriptions.clone().iter().enumerate() {
            let is_in_log = (kept.log.deleted..=tally.stated.state.log.last).contains(&stated.delivered);
            tally.require(stated.deleted || is_in_log, "a subscription's position is outside its log");
            tally.kept.state.last_revision = tally.kept.state.last_revision.max(stated.id);
            let subscription = &mut tally.kept.subscriptions_mut()[index];
            subscription.delivered = subscription.delivered.max(kept.log.deleted);
            if stated.dead_letters.count != subscription.dead_letters.count {
                let (name, counted, found) =
                    (quote(&stated.name), stated.dead_letters.count, subscription.dead_letters.count);
                findings.push(format!("the subscription {name} counts {counted} dead letters, and {found} were found"));
            }
            if stated.lease_count != subscription.lease_count {
                let (name, counted, found) = (quote(&stated.name), stated.lease_count, subscription.lease_count);
                findings.push(format!(
                    "the subscription {name} counts {counted} unacknowledged deliveries, and {found} were found"
                ));
            }
        }
        tally.kept.state.last_revision = tally.kept.state.last_revision.max(tally.kept.settings.revision);
        findings.extend(tally.broken.iter().map(ToString::to_string));
        findings.into_iter().for_each(|message| self.found(Some(tally), None, message));
    }

    fn end_log(&mut self, tally: &mut Tally) -> Result<()> {
        let delivered = tally.stated.subscriptions.iter().map(|subscription| subscription.delivered);
        let last = delivered.fold(tally.stated.state.log.last, Sequence::max);
        if tally.lost.state && tally.seen_events == 0 {
            start_log(&mut tally.kept.state, last);
        }
        self.fill_log(tally, last)
    }

    /// A log has no gaps. Each missing event up to `last` is replaced by one that is damaged and has an empty
    /// id, so a subscriber learns of the loss, and later cursors keep their meaning.
    fn fill_log(&mut self, tally: &mut Tally, last: Sequence) -> Result<()> {
        let (first, time) = (tally.kept.state.log.last + 1, tally.kept.state.log.last_time);
        if first <= last {
            self.found(Some(tally), None, format!("the expirations {first} to {last} are lost"));
        }
        for sequence in first..=last {
            let key = ItemKey::from_bytes(&PartitionKey::Null.prefix());
            // A body is stored under its revision, and no item has one from the top of the range.
            let item = Header { body_revision: i64::MAX.unsigned_abs() - sequence, ..Header::new(key, 0, time, 1) };
            let event = Event { sequence, item, deadline: time, record_time: time, has_body: true };
            self.keep_event(tally, event, Body::default())?;
        }
        Ok(())
    }

    fn keep_event(&mut self, tally: &mut Tally, event: Event, body: Body) -> Result<()> {
        let State { log, floor, .. } = &mut tally.kept.state;
        log.add(&event);
        (log.last, log.last_time) = (log.last.max(event.sequence), log.last_time.max(event.record_time));
        *floor = event.record_time.max(*floor);
        self.keep(tally, event.reply_bytes(), |changes| changes.restored_events.push((event, body)))
    }

    fn keep(&mut self, tally: &Tally, bytes: usize, change: impl FnOnce(&mut Changes)) -> Result<()> {
        self.salvage.as_mut().map_or(Ok(()), |salvage| salvage.add(&tally.kept, bytes, change))
    }
}

fn stand_in_name(id: u64) -> ShardName {
    Name::from(format!("salvaged-{id:016x}")).shard(0)
}

/// Another shard of the same container, with its settings and subscriptions.
fn empty_like(sibling: &Shard, number: u8, now: Timestamp) -> Shard {
    let settings = &sibling.settings;
    let others = SettingsUpdate {
        definition: Some(settings.definition.clone()),
        throughput: Some(settings.throughput),
        key_only_events: Some(settings.key_only_events),
        event_retention: Some(settings.event_retention),
        change_feed: Some(settings.change_feed),
    };
    let container = NewContainer {
        schema: settings.schema.clone(),
        default_ttl: settings.policy.default_ttl(),
        others,
        indexes: Vec::new(),
    };
    let mut shard = Shard::new(settings.name.container.shard(number), &container, sibling.container_id(), now);
    // Its etags and cursors must not be those that the lost shard gave out.
    Arc::make_mut(&mut shard.settings).epochs.begin(rand::random(), 0, 0);
    shard.indexes_mut().clone_from(&settings.indexes);
    for subscription in sibling.live_subscriptions() {
        let new = Subscription::new(shard.state.next_revision(), subscription.name.clone(), 0, now);
        shard.subscriptions_mut().push(Subscription { options: subscription.options.clone(), ..new });
    }
    shard
}

/// Says that nothing up to `sequence` is stored.
fn start_log(state: &mut State, sequence: Sequence) {
    (state.log.deleted, state.log.trimmed, state.log.last) = (sequence, sequence, sequence);
}
