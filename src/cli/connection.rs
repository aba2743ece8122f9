//! Reaching a server: its address, TLS, the token, deadlines, and waiting out throttling.

use std::{
    fs,
    net::IpAddr,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tonic::{
    Request, Response, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity, Uri},
};
use tonic_types::StatusExt;

use super::{exit::Exit, values};
use crate::proto::{
    admin_service_client::AdminServiceClient, change_feed_service_client::ChangeFeedServiceClient,
    expiration_service_client::ExpirationServiceClient, item_service_client::ItemServiceClient,
};

const HEADING: &str = "Connection";
/// How often a quiet stream asks whether the server is still there.
const PING_INTERVAL: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
#[command(next_help_heading = HEADING)]
pub struct Options {
    /// The server, as HOST:PORT, http://HOST:PORT or https://HOST:PORT
    #[arg(long, global = true, env = "LAPSEDB_ENDPOINT", hide_env_values = true, default_value = "127.0.0.1:50051")]
    endpoint: String,

    /// The bearer token. Other users can see flags, so prefer the variable or a file
    #[arg(long, global = true, env = "LAPSEDB_TOKEN", hide_env_values = true)]
    pub token: Option<String>,

    /// Read the bearer token from this file
    #[arg(long, global = true, env = "LAPSEDB_TOKEN_FILE", hide_env_values = true, value_name = "FILE")]
    pub token_file: Option<PathBuf>,

    /// Trust these authorities, and not the system's, for the server's certificate
    #[arg(long, global = true, env = "LAPSEDB_TLS_CA", value_name = "PEM")]
    tls_ca: Option<PathBuf>,

    /// Present this client certificate
    #[arg(long, global = true, env = "LAPSEDB_TLS_CLIENT_CERT", value_name = "PEM")]
    tls_client_cert: Option<PathBuf>,

    /// The client certificate's private key
    #[arg(long, global = true, env = "LAPSEDB_TLS_CLIENT_KEY", value_name = "PEM")]
    tls_client_key: Option<PathBuf>,

    /// How long to wait for a connection or a reply
    #[arg(long, global = true, env = "LAPSEDB_TIMEOUT", value_name = "DURATION", default_value = "60s", value_parser = values::duration)]
    timeout: Duration,
}

pub fn is_option(flag: &clap::Arg) -> bool {
    flag.get_help_heading() == Some(HEADING)
}

impl Options {
    fn bearer(&self) -> Result<Bearer> {
        let token = match (self.token.as_deref().filter(|token| !token.is_empty()), &self.token_file) {
            (None, None) => return Ok(Bearer(None)),
            (Some(token), None) => token.to_owned(),
            // The path is not shown, in case it is the token itself.
            (None, Some(path)) => values::text(&fs::read(path).context("the token file cannot be read")?)?,
            (Some(_), Some(_)) => return Err(Exit::Invalid.because("give a token or a token file, not both")),
        };
        let token = token.trim();
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Exit::Invalid.because("the token must be the one word that `lapsedb token create` printed"));
        }
        let mut header = AsciiMetadataValue::try_from(format!("Bearer {token}"))?;
        header.set_sensitive(true);
        Ok(Bearer(Some(header)))
    }

    fn uri(&self, has_token: bool) -> Result<Uri> {
        let wants_tls = self.tls_ca.is_some() || self.tls_client_cert.is_some() || self.tls_client_key.is_some();
        let (scheme, address) = match self.endpoint.split_once("://") {
            Some((scheme, address)) => (Some(scheme), address),
            None => (None, &*self.endpoint),
        };
        let uri = format!("{}://{address}", scheme.unwrap_or(if wants_tls { "https" } else { "http" }));
        let uri = uri.parse::<Uri>().ok().filter(|uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.path() == "/"
                && !address.contains(['@', '?'])
                && (uri.port().is_some() || scheme.is_some() && uri.host() == Some(address.trim_end_matches('/')))
        });
        let Some(uri) = uri else {
            return Err(Exit::Invalid.because("--endpoint must be HOST:PORT, http://HOST:PORT or https://HOST:PORT"));
        };
        let host = host(&uri);
        let is_loopback = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        if uri.scheme_str() == Some("http") && wants_tls {
            Err(Exit::Invalid.because("the TLS settings need an https:// endpoint, not http://"))
        } else if scheme.is_none() && !wants_tls && has_token && !is_loopback {
            Err(Exit::Invalid.because("start --endpoint with https://, or with http:// to send the token unencrypted"))
        } else {
            Ok(uri)
        }
    }

    fn tls(&self, uri: &Uri) -> Result<ClientTlsConfig> {
        let read = crate::tls::text;
        let tls = ClientTlsConfig::new().domain_name(host(uri)).timeout(self.timeout);
        let tls = match &self.tls_ca {
            Some(path) => {
                // tonic would take a file with no certificate in it, and then trust no one.
                crate::tls::roots(path)?;
                tls.ca_certificate(Certificate::from_pem(read(path)?))
            }
            None => tls.with_native_roots(),
        };
        match (&self.tls_client_cert, &self.tls_client_key) {
            (None, None) => Ok(tls),
            (Some(certificate), Some(key)) => Ok(tls.identity(Identity::from_pem(read(certificate)?, read(key)?))),
            _ => Err(Exit::Invalid.because("--tls-client-cert and --tls-client-key go together")),
        }
    }
}

fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

type Transport = InterceptedService<Channel, Bearer>;

/// It connects again by itself on the first call after a lost connection.
#[derive(Clone)]
pub struct Connection {
    transport: Transport,
    timeout: Duration,
    /// How long one call may go on being throttled.
    patience: Duration,
}

impl Connection {
    pub async fn open(options: Options) -> Result<Self> {
        let (bearer, timeout) = (options.bearer()?, options.timeout);
        let uri = options.uri(bearer.0.is_some())?;
        let mut endpoint = Endpoint::from(uri.clone())
            .connect_timeout(timeout)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(timeout);
        if uri.scheme_str() == Some("https") {
            endpoint = endpoint.tls_config(options.tls(&uri)?).context("the TLS settings cannot be used")?;
        }
        let channel = endpoint.connect().await.map_err(|error| {
            let error = anyhow::Error::from(error);
            Exit::Unavailable.because(format!("cannot connect to {uri}: {}", error.root_cause()))
        })?;
        Ok(Self { transport: InterceptedService::new(channel, bearer), timeout, patience: timeout })
    }

    /// For long jobs, which wait out any amount of throttling.
    pub fn patient(&self) -> Self {
        Self { patience: Duration::MAX, ..self.clone() }
    }

    /// For a call that is asked to wait.
    pub fn waiting(&self, wait: Duration) -> Self {
        Self { timeout: self.timeout.saturating_add(wait), ..self.clone() }
    }

    pub fn admin(&self) -> AdminServiceClient<Transport> {
        AdminServiceClient::new(self.transport.clone())
    }

    pub fn items(&self) -> ItemServiceClient<Transport> {
        ItemServiceClient::new(self.transport.clone())
    }

    pub fn changes(&self) -> ChangeFeedServiceClient<Transport> {
        ChangeFeedServiceClient::new(self.transport.clone())
    }

    pub fn expirations(&self) -> ExpirationServiceClient<Transport> {
        ExpirationServiceClient::new(self.transport.clone())
    }

    /// Makes a call, and makes it again while the server says that it did nothing and when to retry.
    pub async fn call<T>(&self, mut call: impl AsyncFnMut() -> Result<Response<T>, Status>) -> Result<T, Status> {
        let start = Instant::now();
        loop {
            let status = match tokio::time::timeout(self.timeout, call()).await {
                Ok(Ok(reply)) => return Ok(reply.into_inner()),
                Ok(Err(status)) => status,
                Err(_) => {
                    let timeout = humantime::format_duration(self.timeout);
                    Status::deadline_exceeded(format!("no reply in {timeout} (--timeout); a write may have been made"))
                }
            };
            match status.get_details_retry_info().and_then(|info| info.retry_delay) {
                Some(delay) if start.elapsed().saturating_add(delay) < self.patience => tokio::time::sleep(delay).await,
                _ => return Err(status),
            }
        }
    }
}

/// `call!(connection.admin.get_container(request))` is that RPC through [`Connection::call`].
macro_rules! call {
    ($connection:ident.$service:ident.$method:ident($request:expr)) => {
        $connection.call(async || $connection.$service().$method($request.clone()).await).await
    };
}
pub(super) use call;

#[cfg(test)]
mod tests {
    use clap::Parser;

    fn uri(endpoint: &str, tls: bool, has_token: bool) -> Option<String> {
        let mut options = crate::cli::Arguments::parse_from(["lapsedb", "backup", "file"]).connection;
        (options.endpoint, options.tls_ca) = (endpoint.into(), tls.then(|| "ca.pem".into()));
        options.uri(has_token).ok().map(|uri| uri.to_string())
    }

    #[test]
    fn a_token_leaves_the_machine_unencrypted_only_on_request() {
        assert_eq!(uri("[::1]:1", false, true).unwrap(), "http://[::1]:1/");
        assert_eq!(uri("db.example:1", false, false).unwrap(), "http://db.example:1/");
        assert_eq!(uri("db.example:1", false, true), None);
        assert_eq!(uri("db.example:1", true, true).unwrap(), "https://db.example:1/");
        assert_eq!(uri("http://db.example:1", false, true).unwrap(), "http://db.example:1/");
        assert_eq!(uri("https://db.example", false, true).unwrap(), "https://db.example/");
        assert_eq!(uri("http://db.example:1", true, false), None);
    }

    #[test]
    fn an_endpoint_is_a_host_and_a_port() {
        for endpoint in ["", "localhost", "ftp://localhost:1", "http://localhost:99999", "a:b@localhost:1", "a:1/b"] {
            assert_eq!(uri(endpoint, false, false), None, "{endpoint}");
        }
    }
}
