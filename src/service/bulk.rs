//! A bulk write: reads requests while earlier ones are being committed, up to a window.

use std::{future::pending, pin::Pin, sync::Arc};

use futures_util::{
    FutureExt, Stream, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream, FuturesOrdered, Peekable},
};

use super::{
    call::Call,
    write::{Write, WriteRequest},
};
use crate::{
    access::Role,
    model::{Error, Outcome, Reason, RequestUnits, Result, limits},
    query::Conditions,
    quota::{Holder, Permit},
    store::{PendingWrites, Ticket},
};

/// Enough for a step that is being synced, one that is being decided, and the next to be waiting.
const WINDOW_BYTES: usize = 6 << 20;
/// What a write counts for beside its request, however small it is.
const WRITE_BYTES: usize = 320;

pub struct BulkRequest {
    pub container: String,
    /// One that the front could not read is an error, and fails alone.
    pub writes: Vec<Result<WriteRequest>>,
    /// How much memory it takes.
    pub bytes: usize,
}

pub struct BulkReply {
    /// The number of the first write, counted from the start of the stream.
    pub first_index: u64,
    /// Their items have no bodies.
    pub outcomes: Vec<Result<Outcome>>,
    pub charge: RequestUnits,
}

struct Bulk {
    call: Call,
    /// `None` once reading is over.
    requests: Option<Peekable<BoxStream<'static, Result<BulkRequest>>>>,
    /// What ends the stream after the last reply, if not success.
    failure: Option<Error>,
    /// Each reply, with its request's share of the window.
    replies: FuturesOrdered<BoxFuture<'static, (BulkReply, usize)>>,
    window_bytes: usize,
    write_count: u64,
    /// Among the streams of the container that its first request names.
    slot: Option<Permit>,
}

impl Call {
    /// One reply for each request. The stream of requests must be safe to poll in part.
    pub fn bulk_write(
        self,
        requests: BoxStream<'static, Result<BulkRequest>>,
    ) -> Result<impl Stream<Item = Result<BulkReply>>> {
        self.caller.require(Role::Write)?;
        let bulk = Bulk {
            call: self,
            requests: Some(requests.peekable()),
            failure: None,
            replies: FuturesOrdered::new(),
            window_bytes: 0,
            write_count: 0,
            slot: None,
        };
        Ok(stream::unfold(bulk, |mut bulk| async { Some((bulk.next_reply().await?, bulk)) }))
    }
}

impl Bulk {
    async fn next_reply(&mut self) -> Option<Result<BulkReply>> {
        loop {
            let has_room = self.window_bytes < WINDOW_BYTES;
            let next_request = async {
                let requests = self.requests.as_mut().filter(|_| has_room)?;
                Some(self.call.until_ended(requests.next().map(Option::transpose)).await)
            };
            let received = tokio::select! {
                biased;
                Some((reply, bytes)) = self.replies.next() => {
                    self.window_bytes -= bytes;
                    return Some(Ok(reply));
                }
                Some(received) = next_request => received,
                else => return self.failure.take().map(Err),
            };
            self.failure = match received {
                Ok(Some(request)) => match self.submit(request).await {
                    Ok(()) => continue,
                    Err(error) => Some(error),
                },
                ended => ended.err(),
            };
            self.requests = None;
        }
    }

    async fn submit(&mut self, BulkRequest { container, writes, bytes }: BulkRequest) -> Result<()> {
        let (name, count) = (self.call.caller.container(&container)?, writes.len());
        let (call, bytes) = (self.call.clone().with_request_bytes(bytes), bytes + (count + 1) * WRITE_BYTES);
        if count > limits::BULK_OPERATIONS {
            let message = format!("a bulk request must have at most {} writes, not {count}", limits::BULK_OPERATIONS);
            return Err(Error::new(Reason::RequestTooLarge, message));
        }
        let quotas = &call.service.0.quotas;
        if self.slot.is_none() {
            let slot = quotas.bulk_writes.try_take(Holder::Container(name.clone()), 1);
            self.slot = Some(slot.ok_or_else(|| Error::overloaded("too many bulk writes are open"))?);
        }
        // The writes share a ticket of their own, which gives the memory back once the actor has answered them.
        let ticket = Arc::new(Ticket::new(call.ticket.deadline(), None));
        ticket.hold_request(name.clone(), quotas.large_requests.take(Holder::Bulk(name.clone()), bytes).await);

        let (schema, caller) = (call.store.settings(&name).await?.schema.clone(), call.caller.clone());
        let has_sql = writes.iter().flatten().any(WriteRequest::has_sql);
        let prepare = move || {
            let (mut operations, mut conditions) = (Vec::with_capacity(count), Conditions::default());
            let check = |request: Result<WriteRequest>| {
                let request = request?;
                if matches!(request.write, Write::Get(_)) || request.options.return_item {
                    return Err(Error::new(
                        Reason::InvalidOperation,
                        "a bulk write returns no item; use GetItems or a batch",
                    ));
                }
                request.prepare(&caller, &schema, &mut conditions).map(|operation| operations.push(operation))
            };
            (writes.into_iter().map(check).collect(), operations, schema, conditions.pattern_bytes())
        };
        // While another thread parses this request, the next one is received and decoded here.
        let has_room = self.window_bytes + bytes < WINDOW_BYTES;
        let read_ahead = async {
            if let Some(requests) = self.requests.as_mut().filter(|_| has_room) {
                Pin::new(requests).peek().await;
            }
            pending().await
        };
        let (checks, operations, schema, pattern_bytes) = tokio::select! {
            biased;
            parsed = call.parse(&name, has_sql, prepare) => parsed?,
            never = read_ahead => never,
        };
        let (pending, bytes) = (call.store.with(ticket).write_all(&name, &schema, operations)?, bytes + pattern_bytes);

        self.replies.push_back(reply(self.write_count, checks, pending).map(move |reply| (reply, bytes)).boxed());
        self.write_count += count as u64;
        self.window_bytes += bytes;
        Ok(())
    }
}

/// `pending` has a write for each of `checks` that passed.
async fn reply(first_index: u64, checks: Vec<Result<()>>, pending: PendingWrites) -> BulkReply {
    let (mut pending, mut outcomes, mut charge) =
        (pending.outcomes().await, Vec::with_capacity(checks.len()), RequestUnits(0.0));
    for check in checks {
        let outcome = match check.map(|()| pending.next()) {
            Ok(Some(outcome)) => outcome,
            Ok(None) => break,
            Err(error) => {
                outcomes.push(Err(error));
                continue;
            }
        };
        charge += match &outcome {
            Ok(outcome) => outcome.charge,
            // The actor looked before it refused, unless it throttled the write or failed.
            Err(error) if error.retry_delay().is_none() && !error.is_fault() => RequestUnits::LOOKUP,
            Err(_) => RequestUnits(0.0),
        };
        outcomes.push(outcome);
    }
    BulkReply { first_index, outcomes, charge }
}
