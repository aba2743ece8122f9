//! Between the model's values and the API's messages.

use std::time::Duration;

use prost_types::value::Kind;

use crate::{
    model::{
        Address, ChangeFeed, Damage, DeadlineSource, Error, Expiration, Item, PartitionKey, Reason, Result, Settings,
        Timestamp, Ttl,
    },
    proto,
};

/// proto3 has no absent string.
pub fn non_empty(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

/// A negative duration becomes the greatest, which is outside every range that the service allows.
pub fn read_duration(value: Option<prost_types::Duration>) -> Option<Duration> {
    value.map(|value| value.try_into().unwrap_or(Duration::MAX))
}

/// From 1970 to 9999. A part of a millisecond is dropped.
pub fn read_time(field: &str, value: Option<prost_types::Timestamp>) -> Result<Option<Timestamp>> {
    let read = |prost_types::Timestamp { seconds, nanos }| {
        if !(0..=Timestamp::LAST_DATE.epoch_seconds()).contains(&seconds) || !(0..1_000_000_000).contains(&nanos) {
            return Err(Error::new(Reason::InvalidTime, format!("{field} must be a time from 1970 to 9999")));
        }
        Ok(Timestamp(seconds * 1000 + i64::from(nanos) / 1_000_000))
    };
    value.map(read).transpose()
}

pub fn read_partition_key(value: Option<prost_types::Value>) -> Result<Option<PartitionKey>> {
    fn read(value: prost_types::Value) -> Result<PartitionKey> {
        match value.kind {
            Some(Kind::NullValue(_)) => Ok(PartitionKey::Null),
            Some(Kind::BoolValue(value)) => Ok(PartitionKey::Bool(value)),
            Some(Kind::NumberValue(number)) => PartitionKey::number(number),
            Some(Kind::StringValue(text)) => PartitionKey::string(text),
            Some(Kind::StructValue(object)) if object.fields.is_empty() => Ok(PartitionKey::Missing),
            Some(Kind::ListValue(list)) => PartitionKey::list(list.values.into_iter().map(read)),
            Some(Kind::StructValue(_)) | None => Err(PartitionKey::wrong_type()),
        }
    }
    value.map(read).transpose()
}

pub fn read_address(id: &str, partition_key: Option<prost_types::Value>) -> Result<Address> {
    Address::new(id, read_partition_key(partition_key)?.as_ref())
}

pub fn timestamp(time: Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: time.epoch_seconds(), nanos: time.0.rem_euclid(1000) as i32 * 1_000_000 }
}

pub fn duration(duration: Duration) -> prost_types::Duration {
    duration.try_into().unwrap_or_default()
}

pub fn count(count: u64) -> Option<i64> {
    Some(count.cast_signed())
}

impl From<PartitionKey> for prost_types::Value {
    fn from(key: PartitionKey) -> Self {
        let kind = match key {
            PartitionKey::Null => Kind::NullValue(0),
            PartitionKey::Bool(value) => Kind::BoolValue(value),
            PartitionKey::Number(number) => Kind::NumberValue(number),
            PartitionKey::String(text) => Kind::StringValue(text),
            PartitionKey::Missing => Kind::StructValue(prost_types::Struct::default()),
            PartitionKey::List(components) => {
                Kind::ListValue(prost_types::ListValue { values: components.into_iter().map(Self::from).collect() })
            }
        };
        Self { kind: Some(kind) }
    }
}

pub fn item(item: Item) -> Result<proto::Item> {
    let source = match item.source {
        None => proto::DeadlineSource::Unspecified,
        Some(DeadlineSource::TtlOff) => proto::DeadlineSource::TtlOff,
        Some(DeadlineSource::ContainerDefault) => proto::DeadlineSource::ContainerDefault,
        Some(DeadlineSource::ItemTtl) => proto::DeadlineSource::ItemTtl,
        Some(DeadlineSource::ExpireAt) => proto::DeadlineSource::ExpireAt,
    };
    Ok(proto::Item {
        id: item.header.key.id().to_owned(),
        partition_key: Some(item.header.key.partition_key().into()),
        json: item.json()?,
        etag: item.etag.into(),
        update_time: Some(timestamp(item.header.update_time)),
        countdown_start_time: (item.header.countdown_start != item.header.update_time)
            .then(|| timestamp(item.header.countdown_start)),
        expire_time: item.deadline.map(timestamp),
        deadline_source: source.into(),
    })
}

pub fn damage(damage: Damage) -> Result<Option<proto::Damage>> {
    let items = damage.items.into_iter().map(item).collect::<Result<_>>()?;
    Ok((damage.count > 0).then(|| proto::Damage { count: damage.count.cast_signed(), items }))
}

pub fn expiration(expiration: Expiration) -> Result<proto::Expiration> {
    Ok(proto::Expiration {
        shard: expiration.shard.into(),
        sequence: expiration.sequence,
        cursor: (&expiration.cursor).into(),
        damaged: expiration.is_damaged,
        item: Some(item(expiration.item)?),
        record_time: Some(timestamp(expiration.record_time)),
    })
}

pub fn read_change_feed(number: i32) -> Result<Option<ChangeFeed>> {
    match number.try_into() {
        Ok(proto::ChangeFeed::Unspecified) => Ok(None),
        Ok(proto::ChangeFeed::Off) => Ok(Some(ChangeFeed::Off)),
        Ok(proto::ChangeFeed::Latest) => Ok(Some(ChangeFeed::Latest)),
        Ok(proto::ChangeFeed::AllVersions) => Ok(Some(ChangeFeed::AllVersions)),
        Err(_) => Err(Error::new(Reason::InvalidChangeFeed, format!("{number} is no value of ChangeFeed"))),
    }
}

fn change_feed(feed: ChangeFeed) -> proto::ChangeFeed {
    match feed {
        ChangeFeed::Off => proto::ChangeFeed::Off,
        ChangeFeed::Latest => proto::ChangeFeed::Latest,
        ChangeFeed::AllVersions => proto::ChangeFeed::AllVersions,
    }
}

pub fn container(settings: &Settings) -> proto::Container {
    let schema = &settings.schema;
    proto::Container {
        name: settings.name.container.to_string(),
        partition_key_path: if let [path] = &schema.key_paths[..] { path.to_string() } else { String::new() },
        partition_key_paths: schema.key_paths.iter().map(ToString::to_string).collect(),
        expire_at_path: schema.expire_at_path.as_ref().map(ToString::to_string).unwrap_or_default(),
        shard_count: schema.shard_count.into(),
        default_time_to_live: settings.policy.default_ttl().map(Ttl::seconds),
        request_units_per_second: Some(settings.throughput.per_second()),
        key_only_events: Some(settings.key_only_events),
        change_feed: change_feed(settings.change_feed).into(),
        event_retention: Some(duration(settings.event_retention)),
        etag: settings.etag(),
        create_time: Some(timestamp(settings.create_time)),
    }
}
