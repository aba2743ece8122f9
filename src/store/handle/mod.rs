//! The handle: the store's operations as async methods of [`Store`], one file for each group.

mod admin;
mod backlog;
mod backup;
mod bulk;
mod feed;
mod filters;
mod forecast;
mod items;
mod query;
mod reads;
mod stats;
mod store;
mod watch;
mod workers;

#[cfg(test)]
pub use self::feed::FeedRead;
pub use self::{
    backlog::Peeked,
    backup::Backup,
    bulk::PendingWrites,
    feed::{FeedRequest, FeedWatch},
    forecast::Forecast,
    query::QueryRequest,
    reads::Found,
    stats::{Stats, SubscriptionStats},
    store::Store,
    watch::{Watch, WatchRequest},
    workers::{Delivery, PullRequest, Pulled},
};
