//! A private file that gets its name only once it is complete and on the disk.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;
use tokio::signal::unix::{SignalKind, signal};

use super::exit::Exit;

/// The file is removed if the draft is dropped before it is finished.
pub struct Draft {
    file: NamedTempFile,
    path: PathBuf,
    overwrite: bool,
}

impl Draft {
    pub fn new(path: &Path, overwrite: bool) -> Result<Self> {
        match path.symlink_metadata() {
            // The rename would replace a device or a link with a file.
            Ok(found) if !found.is_file() => {
                return Err(Exit::Invalid.because(format!("{path:?} is not a regular file")));
            }
            Ok(_) if !overwrite => return Err(exists(path)),
            _ => {}
        }
        let file = tempfile::Builder::new().prefix(".lapsedb-").suffix(".partial").tempfile_in(folder(path));
        Ok(Self { file: file.with_context(|| unwritable(path))?, path: path.to_owned(), overwrite })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).with_context(|| unwritable(&self.path))
    }

    pub fn read(&self) -> Result<File> {
        Ok(self.file.reopen()?)
    }

    pub fn finish(self) -> Result<()> {
        let Self { file, path, overwrite } = self;
        let saved = file.as_file().sync_all().and_then(|()| {
            if overwrite { file.persist(&path) } else { file.persist_noclobber(&path) }?;
            File::open(folder(&path))?.sync_all()
        });
        match saved {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(exists(&path)),
            saved => saved.with_context(|| unwritable(&path)),
        }
    }
}

/// Drops `work`, and with it any draft, when the process is asked to stop.
pub async fn unless_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        outcome = work => return outcome,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Err(Exit::Interrupted.because("interrupted; no file was saved"))
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn exists(path: &Path) -> anyhow::Error {
    Exit::Conflict.because(format!("{path:?} exists; choose another name, or pass --force to replace it"))
}

fn unwritable(path: &Path) -> String {
    format!("{path:?} cannot be written")
}
