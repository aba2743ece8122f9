//! The data directory: its lock, its format version, and its high-water mark.
//!
//! ```text
//! lock        locked by the process that has the store open
//! format      "lapsedb 2", written last when the store is made
//! high-water  a position up to which the log was durable, and its checksum
//! engine/     the manifest, the log's segments and the runs
//! ```

use std::{
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
};

use super::folder::replace_file;
use crate::model::{Error, Reason, Result};

pub const FORMAT: u32 = 2;
const PRIVATE: u32 = 0o700;

pub struct Directory {
    path: PathBuf,
    lock: File,
}

impl Directory {
    /// Locks the directory, making it if need be. `create` is given the folder for a new engine.
    pub fn open(path: &Path, create: impl FnOnce(&Path) -> Result<()>) -> Result<Self> {
        let failed = |error: io::Error| unusable(path, format!("cannot be used: {error}"));
        fs::DirBuilder::new().recursive(true).mode(PRIVATE).create(path).map_err(failed)?;
        if !path.join("format").exists() {
            refuse_strangers(path).map_err(failed)??;
        }
        let lock = File::create(path.join("lock")).map_err(failed)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => unusable(path, "is in use by another lapsedb process"),
            TryLockError::Error(error) => failed(error),
        })?;
        // A directory that was made for us may be open to others. One that is not ours to change,
        // such as a mounted volume, stays as it is; the engine's folder inside it is private too.
        let _ = fs::set_permissions(path, fs::Permissions::from_mode(PRIVATE));

        let directory = Self { path: path.to_owned(), lock };
        match fs::read(path.join("format")) {
            Ok(format) => directory.check_format(&format)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                directory.prepare().map_err(failed)?;
                create(&directory.engine())?;
                directory.finish().map_err(failed)?;
            }
            Err(error) => return Err(failed(error)),
        }
        Ok(directory)
    }

    pub fn engine(&self) -> PathBuf {
        self.path.join("engine")
    }

    pub fn set_high_water(&self, position: u64) -> io::Result<()> {
        replace_file(&self.path, "high-water", mark(position).as_bytes())
    }

    fn check_format(&self, format: &[u8]) -> Result<()> {
        let format = String::from_utf8_lossy(format);
        match format.trim_end().strip_prefix("lapsedb ").and_then(|number| number.parse().ok()) {
            Some(FORMAT) => Ok(()),
            Some(newer @ FORMAT..) => Err(unusable(
                &self.path,
                format!("has format {newer}, which is newer than this program's format {FORMAT}; upgrade lapsedb"),
            )),
            _ => Err(unusable(&self.path, "has a file named format that is damaged, or not lapsedb's")),
        }
    }

    /// `format.new` marks a store as unfinished, so that a crash now is not taken for lost files.
    fn prepare(&self) -> io::Result<()> {
        File::create(self.path.join("format.new"))?;
        File::open(&self.path)?.sync_all()?;
        if self.engine().exists() {
            fs::remove_dir_all(self.engine())?;
        }
        fs::DirBuilder::new().mode(PRIVATE).create(self.engine())
    }

    fn finish(&self) -> io::Result<()> {
        self.set_high_water(0)?;
        replace_file(&self.path, "format", format!("lapsedb {FORMAT}\n").as_bytes())?;
        File::open(self.path.join(".."))?.sync_all()
    }
}

impl Drop for Directory {
    /// Closing would not do it while a child process that is being started shares the descriptor.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

pub fn high_water(directory: &Path) -> Result<u64> {
    let text = fs::read_to_string(directory.join("high-water"))
        .map_err(|error| Error::damaged(format!("its file high-water cannot be read: {error}")))?;
    let position = text.split(' ').next().and_then(|number| number.parse().ok());
    position
        .filter(|position| mark(*position) == text)
        .ok_or_else(|| Error::damaged("its file high-water fails its checksum"))
}

/// A directory with no format file must be empty, or a store whose creation was cut short.
fn refuse_strangers(path: &Path) -> io::Result<Result<()>> {
    let unfinished = path.join("format.new").exists();
    for entry in fs::read_dir(path)? {
        match entry?.file_name().to_str() {
            Some("lock" | "lost+found" | "format.new") => {}
            Some("engine" | "high-water" | "high-water.new") if unfinished => {}
            Some("engine" | "high-water") => return Ok(Err(Error::damaged("its file format is missing"))),
            _ => return Ok(Err(unusable(path, "holds other files and no store; choose an empty one"))),
        }
    }
    Ok(Ok(()))
}

fn mark(position: u64) -> String {
    format!("{position} {:08x}\n", crc32fast::hash(&position.to_be_bytes()))
}

fn unusable(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::new(Reason::DataDirectory, format!("the data directory {path:?} {why}"))
}
