//! The records of format 1, which are frozen: they were stored by position, in postcard.
//!
//! PostgreSQL held [`Container`] as JSON, so the names of its fields are frozen too. Times are
//! milliseconds since the Unix epoch.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    model::{self, Body, ChangeFeed, Error, ItemKey, RequestUnits, Result, Shard, Throughput, Timestamp, Ttl},
    storage::backup,
};

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(Error::damaged)
}

#[derive(Deserialize)]
pub struct Container {
    name: String,
    partition_key_path: String,
    create_time: i64,
    epochs: Epochs,
    policy: Policy,
    budget: Budget,
    key_only_events: bool,
    event_retention: Duration,
    settings_revision: u64,
    time: i64,
    last_revision: u64,
    item_count: u64,
    item_bytes: u64,
    index_counts: [u64; 2],
    heads: [Position; 2],
    log: Log,
    subscriptions: Vec<Subscription>,
    signal: u64,
    restoring: bool,
}

#[derive(Deserialize)]
struct Epochs {
    first: u64,
    later: Vec<Epoch>,
}

#[derive(Deserialize)]
struct Epoch {
    id: u64,
    revision: u64,
    sequence: u64,
}

#[derive(Deserialize)]
struct Policy {
    past: Vec<Period>,
    present: Period,
}

#[derive(Deserialize)]
struct Period {
    default: Option<i32>,
    start: i64,
    end: i64,
}

#[derive(Deserialize)]
struct Budget {
    throughput: i32,
    for_requests: f64,
    for_purge: f64,
    time: i64,
    spent_by_users: f64,
    spent_by_purge: f64,
}

#[derive(Deserialize)]
struct Position {
    time: i64,
    number: u64,
}

#[derive(Deserialize)]
struct Log {
    last: u64,
    last_time: i64,
    trimmed: u64,
    retained_since: i64,
    swept: u64,
    stored_count: u64,
    stored_bytes: u64,
}

#[derive(Deserialize)]
struct Subscription {
    id: u64,
    name: String,
    create_time: i64,
    max_backlog_age: Option<Duration>,
    delivered: u64,
    lease_count: u64,
    lease_head: Position,
    first_lease: u64,
    backlog_since: i64,
    dropped_count: u64,
    deleted: bool,
}

#[derive(Deserialize)]
pub struct Header {
    #[serde(with = "serde_bytes")]
    key: Vec<u8>,
    version: Version,
}

/// A header without its key.
#[derive(Deserialize)]
pub struct Version {
    revision: u64,
    write_time: i64,
    ttl: Option<i32>,
    bytes: u32,
}

#[derive(Deserialize)]
pub struct Event {
    sequence: u64,
    item: Header,
    deadline: i64,
    record_time: i64,
    has_body: bool,
}

#[derive(Deserialize)]
pub struct Lease {
    sequence: u64,
    attempt: u64,
    return_time: i64,
}

#[derive(Deserialize)]
enum Frame {
    Start { time: i64 },
    Container(Box<Container>),
    Items(Vec<(Header, Bytes)>),
    Events(Vec<(Event, Bytes)>),
    Leases { subscription: u64, leases: Vec<Lease> },
    End,
}

pub fn frame(payload: &[u8]) -> Result<backup::Frame> {
    fn convert<Old: Into<New>, New>(records: Vec<(Old, Bytes)>) -> Vec<(New, Body)> {
        records.into_iter().map(|(record, body)| (record.into(), Body(body))).collect()
    }
    Ok(match decode(payload)? {
        Frame::Start { time } => backup::Frame::Start { time: Timestamp(time) },
        Frame::Container(container) => backup::Frame::Shard(Box::new(container.into_shard()?)),
        Frame::Items(items) => backup::Frame::Items(convert(items)),
        Frame::Events(events) => backup::Frame::Events(convert(events)),
        Frame::Leases { subscription, leases } => {
            backup::Frame::Leases { subscription, leases: leases.into_iter().map(Into::into).collect() }
        }
        Frame::End => backup::Frame::End,
    })
}

fn ttl(seconds: Option<i32>) -> Option<Ttl> {
    seconds.map(|seconds| Ttl::new(seconds).unwrap_or(Ttl::NEVER))
}

impl Container {
    /// A container of format 1 is its own one shard.
    pub fn into_shard(self) -> Result<Shard> {
        let Self { epochs, policy, budget, log, .. } = self;
        let throughput = Throughput::new(budget.throughput).map_err(Error::damaged)?;
        let epoch = |Epoch { id, revision, sequence }| model::Epoch { id, revision, sequence };
        let period = |Period { default, start, end }| model::Period {
            default: ttl(default),
            start: Timestamp(start),
            end: Timestamp(end),
            last_revision: u64::MAX,
        };
        let settings = model::Settings {
            definition: Arc::default(),
            indexes: Vec::new(),
            name: model::Name::from(self.name).shard(0),
            schema: Arc::new(model::Schema {
                // Format 1 knew no quotes.
                key_paths: vec![model::PropertyPath::literal(&self.partition_key_path)],
                ..Default::default()
            }),
            create_time: Timestamp(self.create_time),
            epochs: model::Epochs { first: epochs.first, later: epochs.later.into_iter().map(epoch).collect() },
            policy: model::Policy {
                past: policy.past.into_iter().map(period).collect(),
                present: period(policy.present),
            },
            throughput,
            key_only_events: self.key_only_events,
            change_feed: ChangeFeed::Off,
            feed_pass: None,
            event_retention: self.event_retention,
            revision: self.settings_revision,
            restoring: self.restoring,
        };
        let [inherited_head, own_head] = self.heads.map(Into::into);
        let state = model::State {
            feed: model::Feed::OFF,
            floor: Timestamp(self.time),
            // Format 1 had no heartbeat, but its budget's time moved with reads too.
            commit_time: Timestamp(self.time.max(budget.time)),
            last_revision: self.last_revision,
            items: model::Items {
                count: self.item_count,
                bytes: self.item_bytes,
                index_counts: [self.index_counts[0], self.index_counts[1], 0],
                heads: [inherited_head, own_head, model::Position::END],
                backdated: [model::Position::END; 3],
            },
            log: model::Log {
                last: log.last,
                last_time: Timestamp(log.last_time),
                trimmed: log.trimmed,
                trimmed_time: Timestamp(log.retained_since).min(Timestamp(self.time) - self.event_retention),
                retained_since: Timestamp(log.retained_since),
                deleted: log.swept,
                stored_count: log.stored_count,
                stored_bytes: log.stored_bytes,
            },
            budget: model::Budget {
                throughput,
                for_requests: budget.for_requests,
                for_purge: budget.for_purge,
                time: Timestamp(budget.time),
                spent_by_users: RequestUnits(budget.spent_by_users),
                spent_by_purge: RequestUnits(budget.spent_by_purge),
            },
            signal: self.signal,
            postdating: None,
        };
        let subscriptions = self.subscriptions.into_iter().map(Into::into).collect();
        Ok(Shard { settings: Arc::new(settings), state, subscriptions: Arc::new(subscriptions) })
    }
}

impl From<Subscription> for model::Subscription {
    fn from(old: Subscription) -> Self {
        Self {
            options: Arc::new(model::SubscriptionOptions {
                max_backlog_age: old.max_backlog_age,
                ..Default::default()
            }),
            lease_count: old.lease_count,
            lease_head: old.lease_head.into(),
            first_lease: old.first_lease,
            backlog_since: Timestamp(old.backlog_since),
            dropped_count: old.dropped_count,
            deleted: old.deleted,
            ..Self::new(old.id, old.name.into(), old.delivered, Timestamp(old.create_time))
        }
    }
}

impl From<Position> for model::Position {
    fn from(Position { time, number }: Position) -> Self {
        Self { time: Timestamp(time), number }
    }
}

impl Version {
    pub fn with_key(self, key: &[u8]) -> model::Header {
        let header =
            model::Header::new(ItemKey::from_bytes(key), self.revision, Timestamp(self.write_time), self.bytes);
        model::Header { ttl: ttl(self.ttl), ..header }
    }
}

impl From<Header> for model::Header {
    fn from(Header { key, version }: Header) -> Self {
        version.with_key(&key)
    }
}

impl From<Event> for model::Event {
    fn from(Event { sequence, item, deadline, record_time, has_body }: Event) -> Self {
        Self {
            sequence,
            item: item.into(),
            deadline: Timestamp(deadline),
            record_time: Timestamp(record_time),
            has_body,
        }
    }
}

impl From<Lease> for model::Lease {
    fn from(Lease { sequence, attempt, return_time }: Lease) -> Self {
        Self::new(sequence, attempt, Timestamp(return_time))
    }
}
