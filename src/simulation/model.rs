//! What a container should hold. Each item carries its deadline, and a TTL change rewrites them
//! all: the plain way, which the store avoids.

use std::collections::{BTreeMap, HashSet};

use super::{
    clock::{Probation, SECOND},
    log::Log,
    request::{Edit, Key, Options, Value, Verb},
};
use crate::model::Item;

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
    /// Of the countdown.
    pub start: i64,
    /// The era of the probation during which it was written.
    pub era: Option<u64>,
    pub deadline: i64,
    /// Counts the container's writes.
    pub version: u64,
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
            && self.etag.as_ref().is_none_or(|etag| *etag == item.etag)
    }
}

pub struct Model {
    /// Tells this container from others of its name.
    pub generation: u64,
    default: Option<i32>,
    pub options: Options,
    /// Live items, and expired ones that have no event yet.
    pub entries: BTreeMap<Key, Entry>,
    versions: u64,
    /// The latest time that an answer or an event has shown to have passed.
    pub floor: i64,
    /// The etags of items that are known to have expired.
    pub lapsed: HashSet<String>,
    pub log: Log,
    /// A bucket that only requests draw from, at half the rate: it is empty well before the real one.
    pub tokens: f64,
    pub filled: i64,
}

impl Model {
    pub fn new(generation: u64, default: Option<i32>, options: Options, now: i64) -> Self {
        Self {
            generation,
            default,
            options,
            entries: BTreeMap::new(),
            versions: 0,
            floor: now,
            lapsed: HashSet::new(),
            log: Log::default(),
            tokens: 0.0,
            filled: now,
        }
    }

    /// An item that would outlive a probation starts its countdown one step late, and so loses nothing to the jump.
    pub fn start(&self, ttl: Option<i32>, written: i64, probation: Option<Probation>) -> i64 {
        let outlives =
            |probation: &Probation| ttl != Some(-1) && deadline(self.default, ttl, written) > probation.end - SECOND;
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

    pub fn set_default(&mut self, default: Option<i32>, force: bool, now: i64) -> Verdict<()> {
        if !force && self.doomed(default, now) > 0 {
            return Err("WOULD_EXPIRE_ITEMS");
        }
        (self.default, self.floor) = (default, now);
        for entry in self.entries.values_mut().filter(|entry| now < entry.deadline) {
            entry.deadline = deadline(default, entry.value.ttl, entry.start).max(now);
        }
        self.reveal(None, now);
        Ok(())
    }

    /// Applies all of the edits or none, and returns what each left and what they cost.
    pub fn edit(
        &mut self,
        edits: &[Edit],
        now: i64,
        probation: Option<Probation>,
    ) -> Verdict<(Vec<Option<Entry>>, f64)> {
        let mut changed: BTreeMap<Key, Option<Entry>> = BTreeMap::new();
        let (mut results, mut charge) = (Vec::new(), 0.0);
        for &Edit { key, verb, ref etag } in edits {
            let present = changed.get(&key).map_or(self.entries.get(&key), Option::as_ref);
            let live = present.filter(|entry| now < entry.deadline).cloned();
            let value = match (verb, &live) {
                (Verb::Create(value) | Verb::Upsert(value), None) if etag.is_none() => Some(value),
                (_, None) => {
                    self.reveal(Some(key), now);
                    return Err("ITEM_NOT_FOUND");
                }
                (_, Some(entry)) if etag.is_some() && *etag != entry.etag => return Err("ETAG_MISMATCH"),
                (Verb::Create(_), _) => return Err("ITEM_EXISTS"),
                (Verb::Get, _) => {
                    charge += READ;
                    results.push(live);
                    continue;
                }
                (Verb::Delete, _) => None,
                (Verb::Replace(value) | Verb::Upsert(value), _) => Some(value),
                (Verb::Touch(ttl), Some(entry)) => Some(Value { ttl: ttl.or(entry.value.ttl), ..entry.value }),
                (Verb::Increment, Some(entry)) => Some(Value { number: entry.value.number + 1, ..entry.value }),
            };
            charge += if live.is_some() && value.is_some() { 2.0 * WRITE } else { WRITE };
            self.versions += 1;
            let entry = value.map(|value| {
                let (start, era) = (self.start(value.ttl, now, probation), probation.map(|probation| probation.era));
                let deadline = deadline(self.default, value.ttl, start);
                Entry { key, value, written: now, start, era, deadline, version: self.versions, etag: None }
            });
            changed.insert(key, entry.clone());
            results.push(entry);
        }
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

    pub fn spend(&mut self, charge: f64, now: i64) {
        let rate = f64::from(self.options.rate) / 2.0;
        let earned = rate * (now - self.filled).max(0) as f64 / SECOND as f64;
        (self.tokens, self.filled) = ((self.tokens + earned).min(rate) - charge, self.filled.max(now));
    }
}
