//! A quota that groups share, and within each group its members.
//!
//! With one level, a client with many connections could take everything from other containers, or one
//! connection everything from the other clients of its container.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::flat::{Holder, Permit, Quota};

pub struct NestedQuota {
    outer: Quota,
    inner: Mutex<HashMap<Holder, Quota>>,
    for_member: usize,
    for_group: usize,
    minimum: usize,
}

pub struct NestedPermit {
    outer: Permit,
    inner: Permit,
    /// Up to this amount it needs no room in its group's share.
    small: usize,
}

impl NestedQuota {
    /// A member may always have `minimum`, in permits of a quarter of that, whatever others hold.
    pub fn new(minimum: usize, for_member: usize, for_group: usize, total: usize) -> Self {
        Self { outer: Quota::new(for_group, total), inner: Mutex::default(), for_member, for_group, minimum }
    }

    /// Adds room that is only for groups that have nothing.
    pub fn with_reserve(self, reserve: usize) -> Self {
        Self { outer: self.outer.with_reserve(reserve), ..self }
    }

    /// A permit for nothing, which can grow.
    pub fn empty(&self, group: Holder, member: Holder) -> NestedPermit {
        let new = || Quota::new(self.for_member, self.for_group).with_minimum(self.minimum);
        let mut groups = self.inner.lock();
        // The idle ones are forgotten before the map grows.
        if groups.len() == groups.capacity() && !groups.contains_key(&group) {
            groups.retain(|_, quota| quota.is_in_use());
        }
        let inner = groups.entry(group.clone()).or_insert_with(new).empty(member);
        NestedPermit { outer: self.outer.empty(group), inner, small: self.minimum / 4 }
    }

    /// Whether the whole or some group has little room left. It also forgets the idle groups.
    pub fn is_short(&self) -> bool {
        let mut inner = self.inner.lock();
        inner.retain(|_, quota| quota.is_in_use());
        self.outer.is_short() || inner.values().any(Quota::is_short)
    }
}

impl NestedPermit {
    pub fn amount(&self) -> usize {
        self.inner.amount()
    }

    /// Returns whether the permit now covers `amount`.
    pub fn try_grow_to(&mut self, amount: usize) -> bool {
        let before = self.amount();
        let fits = self.inner.try_grow_to(amount) && (amount <= self.small || self.outer.try_grow_to(amount));
        self.resize(if fits { amount.max(before) } else { before });
        fits
    }

    /// Corrects the permit to what is really in use, whether or not there is room for that.
    pub fn resize(&mut self, amount: usize) {
        self.outer.resize(amount);
        self.inner.resize(amount);
    }

    /// Gives back what it has, and waits for `amount`. While it waits for the group's share, what it
    /// holds counts only within the group.
    pub async fn wait_for(&mut self, amount: usize) {
        self.resize(0);
        self.inner.wait_for(amount).await;
        if amount <= self.small { self.outer.resize(amount) } else { self.outer.wait_for(amount).await }
    }
}

#[cfg(test)]
mod tests {
    use super::{Holder::Connection, *};

    #[test]
    fn a_group_of_many_members_leaves_room_for_another_group_and_for_small_permits() {
        let quota = NestedQuota::new(4, 40, 80, 100);
        let take = |group, member, amount| {
            let mut permit = quota.empty(Connection(group), Connection(member));
            permit.try_grow_to(amount).then_some(permit)
        };
        let held: Vec<_> = (0..100).filter_map(|member| take(0, member, 10)).collect();
        assert_eq!(held.len(), 8);
        assert!(quota.is_short() && take(1, 0, 10).is_some() && take(0, 100, 1).is_some());
        drop(held);
        assert!(!quota.is_short() && quota.inner.lock().is_empty());
    }
}
