//! gRPC's framing of messages in a body: a flag for gzip, a length of four bytes, and the message.
//!
//! tonic's own framing does not fit the bounds on memory. It keeps, for as long as a stream is open, a
//! buffer as large as the stream's largest message, and it reads a request before it can be counted.

use std::{
    io::{Read, Write},
    time::Duration,
};

use bytes::{Buf, Bytes};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use http_body_util::BodyExt;
use prost::Message;
use tonic::body::Body;

use crate::{
    model::{Error, Reason, Result},
    service::{Arrival, Call},
};

pub const PREFIX_BYTES: usize = 5;
pub const MESSAGE_BYTES: usize = 4 << 20;
/// A request that pauses for this long part of the way through loses its share of memory.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A larger message is inflated off the runtime's workers.
const INLINE_GZIP_BYTES: usize = 32 << 10;
/// A message gets a buffer of its full stated length only once this much of it has come.
const FIRST_BUFFER_BYTES: usize = 64 << 10;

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

    /// The next message, or `None` at the end. Unless it is `counted`, the caller must bound its memory.
    pub async fn next(&mut self, call: &Call, counted: bool) -> Result<Option<Bytes>> {
        if !self.fill().await? {
            return Ok(None);
        }
        let mut prefix = self.take(PREFIX_BYTES, || None).await?;
        let (flag, length) = (prefix.get_u8(), prefix.get_u32() as usize);
        if length > self.most_bytes {
            return Err(too_large());
        }
        let message = self.take(length, || counted.then(|| call.arrival())).await?;
        match flag {
            0 => Ok(Some(message)),
            1 if self.is_gzip => {
                // The trailer of a gzip stream gives its inflated size. It may lie, so it is only a limit.
                let stated = message.last_chunk().map_or(0, |size| u32::from_le_bytes(*size) as usize);
                let (limit, most_bytes) = (stated.min(self.most_bytes), self.most_bytes);
                let inflate = move || inflate(&message, limit, most_bytes).map(Some);
                if limit <= INLINE_GZIP_BYTES {
                    return inflate();
                }
                call.offload(if counted { limit } else { 0 }, inflate).await?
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

    async fn take(&mut self, length: usize, arrival: impl FnOnce() -> Option<Arrival>) -> Result<Bytes> {
        if length <= self.chunk.len() {
            return Ok(self.chunk.split_to(length));
        }
        let (mut taken, mut arrival) = (Vec::with_capacity(length.min(FIRST_BUFFER_BYTES)), arrival());
        while taken.len() < length {
            let filled = tokio::time::timeout(LONGEST_PAUSE, self.fill()).await;
            if !filled.map_err(|_| Error::overloaded("the rest of the request did not arrive"))?? {
                return Err(malformed("it ends in the middle of a message"));
            }
            let piece = self.chunk.split_to(self.chunk.len().min(length - taken.len()));
            arrival.iter_mut().try_for_each(|arrival| arrival.count(taken.len() + piece.len()))?;
            if taken.len() + piece.len() > FIRST_BUFFER_BYTES {
                taken.reserve_exact(length - taken.len());
            }
            taken.extend_from_slice(&piece);
        }
        Ok(taken.into())
    }
}

fn inflate(message: &[u8], limit: usize, most_bytes: usize) -> Result<Bytes> {
    let mut inflated = Vec::new();
    let outcome = GzDecoder::new(message).take(limit as u64 + 1).read_to_end(&mut inflated);
    outcome.map_err(|error| malformed(&format!("its gzip is damaged: {error}")))?;
    match inflated.len() {
        length if length > most_bytes => Err(too_large()),
        length if length > limit => Err(malformed("its gzip is damaged: it is longer than it says")),
        _ => Ok(inflated.into()),
    }
}

/// A message with its prefix.
pub struct Framed(pub Bytes);

impl<M: Message> From<M> for Framed {
    fn from(message: M) -> Self {
        let mut framed = Self::buffer(message.encoded_len());
        message.encode_raw(&mut framed);
        Self::finish(framed)
    }
}

impl Framed {
    /// One message that has the fields of all the `parts`, as protobuf reads messages that lie end to end. A long list
    /// is quicker to send so, since each element is encoded and freed while it is in the CPU's cache.
    pub fn of_parts<M: Message>(expected_bytes: usize, parts: impl Iterator<Item = Result<M>>) -> Result<Self> {
        let mut framed = Self::buffer(expected_bytes);
        for part in parts {
            part?.encode_raw(&mut framed);
        }
        Ok(Self::finish(framed))
    }

    fn buffer(message_bytes: usize) -> Vec<u8> {
        let mut framed = Vec::with_capacity(PREFIX_BYTES + message_bytes);
        framed.extend([0; PREFIX_BYTES]);
        framed
    }

    fn finish(mut framed: Vec<u8>) -> Self {
        let length = (framed.len() - PREFIX_BYTES) as u32;
        framed[1..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
        // The bound on replies counts their lengths, so spare capacity would be memory that it does not see.
        framed.shrink_to_fit();
        Self(framed.into())
    }
}

/// Compresses the bytes of a [`Framed`].
pub async fn compress(call: Call, framed: Bytes) -> Result<Bytes> {
    let bytes = framed.len();
    let deflate = move || {
        let mut encoder = GzEncoder::new(vec![1; PREFIX_BYTES], Compression::fast());
        let compressed = encoder.write_all(&framed[PREFIX_BYTES..]).and_then(|()| encoder.finish());
        Ok(Framed::finish(compressed.map_err(Error::internal)?).0)
    };
    call.convert_reply(bytes, deflate).await
}

pub fn malformed(cause: &str) -> Error {
    Error::new(Reason::InvalidRequest, format!("the request cannot be read: {cause}"))
}

pub fn too_large() -> Error {
    Error::new(Reason::RequestTooLarge, "a request must be at most 4 MiB, and an item in it at most 2 MiB")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{GetItemsResponse, Item};

    #[test]
    fn parts_make_the_same_message_as_the_whole() {
        let items = ["a", "", "b"].map(|id| Item { id: id.into(), ..Default::default() });
        let last = GetItemsResponse { request_charge: 2.5, ..Default::default() };
        let whole = Framed::from(GetItemsResponse { items: items.to_vec(), ..last.clone() });
        for expected_bytes in [0, 1000] {
            let parts = items.iter().map(|item| GetItemsResponse { items: vec![item.clone()], ..Default::default() });
            assert_eq!(Framed::of_parts(expected_bytes, parts.chain([last.clone()]).map(Ok)).unwrap().0, whole.0);
        }
    }
}
