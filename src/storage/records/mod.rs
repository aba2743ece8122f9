//! What is stored, in format 2: Protocol Buffers messages of storage's own.
//!
//! The model's types are converted to and from these, so the model is free to change. To keep every
//! stored record readable:
//!
//! - Never change or reuse a field's number or type.
//! - A new field's zero must mean what its absence meant. It then needs no new format.
//! - If a program that ignored the field would give wrong answers, also name a feature for it in
//!   the settings' `required_features`. Older programs then refuse that container.
//!
//! Times are milliseconds since the Unix epoch. A TTL of zero stands for none.

mod feed;
mod index;
mod item;
mod position;
mod settings;
mod shard;
mod subscription;

use prost::Message;

pub use self::{
    feed::FeedEntryRecord,
    index::EntriesRecord,
    item::{EventRecord, HeaderRecord, LeaseRecord},
    settings::SettingsRecord,
    shard::{ShardRecord, StateRecord},
    subscription::SubscriptionRecord,
};
use crate::model::{Error, Result};

pub fn decode<R: Message + Default>(bytes: &[u8]) -> Result<R> {
    R::decode(bytes).map_err(Error::damaged)
}
