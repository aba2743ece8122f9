//! What is served on the HTTP address: the console's files, the API as JSON, `/metrics` and the probes.
//!
//! The console is a client like any other. Its page calls the API through the [`bridge`], which
//! only translates, so tokens, roles and every rule stay with the [`Service`]. The [`guard`] keeps
//! other sites' pages away from all but the probes.

mod bridge;
mod failure;
mod guard;

use axum::{
    Router,
    extract::State,
    middleware,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use clap::ValueEnum;
use http::{HeaderMap, StatusCode, header};

use self::failure::Failure;
use crate::{access::Role, grpc::Planes, service::Service};

/// Each file's path, content type and text.
macro_rules! assets {
    ($($content_type:literal: $($name:literal)+;)+) => {
        &[$($((concat!("/assets/", $name), $content_type, include_str!(concat!("assets/", $name))),)+)+]
    };
}

const PAGE: (&str, &str, &str) = ("/", "text/html; charset=utf-8", include_str!("assets/index.html"));
const ASSETS: &[(&str, &str, &str)] = assets! {
    "image/svg+xml": "icon.svg";
    "text/css; charset=utf-8": "base.css" "views.css";
    "text/javascript; charset=utf-8":
        "api.js" "app.js" "backlog.js" "card.js" "chart.js" "clock.js" "code.js" "conflict.js" "container.js"
        "containers.js" "countdown.js" "dialog.js" "dom.js" "drafts.js" "editor.js" "errors.js" "event.js"
        "expirations.js" "feed.js" "fields.js" "forecast.js" "format.js" "fresh.js" "items.js" "json.js" "keys.js"
        "settings.js" "subscription-dialogs.js" "subscription.js" "subscriptions.js" "ttl.js" "undo.js"
        "changes.js" "databases.js" "indexes.js" "live.js" "plan.js";
};

/// Each request needs its `Arc<service::Connection>` as an extension.
pub fn router(service: Service, planes: Planes) -> Router {
    let mut router = Router::new()
        .route("/metrics", get(metrics).with_state(service.clone()))
        .route("/api/roles", post(roles).with_state(service.clone()))
        .route("/api/{service}/{method}", post(bridge::call).with_state((service.clone(), planes)));
    for &(path, content_type, text) in ASSETS.iter().chain([&PAGE]) {
        router = router.route(path, get(([(header::CONTENT_TYPE, content_type)], text)));
    }
    // The probes come after the guard: a load balancer sends any `Host` or none, and they tell nothing secret.
    router
        .layer(middleware::from_fn_with_state(service.clone(), guard::guard))
        .route("/healthz", get(async |State::<Service>(service)| probe(service.is_alive())).with_state(service.clone()))
        .route("/readyz", get(async |State::<Service>(service)| probe(service.is_serving())).with_state(service))
}

fn probe(passes: bool) -> Response {
    let (status, text) =
        if passes { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "not serving\n") };
    (status, [(header::CACHE_CONTROL, "no-store")], text).into_response()
}

/// The roles of the caller's own token, so that the page offers only what it may do.
async fn roles(State(service): State<Service>, headers: HeaderMap) -> Result<Response, Failure> {
    let caller = service.tokens().authenticate(&headers)?;
    let roles: Vec<_> = Role::value_variants().iter().filter(|role| caller.has(**role)).collect();
    let json = serde_json::json!({ "roles": roles }).to_string();
    Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
}

/// Any token will do, even one with no role. It sees only the containers that it may use.
async fn metrics(State(service): State<Service>, headers: HeaderMap) -> Response {
    const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    match service.tokens().authenticate(&headers) {
        Ok(caller) => ([(header::CONTENT_TYPE, OPEN_METRICS)], service.metrics(&caller).await).into_response(),
        Err(error) => {
            (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], error.to_string()).into_response()
        }
    }
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use tower::ServiceExt;

    use super::*;
    use crate::{Clock, access::Tokens, storage::embedded::Embedded, store::Store};

    /// A server has these planes only on an address other than loopback, which no test opens.
    #[tokio::test]
    async fn the_control_plane_is_absent_where_only_data_is_served() {
        let store = Store::start(Box::new(Embedded::in_memory().unwrap()), Clock::system(), false).unwrap();
        let service = Service::new(store.clone(), Tokens::load(None).unwrap(), Default::default());
        for (method, status) in [
            ("AdminService/CreateContainer", StatusCode::NOT_IMPLEMENTED),
            ("ItemService/ListItems", StatusCode::NOT_FOUND),
        ] {
            let request = http::Request::post(format!("http://localhost/api/lapsedb.v1.{method}"))
                .header(header::CONTENT_TYPE, "application/json")
                .extension(service.connection(Default::default()))
                .body(Body::from(r#"{"container":"c"}"#));
            let response = router(service.clone(), Planes::Data).oneshot(request.unwrap()).await.unwrap();
            assert_eq!(response.status(), status, "{method}");
        }
        store.abandon();
    }
}
