//! `ItemService`.

use std::sync::Arc;

use tonic::{Request, Response, Status, Streaming};

use super::{
    Services, bulk, convert, open, open_container,
    operation::{read_operation, read_patch},
    paging::{self, Listing},
    streaming::{Recipient, Replies},
};
use crate::{
    access::{Caller, Role},
    model::{
        Action, Error, ItemKey, Name, Operation, Outcome, PartitionKey, Reason, RequestUnits, Result, Ttl, limits,
    },
    proto::{item_service_server::ItemService, *},
    store::QueryRequest,
};

type Reply<T> = Result<Response<T>, Status>;

impl Services {
    async fn write(&self, name: &Name, action: Action, etag: String) -> Result<Outcome> {
        self.store.write(name, Operation { action, etag: convert::non_empty(etag) }).await
    }
}

fn written(outcome: Outcome) -> Result<(Option<Item>, f64)> {
    Ok((outcome.item.map(convert::item).transpose()?, outcome.charge.rounded()))
}

/// A patch's result shows more than its caller sent, so it is no way round the role `read`.
fn readable(caller: &Caller, mut outcome: Outcome) -> Outcome {
    if let Some(item) = outcome.item.as_mut().filter(|_| !caller.has(Role::Read)) {
        item.body = Default::default();
    }
    outcome
}

#[tonic::async_trait]
impl ItemService for Arc<Services> {
    type BulkWriteStream = Replies<BulkWriteResponse>;

    async fn create_item(&self, request: Request<CreateItemRequest>) -> Reply<CreateItemResponse> {
        let (_, name, CreateItemRequest { json, .. }) = open_container(request, |request| &request.container)?;
        let action = Action::Create(self.store.parse(&name, json).await?);
        let (item, request_charge) = written(self.write(&name, action, String::new()).await?)?;
        Ok(Response::new(CreateItemResponse { item, request_charge }))
    }

    async fn replace_item(&self, request: Request<ReplaceItemRequest>) -> Reply<ReplaceItemResponse> {
        let (_, name, ReplaceItemRequest { json, etag, .. }) = open_container(request, |request| &request.container)?;
        let action = Action::Replace(self.store.parse(&name, json).await?);
        let (item, request_charge) = written(self.write(&name, action, etag).await?)?;
        Ok(Response::new(ReplaceItemResponse { item, request_charge }))
    }

    async fn upsert_item(&self, request: Request<UpsertItemRequest>) -> Reply<UpsertItemResponse> {
        let (_, name, UpsertItemRequest { json, etag, .. }) = open_container(request, |request| &request.container)?;
        let action = Action::Upsert(self.store.parse(&name, json).await?);
        let (item, request_charge) = written(self.write(&name, action, etag).await?)?;
        Ok(Response::new(UpsertItemResponse { item, request_charge }))
    }

    async fn get_item(&self, request: Request<GetItemRequest>) -> Reply<GetItemResponse> {
        let (_, name, request) = open_container(request, |request| &request.container)?;
        let (item, charge) = self.store.get(&name, convert::read_address(&request.id, request.partition_key)?).await?;
        Ok(Response::new(GetItemResponse { item: Some(convert::item(item)?), request_charge: charge.rounded() }))
    }

    async fn delete_item(&self, request: Request<DeleteItemRequest>) -> Reply<DeleteItemResponse> {
        let (_, name, request) = open_container(request, |request| &request.container)?;
        let action = Action::Delete(convert::read_address(&request.id, request.partition_key)?);
        let outcome = self.write(&name, action, request.etag).await?;
        Ok(Response::new(DeleteItemResponse { request_charge: outcome.charge.rounded() }))
    }

    async fn touch_item(&self, request: Request<TouchItemRequest>) -> Reply<TouchItemResponse> {
        let (_, name, request) = open_container(request, |request| &request.container)?;
        let address = convert::read_address(&request.id, request.partition_key)?;
        let action = Action::touch(address, request.ttl.map(Ttl::new).transpose()?)?;
        let (item, request_charge) = written(self.write(&name, action, request.etag).await?)?;
        let Item { etag, expire_time, .. } = item.unwrap_or_default();
        Ok(Response::new(TouchItemResponse { etag, expire_time, request_charge }))
    }

    async fn patch_item(&self, request: Request<PatchItemRequest>) -> Reply<PatchItemResponse> {
        let (caller, name, request) = open_container(request, |request| &request.container)?;
        let address = convert::read_address(&request.id, request.partition_key)?;
        let action = Action::Patch(address, read_patch(&caller, request.operations)?);
        let (item, request_charge) = written(readable(&caller, self.write(&name, action, request.etag).await?))?;
        Ok(Response::new(PatchItemResponse { item, request_charge }))
    }

    async fn execute_batch(&self, request: Request<ExecuteBatchRequest>) -> Reply<ExecuteBatchResponse> {
        let (caller, name, request) = open_container(request, |request| &request.container)?;
        let partition = convert::read_partition_key(request.partition_key)?
            .ok_or_else(|| Error::new(Reason::MissingPartitionKey, "a batch needs a partition_key"))?;
        if !(1..=limits::BATCH_OPERATIONS).contains(&request.operations.len()) {
            let (limit, count) = (limits::BATCH_OPERATIONS, request.operations.len());
            Err(Error::new(Reason::InvalidBatch, format!("a batch must have 1 to {limit} operations, not {count}")))?;
        }
        let path = self.store.partition_key_path(&name).await?;
        let read = |(place, operation)| {
            read_operation(&caller, operation, &path, Some(&partition)).map_err(|error| error.in_operation(place))
        };
        let operations = request.operations.into_iter().enumerate().map(read).collect::<Result<_>>()?;

        let outcomes = self.store.batch(&name, &partition, operations).await?;
        let request_charge = outcomes.iter().map(|outcome| outcome.charge).sum::<RequestUnits>().rounded();
        let result = |outcome| {
            written(readable(&caller, outcome)).map(|(item, request_charge)| BatchResult { item, request_charge })
        };
        let results = outcomes.into_iter().map(result).collect::<Result<_>>()?;
        Ok(Response::new(ExecuteBatchResponse { results, request_charge }))
    }

    async fn bulk_write(&self, request: Request<Streaming<BulkWriteRequest>>) -> Reply<Self::BulkWriteStream> {
        let recipient = Recipient::of(&request);
        let (caller, requests) = open(request)?;
        Ok(Response::new(recipient.send(bulk::start(self.clone(), caller, requests)?)))
    }

    async fn list_items(&self, request: Request<ListItemsRequest>) -> Reply<ListItemsResponse> {
        let (_, name, request) = open_container(request, |request| &request.container)?;
        let partition = convert::read_partition_key(request.partition_key)?;
        let prefix = partition.as_ref().map(PartitionKey::prefix).unwrap_or_default();
        let listing = Listing::new([b"items", name.as_bytes(), &prefix]);
        let after = listing.position(&request.page_token)?.map(|key| ItemKey::from_bytes(&key));

        let page = self.store.list(&name, partition, after, paging::size("page_size", request.page_size)?).await?;
        Ok(Response::new(ListItemsResponse {
            items: page.items.into_iter().map(convert::item).collect::<Result<_>>()?,
            next_page_token: listing.token(page.resume_after.as_ref().map(ItemKey::as_bytes)),
            request_charge: page.charge.rounded(),
        }))
    }

    async fn query_items(&self, request: Request<QueryItemsRequest>) -> Reply<QueryItemsResponse> {
        let (caller, name, request) = open_container(request, |request| &request.container)?;
        let partition = convert::read_partition_key(request.partition_key)?;
        let prefix = partition.as_ref().map(PartitionKey::prefix).unwrap_or_default();
        let mut parameters: Vec<_> = request.parameters.into_iter().map(|each| (each.name, each.json)).collect();
        parameters.sort();
        let values = parameters.iter().flat_map(|(name, json)| [name.as_bytes(), json.as_bytes()]);
        let listing =
            Listing::new([b"query", name.as_bytes(), &prefix, request.query.as_bytes()].into_iter().chain(values));

        let query = QueryRequest {
            text: request.query,
            parameters,
            partition,
            page_size: paging::size("page_size", request.page_size)?,
            resume: listing.position(&request.page_token)?,
        };
        let page = self.until_ended(&caller, self.store.query(&name, query)).await?;
        Ok(Response::new(QueryItemsResponse {
            rows: page.rows,
            next_page_token: listing.token(page.resume.as_deref()),
            request_charge: page.charge.rounded(),
        }))
    }
}
