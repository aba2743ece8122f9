//! Takes a request from its signature to its operation, and the outcome back.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::{HeaderValue, Method, header, request::Parts};
use http_body_util::Full;
use percent_encoding::percent_decode_str;

use super::{
    account, batch, containers, databases, feed,
    items::{self, Verb},
    names::Names,
    offers, query,
    reply::Reply,
    request::{Request, header, is_set},
    route::{Route, Target},
};
use crate::{
    access::{Caller, Keys, check_host},
    model::{Error, Reason, Result},
    service::{self, Call, Connection, Credentials, Origin, Service},
};

/// Room for an item of 2 MiB, with white space.
const BODY_BYTES: usize = 4 << 20;
/// How far a signed date may be from the machine's, as in Cosmos DB. A request can be replayed for that long.
const LARGEST_SKEW: Duration = Duration::from_mins(15);

/// Its clones are the same front.
#[derive(Clone)]
pub struct Cosmos(Arc<Inner>);

struct Inner {
    service: Service,
    keys: Keys,
    names: Names,
    has_tls: bool,
    has_control_plane: bool,
}

/// Each has this name in the metrics.
#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(prefix = "Cosmos")]
enum Operation {
    ReadAccount,
    CreateDatabase,
    ReadDatabase,
    ListDatabases,
    DeleteDatabase,
    CreateContainer,
    ReadContainer,
    ListContainers,
    ReplaceContainer,
    DeleteContainer,
    ReadOffer,
    ListOffers,
    ReplaceOffer,
    ReadRanges,
    ListConflicts,
    ReadConflict,
    CreateItem,
    UpsertItem,
    ReadItem,
    ReplaceItem,
    PatchItem,
    DeleteItem,
    DeletePartition,
    Batch,
    Query,
    PlanQuery,
    ReadChanges,
}

impl Operation {
    fn of(head: &Parts, target: Target) -> Result<Self> {
        let is_sql = |kind: &str| kind.starts_with("application/query+json") || kind == "application/sql";
        let is_query = is_set(head, "x-ms-documentdb-isquery") || header(head, "content-type").is_some_and(is_sql);
        let reads = head.method == Method::GET || (head.method == Method::POST && is_query);
        Ok(match (target, head.method.as_str()) {
            (Target::Account, "GET" | "HEAD") => Self::ReadAccount,
            (Target::Databases, _) if reads => Self::ListDatabases,
            (Target::Databases, "POST") => Self::CreateDatabase,
            (Target::Database, "GET") => Self::ReadDatabase,
            (Target::Database, "DELETE") => Self::DeleteDatabase,
            (Target::Containers, _) if reads => Self::ListContainers,
            (Target::Containers, "POST") => Self::CreateContainer,
            (Target::Container, "GET") => Self::ReadContainer,
            (Target::Container, "PUT") => Self::ReplaceContainer,
            (Target::Container, "DELETE") => Self::DeleteContainer,
            (Target::Offers, _) if reads => Self::ListOffers,
            (Target::Offer, "GET") => Self::ReadOffer,
            (Target::Offer, "PUT") => Self::ReplaceOffer,
            (Target::Ranges, "GET") => Self::ReadRanges,
            (Target::Conflicts, _) if reads => Self::ListConflicts,
            (Target::Conflict, "GET" | "DELETE") => Self::ReadConflict,
            (Target::Items, "GET") if header(head, "a-im").is_some() => Self::ReadChanges,
            (Target::Items, "POST") if is_set(head, "x-ms-cosmos-is-query-plan-request") => Self::PlanQuery,
            (Target::Items, _) if reads => Self::Query,
            (Target::Items, "POST") if is_set(head, "x-ms-cosmos-is-batch-request") => Self::Batch,
            (Target::Items, "POST") if is_set(head, "x-ms-documentdb-is-upsert") => Self::UpsertItem,
            (Target::Items, "POST") => Self::CreateItem,
            (Target::Item, "GET") => Self::ReadItem,
            (Target::Item, "PUT") => Self::ReplaceItem,
            (Target::Item, "PATCH") => Self::PatchItem,
            (Target::Item, "DELETE") => Self::DeleteItem,
            (Target::PartitionDelete, "POST") => Self::DeletePartition,
            _ => return Err(Error::new(Reason::UnknownMethod, "this resource does not take that method")),
        })
    }

    fn is_of_control_plane(self) -> bool {
        use Operation::*;
        [CreateDatabase, DeleteDatabase, CreateContainer, ReplaceContainer, DeleteContainer, ReplaceOffer]
            .contains(&self)
    }
}

impl Cosmos {
    pub fn new(service: Service, keys: Keys, has_tls: bool, has_control_plane: bool) -> Self {
        Self(Arc::new(Inner { service, keys, names: Names::default(), has_tls, has_control_plane }))
    }

    pub async fn answer<B>(self, request: http::Request<B>, connection: Arc<Connection>) -> http::Response<Full<Bytes>>
    where
        B: http_body::Body<Data = Bytes, Error: std::fmt::Display> + Unpin,
    {
        let (head, body) = request.into_parts();
        let Reply { status, mut headers, body } = match Route::parse(head.uri.path()) {
            Ok(route) => self.0.serve(&head, &route, body, connection).await,
            Err(error) => Reply::failure(&error, None),
        };
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.entry("x-ms-request-charge").or_insert(HeaderValue::from_static("0"));
        headers
            .insert("x-ms-activity-id", head.headers.get("x-ms-activity-id").cloned().unwrap_or_else(new_activity_id));
        let mut response = http::Response::new(Full::new(body));
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        response
    }
}

impl Inner {
    async fn serve<B>(&self, head: &Parts, route: &Route, body: B, connection: Arc<Connection>) -> Reply
    where
        B: http_body::Body<Data = Bytes, Error: std::fmt::Display> + Unpin,
    {
        let target = route.target();
        let operation = target.clone().and_then(|target| Operation::of(head, target));
        let method = operation.as_ref().map_or("CosmosUnsupported", |operation| operation.into());
        let caller = self.authenticate(head, route);
        // The Java SDK signs its request for addresses in a way of its own, and its user must be told of gateway mode.
        let caller =
            if head.uri.path().contains("/addresses") && target.is_err() { Ok(Caller::nobody()) } else { caller };
        let origin = Origin { method, credentials: Credentials::Checked(caller), connection, timeout: None };
        // The service counts and bounds the body, and the rest of the reply goes round it.
        let mut reply = Reply::new(http::StatusCode::OK, "");
        let answer = async |call: Call| {
            let (operation, body) = (operation?, call.receive(body, BODY_BYTES).await?);
            let call = call.with_request_bytes(body.len());
            reply = self.run(operation, &Request { catalog: call.clone().catalog()?, call, head, route, body }).await?;
            Ok(service::Reply::One(std::mem::take(&mut reply.body)))
        };
        match self.service.serve(origin, answer).await {
            Ok(service::Reply::One(body)) => Reply { body, ..reply },
            Ok(service::Reply::Many(_)) => Reply::failure(&Error::internal("a reply is a stream"), None),
            Err(error) => Reply::failure(&error, target.ok()),
        }
    }

    fn authenticate(&self, head: &Parts, route: &Route) -> Result<Caller> {
        // A web page cannot sign with a key that it does not know, whatever name it gives this server.
        check_host(&head.uri, &head.headers, self.keys.are_secret())?;
        let unsigned =
            || Error::new(Reason::TokenMissing, "the request needs an x-ms-date, and a master key's signature");
        let authorization = percent_decode_str(header(head, "authorization").ok_or_else(unsigned)?).decode_utf8_lossy();
        let field = |name| authorization.split('&').find_map(|field| field.strip_prefix(name));
        if field("type=") != Some("master") {
            return Err(Error::new(
                Reason::TokenInvalid,
                "LapseDB has no resource tokens or Entra ID; give the client a key",
            ));
        }
        let signature =
            field("sig=").and_then(|signature| BASE64_STANDARD.decode(signature).ok()).ok_or_else(unsigned)?;
        let date = header(head, "x-ms-date").ok_or_else(unsigned)?;
        let caller = self.keys.authenticate(route.signed_text(&head.method, date).as_bytes(), &signature)?;
        // By the machine's clock even if the store has a test clock, since the client's does not move with that.
        let skew = |date| SystemTime::now().duration_since(date).unwrap_or_else(|ahead| ahead.duration());
        if !httpdate::parse_http_date(date).is_ok_and(|date| skew(date) <= LARGEST_SKEW) {
            let message =
                "x-ms-date must be an HTTP date within 15 minutes of the server's time; check the client's clock";
            return Err(Error::new(Reason::StaleSignature, message));
        }
        Ok(caller)
    }

    async fn run(&self, operation: Operation, request: &Request<'_>) -> Result<Reply> {
        if operation.is_of_control_plane() && !self.has_control_plane {
            let message = "this server has --admin-listen, so databases, containers and offers are changed only there";
            return Err(Error::new(Reason::WrongPlane, message));
        }
        request.check_headers()?;
        let names = &self.names;
        let verb = match operation {
            Operation::ReadItem => return items::read(request, names).await,
            Operation::CreateItem => Verb::Create,
            Operation::UpsertItem => Verb::Upsert,
            Operation::ReplaceItem => Verb::Replace,
            Operation::PatchItem => Verb::Patch,
            Operation::DeleteItem => Verb::Delete,
            // Boxed, so that a point operation need not move their state about.
            other => return Box::pin(self.run_other(other, request)).await,
        };
        items::write(request, names, verb).await
    }

    async fn run_other(&self, operation: Operation, request: &Request<'_>) -> Result<Reply> {
        let names = &self.names;
        match operation {
            Operation::ReadAccount => account::read(request, self.has_tls),
            Operation::CreateDatabase => databases::create(request).await,
            Operation::ReadDatabase => databases::read(request, names).await,
            Operation::ListDatabases => databases::list(request).await,
            Operation::DeleteDatabase => databases::delete(request, names).await,
            Operation::CreateContainer => containers::create(request, names).await,
            Operation::ReadContainer => containers::read(request, names).await,
            Operation::ListContainers => containers::list(request, names).await,
            Operation::ReplaceContainer => containers::replace(request, names).await,
            Operation::DeleteContainer => containers::delete(request, names).await,
            Operation::ReadOffer => offers::read(request).await,
            Operation::ListOffers => offers::list(request).await,
            Operation::ReplaceOffer => offers::replace(request).await,
            Operation::ReadRanges => containers::read_ranges(request, names).await,
            Operation::ListConflicts => containers::list_conflicts(request, names).await,
            Operation::ReadConflict => Err(containers::no_conflict()),
            Operation::DeletePartition => items::delete_partition(request, names).await,
            Operation::Batch => batch::execute(request, names).await,
            Operation::Query => query::run(request, names).await,
            Operation::PlanQuery => query::plan(request, names).await,
            Operation::ReadChanges => feed::read(request, names).await,
            _ => Err(Error::internal("a point operation came the long way")),
        }
    }
}

/// A random UUID.
fn new_activity_id() -> HeaderValue {
    let hex = hex::encode(rand::random::<[u8; 16]>());
    let id = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
    HeaderValue::try_from(id).unwrap_or(HeaderValue::from_static(""))
}
