//! `ChangeFeedService`.

use futures_util::{Stream, StreamExt};

use super::{
    convert::{self, non_empty, read_change_feed, read_partition_key, read_time},
    wire::Framed,
};
use crate::{
    model::{self, Cause, Result},
    proto::*,
    service::{Call, FeedOptions, StartOptions},
};

pub async fn watch_changes(call: Call, request: WatchChangesRequest) -> Result<impl Stream<Item = Result<Framed>>> {
    let (reader, partition) = (call.feed_reader(&request.container)?, read_partition_key(request.partition_key)?);
    let (feed, time) = (read_change_feed(request.change_feed)?, read_time("start_time", request.start_time)?);
    let start = StartOptions { from_oldest: request.from_oldest, cursor: non_empty(request.cursor), time };
    let replies = reader.watch(FeedOptions { feed, start, partition, ..FeedOptions::default() }).await?;
    Ok(replies.map(|reply| {
        let (changes, cursor) = reply?;
        let last = WatchChangesResponse { cursor: cursor.to_string(), ..Default::default() };
        // Each change has a cursor of about the same length.
        let bytes = changes.iter().map(|each| each.item.reply_bytes() + last.cursor.len()).sum();
        let part = |each| Ok(WatchChangesResponse { changes: vec![change(each)?], ..Default::default() });
        Framed::of_parts(bytes, changes.into_iter().map(part).chain([Ok(last)]))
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
        cursor: (&change.cursor).into(),
        cause: cause.into(),
        item: Some(convert::item(change.item)?),
        record_time: Some(convert::timestamp(change.time)),
        damaged: change.is_damaged,
    })
}
