//! A client that speaks HTTP/2 itself, for what a gRPC library would correct, enforce or hide.

use std::{fmt::Display, io::Read};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flate2::read::GzDecoder;
use h2::{
    Reason, RecvStream, SendStream,
    client::{Builder, ResponseFuture, SendRequest},
};
use http::HeaderMap;
use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use super::PATIENCE;

/// A message's flag and length.
const PREFIX_BYTES: usize = 5;

/// One connection, which never reconnects. Dropping it closes the socket.
pub struct RawClient {
    address: String,
    sender: SendRequest<Bytes>,
    _connection: AbortOnDropHandle<Result<(), h2::Error>>,
}

pub struct RawCall {
    request: SendStream<Bytes>,
    response: ResponseFuture,
    body: Option<RecvStream>,
    unread: BytesMut,
    /// The reply's headers, once `message` has returned.
    pub headers: HeaderMap,
    /// Whether the last message came compressed.
    pub was_compressed: bool,
}

/// An uncompressed message with gRPC's prefix.
pub fn framed(message: &impl Message) -> Bytes {
    frame(false, &message.encode_to_vec())
}

pub fn frame(is_compressed: bool, payload: &[u8]) -> Bytes {
    let mut frame = vec![u8::from(is_compressed)];
    frame.put_u32(payload.len() as u32);
    frame.extend(payload);
    frame.into()
}

impl RawClient {
    pub async fn connect(address: impl Display) -> Self {
        let address = address.to_string();
        let socket = TcpStream::connect(&address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        // It remembers every stream that it resets, so that a late frame on one is no protocol error.
        let mut builder = Builder::new();
        builder.max_concurrent_reset_streams(usize::MAX).reset_stream_duration(PATIENCE);
        let (sender, connection) = builder.handshake(socket).await.unwrap();
        Self { address, sender, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) }
    }

    /// Sends a whole request. `method` is a full path, or one of LapseDB's such as `ItemService/GetItem`.
    pub async fn send(&self, method: &str, headers: &[(&str, &str)], body: Bytes) -> RawCall {
        self.start(method, headers, body, true).await
    }

    /// Sends the first bytes of a request, and never the rest.
    pub async fn begin(&self, method: &str, headers: &[(&str, &str)], body: Bytes) -> RawCall {
        self.start(method, headers, body, false).await
    }

    async fn start(&self, method: &str, headers: &[(&str, &str)], body: Bytes, is_whole: bool) -> RawCall {
        let package = if method.starts_with('/') { "" } else { "/lapsedb.v1." };
        let mut request = http::Request::post(format!("http://{}{package}{method}", self.address));
        for (name, value) in [("content-type", "application/grpc"), ("te", "trailers")].iter().chain(headers) {
            request = request.header(*name, *value);
        }
        let mut sender = self.sender.clone().ready().await.expect("an open connection");
        let (response, mut request) = sender.send_request(request.body(()).unwrap(), false).unwrap();
        request.send_data(body, is_whole).unwrap();
        let (unread, headers) = Default::default();
        RawCall { request, response, body: None, unread, headers, was_compressed: false }
    }
}

impl RawCall {
    /// The next message, or `None` if the call has ended with OK. A broken stream is UNKNOWN.
    pub async fn message<M: Message + Default>(&mut self) -> Result<Option<M>, Status> {
        let payload = tokio::time::timeout(PATIENCE, self.payload()).await.expect("a reply")?;
        Ok(payload.map(|payload| M::decode(payload).unwrap()))
    }

    /// Reads to the end, and returns the call's status.
    pub async fn end(&mut self) -> Result<(), Status> {
        while self.message::<()>().await?.is_some() {}
        Ok(())
    }

    /// Sends RST_STREAM, as a library does when its caller gives up.
    pub fn reset(&mut self) {
        self.request.send_reset(Reason::CANCEL);
    }

    async fn payload(&mut self) -> Result<Option<Bytes>, Status> {
        let broken = |error: h2::Error| Status::unknown(format!("the stream broke: {error:?}"));
        if self.body.is_none() {
            let (head, body) = (&mut self.response).await.map_err(broken)?.into_parts();
            (self.headers, self.body) = (head.headers, Some(body));
        }
        loop {
            if let Some(status) = Status::from_header_map(&self.headers) {
                return outcome(status);
            }
            if let Some(payload) = self.split_payload() {
                return Ok(Some(payload));
            }
            let body = self.body.as_mut().unwrap();
            let Some(data) = body.data().await.transpose().map_err(broken)? else {
                let trailers = body.trailers().await.map_err(broken)?.expect("trailers");
                return outcome(Status::from_header_map(&trailers).expect("a status"));
            };
            body.flow_control().release_capacity(data.len()).map_err(broken)?;
            self.unread.extend_from_slice(&data);
        }
    }

    fn split_payload(&mut self) -> Option<Bytes> {
        let length = self.unread.get(1..PREFIX_BYTES)?.get_u32() as usize;
        if self.unread.len() < PREFIX_BYTES + length {
            return None;
        }
        self.was_compressed = self.unread.split_to(PREFIX_BYTES)[0] == 1;
        let payload = self.unread.split_to(length).freeze();
        if !self.was_compressed {
            return Some(payload);
        }
        let mut inflated = Vec::new();
        GzDecoder::new(&payload[..]).read_to_end(&mut inflated).unwrap();
        Some(inflated.into())
    }
}

fn outcome(status: Status) -> Result<Option<Bytes>, Status> {
    if status.code() == Code::Ok { Ok(None) } else { Err(status) }
}

/// Sends a request such as `GET /metrics` to the HTTP address, and returns the status and the body.
pub async fn fetch(address: impl Display, request: &str, json: &str) -> (u16, String) {
    let mut socket = TcpStream::connect(address.to_string()).await.unwrap();
    let length = json.len();
    let request = format!(
        "{request} HTTP/1.0\r\nhost: {address}\r\ncontent-type: application/json\r\n\
         content-length: {length}\r\n\r\n{json}"
    );
    socket.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    tokio::time::timeout(PATIENCE, socket.read_to_string(&mut response)).await.expect("a response").unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}
