//! The service's shared state, and one call's view of it.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{Stream, stream};
use http_body_util::BodyExt;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    memory::{CALL_BYTES, Quotas, SMALL_REQUEST_BYTES},
    metrics::Metrics,
    outbox::{Connection, Outbox},
};
use crate::{
    access::{Caller, Role, Tokens},
    model::{Error, Name, Reason, Result},
    push::{AllowList, Guard, Pusher},
    quota::{Holder, Permit},
    store::{Health, Store, Ticket},
};

/// A larger request is parsed off the runtime's workers, which a flood of them would keep from other calls.
const INLINE_PARSE_BYTES: usize = 64 << 10;
/// A large request that waits for room for its reply keeps others from its container, so it soon gives up.
const LARGE_REQUEST_PATIENCE: Duration = Duration::from_secs(1);
const ARRIVAL_TIME: Duration = Duration::from_secs(60);

/// Its clones are the same service.
#[derive(Clone)]
pub struct Service(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub store: Store,
    tokens: Tokens,
    stopping: CancellationToken,
    pub metrics: Arc<Metrics>,
    pub quotas: Quotas,
    outbox: Arc<Outbox>,
    push_guard: OnceLock<Arc<Guard>>,
}

/// A call whose caller is known.
#[derive(Clone)]
pub struct Call {
    pub(super) service: Service,
    pub(super) caller: Caller,
    pub(super) store: Store,
    pub(super) ticket: Arc<Ticket>,
    connection: Arc<Connection>,
    request_bytes: usize,
}

/// A request's share of memory before its container is known.
pub struct Arrival(Permit);

impl Arrival {
    /// Says how many bytes have come so far. Only those count, so a slow sender holds little.
    pub fn count(&mut self, bytes: usize) -> Result<()> {
        self.0.try_grow_to(bytes).then_some(()).ok_or_else(|| Error::overloaded("too many requests are arriving"))
    }
}

impl Service {
    /// Streams and long polls end with UNAVAILABLE once `stopping` is cancelled. It needs a tokio runtime.
    pub fn new(store: Store, tokens: Tokens, stopping: CancellationToken) -> Self {
        let (metrics, outbox) = (Arc::new(Metrics::new(&store)), Arc::<Outbox>::default());
        tokio::spawn(stopping.clone().run_until_cancelled_owned(outbox.clone().close_stuck_connections()));
        tokio::spawn(stopping.clone().run_until_cancelled_owned(store.clone().run_filters()));
        tokio::spawn(stopping.clone().run_until_cancelled_owned(store.clone().run_builds()));
        let (quotas, push_guard) = Default::default();
        Self(Arc::new(Inner { store, tokens, stopping, metrics, quotas, outbox, push_guard }))
    }

    /// Lets subscriptions name the endpoints that `guard` allows, and returns the work of posting to them.
    /// Call it once, before any call is served.
    pub fn pusher(&self, guard: Guard) -> Result<Pusher> {
        let Inner { store, stopping, metrics, push_guard, .. } = &*self.0;
        let guard = push_guard.get_or_init(|| Arc::new(guard));
        Pusher::new(store.clone(), guard.clone(), metrics.pushes.clone(), stopping.clone())
    }

    pub(super) fn check_push_endpoint(&self, endpoint: &str) -> Result<()> {
        let closed = Guard::new(AllowList::default(), Vec::new());
        self.0.push_guard.get().map_or(&closed, Arc::as_ref).check(endpoint).map(drop)
    }

    pub fn tokens(&self) -> &Tokens {
        &self.0.tokens
    }

    /// Registers a connection, which must end when `close` is cancelled.
    pub fn connection(&self, close: CancellationToken) -> Arc<Connection> {
        self.0.outbox.connection(close)
    }

    /// Whether the store can still work, now or once its disk or database is back.
    pub fn is_alive(&self) -> bool {
        *self.0.store.health().borrow() != Health::Dead
    }

    /// Whether commits can succeed.
    pub fn is_serving(&self) -> bool {
        matches!(*self.0.store.health().borrow(), Health::Serving | Health::Degraded) && !self.0.stopping.is_cancelled()
    }

    /// The metrics that a caller may see, in the OpenMetrics text format.
    pub async fn metrics(&self, caller: &Caller) -> String {
        self.0.metrics.render(&self.0.store, caller).await
    }

    pub(super) fn call(&self, caller: Caller, connection: Arc<Connection>, deadline: Option<Instant>) -> Call {
        let ticket = Arc::new(Ticket::new(deadline, Some((connection.reply_quota(), connection.holder()))));
        Call {
            service: self.clone(),
            caller,
            store: self.0.store.with(ticket.clone()),
            ticket,
            connection,
            request_bytes: 0,
        }
    }
}

impl Call {
    /// Counts a request while it arrives. Drop it once the request has been decoded.
    pub fn arrival(&self) -> Arrival {
        Arrival(self.service.0.quotas.arriving.empty(self.connection.holder()))
    }

    /// Reads an HTTP request's body, of at most `limit` bytes.
    pub async fn receive<B>(&self, mut body: B, limit: usize) -> Result<Bytes>
    where
        B: http_body::Body<Data = Bytes, Error: std::fmt::Display> + Unpin,
    {
        let unread = |reason, why: &dyn std::fmt::Display| {
            Error::new(
                reason,
                format!("the body must be at most {} MiB, and arrive within a minute: {why}", limit >> 20),
            )
        };
        if body.is_end_stream() {
            return Ok(Bytes::new());
        }
        if let Some(bytes) = body.size_hint().upper().filter(|bytes| *bytes > limit as u64) {
            return Err(unread(Reason::RequestTooLarge, &format_args!("it has {bytes} bytes")));
        }
        let (mut arrival, mut text) = (self.arrival(), Vec::new());
        let receive = async {
            while let Some(frame) = body.frame().await {
                let frame = frame.map_err(|error| unread(Reason::UnreadableBody, &error))?;
                text.extend_from_slice(&frame.into_data().unwrap_or_default());
                if text.len() > limit {
                    return Err(unread(Reason::RequestTooLarge, &"it is longer"));
                }
                arrival.count(text.len())?;
            }
            Ok(())
        };
        tokio::time::timeout(ARRIVAL_TIME, receive).await.map_err(|error| unread(Reason::UnreadableBody, &error))??;
        Ok(text.into())
    }

    /// Runs a front's own long work, such as compression, off the runtime's workers. It may make up
    /// to `bytes`, which count as arriving until it is back.
    ///
    /// It waits for a thread in a task of its own. A stream of requests may go unpolled for long, and would keep
    /// the thread that it was granted meanwhile.
    pub async fn offload<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let (call, mut arrival) = (self.clone(), self.arrival());
        let prepare = move || arrival.count(bytes).map(|()| move || (work(), arrival));
        let task = tokio::spawn(async move { call.on_thread(call.connection.holder(), prepare).await });
        Ok(AbortOnDropHandle::new(task).await.map_err(Error::internal)??.0)
    }

    /// Does work on a reply of `bytes`. A large one would hold up other calls, so it leaves the runtime's workers.
    pub async fn convert_reply(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<Bytes> + Send + 'static,
    ) -> Result<Bytes> {
        const INLINE_BYTES: usize = 32 << 10;
        if bytes <= INLINE_BYTES { work() } else { self.offload(0, work).await? }
    }

    /// Says how much memory the decoded request takes.
    pub fn with_request_bytes(self, request_bytes: usize) -> Self {
        Self { request_bytes, ..self }
    }

    /// Whether commits can succeed. This needs no role.
    pub fn is_serving(&self) -> bool {
        self.service.is_serving()
    }

    /// [`Self::is_serving`] now and after each change. It fails once the server is stopping.
    pub fn watch_serving(self) -> impl Stream<Item = Result<bool>> {
        stream::try_unfold((self.store.health(), None, self), async |(mut health, last, call)| {
            while last == Some(call.is_serving()) {
                let ended = call.service.0.stopping.run_until_cancelled(health.changed()).await.is_none();
                if ended && last == Some(false) {
                    return Err(Error::shutting_down());
                }
            }
            let is_serving = call.is_serving();
            Ok(Some((is_serving, (health, Some(is_serving), call))))
        })
    }

    /// Checks the caller's role and container, and counts the request against that container.
    pub(super) fn admit(&self, role: Role, container: &str) -> Result<Name> {
        self.caller.require(role)?;
        let name = self.caller.container(container)?;
        let quotas = &self.service.0.quotas;
        let quota = if self.is_large() { &quotas.large_requests } else { &quotas.small_requests };
        let permit = quota.try_take(Holder::Container(name.clone()), self.request_bytes + CALL_BYTES);
        self.ticket
            .hold_request(name.clone(), permit.ok_or_else(|| Error::overloaded("too many requests are in progress"))?);
        Ok(name)
    }

    /// Does work whose reply needs room. If there is none, it waits for some and starts again.
    pub(super) async fn with_room<T, F: Future<Output = Result<T>>>(&self, mut work: impl FnMut() -> F) -> Result<T> {
        loop {
            match work().await {
                Err(error) => self.wait_for_room(error).await?,
                Ok(reply) => {
                    self.wait_to_encode().await;
                    return Ok(reply);
                }
            }
        }
    }

    /// Encoding a large reply keeps a worker of the runtime busy for a millisecond or more. So such
    /// replies go on a few at a time, each after the tasks that are ready, and a burst of them delays no other call.
    pub(super) async fn wait_to_encode(&self) {
        if let Some(container) = self.ticket.large_reply() {
            let _turn = self.service.0.quotas.encoders.take(Holder::Container(container), 1).await;
            tokio::task::yield_now().await;
        }
    }

    /// Succeeds once there is room, if that is what the work failed for. Otherwise it returns the `error`.
    pub(super) async fn wait_for_room(&self, error: Error) -> Result<()> {
        let Some(room) = self.ticket.wait_for_room().filter(|_| error.retry_delay().is_some()) else {
            return Err(error);
        };
        if self.is_large() {
            return tokio::time::timeout(LARGE_REQUEST_PATIENCE, room).await.map_err(|_| error);
        }
        room.await;
        Ok(())
    }

    /// Does work that may take long, unless the server stops or the caller's token is revoked or expires.
    pub(super) async fn until_ended<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.service.0.stopping.cancelled() => Err(Error::shutting_down()),
            error = self.caller.revoked() => Err(error),
            outcome = work => outcome,
        }
    }

    /// Runs work that takes time in proportion to the size of the request. If that `has_sql` it may take long
    /// however small it is, since a regular expression is compiled when it is read.
    pub(super) async fn parse<T: Send + 'static>(
        &self,
        name: &Name,
        has_sql: bool,
        parse: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        if self.request_bytes <= INLINE_PARSE_BYTES && !has_sql {
            return Ok(parse());
        }
        self.on_thread(Holder::Container(name.clone()), || Ok(parse)).await
    }

    /// `prepare` runs once a thread is free, and returns the work for it.
    async fn on_thread<T: Send + 'static, W: FnOnce() -> T + Send + 'static>(
        &self,
        holder: Holder,
        prepare: impl FnOnce() -> Result<W>,
    ) -> Result<T> {
        let thread = self.service.0.quotas.threads.take(holder, 1).await;
        let work = prepare()?;
        tokio::task::spawn_blocking(move || (work(), thread).0).await.map_err(Error::internal)
    }

    fn is_large(&self) -> bool {
        self.request_bytes > SMALL_REQUEST_BYTES
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;
    use tokio::sync::oneshot;

    use super::*;
    use crate::{clock::Clock, storage::embedded::Embedded};

    #[tokio::test]
    async fn offloaded_work_gets_its_thread_though_its_caller_is_not_polled() {
        let store = Store::start(Box::new(Embedded::in_memory().unwrap()), Clock::system(), true).unwrap();
        let service = Service::new(store, Tokens::load(None).unwrap(), CancellationToken::new());
        let caller = service.tokens().authenticate(&http::HeaderMap::new()).unwrap();
        let call = service.call(caller, service.connection(CancellationToken::new()), None);
        let busy: Vec<_> =
            std::iter::from_fn(|| service.0.quotas.threads.try_take(call.connection.holder(), 1)).collect();

        let (report, done) = oneshot::channel();
        let mut waiting = pin!(call.offload(0, || report.send(())));
        assert!(waiting.as_mut().now_or_never().is_none());
        drop(busy);
        tokio::time::timeout(Duration::from_secs(10), done).await.unwrap().unwrap();
    }
}
