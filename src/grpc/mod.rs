//! The gRPC API.
//!
//! Every call passes through [`Api`], which finds it in the table of [`methods`], checks the
//! caller's token and role, and bounds the memory that its request ([`intake`]) and its reply
//! ([`outbox`]) may hold. The services behind it only translate between messages and the store.

mod admin;
mod bulk;
mod convert;
mod expirations;
mod intake;
mod items;
mod methods;
pub mod metrics;
mod operation;
pub mod outbox;
mod paging;
mod reply;
mod status;
mod streaming;

use std::{convert::Infallible, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Status, body::Body, service::Routes};
use tonic_health::{ServingStatus, server::HealthReporter};
use tower::Service;

pub use self::methods::Planes;
use self::{
    intake::Intake,
    methods::{Access, Method, Target},
    metrics::Metrics,
    outbox::{Connection, Outbox},
    reply::Call,
};
use crate::{
    access::{Caller, Tokens},
    model::{Error, Name, Reason, Result},
    proto::{
        self, expiration_service_server::ExpirationServiceServer, item_service_server::ItemServiceServer,
        test_clock_service_server::TestClockServiceServer,
    },
    store::{Health, Store},
};

const WATCHES: usize = 10_000;
const BULK_WRITES: usize = 32;

/// All of the API, ready to be served on any number of addresses.
#[derive(Clone)]
pub struct Api(Arc<Inner>);

struct Inner {
    services: Arc<Services>,
    /// Health, reflection and the test clock: the calls that are not worth a short cut.
    others: Routes,
    health: HealthReporter,
    tokens: Tokens,
    intake: Arc<Intake>,
}

/// What the services share.
struct Services {
    store: Store,
    stopping: CancellationToken,
    metrics: Arc<Metrics>,
    outbox: Arc<Outbox>,
    watches: Arc<Semaphore>,
    bulk_writes: Arc<Semaphore>,
}

impl Api {
    /// Streams and long polls end with UNAVAILABLE once `stopping` is cancelled.
    pub fn new(store: Store, tokens: Tokens, stopping: CancellationToken) -> Result<Self> {
        let services = Arc::new(Services {
            metrics: Arc::new(Metrics::new(&store)),
            store,
            stopping,
            outbox: Arc::default(),
            watches: Arc::new(Semaphore::new(WATCHES)),
            bulk_writes: Arc::new(Semaphore::new(BULK_WRITES)),
        });
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
        };
        let (health, health_service) = tonic_health::server::health_reporter();
        let others = Routes::new(health_service)
            .add_service(reflection().build_v1().map_err(Error::internal)?)
            .add_service(reflection().build_v1alpha().map_err(Error::internal)?)
            .add_service(TestClockServiceServer::new(services.clone()))
            .prepare();
        Ok(Self(Arc::new(Inner { services, others, health, tokens, intake: Arc::default() })))
    }

    pub fn tokens(&self) -> &Tokens {
        &self.0.tokens
    }

    pub fn outbox(&self) -> &Arc<Outbox> {
        &self.0.services.outbox
    }

    /// The metrics that a caller may see, in the OpenMetrics text format.
    pub async fn metrics(&self, caller: &Caller) -> String {
        self.0.services.metrics.render(&self.0.services.store, caller).await
    }

    /// Tells the health service how the store is; `None` while the server stops.
    pub async fn set_health(&self, health: Option<Health>) {
        let status = if health == Some(Health::Serving) { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in ["", "lapsedb.v1.ItemService", "lapsedb.v1.AdminService", "lapsedb.v1.ExpirationService"] {
            self.0.health.set_service_status(service, status).await;
        }
    }

    /// Answers one gRPC request that arrived on an address that serves `planes`.
    pub async fn call(&self, planes: Planes, mut request: http::Request<Body>) -> http::Response<Body> {
        let Some(method) = methods::find(request.uri().path()) else {
            return Status::unimplemented("there is no such method; reflection lists them").into_http();
        };
        let connection = request.extensions().get::<Arc<Connection>>().cloned();
        let call = Call::start(self.0.services.metrics.clone(), method);
        if !planes.serve(method.target) {
            let message =
                "this address does not serve that plane: the control plane is on --admin-listen, the rest on --listen";
            return call.reply(Status::unimplemented(message).into_http(), connection);
        }
        let response = match self.admit(method, &mut request) {
            Err(error) => Status::from(error).into_http(),
            Ok(()) => {
                let (_held, request) = self.0.intake.watch(request, method);
                let Ok(response) = self.route(method, request).await;
                response
            }
        };
        call.reply(response, connection)
    }

    fn admit(&self, method: &Method, request: &mut http::Request<Body>) -> Result<()> {
        // A web page can make a browser send a POST to loopback, but not with this type.
        let content_type = request.headers().get(http::header::CONTENT_TYPE);
        if !content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc")) {
            return Err(Error::new(Reason::NotGrpc, "the content type must be application/grpc"));
        }
        if method.access == Access::Open {
            return Ok(());
        }
        let caller = self.0.tokens.authenticate(request.headers())?;
        match method.access {
            Access::Role(role) => caller.require(role)?,
            Access::Unscoped(role) => caller.require(role).and_then(|()| caller.require_unscoped())?,
            Access::Open | Access::AnyToken => {}
        }
        request.extensions_mut().insert(caller);
        Ok(())
    }

    fn route(
        &self,
        method: &'static Method,
        request: http::Request<Body>,
    ) -> BoxFuture<'static, Result<http::Response<Body>, Infallible>> {
        let services = self.0.services.clone();
        match method.target {
            Target::Items => ItemServiceServer::new(services).call(request),
            Target::Expirations => ExpirationServiceServer::new(services).call(request),
            Target::Admin => Box::pin(admin::call(services, method, request).map(Ok)),
            Target::TestClock | Target::Standard => Box::pin(self.0.others.clone().call(request)),
        }
    }
}

impl Services {
    /// Does work that may take long, unless the server stops or the caller's token is revoked.
    async fn until_ended<T>(&self, caller: &Caller, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.stopping.cancelled() => Err(Error::shutting_down()),
            error = caller.revoked() => Err(error),
            outcome = work => outcome,
        }
    }
}

/// A request's message, and who sent it.
fn open<T>(request: Request<T>) -> Result<(Caller, T)> {
    let (_, mut extensions, message) = request.into_parts();
    let caller = extensions.remove().ok_or_else(|| Error::new(Reason::PermissionDenied, "the caller is unknown"))?;
    Ok((caller, message))
}

/// A request's message, and the container that it names, if its sender may use that.
fn open_container<T>(request: Request<T>, container: impl Fn(&T) -> &str) -> Result<(Caller, Name, T)> {
    let (caller, message) = open(request)?;
    let name = caller.container(container(&message))?;
    Ok((caller, name, message))
}
