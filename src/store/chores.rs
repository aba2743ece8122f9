//! Work that a commit leaves for this node to do beside the actor: running filters, pushing, and ending builds.
//!
//! A chore is only a reminder, and losing one costs nothing. As long as the work is not done, its shard
//! keeps taking turns, and each commit reminds the node that made it.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::model::{Name, SecondaryIndex, Shard, ShardName, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Chore {
    pub shard: ShardName,
    pub subscription: Name,
}

#[derive(Default)]
pub struct Chores {
    pub filters: ChoreList<ShardName>,
    pub pushes: ChoreList<Chore>,
    /// Containers in which a shard has ended its part of an index.
    pub builds: ChoreList<Name>,
}

/// It has one reader.
pub struct ChoreList<T> {
    chores: Mutex<BTreeSet<T>>,
    added: Notify,
}

impl<T> Default for ChoreList<T> {
    fn default() -> Self {
        Self { chores: Mutex::default(), added: Notify::new() }
    }
}

impl Chores {
    /// Takes note of a commit.
    pub fn follow(&self, shard: &Shard, now: Timestamp) {
        if shard.settings.indexes.iter().any(SecondaryIndex::awaits_verdict) {
            self.builds.add(shard.name().container.clone());
        }
        let log = &shard.state.log;
        if shard.live_subscriptions().any(|subscription| subscription.is_filter_behind(log)) {
            self.filters.add(shard.name().clone());
        }
        for subscription in shard.live_subscriptions() {
            if subscription.options.push.is_some() && subscription.ready_time(log) <= now {
                self.pushes.add(Chore { shard: shard.name().clone(), subscription: subscription.name.clone() });
            }
        }
    }
}

impl<T: Ord> ChoreList<T> {
    fn add(&self, chore: T) {
        self.chores.lock().insert(chore);
        self.added.notify_one();
    }

    /// Waits until there are some, and takes them all. It is safe to cancel.
    pub async fn take(&self) -> BTreeSet<T> {
        loop {
            match std::mem::take(&mut *self.chores.lock()) {
                chores if chores.is_empty() => {}
                chores => return chores,
            }
            self.added.notified().await;
        }
    }
}
