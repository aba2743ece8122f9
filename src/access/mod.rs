//! Who may do what: bearer tokens, their roles, and the containers that they are limited to.

mod file;
mod role;

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

pub use self::{
    file::{Entry, TokenFile},
    role::Role,
};
use crate::model::{Error, Name, Reason, Result, quote};

const RELOAD_INTERVAL: Duration = Duration::from_millis(250);

/// The bearer of a valid token, or anyone at all on a server without tokens.
#[derive(Clone)]
pub struct Caller(Option<Arc<Grant>>);

struct Grant {
    entry: Entry,
    revoked: CancellationToken,
}

impl Caller {
    /// One who has no role, for a call that needs none.
    pub fn nobody() -> Self {
        let entry = Entry {
            name: "(no token)".to_owned(),
            sha256: String::new(),
            roles: Vec::new(),
            containers: Some(Vec::new()),
        };
        Self(Some(Arc::new(Grant { entry, revoked: CancellationToken::new() })))
    }

    /// For the log.
    pub fn name(&self) -> &str {
        self.0.as_ref().map_or("(no token)", |grant| &grant.entry.name)
    }

    pub fn has(&self, role: Role) -> bool {
        self.0.as_ref().is_none_or(|grant| grant.entry.roles.contains(&role))
    }

    pub fn require(&self, role: Role) -> Result<()> {
        self.allow(self.has(role), || format!("lacks the role {role}"))
    }

    pub fn require_unscoped(&self) -> Result<()> {
        self.allow(self.scope().is_none(), || "is limited to some containers, and this call concerns all".to_owned())
    }

    /// `container` is a full name, and so a bare one in the default database.
    pub fn may_use(&self, container: &str) -> bool {
        self.scope()
            .is_none_or(|names| names.iter().any(|name| name.strip_prefix("default/").unwrap_or(name) == container))
    }

    /// The container that a request names, if this caller may use it.
    pub fn container(&self, name: &str) -> Result<Name> {
        let checked = Name::container(name)?;
        self.allow(self.may_use(&checked), || format!("may not use the container {}", quote(name)))?;
        Ok(checked)
    }

    /// Waits until the token is removed or changed.
    pub async fn revoked(&self) -> Error {
        match &self.0 {
            Some(grant) => grant.revoked.cancelled().await,
            None => std::future::pending().await,
        }
        Error::new(Reason::TokenRevoked, "the token has been revoked or changed")
    }

    fn scope(&self) -> Option<&[String]> {
        self.0.as_ref()?.entry.containers.as_deref()
    }

    fn allow(&self, allowed: bool, why_not: impl FnOnce() -> String) -> Result<()> {
        if allowed {
            return Ok(());
        }
        Err(Error::new(Reason::PermissionDenied, format!("the token {} {}", quote(self.name()), why_not())))
    }
}

/// The tokens that a server accepts, by their hashes. With no file, it asks for none.
#[derive(Clone)]
pub struct Tokens(Option<Arc<Loaded>>);

struct Loaded {
    file: TokenFile,
    grants: RwLock<HashMap<String, Arc<Grant>>>,
}

impl Tokens {
    pub fn load(path: Option<PathBuf>) -> Result<Self> {
        let Some(file) = path.map(TokenFile) else { return Ok(Self(None)) };
        let entries = file.entries()?;
        let loaded = Loaded { file, grants: RwLock::default() };
        loaded.replace(entries);
        Ok(Self(Some(Arc::new(loaded))))
    }

    pub fn are_required(&self) -> bool {
        self.0.is_some()
    }

    pub fn authenticate(&self, headers: &http::HeaderMap) -> Result<Caller> {
        let Some(loaded) = &self.0 else { return Ok(Caller(None)) };
        let header = headers.get(http::header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let Some((_, token)) = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else {
            let message = "this server needs a token; send the header `authorization: Bearer TOKEN`";
            return Err(Error::new(Reason::TokenMissing, message));
        };
        let grant = loaded.grants.read().get(&file::hash(token.trim())).cloned();
        grant
            .map(|grant| Caller(Some(grant)))
            .ok_or_else(|| Error::new(Reason::TokenInvalid, "the token is unknown or has been revoked"))
    }

    /// Follows the file for ever. A line that has been spoilt loses its token and no other.
    pub async fn keep_fresh(self) {
        let Some(loaded) = self.0 else { return };
        let (mut seen, mut applied) = (None, None);
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            let bytes = match tokio::fs::read(&loaded.file.0).await {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
                other => other.map_err(|error| error.to_string()),
            };
            // An editor may be half way through saving, so only what is read twice counts.
            let is_stable = seen.replace(bytes.clone()).as_ref() == Some(&bytes);
            if !is_stable || applied.replace(bytes.clone()).as_ref() == Some(&bytes) {
                continue;
            }
            match bytes {
                Err(error) => tracing::error!(%error, "the tokens file cannot be read; its last tokens stay in force"),
                Ok(bytes) => {
                    let log = |error| tracing::error!(%error, "a token is ignored");
                    loaded.replace(loaded.file.parse(&bytes).filter_map(|entry| entry.map_err(log).ok()).collect());
                }
            }
        }
    }
}

impl Loaded {
    fn replace(&self, entries: Vec<Entry>) {
        let mut grants = self.grants.write();
        let mut old = std::mem::take(&mut *grants);
        let mut added = 0;
        for entry in entries {
            let grant = match old.get(&entry.sha256).filter(|grant| grant.entry == entry).cloned() {
                Some(unchanged) => old.remove(&entry.sha256).unwrap_or(unchanged),
                None => {
                    added += 1;
                    Arc::new(Grant { entry, revoked: CancellationToken::new() })
                }
            };
            if let Some(repeated) = grants.insert(grant.entry.sha256.clone(), grant) {
                repeated.revoked.cancel();
            }
        }
        old.values().for_each(|grant| grant.revoked.cancel());
        if added + old.len() > 0 {
            tracing::info!(count = grants.len(), added, revoked = old.len(), "tokens loaded");
        }
    }
}
