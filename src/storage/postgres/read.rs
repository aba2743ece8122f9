//! The PostgreSQL backend's reads.

use std::sync::Arc;

use super::{
    connection::LONG_STATEMENT_TIMEOUT,
    rows::{self, ShardRow},
    session::{Session, select_shards},
};
use crate::{
    model::{
        Body, Event, Header, Index, ItemKey, Lease, Name, PartitionKey, Position, Result, Sequence, Shard, Timestamp,
    },
    storage::Snapshot,
};

macro_rules! select_headers {
    ($rest:literal) => {
        concat!(
            "SELECT coalesce(long_key, key), revision, write_ms, ttl, bytes, coalesce(countdown_ms, write_ms)
             FROM lapsedb.items WHERE shard = $1 AND ",
            $rest
        )
    };
}

macro_rules! select_events {
    ($rest:literal) => {
        concat!(
            "SELECT key, revision, write_ms, ttl, bytes, write_ms, sequence, deadline_ms, record_ms, body IS NOT NULL
             FROM lapsedb.events WHERE shard = $1 AND ",
            $rest
        )
    };
}

macro_rules! select_leases {
    ($rest:literal) => {
        concat!(
            "SELECT sequence, attempt, return_ms FROM lapsedb.leases WHERE shard = $1 AND subscription = $2 AND ",
            $rest
        )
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

impl Snapshot for Session {
    fn shard(&self, container: &Name) -> Result<Option<Arc<Shard>>> {
        self.shard_row(container, None)?.map_or(Ok(None), ShardRow::decode)
    }

    fn shards(&self, after: Option<&Name>, limit: usize) -> Result<Vec<Arc<Shard>>> {
        let sql = select_shards!("shard > $1 ORDER BY shard LIMIT $2");
        let found = self.connection.query(sql, &[&after.map_or("", |name| name), &bound(limit)], rows::shard_row)?;
        found.into_iter().filter_map(|row| row.decode().transpose()).collect()
    }

    fn headers(&self, shard: &Shard, keys: &[ItemKey]) -> Result<Vec<Option<Header>>> {
        let indexed: Vec<_> = keys.iter().map(rows::indexed_key).collect();
        let sql = for_each!("$2::bytea[]", select_headers!("key = wanted"));
        let found = self.connection.query(sql, &[&&**shard.name(), &indexed], rows::header)?;
        Ok(rows::arrange(found.into_iter().map(|header| (header.key.clone(), header)), keys).collect())
    }

    fn scan(
        &self,
        shard: &Shard,
        partition: Option<&PartitionKey>,
        after: Option<&ItemKey>,
        limit: usize,
    ) -> Result<Vec<Header>> {
        let prefix =
            partition.map(|partition| rows::indexed_partition(&partition.prefix()).into_owned()).unwrap_or_default();
        // What follows a prefix is a tag or UTF-8, so it never starts with 255.
        let end = [&prefix[..], &[u8::MAX]].concat();
        let start = prefix.max(after.map(|after| [rows::indexed_key(after), vec![0]].concat()).unwrap_or_default());
        let sql = select_headers!("key >= $2 AND key < $3 ORDER BY key LIMIT $4");
        Ok(self.connection.query(sql, &[&&**shard.name(), &start, &end, &bound(limit)], rows::header)?)
    }

    fn bodies(&self, shard: &Shard, headers: &[Header]) -> Result<Vec<Option<Body>>> {
        let keys: Vec<_> = headers.iter().map(|header| rows::indexed_key(&header.key)).collect();
        let sql =
            for_each!("$2::bytea[]", "SELECT revision, body FROM lapsedb.items WHERE shard = $1 AND key = wanted");
        let found = self.connection.query(sql, &[&&**shard.name(), &keys], rows::numbered_body)?;
        let bodies = rows::arrange(found, headers.iter().map(|header| &header.revision));
        Ok(bodies.zip(headers).map(|(body, header)| body?.of_length(header.bytes)).collect())
    }

    fn index(
        &self,
        shard: &Shard,
        index: Index,
        from: Position,
        until: Timestamp,
        limit: usize,
    ) -> Result<Vec<Header>> {
        let sql = select_headers!(
            "expiry_index = $2 AND (expiry_ms, revision) >= ($3, $4) AND expiry_ms <= $5 ORDER BY expiry_ms, revision LIMIT $6"
        );
        let (name, index, number) = (&**shard.name(), index as i16, bound(from.number));
        Ok(self.connection.query(
            sql,
            &[&name, &index, &from.time.0, &number, &until.0, &bound(limit)],
            rows::header,
        )?)
    }

    fn count(&self, shard: &Shard, index: Index, from: Position, until: Timestamp) -> Result<u64> {
        // The order rules out the other index.
        let sql = "SELECT count(*) FROM (
            SELECT FROM lapsedb.items
            WHERE shard = $1 AND expiry_index = $2 AND (expiry_ms, revision) >= ($3, $4) AND expiry_ms <= $5
            ORDER BY expiry_ms, revision) AS stretch";
        let (name, index, number) = (&**shard.name(), index as i16, bound(from.number));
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
        Ok(self.connection.query(sql, &[&&**shard.name(), &bound(after), &bound(limit)], rows::event)?)
    }

    fn events_at(&self, shard: &Shard, sequences: &[Sequence]) -> Result<Vec<Event>> {
        let wanted = rows::signed(sequences.iter().copied());
        let sql = for_each!("$2::bigint[]", select_events!("sequence = wanted"));
        let found = self.connection.query(sql, &[&&**shard.name(), &wanted], rows::event)?;
        Ok(rows::arrange(found.into_iter().map(|event| (event.sequence, event)), sequences).flatten().collect())
    }

    fn event_bodies(&self, shard: &Shard, events: &[Event]) -> Result<Vec<Option<Body>>> {
        let sql = for_each!(
            "$2::bigint[]",
            "SELECT sequence, body FROM lapsedb.events WHERE shard = $1 AND sequence = wanted"
        );
        let wanted = rows::signed(events.iter().map(|event| event.sequence));
        let found = self.connection.query(sql, &[&&**shard.name(), &wanted], rows::numbered_body)?;
        let bodies = rows::arrange(found, events.iter().map(|event| &event.sequence));
        Ok(bodies.zip(events).map(|(body, event)| body?.of_length(event.body_bytes())).collect())
    }

    fn leases(&self, shard: &Shard, subscription: u64, from: Sequence, limit: usize) -> Result<Vec<Lease>> {
        let sql = select_leases!("sequence >= $3 ORDER BY sequence LIMIT $4");
        let (name, subscription) = (&**shard.name(), subscription.cast_signed());
        Ok(self.connection.query(sql, &[&name, &subscription, &bound(from), &bound(limit)], rows::lease)?)
    }

    fn leases_at(&self, shard: &Shard, subscription: u64, sequences: &[Sequence]) -> Result<Vec<Lease>> {
        let (name, subscription, wanted) =
            (&**shard.name(), subscription.cast_signed(), rows::signed(sequences.iter().copied()));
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
            "attempt > 0 AND (return_ms, sequence) >= ($3, $4) AND return_ms <= $5 ORDER BY return_ms, sequence LIMIT $6"
        );
        let (name, subscription, number) = (&**shard.name(), subscription.cast_signed(), bound(from.number));
        Ok(self.connection.query(
            sql,
            &[&name, &subscription, &from.time.0, &number, &until.0, &bound(limit)],
            rows::lease,
        )?)
    }
}
