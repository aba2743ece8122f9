//! A quota that its holders share as equals.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::model::Name;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Holder {
    Connection(u64),
    Container(Name),
    /// A container's bulk writes, which must leave room for its other calls.
    Bulk(Name),
    /// For a quota that is not divided.
    Anyone,
}

/// Its clones are the same quota.
#[derive(Clone)]
pub struct Quota(Arc<Mutex<State>>);

struct State {
    for_one: usize,
    total: usize,
    /// Any holder may have this much, even if that exceeds the total.
    minimum: usize,
    /// A holder that has nothing may exceed the total by this much.
    reserve: usize,
    used: usize,
    held: HashMap<Holder, usize>,
    /// No queue is empty.
    waiting: HashMap<Holder, VecDeque<Waiter>>,
    /// The holders that wait, in the order in which they are served.
    ranks: BTreeMap<Rank, Holder>,
    arrivals: u64,
}

/// What a holder has, and when its first waiter came.
type Rank = (usize, u64);

struct Waiter {
    amount: usize,
    arrival: u64,
    grant: oneshot::Sender<Permit>,
}

/// Part of a quota, until it is dropped.
pub struct Permit {
    quota: Quota,
    holder: Holder,
    amount: usize,
}

impl Quota {
    /// A holder that is alone can have `for_one` of the `total`.
    pub fn new(for_one: usize, total: usize) -> Self {
        let (minimum, reserve, used, held, waiting, ranks, arrivals) = Default::default();
        Self(Arc::new(Mutex::new(State { for_one, total, minimum, reserve, used, held, waiting, ranks, arrivals })))
    }

    pub fn with_minimum(self, minimum: usize) -> Self {
        self.0.lock().minimum = minimum;
        self
    }

    /// Adds room that is only for holders that have nothing.
    pub(super) fn with_reserve(self, reserve: usize) -> Self {
        self.0.lock().reserve = reserve;
        self
    }

    /// A permit for nothing, which can grow.
    pub fn empty(&self, holder: Holder) -> Permit {
        Permit { quota: self.clone(), holder, amount: 0 }
    }

    pub fn try_take(&self, holder: Holder, amount: usize) -> Option<Permit> {
        let mut permit = self.empty(holder);
        permit.try_grow_to(amount).then_some(permit)
    }

    /// Waits for room. A holder's waiters are served in order, and the holder that has least goes first.
    pub async fn take(&self, holder: Holder, amount: usize) -> Permit {
        let (grant, granted) = oneshot::channel();
        {
            let state = &mut *self.0.lock();
            state.arrivals += 1;
            let waiter = Waiter { amount: amount.min(state.for_one).max(1), arrival: state.arrivals, grant };
            state.rerank(&holder, |state| {
                let queue = state.waiting.entry(holder.clone()).or_default();
                // Those that have left are forgotten before the queue grows.
                if queue.len() == queue.capacity() {
                    queue.retain(|waiter| !waiter.grant.is_closed());
                }
                queue.push_back(waiter);
            });
        }
        self.release(&holder, 0);
        // A waiter is removed unanswered only after this future has been dropped.
        granted.await.unwrap_or_else(|_| self.empty(holder))
    }

    /// Whether it has a permit or a clone.
    pub(super) fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Whether so little is free that a newcomer may soon find no room.
    pub fn is_short(&self) -> bool {
        let state = self.0.lock();
        state.used > state.total - state.total / 8
    }

    fn release(&self, holder: &Holder, amount: usize) {
        let mut state = self.0.lock();
        state.remove(holder, amount);
        let granted: Vec<_> = std::iter::from_fn(|| state.next_grant()).collect();
        // A permit that is refused by its waiter is dropped, which takes the lock again.
        drop(state);
        for (holder, Waiter { amount, grant, .. }) in granted {
            let _ = grant.send(Permit { quota: self.clone(), holder, amount });
        }
    }
}

impl State {
    fn held(&self, holder: &Holder) -> usize {
        self.held.get(holder).copied().unwrap_or(0)
    }

    /// If it is false, it is so for any greater `held` or `amount`.
    fn admits(&self, held: usize, amount: usize) -> bool {
        let is_fair = |free: usize| (held + amount) * (self.total - self.for_one) <= free * self.for_one;
        held + amount <= self.minimum
            || (held == 0 && self.used + amount <= self.total + self.reserve)
            || self.total.checked_sub(self.used + amount).is_some_and(is_fair)
    }

    fn add(&mut self, holder: &Holder, amount: usize) {
        self.used += amount;
        self.rerank(holder, |state| *state.held.entry(holder.clone()).or_default() += amount);
    }

    fn remove(&mut self, holder: &Holder, amount: usize) {
        self.used -= amount;
        self.rerank(holder, |state| {
            if let Some(held) = state.held.get_mut(holder) {
                *held -= amount;
                if *held == 0 {
                    state.held.remove(holder);
                }
            }
        });
    }

    fn rank(&self, holder: &Holder) -> Option<Rank> {
        let first = self.waiting.get(holder)?.front()?;
        Some((self.held(holder), first.arrival))
    }

    /// Every change to what a holder has or waits for goes through here.
    fn rerank<T>(&mut self, holder: &Holder, change: impl FnOnce(&mut Self) -> T) -> T {
        let ranked = self.rank(holder).and_then(|rank| self.ranks.remove(&rank));
        let outcome = change(self);
        if let Some(rank) = self.rank(holder) {
            self.ranks.insert(rank, ranked.unwrap_or_else(|| holder.clone()));
        }
        outcome
    }

    /// It looks at no waiter while the quota is full, since thousands may be waiting then.
    fn next_grant(&mut self) -> Option<(Holder, Waiter)> {
        loop {
            let can_go = |((held, _), holder): &(&Rank, &Holder)| {
                let first = self.waiting.get(holder).and_then(VecDeque::front);
                first.is_some_and(|first| first.grant.is_closed() || self.admits(*held, first.amount))
            };
            let holder = self.ranks.iter().take_while(|((held, _), _)| self.admits(*held, 1)).find(can_go)?.1.clone();
            let waiter = self.rerank(&holder, |state| {
                let queue = state.waiting.get_mut(&holder)?;
                if queue.len() > 1 { queue.pop_front() } else { state.waiting.remove(&holder)?.pop_front() }
            })?;
            if !waiter.grant.is_closed() {
                self.add(&holder, waiter.amount);
                return Some((holder, waiter));
            }
        }
    }
}

impl Permit {
    pub fn amount(&self) -> usize {
        self.amount
    }

    /// Returns whether the permit now covers `amount`.
    pub fn try_grow_to(&mut self, amount: usize) -> bool {
        if amount > self.amount {
            let mut state = self.quota.0.lock();
            if !state.admits(state.held(&self.holder), amount - self.amount) {
                return false;
            }
            state.add(&self.holder, amount - self.amount);
            self.amount = amount;
        }
        true
    }

    /// Corrects the permit to what is really in use, whether or not there is room for that.
    pub fn resize(&mut self, amount: usize) {
        match std::mem::replace(&mut self.amount, amount) {
            before if before > amount => self.quota.release(&self.holder, before - amount),
            before if before < amount => self.quota.0.lock().add(&self.holder, amount - before),
            _ => {}
        }
    }

    /// Gives back what it has, and waits for `amount`.
    pub async fn wait_for(&mut self, amount: usize) {
        self.resize(0);
        *self = self.quota.take(self.holder.clone(), amount).await;
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::{Holder::Connection, *};

    fn take_all(quota: &Quota, holder: u64) -> Vec<Permit> {
        std::iter::from_fn(|| quota.try_take(Connection(holder), 1)).collect()
    }

    #[test]
    fn each_greedy_holder_leaves_room_for_the_next() {
        let quota = Quota::new(32, 64);
        let held: Vec<_> = (0..8).map(|holder| take_all(&quota, holder)).collect();
        assert_eq!(held.iter().map(Vec::len).collect::<Vec<_>>(), [32, 16, 8, 4, 2, 1, 1, 0]);
        drop(held);
        assert!(quota.0.lock().held.is_empty());
    }

    #[test]
    fn room_goes_to_the_holder_that_has_least_and_not_to_a_waiter_that_left() {
        let quota = Quota::new(3, 3);
        let mut held = take_all(&quota, 1);
        let (mut greedy, mut modest) = (pin!(quota.take(Connection(1), 1)), pin!(quota.take(Connection(2), 1)));
        assert!(quota.take(Connection(3), 1).now_or_never().is_none());
        assert!(greedy.as_mut().now_or_never().is_none() && modest.as_mut().now_or_never().is_none());

        held.pop();
        assert!(greedy.as_mut().now_or_never().is_none());
        drop(modest.now_or_never().unwrap());
        assert_eq!(greedy.now_or_never().unwrap().amount(), 1);
    }

    #[test]
    fn a_large_waiter_holds_up_no_other_holder_and_not_its_own_once_it_has_left() {
        let quota = Quota::new(10, 10);
        let mut held = take_all(&quota, 1);
        let mut large = Box::pin(quota.take(Connection(2), 5));
        let (mut behind, mut other) = (pin!(quota.take(Connection(2), 1)), pin!(quota.take(Connection(3), 1)));
        assert!(
            [large.as_mut(), behind.as_mut(), other.as_mut()].into_iter().all(|each| each.now_or_never().is_none())
        );

        held.truncate(8);
        held.push(other.now_or_never().unwrap());
        assert!(behind.as_mut().now_or_never().is_none());
        drop(large);
        held.pop();
        drop((behind.now_or_never().unwrap(), held));
        let state = quota.0.lock();
        assert!(state.used == 0 && state.waiting.is_empty() && state.ranks.is_empty());
    }

    #[test]
    fn the_reserve_is_only_for_holders_that_have_nothing() {
        let quota = Quota::new(4, 4).with_reserve(2);
        let held: Vec<_> = (0..4).map(|holder| take_all(&quota, holder)).collect();
        assert_eq!(held.iter().map(Vec::len).collect::<Vec<_>>(), [4, 1, 1, 0]);
    }

    #[test]
    fn the_minimum_is_there_even_when_the_total_is_exceeded() {
        let quota = Quota::new(10, 20).with_minimum(2);
        let mut hoard = quota.empty(Connection(1));
        hoard.resize(50);
        assert!(quota.is_short());
        assert_eq!(take_all(&quota, 2).len(), 2);
    }
}
