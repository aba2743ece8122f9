//! Each statement touches only the rows that it needs, whatever the planner's statistics say.

use super::*;

const EXPLAIN_ALL: &str = "
    autovacuum = off
    session_preload_libraries = auto_explain
    auto_explain.log_analyze = on
    auto_explain.log_timing = off
    auto_explain.log_format = json
";

/// The rows of containers that no node knows.
fn filler(rows: u32, containers: u32) -> String {
    format!(
        "CREATE TEMPORARY TABLE filler AS SELECT 'filler' || n % {containers} AS container, n FROM generate_series(1, {rows}) AS n;
         INSERT INTO lapsedb.items SELECT container, int4send(n), NULL, n, n, NULL, 0, n % 2, n, '' FROM filler;
         INSERT INTO lapsedb.events SELECT container, n, '', n, n, NULL, 0, n, n, NULL FROM filler;
         INSERT INTO lapsedb.changes SELECT container, n, '' FROM filler;
         INSERT INTO lapsedb.bodies SELECT container, n, '' FROM filler;
         INSERT INTO lapsedb.leases SELECT container, 1, n, 1, n FROM filler; ANALYZE"
    )
}

/// Has the node run every statement that works on a container's contents, but for those that delete all.
async fn exercise(client: &Client) {
    const COUNT: usize = 1000;
    client.create_container(Some(3600)).await;
    subscribe(client).await;
    client.set_change_feed(ChangeFeed::AllVersions).await.unwrap();
    client.load((0..COUNT + 1).map(|id| item(id, None))).await;
    client.touch("0", Some(1)).await.unwrap();
    client.delete("1").await.unwrap();
    client.list().await;
    let container = client.name();
    let validate = SetDefaultTimeToLiveRequest { container, seconds: 1, validate_only: true, ..Default::default() };
    eventually("a count", async || {
        let reply = client.admin().set_default_time_to_live(validate.clone()).await.unwrap();
        reply.into_inner().expiring_item_count.filter(|count| *count > 0)
    })
    .await;
    client.set_default(Some(1), true).await.unwrap();
    client.watch_all().await.take(COUNT).await;
    client.changes(WatchChangesRequest { from_oldest: true, ..Default::default() }, 2 * COUNT).await;

    hand_back(client, &pull(client, 500).await).await;
    acknowledge(client, &pull(client, 100).await).await;
    let (container, subscription) = (client.name(), "s".into());
    client
        .admin()
        .delete_subscription(DeleteSubscriptionRequest { container, subscription, force: true })
        .await
        .unwrap();
    let request =
        UpdateContainerRequest { container: client.name(), event_retention: seconds(1), ..Default::default() };
    client.admin().update_container(request).await.unwrap();
}

/// Adds a plan's scans of the large tables.
fn check(plan: &serde_json::Value, statement: &str, scans: &mut Vec<String>) {
    let text = |key: &str| plan[key].as_str().unwrap_or_default();
    if ["items", "events", "leases", "changes", "bodies"].contains(&text("Relation Name"))
        && text("Node Type") != "ModifyTable"
    {
        let narrowed_by = match text("Index Name") {
            "items_pkey" => "(key ",
            "items_by_expiry" => "ROW(expiry_ms, revision)",
            "events_pkey" | "leases_pkey" => "(sequence ",
            "changes_pkey" => "(number ",
            "bodies_pkey" => "(revision ",
            _ => "ROW(return_ms, sequence)",
        };
        let narrow = text("Node Type") == "Tid Scan" || text("Index Cond").contains(narrowed_by);
        assert!(narrow && plan["Rows Removed by Filter"].as_f64().unwrap_or(0.0) == 0.0, "{statement}\n{plan:#}");
        scans.push(format!("{} {}", text("Relation Name"), text("Index Name")));
    }
    assert!(!text("Node Type").contains("Sort") && plan["Join Filter"].is_null(), "{statement}\n{plan:#}");
    plan["Plans"].as_array().into_iter().flatten().for_each(|inner| check(inner, statement, scans));
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn every_statement_walks_the_right_index() {
    check_plans("").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in LAPSEDB_TEST_POSTGRES_BIN"]
async fn so_does_every_statement_that_is_sent_as_to_a_pooler() {
    check_plans("&pgbouncer=true").await;
}

async fn check_plans(parameters: &str) {
    let database = Database::start_with(|database| database.configure(EXPLAIN_ALL)).await;
    let url = format!("{}?options=-cauto_explain.log_min_duration%3D0{parameters}", database.url());
    let histories = ["SELECT".into(), "VACUUM ANALYZE".into(), filler(200_000, 1), filler(20_000, 20_000)];
    for history in histories {
        database.execute("DROP SCHEMA IF EXISTS lapsedb CASCADE").await;
        let start = database.log().len();
        let (node, [client]) = nodes(&url).await;
        database.execute(&history).await;
        exercise(&client).await;
        database.until("SELECT NOT EXISTS (SELECT FROM lapsedb.events WHERE shard = 'c')").await;
        drop(node);

        let mut scans = Vec::new();
        for entry in database.log()[start..].split("plan:\n").skip(1) {
            let entry = serde_json::Deserializer::from_str(entry).into_iter::<serde_json::Value>().next();
            // The last may be half written.
            let Some(Ok(entry)) = entry else { continue };
            let statement = entry["Query Text"].as_str().unwrap();
            if !["pg_stat_get_activity", "pg_class", "pg_settings"].iter().any(|catalog| statement.contains(catalog)) {
                check(&entry["Plan"], &format!("after {history}:\n{statement}"), &mut scans);
            }
        }
        scans.sort();
        scans.dedup();
        assert_eq!(scans.len(), 12, "seven indexes, and five tables by address: {scans:?}");
    }
}
