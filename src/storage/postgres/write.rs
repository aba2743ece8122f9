//! The PostgreSQL backend's commit: one statement for each kind of change, whatever their number,
//! all sent together. `COMMIT` follows alone, so that only its own failure leaves the outcome unknown.

use prost::Message;
use tokio_postgres::types::ToSql;

use super::{
    connection::{LONG_STATEMENT_TIMEOUT, STATEMENT_TIMEOUT, Statement, statement},
    feed, rows,
    session::Session,
    sql::{column, delete_each, insert, some},
};
use crate::{
    model::{Body, Error, Event, Index, Result, Shard, ShardName, Subscription, Timestamp, Ttl},
    storage::{
        Changes, Effect, EntryChange, ItemChange, LeaseChange, Lock, Transaction,
        records::{SettingsRecord, StateRecord, SubscriptionRecord},
    },
};

/// A purge that moves more than this, in bodies, may take longer than most statements.
const LARGE_PURGE_BYTES: u64 = 8 << 20;
/// So may a commit that adds or removes more index entries than this.
const MANY_ENTRIES: usize = 50_000;

/// The indexed times of a shard's row are rounded up to multiples of these.
const WAKE_STEP_MILLIS: i64 = 250;
const SIGNAL_STEP_MILLIS: i64 = 1000;

/// What a commit does to one shard.
struct Part<'a> {
    key: &'a str,
    stored: Option<&'a Shard>,
    changes: &'a Changes,
}

impl Transaction for Session {
    fn lock(&mut self, name: &ShardName, creating: bool) -> Result<Lock> {
        self.queue_for(name, creating)
    }

    fn lock_free(&mut self, names: &[ShardName]) -> Result<Vec<bool>> {
        Ok(self.take_free(names)?)
    }

    fn commit(mut self: Box<Self>, changes: Vec<Changes>) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let hints = changes.iter().all(|changes| changes.effect == Effect::Hint);
        if hints {
            self.connection.defer("SET LOCAL synchronous_commit = off");
        }
        self.write(&changes)?;
        // Only now is the outcome unknown if the answer is lost. It is never tried again.
        self.connection
            .commit()
            .map_err(|failure| if hints { failure.into() } else { Error::uncertain(failure.describe()) })
    }
}

impl Session {
    fn write(&self, all: &[Changes]) -> Result<()> {
        let (mut kept, mut statements) = (Vec::new(), Vec::new());
        for changes in all {
            let locked = self
                .find_locked(changes.shard.name())
                .ok_or_else(|| Error::internal("a shard's row was not locked"))?;
            let part = Part { key: &locked.key, stored: locked.stored.as_deref(), changes };
            changes.check_follows(part.stored)?;
            if changes.effect == Effect::Delete {
                statements.extend(delete_shard(part.key));
            } else {
                statements.extend(own_statements(&part));
                kept.push(part);
            }
        }
        let now = Timestamp(0) + self.inner.database.clock.read().wall;
        statements.extend(put_items(&kept));
        // Elsewhere a restore commits parts of containers together, which must not look like partial changes if Citus is added.
        let change_id = (self.queued_count > 1 && self.connection.is_citus()).then(rand::random);
        statements.extend(update_shards(&kept, now, change_id));

        let expirations = || kept.iter().flat_map(|part| &part.changes.expirations);
        let moved =
            expirations().map(|event| &event.item).chain(kept.iter().flat_map(|part| part.changes.ended_bodies()));
        let moved: u64 = moved.map(|header| u64::from(header.bytes)).sum();
        let entry_changes = kept.iter().flat_map(|part| &part.changes.entries);
        let old_headers = kept.iter().flat_map(|part| &part.changes.items).filter_map(|change| change.old.as_ref());
        let entry_count = entry_changes.map(|change| change.values.len()).sum::<usize>()
            + old_headers
                .chain(expirations().map(|event| &event.item))
                .map(|header| usize::from(header.entry_count))
                .sum::<usize>();
        let long = kept.len() < all.len() || moved > LARGE_PURGE_BYTES || entry_count > MANY_ENTRIES;
        let timeout = if long { LONG_STATEMENT_TIMEOUT } else { STATEMENT_TIMEOUT };
        // Only the statements that log expirations return rows.
        if self.connection.pipeline(timeout, &statements)?.iter().map(Vec::len).sum::<usize>() < expirations().count() {
            return Err(Error::damaged("an item that was due has gone from its table"));
        }
        Ok(())
    }
}

fn delete_shard(name: &str) -> [Statement<'_>; 8] {
    [
        statement!("DELETE FROM lapsedb.changes WHERE shard = $1", name),
        statement!("DELETE FROM lapsedb.bodies WHERE shard = $1", name),
        statement!("DELETE FROM lapsedb.entries WHERE shard = $1", name),
        statement!("DELETE FROM lapsedb.leases WHERE shard = $1", name),
        statement!("DELETE FROM lapsedb.events WHERE shard = $1", name),
        statement!("DELETE FROM lapsedb.items WHERE shard = $1", name),
        statement!("DELETE FROM lapsedb.subscriptions WHERE shard = $1", name),
        statement!("DELETE FROM lapsedb.shards WHERE shard = $1", name),
    ]
}

/// All but the two statements that most commits consist of, which serve all of a commit's shards.
fn own_statements<'a>(&Part { key, stored, changes }: &Part<'a>) -> impl Iterator<Item = Statement<'a>> + use<'a> {
    let Changes {
        expirations,
        items,
        entries,
        restored_events,
        removed_events,
        leases,
        feed: _,
        shard: _,
        effect: _,
        wake_time: _,
    } = changes;
    let (changed, gone) = changes.changed_subscriptions(stored);
    let all = [
        log_expirations(key, expirations),
        delete_items(key, expirations, items),
        remove_entries(key, entries),
        put_entries(key, changes.shard.id(), entries, Items::Stored),
        put_entries(key, changes.shard.id(), entries, Items::New),
        restore_events(key, restored_events),
        remove_events(key, removed_events),
        end_leases(key, leases),
        grant_leases(key, leases),
        put_subscriptions(key, &changed),
        delete_subscriptions(key, gone),
    ];
    feed::statements(key, changes).into_iter().chain(all).flatten()
}

/// The last condition is for Citus, which finds the workers by it.
fn update_shards<'a>(parts: &'a [Part], now: Timestamp, change_id: Option<i64>) -> Option<Statement<'a>> {
    let sql = "
        UPDATE lapsedb.shards
        SET settings = coalesce(new.settings, shards.settings), state = new.state, wake_ms = new.wake_ms,
            signal = new.signal, signal_ms = CASE WHEN shards.signal = new.signal THEN signal_ms ELSE $6 END,
            change_id = coalesce($7, change_id)
        FROM unnest($1::text[], $2::bytea[], $3::bytea[], $4::bigint[], $5::bigint[])
            AS new (key, settings, state, wake_ms, signal)
        WHERE shard = new.key AND shard = ANY($1)";
    let round_up = |time: Timestamp, step: i64| time.0.saturating_add(step - 1) / step * step;
    parts.first()?;
    Some(statement!(
        sql,
        column(parts, |part| part.key),
        column(parts, |part| Some(SettingsRecord::from(part.changes.changed_settings(part.stored)?).encode_to_vec())),
        column(parts, |part| StateRecord::from(&part.changes.shard.state).encode_to_vec()),
        column(parts, |part| part.changes.wake_time.map(|time| round_up(time, WAKE_STEP_MILLIS))),
        column(parts, |part| part.changes.shard.state.signal.cast_signed()),
        round_up(now, SIGNAL_STEP_MILLIS),
        change_id,
    ))
}

fn put_subscriptions<'a>(name: &'a str, subscriptions: &[&Subscription]) -> Option<Statement<'a>> {
    let sql = insert!(
        "lapsedb.subscriptions",
        "$2::bigint[], $3::bytea[]",
        "ON CONFLICT (shard, id) DO UPDATE SET record = excluded.record"
    );
    subscriptions.first()?;
    Some(statement!(
        sql,
        name,
        column(subscriptions, |subscription| subscription.id.cast_signed()),
        column(subscriptions, |&subscription| SubscriptionRecord::from(subscription).encode_to_vec()),
    ))
}

fn delete_subscriptions(name: &str, ids: Vec<u64>) -> Option<Statement<'_>> {
    let sql = "DELETE FROM lapsedb.subscriptions WHERE shard = $1 AND id = ANY($2)";
    Some(statement!(sql, name, some(ids.into_iter().map(u64::cast_signed))?))
}

/// The bodies move inside the database. It returns a row for each item that it found.
fn log_expirations<'a>(name: &'a str, events: &[Event]) -> Option<Statement<'a>> {
    let sql = "
        INSERT INTO lapsedb.events
        SELECT shard, sequence, coalesce(long_key, key), revision, write_ms, ttl, bytes, deadline_ms, record_ms,
               CASE WHEN has_body THEN body END, header
        FROM unnest($2::bytea[], $3::bigint[], $4::bigint[], $5::bigint[], $6::bigint[], $7::boolean[])
            AS event (wanted_key, wanted_revision, sequence, deadline_ms, record_ms, has_body),
        LATERAL (
            SELECT * FROM lapsedb.items WHERE shard = $1 AND key = wanted_key AND revision = wanted_revision LIMIT 1
        ) AS item
        RETURNING sequence";
    events.first()?;
    Some(statement!(
        sql,
        name,
        column(events, |event| rows::indexed_key(&event.item.key)),
        column(events, |event| event.item.revision.cast_signed()),
        column(events, |event| event.sequence.cast_signed()),
        column(events, |event| event.deadline.0),
        column(events, |event| event.record_time.0),
        column(events, |event| event.has_body),
    ))
}

fn delete_items<'a>(name: &'a str, expirations: &[Event], changes: &[ItemChange]) -> Option<Statement<'a>> {
    let deleted = changes.iter().filter(|change| change.new.is_none()).filter_map(|change| change.old.as_ref());
    let keys =
        some(expirations.iter().map(|event| &event.item).chain(deleted).map(|header| rows::indexed_key(&header.key)))?;
    Some(statement!(delete_each!("lapsedb.items", "unnest($2::bytea[]) AS wanted", "key = wanted"), name, keys))
}

/// An empty body stands for the stored one. If that is large, and so kept apart from its row, it is
/// not written again.
fn put_items<'a>(parts: &[Part<'a>]) -> Option<Statement<'a>> {
    macro_rules! put {
        ($before:literal, $after:literal) => {
            concat!(
                "INSERT INTO lapsedb.items SELECT ",
                $before,
                "$2::bytea[], $3::bytea[], $4::bigint[], $5::bigint[], $6::integer[], $7::integer[],
                 $8::smallint[], $9::bigint[], $10::bytea[], $11::bytea[], $12::bigint[]",
                $after,
                " ON CONFLICT (shard, key) DO UPDATE
                SET revision = excluded.revision, write_ms = excluded.write_ms, ttl = excluded.ttl, bytes = excluded.bytes,
                    expiry_index = excluded.expiry_index, expiry_ms = excluded.expiry_ms, header = excluded.header,
                    expire_at_ms = excluded.expire_at_ms,
                    body = CASE WHEN length(excluded.body) = 0 THEN items.body ELSE excluded.body END"
            )
        };
    }
    let (mut owners, mut items) = (Vec::new(), Vec::new());
    for &Part { key, changes, .. } in parts {
        items.extend(changes.items.iter().filter_map(|change| Some((change.new.as_ref()?, change.body.as_ref()))));
        owners.resize(items.len(), key);
    }
    let first = *owners.first()?;
    // Only the first form can be sent straight to one of Citus's workers.
    let (sql, shards): (_, Box<dyn ToSql + Sync>) = if owners.last() == Some(&first) {
        (put!("shard, new.* FROM lapsedb.shards, unnest(", ") AS new WHERE shard = $1"), Box::new(first))
    } else {
        (put!("* FROM unnest($1::text[], ", ")"), Box::new(owners))
    };
    let mut statement = statement!(
        sql,
        column(&items, |(header, _)| rows::indexed_key(&header.key)),
        column(&items, |&(header, _)| rows::long_key(&header.key)),
        column(&items, |(header, _)| header.revision.cast_signed()),
        column(&items, |(header, _)| header.update_time.0),
        column(&items, |(header, _)| header.ttl.map(Ttl::seconds)),
        column(&items, |(header, _)| header.bytes.cast_signed()),
        column(&items, |(header, _)| header.ttl_position().map(|(index, _)| index as i16)),
        column(&items, |(header, _)| header.ttl_position().map(|(_, position)| position.time.0)),
        column(&items, |&(_, body)| body.map_or(&[][..], |body| &body.0)),
        column(&items, |(header, _)| rows::header_record(header)),
        column(&items, |(header, _)| header.position_in(Index::Absolute).map(|position| position.time.0)),
    );
    statement.parameters.insert(0, shards);
    Some(statement)
}

/// Removes each item's entries past the number that it now has. `OFFSET` keeps it one probe for each key.
fn remove_entries<'a>(name: &'a str, changes: &[EntryChange]) -> Option<Statement<'a>> {
    let sql = r#"
        DELETE FROM lapsedb.entries WHERE shard = $1 COLLATE "POSIX" AND ctid = ANY(ARRAY(
            SELECT found.ctid FROM unnest($2::bytea[], $3::integer[]) AS wanted (item, kept), LATERAL (
                SELECT ctid FROM lapsedb.entries WHERE shard = $1 AND key = item AND ordinal >= kept OFFSET 0) AS found))"#;
    let stored = some(changes.iter().filter(|change| change.old.is_some()))?;
    let keys = column(&stored, |change| rows::indexed_key(&change.key));
    Some(statement!(sql, name, keys, column(&stored, |change| change.values.len() as i32)))
}

#[derive(PartialEq)]
enum Items {
    Stored,
    New,
}

/// Most writes change few of a stored item's entries, and the others are left as they are.
fn put_entries<'a>(name: &'a str, shard_id: u64, changes: &'a [EntryChange], items: Items) -> Option<Statement<'a>> {
    macro_rules! put {
        ($rest:literal) => {
            insert!("lapsedb.entries", "$2::bytea[], $3::integer[], $4::bigint[], $5::bytea[], $6::bytea[]", $rest)
        };
    }
    let sql = match items {
        Items::Stored => put!(
            "ON CONFLICT (shard, key, ordinal) DO UPDATE SET entry = excluded.entry WHERE entries.entry <> excluded.entry"
        ),
        Items::New => put!(""),
    };
    let of_item =
        |change: &'a EntryChange| (0_i32..).zip(&change.values).map(|(ordinal, value)| (&change.key, ordinal, value));
    let entries =
        some(changes.iter().filter(|change| change.old.is_some() == (items == Items::Stored)).flat_map(of_item))?;
    Some(statement!(
        sql,
        name,
        column(&entries, |(key, ..)| rows::indexed_key(key)),
        column(&entries, |(_, ordinal, _)| *ordinal),
        column(&entries, |_| shard_id.cast_signed()),
        column(&entries, |(key, _, value)| [&value[..], &rows::indexed_key(key)].concat()),
        column(&entries, |&(key, ..)| rows::long_key(key)),
    ))
}

fn restore_events<'a>(name: &'a str, events: &'a [(Event, Body)]) -> Option<Statement<'a>> {
    let sql = insert!(
        "lapsedb.events",
        "$2::bigint[], $3::bytea[], $4::bigint[], $5::bigint[], $6::integer[], $7::integer[],
         $8::bigint[], $9::bigint[], $10::bytea[], $11::bytea[]",
        ""
    );
    events.first()?;
    Some(statement!(
        sql,
        name,
        column(events, |(event, _)| event.sequence.cast_signed()),
        column(events, |(event, _)| event.item.key.as_bytes()),
        column(events, |(event, _)| event.item.revision.cast_signed()),
        column(events, |(event, _)| event.item.update_time.0),
        column(events, |(event, _)| event.item.ttl.map(Ttl::seconds)),
        column(events, |(event, _)| event.item.bytes.cast_signed()),
        column(events, |(event, _)| event.deadline.0),
        column(events, |(event, _)| event.record_time.0),
        column(events, |(event, body)| event.has_body.then_some(&body.0[..])),
        column(events, |(event, _)| rows::header_record(&event.item)),
    ))
}

fn remove_events<'a>(name: &'a str, events: &[Event]) -> Option<Statement<'a>> {
    let sql = delete_each!("lapsedb.events", "unnest($2::bigint[]) AS wanted", "sequence = wanted");
    Some(statement!(sql, name, some(events.iter().map(|event| event.sequence.cast_signed()))?))
}

fn end_leases<'a>(name: &'a str, changes: &[LeaseChange]) -> Option<Statement<'a>> {
    let sql = delete_each!(
        "lapsedb.leases",
        "unnest($2::bigint[], $3::bigint[]) AS wanted (owner, number)",
        "subscription = wanted.owner AND sequence = wanted.number"
    );
    let ended = changes.iter().filter(|change| change.new.is_none());
    let ended = some(ended.filter_map(|change| Some((change.subscription, change.old.as_ref()?))))?;
    Some(statement!(
        sql,
        name,
        column(&ended, |(subscription, _)| subscription.cast_signed()),
        column(&ended, |(_, lease)| lease.sequence.cast_signed()),
    ))
}

fn grant_leases<'a>(name: &'a str, changes: &'a [LeaseChange]) -> Option<Statement<'a>> {
    let sql = insert!(
        "lapsedb.leases",
        "$2::bigint[], $3::bigint[], $4::bigint[], $5::bigint[], $6::bytea[]",
        "ON CONFLICT (shard, subscription, sequence) DO UPDATE
         SET attempt = excluded.attempt, return_ms = excluded.return_ms, reason = excluded.reason"
    );
    let granted = some(changes.iter().filter_map(|change| Some((change.subscription, change.new.as_ref()?))))?;
    Some(statement!(
        sql,
        name,
        column(&granted, |(subscription, _)| subscription.cast_signed()),
        column(&granted, |(_, lease)| lease.sequence.cast_signed()),
        column(&granted, |(_, lease)| lease.attempt.cast_signed()),
        column(&granted, |(_, lease)| lease.return_time.0),
        column(&granted, |&(_, lease)| lease.reason.as_deref().map(str::as_bytes)),
    ))
}
