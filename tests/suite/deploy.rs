//! The dashboard and the alerts in `deploy/` use only metrics and labels that a server has.

use std::collections::{BTreeMap, BTreeSet};

use lapsedb::{Backend, proto::*};
use regex_automata::meta::Regex;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

/// Each metric, with the names of its labels.
type Metrics = BTreeMap<String, BTreeSet<String>>;

/// What the first group of `pattern` matches, each time.
fn find<'a>(pattern: &str, text: &'a str) -> Vec<&'a str> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| &text[found.get_group(1).unwrap()]).collect()
}

/// From an embedded store with a webhook, since that has every metric.
async fn scrape() -> Metrics {
    let (directory, receiver) = (TempDir::new().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let node = Node::start_with(|config| {
        config.backend = Backend::Directory(directory.path().to_owned());
        (config.http_listen, config.push_allow) = (Some(config.listen), vec!["127.0.0.1".into()]);
    });
    let node = node.await;
    node.create_container(None).await;
    let subscribe = CreateSubscriptionRequest {
        container: node.name(),
        subscription: "s".into(),
        push_endpoint: format!("http://{}/", receiver.local_addr().unwrap()),
        push_secret: SECRET.into(),
        ..Default::default()
    };
    node.admin().create_subscription(subscribe).await.unwrap();
    let (_, text) = fetch(node.server.http_address().unwrap(), "GET /metrics", "").await;
    let series = |line: &str| {
        // Prometheus adds these two.
        let labels = find(r#"(\w+)=""#, line).into_iter().chain(["job", "instance"]).map(str::to_owned);
        (find(r"^(\w+)", line)[0].to_owned(), labels.collect())
    };
    text.lines().filter(|line| !line.starts_with('#')).map(series).collect()
}

/// The unknown names in one query, together with the text that shows its labels.
fn unknown(metrics: &Metrics, query: &str) -> Vec<String> {
    let names = find(r"(lapsedb_\w+)", query);
    let known: BTreeSet<&str> =
        names.iter().filter_map(|name| metrics.get(*name)).flatten().map(|label| &**label).collect();
    let patterns = [r#"(\w+)(?:=|!=|=~|!~)""#, r"\b(?:by|on) \(([^)]*)\)", r"\{\{(\w+)\}\}", r"\$labels\.(\w+)"];
    let labels = patterns.into_iter().flat_map(|pattern| find(pattern, query)).flat_map(|list| list.split(", "));
    let labels = labels.filter(|label| !known.contains(label) && !["job", "instance"].contains(label));
    names.iter().copied().filter(|name| !metrics.contains_key(*name)).chain(labels).map(str::to_owned).collect()
}

#[tokio::test]
async fn the_dashboard_and_the_alerts_ask_for_what_exists() {
    let metrics = scrape().await;
    let wrong = r#"sum by (shard) (lapsedb_live_items{code="OK"}) / lapsedb_requests {{method}} $labels.container"#;
    assert_eq!(unknown(&metrics, wrong), ["lapsedb_requests", "code", "shard", "method"]);

    let dashboard: Value = include_str!("../../deploy/dashboard.json").parse().unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let targets = list(&dashboard["panels"]).into_iter().flat_map(|panel| list(&panel["targets"]));
    let panels: Vec<_> = targets.map(|target| text(&target["expr"]) + " " + &text(&target["legendFormat"])).collect();
    let variables: Vec<_> = list(&dashboard["templating"]["list"]).iter().map(|each| text(&each["query"])).collect();
    let alerts: Vec<_> = include_str!("../../deploy/alerts.yml").split("- alert:").skip(1).map(str::to_owned).collect();
    for queries in [panels, variables, alerts] {
        assert!(queries.iter().any(|query| query.contains("lapsedb_")));
        queries.iter().for_each(|query| assert_eq!(unknown(&metrics, query), [""; 0], "{query}"));
    }
}
