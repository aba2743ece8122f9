//! Keeps other sites' pages from reading or changing anything through a visitor's browser.
//!
//! Such a page can send requests here, but they carry its `Origin`. It can also point its own name
//! at this address, which makes the origins equal; then the `Host` gives it away. A server that needs a
//! secret may go by any name, since a page under another name does not have that.

use std::net::IpAddr;

use http::{HeaderMap, Uri, header, uri::Authority};

use crate::model::{Error, Reason, Result};

pub fn check_host(uri: &Uri, headers: &HeaderMap, needs_secret: bool) -> Result<()> {
    let values = |name| headers.get_all(name).iter().map(|value| value.to_str().unwrap_or_default());
    // HTTP/2 names the host in the URI, HTTP/1 in a header, and a request may do both.
    let hosts: Vec<_> = uri.authority().map(Authority::as_str).into_iter().chain(values(header::HOST)).collect();
    let all_hosts = |test: &dyn Fn(&str) -> bool| !hosts.is_empty() && hosts.iter().all(|host| test(host));

    if !needs_secret && !all_hosts(&is_loopback) {
        let message = "an address that needs no token or key of its own answers only as localhost or a loopback address, such as 127.0.0.1";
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
