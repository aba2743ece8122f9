//! The change feed.

use super::{Error, Reason, Result};

/// What a container keeps of its changes, or what a reader asks for. A greater one can serve a lesser.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ChangeFeed {
    #[default]
    Off,
    /// The latest version of each live item.
    Latest,
    /// Every create, replace, delete and expiry.
    AllVersions,
}

impl ChangeFeed {
    /// Refuses a feed that would keep the bodies which `key_only_events` promises to discard.
    pub fn check_with(self, key_only_events: bool) -> Result<()> {
        if self == Self::AllVersions && key_only_events {
            let message = "a change feed of all versions keeps whole items, so it cannot go with key_only_events";
            return Err(Error::new(Reason::InvalidChangeFeed, message));
        }
        Ok(())
    }
}
