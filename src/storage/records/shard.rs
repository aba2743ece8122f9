//! The record of a shard's state, and all of a shard's records together.

use std::{sync::Arc, time::Duration};

use prost::Message;

use super::{feed::FeedRecord, position::PositionRecord, settings::SettingsRecord, subscription::SubscriptionRecord};
use crate::model::{
    Budget, Error, Feed, Index, Items, Log, Position, Postdating, Probation, RequestUnits, Result, Settings, Shard,
    State, Throughput, Timestamp,
};

/// A backup stores this as it is. The backends store its parts apart.
#[derive(Clone, PartialEq, Message)]
pub struct ShardRecord {
    #[prost(message, required, tag = 1)]
    pub settings: SettingsRecord,
    #[prost(message, required, tag = 2)]
    pub state: StateRecord,
    #[prost(message, repeated, tag = 3)]
    pub subscriptions: Vec<SubscriptionRecord>,
}

#[derive(Clone, PartialEq, Message)]
pub struct StateRecord {
    #[prost(int64, tag = 1)]
    floor: i64,
    #[prost(int64, tag = 2)]
    commit_time: i64,
    #[prost(uint64, tag = 3)]
    last_revision: u64,
    #[prost(uint64, tag = 4)]
    item_count: u64,
    #[prost(uint64, tag = 5)]
    item_bytes: u64,
    #[prost(message, required, tag = 6)]
    inherited: IndexRecord,
    #[prost(message, required, tag = 7)]
    own: IndexRecord,
    #[prost(message, required, tag = 8)]
    log: LogRecord,
    #[prost(message, required, tag = 9)]
    budget: BudgetRecord,
    #[prost(fixed64, tag = 10)]
    signal: u64,
    #[prost(message, optional, tag = 11)]
    postdating: Option<PostdatingRecord>,
    #[prost(message, required, tag = 12)]
    absolute: IndexRecord,
    #[prost(message, optional, tag = 20)]
    feed: Option<FeedRecord>,
}

#[derive(Clone, PartialEq, Message)]
struct IndexRecord {
    #[prost(uint64, tag = 1)]
    count: u64,
    #[prost(message, required, tag = 2)]
    head: PositionRecord,
    #[prost(message, optional, tag = 3)]
    backdated: Option<PositionRecord>,
}

#[derive(Clone, PartialEq, Message)]
struct LogRecord {
    #[prost(uint64, tag = 1)]
    last: u64,
    #[prost(int64, tag = 2)]
    last_time: i64,
    #[prost(uint64, tag = 3)]
    trimmed: u64,
    #[prost(int64, tag = 4)]
    retained_since: i64,
    #[prost(uint64, tag = 5)]
    deleted: u64,
    #[prost(uint64, tag = 6)]
    stored_count: u64,
    #[prost(uint64, tag = 7)]
    stored_bytes: u64,
    #[prost(int64, tag = 8)]
    trimmed_time: i64,
}

/// The rate is in the settings.
#[derive(Clone, PartialEq, Message)]
struct BudgetRecord {
    #[prost(double, tag = 1)]
    for_requests: f64,
    #[prost(double, tag = 2)]
    for_purge: f64,
    #[prost(int64, tag = 3)]
    time: i64,
    #[prost(double, tag = 4)]
    spent_by_users: f64,
    #[prost(double, tag = 5)]
    spent_by_purge: f64,
}

#[derive(Clone, PartialEq, Message)]
struct PostdatingRecord {
    #[prost(int64, tag = 1)]
    since: i64,
    /// In milliseconds; zero once the step is undone.
    #[prost(uint64, tag = 2)]
    step: u64,
    #[prost(int64, tag = 3)]
    end: i64,
    #[prost(message, optional, tag = 4)]
    pass: Option<PositionRecord>,
    #[prost(bool, tag = 5)]
    pass_is_in_own_index: bool,
}

impl From<&Shard> for ShardRecord {
    fn from(shard: &Shard) -> Self {
        let subscriptions = shard.subscriptions.iter().map(Into::into).collect();
        Self { settings: (&*shard.settings).into(), state: (&shard.state).into(), subscriptions }
    }
}

impl TryFrom<ShardRecord> for Shard {
    type Error = Error;

    fn try_from(record: ShardRecord) -> Result<Self> {
        let settings = Settings::try_from(record.settings)?;
        let subscriptions = record.subscriptions.into_iter().map(TryInto::try_into).collect::<Result<_>>()?;
        let state = record.state.into_state(settings.shard_throughput());
        Ok(Self { settings: Arc::new(settings), state, subscriptions: Arc::new(subscriptions) })
    }
}

impl From<&State> for StateRecord {
    fn from(State { floor, commit_time, last_revision, items, log, budget, signal, postdating, feed }: &State) -> Self {
        let index = |index: usize| IndexRecord {
            count: items.index_counts[index],
            head: items.heads[index].into(),
            backdated: (items.backdated[index] != Position::END).then(|| items.backdated[index].into()),
        };
        Self {
            floor: floor.0,
            commit_time: commit_time.0,
            last_revision: *last_revision,
            item_count: items.count,
            item_bytes: items.bytes,
            inherited: index(Index::Inherited as usize),
            own: index(Index::Own as usize),
            absolute: index(Index::Absolute as usize),
            log: LogRecord {
                last: log.last,
                last_time: log.last_time.0,
                trimmed: log.trimmed,
                trimmed_time: log.trimmed_time.0,
                retained_since: log.retained_since.0,
                deleted: log.deleted,
                stored_count: log.stored_count,
                stored_bytes: log.stored_bytes,
            },
            budget: BudgetRecord {
                for_requests: budget.for_requests,
                for_purge: budget.for_purge,
                time: budget.time.0,
                spent_by_users: budget.spent_by_users.0,
                spent_by_purge: budget.spent_by_purge.0,
            },
            signal: *signal,
            feed: (*feed != Feed::OFF).then(|| feed.into()),
            postdating: postdating.map(|Postdating { since, probation, pass }| PostdatingRecord {
                since: since.0,
                step: probation.map_or(0, |probation| probation.step.as_millis() as u64),
                end: probation.map_or(0, |probation| probation.end.0),
                pass: pass.map(|(_, position)| position.into()),
                pass_is_in_own_index: matches!(pass, Some((Index::Own, _))),
            }),
        }
    }
}

impl StateRecord {
    fn into_state(self, throughput: Throughput) -> State {
        let Self { inherited, own, absolute, log, budget, .. } = self;
        let indexes = [inherited, own, absolute];
        State {
            floor: Timestamp(self.floor),
            commit_time: Timestamp(self.commit_time),
            last_revision: self.last_revision,
            items: Items {
                count: self.item_count,
                bytes: self.item_bytes,
                index_counts: indexes.each_ref().map(|index| index.count),
                heads: indexes.each_ref().map(|index| index.head.clone().into()),
                backdated: indexes.map(|index| index.backdated.map_or(Position::END, Into::into)),
            },
            log: Log {
                last: log.last,
                last_time: Timestamp(log.last_time),
                trimmed: log.trimmed,
                trimmed_time: Timestamp(log.trimmed_time),
                retained_since: Timestamp(log.retained_since),
                deleted: log.deleted,
                stored_count: log.stored_count,
                stored_bytes: log.stored_bytes,
            },
            budget: Budget {
                throughput,
                for_requests: budget.for_requests,
                for_purge: budget.for_purge,
                time: Timestamp(budget.time),
                spent_by_users: RequestUnits(budget.spent_by_users),
                spent_by_purge: RequestUnits(budget.spent_by_purge),
            },
            signal: self.signal,
            feed: self.feed.map_or(Feed::OFF, Into::into),
            postdating: self.postdating.map(|PostdatingRecord { since, step, end, pass, pass_is_in_own_index }| {
                let index = if pass_is_in_own_index { Index::Own } else { Index::Inherited };
                Postdating {
                    since: Timestamp(since),
                    probation: (step > 0).then(|| Probation { step: Duration::from_millis(step), end: Timestamp(end) }),
                    pass: pass.map(|position| (index, position.into())),
                }
            }),
        }
    }
}
