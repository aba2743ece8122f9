//! The record of a container's settings.

use prost::Message;

use super::index::{PassRecord, SecondaryIndexRecord};
use crate::model::{
    ChangeFeed, Epoch, Epochs, Error, Period, Policy, PropertyPath, Reason, Result, Revision, Schema, Settings,
    ShardName, Throughput, Timestamp, Ttl, quote,
};

/// The values of `required_features` that this program supports.
const FEATURES: [&str; 1] = [CHANGE_FEED];
const CHANGE_FEED: &str = "change_feed";
/// A change feed is stored as its place in this list.
const FEEDS: [ChangeFeed; 3] = [ChangeFeed::Off, ChangeFeed::Latest, ChangeFeed::AllVersions];

#[derive(Clone, PartialEq, Message)]
pub struct SettingsRecord {
    /// What a program must support to use this container at all.
    #[prost(string, repeated, tag = 1)]
    required_features: Vec<String>,
    #[prost(string, tag = 2)]
    name: String,
    #[prost(message, repeated, tag = 3)]
    key_paths: Vec<PathRecord>,
    #[prost(int64, tag = 4)]
    create_time: i64,
    #[prost(fixed64, tag = 5)]
    first_epoch: u64,
    #[prost(message, repeated, tag = 6)]
    later_epochs: Vec<EpochRecord>,
    #[prost(message, repeated, tag = 7)]
    past_ttls: Vec<PeriodRecord>,
    #[prost(message, required, tag = 8)]
    present_ttl: PeriodRecord,
    #[prost(int32, tag = 9)]
    request_units_per_second: i32,
    #[prost(bool, tag = 10)]
    key_only_events: bool,
    #[prost(message, required, tag = 11)]
    event_retention: prost_types::Duration,
    #[prost(uint64, tag = 12)]
    revision: u64,
    #[prost(bool, tag = 13)]
    restoring: bool,
    #[prost(message, optional, tag = 14)]
    expire_at_path: Option<PathRecord>,
    /// The number of the shard that has this copy, and that of the container's last shard.
    #[prost(uint32, tag = 15)]
    shard: u32,
    #[prost(uint32, tag = 16)]
    last_shard: u32,
    #[prost(message, repeated, tag = 17)]
    indexes: Vec<SecondaryIndexRecord>,
    #[prost(string, tag = 18)]
    definition: String,
    #[prost(uint32, tag = 20)]
    change_feed: u32,
    #[prost(message, optional, tag = 21)]
    feed_pass: Option<PassRecord>,
}

#[derive(Clone, PartialEq, Message)]
struct PathRecord {
    #[prost(string, tag = 1)]
    text: String,
    #[prost(string, repeated, tag = 2)]
    names: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
struct EpochRecord {
    #[prost(fixed64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    revision: u64,
    #[prost(uint64, tag = 3)]
    sequence: u64,
}

#[derive(Clone, PartialEq, Message)]
struct PeriodRecord {
    #[prost(sint32, tag = 1)]
    default_ttl: i32,
    #[prost(int64, tag = 2)]
    start: i64,
    #[prost(int64, tag = 3)]
    end: i64,
    /// Absent if it judges every revision.
    #[prost(uint64, optional, tag = 4)]
    last_revision: Option<u64>,
}

impl From<&Settings> for SettingsRecord {
    fn from(settings: &Settings) -> Self {
        let epoch = |&Epoch { id, revision, sequence }| EpochRecord { id, revision, sequence };
        let period = |&Period { default, start, end, last_revision }| PeriodRecord {
            default_ttl: default.map_or(0, Ttl::seconds),
            start: start.0,
            end: end.0,
            last_revision: (last_revision < Revision::MAX).then_some(last_revision),
        };
        let path =
            |PropertyPath { text, names }: &PropertyPath| PathRecord { text: text.clone(), names: names.clone() };
        Self {
            required_features: Vec::from_iter(
                (settings.change_feed != ChangeFeed::Off).then(|| CHANGE_FEED.to_owned()),
            ),
            name: settings.name.container.to_string(),
            shard: settings.name.number.into(),
            last_shard: u32::from(settings.schema.shard_count) - 1,
            key_paths: settings.schema.key_paths.iter().map(path).collect(),
            expire_at_path: settings.schema.expire_at_path.as_ref().map(path),
            create_time: settings.create_time.0,
            first_epoch: settings.epochs.first,
            later_epochs: settings.epochs.later.iter().map(epoch).collect(),
            past_ttls: settings.policy.past.iter().map(period).collect(),
            present_ttl: period(&settings.policy.present),
            request_units_per_second: settings.throughput.per_second(),
            key_only_events: settings.key_only_events,
            event_retention: settings.event_retention.try_into().unwrap_or_default(),
            change_feed: settings.change_feed as u32,
            feed_pass: settings.feed_pass.as_ref().map(Into::into),
            revision: settings.revision,
            restoring: settings.restoring,
            indexes: settings.indexes.iter().map(Into::into).collect(),
            definition: settings.definition.to_string(),
        }
    }
}

impl TryFrom<SettingsRecord> for Settings {
    type Error = Error;

    fn try_from(record: SettingsRecord) -> Result<Self> {
        if let Some(feature) = record.required_features.iter().find(|feature| !FEATURES.contains(&feature.as_str())) {
            let (name, feature) = (quote(&record.name), quote(feature));
            let message = format!("the container {name} uses {feature}, which this program lacks; upgrade lapsedb");
            return Err(Error::new(Reason::UnsupportedFeature, message));
        }
        let epoch = |EpochRecord { id, revision, sequence }| Epoch { id, revision, sequence };
        let period = |PeriodRecord { default_ttl, start, end, last_revision }| Period {
            default: Ttl::new(default_ttl).ok(),
            start: Timestamp(start),
            end: Timestamp(end),
            last_revision: last_revision.unwrap_or(Revision::MAX),
        };
        if record.key_paths.is_empty() || record.shard > record.last_shard || record.last_shard >= u8::MAX.into() {
            return Err(Error::damaged("a container has no key path, or no such shard"));
        }
        let path = |PathRecord { text, names }| PropertyPath { text, names };
        let schema = Schema {
            key_paths: record.key_paths.into_iter().map(path).collect(),
            expire_at_path: record.expire_at_path.map(path),
            shard_count: record.last_shard as u8 + 1,
        };
        Ok(Self {
            name: ShardName { container: record.name.into(), number: record.shard as u8 },
            schema: schema.into(),
            create_time: Timestamp(record.create_time),
            epochs: Epochs { first: record.first_epoch, later: record.later_epochs.into_iter().map(epoch).collect() },
            policy: Policy {
                past: record.past_ttls.into_iter().map(period).collect(),
                present: period(record.present_ttl),
            },
            throughput: Throughput::new(record.request_units_per_second).map_err(Error::damaged)?,
            key_only_events: record.key_only_events,
            event_retention: record.event_retention.try_into().map_err(Error::damaged)?,
            change_feed: *FEEDS
                .get(record.change_feed as usize)
                .ok_or_else(|| Error::damaged("a change feed of no known kind"))?,
            feed_pass: record.feed_pass.map(Into::into),
            revision: record.revision,
            restoring: record.restoring,
            indexes: record.indexes.into_iter().map(TryInto::try_into).collect::<Result<_>>()?,
            definition: record.definition.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_field_is_ignored_and_an_unknown_feature_is_refused() {
        let schema = Schema::new(&["/a", "/'b/c'"], Some("/at"), 64).unwrap();
        let policy = Policy::new(Some(Ttl::NEVER), Timestamp(1)).changed(None, Timestamp(2), 3);
        let settings = Settings::new("c#63".into(), schema.into(), policy, 7, Timestamp(1));
        let mut bytes = SettingsRecord::from(&settings).encode_to_vec();
        prost::encoding::string::encode(999, &"from a later release".to_owned(), &mut bytes);
        let record = SettingsRecord::decode(&bytes[..]).unwrap();
        assert_eq!(Settings::try_from(record.clone()).unwrap(), settings);

        let refusal = Settings::try_from(SettingsRecord { required_features: vec!["teleports".into()], ..record });
        assert!(refusal.unwrap_err().to_string().contains(r#"the container "c" uses "teleports""#));
    }
}
