//! What this node keeps in memory about a shard that is in use. Losing it costs no guarantee.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::{OwnedMutexGuard, watch};

use super::{mailbox::Mailbox, time::Time};
use crate::model::{
    Budget, Error, Name, RequestUnits, Result, RetryQueue, Revision, Schema, Shard, ShardName, Timestamp,
};

/// How long reads may go unbilled, if they spend less than a slice of the budget.
const BILLING_DELAY: Duration = Duration::from_secs(1);
/// A commit this recent shows that its node is alive. If it dies later, another takes over.
const RECENT_COMMIT: Duration = Duration::from_millis(100);
/// Of a timer for a subscriber's sake, which stays if another node deletes the container.
const LONGEST_TIMER: Duration = Duration::from_secs(600);

pub struct Locals {
    by_name: RwLock<HashMap<ShardName, Arc<Local>>>,
    mailbox: Arc<Mailbox>,
    watched: Option<Watched>,
}

/// The shards on which someone has waited lately. It is kept only on storage that other nodes share.
type Watched = Arc<Mutex<Vec<Weak<Local>>>>;

pub struct Local {
    pub name: ShardName,
    shard: u64,
    pub container_id: u64,
    pub schema: Arc<Schema>,
    /// The shard's last known `State::signal`; `None` once it is gone.
    signal: watch::Sender<Option<u64>>,
    /// The number of the last poll for signals during which it was watched.
    pub last_poll: AtomicU64,
    watched: Option<Watched>,
    /// Whether it is in `watched`. It changes only under that lock.
    is_listed: AtomicBool,
    /// The time of the last durable commit that this node made.
    own_commit_time: AtomicI64,
    meter: Mutex<Meter>,
    /// The first shard has that of the container.
    retries: Mutex<RetryQueue>,
    throttled_count: AtomicU64,
    /// Held by the pull that listens for events, so that an event wakes one pull and not all that wait.
    pub listeners: SubscriptionLocks,
    /// Held while a filter runs, so that a stretch of the log is seldom judged twice.
    pub filters: SubscriptionLocks,
    mailbox: Arc<Mailbox>,
}

/// A lock for each subscription, which exists while someone has it or waits for it.
#[derive(Default)]
pub struct SubscriptionLocks(Mutex<HashMap<Name, Weak<tokio::sync::Mutex<()>>>>);

impl SubscriptionLocks {
    pub fn lock(&self, subscription: &Name) -> impl Future<Output = OwnedMutexGuard<()>> + use<> {
        self.find(subscription).lock_owned()
    }

    pub fn try_lock(&self, subscription: &Name) -> Option<OwnedMutexGuard<()>> {
        self.find(subscription).try_lock_owned().ok()
    }

    fn find(&self, subscription: &Name) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.0.lock();
        locks.get(subscription).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lock = Arc::default();
            locks.retain(|_, lock| lock.strong_count() > 0);
            locks.insert(subscription.clone(), Arc::downgrade(&lock));
            lock
        })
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
    pub fn new(mailbox: Arc<Mailbox>, is_shared: bool) -> Self {
        Self { by_name: RwLock::default(), mailbox, watched: is_shared.then(Watched::default) }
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
        let local = by_name.entry(shard.name().clone()).or_insert_with(|| Local::new(shard, self));
        if !is_current(local) {
            std::mem::replace(local, Local::new(shard, self)).signal(None);
        }
        local.clone()
    }

    /// Takes note of a commit.
    pub fn publish(&self, shard: &Shard, is_durable: bool) {
        let local = self.get(shard);
        if is_durable {
            local.own_commit_time.store(shard.state.commit_time.0, Relaxed);
        }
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
        let Some(mut listed) = self.watched.as_ref().map(|watched| watched.lock()) else { return Vec::new() };
        let mut watched = Vec::with_capacity(listed.len());
        listed.retain(|local| {
            let Some(local) = local.upgrade() else { return false };
            let is_watched = local.is_watched();
            local.is_listed.store(is_watched, Relaxed);
            watched.extend(is_watched.then_some(local));
            is_watched
        });
        watched
    }

    /// Whether another node has just committed to a shard, and so will wake for its next work. This one then need not,
    /// unless its own subscribers are waiting: they hear of its commits sooner than of another node's.
    pub fn can_leave_to_another_node(&self, shard: &Shard, time: &Time) -> bool {
        let last = shard.state.commit_time;
        let is_needless = |local: Arc<Local>| local.own_commit_time.load(Relaxed) != last.0 && !local.is_watched();
        self.watched.is_some() && time.now().since(last) < RECENT_COMMIT && is_needless(self.get(shard))
    }
}

impl Local {
    fn new(shard: &Shard, Locals { mailbox, watched, .. }: &Locals) -> Arc<Self> {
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
            watched: watched.clone(),
            is_listed: AtomicBool::new(false),
            own_commit_time: AtomicI64::new(0),
            meter: Mutex::new(meter),
            retries: Mutex::default(),
            throttled_count: AtomicU64::new(0),
            listeners: SubscriptionLocks::default(),
            filters: SubscriptionLocks::default(),
            mailbox: mailbox.clone(),
        })
    }

    pub fn signal(&self, signal: Option<u64>) {
        self.signal.send_if_modified(|known| std::mem::replace(known, signal) != signal);
    }

    pub fn subscribe(self: &Arc<Self>) -> watch::Receiver<Option<u64>> {
        let receiver = self.signal.subscribe();
        if let Some(mut listed) = self.watched.as_ref().map(|watched| watched.lock()) {
            listed.extend((!self.is_listed.swap(true, Relaxed)).then(|| Arc::downgrade(self)));
        }
        receiver
    }

    fn is_watched(&self) -> bool {
        self.signal.receiver_count() > 0
    }

    /// For a subscriber that is about to wait. Its node then wakes for the next deadline, whichever node wrote the item,
    /// and so need not find the expiration by polling.
    pub fn expect_expiry(&self, shard: &Shard, now: Timestamp) {
        let is_near = |time: &Timestamp| now < *time && *time < now + LONGEST_TIMER;
        if let Some(deadline) = self.watched.as_ref().and_then(|_| shard.first_deadline()).filter(is_near) {
            self.mailbox.wake_by(&self.name, deadline);
        }
    }

    /// Asks a budget whether a request may run, and counts the refusals.
    pub fn admit(&self, budget: &Budget) -> Result<()> {
        budget.admit().inspect_err(|_| {
            self.throttled_count.fetch_add(1, Relaxed);
        })
    }

    /// The refusal for a caller whose budget is spent for `wait`, once it has taken its place behind the others.
    pub fn queue_retry(&self, wait: Duration, now: Timestamp) -> Error {
        let delay = self.retries.lock().join(wait, now);
        self.meter.lock().copy.refusal(delay)
    }

    /// As of the last commit, which may be later than a reader's view.
    pub fn is_provisioned(&self) -> bool {
        !self.meter.lock().copy.throughput.is_serverless()
    }

    /// How long until reads can pay for a page of small items, or spend a slice of the budget if that is less.
    pub fn wait_for_page(&self, size: usize, now: Timestamp) -> Duration {
        let mut budget = self.meter.lock().copy;
        budget.refill(now);
        budget.slice().map_or(Duration::ZERO, |slice| budget.wait_for(RequestUnits(slice.0.min(size as f64))))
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
