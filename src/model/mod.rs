//! What LapseDB stores, and the rules that it follows.
//!
//! Everything here is pure: no I/O and no clock. Time is an argument. Each type checks its input
//! once, when it is made, so the layers above never check again.

mod budget;
mod document;
mod epoch;
mod error;
mod item;
pub(crate) mod json;
mod key;
pub mod limits;
mod operation;
pub mod patch;
mod policy;
mod postdating;
mod reason;
mod settings;
mod shard;
mod state;
mod subscription;
mod time;
mod timeline;
mod ttl;

pub use budget::{Budget, RequestUnits, Throughput};
pub use document::{Body, Document};
pub use epoch::{AckId, Cursor, Epoch, Epochs, Revision, Sequence};
pub use error::{Error, Result, quote};
pub use item::{Damage, DeadlineSource, Event, Expiration, Header, Item};
pub use key::{Address, ItemKey, Name, PartitionKey, PartitionKeyPath};
pub use operation::{Action, Operation, Outcome};
pub use policy::{Index, Period, Policy, Position};
pub use postdating::{Postdating, countdown_start};
pub use reason::{Kind, Reason};
pub use settings::{NewContainer, Settings, SettingsUpdate};
pub use shard::Shard;
pub use state::{Items, Log, State};
pub use subscription::{Lease, Subscription};
pub use time::{Timestamp, checked_duration};
pub use timeline::{Probation, Reading, Step, Timeline};
pub use ttl::Ttl;
