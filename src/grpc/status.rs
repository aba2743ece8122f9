//! The one way from an error to a gRPC status.

use std::collections::HashMap;

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::{
    model::{Error, Kind},
    proto,
};

fn code(error: &Error) -> Code {
    match error.kind() {
        Kind::Invalid => Code::InvalidArgument,
        Kind::NotFound => Code::NotFound,
        Kind::Exists => Code::AlreadyExists,
        Kind::Conflict => Code::Aborted,
        Kind::Precondition => Code::FailedPrecondition,
        Kind::Trimmed => Code::OutOfRange,
        Kind::Exhausted => Code::ResourceExhausted,
        Kind::Unauthenticated => Code::Unauthenticated,
        Kind::Denied => Code::PermissionDenied,
        Kind::Unimplemented => Code::Unimplemented,
        Kind::TimedOut => Code::DeadlineExceeded,
        Kind::Internal => Code::Internal,
        Kind::Unavailable => Code::Unavailable,
        Kind::Uncertain => Code::Unknown,
        Kind::DataLoss => Code::DataLoss,
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let metadata: HashMap<_, _> =
            error.metadata().iter().map(|(key, value)| ((*key).to_owned(), value.clone())).collect();
        let mut details = ErrorDetails::with_error_info(error.reason(), "lapsedb", metadata);
        if error.retry_delay().is_some() {
            details.set_retry_info(error.retry_delay());
        }
        Self::with_error_details(code(&error), error.message(), details)
    }
}

impl From<Error> for proto::WriteError {
    fn from(error: Error) -> Self {
        Self {
            code: code(&error).into(),
            reason: error.reason().to_owned(),
            message: error.message().to_owned(),
            retry_delay: error.retry_delay().map(super::convert::duration),
        }
    }
}
