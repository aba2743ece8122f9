//! Locking shards' rows.
//!
//! A transaction queues for its first shard, holding nothing. It then either takes others that are free,
//! without waiting, or, for an admin's change, queues for the rest of one container's in order. So no two
//! transactions can wait for each other.
//!
//! A lock is a statement of its own, and the read follows in the same round trip. A statement that did both
//! would see the subscriptions as they were before the last holder's commit.

use std::{collections::HashMap, time::Instant};

use tokio_postgres::error::SqlState;

use super::{
    connection::{Failure, STATEMENT_TIMEOUT, statement},
    key,
    rows::{self, ShardRow},
    session::{Locked, Session, select_shards},
};
use crate::{
    model::{ItemKey, Result, ShardName},
    storage::Lock,
};

/// After the first lock a wait may be longer: it is for a table, perhaps behind a vacuum, or an admin's
/// change must keep its place in a queue. It outlasts a frozen node, and still has a limit, since the server
/// would otherwise go on waiting, and holding the earlier shards, after the node had given up.
macro_rules! later_lock_timeout {
    () => {
        "'5s'"
    };
}

const LOCK: &str = concat!(
    "SELECT set_config('lock_timeout', ",
    later_lock_timeout!(),
    ", true) FROM (SELECT FROM lapsedb.shards WHERE shard = $1 FOR UPDATE) AS locked"
);

const LOCK_FREE: &str = "SELECT shard FROM lapsedb.shards WHERE shard = ANY($1) FOR UPDATE SKIP LOCKED";

/// What [`rows::header`] reads, and then the shard.
const HEADERS: &str = "
    SELECT found.* FROM unnest($1::text[], $2::bytea[]) AS wanted (owner, item), LATERAL (
        SELECT coalesce(long_key, key), revision, write_ms, ttl, bytes, header, shard
        FROM lapsedb.items WHERE shard = wanted.owner AND key = wanted.item LIMIT 1
    ) AS found";

impl Session {
    pub fn queue_for(&mut self, name: &ShardName, creating: bool) -> Result<Lock> {
        if let Some(locked) = self.find_locked(name) {
            return Ok(locked.stored.clone().map_or(Lock::Absent, Lock::Held));
        } else if self.has_given_up {
            return Ok(Lock::Busy);
        }
        let key = key::of(name);
        self.inner.lost_workers.check(&key)?;
        let lock = || match self.lock_row(&key, creating) {
            Ok(Some(row)) => Ok(row.decode()?.map_or(Lock::Absent, Lock::Held)),
            // It was deleted between the two statements, so there is no row to hold.
            Ok(None) if creating => Ok(Lock::Busy),
            Ok(None) => Ok(Lock::Absent),
            Err(failure) if failure.is(&SqlState::LOCK_NOT_AVAILABLE) => Ok(Lock::Busy),
            Err(failure) => Err(failure.into()),
        };
        let outcome = self.inner.contention.attempt(name, !self.locked.is_empty(), lock)?;
        let stored = match &outcome {
            Lock::Held(shard) => Some(shard.clone()),
            Lock::Absent if creating => None,
            Lock::Absent => return Ok(outcome),
            Lock::Busy => {
                self.has_given_up = true;
                return Ok(outcome);
            }
        };
        if self.locked.is_empty() && self.connection.is_citus() {
            // The lock's own statement has set it on one worker only.
            self.connection.defer(concat!("SET LOCAL lock_timeout = ", later_lock_timeout!()));
        }
        self.locked.push(Locked { name: name.clone(), key, stored, headers: HashMap::new() });
        self.queued_count += 1;
        Ok(outcome)
    }

    fn lock_row(&self, key: &str, creating: bool) -> Result<Option<ShardRow>, Failure> {
        let create = statement!("INSERT INTO lapsedb.shards (shard) VALUES ($1) ON CONFLICT DO NOTHING", key);
        let statements = [create, statement!(LOCK, key), statement!(select_shards!(only "shard = $1"), key)];
        if creating {
            // The insert must not run outside the transaction, should its `BEGIN` fail.
            self.connection.flush()?;
        }
        let asked = Instant::now();
        match &self.connection.pipeline(STATEMENT_TIMEOUT, &statements[usize::from(!creating)..])?[..] {
            [.., locked, found] if !locked.is_empty() => Ok(self.shard_rows(found, asked)?.pop()),
            _ => Ok(None),
        }
    }

    /// One round trip, whatever the number of shards. One that is damaged is left to be queued for, and to fail alone.
    pub fn take_free(&mut self, wanted: &[(ShardName, Vec<ItemKey>)]) -> Result<Vec<bool>, Failure> {
        let (mut keys, mut unlocked, mut owners, mut items) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (name, wanted) in wanted {
            let held = self.find_locked(name);
            let key = held.map_or_else(|| key::of(name), |locked| locked.key.clone());
            unlocked.extend(held.is_none().then(|| key.clone()));
            owners.extend(wanted.iter().map(|_| key.clone()));
            items.extend(wanted.iter().map(rows::indexed_key));
            keys.push(key);
        }
        let statements = [
            statement!(LOCK_FREE, &unlocked),
            statement!(select_shards!("shard = ANY($1)"), &unlocked),
            statement!(HEADERS, owners, items),
        ];
        let asked = Instant::now();
        let answers = self.connection.pipeline(STATEMENT_TIMEOUT, &statements)?;
        let taken: Vec<String> = answers[0].iter().map(rows::first).collect::<Result<_, _>>()?;
        for row in self.shard_rows(&answers[1], asked)?.into_iter().filter(|row| taken.contains(&row.key)) {
            let key = row.key.clone();
            if let Ok(Some(shard)) = row.decode() {
                self.inner.contention.forget(shard.name());
                let name = shard.name().clone();
                self.locked.push(Locked { name, key, stored: Some(shard), headers: HashMap::new() });
            }
        }

        let mut held = Vec::new();
        for ((_, items), key) in wanted.iter().zip(&keys) {
            let locked = self.locked.iter_mut().find(|locked| locked.key == *key);
            held.push(
                locked.map(|locked| locked.headers.extend(items.iter().map(|item| (item.clone(), None)))).is_some(),
            );
        }
        for row in &answers[2] {
            let (header, owner) = (rows::header(row)?, row.try_get::<_, &str>(6)?);
            if let Some(locked) = self.locked.iter_mut().find(|locked| locked.key == owner) {
                locked.headers.insert(header.key.clone(), Some(header));
            }
        }
        Ok(held)
    }
}
