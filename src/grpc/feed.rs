//! `ChangeFeedService`.

use futures_util::{Stream, StreamExt};

use super::convert::{self, non_empty, read_change_feed, read_partition_key, read_time};
use crate::{
    model::{self, Cause, Result},
    proto::*,
    service::{Call, FeedOptions, StartOptions},
};

pub async fn watch_changes(
    call: Call,
    request: WatchChangesRequest,
) -> Result<impl Stream<Item = Result<WatchChangesResponse>>> {
    let (reader, partition) = (call.feed_reader(&request.container)?, read_partition_key(request.partition_key)?);
    let (feed, time) = (read_change_feed(request.change_feed)?, read_time("start_time", request.start_time)?);
    let start = StartOptions { from_oldest: request.from_oldest, cursor: non_empty(request.cursor), time };
    let replies = reader.watch(FeedOptions { feed, start, partition, ..FeedOptions::default() }).await?;
    Ok(replies.map(|reply| {
        let (changes, cursor) = reply?;
        let changes = changes.into_iter().map(change).collect::<Result<_>>()?;
        Ok(WatchChangesResponse { changes, cursor: cursor.to_string() })
    }))
}

fn change(change: model::Change) -> Result<Change> {
    let cause = match change.cause {
        Cause::Create => ChangeCause::Create,
        Cause::Replace => ChangeCause::Replace,
        Cause::Delete => ChangeCause::Delete,
        Cause::Expire => ChangeCause::Expire,
    };
    Ok(Change {
        shard: change.shard.into(),
        number: change.number,
        cursor: change.cursor.to_string(),
        cause: cause.into(),
        item: Some(convert::item(change.item)?),
        record_time: Some(convert::timestamp(change.time)),
        damaged: change.is_damaged,
    })
}
