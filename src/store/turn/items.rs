//! Operations on items, alone and in batches.

use super::{Turn, slot::Slot};
use crate::{
    model::{
        Action, Body, Document, Error, Header, ItemKey, Operation, Outcome, Reason, RequestUnits, Result, Revision,
        Ttl, limits,
        patch::{Patch, PatchOperation},
    },
    storage::Lane,
};

/// A command whose patches scan more than this may take several milliseconds, and goes to the slow lane.
const FAST_PATCH_BYTES: usize = 1 << 20;
/// Roughly what an item takes in a reply, beside its body and its key.
const ENVELOPE_BYTES: usize = 300;

impl Turn<'_> {
    /// Fetches what the operations will need in two reads, and not in two for each.
    pub(super) fn load_items<'o>(&mut self, operations: impl Iterator<Item = &'o Operation> + Clone) -> Result<()> {
        let keys = operations.clone().map(Operation::key).filter(|key| !self.items.contains_key(*key));
        let keys: Vec<ItemKey> = keys.cloned().collect();
        if keys.is_empty() {
            return Ok(());
        }
        let headers = self.storage.headers(self.stored, &keys)?;
        self.items.extend(keys.into_iter().zip(headers.into_iter().map(Slot::new)));

        let mut bytes = 0;
        // A large body is read when its command runs, which may be in the other lane.
        let wanted: Vec<Header> = operations
            .filter_map(|operation| self.body_read_by(operation))
            .take_while(|header| {
                bytes += header.bytes as usize;
                bytes <= self.share.bytes && (header.bytes as usize) < FAST_PATCH_BYTES / 2
            })
            .cloned()
            .collect();
        if !wanted.is_empty() {
            for (body, header) in self.storage.bodies(self.stored, &wanted)?.into_iter().zip(wanted) {
                self.slot(&header.key).body = body;
            }
        }
        Ok(())
    }

    /// At least as many bytes as the items of the operations' reply take.
    pub(super) fn reply_bytes(&self, operations: &[Operation]) -> usize {
        let bytes = |(index, operation): (usize, &Operation)| match &operation.action {
            Action::Get(_) | Action::Patch(..) => {
                // The item may have been written or grown by the batch's earlier operations.
                let same_item = operations[..=index].iter().filter(|other| other.key() == operation.key());
                self.body_read_by(operation).map_or(0, Header::reply_bytes)
                    + same_item.map(Operation::bytes).sum::<usize>()
            }
            _ => operation.bytes(),
        };
        operations.iter().enumerate().map(|each| bytes(each) + ENVELOPE_BYTES).sum::<usize>().min(limits::REPLY_BYTES)
    }

    pub(super) fn write(&mut self, operation: &Operation) -> Result<Outcome> {
        self.local.admit(&self.shard.state.budget)?;
        let outcome = self.apply(operation);
        self.shard.state.budget.charge_user(outcome.as_ref().map_or(RequestUnits::LOOKUP, |outcome| outcome.charge));
        outcome
    }

    pub(super) fn batch(&mut self, operations: &[Operation]) -> Result<Vec<Outcome>> {
        self.local.admit(&self.shard.state.budget)?;
        let slots: Vec<_> = operations.iter().map(|each| (each.key().clone(), self.slot(each.key()).clone())).collect();
        let (state, expiration_count, mut bytes) = (self.shard.state, self.expirations.len(), 0);

        let apply = |(index, operation)| {
            let read = self.body_read_by(operation).map_or(0, |header| header.bytes);
            let outcome = self.apply(operation).and_then(|outcome| {
                bytes += outcome.item.as_ref().map_or(0, |item| read.max(item.header.bytes) as usize);
                if bytes > limits::REPLY_BYTES {
                    let message = "the items of a batch must come to at most 3 MiB; split the batch";
                    return Err(Error::new(Reason::BatchTooLarge, message));
                }
                Ok(outcome)
            });
            outcome.map_err(|error| error.in_operation(index))
        };
        let outcomes: Result<Vec<Outcome>> = operations.iter().enumerate().map(apply).collect();
        match &outcomes {
            Ok(outcomes) => self.shard.state.budget.charge_user(outcomes.iter().map(|outcome| outcome.charge).sum()),
            Err(_) => {
                self.shard.state = state;
                self.expirations.truncate(expiration_count);
                self.items.extend(slots);
                self.shard.state.budget.charge_user(RequestUnits::LOOKUP);
            }
        }
        outcomes
    }

    /// Changes nothing if it fails.
    fn apply(&mut self, operation: &Operation) -> Result<Outcome> {
        self.check_path(&operation.action)?;
        let live = self.live(operation.key());
        if let Some(etag) = &operation.etag {
            let live = live.as_ref().ok_or_else(Error::item_not_found)?;
            if *etag != self.shard.settings.epochs.etag(live.revision) {
                return Err(Error::stale_etag("item"));
            }
        }
        match (&operation.action, live) {
            (Action::Create(_), Some(_)) => {
                let message = "an item with this id and partition key exists; replace or upsert it";
                Err(Error::new(Reason::ItemExists, message))
            }
            (Action::Create(document) | Action::Upsert(document), _) | (Action::Replace(document), Some(_)) => {
                self.put(document)
            }
            (_, None) => Err(Error::item_not_found()),
            (Action::Get(_), Some(header)) => {
                let (body, charge) = (self.body(&header)?, RequestUnits::read(header.bytes));
                self.bytes += header.bytes as usize;
                Ok(Outcome { item: Some(self.shard.settings.item(header, body)), charge })
            }
            (Action::Delete(_), Some(header)) => {
                self.shard.state.items.remove(&header);
                self.slot(&header.key).present = None;
                Ok(Outcome { item: None, charge: RequestUnits::write(header.bytes) })
            }
            (Action::Touch(_, Some(ttl)), Some(header)) if operation.reads_body(&header) => {
                let set = PatchOperation::Set { path: "/ttl".to_owned(), json: ttl.seconds().to_string() };
                self.patch(&header, &Patch::new(vec![set])?).map(Outcome::without_body)
            }
            (Action::Touch(..), Some(Header { key, ttl, bytes, body_revision, .. })) => {
                Ok(self.put_header(key, ttl, bytes, Some(body_revision), Body::default()))
            }
            (Action::Patch(_, patch), Some(header)) => self.patch(&header, patch),
        }
    }

    /// The handle parses a document under the path that it last saw, which is out of date if the
    /// container has been recreated since.
    fn check_path(&self, action: &Action) -> Result<()> {
        let path = &self.shard.settings.partition_key_path;
        match action {
            Action::Create(document) | Action::Replace(document) | Action::Upsert(document) => {
                if document.path != *path && Document::parse(document.body.text()?, path)?.key != document.key {
                    let message = "the container was recreated with another partition key path; retry";
                    return Err(Error::new(Reason::ContainerRecreated, message));
                }
                Ok(())
            }
            Action::Get(address) | Action::Delete(address) | Action::Touch(address, _) | Action::Patch(address, _) => {
                address.check(path)
            }
        }
    }

    fn live(&mut self, key: &ItemKey) -> Option<Header> {
        let header = self.items.get(key)?.present.clone()?;
        if self.shard.settings.is_expired(&header, self.now) {
            self.make_time_durable();
            return None;
        }
        Some(header)
    }

    fn patch(&mut self, header: &Header, patch: &Patch) -> Result<Outcome> {
        // Each operation scans the item, and so does the check of the result. That counts even if it fails.
        let scanned = (header.bytes as usize + patch.bytes()) * (patch.operation_count() + 1);
        (self.bytes, self.patch_bytes) = (self.bytes + scanned, self.patch_bytes + scanned);
        if self.share.lane == Lane::Fast && self.patch_bytes > FAST_PATCH_BYTES {
            return Err(Error::slow_path());
        }
        let json = patch.apply(self.body(header)?.text()?)?;
        let document = Document::parse(&json, &self.shard.settings.partition_key_path)?;
        if document.key != header.key {
            return Err(Error::new(Reason::InvalidPatch, "a patch cannot change the id or the partition key"));
        }
        self.put(&document)
    }

    fn put(&mut self, Document { key, ttl, body, .. }: &Document) -> Result<Outcome> {
        if self.storage.is_disk_full() {
            return Err(Error::disk_full());
        }
        self.bytes += body.0.len();
        self.slot(key).body = Some(body.clone());
        Ok(self.put_header(key.clone(), *ttl, body.0.len() as u32, None, body.clone()))
    }

    /// Makes a new version of an item, which has a new body unless one is `kept`. The outcome shows `body`.
    fn put_header(
        &mut self,
        key: ItemKey,
        ttl: Option<Ttl>,
        bytes: u32,
        kept: Option<Revision>,
        body: Body,
    ) -> Outcome {
        let (revision, now) = (self.shard.state.next_revision(), self.now);
        let body_revision = kept.unwrap_or(revision);
        let mut header = Header { key, revision, body_revision, update_time: now, countdown_start: now, ttl, bytes };
        self.postdate(&mut header);

        let mut charge = RequestUnits::write(bytes);
        if let Some(previous) = self.slot(&header.key).present.replace(header.clone()) {
            match self.shard.settings.deadline(&previous).filter(|deadline| *deadline <= now) {
                Some(deadline) => {
                    self.slot(&header.key).stored = None;
                    self.expire(previous, deadline);
                }
                None => {
                    self.shard.state.items.remove(&previous);
                    charge += charge;
                }
            }
        }
        self.shard.state.items.add(&header);
        Outcome { item: Some(self.shard.settings.item(header, body)), charge }
    }

    /// The header of the item whose body the operation will read.
    fn body_read_by(&self, operation: &Operation) -> Option<&Header> {
        self.items.get(operation.key())?.present.as_ref().filter(|header| operation.reads_body(header))
    }

    fn body(&mut self, header: &Header) -> Result<Body> {
        let slot = self.slot(&header.key);
        if let Some(body) = &slot.body {
            return Ok(body.clone());
        }
        // A touch in this turn may have changed the header, and storage knows only the stored one.
        let stored = slot.stored.clone();
        self.storage
            .bodies(self.stored, stored.as_slice())?
            .pop()
            .flatten()
            .ok_or_else(|| Error::item_damaged(header.key.id()))
    }

    fn slot(&mut self, key: &ItemKey) -> &mut Slot {
        self.items.entry(key.clone()).or_default()
    }
}
