//! What a shard should hold. Each item carries its deadline, and a TTL change rewrites them
//! all: the plain way, which the store avoids.

use std::collections::{BTreeMap, HashSet};

use super::{
    Report,
    clock::{Probation, SECOND},
    feed::{History, Made},
    log::Log,
    request::{Edit, Key, Options, THRESHOLD, Value, Verb},
};
use crate::model::{Cause, Item};

/// An outcome, or the reason for a refusal.
pub type Verdict<T> = Result<T, &'static str>;

const NEVER: i64 = i64::MAX;
/// In request units, for items of at most 1 KiB.
const READ: f64 = 1.0;
const WRITE: f64 = 4.95;

/// The rule table.
fn deadline(default: Option<i32>, ttl: Option<i32>, start: i64) -> i64 {
    match (default, ttl) {
        (None, _) | (Some(-1), None) | (Some(_), Some(-1)) => NEVER,
        (Some(seconds), None) | (Some(_), Some(seconds)) => start + i64::from(seconds) * SECOND,
    }
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: Key,
    pub value: Value,
    pub written: i64,
    /// Of the countdown, without and with its postdating.
    pub base: i64,
    pub start: i64,
    /// The era of the probation during which it was written.
    pub era: Option<u64>,
    pub deadline: i64,
    /// Counts the container's writes.
    pub version: u64,
    /// When that was made.
    pub made: i64,
    /// Unknown until the store has shown it.
    pub etag: Option<String>,
}

impl Entry {
    pub fn is(&self, item: &Item, with_body: bool) -> bool {
        let body = if with_body { self.key.json(self.value) } else { String::new() };
        Key::of(&item.header.key) == self.key
            && item.body.0 == body.as_bytes()
            && item.header.update_time.0 == self.written
            && item.deadline.map_or(NEVER, |deadline| deadline.0) == self.deadline
            && self.etag.as_ref().is_none_or(|etag| *etag == item.etag.to_string())
    }
}

/// What a write is dated by.
#[derive(Clone, Copy)]
pub struct Dating {
    /// The step that has held, while a pass that has outlasted it goes on.
    pub held: Option<Probation>,
    pub now: i64,
    pub probation: Option<Probation>,
    /// The shard's first write during a probation that it has not finished with.
    pub since: Option<i64>,
}

pub struct Model {
    /// Tells this container from others of its name.
    pub generation: u64,
    default: Option<i32>,
    /// When it was set.
    default_time: i64,
    pub options: Options,
    pub has_index: [bool; 2],
    /// Live items, and expired ones that have no event yet.
    pub entries: BTreeMap<Key, Entry>,
    versions: u64,
    /// The latest time that an answer or an event has shown to have passed.
    pub floor: i64,
    /// The etags of items that are known to have expired.
    pub lapsed: HashSet<String>,
    pub log: Log,
    pub history: History,
    /// A bucket that only requests draw from, at half the rate: it is empty well before the real one.
    pub tokens: f64,
    pub filled: i64,
}

impl Model {
    pub fn new(generation: u64, default: Option<i32>, options: Options, now: i64) -> Self {
        Self {
            generation,
            default,
            default_time: now,
            options,
            has_index: [false; 2],
            entries: BTreeMap::new(),
            versions: 0,
            floor: now,
            lapsed: HashSet::new(),
            log: Log::default(),
            history: History::default(),
            tokens: 0.0,
            filled: now,
        }
    }

    /// An item that would outlive a probation starts its countdown one step late, and so loses nothing to the jump.
    pub fn start(&self, ttl: Option<i32>, written: i64, probation: Option<Probation>) -> i64 {
        let outlives = |probation: &Probation| {
            ttl != Some(-1) && deadline(self.default, ttl, written).max(self.default_time) > probation.end - SECOND
        };
        written + probation.filter(outlives).map_or(0, |probation| probation.step)
    }

    pub fn is_serverless(&self) -> bool {
        self.options.rate == 0
    }

    pub fn live(&self, now: i64) -> impl Iterator<Item = &Entry> {
        self.entries.values().filter(move |entry| now < entry.deadline)
    }

    pub fn expired(&self, now: i64) -> impl Iterator<Item = &Entry> {
        self.entries.values().filter(move |entry| entry.deadline <= now)
    }

    /// The live items that a new default would expire at once.
    pub fn doomed(&self, default: Option<i32>, now: i64) -> u64 {
        self.live(now).filter(|entry| deadline(default, entry.value.ttl, entry.start) <= now).count() as u64
    }

    /// Notes that a caller was told of the absence of one expired item, or of all.
    pub fn reveal(&mut self, only: Option<Key>, now: i64) {
        let keys = only.map_or(Key { partition: 0, id: 0 }..=Key { partition: u8::MAX, id: 0 }, |key| key..=key);
        for (_, entry) in self.entries.range(keys).filter(|(_, entry)| entry.deadline <= now) {
            self.floor = self.floor.max(entry.deadline);
            self.lapsed.extend(entry.etag.clone());
        }
    }

    pub fn set_default(&mut self, default: Option<i32>, now: i64) {
        (self.default, self.default_time, self.floor) = (default, now, now);
        for entry in self.entries.values_mut().filter(|entry| now < entry.deadline) {
            entry.deadline =
                deadline(default, entry.value.ttl, entry.start).max(now).min(entry.value.expire_at.unwrap_or(NEVER));
        }
        self.reveal(None, now);
    }

    /// Returns how many items were deleted, and what that cost.
    pub fn delete_partition(&mut self, partition: u8, now: i64) -> (u64, f64) {
        let deleted = self.entries.extract_if(.., |key, entry| key.partition == partition && now < entry.deadline);
        let made = |(_, entry)| Made { cause: Cause::Delete, entry, time: now, batch: None, event: None };
        let changes: Vec<Made> = deleted.map(made).collect();
        let count = changes.len();
        self.record(changes);
        (count as u64, (count as f64 * WRITE).max(READ))
    }

    /// Applies all of the edits or none, and returns what each left and what they cost.
    pub fn edit(&mut self, edits: &[Edit], dating: Dating, report: &mut Report) -> Verdict<(Vec<Option<Entry>>, f64)> {
        let mut changed: BTreeMap<Key, Option<Entry>> = BTreeMap::new();
        let (mut results, mut charge, now) = (Vec::new(), 0.0, dating.now);
        self.versions += 1;
        let (mut changes, batch) = (Vec::new(), Some(self.versions));
        for edit @ &Edit { key, verb, is_conditional, ref options } in edits {
            let present = changed.get(&key).map_or(self.entries.get(&key), Option::as_ref);
            let was_there = present.is_some();
            let (live, etag) = (present.filter(|entry| now < entry.deadline).cloned(), &options.etag);
            if options.update_time.is_some_and(|time| time.0 > now) {
                return Err("FUTURE_UPDATE_TIME");
            }
            let value = match (verb, &live) {
                (Verb::Create(value) | Verb::Upsert(value), None) if etag.is_none() => Some(value),
                (_, None) => {
                    self.reveal(Some(key), now);
                    if !options.allow_missing {
                        return Err("ITEM_NOT_FOUND");
                    }
                    charge += READ;
                    results.push(None);
                    continue;
                }
                (_, Some(entry)) if etag.is_some() && *etag != entry.etag => return Err("ETAG_MISMATCH"),
                (_, Some(entry)) if is_conditional && entry.value.number >= THRESHOLD => {
                    return Err("CONDITION_FAILED");
                }
                (Verb::Get, _) => {
                    charge += READ;
                    results.push(live);
                    continue;
                }
                (Verb::Delete, _) => None,
                (Verb::Create(value) | Verb::Replace(value) | Verb::Upsert(value), _) => Some(value),
                (Verb::Touch(ttl @ Some(_)), Some(entry)) if options.keep_etag && ttl != entry.value.ttl => {
                    return Err("INVALID_OPERATION");
                }
                (Verb::Touch(ttl), Some(entry)) => Some(Value { ttl: ttl.or(entry.value.ttl), ..entry.value }),
                (Verb::Increment, Some(entry)) => Some(Value { number: entry.value.number + 1, ..entry.value }),
            };
            let entry = value.map(|value| self.entry(edit, value, live.as_ref(), dating));
            if let (Some(entry), Some(_)) = (&entry, options.update_time) {
                let due =
                    deadline(self.default, entry.value.ttl, entry.base).min(entry.value.expire_at.unwrap_or(NEVER));
                if due <= now || live.as_ref().is_some_and(|live| entry.written < live.written) {
                    report.count("writes skipped", 1);
                    charge += READ;
                    results.push(None);
                    continue;
                }
            }
            if matches!(verb, Verb::Create(_)) && live.is_some() {
                return Err("ITEM_EXISTS");
            }
            report
                .count("writes that were expired at once", entry.iter().filter(|entry| entry.deadline <= now).count());
            charge += if live.is_some() && value.is_some() { 2.0 * WRITE } else { WRITE };
            charge += if options.return_item { READ } else { 0.0 };
            let cause = match (&entry, was_there) {
                (None, _) => Cause::Delete,
                (Some(_), true) => Cause::Replace,
                (Some(_), false) => Cause::Create,
            };
            let shown = entry.clone().or(live).filter(|_| !options.keep_etag);
            changes.extend(shown.map(|entry| Made { cause, entry, time: now, batch, event: None }));
            changed.insert(key, entry.clone());
            results.push(entry);
        }
        self.record(changes);
        for (key, entry) in changed {
            let old = match entry {
                Some(entry) => {
                    self.floor = now;
                    self.entries.insert(key, entry)
                }
                None => self.entries.remove(&key),
            };
            // The commit's events were taken first, and took their items with them.
            check!(Once, old.as_ref().is_none_or(|old| now < old.deadline), "{old:?} was overwritten with no event");
        }
        Ok((results, charge))
    }

    /// What an edit would leave.
    fn entry(&mut self, Edit { key, options, .. }: &Edit, value: Value, live: Option<&Entry>, dating: Dating) -> Entry {
        self.versions += 1;
        let written = options.update_time.map_or(dating.now, |time| time.0);
        let (base, mut start) =
            live.filter(|_| options.keep_deadline).map_or((written, written), |live| (live.base, live.start));
        let mut era = None;
        // A countdown that began before the probation keeps the dating that it has.
        if dating.since.is_some_and(|since| since <= base) || (base == dating.now && !options.keep_deadline) {
            let probation = dating.probation.or(dating.held.filter(|_| start != base));
            (start, era) = (self.start(value.ttl, base, probation), dating.probation.map(|probation| probation.era));
        }
        let deadline =
            deadline(self.default, value.ttl, start).max(self.default_time).min(value.expire_at.unwrap_or(NEVER));
        let kept = live.filter(|_| options.keep_etag).map(|live| (live.version, live.made, live.etag.clone()));
        let (version, made, etag) = kept.unwrap_or((self.versions, dating.now, None));
        Entry { key: *key, value, written, base, start, era, deadline, version, made, etag }
    }

    pub fn spend(&mut self, charge: f64, now: i64) {
        let rate = f64::from(self.options.rate) / 2.0;
        let earned = rate * (now - self.filled).max(0) as f64 / SECOND as f64;
        (self.tokens, self.filled) = ((self.tokens + earned).min(rate) - charge, self.filled.max(now));
    }
}
