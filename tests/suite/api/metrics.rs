//! `/metrics`.

use std::fs;

use lapsedb::proto::*;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    access::{entry, signed},
    *,
};

/// The whole response, with its head.
pub async fn scrape(node: &Node, token: &str) -> String {
    let address = node.server.http_address().unwrap();
    let mut socket = TcpStream::connect(address).await.unwrap();
    let request = format!("GET /metrics HTTP/1.0\r\nhost: {address}\r\nauthorization: Bearer {token}\r\n\r\n");
    socket.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    response
}

#[tokio::test]
async fn they_show_what_happened() {
    let node = Node::start_with(|config| config.http_listen = Some(config.listen)).await;
    let client = node.on("say \"hi\"");
    client.create_container_with(provisioned(400, Some(1))).await.unwrap();
    let subscribe =
        CreateSubscriptionRequest { container: client.name(), subscription: "s".into(), ..Default::default() };
    client.admin().create_subscription(subscribe).await.unwrap();
    client.create(item("purged", None)).await.unwrap();
    client.create(item("waiting", None)).await.unwrap();
    client.create(sized("large", 1 << 20)).await.unwrap();
    client.get("purged").await.unwrap_err();
    node.advance(1500);
    client.create(item("purged", Some(-1))).await.unwrap();
    node.clock.set_wall(node.clock.now() - std::time::Duration::from_secs(7));

    let text = scrape(&node, "").await.replace(r#"container="say \"hi\"""#, "C");
    for line in [
        r#"lapsedb_requests_total{method="CreateItem",code="OK"} 4"#,
        r#"lapsedb_requests_total{method="GetItem",code="RESOURCE_EXHAUSTED"} 1"#,
        r#"lapsedb_request_seconds_count{method="CreateItem"} 4"#,
        "lapsedb_commit_seconds_count 6",
        "lapsedb_expiry_lag_seconds_sum 0.5",
        "lapsedb_serving 1.0",
        "lapsedb_clock_lead_seconds 7.0",
        "lapsedb_live_items{C} 1.0",
        "lapsedb_purge_backlog_items{C} 2.0",
        "lapsedb_purge_lag_seconds{C} 0.5",
        "lapsedb_expirations_total{C} 1.0",
        "lapsedb_throttled_total{C} 1.0",
        r#"lapsedb_request_units_total{C,spender="user"} 639.85"#,
        r#"lapsedb_request_units_total{C,spender="purge"} 4.95"#,
        r#"lapsedb_subscription_backlog_events{C,subscription="s"} 1.0"#,
    ] {
        assert!(text.lines().any(|found| found == line), "{line} is not in {text}");
    }
    let disk_bytes = text.lines().find_map(|line| line.strip_prefix("lapsedb_disk_bytes ")).unwrap();
    assert!(disk_bytes.parse::<f64>().unwrap() > 0.0);
}

#[tokio::test]
async fn they_show_what_a_feed_of_all_versions_keeps() {
    let node = Node::start_with(|config| config.http_listen = Some(config.listen)).await;
    node.create_container(None).await;
    assert!(!scrape(&node, "").await.contains("lapsedb_retained_changes{"));
    node.set_change_feed(ChangeFeed::AllVersions).await.unwrap();
    for _ in 0..3 {
        node.upsert(r#"{"id":"a"}"#).await.unwrap();
    }
    let text = scrape(&node, "").await;
    for line in
        [r#"lapsedb_retained_changes{container="c"} 3.0"#, r#"lapsedb_retained_version_bytes{container="c"} 20.0"#]
    {
        assert!(text.lines().any(|found| found == line), "{line} is not in {text}");
    }
}

#[tokio::test]
async fn they_need_a_token_and_keep_to_its_containers() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("tokens");
    fs::write(&path, entry("root", &["admin"], None) + &entry("scraper", &[], Some("mine"))).unwrap();
    let node = Node::start_with(|config| (config.http_listen, config.tokens) = (Some(config.listen), Some(path))).await;
    for container in ["mine", "theirs"] {
        node.admin()
            .create_container(signed(
                "root",
                CreateContainerRequest { container: container.into(), ..Default::default() },
            ))
            .await
            .unwrap();
    }
    let (refused, scoped) = (scrape(&node, "wrong").await, scrape(&node, "scraper").await);
    assert!(refused.starts_with("HTTP/1.0 401") && !refused.contains("lapsedb_"));
    assert!(scoped.contains("mine") && !scoped.contains("theirs"));
}
