//! Items that a session is about to be asked for. They are read in a round trip that it makes anyway.

use std::collections::HashMap;

use tokio_postgres::Row;

use super::{
    connection::{Connection, Failure, STATEMENT_TIMEOUT, Statement, statement},
    key, rows,
    sql::column,
};
use crate::{
    model::{Body, Header, ItemKey, ShardName},
    storage::Wanted,
};

/// Bodies are read before a reply has room for them, so only this much in one round trip, and none that is large.
const BODIES_BYTES: usize = 2 << 20;
const LARGEST_BODY_BYTES: usize = 64 << 10;
/// What an item counts for beside its key and its body.
const ITEM_BYTES: usize = 200;

/// Selects what [`rows::header`] reads, the body if it is short enough, and the item's place among those wanted.
macro_rules! select_items {
    ($arrays:literal, $shard:literal) => {
        concat!(
            "SELECT found.*, place FROM ",
            $arrays,
            ", LATERAL (
                SELECT coalesce(long_key, key), revision, write_ms, ttl, bytes, header,
                       CASE WHEN bytes <= most_bytes THEN body END
                FROM lapsedb.items WHERE shard = ",
            $shard,
            " AND key = item LIMIT 1
            ) AS found"
        )
    };
}

const OF_ANY_SHARDS: &str = select_items!(
    "unnest($1::text[], $2::bytea[], $3::integer[]) WITH ORDINALITY AS wanted (owner, item, most_bytes, place)",
    "owner"
);
/// Citus must know the shard before it runs a statement.
const OF_ONE_SHARD: &str =
    select_items!("unnest($2::bytea[], $3::integer[]) WITH ORDINALITY AS wanted (item, most_bytes, place)", "$1");

#[derive(Default)]
pub struct ReadAhead {
    pending: Vec<Wanted>,
    /// `None` for an item that is absent.
    found: HashMap<(ShardName, ItemKey), Option<Found>>,
    bytes: usize,
}

struct Found {
    header: Header,
    body: Option<Body>,
}

impl ReadAhead {
    pub fn want(&mut self, wanted: Vec<Wanted>) {
        if self.bytes > BODIES_BYTES {
            (self.found, self.bytes) = Default::default();
        }
        let is_new = |each: &Wanted| !self.found.contains_key(&(each.shard.clone(), each.key.clone()));
        self.pending.extend(wanted.into_iter().filter(is_new));
        self.pending.sort_by(|one, other| {
            (&one.shard, &one.key, other.with_body).cmp(&(&other.shard, &other.key, one.with_body))
        });
        self.pending.dedup_by(|next, kept| (&next.shard, &next.key) == (&kept.shard, &kept.key));
    }

    /// Drops what it has of some shards, since what it reads of them may go out of date.
    pub fn forget(&mut self, is_stale: impl Fn(&ShardName) -> bool) {
        self.found.retain(|(shard, _), _| !is_stale(shard));
        self.pending.retain(|each| !is_stale(&each.shard));
    }

    /// Runs statements, and after them the reads that are pending, in one round trip. Returns the rows of the former.
    pub fn send_with(
        &mut self,
        connection: &Connection,
        mut statements: Vec<Statement>,
    ) -> Result<Vec<Vec<Row>>, Failure> {
        let (pending, count) = (std::mem::take(&mut self.pending), statements.len());
        let most_bytes = LARGEST_BODY_BYTES.min(BODIES_BYTES / pending.len().max(1)) as i32;
        let groups = Vec::from_iter(pending.chunk_by(|one, next| one.shard == next.shard || !connection.is_citus()));
        for group in &groups {
            let keys = column(group, |each| rows::indexed_key(&each.key));
            let limits = column(group, |each| if each.with_body { most_bytes } else { -1 });
            statements.push(match connection.is_citus() {
                true => statement!(OF_ONE_SHARD, key::of(&group[0].shard), keys, limits),
                false => statement!(OF_ANY_SHARDS, column(group, |each| key::of(&each.shard)), keys, limits),
            });
        }
        if statements.is_empty() {
            return Ok(Vec::new());
        }
        let mut answers = connection.pipeline(STATEMENT_TIMEOUT, &statements)?;
        for (group, answer) in groups.into_iter().zip(answers.split_off(count)) {
            let mut by_place = HashMap::new();
            for row in &answer {
                let body = row.try_get::<_, Option<Vec<u8>>>(6)?.map(|body| Body(body.into()));
                self.bytes += body.as_ref().map_or(0, |body| body.0.len());
                by_place.insert(rows::unsigned(row, 7)?, Found { header: rows::header(row)?, body });
            }
            for (place, Wanted { shard, key, .. }) in (1..).zip(group) {
                self.bytes += ITEM_BYTES + key.as_bytes().len();
                self.found.insert((shard.clone(), key.clone()), by_place.remove(&place));
            }
        }
        Ok(answers)
    }

    /// `None` if the item has not been read.
    pub fn header(&self, shard: &ShardName, key: &ItemKey) -> Option<Option<Header>> {
        Some(self.found.get(&(shard.clone(), key.clone()))?.as_ref().map(|found| found.header.clone()))
    }

    /// `None` if it has not been read.
    pub fn body(&self, shard: &ShardName, header: &Header) -> Option<Body> {
        let found = self.found.get(&(shard.clone(), header.key.clone()))?.as_ref()?;
        found.body.clone().filter(|_| found.header.revision == header.revision)
    }
}
