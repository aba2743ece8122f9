//! Reads what earlier releases stored, and writes it in the present format.
//!
//! Nothing outside this module knows format 1. [`format1`] has its records, and [`engine1`] reads its engine's
//! files. A [`directory`] is copied, a PostgreSQL [`schema`] is altered in one transaction, and a backup is
//! converted as it is read.

mod directory;
mod engine1;
mod format1;
mod schema;

pub use self::{directory::upgrade_directory, schema::schema_upgrade};
use crate::{
    model::{Error, Reason},
    storage::backup::ReadFrame,
};

/// Why a store is being opened.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Serve,
    /// An upgrade cannot be undone and stops every old node, so a store that the restore would go on
    /// to refuse is refused before it.
    Restore,
}

impl Purpose {
    /// `restoring` says of each container whether an unfinished restore left it.
    fn check(self, restoring: &[bool]) -> Result<(), Error> {
        if self == Self::Restore && !restoring.is_empty() && !restoring.contains(&true) {
            return Err(Error::new(Reason::StoreNotEmpty, "the store has containers; restore into an empty one"));
        }
        Ok(())
    }
}

/// The reader for the frames of an earlier backup format.
pub fn backup_frames(format: u32) -> Option<ReadFrame> {
    (format == 1).then_some(format1::frame)
}
