//! `ExecuteBatch`.

use lapsedb::proto::{OperationType::*, *};
use tonic::Code;

use super::*;

fn line(id: &str) -> String {
    format!(r#"{{"id":"{id}","cart":"x"}}"#)
}

async fn carts() -> Node {
    let node = Node::start().await;
    node.create_container_with(partitioned("/cart")).await.unwrap();
    node
}

#[tokio::test]
async fn later_operations_see_earlier_ones() {
    let node = carts().await;
    let increment = Operation { patch: vec![change(PatchOperationType::Increment, "/n", "2")], ..by_id(Patch, "a") };
    let touch = Operation { ttl: Some(5), ..by_id(Touch, "a") };
    let operations =
        vec![whole(Create, line("a")), increment, touch, whole(Upsert, line("b")), by_id(Delete, "b"), by_id(Get, "a")];
    let reply = batch(&node, "x", operations).await.unwrap();

    let charges: Vec<f64> = reply.results.iter().map(|result| result.request_charge).collect();
    assert_eq!((&charges[..], reply.request_charge), (&[4.95, 9.9, 9.9, 4.95, 4.95, 1.0][..], 35.65));
    assert_eq!((&*reply.results[2].item.as_ref().unwrap().json, &reply.results[4].item), ("", &None));
    let read = reply.results[5].item.clone().unwrap();
    assert!(read.json.starts_with(r#"{"id":"a","cart":"x","n":2,"ttl":5,"#));
    assert_eq!(node.list().await, [read]);
    node.advance(5000);
    assert_eq!(ids(&node.log().await), ["a"]);
}

#[tokio::test]
async fn a_failure_names_its_operation_and_leaves_nothing() {
    let node = carts().await;
    let kept = node.create(line("kept")).await.unwrap();
    for (last, code, reason) in [
        (whole(Create, line("new")), Code::AlreadyExists, "ITEM_EXISTS"),
        (by_id(Touch, "kept"), Code::NotFound, "ITEM_NOT_FOUND"),
        (whole(Create, r#"{"id":"b","cart":"y"}"#), Code::InvalidArgument, "PARTITION_KEY_MISMATCH"),
        (Operation { partition_key: key("y"), ..by_id(Get, "b") }, Code::InvalidArgument, "PARTITION_KEY_MISMATCH"),
        (whole(Create, "{"), Code::InvalidArgument, "INVALID_JSON"),
        (Operation { ttl: Some(5), ..whole(Upsert, line("b")) }, Code::InvalidArgument, "INVALID_OPERATION"),
        (Operation::default(), Code::InvalidArgument, "INVALID_OPERATION"),
    ] {
        let status = refused(
            batch(&node, "x", vec![whole(Create, line("new")), by_id(Delete, "kept"), last]).await,
            code,
            reason,
        );
        assert!(status.message().starts_with("operation 2: ") && metadata(&status, "operation") == "2");
        assert_eq!(node.list().await, std::slice::from_ref(&kept));
        assert_eq!(node.stats().await.live_item_count, Some(1));
    }
}

#[tokio::test]
async fn its_limits_are_kept_before_any_commit() {
    let node = Node::with_default(None).await;
    let upsert = |bytes| whole(Upsert, sized("a", bytes));
    for count in [0, 101] {
        refused(batch(&node, "a", vec![upsert(30); count]).await, Code::InvalidArgument, "INVALID_BATCH");
    }
    refused(
        batch(&node, "a", vec![upsert(1 << 20), upsert((1 << 20) + 1)]).await,
        Code::InvalidArgument,
        "BATCH_TOO_LARGE",
    );
    refused(batch(&node, "a", vec![upsert(2 << 20), by_id(Get, "a")]).await, Code::InvalidArgument, "BATCH_TOO_LARGE");
    assert_eq!(node.list().await, []);

    // What a patch reads counts, however small its result.
    let shrink = Operation { patch: vec![change(PatchOperationType::Remove, "/pad", "")], ..by_id(Patch, "a") };
    refused(batch(&node, "a", vec![upsert(1_900_000), shrink]).await, Code::InvalidArgument, "BATCH_TOO_LARGE");

    batch(&node, "a", vec![upsert(30); 100]).await.unwrap();
    batch(&node, "a", vec![upsert(1 << 20); 2]).await.unwrap();
    batch(&node, "a", vec![by_id(Get, "a"); 3]).await.unwrap();
}

/// The recipe is taken from the docs, so that they cannot go wrong unnoticed.
#[tokio::test]
async fn the_documented_retry_increments_once_however_often_it_is_sent() {
    let recipe = include_str!("../../../docs/errors.md").split("```json").nth(1).unwrap().split("```").next().unwrap();
    let pool = prost_reflect::DescriptorPool::decode(DESCRIPTORS).unwrap();
    let descriptor = pool.get_message_by_name("lapsedb.v1.ExecuteBatchRequest").unwrap();
    let message =
        prost_reflect::DynamicMessage::deserialize(descriptor, &mut serde_json::Deserializer::from_str(recipe));
    let request: ExecuteBatchRequest = message.unwrap().transcode_to().unwrap();

    let node = Node::start().await;
    let counters = node.on(&request.container);
    counters.create_container_with(partitioned("/page")).await.unwrap();
    counters.create(r#"{"id":"views","page":"page-7","count":0}"#).await.unwrap();
    let attempts =
        futures_util::future::join_all((0..5).map(async |_| node.items().execute_batch(request.clone()).await));
    let refusals: Vec<_> = attempts.await.into_iter().filter_map(Result::err).map(|status| status.code()).collect();
    assert_eq!(refusals, [Code::AlreadyExists; 4]);
    assert_eq!(query(&counters, "SELECT VALUE c.count FROM c").await.unwrap().rows, ["1"]);
}
