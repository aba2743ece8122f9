//! `POST /api/<service>/<method>`: any method of the API, in protobuf's JSON.
//!
//! The descriptors drive the translation, so no method is named here. A stream of replies comes
//! back as one JSON object to a line: `{"result": ...}`, and `{"error": ...}` last if it fails.

use std::{
    convert::Infallible,
    sync::{Arc, LazyLock},
    time::Duration,
};

use axum::{
    body::{Body, HttpBody},
    extract::{Path, Request, State},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::StreamExt;
use http::{HeaderMap, header};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, MethodDescriptor, SerializeOptions};
use serde::{Serialize, Serializer};
use tokio::sync::Semaphore;
use tonic::{
    Status,
    client::Grpc,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    metadata::MetadataMap,
};

use super::failure::Failure;
use crate::{
    grpc::{Api, Planes, outbox::Connection},
    model::{Error, Reason, Result},
    proto,
};

/// Room for the API's 4 MiB, with the escapes that JSON adds.
const BODY_BYTES: usize = 8 << 20;
/// For all the bodies that are still arriving. Once translated, a request is the API's to count.
const ARRIVING_BYTES: usize = 64 << 20;
const ARRIVAL_TIME: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Bridge {
    api: Api,
    planes: Planes,
    arriving: Arc<Semaphore>,
}

impl Bridge {
    pub fn new(api: Api, planes: Planes) -> Self {
        Self { api, planes, arriving: Arc::new(Semaphore::new(ARRIVING_BYTES)) }
    }

    async fn read(&self, body: Body, input: MessageDescriptor) -> Result<DynamicMessage> {
        let unread = |why: &dyn std::fmt::Display| {
            let message = format!("the body must be at most 8 MiB, and arrive within a minute: {why}");
            Error::new(Reason::UnreadableBody, message)
        };
        let bytes = body.size_hint().upper().unwrap_or(BODY_BYTES as u64);
        if bytes > BODY_BYTES as u64 {
            return Err(unread(&format_args!("it has {bytes} bytes")));
        }
        let room = self.arriving.try_acquire_many(bytes as u32);
        let _room = room.map_err(|_| Error::overloaded("too many requests are arriving"))?;
        let text = tokio::time::timeout(ARRIVAL_TIME, axum::body::to_bytes(body, BODY_BYTES)).await;
        let text = text.map_err(|error| unread(&error))?.map_err(|error| unread(&error))?;

        let mut json = serde_json::Deserializer::from_slice(&text);
        DynamicMessage::deserialize(input.clone(), &mut json)
            .and_then(|message| json.end().map(|()| message))
            .map_err(|error| Error::new(Reason::InvalidRequest, format!("the body is no {}: {error}", input.name())))
    }
}

pub async fn call(
    State(bridge): State<Bridge>,
    Path((service, method)): Path<(String, String)>,
    request: Request,
) -> Result<Response, Failure> {
    let (parts, body) = request.into_parts();
    require_json(&parts.headers)?;
    // The API decides for itself. This only spares buffering a stranger's body.
    bridge.api.tokens().authenticate(&parts.headers)?;
    let (method, path) = find(&service, &method).ok_or_else(|| Status::unimplemented("there is no such method"))?;
    let message = bridge.read(body, method.input()).await?;

    let connection = parts.extensions.get::<Arc<Connection>>().cloned();
    let counted = move |json: Vec<u8>| match connection.as_ref().and_then(|connection| connection.hold(json.len())) {
        Some(held) => held.attach(json.into()),
        None => Bytes::from(json),
    };
    let token = parts.headers.get(header::AUTHORIZATION).map(|token| (header::AUTHORIZATION, token.clone()));
    let metadata = MetadataMap::from_headers(token.into_iter().collect());
    let (request, codec) = (tonic::Request::from_parts(metadata, parts.extensions, message), Dynamic(method.output()));
    let mut client = Grpc::new(tower::service_fn(move |request| {
        let Bridge { api, planes, .. } = bridge.clone();
        async move { Ok::<_, Infallible>(api.call(planes, request).await) }
    }));

    if !method.is_server_streaming() {
        let reply = client.unary(request, path, codec).await?.into_inner();
        let json = serde_json::to_vec(&Reply(reply)).map_err(internal)?;
        return Ok(([(header::CONTENT_TYPE, "application/json")], counted(json)).into_response());
    }
    let lines = client.server_streaming(request, path, codec).await?.into_inner().map(move |reply| {
        let mut line = match reply {
            Ok(reply) => serde_json::to_vec(&Line { result: Reply(reply) }),
            Err(status) => serde_json::to_vec(&Failure::from(status).json()),
        }?;
        line.push(b'\n');
        Ok::<_, serde_json::Error>(counted(line))
    });
    // The second header stops nginx from holding lines back.
    let headers = [("content-type", "application/x-ndjson"), ("x-accel-buffering", "no")];
    Ok((headers, Body::from_stream(lines)).into_response())
}

/// Another site's page cannot send this type without asking first, and is never told yes.
fn require_json(headers: &HeaderMap) -> Result<()> {
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if content_type.is_some_and(|name| name.trim().eq_ignore_ascii_case("application/json")) {
        return Ok(());
    }
    Err(Error::new(Reason::NotJson, "the content type must be application/json"))
}

fn find(service: &str, method: &str) -> Option<(MethodDescriptor, http::uri::PathAndQuery)> {
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(proto::DESCRIPTORS).expect("the build script made the descriptors"));
    let found = POOL.get_service_by_name(service)?.methods().find(|each| each.name() == method)?;
    Some((found, format!("/{service}/{method}").parse().ok()?))
}

fn internal(error: impl ToString) -> Status {
    Status::internal(error.to_string())
}

/// A message with its zeros and empty lists written out, so that only optional fields can be absent.
struct Reply(DynamicMessage);

#[derive(Serialize)]
struct Line {
    result: Reply,
}

impl Serialize for Reply {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize_with_options(serializer, &SerializeOptions::new().skip_default_fields(false))
    }
}

/// Sends any message, and receives those of one type.
#[derive(Clone)]
struct Dynamic(MessageDescriptor);

impl Codec for Dynamic {
    type Encode = DynamicMessage;
    type Decode = DynamicMessage;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for Dynamic {
    type Item = DynamicMessage;
    type Error = Status;

    fn encode(&mut self, message: DynamicMessage, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        message.encode(buffer).map_err(internal)
    }
}

impl Decoder for Dynamic {
    type Item = DynamicMessage;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<DynamicMessage>, Status> {
        DynamicMessage::decode(self.0.clone(), buffer).map(Some).map_err(internal)
    }
}
