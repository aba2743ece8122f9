//! What a token may do.

use std::fmt;

use serde::{Deserialize, Serialize};

/// No role implies another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Get, list and query items
    Read,
    /// Create, change and delete items
    Write,
    /// Watch, pull and acknowledge expirations
    Subscribe,
    /// Manage containers, their TTL and their subscriptions
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}
