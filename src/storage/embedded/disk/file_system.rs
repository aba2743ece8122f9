//! All that the engine asks of the operating system. Tests put a file system that loses power behind these traits.

use std::{
    fs::{self, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt},
    path::Path,
};

const PRIVATE: u32 = 0o700;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OpenMode {
    Read,
    Write,
    /// Makes the file, or empties it if it exists.
    Create,
}

#[derive(Clone, Copy)]
pub enum ReadMode {
    Blocking,
    /// The read fails unless the operating system's page cache has the bytes.
    CachedOnly,
}

/// No change to a directory is durable until that directory has been synced.
pub trait FileSystem: Send + Sync {
    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Box<dyn File>>;

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    fn remove(&self, path: &Path) -> io::Result<()>;

    /// Makes a private directory and its ancestors, unless they exist.
    fn create_directory(&self, path: &Path) -> io::Result<()>;

    fn make_private(&self, directory: &Path) -> io::Result<()>;

    fn list(&self, directory: &Path) -> io::Result<Vec<String>>;

    fn sync_directory(&self, path: &Path) -> io::Result<()>;

    /// Locks a file until the result is dropped. It fails with `WouldBlock` if another process has the lock.
    fn lock(&self, path: &Path) -> io::Result<Box<dyn Send + Sync>>;

    fn available_bytes(&self, path: &Path) -> io::Result<u64>;

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let file = self.open(path, OpenMode::Read)?;
        file.read_at(0, file.length()? as usize, ReadMode::Blocking)
    }

    /// Gives a file new contents, atomically and durably. A failed sync never has the kind of a full disk,
    /// so after an error of that kind the caller knows that the old contents stand.
    fn replace(&self, directory: &Path, name: &str, contents: &[u8]) -> io::Result<()> {
        let draft = directory.join(format!("{name}.new"));
        let file = self.open(&draft, OpenMode::Create)?;
        file.write_at(0, contents)?;
        file.sync_all().map_err(io::Error::other)?;
        self.rename(&draft, &directory.join(name))?;
        self.sync_directory(directory).map_err(io::Error::other)
    }
}

/// No change to a file is durable until it has been synced.
pub trait File: Send + Sync {
    fn read_at(&self, offset: u64, length: usize, mode: ReadMode) -> io::Result<Vec<u8>>;

    /// Has the disk start on bytes that are about to be read, without waiting for them. It may do nothing.
    fn read_ahead(&self, _offset: u64, _length: u64) {}

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;

    fn length(&self) -> io::Result<u64>;

    fn truncate(&self, length: u64) -> io::Result<()>;

    /// Extends the file with zeros that take real space on the disk.
    fn allocate(&self, length: u64) -> io::Result<()>;

    /// Makes the contents and the length durable.
    fn sync_data(&self) -> io::Result<()>;

    /// Makes the other metadata durable too.
    fn sync_all(&self) -> io::Result<()> {
        self.sync_data()
    }
}

pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

pub struct OsFileSystem;

impl FileSystem for OsFileSystem {
    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Box<dyn File>> {
        let (writes, creates) = (mode != OpenMode::Read, mode == OpenMode::Create);
        Ok(Box::new(fs::File::options().read(true).write(writes).create(creates).truncate(creates).open(path)?))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn create_directory(&self, path: &Path) -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(PRIVATE).create(path)
    }

    fn make_private(&self, directory: &Path) -> io::Result<()> {
        fs::set_permissions(directory, fs::Permissions::from_mode(PRIVATE))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn sync_directory(&self, path: &Path) -> io::Result<()> {
        fs::File::open(path)?.sync_all()
    }

    fn lock(&self, path: &Path) -> io::Result<Box<dyn Send + Sync>> {
        let file = fs::File::create(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Box::new(Lock(file))),
            Err(TryLockError::WouldBlock) => Err(io::ErrorKind::WouldBlock.into()),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    fn available_bytes(&self, path: &Path) -> io::Result<u64> {
        let status = rustix::fs::statvfs(path)?;
        // Some file systems report no size at all, which does not mean that they are full.
        Ok(if status.f_blocks == 0 { u64::MAX } else { status.f_bavail.saturating_mul(status.f_frsize) })
    }
}

struct Lock(fs::File);

impl Drop for Lock {
    /// Closing the file would not release the lock while a child process that is starting shares the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl File for fs::File {
    fn read_at(&self, offset: u64, length: usize, mode: ReadMode) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        match mode {
            ReadMode::Blocking => self.read_exact_at(&mut bytes, offset)?,
            #[cfg(target_os = "linux")]
            ReadMode::CachedOnly => {
                let flags = rustix::io::ReadWriteFlags::NOWAIT;
                if rustix::io::preadv2(self, &mut [io::IoSliceMut::new(&mut bytes)], offset, flags)? < length {
                    return Err(io::ErrorKind::WouldBlock.into());
                }
            }
            #[cfg(not(target_os = "linux"))]
            ReadMode::CachedOnly => return Err(io::ErrorKind::WouldBlock.into()),
        }
        Ok(bytes)
    }

    #[cfg(target_os = "linux")]
    fn read_ahead(&self, offset: u64, length: u64) {
        // If it fails, the read itself reports why.
        let _ = rustix::fs::fadvise(self, offset, std::num::NonZeroU64::new(length), rustix::fs::Advice::WillNeed);
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn length(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        self.set_len(length)
    }

    fn allocate(&self, length: u64) -> io::Result<()> {
        Ok(rustix::fs::fallocate(self, rustix::fs::FallocateFlags::empty(), 0, length)?)
    }

    fn sync_data(&self) -> io::Result<()> {
        fs::File::sync_data(self)
    }

    fn sync_all(&self) -> io::Result<()> {
        fs::File::sync_all(self)
    }
}
