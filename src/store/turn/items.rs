//! Operations on items.

use std::time::Duration;

use super::{Turn, share::Keys, slot::Slot};
use crate::{
    model::{
        Action, Body, Document, ENVELOPE_BYTES, Error, Header, ItemKey, Operation, Outcome, PartitionKey, Predicate,
        Reason, RequestUnits, Result, Skipped, Ttl, WriteOptions, limits,
        patch::{Patch, PatchOperation},
    },
    query::entry::Entries,
    storage::Lane,
    store::command::Answer,
};

/// A command whose patches or other work scan more than this may take several milliseconds, and goes to the slow lane.
pub(super) const FAST_BYTES: usize = 1 << 20;
/// So does a turn whose conditions have taken this long.
const FAST_JUDGING: Duration = Duration::from_millis(5);
/// A body that a database copies into an event or a log of changes is this many times less work than one that is
/// written. One that stays where it is costs still less.
const COPIED_BODY_DISCOUNT: usize = 2;
const KEPT_BODY_DISCOUNT: usize = 16;

impl Turn<'_> {
    /// Fetches what the operations will need in two reads, and not in two for each.
    pub(super) fn load_items<'o>(&mut self, keys: Keys, operations: impl Iterator<Item = &'o Operation>) -> Result<()> {
        let keys: Vec<ItemKey> = keys.into_iter().filter(|key| !self.items.contains_key(*key)).cloned().collect();
        if keys.is_empty() {
            return Ok(());
        }
        let headers = self.storage.headers(self.stored, &keys)?;
        self.items.reserve(keys.len());
        self.items.extend(keys.into_iter().zip(headers.into_iter().map(Slot::new)));

        let mut bytes = 0;
        // A large body is read when its command runs, which may be in the other lane.
        let wanted: Vec<Header> = operations
            .filter_map(|operation| self.body_read_by(operation))
            .take_while(|header| {
                bytes += header.bytes as usize;
                bytes <= self.share.bytes && (header.bytes as usize) < FAST_BYTES / 2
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
        let bytes = |(index, operation): (usize, &Operation)| match operation.shows_stored_body() {
            true => {
                // The item may have been written or grown by the batch's earlier operations.
                let same_item = operations[..=index].iter().filter(|other| other.key() == operation.key());
                self.body_read_by(operation).map_or(0, Header::reply_bytes)
                    + same_item.map(Operation::bytes).sum::<usize>()
            }
            false => operation.bytes(),
        };
        operations.iter().enumerate().map(|each| bytes(each) + ENVELOPE_BYTES).sum::<usize>().min(limits::REPLY_BYTES)
    }

    pub(super) fn write(&mut self, operation: &Operation) -> Result<Outcome> {
        self.local.admit(&self.shard.state.budget)?;
        let outcome = self.apply(operation);
        self.shard.state.budget.charge_user(outcome.as_ref().map_or(RequestUnits::LOOKUP, |outcome| outcome.charge));
        outcome.map(|outcome| Outcome { last_revision: self.shard.state.last_revision, ..outcome })
    }

    /// A write that is refused fails alone, and a fault fails the turn.
    pub(super) fn write_each(&mut self, operations: &[Operation]) -> Result<Vec<Result<Outcome>>> {
        let (mut outcomes, start) = (Vec::with_capacity(operations.len()), self.bytes);
        for operation in operations {
            // A small write can be much work, as when an index needs the large item that it touches.
            if self.share.lane == Lane::Fast && self.bytes - start > FAST_BYTES {
                return Err(Error::slow_path());
            }
            match self.write(operation) {
                Err(error) if error.is_fault() => return Err(error),
                outcome => outcomes.push(outcome.map(Outcome::without_body)),
            }
        }
        Ok(outcomes)
    }

    /// Whether one of the operations is on an item that an earlier command of this turn wrote, already
    /// expired. Only a stored item can move to the log, so the operation must wait for the next turn.
    pub(super) fn meets_unstored_expiry(&self, operations: &[Operation]) -> bool {
        let is_such = |Slot { stored, present, .. }: &Slot| {
            stored != present && present.as_ref().is_some_and(|header| self.shard.settings.is_expired(header, self.now))
        };
        self.has_written_expired
            && operations.iter().filter_map(|operation| self.items.get(operation.key())).any(is_such)
    }

    /// Deletes the live items among the next few. The expired ones are owed an event, and are left to the purge.
    pub(super) fn delete_items(&mut self, partition: &PartitionKey, after: Option<&ItemKey>) -> Result<Answer> {
        let prefix = self.shard.settings.schema.prefix(partition)?;
        self.check_shard(&prefix)?;
        self.local.admit(&self.shard.state.budget)?;
        let found = self.storage.scan(self.stored, &prefix, after, self.share.weight)?;
        let (mut count, mut charge, mut resume_after) = (0, RequestUnits(0.0), None);
        for (index, header) in found.iter().enumerate() {
            self.items.entry(header.key.clone()).or_insert_with(|| Slot::new(Some(header.clone())));
            if let Some(header) = self.live(&header.key) {
                let cost = self.delete(&header).charge;
                self.shard.state.budget.charge_user(cost);
                (count, charge) = (count + 1, charge + cost);
            }
            if index + 1 == self.share.weight || self.bytes >= self.share.bytes || self.shard.state.budget.is_spent() {
                resume_after = Some(header.key.clone());
                break;
            }
        }
        if count == 0 {
            charge = RequestUnits::LOOKUP;
            self.shard.state.budget.charge_user(charge);
        }
        Ok(Answer::Deleted { count, resume_after, charge })
    }

    /// Changes nothing if it fails.
    pub(super) fn apply(&mut self, operation: &Operation) -> Result<Outcome> {
        let Operation { action, condition, options } = operation;
        self.check_schema(operation)?;
        if options.update_time > Some(self.now) {
            // `lapsedb import` reads the time from the end of this.
            let message = format!("update_time must not be after the server's time, {} ({} ms)", self.now, self.now.0);
            return Err(Error::new(Reason::FutureUpdateTime, message));
        }
        let Some(live) = self.live(operation.key()) else {
            return match action {
                Action::Delete(_) if options.allow_missing => Ok(Outcome::new(None, RequestUnits::LOOKUP)),
                Action::Create(document) | Action::Upsert(document) if options.etag.is_none() => {
                    self.put(document, None, options)
                }
                _ => Err(Error::item_not_found()),
            };
        };
        if options
            .etag
            .as_ref()
            .is_some_and(|etag| *etag != String::from(self.shard.settings.epochs.etag(live.revision)))
        {
            return Err(Error::stale_etag("item"));
        }
        condition.as_ref().map_or(Ok(()), |condition| self.check_condition(&**condition, &live))?;
        match action {
            Action::Create(document) => self.skip(document, Some(&live), options).ok_or_else(|| {
                Error::new(Reason::ItemExists, "an item with this id and partition key exists; replace or upsert it")
            }),
            Action::Upsert(document) | Action::Replace(document) => self.put(document, Some(&live), options),
            Action::Get(_) => {
                let (body, charge) = (self.body(&live)?, RequestUnits::read(live.bytes));
                self.bytes += live.bytes as usize;
                Ok(Outcome::new(Some(self.shard.settings.item(live, body)), charge))
            }
            Action::Delete(_) => Ok(self.delete(&live)),
            Action::Touch(_, ttl) => self.touch(live, *ttl, options),
            Action::Patch(_, patch) => self.patch(&live, patch, options),
        }
    }

    /// The handle reads and routes an operation by the schema that it last saw, which is out of date if
    /// the container has been recreated since.
    fn check_schema(&self, operation: &Operation) -> Result<()> {
        let schema = &self.shard.settings.schema;
        match &operation.action {
            Action::Create(document) | Action::Replace(document) | Action::Upsert(document) => {
                if document.schema != *schema {
                    return Err(Error::container_recreated());
                }
            }
            Action::Get(address) | Action::Delete(address) | Action::Touch(address, _) | Action::Patch(address, _) => {
                schema.check_address(address)?;
            }
        }
        self.check_shard(operation.key().as_bytes())
    }

    fn check_shard(&self, key: &[u8]) -> Result<()> {
        let is_here = self.shard.settings.schema.shard_of(key) == self.shard.name().number;
        is_here.then_some(()).ok_or_else(Error::container_recreated)
    }

    fn check_condition(&mut self, condition: &dyn Predicate, live: &Header) -> Result<()> {
        if self.share.lane == Lane::Fast && self.judging > FAST_JUDGING {
            return Err(Error::slow_path());
        }
        let body = if condition.reads_body() { self.body(live)? } else { Body::default() };
        self.bytes += body.0.len();
        let start = self.clock.read().monotonic;
        let holds = condition.holds(&self.shard.settings.item(live.clone(), body), self.now);
        self.judging += self.clock.read().monotonic.saturating_sub(start);
        holds?
            .then_some(())
            .ok_or_else(|| Error::new(Reason::ConditionFailed, "the condition is not true of the stored item"))
    }

    pub(super) fn live(&mut self, key: &ItemKey) -> Option<Header> {
        let header = self.items.get(key)?.present.clone()?;
        if self.shard.settings.is_expired(&header, self.now) {
            self.make_time_durable();
            return None;
        }
        Some(header)
    }

    fn delete(&mut self, header: &Header) -> Outcome {
        self.keep_unstored_body(&header.key);
        self.record_removal(header, None);
        self.count_removal(header);
        self.shard.state.items.remove(header);
        self.slot(&header.key).present = None;
        Outcome::new(None, RequestUnits::write(header.bytes))
    }

    /// Charges the turn for an item that is deleted or purged.
    pub(super) fn count_removal(&mut self, item: &Header) {
        self.bytes += self.ending_cost(item);
        self.count_removed_entries(item);
    }

    /// What a stored body counts for among the turn's bytes when its version ends, though the actor does not read it.
    fn ending_cost(&self, item: &Header) -> usize {
        item.bytes as usize / if self.storage.is_remote() { COPIED_BODY_DISCOUNT } else { KEPT_BODY_DISCOUNT }
    }

    fn touch(&mut self, live: Header, ttl: Option<Ttl>, options: &WriteOptions) -> Result<Outcome> {
        let read = if options.return_item { RequestUnits::read(live.bytes) } else { RequestUnits(0.0) };
        let outcome = match ttl.filter(|_| ttl != live.ttl) {
            Some(_) if options.keep_etag => {
                let message = "a touch that changes `ttl` changes the item, so it cannot have keep_etag";
                return Err(Error::new(Reason::InvalidOperation, message));
            }
            Some(ttl) => {
                let set = PatchOperation::Set { path: "/ttl".to_owned(), json: ttl.seconds().to_string() };
                let outcome = self.patch(&live, &Patch::new(vec![set])?, &WriteOptions::default())?;
                if options.return_item { outcome } else { outcome.without_body() }
            }
            None => {
                let is_indexed = Entries::follow_touches(&self.shard.settings);
                let reads_body = options.return_item || (is_indexed && Entries::need_body(&self.shard.settings));
                let body = if reads_body { self.body(&live)? } else { Body::default() };
                self.bytes += body.0.len();
                let revision = if options.keep_etag { live.revision } else { self.shard.state.last_revision + 1 };
                let (update_time, countdown_start) = (self.now, self.now);
                let mut header = Header { revision, update_time, countdown_start, postdating: Duration::ZERO, ..live };
                if is_indexed {
                    self.index(&mut header, &body)?;
                }
                self.put_header(header, if options.return_item { body } else { Body::default() })
            }
        };
        Ok(Outcome { charge: outcome.charge + read, ..outcome })
    }

    fn patch(&mut self, header: &Header, patch: &Patch, options: &WriteOptions) -> Result<Outcome> {
        // Each operation scans the item, and so does the check of the result. That counts even if it fails.
        let scanned = (header.bytes as usize + patch.bytes()) * (patch.operation_count() + 1);
        (self.bytes, self.patch_bytes) = (self.bytes + scanned, self.patch_bytes + scanned);
        if self.share.lane == Lane::Fast && self.patch_bytes > FAST_BYTES {
            return Err(Error::slow_path());
        }
        let json = patch.apply(self.body(header)?.text()?)?;
        let document = Document::parse_leniently(&json, &self.shard.settings.schema)?;
        if document.key != header.key {
            return Err(Error::new(Reason::InvalidPatch, "a patch cannot change the id or the partition key"));
        }
        self.put(&document, Some(header), options)
    }

    fn put(&mut self, document: &Document, live: Option<&Header>, options: &WriteOptions) -> Result<Outcome> {
        if let Some(skipped) = self.skip(document, live, options) {
            return Ok(skipped);
        }
        if self.storage.is_disk_full() {
            return Err(Error::disk_full());
        }
        // In the feed's log, the expiry of the item that was in its place comes first, and takes a number.
        let follows_expiry = self.shard.is_logging() && live.is_none() && self.slot(&document.key).present.is_some();
        let revision = self.shard.state.last_revision + 1 + u64::from(follows_expiry);
        let mut header = document.header(revision, options.update_time.unwrap_or(self.now));
        if let Some(live) = live.filter(|_| options.keep_deadline) {
            (header.countdown_start, header.postdating) = (live.countdown_start, live.postdating);
        }
        self.index(&mut header, &document.body)?;
        self.keep_unstored_body(&document.key);
        let kept = live.filter(|_| self.shard.is_logging());
        self.bytes += document.body.0.len() + kept.map_or(0, |kept| self.ending_cost(kept));
        self.slot(&document.key).body = Some(document.body.clone());
        Ok(Outcome { is_new: live.is_none(), ..self.put_header(header, document.body.clone()) })
    }

    /// The outcome of a backdated write that is to change nothing.
    fn skip(&self, document: &Document, live: Option<&Header>, options: &WriteOptions) -> Option<Outcome> {
        let header = document.header(self.shard.state.last_revision + 1, options.update_time?);
        let skipped = match live {
            _ if self.shard.settings.is_expired(&header, self.now) => Skipped::Expired,
            Some(live) if header.update_time < live.update_time => Skipped::Superseded,
            _ => return None,
        };
        Some(Outcome { skipped: Some(skipped), ..Outcome::new(None, RequestUnits::LOOKUP) })
    }

    /// Makes `header` the present version of its item. It draws the header's revision. The outcome shows `body`.
    fn put_header(&mut self, mut header: Header, body: Body) -> Outcome {
        self.postdate(&mut header);
        let mut charge = RequestUnits::write(header.bytes);
        let slot = self.items.entry(header.key.clone()).or_default();
        let mut previous = slot.present.replace(header.clone());
        let deadline = previous.as_ref().and_then(|previous| self.shard.settings.deadline(previous));
        match deadline.filter(|deadline| *deadline <= self.now) {
            Some(deadline) if slot.stored == previous => {
                slot.stored = None;
                previous.take().into_iter().for_each(|previous| self.expire(previous, deadline));
            }
            // The same batch wrote it, so no one has seen it, and it needs no event.
            Some(_) => {}
            None if previous.is_some() => charge += charge,
            None => {}
        }
        previous.iter().for_each(|previous| self.shard.state.items.remove(previous));
        self.shard.state.last_revision = self.shard.state.last_revision.max(header.revision);
        self.record_write(&header, previous.as_ref());
        self.shard.add_item(&header);
        let item = self.shard.settings.item(header, body);
        self.has_written_expired |= item.deadline.is_some_and(|deadline| deadline <= self.now);
        Outcome::new(Some(item), charge)
    }

    /// The header of the item whose body the operation will read.
    pub(super) fn body_read_by(&self, operation: &Operation) -> Option<&Header> {
        // Most do not, and are spared the search for their item.
        if !operation.may_read_body() {
            return None;
        }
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

    pub(super) fn slot(&mut self, key: &ItemKey) -> &mut Slot {
        self.items.entry(key.clone()).or_default()
    }
}
