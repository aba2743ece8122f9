//! Tokens that expire, and what a monitor is not shown.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use tonic::Code;

use super::{
    access::{ROLES, entry, guarded, signed},
    *,
};

fn expiring(name: &str, time: impl std::fmt::Display) -> String {
    entry(name, &ROLES, None).replacen('{', &format!(r#"{{"expire_time":"{time}","#), 1)
}

/// Tokens follow the machine's clock, so this test does too.
#[tokio::test]
async fn a_token_that_expires_loses_its_open_streams() {
    let (node, path, _directory) = guarded("").await;
    let watch = async |token: &str| {
        let request = signed(token, WatchExpirationsRequest { container: node.name(), ..Default::default() });
        let mut replies = node.expirations().watch_expirations(request).await?.into_inner();
        replies.message().await.map(|_| replies)
    };
    let mut staying = watch("root").await.unwrap();
    let end = SystemTime::now() + Duration::from_secs(5);
    fs::write(&path, entry("root", &ROLES, None) + &expiring("brief", prost_types::Timestamp::from(end))).unwrap();
    node.server.reload();
    let mut leaving = eventually("the new token", async || watch("brief").await.ok()).await;
    let mut bulk = node.items().bulk_write(signed("brief", tokio_stream::pending())).await.unwrap().into_inner();

    refused(leaving.message().await, Code::Unauthenticated, "TOKEN_EXPIRED");
    assert!(SystemTime::now() >= end);
    refused(bulk.message().await, Code::Unauthenticated, "TOKEN_EXPIRED");
    refused(watch("brief").await, Code::Unauthenticated, "TOKEN_EXPIRED");
    let create = CreateItemRequest { container: node.name(), json: item("a", None) };
    node.items().create_item(signed("root", create)).await.unwrap();
    node.advance(1000);
    assert_eq!(ids(&staying.message().await.unwrap().unwrap().expirations), ["a"]);
}

#[tokio::test]
async fn a_test_clock_neither_expires_a_token_nor_revives_one() {
    let tomorrow = prost_types::Timestamp::from(SystemTime::now() + Duration::from_secs(86_400));
    let (node, _, _directory) =
        guarded(&(expiring("old", "2020-01-01T02:00:00+02:00") + &expiring("new", tomorrow))).await;
    let list = async |token| node.admin().list_containers(signed(token, ListContainersRequest::default())).await;
    for time in [SystemTime::UNIX_EPOCH, SystemTime::now() + Duration::from_secs(90 * 86_400)] {
        node.clock.set_wall(time);
        list("new").await.unwrap();
        let status = refused(list("old").await, Code::Unauthenticated, "TOKEN_EXPIRED");
        assert!(status.message().contains("2020-01-01T00:00:00Z"), "{status:?}");
    }
}

#[tokio::test]
async fn an_expiry_that_cannot_be_read_is_not_taken_for_none() {
    let (node, path, _directory) = guarded("").await;
    let config = node.stop().await.config;
    for time in ["tomorrow", "2030-01-01", "2030-01-01T00:00:00", ""] {
        fs::write(&path, expiring("vague", time)).unwrap();
        let error = lapsedb::Server::start(config.clone()).await.err().unwrap().to_string();
        assert!(error.contains("line 1") && error.contains("RFC 3339"), "{error}");
    }
}

#[tokio::test]
async fn a_monitor_sees_no_id_of_an_item_and_no_credential_of_a_webhook() {
    let (node, _, _directory) = guarded(&entry("monitor", &["monitor"], None)).await;
    let container = || "twins".to_owned();
    let create = CreateContainerRequest { container: container(), ..partitioned("/k") };
    node.admin().create_container(signed("root", create)).await.unwrap();
    for id in ["secret-1", "secret-2"] {
        let create = CreateItemRequest { container: container(), json: format!(r#"{{"id":"{id}","k":1}}"#) };
        node.items().create_item(signed("root", create)).await.unwrap();
    }
    let index =
        CreateIndexRequest { container: container(), index: "i".into(), paths: vec!["/v".into()], unique: true };
    node.admin().create_index(signed("root", index)).await.unwrap();
    let receiver = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let origin = format!("http://{}", receiver.local_addr().unwrap());
    let subscribe = CreateSubscriptionRequest {
        container: container(),
        subscription: "s".into(),
        push_endpoint: format!("{origin}/hook?key=secret-3"),
        push_secret: SECRET.into(),
        ..Default::default()
    };
    node.admin().create_subscription(signed("root", subscribe)).await.unwrap();

    let shown = async |token| {
        let mut admin = node.admin();
        let indexes = admin.list_indexes(signed(token, ListIndexesRequest { container: container() })).await;
        let index = admin.get_index(signed(token, GetIndexRequest { container: container(), index: "i".into() })).await;
        let all = admin.list_subscriptions(signed(token, ListSubscriptionsRequest { container: container() })).await;
        let one = GetSubscriptionRequest { container: container(), subscription: "s".into() };
        let one = admin.get_subscription(signed(token, one)).await;
        format!("{:?}", (indexes.unwrap(), index.unwrap(), all.unwrap(), one.unwrap()))
    };
    let for_admin =
        eventually("the build to fail", async || Some(shown("root").await).filter(|all| all.contains("secret-2")))
            .await;
    assert!(for_admin.contains("secret-3"), "{for_admin}");
    let for_monitor = shown("monitor").await;
    assert!(
        !for_monitor.contains("secret-") && for_monitor.contains(&origin) && for_monitor.contains("Failed"),
        "{for_monitor}"
    );
}
