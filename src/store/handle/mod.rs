//! The handle: the store's operations as async methods of [`Store`], one file for each group.

mod admin;
mod backup;
mod items;
mod query;
mod stats;
mod store;
mod watch;
mod workers;

pub use self::{
    backup::Backup,
    items::PendingWrite,
    query::QueryRequest,
    stats::{Forecast, Stats, SubscriptionStats},
    store::Store,
    watch::{Filter, Start, Watch},
    workers::{Delivery, PullRequest, Pulled},
};
