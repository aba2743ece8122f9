//! Locking shards' rows.
//!
//! A transaction queues for its first shard, holding nothing. It then either takes others that are free,
//! without waiting, or, for an admin's change or a restore, queues for more in the order of their names. So no two
//! transactions can wait for each other.
//!
//! A lock is a statement of its own, and the read follows in the same round trip. A statement that did both
//! would see the subscriptions as they were before the last holder's commit.

use std::time::Instant;

use tokio_postgres::error::SqlState;

use super::{
    connection::{Failure, statement},
    key,
    rows::{self, ShardRow},
    session::{Locked, Session, select_shards},
};
use crate::{
    model::{Result, ShardName},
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

impl Session {
    pub fn queue_for(&mut self, name: &ShardName, creating: bool) -> Result<Lock> {
        if let Some(locked) = self.find_locked(name) {
            return Ok(locked.stored.clone().map_or(Lock::Absent, Lock::Held));
        }
        let outcome = self.wait_for(name, creating);
        self.forget_unlocked();
        outcome
    }

    /// Another node may change the items of a shard that this session does not hold.
    fn forget_unlocked(&self) {
        self.ahead.borrow_mut().forget(|name| self.find_locked(name).is_none());
    }

    fn wait_for(&mut self, name: &ShardName, creating: bool) -> Result<Lock> {
        if self.has_given_up {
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
        self.locked.push(Locked { name: name.clone(), key, stored });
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
        let statements = statements.into_iter().skip(usize::from(!creating)).collect();
        match &self.ahead.borrow_mut().send_with(&self.connection, statements)?[..] {
            [.., locked, found] if !locked.is_empty() => Ok(self.shard_rows(found, asked)?.pop()),
            _ => Ok(None),
        }
    }

    /// One round trip, whatever the number of shards. One that is damaged is left to be queued for, and to fail alone.
    pub fn take_free(&mut self, names: &[ShardName]) -> Result<Vec<bool>, Failure> {
        let unlocked: Vec<_> = names.iter().filter(|name| self.find_locked(name).is_none()).map(key::of).collect();
        let statements =
            vec![statement!(LOCK_FREE, &unlocked), statement!(select_shards!("shard = ANY($1)"), &unlocked)];
        let asked = Instant::now();
        let answers = self.ahead.get_mut().send_with(&self.connection, statements)?;
        let taken: Vec<String> = answers[0].iter().map(rows::first).collect::<Result<_, _>>()?;
        for row in self.shard_rows(&answers[1], asked)?.into_iter().filter(|row| taken.contains(&row.key)) {
            let key = row.key.clone();
            if let Ok(Some(shard)) = row.decode() {
                self.inner.contention.forget(shard.name());
                let name = shard.name().clone();
                self.locked.push(Locked { name, key, stored: Some(shard) });
            }
        }
        self.forget_unlocked();
        Ok(names.iter().map(|name| self.find_locked(name).is_some()).collect())
    }
}
