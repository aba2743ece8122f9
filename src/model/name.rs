//! How databases, containers, shards and subscriptions are named.
//!
//! A container's full name is `database/name`, but in the default database it is the bare name. A database's own
//! record is an empty container named `database/`, which no caller can name. So storage, backups and `check` need
//! not know of databases.

use std::{fmt, ops::Deref, sync::Arc};

use super::{Error, Reason, Result, limits};

pub const DEFAULT_DATABASE: &str = "default";

/// The name of a database, an index or a subscription, or the full name of a container.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

impl Name {
    /// `field` says what is being named.
    pub fn new(field: &str, name: &str) -> Result<Self> {
        Self::check(field, name, name.trim()).map(|()| Self(name.into()))
    }

    /// `trimmed` is the name without the white space that it must not have.
    fn check(field: &str, name: &str, trimmed: &str) -> Result<()> {
        let fault = if name.is_empty() {
            "is required".to_owned()
        } else if name.chars().nth(limits::NAME_CHARACTERS).is_some() {
            format!("must be at most {} characters", limits::NAME_CHARACTERS)
        } else if name.contains(['/', '\\', '#', '?']) || name.contains(char::is_control) {
            "must not contain /, \\, #, ? or a control character".to_owned()
        } else if trimmed != name {
            "must not start or end with a space".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::new(Reason::InvalidName, format!("the name in `{field}` {fault}")))
    }

    pub fn database(name: &str) -> Result<Self> {
        Self::check_database(name).map(|()| Self(name.into()))
    }

    fn check_database(name: &str) -> Result<()> {
        if name.strip_suffix("==").is_some_and(|start| start.len() == 6) {
            let message = "a database's name must not be 8 characters that end in ==, which Cosmos DB's clients take for a resource id";
            return Err(Error::new(Reason::InvalidName, message));
        }
        // As in Cosmos DB, it may start with a space.
        let trimmed = name.strip_prefix(' ').map_or_else(|| name.trim(), |rest| &name[..1 + rest.trim_end().len()]);
        Self::check("database", name, trimmed)
    }

    /// Reads a container's full name.
    pub fn container(full: &str) -> Result<Self> {
        let (database, name) = full.split_once('/').unwrap_or((DEFAULT_DATABASE, full));
        Self::in_database(database, name)
    }

    /// The full name of the container `name`.
    pub fn in_database(database: &str, name: &str) -> Result<Self> {
        Self::check("container", name, name.trim())?;
        if database == DEFAULT_DATABASE {
            return Ok(Self(name.into()));
        }
        Self::check_database(database).map(|()| Self([database, name].join("/").into()))
    }

    /// Of a container: its database, and its name there.
    pub fn split_database(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or((DEFAULT_DATABASE, &self.0))
    }

    /// Of a database: the name of its record, which comes just before those of its containers.
    pub fn record(&self) -> Self {
        Self(format!("{}/", self.0).into())
    }

    pub fn is_database_record(&self) -> bool {
        self.0.ends_with('/')
    }
}

/// For a name that was checked before it was stored, perhaps under other rules.
impl From<String> for Name {
    fn from(stored: String) -> Self {
        Self(stored.into())
    }
}

impl Deref for Name {
    type Target = str;
    fn deref(&self) -> &str {
        &self.0
    }
}

/// One of a container's shards. They are numbered from 0.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardName {
    pub container: Name,
    pub number: u8,
}

impl Name {
    pub fn shard(&self, number: u8) -> ShardName {
        ShardName { container: self.clone(), number }
    }
}

/// The first shard has its container's name, and the others add `#` and their number. No name has a `#`.
impl fmt::Display for ShardName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number {
            0 => formatter.write_str(&self.container),
            number => write!(formatter, "{}#{number}", &*self.container),
        }
    }
}

/// Reads what `Display` wrote.
impl From<&str> for ShardName {
    fn from(text: &str) -> Self {
        let numbered = text.split_once('#').and_then(|(container, number)| Some((container, number.parse().ok()?)));
        let (container, number) = numbered.unwrap_or((text, 0));
        Self { container: Name(container.into()), number }
    }
}
