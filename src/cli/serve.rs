//! `lapsedb serve`.

use std::{
    io::{self, IsTerminal},
    net::{SocketAddr, ToSocketAddrs},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use super::values::duration;
use crate::{Backend, Config, ManualClock, Server, TlsFiles};

/// Which store to open.
#[derive(Clone, clap::Args)]
pub struct Location {
    /// The directory of the embedded store [default: lapsedb-data]
    #[arg(long, env = "LAPSEDB_DATA_DIR", value_name = "DIR", conflicts_with = "postgres")]
    data_dir: Option<PathBuf>,

    /// Keep everything in this PostgreSQL database, which other nodes may share
    #[arg(long, env = "LAPSEDB_POSTGRES", hide_env_values = true, value_name = "URL")]
    postgres: Option<String>,

    /// Trust these authorities, and not the system's, for PostgreSQL's certificate
    #[arg(long, env = "LAPSEDB_POSTGRES_CA", value_name = "PEM", requires = "postgres")]
    postgres_ca: Option<PathBuf>,
}

impl Location {
    pub fn backend(self) -> Backend {
        match self.postgres {
            Some(url) => Backend::Postgres { url, authority: self.postgres_ca },
            None => Backend::Directory(self.data_dir.unwrap_or_else(|| "lapsedb-data".into())),
        }
    }
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The address for gRPC
    #[arg(long, env = "LAPSEDB_LISTEN", value_name = "ADDRESS", default_value = "127.0.0.1:50051", value_parser = address)]
    listen: SocketAddr,

    /// Serve the control plane here, and not on --listen
    #[arg(long, env = "LAPSEDB_ADMIN_LISTEN", value_name = "ADDRESS", value_parser = address)]
    admin_listen: Option<SocketAddr>,

    /// The address for the console, /metrics, /healthz and /readyz, or "off"
    #[arg(long, env = "LAPSEDB_HTTP_LISTEN", value_name = "ADDRESS", default_value = "127.0.0.1:8051", value_parser = address_or_off)]
    http_listen: AddressOrOff,

    /// Serve Cosmos DB's REST protocol here, for its SDKs [default: off]
    #[arg(long, env = "LAPSEDB_COSMOS_LISTEN", value_name = "ADDRESS", value_parser = address)]
    cosmos_listen: Option<SocketAddr>,

    /// The keys that those SDKs may sign with, reloaded like --tokens [default: the emulator's key, on loopback]
    #[arg(long, env = "LAPSEDB_COSMOS_KEY_FILE", value_name = "FILE", requires = "cosmos_listen")]
    cosmos_key_file: Option<PathBuf>,

    #[command(flatten)]
    location: Location,

    /// Open at most this many connections to PostgreSQL, from 10 to 1000 [default: 30]
    #[arg(long, env = "LAPSEDB_POSTGRES_CONNECTIONS", value_name = "COUNT", requires = "postgres")]
    postgres_connections: Option<usize>,

    /// Erase deleted, overwritten and expired data from the data directory within this time, of at least 5s [default: 24h]
    #[arg(long, env = "LAPSEDB_ERASE_WITHIN", value_name = "DURATION", conflicts_with = "postgres", value_parser = duration)]
    erase_within: Option<Duration>,

    /// Require a bearer token from this file, which is reloaded when it changes
    #[arg(long, env = "LAPSEDB_TOKENS", value_name = "FILE")]
    tokens: Option<PathBuf>,

    /// Speak TLS on every address, with this certificate chain, which is reloaded when it changes
    #[arg(long, env = "LAPSEDB_TLS_CERT", value_name = "PEM", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The certificate's private key
    #[arg(long, env = "LAPSEDB_TLS_KEY", value_name = "PEM", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// Require a client certificate from one of these authorities
    #[arg(long, env = "LAPSEDB_TLS_CLIENT_CA", value_name = "PEM", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,

    /// Allow an address other than loopback without TLS, because a proxy provides it
    #[arg(long, env = "LAPSEDB_PLAINTEXT", value_parser = BoolishValueParser::new())]
    plaintext: bool,

    /// Let subscriptions post to this host, on any port unless one is given; may be repeated [default: none]
    #[arg(long, env = "LAPSEDB_PUSH_ALLOW", value_name = "HOST[:PORT]", value_delimiter = ',')]
    push_allow: Vec<String>,

    /// Start even if the clock is more than 30 days past the last commit; what came due meanwhile expires
    #[arg(long, env = "LAPSEDB_ACCEPT_CLOCK", value_parser = BoolishValueParser::new())]
    accept_clock: bool,

    /// Keep a throwaway store in memory, on a clock that only TestClockService moves
    #[arg(long, env = "LAPSEDB_TEST_CLOCK", value_parser = BoolishValueParser::new())]
    test_clock: bool,

    /// With --test-clock, require this token, which has every role; it lets other containers reach the server
    #[arg(long, env = "LAPSEDB_TEST_TOKEN", hide_env_values = true, value_name = "SECRET")]
    test_token: Option<String>,

    /// How log lines look
    #[arg(long, env = "LAPSEDB_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,

    /// Which lines are logged, as a level or as tracing directives
    #[arg(long, env = "LAPSEDB_LOG", value_name = "FILTER", default_value = "info")]
    log: String,
}

/// An alias, so that clap does not take the option for "may be left out".
type AddressOrOff = Option<SocketAddr>;

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn address(text: &str) -> Result<SocketAddr> {
    let found = text.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    found.context("expected a host and a port, such as 127.0.0.1:50051")
}

fn address_or_off(text: &str) -> Result<AddressOrOff> {
    (text != "off").then(|| address(text)).transpose()
}

pub fn run(arguments: Arguments) -> Result<()> {
    start_logging(&arguments.log, arguments.log_format)?;
    // The soft limit is often 1,024. If it cannot be raised, the server accepts fewer connections.
    let descriptors = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors });

    // By default a busy runtime runs dozens of tasks between looks at its sockets and at the actor's
    // wake-ups, and with large items each of those takes a millisecond.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().event_interval(16).global_queue_interval(4).enable_all().build()?;
    let outcome = runtime.block_on(serve(config(arguments)?));
    // A long read may still be running, and has nothing that must be finished.
    runtime.shutdown_background();
    outcome
}

fn config(arguments: Arguments) -> Result<Config> {
    let Arguments { location, tls_cert, tls_key, tls_client_ca: client_authority, .. } = arguments;
    let mut config = if arguments.test_clock {
        let stored = location.data_dir.is_some() || location.postgres.is_some();
        anyhow::ensure!(
            !stored,
            "--test-clock keeps a throwaway store in memory, so it takes no --data-dir or --postgres"
        );
        Config::for_test(&ManualClock::default())
    } else {
        Config::new(location.backend())
    };
    (config.listen, config.admin_listen, config.http_listen) =
        (arguments.listen, arguments.admin_listen, arguments.http_listen);
    (config.cosmos_listen, config.cosmos_keys) = (arguments.cosmos_listen, arguments.cosmos_key_file);
    config.tls = tls_cert.zip(tls_key).map(|(certificate, key)| TlsFiles { certificate, key, client_authority });
    (config.tokens, config.plaintext) = (arguments.tokens, arguments.plaintext);
    config.test_token = arguments.test_token;
    config.accept_clock = arguments.accept_clock;
    // An empty variable names no host.
    config.push_allow = arguments.push_allow.into_iter().filter(|host| !host.is_empty()).collect();
    config.erase_within = arguments.erase_within.unwrap_or(config.erase_within);
    config.postgres_connections = arguments.postgres_connections.unwrap_or(config.postgres_connections);
    Ok(config)
}

async fn serve(config: Config) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    // A write past the limit on file size then fails as on a full disk, and does not kill the process.
    let _file_too_large = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
    let mut stop = std::pin::pin!(async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    });
    let server = tokio::select! {
        server = Server::start(config) => server?,
        () = &mut stop => return Ok(()),
    };
    let shown = |address: Option<SocketAddr>| address.map(tracing::field::display);
    tracing::info!(grpc = %server.address(), admin = shown(server.admin_address()), http = shown(server.http_address()), cosmos = shown(server.cosmos_address()), "serving");

    let outcome = loop {
        tokio::select! {
            error = server.died() => break Err(error.into()),
            () = &mut stop => break Ok(()),
            _ = hangup.recv() => {
                tracing::info!("reloading");
                server.reload();
            }
        }
    };
    tracing::info!("stopping");
    server.stop().await;
    outcome
}

fn start_logging(filter: &str, format: LogFormat) -> Result<()> {
    if let Some(word) = filter.split(',').find(|part| !part.contains('=') && part.parse::<LevelFilter>().is_err()) {
        anyhow::bail!("--log takes error, warn, info, debug, trace, off or TARGET=LEVEL, not {word:?}");
    }
    // At lower levels the database driver would log items, and the HTTP/2 library headers.
    let filter =
        EnvFilter::try_new(format!("warn,{filter},tokio_postgres=off,h2=off")).context("--log is not a filter")?;
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr).log_internal_errors(false);
    match format {
        LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    Ok(())
}
