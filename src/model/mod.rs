//! What LapseDB stores, and the rules that it follows.
//!
//! Everything here is pure: no I/O and no clock. Time is an argument. Each type checks its input
//! once, when it is made, so the layers above never check again.

mod budget;
mod container;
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
mod reason;
mod subscription;
mod time;
mod timeline;
mod ttl;

pub use budget::{Budget, RequestUnits, Throughput};
pub use container::{Container, Log, Settings, SettingsUpdate};
pub use document::{Body, Document};
pub use epoch::{AckId, Cursor, Epochs};
pub use error::{Error, Result, quote};
pub use item::{DeadlineSource, Event, Expiration, Header, Item, Revision, Sequence};
pub use key::{Address, ItemKey, Name, PartitionKey, PartitionKeyPath};
pub use operation::{Action, Operation, Outcome};
pub use policy::{Index, Policy, Position};
pub use reason::{Kind, Reason};
pub use subscription::{Lease, Subscription};
pub use time::{Timestamp, checked_duration};
pub use timeline::{Reading, Step, Timeline};
pub use ttl::Ttl;
