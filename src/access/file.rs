//! The tokens file: one JSON object to a line, which holds a token's hash and never the token.
//!
//! A token is 256 random bits, so a fast hash with no salt is enough. A line for a Cosmos DB key holds the key itself,
//! since a signature cannot be checked without it.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{
    Role,
    keys::{Key, PUBLISHED_KEY},
};
use crate::model::{Error, Name, Reason, Result, quote};

/// A misspelt `containers` must not give a token every container, hence no unknown fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub name: String,
    /// Of a bearer token. It has either this or a `key`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub sha256: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    pub roles: Vec<Role>,
    /// `None` allows every container.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub containers: Option<Vec<String>>,
    /// By the machine's clock, which a test clock does not move. `None` is never.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "rfc3339")]
    pub expire_time: Option<SystemTime>,
}

impl Entry {
    /// What no other entry has.
    pub(super) fn identity(&self) -> &str {
        self.key.as_ref().unwrap_or(&self.sha256)
    }

    fn has_one_secret(&self) -> bool {
        match &self.key {
            Some(key) => self.sha256.is_empty() && Key::parse(key).is_some(),
            None => hex::decode(&self.sha256).is_ok_and(|hash| hash.len() == 32),
        }
    }

    /// A line that is only a key, as Cosmos DB's portal shows one. Like an account's key, it may do anything.
    fn of_bare_key(number: usize, line: &str) -> Option<Self> {
        // A hash that was pasted by mistake is base64 too.
        let key = Some(line.trim()).filter(|key| hex::decode(key).is_err())?.to_owned();
        let (name, roles) = (format!("line {number}"), vec![Role::Read, Role::Write, Role::Subscribe, Role::Admin]);
        Some(Self { name, sha256: String::new(), key: Some(key), roles, containers: None, expire_time: None })
    }
}

mod rfc3339 {
    use std::time::SystemTime;

    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

    pub fn serialize<S: Serializer>(time: &Option<SystemTime>, serializer: S) -> Result<S::Ok, S::Error> {
        time.map(|time| prost_types::Timestamp::from(time).to_string()).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SystemTime>, D::Error> {
        let parse = |text: String| chrono::DateTime::parse_from_rfc3339(&text).map(Into::into).map_err(Error::custom);
        Option::deserialize(deserializer)?.map(parse).transpose()
    }
}

pub struct TokenFile(pub PathBuf);

pub(super) fn hash(token: &str) -> String {
    hex::encode(Sha256::digest(token))
}

impl TokenFile {
    pub fn entries(&self) -> Result<Vec<Entry>> {
        self.parse(&fs::read(&self.0).map_err(|error| self.unusable(error))?).collect()
    }

    /// What a running server reloads. A file that has been deleted holds no tokens.
    pub fn contents(&self) -> Result<Vec<u8>> {
        match fs::read(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            read => read.map_err(|error| self.unusable(error)),
        }
    }

    /// Adds a token or a Cosmos DB key, making the file if need be, and returns its secret.
    pub fn create(
        &self,
        name: &str,
        is_key: bool,
        roles: Vec<Role>,
        containers: Option<Vec<String>>,
        expire_time: Option<SystemTime>,
    ) -> Result<String> {
        Name::new("name", name)?;
        containers.iter().flatten().try_for_each(|container| Name::container(container).map(drop))?;
        let token = format!("lapse_{}", BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>()));
        let (sha256, key) = if is_key { (String::new(), Some(Key::generate())) } else { (hash(&token), None) };
        let entry = Entry { name: name.to_owned(), sha256, key, roles, containers, expire_time };
        File::options().append(true).create(true).mode(0o600).open(&self.0).map_err(|error| self.unusable(error))?;
        self.entries()?;
        self.edit(|lines| {
            if lines.iter().any(|(_, held)| held.as_deref() == Some(name)) {
                let message = format!("a token named {} exists; revoke it, or choose another name", quote(name));
                return Err(Error::new(Reason::TokenExists, message));
            }
            lines.push((serde_json::to_string(&entry).map_err(|error| self.unusable(error))?, None));
            Ok(())
        })?;
        Ok(entry.key.unwrap_or(token))
    }

    pub fn revoke(&self, name: &str) -> Result<()> {
        self.edit(|lines| match lines.extract_if(.., |(_, held)| held.as_deref() == Some(name)).count() {
            0 => Err(Error::new(Reason::TokenNotFound, format!("there is no token named {}", quote(name)))),
            _ => Ok(()),
        })
    }

    pub(super) fn parse(&self, bytes: &[u8]) -> impl Iterator<Item = Result<Entry>> {
        self.lines(bytes).into_iter().filter_map(|(_, entry)| entry)
    }

    /// Each line, and its entry unless it is blank or a `#` comment.
    fn lines(&self, bytes: &[u8]) -> Vec<(String, Option<Result<Entry>>)> {
        let entry = |number: usize, line: &str| {
            // The parser's own message would repeat the text, which may be a token pasted by mistake.
            let entry = serde_json::from_str::<Entry>(line).ok().or_else(|| Entry::of_bare_key(number, line));
            let entry = entry.filter(Entry::has_one_secret);
            if entry.as_ref().is_some_and(|entry| entry.identity() == PUBLISHED_KEY) {
                return Err(
                    self.unusable(format!("line {number} has the emulator's published key, which is no secret"))
                );
            }
            entry.map(|entry| Entry { sha256: entry.sha256.to_lowercase(), ..entry }).ok_or_else(|| {
                self.unusable(format!(
                    "line {number} must be a JSON object with name, sha256 or a base64 key of at least 32 bytes, roles (of read, write, subscribe, admin, \
                     backup and monitor), optionally containers and expire_time (in RFC 3339), and nothing else"
                ))
            })
        };
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let lines = (1..).zip(text.lines());
        let is_entry = |line: &str| !line.trim().is_empty() && !line.trim_start().starts_with('#');
        lines.map(|(number, line)| (line.to_owned(), is_entry(line).then(|| entry(number, line)))).collect()
    }

    /// Rewrites the file atomically, given each line and the name of the token on it.
    fn edit(&self, change: impl FnOnce(&mut Vec<(String, Option<String>)>) -> Result<()>) -> Result<()> {
        let failed = |error: io::Error| self.unusable(error);
        let path = fs::canonicalize(&self.0).map_err(failed)?;
        // The file itself is replaced, so the lock against other editors is on its folder.
        let folder = path.parent().unwrap_or(Path::new("/"));
        let lock = File::open(folder).and_then(|lock| lock.lock().map(|()| lock)).map_err(failed)?;

        let lines = self.lines(&fs::read(&path).map_err(failed)?).into_iter();
        // A spoilt line is kept as it is, so that it cannot hold up a revocation.
        let mut lines = lines.map(|(line, entry)| (line, entry.and_then(Result::ok).map(|entry| entry.name))).collect();
        change(&mut lines)?;

        let save = || {
            let (mut draft, old) = (tempfile::NamedTempFile::new_in(folder)?, fs::metadata(&path)?);
            lines.iter().try_for_each(|(line, _)| writeln!(draft, "{line}"))?;
            // The server may run as another user than the one who edits.
            std::os::unix::fs::fchown(&draft, Some(old.uid()), Some(old.gid()))?;
            draft.as_file().set_permissions(old.permissions())?;
            draft.as_file().sync_all()?;
            draft.persist(&path)?;
            lock.sync_all()
        };
        save().map_err(failed)
    }

    fn unusable(&self, why: impl Display) -> Error {
        Error::new(Reason::InvalidConfiguration, format!("the tokens file {:?} cannot be used: {why}", self.0))
    }
}
