//! A snapshot that several watches read in turn. It remembers what it gave one, since the next mostly asks the same.

use std::{collections::HashMap, hash::Hash, ops::Range, sync::Arc};

use parking_lot::Mutex;

use crate::{
    model::{
        Body, Event, FeedEntry, Header, Index, ItemKey, Lease, Name, Position, Result, Revision, Sequence, Shard,
        ShardName, Timestamp,
    },
    storage::{Direction, Entry, Snapshot},
};

/// Its clones share the snapshot and the answers, which it keeps until the last of them is dropped.
#[derive(Clone)]
pub struct MemoizedSnapshot {
    snapshot: Arc<Mutex<Box<dyn Snapshot>>>,
    answers: Arc<Answers>,
}

#[derive(Default)]
struct Answers {
    events: Memo<(Sequence, usize), Event>,
    event_bodies: Memo<Vec<Sequence>, Option<Body>>,
    feed: Memo<(Range<Revision>, usize), FeedEntry>,
    feed_bodies: Memo<Vec<Revision>, Option<Body>>,
    headers: Memo<Vec<ItemKey>, Option<Header>>,
}

/// Answers, by the shard's id and the question.
struct Memo<Q, A>(Mutex<HashMap<(u64, Q), Vec<A>>>);

impl<Q, A> Default for Memo<Q, A> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Q: Hash + Eq, A: Clone> Memo<Q, A> {
    fn recall(&self, shard: &Shard, question: Q, read: impl FnOnce() -> Result<Vec<A>>) -> Result<Vec<A>> {
        let (mut known, key) = (self.0.lock(), (shard.id(), question));
        match known.get(&key) {
            Some(answer) => Ok(answer.clone()),
            None => read().inspect(|answer| drop(known.insert(key, answer.clone()))),
        }
    }
}

impl MemoizedSnapshot {
    pub fn new(snapshot: Box<dyn Snapshot>) -> Self {
        Self { snapshot: Arc::new(Mutex::new(snapshot)), answers: Arc::default() }
    }
}

macro_rules! forward {
    ($($method:ident($($name:ident: $type:ty),*) -> $answer:ty;)*) => {
        $(fn $method(&self, $($name: $type),*) -> $answer {
            self.snapshot.lock().$method($($name),*)
        })*
    };
}

impl Snapshot for MemoizedSnapshot {
    fn events(&self, shard: &Shard, after: Sequence, limit: usize) -> Result<Vec<Event>> {
        self.answers.events.recall(shard, (after, limit), || self.snapshot.lock().events(shard, after, limit))
    }

    fn event_bodies(&self, shard: &Shard, events: &[Event]) -> Result<Vec<Option<Body>>> {
        let sequences = events.iter().map(|event| event.sequence).collect();
        self.answers.event_bodies.recall(shard, sequences, || self.snapshot.lock().event_bodies(shard, events))
    }

    fn feed(&self, shard: &Shard, numbers: Range<Revision>, limit: usize) -> Result<Vec<FeedEntry>> {
        self.answers.feed.recall(shard, (numbers.clone(), limit), || self.snapshot.lock().feed(shard, numbers, limit))
    }

    fn feed_bodies(&self, shard: &Shard, headers: &[Header]) -> Result<Vec<Option<Body>>> {
        let revisions = headers.iter().map(|header| header.body_revision).collect();
        self.answers.feed_bodies.recall(shard, revisions, || self.snapshot.lock().feed_bodies(shard, headers))
    }

    fn headers(&self, shard: &Shard, keys: &[ItemKey]) -> Result<Vec<Option<Header>>> {
        self.answers.headers.recall(shard, keys.to_vec(), || self.snapshot.lock().headers(shard, keys))
    }

    forward! {
        is_remote() -> bool;
        rank(key: &ItemKey) -> ItemKey;
        shard(name: &ShardName) -> Result<Option<Arc<Shard>>>;
        shards_of(container: &Name) -> Result<Vec<Arc<Shard>>>;
        first_shards(after: Option<&Name>, limit: usize) -> Result<Vec<Arc<Shard>>>;
        all_shards() -> Result<Vec<Arc<Shard>>>;
        scan(shard: &Shard, prefix: &[u8], after: Option<&ItemKey>, limit: usize) -> Result<Vec<Header>>;
        entries(shard: &Shard, ranges: &[Range<&[u8]>], way: Direction, limit: usize) -> Result<Vec<Vec<Entry>>>;
        bodies(shard: &Shard, headers: &[Header]) -> Result<Vec<Option<Body>>>;
        index(shard: &Shard, index: Index, from: Position, until: Timestamp, limit: usize) -> Result<Vec<Header>>;
        count(shard: &Shard, index: Index, from: Position, until: Timestamp) -> Result<u64>;
        events_at(shard: &Shard, sequences: &[Sequence]) -> Result<Vec<Event>>;
        leases(shard: &Shard, id: u64, from: Sequence, limit: usize) -> Result<Vec<Lease>>;
        leases_at(shard: &Shard, id: u64, sequences: &[Sequence]) -> Result<Vec<Lease>>;
        returning(shard: &Shard, id: u64, from: Position, until: Timestamp, limit: usize) -> Result<Vec<Lease>>;
    }
}
