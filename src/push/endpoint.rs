//! One subscription's endpoint: its connections, and one post to it.
//!
//! The client follows no redirect and knows of no proxy.

use std::{
    error::Error as StdError,
    io,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use http::{Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{
    client::legacy::{
        self, Client,
        connect::{HttpConnector, dns},
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use rustls::{ClientConfig, RootCertStore};
use standardwebhooks::Webhook;
use tokio::{
    net::TcpStream,
    sync::Semaphore,
    time::{error::Elapsed, timeout},
};
use tower::{BoxError, ServiceExt, service_fn, util::BoxCloneSyncService};

use super::{
    failure::{Cause, Failure},
    guard::{Destination, Guard},
    message::Message,
};
use crate::{
    model::{Error, PushTarget, Result, limits},
    tls,
};

/// How many posts to one endpoint may be under way.
pub const CONCURRENCY: usize = 64;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Many servers close an idle connection after 5 seconds, and a post that crosses with that fails.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// The most that is read of a reply's head, and of its body.
const REPLY_BYTES: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(1);
/// A larger message is signed off the runtime's workers, where it would delay other calls.
const INLINE_SIGN_BYTES: usize = 64 << 10;
const SIGNING_THREADS: usize = 2;

type Connector = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

/// What all endpoints have in common.
pub struct Endpoints {
    guard: Arc<Guard>,
    tls: ClientConfig,
    signing: Arc<Semaphore>,
}

pub struct Endpoint {
    uri: Uri,
    signer: Arc<Webhook>,
    client: Client<Connector, Full<Bytes>>,
    signing: Arc<Semaphore>,
}

impl Endpoints {
    pub fn new(guard: Arc<Guard>) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        if !guard.allows_nothing() {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        let builder = ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions();
        let tls = builder.map_err(Error::internal)?.with_root_certificates(roots).with_no_client_auth();
        Ok(Self { guard, tls, signing: Arc::new(Semaphore::new(SIGNING_THREADS)) })
    }

    /// Every post goes through an endpoint from here. The target is checked again, since it may have been
    /// set on another node, before a restart or in a backup.
    pub fn open(&self, target: &PushTarget) -> Result<Endpoint, Cause> {
        let destination = self.guard.check(&target.endpoint).map_err(|_| Cause::NotAllowed)?;
        let signer = Arc::new(Webhook::new(&target.secret.0).map_err(|_| Cause::Unsigned)?);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(CONCURRENCY)
            .http1_max_buf_size(REPLY_BYTES)
            .build(self.connector(destination.clone()));
        Ok(Endpoint { uri: destination.uri, signer, client, signing: self.signing.clone() })
    }

    fn connector(&self, destination: Destination) -> Connector {
        // A lookup cannot be cancelled, so a silent name server would otherwise take every blocking thread.
        let (guard, lookups) = (self.guard.clone(), Arc::new(Semaphore::new(1)));
        let resolver = service_fn(move |name: dns::Name| {
            let (guard, destination) = (guard.clone(), destination.clone());
            let found = on_thread(lookups.clone(), move || resolve(&guard, &destination, name.as_str()));
            async { found.await.unwrap_or(Err(Cause::UnknownHost)).map(Vec::into_iter) }
        });
        let mut tcp = HttpConnector::new_with_resolver(resolver);
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // This is divided among the addresses, so that a dead one leaves time for the next.
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let https = HttpsConnectorBuilder::new().with_tls_config(self.tls.clone()).https_or_http().enable_http1();
        let https = https.wrap_connector(tcp);
        // The client finishes a connection even when its post has found another, so the handshake needs a limit too.
        Connector::new(service_fn(move |uri| {
            let connecting = https.clone().oneshot(uri);
            async { timeout(CONNECT_TIMEOUT, connecting).await? }
        }))
    }
}

impl Endpoint {
    /// The caller bounds the time that it takes.
    pub async fn post(&self, message: Message) -> Result<(), Failure> {
        let (uri, signer) = (self.uri.clone(), self.signer.clone());
        let request = if message.bytes() <= INLINE_SIGN_BYTES {
            message.sign(&signer, uri)
        } else {
            on_thread(self.signing.clone(), move || message.sign(&signer, uri)).await.flatten()
        };
        let reply = self.client.request(request.ok_or(Cause::Unsigned)?).await.map_err(|error| cause_of(&error))?;
        let (head, body) = reply.into_parts();
        // The body means nothing. It is read only so that the connection can be used again.
        let mut body = Limited::new(body, REPLY_BYTES);
        let _ = timeout(BODY_TIMEOUT, async { while let Some(Ok(_)) = body.frame().await {} }).await;

        let cause = match head.status.as_u16() {
            200..300 => return Ok(()),
            300..400 => Cause::Redirect,
            400..500 => Cause::Refused,
            _ => Cause::ServerError,
        };
        let asked = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok());
        let delay = asked.map_or(Duration::ZERO, |text| retry_after(text, SystemTime::now()));
        Err(Failure { cause, delay, is_outage: matches!(head.status.as_u16(), 429 | 502 | 503) })
    }
}

/// The addresses of `name` that may be called. It blocks.
fn resolve(guard: &Guard, destination: &Destination, name: &str) -> Result<Vec<SocketAddr>, Cause> {
    let found = (name, destination.port).to_socket_addrs().map_err(|_| Cause::UnknownHost)?;
    let allowed: Vec<_> = found.filter(|address| guard.may_call(destination, address.ip())).collect();
    if allowed.is_empty() { Err(Cause::ForbiddenAddress) } else { Ok(allowed) }
}

async fn on_thread<T: Send + 'static>(threads: Arc<Semaphore>, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let thread = threads.acquire_owned().await.ok()?;
    tokio::task::spawn_blocking(move || (work(), thread).0).await.ok()
}

fn cause_of(error: &legacy::Error) -> Cause {
    let mut next: Option<&(dyn StdError + 'static)> = Some(error);
    while let Some(each) = next {
        if let Some(cause) = each.downcast_ref::<Cause>() {
            return *cause;
        } else if each.is::<rustls::Error>() {
            return Cause::Tls;
        } else if each.is::<Elapsed>() {
            return Cause::Unreachable;
        }
        // An I/O error's `source` skips the error that it wraps.
        next = each.downcast_ref::<io::Error>().map_or(each.source(), |each| each.get_ref().map(|inner| inner as _));
    }
    if error.is_connect() { Cause::Unreachable } else { Cause::Broken }
}

/// Reads seconds or a date. Anything else asks for no wait.
fn retry_after(text: &str, now: SystemTime) -> Duration {
    let until = || httpdate::parse_http_date(text).ok()?.duration_since(now).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until).unwrap_or_default().min(limits::LEASE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_and_has_a_limit() {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(60);
        for (text, seconds) in [
            ("7", 7),
            ("Thu, 01 Jan 1970 00:03:00 GMT", 120),
            ("Thu, 01 Jan 1970 00:00:01 GMT", 0),
            ("18446744073709551615", 12 * 3600),
            ("-1", 0),
            ("soon", 0),
        ] {
            assert_eq!(retry_after(text, now).as_secs(), seconds, "{text}");
        }
    }
}
