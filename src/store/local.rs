//! What this node keeps in memory about a shard that is in use. Losing it costs no guarantee.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::mailbox::Mailbox;
use crate::model::{Budget, Name, RequestUnits, Result, Revision, Schema, Shard, ShardName, Timestamp};

/// How long reads may go unbilled, if they spend less than a slice of the budget.
const BILLING_DELAY: Duration = Duration::from_secs(1);

pub struct Locals {
    by_name: RwLock<HashMap<ShardName, Arc<Local>>>,
    mailbox: Arc<Mailbox>,
}

pub struct Local {
    pub name: ShardName,
    shard: u64,
    pub container_id: u64,
    pub schema: Arc<Schema>,
    /// The shard's last known `State::signal`; `None` once it is gone.
    signal: watch::Sender<Option<u64>>,
    /// The number of the last poll for signals during which it was watched.
    pub last_poll: AtomicU64,
    meter: Mutex<Meter>,
    throttled_count: AtomicU64,
    /// Held by the pull that listens for events, so that an event wakes one pull and not all that wait.
    pub listeners: SubscriptionLocks,
    /// Held while a filter runs, so that no stretch of the log is judged twice.
    pub filters: SubscriptionLocks,
    mailbox: Arc<Mailbox>,
}

/// A lock for each subscription, which exists while someone has it or waits for it.
#[derive(Default)]
pub struct SubscriptionLocks(Mutex<HashMap<Name, Weak<tokio::sync::Mutex<()>>>>);

impl SubscriptionLocks {
    pub fn lock(&self, subscription: &Name) -> impl Future<Output = tokio::sync::OwnedMutexGuard<()>> + use<> {
        let mut locks = self.0.lock();
        let lock = locks.get(subscription).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lock = Arc::default();
            locks.retain(|_, lock| lock.strong_count() > 0);
            locks.insert(subscription.clone(), Arc::downgrade(&lock));
            lock
        });
        lock.lock_owned()
    }
}

/// Reads skip the actor, so they pay from a copy of the shard's budget. The next turn bills the real
/// one for what they spent, and is called for as soon as they have spent a slice.
struct Meter {
    copy: Budget,
    settings_revision: Revision,
    unbilled: RequestUnits,
    since: Timestamp,
}

impl Locals {
    pub fn new(mailbox: Arc<Mailbox>) -> Self {
        Self { by_name: RwLock::default(), mailbox }
    }

    pub fn find(&self, name: &ShardName) -> Option<Arc<Local>> {
        self.by_name.read().get(name).cloned()
    }

    pub fn get(&self, shard: &Shard) -> Arc<Local> {
        let is_current = |local: &Arc<Local>| local.shard == shard.epoch();
        if let Some(local) = self.find(shard.name()).filter(is_current) {
            return local;
        }
        let mut by_name = self.by_name.write();
        let local = by_name.entry(shard.name().clone()).or_insert_with(|| Local::new(shard, &self.mailbox));
        if !is_current(local) {
            std::mem::replace(local, Local::new(shard, &self.mailbox)).signal(None);
        }
        local.clone()
    }

    /// Takes note of a commit.
    pub fn publish(&self, shard: &Shard) {
        let local = self.get(shard);
        local.meter.lock().adopt(shard);
        local.signal(Some(shard.state.signal));
    }

    pub fn remove(&self, name: &ShardName) {
        if let Some(local) = self.by_name.write().remove(name) {
            local.signal(None);
        }
    }

    /// The shards on which someone is waiting.
    pub fn watched(&self) -> Vec<Arc<Local>> {
        self.by_name.read().values().filter(|local| local.signal.receiver_count() > 0).cloned().collect()
    }
}

impl Local {
    fn new(shard: &Shard, mailbox: &Arc<Mailbox>) -> Arc<Self> {
        let meter = Meter {
            copy: shard.state.budget,
            settings_revision: shard.settings.revision,
            unbilled: RequestUnits(0.0),
            since: shard.state.floor,
        };
        Arc::new(Self {
            name: shard.name().clone(),
            shard: shard.epoch(),
            container_id: shard.settings.container_id(),
            schema: shard.settings.schema.clone(),
            signal: watch::Sender::new(Some(shard.state.signal)),
            last_poll: AtomicU64::new(0),
            meter: Mutex::new(meter),
            throttled_count: AtomicU64::new(0),
            listeners: SubscriptionLocks::default(),
            filters: SubscriptionLocks::default(),
            mailbox: mailbox.clone(),
        })
    }

    pub fn signal(&self, signal: Option<u64>) {
        self.signal.send_if_modified(|known| std::mem::replace(known, signal) != signal);
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<u64>> {
        self.signal.subscribe()
    }

    /// Asks a budget whether a request may run, and counts the refusals.
    pub fn admit(&self, budget: &Budget) -> Result<()> {
        budget.admit().inspect_err(|_| {
            self.throttled_count.fetch_add(1, Relaxed);
        })
    }

    pub fn throttled_count(&self) -> u64 {
        self.throttled_count.load(Relaxed)
    }

    /// Charges a read, or throttles it.
    pub fn spend(&self, shard: &Shard, now: Timestamp, cost: RequestUnits) -> Result<()> {
        let mut meter = self.meter.lock();
        if meter.settings_revision < shard.settings.revision {
            meter.adopt(shard);
        }
        meter.copy.rewind(now);
        meter.copy.refill(now);
        self.admit(&meter.copy)?;
        meter.copy.charge_user(cost);

        let before = meter.unbilled;
        meter.unbilled += cost;
        if before.0 == 0.0 && cost.0 > 0.0 {
            meter.since = now;
            self.mailbox.wake_by(&self.name, now + BILLING_DELAY);
        }
        if meter.copy.slice().is_some_and(|slice| before < slice && meter.unbilled >= slice) {
            self.mailbox.wake_by(&self.name, now);
        }
        Ok(())
    }

    pub fn unbilled(&self) -> RequestUnits {
        self.meter.lock().unbilled
    }

    /// Moves what reads have spent into the real budget, and returns how much that was.
    pub fn bill(&self, budget: &mut Budget) -> RequestUnits {
        let mut meter = self.meter.lock();
        meter.charge_unbilled(budget);
        std::mem::take(&mut meter.unbilled)
    }

    /// Takes back a bill from a turn that was abandoned.
    pub fn unbill(&self, amount: RequestUnits) {
        self.meter.lock().unbilled += amount;
    }
}

impl Meter {
    fn adopt(&mut self, shard: &Shard) {
        let mut copy = shard.state.budget;
        self.charge_unbilled(&mut copy);
        (self.copy, self.settings_revision) = (copy, shard.settings.revision);
    }

    fn charge_unbilled(&self, budget: &mut Budget) {
        budget.refill(self.since);
        budget.charge_user(self.unbilled);
    }
}
