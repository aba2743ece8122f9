//! Drops a connection that never says which protocol it speaks.
//!
//! HTTP/2's pings and HTTP/1's timeout for headers begin only after that, so a client that sent part of
//! the preface would otherwise keep its slot for ever.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::Sleep,
};

/// The length of HTTP/2's preface. An HTTP/1 request with a `Host` is longer.
const PREFACE_BYTES: usize = 24;

/// A socket whose reads fail if its first bytes take too long.
pub struct Greeting<S> {
    socket: S,
    /// How many of those bytes are missing, and the time that is left for them.
    awaited: Option<(usize, Pin<Box<Sleep>>)>,
}

impl<S> Greeting<S> {
    pub fn new(socket: S, patience: Duration) -> Self {
        Self { socket, awaited: Some((PREFACE_BYTES, Box::pin(tokio::time::sleep(patience)))) }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Greeting<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.socket).poll_read(context, buffer);
        if let Some((missing, timeout)) = &mut self.awaited {
            if read.is_pending() {
                ready!(timeout.as_mut().poll(context));
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            *missing = missing.saturating_sub(buffer.filled().len() - before);
            self.awaited.take_if(|(missing, _)| *missing == 0);
        }
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Greeting<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
