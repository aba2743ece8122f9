//! A snapshot that several watches or filters read in turn. It remembers what it gave one, since the next mostly asks the same.

use std::{collections::HashMap, hash::Hash, ops::Range, sync::Arc};

use parking_lot::Mutex;

use crate::{
    model::{
        Body, Event, FeedEntry, Header, Index, ItemKey, Lease, Name, Position, Result, Revision, Sequence, Shard,
        ShardName, Timestamp,
    },
    storage::{Direction, Entry, EntryRange, Snapshot},
};

/// It remembers no more answers of one kind once they take this much.
const MEMO_BYTES: usize = 2 << 20;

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

/// The answers of one kind, and about how many bytes they take.
struct Memo<Q, A>(Mutex<(Known<Q, A>, usize)>);
/// By the shard's id and the question.
type Known<Q, A> = HashMap<(u64, Q), Vec<A>>;

impl<Q, A> Default for Memo<Q, A> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Q: Hash + Eq, A: Clone> Memo<Q, A> {
    fn recall(
        &self,
        shard: &Shard,
        question: Q,
        weigh: fn(&A) -> usize,
        read: impl FnOnce() -> Result<Vec<A>>,
    ) -> Result<Vec<A>> {
        let ((known, bytes), key) = (&mut *self.0.lock(), (shard.id(), question));
        if let Some(answer) = known.get(&key) {
            return Ok(answer.clone());
        }
        let answer = read()?;
        if *bytes < MEMO_BYTES {
            *bytes += answer.iter().map(|each| size_of::<A>() + weigh(each)).sum::<usize>();
            known.insert(key, answer.clone());
        }
        Ok(answer)
    }
}

fn key_bytes(header: &Header) -> usize {
    header.key.as_bytes().len()
}

fn body_bytes(body: &Option<Body>) -> usize {
    body.as_ref().map_or(0, |body| body.0.len())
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
        self.answers.events.recall(
            shard,
            (after, limit),
            |event| key_bytes(&event.item),
            || self.snapshot.lock().events(shard, after, limit),
        )
    }

    fn event_bodies(&self, shard: &Shard, events: &[Event]) -> Result<Vec<Option<Body>>> {
        let sequences = events.iter().map(|event| event.sequence).collect();
        self.answers
            .event_bodies
            .recall(shard, sequences, body_bytes, || self.snapshot.lock().event_bodies(shard, events))
    }

    fn feed(&self, shard: &Shard, numbers: Range<Revision>, limit: usize) -> Result<Vec<FeedEntry>> {
        self.answers.feed.recall(
            shard,
            (numbers.clone(), limit),
            |entry| key_bytes(&entry.item),
            || self.snapshot.lock().feed(shard, numbers, limit),
        )
    }

    fn feed_bodies(&self, shard: &Shard, headers: &[Header]) -> Result<Vec<Option<Body>>> {
        let revisions = headers.iter().map(|header| header.body_revision).collect();
        self.answers
            .feed_bodies
            .recall(shard, revisions, body_bytes, || self.snapshot.lock().feed_bodies(shard, headers))
    }

    fn headers(&self, shard: &Shard, keys: &[ItemKey]) -> Result<Vec<Option<Header>>> {
        self.answers.headers.recall(
            shard,
            keys.to_vec(),
            |header| header.as_ref().map_or(0, key_bytes),
            || self.snapshot.lock().headers(shard, keys),
        )
    }

    forward! {
        is_remote() -> bool;
        rank(key: &ItemKey) -> ItemKey;
        shard(name: &ShardName) -> Result<Option<Arc<Shard>>>;
        shards_of(container: &Name) -> Result<Vec<Arc<Shard>>>;
        first_shards(after: Option<&Name>, limit: usize) -> Result<Vec<Arc<Shard>>>;
        all_shards() -> Result<Vec<Arc<Shard>>>;
        scan(shard: &Shard, prefix: &[u8], after: Option<&ItemKey>, limit: usize) -> Result<Vec<Header>>;
        entries(ranges: &[EntryRange], direction: Direction, limit: usize) -> Result<Vec<Vec<Entry>>>;
        bodies(shard: &Shard, headers: &[Header]) -> Result<Vec<Option<Body>>>;
        index(shard: &Shard, index: Index, from: Position, until: Timestamp, limit: usize) -> Result<Vec<Header>>;
        count(shard: &Shard, index: Index, from: Position, until: Timestamp) -> Result<u64>;
        events_at(shard: &Shard, sequences: &[Sequence]) -> Result<Vec<Event>>;
        leases(shard: &Shard, id: u64, from: Sequence, limit: usize) -> Result<Vec<Lease>>;
        leases_at(shard: &Shard, id: u64, sequences: &[Sequence]) -> Result<Vec<Lease>>;
        returning(shard: &Shard, id: u64, from: Position, until: Timestamp, limit: usize) -> Result<Vec<Lease>>;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::NewContainer;

    #[test]
    fn a_question_is_read_once_for_each_shard_until_the_memo_is_full() {
        let name = Name::new("container", "c").unwrap();
        let [one, other] =
            [0, 1].map(|id| Shard::new(name.shard(id), &NewContainer::default(), id.into(), Timestamp(0)));
        let (memo, mut read_count) = (Memo::default(), 0);
        let mut ask = |shard, question: char| {
            let read = || {
                read_count += 1;
                Ok(vec![read_count])
            };
            memo.recall(shard, question, |_| MEMO_BYTES / 3, read).unwrap()[0]
        };
        let asked = [(&one, 'a'), (&other, 'a'), (&one, 'a'), (&one, 'b'), (&one, 'c'), (&one, 'c'), (&one, 'b')];
        assert_eq!(asked.map(|(shard, question)| ask(shard, question)), [1, 2, 1, 3, 4, 5, 3]);
    }
}
