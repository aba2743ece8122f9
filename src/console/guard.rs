//! Keeps other sites' pages from reading or changing anything through a visitor's browser.
//!
//! Such a page can send requests here, but they carry its `Origin`. It can also point its own name
//! at this address, which makes the origins equal; then the `Host` gives it away. A server with
//! tokens may go by any name, since a page under another name cannot reach the console's token.

use std::net::IpAddr;

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, header, uri::Authority};

use super::failure::Failure;
use crate::{
    model::{Error, Reason, Result},
    service::Service,
};

/// With no trusted type to be had, the browser itself refuses to turn any text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none'";

const HEADERS: [(&str, &str); 6] = [
    ("cache-control", "no-store"),
    ("content-security-policy", POLICY),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
];

pub async fn guard(State(service): State<Service>, request: Request, next: Next) -> Response {
    let mut response = match check(&request, service.tokens().are_required()) {
        Ok(()) => next.run(request).await,
        Err(error) => Failure::from(error).into_response(),
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn check(request: &Request, has_tokens: bool) -> Result<()> {
    let values = |name| request.headers().get_all(name).iter().map(|value| value.to_str().unwrap_or_default());
    // HTTP/2 names the host in the URI, HTTP/1 in a header, and a request may do both.
    let hosts: Vec<_> =
        request.uri().authority().map(Authority::as_str).into_iter().chain(values(header::HOST)).collect();
    let all_hosts = |test: &dyn Fn(&str) -> bool| !hosts.is_empty() && hosts.iter().all(|host| test(host));

    if !has_tokens && !all_hosts(&is_loopback) {
        let message = "a server without --tokens answers only as localhost or a loopback address, such as 127.0.0.1";
        return Err(Error::new(Reason::ForeignHost, message));
    }
    // Either scheme, since a proxy may provide the TLS.
    let is_own = |origin: &str| {
        let authority = origin.strip_prefix("http://").or_else(|| origin.strip_prefix("https://"));
        authority.is_some_and(|authority| all_hosts(&|host| host.eq_ignore_ascii_case(authority)))
    };
    if !values(header::ORIGIN).all(is_own) {
        let message =
            "the request's Origin is not this server; a proxy in front must pass the Host header on unchanged";
        return Err(Error::new(Reason::ForeignOrigin, message));
    }
    Ok(())
}

fn is_loopback(authority: &str) -> bool {
    authority.parse::<Authority>().is_ok_and(|authority| {
        let address = authority.host().trim_matches(['[', ']']).parse::<IpAddr>();
        authority.host().eq_ignore_ascii_case("localhost")
            || address.is_ok_and(|address| address.to_canonical().is_loopback())
    })
}
