//! Lets the watches that one commit has woken read together, as group commit lets writes sync together.
//!
//! A group takes one snapshot, and reads from storage once what many of its members want. It is closed before it takes
//! that snapshot, so each member sees all that it would have seen alone. Those that come meanwhile form the next group.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    memo::MemoizedSnapshot,
    pool::Pool,
    view::{Reader, Scope, View},
};
use crate::{
    model::{Cursor, Name, Result},
    quota::Holder,
};

/// A group that has worked for this long is split in two, which other threads may take. So members that each need reads
/// of their own, or have slow filters, do not all wait in one line.
const LONGEST_WORK: Duration = Duration::from_millis(3);

/// The container, and the position of watches that are behind. Those at another have nothing to share with them.
type Key = (Name, Option<Cursor>);
type Read = Box<dyn FnOnce(Result<View>) + Send>;

#[derive(Clone)]
pub struct ReadGroups {
    pool: Pool,
    reader: Reader,
    /// A key is here while one of its groups is queued or at work. It has the next group.
    open: Arc<Mutex<HashMap<Key, Group>>>,
}

/// It takes members until a thread begins its work.
#[derive(Default)]
struct Group {
    members: Vec<Read>,
    /// While it waits for the group before it. Dropping this ends the wait's timer.
    waiting: Option<oneshot::Sender<()>>,
}

/// Starts the next group when it is dropped, even by a read that panics.
struct Successor(ReadGroups, Key);

impl ReadGroups {
    pub fn new(pool: Pool, reader: Reader) -> Self {
        Self { pool, reader, open: Arc::default() }
    }

    /// Runs a read of bounded size on a view of all of a container's shards.
    pub async fn run<T: Send + 'static>(
        &self,
        key: Key,
        read: impl FnOnce(View) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let read = Box::new(move |view: Result<View>| {
            if !reply.is_closed() {
                let _ = reply.send(view.and_then(read));
            }
        });
        let is_idle = {
            let mut open = self.open.lock();
            let is_idle = !open.contains_key(&key);
            let group = open.entry(key.clone()).or_default();
            if group.members.is_empty() && !is_idle {
                let (waiting, begun) = oneshot::channel();
                group.waiting = Some(waiting);
                tokio::spawn(self.clone().start_if_overdue(key.clone(), begun));
            }
            group.members.push(read);
            is_idle
        };
        self.pool.wait(answer, is_idle && self.start(key)).await
    }

    /// A group waits only so long for the one before it. This is a task of its own, since any member may leave.
    async fn start_if_overdue(self, key: Key, begun: oneshot::Receiver<()>) {
        if tokio::time::timeout(LONGEST_WORK, begun).await.is_err() && !self.start(key) {
            self.pool.start_thread(Duration::ZERO);
        }
    }

    /// Returns whether it has started a thread for the group.
    fn start(&self, key: Key) -> bool {
        let groups = self.clone();
        self.pool.submit(Holder::Container(key.0.clone()), move || {
            let reads = groups.open.lock().get_mut(&key).map(std::mem::take).unwrap_or_default().members;
            let Successor(groups, (name, _)) = &Successor(groups, key);
            if !reads.is_empty() {
                groups.work(name, reads);
            }
        })
    }

    fn work(&self, name: &Name, mut reads: Vec<Read>) {
        let view = self.reader.view(name, &Scope::All);
        if reads.len() == 1 {
            return reads.remove(0)(view);
        }
        let View { snapshot, parts, can_commit } = match view {
            Ok(view) => view,
            Err(error) => return reads.into_iter().for_each(|read| read(Err(error.clone()))),
        };
        let (snapshot, mut reads, mut start) = (MemoizedSnapshot::new(snapshot), reads.into_iter(), None);
        for read in reads.by_ref() {
            read(Ok(View { snapshot: Box::new(snapshot.clone()), parts: parts.clone(), can_commit }));
            // The first member's time does not count, since the halves would each spend it again.
            if start.get_or_insert_with(Instant::now).elapsed() > LONGEST_WORK {
                break;
            }
        }
        let mut rest = Vec::from_iter(reads);
        let (is_split, second) = (rest.len() > 1, rest.split_off(rest.len() / 2));
        for half in [rest, second].into_iter().filter(|half| !half.is_empty()) {
            let (groups, name) = (self.clone(), name.clone());
            self.pool.submit(Holder::Container(name.clone()), move || groups.work(&name, half));
        }
        if is_split {
            self.pool.start_thread(Duration::ZERO);
        }
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        let Self(groups, key) = self;
        let mut open = groups.open.lock();
        match open.get_mut(key) {
            Some(next) if !next.members.is_empty() => {
                next.waiting = None;
                drop(open);
                groups.start(key.clone());
            }
            _ => drop(open.remove(key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{pin::pin, sync::mpsc};

    use futures_util::{FutureExt, future::join_all};

    use super::*;
    use crate::{
        ManualClock,
        model::{Action, Document, NewContainer, Schema},
        storage::{Traits, embedded::Embedded},
        store::{Admin, Store},
    };

    async fn open() -> (Store, ReadGroups, Name) {
        let store =
            Store::start(Box::new(Embedded::in_memory().unwrap()), ManualClock::default().into(), false).unwrap();
        let (name, actor) = (Name::new("container", "c").unwrap(), store.actor());
        store.administer(&name, Admin::Create(NewContainer::default()), None, None).await.unwrap();
        let reader = Reader { storage: actor.storage.clone(), time: actor.time.clone(), locals: actor.locals.clone() };
        let groups =
            ReadGroups::new(Pool::new(Traits { blocks: true, shared: true, ..actor.storage.traits() }), reader);
        (store, groups, name)
    }

    #[tokio::test]
    async fn reads_that_come_during_a_slow_group_form_the_next_and_see_what_was_written_meanwhile() {
        let (store, groups, name) = open().await;
        let ((begin, begun), (end, ended)) = (oneshot::channel(), mpsc::channel());
        let mut first = pin!(groups.run((name.clone(), None), move |view| {
            begin.send(()).unwrap();
            Ok(ended.recv().map(|()| view.item_count()))
        }));
        assert!(first.as_mut().now_or_never().is_none());
        begun.await.unwrap();

        let schema: Arc<Schema> = store.known_schema(&name).await.unwrap();
        let create = Action::Create(Document::parse_leniently(r#"{"id":"a"}"#, &schema).unwrap());
        assert_eq!(store.write_all(&name, &schema, vec![create.into()]).unwrap().outcomes().await.flatten().count(), 1);
        let count = |key| groups.run(key, |view| Ok(view.item_count()));
        // The first of the next group leaves, and the rest must not then wait for the slow one.
        assert!(count((name.clone(), None)).now_or_never().is_none());
        let mut later = pin!(join_all(vec![(name.clone(), None); 20].into_iter().map(count)));
        assert!(later.as_mut().now_or_never().is_none());
        // A watch that is behind is in another line.
        assert_eq!(count((name.clone(), Some(Cursor::new([])))).await.unwrap(), 1);
        assert_eq!(groups.open.lock()[&(name, None)].members.len(), 21);

        assert_eq!(Vec::from_iter(later.await.into_iter().flatten()), [1; 20]);
        end.send(()).unwrap();
        assert_eq!(first.await.unwrap(), Ok(0));
        store.abandon();
    }

    #[tokio::test]
    async fn a_read_that_panics_does_not_stop_later_groups() {
        let (store, groups, name) = open().await;
        assert!(groups.run::<()>((name.clone(), None), |_| panic!("a fault in one read")).await.is_err());
        assert_eq!(groups.run((name, None), |view| Ok(view.item_count())).await.unwrap(), 0);
        store.abandon();
    }
}
