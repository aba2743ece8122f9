//! What happens around every call: its token, its deadline, its metrics, and the memory of its replies.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};

use super::{
    call::{Call, Service},
    outbox::Connection,
};
use crate::{
    access::Caller,
    model::{Error, Result},
};

/// Where a call comes from.
pub struct Origin<'a> {
    /// Its label in the metrics.
    pub method: &'static str,
    pub credentials: Credentials<'a>,
    pub connection: Arc<Connection>,
    pub timeout: Option<Duration>,
}

pub enum Credentials<'a> {
    /// For a method that needs none. The caller has no role.
    None,
    /// The headers that hold its token.
    Bearer(&'a http::HeaderMap),
    /// What came of checking its signature.
    Checked(Result<Caller>),
}

pub enum Reply<T> {
    One(T),
    /// It ends at its first error.
    Many(BoxStream<'static, Result<T>>),
}

impl<T: Send + 'static> Reply<T> {
    /// Converts each message, as it comes.
    pub async fn then<U, F>(self, convert: impl Fn(T) -> F + Send + 'static) -> Result<Reply<U>>
    where
        F: Future<Output = Result<U>> + Send + 'static,
    {
        Ok(match self {
            Self::One(message) => Reply::One(convert(message).await?),
            Self::Many(messages) => Reply::Many(messages.and_then(convert).boxed()),
        })
    }
}

/// Counts a call when it is dropped, as cancelled unless it was seen to end.
struct Tally {
    service: Service,
    method: &'static str,
    code: &'static str,
}

impl Tally {
    fn end(mut self, error: Option<&Error>) {
        self.code = error.map_or("OK", |error| error.kind().code_name());
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.service.0.metrics.count_request(self.method, self.code);
    }
}

impl Service {
    /// Runs a call. `answer` reads its request, does the work, and encodes the replies. When the
    /// deadline passes the work is dropped, which stops a query and withdraws a waiting write.
    pub async fn serve<F>(&self, origin: Origin<'_>, answer: impl FnOnce(Call) -> F) -> Result<Reply<Bytes>>
    where
        F: Future<Output = Result<Reply<Bytes>>>,
    {
        let (start, Origin { method, credentials, connection, timeout }) = (Instant::now(), origin);
        let tally = Tally { service: self.clone(), method, code: "CANCELLED" };
        let deadline = timeout.and_then(|timeout| start.checked_add(timeout));
        let outcome = async {
            let caller = match credentials {
                Credentials::None => Caller::nobody(),
                Credentials::Bearer(headers) => self.tokens().authenticate(headers)?,
                Credentials::Checked(caller) => caller?,
            };
            let call = self.call(caller, connection.clone(), deadline);
            let ticket = call.ticket.clone();
            let reply = by(deadline, answer(call)).await;
            Ok((reply.map_err(|error| self.0.store.queue_retry(ticket.container(), error))?, ticket))
        };
        let outcome = outcome.await;
        self.0.metrics.observe_latency(method, start.elapsed());
        let (reply, ticket) = match outcome {
            Ok(answered) => answered,
            Err(error) => {
                tally.end(Some(&error));
                return Err(error);
            }
        };

        ticket.release_request();
        let count = move |bytes: Bytes| match ticket.finish_reply(bytes.len()) {
            Some(permit) => connection.attach(bytes, permit),
            None => bytes,
        };
        Ok(match reply {
            Reply::One(bytes) => {
                tally.end(None);
                Reply::One(count(bytes))
            }
            Reply::Many(replies) => {
                let next = move |state: Option<(BoxStream<'static, Result<Bytes>>, Tally)>| async move {
                    let (mut replies, tally) = state?;
                    match by(deadline, async { replies.next().await.transpose() }).await.transpose() {
                        Some(Ok(bytes)) => Some((Ok(bytes), Some((replies, tally)))),
                        last => {
                            tally.end(last.as_ref().and_then(|last| last.as_ref().err()));
                            Some((last?, None))
                        }
                    }
                };
                Reply::Many(stream::unfold(Some((replies, tally)), next).map(move |bytes| bytes.map(&count)).boxed())
            }
        })
    }
}

async fn by<T>(deadline: Option<Instant>, work: impl Future<Output = Result<T>>) -> Result<T> {
    match deadline {
        None => work.await,
        // A timeout looks at its work first, so a stream that always has a reply ready would never end.
        Some(deadline) if deadline <= Instant::now() => Err(Error::timed_out()),
        Some(deadline) => {
            tokio::time::timeout_at(deadline.into(), work).await.unwrap_or_else(|_| Err(Error::timed_out()))
        }
    }
}
