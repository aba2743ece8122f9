//! Handing expirations to workers, and taking their answers.

use std::{collections::BTreeMap, time::Duration};

use super::Turn;
use crate::{
    model::{AckId, Error, Lease, Name, Position, Reason, RequestUnits, Result, Sequence, limits},
    storage::LeaseChange,
    store::{
        command::{Leased, LeasesUpdated},
        ticket::Ticket,
    },
};

/// How far ahead a pull looks for the next lease to return. Acknowledged leases leave
/// tombstones all along that order, so the search must be bounded.
const LOOKAHEAD: Duration = Duration::from_secs(1);

impl Turn<'_> {
    pub(super) fn pull(&mut self, name: &Name, max_count: usize, length: Duration, ticket: &Ticket) -> Result<Leased> {
        let index = self.shard.find_subscription(name)?;
        self.local.admit(&self.shard.state.budget)?;
        let mut returned = self.returned(index, max_count)?;
        let mut fresh = self.events_after(self.shard.subscriptions[index].delivered, max_count)?;
        // Neither kind can crowd the other out of more than half of a reply.
        fresh.truncate(max_count - returned.len().min(max_count.div_ceil(2)));
        returned.truncate(max_count - fresh.len());

        let sequences: Vec<Sequence> = returned.iter().map(|lease| lease.sequence).collect();
        let again = if returned.is_empty() { Vec::new() } else { self.storage.events_at(self.stored, &sequences)? };
        let previous = returned.into_iter().map(Some).chain(std::iter::repeat(None));

        let (mut leases, mut bytes, mut charge) = (Vec::new(), 0, RequestUnits(0.0));
        for (event, previous) in again.into_iter().chain(fresh).zip(previous) {
            bytes += event.reply_bytes();
            if bytes > limits::REPLY_BYTES || self.shard.state.budget.admit().is_err() {
                break;
            }
            match ticket.reserve_reply(bytes) {
                Err(no_room) if leases.is_empty() => return Err(no_room),
                Err(_) => break,
                Ok(()) => {}
            }
            let cost = RequestUnits::read(event.body_bytes());
            self.shard.state.budget.charge_user(cost);
            charge += cost;

            let lease = Lease::new(event.sequence, previous.map_or(1, |lease| lease.attempt + 1), self.now, length);
            let subscription = &mut self.shard.subscriptions_mut()[index];
            subscription.delivered = subscription.delivered.max(event.sequence);
            self.change_lease(index, previous, Some(lease));
            leases.push(lease);
        }
        let subscription = &self.shard.subscriptions[index];
        Ok(Leased {
            leases,
            epoch: self.shard.settings.epochs.present(),
            subscription: subscription.id,
            dropped_count: subscription.dropped_count,
            ready_time: subscription.ready_time(&self.shard.state.log),
            charge,
        })
    }

    /// Renews leases for `length`, or without one finishes their expirations.
    pub(super) fn update_leases(
        &mut self,
        name: &Name,
        ids: &[AckId],
        length: Option<Duration>,
    ) -> Result<LeasesUpdated> {
        let index = self.shard.find_subscription(name)?;
        let subscription = &self.shard.subscriptions[index];
        let (id, epoch) = (subscription.id, self.shard.settings.epochs.present());
        if ids
            .iter()
            .any(|each| (each.subscription, each.epoch) != (id, epoch) || each.sequence > subscription.delivered)
        {
            let message = "an ack id is from another subscription, or from before a restore; pull again";
            return Err(Error::new(Reason::ForeignAckId, message));
        }
        self.local.admit(&self.shard.state.budget)?;
        let charge = RequestUnits(RequestUnits::LOOKUP.0 * ids.len() as f64);
        self.shard.state.budget.charge_user(charge);
        if let Some(first) = self.storage.leases(self.stored, id, subscription.first_lease, 1)?.first() {
            self.shard.subscriptions_mut()[index].first_lease = first.sequence;
        }

        let sequences: Vec<Sequence> = ids.iter().map(|each| each.sequence).collect();
        let mut leases = self.leases_at(id, &sequences)?;
        let mut stale = Vec::new();
        for &each in ids {
            match (leases.get(&each.sequence).copied(), length) {
                // Work that was done counts, even if the expiration has been handed out again since.
                (Some(lease), None) => {
                    leases.remove(&each.sequence);
                    self.change_lease(index, Some(lease), None);
                }
                (Some(lease), Some(length)) if lease.attempt == each.attempt => {
                    let renewed = Lease::new(lease.sequence, lease.attempt, self.now, length);
                    if renewed.return_time < lease.return_time {
                        self.shard.state.wake_subscribers();
                    }
                    self.change_lease(index, Some(lease), Some(renewed));
                }
                _ => stale.push(each),
            }
        }
        Ok(LeasesUpdated { stale, charge })
    }

    /// Up to `limit` leases that have run out. It moves the head up to the first that is left.
    fn returned(&mut self, index: usize, limit: usize) -> Result<Vec<Lease>> {
        let subscription = &self.shard.subscriptions[index];
        if subscription.lease_head.time > self.now {
            return Ok(Vec::new());
        }
        let (id, until) = (subscription.id, self.now + LOOKAHEAD);
        let changed = self.leases.range((id, 0)..=(id, Sequence::MAX));
        let limit = limit + changed.clone().count();
        let mut found = self.storage.returning(self.stored, id, subscription.lease_head, until, limit)?;
        let beyond = found.get(limit - 1).map_or(Position::after(until), |last| last.position().next());

        found.retain(|lease| !self.leases.contains_key(&(id, lease.sequence)));
        let positions = changed.filter_map(|(_, change)| change.new).chain(found.first().copied());
        self.shard.subscriptions_mut()[index].lease_head =
            positions.map(|lease| lease.position()).fold(beyond, Position::min);
        found.retain(|lease| lease.return_time <= self.now);
        Ok(found)
    }

    /// The leases that are on these events, as this turn has left them.
    pub(super) fn leases_at(&self, subscription: u64, sequences: &[Sequence]) -> Result<BTreeMap<Sequence, Lease>> {
        let changed = |sequence: Sequence| self.leases.get(&(subscription, sequence));
        let stored = self.storage.leases_at(self.stored, subscription, sequences)?.into_iter();
        let unchanged = stored.filter(|lease| changed(lease.sequence).is_none());
        let leases = unchanged.chain(sequences.iter().filter_map(|sequence| changed(*sequence)?.new));
        Ok(leases.map(|lease| (lease.sequence, lease)).collect())
    }

    pub(super) fn change_lease(&mut self, index: usize, old: Option<Lease>, new: Option<Lease>) {
        let Some(Lease { sequence, .. }) = old.or(new) else { return };
        let subscription = &mut self.shard.subscriptions_mut()[index];
        self.leases
            .entry((subscription.id, sequence))
            .or_insert(LeaseChange { subscription: subscription.id, old, new })
            .new = new;
        if subscription.lease_count == 0 {
            subscription.first_lease = sequence;
        }
        subscription.lease_count = subscription.lease_count + u64::from(new.is_some()) - u64::from(old.is_some());
        match new {
            Some(new) => subscription.lease_head = subscription.lease_head.min(new.position()),
            None => {
                self.released.insert(sequence);
                if subscription.lease_count == 0 {
                    subscription.lease_head = Position::END;
                }
            }
        }
    }
}
