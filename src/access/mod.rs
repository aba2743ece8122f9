//! Who may do what: bearer tokens and Cosmos DB keys, their roles, and the containers that they are limited to.

mod file;
mod host;
mod keys;
mod role;

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

use self::keys::{Key, PUBLISHED_KEY, wrong_signature};
pub use self::{
    file::{Entry, TokenFile},
    host::check_host,
    role::Role,
};
use crate::model::{Error, Name, Reason, Result, Timestamp, quote};

/// A timer does not notice a step of the wall clock, so a wait for a token's expiry looks at it this often.
const CLOCK_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_TEST_TOKEN: usize = 16;

/// The bearer of a valid token, or anyone at all on a server without tokens.
#[derive(Clone)]
pub struct Caller(Option<Arc<Grant>>);

struct Grant {
    entry: Entry,
    key: Option<Key>,
    /// The full names of the entry's containers, if it is limited to some.
    scope: Option<HashSet<String>>,
    revoked: CancellationToken,
}

impl Grant {
    fn new(entry: Entry) -> Arc<Self> {
        let full_name = |name: &String| name.strip_prefix("default/").unwrap_or(name).to_owned();
        let scope = entry.containers.as_ref().map(|names| names.iter().map(full_name).collect());
        Arc::new(Self {
            key: entry.key.as_deref().and_then(Key::parse),
            scope,
            entry,
            revoked: CancellationToken::new(),
        })
    }

    /// How long the token is still valid, if it expires at all. It fails once it has.
    fn time_left(&self) -> Result<Option<Duration>> {
        let Some(end) = self.entry.expire_time else { return Ok(None) };
        end.duration_since(SystemTime::now()).map(Some).map_err(|_| {
            let message = format!("the token {} expired at {}", quote(&self.entry.name), Timestamp::from(end));
            Error::new(Reason::TokenExpired, message)
        })
    }

    async fn expired(&self) -> Error {
        loop {
            match self.time_left() {
                Ok(Some(left)) => tokio::time::sleep(left.min(CLOCK_INTERVAL)).await,
                Ok(None) => std::future::pending().await,
                Err(error) => return error,
            }
        }
    }
}

impl Caller {
    /// One who has no role, for a call that needs none.
    pub fn nobody() -> Self {
        let entry = Entry {
            name: "(no token)".to_owned(),
            sha256: String::new(),
            key: None,
            roles: Vec::new(),
            containers: Some(Vec::new()),
            expire_time: None,
        };
        Self(Some(Grant::new(entry)))
    }

    /// For the log.
    pub fn name(&self) -> &str {
        self.0.as_ref().map_or("(no token)", |grant| &grant.entry.name)
    }

    pub fn has(&self, role: Role) -> bool {
        self.0.as_ref().is_none_or(|grant| grant.entry.roles.iter().any(|held| held.includes(role)))
    }

    pub fn require(&self, role: Role) -> Result<()> {
        let or_admin = if role != Role::Admin && Role::Admin.includes(role) { "admin or " } else { "" };
        self.allow(self.has(role), || format!("lacks the role {or_admin}{role}"))
    }

    pub fn require_unscoped(&self) -> Result<()> {
        self.allow(self.scope().is_none(), || "is limited to some containers, and this call concerns all".to_owned())
    }

    /// `container` is a full name, and so a bare one in the default database.
    pub fn may_use(&self, container: &str) -> bool {
        self.scope().is_none_or(|names| names.contains(container))
    }

    /// The container that a request names, if this caller may use it.
    pub fn container(&self, name: &str) -> Result<Name> {
        let checked = Name::container(name)?;
        self.allow(self.may_use(&checked), || format!("may not use the container {}", quote(name)))?;
        Ok(checked)
    }

    /// Waits until the token is removed or changed, or expires.
    pub async fn revoked(&self) -> Error {
        let Some(grant) = &self.0 else { return std::future::pending().await };
        let expiry = grant.revoked.run_until_cancelled(grant.expired()).await;
        expiry.unwrap_or_else(|| Error::new(Reason::TokenRevoked, "the token has been revoked or changed"))
    }

    fn scope(&self) -> Option<&HashSet<String>> {
        self.0.as_ref()?.scope.as_ref()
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
    /// `None` on a test server that was given its one token.
    file: Option<TokenFile>,
    grants: RwLock<HashMap<String, Arc<Grant>>>,
}

impl Tokens {
    pub fn load(path: Option<PathBuf>) -> Result<Self> {
        let Some(file) = path.map(TokenFile) else { return Ok(Self(None)) };
        let entries = file.entries()?;
        Ok(Self::new(Some(file), entries))
    }

    /// Accepts only this token, which has every role.
    pub fn for_test(token: &str) -> Result<Self> {
        if token.len() < SHORTEST_TEST_TOKEN || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            let message =
                format!("--test-token must have at least {SHORTEST_TEST_TOKEN} ASCII characters, and no space");
            return Err(Error::new(Reason::InvalidConfiguration, message));
        }
        let roles = <Role as clap::ValueEnum>::value_variants().to_vec();
        let entry = Entry {
            name: "test".to_owned(),
            sha256: file::hash(token),
            key: None,
            roles,
            containers: None,
            expire_time: None,
        };
        Ok(Self::new(None, vec![entry]))
    }

    fn new(file: Option<TokenFile>, entries: Vec<Entry>) -> Self {
        let loaded = Loaded { file, grants: RwLock::default() };
        loaded.replace(entries);
        Self(Some(Arc::new(loaded)))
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
        let grant = loaded.grants.read().get(&file::hash(token.trim())).filter(|grant| grant.key.is_none()).cloned();
        let grant =
            grant.ok_or_else(|| Error::new(Reason::TokenInvalid, "the token is unknown or has been revoked"))?;
        grant.time_left()?;
        Ok(Caller(Some(grant)))
    }

    /// Takes up what the file now holds. A line that has been spoilt loses its token and no other, so that
    /// it cannot hold up a revocation. If every line is spoilt, this fails and changes nothing.
    pub fn reload(&self, bytes: &[u8]) -> Result<()> {
        let Some(loaded @ Loaded { file: Some(file), .. }) = self.0.as_deref() else { return Ok(()) };
        let mut spoilt = Vec::new();
        let entries: Vec<_> =
            file.parse(bytes).filter_map(|entry| entry.map_err(|error| spoilt.push(error)).ok()).collect();
        if entries.is_empty() && !spoilt.is_empty() {
            return Err(spoilt.swap_remove(0));
        }
        spoilt.iter().for_each(|error| tracing::error!(%error, "a token is ignored"));
        let (count, (added, revoked)) = (entries.len(), loaded.replace(entries));
        tracing::info!(count, added, revoked, "tokens loaded");
        Ok(())
    }
}

/// What a Cosmos DB client may sign with.
pub enum Keys {
    /// The emulator's, which may do anything.
    Published(Key),
    /// Those in a file of tokens.
    Listed(Tokens),
}

impl Keys {
    pub fn published() -> Result<Self> {
        Key::parse(PUBLISHED_KEY).map(Self::Published).ok_or_else(|| Error::internal("the published key is no key"))
    }

    pub fn listed(tokens: Tokens) -> Result<Self> {
        if tokens.0.iter().any(|loaded| loaded.grants.read().values().any(|grant| grant.key.is_some())) {
            return Ok(Self::Listed(tokens));
        }
        let message = "--cosmos-key-file has no key; add one with `lapsedb token create --cosmos`";
        Err(Error::new(Reason::InvalidConfiguration, message))
    }

    pub fn are_secret(&self) -> bool {
        matches!(self, Self::Listed(_))
    }

    pub fn authenticate(&self, text: &[u8], signature: &[u8]) -> Result<Caller> {
        let has_signed = |key: &Key| key.has_signed(text, signature);
        let grant = match self {
            Self::Published(key) => return has_signed(key).then_some(Caller(None)).ok_or_else(wrong_signature),
            Self::Listed(Tokens(loaded)) => loaded.as_ref().and_then(|loaded| {
                loaded.grants.read().values().find(|grant| grant.key.as_ref().is_some_and(has_signed)).cloned()
            }),
        };
        let grant = grant.ok_or_else(wrong_signature)?;
        grant.time_left().map(|_| Caller(Some(grant)))
    }
}

impl Loaded {
    /// Returns how many tokens it added, and how many it revoked.
    fn replace(&self, entries: Vec<Entry>) -> (usize, usize) {
        let mut grants = self.grants.write();
        let mut old = std::mem::take(&mut *grants);
        let mut added = 0;
        for entry in entries {
            let grant = match old.get(entry.identity()).filter(|grant| grant.entry == entry).cloned() {
                Some(unchanged) => old.remove(entry.identity()).unwrap_or(unchanged),
                None => {
                    added += 1;
                    Grant::new(entry)
                }
            };
            if let Some(repeated) = grants.insert(grant.entry.identity().to_owned(), grant) {
                repeated.revoked.cancel();
            }
        }
        old.values().for_each(|grant| grant.revoked.cancel());
        (added, old.len())
    }
}
