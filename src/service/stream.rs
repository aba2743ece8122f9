//! Turns a watch, of expirations or of changes, into a stream of replies.

use std::{pin::pin, time::Duration};

use futures_util::{Stream, StreamExt, stream};

use super::call::Call;
use crate::{
    model::{Change, Cursor, ENVELOPE_BYTES, Error, Expiration, Item, Name, Reason, Result},
    quota::Holder,
    store::{FeedWatch, Watch},
};

const HEARTBEAT: Duration = Duration::from_secs(15);
/// A reply at first, unless one record or one batch is larger.
const REPLY_BYTES: usize = 128 << 10;
/// Replies grow in a streak of full ones, which a pause this long ends.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
const REPLIES_PER_GROWTH: usize = 32;
const MOST_GROWTH: usize = 8;
/// A watch counts as one more for each this many bytes of regular expressions in its filter.
const FILTER_BYTES_PER_WATCH: usize = REPLY_BYTES;

pub trait Follower: Send {
    type Record: Send;

    fn position(&self) -> Cursor;
    fn wait(&mut self) -> impl Future<Output = ()> + Send;
    fn next_records(&mut self, bytes: usize) -> impl Future<Output = Result<Vec<Self::Record>>> + Send;
    fn item(record: &Self::Record) -> &Item;
}

impl Follower for Watch {
    type Record = Expiration;

    fn position(&self) -> Cursor {
        self.cursor().clone()
    }

    async fn wait(&mut self) {
        self.ready().await;
    }

    async fn next_records(&mut self, bytes: usize) -> Result<Vec<Expiration>> {
        self.read(bytes).await
    }

    fn item(expiration: &Expiration) -> &Item {
        &expiration.item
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

    async fn next_records(&mut self, bytes: usize) -> Result<Vec<Change>> {
        Ok(self.read(bytes / ENVELOPE_BYTES, bytes).await?.changes)
    }

    fn item(change: &Change) -> &Item {
        &change.item
    }
}

/// Larger replies cost less for each record, but a client that stalls holds the memory of one. So they grow only for
/// a client that has long taken them as fast as they are read.
#[derive(Default)]
struct Streak {
    /// Of full replies that have followed each other closely.
    count: usize,
    last_end: Duration,
}

impl Streak {
    fn next_bytes(&mut self, now: Duration) -> usize {
        if now >= self.last_end + LONGEST_PAUSE {
            self.count = 0;
        }
        REPLY_BYTES * (1 + self.count / REPLIES_PER_GROWTH).min(MOST_GROWTH)
    }

    fn note(&mut self, is_full: bool, now: Duration) {
        *self = Self { count: if is_full { self.count + 1 } else { 0 }, last_end: now };
    }
}

/// Each reply has the cursor after it. The first comes at once and has no records.
pub async fn follow<W: Follower, F: Future<Output = Result<W>>>(
    call: Call,
    name: Name,
    filter_bytes: usize,
    open: F,
) -> Result<impl Stream<Item = Result<(Vec<W::Record>, Cursor)>> + use<W, F>> {
    let slot =
        call.service.0.quotas.watches.try_take(Holder::Container(name), 1 + filter_bytes / FILTER_BYTES_PER_WATCH);
    let slot = slot.ok_or_else(|| Error::overloaded("too many watches are open"))?;
    let watch = open.await?;

    let (first, heartbeat) = ((Vec::new(), watch.position()), call.store.clock().sleep(HEARTBEAT));
    let state = (call, watch, Streak::default(), heartbeat, slot);
    let rest = stream::try_unfold(state, |(call, mut watch, mut streak, heartbeat, slot)| async move {
        let records = call.until_ended(next_reply(&call, &mut watch, &mut streak, heartbeat)).await?;
        call.wait_to_encode().await;
        let heartbeat = call.store.clock().sleep(HEARTBEAT);
        Ok(Some(((records, watch.position()), (call, watch, streak, heartbeat, slot))))
    });
    Ok(stream::iter([Ok(first)]).chain(rest))
}

/// Waits for records to send, or for `heartbeat`.
async fn next_reply<W: Follower>(
    call: &Call,
    watch: &mut W,
    streak: &mut Streak,
    heartbeat: impl Future<Output = ()>,
) -> Result<Vec<W::Record>> {
    let (mut heartbeat, now) = (pin!(heartbeat), || call.store.clock().read().monotonic);
    loop {
        // A heartbeat reads too, so that nothing rests on a wake-up arriving.
        let beat = tokio::select! {
            biased;
            () = &mut heartbeat => true,
            () = watch.wait() => false,
        };
        let records = loop {
            let bytes = streak.next_bytes(now());
            match watch.next_records(bytes).await {
                Ok(records) => {
                    let cursor_bytes = Cursor::text_bytes(watch.position().shard_count());
                    let read_bytes: usize = records.iter().map(|each| W::item(each).reply_bytes() + cursor_bytes).sum();
                    streak.note(read_bytes >= bytes / 2, now());
                    break records;
                }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_grow_until_a_pause_or_one_that_is_not_full() {
        let (mut streak, mut now) = (Streak::default(), Duration::ZERO);
        let mut last_of = |count: usize, pause: Duration, is_full: bool| {
            let reply = |_| {
                now += pause;
                let bytes = streak.next_bytes(now);
                streak.note(is_full, now);
                bytes >> 10
            };
            (0..count).map(reply).collect::<Vec<_>>().pop()
        };
        let moment = Duration::from_millis(1);
        assert_eq!(last_of(32, moment, true), Some(128));
        assert_eq!(last_of(1, moment, true), Some(256));
        assert_eq!(last_of(1000, moment, true), Some(1024));
        assert_eq!(last_of(1, LONGEST_PAUSE, true), Some(128));
        assert_eq!(last_of(1000, moment, true), Some(1024));
        assert_eq!(last_of(2, moment, false), Some(128));
    }
}
