//! Turns a watch, of expirations or of changes, into a stream of replies.

use std::{pin::pin, time::Duration};

use futures_util::{Stream, StreamExt, stream};

use super::call::Call;
use crate::{
    model::{Change, Cursor, Error, Expiration, Name, Reason, Result, limits},
    quota::Holder,
    store::{FeedWatch, Watch},
};

const HEARTBEAT: Duration = Duration::from_secs(15);
/// A reply, unless one record or one batch is larger.
const REPLY_BYTES: usize = 128 << 10;

pub trait Follower: Send {
    type Record: Send;

    fn position(&self) -> Cursor;
    fn wait(&mut self) -> impl Future<Output = ()> + Send;
    fn next_records(&mut self) -> impl Future<Output = Result<Vec<Self::Record>>> + Send;
}

impl Follower for Watch {
    type Record = Expiration;

    fn position(&self) -> Cursor {
        self.cursor().clone()
    }

    async fn wait(&mut self) {
        self.ready().await;
    }

    async fn next_records(&mut self) -> Result<Vec<Expiration>> {
        self.read(REPLY_BYTES).await
    }
}

impl Follower for FeedWatch {
    type Record = Change;

    fn position(&self) -> Cursor {
        self.cursor().clone()
    }

    async fn wait(&mut self) {
        self.ready().await;
    }

    async fn next_records(&mut self) -> Result<Vec<Change>> {
        // No more than this many of the smallest items fit.
        Ok(self.read(limits::PAGE_SIZE / 2, REPLY_BYTES).await?.changes)
    }
}

/// Each reply has the cursor after it. The first comes at once and has no records.
pub async fn follow<W: Follower, F: Future<Output = Result<W>>>(
    call: Call,
    name: Name,
    open: F,
) -> Result<impl Stream<Item = Result<(Vec<W::Record>, Cursor)>> + use<W, F>> {
    let slot = call.service.0.quotas.watches.try_take(Holder::Container(name), 1);
    let slot = slot.ok_or_else(|| Error::overloaded("too many watches are open"))?;
    let watch = open.await?;

    let (first, heartbeat) = ((Vec::new(), watch.position()), call.store.clock().sleep(HEARTBEAT));
    let rest = stream::try_unfold((call, watch, heartbeat, slot), |(call, mut watch, heartbeat, slot)| async move {
        let records = call.until_ended(next_reply(&call, &mut watch, heartbeat)).await?;
        call.wait_to_encode().await;
        let heartbeat = call.store.clock().sleep(HEARTBEAT);
        Ok(Some(((records, watch.position()), (call, watch, heartbeat, slot))))
    });
    Ok(stream::iter([Ok(first)]).chain(rest))
}

/// Waits for records to send, or for `heartbeat`.
async fn next_reply<W: Follower>(
    call: &Call,
    watch: &mut W,
    heartbeat: impl Future<Output = ()>,
) -> Result<Vec<W::Record>> {
    let mut heartbeat = pin!(heartbeat);
    loop {
        // A heartbeat reads too, so that nothing rests on a wake-up arriving.
        let beat = tokio::select! {
            biased;
            () = &mut heartbeat => true,
            () = watch.wait() => false,
        };
        let records = loop {
            match watch.next_records().await {
                Ok(records) => break records,
                Err(error) if error.is(Reason::Throttled) => {
                    call.store.clock().sleep(error.retry_delay().unwrap_or(HEARTBEAT)).await;
                }
                Err(error) => call.wait_for_room(error).await?,
            }
        };
        if beat || !records.is_empty() {
            return Ok(records);
        }
    }
}
