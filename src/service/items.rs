//! Reading and writing items.

use std::{sync::Arc, time::Duration};

use super::{
    call::Call,
    paging::{Listing, PageRequest},
    write::WriteRequest,
};
use crate::{
    access::Role,
    model::{
        Address, Damage, Error, Item, ItemKey, Kind, Name, Operation, Outcome, PartitionKey, Reason, RequestUnits,
        Result, Schema, limits,
    },
    query::{Conditions, Resources},
    store::{Found, QueryRequest, Retrieved},
};

/// A slice of a budget builds up in this time.
const LONGEST_PACE: Duration = Duration::from_millis(100);

/// A call that may read one container's items.
pub struct Reader {
    call: Call,
    name: Name,
    resources: Option<Resources>,
}

/// A call that may write one container's items.
pub struct Writer {
    call: Call,
    name: Name,
}

pub struct Page<T> {
    pub contents: Vec<T>,
    pub damage: Damage,
    /// Empty on the last page.
    pub next_token: String,
    pub charge: RequestUnits,
    /// Counted only for a query.
    pub retrieved: Retrieved,
}

impl Call {
    pub fn reader(self, container: &str) -> Result<Reader> {
        Ok(Reader { name: self.admit(Role::Read, container)?, call: self, resources: None })
    }

    pub fn writer(self, container: &str) -> Result<Writer> {
        Ok(Writer { name: self.admit(Role::Write, container)?, call: self })
    }
}

impl Reader {
    /// Its queries then see the items as a Cosmos DB client does.
    pub fn showing(self, resources: Resources) -> Self {
        Self { resources: Some(resources), ..self }
    }

    pub async fn get(&self, address: &Address) -> Result<(Item, RequestUnits)> {
        self.call.with_room(|| self.call.store.get(&self.name, address)).await
    }

    pub async fn get_many(&self, addresses: Vec<Address>) -> Result<Found> {
        if addresses.len() > limits::GET_KEYS {
            let message = format!("keys must have at most {}, not {}", limits::GET_KEYS, addresses.len());
            return Err(Error::new(Reason::RequestTooLarge, message));
        }
        let addresses: Arc<[Address]> = addresses.into();
        self.call.with_room(|| self.call.store.get_many(&self.name, addresses.clone())).await
    }

    pub async fn list(
        &self,
        partition: Option<PartitionKey>,
        page: PageRequest,
        skip_damaged: bool,
    ) -> Result<Page<Item>> {
        let Self { call, name, .. } = self;
        let prefix = partition.as_ref().map(PartitionKey::prefix).unwrap_or_default();
        let listing = Listing::new([b"items", name.as_bytes(), &prefix]);
        let (after, size) = (listing.position(&page.token)?.map(|key| ItemKey::from_bytes(&key)), page.size()?);
        let found = call.with_room(|| call.store.list(name, partition.clone(), after.clone(), size)).await?;
        if let Some(damaged) = found.damage.items.first().filter(|_| !skip_damaged) {
            return Err(Error::item_damaged(damaged.header.key.id()));
        }
        pace(found.refill_time).await;
        let next_token = listing.token(found.resume_after.as_ref().map(ItemKey::as_bytes));
        Ok(Page {
            contents: found.items,
            damage: found.damage,
            next_token,
            charge: found.charge,
            retrieved: Retrieved::default(),
        })
    }

    /// A parameter is a name and a JSON text, and so is each row a JSON text.
    pub async fn query(
        &self,
        text: String,
        mut parameters: Vec<(String, String)>,
        partition: Option<PartitionKey>,
        page: PageRequest,
        skip_damaged: bool,
    ) -> Result<Page<String>> {
        let (Self { call, name, .. }, resources) = (self, self.resources.clone());
        let prefix = partition.as_ref().map(PartitionKey::prefix).unwrap_or_default();
        parameters.sort();
        let values = parameters.iter().flat_map(|(name, json)| [name.as_bytes(), json.as_bytes()]);
        let listing = Listing::new([b"query", name.as_bytes(), &prefix, text.as_bytes()].into_iter().chain(values));

        let (page_size, resume) = (page.size()?, listing.position(&page.token)?);
        let query = QueryRequest { text, parameters, partition, page_size, resume, skip_damaged, resources };
        let found = call.until_ended(call.store.query(name, query)).await?;
        pace(found.refill_time).await;
        Ok(Page {
            contents: found.rows,
            damage: found.damage,
            next_token: listing.token(found.resume.as_deref()),
            charge: found.charge,
            retrieved: found.retrieved,
        })
    }

    /// How [`Self::query`] would find its items.
    pub async fn explain(
        &self,
        text: String,
        parameters: Vec<(String, String)>,
        partition: Option<PartitionKey>,
    ) -> Result<String> {
        let query = QueryRequest {
            text,
            parameters,
            partition,
            page_size: 1,
            resume: None,
            skip_damaged: false,
            resources: None,
        };
        self.call.store.explain(&self.name, query).await
    }
}

/// Holds back a page that has spent its budget. Its caller would come back at once, get a few items at a time, and keep the
/// bucket empty for everyone else. This waits in real time, since a test's clock may stand still.
async fn pace(refill_time: Duration) {
    if !refill_time.is_zero() {
        tokio::time::sleep(refill_time.min(LONGEST_PACE)).await;
    }
}

impl Writer {
    pub async fn write(&self, request: WriteRequest) -> Result<Outcome> {
        let Self { call, name } = self;
        let known = call.store.known_schema(name).await?;
        match self.write_by(&known, &request).await {
            // Another node may have recreated the container with another schema.
            Err(error)
                if error.kind() == Kind::Invalid
                    || error.is(Reason::ContainerRecreated)
                    || error.is(Reason::ContainerNotFound) =>
            {
                match &call.store.settings(name).await?.schema {
                    schema if *schema == known => Err(error),
                    schema => self.write_by(schema, &request).await,
                }
            }
            outcome => outcome,
        }
    }

    pub async fn delete_items(&self, partition: &PartitionKey) -> Result<(u64, RequestUnits)> {
        self.call.until_ended(self.call.store.delete_items(&self.name, partition)).await
    }

    /// Applies all of the requests or none. One that the front could not read is an error.
    pub async fn batch(&self, partition: &PartitionKey, requests: Vec<Result<WriteRequest>>) -> Result<Vec<Outcome>> {
        let Self { call, name } = self;
        if !(1..=limits::BATCH_OPERATIONS).contains(&requests.len()) {
            let (limit, count) = (limits::BATCH_OPERATIONS, requests.len());
            return Err(Error::new(
                Reason::InvalidBatch,
                format!("a batch must have 1 to {limit} operations, not {count}"),
            ));
        }
        let schema = call.store.settings(name).await?.schema.clone();
        let (caller, by) = (call.caller.clone(), schema.clone());
        let has_sql = requests.iter().flatten().any(WriteRequest::has_sql);
        let mut conditions = Conditions::default();
        let prepare = move |(index, request): (usize, Result<WriteRequest>)| {
            let operation = request.and_then(|request| request.prepare(&caller, &by, &mut conditions));
            operation.map_err(|error| error.in_operation(index))
        };
        let operations =
            call.parse(name, has_sql, || requests.into_iter().enumerate().map(prepare).collect::<Result<Vec<_>>>());
        let operations = operations.await??;
        if operations.iter().map(Operation::bytes).sum::<usize>() > limits::BATCH_BYTES {
            return Err(Error::new(Reason::BatchTooLarge, "a batch must be at most 2 MiB; split it"));
        }
        let outcomes = call.with_room(|| call.store.batch(name, &schema, partition, operations.clone())).await?;
        Ok(outcomes.into_iter().map(|outcome| self.readable(outcome)).collect())
    }

    async fn write_by(&self, schema: &Arc<Schema>, request: &WriteRequest) -> Result<Outcome> {
        let Self { call, name } = self;
        let (parsed, caller, by) = (request.clone(), call.caller.clone(), schema.clone());
        let operation = call
            .parse(name, request.has_sql(), move || parsed.prepare(&caller, &by, &mut Conditions::default()))
            .await??;
        let outcome = call.with_room(|| call.store.write(name, schema, operation.clone())).await?;
        Ok(if operation.shows_stored_body() { self.readable(outcome) } else { outcome })
    }

    /// A patch's result shows more than its caller sent, so it is no way round the role `read`.
    fn readable(&self, outcome: Outcome) -> Outcome {
        if self.call.caller.has(Role::Read) { outcome } else { outcome.without_body() }
    }
}
