//! Reading every item over HTTP: through the console's bridge, and through Cosmos DB's protocol.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::json;

use super::Timer;
use crate::systems::{cosmos, lapsedb::RESIDENT};

pub async fn run(timer: &mut Timer<'_, '_>, console: SocketAddr, cosmos: SocketAddr) -> Result<()> {
    timer.time("List through the console's bridge", list_by_bridge(console)).await?;
    let (client, items) = (cosmos::Client::connect(cosmos).await?, timer.items);
    let read = |headers, next, body| read_pages(&client, items, headers, next, body);
    let (continuation, query) = (["x-ms-continuation"; 2], json!({"query": "SELECT * FROM c"}).to_string());
    timer.time("List through Cosmos DB's protocol", read(&[], continuation, None)).await?;
    let headers = [
        ("content-type", "application/query+json"),
        ("x-ms-documentdb-isquery", "true"),
        ("x-ms-documentdb-query-enablecrosspartition", "true"),
    ];
    timer.time("`SELECT *` through it", read(&headers, continuation, Some(query))).await?;
    timer
        .time("The change feed through it", read(&[("a-im", "Incremental feed")], ["etag", "if-none-match"], None))
        .await
}

/// Every item has this once, and parsing the page would take the client longer than the server.
fn count(page: &[u8]) -> Result<u64> {
    Ok(str::from_utf8(page)?.matches("session").count() as u64)
}

async fn list_by_bridge(address: SocketAddr) -> Result<u64> {
    let (client, mut token, mut total) = (Client::builder(TokioExecutor::new()).build_http(), String::new(), 0);
    loop {
        let body = json!({"container": RESIDENT, "pageSize": 1000, "pageToken": token}).to_string();
        let request = Request::post(format!("http://{address}/api/lapsedb.v1.ItemService/ListItems"));
        let response =
            client.request(request.header("content-type", "application/json").body(Full::<Bytes>::from(body))?).await?;
        ensure!(response.status().is_success(), "the bridge answered {}", response.status());
        let page = response.into_body().collect().await?.to_bytes();
        total += count(&page)?;
        let (_, rest) = str::from_utf8(&page)?.rsplit_once(r#""nextPageToken":""#).context("a page has no token")?;
        token = rest.split('"').next().unwrap_or_default().to_owned();
        if token.is_empty() {
            return Ok(total);
        }
    }
}

/// A reply's header `given` is sent back as the header `sent`.
async fn read_pages(
    client: &cosmos::Client,
    items: u64,
    headers: &[(&str, &str)],
    [given, sent]: [&str; 2],
    body: Option<String>,
) -> Result<u64> {
    let (container, mut position, mut total) = (format!("dbs/default/colls/{RESIDENT}"), None::<String>, 0);
    while total < items {
        let mut headers = [headers, &[("x-ms-max-item-count", "1000")]].concat();
        headers.extend(position.as_deref().map(|position| (sent, position)));
        let page = client.exchange(0, (&container, "docs", None), &headers, body.clone()).await?;
        total += count(page.body())?;
        let Some(next) = page.headers().get(given) else { break };
        position = Some(next.to_str()?.to_owned());
    }
    Ok(total)
}
