//! Reading the change feed, by pages or as a stream.

use futures_util::Stream;

use super::{call::Call, expirations::StartOptions, paging, stream};
use crate::{
    access::Role,
    model::{Change, ChangeFeed, Cursor, Name, PartitionKey, RequestUnits, Result, Start, limits},
    store::{FeedRequest, KeyFilter},
};

/// A call that may read one container's changes.
pub struct FeedReader {
    call: Call,
    name: Name,
}

#[derive(Default)]
pub struct FeedOptions {
    /// `None` is the most that the container keeps.
    pub feed: Option<ChangeFeed>,
    pub start: StartOptions,
    /// Or a prefix of a hierarchical key.
    pub partition: Option<PartitionKey>,
    pub key_filter: Option<KeyFilter>,
    /// Of a page, which goes past it to end a batch. Zero stands for the default. A stream takes no notice of it.
    pub max_count: i32,
}

pub struct ChangePage {
    /// None if the reader has caught up.
    pub changes: Vec<Change>,
    pub cursor: Cursor,
    pub charge: RequestUnits,
}

impl Call {
    /// The feed shows live items, and expired ones too, so it needs the roles for both.
    pub fn feed_reader(self, container: &str) -> Result<FeedReader> {
        self.caller.require(Role::Read)?;
        Ok(FeedReader { name: self.admit(Role::Subscribe, container)?, call: self })
    }
}

impl FeedReader {
    /// One page. It does not wait for a change.
    pub async fn read(&self, options: FeedOptions) -> Result<ChangePage> {
        let (Self { call, name }, FeedOptions { feed, start, partition, key_filter, max_count }) = (self, options);
        let (start, count) = (start.check()?, paging::size("max_count", max_count)?);
        let read = |start: Start| {
            let request = FeedRequest { feed, start, partition: partition.clone(), key_filter: key_filter.clone() };
            async move {
                let mut watch = call.store.watch_feed(name, request).await?;
                let found = watch.read_page(count, limits::REPLY_BYTES).await?;
                Ok(ChangePage { changes: found.changes, cursor: watch.cursor().clone(), charge: found.charge })
            }
        };
        call.until_ended(call.with_room(|| read(start.clone()))).await
    }

    /// Each reply has the cursor after it. The first comes at once and has no changes.
    pub async fn watch(self, options: FeedOptions) -> Result<impl Stream<Item = Result<(Vec<Change>, Cursor)>>> {
        let (Self { call, name }, FeedOptions { feed, start, partition, key_filter, .. }) = (self, options);
        let (store, request) = (call.store.clone(), FeedRequest { feed, start: start.check()?, partition, key_filter });
        stream::follow(call, name.clone(), 0, async move { store.watch_feed(&name, request).await }).await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio_util::sync::CancellationToken;

    use super::*;
    use crate::{
        access::Tokens,
        clock::Clock,
        model::Schema,
        service::{
            admin::ContainerOptions,
            call::Service,
            write::{Write, WriteRequest},
        },
        storage::embedded::Embedded,
        store::Store,
    };

    #[tokio::test]
    async fn pages_keep_batches_whole_and_are_empty_only_at_the_end() {
        let store = Store::start(Box::new(Embedded::in_memory().unwrap()), Clock::system(), true).unwrap();
        let service = Service::new(store.clone(), Tokens::load(None).unwrap(), CancellationToken::new());
        let caller = service.tokens().authenticate(&http::HeaderMap::new()).unwrap();
        let call = || service.call(caller.clone(), service.connection(CancellationToken::new()), None);
        let options = ContainerOptions { change_feed: Some(ChangeFeed::AllVersions), ..Default::default() };
        let schema = Schema::new(&["/part"], None, 2).unwrap();
        call().admin("c").unwrap().create(schema, None, options, Vec::new()).await.unwrap();
        // Each shard has more changes than one read looks at.
        for part in 0..120 {
            let write = |id| Write::Create(format!(r#"{{"id":"{id}","part":{part}}}"#));
            let request = |id| {
                let (condition, parameters, options) = Default::default();
                Ok(WriteRequest { write: write(id), condition, parameters, options, addressed: None })
            };
            let (writer, partition) = (call().writer("c").unwrap(), PartitionKey::Number(part.into()));
            writer.batch(&partition, (0..100).map(request).collect()).await.unwrap();
        }

        for feed in [ChangeFeed::Latest, ChangeFeed::AllVersions] {
            let (mut cursor, mut sizes) = (None::<String>, Vec::new());
            while sizes.last() != Some(&0) {
                let start = StartOptions { from_oldest: cursor.is_none(), cursor, time: None };
                let key_filter: KeyFilter = Arc::new(|key| [0.0, 118.0, 119.0].map(PartitionKey::Number).contains(key));
                let options = FeedOptions {
                    feed: Some(feed),
                    start,
                    partition: None,
                    key_filter: Some(key_filter),
                    max_count: 7,
                };
                let page = call().feed_reader("c").unwrap().read(options).await.unwrap();
                assert_eq!(page.charge, RequestUnits(page.changes.len() as f64));
                sizes.push(page.changes.len());
                cursor = Some(page.cursor.to_string());
            }
            assert_eq!(sizes, [100, 100, 100, 0]);
        }
        store.close();
    }
}
