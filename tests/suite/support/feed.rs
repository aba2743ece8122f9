//! Short forms for the change feed.

use std::collections::VecDeque;

use lapsedb::proto::{change_feed_service_client::ChangeFeedServiceClient, *};
use tonic::{Status, Streaming};

use super::{Client, PATIENCE};

pub struct FeedFollower {
    replies: Streaming<WatchChangesResponse>,
    /// Of the first reply.
    pub cursor: String,
    waiting: VecDeque<Change>,
}

impl Client {
    pub async fn set_change_feed(&self, feed: ChangeFeed) -> Result<(), Status> {
        let request = UpdateContainerRequest { container: self.name(), change_feed: feed.into(), ..Default::default() };
        self.admin().update_container(request).await.map(drop)
    }

    pub async fn watch_changes(&self, request: WatchChangesRequest) -> Result<FeedFollower, Status> {
        let request = WatchChangesRequest { container: self.name(), ..request };
        let mut replies = ChangeFeedServiceClient::new(self.channel.clone()).watch_changes(request).await?.into_inner();
        let first = replies.message().await?.unwrap();
        assert_eq!(first.changes, []);
        Ok(FeedFollower { replies, cursor: first.cursor, waiting: VecDeque::new() })
    }

    /// The first `count` changes, with any others that came in the same reply.
    pub async fn changes(&self, request: WatchChangesRequest, count: usize) -> Vec<Change> {
        let mut follower = self.watch_changes(request).await.unwrap();
        follower.take(count).await.into_iter().chain(follower.waiting).collect()
    }
}

impl FeedFollower {
    pub async fn reply(&mut self) -> Result<WatchChangesResponse, Status> {
        let reply = tokio::time::timeout(PATIENCE, self.replies.message()).await.expect("a reply")?;
        Ok(reply.expect("a watch never ends with OK"))
    }

    pub async fn take(&mut self, count: usize) -> Vec<Change> {
        while self.waiting.len() < count {
            let reply = self.reply().await.unwrap();
            self.waiting.extend(reply.changes);
        }
        self.waiting.drain(..count).collect()
    }

    /// Reads on until the stream fails.
    pub async fn end(&mut self) -> Result<(), Status> {
        loop {
            self.reply().await?;
        }
    }
}
