//! Operations on items, alone and in batches.

use super::Turn;
use crate::{
    model::{
        Action, Body, Document, Error, Header, ItemKey, Operation, Outcome, Reason, RequestUnits, Result, limits,
        patch::Patch,
    },
    storage::Change,
};

/// One key, as storage has it and as the turn has left it so far.
#[derive(Clone, Default)]
pub struct Slot {
    /// `None` also once the stored item has moved to the log.
    stored: Option<Header>,
    present: Option<Header>,
    /// The body of `present`: always if it was written in this turn, otherwise if it was needed.
    body: Option<Body>,
}

impl Slot {
    pub fn into_change(self) -> Option<Change<Header, (Header, Body)>> {
        let revision = |header: &Option<Header>| header.as_ref().map(|header| header.revision);
        (revision(&self.stored) != revision(&self.present))
            .then(|| Change { old: self.stored, new: self.present.zip(self.body) })
    }
}

impl Turn<'_> {
    /// Fetches what the operations will need in two reads, and not in two for each.
    pub(super) fn load_items<'o>(&mut self, operations: impl Iterator<Item = &'o Operation> + Clone) -> Result<()> {
        let keys = operations.clone().map(Operation::key).filter(|key| !self.items.contains_key(*key));
        let keys: Vec<ItemKey> = keys.cloned().collect();
        if keys.is_empty() {
            return Ok(());
        }
        let headers = self.storage.headers(self.stored, &keys)?;
        let slot = |stored: Option<Header>| Slot { present: stored.clone(), stored, body: None };
        self.items.extend(keys.into_iter().zip(headers.into_iter().map(slot)));

        let mut bytes = 0;
        let wanted: Vec<Header> = operations
            .filter(|operation| operation.reads_body())
            .filter_map(|operation| self.items.get(operation.key())?.present.clone())
            .take_while(|header| {
                bytes += header.bytes as usize;
                bytes <= self.share.bytes
            })
            .collect();
        if !wanted.is_empty() {
            for (body, header) in self.storage.bodies(self.stored, &wanted)?.into_iter().zip(wanted) {
                self.slot(&header.key).body = Some(body);
            }
        }
        Ok(())
    }

    pub(super) fn write(&mut self, operation: Operation) -> Result<Outcome> {
        self.hub.admit(&self.container.budget)?;
        let outcome = self.apply(operation);
        self.container.budget.charge_user(outcome.as_ref().map_or(RequestUnits::LOOKUP, |outcome| outcome.charge));
        outcome
    }

    pub(super) fn batch(&mut self, operations: Vec<Operation>) -> Result<Vec<Outcome>> {
        self.hub.admit(&self.container.budget)?;
        let slots: Vec<_> = operations.iter().map(|each| (each.key().clone(), self.slot(each.key()).clone())).collect();
        let (container, expiration_count, bytes) = (self.container.clone(), self.expirations.len(), self.bytes);

        let apply = |(place, operation)| {
            let outcome = self.apply(operation).and_then(|outcome| {
                if self.bytes - bytes > limits::REPLY_BYTES {
                    let message = "the items of a batch must come to at most 3 MiB; split the batch";
                    return Err(Error::new(Reason::BatchTooLarge, message));
                }
                Ok(outcome)
            });
            outcome.map_err(|error| error.in_operation(place))
        };
        let outcomes: Result<Vec<Outcome>> = operations.into_iter().enumerate().map(apply).collect();
        match &outcomes {
            Ok(outcomes) => self.container.budget.charge_user(outcomes.iter().map(|outcome| outcome.charge).sum()),
            Err(_) => {
                self.container = container;
                self.expirations.truncate(expiration_count);
                self.items.extend(slots);
                self.container.budget.charge_user(RequestUnits::LOOKUP);
            }
        }
        outcomes
    }

    /// Changes nothing if it fails.
    fn apply(&mut self, operation: Operation) -> Result<Outcome> {
        let operation = self.under_present_path(operation)?;
        let live = self.live(operation.key());
        if let Some(etag) = &operation.etag {
            let live = live.as_ref().ok_or_else(Error::item_not_found)?;
            if *etag != self.container.epochs.etag(live.revision) {
                return Err(Error::stale_etag("item"));
            }
        }
        match (operation.action, live) {
            (Action::Create(_), Some(_)) => {
                let message = "an item with this id and partition key exists; replace or upsert it";
                Err(Error::new(Reason::ItemExists, message))
            }
            (Action::Create(document) | Action::Upsert(document), _) | (Action::Replace(document), Some(_)) => {
                Ok(self.put(document))
            }
            (_, None) => Err(Error::item_not_found()),
            (Action::Get(_), Some(header)) => {
                let (body, charge) = (self.body(&header)?, RequestUnits::read(header.bytes));
                self.bytes += header.bytes as usize;
                Ok(Outcome { item: Some(self.container.item(header, body)), charge })
            }
            (Action::Delete(_), Some(header)) => {
                self.container.count_out(&header);
                self.slot(&header.key).present = None;
                Ok(Outcome { item: None, charge: RequestUnits::write(header.bytes) })
            }
            (Action::Touch(_, patch), Some(header)) => {
                let mut outcome = self.rewrite(header, patch.as_ref())?;
                outcome.item.iter_mut().for_each(|item| item.body = Body::default());
                Ok(outcome)
            }
            (Action::Patch(_, patch), Some(header)) => self.rewrite(header, Some(&patch)),
        }
    }

    /// The handle parses a document under the path that it last saw, which is out of date if the
    /// container has been recreated since.
    fn under_present_path(&mut self, mut operation: Operation) -> Result<Operation> {
        let path = &self.container.partition_key_path;
        match &mut operation.action {
            Action::Create(document) | Action::Replace(document) | Action::Upsert(document) => {
                if document.path != *path {
                    let reparsed = Document::parse(document.body.text()?, path)?;
                    let moved = reparsed.key != document.key;
                    *document = reparsed;
                    if moved {
                        let message = "the container was recreated with another partition key path; retry";
                        return Err(Error::new(Reason::ContainerRecreated, message));
                    }
                }
            }
            Action::Get(address) | Action::Delete(address) | Action::Touch(address, _) | Action::Patch(address, _) => {
                address.check(path)?;
            }
        }
        Ok(operation)
    }

    fn live(&mut self, key: &ItemKey) -> Option<Header> {
        let header = self.items.get(key)?.present.clone()?;
        if self.container.is_expired(&header, self.now) {
            self.make_time_durable();
            return None;
        }
        Some(header)
    }

    fn rewrite(&mut self, header: Header, patch: Option<&Patch>) -> Result<Outcome> {
        let (body, path) = (self.body(&header)?, self.container.partition_key_path.clone());
        let Some(patch) = patch else {
            return Ok(self.put(Document { key: header.key, ttl: header.ttl, body, path }));
        };
        match patch.apply(body.text()?).map_err(Error::from).and_then(|json| Document::parse(&json, &path)) {
            Ok(document) if document.key == header.key => {
                // A patch that shrinks an item has still read all of it.
                self.bytes += body.0.len().saturating_sub(document.body.0.len());
                Ok(self.put(document))
            }
            failed => {
                // The work was done, so it counts against the turn.
                self.bytes += body.0.len();
                failed?;
                Err(Error::new(Reason::InvalidPatch, "a patch cannot change the id or the partition key"))
            }
        }
    }

    fn put(&mut self, Document { key, ttl, body, .. }: Document) -> Outcome {
        let bytes = body.0.len() as u32;
        let header = Header { key, revision: self.container.next_revision(), write_time: self.now, ttl, bytes };
        let mut charge = RequestUnits::write(bytes);
        let slot = self.slot(&header.key);
        slot.body = Some(body.clone());
        if let Some(previous) = slot.present.replace(header.clone()) {
            match self.container.deadline(&previous).filter(|deadline| *deadline <= self.now) {
                Some(deadline) => {
                    self.slot(&header.key).stored = None;
                    self.expire(previous, deadline);
                }
                None => {
                    self.container.count_out(&previous);
                    charge += charge;
                }
            }
        }
        self.container.count_in(&header);
        self.bytes += body.0.len();
        Outcome { item: Some(self.container.item(header, body)), charge }
    }

    fn body(&mut self, header: &Header) -> Result<Body> {
        match &self.slot(&header.key).body {
            Some(body) => Ok(body.clone()),
            None => Ok(self.storage.bodies(self.stored, std::slice::from_ref(header))?.pop().unwrap_or_default()),
        }
    }

    fn slot(&mut self, key: &ItemKey) -> &mut Slot {
        self.items.entry(key.clone()).or_default()
    }
}
