//! Between the model's values and the API's messages.

use std::time::Duration;

use prost_types::value::Kind;

use crate::{
    model::{Address, Damage, DeadlineSource, Expiration, Item, PartitionKey, Result, Settings, Timestamp, Ttl},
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

pub fn read_partition_key(value: Option<prost_types::Value>) -> Result<Option<PartitionKey>> {
    let read = |value: prost_types::Value| match value.kind {
        Some(Kind::NullValue(_)) => Ok(PartitionKey::Null),
        Some(Kind::BoolValue(value)) => Ok(PartitionKey::Bool(value)),
        Some(Kind::NumberValue(number)) => PartitionKey::number(number),
        Some(Kind::StringValue(text)) => PartitionKey::string(text),
        Some(Kind::StructValue(_) | Kind::ListValue(_)) | None => Err(PartitionKey::wrong_type()),
    };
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
    };
    Ok(proto::Item {
        id: item.header.key.id().to_owned(),
        partition_key: Some(item.header.key.partition_key().into()),
        json: item.json()?,
        etag: item.etag,
        update_time: Some(timestamp(item.header.update_time)),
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
        sequence: expiration.cursor.sequence,
        cursor: expiration.cursor.to_string(),
        damaged: expiration.is_damaged,
        item: Some(item(expiration.item)?),
        record_time: Some(timestamp(expiration.record_time)),
    })
}

pub fn container(settings: &Settings) -> proto::Container {
    proto::Container {
        name: settings.name.to_string(),
        partition_key_path: settings.partition_key_path.to_string(),
        default_time_to_live: settings.policy.default_ttl().map(Ttl::seconds),
        request_units_per_second: Some(settings.throughput.per_second()),
        key_only_events: Some(settings.key_only_events),
        event_retention: Some(duration(settings.event_retention)),
        etag: settings.etag(),
        create_time: Some(timestamp(settings.create_time)),
    }
}
