//! The embedded backend's typed reads.

use std::{
    ops::{Bound, ControlFlow, Range},
    sync::Arc,
};

use serde::de::DeserializeOwned;

use super::{
    Reader,
    engine::View,
    layout::{self, Key, PREFIX_BYTES, Table},
};
use crate::{
    model::{
        Body, Container, Error, Event, Header, Index, ItemKey, Lease, Name, PartitionKey, Position, Result, Sequence,
        Timestamp,
    },
    storage::Snapshot,
};

/// Converts the first `limit` entries of a range.
pub fn collect<T>(
    view: &dyn View,
    range: Range<Vec<u8>>,
    limit: usize,
    convert: impl Fn(&[u8], &[u8]) -> Result<T>,
) -> Result<Vec<T>> {
    let mut found = Vec::new();
    if limit > 0 && !range.is_empty() {
        view.scan(range, &mut { usize::MAX }, &mut |key, value| {
            found.push(convert(key, value)?);
            Ok(if found.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
    }
    Ok(found)
}

impl Reader {
    fn view(&self) -> &dyn View {
        &*self.state.view
    }

    fn queue<T: DeserializeOwned>(&self, range: Range<Vec<u8>>, limit: usize) -> Result<Vec<T>> {
        collect(self.view(), range, limit, |_, value| layout::decode(value))
    }

    fn present<T: DeserializeOwned>(&self, keys: impl Iterator<Item = Key>) -> Result<Vec<T>> {
        keys.filter_map(|key| self.view().get(&key.bytes).transpose()).map(|value| layout::decode(&value?)).collect()
    }

    fn body(&self, container: &Container, header: &Header) -> Result<Body> {
        let key = layout::body(container.identity(), header.revision);
        let body = self.view().get(&key.bytes)?;
        body.map(Body).ok_or_else(|| Error::damaged("an item's body is missing"))
    }
}

impl Snapshot for Reader {
    fn container(&self, name: &Name) -> Result<Option<Arc<Container>>> {
        Ok(self.state.containers.get(name).cloned())
    }

    fn containers(&self, after: Option<&Name>, limit: usize) -> Result<Vec<Arc<Container>>> {
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        Ok(self.state.containers.range::<_, Name>(range).take(limit).map(|(_, container)| container.clone()).collect())
    }

    fn headers(&self, container: &Container, keys: &[ItemKey]) -> Result<Vec<Option<Header>>> {
        let header = |key: &ItemKey| {
            let value = self.view().get(&layout::item(container.identity(), key).bytes)?;
            value.map(|value| layout::decode_header(key.clone(), &value)).transpose()
        };
        keys.iter().map(header).collect()
    }

    fn scan(
        &self,
        container: &Container,
        partition: Option<&PartitionKey>,
        after: Option<&ItemKey>,
        limit: usize,
    ) -> Result<Vec<Header>> {
        let prefix = partition.map(PartitionKey::prefix).unwrap_or_default();
        let mut range = Table::Items.of(container.identity()).push(&prefix).range();
        if let Some(after) = after {
            range.start = range.start.max(layout::item(container.identity(), after).push(&[0]).into_vec());
        }
        collect(self.view(), range, limit, |key, value| {
            layout::decode_header(ItemKey::from_bytes(&key[PREFIX_BYTES..]), value)
        })
    }

    fn bodies(&self, container: &Container, headers: &[Header]) -> Result<Vec<Body>> {
        headers.iter().map(|header| self.body(container, header)).collect()
    }

    fn index(
        &self,
        container: &Container,
        index: Index,
        from: Position,
        until: Timestamp,
        limit: usize,
    ) -> Result<Vec<Header>> {
        self.queue(layout::index(container.identity(), index).between(from, until), limit)
    }

    fn count(&self, container: &Container, index: Index, from: Position, until: Timestamp) -> Result<u64> {
        let range = layout::index(container.identity(), index).between(from, until);
        let mut count = 0;
        if !range.is_empty() {
            self.view().scan_keys(range, &mut |_| {
                count += 1;
                ControlFlow::Continue(())
            })?;
        }
        Ok(count)
    }

    fn events(&self, container: &Container, after: Sequence, limit: usize) -> Result<Vec<Event>> {
        self.queue(Table::Events.of(container.identity()).range_from(after + 1), limit)
    }

    fn events_at(&self, container: &Container, sequences: &[Sequence]) -> Result<Vec<Event>> {
        self.present(sequences.iter().map(|sequence| layout::event(container.identity(), *sequence)))
    }

    fn event_bodies(&self, container: &Container, events: &[Event]) -> Result<Vec<Body>> {
        let body = |event: &Event| if event.has_body { self.body(container, &event.item) } else { Ok(Body::default()) };
        events.iter().map(body).collect()
    }

    fn leases(&self, container: &Container, subscription: u64, from: Sequence, limit: usize) -> Result<Vec<Lease>> {
        self.queue(layout::leases(container.identity(), subscription).range_from(from), limit)
    }

    fn leases_at(&self, container: &Container, subscription: u64, sequences: &[Sequence]) -> Result<Vec<Lease>> {
        self.present(
            sequences.iter().map(|sequence| layout::leases(container.identity(), subscription).number(*sequence)),
        )
    }

    fn returning(
        &self,
        container: &Container,
        subscription: u64,
        from: Position,
        until: Timestamp,
        limit: usize,
    ) -> Result<Vec<Lease>> {
        self.queue(layout::returns(container.identity(), subscription).between(from, until), limit)
    }
}
