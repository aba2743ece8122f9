//! A pool of connections for each host in the URL.

use std::{
    ops::RangeInclusive,
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::sync::CancellationToken;

use super::{
    connection::Connection,
    failure::Failure,
    host::Host,
    link::Connector,
    liveness::send_heartbeats,
    runtime::OwnedRuntime,
    trust,
    url::{Url, misconfigured},
};
use crate::model::{Error, Reason, Result};

pub const DEFAULT_CONNECTIONS: usize = 30;
const CONNECTIONS: RangeInclusive<usize> = 10..=1000;
/// Three for the store's slow writers, and one each for the check, the heartbeats and the poll for signals.
/// Like the other writers, they must never wait behind reads.
const UPKEEP_CONNECTIONS: usize = 6;
/// Each is a thread, and a heartbeat that names them all must fit the server's record of a statement.
const MOST_WRITERS: usize = 32;
const SNAPSHOT_WAIT: Duration = Duration::from_secs(3);

pub struct Pools {
    hosts: Vec<Arc<Host>>,
    connect_timeout: Duration,
    writers: usize,
    snapshots: Arc<Semaphore>,
    /// For waits, whatever runtime the store's users have.
    runtime: OwnedRuntime,
}

impl Pools {
    pub fn new(url: &str, authority: Option<&Path>, connections: usize) -> Result<Self> {
        if !CONNECTIONS.contains(&connections) {
            let message =
                format!("--postgres-connections must be from {} to {}", CONNECTIONS.start(), CONNECTIONS.end());
            return Err(Error::new(Reason::InvalidConfiguration, message));
        }
        let password = std::env::var_os("PGPASSWORD");
        let url = Url::parse(url, password.as_deref().map(OsStrExt::as_bytes))?;
        let tls = MakeRustlsConnect::new(trust::client_config(&url, authority)?);
        let runtime = OwnedRuntime::new(tokio::runtime::Builder::new_multi_thread().worker_threads(1));
        let runtime = runtime.map_err(misconfigured)?;
        let host = |address| {
            let connector = Connector {
                address,
                login: url.login.clone(),
                tls: tls.clone(),
                pooled: url.pooled.into(),
                citus: false.into(),
            };
            let host = Arc::new(Host::new(connector, connections, runtime.handle().clone()));
            let beating = Arc::downgrade(&host);
            runtime.spawn_blocking(move || send_heartbeats(&beating));
            host
        };
        let hosts = url.hosts.iter().cloned().map(host).collect();
        let writers = (connections / 5).min(MOST_WRITERS);
        Ok(Self {
            hosts,
            connect_timeout: url.connect_timeout,
            writers,
            snapshots: Arc::new(Semaphore::new(connections - writers - UPKEEP_CONNECTIONS)),
            runtime,
        })
    }

    pub fn host_count(&self) -> usize {
        self.hosts.len()
    }

    /// How many transactions may write at once.
    pub fn writers(&self) -> usize {
        self.writers
    }

    pub fn has_found_citus(&self) -> bool {
        self.hosts.iter().any(|host| host.connector.citus.load(Relaxed))
    }

    /// The tokens of the links on which this node is writing.
    pub fn writing_tokens(&self) -> Vec<i64> {
        self.hosts.iter().flat_map(|host| host.writes.older_than(Duration::ZERO)).collect()
    }

    /// Leave to use a connection for a snapshot.
    pub fn snapshot_slot(&self) -> Result<OwnedSemaphorePermit> {
        let slot = self.snapshots.clone().acquire_owned();
        let slot = self.runtime.block_on(async { tokio::time::timeout(SNAPSHOT_WAIT, slot).await });
        slot.ok()
            .and_then(Result::ok)
            .ok_or_else(|| Error::overloaded("reads are using all their database connections"))
    }

    pub fn connect(&self, host: usize, abandoned: CancellationToken) -> Result<Connection, Failure> {
        let host = &self.hosts[host];
        Ok(Connection::new(host.borrow(self.connect_timeout, &abandoned)?, host.clone(), abandoned))
    }
}
