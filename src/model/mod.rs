//! What LapseDB stores, and the rules that it follows.
//!
//! Everything here is pure: no I/O and no clock. Time is an argument. Each type checks its input
//! once, when it is made, so the layers above never check again.

mod budget;
mod cursor;
mod document;
mod epoch;
mod error;
mod feed;
mod item;
pub(crate) mod json;
mod key;
pub mod limits;
mod name;
mod operation;
pub mod patch;
mod path;
mod policy;
mod postdating;
mod reason;
mod rid;
mod schema;
mod secondary;
mod settings;
mod shard;
mod span;
mod state;
mod subscription;
mod time;
mod timeline;
mod ttl;

pub use budget::{Budget, RequestUnits, RetryQueue, Throughput};
pub use cursor::{AckId, Cursor, Start};
pub use document::{Body, Document};
pub use epoch::{Epoch, Epochs, Etag, Revision, Sequence};
pub use error::{Error, Result, quote};
pub use feed::{Cause, Change, ChangeFeed, ChangeLog, Feed, FeedEntry, Version};
pub use item::{Damage, DeadlineSource, ENVELOPE_BYTES, Event, Expiration, Header, Item};
pub use key::{Address, ItemKey, PartitionKey, prefixed};
pub use name::{DEFAULT_DATABASE, Name, ShardName};
pub use operation::{Action, Operation, Outcome, Predicate, Skipped, WriteOptions};
pub use path::{IndexPath, PathStep, PropertyPath};
pub use policy::{Index, Period, Policy, Position};
pub use postdating::{Postdating, postdating_step};
pub use reason::{Kind, Reason};
pub use rid::{ContainerRid, DatabaseRid, ItemRid, OfferRid};
pub use schema::Schema;
pub use secondary::{IndexDefinition, IndexState, Pass, SecondaryIndex};
pub use settings::{DEFAULT_RETENTION, NewContainer, Settings, SettingsUpdate};
pub use shard::Shard;
pub use span::KeySpan;
pub use state::{Items, Log, State};
pub use subscription::{
    DeadLetterPass, DeadLetters, Filter, Lease, PushSecret, PushTarget, Subscription, SubscriptionOptions,
    SubscriptionUpdate,
};
pub use time::{Timestamp, checked_duration};
pub use timeline::{Probation, Reading, Step, Timeline};
pub use ttl::Ttl;
