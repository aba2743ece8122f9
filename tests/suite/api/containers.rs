//! Containers and their settings.

use lapsedb::proto::*;
use tonic::Code;

use super::*;

#[tokio::test]
async fn a_new_container_has_safe_defaults_and_its_name_is_taken() {
    let node = Node::start().await;
    let created = node.create_container(None).await;
    let expected = Container {
        name: "c".into(),
        partition_key_path: "/id".into(),
        default_time_to_live: None,
        request_units_per_second: Some(0),
        key_only_events: Some(false),
        change_feed: ChangeFeed::Off.into(),
        event_retention: seconds(24 * 60 * 60),
        ..created.clone()
    };
    assert_eq!((&created, millis(created.create_time)), (&expected, Node::START_MILLIS));
    refused(node.create_container_with(partitioned("/other")).await, Code::AlreadyExists, "CONTAINER_EXISTS");

    let node = node.restart().await;
    let found = node.admin().get_container(GetContainerRequest { container: node.name() }).await.unwrap();
    assert_eq!(found.into_inner().container, Some(expected));
}

#[tokio::test]
async fn an_update_changes_what_is_present_and_never_the_ttl() {
    let node = Node::start().await;
    let mut expected = node.create_container_with(provisioned(500, Some(60))).await.unwrap();
    let request = UpdateContainerRequest { container: node.name(), ..Default::default() };
    let update =
        async |request| node.admin().update_container(request).await.map(|reply| reply.into_inner().container.unwrap());

    let stale = expected.etag.clone();
    let updated =
        update(UpdateContainerRequest { key_only_events: Some(true), etag: stale.clone(), ..request.clone() })
            .await
            .unwrap();
    (expected.key_only_events, expected.etag) = (Some(true), updated.etag.clone());
    assert_eq!(updated, expected);

    let rest =
        UpdateContainerRequest { request_units_per_second: Some(0), event_retention: seconds(5), ..request.clone() };
    let updated = update(rest).await.unwrap();
    (expected.request_units_per_second, expected.event_retention, expected.etag) =
        (Some(0), seconds(5), updated.etag.clone());
    assert_eq!(updated, expected);

    let (mut admin, container, etag) = (node.admin(), || node.name(), || stale.clone());
    let set = |validate_only| SetDefaultTimeToLiveRequest {
        container: container(),
        seconds: 5,
        etag: etag(),
        validate_only,
        force: true,
    };
    for outcome in [
        update(UpdateContainerRequest { etag: etag(), ..request }).await.map(drop),
        admin.set_default_time_to_live(set(false)).await.map(drop),
        admin.set_default_time_to_live(set(true)).await.map(drop),
        admin
            .reset_default_time_to_live(ResetDefaultTimeToLiveRequest {
                container: container(),
                etag: etag(),
                ..Default::default()
            })
            .await
            .map(drop),
        admin
            .remove_default_time_to_live(RemoveDefaultTimeToLiveRequest { container: container(), etag: etag() })
            .await
            .map(drop),
        admin
            .delete_container(DeleteContainerRequest { container: container(), etag: etag(), force: true })
            .await
            .map(drop),
    ] {
        refused(outcome, Code::Aborted, "ETAG_MISMATCH");
    }
    // Writes do not move the settings' etag.
    node.create(item("a", None)).await.unwrap();
    assert_eq!(node.stats().await.container, Some(expected));
}

#[tokio::test]
async fn deleting_one_that_holds_items_needs_force_and_leaves_nothing() {
    let node = Node::start().await;
    for ttl in [None, Some(-1), Some(5)] {
        node.create_container(Some(5)).await;
        assert_eq!((node.list().await.len(), node.log().await.len()), (0, 0));
        node.create(item("a", ttl)).await.unwrap();
        let mut subscriber = node.watch_all().await;

        refused(node.delete_container(false).await, Code::FailedPrecondition, "CONTAINER_NOT_EMPTY");
        node.delete_container(true).await.unwrap();
        refused(subscriber.reply().await, Code::NotFound, "CONTAINER_NOT_FOUND");
        for outcome in [
            node.get("a").await.map(drop),
            node.upsert(item("a", None)).await.map(drop),
            node.delete_container(true).await,
        ] {
            refused(outcome, Code::NotFound, "CONTAINER_NOT_FOUND");
        }
        node.advance(5000);
    }
}

#[tokio::test]
async fn a_recreated_container_uses_its_new_path() {
    let node = Node::start().await;
    for path in ["/a", "/b"] {
        node.create_container_with(partitioned(path)).await.unwrap();
        let written = node.create(format!(r#"{{"id":"x","{}":"{path}"}}"#, &path[1..])).await.unwrap();
        assert_eq!(written.partition_key, key(path));
        node.delete_container(true).await.unwrap();
    }
}

#[tokio::test]
async fn containers_are_listed_by_name_in_pages() {
    let node = Node::start().await;
    for name in ["b", "é", "a", "Z"] {
        node.on(name).create_container(None).await;
    }
    let (mut pages, mut page_token) = (Vec::new(), String::new());
    while pages.is_empty() || !page_token.is_empty() {
        let page = node
            .admin()
            .list_containers(ListContainersRequest { page_size: 2, page_token })
            .await
            .unwrap()
            .into_inner();
        pages.push(page.containers.into_iter().map(|container| container.name).collect::<Vec<_>>());
        page_token = page.next_page_token;
    }
    assert_eq!(pages, [["Z", "a"], ["b", "é"]]);
}

#[tokio::test]
async fn stats_show_the_backlog_and_its_lag() {
    let (node, _) = with_unpurged_item().await;
    node.advance(200);
    let stats = node.stats().await;
    assert_eq!(
        (stats.live_item_count, stats.pending_purge_count, stats.item_bytes),
        (Some(1), Some(1), Some((1 << 20) + 10))
    );
    assert_eq!(stats.purge_lag, Some(prost_types::Duration { seconds: 0, nanos: 200_000_000 }));
    assert_eq!((stats.user_request_units, stats.purge_request_units), (Some(629.95), Some(0.0)));
}
