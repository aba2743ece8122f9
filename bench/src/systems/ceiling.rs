//! A gRPC server that does nothing: the most that any server behind this API could reach. It has LapseDB's
//! allocator, and starts its calls and gathers its replies with LapseDB's own code.
//!
//! It is this program run a second time, and LapseDB's client drives it.

#[path = "../../../src/server/executor.rs"]
mod executor;
#[path = "../../../src/server/gather.rs"]
mod gather;

use std::{env, net::SocketAddr, process::Command, time::SystemTime};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt};
use hyper::server::conn::http2;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use prost_types::Timestamp;
use tokio::net::TcpListener;
use tonic::{Request, Response, Status, Streaming, codegen::BoxStream};

use self::{executor::EagerExecutor, gather::Gathering};
use super::lapsedb::Client;
use crate::{
    item::{self, Item},
    process::{self, Process},
    proto::{
        self,
        item_service_server::{ItemService, ItemServiceServer},
    },
    report::Metric,
    work::Trial,
};

/// As LapseDB's.
const CONNECTION_WINDOW_BYTES: u32 = 8 << 20;
const FRAME_BYTES: u32 = 128 << 10;

pub async fn run(trial: Trial<'_>) -> Result<()> {
    let [address, _] = process::free_addresses()?;
    let mut command = Command::new(env::current_exe()?);
    command.args(["--serve-ceiling", &address.to_string()]);
    let mut server = Process::spawn(command)?;
    let client = server.ready(async || Client::connect(&[address]).await).await?;

    // With one resident item, the server's one reply passes the client's checks.
    let mut trial = Trial { items: 1, ..trial };
    let rows = async {
        trial.get(&client).await?;
        trial.upsert(&client, Metric::Upsert).await?;
        trial.bulk_rows(&client).await
    };
    rows.await.with_context(|| server.log_tail())
}

pub async fn serve(address: SocketAddr) -> Result<()> {
    let now = Some(Timestamp::from(SystemTime::now()));
    let item = proto::Item {
        id: item::id(0),
        partition_key: Some(item::id(0).into()),
        json: Item::resident(0, 0).json(),
        etag: item::id(1),
        update_time: now,
        expire_time: now,
        deadline_source: proto::DeadlineSource::ContainerDefault.into(),
        countdown_start_time: None,
    };
    let service = TowerToHyperService::new(ItemServiceServer::new(Ceiling { item }));
    let listener = TcpListener::bind(address).await?;
    loop {
        let ((socket, _), service) = (listener.accept().await?, service.clone());
        socket.set_nodelay(true)?;
        let mut builder = http2::Builder::new(EagerExecutor);
        builder
            .auto_date_header(false)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES);
        tokio::spawn(Gathering::drive(
            socket,
            || {},
            move |socket| builder.serve_connection(TokioIo::new(socket), service),
        ));
    }
}

struct Ceiling {
    item: proto::Item,
}

#[tonic::async_trait]
impl ItemService for Ceiling {
    async fn get_item(&self, _: Request<proto::GetItemRequest>) -> Result<Response<proto::GetItemResponse>, Status> {
        let item = Some(self.item.clone());
        Ok(Response::new(proto::GetItemResponse { item, request_charge: 1.0 }))
    }

    async fn upsert_item(
        &self,
        _: Request<proto::UpsertItemRequest>,
    ) -> Result<Response<proto::UpsertItemResponse>, Status> {
        let item = Some(self.item.clone());
        Ok(Response::new(proto::UpsertItemResponse { item, request_charge: 1.0 }))
    }

    async fn get_items(
        &self,
        request: Request<proto::GetItemsRequest>,
    ) -> Result<Response<proto::GetItemsResponse>, Status> {
        let items = vec![self.item.clone(); request.get_ref().keys.len()];
        Ok(Response::new(proto::GetItemsResponse { items, unread_keys: Vec::new(), request_charge: 1.0 }))
    }

    async fn bulk_write(
        &self,
        requests: Request<Streaming<proto::BulkWriteRequest>>,
    ) -> Result<Response<BoxStream<proto::BulkWriteResponse>>, Status> {
        let (etag, expire_time, mut indexes) = (self.item.etag.clone(), self.item.expire_time, 0..);
        let reply = move |request: proto::BulkWriteRequest| {
            let result = |index| proto::BulkResult { index, etag: etag.clone(), expire_time, ..Default::default() };
            let results = indexes.by_ref().take(request.operations.len()).map(result).collect();
            proto::BulkWriteResponse { results, request_charge: 1.0 }
        };
        Ok(Response::new(requests.into_inner().map_ok(reply).boxed()))
    }
}
