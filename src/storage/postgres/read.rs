//! The PostgreSQL backend's reads.

use std::{
    ops::Range,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tokio_postgres::Row;

use super::{
    citus,
    connection::{LONG_STATEMENT_TIMEOUT, STATEMENT_TIMEOUT, Statement, statement},
    failure::{Failure, unavailable},
    key,
    read_ahead::ReadAhead,
    rows,
    session::{Session, select_shards},
};
use crate::{
    model::{
        Body, Event, FeedEntry, Header, Index, ItemKey, Lease, Name, Position, Result, Revision, Sequence, Shard,
        ShardName, Timestamp,
    },
    storage::{
        Direction, Entry, EntryRange, Snapshot, Wanted,
        records::{FeedEntryRecord, decode},
    },
};

/// How long a read waits for an admin's change to show on all of Citus's workers, and how often it looks.
const LONGEST_PARTIAL_COMMIT: Duration = Duration::from_secs(2);
const PARTIAL_COMMIT_PAUSE: Duration = Duration::from_millis(5);

/// Shards in order of their names, each with its `change_id`.
type Found = Vec<(Arc<Shard>, Option<i64>)>;

macro_rules! select_headers {
    ($rest:literal) => {
        concat!(
            "SELECT coalesce(long_key, key), revision, write_ms, ttl, bytes, header
             FROM lapsedb.items WHERE shard = $1 AND ",
            $rest
        )
    };
}

macro_rules! select_events {
    ($rest:literal) => {
        concat!(
            "SELECT key, revision, write_ms, ttl, bytes, header, sequence, deadline_ms, record_ms, body IS NOT NULL
             FROM lapsedb.events WHERE shard = $1 AND ",
            $rest
        )
    };
}

macro_rules! select_leases {
    ($rest:literal) => {
        concat!(
            "SELECT sequence, attempt, return_ms, reason FROM lapsedb.leases WHERE shard = $1 AND subscription = $2 AND ",
            $rest
        )
    };
}

/// Puts the condition for a stretch of an expiry index between two texts. The order rules out every other index.
macro_rules! in_index {
    ($index:expr, $before:expr, $after:literal) => {
        match $index {
            Index::Inherited | Index::Own => concat!(
                $before,
                "expiry_index = $2 AND (expiry_ms, revision) >= ($3, $4) AND expiry_ms <= $5 ORDER BY expiry_ms, revision",
                $after
            ),
            Index::Absolute => concat!(
                $before,
                "$2::smallint = 2 AND (expire_at_ms, revision) >= ($3, $4) AND expire_at_ms <= $5 ORDER BY expire_at_ms, revision",
                $after
            ),
        }
    };
}

/// Runs a statement once for each element of an array, which it knows as `wanted`.
macro_rules! for_each {
    ($array:literal, $probe:expr) => {
        concat!("SELECT found.* FROM unnest(", $array, ") AS wanted, LATERAL (", $probe, " LIMIT 1) AS found")
    };
}

fn bound(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

fn without_change_ids(found: Found) -> Vec<Arc<Shard>> {
    found.into_iter().map(|(shard, _)| shard).collect()
}

/// An answer for each question: the one that is `known`, or else from one `read` of all the others.
fn read_unknown<Q, A>(
    questions: &[Q],
    known: impl Fn(&Q) -> Option<A>,
    read: impl FnOnce(Vec<&Q>) -> Result<Vec<A>>,
) -> Result<Vec<A>> {
    let answers: Vec<_> = questions.iter().map(known).collect();
    let unknown: Vec<_> =
        questions.iter().zip(&answers).filter(|(_, known)| known.is_none()).map(|(each, _)| each).collect();
    let mut rest = if unknown.is_empty() { Vec::new() } else { read(unknown)? }.into_iter();
    Ok(answers.into_iter().filter_map(|known| known.or_else(|| rest.next())).collect())
}

impl Session {
    fn shards(&self, statement: Statement) -> Result<Found> {
        let (asked, mut found) = (Instant::now(), Found::new());
        let answer = self.ahead.borrow_mut().send_with(&self.connection, vec![statement])?.concat();
        for row in self.shard_rows(&answer, asked)? {
            let change_id = row.change_id;
            found.extend(row.decode()?.map(|shard| (shard, change_id)));
        }
        found.sort_by(|(one, _), (other, _)| one.name().cmp(other.name()));
        Ok(found)
    }

    /// Repeats `read` on a new snapshot until no container shows only part of an admin's change.
    fn whole_containers(&self, read: impl Fn() -> Result<Found>) -> Result<Vec<Arc<Shard>>> {
        let start = Instant::now();
        *self.ahead.borrow_mut() = ReadAhead::default();
        loop {
            let mut found = read()?;
            if self.is_aligned && self.connection.is_citus() && found.len() > 1 {
                citus::align_snapshots(&self.connection, self.inner.database.connection()?)?;
                found = read()?;
            }
            let mut containers = found.chunk_by(|(one, _), (other, _)| one.name().container == other.name().container);
            if !self.connection.is_citus() || containers.all(citus::is_whole) {
                return Ok(without_change_ids(found));
            } else if start.elapsed() > LONGEST_PARTIAL_COMMIT {
                return Err(unavailable("a change to a container has been committed on only some of the workers"));
            }
            self.connection.renew_snapshot()?;
            thread::sleep(PARTIAL_COMMIT_PAUSE);
        }
    }
}

impl Snapshot for Session {
    fn is_remote(&self) -> bool {
        true
    }

    fn read_ahead(&self, wanted: Vec<Wanted>) {
        self.ahead.borrow_mut().want(wanted);
    }

    fn shard(&self, name: &ShardName) -> Result<Option<Arc<Shard>>> {
        let key = key::of(name);
        self.inner.lost_workers.check(&key)?;
        Ok(self.shards(statement!(select_shards!(only "shard = $1"), key))?.pop().map(|(shard, _)| shard))
    }

    fn shards_of(&self, container: &Name) -> Result<Vec<Arc<Shard>>> {
        if !self.connection.is_citus() {
            let sql = concat!(
                select_shards!("shard = $1 UNION ALL "),
                select_shards!("shard > $1 || '#' AND shard < $1 || '$'")
            );
            return self.shards(statement!(sql, &**container)).map(without_change_ids);
        }
        // By their keys, since Citus would ask every worker for a range.
        self.whole_containers(|| {
            self.inner.lost_workers.check(container)?;
            let mut found = self.shards(statement!(select_shards!(only "shard = $1"), &**container))?;
            let count = found.first().map_or(0, |(first, _)| first.settings.schema.shard_count);
            let others: Vec<String> = (1..count).map(|number| key::of(&container.shard(number))).collect();
            others.iter().try_for_each(|key| self.inner.lost_workers.check(key))?;
            if !others.is_empty() {
                found.extend(self.shards(statement!(select_shards!(only "shard = ANY($1)"), others))?);
            }
            Ok(found)
        })
    }

    fn first_shards(&self, after: Option<&Name>, limit: usize) -> Result<Vec<Arc<Shard>>> {
        self.inner.lost_workers.outage().map_or(Ok(()), Err)?;
        let sql = select_shards!("shard > $1 AND strpos(shard, '#') = 0 ORDER BY shard LIMIT $2");
        self.shards(statement!(sql, after.map_or("", |name| name), bound(limit))).map(without_change_ids)
    }

    fn all_shards(&self) -> Result<Vec<Arc<Shard>>> {
        self.inner.lost_workers.outage().map_or(Ok(()), Err)?;
        self.whole_containers(|| self.shards(Statement { sql: select_shards!("true"), parameters: Vec::new() }))
    }

    fn headers(&self, shard: &Shard, keys: &[ItemKey]) -> Result<Vec<Option<Header>>> {
        let ahead = &mut *self.ahead.borrow_mut();
        ahead.send_with(&self.connection, Vec::new())?;
        read_unknown(
            keys,
            |key| ahead.header(shard.name(), key),
            |keys| {
                let indexed: Vec<_> = keys.iter().copied().map(rows::indexed_key).collect();
                let sql = for_each!("$2::bytea[]", select_headers!("key = wanted"));
                let found = self.connection.query(sql, &[&self.key(shard), &indexed], rows::header)?;
                Ok(rows::arrange(found.into_iter().map(|header| (header.key.clone(), header)), keys).collect())
            },
        )
    }

    fn scan(&self, shard: &Shard, prefix: &[u8], after: Option<&ItemKey>, limit: usize) -> Result<Vec<Header>> {
        let prefix = rows::indexed_prefix(prefix);
        // What follows a prefix is a tag or UTF-8, so it never starts with 255.
        let end = [&prefix[..], &[u8::MAX]].concat();
        let start = prefix.max(after.map(|after| [rows::indexed_key(after), vec![0]].concat()).unwrap_or_default());
        let sql = select_headers!("key >= $2 AND key < $3 ORDER BY key LIMIT $4");
        Ok(self.connection.query(sql, &[&self.key(shard), &start, &end, &bound(limit)], rows::header)?)
    }

    fn rank(&self, key: &ItemKey) -> ItemKey {
        ItemKey::from_bytes(&rows::indexed_key(key))
    }

    fn entries(&self, ranges: &[EntryRange], direction: Direction, limit: usize) -> Result<Vec<Vec<Entry>>> {
        // The clause on the shard is for Citus, and its collation keeps the planner from using the primary key.
        macro_rules! select {
            ($order:literal) => {
                concat!(
                    r#"SELECT entry, key, long_key, place
                    FROM unnest($3::bytea[], $4::bytea[]) WITH ORDINALITY AS wanted (low, high, place), LATERAL (
                        SELECT entry, key, long_key FROM lapsedb.entries
                        WHERE shard = $1 COLLATE "POSIX" AND shard_id = $2 AND entry >= low AND entry < high ORDER BY entry "#,
                    $order,
                    " LIMIT $5) AS found ORDER BY entry ",
                    $order
                )
            };
        }
        if ranges.is_empty() {
            return Ok(Vec::new());
        }
        let sql = if direction == Direction::Forwards { select!("ASC") } else { select!("DESC") };
        let groups = || ranges.chunk_by(|(one, _), (next, _)| one.name() == next.name());
        let statements = groups().map(|group| {
            let (starts, ends): (Vec<_>, Vec<_>) = group.iter().map(|(_, range)| (range.start, range.end)).unzip();
            statement!(sql, self.key(group[0].0), group[0].0.id().cast_signed(), starts, ends, bound(limit))
        });
        let (mut all, mut first) = (vec![Vec::new(); ranges.len()], 0);
        for (group, answer) in groups().zip(self.connection.pipeline(STATEMENT_TIMEOUT, &Vec::from_iter(statements))?) {
            let placed = |row: &Row| Ok::<_, Failure>((rows::unsigned(row, 3)? as usize, rows::entry(row)?));
            for row in &answer {
                let (place, entry) = placed(row)?;
                all[first + place - 1].push(entry);
            }
            first += group.len();
        }
        Ok(all)
    }

    fn bodies(&self, shard: &Shard, headers: &[Header]) -> Result<Vec<Option<Body>>> {
        let known = |header: &Header| self.ahead.borrow().body(shard.name(), header).map(Some);
        let bodies = read_unknown(headers, known, |headers| {
            let keys: Vec<_> = headers.iter().map(|header| rows::indexed_key(&header.key)).collect();
            let sql =
                for_each!("$2::bytea[]", "SELECT revision, body FROM lapsedb.items WHERE shard = $1 AND key = wanted");
            let found = self.connection.query(sql, &[&self.key(shard), &keys], rows::numbered_body)?;
            Ok(rows::arrange(found, headers.iter().map(|header| &header.revision)).collect())
        })?;
        Ok(bodies.into_iter().zip(headers).map(|(body, header)| body?.of_length(header.bytes)).collect())
    }

    fn index(
        &self,
        shard: &Shard,
        index: Index,
        from: Position,
        until: Timestamp,
        limit: usize,
    ) -> Result<Vec<Header>> {
        let sql = in_index!(index, select_headers!(""), " LIMIT $6");
        let (name, index, number) = (self.key(shard), index as i16, bound(from.number));
        Ok(self.connection.query(
            sql,
            &[&name, &index, &from.time.0, &number, &until.0, &bound(limit)],
            rows::header,
        )?)
    }

    fn count(&self, shard: &Shard, index: Index, from: Position, until: Timestamp) -> Result<u64> {
        let sql =
            in_index!(index, "SELECT count(*) FROM (SELECT FROM lapsedb.items WHERE shard = $1 AND ", ") AS stretch");
        let (name, index, number) = (self.key(shard), index as i16, bound(from.number));
        let counts = self.connection.query_within(
            LONG_STATEMENT_TIMEOUT,
            sql,
            &[&name, &index, &from.time.0, &number, &until.0],
            |row| rows::unsigned(row, 0),
        )?;
        Ok(counts.into_iter().sum())
    }

    fn events(&self, shard: &Shard, after: Sequence, limit: usize) -> Result<Vec<Event>> {
        let sql = select_events!("sequence > $2 ORDER BY sequence LIMIT $3");
        Ok(self.connection.query(sql, &[&self.key(shard), &bound(after), &bound(limit)], rows::event)?)
    }

    fn events_at(&self, shard: &Shard, sequences: &[Sequence]) -> Result<Vec<Event>> {
        let wanted = rows::signed(sequences.iter().copied());
        let sql = for_each!("$2::bigint[]", select_events!("sequence = wanted"));
        let found = self.connection.query(sql, &[&self.key(shard), &wanted], rows::event)?;
        Ok(rows::arrange(found.into_iter().map(|event| (event.sequence, event)), sequences).flatten().collect())
    }

    fn event_bodies(&self, shard: &Shard, events: &[Event]) -> Result<Vec<Option<Body>>> {
        let sql = for_each!(
            "$2::bigint[]",
            "SELECT sequence, body FROM lapsedb.events WHERE shard = $1 AND sequence = wanted"
        );
        let wanted = rows::signed(events.iter().map(|event| event.sequence));
        let found = self.connection.query(sql, &[&self.key(shard), &wanted], rows::numbered_body)?;
        let bodies = rows::arrange(found, events.iter().map(|event| &event.sequence));
        Ok(bodies.zip(events).map(|(body, event)| body?.of_length(event.body_bytes())).collect())
    }

    fn feed(&self, shard: &Shard, numbers: Range<Revision>, limit: usize) -> Result<Vec<FeedEntry>> {
        let sql = "SELECT record FROM lapsedb.changes WHERE shard = $1 AND number >= $2 AND number < $3 ORDER BY number LIMIT $4";
        let (name, start, end) = (self.key(shard), bound(numbers.start), bound(numbers.end));
        let records = self.connection.query(sql, &[&name, &start, &end, &bound(limit)], rows::first::<Vec<u8>>)?;
        records.iter().map(|record| decode::<FeedEntryRecord>(record)?.try_into()).collect()
    }

    /// A body that has no row of its own is still its item's.
    fn feed_bodies(&self, shard: &Shard, headers: &[Header]) -> Result<Vec<Option<Body>>> {
        let sql = "
            SELECT wanted_revision, CASE
                WHEN kept.revision IS NULL THEN (SELECT body FROM lapsedb.items WHERE shard = $1 AND key = wanted_key)
                ELSE coalesce(kept.body, (SELECT body FROM lapsedb.events WHERE shard = $1 AND sequence = kept.event))
            END
            FROM unnest($2::bytea[], $3::bigint[]) AS wanted (wanted_key, wanted_revision) LEFT JOIN LATERAL (
                SELECT * FROM lapsedb.bodies WHERE shard = $1 AND revision = wanted_revision LIMIT 1
            ) AS kept ON true";
        let keys: Vec<_> = headers.iter().map(|header| rows::indexed_key(&header.key)).collect();
        let revisions = rows::signed(headers.iter().map(|header| header.body_revision));
        let found = self.connection.query(sql, &[&self.key(shard), &keys, &revisions], rows::numbered_body)?;
        let bodies = rows::arrange(found, headers.iter().map(|header| &header.body_revision));
        Ok(bodies.zip(headers).map(|(body, header)| body?.of_length(header.bytes)).collect())
    }

    fn leases(&self, shard: &Shard, subscription: u64, from: Sequence, limit: usize) -> Result<Vec<Lease>> {
        let sql = select_leases!("sequence >= $3 ORDER BY sequence LIMIT $4");
        let (name, subscription) = (self.key(shard), subscription.cast_signed());
        Ok(self.connection.query(sql, &[&name, &subscription, &bound(from), &bound(limit)], rows::lease)?)
    }

    fn first_leases(&self, shard: &Shard, wanted: &[(u64, Sequence)]) -> Result<Vec<Option<Sequence>>> {
        let sql = "
            SELECT found.* FROM unnest($2::bigint[], $3::bigint[]) AS wanted (id, low), LATERAL (
                SELECT subscription, sequence FROM lapsedb.leases
                WHERE shard = $1 AND subscription = id AND sequence >= low ORDER BY sequence LIMIT 1
            ) AS found";
        let (ids, starts): (Vec<_>, Vec<_>) = wanted.iter().map(|(id, from)| (id.cast_signed(), bound(*from))).unzip();
        let pair = |row: &Row| Ok((rows::unsigned(row, 0)?, rows::unsigned(row, 1)?));
        let found = self.connection.query(sql, &[&self.key(shard), &ids, &starts], pair)?;
        Ok(rows::arrange(found, wanted.iter().map(|(id, _)| id)).collect())
    }

    fn leases_at(&self, shard: &Shard, subscription: u64, sequences: &[Sequence]) -> Result<Vec<Lease>> {
        let (name, subscription, wanted) =
            (self.key(shard), subscription.cast_signed(), rows::signed(sequences.iter().copied()));
        let sql = for_each!("$3::bigint[]", select_leases!("sequence = wanted"));
        let found = self.connection.query(sql, &[&name, &subscription, &wanted], rows::lease)?;
        Ok(rows::arrange(found.into_iter().map(|lease| (lease.sequence, lease)), sequences).flatten().collect())
    }

    fn returning(
        &self,
        shard: &Shard,
        subscription: u64,
        from: Position,
        until: Timestamp,
        limit: usize,
    ) -> Result<Vec<Lease>> {
        let sql = select_leases!(
            "attempt >= 0 AND (return_ms, sequence) >= ($3, $4) AND return_ms <= $5 ORDER BY return_ms, sequence LIMIT $6"
        );
        let (name, subscription, number) = (self.key(shard), subscription.cast_signed(), bound(from.number));
        Ok(self.connection.query(
            sql,
            &[&name, &subscription, &from.time.0, &number, &until.0, &bound(limit)],
            rows::lease,
        )?)
    }
}
