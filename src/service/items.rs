//! Reading and writing items.

use super::{
    call::Call,
    paging::{Listing, PageRequest},
    write::{Write, WriteRequest},
};
use crate::{
    access::Role,
    model::{
        Address, Damage, Error, Item, ItemKey, Name, Operation, Outcome, PartitionKey, Reason, RequestUnits, Result,
        limits,
    },
    store::QueryRequest,
};

/// A call that may read one container's items.
pub struct Reader {
    call: Call,
    name: Name,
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
}

impl Call {
    pub fn reader(self, container: &str) -> Result<Reader> {
        Ok(Reader { name: self.admit(Role::Read, container)?, call: self })
    }

    pub fn writer(self, container: &str) -> Result<Writer> {
        Ok(Writer { name: self.admit(Role::Write, container)?, call: self })
    }
}

impl Reader {
    pub async fn get(&self, address: &Address) -> Result<(Item, RequestUnits)> {
        self.call.with_room(|| self.call.store.get(&self.name, address)).await
    }

    pub async fn list(
        &self,
        partition: Option<PartitionKey>,
        page: PageRequest,
        skip_damaged: bool,
    ) -> Result<Page<Item>> {
        let Self { call, name } = self;
        let prefix = partition.as_ref().map(PartitionKey::prefix).unwrap_or_default();
        let listing = Listing::new([b"items", name.as_bytes(), &prefix]);
        let (after, size) = (listing.position(&page.token)?.map(|key| ItemKey::from_bytes(&key)), page.size()?);
        let found = call.with_room(|| call.store.list(name, partition.clone(), after.clone(), size)).await?;
        if let Some(damaged) = found.damage.items.first().filter(|_| !skip_damaged) {
            return Err(Error::item_damaged(damaged.header.key.id()));
        }
        let next_token = listing.token(found.resume_after.as_ref().map(ItemKey::as_bytes));
        Ok(Page { contents: found.items, damage: found.damage, next_token, charge: found.charge })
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
        let Self { call, name } = self;
        let prefix = partition.as_ref().map(PartitionKey::prefix).unwrap_or_default();
        parameters.sort();
        let values = parameters.iter().flat_map(|(name, json)| [name.as_bytes(), json.as_bytes()]);
        let listing = Listing::new([b"query", name.as_bytes(), &prefix, text.as_bytes()].into_iter().chain(values));

        let (page_size, resume) = (page.size()?, listing.position(&page.token)?);
        let query = QueryRequest { text, parameters, partition, page_size, resume, skip_damaged };
        let found = call.until_ended(call.store.query(name, query)).await?;
        Ok(Page {
            contents: found.rows,
            damage: found.damage,
            next_token: listing.token(found.resume.as_deref()),
            charge: found.charge,
        })
    }
}

impl Writer {
    pub async fn write(&self, request: WriteRequest) -> Result<Outcome> {
        let Self { call, name } = self;
        let shows_stored_values = matches!(request.write, Write::Patch(..) | Write::Get(_));
        let operation = self.prepare(request).await?;
        let outcome = call.with_room(|| call.store.write(name, operation.clone())).await?;
        Ok(if shows_stored_values { self.readable(outcome) } else { outcome })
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
        let (settings, caller) = (call.store.settings(name).await?, call.caller.clone());
        let prepare = move |(index, request): (usize, Result<WriteRequest>)| {
            let operation = request.and_then(|request| request.prepare(&caller, &settings.partition_key_path));
            operation.map_err(|error| error.in_operation(index))
        };
        let operations = call.parse(name, || requests.into_iter().enumerate().map(prepare).collect::<Result<Vec<_>>>());
        let operations = operations.await??;
        if operations.iter().map(Operation::bytes).sum::<usize>() > limits::BATCH_BYTES {
            return Err(Error::new(Reason::BatchTooLarge, "a batch must be at most 2 MiB; split it"));
        }
        let outcomes = call.with_room(|| call.store.batch(name, partition, operations.clone())).await?;
        Ok(outcomes.into_iter().map(|outcome| self.readable(outcome)).collect())
    }

    async fn prepare(&self, request: WriteRequest) -> Result<Operation> {
        let Self { call, name } = self;
        let (known, caller) = (call.store.known_partition_key_path(name).await?, call.caller.clone());
        let (prepared, request, known) =
            call.parse(name, move || (request.prepare(&caller, &known), request, known)).await?;
        let Err(error) = prepared else { return prepared };
        // Another node may have recreated the container with another path.
        match &call.store.settings(name).await?.partition_key_path {
            path if *path == known => Err(error),
            path => request.prepare(&call.caller, path),
        }
    }

    /// A patch's result shows more than its caller sent, so it is no way round the role `read`.
    fn readable(&self, outcome: Outcome) -> Outcome {
        if self.call.caller.has(Role::Read) { outcome } else { outcome.without_body() }
    }
}
