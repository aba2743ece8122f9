//! Reads the engine of a format 1 data directory.
//!
//! Its WAL records, blocks and Bloom filters are encoded as today's are. But a sorted run is one file, with its
//! whole index and its filter at the end, and the manifest holds their extents.

use std::{path::Path, sync::Arc};

use serde::Deserialize;

use crate::{
    model::{Error, Result},
    storage::embedded::{disk::parts::*, engine::View},
};

#[derive(Deserialize)]
struct Manifest {
    runs: Vec<StoredRun>,
    segments: Vec<u64>,
}

#[derive(Deserialize)]
struct StoredRun {
    number: u64,
    wal_end: u64,
    index: Extent,
    filter: Extent,
}

#[derive(Deserialize)]
struct StoredIndex<'a> {
    entry_count: usize,
    /// Each block, with the start and the end of its separator.
    blocks: Vec<(Extent, usize, usize)>,
    separators: &'a [u8],
}

/// Reads the engine as a start would find it, also after a crash. It takes no lock, ignores the `format` file
/// and changes no file, so the caller must keep writers away.
pub fn read_only(path: &Path) -> Result<Arc<dyn View>> {
    let (folder, cache) = (Folder::new(Arc::new(OsFileSystem), path, MIB), Arc::new(Cache::new(MIB)));
    let Manifest { runs, mut segments } = match folder.read("manifest")?.split_last_chunk() {
        Some((bytes, checksum)) if crc32fast::hash(bytes) == u32::from_le_bytes(*checksum) => {
            postcard::from_bytes(bytes).map_err(Error::damaged)?
        }
        _ => return Err(Error::damaged("engine/manifest fails a checksum")),
    };
    // Segments that start after the last one listed are part of the store too.
    let last_listed = segments.last().copied();
    let start_of =
        |name: &String| u64::from_str_radix(name.strip_suffix(".log").filter(|hex| hex.len() == 16)?, 16).ok();
    segments.extend(folder.list()?.iter().filter_map(start_of).filter(|start| Some(*start) > last_listed));
    segments.sort_unstable();

    let open_segment = |start| Ok(Segment { start, file: folder.open(format!("{start:016x}.log"), OpenMode::Read)? });
    let mut version = Version {
        mode: ReadMode::Blocking,
        skipped_count: Default::default(),
        runs: runs.iter().map(|run| open_run(&folder, run, &cache)).collect::<Result<_>>()?,
        memtables: Vec::new(),
        segments: segments.into_iter().map(open_segment).collect::<Result<_>>()?,
        checkpoint: runs.last().map_or(0, |run| run.wal_end),
    };
    replay(&mut version, read_high_water(&OsFileSystem, path)?)?;
    Ok(Arc::new(version))
}

/// Presents the file as one table that spans all keys, with a single index page.
fn open_run(folder: &Folder, run: &StoredRun, cache: &Arc<Cache>) -> Result<Run> {
    let file = folder.open(format!("{:016x}.run", run.number), OpenMode::Read)?;
    let bytes = read_extent(&file, run.index, ReadMode::Blocking)?;
    let StoredIndex { entry_count, blocks, separators } = postcard::from_bytes(&bytes).map_err(Error::damaged)?;
    let mut index = IndexBuilder::default();
    for (extent, start, end) in blocks {
        index.push(separators.get(start..end).ok_or_else(|| Error::damaged("an index is malformed"))?, extent);
    }
    let filter = read_extent(&file, run.filter, ReadMode::Blocking)?;
    let footer = Footer {
        last_key: vec![u8::MAX],
        entry_count,
        index: vec![Page::resident(&index.finish())],
        leaf_count: 1,
        filter: filter.chunks(FILTER_PAGE_BYTES).map(Page::resident).collect(),
        filter_bytes: filter.len(),
        ..Footer::default()
    };
    let table = Table::new(TableHandle { number: run.number, ..TableHandle::default() }, footer, file, cache.clone());
    Ok(Run { id: run.number, tables: vec![Arc::new(table)], start: Vec::new() })
}
