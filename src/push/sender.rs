//! One subscription's worker: it leases expirations, posts them, and records the outcomes in batches.
//!
//! Its *window* is how many expirations it may hold. That starts small and grows as the endpoint accepts
//! posts, so an endpoint that hangs ties up little. It goes past the number of posts at once only while
//! replies are quick: then the next expirations are leased already when a connection comes free.

use std::{
    collections::{HashMap, VecDeque},
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, future::OptionFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use super::{
    breaker::Breaker,
    endpoint::{CONCURRENCY, Endpoint, Endpoints},
    failure::{Cause, Failure},
    guard::Guard,
    message::Message,
    tally::{Tallies, Tally},
};
use crate::{
    model::{AckId, Error, Kind, Name, PushTarget, Result, Timestamp},
    quota::{Holder, NestedQuota},
    store::{LeaseUpdate, PullRequest, Pulled, Store, Ticket},
};

/// How many posts a node may have under way, and how many of them for one container.
pub const POSTS: usize = 2048;
const CONTAINER_POSTS: usize = 768;
/// So many of them are only for containers that have no other, or a hundred endpoints that hang could take them all.
const RESERVED_POSTS: usize = 1024;
const LEAST_WINDOW: usize = 8;
const LARGEST_WINDOW: usize = 256;
const QUICK_REPLY: Duration = Duration::from_millis(100);
/// For the messages that are held: what a subscription can always have, the most that it can, and all together.
const MEMORY: [usize; 3] = [64 << 10, 16 << 20, 128 << 20];

/// A post begins in the first `RENEWAL` of its lease and takes at most `TIMEOUT`. So it has ended, and its outcome
/// has had time to be recorded, before another node can lease the same expiration.
const LEASE: Duration = Duration::from_secs(30);
const RENEWAL: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(15);

/// How long posts may go on once the server is stopping.
const GRACE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// The store says every second that a shard is ready. Once it has stopped saying so, a pull would find nothing.
const READY_FOR: Duration = Duration::from_secs(3);
const IDLE: Duration = Duration::from_secs(30);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub struct Shared {
    pub store: Store,
    pub stopping: CancellationToken,
    endpoints: Endpoints,
    tallies: Arc<Tallies>,
    posts: NestedQuota,
    memory: Arc<NestedQuota>,
}

pub struct Sender {
    shared: Arc<Shared>,
    container: Name,
    subscription: Name,
    holder: Holder,
    tally: Arc<Tally>,
    /// Keeps posts in order, and out of the queue for the node's quota until they could begin.
    turns: Semaphore,
    /// Cancelled when the posts that are left must be given up.
    stopped: CancellationToken,
    endpoint: Mutex<Option<(PushTarget, Opened)>>,
    last_warning: Mutex<Option<Instant>>,
}

type Opened = Result<Arc<Endpoint>, Cause>;

/// One shard's answer to a pull for `count` expirations.
struct Batch {
    shard: u8,
    count: usize,
    /// By the monotonic clock. The leases began no earlier.
    asked: Duration,
    pulled: Option<Pulled>,
    /// Holds the memory for what was pulled.
    _ticket: Arc<Ticket>,
}

/// A leased expiration that is no longer held.
struct Finished {
    id: AckId,
    bytes: usize,
    /// How long its post took. `None` if its lease was lost before it could be posted.
    outcome: Option<Result<Duration, Failure>>,
}

impl Shared {
    pub fn new(store: Store, guard: Arc<Guard>, tallies: Arc<Tallies>, stopping: CancellationToken) -> Result<Self> {
        let [least, most, total] = MEMORY;
        let posts =
            NestedQuota::new(0, CONCURRENCY, CONTAINER_POSTS, POSTS - RESERVED_POSTS).with_reserve(RESERVED_POSTS);
        let memory = Arc::new(NestedQuota::new(least, most, total, total));
        Ok(Self { store, stopping, endpoints: Endpoints::new(guard)?, tallies, posts, memory })
    }
}

impl Sender {
    /// `number` tells it from the node's other senders.
    pub fn new(shared: Arc<Shared>, (container, subscription): (Name, Name), number: u64) -> Self {
        Self {
            tally: shared.tallies.of(&container, &subscription),
            shared,
            container,
            subscription,
            holder: Holder::Connection(number),
            turns: Semaphore::new(CONCURRENCY),
            stopped: CancellationToken::new(),
            endpoint: Mutex::default(),
            last_warning: Mutex::default(),
        }
    }

    /// The `inbox` names the shards that have something ready. It ends once that is closed and its work is done.
    pub async fn run(self, mut inbox: mpsc::UnboundedReceiver<u8>) {
        let (mut pulls, mut posts, mut records) =
            (FuturesUnordered::new(), FuturesUnordered::new(), FuturesUnordered::new());
        let (mut shards, mut outcomes, mut breaker) = (Shards::default(), Vec::new(), Breaker::default());
        let (mut window, mut requested, mut is_open) = (LEAST_WINDOW, 0, true);
        let (mut memory, mut bytes) = (self.shared.memory.empty(Holder::Anyone, self.holder.clone()), 0);
        let mut grace = pin!(self.shared.stopping.cancelled().then(|()| tokio::time::sleep(GRACE)));
        loop {
            if records.is_empty() && !outcomes.is_empty() {
                records.push(self.record(std::mem::take(&mut outcomes)));
            }
            // While outcomes wait for the store, more pulls would only compete with them for the budget.
            let mut room = window.saturating_sub(posts.len() + requested + outcomes.len().saturating_sub(window));
            let pause = breaker.pause(self.monotonic());
            while room > 0
                && pause.is_none()
                && !self.shared.stopping.is_cancelled()
                && let Some((shard, others)) = shards.take(self.shared.store.now())
            {
                let count = room.div_ceil(others + 1);
                (room, requested) = (room - count, requested + count);
                pulls.push(self.pull(shard, count));
            }
            let is_idle = pulls.is_empty() && posts.is_empty() && records.is_empty();
            if is_idle && !is_open {
                return;
            }
            tokio::select! {
                shard = inbox.recv(), if is_open => match shard {
                    Some(shard) => shards.mark(shard, self.shared.store.now()),
                    None => is_open = false,
                },
                Some(Batch { shard, count, asked, pulled, _ticket }) = pulls.next() => {
                    requested -= count;
                    shards.release(shard);
                    if let Some(Pulled { deliveries, options: Some(options), .. }) = pulled {
                        let endpoint = self.open(options.push.as_ref());
                        for delivery in deliveries {
                            let id = delivery.ack_id;
                            let message = Message::new(&self.container, &self.subscription, delivery);
                            bytes += message.bytes();
                            posts.push(self.deliver(endpoint.clone(), id, message, asked));
                        }
                        memory.resize(bytes);
                    }
                }
                Some(first) = posts.next() => {
                    // Taking all that have finished makes the next pull and the next record larger.
                    let rest = std::iter::from_fn(|| posts.next().now_or_never().flatten());
                    for finished in [first].into_iter().chain(rest) {
                        bytes -= finished.bytes;
                        if let Some(outcome) = finished.outcome {
                            window = next_window(window, outcome.ok());
                            breaker.observe(outcome.err(), self.monotonic());
                            outcomes.push((finished.id, outcome.err()));
                        }
                    }
                    memory.resize(bytes);
                }
                Some(()) = records.next() => {}
                Some(()) = OptionFuture::from(pause.map(|pause| self.shared.store.clock().sleep(pause))) => {}
                () = &mut grace, if !self.stopped.is_cancelled() => self.stopped.cancel(),
                () = tokio::time::sleep(IDLE), if is_idle => inbox.close(),
            }
        }
    }

    async fn pull(&self, shard: u8, count: usize) -> Batch {
        let ticket = Arc::new(Ticket::new(None, Some((self.shared.memory.clone(), self.holder.clone()))));
        let (store, subscription) = (self.shared.store.with(ticket.clone()), self.subscription.clone());
        let request = PullRequest {
            subscription,
            max_count: count,
            lease: LEASE,
            wait: Duration::ZERO,
            shard: Some(shard),
            is_for_push: true,
        };
        let (asked, pulled) = loop {
            let asked = self.monotonic();
            let error = match store.pull(&self.container, request.clone()).await {
                Ok(pulled) => break (asked, Some(pulled)),
                Err(error) => error,
            };
            // After any other failure the store says again that the shard is ready, if it still is.
            let Some(delay) = error.retry_delay() else { break (asked, None) };
            let pause = async {
                match ticket.wait_for_room() {
                    Some(room) => room.await,
                    None => store.clock().sleep(delay).await,
                }
            };
            if self.shared.stopping.run_until_cancelled(pause).await.is_none() {
                break (asked, None);
            }
        };
        Batch { shard, count, asked, pulled, _ticket: ticket }
    }

    /// The endpoint is kept, with its connections, until the target changes.
    fn open(&self, target: Option<&PushTarget>) -> Opened {
        let (target, mut kept) = (target.ok_or(Cause::NoEndpoint)?, self.endpoint.lock());
        kept.take_if(|(known, _)| known != target);
        kept.get_or_insert_with(|| (target.clone(), self.shared.endpoints.open(target).map(Arc::new))).1.clone()
    }

    async fn deliver(&self, endpoint: Opened, id: AckId, message: Message, leased: Duration) -> Finished {
        let bytes = message.bytes();
        let outcome = match endpoint {
            Ok(endpoint) => self.stopped.run_until_cancelled(self.post(&endpoint, id, message, leased)).await,
            Err(cause) => Some(Some(Err(cause.into()))),
        };
        let outcome = outcome.unwrap_or(Some(Err(Cause::Stopped.into())));
        match outcome {
            Some(Ok(_)) => drop(self.tally.accepted.inc()),
            Some(Err(failure)) => self.count_failure(failure.cause),
            None => {}
        }
        Finished { id, bytes, outcome }
    }

    /// Waits for a slot, and posts. Returns `None` if the lease was lost meanwhile.
    async fn post(
        &self,
        endpoint: &Endpoint,
        id: AckId,
        message: Message,
        mut leased: Duration,
    ) -> Option<Result<Duration, Failure>> {
        let (clock, posts) = (self.shared.store.clock(), &self.shared.posts);
        let mut waiting = pin!(async {
            let turn = self.turns.acquire().await;
            let mut post = posts.empty(Holder::Container(self.container.clone()), self.holder.clone());
            post.wait_for(1).await;
            (turn, post)
        });
        let mut slot = None;
        loop {
            match (leased + RENEWAL).checked_sub(self.monotonic()).filter(|left| !left.is_zero()) {
                Some(_) if slot.is_some() => break,
                Some(left) => tokio::select! {
                    biased;
                    granted = &mut waiting => slot = Some(granted),
                    () = clock.sleep(left) => {}
                },
                None => {
                    leased = self.monotonic();
                    self.update(vec![id], LeaseUpdate::Extend(LEASE)).await.ok().filter(Vec::is_empty)?;
                }
            }
        }
        let start = self.monotonic();
        let outcome = tokio::select! {
            biased;
            () = clock.sleep(TIMEOUT) => Err(Cause::TimedOut.into()),
            outcome = endpoint.post(message) => outcome,
        };
        let elapsed = self.monotonic().saturating_sub(start);
        self.shared.tallies.seconds.observe(elapsed.as_secs_f64());
        Some(outcome.map(|()| elapsed))
    }

    /// If an outcome cannot be recorded, its lease runs out and the expiration is posted again.
    async fn record(&self, outcomes: Vec<(AckId, Option<Failure>)>) {
        // An id from before the subscription was recreated would have the store refuse all that came with it.
        let mut groups: HashMap<_, Vec<AckId>> = HashMap::new();
        for (id, failure) in outcomes {
            groups.entry((id.epoch, id.subscription, failure)).or_default().push(id);
        }
        let updates = groups.into_iter().map(|((_, _, failure), ids)| {
            let hand_back =
                |Failure { cause, delay, .. }| LeaseUpdate::HandBack { delay, reason: Some(cause.to_string().into()) };
            self.update(ids, failure.map_or(LeaseUpdate::Acknowledge, hand_back))
        });
        futures_util::future::join_all(updates).await;
    }

    /// Tries through throttling and outages, for as long as a lease lasts. Returns the ids that had no effect.
    async fn update(&self, ids: Vec<AckId>, update: LeaseUpdate) -> Result<Vec<AckId>> {
        let (store, give_up) = (&self.shared.store, self.monotonic() + LEASE);
        let may_pass = |error: &Error| matches!(error.kind(), Kind::Exhausted | Kind::Unavailable | Kind::Uncertain);
        loop {
            match store.update_leases(&self.container, self.subscription.clone(), ids.clone(), update.clone()).await {
                Err(error) if may_pass(&error) && self.monotonic() < give_up && !self.stopped.is_cancelled() => {
                    store.clock().sleep(error.retry_delay().unwrap_or(RETRY_PAUSE)).await;
                }
                outcome => return outcome.map(|(stale, _)| stale),
            }
        }
    }

    fn count_failure(&self, cause: Cause) {
        self.tally.failed.inc();
        let mut last = self.last_warning.lock();
        if last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            *last = Some(Instant::now());
            tracing::warn!(container = ?&*self.container, subscription = ?&*self.subscription, %cause, "a push failed");
        }
    }

    fn monotonic(&self) -> Duration {
        self.shared.store.clock().read().monotonic
    }
}

/// `accepted` is how long a post took, if it succeeded.
fn next_window(window: usize, accepted: Option<Duration>) -> usize {
    match accepted {
        Some(time) if time <= QUICK_REPLY => (window + 1).min(LARGEST_WINDOW),
        Some(_) => (window + 1).min(CONCURRENCY),
        None => (window - 1).clamp(LEAST_WINDOW, CONCURRENCY),
    }
}

/// Which shards to pull from. They take turns, and each has one pull at a time.
#[derive(Default)]
struct Shards {
    /// With the time at which the store last said so.
    ready: VecDeque<(u8, Timestamp)>,
    pulling: Vec<u8>,
}

impl Shards {
    fn mark(&mut self, shard: u8, now: Timestamp) {
        match self.ready.iter_mut().find(|(each, _)| *each == shard) {
            Some((_, time)) => *time = now,
            None => self.ready.push_back((shard, now)),
        }
    }

    /// The next one, and how many others could be pulled now.
    fn take(&mut self, now: Timestamp) -> Option<(u8, usize)> {
        self.ready.retain(|(_, time)| now.since(*time) <= READY_FOR);
        let is_free = |(shard, _): &(u8, Timestamp)| !self.pulling.contains(shard);
        let (shard, _) = self.ready.remove(self.ready.iter().position(is_free)?)?;
        let others = self.ready.iter().filter(|each| is_free(each)).count();
        self.pulling.push(shard);
        Some((shard, others))
    }

    fn release(&mut self, shard: u8) {
        self.pulling.retain(|each| *each != shard);
    }
}
