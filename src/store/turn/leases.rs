//! Handing expirations to workers, and taking their answers.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use super::Turn;
use crate::{
    model::{AckId, Lease, Name, Position, RequestUnits, Result, Sequence, Subscription, limits},
    storage::LeaseChange,
    store::{
        command::{Filtered, LeaseUpdate, Leased, LeasesUpdated, ReplyShare},
        ticket::Ticket,
    },
};

/// How far ahead a pull looks for the next lease to return. Acknowledged leases leave
/// tombstones all along that order, so the search must be bounded.
pub(super) const LOOKAHEAD: Duration = Duration::from_secs(1);
/// How far a subscription's `first_lease` may lag behind the leases that are updated, before a read brings it up.
const FIRST_LEASE_SLACK: Sequence = 256;

impl Turn<'_> {
    pub(super) fn pull(
        &mut self,
        name: &Name,
        max_count: usize,
        length: Duration,
        reply_bytes: &Arc<AtomicUsize>,
        ticket: &Ticket,
    ) -> Result<Leased> {
        let index = self.shard.find_subscription(name)?;
        self.local.admit(&self.shard.state.budget)?;
        self.pass_over_early_events();
        let mut returned = self.returned(index, max_count)?;
        let subscription = &self.shard.subscriptions[index];
        let fresh_count = subscription.fresh_count(&self.shard.state.log).min(max_count as u64);
        let mut fresh = self.events_after(subscription.delivered, fresh_count as usize)?;
        // Neither kind can crowd the other out of more than half of a reply.
        fresh.truncate(max_count - returned.len().min(max_count.div_ceil(2)));
        returned.truncate(max_count - fresh.len());

        let sequences: Vec<Sequence> = returned.iter().map(|lease| lease.sequence).collect();
        let again = if returned.is_empty() { Vec::new() } else { self.storage.events_at(self.stored, &sequences)? };
        let previous = returned.into_iter().map(Some).chain(std::iter::repeat(None));

        let (mut leases, mut charge, mut share) = (Vec::new(), RequestUnits(0.0), ReplyShare::of(reply_bytes));
        let admit = |bytes| Ok(bytes <= limits::REPLY_BYTES && ticket.reserve_reply(bytes).map(|()| true)?);
        for (event, previous) in again.into_iter().chain(fresh).zip(previous) {
            if self.shard.state.budget.is_spent() {
                break;
            }
            match share.grow(event.reply_bytes(), admit) {
                Ok(true) => {}
                Err(refusal) if leases.is_empty() => return Err(refusal),
                _ => break,
            }
            let cost = RequestUnits::read(event.body_bytes());
            self.shard.state.budget.charge_user(cost);
            charge += cost;

            let (attempt, reason) =
                previous.as_ref().map_or((1, None), |lease| (lease.attempt + 1, lease.reason.clone()));
            let subscription = &mut self.shard.subscriptions_mut()[index];
            let lease = Lease {
                reason,
                ..Lease::new(event.sequence, attempt, subscription.return_time(attempt, self.now, length))
            };
            subscription.delivered = subscription.delivered.max(event.sequence);
            self.change_lease(index, previous, Some(lease.clone()));
            leases.push((lease, event));
        }
        let subscription = &self.shard.subscriptions[index];
        Ok(Leased {
            leases,
            shard: self.shard.name().number,
            epoch: self.shard.settings.epochs.present(),
            subscription: subscription.id,
            dropped_count: subscription.dropped_count,
            ready_time: subscription.ready_time(&self.shard.state.log),
            is_filter_behind: subscription.is_filter_behind(&self.shard.state.log),
            options: subscription.options.clone(),
            charge,
            _share: share,
        })
    }

    pub(super) fn update_leases(&mut self, name: &Name, ids: &[AckId], update: &LeaseUpdate) -> Result<LeasesUpdated> {
        let index = self.shard.find_subscription(name)?;
        let subscription = &self.shard.subscriptions[index];
        ids.iter().try_for_each(|id| self.shard.check_ack_id(subscription, id))?;
        self.local.admit(&self.shard.state.budget)?;
        let (id, dead_letters, charge) =
            (subscription.id, subscription.dead_letters, RequestUnits(RequestUnits::LOOKUP.0 * ids.len() as f64));
        let is_bound_stale = ids.iter().any(|each| each.sequence > subscription.first_lease + FIRST_LEASE_SLACK);
        if is_bound_stale
            && let Some(first) = self.storage.leases(self.stored, id, subscription.first_lease, 1)?.first()
        {
            let changed = self.leases.range((id, 0)..(id, first.sequence)).next();
            self.shard.subscriptions_mut()[index].first_lease =
                changed.map_or(first.sequence, |((_, sequence), _)| *sequence);
        }
        self.shard.state.budget.charge_user(charge);

        let sequences: Vec<Sequence> =
            ids.iter().filter(|each| each.subscription == id).map(|each| each.sequence).collect();
        let mut leases = self.leases_at(id, &sequences)?;
        // Work that was done counts, even if the expiration has been handed out again since, or given up on.
        let is_done = matches!(update, LeaseUpdate::Acknowledge);
        // After a seek an expiration can have both a lease and a dead letter.
        let may_be_dead = leases.len() < sequences.len() || !self.shard.subscriptions[index].earlier_ids.is_empty();
        if is_done && dead_letters.count > 0 && may_be_dead {
            for letter in self.leases_at(dead_letters.id, &sequences)?.into_values() {
                self.change_dead_letter(index, Some(letter), None);
            }
        }
        let mut stale = Vec::new();
        for each in ids {
            let is_meant = |lease: &&Lease| each.subscription == id && (is_done || lease.attempt == each.attempt);
            let Some(lease) = leases.get(&each.sequence).filter(is_meant).cloned() else {
                stale.push(*each);
                continue;
            };
            match self.update_lease(index, lease, update)? {
                Some(updated) => leases.insert(each.sequence, updated),
                None => leases.remove(&each.sequence),
            };
        }
        Ok(LeasesUpdated { stale, charge })
    }

    /// Returns what is left of the lease.
    fn update_lease(&mut self, index: usize, lease: Lease, update: &LeaseUpdate) -> Result<Option<Lease>> {
        let subscription = &self.shard.subscriptions[index];
        let (length, reason) = match update {
            LeaseUpdate::Acknowledge => {
                self.change_lease(index, Some(lease), None);
                return Ok(None);
            }
            LeaseUpdate::Extend(length) => (*length, &None),
            LeaseUpdate::HandBack { delay, reason } if !subscription.options.is_last_attempt(lease.attempt) => {
                (*delay, reason)
            }
            LeaseUpdate::HandBack { reason, .. } | LeaseUpdate::DeadLetter { reason } => {
                return self.make_dead_letter(index, lease.clone(), reason.clone().or(lease.reason)).map(|()| None);
            }
        };
        let (return_time, reason) =
            (subscription.return_time(lease.attempt, self.now, length), reason.clone().or(lease.reason.clone()));
        if return_time < lease.return_time {
            self.shard.state.wake_subscribers();
        }
        let updated = Some(Lease { return_time, reason, ..lease });
        self.change_lease(index, Some(lease), updated.clone());
        Ok(updated)
    }

    /// Takes what a filter has found, unless the subscription has moved or changed since it was read.
    pub(super) fn admit(&mut self, Filtered { epoch, subscription: id, filter, after, until, matches }: &Filtered) {
        let is_meant = |each: &Subscription| {
            (each.id, each.delivered, each.options.filter.as_ref(), each.deleted) == (*id, *after, Some(filter), false)
        };
        if let Some(index) = self.shard.subscriptions.iter().position(is_meant).filter(|_| *epoch == self.shard.epoch())
        {
            self.shard.subscriptions_mut()[index].delivered = *until;
            for lease in matches {
                self.change_lease(index, None, Some(lease.clone()));
                self.shard.state.wake_subscribers();
            }
        }
    }

    /// Up to `limit` leases that have run out, and may be tried again. It moves the head up to the first that is left.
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
        let positions = changed.filter_map(|(_, change)| change.new.as_ref()).chain(found.first());
        self.shard.subscriptions_mut()[index].lease_head = positions.map(Lease::position).fold(beyond, Position::min);
        found.retain(|lease| lease.return_time <= self.now);
        let options = self.shard.subscriptions[index].options.clone();
        for lease in found.extract_if(.., |lease| options.is_last_attempt(lease.attempt)) {
            self.make_dead_letter(index, lease.clone(), lease.reason)?;
        }
        Ok(found)
    }

    /// The leases that are on these events, as this turn has left them.
    pub(super) fn leases_at(&self, subscription: u64, sequences: &[Sequence]) -> Result<BTreeMap<Sequence, Lease>> {
        let changed = |sequence: Sequence| self.leases.get(&(subscription, sequence));
        let stored = self.storage.leases_at(self.stored, subscription, sequences)?.into_iter();
        let unchanged = stored.filter(|lease| changed(lease.sequence).is_none());
        let leases = unchanged.chain(sequences.iter().filter_map(|sequence| changed(*sequence)?.new.clone()));
        Ok(leases.map(|lease| (lease.sequence, lease)).collect())
    }

    pub(super) fn change_lease(&mut self, index: usize, old: Option<Lease>, new: Option<Lease>) {
        let subscription = &mut self.shard.subscriptions_mut()[index];
        subscription.count_lease(old.as_ref(), new.as_ref());
        let id = subscription.id;
        self.stage_lease(id, old, new);
    }

    /// Records the change of a lease or a dead letter for the commit.
    pub(super) fn stage_lease(&mut self, subscription: u64, old: Option<Lease>, new: Option<Lease>) {
        let Some(sequence) = old.as_ref().or(new.as_ref()).map(|lease| lease.sequence) else { return };
        self.released.extend(new.is_none().then_some(sequence));
        self.leases.entry((subscription, sequence)).or_insert(LeaseChange { subscription, old, new: None }).new = new;
    }
}
