//! Replies, and the one way from an error to Cosmos DB's status.

use std::fmt::Display;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde_json::json;

use super::route::Target;
use crate::model::{Error, Kind, Reason, RequestUnits};

/// Sub-statuses, which tell SDKs what to do next.
const KEY_MISMATCH: u16 = 1001;
const PARENT_NOT_FOUND: u16 = 1003;
/// The SDK reads the container again, and retries.
const STALE_CONTAINER: u16 = 1024;
const THROTTLED: u16 = 3200;

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub fn new(status: StatusCode, body: impl Into<Bytes>) -> Self {
        Self { status, headers: HeaderMap::with_capacity(12), body: body.into() }
    }

    /// A database, a container or an offer.
    pub fn resource(status: StatusCode, resource: &serde_json::Value) -> Self {
        let reply = Self::new(status, resource.to_string()).charged(RequestUnits::LOOKUP);
        resource["_etag"].as_str().into_iter().fold(reply, |reply, etag| reply.with("etag", etag))
    }

    /// A page of rows, each of which is JSON, under the member `list`.
    pub fn page(parent: impl Display, list: &str, rows: &[String], continuation: &str) -> Self {
        let (head, tail) = (format!(r#"{{"_rid":"{parent}","{list}":["#), format!(r#"],"_count":{}}}"#, rows.len()));
        let mut body =
            String::with_capacity(head.len() + rows.iter().map(|row| row.len() + 1).sum::<usize>() + tail.len());
        body += &head;
        for (index, row) in rows.iter().enumerate() {
            body.extend([if index == 0 { "" } else { "," }, row]);
        }
        let reply = Self::new(StatusCode::OK, body + &tail).with("x-ms-item-count", rows.len());
        if continuation.is_empty() { reply } else { reply.with("x-ms-continuation", continuation) }
    }

    pub fn with(mut self, name: &'static str, value: impl Display) -> Self {
        // Whatever comes from a user is encoded first, so every value is a valid one.
        if let Ok(value) = HeaderValue::from_maybe_shared(Bytes::from(value.to_string())) {
            self.headers.insert(HeaderName::from_static(name), value);
        }
        self
    }

    pub fn charged(self, charge: RequestUnits) -> Self {
        self.with("x-ms-request-charge", charge.rounded())
    }

    /// `target` is what was asked for, if that is known.
    pub fn failure(error: &Error, target: Option<Target>) -> Self {
        let (status, mut substatus) = status(error);
        if (error.is(Reason::ContainerNotFound) && !matches!(target, Some(Target::Container | Target::Offer)))
            || (error.is(Reason::DatabaseNotFound) && target != Some(Target::Database))
        {
            substatus = PARENT_NOT_FOUND;
        }
        let code = match status {
            StatusCode::PAYLOAD_TOO_LARGE => "RequestEntityTooLarge".to_owned(),
            _ => status.canonical_reason().unwrap_or_default().replace(' ', ""),
        };
        let body = json!({"code": code, "message": format!("{} ({})", error.message(), error.reason())});
        let reply = Self::new(status, body.to_string()).with("x-ms-substatus", substatus);
        retry_millis(error).into_iter().fold(reply, |reply, millis| reply.with("x-ms-retry-after-ms", millis))
    }
}

pub fn quoted(etag: &str) -> String {
    ["\"", etag, "\""].concat()
}

pub fn retry_millis(error: &Error) -> Option<u128> {
    error.retry_delay().map(|delay| delay.as_micros().div_ceil(1000).max(1))
}

/// With the sub-status, or zero for none. SDKs retry 410 and 503, and on 503 they send writes again.
pub fn status(error: &Error) -> (StatusCode, u16) {
    let is_any = |reasons: &[Reason]| reasons.iter().any(|reason| error.is(*reason));
    let status = match error.kind() {
        _ if is_any(&[Reason::InvalidPartitionKey, Reason::MissingPartitionKey, Reason::PartitionKeyMismatch]) => {
            return (StatusCode::BAD_REQUEST, KEY_MISMATCH);
        }
        _ if error.is(Reason::ContainerRecreated) => return (StatusCode::BAD_REQUEST, STALE_CONTAINER),
        _ if is_any(&[Reason::ItemTooLarge, Reason::BatchTooLarge, Reason::RequestTooLarge]) => {
            StatusCode::PAYLOAD_TOO_LARGE
        }
        _ if error.is(Reason::ConditionFailed) => StatusCode::PRECONDITION_FAILED,
        _ if error.is(Reason::UnknownMethod) => StatusCode::METHOD_NOT_ALLOWED,
        Kind::Invalid | Kind::Precondition | Kind::Trimmed => StatusCode::BAD_REQUEST,
        Kind::NotFound => StatusCode::NOT_FOUND,
        Kind::Exists => StatusCode::CONFLICT,
        Kind::Conflict => StatusCode::PRECONDITION_FAILED,
        Kind::Exhausted => return (StatusCode::TOO_MANY_REQUESTS, THROTTLED),
        Kind::Unauthenticated => StatusCode::UNAUTHORIZED,
        Kind::Denied | Kind::Unimplemented => StatusCode::FORBIDDEN,
        Kind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Kind::TimedOut => StatusCode::REQUEST_TIMEOUT,
        Kind::Uncertain | Kind::Internal | Kind::DataLoss => StatusCode::INTERNAL_SERVER_ERROR,
    };
    (status, 0)
}
