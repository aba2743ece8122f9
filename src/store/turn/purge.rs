//! The purge: moves expired items into the log, soonest deadline first.

use std::time::Duration;

use super::{Turn, slot::Slot};
use crate::model::{Event, Header, Index, Position, RequestUnits, Result, Timestamp};

/// How far past what is due the purge looks for its next item. Renewals leave tombstones all
/// along an index, so the search must be bounded. It widens while nothing expires, so that a quiet
/// shard rarely wakes.
const SHORTEST_LOOKAHEAD: Duration = Duration::from_secs(1);
const LONGEST_LOOKAHEAD: Duration = Duration::from_secs(60);
/// A turn that purges this many items is taken for part of a mass expiry.
const LARGE_PURGE: usize = 32;

impl Turn<'_> {
    pub(super) fn purge(&mut self) -> Result<()> {
        let limit = self.share.purge.min(self.shard.state.budget.purge_allowance());
        let mut due = Vec::new();
        let mut heads = self.shard.state.items.heads;
        for index in Index::ALL {
            let head = &mut heads[index as usize];
            let Some(horizon) = self.shard.settings.policy.horizon(index, self.now).filter(|time| head.time <= *time)
            else {
                continue;
            };
            // One more than can be purged, so that a full slice leaves an item to be the head.
            let found = self.storage.index(self.stored, index, *head, horizon, limit + 1)?;
            *head = match found.get(limit).and_then(|next| next.position_in(index)) {
                Some(next) => next,
                None => self.look_ahead(index, horizon)?,
            };
            // This steps over the live items that were backdated to here.
            let deadline = |header: &Header| self.shard.settings.deadline(header).filter(|time| *time <= self.now);
            due.reserve(found.len());
            due.extend(found.into_iter().filter_map(|header| Some((deadline(&header)?, index, header))));
        }
        due.sort_by_key(|(deadline, ..)| *deadline);

        self.shard.state.items.heads = heads;
        self.items.reserve(due.len());
        self.expirations.reserve(due.len());
        for (deadline, index, header) in due {
            let has_room = self.expirations.len() < limit && self.has_bytes_for_purge();
            // An item with an absolute deadline can be due in two indexes.
            if header.expire_at.is_some() && self.items.contains_key(&header.key) {
                continue;
            } else if has_room && self.shard.state.budget.purge_allowance() > 0 {
                self.items.insert(header.key.clone(), Slot::default());
                self.expire(header, deadline);
            } else if let Some(position) = header.position_in(index) {
                let head = &mut self.shard.state.items.heads[index as usize];
                *head = position.min(*head);
            }
        }
        self.is_in_mass_expiry =
            !self.has_bytes_for_purge() || self.expirations.len() >= self.share.purge.min(LARGE_PURGE);
        Ok(())
    }

    /// It leaves half of the turn's bytes to the commands.
    fn has_bytes_for_purge(&self) -> bool {
        2 * self.bytes < self.share.bytes
    }

    /// A head for an index in which nothing is left up to `horizon`.
    fn look_ahead(&self, index: Index, horizon: Timestamp) -> Result<Position> {
        let quiet = self.now.since(self.shard.state.log.last_time);
        let far = self.now + quiet.clamp(SHORTEST_LOOKAHEAD, LONGEST_LOOKAHEAD);
        let until = self.shard.settings.policy.horizon(index, far).unwrap_or(horizon);
        self.storage.seek(self.stored, index, Position::after(horizon), until)
    }

    /// Records the expiration of a stored item, which the same commit removes.
    pub(super) fn expire(&mut self, item: Header, deadline: Timestamp) {
        self.count_removal(&item);
        let state = &mut self.shard.state;
        state.items.remove(&item);
        state.budget.charge_purge(RequestUnits::write(item.bytes));
        state.wake_subscribers();

        let log = &mut state.log;
        let event = Event {
            sequence: log.last + 1,
            item,
            deadline,
            record_time: self.now,
            has_body: !self.shard.settings.key_only_events,
        };
        if log.trimmed == log.last {
            log.retained_since = self.now;
        }
        (log.last, log.last_time) = (event.sequence, self.now);
        log.add(&event);
        self.record_removal(&event.item, Some(event.sequence));
        self.expirations.push(event);
    }
}
