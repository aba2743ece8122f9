//! The reserve: a file of zeros that is given up when the disk fills.
//!
//! Deleting data takes space before it frees any: the commit is written, flushed and compacted. The reserve
//! is the room for that. While it is given up the disk counts as full, and the store refuses writes that
//! add data. Its contents mean nothing, so it is never synced, and no failure here stops the engine.

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::file_system::{File, FileSystem, OpenMode, is_out_of_space};

const NAME: &str = "reserve";

pub struct Reserve {
    file_system: Arc<dyn FileSystem>,
    folder: PathBuf,
    /// The lock is held while the file is resized.
    file: Mutex<Option<Box<dyn File>>>,
    bytes: AtomicU64,
    is_released: AtomicBool,
}

impl Reserve {
    /// It touches no file until it is first resized.
    pub fn new(file_system: Arc<dyn FileSystem>, folder: PathBuf) -> Self {
        let (file, bytes, is_released) = Default::default();
        Self { file_system, folder, file, bytes, is_released }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn is_released(&self) -> bool {
        self.is_released.load(Relaxed)
    }

    pub fn release(&self) {
        let mut file = self.file.lock();
        if !self.is_released.swap(true, Relaxed) {
            tracing::warn!("the disk is full; writes that add data are refused until there is room");
        }
        let _ = self.set_length(&mut file, 0);
    }

    /// Makes the reserve at least `target` bytes, or releases it if the disk has no room for that.
    pub fn resize(&self, target: u64) {
        let mut file = self.file.lock();
        let (held, was_released) = (self.bytes(), self.is_released());
        if (target..=target + target / 2).contains(&held) && !was_released {
            return;
        }
        // Without the margin, a disk that is nearly full would flap between the two states.
        let needed = if was_released { target + target / 4 } else { target.saturating_sub(held) };
        let available = self.file_system.available_bytes(&self.folder).unwrap_or(u64::MAX);
        if available < needed || self.set_length(&mut file, target).is_err_and(|error| is_out_of_space(&error)) {
            drop(file);
            self.release();
        } else if self.is_released.swap(false, Relaxed) {
            tracing::info!("the disk has room again; all writes are accepted");
        }
    }

    fn set_length(&self, file: &mut Option<Box<dyn File>>, length: u64) -> io::Result<()> {
        let file = match file {
            Some(file) => file,
            None => file.insert(self.file_system.open(&self.folder.join(NAME), OpenMode::Create)?),
        };
        if length > self.bytes() { file.allocate(length) } else { file.truncate(length) }?;
        self.bytes.store(length, Relaxed);
        Ok(())
    }
}
