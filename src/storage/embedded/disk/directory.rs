//! The data directory: its lock, its format version, and its high-water mark.
//!
//! ```text
//! lock        locked by the process that has the store open
//! format      "lapsedb" and the format's number, put in place last when the store is made
//! high-water  a position up to which the WAL was durable, and its checksum
//! engine/     the manifest, the tables, the segments and the reserve
//! ```

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::file_system::{FileSystem, OpenMode};
use crate::model::{Error, Reason, Result};

pub const FORMAT: u32 = 2;

/// Operating systems put these in directories that are otherwise empty, as they do names that start with a dot.
const SYSTEM_NAMES: [&str; 5] = ["lost+found", "Thumbs.db", "desktop.ini", "System Volume Information", "$RECYCLE.BIN"];

pub struct Directory {
    file_system: Arc<dyn FileSystem>,
    path: PathBuf,
    _lock: Box<dyn Send + Sync>,
}

impl Directory {
    /// Locks the directory, making it if need be. In a new store `create_engine` fills the engine's folder.
    pub fn open(
        file_system: Arc<dyn FileSystem>,
        path: &Path,
        create_engine: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let failed = |error: io::Error| unusable(path, format!("cannot be used: {error}"));
        file_system.create_directory(path).map_err(failed)?;
        refuse_foreign_files(path, &file_system.list(path).map_err(failed)?)?;
        let lock = file_system.lock(&path.join("lock")).map_err(|error| not_locked(path, &error))?;
        // A directory that was made for us may be open to others. One that is not ours to change,
        // such as a mounted volume, stays as it is; the engine's folder inside it is private too.
        let _ = file_system.make_private(path);

        let directory = Self { file_system, path: path.to_owned(), _lock: lock };
        match directory.file_system.read(&path.join("format")) {
            Ok(format) if has_present_format(path, &format)? => {}
            Ok(_) => return Err(unusable(path, "has a file named format that is damaged, or not lapsedb's")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                directory.begin_creation().map_err(failed)?;
                create_engine()?;
                directory.finish_creation().map_err(failed)?;
            }
            Err(error) => return Err(failed(error)),
        }
        // Every start does this, because the process that made the store may have been killed before it could.
        // If the name of the format file were lost, the next start would take the store for an unfinished one.
        directory.file_system.sync_directory(path).map_err(failed)?;
        Ok(directory)
    }

    pub fn set_high_water(&self, position: u64) -> io::Result<()> {
        self.file_system.replace(&self.path, "high-water", high_water_text(position).as_bytes())
    }

    /// `format.new` marks a store as unfinished, so that a crash from here on is not taken for lost files.
    fn begin_creation(&self) -> io::Result<()> {
        let Self { file_system, path, .. } = self;
        file_system.sync_directory(&path.join(".."))?;
        let draft = file_system.open(&path.join("format.new"), OpenMode::Create)?;
        draft.write_at(0, format!("lapsedb {FORMAT}\n").as_bytes())?;
        draft.sync_all()?;
        file_system.sync_directory(path)?;
        file_system.create_directory(&path.join("engine"))
    }

    fn finish_creation(&self) -> io::Result<()> {
        // This syncs the directory, and so makes the name of the engine's folder durable too.
        self.set_high_water(0)?;
        self.file_system.rename(&self.path.join("format.new"), &self.path.join("format"))
    }
}

/// Locks a store without changing it, and says whether its `format` file is sound.
pub fn lock_existing(file_system: &dyn FileSystem, path: &Path) -> Result<(Box<dyn Send + Sync>, bool)> {
    let names = file_system.list(path).map_err(|error| unusable(path, format!("cannot be used: {error}")))?;
    if !names.iter().any(|name| name == "engine") {
        return Err(unusable(path, "holds no store"));
    }
    let lock = match file_system.lock(&path.join("lock")) {
        Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => Box::new(()),
        lock => lock.map_err(|error| not_locked(path, &error))?,
    };
    Ok((lock, has_present_format(path, &file_system.read(&path.join("format")).unwrap_or_default())?))
}

fn not_locked(path: &Path, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => unusable(path, "is in use by another lapsedb process"),
        _ => unusable(path, format!("cannot be used: {error}")),
    }
}

/// Fails for another format, and is false for text that names none.
fn has_present_format(path: &Path, text: &[u8]) -> Result<bool> {
    match String::from_utf8_lossy(text).trim_end().strip_prefix("lapsedb ").and_then(|number| number.parse().ok()) {
        Some(FORMAT) => Ok(true),
        Some(newer @ FORMAT..) => Err(unusable(
            path,
            format!("has format {newer}, which is newer than this program's format {FORMAT}; upgrade lapsedb"),
        )),
        Some(older @ 1..) => {
            Err(unusable(path, format!("has format {older}; start a server on it once, to upgrade it")))
        }
        _ => Ok(false),
    }
}

pub fn read_high_water(file_system: &dyn FileSystem, directory: &Path) -> Result<u64> {
    let bytes = file_system.read(&directory.join("high-water")).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::damaged("its file high-water is missing"),
        _ => Error::new(Reason::StorageFailed, format!("the disk cannot be used: high-water: {error}")),
    })?;
    let text = String::from_utf8_lossy(&bytes);
    let position = text.split(' ').next().and_then(|number| number.parse().ok());
    position
        .filter(|position| high_water_text(*position) == text)
        .ok_or_else(|| Error::damaged("its file high-water fails its checksum"))
}

fn high_water_text(position: u64) -> String {
    format!("{position} {:08x}\n", crc32fast::hash(&position.to_be_bytes()))
}

/// A directory with no format file must be empty, or a store whose creation was cut short. Anything else
/// suggests a mistyped path. Beside a store that exists, other files are ignored.
fn refuse_foreign_files(path: &Path, names: &[String]) -> Result<()> {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    if has("format") {
        return Ok(());
    }
    if (has("engine") || has("high-water")) && !has("format.new") {
        return Err(Error::damaged("its file format is missing"));
    }
    let is_expected = |name: &str| {
        matches!(name, "lock" | "format.new" | "engine" | "high-water" | "high-water.new")
            || name.starts_with('.')
            || SYSTEM_NAMES.contains(&name)
    };
    match names.iter().find(|name| !is_expected(name)) {
        Some(name) => {
            Err(unusable(path, format!("holds other files, such as {name:?}, and no store; choose an empty one")))
        }
        None => Ok(()),
    }
}

pub fn unusable(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::new(Reason::DataDirectory, format!("the data directory {path:?} {why}"))
}
