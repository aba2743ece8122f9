//! The purge: moves expired items into the log, soonest deadline first.

use std::time::Duration;

use super::{Turn, slot::Slot};
use crate::model::{Event, Header, Index, Position, RequestUnits, Result, Timestamp};

/// How far past what is due the purge looks for its next item. Renewals leave tombstones all
/// along an index, so the search must be bounded. It widens while nothing expires, so that a quiet
/// shard rarely wakes.
const SHORTEST_LOOKAHEAD: Duration = Duration::from_secs(1);
const LONGEST_LOOKAHEAD: Duration = Duration::from_secs(60);
/// The bodies of a slice, as a multiple of the turn's share of bytes. The actor does not read them,
/// but a backend may have to copy each into its event.
const BYTE_SHARES: usize = 8;

impl Turn<'_> {
    pub(super) fn purge(&mut self) -> Result<()> {
        let limit = self.share.purge.min(self.shard.state.budget.purge_allowance());
        let mut due = Vec::new();
        let mut heads = self.shard.state.items.heads;
        for index in Index::BOTH {
            let head = &mut heads[index as usize];
            let Some(horizon) = self.shard.settings.policy.horizon(index, self.now).filter(|time| head.time <= *time)
            else {
                continue;
            };
            // One more than can be purged, so that a full slice leaves an item to be the head.
            let found = self.storage.index(self.stored, index, *head, horizon, limit + 1)?;
            *head = if found.len() > limit { Position::END } else { self.look_ahead(index, horizon)? };
            due.extend(found.into_iter().filter_map(|header| Some((self.shard.settings.deadline(&header)?, header))));
        }
        due.sort_by_key(|(deadline, _)| *deadline);

        self.shard.state.items.heads = heads;
        let mut bytes = 0;
        for (rank, (deadline, header)) in due.into_iter().enumerate() {
            if rank < limit && bytes < BYTE_SHARES * self.share.bytes && self.shard.state.budget.purge_allowance() > 0 {
                bytes += header.bytes as usize;
                self.items.insert(header.key.clone(), Slot::default());
                self.expire(header, deadline);
            } else if let Some((index, position)) = header.position() {
                let head = &mut self.shard.state.items.heads[index as usize];
                *head = position.min(*head);
            }
        }
        Ok(())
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
        self.expirations.push(event);
    }
}
