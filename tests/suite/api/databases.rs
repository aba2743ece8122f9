//! Databases, and containers' full names.

use lapsedb::proto::*;
use tonic::{Code, Status};

use super::access::{entry, guarded, signed};
use crate::support::*;

async fn create(node: &Node, database: &str) -> Result<(), Status> {
    node.admin().create_database(CreateDatabaseRequest { database: database.into() }).await.map(drop)
}

async fn delete(node: &Node, database: &str, force: bool) -> Result<(), Status> {
    node.admin().delete_database(DeleteDatabaseRequest { database: database.into(), force }).await.map(drop)
}

/// The names of the databases and of the containers, each read one to a page.
async fn listed(node: &Node) -> (Vec<String>, Vec<String>) {
    let (mut databases, mut containers, mut page_token) = (Vec::new(), Vec::new(), String::new());
    while databases.is_empty() || !page_token.is_empty() {
        let page = node.admin().list_databases(ListDatabasesRequest { page_size: 1, page_token }).await.unwrap();
        databases.extend(page.get_ref().databases.iter().map(|database| database.name.clone()));
        page_token = page.into_inner().next_page_token;
    }
    while containers.is_empty() || !page_token.is_empty() {
        let page = node.admin().list_containers(ListContainersRequest { page_size: 1, page_token }).await.unwrap();
        containers.push(page.get_ref().containers[0].name.clone());
        page_token = page.into_inner().next_page_token;
    }
    (databases, containers)
}

#[tokio::test]
async fn a_database_lasts_while_it_has_a_container_or_was_created_by_name() {
    let node = Node::start().await;
    for name in ["default/c", "shop/c", "shop/d", "shop-b/c", "shop"] {
        node.on(name).create_container_with(Default::default()).await.unwrap();
    }
    create(&node, "empty").await.unwrap();
    for taken in ["empty", "shop", "default"] {
        refused(create(&node, taken).await, Code::AlreadyExists, "DATABASE_EXISTS");
    }
    node.on("shop/c").create(item("a", None)).await.unwrap();
    refused(node.get("a").await, Code::NotFound, "ITEM_NOT_FOUND");
    refused(node.on("empty/").get("a").await, Code::InvalidArgument, "INVALID_NAME");

    let node = node.restart().await;
    let (databases, containers) = listed(&node).await;
    assert_eq!(databases, ["default", "empty", "shop", "shop-b"]);
    assert_eq!(containers, ["c", "shop", "shop-b/c", "shop/c", "shop/d"]);

    refused(delete(&node, "shop", false).await, Code::FailedPrecondition, "DATABASE_NOT_EMPTY");
    refused(delete(&node, "default", true).await, Code::InvalidArgument, "INVALID_NAME");
    refused(delete(&node, "other", true).await, Code::NotFound, "DATABASE_NOT_FOUND");
    delete(&node, "shop", true).await.unwrap();
    delete(&node, "empty", false).await.unwrap();
    let (databases, containers) = listed(&node).await;
    assert_eq!(databases, ["default", "shop-b"]);
    assert_eq!(containers, ["c", "shop", "shop-b/c"]);
}

#[tokio::test]
async fn a_token_is_matched_by_the_full_name() {
    let tokens = [("bare", "c"), ("full", "default/c"), ("shop", "shop/c")];
    let (node, _, _directory) =
        guarded(&tokens.map(|(name, container)| entry(name, &["read", "admin"], Some(container))).concat()).await;
    for container in ["shop/c", "other/c"] {
        let create = CreateContainerRequest { container: container.into(), ..Default::default() };
        node.admin().create_container(signed("root", create)).await.unwrap();
    }
    for (token, _) in tokens {
        for container in ["c", "default/c", "shop/c"] {
            let list = ListItemsRequest { container: container.into(), ..Default::default() };
            let is_allowed = node.items().list_items(signed(token, list)).await.is_ok();
            assert_eq!(is_allowed, (token == "shop") == (container == "shop/c"), "{token} {container}");
        }
    }
    let seen = node.admin().list_databases(signed("shop", ListDatabasesRequest::default())).await.unwrap().into_inner();
    assert_eq!(seen.databases.iter().map(|database| &*database.name).collect::<Vec<_>>(), ["default", "shop"]);
}
