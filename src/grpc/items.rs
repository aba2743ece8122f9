//! `ItemService`.

use futures_util::{Stream, StreamExt, TryStreamExt};
use prost::Message;

use super::{
    convert::{self, read_address, read_partition_key},
    handler::Decoded,
    operation::{read_operation, read_parameters},
    wire::Framed,
};
use crate::{
    model::{self, Error, Outcome, Reason, RequestUnits, Result, Skipped},
    proto::*,
    service::{BulkReply, BulkRequest, Call, PageRequest},
};

fn written(outcome: Outcome) -> Result<(Option<Item>, f64)> {
    Ok((outcome.item.map(convert::item).transpose()?, outcome.charge.rounded()))
}

/// A call that writes one item is the operation of the same name.
async fn write(call: Call, container: &str, kind: OperationType, operation: Operation) -> Result<(Option<Item>, f64)> {
    let writer = call.writer(container)?;
    written(writer.write(read_operation(Operation { r#type: kind.into(), ..operation }, None)?).await?)
}

fn skip_reason(outcome: &Outcome) -> i32 {
    let reason = match outcome.skipped {
        None => SkipReason::Unspecified,
        Some(Skipped::Expired) => SkipReason::Expired,
        Some(Skipped::Superseded) => SkipReason::Superseded,
    };
    reason.into()
}

pub async fn create_item(
    call: Call,
    CreateItemRequest { container, json }: CreateItemRequest,
) -> Result<CreateItemResponse> {
    let (item, request_charge) =
        write(call, &container, OperationType::Create, Operation { json, ..Default::default() }).await?;
    Ok(CreateItemResponse { item, request_charge })
}

pub async fn replace_item(call: Call, request: ReplaceItemRequest) -> Result<ReplaceItemResponse> {
    let ReplaceItemRequest { container, json, etag, condition, parameters, keep_deadline } = request;
    let operation = Operation { json, etag, condition, parameters, keep_deadline, ..Default::default() };
    let (item, request_charge) = write(call, &container, OperationType::Replace, operation).await?;
    Ok(ReplaceItemResponse { item, request_charge })
}

pub async fn upsert_item(call: Call, request: UpsertItemRequest) -> Result<UpsertItemResponse> {
    let UpsertItemRequest { container, json, etag, condition, parameters, keep_deadline } = request;
    let operation = Operation { json, etag, condition, parameters, keep_deadline, ..Default::default() };
    let (item, request_charge) = write(call, &container, OperationType::Upsert, operation).await?;
    Ok(UpsertItemResponse { item, request_charge })
}

pub async fn get_item(call: Call, request: GetItemRequest) -> Result<GetItemResponse> {
    let reader = call.reader(&request.container)?;
    let (item, charge) = reader.get(&read_address(&request.id, request.partition_key)?).await?;
    Ok(GetItemResponse { item: Some(convert::item(item)?), request_charge: charge.rounded() })
}

pub async fn get_items(call: Call, mut request: GetItemsRequest) -> Result<Framed> {
    let reader = call.reader(&request.container)?;
    let addresses = request.keys.iter().map(|key| read_address(&key.id, key.partition_key.clone()));
    let found = reader.get_many(addresses.collect::<Result<_>>()?).await?;
    let (unread_keys, request_charge) = (request.keys.split_off(found.read_count), found.charge.rounded());
    let last = GetItemsResponse { unread_keys, request_charge, ..Default::default() };
    listed(found.items, |items| GetItemsResponse { items, ..Default::default() }, last)
}

/// A reply with a list of items, and the other fields of `last`.
fn listed<M: Message>(items: Vec<model::Item>, part: fn(Vec<Item>) -> M, last: M) -> Result<Framed> {
    let bytes = items.iter().map(model::Item::reply_bytes).sum::<usize>() + last.encoded_len();
    let parts = items.into_iter().map(|item| Ok(part(vec![convert::item(item)?])));
    Framed::of_parts(bytes, parts.chain([Ok(last)]))
}

pub async fn delete_item(call: Call, request: DeleteItemRequest) -> Result<DeleteItemResponse> {
    let DeleteItemRequest { container, id, partition_key, etag, condition, parameters, allow_missing } = request;
    let operation = Operation { id, partition_key, etag, condition, parameters, allow_missing, ..Default::default() };
    Ok(DeleteItemResponse { request_charge: write(call, &container, OperationType::Delete, operation).await?.1 })
}

pub async fn delete_items(call: Call, request: DeleteItemsRequest) -> Result<DeleteItemsResponse> {
    let writer = call.writer(&request.container)?;
    let partition = read_partition_key(request.partition_key)?
        .ok_or_else(|| Error::new(Reason::MissingPartitionKey, "DeleteItems needs a partition_key"))?;
    let (count, charge) = writer.delete_items(&partition).await?;
    Ok(DeleteItemsResponse { deleted_count: count.cast_signed(), request_charge: charge.rounded() })
}

pub async fn touch_item(call: Call, request: TouchItemRequest) -> Result<TouchItemResponse> {
    let TouchItemRequest { container, id, partition_key, etag, ttl, condition, parameters, keep_etag, return_item } =
        request;
    let operation =
        Operation { id, partition_key, etag, ttl, condition, parameters, keep_etag, return_item, ..Default::default() };
    let (item, request_charge) = write(call, &container, OperationType::Touch, operation).await?;
    let (etag, expire_time) = item.as_ref().map(|item| (item.etag.clone(), item.expire_time)).unwrap_or_default();
    Ok(TouchItemResponse { etag, expire_time, request_charge, item: item.filter(|_| return_item) })
}

pub async fn patch_item(call: Call, request: PatchItemRequest) -> Result<PatchItemResponse> {
    let PatchItemRequest {
        container,
        id,
        partition_key,
        etag,
        operations: patch,
        condition,
        parameters,
        keep_deadline,
    } = request;
    let operation =
        Operation { id, partition_key, etag, patch, condition, parameters, keep_deadline, ..Default::default() };
    let (item, request_charge) = write(call, &container, OperationType::Patch, operation).await?;
    Ok(PatchItemResponse { item, request_charge })
}

pub async fn execute_batch(call: Call, request: ExecuteBatchRequest) -> Result<ExecuteBatchResponse> {
    let writer = call.writer(&request.container)?;
    let partition = read_partition_key(request.partition_key)?
        .ok_or_else(|| Error::new(Reason::MissingPartitionKey, "a batch needs a partition_key"))?;
    let writes = request.operations.into_iter().map(|operation| read_operation(operation, Some(&partition))).collect();

    let outcomes = writer.batch(&partition, writes).await?;
    let request_charge = outcomes.iter().map(|outcome| outcome.charge).sum::<RequestUnits>().rounded();
    let result = |outcome| {
        let skipped = skip_reason(&outcome);
        written(outcome).map(|(item, request_charge)| BatchResult { item, request_charge, skipped })
    };
    Ok(ExecuteBatchResponse { results: outcomes.into_iter().map(result).collect::<Result<_>>()?, request_charge })
}

pub fn bulk_write(
    call: Call,
    requests: Decoded<BulkWriteRequest>,
) -> Result<impl Stream<Item = Result<BulkWriteResponse>>> {
    let read = |(BulkWriteRequest { container, operations }, bytes)| {
        let writes = operations.into_iter().map(|operation| read_operation(operation, None)).collect();
        BulkRequest { container, writes, bytes }
    };
    let result = |(index, outcome): (u64, Result<Outcome>)| match outcome {
        Ok(outcome) => {
            let skipped = skip_reason(&outcome);
            let (etag, deadline) = outcome.item.map(|item| (item.etag.into(), item.deadline)).unwrap_or_default();
            BulkResult { index, etag, expire_time: deadline.map(convert::timestamp), error: None, skipped }
        }
        Err(error) => BulkResult { index, error: Some(error.into()), ..BulkResult::default() },
    };
    Ok(call.bulk_write(requests.map_ok(read).boxed())?.map_ok(move |BulkReply { first_index, outcomes, charge }| {
        BulkWriteResponse {
            results: (first_index..).zip(outcomes).map(result).collect(),
            request_charge: charge.rounded(),
        }
    }))
}

pub async fn list_items(call: Call, request: ListItemsRequest) -> Result<Framed> {
    let (reader, page) =
        (call.reader(&request.container)?, PageRequest { size: request.page_size, token: request.page_token });
    let page = reader.list(read_partition_key(request.partition_key)?, page, request.skip_damaged).await?;
    let (damage, next_page_token) = (convert::damage(page.damage)?, page.next_token);
    let last = ListItemsResponse { items: Vec::new(), damage, next_page_token, request_charge: page.charge.rounded() };
    listed(page.contents, |items| ListItemsResponse { items, ..Default::default() }, last)
}

pub async fn query_items(call: Call, request: QueryItemsRequest) -> Result<QueryItemsResponse> {
    let (reader, page) =
        (call.reader(&request.container)?, PageRequest { size: request.page_size, token: request.page_token });
    let (parameters, partition) = (read_parameters(request.parameters), read_partition_key(request.partition_key)?);
    if request.explain {
        let plan = reader.explain(request.query, parameters, partition).await?;
        return Ok(QueryItemsResponse { plan, ..Default::default() });
    }
    let page = reader.query(request.query, parameters, partition, page, request.skip_damaged).await?;
    Ok(QueryItemsResponse {
        plan: String::new(),
        rows: page.contents,
        damage: convert::damage(page.damage)?,
        next_page_token: page.next_token,
        request_charge: page.charge.rounded(),
    })
}
