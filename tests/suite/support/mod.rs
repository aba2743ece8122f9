//! Servers and clients for the tests.

mod client;
mod feed;
pub mod format1;
mod node;
mod postgres;
mod process;
mod raw;
mod receiver;

use std::time::Duration;

use tonic::{Code, Status};
use tonic_types::StatusExt;

pub use self::{
    client::Client,
    node::Node,
    postgres::{borrow_database, connect, new_database},
    process::{Process, lapsedb},
    raw::{RawCall, RawClient, fetch, frame, framed},
    receiver::{Post, Receiver, SECRET},
};

/// How long a test waits for something that should happen at once. It only ends a failing test.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits for background work: asks until there is an answer.
pub async fn eventually<T>(what: &str, mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    let answer = async {
        loop {
            match ask().await {
                Some(answer) => return answer,
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    };
    tokio::time::timeout(PATIENCE, answer).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Asserts a call's code and `ErrorInfo` reason, and returns its status.
#[track_caller]
pub fn refused<T>(outcome: Result<T, Status>, code: Code, reason: &str) -> Status {
    let Err(status) = outcome else { panic!("expected {reason}, but the call succeeded") };
    let info = status.get_details_error_info().unwrap_or_else(|| panic!("no ErrorInfo in {status:?}"));
    assert_eq!((status.code(), &*info.reason), (code, reason), "{}", status.message());
    status
}

/// A value from a status's `ErrorInfo`.
pub fn metadata(status: &Status, key: &str) -> String {
    status.get_details_error_info().unwrap().metadata[key].clone()
}

pub fn seconds(seconds: i64) -> Option<prost_types::Duration> {
    Some(prost_types::Duration { seconds, nanos: 0 })
}

pub fn millis(time: Option<prost_types::Timestamp>) -> i64 {
    let time = time.expect("a time");
    time.seconds * 1000 + i64::from(time.nanos) / 1_000_000
}

/// An item with an id, and perhaps a `ttl`.
pub fn item(id: impl std::fmt::Display, ttl: Option<i32>) -> String {
    ttl.map_or_else(|| format!(r#"{{"id":"{id}"}}"#), |ttl| format!(r#"{{"id":"{id}","ttl":{ttl}}}"#))
}

/// An item of exactly `bytes` bytes.
pub fn sized(id: impl std::fmt::Display, bytes: usize) -> String {
    let head = format!(r#"{{"id":"{id}","pad":""#);
    format!(r#"{head}{}"}}"#, "x".repeat(bytes - head.len() - 2))
}
