//! gRPC's framing of messages in a body: a flag for gzip, a length of four bytes, and the message.
//!
//! tonic's own framing does not fit the bounds on memory. It keeps, for as long as a stream is open, a
//! buffer as large as the stream's largest message, and it reads a request before it can be counted.

use std::{
    io::{Read, Write},
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use http_body_util::BodyExt;
use prost::Message;
use tonic::body::Body;

use crate::{
    model::{Error, Reason, Result},
    service::Call,
};

pub const PREFIX_BYTES: usize = 5;
pub const MESSAGE_BYTES: usize = 4 << 20;
/// A request that pauses for this long part of the way through loses its share of memory.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// gzip inflates at most a thousandfold, so a shorter message is quick to inflate.
const INLINE_INFLATE_BYTES: usize = 1 << 10;
const INLINE_DEFLATE_BYTES: usize = 32 << 10;

/// Reads the messages of a request's body.
pub struct MessageReader {
    body: Body,
    /// What has arrived and is not yet read.
    chunk: Bytes,
    is_gzip: bool,
    most_bytes: usize,
}

impl MessageReader {
    pub fn new(body: Body, is_gzip: bool, most_bytes: usize) -> Self {
        Self { body, chunk: Bytes::new(), is_gzip, most_bytes }
    }

    /// The next message, or `None` at the end. While it arrives it counts against `call`, if one is given.
    pub async fn next(&mut self, call: Option<&Call>) -> Result<Option<Bytes>> {
        let expect = |bytes| call.map(|call| call.expect_bytes(bytes)).transpose();
        if !self.fill().await? {
            return Ok(None);
        }
        let mut prefix = self.take(PREFIX_BYTES).await?;
        let (flag, length) = (prefix.get_u8(), prefix.get_u32() as usize);
        if length > self.most_bytes {
            return Err(too_large());
        }
        let _arriving = if length > self.chunk.len() { expect(length)? } else { None };
        let message = self.take(length).await?;
        match flag {
            0 => Ok(Some(message)),
            1 if self.is_gzip => {
                let most_bytes = self.most_bytes;
                if length <= INLINE_INFLATE_BYTES {
                    return inflate(&message, most_bytes).map(Some);
                }
                // The trailer of a gzip stream gives its inflated size. It may lie, so it is only a limit.
                let stated = message.last_chunk().map_or(0, |size| u32::from_le_bytes(*size) as usize);
                let inflating = expect(stated.min(most_bytes))?;
                let inflated =
                    tokio::task::spawn_blocking(move || (inflate(&message, stated.min(most_bytes)), inflating).0);
                inflated.await.map_err(Error::internal)?.map(Some)
            }
            _ => Err(malformed("a message is marked as compressed, and grpc-encoding is not gzip")),
        }
    }

    /// Waits for bytes, and returns false at the end of the body.
    async fn fill(&mut self) -> Result<bool> {
        while self.chunk.is_empty() {
            match self.body.frame().await {
                Some(Ok(frame)) => self.chunk = frame.into_data().unwrap_or_default(),
                Some(Err(status)) => return Err(malformed(status.message())),
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    async fn take(&mut self, length: usize) -> Result<Bytes> {
        if length <= self.chunk.len() {
            return Ok(self.chunk.split_to(length));
        }
        let mut taken = BytesMut::with_capacity(length);
        while taken.len() < length {
            let filled = tokio::time::timeout(LONGEST_PAUSE, self.fill()).await;
            if !filled.map_err(|_| Error::overloaded("the rest of the request did not arrive"))?? {
                return Err(malformed("it ends in the middle of a message"));
            }
            taken.extend_from_slice(&self.chunk.split_to(self.chunk.len().min(length - taken.len())));
        }
        Ok(taken.freeze())
    }
}

fn inflate(message: &[u8], most_bytes: usize) -> Result<Bytes> {
    let mut inflated = Vec::new();
    let outcome = GzDecoder::new(message).take(most_bytes as u64 + 1).read_to_end(&mut inflated);
    outcome.map_err(|error| malformed(&format!("its gzip is damaged: {error}")))?;
    if inflated.len() > most_bytes { Err(too_large()) } else { Ok(inflated.into()) }
}

/// A message with its prefix.
pub fn frame(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut framed = Vec::with_capacity(PREFIX_BYTES + length);
    framed.push(0);
    framed.extend((length as u32).to_be_bytes());
    message.encode_raw(&mut framed);
    framed.into()
}

/// Compresses what [`frame`] made.
pub async fn compress(framed: Bytes) -> Result<Bytes> {
    let is_small = framed.len() <= INLINE_DEFLATE_BYTES;
    let deflate = move || {
        let mut encoder = GzEncoder::new(vec![1; PREFIX_BYTES], Compression::fast());
        let mut compressed =
            encoder.write_all(&framed[PREFIX_BYTES..]).and_then(|()| encoder.finish()).map_err(Error::internal)?;
        let length = (compressed.len() - PREFIX_BYTES) as u32;
        compressed[1..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
        Ok(compressed.into())
    };
    if is_small { deflate() } else { tokio::task::spawn_blocking(deflate).await.map_err(Error::internal)? }
}

pub fn malformed(cause: &str) -> Error {
    Error::new(Reason::InvalidRequest, format!("the request cannot be read: {cause}"))
}

pub fn too_large() -> Error {
    Error::new(Reason::RequestTooLarge, "a request must be at most 4 MiB, and an item in it at most 2 MiB")
}
