//! Why a post failed.

use std::time::Duration;

/// Its text is stored as the expiration's reason and logged. So it is one of these fixed sentences, and
/// can carry nothing that an endpoint said.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Cause {
    #[error("the endpoint is not one that this server may call; see --push-allow")]
    NotAllowed,
    #[error("the endpoint's name has no address that may be called")]
    ForbiddenAddress,
    #[error("the endpoint's name was not found")]
    UnknownHost,
    #[error("the endpoint could not be reached")]
    Unreachable,
    #[error("TLS with the endpoint failed; check its certificate")]
    Tls,
    #[error("the endpoint did not answer in time")]
    TimedOut,
    #[error("the endpoint closed the connection, or did not answer in HTTP")]
    Broken,
    #[error("the endpoint answered with a redirect, which is not followed")]
    Redirect,
    #[error("the endpoint refused the request")]
    Refused,
    #[error("the endpoint answered with a server error")]
    ServerError,
    #[error("the message could not be signed; set push_secret again")]
    Unsigned,
    #[error("the server stopped before the endpoint answered")]
    Stopped,
    #[error("the subscription stopped pushing before this was posted")]
    NoEndpoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Failure {
    pub cause: Cause,
    /// The least time until the next attempt.
    pub delay: Duration,
    /// Whether a post of any other event would be likely to fail too.
    pub is_outage: bool,
}

/// For a post that got no reply.
impl From<Cause> for Failure {
    fn from(cause: Cause) -> Self {
        Self { cause, delay: Duration::ZERO, is_outage: true }
    }
}
