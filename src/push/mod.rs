//! Webhooks: posts the expirations of each subscription that has an endpoint.
//!
//! The store says which subscriptions have something ready, and each of those gets a [`sender`]. A sender
//! is a worker like any other: it leases expirations, posts each as a [`message`] to its [`endpoint`], and
//! acknowledges them or hands them back. So back-off, dead letters and the handover between nodes are
//! the store's, and nothing here has to survive a crash. The [`guard`] says where a post may go.

mod breaker;
mod endpoint;
mod failure;
mod guard;
mod message;
mod sender;
mod tally;

use std::{collections::HashMap, sync::Arc};

use tokio::{sync::mpsc, task::JoinSet};
use tokio_util::sync::CancellationToken;

use self::sender::{Sender, Shared};
pub use self::{
    guard::{AllowList, Guard},
    message::check_secret,
    sender::POSTS,
    tally::Tallies,
};
use crate::{
    model::{Name, Result},
    store::{Chore, Store},
};

/// Starts a sender for each subscription that has work.
pub struct Pusher(Arc<Shared>);

impl Pusher {
    pub fn new(store: Store, guard: Arc<Guard>, tallies: Arc<Tallies>, stopping: CancellationToken) -> Result<Self> {
        Shared::new(store, guard, tallies, stopping).map(Arc::new).map(Self)
    }

    /// Ends once the server is stopping and the senders have recorded their last outcomes.
    pub async fn run(self) {
        let mut inboxes: HashMap<(Name, Name), mpsc::UnboundedSender<u8>> = HashMap::new();
        let (mut senders, mut count) = (JoinSet::new(), 0);
        loop {
            let chores = tokio::select! {
                biased;
                () = self.0.stopping.cancelled() => break,
                Some(_) = senders.join_next() => {
                    inboxes.retain(|_, inbox| !inbox.is_closed());
                    continue;
                }
                chores = self.0.store.next_pushes() => chores,
            };
            for Chore { shard, subscription } in chores {
                let key = (shard.container, subscription);
                // A sender that has been idle closes its inbox.
                if inboxes.get(&key).is_none_or(|inbox| inbox.send(shard.number).is_err()) {
                    let (inbox, shards) = mpsc::unbounded_channel();
                    let _ = inbox.send(shard.number);
                    count += 1;
                    senders.spawn(Sender::new(self.0.clone(), key.clone(), count).run(shards));
                    inboxes.insert(key, inbox);
                }
            }
        }
        drop(inboxes);
        while senders.join_next().await.is_some() {}
    }
}
