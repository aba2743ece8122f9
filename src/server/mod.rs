//! A running server: a store, and the addresses on which it is served.

mod config;
mod executor;
mod gather;
mod greeting;
mod listener;
mod reload;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use rustix::process::{Resource, getrlimit};
use tokio::sync::Semaphore;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::body::Body;

pub use self::config::{Backend, Config};
use self::{listener::Handler, reload::Reloader};
use crate::{
    access::{Keys, Tokens},
    console,
    cosmos::Cosmos,
    grpc::{Grpc, Planes},
    migrate::Purpose,
    model::{Error, Reason, Result},
    push::{self, AllowList, Guard},
    service::{Connection, Service},
    storage::postgres,
    store::{Health, Store},
};

/// How long clients have to take their last replies and leave.
const FAREWELL: Duration = Duration::from_secs(2);
const LONGEST_CLOSE: Duration = Duration::from_secs(2);

/// A running server. Dropping it stops it abruptly; [`Server::stop`] is the orderly way.
pub struct Server {
    store: Store,
    shared: listener::Shared,
    reloader: Reloader,
    address: SocketAddr,
    admin_address: Option<SocketAddr>,
    http_address: Option<SocketAddr>,
    cosmos_address: Option<SocketAddr>,
}

impl Server {
    /// Opens the store and starts serving on the current tokio runtime.
    pub async fn start(config: Config) -> Result<Self> {
        config.check()?;
        let push_allow = AllowList::new(&config.push_allow)?;
        let reloader = Reloader::default();
        let tokens = match (config.tokens.clone(), &config.test_token) {
            (Some(path), _) => reloader.tokens(path)?,
            (None, Some(token)) => Tokens::for_test(token)?,
            (None, None) => Tokens::load(None)?,
        };
        let keys = config
            .cosmos_keys
            .clone()
            .map_or_else(Keys::published, |path| reloader.tokens(path).and_then(Keys::listed))?;
        let tls = config.tls.clone().map(|files| reloader.tls(files)).transpose()?;
        let bind = |address: Option<SocketAddr>| address.map(listener::bind).transpose();
        let (main, address) = listener::bind(config.listen)?;
        let (admin, admin_address) = bind(config.admin_listen)?.unzip();
        // Opened first so that a second server on the same directory is told that, not of the default port.
        let (backend, clock, accept_clock) = (config.backend.clone(), config.clock.clone(), config.accept_clock);
        let (erase_within, connections) = (config.erase_within, config.postgres_connections);
        let store = tokio::task::spawn_blocking(move || {
            Store::start(backend.open(&clock, Purpose::Serve, erase_within, connections)?, clock, accept_clock)
        })
        .await;
        let store = store.map_err(|_| Error::internal("opening the store panicked"))??;

        let stopping = CancellationToken::new();
        let service = Service::new(store.clone(), tokens, stopping.clone());
        let links = if matches!(config.backend, Backend::Postgres { .. }) { connections } else { 0 };
        let posts = if push_allow.is_empty() { 0 } else { push::POSTS };
        let shared = listener::Shared {
            tls,
            service: service.clone(),
            connections: Arc::new(Semaphore::new(connection_limit(posts + links * postgres::LINK_DESCRIPTORS))),
            tasks: TaskTracker::new(),
            stopping,
            stopped: CancellationToken::new(),
        };
        let mut server =
            Self { store, shared, reloader, address, admin_address, http_address: None, cosmos_address: None };
        let shared = &server.shared;
        let (http, cosmos);
        (cosmos, server.cosmos_address) = bind(config.cosmos_listen)?.unzip();
        (http, server.http_address) = bind(config.http_listen)?.unzip();
        let listeners =
            [Some(address), admin_address, server.http_address, server.cosmos_address].into_iter().flatten().collect();
        let pusher = service.pusher(Guard::new(push_allow, listeners))?;
        shared.tasks.spawn(shared.stopped.clone().run_until_cancelled_owned(pusher.run()));

        if let Some(http) = http {
            shared.serve(http, console::router(service.clone(), config.console_planes()));
        }
        if let Some(cosmos) = cosmos {
            shared.serve(cosmos, Cosmos::new(service.clone(), keys, shared.tls.is_some(), admin.is_none()));
        }
        shared.serve(main, Grpc::new(service.clone(), if admin.is_some() { Planes::Data } else { Planes::Both })?);
        if let Some(admin) = admin {
            shared.serve(admin, Grpc::new(service, Planes::Control)?);
        }
        Ok(server)
    }

    /// Where gRPC is served.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where the control plane is served, if it has an address of its own.
    pub fn admin_address(&self) -> Option<SocketAddr> {
        self.admin_address
    }

    /// Where the console and `/metrics` are served, if anywhere.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http_address
    }

    /// Where Cosmos DB's protocol is served, if anywhere.
    pub fn cosmos_address(&self) -> Option<SocketAddr> {
        self.cosmos_address
    }

    /// The URL of [`Self::address`], as a client's `connect` takes it.
    pub fn endpoint(&self) -> String {
        format!("{}://{}", if self.shared.tls.is_some() { "https" } else { "http" }, self.address)
    }

    /// Has the tokens and the TLS files read again at once, and the outcome logged. A change is also
    /// taken up without this, within a second. A file that cannot be used leaves the last one in force.
    pub fn reload(&self) {
        self.reloader.reload();
    }

    /// Waits until the store can do no more work, which only a bug can bring about.
    pub async fn died(&self) -> Error {
        let _ = self.store.health().wait_for(|health| *health == Health::Dead).await;
        Error::new(Reason::StoreDied, "the store has stopped after an internal error")
    }

    /// Ends streams with UNAVAILABLE, lets other calls finish, and closes the store, within 4 seconds.
    pub async fn stop(self) {
        self.shared.stopping.cancel();
        self.shared.tasks.close();
        let _ = tokio::time::timeout(FAREWELL, self.shared.tasks.wait()).await;
        self.shared.stopped.cancel();
        self.shared.tasks.wait().await;
        // Dropping the server waits for the engine's threads, and one may be in a sync that never returns.
        let closing = tokio::task::spawn_blocking(move || {
            self.store.close();
            drop(self);
        });
        let _ = tokio::time::timeout(LONGEST_CLOSE, closing).await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.stopping.cancel();
        self.shared.stopped.cancel();
        self.store.abandon();
    }
}

impl Handler for Grpc {
    const SPEAKS_HTTP1: bool = false;

    async fn handle(self, request: http::Request<Body>, connection: Arc<Connection>) -> http::Response<Body> {
        self.answer(request, connection).await
    }
}

impl Handler for Cosmos {
    const SPEAKS_HTTP1: bool = true;

    async fn handle(self, request: http::Request<Body>, connection: Arc<Connection>) -> http::Response<Body> {
        self.answer(request, connection).await.map(Body::new)
    }
}

impl Handler for axum::Router {
    const SPEAKS_HTTP1: bool = true;

    async fn handle(self, mut request: http::Request<Body>, connection: Arc<Connection>) -> http::Response<Body> {
        request.extensions_mut().insert(connection);
        let Ok(response) = tower::ServiceExt::oneshot(self, request).await;
        response.map(Body::new)
    }
}

/// Leaves descriptors to the storage engine, whose writes would fail without them, and this many `others`.
fn connection_limit(others: usize) -> usize {
    const RESERVED: u64 = 1200;
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    descriptors.saturating_sub(RESERVED + others as u64).max(descriptors / 4).min(listener::CONNECTIONS.into()) as usize
}

#[cfg(test)]
mod tests {
    use std::{
        pin::pin,
        task::{Context, Wake, Waker},
    };

    use super::*;
    use crate::{
        model::{Kind, Name, NewContainer},
        store::Admin,
    };

    /// Whichever thread replies to the call that holds it, panics.
    struct Trap;

    impl Wake for Trap {
        fn wake(self: Arc<Self>) {
            panic!("a planted fault in the actor");
        }
    }

    #[tokio::test]
    async fn the_death_of_the_actor_is_reported_and_leaves_no_call_hanging() {
        let server = Server::start(Config::new(Backend::Memory)).await.unwrap();
        let (name, trap) = (Name::new("container", "c").unwrap(), Waker::from(Arc::new(Trap)));
        // The reply can come before the trap is set. Unconstrained, the call is pending only for it.
        loop {
            let mut call = pin!(tokio::task::unconstrained(server.store.administer(
                &name,
                Admin::Create(NewContainer::default()),
                None,
                None
            )));
            if call.as_mut().poll(&mut Context::from_waker(&trap)).is_pending() {
                let death = tokio::time::timeout(Duration::from_secs(60), server.died()).await;
                assert_eq!(death.unwrap().reason(), "STORE_DIED");
                break;
            }
        }
        assert_eq!(
            server
                .store
                .administer(&name, Admin::Create(NewContainer::default()), None, None)
                .await
                .unwrap_err()
                .kind(),
            Kind::Unavailable
        );
    }
}
