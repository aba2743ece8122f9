//! Creates what the file declares in an empty store in memory, with no listener.
//!
//! So the whole file is checked by the server's own rules before anything is changed, and it comes back in the
//! form in which a server would show it, with every default filled in.

use std::convert::Infallible;

use anyhow::{Context, Result};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Response, Status};

use super::file::{Declared, place};
use crate::{
    access::Tokens,
    cli::exit::Exit,
    clock::Clock,
    grpc::{Grpc, Planes},
    model::PushSecret,
    proto::{admin_service_client::AdminServiceClient, *},
    push,
    service::Service,
    storage::embedded::Embedded,
    store::Store,
};

pub struct Wanted {
    pub container: Made<CreateContainerRequest, Container>,
    pub indexes: Vec<Made<CreateIndexRequest, Index>>,
    pub subscriptions: Vec<Made<CreateSubscriptionRequest, Subscription>>,
}

/// A request, and what it makes.
pub struct Made<Q, R> {
    pub request: Q,
    pub result: R,
}

pub async fn rehearse(file: Vec<Declared>) -> Result<Vec<Wanted>> {
    let (store, stop) =
        (Store::start(Box::new(Embedded::in_memory()?), Clock::system(), false)?, CancellationToken::new());
    let outcome = create_all(Service::new(store.clone(), Tokens::load(None)?, stop.clone()), file).await;
    stop.cancel();
    store.abandon();
    outcome
}

async fn create_all(service: Service, file: Vec<Declared>) -> Result<Vec<Wanted>> {
    let (connection, grpc) = (service.connection(CancellationToken::new()), Grpc::new(service, Planes::Control)?);
    let mut admin = AdminServiceClient::new(tower::service_fn(|request| async {
        Ok::<_, Infallible>(grpc.answer(request, connection.clone()).await)
    }));
    let mut all = Vec::new();
    for Declared { container: request, indexes, subscriptions } in file {
        let name = request.container.clone();
        let reply = accepted(admin.create_container(request.clone()).await).with_context(|| place(&name, None))?;
        let container = Made { request, result: reply.container.unwrap_or_default() };
        let mut wanted = Wanted { container, indexes: Vec::new(), subscriptions: Vec::new() };
        for request in indexes {
            let reply = accepted(admin.create_index(request.clone()).await);
            let reply = reply.with_context(|| place(&name, Some(("index", &request.index))))?;
            wanted.indexes.push(Made { request, result: reply.index.unwrap_or_default() });
        }
        for request in subscriptions {
            let place = || place(&name, Some(("subscription", &request.subscription)));
            check_push(&request).with_context(place)?;
            // Only the real server knows which hosts it may call.
            let (push_endpoint, push_secret) = Default::default();
            let plain = CreateSubscriptionRequest { push_endpoint, push_secret, ..request.clone() };
            let made = accepted(admin.create_subscription(plain).await).with_context(place)?.subscription;
            let result = Subscription { push_endpoint: request.push_endpoint.clone(), ..made.unwrap_or_default() };
            wanted.subscriptions.push(Made { request, result });
        }
        all.push(wanted);
    }
    Ok(all)
}

/// The store began empty, so any refusal is a fault of the file.
fn accepted<T>(reply: Result<Response<T>, Status>) -> Result<T> {
    reply.map(Response::into_inner).map_err(|status| {
        Exit::Invalid.because(if status.code() == Code::AlreadyExists { "it is named twice" } else { status.message() })
    })
}

fn check_push(request: &CreateSubscriptionRequest) -> Result<()> {
    match (request.push_endpoint.is_empty(), request.push_secret.is_empty()) {
        (true, true) => Ok(()),
        (false, false) => Ok(push::check_secret(&PushSecret(request.push_secret.clone()))?),
        _ => Err(Exit::Invalid.because("push_endpoint needs push_secret or push_secret_file, and they need it")),
    }
}
