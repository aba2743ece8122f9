//! A gRPC server that does nothing: the most that any server behind this API could reach. It has LapseDB's
//! allocator, and starts its calls and gathers its replies with LapseDB's own code.
//!
//! The disk ceiling is the same server on [`BareFiles`]: what is left of that once it reads and syncs files.
//!
//! It is this program run a second time, and LapseDB's client drives it.

#[path = "../../../src/server/executor.rs"]
mod executor;
#[path = "../../../src/server/gather.rs"]
mod gather;

use std::{env, net::SocketAddr, path::Path, process::Command, sync::Arc, time::SystemTime};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, future::OptionFuture};
use hyper::server::conn::http2;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use prost_types::Timestamp;
use tokio::net::TcpListener;
use tonic::{Request, Response, Status, Streaming, codegen::BoxStream};

use self::{executor::EagerExecutor, gather::Gathering};
use super::{
    bare_files::{self, BareFiles},
    lapsedb::Client,
};
use crate::{
    item::{self, Item},
    options::System,
    process::{self, Process},
    proto::{
        self,
        item_service_server::{ItemService, ItemServiceServer},
    },
    report::Metric,
    work::{IN_FLIGHT, Trial},
};

/// As LapseDB's.
const CONNECTION_WINDOW_BYTES: u32 = 8 << 20;
const FRAME_BYTES: u32 = 128 << 10;

pub async fn run(mut trial: Trial<'_>) -> Result<()> {
    let [address, _] = process::free_addresses()?;
    let mut command = Command::new(env::current_exe()?);
    command.args(["--serve-ceiling", &address.to_string(), "--item-bytes", &item::item_bytes().to_string()]);
    let directory = process::data_directory(&trial.options.directory)?;
    if trial.system == System::DiskCeiling {
        bare_files::create(directory.path(), trial.items)?;
        command.arg("--ceiling-files").arg(directory.path());
    } else {
        // With one resident item, the server's one reply passes the client's checks.
        trial.items = 1;
    }
    let mut server = Process::spawn(command)?;
    let client = server.ready(async || Client::connect(&[address]).await).await?;

    let rows = async {
        trial.get(&client).await?;
        trial.upsert(&client, Metric::Upsert).await?;
        trial.bulk_rows(&client).await
    };
    rows.await.with_context(|| server.log_tail())
}

pub async fn serve(address: SocketAddr, directory: Option<&Path>) -> Result<()> {
    let now = Some(Timestamp::from(SystemTime::now()));
    let item = proto::Item {
        id: item::id(0),
        partition_key: Some(item::id(0).into()),
        json: String::new(),
        etag: item::id(1),
        update_time: now,
        expire_time: now,
        deadline_source: proto::DeadlineSource::ContainerDefault.into(),
        countdown_start_time: None,
    };
    let (json, files) = (Item::resident(0, 0).json(), directory.map(BareFiles::open).transpose()?.map(Arc::new));
    let service = TowerToHyperService::new(ItemServiceServer::new(Ceiling { item, json, files }));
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
    /// All of a reply's item but its JSON.
    item: proto::Item,
    /// That of the one item, if there are no files.
    json: String,
    files: Option<Arc<BareFiles>>,
}

impl Ceiling {
    fn read(&self, id: &str) -> Result<proto::Item, Status> {
        let json =
            self.files.as_ref().map_or_else(|| Ok(self.json.clone()), |files| files.read(id).map_err(internal))?;
        Ok(proto::Item { json, ..self.item.clone() })
    }
}

fn internal(error: anyhow::Error) -> Status {
    Status::internal(error.to_string())
}

#[tonic::async_trait]
impl ItemService for Ceiling {
    async fn get_item(
        &self,
        request: Request<proto::GetItemRequest>,
    ) -> Result<Response<proto::GetItemResponse>, Status> {
        let item = Some(self.read(&request.get_ref().id)?);
        Ok(Response::new(proto::GetItemResponse { item, request_charge: 1.0 }))
    }

    async fn upsert_item(
        &self,
        request: Request<proto::UpsertItemRequest>,
    ) -> Result<Response<proto::UpsertItemResponse>, Status> {
        let json = request.into_inner().json;
        if let Some(files) = &self.files {
            files.append(vec![json.clone()]).await.map_err(internal)?;
        }
        let item = Some(proto::Item { json, ..self.item.clone() });
        Ok(Response::new(proto::UpsertItemResponse { item, request_charge: 1.0 }))
    }

    async fn get_items(
        &self,
        request: Request<proto::GetItemsRequest>,
    ) -> Result<Response<proto::GetItemsResponse>, Status> {
        let items = request.get_ref().keys.iter().map(|key| self.read(&key.id)).collect::<Result<_, _>>()?;
        Ok(Response::new(proto::GetItemsResponse { items, unread_keys: Vec::new(), request_charge: 1.0 }))
    }

    async fn bulk_write(
        &self,
        requests: Request<Streaming<proto::BulkWriteRequest>>,
    ) -> Result<Response<BoxStream<proto::BulkWriteResponse>>, Status> {
        let (etag, expire_time, mut indexes) = (self.item.etag.clone(), self.item.expire_time, 0..);
        let files = self.files.clone();
        let reply = move |proto::BulkWriteRequest { operations, .. }| {
            let result = |index| proto::BulkResult { index, etag: etag.clone(), expire_time, ..Default::default() };
            let results = indexes.by_ref().take(operations.len()).map(result).collect();
            let record = |proto::Operation { id, json, .. }| if json.is_empty() { id } else { json };
            let durable = files.as_ref().map(|files| files.append(operations.into_iter().map(record).collect()));
            async move {
                OptionFuture::from(durable).await.transpose().map_err(internal)?;
                Ok(proto::BulkWriteResponse { results, request_charge: 1.0 })
            }
        };
        Ok(Response::new(requests.into_inner().map_ok(reply).try_buffered(IN_FLIGHT).boxed()))
    }
}
