//! From a connection URL to the driver's settings.

use std::net::IpAddr;

use tokio_postgres::{
    Config,
    config::{Host, SslMode, TargetSessionAttrs},
};

use super::connection::STATEMENT_TIMEOUT;
use crate::model::{Error, Reason, Result};

/// The settings for each host. No message here repeats any of the URL, since it may hold the password.
pub fn parse(url: &str) -> Result<Vec<Config>> {
    // The driver knows no `verify-full`, but that is what its `require` does here.
    let mut config: Config = url.replace("sslmode=verify-full", "sslmode=require").parse().map_err(|_| {
        misconfigured("it must look like postgres://user:password@host:5432/database, with an optional sslmode of disable, require or verify-full")
    })?;
    let is_local = |host: &Host| match host {
        Host::Tcp(name) => name == "localhost" || name.parse().is_ok_and(|address: IpAddr| address.is_loopback()),
        Host::Unix(_) => true,
    };
    // The driver's default lets anyone on the network switch TLS off.
    if config.get_ssl_mode() == SslMode::Prefer {
        let local = config.get_hosts().iter().all(is_local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback);
        config.ssl_mode(if local { SslMode::Disable } else { SslMode::Require });
    }
    let (hosts, addresses, ports) = (config.get_hosts().len(), config.get_hostaddrs().len(), config.get_ports().len());
    let count = hosts.max(addresses);
    if count == 0 || ![0, count].contains(&hosts) || ![0, count].contains(&addresses) || ![0, 1, count].contains(&ports)
    {
        return Err(misconfigured("it must name a host, and as many ports and addresses as hosts"));
    }
    Ok((0..count).map(|index| one_host(&config, index)).collect())
}

/// The driver can try several hosts, but waits for ever on one that accepts and then says nothing.
fn one_host(all: &Config, index: usize) -> Config {
    let mut one = Config::new();
    all.get_hosts().get(index).map(|host| match host {
        Host::Tcp(name) => one.host(name),
        Host::Unix(path) => one.host_path(path),
    });
    all.get_hostaddrs().get(index).map(|address| one.hostaddr(*address));
    all.get_ports().get(index).or(all.get_ports().first()).map(|port| one.port(*port));
    all.get_user().map(|user| one.user(user));
    all.get_password().map(|password| one.password(password));
    all.get_dbname().map(|name| one.dbname(name));
    all.get_options().map(|options| one.options(options));
    one.ssl_mode(all.get_ssl_mode())
        .ssl_negotiation(all.get_ssl_negotiation())
        .channel_binding(all.get_channel_binding())
        .application_name("lapsedb")
        .target_session_attrs(TargetSessionAttrs::ReadWrite)
        .tcp_user_timeout(STATEMENT_TIMEOUT)
        .keepalives_idle(STATEMENT_TIMEOUT);
    one
}

pub fn misconfigured(why: impl std::fmt::Display) -> Error {
    Error::new(Reason::InvalidConfiguration, format!("the PostgreSQL URL cannot be used: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_local_database_goes_without_tls_by_default() {
        for (url, mode) in [
            ("postgres://u@127.0.0.1/d", SslMode::Disable),
            ("postgres://u@localhost,db.example/d", SslMode::Require),
            ("postgres://u@db.example/d?sslmode=prefer", SslMode::Require),
            ("postgres://u@localhost/d?sslmode=verify-full", SslMode::Require),
            ("postgres://u@db.example/d?sslmode=disable", SslMode::Disable),
        ] {
            assert_eq!(parse(url).unwrap()[0].get_ssl_mode(), mode, "{url}");
        }
    }

    #[test]
    fn each_host_keeps_its_port_and_the_credentials() {
        let hosts = parse("postgres://u:p%40ss@one:1,two:2/d").unwrap();
        assert_eq!(hosts.len(), 2);
        assert_eq!((hosts[1].get_hosts(), hosts[1].get_ports()), (&[Host::Tcp("two".into())][..], &[2][..]));
        assert_eq!((hosts[1].get_password(), hosts[1].get_dbname()), (Some(&b"p@ss"[..]), Some("d")));
        assert!(parse("postgres:///d").is_err());
    }

    #[test]
    fn a_refused_url_is_not_repeated() {
        assert!(!parse("postgres://u:hunter2@h/d?hunter2=1").unwrap_err().to_string().contains("hunter2"));
    }
}
