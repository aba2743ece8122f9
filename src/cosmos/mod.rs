//! Cosmos DB's REST protocol, as its SDKs speak it in gateway mode.
//!
//! This front only translates. A request's path becomes a `route`, whose `names` may be resource ids. Its signature
//! says who calls, and the [`Service`](crate::service::Service) decides all the rest. `front` picks the operation,
//! and `reply` gives each outcome Cosmos DB's status and headers.
//!
//! A container shows one partition key range, whatever its shards, and every query runs whole on the server.

mod account;
mod batch;
mod containers;
mod databases;
mod definition;
mod feed;
mod front;
mod items;
mod listing;
mod names;
mod offers;
mod query;
mod reply;
mod request;
mod route;

pub use front::Cosmos;
