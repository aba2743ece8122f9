//! Accepts connections on one address, and serves HTTP on each until it is told to stop.

use std::{convert::Infallible, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Semaphore,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::body::Body;

use super::{executor::EagerExecutor, gather::Gathering, greeting::Greeting, reload::Tls};
use crate::{
    model::{Error, Reason, Result},
    service::{Connection, Service},
};

pub const CONNECTIONS: u32 = 10_000;
/// How long a new connection has for its handshake, and a client to answer a ping.
const PATIENCE: Duration = Duration::from_secs(20);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);
const STREAMS_PER_CONNECTION: u32 = 2048;
/// Past this many streams that were reset before the server saw them, or by the server, HTTP/2 ends the
/// connection as an attack. Its default of 20 is reached by calls that time out during any pause.
const RESET_STREAMS: usize = 16 * 1024;
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 8 << 20;
/// The default of 16 KiB makes a bulk load measurably slower.
const FRAME_BYTES: u32 = 128 << 10;
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 128 << 10;
const SEND_BUFFER_BYTES: usize = 64 << 10;

/// What all of a server's addresses share.
#[derive(Clone)]
pub struct Shared {
    pub tls: Option<Tls>,
    pub service: Service,
    pub connections: Arc<Semaphore>,
    pub tasks: TaskTracker,
    /// Stops accepting, and asks clients to go away.
    pub stopping: CancellationToken,
    /// Drops the connections of those that did not.
    pub stopped: CancellationToken,
}

pub trait Handler: Clone + Send + Sync + 'static {
    /// Browsers speak no HTTP/2 without TLS, so a handler that refuses HTTP/1 is out of reach of a
    /// web page, even one that points its own name at loopback.
    const SPEAKS_HTTP1: bool;

    fn handle(
        self,
        request: http::Request<Body>,
        connection: Arc<Connection>,
    ) -> impl Future<Output = http::Response<Body>> + Send;
}

pub fn bind(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // Without this, a restart would wait for the last run's connections to time out.
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        // All clients reconnect at once after a restart, and one that finds this queue full waits a second or is reset.
        // The kernel lowers the number to its own limit.
        let listener = socket.listen(CONNECTIONS)?;
        listener.local_addr().map(|address| (listener, address))
    };
    listen().map_err(|error| Error::new(Reason::CannotListen, format!("cannot listen on {address}: {error}")))
}

impl Shared {
    pub fn serve(&self, listener: TcpListener, handler: impl Handler) {
        let shared = self.clone();
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(async move {
            loop {
                match listener.accept().await {
                    Ok((socket, _)) => shared.accept(socket, handler.clone()),
                    Err(error) => {
                        tracing::warn!(%error, "a connection could not be accepted");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                }
            }
        }));
    }

    fn accept(&self, socket: TcpStream, handler: impl Handler) {
        let (Ok(slot), Ok(())) = (self.connections.clone().try_acquire_owned(), socket.set_nodelay(true)) else {
            return tracing::debug!("a connection was refused: too many are open");
        };
        // By default the kernel queues megabytes, and a client that reads slowly would look stuck meanwhile.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_BYTES);
        let (shared, close) = (self.clone(), self.stopped.child_token());
        self.tasks.spawn(close.clone().run_until_cancelled_owned(async move {
            let _slot = slot;
            match &shared.tls {
                None => shared.converse(socket, handler, close).await,
                Some(tls) => match tokio::time::timeout(PATIENCE, tls.acceptor().accept(socket)).await {
                    Ok(Ok(socket)) => shared.converse(socket, handler, close).await,
                    Ok(Err(error)) => tracing::debug!(%error, "a TLS handshake failed"),
                    Err(_) => tracing::debug!("a TLS handshake timed out"),
                },
            }
        }));
    }

    async fn converse<H: Handler>(
        &self,
        socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        handler: H,
        close: CancellationToken,
    ) {
        let mut builder = Builder::new(EagerExecutor);
        builder.http1().timer(TokioTimer::new()).header_read_timeout(PATIENCE);
        builder
            .http2()
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .keep_alive_interval(KEEPALIVE_INTERVAL)
            .keep_alive_timeout(PATIENCE)
            .max_concurrent_streams(STREAMS_PER_CONNECTION)
            .max_pending_accept_reset_streams(RESET_STREAMS)
            .max_local_error_reset_streams(RESET_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .max_send_buf_size(SEND_BUFFER_BYTES);
        let builder = if H::SPEAKS_HTTP1 { builder } else { builder.http2_only() };

        let connection = self.service.connection(close);
        let reading = connection.clone();
        let on_progress = move || reading.note_progress();
        let service = service_fn(move |request: http::Request<Incoming>| {
            // A call's future takes kilobytes, and would be copied several times on its way into a task.
            let response = Box::pin(handler.clone().handle(request.map(Body::new), connection.clone()));
            async { Ok::<_, Infallible>(response.await) }
        });
        let converse = |socket| async {
            let mut conversation = pin!(builder.serve_connection(TokioIo::new(socket), service));
            match self.stopping.run_until_cancelled(conversation.as_mut()).await {
                Some(outcome) => outcome,
                None => {
                    conversation.as_mut().graceful_shutdown();
                    conversation.await
                }
            }
        };
        if let Err(error) = Gathering::drive(Greeting::new(socket, PATIENCE), on_progress, converse)
            .await
            .unwrap_or_else(|error| Err(error.into()))
        {
            tracing::debug!(%error, "a connection ended");
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_burst_of_connections_waits_to_be_accepted() {
        let (_listener, address) = bind(([127, 0, 0, 1], 0).into()).unwrap();
        for number in 0..1000 {
            let connection = std::net::TcpStream::connect_timeout(&address, Duration::from_secs(5));
            assert!(connection.is_ok(), "connection {number} found no room; is net.core.somaxconn under 1,000?");
        }
    }
}
