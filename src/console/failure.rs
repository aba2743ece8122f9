//! An error as JSON, under the HTTP status that `google.rpc.Code` gives for it.

use std::collections::BTreeMap;

use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};
use serde_json::{Value, json};

use crate::model::{Error, Kind};

pub struct Failure(pub Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl Failure {
    pub fn json(&self) -> Value {
        let (Self(error), code) = (self, self.0.kind().code_name());
        let metadata: BTreeMap<_, _> = error.metadata().iter().cloned().collect();
        let mut json =
            json!({ "code": code, "message": error.message(), "reason": error.reason(), "metadata": metadata });
        if let Some(delay) = error.retry_delay() {
            json["retryDelay"] = format!("{}s", delay.as_secs_f64()).into();
        }
        json!({ "error": json })
    }

    fn status(&self) -> StatusCode {
        match self.0.kind() {
            Kind::Invalid | Kind::Precondition | Kind::Trimmed => StatusCode::BAD_REQUEST,
            Kind::Unauthenticated => StatusCode::UNAUTHORIZED,
            Kind::Denied => StatusCode::FORBIDDEN,
            Kind::NotFound => StatusCode::NOT_FOUND,
            Kind::Exists | Kind::Conflict => StatusCode::CONFLICT,
            Kind::Exhausted => StatusCode::TOO_MANY_REQUESTS,
            Kind::Unimplemented => StatusCode::NOT_IMPLEMENTED,
            Kind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Kind::TimedOut => StatusCode::GATEWAY_TIMEOUT,
            Kind::Uncertain | Kind::Internal | Kind::DataLoss => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response =
            (self.status(), [(header::CONTENT_TYPE, "application/json")], self.json().to_string()).into_response();
        if self.0.kind() == Kind::Unauthenticated {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
