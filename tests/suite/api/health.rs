//! `Watch` and `List` of the standard health service. `program::failed_disk` watches the status change.

use std::{collections::HashMap, fs, time::Duration};

use tempfile::TempDir;
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::{access::entry, *};

/// The `tonic-health` crate lacks this message.
#[derive(prost::Message)]
struct HealthListResponse {
    #[prost(map = "string, message", tag = "1")]
    statuses: HashMap<String, HealthCheckResponse>,
}

#[tokio::test]
async fn a_health_watch_of_an_unknown_service_says_so_and_stays_open() {
    let node = Node::start().await;
    let mut health = HealthClient::new(node.channel.clone());
    let request = HealthCheckRequest { service: "no.such.Service".into() };
    assert_eq!(health.check(request.clone()).await.unwrap_err().code(), tonic::Code::NotFound);

    let mut statuses = health.watch(request).await.unwrap().into_inner();
    assert_eq!(statuses.message().await.unwrap().unwrap().status(), ServingStatus::ServiceUnknown);
    let next = tokio::time::timeout(Duration::from_millis(500), statuses.message()).await;
    assert!(next.is_err(), "{next:?}");
}

#[tokio::test]
async fn the_health_list_names_every_service_and_needs_no_token() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("tokens");
    fs::write(&path, entry("root", &["admin"], None)).unwrap();
    let node = Node::start_with(|config| config.tokens = Some(path)).await;

    let raw = RawClient::connect(node.server.address()).await;
    let mut call = raw.send("/grpc.health.v1.Health/List", &[], framed(&())).await;
    let list: HealthListResponse = call.message().await.unwrap().unwrap();
    call.end().await.unwrap();
    let services = [
        "",
        "lapsedb.v1.AdminService",
        "lapsedb.v1.ChangeFeedService",
        "lapsedb.v1.ExpirationService",
        "lapsedb.v1.ItemService",
    ];
    let serving = HealthCheckResponse { status: ServingStatus::Serving.into() };
    assert_eq!(list.statuses, services.map(|name| (name.to_owned(), serving)).into());
}
