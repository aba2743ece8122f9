//! `BulkWrite`: reads requests while earlier ones are being committed, up to a window.

use std::sync::Arc;

use futures_util::{
    FutureExt, Stream, StreamExt,
    future::BoxFuture,
    stream::{self, FuturesOrdered},
};
use prost::Message;
use tokio::sync::OwnedSemaphorePermit;
use tonic::{Code, Status, Streaming};

use super::{Services, convert, intake, operation::read_operation};
use crate::{
    access::Caller,
    model::{Error, Reason, RequestUnits, Result, limits},
    proto::{BulkResult, BulkWriteRequest, BulkWriteResponse},
    store::PendingWrite,
};

/// Enough for the actor to find its next step waiting when it finishes one.
const WINDOW_BYTES: usize = 3 << 20;
/// What a write counts for in the window, however small it is.
const WRITE_BYTES: usize = 512;

struct Bulk {
    services: Arc<Services>,
    caller: Caller,
    /// `None` once reading is over.
    requests: Option<Streaming<BulkWriteRequest>>,
    /// What ends the stream after the last reply, if not success.
    failure: Option<Status>,
    /// Each reply, with its request's share of the window.
    replies: FuturesOrdered<BoxFuture<'static, (BulkWriteResponse, usize)>>,
    window_bytes: usize,
    write_count: u64,
    _place: OwnedSemaphorePermit,
}

pub fn start(
    services: Arc<Services>,
    caller: Caller,
    requests: Streaming<BulkWriteRequest>,
) -> Result<impl Stream<Item = Result<BulkWriteResponse, Status>>> {
    let place = services
        .bulk_writes
        .clone()
        .try_acquire_owned()
        .map_err(|_| Error::overloaded("too many bulk writes are open"))?;
    let bulk = Bulk {
        services,
        caller,
        requests: Some(requests),
        failure: None,
        replies: FuturesOrdered::new(),
        window_bytes: 0,
        write_count: 0,
        _place: place,
    };
    Ok(stream::unfold(bulk, |mut bulk| async { Some((bulk.next_reply().await?, bulk)) }))
}

impl Bulk {
    async fn next_reply(&mut self) -> Option<Result<BulkWriteResponse, Status>> {
        loop {
            let has_room = self.window_bytes < WINDOW_BYTES;
            let next_request = async {
                let requests = self.requests.as_mut().filter(|_| has_room)?;
                Some(self.services.until_ended(&self.caller, requests.message().map(Ok)).await)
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
                Ok(Ok(Some(request))) => match self.submit(request).await {
                    Ok(()) => continue,
                    Err(error) => Some(error.into()),
                },
                Ok(Ok(None)) => None,
                Ok(Err(status)) if status.code() == Code::OutOfRange => Some(intake::too_large().into()),
                Ok(Err(status)) => Some(status),
                Err(ended) => Some(ended.into()),
            };
            self.requests = None;
        }
    }

    async fn submit(&mut self, request: BulkWriteRequest) -> Result<()> {
        let name = self.caller.container(&request.container)?;
        let count = request.operations.len();
        if count > limits::BULK_OPERATIONS {
            let message = format!("a bulk request must have at most {} writes, not {count}", limits::BULK_OPERATIONS);
            return Err(Error::new(Reason::RequestTooLarge, message));
        }
        let bytes = request.encoded_len() + (count + 1) * WRITE_BYTES;
        let path = self.services.store.partition_key_path(&name).await?;

        let mut operations = Vec::with_capacity(count);
        let read = |operation| {
            read_operation(&self.caller, operation, &path, None).map(|operation| operations.push(operation))
        };
        let checks: Vec<Result<()>> = request.operations.into_iter().map(read).collect();
        let pending = self.services.store.write_all(&name, operations)?;

        self.replies.push_back(reply(self.write_count, checks, pending).map(move |reply| (reply, bytes)).boxed());
        self.write_count += count as u64;
        self.window_bytes += bytes;
        Ok(())
    }
}

/// `pending` has a write for each of `checks` that passed.
async fn reply(first_index: u64, checks: Vec<Result<()>>, pending: Vec<PendingWrite>) -> BulkWriteResponse {
    let (mut pending, mut results, mut charge) =
        (pending.into_iter(), Vec::with_capacity(checks.len()), RequestUnits(0.0));
    for (index, check) in (first_index..).zip(checks) {
        let mut result = BulkResult { index, ..BulkResult::default() };
        let outcome = match check.map(|()| pending.next()) {
            Ok(Some(write)) => write.outcome().await.inspect_err(|error| {
                // The actor looked before it refused, unless it throttled the write or failed.
                if error.retry_delay().is_none() && !error.is_fault() {
                    charge += RequestUnits::LOOKUP;
                }
            }),
            Ok(None) => break,
            Err(error) => Err(error),
        };
        match outcome {
            Ok(outcome) => {
                charge += outcome.charge;
                if let Some(item) = outcome.item {
                    (result.etag, result.expire_time) = (item.etag, item.deadline.map(convert::timestamp));
                }
            }
            Err(error) => result.error = Some(error.into()),
        }
        results.push(result);
    }
    BulkWriteResponse { results, request_charge: charge.rounded() }
}
