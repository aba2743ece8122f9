//! The engine's files: their names, the space that they take, and what an error on one means.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    file_system::{File, FileSystem, OpenMode, ReadMode, is_out_of_space},
    reserve::Reserve,
};
use crate::model::{Error, Reason, Result};

pub const MIB: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub enum Name {
    Table(u64),
    /// A segment is named by the address of its first byte.
    Wal(u64),
    Values(u64),
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Table(number) => write!(formatter, "{number:016x}.sst"),
            Self::Wal(start) => write!(formatter, "{start:016x}.wal"),
            Self::Values(start) => write!(formatter, "{start:016x}.values"),
        }
    }
}

impl Name {
    pub fn parse(name: &str) -> Option<Self> {
        let number = u64::from_str_radix(name.split_once('.')?.0, 16).ok()?;
        [Self::Table(number), Self::Wal(number), Self::Values(number)]
            .into_iter()
            .find(|known| known.to_string() == name)
    }
}

/// An open table or segment. It stays readable after it has been removed from the folder.
pub struct DataFile {
    pub name: String,
    file: Box<dyn File>,
    length: AtomicU64,
}

impl DataFile {
    pub fn length(&self) -> u64 {
        self.length.load(Relaxed)
    }

    pub fn read(&self, offset: u64, length: usize, mode: ReadMode) -> Result<Vec<u8>> {
        self.file.read_at(offset, length, mode).map_err(|error| read_error(&self.name, &error))
    }

    pub fn read_ahead(&self, offset: u64, length: u64) {
        self.file.read_ahead(offset, length);
    }

    pub fn fails_checksum(&self) -> Error {
        Error::damaged(format!("engine/{} fails a checksum", self.name))
    }
}

/// Every write goes through here, so that each error has the same consequence wherever it happens. A full
/// disk releases the reserve, and the write can be tried again. Any other error ends all writing, because
/// the engine no longer knows what its files hold.
pub struct Folder {
    file_system: Arc<dyn FileSystem>,
    path: PathBuf,
    pub reserve: Reserve,
    /// Every size in the engine is a multiple of this. It is [`MIB`], but tests shrink it to get many files from little data.
    pub mib: u64,
    bytes: AtomicU64,
    failure: OnceLock<Error>,
}

impl Folder {
    pub fn new(file_system: Arc<dyn FileSystem>, data_directory: &Path, mib: u64) -> Self {
        let path = data_directory.join("engine");
        let reserve = Reserve::new(file_system.clone(), path.clone());
        Self { file_system, path, reserve, mib, bytes: AtomicU64::new(0), failure: OnceLock::new() }
    }

    /// The space that the folder's files take. Removed files that a reader still has open do not count.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed) + self.reserve.bytes()
    }

    /// Fails once writing has ended.
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Ends all writing, and returns the first reason that was given for it.
    pub fn fail(&self, error: Error) -> Error {
        self.failure.get_or_init(|| error).clone()
    }

    pub fn write_failed(&self, error: io::Error) -> Error {
        if is_out_of_space(&error) {
            self.reserve.release();
            return Error::disk_full();
        }
        let message = format!(
            "the store accepts no writes, because its disk is failing ({error}); \
             repair the disk, then restart the server"
        );
        self.fail(Error::new(Reason::StorageFailed, message))
    }

    /// A failed sync may have dropped the data from the page cache, so it is final whatever its cause.
    fn sync_failed(&self, error: io::Error) -> Error {
        self.write_failed(io::Error::other(error))
    }

    pub fn list(&self) -> Result<Vec<String>> {
        self.file_system.list(&self.path).map_err(|error| read_error("", &error))
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        self.file_system.read(&self.path.join(name)).map_err(|error| read_error(name, &error))
    }

    pub fn open(&self, name: impl ToString, mode: OpenMode) -> Result<Arc<DataFile>> {
        let name = name.to_string();
        let failed = |error| read_error(&name, &error);
        let file = self.file_system.open(&self.path.join(&name), mode).map_err(failed)?;
        let length = file.length().map_err(failed)?;
        self.bytes.fetch_add(length, Relaxed);
        Ok(Arc::new(DataFile { name, file, length: length.into() }))
    }

    /// Makes an empty file. Its name is not durable until [`Self::sync_names`].
    pub fn create(&self, name: Name) -> Result<Arc<DataFile>> {
        let name = name.to_string();
        let file = self.file_system.open(&self.path.join(&name), OpenMode::Create);
        Ok(Arc::new(DataFile { name, file: file.map_err(|error| self.write_failed(error))?, length: 0.into() }))
    }

    pub fn write(&self, file: &DataFile, offset: u64, bytes: &[u8]) -> Result<()> {
        self.try_write(file, offset, bytes).map_err(|error| self.write_failed(error))
    }

    /// Writes bytes that the caller can do without, so an error has no consequence.
    pub fn try_write(&self, file: &DataFile, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let end = offset + bytes.len() as u64;
        self.bytes.fetch_add(end.saturating_sub(file.length.fetch_max(end, Relaxed)), Relaxed);
        file.file.write_at(offset, bytes)
    }

    pub fn truncate(&self, file: &DataFile, length: u64) -> Result<()> {
        self.bytes.fetch_sub(file.length.fetch_min(length, Relaxed).saturating_sub(length), Relaxed);
        file.file.truncate(length).map_err(|error| self.sync_failed(error))
    }

    pub fn sync(&self, file: &DataFile) -> Result<()> {
        file.file.sync_data().map_err(|error| self.sync_failed(error))
    }

    pub fn sync_names(&self) -> Result<()> {
        self.file_system.sync_directory(&self.path).map_err(|error| self.sync_failed(error))
    }

    /// Appends durably. Each piece is synced by itself, because a commit's sync may have to queue behind it.
    pub fn append(&self, file: &DataFile, bytes: &[u8]) -> Result<()> {
        let append = |piece| self.write(file, file.length(), piece).and_then(|()| self.sync(file));
        bytes.chunks(2 * self.mib as usize).try_for_each(append)
    }

    pub fn replace(&self, name: &str, contents: &[u8]) -> Result<()> {
        self.file_system.replace(&self.path, name, contents).map_err(|error| self.write_failed(error))
    }

    pub fn remove(&self, file: &DataFile) -> Result<()> {
        self.remove_unopened(&file.name)?;
        self.bytes.fetch_sub(file.length(), Relaxed);
        Ok(())
    }

    /// A file that stayed could hold data that was reported as erased, so a failure here is final.
    pub fn remove_unopened(&self, name: &str) -> Result<()> {
        self.file_system.remove(&self.path.join(name)).map_err(|error| self.sync_failed(error))
    }
}

fn read_error(name: &str, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound => Error::damaged(format!("engine/{name} is missing")),
        io::ErrorKind::UnexpectedEof => Error::damaged(format!("engine/{name} is cut short")),
        _ => Error::new(Reason::StorageFailed, format!("the disk cannot be used: engine/{name}: {error}")),
    }
}
