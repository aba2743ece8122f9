//! Reading a container's change feed. Like a watch of expirations, a reader is only a position.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::store::Store;
use crate::{
    model::{Change, ChangeFeed, Cursor, Error, Name, PartitionKey, Reason, RequestUnits, Result, Start},
    store::{
        feed::{self, KeyFilter, Page, Selection},
        signals::Signals,
        view::{Scope, View},
    },
};

/// When to try again for a feed that is being filled.
const BUILDING_DELAY: Duration = Duration::from_millis(500);

pub struct FeedRequest {
    /// `None` is the most that the container keeps.
    pub feed: Option<ChangeFeed>,
    pub start: Start,
    /// Or a prefix of a hierarchical key.
    pub partition: Option<PartitionKey>,
    pub key_filter: Option<KeyFilter>,
}

pub struct FeedWatch {
    store: Store,
    name: Name,
    epoch: u64,
    selection: Arc<Selection>,
    cursor: Cursor,
    /// `None` while it is behind.
    signals: Option<Signals>,
}

/// What one read of bounded work found.
#[derive(Debug)]
pub struct FeedRead {
    pub changes: Vec<Change>,
    pub charge: RequestUnits,
    /// Whether another read may find more at once.
    pub is_behind: bool,
    /// Whether a shard was left out, because the items from before the feed was turned on are still being added.
    pub is_building: bool,
}

impl Store {
    pub async fn watch_feed(&self, name: &Name, request: FeedRequest) -> Result<FeedWatch> {
        let (store, name, FeedRequest { feed, start, partition, key_filter }) = (self.clone(), name.clone(), request);
        self.read_view(&name.clone(), Scope::All, move |view| {
            let feed = view.settings().change_feed.serve(feed)?;
            let since = if let Start::At(time) = start { Some(time) } else { None };
            let prefix = view.prefix(partition.as_ref())?;
            let selection = Arc::new(Selection { feed, prefix, key_filter, since, is_large: false.into() });
            let cursor = feed::resolve(&view, feed, &start)?;
            Ok(FeedWatch { store, name, epoch: view.first().shard.epoch(), selection, cursor, signals: None })
        })
        .await
    }
}

impl FeedWatch {
    /// The position after everything that was read or passed over.
    pub fn cursor(&self) -> &Cursor {
        &self.cursor
    }

    /// Waits until a read may find something. It is safe to cancel.
    pub async fn ready(&mut self) {
        if let Some(signals) = &mut self.signals {
            signals.wait().await;
        }
    }

    /// Reads about `count` changes and `bytes`, perhaps none. It goes past either to end a batch.
    pub async fn read(&mut self, count: usize, bytes: usize) -> Result<FeedRead> {
        let (epoch, selection, cursor) = (self.epoch, self.selection.clone(), self.cursor.clone());
        // Each read begins with another shard, so that a busy one cannot keep the others waiting.
        let (ticket, first) = (self.store.ticket.clone(), self.store.inner.rotation.fetch_add(1, Relaxed));
        let scope = Scope::Shared(self.signals.is_none().then(|| cursor.clone()));
        let read = self.store.read_exactly(&self.name, scope, move |view| {
            view.check_epoch(epoch)?;
            view.settings().change_feed.serve(Some(selection.feed))?;
            // An item is passed over for good, so its expiry must be durable, even if the disk has failed.
            let view = View { can_commit: true, ..view };
            if selection.feed == ChangeFeed::Latest && view.needs_barrier() {
                return Ok(None);
            }
            let mut page = Page::new(&view, &selection, &ticket, cursor.clone(), (count, bytes));
            let (is_behind, is_building) = page.fill(first)?;
            let signals = (!is_behind).then(|| Signals::of_feed(view.split_by(&selection.prefix).0));
            let Page { changes, charge, cursor, .. } = page;
            Ok(Some((FeedRead { changes, charge, is_behind, is_building }, cursor, signals)))
        });
        let found;
        (found, self.cursor, self.signals) = read.await?;
        Ok(found)
    }

    /// Reads until it has found something, or has caught up.
    pub async fn read_page(&mut self, count: usize, bytes: usize) -> Result<FeedRead> {
        loop {
            let found = self.read(count, bytes).await?;
            match found {
                _ if !found.changes.is_empty() => return Ok(found),
                FeedRead { is_behind: true, .. } if self.store.ticket.is_overdue() => return Err(Error::timed_out()),
                FeedRead { is_behind: true, .. } => {}
                FeedRead { is_building: true, .. } => {
                    let message = "the items from before the change feed was turned on are still being added; retry";
                    return Err(Error::exhausted(Reason::ChangeFeedBuilding, message, BUILDING_DELAY));
                }
                _ => return Ok(found),
            }
        }
    }
}
