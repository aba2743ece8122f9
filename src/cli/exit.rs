//! Turns an error into a message and an exit code.

use std::error::Error as _;

use tonic::{Code, Status};

use crate::model::Error;

/// `docs/cli.md` lists these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The reader of standard output closed it, as `head` does. That is not a failure.
    PipeClosed = 0,
    Failed = 1,
    Invalid = 2,
    NotFound = 3,
    Conflict = 4,
    Refused = 5,
    Denied = 6,
    Unavailable = 7,
    RecordsRejected = 8,
    CursorTrimmed = 9,
    Interrupted = 130,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Failure {
    exit: Exit,
    message: String,
}

impl Exit {
    pub fn because(self, message: impl Into<String>) -> anyhow::Error {
        Failure { exit: self, message: message.into() }.into()
    }

    pub fn of(error: &anyhow::Error) -> Self {
        if let Some(failure) = error.downcast_ref::<Failure>() {
            failure.exit
        } else if let Some(status) = error.downcast_ref::<Status>() {
            Self::of_status(status)
        } else if let Some(error) = error.downcast_ref::<Error>() {
            Self::of_status(&error.clone().into())
        } else {
            Self::Failed
        }
    }

    fn of_status(status: &Status) -> Self {
        match status.code() {
            // Only a status that the client's transport created has a source.
            _ if status.source().is_some() => Self::Unavailable,
            // The server's own errors carry details, so the network or a proxy cut this stream.
            Code::Internal | Code::Unknown if status.details().is_empty() => Self::Unavailable,
            Code::InvalidArgument => Self::Invalid,
            Code::NotFound => Self::NotFound,
            Code::AlreadyExists | Code::Aborted => Self::Conflict,
            Code::FailedPrecondition => Self::Refused,
            Code::Unauthenticated | Code::PermissionDenied => Self::Denied,
            Code::Unavailable | Code::ResourceExhausted | Code::DeadlineExceeded | Code::Cancelled => Self::Unavailable,
            Code::OutOfRange => Self::CursorTrimmed,
            _ => Self::Failed,
        }
    }
}

/// The error and its causes, in one line.
pub fn explain(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        let Some(status) = cause.downcast_ref::<Status>() else {
            parts.push(cause.to_string());
            continue;
        };
        parts.push(match status.code() {
            _ if status.source().is_some() => format!("the connection failed: {}", error.root_cause()),
            Code::Unauthenticated => format!("{} (set LAPSEDB_TOKEN or --token-file)", status.message()),
            code if status.message().is_empty() => code.description().to_owned(),
            _ => status.message().to_owned(),
        });
        break;
    }
    parts.join(": ")
}
