//! Reads what earlier releases stored, and writes it in the present format.
//!
//! Nothing outside this module knows format 1. [`format1`] has its records, and [`engine1`] reads its engine's
//! files. A [`directory`] is copied, a PostgreSQL [`schema`] is altered in one transaction, and a backup is
//! converted as it is read.

mod directory;
mod engine1;
mod format1;
mod purpose;
mod schema;

pub use self::{directory::upgrade_directory, purpose::Purpose, schema::schema_upgrade};
use crate::storage::backup::ReadFrame;

/// The reader for the frames of an earlier backup format.
pub fn backup_frames(format: u32) -> Option<ReadFrame> {
    (format == 1).then_some(format1::frame)
}
