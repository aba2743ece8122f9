//! `grpc.health.v1.Health`.

use futures_util::{Stream, StreamExt, TryStreamExt, future::ready};

use self::messages::{health_check_response::ServingStatus, *};
use crate::{
    model::{Error, Reason, Result, quote},
    service::Call,
};

mod messages {
    tonic::include_proto!("grpc.health.v1");
}

/// The empty name stands for the whole server.
const SERVICES: [&str; 5] = [
    "",
    "lapsedb.v1.ItemService",
    "lapsedb.v1.AdminService",
    "lapsedb.v1.ExpirationService",
    "lapsedb.v1.ChangeFeedService",
];

fn status(is_serving: bool) -> HealthCheckResponse {
    HealthCheckResponse { status: if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing }.into() }
}

pub async fn check(call: Call, request: HealthCheckRequest) -> Result<HealthCheckResponse> {
    if !SERVICES.contains(&&*request.service) {
        return Err(Error::new(Reason::ServiceNotFound, format!("there is no service {}", quote(&request.service))));
    }
    Ok(status(call.is_serving()))
}

pub async fn list(call: Call, _: HealthListRequest) -> Result<HealthListResponse> {
    Ok(HealthListResponse { statuses: SERVICES.map(|name| (name.to_owned(), status(call.is_serving()))).into() })
}

pub async fn watch(call: Call, request: HealthCheckRequest) -> Result<impl Stream<Item = Result<HealthCheckResponse>>> {
    let is_known = SERVICES.contains(&&*request.service);
    // An unknown service's status never changes, so it is sent once. The call still ends with the server.
    let mut is_first = true;
    let changes = call.watch_serving().try_filter(move |_| ready(is_known || std::mem::take(&mut is_first)));
    let unknown = HealthCheckResponse { status: ServingStatus::ServiceUnknown.into() };
    Ok(changes.map(move |change| change.map(|is_serving| if is_known { status(is_serving) } else { unknown })))
}
