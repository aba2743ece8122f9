//! The engine's files: their names, and what an error on one means.

use std::{
    fmt,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use crate::model::{Error, Reason, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Manifest,
    Run(u64),
    /// By the position in the log at which it starts.
    Segment(u64),
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Manifest => write!(formatter, "manifest"),
            Self::Run(number) => write!(formatter, "{number:016x}.run"),
            Self::Segment(start) => write!(formatter, "{start:016x}.log"),
        }
    }
}

impl Name {
    pub fn fails_checksum(self) -> Error {
        Error::damaged(format!("engine/{self} fails a checksum"))
    }

    fn parse(name: &str) -> Option<Self> {
        let number = u64::from_str_radix(name.split_once('.')?.0, 16).ok()?;
        [Self::Run(number), Self::Segment(number)].into_iter().find(|known| known.to_string() == name)
    }
}

pub struct Folder(pub PathBuf);

impl Folder {
    pub fn path(&self, name: Name) -> PathBuf {
        self.0.join(name.to_string())
    }

    pub fn open(&self, name: Name) -> Result<File> {
        File::open(self.path(name)).map_err(read_error(name))
    }

    pub fn open_to_write(&self, name: Name) -> io::Result<File> {
        File::options().read(true).write(true).open(self.path(name))
    }

    /// Makes an empty file whose name is durable.
    pub fn create(&self, name: Name) -> io::Result<File> {
        let file = File::options().read(true).write(true).create_new(true).open(self.path(name))?;
        self.sync()?;
        Ok(file)
    }

    pub fn sync(&self) -> io::Result<()> {
        File::open(&self.0)?.sync_all()
    }

    pub fn remove(&self, name: Name) -> Result<()> {
        fs::remove_file(self.path(name)).map_err(write_error)
    }

    /// The runs and segments that are there, in order.
    pub fn list(&self) -> io::Result<Vec<Name>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            names.extend(entry?.file_name().to_str().and_then(Name::parse));
        }
        names.sort_unstable();
        Ok(names)
    }

    /// The space that the files take. They come and go meanwhile, and those that went count as none.
    pub fn bytes(&self) -> u64 {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.metadata().ok()).map(|file| file.blocks() * 512).sum()
    }
}

/// Gives a file new contents, atomically and durably.
pub fn replace_file(folder: &Path, name: &str, contents: &[u8]) -> io::Result<()> {
    let draft = folder.join(format!("{name}.new"));
    let mut file = File::create(&draft)?;
    file.write_all(contents)?;
    file.sync_all()?;
    fs::rename(draft, folder.join(name))?;
    File::open(folder)?.sync_all()
}

#[derive(Clone, Copy)]
pub enum Reach {
    Disk,
    /// The read fails if it would have to wait.
    PageCache,
}

pub fn read_at(file: &File, offset: u64, length: usize, reach: Reach) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    match reach {
        Reach::Disk => file.read_exact_at(&mut bytes, offset)?,
        #[cfg(target_os = "linux")]
        Reach::PageCache => {
            let flags = rustix::io::ReadWriteFlags::NOWAIT;
            if rustix::io::preadv2(file, &mut [io::IoSliceMut::new(&mut bytes)], offset, flags)? < length {
                return Err(io::ErrorKind::WouldBlock.into());
            }
        }
        #[cfg(not(target_os = "linux"))]
        Reach::PageCache => return Err(io::ErrorKind::WouldBlock.into()),
    }
    Ok(bytes)
}

pub fn read_error(name: Name) -> impl Fn(io::Error) -> Error {
    move |error| match error.kind() {
        io::ErrorKind::NotFound => Error::damaged(format!("engine/{name} is missing")),
        io::ErrorKind::UnexpectedEof => Error::damaged(format!("engine/{name} is cut short")),
        _ => Error::new(Reason::StorageFailed, format!("the disk cannot be used: engine/{name}: {error}")),
    }
}

pub fn write_error(cause: impl fmt::Display) -> Error {
    let message = format!(
        "the store accepts no writes, because its disk is full or failing ({cause}); \
         free space or repair the disk, then restart the server"
    );
    Error::new(Reason::StorageFailed, message)
}
