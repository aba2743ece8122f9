//! A temporary file for a sequel that outgrows its memory.
//!
//! It holds ids and sorted values outside the data directory, where no erasure reaches. So it has no name, and is
//! encrypted under a key that is only in memory.

use std::{
    fmt,
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use crate::{
    model::{Error, Reason, Result},
    query::Spill,
    quota::Permit,
};

/// The file system may be the data directory's too, so a file stops growing when less than this is free.
const FREE_BYTES: u64 = 1 << 30;

pub struct SpillFile {
    folder: PathBuf,
    /// Made for the first block.
    open: Option<(File, LessSafeKey)>,
    length: u64,
    room: Permit,
    /// After one read has failed all do, so that the query scans again instead of coming back to the same block.
    has_failed: AtomicBool,
}

impl SpillFile {
    pub fn new(folder: PathBuf, room: Permit) -> Self {
        Self { folder, open: None, length: 0, room, has_failed: AtomicBool::new(false) }
    }

    fn try_append(&mut self, mut bytes: Vec<u8>) -> io::Result<Range<u64>> {
        let (file, key) = match &mut self.open {
            Some(open) => open,
            none => {
                let key = UnboundKey::new(&AES_256_GCM, &rand::random::<[u8; 32]>()).map_err(io::Error::other)?;
                none.insert((tempfile::tempfile_in(&self.folder)?, LessSafeKey::new(key)))
            }
        };
        key.seal_in_place_append_tag(nonce(self.length), Aad::empty(), &mut bytes).map_err(io::Error::other)?;
        let (extent, space) = (self.length..self.length + bytes.len() as u64, rustix::fs::fstatvfs(&*file)?);
        if space.f_bavail.saturating_mul(space.f_frsize) < FREE_BYTES {
            return Err(io::Error::other("less than 1 GiB is free"));
        }
        if !self.room.try_grow_to(extent.end as usize) {
            return Err(io::Error::other("the container's queries have their share of temporary files"));
        }
        // A nonce is never used again, even if this write fails.
        self.length = extent.end;
        file.write_all_at(&bytes, extent.start).map(|()| extent)
    }

    fn try_read(&self, extent: Range<u64>) -> io::Result<Vec<u8>> {
        let (file, key) = self.open.as_ref().filter(|_| !self.has_failed.load(Relaxed)).ok_or(io::ErrorKind::Other)?;
        let mut bytes = vec![0; (extent.end - extent.start) as usize];
        file.read_exact_at(&mut bytes, extent.start)?;
        let length = key.open_in_place(nonce(extent.start), Aad::empty(), &mut bytes).map_err(io::Error::other)?.len();
        bytes.truncate(length);
        Ok(bytes)
    }
}

fn nonce(offset: u64) -> Nonce {
    let mut nonce = [0; NONCE_LEN];
    nonce[..8].copy_from_slice(&offset.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}

impl Spill for SpillFile {
    fn append(&mut self, bytes: Vec<u8>) -> Option<Range<u64>> {
        let outcome = self.try_append(bytes);
        if let Err(error) = &outcome {
            tracing::warn!(folder = ?self.folder, %error, "a large query cannot use a temporary file, and will be slower");
        }
        outcome.ok()
    }

    fn read(&self, extent: Range<u64>) -> Result<Vec<u8>> {
        self.try_read(extent).map_err(|error| {
            self.has_failed.store(true, Relaxed);
            Error::new(Reason::StorageStalled, format!("a query's temporary file cannot be read; retry: {error}"))
        })
    }
}

impl fmt::Debug for SpillFile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} bytes in {:?}", self.length, self.folder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quota::{Holder, Quota};

    const BLOCK: &[u8] = b"a secret that is forty bytes long, or so";

    fn spill_in(folder: &tempfile::TempDir, quota: &Quota) -> SpillFile {
        SpillFile::new(folder.path().into(), quota.empty(Holder::Anyone))
    }

    #[test]
    fn its_file_has_no_name_and_no_plain_text_and_keeps_to_its_quota() {
        let (folder, quota) = (tempfile::tempdir().unwrap(), Quota::new(120, 120));
        let mut spill = spill_in(&folder, &quota);
        let [first, second] = [(); 2].map(|()| spill.append(BLOCK.into()).unwrap());
        assert!(spill.append(BLOCK.into()).is_none());
        assert_eq!([first, second].map(|extent| spill.read(extent).unwrap()), [BLOCK; 2]);

        let mut stored = [0; 112];
        spill.open.as_ref().unwrap().0.read_exact_at(&mut stored, 0).unwrap();
        assert!(stored[..40] != stored[56..96] && !stored.windows(6).any(|bytes| bytes == b"secret"));
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        drop(spill);
        assert!(spill_in(&folder, &quota).append(BLOCK.into()).is_some());
    }

    #[test]
    fn after_it_has_met_damage_every_read_fails() {
        let mut spill = spill_in(&tempfile::tempdir().unwrap(), &Quota::new(120, 120));
        assert!(spill.append(BLOCK.into()).is_none(), "its folder has gone");

        let folder = tempfile::tempdir().unwrap();
        let mut spill = spill_in(&folder, &Quota::new(120, 120));
        let [first, second] = [(); 2].map(|()| spill.append(BLOCK.into()).unwrap());
        spill.open.as_ref().unwrap().0.write_all_at(b"damage", second.start).unwrap();
        assert_eq!([first.clone(), second, first].map(|extent| spill.read(extent).is_ok()), [true, false, false]);
    }
}
