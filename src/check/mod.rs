//! `lapsedb check`: verifies a stopped data directory or a backup, and can salvage what is left of it.
//!
//! A source, [`directory`] or [`backup`], verifies checksums and hands each record that it can read to the
//! [`audit`]. That verifies the invariants between records, and passes a consistent set of them to [`salvage`].

mod audit;
mod backup;
mod directory;
mod finding;
mod salvage;

use std::{fs::File, io::BufReader, path::Path};

pub use self::finding::{Finding, Report, Summary};
use self::{audit::Audit, salvage::Salvage};
use crate::{
    migrate,
    model::{Result, Timestamp},
    storage::{
        backup::{Decoder, refusal},
        embedded::disk::Inspection,
    },
};

/// Checks `path`, and changes nothing in it. With `salvage`, it also writes a new store in that directory.
pub fn check(path: &Path, salvage: Option<&Path>, now: Timestamp, report: &mut dyn Report) -> Result<Summary> {
    // The source is opened first, so that a mistyped path makes no directory.
    let audit = |report| salvage.map(Salvage::create).transpose().map(|salvage| Audit::new(report, salvage, now));
    if path.is_dir() {
        let inspection = Inspection::open(path)?;
        directory::check(&inspection, audit(report)?)
    } else {
        let file = File::open(path).map_err(|error| refusal(format!("{path:?} cannot be read: {error}")))?;
        let frames = Decoder::new(BufReader::new(file), migrate::backup_frames)?;
        backup::check(frames, audit(report)?)
    }
}

#[cfg(test)]
pub mod tests;
