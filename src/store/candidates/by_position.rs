//! Candidates from several streams, each of which is in the order of the query's rows.
//!
//! Each stream has a *bound*: a position before which it has no more rows. The one with the least bound is read
//! next. The query sorts for itself, and stops when its page is full of rows that lie before every bound.

use std::{collections::BTreeSet, ops::RangeInclusive};

use foldhash::HashSet;

use super::{
    by_entry::{Located, MergedEntries},
    deadlines::Deadlines,
    entries::SHORTEST_READ,
};
use crate::{
    model::{Header, Index, ItemKey, Result, Timestamp, json::Number},
    query::{SequelReader, order},
    store::view::{ShardView, View},
};

/// Some items of one shard.
#[derive(Default)]
pub struct Chunk {
    /// Its index in [`View::parts`].
    pub part: usize,
    pub headers: Vec<Header>,
    /// If the items come in the order of the rows: no later one has a row before this position.
    pub bound: Option<Vec<u8>>,
}

pub enum Stream {
    Entries(MergedEntries),
    Deadlines(Deadlines),
    /// The items of one shard whose `ttl` is -1, which are in neither index of countdowns. It follows no order.
    Everlasting {
        part: usize,
        after: Option<ItemKey>,
    },
    Sequel(SequelReader),
}

pub struct ByPosition {
    /// Otherwise the bounds mean nothing, and the query must see every item.
    pub is_sorted: bool,
    streams: Vec<Stream>,
    /// The bound and the number of each stream that has not ended.
    queue: BTreeSet<(Vec<u8>, usize)>,
    /// An item has an entry for each element of an array, and a place in a sequel for each of its rows.
    may_repeat: bool,
    seen: HashSet<ItemKey>,
    /// Chunks that have been read, one for each shard that had some.
    ready: Vec<Chunk>,
}

impl Stream {
    /// Every live item. Items lie on disk in about the order of their countdowns, and far from the order of their keys.
    pub fn in_disk_order(view: &View) -> Vec<Self> {
        let mut streams = Vec::new();
        for (part, ShardView { shard, .. }) in view.parts.iter().enumerate() {
            streams.extend(Index::OF_TTL.map(|index| Self::Deadlines(Deadlines::all(view, part, index))));
            let counting: u64 = Index::OF_TTL.map(|index| shard.state.items.index_counts[index as usize]).iter().sum();
            streams.extend((counting < shard.state.items.count).then_some(Self::Everlasting { part, after: None }));
        }
        streams
    }

    pub fn of_deadlines(view: &View, range: &RangeInclusive<Timestamp>, after: &[u8]) -> Vec<Self> {
        let start =
            order::read_number(after).map_or(*range.start(), |millis| Timestamp(millis as i64).max(*range.start()));
        let all = (0..view.parts.len()).flat_map(|part| Index::ALL.map(|index| (part, index)));
        all.filter_map(|(part, index)| Deadlines::within(view, part, index, &(start..=*range.end())))
            .map(Self::Deadlines)
            .collect()
    }
}

impl ByPosition {
    pub fn new(streams: Vec<Stream>, is_sorted: bool, may_repeat: bool) -> Self {
        let queue = (0..streams.len()).map(|number| (Vec::new(), number)).collect();
        Self { is_sorted, streams, queue, may_repeat, seen: HashSet::default(), ready: Vec::new() }
    }

    pub fn next(&mut self, view: &View, limit: usize, reads_body: bool) -> Result<Option<Chunk>> {
        if self.ready.is_empty()
            && let Some((_, number)) = self.queue.pop_first()
        {
            // Half of the expiry indexes may well be empty.
            let share = if self.is_sorted { SHORTEST_READ.max(limit / self.streams.len().div_ceil(2)) } else { limit };
            let bound = self.read(view, number, share, reads_body)?;
            self.queue.extend(bound.map(|bound| (bound, number)));
        }
        let bound =
            self.queue.first().filter(|_| self.is_sorted && self.ready.len() <= 1).map(|(bound, _)| bound.clone());
        Ok(self
            .ready
            .pop()
            .or_else(|| self.queue.first().map(|_| Chunk::default()))
            .map(|chunk| Chunk { bound, ..chunk }))
    }

    /// Returns the stream's new bound, unless it has ended.
    fn read(&mut self, view: &View, number: usize, limit: usize, reads_body: bool) -> Result<Option<Vec<u8>>> {
        let (mut keys, bound): (Vec<Located>, _) = match &mut self.streams[number] {
            Stream::Deadlines(stream) => {
                let (headers, deadline) = stream.next(view, limit)?;
                self.ready.push(Chunk { part: stream.part, headers, bound: None });
                return Ok(deadline.map(|deadline| {
                    let mut bound = Vec::new();
                    order::write_number(Number::Integer(deadline.0.into()), &mut bound);
                    bound
                }));
            }
            Stream::Everlasting { part, after } => {
                let mut headers = view.snapshot.scan(&view.parts[*part].shard, &[], after.as_ref(), limit)?;
                *after = headers.get(limit - 1).map(|last| last.key.clone());
                headers.retain(|header| header.ttl_position().is_none());
                self.ready.push(Chunk { part: *part, headers, bound: None });
                return Ok(after.is_some().then(Vec::new));
            }
            Stream::Entries(stream) => stream.next(view, limit)?,
            Stream::Sequel(reader) => {
                let mut keys = Vec::with_capacity(limit);
                for _ in 0..limit {
                    let Some((_, key)) = reader.peek() else { break };
                    keys.extend(view.part_of(key).map(|part| (part, ItemKey::from_bytes(key))));
                    reader.advance()?;
                }
                (keys, reader.peek().map(|(position, _)| position.to_vec()))
            }
        };
        if self.may_repeat {
            keys.retain(|(_, key)| self.seen.insert(key.clone()));
        }
        keys.sort_by_key(|(part, _)| *part);
        view.read_ahead(keys.iter().map(|(part, key)| (*part, key)), reads_body);
        for group in keys.chunk_by(|one, other| one.0 == other.0) {
            let (part, keys): (_, Vec<ItemKey>) = (group[0].0, group.iter().map(|(_, key)| key.clone()).collect());
            let headers: Vec<Header> =
                view.snapshot.headers(&view.parts[part].shard, &keys)?.into_iter().flatten().collect();
            self.ready.push(Chunk { part, headers, bound: None });
        }
        Ok(bound)
    }
}
