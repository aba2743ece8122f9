//! Many watches of one container, which share their reads.

use futures_util::future::join_all;
use lapsedb::proto::*;
use prost_types::{Value, value::Kind};

use super::*;

fn key(id: &str) -> Option<Value> {
    Some(Value { kind: Some(Kind::StringValue(id.into())) })
}

async fn with_feed(shard_count: i32) -> Node {
    let change_feed = ChangeFeed::AllVersions.into();
    with_container(CreateContainerRequest { change_feed, event_retention: seconds(2), ..sharded(shard_count, 1) }).await
}

#[tokio::test]
async fn each_of_many_watches_gets_its_own_records_whole() {
    for shard_count in [1, 5] {
        let (node, all) = (with_feed(shard_count).await, Vec::from_iter((100..140).map(|id: u8| id.to_string())));
        let (mut watches, mut followers) = (Vec::new(), Vec::new());
        for (index, id) in all.iter().enumerate() {
            let (request, wanted) = match index % 4 {
                0 => (WatchExpirationsRequest::default(), &all[..]),
                1 => (WatchExpirationsRequest { partition_key: key(id), ..Default::default() }, &all[index..=index]),
                2 => (WatchExpirationsRequest { id_prefix: "11".into(), ..Default::default() }, &all[10..20]),
                _ => (WatchExpirationsRequest { filter: format!("c.n >= {id}"), ..Default::default() }, &all[index..]),
            };
            watches.push((node.watch(request).await.unwrap(), wanted));
            let (partition_key, wanted) =
                if index % 3 == 0 { (None, &all[..]) } else { (key(id), &all[index..=index]) };
            let change_feed = if index % 2 == 0 { ChangeFeed::Latest } else { ChangeFeed::AllVersions }.into();
            let request = WatchChangesRequest { partition_key, change_feed, ..Default::default() };
            followers.push((node.watch_changes(request).await.unwrap(), wanted));
        }
        let check = |mut items: Vec<Item>, wanted: &[String]| {
            items.sort_by(|one, other| one.id.cmp(&other.id));
            assert!(items.iter().map(|item| &item.id).eq(wanted), "{items:?}");
            assert!(items.iter().all(|item| item.json.contains(&format!(r#""n":{}"#, item.id))), "{items:?}");
        };

        for ids in all.chunks(8) {
            node.load(ids.iter().map(|id| format!(r#"{{"id":"{id}","n":{id}}}"#))).await;
        }
        join_all(followers.iter_mut().map(async |(follower, wanted)| {
            check(follower.take(wanted.len()).await.into_iter().flat_map(|change| change.item).collect(), wanted);
        }))
        .await;
        node.advance(1000);
        join_all(watches.iter_mut().map(async |(watch, wanted)| {
            check(watch.take(wanted.len()).await.into_iter().flat_map(|event| event.item).collect(), wanted);
        }))
        .await;
    }
}

#[tokio::test]
async fn a_watch_of_one_partition_outlasts_the_retention_of_other_shards() {
    let node = with_feed(2).await;
    node.load((0..20).map(|id| item(id, None))).await;
    node.advance(1000);
    let log = node.log().await;
    let [mine, other] = [0, 1].map(|shard| &log.iter().find(|event| event.shard == shard).unwrap().item);
    let [mine, other] = [mine, other].map(|item| item.as_ref().unwrap().id.clone());
    let watch = node.watch(WatchExpirationsRequest { partition_key: key(&mine), ..Default::default() });
    let follower = node.watch_changes(WatchChangesRequest { partition_key: key(&mine), ..Default::default() });
    let (mut watch, mut follower) = (watch.await.unwrap(), follower.await.unwrap());

    node.upsert(item(&other, None)).await.unwrap();
    node.advance(1000);
    node.purged().await;
    node.advance(4000);
    eventually("the trim", async || (node.stats().await.retained_expiration_count == Some(0)).then_some(())).await;

    node.upsert(item(&mine, None)).await.unwrap();
    assert_eq!(follower.take(1).await[0].item.as_ref().unwrap().id, mine);
    node.advance(1000);
    assert_eq!(ids(&watch.take(1).await), [&*mine]);
}
