//! Creates an empty engine, and opens an existing one whether it was closed or crashed.

use std::{collections::HashSet, sync::Arc, time::Duration};

use super::{
    cache::Cache,
    erasure::ErasureMark,
    file_system::{OpenMode, ReadMode},
    folder::{Folder, Name},
    manifest::{self, Manifest, StoredRun},
    run::Run,
    segment::{self, FIRST_VALUE_FILE_ADDRESS, Segment},
    table::Table,
    version::Version,
    wal::{self, Wal},
};
use crate::model::{Error, Result};

pub fn create(folder: &Folder, now: Duration) -> Result<()> {
    // Saving the manifest syncs the folder, and so this name too.
    folder.create(Name::Wal(0))?;
    let erasure = ErasureMark { position: 0, time: now };
    Manifest { checkpoint: 0, runs: Vec::new(), segments: vec![0], erasure }.save(folder)
}

/// Opens the files and replays the WAL, which must reach `high_water`. What a crash left half done is cleared
/// away only once all else is found whole, so a damaged store is left as it was.
pub fn recover(folder: &Folder, high_water: u64, cache: &Arc<Cache>) -> Result<(Version, Wal, ErasureMark)> {
    let Manifest { checkpoint, runs, segments, erasure } = Manifest::load(folder)?;
    let present = folder.list()?;
    let starts = segment_starts(segments, &present);
    let active = last_wal(&starts);
    let open_segment = |&start: &u64| {
        let mode = if Some(start) == active { OpenMode::Write } else { OpenMode::Read };
        Ok(Segment { start, file: folder.open(segment::name(start), mode)? })
    };
    let open_run = |(StoredRun { tables, start }, id)| {
        let tables = tables.into_iter().map(|handle| Table::open(folder, handle, cache.clone()).map(Arc::new));
        Ok(Run { id, tables: tables.collect::<Result<_>>()?, start })
    };
    let mut version = Version {
        mode: ReadMode::Blocking,
        skipped_count: Default::default(),
        runs: runs.into_iter().zip(0..).map(open_run).collect::<Result<_>>()?,
        memtables: Vec::new(),
        segments: starts.iter().map(open_segment).collect::<Result<_>>()?,
        checkpoint,
    };
    if let Some(start) = version.references().into_keys().find(|start| starts.binary_search(start).is_err()) {
        return Err(Error::damaged(format!("a table points into engine/{}, which is gone", segment::name(start))));
    }
    let last = replay(&mut version, high_water)?;

    // The last record may be torn. After a kill it may also be whole but not yet synced, and so may the newest
    // names. They must be durable before anything is served from them, and before older files are removed.
    rewrite_tail(folder, &last, high_water.max(checkpoint), version.wal_end())?;
    folder.truncate(&last.file, version.wal_end() - last.start)?;
    folder.sync(&last.file)?;
    folder.sync_names()?;
    let used: HashSet<&String> = version.files().map(|file| &file.name).collect();
    let is_leftover =
        |name: &&String| *name == manifest::DRAFT_NAME || Name::parse(name).is_some() && !used.contains(name);
    present.iter().filter(is_leftover).try_for_each(|name| folder.remove_unopened(name))?;
    let wal = Wal::new(folder, last, version.wal_end());
    Ok((version, wal, erasure))
}

/// The segments that the manifest lists, and the WAL segments among the `present` files that follow them.
pub fn segment_starts(mut listed: Vec<u64>, present: &[String]) -> Vec<u64> {
    let last_listed = last_wal(&listed);
    listed.extend(present.iter().filter_map(|name| match Name::parse(name)? {
        Name::Wal(start) if Some(start) > last_listed => Some(start),
        _ => None,
    }));
    listed.sort_unstable();
    listed
}

fn last_wal(starts: &[u64]) -> Option<u64> {
    starts.iter().copied().filter(|start| *start < FIRST_VALUE_FILE_ADDRESS).max()
}

/// After a failed sync, Linux keeps the pages in its cache but no longer counts them as dirty. The next sync
/// would then succeed without writing them, unless they are written again first.
fn rewrite_tail(folder: &Folder, last: &Segment, known_durable: u64, end: u64) -> Result<()> {
    for position in (known_durable.max(last.start)..end).step_by(folder.mib as usize) {
        let (offset, length) = (position - last.start, folder.mib.min(end - position) as usize);
        match folder.write(&last.file, offset, &last.file.read(offset, length, ReadMode::Blocking)?) {
            // A copy-on-write file system needs room for this, and a full disk must not stop a start.
            Err(error) if error.is_disk_full() => break,
            outcome => outcome?,
        }
    }
    Ok(())
}

/// Adds the commits after the checkpoint to a version, and returns the last WAL segment. It changes no file.
/// A record that fails its checksum is a torn write if it lies past `high_water`, and otherwise it is damage.
pub fn replay(version: &mut Version, high_water: u64) -> Result<Segment> {
    let segments = version.segments.clone();
    let mut last = segment::locate(&segments, version.checkpoint)?;
    let first_start = last.start;
    let lost = |last: &Segment, end: u64, expected: u64| {
        let (name, offset) = (&last.file.name, end - last.start);
        let cause =
            format!("the WAL reached position {expected}, and cannot be read past byte {offset} of engine/{name}");
        Err(Error::damaged(cause))
    };
    for segment in segments.iter().filter(|segment| segment.is_wal() && segment.start >= first_start) {
        if segment.start > first_start && segment.start != version.wal_end() {
            return lost(last, version.wal_end(), segment.start);
        }
        last = segment;
        wal::replay(segment, version.wal_end(), |memtable| version.add_memtable(memtable))?;
    }
    if version.wal_end() < high_water {
        return lost(last, version.wal_end(), high_water);
    }
    Ok(last.clone())
}
