//! A batch: operations that apply in order, and all or not at all.

use foldhash::HashMap;

use super::{Turn, items::FAST_BYTES, slot::Slot};
use crate::model::{Error, Header, ItemKey, Operation, Outcome, Reason, RequestUnits, Result, limits};

impl Turn<'_> {
    pub(super) fn batch(&mut self, operations: &[Operation]) -> Result<Vec<Outcome>> {
        self.local.admit(&self.shard.state.budget)?;
        let slots: Vec<_> = operations.iter().map(|each| (each.key().clone(), self.slot(each.key()).clone())).collect();
        let (state, expiration_count, mut bytes) = (self.shard.state, self.expirations.len(), 0);
        let (feed_mark, start) = (self.feed.mark(), self.bytes);

        let apply = |(index, operation)| {
            let read = self.body_read_by(operation).map_or(0, |header| header.bytes);
            let outcome = self.apply(operation).and_then(|outcome| {
                bytes += outcome.item.as_ref().map_or(0, |item| read.max(item.header.bytes) as usize);
                if bytes > limits::REPLY_BYTES {
                    let message = "the items of a batch must come to at most 3 MiB; split the batch";
                    return Err(Error::new(Reason::BatchTooLarge, message));
                }
                // Most batches are far too little work for the count to be worth taking.
                if self.bytes - start > FAST_BYTES && self.changed_entry_count(&slots) > limits::BATCH_INDEX_ENTRIES {
                    let message = format!(
                        "the items that a batch changes must have at most {} index entries, old and new together; split the batch",
                        limits::BATCH_INDEX_ENTRIES
                    );
                    return Err(Error::new(Reason::BatchTooLarge, message));
                }
                Ok(Outcome { last_revision: self.shard.state.last_revision, ..outcome })
            });
            outcome.map_err(|error| error.in_operation(index))
        };
        let outcomes: Result<Vec<Outcome>> = operations.iter().enumerate().map(apply).collect();
        match &outcomes {
            Ok(outcomes) => {
                self.feed.join(feed_mark);
                self.shard.state.budget.charge_user(outcomes.iter().map(|outcome| outcome.charge).sum());
            }
            Err(_) => {
                self.shard.state = state;
                self.expirations.truncate(expiration_count);
                self.feed.roll_back(feed_mark);
                self.items.extend(slots);
                self.shard.state.budget.charge_user(RequestUnits::LOOKUP);
            }
        }
        outcomes
    }

    /// The index entries that some items had `before` and have now, for those whose bodies differ. An expired item counts
    /// as absent.
    fn changed_entry_count(&self, before: &[(ItemKey, Slot)]) -> usize {
        let distinct: HashMap<_, _> = before.iter().map(|(key, slot)| (key, slot)).collect();
        let count = |(key, slot): (&ItemKey, &Slot)| {
            let old = slot.present.as_ref().filter(|old| !self.shard.settings.is_expired(old, self.now));
            let new = self.items.get(key).and_then(|slot| slot.present.as_ref());
            let body_revision = |header: Option<&Header>| header.map(|header| header.body_revision);
            let is_changed = body_revision(slot.present.as_ref()) != body_revision(new);
            old.into_iter()
                .chain(new)
                .filter(|_| is_changed)
                .map(|header| usize::from(header.entry_count))
                .sum::<usize>()
        };
        distinct.into_iter().map(count).sum()
    }
}
