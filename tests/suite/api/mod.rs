//! The API's behaviour, which is the same on every backend.

mod access;
mod batches;
mod bulk;
mod clock;
mod compression;
mod conditions;
mod containers;
mod cosmos;
mod databases;
mod dead_letters;
mod deadlines;
mod elements;
mod expired;
mod fan_out;
mod feed;
mod filters;
mod health;
mod indexes;
mod items;
mod keys;
mod later_pages;
mod limits;
mod metrics;
mod plans;
mod pushes;
mod queries;
mod request_units;
mod rivals;
mod scans;
mod seek;
mod shards;
mod subscriptions;
mod tls;
mod tokens;
mod ttl;
mod watch;
mod worker;

use lapsedb::proto::*;
use tonic::Status;

use crate::support::*;

/// A server whose container `c` has a budget, a default of one second, and the item `a`, expired.
/// Its purge has nothing to spend until the clock moves on, and requests have a little.
async fn with_unpurged_item() -> (Node, Item) {
    let node = Node::start().await;
    node.create_container_with(provisioned(400, Some(1))).await.unwrap();
    let expired = node.create(item("a", None)).await.unwrap();
    node.create(sized("ballast", 1 << 20).replacen(r#""pad":"xxxxxxxxx"#, r#""ttl":-1,"pad":""#, 1)).await.unwrap();
    node.advance(1000);
    assert_eq!(node.stats().await.pending_purge_count, Some(1));
    (node, expired)
}

fn provisioned(request_units_per_second: i32, default_time_to_live: Option<i32>) -> CreateContainerRequest {
    CreateContainerRequest { request_units_per_second, default_time_to_live, ..Default::default() }
}

fn partitioned(path: &str) -> CreateContainerRequest {
    CreateContainerRequest { partition_key_path: path.into(), default_time_to_live: Some(-1), ..Default::default() }
}

fn key(value: impl Into<prost_types::Value>) -> Option<prost_types::Value> {
    Some(value.into())
}

/// A partition key from its JSON.
fn key_of(json: &str) -> Option<prost_types::Value> {
    let message = prost_reflect::DynamicMessage::deserialize(
        prost_reflect::ReflectMessage::descriptor(&prost_types::Value::default()),
        &mut serde_json::Deserializer::from_str(json),
    );
    message.unwrap().transcode_to().ok()
}

fn at(millis: i64) -> Option<prost_types::Timestamp> {
    Some(prost_types::Timestamp { seconds: millis / 1000, nanos: (millis % 1000) as i32 * 1_000_000 })
}

async fn with_container(request: CreateContainerRequest) -> Node {
    let node = Node::start().await;
    node.create_container_with(request).await.unwrap();
    node
}

fn sharded(shard_count: i32, default_time_to_live: i32) -> CreateContainerRequest {
    CreateContainerRequest { shard_count, default_time_to_live: Some(default_time_to_live), ..Default::default() }
}

async fn bulk(client: &Client, operations: Vec<Operation>) -> Vec<BulkResult> {
    let requests = tokio_stream::iter([BulkWriteRequest { container: client.name(), operations }]);
    client.items().bulk_write(requests).await.unwrap().into_inner().message().await.unwrap().unwrap().results
}

fn ids(expirations: &[Expiration]) -> Vec<&str> {
    expirations.iter().map(|expiration| &*expiration.item.as_ref().unwrap().id).collect()
}

fn whole(kind: OperationType, json: impl Into<String>) -> Operation {
    Operation { r#type: kind.into(), json: json.into(), ..Default::default() }
}

fn by_id(kind: OperationType, id: &str) -> Operation {
    Operation { r#type: kind.into(), id: id.into(), ..Default::default() }
}

fn change(kind: PatchOperationType, path: &str, json: &str) -> PatchOperation {
    PatchOperation { r#type: kind.into(), path: path.into(), json: json.into(), from: String::new() }
}

async fn patch(client: &Client, id: &str, operations: Vec<PatchOperation>) -> Result<Item, Status> {
    let request = PatchItemRequest { container: client.name(), id: id.into(), operations, ..Default::default() };
    Ok(client.items().patch_item(request).await?.into_inner().item.unwrap())
}

async fn batch(client: &Client, partition: &str, operations: Vec<Operation>) -> Result<ExecuteBatchResponse, Status> {
    let request = ExecuteBatchRequest { container: client.name(), partition_key: key(partition), operations };
    Ok(client.items().execute_batch(request).await?.into_inner())
}

async fn query(client: &Client, text: &str) -> Result<QueryItemsResponse, Status> {
    let request = QueryItemsRequest { container: client.name(), query: text.into(), ..Default::default() };
    Ok(client.items().query_items(request).await?.into_inner())
}
