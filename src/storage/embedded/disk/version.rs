//! The runs and segments of one moment, and reads of them.

use std::{
    ops::{ControlFlow, Range},
    sync::Arc,
};

use bytes::Bytes;

use super::{
    entry::{Entry, Form, Pointer},
    filter::KeyHash,
    folder::Reach,
    log::{self, Segment},
    merge,
    run::{Access, Cache, Cursor, Run},
};
use crate::{
    model::Result,
    storage::embedded::engine::{View, Visit, VisitKey},
};

/// It holds its files open, so it stays whole after they are replaced and removed.
#[derive(Clone)]
pub struct Version {
    /// Oldest first. Those in files come before those in memory.
    pub runs: Vec<Arc<Run>>,
    /// In the order of the log.
    pub segments: Arc<[Segment]>,
    pub cache: Arc<Cache>,
}

impl Version {
    /// The runs in files, and those in memory.
    pub fn split(&self) -> (&[Arc<Run>], &[Arc<Run>]) {
        self.runs.split_at(self.runs.partition_point(|run| run.file().is_some()))
    }

    /// The position from which a start must replay the log.
    pub fn checkpoint(&self) -> u64 {
        self.split().0.last().map_or(0, |run| run.log_end)
    }

    pub fn log_end(&self) -> u64 {
        self.runs.last().map_or(0, |run| run.log_end)
    }

    pub fn memory_bytes(&self) -> usize {
        self.split().1.iter().map(|run| run.in_memory().len()).sum()
    }

    /// The newest entry of a key, which may be its removal.
    pub fn find(&self, key: &[u8], reach: Reach) -> Result<Option<Cursor<'_>>> {
        let hash = KeyHash::of(key);
        for run in self.runs.iter().rev().filter(|run| run.may_hold(hash)) {
            if let Some(cursor) = run.seek(key, self.access(reach))?.filter(|cursor| cursor.key() == key) {
                return Ok(Some(cursor));
            }
        }
        Ok(None)
    }

    fn access(&self, reach: Reach) -> Access<'_> {
        Access { cache: Some(&self.cache), reach }
    }

    fn value(&self, key: &[u8], reach: Reach) -> Result<Option<Bytes>> {
        let Some(cursor) = self.find(key, reach)? else { return Ok(None) };
        let entry = cursor.entry();
        Ok(match entry.pointer()? {
            Some(pointer) => Some(self.read(pointer, reach)?.into()),
            None => (entry.form == Form::Inline).then(|| Bytes::copy_from_slice(entry.value)),
        })
    }

    fn read(&self, pointer: Pointer, reach: Reach) -> Result<Vec<u8>> {
        let segment = &self.segments[log::locate(&self.segments, pointer.position)?];
        let value = segment.read(pointer, reach)?;
        if crc32fast::hash(&value) == pointer.checksum { Ok(value) } else { Err(segment.name().fails_checksum()) }
    }

    /// Visits the live entries of a range, and gives up as [`View::scan`] does.
    fn visit(
        &self,
        range: Range<Vec<u8>>,
        tombstones: &mut usize,
        mut visit: impl FnMut(Entry) -> Result<ControlFlow<()>>,
    ) -> Result<Option<Vec<u8>>> {
        let mut reached = None;
        merge::visit(&self.runs, &range.start, self.access(Reach::Disk), |entry| match entry.form {
            _ if entry.key >= &range.end[..] => Ok(ControlFlow::Break(())),
            Form::Removed if *tombstones == 0 => {
                reached = Some(entry.key.to_vec());
                Ok(ControlFlow::Break(()))
            }
            Form::Removed => {
                *tombstones -= 1;
                Ok(ControlFlow::Continue(()))
            }
            Form::Inline | Form::Logged => visit(entry),
        })?;
        Ok(reached)
    }
}

impl View for Version {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.value(key, Reach::Disk)
    }

    fn get_cached(&self, key: &[u8]) -> Option<Bytes> {
        self.value(key, Reach::PageCache).ok()?
    }

    fn scan(&self, range: Range<Vec<u8>>, tombstones: &mut usize, visit: Visit) -> Result<Option<Vec<u8>>> {
        self.visit(range, tombstones, |entry| match entry.pointer()? {
            Some(pointer) => visit(entry.key, &self.read(pointer, Reach::Disk)?),
            None => visit(entry.key, entry.value),
        })
    }

    fn scan_keys(&self, range: Range<Vec<u8>>, visit: VisitKey) -> Result<()> {
        self.visit(range, &mut { usize::MAX }, |entry| Ok(visit(entry.key))).map(drop)
    }
}
