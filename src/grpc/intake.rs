//! Bounds the memory of requests that have arrived, in whole or part, and are not yet answered.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use http_body_util::{BodyStream, Limited, StreamBody};
use tokio_stream::StreamExt;
use tonic::{Status, body::Body};

use super::{
    methods::{Access, Method},
    outbox::Connection,
};
use crate::model::{Error, Reason, Result};

/// What tonic decodes at most.
const MESSAGE_BYTES: usize = 4 << 20;
/// What a call that needs no token may send. It is not counted, so it cannot crowd out others.
const OPEN_REQUEST_BYTES: usize = 1 << 10;
/// Large requests are refused past this. Small ones have as much again, so a flood spares them.
const HELD_BYTES: usize = 64 << 20;
const SMALL_REQUEST_BYTES: usize = 32 << 10;
/// Roughly what any call takes.
const CALL_BYTES: usize = 2 << 10;
/// A request that pauses for this long part of the way through loses its share.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Intake(AtomicUsize);

/// One request's share, until it is dropped.
pub struct Held {
    intake: Arc<Intake>,
    connection: Option<Arc<Connection>>,
    bytes: AtomicUsize,
}

impl Intake {
    /// Counts a request's bytes as they arrive. A stream of requests is left to bound itself.
    pub fn watch(
        self: &Arc<Self>,
        request: http::Request<Body>,
        method: &Method,
    ) -> (Option<Arc<Held>>, http::Request<Body>) {
        if method.access == Access::Open {
            return (None, request.map(|body| Body::new(Limited::new(body, OPEN_REQUEST_BYTES))));
        }
        if method.streams_requests {
            return (None, request);
        }
        let connection = request.extensions().get().cloned();
        let held = Arc::new(Held { intake: self.clone(), connection, bytes: AtomicUsize::new(0) });
        let counter = held.clone();
        let request = request.map(|body| {
            Body::new(StreamBody::new(BodyStream::new(body).timeout(LONGEST_PAUSE).map(move |frame| {
                let frame = frame.map_err(|_| Error::overloaded("the rest of the request did not arrive"))??;
                frame.data_ref().map_or(Ok(()), |data| counter.add(data))?;
                Ok::<_, Status>(frame)
            })))
        });
        (Some(held), request)
    }
}

impl Held {
    fn add(&self, data: &[u8]) -> Result<()> {
        let first = self.bytes.load(Relaxed) == 0;
        // A message starts with a flag and its length.
        if let (true, &[_, a, b, c, d, ..]) = (first, data)
            && u32::from_be_bytes([a, b, c, d]) as usize > MESSAGE_BYTES
        {
            return Err(too_large());
        }
        let bytes = data.len() + if first { CALL_BYTES } else { 0 };
        let is_large = self.bytes.fetch_add(bytes, Relaxed) + bytes > SMALL_REQUEST_BYTES;
        let all = self.intake.0.fetch_add(bytes, Relaxed) + bytes;
        if all > if is_large { HELD_BYTES } else { 2 * HELD_BYTES } {
            return Err(Error::overloaded("too many requests are in progress"));
        }
        if is_large && self.connection.as_ref().is_some_and(|connection| connection.is_behind()) {
            return Err(Error::overloaded("this connection has replies waiting"));
        }
        Ok(())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.intake.0.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}

pub fn too_large() -> Error {
    Error::new(Reason::RequestTooLarge, "a request must be at most 4 MiB, and an item in it at most 2 MiB")
}
