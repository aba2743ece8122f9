//! Reading without the actor.
//!
//! A snapshot and the time are enough to say that an item is live. They are not enough to say that
//! it has expired: a renewal or a TTL change may be on its way to disk, and after a crash the clock
//! may be earlier. Only the shard's time floor decides that. A reader that finds an item due, but not
//! by the floor, needs a *barrier*: the actor commits the present time, and the reader judges its
//! whole page by the snapshot that holds that commit.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::{
    local::{Local, Locals},
    time::Time,
};
use crate::{
    model::{
        Cursor, Error, Header, ItemKey, Name, PartitionKey, Reason, RequestUnits, Result, Settings, Shard, Timestamp,
    },
    storage::{Snapshot, Storage, Wanted},
};

/// All that reads need.
#[derive(Clone)]
pub struct Reader {
    pub storage: Arc<dyn Storage>,
    pub time: Arc<Time>,
    pub locals: Arc<Locals>,
}

/// Which of a container's shards a read needs.
#[derive(Clone)]
pub enum Scope {
    All,
    /// All, for a subscriber that may read in a [group](super::read_groups). It has its position, if that is behind.
    Shared(Option<Cursor>),
    One(u8),
    /// The one that holds this key, or the keys that start with it.
    Of(ItemKey),
    /// The one that holds this item, which is about to be read.
    Item(ItemKey),
}

/// Some shards of one container, in one snapshot.
pub struct View {
    pub snapshot: Box<dyn Snapshot>,
    /// At least one, in order.
    pub parts: SmallVec<[ShardView; 1]>,
    /// False once the disk has failed. A scan then leaves out what is due by the clock, since it
    /// could otherwise return nothing at all until the restart.
    pub can_commit: bool,
}

/// One shard at one instant.
#[derive(Clone)]
pub struct ShardView {
    pub shard: Arc<Shard>,
    pub local: Arc<Local>,
    pub now: Timestamp,
}

/// A piece of a scan, from one shard.
pub struct Chunk {
    /// Its index in [`View::parts`].
    pub part: usize,
    pub live: Vec<Header>,
    /// How many items were looked at, expired ones included.
    pub scanned: usize,
    /// The key after which the scan goes on, unless it has ended.
    pub resume_after: Option<ItemKey>,
}

impl Scope {
    pub fn of(partition: Option<&PartitionKey>) -> Self {
        partition.map_or(Self::All, |partition| Self::Of(ItemKey::from_bytes(&partition.prefix())))
    }
}

impl Reader {
    pub fn view(&self, name: &Name, scope: &Scope) -> Result<View> {
        self.view_in(self.storage.snapshot()?, name, scope)
    }

    /// A view whose reads never wait, and fail with `Error::slow_path` instead. `None` if storage has no such reads.
    pub fn cached_view(&self, name: &Name, scope: &Scope) -> Result<Option<View>> {
        self.storage.cached_snapshot().map(|snapshot| self.view_in(snapshot, name, scope)).transpose()
    }

    pub fn view_in(&self, snapshot: Box<dyn Snapshot>, name: &Name, scope: &Scope) -> Result<View> {
        let shards: SmallVec<[Arc<Shard>; 1]> = match scope {
            Scope::All | Scope::Shared(_) => snapshot.shards_of(name)?.into(),
            Scope::One(number) => snapshot.shard(&name.shard(*number))?.into_iter().collect(),
            Scope::Of(key) | Scope::Item(key) => {
                let shard = self.shard_of(&*snapshot, name, key, matches!(scope, Scope::Item(_)))?;
                shard.map_or_else(SmallVec::new, |shard| smallvec![shard])
            }
        };
        let floor =
            shards.iter().map(|shard| shard.state.floor).max().ok_or_else(|| Error::container_not_found(name))?;
        shards.iter().try_for_each(|shard| shard.settings.check_restored())?;
        if matches!(scope, Scope::All | Scope::Shared(_))
            && shards.len() != usize::from(shards[0].settings.schema.shard_count)
        {
            return Err(Error::new(Reason::ContainerNotFound, "the container is being created or deleted"));
        }
        let now = self.time.now_after(floor);
        let parts = shards.into_iter().map(|shard| ShardView { local: self.locals.get(&shard), shard, now }).collect();
        Ok(View { snapshot, parts, can_commit: true })
    }

    /// It first tries the shard that this node would expect, which is wrong if the container has been recreated.
    fn shard_of(
        &self,
        snapshot: &dyn Snapshot,
        name: &Name,
        key: &ItemKey,
        is_read: bool,
    ) -> Result<Option<Arc<Shard>>> {
        let number = |shard: &Shard| shard.settings.schema.shard_of(key.as_bytes());
        let expected = self.locals.find(&name.shard(0)).map_or(0, |first| first.schema.shard_of(key.as_bytes()));
        if is_read && snapshot.is_remote() {
            snapshot.read_ahead(vec![Wanted { shard: name.shard(expected), key: key.clone(), with_body: true }]);
        }
        match snapshot.shard(&name.shard(expected))? {
            Some(shard) if number(&shard) == expected => Ok(Some(shard)),
            _ => {
                let shards = snapshot.shards_of(name)?;
                shards.first().map(|first| self.locals.get(first));
                Ok(shards.into_iter().find(|shard| number(shard) == shard.name().number))
            }
        }
    }
}

impl View {
    pub fn first(&self) -> &ShardView {
        &self.parts[0]
    }

    /// Those of the first of its shards.
    pub fn settings(&self) -> &Arc<Settings> {
        &self.first().shard.settings
    }

    /// Refuses another container than the one on which a watch began.
    pub fn check_epoch(&self, epoch: u64) -> Result<()> {
        if self.first().shard.epoch() != epoch {
            let message = "the container was deleted during the watch, and another has its name now";
            return Err(Error::new(Reason::ContainerNotFound, message));
        }
        Ok(())
    }

    /// What the keys of a partition start with; nothing for the whole container.
    pub fn prefix(&self, partition: Option<&PartitionKey>) -> Result<Vec<u8>> {
        partition.map_or(Ok(Vec::new()), |partition| self.settings().schema.prefix(partition))
    }

    pub fn shards(&self) -> Vec<&Shard> {
        self.parts.iter().map(|part| &*part.shard).collect()
    }

    /// Expired ones included.
    pub fn item_count(&self) -> u64 {
        self.parts.iter().map(|part| part.shard.state.items.count).sum()
    }

    /// Which of its parts holds this key or prefix.
    pub fn part_of(&self, key: &[u8]) -> Option<usize> {
        let number = self.settings().schema.shard_of(key);
        self.parts.binary_search_by_key(&number, |part| part.shard.name().number).ok()
    }

    /// Those of some prefixes of keys under which a part may have items. An empty prefix is all of the container.
    pub fn prefixes_in<'a>(&self, part: usize, prefixes: &'a [Vec<u8>]) -> Vec<&'a Vec<u8>> {
        let has_items = self.parts[part].shard.state.items.count > 0;
        prefixes
            .iter()
            .filter(|prefix| has_items && (prefix.is_empty() || self.part_of(prefix) == Some(part)))
            .collect()
    }

    /// Has remote storage fetch some items in one round trip. Each comes with the index of its part.
    pub fn read_ahead<'a>(&self, items: impl Iterator<Item = (usize, &'a ItemKey)>, with_body: bool) {
        if self.snapshot.is_remote() {
            let wanted = items.map(|(part, key)| Wanted {
                shard: self.parts[part].shard.name().clone(),
                key: key.clone(),
                with_body,
            });
            self.snapshot.read_ahead(wanted.collect());
        }
    }

    /// The shards that can have keys with a prefix, and the others.
    pub fn split_by(&self, prefix: &[u8]) -> (&[ShardView], impl Iterator<Item = &ShardView>) {
        let only = (!prefix.is_empty()).then(|| self.part_of(prefix)).flatten();
        let range = only.map_or(0..self.parts.len(), |only| only..only + 1);
        (&self.parts[range.clone()], self.parts[..range.start].iter().chain(&self.parts[range.end..]))
    }

    /// The shards in which a scan could meet an item that needs a barrier.
    pub fn needing_barriers(&self) -> impl Iterator<Item = &ShardView> {
        self.parts.iter().filter(|ShardView { shard, now, .. }| {
            self.can_commit && shard.state.floor < *now && shard.first_deadline().is_some_and(|first| first <= *now)
        })
    }

    pub fn needs_barrier(&self) -> bool {
        self.needing_barriers().next().is_some()
    }

    /// Looks at up to `limit` items. A scan goes through the shards in order, so a key says which one it is in.
    pub fn scan(&self, prefix: &[u8], mut after: Option<&ItemKey>, limit: usize) -> Result<Chunk> {
        let first = after.map_or(0, |key| self.settings().schema.shard_of(key.as_bytes()));
        let mut index = self.parts.iter().position(|part| part.shard.name().number >= first).unwrap_or(0);
        let (part, mut found, is_last_shard) = loop {
            let (part, is_last_shard) = (&self.parts[index], index + 1 == self.parts.len());
            let (after, is_empty) = (after.take(), part.shard.state.items.count == 0);
            let found = if is_empty { Vec::new() } else { self.snapshot.scan(&part.shard, prefix, after, limit)? };
            if !found.is_empty() || is_last_shard {
                break (part, found, is_last_shard);
            }
            index += 1;
        };
        let (scanned, has_ended) = (found.len(), is_last_shard && found.len() < limit);
        let resume_after = found.last().filter(|_| !has_ended).map(|last| last.key.clone());
        found.retain(|header| part.is_live(header));
        Ok(Chunk { part: index, live: found, scanned, resume_after })
    }
}

impl ShardView {
    pub fn is_live(&self, header: &Header) -> bool {
        !self.shard.settings.is_expired(header, self.now)
    }

    pub fn needs_barrier_for(&self, header: &Header) -> bool {
        !self.is_live(header) && !self.shard.settings.is_expired(header, self.shard.state.floor)
    }

    pub fn spend(&self, cost: RequestUnits) -> Result<()> {
        self.local.spend(&self.shard, self.now, cost)
    }
}
