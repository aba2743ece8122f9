//! LapseDB stores JSON items with Azure Cosmos DB's time-to-live rules, and streams every expiry.
//!
//! The library starts the server inside a program or a test, and has the generated clients:
//!
//! ```
//! use std::time::Duration;
//!
//! use lapsedb::proto::{admin_service_client::AdminServiceClient, item_service_client::ItemServiceClient, *};
//! use lapsedb::{Config, ManualClock, Server};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let clock = ManualClock::default();
//! let server = Server::start(Config::for_test(&clock)).await?;
//! let mut admin = AdminServiceClient::connect(server.endpoint()).await?;
//! let mut items = ItemServiceClient::connect(server.endpoint()).await?;
//!
//! let (container, ninety_days) = ("trials".to_owned(), 90 * 24 * 60 * 60);
//! let create = CreateContainerRequest { container: container.clone(), default_time_to_live: Some(ninety_days), ..Default::default() };
//! admin.create_container(create).await?;
//! items.create_item(CreateItemRequest { container: container.clone(), json: r#"{"id":"a"}"#.into() }).await?;
//!
//! clock.advance(Duration::from_secs(ninety_days as u64));
//! let gone = items.get_item(GetItemRequest { container, id: "a".into(), partition_key: None }).await;
//! assert_eq!(gone.unwrap_err().code(), tonic::Code::NotFound);
//! server.stop().await;
//! # Ok(())
//! # }
//! ```

// Imports point one way: cli, server, console, cosmos, grpc, service, push, check, store, migrate, storage. All may use the rest.
mod access;
mod check;
#[doc(hidden)]
pub mod cli;
mod clock;
mod console;
mod cosmos;
mod grpc;
mod migrate;
mod model;
mod parallel;
pub mod proto;
mod push;
mod query;
mod quota;
mod server;
mod service;
#[cfg(test)]
mod simulation;
mod storage;
mod store;
mod tls;

pub use clock::{Clock, ManualClock};
pub use model::Error;
pub use server::{Backend, Config, Server};
pub use tls::TlsFiles;
