//! Writes that depend on the stored item.

use lapsedb::proto::*;
use tonic::Code;

use super::*;

async fn patch_if(client: &Client, condition: &str, operation: PatchOperation) -> Result<(), Status> {
    let (container, id, condition, operations) = (client.name(), "a".into(), condition.into(), vec![operation]);
    client
        .items()
        .patch_item(PatchItemRequest { container, id, condition, operations, ..Default::default() })
        .await
        .map(drop)
}

#[tokio::test]
async fn of_many_buyers_only_as_many_succeed_as_there_is_stock() {
    let node = Node::with_default(None).await;
    node.create(r#"{"id":"a","stock":5}"#).await.unwrap();
    let buy = |_| patch_if(&node, "c.stock > 0", change(PatchOperationType::Increment, "/stock", "-1"));
    let (bought, failed): (Vec<_>, _) =
        futures_util::future::join_all((0..30).map(buy)).await.into_iter().partition(Result::is_ok);
    assert_eq!(bought.len(), 5);
    failed.into_iter().for_each(|outcome| drop(refused(outcome, Code::FailedPrecondition, "CONDITION_FAILED")));
    assert!(node.get("a").await.unwrap().json.contains(r#""stock":0"#));
}

#[tokio::test]
async fn only_true_passes_and_an_absent_item_is_not_judged() {
    let node = Node::with_default(None).await;
    let upsert = UpsertItemRequest {
        container: node.name(),
        json: item("a", None),
        condition: "false".into(),
        ..Default::default()
    };
    node.items().upsert_item(upsert.clone()).await.unwrap();
    refused(node.items().upsert_item(upsert).await, Code::FailedPrecondition, "CONDITION_FAILED");

    let parameters = vec![QueryParameter { name: "@me".into(), json: r#""x""#.into() }];
    let delete = DeleteItemRequest {
        container: node.name(),
        id: "a".into(),
        condition: "c.owner = @me".into(),
        parameters,
        ..Default::default()
    };
    refused(node.items().delete_item(delete.clone()).await, Code::FailedPrecondition, "CONDITION_FAILED");
    let claim = || patch_if(&node, "NOT IS_DEFINED(c.owner)", change(PatchOperationType::Set, "/owner", r#""x""#));
    claim().await.unwrap();
    refused(claim().await, Code::FailedPrecondition, "CONDITION_FAILED");
    let unconditional = DeleteItemRequest { condition: String::new(), ..delete.clone() };
    refused(node.items().delete_item(unconditional).await, Code::InvalidArgument, "INVALID_OPERATION");
    node.items().delete_item(delete.clone()).await.unwrap();
    refused(node.items().delete_item(delete.clone()).await, Code::NotFound, "ITEM_NOT_FOUND");
    node.items().delete_item(DeleteItemRequest { allow_missing: true, ..delete }).await.unwrap();
}

#[tokio::test]
async fn a_condition_sees_its_batch_and_undoes_it() {
    let node = Node::with_default(None).await;
    let touch_if = |condition: &str| Operation { condition: condition.into(), ..by_id(OperationType::Touch, "a") };
    let operations =
        vec![whole(OperationType::Create, r#"{"id":"a","n":1}"#), touch_if("c.n = 1"), touch_if("c.n = 2")];
    let refusal = refused(batch(&node, "a", operations).await, Code::FailedPrecondition, "CONDITION_FAILED");
    assert_eq!((metadata(&refusal, "operation"), node.list().await), ("2".into(), vec![]));
    refused(batch(&node, "a", vec![touch_if("c.n =")]).await, Code::InvalidArgument, "QUERY_SYNTAX");
}

#[tokio::test]
async fn an_option_that_would_be_ignored_is_refused() {
    let node = Node::with_default(None).await;
    let (create, delete) = (whole(OperationType::Create, item("a", None)), by_id(OperationType::Delete, "a"));
    let operations = vec![
        Operation { condition: "true".into(), ..create.clone() },
        Operation { keep_deadline: true, ..create.clone() },
        Operation { allow_missing: true, ..create },
        Operation { keep_deadline: true, update_time: at(1), ..whole(OperationType::Upsert, item("a", None)) },
        Operation { update_time: at(1), ..delete.clone() },
        Operation { keep_etag: true, ..delete },
        Operation { return_item: true, ..by_id(OperationType::Touch, "a") },
    ];
    assert!(
        bulk(&node, operations).await.into_iter().all(|result| result.error.unwrap().reason == "INVALID_OPERATION")
    );
}

#[tokio::test]
async fn a_patch_cannot_reach_a_property_that_is_not_stored() {
    let node = Node::with_default(None).await;
    let stored = node.create(r#"{"id":"a","stock":1}"#).await.unwrap();
    for path in ["/_rid", "/_self", "/_attachments", "/_ts", "/_etag"] {
        let moved = PatchOperation { from: "/stock".into(), ..change(PatchOperationType::Move, path, "") };
        for operation in [change(PatchOperationType::Set, path, "1"), moved] {
            refused(patch(&node, "a", vec![operation]).await, Code::InvalidArgument, "INVALID_PATCH");
        }
    }
    assert_eq!(node.get("a").await.unwrap(), stored);
}

#[tokio::test]
async fn the_conditions_of_a_request_share_their_regular_expressions_and_one_limit() {
    let node = Node::with_default(None).await;
    node.load((0..300).map(|id| item(id, None))).await;
    let reasons = async |pattern: fn(usize) -> usize| {
        let touch = |id: usize| Operation {
            condition: format!("c.id = @id AND NOT RegexMatch(c.id, '^x{}')", pattern(id)),
            parameters: vec![QueryParameter { name: "@id".into(), json: format!(r#""{}""#, id.min(298)) }],
            ..by_id(OperationType::Touch, &id.to_string())
        };
        let results = bulk(&node, (0..300).map(touch).collect()).await;
        results.into_iter().map(|result| result.error.map(|error| error.reason).unwrap_or_default()).collect::<Vec<_>>()
    };
    assert_eq!(reasons(|id| id % 100).await, [[""; 299].as_slice(), &["CONDITION_FAILED"]].concat());
    let reasons = reasons(|id| id).await;
    assert!(reasons[..100] == [""; 100] && reasons[128..] == ["QUERY_TOO_COMPLEX"; 172], "{reasons:?}");
}

#[tokio::test]
async fn a_watch_whose_filter_takes_much_memory_counts_as_many() {
    let node = Node::with_default(None).await;
    let request = WatchExpirationsRequest { filter: r"RegexMatch(c.a, '\\w{100}')".into(), ..Default::default() };
    let mut watches = Vec::new();
    let refusal = loop {
        match node.watch(request.clone()).await {
            Ok(watch) if watches.len() < 400 => watches.push(watch),
            outcome => break outcome.map(drop),
        }
    };
    refused(refusal, Code::ResourceExhausted, "OVERLOADED");
    assert!(watches.len() > 50);
}
