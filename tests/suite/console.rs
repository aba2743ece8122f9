//! The console's HTTP side. `tests/browser` drives the page itself.

use std::{fs, net::SocketAddr};

use bytes::Bytes;
use http::{HeaderMap, Request, request::Builder};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::*;

struct Console {
    node: Node,
    address: SocketAddr,
    _directory: TempDir,
}

struct Answer {
    status: u16,
    headers: HeaderMap,
    body: Incoming,
    unread: Vec<u8>,
}

impl Console {
    async fn start() -> Self {
        Self::with_tokens(&[]).await
    }

    /// One token for each role, whose secret is the role's name.
    async fn with_tokens(roles: &[&str]) -> Self {
        let directory = TempDir::new().unwrap();
        let tokens = directory.path().join("tokens");
        let entry = |role| json!({ "name": role, "sha256": hex::encode(Sha256::digest(role)), "roles": [role] });
        fs::write(&tokens, roles.iter().map(|&role| entry(role).to_string()).collect::<Vec<_>>().join("\n")).unwrap();
        let node = Node::start_with(|config| {
            config.http_listen = "127.0.0.1:0".parse().ok();
            config.tokens = (!roles.is_empty()).then_some(tokens);
        });
        let node = node.await;
        Self { address: node.server.http_address().unwrap(), node, _directory: directory }
    }

    /// Over HTTP/2 if the URI is absolute. Otherwise the host is the server's, unless one is set.
    async fn send(&self, mut request: Builder, body: impl Into<Bytes>) -> Answer {
        let socket = TokioIo::new(TcpStream::connect(self.address).await.unwrap());
        let response = if request.uri_ref().unwrap().authority().is_some() {
            let (mut sender, connection) = conn::http2::handshake(TokioExecutor::new(), socket).await.unwrap();
            tokio::spawn(connection);
            sender.send_request(request.body(Full::new(body.into())).unwrap()).await
        } else {
            request.headers_mut().unwrap().entry("host").or_insert(self.address.to_string().parse().unwrap());
            let (mut sender, connection) = conn::http1::handshake(socket).await.unwrap();
            tokio::spawn(connection);
            sender.send_request(request.body(Full::new(body.into())).unwrap()).await
        };
        let (parts, body) = response.unwrap().into_parts();
        Answer { status: parts.status.as_u16(), headers: parts.headers, body, unread: Vec::new() }
    }

    async fn call(&self, method: &str, request: Value) -> Answer {
        self.send(post(method), request.to_string()).await
    }

    /// Sends a request's head, and never its body.
    async fn answer_to_head(&self, content_length: usize) -> String {
        let mut socket = TcpStream::connect(self.address).await.unwrap();
        let head = format!(
            "POST /api/lapsedb.v1.ItemService/CreateItem HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\
             content-type: application/json\r\ncontent-length: {content_length}\r\n\r\n"
        );
        socket.write_all(head.as_bytes()).await.unwrap();
        let mut answer = String::new();
        tokio::time::timeout(PATIENCE / 2, socket.read_to_string(&mut answer)).await.unwrap().unwrap();
        answer
    }
}

impl Answer {
    async fn text(self) -> String {
        String::from_utf8(self.body.collect().await.unwrap().to_bytes().into()).unwrap()
    }

    async fn ok(self) -> Value {
        let (status, text) = (self.status, self.text().await);
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    async fn refused(self, status: u16, reason: &str) -> Value {
        let (found, text) = (self.status, self.text().await);
        let error = serde_json::from_str::<Value>(&text).unwrap()["error"].take();
        assert_eq!((found, error["reason"].as_str()), (status, Some(reason)), "{text}");
        error
    }

    async fn line(&mut self) -> Option<Value> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return Some(serde_json::from_slice(self.unread.drain(..=end).as_slice()).unwrap());
            }
            let frame = tokio::time::timeout(PATIENCE, self.body.frame()).await.unwrap()?;
            self.unread.extend(frame.unwrap().into_data().unwrap());
        }
    }
}

fn post(method: &str) -> Builder {
    Request::post(format!("/api/lapsedb.v1.{method}")).header("content-type", "application/json; charset=utf-8")
}

#[tokio::test]
async fn every_asset_is_served_under_the_policy() {
    let console = Console::start().await;
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/console/assets")).unwrap();
    for file in files.map(Result::unwrap) {
        let path = match file.file_name().to_str().unwrap() {
            "types.d.ts" => continue,
            "index.html" => "/".to_owned(),
            name => format!("/assets/{name}"),
        };
        let answer = console.send(Request::get(&path), "").await;
        let policy = answer.headers["content-security-policy"].to_str().unwrap();
        assert!(policy.starts_with("default-src 'none'") && policy.contains("frame-ancestors 'none'"), "{policy}");
        assert_eq!(answer.headers["x-content-type-options"], "nosniff");
        assert_eq!(answer.status, 200, "{path}");
        assert!(answer.text().await == fs::read_to_string(file.path()).unwrap(), "{path}");
    }
    assert_eq!(console.send(Request::get("/assets/../mod.rs"), "").await.status, 404);
}

#[tokio::test]
async fn items_keep_their_digits_under_every_type_of_partition_key() {
    let console = Console::start().await;
    let create = json!({ "container": "c", "partitionKeyPath": "/key" });
    let container = console.call("AdminService/CreateContainer", create).await.ok().await["container"].take();
    assert_eq!(container.get("defaultTimeToLive"), None);

    // A fast, inexact reading of the last two gives their neighbours.
    for key in [r#""1""#, "1", "true", "null", "-9007199254740991", "0.9999999999999999", "212.91890726713459"] {
        let text = format!(r#"{{"id":"a","key":{key},"big":9007199254740993,"one":1.0"#);
        console
            .call("ItemService/CreateItem", json!({ "container": "c", "json": format!("{text}}}") }))
            .await
            .ok()
            .await;
        let address = format!(r#"{{"container":"c","id":"a","partitionKey":{key}}}"#);
        let answer = console.send(post("ItemService/GetItem"), address).await;
        assert_eq!(answer.headers["cache-control"], "no-store");
        let item = answer.ok().await["item"].take();
        assert!(item["json"].as_str().unwrap().starts_with(&text), "{item}");
        assert_eq!(item["deadlineSource"], "DEADLINE_SOURCE_TTL_OFF");

        let delete = json!({ "container": "c", "id": "a", "partitionKey": item.get("partitionKey").unwrap() });
        console.call("ItemService/DeleteItem", delete).await.ok().await;
    }
    let page = console.call("ItemService/ListItems", json!({ "container": "c" })).await.ok().await;
    assert_eq!((&page["items"], &page["nextPageToken"]), (&json!([]), &json!("")));
}

#[tokio::test]
async fn the_largest_item_passes_with_all_its_escapes() {
    let console = Console::start().await;
    console.node.create_container(None).await;
    let text = format!(r#"{{"id":"a","quotes":"{}"}}"#, r#"\""#.repeat((1 << 20) - 11));
    assert_eq!(text.len(), 2 << 20);
    let reply = console.call("ItemService/CreateItem", json!({ "container": "c", "json": text })).await.ok().await;
    assert!(reply["item"]["json"] == console.node.get("a").await.unwrap().json);
}

#[tokio::test]
async fn errors_carry_their_details() {
    let console = Console::start().await;
    let create = json!({ "container": "c", "requestUnitsPerSecond": 400 });
    console.call("AdminService/CreateContainer", create).await.ok().await;
    console.node.create(item("a", None)).await.unwrap();
    console.node.advance(5000);

    let answer = console.call("AdminService/SetDefaultTimeToLive", json!({ "container": "c", "seconds": 1 })).await;
    assert_eq!(answer.status, 400);
    let error = serde_json::from_str::<Value>(&answer.text().await).unwrap()["error"].take();
    assert_eq!(
        (&error["code"], &error["metadata"]["expiring_item_count"]),
        (&json!("FAILED_PRECONDITION"), &json!("1"))
    );

    console.node.create(sized("large", 2 << 20)).await.unwrap();
    let get = console.call("ItemService/GetItem", json!({ "container": "c", "id": "a" })).await;
    let delay = get.refused(429, "THROTTLED").await["retryDelay"].take();
    assert!(delay.as_str().unwrap().strip_suffix('s').unwrap().parse::<f64>().unwrap() > 0.0);
}

#[tokio::test]
async fn bad_requests_are_told_why() {
    let console = Console::start().await;
    for body in ["", "{", "[]", "{} {}", r#"{"containr":"c"}"#, r#"{"container":1}"#] {
        console.send(post("AdminService/CreateContainer"), body).await.refused(400, "INVALID_REQUEST").await;
    }
    console.call("AdminService/Nothing", json!({})).await.refused(501, "UNKNOWN_METHOD").await;
    assert_eq!(console.send(Request::get("/api/lapsedb.v1.AdminService/ListContainers"), "").await.status, 405);
    assert!(console.answer_to_head((8 << 20) + 1).await.contains("at most 8 MiB"));
}

#[tokio::test]
async fn a_watch_is_lines_that_resume_and_end_with_the_error() {
    let console = Console::start().await;
    let watch = async |request| console.call("ExpirationService/WatchExpirations", request).await;
    watch(json!({ "container": "c" })).await.refused(404, "CONTAINER_NOT_FOUND").await;
    console.node.create_container(Some(1)).await;
    let cursor = watch(json!({ "container": "c" })).await.line().await.unwrap()["result"]["cursor"].take();
    console.node.create(item("a", None)).await.unwrap();
    console.node.advance(1000);

    let mut lines = watch(json!({ "container": "c", "cursor": cursor })).await;
    assert_eq!(lines.line().await.unwrap()["result"]["expirations"], json!([]));
    assert_eq!(lines.line().await.unwrap()["result"]["expirations"][0]["item"]["id"], "a");
    console.node.server.stop().await;
    assert_eq!(lines.line().await.unwrap()["error"]["reason"], "SHUTTING_DOWN");
    assert_eq!(lines.line().await, None);
}

#[tokio::test]
async fn without_tokens_only_loopback_names_are_answered() {
    let console = Console::start().await;
    for path in ["/", "/metrics"] {
        for host in ["localhost", "LocalHost:1", "127.0.0.1:8051", "127.8.9.1", "[::1]:8051"] {
            assert_eq!(console.send(Request::get(path).header("host", host), "").await.status, 200, "{host}");
            assert_eq!(console.send(Request::get(format!("http://{host}{path}")), "").await.status, 200, "{host}");
        }
        for host in ["other.example", "localhost.other.example", "127.0.0.1.other.example:8051", "0.0.0.0", "[::]"] {
            let by_header = Request::get(path).header("host", host);
            let by_authority = Request::get(format!("http://{host}{path}"));
            for request in [by_header, by_authority] {
                console.send(request, "").await.refused(403, "FOREIGN_HOST").await;
            }
        }
    }
}

#[tokio::test]
async fn another_sites_page_changes_nothing() {
    let console = Console::start().await;
    let (create, body) = (|| post("AdminService/CreateContainer"), r#"{"container":"c"}"#);
    for origin in ["null", "", "http://other.example", "http://127.0.0.1:1", "http://127.0.0.1"] {
        console.send(create().header("origin", origin), body).await.refused(403, "FOREIGN_ORIGIN").await;
        console.send(Request::get("/metrics").header("origin", origin), "").await.refused(403, "FOREIGN_ORIGIN").await;
    }
    let rebound = create().header("host", "other.example").header("origin", "http://other.example");
    console.send(rebound, body).await.refused(403, "FOREIGN_HOST").await;

    let path = "/api/lapsedb.v1.AdminService/CreateContainer";
    for content_type in ["text/plain", "text/plain; application/json", "application/x-www-form-urlencoded"] {
        console
            .send(Request::post(path).header("content-type", content_type), body)
            .await
            .refused(400, "NOT_JSON")
            .await;
    }
    console.send(Request::post(path), body).await.refused(400, "NOT_JSON").await;
    let preflight = console.send(Request::options(path).header("origin", "http://other.example"), "").await;
    assert!(!preflight.headers.keys().any(|name| name.as_str().starts_with("access-control")));

    // That this succeeds shows that none of the others did.
    console.send(create().header("origin", format!("http://{}", console.address)), body).await.ok().await;
}

#[tokio::test]
async fn tokens_and_roles_apply_as_to_any_client() {
    let console = Console::with_tokens(&["admin", "read"]).await;
    let call = async |method, token| {
        let request = post(method).header("authorization", format!("Bearer {token}"));
        let request = request.header("host", "db.example").header("origin", "https://db.example");
        console.send(request, r#"{"container":"c"}"#).await
    };
    call("AdminService/CreateContainer", "guess").await.refused(401, "TOKEN_INVALID").await;
    call("AdminService/CreateContainer", "read").await.refused(403, "PERMISSION_DENIED").await;
    call("AdminService/CreateContainer", "admin").await.ok().await;
    call("ItemService/ListItems", "admin").await.refused(403, "PERMISSION_DENIED").await;
    call("ItemService/ListItems", "read").await.ok().await;
    call("ExpirationService/WatchExpirations", "read").await.refused(403, "PERMISSION_DENIED").await;

    assert!(console.answer_to_head(1000).await.contains("TOKEN_MISSING"));
    assert_eq!(console.send(Request::get("/metrics"), "").await.status, 401);
    assert_eq!(console.send(Request::get("/"), "").await.status, 200);
    let metrics = console.send(Request::get("/metrics").header("authorization", "Bearer read"), "").await.text().await;
    assert!(metrics.contains("ListItems"), "{metrics}");
}

#[tokio::test]
async fn the_probes_need_no_token_and_take_any_host() {
    for roles in [&[][..], &["admin"]] {
        let console = Console::with_tokens(roles).await;
        for path in ["/healthz", "/readyz"] {
            assert_eq!(console.send(Request::get(path).header("host", "10.0.0.7:8051"), "").await.text().await, "ok\n");
            assert_eq!(console.send(Request::head(path), "").await.status, 200);
        }
    }
}
