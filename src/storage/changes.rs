//! What one commit does to one shard.

use std::sync::Arc;

use crate::model::{
    Body, Error, Event, FeedEntry, Header, ItemKey, Lease, Result, Revision, Settings, Shard, Subscription, Timestamp,
};

/// The changes apply in the order of the fields.
#[derive(Debug)]
pub struct Changes {
    /// The shard as the commit leaves it.
    pub shard: Arc<Shard>,
    pub effect: Effect,
    /// For `Storage::overdue`.
    pub wake_time: Option<Timestamp>,
    /// Each moves a stored item into the log.
    pub expirations: Vec<Event>,
    /// At most one for each key.
    pub items: Vec<ItemChange>,
    /// At most one for each key. No other change touches the secondary indexes.
    pub entries: Vec<EntryChange>,
    /// Events that a restore brings along.
    pub restored_events: Vec<(Event, Body)>,
    pub removed_events: Vec<Event>,
    /// At most one for each lease.
    pub leases: Vec<LeaseChange>,
    pub feed: FeedChanges,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Only hints and statistics changed, in the shard's own records. A crash may lose that.
    Hint,
    Durable,
    /// Removes the shard and all that it holds.
    Delete,
}

#[derive(Clone, Debug)]
pub struct ItemChange {
    pub old: Option<Header>,
    pub new: Option<Header>,
    /// The body of `new`, unless that keeps the body of `old`.
    pub body: Option<Body>,
}

/// Replaces all that one item has in the secondary indexes.
#[derive(Clone, Debug)]
pub struct EntryChange {
    pub key: ItemKey,
    /// The item's body revision before the commit, if it was stored.
    pub old: Option<Revision>,
    /// Its body revision after the commit, if it is still stored.
    pub new: Option<Revision>,
    /// In order and distinct. No value is a prefix of another, here or in any other item.
    pub values: Vec<Vec<u8>>,
}

#[derive(Debug, Default)]
pub struct FeedChanges {
    /// Each replaces any entry of its number.
    pub added: Vec<FeedEntry>,
    /// The numbers of entries, which need not exist. None is among those added.
    pub removed: Vec<Revision>,
    /// Bodies that the log keeps, and that no stored item has had: a restore's, or those that the commit wrote and
    /// ended too. Each comes with its revision.
    pub added_bodies: Vec<(Revision, Body)>,
    /// The entries that leave the log, and so let go of their bodies.
    pub trimmed: Vec<FeedEntry>,
}

#[derive(Clone, Debug)]
pub struct LeaseChange {
    /// The id of a subscription, or of its dead letters.
    pub subscription: u64,
    pub old: Option<Lease>,
    pub new: Option<Lease>,
}

impl Changes {
    pub fn new(shard: Arc<Shard>, effect: Effect) -> Self {
        let (expirations, items, entries, restored_events, removed_events, leases, feed) = Default::default();
        Self {
            shard,
            effect,
            wake_time: None,
            expirations,
            items,
            entries,
            restored_events,
            removed_events,
            leases,
            feed,
        }
    }

    /// Whether the body of an item that is overwritten or deleted must stay, for the change feed's log.
    pub fn keeps_ended_bodies(&self) -> bool {
        self.shard.is_logging()
    }

    /// The stored items whose bodies stay so.
    pub fn ended_bodies(&self) -> impl Iterator<Item = &Header> {
        let items = if self.keeps_ended_bodies() { &self.items[..] } else { &[] };
        items.iter().filter(|change| change.new.is_none() || change.body.is_some()).flat_map(|change| &change.old)
    }

    /// Refuses changes that would give out a revision or a sequence number again, or take the time
    /// floor back. Bodies are found by revision, so a reused one would show another item's body.
    pub fn check_follows(&self, stored: Option<&Shard>) -> Result<()> {
        // A restore brings along the numbers that its records were given.
        let Some(stored) = stored.filter(|stored| !stored.settings.restoring) else { return Ok(()) };
        let (before, after) = (&stored.state, &self.shard.state);
        let is_fresh = |revision| before.last_revision < revision && revision <= after.last_revision;
        let has_fresh_revisions = |ItemChange { old, new, body }: &ItemChange| match (old, new, body) {
            (_, None, _) => true,
            (_, Some(new), Some(_)) => is_fresh(new.revision) && is_fresh(new.body_revision),
            (old, Some(new), None) => old.as_ref().is_some_and(|old| {
                old.body_revision == new.body_revision && (old.revision == new.revision || is_fresh(new.revision))
            }),
        };
        let sequences = self.expirations.iter().map(|event| event.sequence);
        let fault = if self.shard.id() != stored.id() {
            "replace another shard"
        } else if self.effect == Effect::Delete {
            return Ok(());
        } else if after.last_revision < before.last_revision || !self.items.iter().all(has_fresh_revisions) {
            "reuse a revision"
        } else if after.log.last < before.log.last || !sequences.eq(before.log.last + 1..=after.log.last) {
            "reuse or skip a sequence number"
        } else if after.floor < before.floor {
            "take the time back"
        } else {
            return Ok(());
        };
        Err(Error::internal(format!("a commit was refused, because it would {fault}")))
    }

    /// The settings, unless they are those that are `saved`.
    pub fn changed_settings(&self, saved: Option<&Shard>) -> Option<&Settings> {
        let settings = &self.shard.settings;
        saved
            .is_none_or(|saved| !Arc::ptr_eq(&saved.settings, settings) && saved.settings != *settings)
            .then_some(settings)
    }

    /// The subscriptions that differ from those that are `saved`, and the ids of those that are gone.
    pub fn changed_subscriptions(&self, saved: Option<&Shard>) -> (Vec<&Subscription>, Vec<u64>) {
        if saved.is_some_and(|saved| Arc::ptr_eq(&saved.subscriptions, &self.shard.subscriptions)) {
            return Default::default();
        }
        let (before, after) = (saved.map_or(&[][..], |saved| &saved.subscriptions), &self.shard.subscriptions[..]);
        let find = |among: &[Subscription], id| among.binary_search_by_key(&id, |each| each.id).ok();
        let changed = after.iter().filter(|each| find(before, each.id).is_none_or(|index| before[index] != **each));
        (changed.collect(), before.iter().map(|each| each.id).filter(|id| find(after, *id).is_none()).collect())
    }
}
