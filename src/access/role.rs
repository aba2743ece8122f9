//! What a token may do.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Get, list and query items
    Read,
    /// Create, change and delete items
    Write,
    /// Watch, pull and acknowledge expirations
    Subscribe,
    /// Manage containers, their TTL and their subscriptions, and all that monitor and backup allow
    Admin,
    /// Take backups, which hold every item
    Backup,
    /// Read settings and statistics, but no item
    Monitor,
}

impl Role {
    /// Whether a token with this role may do what needs the `other`.
    pub fn includes(self, other: Self) -> bool {
        self == other || (self == Self::Admin && matches!(other, Self::Backup | Self::Monitor))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}
