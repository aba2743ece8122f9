//! Cosmos DB's protocol, byte for byte. `tests/sdks` drives it with the real clients.

mod access;
mod containers;
mod feed;
mod items;
mod queries;

use std::time::SystemTime;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use http_body_util::{BodyExt, Full};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use lapsedb::Config;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::{Value, json};

use crate::support::Node;

const PUBLISHED_KEY: &str = "C2y6yDjf5/R+ob0N8A7Cgv30VRDJIWEHLM+4QDU5DE2nQ9nDuVTqobD4b8mGGyPMbIZnqyMsEcaGQy67XIw/Jw==";
const CONTAINER: &str = "/dbs/shop/colls/c";
const ITEMS: &str = "/dbs/shop/colls/c/docs";
const KEY: &str = "x-ms-documentdb-partitionkey";

struct Account {
    node: Node,
    key: String,
}

#[derive(Debug)]
struct Answer {
    status: u16,
    headers: http::HeaderMap,
    body: Value,
    text: String,
}

impl Answer {
    fn header(&self, name: &str) -> &str {
        self.headers.get(name).unwrap_or_else(|| panic!("no {name} in {self:?}")).to_str().unwrap()
    }

    #[track_caller]
    fn is(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.body);
        self
    }

    #[track_caller]
    fn fails(self, status: u16, substatus: u16, words: &str) {
        assert_eq!((self.status, self.header("x-ms-substatus")), (status, &*substatus.to_string()), "{}", self.body);
        assert!(self.body["message"].as_str().unwrap().contains(words), "{}", self.body);
    }

    /// That member of each row of a page of items.
    fn each(&self, pointer: &str) -> Value {
        self.body["Documents"].as_array().unwrap().iter().map(|row| row.pointer(pointer).cloned()).collect()
    }
}

impl Account {
    async fn start(configure: impl FnOnce(&mut Config)) -> Self {
        let node = Node::start_with(|config| {
            config.cosmos_listen = Some(config.listen);
            configure(config);
        });
        Self { node: node.await, key: PUBLISHED_KEY.to_owned() }
    }

    /// With the container `shop/c`, which has these members in its definition, and by default the key `/user`.
    async fn with(mut definition: Value) -> Self {
        let account = Self::start(|_| {}).await;
        account.send("POST /dbs", &[], json!({"id": "shop"})).await.is(201);
        definition["id"] = "c".into();
        definition.as_object_mut().unwrap().entry("partitionKey").or_insert(json!({"paths": ["/user"]}));
        account.send("POST /dbs/shop/colls", &[], definition).await.is(201);
        account
    }

    async fn get(&self, path: &str, headers: &[(&str, &str)]) -> Answer {
        self.send(&format!("GET {path}"), headers, Value::Null).await
    }

    async fn upsert(&self, item: Value) -> Answer {
        self.send(&format!("POST {ITEMS}"), &[("x-ms-documentdb-is-upsert", "True")], item).await
    }

    async fn query(&self, path: &str, text: &str, headers: &[(&str, &str)]) -> Answer {
        let headers = [headers, &[("content-type", "application/query+json")]].concat();
        self.send(&format!("POST {path}"), &headers, json!({"query": text})).await
    }

    /// `line` is a method and a path.
    async fn send(&self, line: &str, headers: &[(&str, &str)], body: Value) -> Answer {
        self.send_bytes(line, headers, if body.is_null() { Vec::new() } else { body.to_string().into() }).await
    }

    async fn send_bytes(&self, line: &str, headers: &[(&str, &str)], body: Vec<u8>) -> Answer {
        let ((method, path), now) = (line.split_once(' ').unwrap(), httpdate::fmt_http_date(SystemTime::now()));
        let date = headers.iter().find(|(name, _)| *name == "x-ms-date").map_or(&*now, |(_, date)| date);
        let mut request = http::Request::builder()
            .method(method)
            .uri(format!("http://{}{path}", self.node.server.cosmos_address().unwrap()))
            .body(Full::new(Bytes::from(body)))
            .unwrap();
        let signed = [("x-ms-date", date), ("authorization", &self.authorization(method, path, date))];
        for (name, value) in signed.iter().chain(headers) {
            request.headers_mut().insert(name.parse::<http::HeaderName>().unwrap(), value.parse().unwrap());
        }
        let (head, body) =
            Client::builder(TokioExecutor::new()).build_http().request(request).await.unwrap().into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        let text = String::from_utf8(body.to_vec()).unwrap();
        let body = if body.is_empty() { Value::Null } else { serde_json::from_slice(&body).unwrap() };
        Answer { status: head.status.as_u16(), headers: head.headers, body, text }
    }

    fn authorization(&self, method: &str, path: &str, date: &str) -> String {
        let path = percent_decode_str(path.trim_end_matches("/operations/partitionkeydelete")).decode_utf8_lossy();
        let mut link: Vec<&str> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        let kind = if link.len() % 2 == 1 { link.pop() } else { link.iter().rev().nth(1).copied() };
        let is_in_rids =
            link.first() == Some(&"offers") || link.get(1).is_some_and(|database| database.ends_with("=="));
        let link = if is_in_rids { link[link.len() - 1].to_lowercase() } else { link.join("/") };
        let text =
            format!("{}\n{}\n{link}\n{}\n\n", method.to_lowercase(), kind.unwrap_or_default(), date.to_lowercase());
        let signer = Hmac::<sha2::Sha256>::new_from_slice(&BASE64_STANDARD.decode(&self.key).unwrap()).unwrap();
        let signature = BASE64_STANDARD.encode(signer.chain_update(text).finalize().into_bytes());
        utf8_percent_encode(&format!("type=master&ver=1.0&sig={signature}"), NON_ALPHANUMERIC).to_string()
    }
}
