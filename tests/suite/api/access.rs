//! Tokens, roles and planes.

use std::{fs, path::PathBuf};

use bytes::{BufMut, Bytes};
use http_body_util::{BodyExt, Full};
use lapsedb::proto::*;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tonic::{Code, Request, body::Body, transport::Channel};
use tower::ServiceExt;

use super::*;

pub const ROLES: [&str; 6] = ["read", "write", "subscribe", "admin", "backup", "monitor"];
/// The roles whose calls an admin may make.
const OF_ADMIN: [&str; 3] = ["admin", "backup", "monitor"];

/// A line of a tokens file, for a token whose secret is its name.
pub fn entry(name: &str, roles: &[&str], container: Option<&str>) -> String {
    let mut entry = serde_json::json!({ "name": name, "sha256": hex::encode(Sha256::digest(name)), "roles": roles });
    if let Some(container) = container {
        entry["containers"] = serde_json::json!([container]);
    }
    format!("{entry}\n")
}

pub fn signed<T>(token: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    request
}

/// A server with these tokens, the token `root`, and the container `c`.
pub async fn guarded(entries: &str) -> (Node, PathBuf, TempDir) {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("tokens");
    fs::write(&path, entry("root", &ROLES, None) + entries).unwrap();
    let node =
        Node::start_with(|config| (config.tokens, config.push_allow) = (Some(path.clone()), vec!["127.0.0.1".into()]))
            .await;
    let create = CreateContainerRequest { container: node.name(), default_time_to_live: Some(1), ..Default::default() };
    node.admin().create_container(signed("root", create)).await.unwrap();
    (node, path, directory)
}

/// Calls any method with a message that names a container, if it can, and returns the status code.
async fn call(channel: &Channel, path: &str, message: Vec<u8>, token: Option<&str>) -> Code {
    let mut framed = vec![0];
    framed.put_u32(message.len() as u32);
    framed.extend(message);
    let mut request = http::Request::post(path).header("content-type", "application/grpc").header("te", "trailers");
    if let Some(token) = token {
        request = request.header("authorization", format!("Bearer {token}"));
    }
    let request = request.body(Body::new(Full::new(Bytes::from(framed)))).unwrap();
    let (head, mut body) = channel.clone().oneshot(request).await.unwrap().into_parts();
    let code = |headers: &http::HeaderMap| headers.get("grpc-status").map(|code| Code::from_bytes(code.as_bytes()));
    match code(&head.headers) {
        Some(code) => code,
        None => body.frame().await.unwrap().unwrap().trailers_ref().and_then(code).unwrap_or(Code::Ok),
    }
}

async fn call_method(channel: &Channel, method: &MethodDescriptor, token: Option<&str>) -> Code {
    let mut message = DynamicMessage::new(method.input());
    let _ = message.try_set_field_by_name("container", prost_reflect::Value::String("absent".into()));
    call(
        channel,
        &format!("/{}/{}", method.parent_service().full_name(), method.name()),
        message.encode_to_vec(),
        token,
    )
    .await
}

fn methods() -> Vec<MethodDescriptor> {
    let pool = DescriptorPool::decode(DESCRIPTORS).unwrap();
    let methods: Vec<_> = pool.services().flat_map(|service| service.methods().collect::<Vec<_>>()).collect();
    assert!(methods.len() > 30);
    methods
}

#[tokio::test]
async fn every_method_in_the_descriptors_needs_its_role_and_its_container() {
    let entries = ROLES.map(|role| {
        let others: Vec<_> = ROLES
            .into_iter()
            .filter(|other| *other != role && !(*other == "admin" && OF_ADMIN.contains(&role)))
            .collect();
        entry(role, &[role], None) + &entry(&format!("not-{role}"), &others, None)
    });
    let scoped = entry("elsewhere", &ROLES, Some("c")) + &entry("here", &ROLES, Some("absent"));
    let follow = entry("follow", &["read", "subscribe"], None) + &entry("not-follow", &["write", "admin"], None);
    let (node, _, _directory) = guarded(&(entries.concat() + &scoped + &follow)).await;

    for method in methods() {
        let (name, code) =
            (method.name(), async |token: Option<&str>| call_method(&node.channel, &method, token).await);
        let role = match method.parent_service().name() {
            "ItemService" if ["GetItem", "GetItems", "ListItems", "QueryItems"].contains(&name) => "read",
            "ItemService" => "write",
            "ExpirationService" => "subscribe",
            "AdminService" if name == "Backup" => "backup",
            "AdminService" if ["Get", "List", "Forecast"].iter().any(|verb| name.starts_with(verb)) => "monitor",
            "ChangeFeedService" => "follow",
            _ => "admin",
        };
        let allowed = |code| ![Code::Unauthenticated, Code::PermissionDenied, Code::Unimplemented].contains(&code);
        assert_eq!([code(None).await, code(Some("unknown")).await], [Code::Unauthenticated; 2], "{name}");
        assert_eq!(code(Some(&format!("not-{role}"))).await, Code::PermissionDenied, "{name}");
        assert!(allowed(code(Some(role)).await), "{name}");
        assert_eq!(allowed(code(Some("admin")).await), OF_ADMIN.contains(&role), "{name}");
        if role == "follow" {
            assert_eq!([code(Some("not-read")).await, code(Some("not-subscribe")).await], [Code::PermissionDenied; 2]);
        }
        assert_eq!(
            allowed(code(Some("elsewhere")).await),
            ["ListContainers", "ListDatabases"].contains(&name),
            "{name}"
        );
        assert_eq!(
            allowed(code(Some("here")).await),
            !["AdvanceTime", "CreateDatabase", "DeleteDatabase"].contains(&name),
            "{name}"
        );
    }
}

#[tokio::test]
async fn health_is_open_and_reflection_needs_a_token() {
    let (node, _, _directory) = guarded(&entry("bare", &[], None)).await;
    assert_eq!(call(&node.channel, "/grpc.health.v1.Health/Check", Vec::new(), None).await, Code::Ok);
    let long_name = tonic_health::pb::HealthCheckRequest { service: "x".repeat(2000) }.encode_to_vec();
    assert_eq!(call(&node.channel, "/grpc.health.v1.Health/Check", long_name, None).await, Code::InvalidArgument);
    for version in ["v1", "v1alpha"] {
        let path = format!("/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo");
        let list_services = vec![0x3a, 0];
        assert_eq!(call(&node.channel, &path, list_services.clone(), None).await, Code::Unauthenticated);
        assert_eq!(call(&node.channel, &path, list_services, Some("bare")).await, Code::Ok);
    }
    assert_eq!(
        call(&node.channel, "/lapsedb.v1.ItemService/Other", Vec::new(), Some("root")).await,
        Code::Unimplemented
    );
}

#[tokio::test]
async fn a_scoped_admin_lists_only_its_containers() {
    let (node, _, _directory) = guarded(&entry("scoped", &["admin"], Some("d"))).await;
    for container in ["d", "e"] {
        node.admin()
            .create_container(signed(
                "root",
                CreateContainerRequest { container: container.into(), ..Default::default() },
            ))
            .await
            .unwrap();
    }
    let list = signed("scoped", ListContainersRequest { page_size: 1, ..Default::default() });
    let page = node.admin().list_containers(list).await.unwrap().into_inner();
    assert_eq!((page.containers.len(), &*page.containers[0].name, &*page.next_page_token), (1, "d", ""));
}

#[tokio::test]
async fn no_option_widens_a_role() {
    let (node, _, _directory) = guarded(&(entry("writer", &["write"], None) + &entry("admin", &["admin"], None))).await;
    let touch = TouchItemRequest { container: node.name(), id: "a".into(), ..Default::default() };
    for touch in [
        TouchItemRequest { return_item: true, ..touch.clone() },
        TouchItemRequest { condition: "c.a = 1".into(), ..touch },
    ] {
        refused(node.items().touch_item(signed("writer", touch)).await, Code::PermissionDenied, "PERMISSION_DENIED");
    }
    let plain = CreateSubscriptionRequest { container: node.name(), subscription: "s".into(), ..Default::default() };
    let filtered = CreateSubscriptionRequest { filter: "c.a = 1".into(), ..plain.clone() };
    refused(
        node.admin().create_subscription(signed("admin", filtered)).await,
        Code::PermissionDenied,
        "PERMISSION_DENIED",
    );
    node.admin().create_subscription(signed("admin", plain)).await.unwrap();
    let update = UpdateSubscriptionRequest { container: node.name(), subscription: "s".into(), ..Default::default() };
    for update in [
        UpdateSubscriptionRequest { filter: Some("c.a = 1".into()), ..update.clone() },
        UpdateSubscriptionRequest { push_endpoint: Some("http://127.0.0.1:1/".into()), ..update },
    ] {
        refused(
            node.admin().update_subscription(signed("admin", update)).await,
            Code::PermissionDenied,
            "PERMISSION_DENIED",
        );
    }
}

#[tokio::test]
async fn a_writer_cannot_read_through_a_patch_or_a_batch() {
    let (node, _, _directory) = guarded(&entry("writer", &["write"], None)).await;
    let create = CreateItemRequest { container: node.name(), json: r#"{"id":"a","secret":1}"#.into() };
    node.items().create_item(signed("root", create)).await.unwrap();
    let operations = vec![change(PatchOperationType::Set, "/b", "1")];
    let batch = |operation| {
        signed(
            "writer",
            ExecuteBatchRequest { container: node.name(), partition_key: key("a"), operations: vec![operation] },
        )
    };

    let moves = vec![PatchOperation { from: "/secret".into(), ..change(PatchOperationType::Move, "/ttl", "") }];
    let moving = PatchItemRequest { container: node.name(), id: "a".into(), operations: moves, ..Default::default() };
    refused(node.items().patch_item(signed("writer", moving)).await, Code::PermissionDenied, "PERMISSION_DENIED");

    let patch = PatchItemRequest {
        container: node.name(),
        id: "a".into(),
        operations: operations.clone(),
        ..Default::default()
    };
    assert_eq!(node.items().patch_item(signed("writer", patch)).await.unwrap().into_inner().item.unwrap().json, "");
    let patched =
        node.items().execute_batch(batch(Operation { patch: operations, ..by_id(OperationType::Patch, "a") })).await;
    assert_eq!(patched.unwrap().into_inner().results[0].item.as_ref().unwrap().json, "");
    refused(
        node.items().execute_batch(batch(by_id(OperationType::Get, "a"))).await,
        Code::PermissionDenied,
        "PERMISSION_DENIED",
    );
}

#[tokio::test]
async fn a_revoked_token_loses_its_streams_and_others_keep_theirs() {
    let (node, path, _directory) = guarded(&entry("leaving", &ROLES, None)).await;
    let subscribe =
        CreateSubscriptionRequest { container: node.name(), subscription: "s".into(), ..Default::default() };
    node.admin().create_subscription(signed("root", subscribe)).await.unwrap();
    let watch = async |token| {
        let request = signed(token, WatchExpirationsRequest { container: node.name(), ..Default::default() });
        let mut replies = node.expirations().watch_expirations(request).await?.into_inner();
        replies.message().await.map(|_| replies)
    };
    let (mut leaving, mut staying) = (watch("leaving").await.unwrap(), watch("root").await.unwrap());
    let mut bulk = node.items().bulk_write(signed("leaving", tokio_stream::pending())).await.unwrap().into_inner();
    let pull = PullExpirationsRequest {
        container: node.name(),
        subscription: "s".into(),
        wait: seconds(50),
        ..Default::default()
    };
    let mut expirations = node.expirations();
    let pull = tokio::spawn(async move { expirations.pull_expirations(signed("leaving", pull)).await });

    // A line that is spoilt loses its own token and no other.
    fs::write(&path, entry("root", &ROLES, None) + "{oops\n" + &entry("new", &["subscribe"], None)).unwrap();
    refused(leaving.message().await, Code::Unauthenticated, "TOKEN_REVOKED");
    refused(bulk.message().await, Code::Unauthenticated, "TOKEN_REVOKED");
    assert_eq!(pull.await.unwrap().unwrap_err().code(), Code::Unauthenticated);
    refused(watch("leaving").await, Code::Unauthenticated, "TOKEN_INVALID");
    watch("new").await.unwrap();

    node.items()
        .create_item(signed("root", CreateItemRequest { container: node.name(), json: item("a", None) }))
        .await
        .unwrap();
    node.advance(1000);
    assert_eq!(ids(&staying.message().await.unwrap().unwrap().expirations), ["a"]);
}

#[tokio::test]
async fn admin_listen_moves_the_control_plane() {
    let node = Node::start_with(|config| config.admin_listen = Some(config.listen)).await;
    let admin = Client::new(&format!("http://{}", node.server.admin_address().unwrap()));
    for method in methods() {
        let control = ["AdminService", "TestClockService"].contains(&method.parent_service().name());
        assert_eq!(
            call_method(&node.channel, &method, None).await == Code::Unimplemented,
            control,
            "{}",
            method.name()
        );
        assert_eq!(
            call_method(&admin.channel, &method, None).await == Code::Unimplemented,
            !control,
            "{}",
            method.name()
        );
    }
    assert_eq!(call(&admin.channel, "/grpc.health.v1.Health/Check", Vec::new(), None).await, Code::Ok);
}

#[tokio::test]
async fn admin_changes_are_logged_by_name_and_secrets_and_items_never() {
    let directory = TempDir::new().unwrap();
    let (path, secret) = (directory.path().join("tokens"), "sesame");
    fs::write(&path, entry(secret, &ROLES, None).replacen(secret, "ops", 1)).unwrap();
    let mut command = Process::on(&directory.path().join("data"));
    let (mut server, client) = Process::start(command.arg("--tokens").arg(path).args(["--log", "trace"])).await;

    let create = CreateContainerRequest { container: client.name(), ..Default::default() };
    client.admin().create_container(signed(secret, create)).await.unwrap();
    let set = SetDefaultTimeToLiveRequest { container: client.name(), seconds: 60, ..Default::default() };
    client.admin().set_default_time_to_live(signed(secret, set)).await.unwrap();
    for (token, json, stored) in
        [(secret, r#"{"id":"a","card":"4111"}"#, true), (secret, r#"{"card":"4111"#, false), ("sesame2", "{}", false)]
    {
        let request = signed(token, CreateItemRequest { container: client.name(), json: json.into() });
        assert_eq!(client.items().create_item(request).await.is_ok(), stored);
    }
    server.signal(rustix::process::Signal::TERM);
    server.exit().await;

    let log = server.log();
    for change in ["container created", "default TTL set"] {
        assert!(log.lines().any(|line| line.contains(change) && line.contains("ops")), "{change}");
    }
    assert!(!log.contains(secret) && !log.contains("card"));
}

#[tokio::test]
async fn grpc_is_out_of_reach_of_a_web_page() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let node = Node::with_default(None).await;
    let mut socket = tokio::net::TcpStream::connect(node.server.address()).await.unwrap();
    let head = "POST /lapsedb.v1.AdminService/DeleteContainer HTTP/1.1\r\nhost: other.example\r\nconnection: close\r\n\
        content-type: application/grpc\r\ncontent-length: 8\r\n\r\n";
    socket.write_all(&[head.as_bytes(), &[0, 0, 0, 0, 3, 10, 1, b'c']].concat()).await.unwrap();
    let mut answer = Vec::new();
    let _ = socket.read_to_end(&mut answer).await;
    assert!(!answer.starts_with(b"HTTP"));
    node.create(item("still here", None)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_is_logged_though_its_caller_has_left() {
    let directory = TempDir::new().unwrap();
    let (server, client) = Process::start(&mut Process::on(directory.path())).await;
    client.create_container(None).await;
    for name in 0..300 {
        let mut admin = client.admin();
        let create = CreateContainerRequest { container: name.to_string(), ..Default::default() };
        let call = tokio::spawn(async move { admin.create_container(create).await });
        // Callers leave at many different points of their calls.
        (0..name * 3).for_each(|_| std::thread::yield_now());
        call.abort();
    }
    client.on("last").create_container(None).await;
    eventually("a line for each container", async || {
        let list = ListContainersRequest { page_size: 1000, ..Default::default() };
        let created = client.admin().list_containers(list).await.unwrap().into_inner().containers.len();
        (server.log().matches("container created").count() == created).then_some(())
    })
    .await;
}
