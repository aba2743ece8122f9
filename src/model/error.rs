//! The one error type, divided by what the caller should do about it.

use std::{fmt, time::Duration};

use super::{
    limits,
    reason::{Kind, Reason},
};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A refusal or a fault, with a sentence for people and a reason for programs.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    reason: Reason,
    message: String,
    metadata: Vec<(&'static str, String)>,
    retry_delay: Option<Duration>,
    scope: Scope,
}

/// What an error of the server's own affects.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Scope {
    /// All the work that met it.
    Any,
    OneItem,
    /// Nothing: the work is to be done again by a thread that may be held up.
    SlowPath,
}

impl Error {
    pub(crate) fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            reason,
            message: message.into(),
            metadata: Vec::new(),
            retry_delay: None,
            scope: Scope::Any,
        }))
    }

    pub(crate) fn exhausted(reason: Reason, message: impl Into<String>, delay: Duration) -> Self {
        let mut error = Self::new(reason, message);
        error.0.retry_delay = Some(delay);
        error
    }

    pub fn overloaded(cause: &str) -> Self {
        let message = format!("the server is overloaded ({cause}); retry shortly");
        Self::exhausted(Reason::Overloaded, message, Duration::from_millis(100))
    }

    pub fn disk_full() -> Self {
        let message = "the server's disk is full; delete items or free space, then retry";
        Self::exhausted(Reason::DiskFull, message, Duration::from_secs(1))
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        self.is(Reason::DiskFull)
    }

    pub fn shutting_down() -> Self {
        let message = "the server is shutting down; retry when it is back";
        Self::new(Reason::ShuttingDown, message)
    }

    pub fn timed_out() -> Self {
        Self::new(Reason::DeadlineExceeded, "the call's deadline passed")
    }

    pub fn uncertain(cause: impl fmt::Display) -> Self {
        let message = format!("the commit failed ({cause}), and may or may not have been applied; retry with an etag");
        Self::new(Reason::CommitUncertain, message)
    }

    /// For what only a bug can bring about.
    pub fn internal(cause: impl fmt::Display) -> Self {
        Self::new(Reason::InternalError, format!("the server has a bug ({cause}); please report it"))
    }

    /// Tells a thread that must not be held up to pass the work to one that may be. No user sees it.
    pub(crate) fn slow_path() -> Self {
        let mut error = Self::new(Reason::InternalError, "the work belongs on the slow path");
        error.0.scope = Scope::SlowPath;
        error
    }

    pub(crate) fn is_slow_path(&self) -> bool {
        self.0.scope == Scope::SlowPath
    }

    /// Only for stored data that fails a checksum, is missing, or contradicts itself.
    pub fn damaged(cause: impl fmt::Display) -> Self {
        let message = format!("stored data is damaged ({cause}); restore from a backup");
        Self::new(Reason::DataDamaged, message)
    }

    pub fn item_damaged(id: &str) -> Self {
        let message = format!(
            "the stored JSON of the item {} is damaged; overwrite it, delete it or restore a backup, \
             or list and query with skip_damaged",
            quote(id)
        );
        let mut error = Self::new(Reason::DataDamaged, message).with("id", id);
        error.0.scope = Scope::OneItem;
        error
    }

    pub fn item_not_found() -> Self {
        let message = "there is no item with this id and partition key, or it has expired";
        Self::new(Reason::ItemNotFound, message)
    }

    pub fn container_not_found(name: &str) -> Self {
        let message = format!("there is no container {}; create it first", quote(name));
        Self::new(Reason::ContainerNotFound, message)
    }

    pub fn too_many_indexes() -> Self {
        Self::new(Reason::TooManyIndexes, format!("a container can have {} indexes; delete one first", limits::INDEXES))
    }

    pub fn filter_needs_item() -> Self {
        let message = "a filter that reads an item's properties cannot go with key_only_events; \
            filter on c.id, c._ts or c.ttl, or keep whole items";
        Self::new(Reason::FilterNeedsItem, message)
    }

    pub fn container_recreated() -> Self {
        Self::new(Reason::ContainerRecreated, "the container was recreated with other paths or shards; retry")
    }

    /// The refusal of a TTL change, with the number of items if they have been counted.
    pub fn would_expire(count: Option<u64>) -> Self {
        let items = match count {
            Some(1) => "1 live item".to_owned(),
            Some(count) => format!("{count} live items"),
            None => "live items".to_owned(),
        };
        let error =
            Self::new(Reason::WouldExpireItems, format!("this would expire {items} at once; set force to go ahead"));
        count.into_iter().fold(error, |error, count| error.with("expiring_item_count", count))
    }

    pub fn stale_etag(what: &str) -> Self {
        let message = format!("the {what} has changed since this etag was read; read it again");
        Self::new(Reason::EtagMismatch, message)
    }

    pub fn with(mut self, key: &'static str, value: impl ToString) -> Self {
        self.0.metadata.push((key, value.to_string()));
        self
    }

    /// Says which operation of a batch failed.
    pub fn in_operation(mut self, index: usize) -> Self {
        self.0.message = format!("operation {index}: {}", self.0.message);
        self.with("operation", index)
    }

    /// The message, cut to fit a status: that travels in headers, twice over and escaped, and clients
    /// allow those 8 KiB.
    pub(crate) fn message(&self) -> &str {
        &self.0.message[..self.0.message.floor_char_boundary(1024)]
    }

    pub fn kind(&self) -> Kind {
        self.0.reason.kind()
    }

    /// The reason as programs see it, such as `ITEM_NOT_FOUND`.
    pub fn reason(&self) -> &'static str {
        self.0.reason.into()
    }

    pub(crate) fn is(&self, reason: Reason) -> bool {
        self.0.reason == reason
    }

    pub fn metadata(&self) -> &[(&'static str, String)] {
        &self.0.metadata
    }

    pub fn retry_delay(&self) -> Option<Duration> {
        self.0.retry_delay
    }

    /// Whether storage failed, as opposed to one request being refused.
    pub fn is_fault(&self) -> bool {
        self.0.scope != Scope::OneItem
            && matches!(self.kind(), Kind::Unavailable | Kind::Uncertain | Kind::Internal | Kind::DataLoss)
    }
}

/// A user's text as it may appear in a message: escaped, and short.
pub fn quote(text: &str) -> String {
    const SHOWN_CHARACTERS: usize = 64;
    match text.char_indices().nth(SHOWN_CHARACTERS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
