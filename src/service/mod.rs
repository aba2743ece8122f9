//! One method for each operation, with all that every front must do: access, audit, limits, deadlines,
//! paging and metrics.
//!
//! A front hands each call to [`Service::serve`], and gets a [`Call`] with its caller in it. The store
//! can be reached only through what a call gives for a role and a container, such as
//! [`Call::reader`] or [`Call::admin`]. So a front cannot forget a check.

mod admin;
mod audit;
mod backup;
mod bulk;
mod call;
mod catalog;
mod expirations;
mod feed;
mod indexes;
mod items;
mod memory;
mod metrics;
mod monitor;
mod outbox;
mod paging;
mod serve;
mod stream;
mod subscriptions;
mod write;

pub use self::{
    admin::{ContainerOptions, TtlChange},
    bulk::{BulkReply, BulkRequest},
    call::{Arrival, Call, Service},
    catalog::{Catalog, Database, database_not_found},
    expirations::{LeaseChange, PullOptions, StartOptions, WatchOptions},
    feed::FeedOptions,
    items::Writer,
    outbox::Connection,
    paging::PageRequest,
    serve::{Credentials, Origin, Reply},
    subscriptions::SubscriptionRequest,
    write::{Addressed, Write, WriteRequest},
};
pub use crate::store::{Delivery, KeyFilter, Peeked, SubscriptionStats};
