//! `ItemService`.

use futures_util::{Stream, StreamExt, TryStreamExt};

use super::{
    convert::{self, non_empty, read_address, read_partition_key},
    handler::Decoded,
    operation::{read_operation, read_patch},
};
use crate::{
    model::{Error, Outcome, Reason, RequestUnits, Result, Ttl},
    proto::*,
    service::{BulkReply, BulkRequest, Call, PageRequest, Write, WriteRequest},
};

fn conditional(write: Write, etag: String) -> WriteRequest {
    WriteRequest { write, etag: non_empty(etag) }
}

fn written(outcome: Outcome) -> Result<(Option<Item>, f64)> {
    Ok((outcome.item.map(convert::item).transpose()?, outcome.charge.rounded()))
}

pub async fn create_item(call: Call, request: CreateItemRequest) -> Result<CreateItemResponse> {
    let write = WriteRequest { write: Write::Create(request.json), etag: None };
    let (item, request_charge) = written(call.writer(&request.container)?.write(write).await?)?;
    Ok(CreateItemResponse { item, request_charge })
}

pub async fn replace_item(call: Call, request: ReplaceItemRequest) -> Result<ReplaceItemResponse> {
    let write = conditional(Write::Replace(request.json), request.etag);
    let (item, request_charge) = written(call.writer(&request.container)?.write(write).await?)?;
    Ok(ReplaceItemResponse { item, request_charge })
}

pub async fn upsert_item(call: Call, request: UpsertItemRequest) -> Result<UpsertItemResponse> {
    let write = conditional(Write::Upsert(request.json), request.etag);
    let (item, request_charge) = written(call.writer(&request.container)?.write(write).await?)?;
    Ok(UpsertItemResponse { item, request_charge })
}

pub async fn get_item(call: Call, request: GetItemRequest) -> Result<GetItemResponse> {
    let reader = call.reader(&request.container)?;
    let (item, charge) = reader.get(&read_address(&request.id, request.partition_key)?).await?;
    Ok(GetItemResponse { item: Some(convert::item(item)?), request_charge: charge.rounded() })
}

pub async fn delete_item(call: Call, request: DeleteItemRequest) -> Result<DeleteItemResponse> {
    let writer = call.writer(&request.container)?;
    let write = Write::Delete(read_address(&request.id, request.partition_key)?);
    Ok(DeleteItemResponse { request_charge: writer.write(conditional(write, request.etag)).await?.charge.rounded() })
}

pub async fn touch_item(call: Call, request: TouchItemRequest) -> Result<TouchItemResponse> {
    let writer = call.writer(&request.container)?;
    let write = Write::Touch(read_address(&request.id, request.partition_key)?, request.ttl.map(Ttl::new).transpose()?);
    let (item, request_charge) = written(writer.write(conditional(write, request.etag)).await?)?;
    let Item { etag, expire_time, .. } = item.unwrap_or_default();
    Ok(TouchItemResponse { etag, expire_time, request_charge })
}

pub async fn patch_item(call: Call, request: PatchItemRequest) -> Result<PatchItemResponse> {
    let writer = call.writer(&request.container)?;
    let write = Write::Patch(read_address(&request.id, request.partition_key)?, read_patch(request.operations)?);
    let (item, request_charge) = written(writer.write(conditional(write, request.etag)).await?)?;
    Ok(PatchItemResponse { item, request_charge })
}

pub async fn execute_batch(call: Call, request: ExecuteBatchRequest) -> Result<ExecuteBatchResponse> {
    let writer = call.writer(&request.container)?;
    let partition = read_partition_key(request.partition_key)?
        .ok_or_else(|| Error::new(Reason::MissingPartitionKey, "a batch needs a partition_key"))?;
    let writes = request.operations.into_iter().map(|operation| read_operation(operation, Some(&partition))).collect();

    let outcomes = writer.batch(&partition, writes).await?;
    let request_charge = outcomes.iter().map(|outcome| outcome.charge).sum::<RequestUnits>().rounded();
    let result = |outcome| written(outcome).map(|(item, request_charge)| BatchResult { item, request_charge });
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
    let result = |(index, outcome): (u64, Result<Outcome>)| match outcome.map(|outcome| outcome.item) {
        Ok(Some(item)) => {
            BulkResult { index, etag: item.etag, expire_time: item.deadline.map(convert::timestamp), error: None }
        }
        other => BulkResult { index, error: other.err().map(Into::into), ..BulkResult::default() },
    };
    Ok(call.bulk_write(requests.map_ok(read).boxed())?.map_ok(move |BulkReply { first_index, outcomes, charge }| {
        BulkWriteResponse {
            results: (first_index..).zip(outcomes).map(result).collect(),
            request_charge: charge.rounded(),
        }
    }))
}

pub async fn list_items(call: Call, request: ListItemsRequest) -> Result<ListItemsResponse> {
    let (reader, page) =
        (call.reader(&request.container)?, PageRequest { size: request.page_size, token: request.page_token });
    let page = reader.list(read_partition_key(request.partition_key)?, page, request.skip_damaged).await?;
    Ok(ListItemsResponse {
        items: page.contents.into_iter().map(convert::item).collect::<Result<_>>()?,
        damage: convert::damage(page.damage)?,
        next_page_token: page.next_token,
        request_charge: page.charge.rounded(),
    })
}

pub async fn query_items(call: Call, request: QueryItemsRequest) -> Result<QueryItemsResponse> {
    let (reader, page) =
        (call.reader(&request.container)?, PageRequest { size: request.page_size, token: request.page_token });
    let parameters = request.parameters.into_iter().map(|each| (each.name, each.json)).collect();
    let page = reader
        .query(request.query, parameters, read_partition_key(request.partition_key)?, page, request.skip_damaged)
        .await?;
    Ok(QueryItemsResponse {
        rows: page.contents,
        damage: convert::damage(page.damage)?,
        next_page_token: page.next_token,
        request_charge: page.charge.rounded(),
    })
}
