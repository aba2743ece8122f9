//! Waiting for a commit that subscribers should see, on any of a container's shards.

use std::sync::Arc;

use futures_util::{FutureExt, future::select_all};
use tokio::sync::watch::Receiver;

use super::{local::Local, view::ShardView};
use crate::model::State;

pub struct Signals {
    /// Each has the signal that it had when the wait began.
    receivers: Vec<(Receiver<Option<u64>>, Option<u64>)>,
    /// The bits of a signal that matter.
    mask: u64,
    has_come: bool,
}

impl Signals {
    /// For the commits to some shards that their view has not seen.
    pub fn after(parts: &[ShardView]) -> Self {
        parts.iter().for_each(|part| part.local.expect_expiry(&part.shard, part.now));
        Self::masked(parts, State::SUBSCRIBER_BITS)
    }

    /// The same, for a reader of the change feed.
    pub fn of_feed(parts: &[ShardView]) -> Self {
        Self::masked(parts, !State::SUBSCRIBER_BITS)
    }

    fn masked(parts: &[ShardView], mask: u64) -> Self {
        let mut signals = Self { receivers: Vec::new(), mask, has_come: false };
        for part in parts {
            let (receiver, seen) = (subscribe(&part.local), part.shard.state.signal);
            // Signals count up from a random start, and may wrap.
            let is_later = |announced: u64| announced.wrapping_sub(seen).cast_signed() > 0;
            signals.has_come |=
                receiver.1.is_none_or(|announced| is_later(announced) && (announced ^ seen) & mask != 0);
            signals.receivers.push(receiver);
        }
        signals
    }

    /// For one shard's commits from now on.
    pub fn of(local: &Arc<Local>) -> Self {
        Self { receivers: vec![subscribe(local)], mask: State::SUBSCRIBER_BITS, has_come: false }
    }

    /// It is safe to cancel.
    pub async fn wait(&mut self) {
        if !self.has_come {
            let mask = self.mask;
            select_all(self.receivers.iter_mut().map(|(receiver, first)| change(receiver, *first, mask).boxed())).await;
            self.has_come = true;
        }
    }
}

fn subscribe(local: &Arc<Local>) -> (Receiver<Option<u64>>, Option<u64>) {
    let mut receiver = local.subscribe();
    let first = *receiver.borrow_and_update();
    (receiver, first)
}

/// If the sender is gone so is the container, as the next read will find.
async fn change(receiver: &mut Receiver<Option<u64>>, first: Option<u64>, mask: u64) {
    let masked = |signal: Option<u64>| signal.map(|signal| signal & mask);
    while receiver.changed().await.is_ok() && masked(*receiver.borrow_and_update()) == masked(first) {}
}
