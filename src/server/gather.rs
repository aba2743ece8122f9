//! Sends the replies that are ready together in one write.
//!
//! HTTP/2 flushes after each reply of more than a few hundred bytes, and the system call and the
//! packet cost both ends more than the rest of a small call. So its flushes are put off until the
//! connection has nothing more to do, and the tasks that were ready to run have had one turn.

use std::{
    future::poll_fn,
    io,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// What waits for one connection at most.
const GATHERED_BYTES: usize = 32 << 10;
/// A connection that has written this much lets the other tasks run, so that large replies hold up no small one.
const TURN_BYTES: usize = 128 << 10;
/// The first size of the buffer: enough for a small reply.
const FEW_BYTES: usize = 2 << 10;
const PROGRESS_BYTES: usize = 1 << 10;

/// A socket whose flushes are made by [`Gathering::drive`].
pub struct Gathering<S>(Arc<Mutex<State<S>>>);

struct State<S> {
    socket: S,
    gathered: BytesMut,
    /// What the conversation has written in this poll.
    turn_bytes: usize,
    on_progress: Box<dyn Fn() + Send>,
}

impl<S: AsyncWrite + Unpin> Gathering<S> {
    /// Runs the conversation that `start` makes, and flushes for it. `on_progress` is called whenever
    /// the socket takes more than the answer to a ping.
    pub async fn drive<F: Future>(
        socket: S,
        on_progress: impl Fn() + Send + 'static,
        start: impl FnOnce(Self) -> F,
    ) -> io::Result<F::Output> {
        let on_progress = Box::new(on_progress);
        let state = Arc::new(Mutex::new(State { socket, gathered: BytesMut::new(), turn_bytes: 0, on_progress }));
        let (mut conversation, mut has_yielded) = (pin!(start(Self(state.clone()))), false);
        poll_fn(|context| {
            if let Poll::Ready(outcome) = conversation.as_mut().poll(context) {
                // One that ends well has shut the socket down. After a fault, its last words are sent if they fit.
                let _ = state.lock().poll_flush(context);
                return Poll::Ready(Ok(outcome));
            }
            let mut state = state.lock();
            state.turn_bytes = 0;
            if state.gathered.is_empty() || std::mem::replace(&mut has_yielded, true) {
                ready!(state.poll_flush(context))?;
                has_yielded = false;
            } else {
                wake_after_others(context);
            }
            Poll::Pending
        })
        .await
    }
}

/// Has the task polled again once the others on its thread have had a turn. A task that woke itself would make the
/// runtime wake an idle thread too, which takes longer than a small call does.
fn wake_after_others(context: &mut Context) {
    let _ = pin!(tokio::task::yield_now()).poll(context);
}

impl<S: AsyncWrite + Unpin> State<S> {
    fn poll_flush(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        while !self.gathered.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(context, &self.gathered))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => {
                    self.gathered.advance(written);
                    if written >= PROGRESS_BYTES {
                        (self.on_progress)();
                    }
                }
            }
        }
        // An idle connection holds no buffer.
        self.gathered = BytesMut::new();
        Pin::new(&mut self.socket).poll_flush(context)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Gathering<S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().socket).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Gathering<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut state = self.0.lock();
        if state.turn_bytes >= TURN_BYTES {
            wake_after_others(context);
            return Poll::Pending;
        }
        if state.gathered.len() >= GATHERED_BYTES {
            ready!(state.poll_flush(context))?;
        }
        let taken = bytes.len().min(GATHERED_BYTES - state.gathered.len());
        // It grows in large steps, since each one copies it.
        let length = state.gathered.len();
        state.gathered.reserve(if length + taken > FEW_BYTES { GATHERED_BYTES } else { FEW_BYTES } - length);
        state.gathered.extend_from_slice(&bytes[..taken]);
        state.turn_bytes += taken;
        Poll::Ready(Ok(taken))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        ready!(state.poll_flush(context))?;
        Pin::new(&mut state.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn flushes_wait_for_the_conversation_to_pause() {
        let (near, mut far) = duplex(1024);
        let mut driven = pin!(Gathering::drive(
            near,
            || {},
            async |mut socket| {
                for reply in [b"one", b"two"] {
                    socket.write_all(reply).await.unwrap();
                    socket.flush().await.unwrap();
                }
                std::future::pending::<()>().await
            }
        ));
        let mut received = Vec::new();
        for expected in ["", "onetwo"] {
            assert!(driven.as_mut().now_or_never().is_none());
            far.read_buf(&mut received).now_or_never();
            assert_eq!(received, expected.as_bytes());
        }
    }

    #[tokio::test]
    async fn a_large_reply_is_written_a_turn_at_a_time() {
        let (near, mut far) = duplex(8 * TURN_BYTES);
        let reply = vec![7; 4 * TURN_BYTES];
        let mut driven = pin!(Gathering::drive(near, || {}, async |mut socket| socket.write_all(&reply).await));
        assert!(driven.as_mut().now_or_never().is_none());
        let first_turn = far.read_buf(&mut Vec::with_capacity(reply.len())).await.unwrap();
        assert!(first_turn <= TURN_BYTES);
        driven.await.unwrap().unwrap();
        assert_eq!(first_turn + far.read_buf(&mut Vec::with_capacity(reply.len())).await.unwrap(), reply.len());
    }

    #[tokio::test]
    async fn a_slow_reader_gets_every_byte_and_holds_the_writer_back() {
        let (near, mut far) = duplex(1000);
        let sent: Vec<u8> = (0..5 * GATHERED_BYTES).map(|index| (index % 251) as u8).collect();
        let written = std::cell::Cell::new(0);
        let mut driven = pin!(Gathering::drive(
            near,
            || {},
            async |mut socket| {
                for piece in sent.chunks(777) {
                    socket.write_all(piece).await.unwrap();
                    written.set(written.get() + piece.len());
                }
                socket.shutdown().await.unwrap();
            }
        ));
        assert!(driven.as_mut().now_or_never().is_none());
        assert!(written.get() <= GATHERED_BYTES + 1000);

        let mut received = Vec::new();
        let (driven, read) = tokio::join!(driven, far.read_to_end(&mut received));
        assert!(driven.is_ok() && read.is_ok() && received == sent);
    }
}
