//! The manifest, which names the files that make up the store, and recovery from it.
//!
//! The file is a [`Manifest`] in postcard, and then the checksum of that.

use std::{fs, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    folder::{self, Folder, Name, read_error, write_error},
    log::{self, Segment},
    merge,
    run::{Builder, Cache, Receipt, Run},
    version::Version,
};
use crate::model::{Error, Result};

#[derive(Serialize, Deserialize)]
struct Manifest {
    runs: Vec<Receipt>,
    /// Their starts. Segments that start after the last of these are part of the store too.
    segments: Vec<u64>,
}

impl Manifest {
    fn of(version: &Version) -> Self {
        let runs = version.runs.iter().filter_map(|run| Some(run.file()?.1)).collect();
        Self { runs, segments: version.segments.iter().map(|segment| segment.start).collect() }
    }

    fn load(folder: &Folder) -> Result<Self> {
        let bytes = fs::read(folder.path(Name::Manifest)).map_err(read_error(Name::Manifest))?;
        match bytes.split_last_chunk() {
            Some((bytes, checksum)) if crc32fast::hash(bytes) == u32::from_le_bytes(*checksum) => {
                postcard::from_bytes(bytes).map_err(Error::damaged)
            }
            _ => Err(Name::Manifest.fails_checksum()),
        }
    }

    fn save(&self, folder: &Folder) -> Result<()> {
        let mut bytes = postcard::to_stdvec(self).map_err(Error::internal)?;
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        folder::replace_file(&folder.0, &Name::Manifest.to_string(), &bytes).map_err(write_error)
    }

    fn names(&self, name: Name) -> bool {
        match name {
            Name::Manifest => true,
            Name::Run(number) => self.runs.iter().any(|receipt| receipt.number == number),
            Name::Segment(start) => self.segments.contains(&start),
        }
    }
}

pub fn create(folder: &Folder) -> Result<()> {
    folder.create(Name::Segment(0)).map_err(write_error)?;
    Manifest { runs: Vec::new(), segments: vec![0] }.save(folder)
}

pub fn save(folder: &Folder, version: &Version) -> Result<()> {
    Manifest::of(version).save(folder)
}

/// Opens the files and replays the log, which must reach `high_water`. It changes no file.
pub fn read(folder: &Folder, high_water: u64, cache: Cache) -> Result<Version> {
    let mut manifest = Manifest::load(folder)?;
    let present = folder.list().map_err(read_error(Name::Manifest))?;
    for name in &present {
        if let Name::Segment(start) = *name
            && manifest.segments.last() < Some(&start)
        {
            manifest.segments.push(start);
        }
    }
    let open_run = |receipt: &Receipt| Run::open(folder, *receipt).map(Arc::new);
    let open_segment = |&start: &u64| Ok(Segment { start, file: Arc::new(folder.open(Name::Segment(start))?) });
    let mut version = Version {
        runs: manifest.runs.iter().map(open_run).collect::<Result<_>>()?,
        segments: manifest.segments.iter().map(open_segment).collect::<Result<_>>()?,
        cache: Arc::new(cache),
    };

    let (mut recent, mut end) = (Vec::new(), version.checkpoint());
    let first = log::locate(&version.segments, end)?;
    let mut last = &version.segments[first];
    end = last.replay(end, |run| add(&mut recent, run))?;
    for segment in &version.segments[first + 1..] {
        if segment.start != end {
            return Err(lost(last, end, segment.start));
        }
        (last, end) = (segment, segment.replay(end, |run| add(&mut recent, run))?);
    }
    if end < high_water {
        return Err(lost(last, end, high_water));
    }

    version.runs.append(&mut recent);
    Ok(version)
}

/// Reads the store, and returns it with its last segment, open for writing. What a crash left half
/// done is cleared away only once all else is found whole, so a damaged store is left as it was.
pub fn recover(folder: &Folder, high_water: u64, cache: Cache) -> Result<(Version, Segment)> {
    let version = read(folder, high_water, cache)?;
    let start = version.segments.last().map_or(0, |last| last.start);
    let file = folder.open_to_write(Name::Segment(start)).map_err(write_error)?;
    // The last record may be torn, or whole and not yet synced, and so may the newest names.
    file.set_len(version.log_end() - start).and_then(|()| file.sync_all()).map_err(write_error)?;
    folder.sync().map_err(write_error)?;
    let manifest = Manifest::of(&version);
    let present = folder.list().map_err(write_error)?;
    present.into_iter().filter(|name| !manifest.names(*name)).try_for_each(|name| folder.remove(name))?;
    Ok((version, Segment { start, file: Arc::new(file) }))
}

fn add(recent: &mut Vec<Arc<Run>>, run: Run) -> Result<()> {
    recent.push(Arc::new(run));
    if let Some(chosen) = merge::choose(recent) {
        let merged = merge::merge(chosen, false, Builder::in_memory(merge::entry_count(chosen)), || Ok(()))?;
        recent.truncate(recent.len() - chosen.len());
        recent.push(Arc::new(merged));
    }
    Ok(())
}

fn lost(segment: &Segment, end: u64, expected: u64) -> Error {
    let (name, offset) = (segment.name(), end - segment.start);
    Error::damaged(format!(
        "the log reached position {expected}, and cannot be read past byte {offset} of engine/{name}"
    ))
}
