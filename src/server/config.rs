//! What a server is started with, and which combinations are refused as unsafe.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use crate::{
    clock::{Clock, ManualClock},
    grpc::Planes,
    migrate,
    model::{Error, Reason, Result},
    storage::{
        Storage,
        embedded::{Embedded, disk},
        postgres::{self, Postgres},
    },
    tls::TlsFiles,
};

/// An erasure starts at half of this, and the removal of a deleted container's keys may take a second to begin.
const SHORTEST_ERASE_WITHIN: Duration = Duration::from_secs(5);

/// Where a server keeps its data.
#[derive(Clone)]
#[non_exhaustive]
pub enum Backend {
    /// In this directory, which is made if need be.
    Directory(PathBuf),
    /// In a PostgreSQL database that other nodes may share.
    Postgres {
        /// A connection URL.
        url: String,
        /// A PEM file of the authorities to trust for its certificate, in place of the system's or the URL's.
        authority: Option<PathBuf>,
    },
    /// In memory, until the server stops.
    Memory,
}

impl Backend {
    /// Blocks until the store is open. One of an earlier format is upgraded first.
    pub(crate) fn open(
        &self,
        clock: &Clock,
        purpose: migrate::Purpose,
        erase_within: Duration,
        connections: usize,
    ) -> Result<Box<dyn Storage>> {
        Ok(match self {
            Self::Directory(path) => {
                migrate::upgrade_directory(path, purpose)?;
                Box::new(Embedded::on_disk_with(path, disk::Options::new(clock.clone(), erase_within))?)
            }
            Self::Postgres { url, authority } => {
                let upgrade = migrate::schema_upgrade(purpose);
                Box::new(Postgres::connect(url, authority.as_deref(), connections, clock.clone(), upgrade)?)
            }
            Self::Memory => Box::new(Embedded::in_memory()?),
        })
    }
}

/// A server's settings. Make one with [`Config::new`] or [`Config::for_test`], then change its fields.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// Where the data is kept.
    pub backend: Backend,
    /// The address for gRPC. With port 0 the system chooses one.
    pub listen: SocketAddr,
    /// If set, the control plane is served here and not on `listen`.
    pub admin_listen: Option<SocketAddr>,
    /// If set, the console and `/metrics` are served here.
    pub http_listen: Option<SocketAddr>,
    /// If set, Cosmos DB's REST protocol is served here.
    pub cosmos_listen: Option<SocketAddr>,
    /// The file of the keys that its clients may sign with. Without one it takes the emulator's published key, which
    /// is allowed only on loopback and without tokens.
    pub cosmos_keys: Option<PathBuf>,
    /// If set, every call but health needs a token from this file.
    pub tokens: Option<PathBuf>,
    /// In place of `tokens`, for a store in memory on a manual clock: the one token, which has every role.
    pub test_token: Option<String>,
    /// If set, every address speaks TLS.
    pub tls: Option<TlsFiles>,
    /// Allows an address other than loopback without TLS, because a proxy provides it.
    pub plaintext: bool,
    /// `TestClockService` can move a manual clock, so beyond loopback one is allowed only with [`Backend::Memory`].
    pub clock: Clock,
    /// Allows a start more than 30 days after the last commit, which is otherwise taken for a wrong clock.
    pub accept_clock: bool,
    /// How long deleted, overwritten and expired data may stay in the files of a [`Backend::Directory`].
    /// It is 24 hours by default, and must be at least 5 seconds.
    pub erase_within: Duration,
    /// The most connections to a [`Backend::Postgres`]. It is 30 by default, and must be from 10 to 1,000.
    pub postgres_connections: usize,
    /// The hosts that a subscription's `push_endpoint` may name, each as `HOST` or `HOST:PORT`. With none,
    /// which is the default, no webhook is called.
    pub push_allow: Vec<String>,
}

impl Config {
    /// Serves gRPC on a free port of loopback, by the machine's clock.
    pub fn new(backend: Backend) -> Self {
        Self {
            backend,
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            admin_listen: None,
            http_listen: None,
            cosmos_listen: None,
            cosmos_keys: None,
            tokens: None,
            test_token: None,
            tls: None,
            plaintext: false,
            clock: Clock::system(),
            accept_clock: false,
            erase_within: disk::DEFAULT_ERASE_WITHIN,
            postgres_connections: postgres::DEFAULT_CONNECTIONS,
            push_allow: Vec::new(),
        }
    }

    /// A throwaway store, on a clock that the test moves.
    pub fn for_test(clock: &ManualClock) -> Self {
        Self { clock: clock.clone().into(), ..Self::new(Backend::Memory) }
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.erase_within < SHORTEST_ERASE_WITHIN {
            return Err(Error::new(Reason::InvalidConfiguration, "--erase-within must be at least 5 seconds"));
        }
        let (is_manual, is_throwaway) = (self.clock.manual().is_some(), matches!(self.backend, Backend::Memory));
        if self.test_token.is_some() && !(is_manual && is_throwaway && self.tokens.is_none()) {
            return Err(Error::new(Reason::InvalidConfiguration, "--test-token needs --test-clock, and no --tokens"));
        }
        let is_open = self.tokens.is_none() && self.test_token.is_none();
        let is_exposed = |address: &SocketAddr| !address.ip().to_canonical().is_loopback();
        if self.cosmos_keys.is_none() && self.cosmos_listen.is_some_and(|address| is_exposed(&address) || !is_open) {
            let message = "--cosmos-listen needs --cosmos-key-file, unless it is on loopback and the server takes no \
                token; make one with `lapsedb token create --cosmos`";
            return Err(Error::new(Reason::InvalidConfiguration, message));
        }
        let taking_tokens =
            [Some(self.listen), self.admin_listen, self.http_listen].into_iter().flatten().find(is_exposed);
        let Some(exposed) = taking_tokens.or(self.cosmos_listen.filter(is_exposed)) else { return Ok(()) };
        let is_open = is_open && taking_tokens.is_some();
        let need = if is_manual && !is_throwaway {
            "the real clock, or a store in memory: a test clock could expire stored data"
        } else if is_manual && is_open {
            "--test-token, or --tokens"
        } else if is_open {
            "--tokens; make a file of them with `lapsedb token create`"
        } else if self.tls.is_none() && !self.plaintext {
            "--tls-cert and --tls-key, or --plaintext if a proxy provides TLS"
        } else {
            return Ok(());
        };
        Err(Error::new(
            Reason::InvalidConfiguration,
            format!("{exposed} is not a loopback address, so it needs {need}"),
        ))
    }

    /// The console has the control plane only where that reaches no one new.
    pub(super) fn console_planes(&self) -> Planes {
        match (self.admin_listen, self.http_listen) {
            (Some(admin), Some(http)) if !http.ip().to_canonical().is_loopback() && http.ip() != admin.ip() => {
                Planes::Data
            }
            _ => Planes::Both,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str) -> Option<SocketAddr> {
        text.parse().ok()
    }

    #[test]
    fn each_exposed_address_needs_tokens_and_then_tls() {
        let exposures: [fn(&mut Config); 3] = [
            |config| config.listen = "0.0.0.0:1".parse().unwrap(),
            |config| config.admin_listen = address("[::]:1"),
            |config| config.http_listen = address("192.0.2.1:1"),
        ];
        for expose in exposures {
            let mut config = Config::new(Backend::Memory);
            assert!(config.check().is_ok());
            expose(&mut config);
            config.plaintext = true;
            assert!(config.check().unwrap_err().to_string().contains("--tokens"));
            (config.tokens, config.plaintext) = (Some("tokens".into()), false);
            assert!(config.check().unwrap_err().to_string().contains("--tls-cert"));
            config.plaintext = true;
            assert!(config.check().is_ok());
            config.clock = ManualClock::default().into();
            assert!(config.check().is_ok());
            config.backend = Backend::Directory("data".into());
            assert!(config.check().unwrap_err().to_string().contains("test clock"));
        }
    }

    #[test]
    fn a_test_token_opens_only_a_throwaway_store_to_the_network() {
        let refusal = |config: &Config| config.check().unwrap_err().to_string();
        let mut config = Config::for_test(&ManualClock::default());
        config.listen = "0.0.0.0:1".parse().unwrap();
        assert!(refusal(&config).contains("--test-token"));
        config.test_token = Some("a secret".into());
        assert!(refusal(&config).contains("--plaintext"));
        config.plaintext = true;
        assert!(config.check().is_ok());
        for wrong in [
            Config { clock: Clock::system(), ..config.clone() },
            Config { backend: Backend::Directory("data".into()), ..config.clone() },
            Config { tokens: Some("tokens".into()), ..config },
        ] {
            assert!(refusal(&wrong).contains("--test-token needs --test-clock"));
        }
    }

    #[test]
    fn the_published_key_is_for_an_open_server_on_loopback() {
        let refusal = |config: &Config| config.check().unwrap_err().to_string();
        let open = Config { cosmos_listen: address("127.0.0.1:1"), ..Config::new(Backend::Memory) };
        assert!(open.check().is_ok());
        assert!(refusal(&Config { tokens: Some("tokens".into()), ..open.clone() }).contains("--cosmos-key-file"));
        let mut exposed = Config { cosmos_listen: address("0.0.0.0:1"), plaintext: true, ..open };
        assert!(refusal(&exposed).contains("--cosmos-key-file"));
        exposed.cosmos_keys = Some("keys".into());
        assert!(exposed.check().is_ok());
        assert!(refusal(&Config { plaintext: false, ..exposed }).contains("--tls-cert"));
    }

    #[test]
    fn the_console_never_widens_the_control_plane() {
        for (admin, http, planes) in [
            ("", "0.0.0.0:2", Planes::Both),
            ("127.0.0.1:1", "127.0.0.1:2", Planes::Both),
            ("192.0.2.1:1", "192.0.2.1:2", Planes::Both),
            ("127.0.0.1:1", "0.0.0.0:2", Planes::Data),
            ("192.0.2.1:1", "192.0.2.2:2", Planes::Data),
        ] {
            let config =
                Config { admin_listen: address(admin), http_listen: address(http), ..Config::new(Backend::Memory) };
            assert_eq!(config.console_planes(), planes, "{admin} {http}");
        }
    }
}
