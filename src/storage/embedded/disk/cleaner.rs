//! Giving back the space of dead values and entries.
//!
//! Nothing counts deaths as they happen, which would cost each commit a lookup. When the files have
//! grown to twice the live data, one pass over the runs finds what each segment still holds. Items
//! that were written together tend to expire together, so most segments are then wholly dead. What
//! lives in a sparse one is first committed again, at the end of the log.

use std::ops::ControlFlow;

use super::{
    Disk,
    entry::{Form, Pointer},
    folder::Reach,
    log::{self, Record, Segment},
    merge,
    run::Access,
    version::Version,
};
use crate::model::Result;

/// Cleaning is due when the files take this much more than twice the live data.
pub const TOLERATED_WASTE_BYTES: u64 = 32 * 1024 * 1024;
/// A segment with less in use is emptied. It is over half, so that one cleaning puts off the next.
const SPARSE_PERCENT: u64 = 60;
/// A shorter segment is judged as if it had this length, so that they cannot pile up.
const SHORT_SEGMENT_BYTES: u64 = 1024 * 1024;
/// Sparse segments are emptied in batches, each with a pass over the runs. So the copies need little room.
const MOST_BATCHES: usize = 8;
/// One commit moves about this much, and the actor waits for no more.
const SLICE_BYTES: usize = 512 * 1024;

struct Moving {
    key: Vec<u8>,
    from: Pointer,
    value: Vec<u8>,
}

impl Disk {
    /// A removed file takes room until it is closed, which `close_files` sees to.
    pub(super) fn clean(&self, close_files: &dyn Fn() -> Result<()>) -> Result<()> {
        self.roll(&mut self.tail.lock())?;
        let sealed = self.tree.version().segments.len() - 1;
        self.tree.flush()?;

        let version = self.tree.version();
        let (live_entries, live_bytes) = self.survey(&version)?;
        let is_bloated = merge::entry_count(&version.runs) > 2 * live_entries;
        let (mut dead, mut sparse) = (Vec::new(), Vec::new());
        for (segment, live_bytes) in version.segments[..sealed].iter().zip(live_bytes) {
            if live_bytes == 0 {
                dead.push(segment.clone());
            } else if live_bytes * 100 < segment.length()?.max(SHORT_SEGMENT_BYTES) * SPARSE_PERCENT {
                sparse.push(segment.clone());
            }
        }
        drop(version);
        // These go first, to make room for what is moved.
        self.tree.remove_segments(dead)?;
        while !sparse.is_empty() {
            close_files()?;
            self.empty(sparse.drain(..sparse.len().min(sealed.div_ceil(MOST_BATCHES))).collect())?;
        }
        if is_bloated {
            self.tree.want_one_file();
        }
        Ok(())
    }

    fn empty(&self, mut sparse: Vec<Segment>) -> Result<()> {
        let mut next = Some(Vec::new());
        while let Some(start) = next {
            let slice;
            (slice, next) = self.gather(&mut sparse, &start)?;
            self.relocate(&slice)?;
        }
        self.tree.remove_segments(sparse)
    }

    /// Counts the live entries, and the live bytes of each segment.
    fn survey(&self, version: &Version) -> Result<(usize, Vec<u64>)> {
        let (mut entries, mut bytes) = (0, vec![0; version.segments.len()]);
        merge::visit(&version.runs, &[], Access::ONCE, |entry| {
            entries += usize::from(entry.form != Form::Removed);
            if let Some(pointer) = entry.pointer()? {
                bytes[log::locate(&version.segments, pointer.position)?] += u64::from(pointer.length);
            }
            self.tree.check().map(ControlFlow::Continue)
        })?;
        Ok((entries, bytes))
    }

    /// Reads a slice of the values in `sparse`, and returns it with the key at which to go on.
    /// A segment that cannot be read is struck off, and stays as it is.
    fn gather(&self, sparse: &mut Vec<Segment>, start: &[u8]) -> Result<(Vec<Moving>, Option<Vec<u8>>)> {
        let (version, mut slice, mut bytes, mut next) = (self.tree.version(), Vec::new(), 0, None);
        merge::visit(&version.runs, start, Access::ONCE, |entry| {
            if bytes >= SLICE_BYTES {
                next = Some(entry.key.to_vec());
                return Ok(ControlFlow::Break(()));
            }
            if let Some(from) = entry.pointer()? {
                let segment = &version.segments[log::locate(&version.segments, from.position)?];
                if let Ok(place) = sparse.binary_search_by_key(&segment.start, |sparse| sparse.start) {
                    bytes += from.length as usize;
                    match segment.read(from, Reach::Disk) {
                        Ok(value) => slice.push(Moving { key: entry.key.to_vec(), from, value }),
                        Err(error) => {
                            tracing::error!(%error, "a segment's space cannot be given back");
                            sparse.remove(place);
                        }
                    }
                }
            }
            self.tree.check().map(ControlFlow::Continue)
        })?;
        Ok((slice, next))
    }

    /// Commits the values whose keys have not been written meanwhile. Each keeps its old checksum,
    /// so damage stays the loss of one value, and still shows.
    fn relocate(&self, slice: &[Moving]) -> Result<()> {
        self.append(|position| {
            let (version, mut record) = (self.tree.version(), Record::new(position, slice.len(), 2 * SLICE_BYTES));
            for Moving { key, from, value } in slice {
                if let Some(cursor) = version.find(key, Reach::Disk)?
                    && cursor.entry().pointer()? == Some(*from)
                {
                    record.add_logged(key, value, from.checksum, false)?;
                }
            }
            Ok(record)
        })
    }
}
