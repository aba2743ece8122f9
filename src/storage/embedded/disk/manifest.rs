//! The manifest, which names the files that make up the store.
//!
//! The file is a [`Manifest`] in postcard, and then the CRC-32 of that. It is always replaced whole.

use serde::{Deserialize, Serialize};

use super::{erasure::ErasureMark, folder::Folder, table::TableHandle, version::Version};
use crate::model::{Error, Result};

const NAME: &str = "manifest";
/// A crash during a replacement can leave this file behind.
pub const DRAFT_NAME: &str = "manifest.new";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub checkpoint: u64,
    pub runs: Vec<StoredRun>,
    /// The segments' starts. WAL segments that start after the last one here are part of the store too, so
    /// that beginning one needs no new manifest.
    pub segments: Vec<u64>,
    pub erasure: ErasureMark,
}

#[derive(Serialize, Deserialize)]
pub struct StoredRun {
    pub tables: Vec<TableHandle>,
    pub start: Vec<u8>,
}

impl Manifest {
    pub fn of(version: &Version, erasure: ErasureMark) -> Self {
        let runs = version.runs.iter().map(|run| StoredRun {
            tables: run.tables.iter().map(|table| table.handle).collect(),
            start: run.start.clone(),
        });
        let segments = version.segments.iter().map(|segment| segment.start).collect();
        Self { checkpoint: version.checkpoint, runs: runs.collect(), segments, erasure }
    }

    pub fn load(folder: &Folder) -> Result<Self> {
        match folder.read(NAME)?.split_last_chunk() {
            Some((bytes, checksum)) if crc32fast::hash(bytes) == u32::from_le_bytes(*checksum) => {
                postcard::from_bytes(bytes).map_err(Error::damaged)
            }
            _ => Err(Error::damaged("engine/manifest fails a checksum")),
        }
    }

    pub fn save(&self, folder: &Folder) -> Result<()> {
        let mut bytes = postcard::to_stdvec(self).map_err(Error::internal)?;
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        folder.replace(NAME, &bytes)
    }
}
