//! Opens and closes the store, and has the three ways in which its operations reach it: a command, a
//! read, and an exact read.

use std::sync::{Arc, atomic::AtomicUsize};

use futures_util::future::try_join_all;

use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;

use crate::store::{
    actor::{Actor, Health},
    command::{Answer, Command, Request},
    lanes::{Lanes, Slots},
    local::Local,
    pool::Pool,
    read_groups::ReadGroups,
    sequels::Sequels,
    ticket::Ticket,
    time::{self, Time},
    upkeep::Threads,
    view::{Reader, Scope, View},
};
use crate::{
    clock::{Clock, Listener},
    model::{Error, Kind, Name, Reason, Result, Schema, ShardName, Timestamp},
    quota::{Holder, Permit},
    storage::{EngineStatistics, Storage},
};

/// One barrier is enough, unless other nodes keep making commits that are dated just before the read.
const MOST_BARRIERS: usize = 8;

/// A handle to the store. Its clones are the same store.
#[derive(Clone)]
pub struct Store {
    pub(super) inner: Arc<Inner>,
    pub(super) ticket: Arc<Ticket>,
}

pub(super) struct Inner {
    pub(super) actor: Arc<Actor>,
    pub(super) reader: Reader,
    pub(super) pool: Pool,
    read_groups: ReadGroups,
    pub(super) lanes: Lanes,
    pub(super) sequels: Arc<Sequels>,
    /// Counts the calls that choose a shard to begin with, so that each shard is first in turn.
    pub(super) rotation: AtomicUsize,
    threads: Mutex<Threads>,
}

/// A view that needs no barrier, and may be kept across many reads while it has its slot.
pub(super) struct LongView {
    pub(super) view: View,
    pub(super) slot: Permit,
}

impl Store {
    /// Opens the store and starts its threads, which run until [`Self::close`].
    pub fn start(storage: Box<dyn Storage>, clock: Clock, accept_clock: bool) -> Result<Self> {
        let store = Self::open(storage, clock, accept_clock)?;
        *store.inner.threads.lock() = Threads::spawn(&store.inner.actor, store.inner.sequels.clone())?;
        Ok(store)
    }

    /// Opens the store with no thread behind it: the caller steps the actor.
    pub fn open(storage: Box<dyn Storage>, clock: Clock, accept_clock: bool) -> Result<Self> {
        let shards = storage.snapshot()?.all_shards()?;
        shards.iter().try_for_each(|shard| shard.settings.check_restored())?;
        if let Some(last) = shards.iter().map(|shard| shard.state.commit_time).max().filter(|_| !accept_clock) {
            time::check_clock(&clock, last, "the last commit")?;
        }
        let actor = Arc::new(Actor::new(storage.into(), Time::new(clock, &shards)));
        let started = actor.time.started();
        for shard in &shards {
            actor.mailbox.wake_by(shard.name(), shard.wake_time(started, started));
            actor.chores.follow(shard, started);
        }
        if let Some(manual) = actor.time.clock().manual() {
            manual.listen(Arc::<Actor>::downgrade(&actor));
        }
        let reader = Reader { storage: actor.storage.clone(), time: actor.time.clone(), locals: actor.locals.clone() };
        let pool = Pool::new(actor.storage.traits());
        let inner = Inner {
            actor,
            read_groups: ReadGroups::new(pool.clone(), reader.clone()),
            reader,
            pool,
            lanes: Lanes::default(),
            sequels: Arc::default(),
            rotation: AtomicUsize::new(0),
            threads: Mutex::default(),
        };
        Ok(Self { inner: Arc::new(inner), ticket: Arc::default() })
    }

    /// The same store, for one call.
    pub fn with(&self, ticket: Arc<Ticket>) -> Self {
        Self { inner: self.inner.clone(), ticket }
    }

    /// Refuses new and waiting commands, and blocks a bounded time for the actor to finish.
    pub fn close(&self) {
        self.abandon();
        let threads = std::mem::take(&mut *self.inner.threads.lock());
        threads.join();
    }

    /// Lets the store's threads end, and does not wait for them.
    pub fn abandon(&self) {
        self.inner.actor.mailbox.close();
        self.inner.threads.lock().wake();
    }

    #[cfg(test)]
    pub fn actor(&self) -> &Actor {
        &self.inner.actor
    }

    pub fn health(&self) -> tokio::sync::watch::Receiver<Health> {
        self.inner.actor.health.subscribe()
    }

    pub fn commit_seconds(&self) -> Histogram {
        self.inner.actor.commit_seconds.clone()
    }

    pub fn expiry_lag_seconds(&self) -> Histogram {
        self.inner.actor.expiry_lag_seconds.clone()
    }

    pub fn clock(&self) -> &Clock {
        self.inner.reader.time.clock()
    }

    pub fn now(&self) -> Timestamp {
        self.inner.reader.time.now()
    }

    /// How many seconds the store's time is ahead of the wall clock.
    pub fn clock_lead(&self) -> f64 {
        self.inner.reader.time.lead()
    }

    pub fn engine_statistics(&self) -> Option<EngineStatistics> {
        self.inner.reader.storage.engine_statistics()
    }

    pub async fn disk_bytes(&self) -> Result<u64> {
        self.read(Holder::Anyone, |reader| reader.storage.disk_bytes()).await
    }

    /// Sends a command and waits for its answer, which comes once its effect is durable.
    pub(super) async fn ask(&self, name: ShardName, request: Request) -> Result<Answer> {
        let (command, pending) = Command::new(request, self.ticket.clone());
        self.inner.actor.mailbox.send([(name, [command])])?;
        pending.answer().await
    }

    /// Runs a read of bounded size.
    pub(super) async fn read<T: Send + 'static>(
        &self,
        holder: Holder,
        read: impl FnOnce(&Reader) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let inner = self.inner.clone();
        self.inner.pool.run(holder, move || read(&inner.reader)).await
    }

    /// Runs a read of bounded size on one container.
    pub(super) async fn read_view<T: Send + 'static>(
        &self,
        name: &Name,
        scope: Scope,
        read: impl FnOnce(View) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let owned = name.clone();
        match scope {
            Scope::Shared(position) if self.inner.reader.storage.traits().blocks => {
                self.inner.read_groups.run((owned, position), read).await
            }
            _ => self.read(Holder::Container(name.clone()), move |reader| read(reader.view(&owned, &scope)?)).await,
        }
    }

    /// Runs a read of bounded size that must be exact. It returns `None` if it needs a barrier.
    pub(super) async fn read_exactly<T: Send + 'static>(
        &self,
        name: &Name,
        scope: Scope,
        mut read: impl Fn(View) -> Result<Option<T>> + Send + 'static,
    ) -> Result<T> {
        let (mut began, mut failure) = (None, None::<Error>);
        for _ in 0..MOST_BARRIERS {
            let can_commit = failure.is_none();
            let attempt = move |mut view: View| {
                // After a barrier the clock has moved on, but the time at which the read began is durable.
                if let Some(began) = began.filter(|_| can_commit) {
                    view.parts.iter_mut().for_each(|part| part.now = part.shard.state.floor.max(began));
                }
                view.can_commit = can_commit;
                let due: Vec<ShardName> = view.needing_barriers().map(|part| part.shard.name().clone()).collect();
                Ok((began.unwrap_or(view.first().now), due, read(view)?, read))
            };
            let (time, due, found);
            (time, due, found, read) = self.read_view(name, scope.clone(), attempt).await?;
            match (found, failure) {
                (Some(found), _) => return Ok(found),
                (None, Some(failure)) => return Err(failure),
                (None, None) => began = Some(time),
            }
            failure = match try_join_all(due.into_iter().map(|shard| self.ask(shard, Request::Barrier))).await {
                Ok(_) => None,
                // A reader has written nothing, so it may retry however the commit ended.
                Err(error) if error.kind() == Kind::Uncertain => {
                    Some(Error::new(Reason::StorageFailed, "storage failed while this read waited for a commit; retry"))
                }
                Err(error) => Some(error),
            };
            let can_go_on =
                |error: &mut Error| error.is(Reason::StorageFailed) && self.inner.reader.storage.has_failed();
            if let Some(error) = failure.take_if(|error| !can_go_on(error)) {
                return Err(error);
            }
        }
        Err(Error::overloaded("other nodes keep changing what this read must judge"))
    }

    pub(super) async fn long_view(&self, name: &Name, scope: Scope, slots: &Slots) -> Result<LongView> {
        let slot = slots.take(Holder::Container(name.clone())).await?;
        let view = match self.view_at_once(name, &scope)? {
            Some(view) if !view.needs_barrier() => view,
            _ => self.read_exactly(name, scope, |view| Ok((!view.needs_barrier()).then_some(view))).await?,
        };
        Ok(LongView { view, slot })
    }

    /// Storage that no other node shares has its shards in memory, so taking a view there needs no thread.
    /// Reading through that view does.
    pub(super) fn view_at_once(&self, name: &Name, scope: &Scope) -> Result<Option<View>> {
        let reader = &self.inner.reader;
        (!reader.storage.traits().shared).then(|| reader.view(name, scope)).transpose()
    }

    /// Runs one exact read of an expiry index, of any length.
    pub(super) async fn read_long<T: Send + 'static>(
        &self,
        name: &Name,
        read: impl FnOnce(&View) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let LongView { view, slot } = self.long_view(name, Scope::All, &self.inner.lanes.short_reads).await?;
        // The slot goes with the work, which runs on if the caller leaves.
        self.inner.pool.run_alone(move || read(&view).inspect(|_| drop(slot))).await
    }

    /// What this node last knew of a shard, which another node may have deleted since.
    pub(super) async fn local(&self, name: &ShardName) -> Result<Arc<Local>> {
        match self.inner.reader.locals.find(name) {
            Some(local) => Ok(local),
            None => {
                self.read_view(&name.container, Scope::One(name.number), |view| Ok(view.first().local.clone())).await
            }
        }
    }

    /// For an error that goes back to a caller. If it is throttled, it is told to come back after those that were before it.
    /// The node's own work only waits out the debt, since it never gives up.
    pub fn queue_retry(&self, container: Option<Name>, error: Error) -> Error {
        let wait = error.retry_delay().filter(|_| error.is(Reason::Throttled));
        let queued = || Some((wait?, self.inner.reader.locals.find(&container?.shard(0))?));
        queued().map_or(error, |(wait, local)| local.queue_retry(wait, self.now()))
    }

    /// A container's schema as this node last saw it. It is out of date if another node has recreated the
    /// container, until [`Self::settings`] reads it again.
    pub async fn known_schema(&self, name: &Name) -> Result<Arc<Schema>> {
        Ok(self.local(&name.shard(0)).await?.schema.clone())
    }

    /// The same for its id.
    pub async fn known_container_id(&self, name: &Name) -> Result<u64> {
        Ok(self.local(&name.shard(0)).await?.container_id)
    }
}

impl Listener for Actor {
    fn clock_moved(&self) {
        // Reading the time lets the timeline see each step when it happens.
        self.time.now();
        self.mailbox.nudge();
    }
}

pub(super) fn wrong_answer() -> Error {
    Error::internal("the actor gave the wrong kind of answer")
}
