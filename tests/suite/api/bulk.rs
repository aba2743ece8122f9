//! `BulkWrite`.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use lapsedb::proto::{OperationType::*, *};
use tokio_stream::StreamExt;
use tonic::{Code, Streaming};

use super::*;

async fn send(client: &Client, requests: Vec<Vec<Operation>>) -> Streaming<BulkWriteResponse> {
    let container = client.name();
    let requests =
        requests.into_iter().map(move |operations| BulkWriteRequest { container: container.clone(), operations });
    client.items().bulk_write(tokio_stream::iter(requests)).await.unwrap().into_inner()
}

#[tokio::test]
async fn each_write_has_its_result_and_a_bad_one_fails_alone() {
    let node = Node::with_default(Some(10)).await;
    let first = vec![whole(Create, item("a", None)), whole(Create, "nonsense"), whole(Create, item("a", None))];
    let second = vec![by_id(Get, "a"), whole(Upsert, item("b", None)), by_id(Delete, "b"), by_id(Touch, "a")];
    let replies: Vec<_> = send(&node, vec![first, Vec::new(), second]).await.map(Result::unwrap).collect().await;

    assert_eq!(replies.iter().map(|reply| reply.request_charge).collect::<Vec<_>>(), [5.95, 0.0, 19.8]);
    let results: Vec<_> = replies.into_iter().flat_map(|reply| reply.results).collect();
    let errors = results
        .iter()
        .filter_map(|result| result.error.as_ref().map(|error| (result.index, error.code, &*error.reason)));
    assert_eq!(
        errors.collect::<Vec<_>>(),
        [(1, 3, "INVALID_JSON"), (2, 6, "ITEM_EXISTS"), (3, 3, "INVALID_OPERATION")]
    );
    let stored = node.list().await;
    assert_eq!((stored.len(), &stored[0].etag, stored[0].expire_time), (1, &results[6].etag, results[6].expire_time));
}

#[tokio::test]
async fn writes_apply_in_order_across_requests() {
    let node = Node::with_default(None).await;
    node.load((0..5000).map(|version| format!(r#"{{"id":"a","version":{version}}}"#))).await;
    assert!(node.get("a").await.unwrap().json.contains(r#""version":4999,"#));
}

#[tokio::test]
async fn each_write_of_one_item_that_is_expired_at_once_has_its_expiration() {
    let node = Node::start().await;
    let request = CreateContainerRequest { expire_at_path: "/at".to_owned(), shard_count: 3, ..Default::default() };
    node.create_container_with(request).await.unwrap();
    let operations = (0..60).map(|number| whole(Create, format!(r#"{{"id":"{}","at":1}}"#, number % 5))).collect();
    let results = send(&node, vec![operations]).await.message().await.unwrap().unwrap().results;
    assert!(results.len() == 60 && results.iter().all(|result| result.error.is_none()));
    assert_eq!(node.watch_all().await.take(60).await.len(), 60);
}

#[tokio::test]
async fn a_throttled_write_says_how_long_to_wait() {
    let node = Node::start().await;
    node.create_container_with(provisioned(400, None)).await.unwrap();
    let operations = (0..100).map(|id| whole(Create, item(id, None))).collect();
    let results = send(&node, vec![operations]).await.message().await.unwrap().unwrap().results;
    let errors: Vec<_> = results.into_iter().filter_map(|result| result.error).collect();
    assert_eq!((errors.len(), node.stats().await.live_item_count), (19, Some(81)));
    assert!(errors.iter().all(|error| error.reason == "THROTTLED" && error.retry_delay.is_some()));
}

#[tokio::test]
async fn a_bad_request_ends_the_stream_after_the_earlier_replies() {
    let node = Node::with_default(None).await;
    let upsert = |json| whole(Upsert, json);
    for bad in [vec![upsert(item("b", None)); 1001], vec![upsert(sized("b", 1 << 20)); 5]] {
        let mut replies = send(&node, vec![vec![upsert(item("a", None))], bad, vec![upsert(item("c", None))]]).await;
        assert_eq!(replies.message().await.unwrap().unwrap().results[0].error, None);
        refused(replies.message().await, Code::InvalidArgument, "REQUEST_TOO_LARGE");
        assert_eq!(node.list().await.len(), 1);
    }
    refused(send(&node.on("absent"), vec![Vec::new()]).await.message().await, Code::NotFound, "CONTAINER_NOT_FOUND");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_does_not_read_is_made_to_stop_sending() {
    const REQUESTS: usize = 600;
    let node = Node::with_default(None).await;
    let (sent, container) = (Arc::new(AtomicUsize::new(0)), node.name());
    let counter = sent.clone();
    let requests = (0..REQUESTS).map(move |_| {
        counter.fetch_add(1, Relaxed);
        BulkWriteRequest { container: container.clone(), operations: vec![whole(Create, "x".repeat(100)); 500] }
    });
    let client = Client::new(&node.server.endpoint());
    let replies = client.items().bulk_write(tokio_stream::iter(requests)).await.unwrap().into_inner();

    // Round trips on another connection give the stream every chance to go on.
    let (mut last, mut unchanged) = (0, 0);
    while unchanged < 50 {
        node.upsert(item("a", None)).await.unwrap();
        unchanged = if std::mem::replace(&mut last, sent.load(Relaxed)) == last { unchanged + 1 } else { 0 };
    }
    assert!(last < REQUESTS / 2, "{last} were sent");
    assert_eq!(replies.map(Result::unwrap).fold(0, |count, _| count + 1).await, REQUESTS);
}
