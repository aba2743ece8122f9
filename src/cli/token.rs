//! `lapsedb token`.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};

use super::{
    output::{self, Object, Output, Show},
    values,
};
use crate::access::{Entry, Role, TokenFile};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a token, and print its secret, which is kept nowhere
    Create {
        /// Names the token in the server's log
        name: String,
        #[command(flatten)]
        file: File,
        /// What it may do. A token with no role can only read /metrics
        #[arg(long = "role", value_name = "ROLE", value_delimiter = ',')]
        roles: Vec<Role>,
        /// Limit it to this container; may be repeated [default: all containers]
        #[arg(long = "container", value_name = "CONTAINER")]
        containers: Option<Vec<String>>,
        /// How long it is valid, such as 12h or 90d [default: until it is revoked]
        #[arg(long, value_name = "DURATION", value_parser = lifetime)]
        expires_in: Option<Duration>,
        /// Make a key for Cosmos DB's SDKs, for `serve --cosmos-key-file`. The file holds the key itself
        #[arg(long, requires = "roles")]
        cosmos: bool,
    },
    /// List the tokens, without their secrets
    List(File),
    /// Remove a token. A running server ends its open streams
    Revoke {
        /// The token's name
        name: String,
        #[command(flatten)]
        file: File,
    },
}

#[derive(clap::Args)]
pub struct File {
    /// The tokens file
    #[arg(long, env = "LAPSEDB_TOKENS", value_name = "FILE")]
    tokens: PathBuf,
}

fn lifetime(text: &str) -> Result<Duration> {
    let lifetime = values::duration(text)?;
    ensure!(!lifetime.is_zero(), "it must be above zero; leave the flag out for a token that does not expire");
    Ok(lifetime)
}

impl Command {
    pub fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Create { name, file, roles, containers, expires_in, cosmos } => {
                let is_for_metrics = roles.is_empty();
                let expire_time = expires_in.map(|lifetime| SystemTime::now() + lifetime);
                output::lines([TokenFile(file.tokens).create(&name, cosmos, roles, containers, expire_time)?])?;
                if is_for_metrics {
                    output::note("this token has no --role, so it can only read /metrics");
                }
                Ok(())
            }
            Self::List(file) => output.many(&TokenFile(file.tokens).entries()?),
            Self::Revoke { name, file } => {
                TokenFile(file.tokens).revoke(&name)?;
                output.remark(&format!("Revoked the token {name}."))
            }
        }
    }
}

impl Show for Entry {
    fn json(&self) -> String {
        Object::default()
            .with("name", &self.name)
            .with("cosmos_key", self.key.is_some())
            .with("roles", &self.roles)
            .with("containers", &self.containers)
            .with("expire_time", output::time(self.expire_time.map(Into::into)))
            .end()
    }

    fn cells(&self) -> Vec<(&'static str, String)> {
        let roles: Vec<_> = self.roles.iter().map(Role::to_string).collect();
        let has_expired = self.expire_time.is_some_and(|time| time < SystemTime::now());
        vec![
            ("name", if self.key.is_some() { format!("{} (Cosmos DB key)", self.name) } else { self.name.clone() }),
            ("roles", if roles.is_empty() { "(metrics only)".into() } else { roles.join(", ") }),
            ("containers", self.containers.as_ref().map_or_else(|| "(all)".into(), |names| names.join(", "))),
            ("expires", if has_expired { "expired".into() } else { output::until(self.expire_time.map(Into::into)) }),
        ]
    }
}
