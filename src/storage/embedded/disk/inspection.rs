//! Opens a store that may be damaged, for `lapsedb check`. It verifies the engine's files, changes none, and
//! presents all that can be read of them as one view.
//!
//! Values in segments are verified as they are read through the view.

use std::{ops::RangeInclusive, path::Path, sync::Arc};

use bytes::Bytes;

use super::{
    bloom::KeyHash,
    cache::{Access, Cache},
    directory,
    entry::Decoder,
    file_system::{FileSystem, OpenMode, OsFileSystem, ReadMode},
    folder::{Folder, MIB, Name},
    index::{Extent, Index, IndexBuilder},
    manifest::{Manifest, StoredRun},
    recovery,
    run::Run,
    segment::{self, Segment},
    table::{self, Footer, Page, Table},
    version::Version,
    wal,
};
use crate::{model::Result, storage::embedded::engine::View};

/// No key sorts after this one.
const LAST_KEY: [u8; 1] = [u8::MAX];
const STALE: &str = "what was changed or deleted there may be back as it was before";

pub struct Inspection {
    pub view: Arc<dyn View>,
    /// A sentence for each damaged file or part of one.
    pub faults: Vec<String>,
    gaps: Vec<RangeInclusive<Vec<u8>>>,
    _lock: Box<dyn Send + Sync>,
}

impl Inspection {
    /// Fails if the directory holds no store of this format, or one that is in use.
    pub fn open(path: &Path) -> Result<Self> {
        let file_system: Arc<dyn FileSystem> = Arc::new(OsFileSystem);
        let (lock, has_format) = directory::lock_existing(&*file_system, path)?;
        let (folder, cache) = (Folder::new(file_system.clone(), path, MIB), Arc::new(Cache::new(MIB)));
        let mut inspector = Inspector { folder, cache, faults: Vec::new(), gaps: Vec::new() };
        inspector.faults.extend((!has_format).then(|| "the file format is missing or damaged".into()));
        let high_water = directory::read_high_water(&*file_system, path).unwrap_or_else(|_| {
            inspector.faults.push("the file high-water is missing or damaged".into());
            0
        });
        let mut version = inspector.open_files()?;
        inspector.replay(&mut version, high_water);
        Ok(Self { view: Arc::new(version), faults: inspector.faults, gaps: inspector.gaps, _lock: lock })
    }

    #[cfg(test)]
    pub fn of(view: Arc<dyn View>) -> Self {
        Self { view, faults: Vec::new(), gaps: Vec::new(), _lock: Box::new(()) }
    }

    /// Whether a lost block may have held this key. The view then has an older entry for it, or none.
    pub fn is_in_gap(&self, key: &[u8]) -> bool {
        self.gaps.iter().any(|gap| (&gap.start()[..]..=&gap.end()[..]).contains(&key))
    }
}

struct Inspector {
    folder: Folder,
    cache: Arc<Cache>,
    faults: Vec<String>,
    gaps: Vec<RangeInclusive<Vec<u8>>>,
}

impl Inspector {
    fn open_files(&mut self) -> Result<Version> {
        let present = self.folder.list()?;
        let Ok(Manifest { checkpoint, runs, segments, .. }) = Manifest::load(&self.folder) else {
            let fault = "engine/manifest is missing or damaged, so no table can be read, and only the WAL is left";
            self.faults.push(fault.into());
            let segments = self.open_segments(recovery::segment_starts(Vec::new(), &present));
            // Replaying a segment from before a removed one would bring back what that one deleted.
            let is_followed = |[one, next]: &[Segment; 2]| next.start <= one.start + one.file.length();
            let first = segments.array_windows().rposition(|pair| !is_followed(pair)).map_or(0, |gap| gap + 1);
            let checkpoint = segments.get(first).map_or(0, |segment| segment.start);
            return Ok(Version {
                runs: Arc::new([]),
                memtables: Vec::new(),
                segments,
                checkpoint,
                mode: ReadMode::Blocking,
                skipped_count: Default::default(),
            });
        };
        let segments = self.open_segments(recovery::segment_starts(segments, &present));
        let runs = runs.into_iter().zip(0..).filter_map(|(run, id)| self.open_run(run, id)).collect();
        Ok(Version {
            runs,
            memtables: Vec::new(),
            segments,
            checkpoint,
            mode: ReadMode::Blocking,
            skipped_count: Default::default(),
        })
    }

    fn open_segments(&mut self, starts: Vec<u64>) -> Arc<[Segment]> {
        let open = |start| {
            let file = self.folder.open(segment::name(start), OpenMode::Read);
            self.faults.extend(file.is_err().then(|| format!("engine/{} cannot be opened", segment::name(start))));
            Some(Segment { start, file: file.ok()? })
        };
        starts.into_iter().filter_map(open).collect()
    }

    fn open_run(&mut self, StoredRun { tables: handles, start }: StoredRun, id: u64) -> Option<Run> {
        let (mut tables, mut walk) = (Vec::new(), Walk { last_key: start.clone(), ..Walk::default() });
        for handle in handles {
            if let Ok(table) = Table::open(&self.folder, handle, self.cache.clone()) {
                tables.extend(self.verify(table, &mut walk).map(Arc::new));
            } else {
                let name = Name::Table(handle.number);
                self.faults.push(format!("engine/{name} is missing, or its footer is damaged; {STALE}"));
                walk.is_in_gap = true;
            }
        }
        walk.advance_to(&LAST_KEY);
        self.gaps.append(&mut walk.gaps);
        (!tables.is_empty()).then_some(Run { id, tables, start })
    }

    /// Reads the whole table. If it is damaged, this returns one with an index, in memory, of its sound blocks.
    fn verify(&mut self, table: Table, walk: &mut Walk) -> Option<Table> {
        let (mut sound, mut lost_count, mut finds_all) = (IndexBuilder::default(), 0, true);
        walk.advance_to(&table.footer.first_key);
        for number in 0..table.footer.leaf_count {
            let leaf = table.leaf(number, Access::Sequential).ok().flatten().unwrap_or_default();
            let extents: Vec<Extent> = (0..).map_while(|child| Index::new(&leaf).child(child)).collect();
            if extents.is_empty() {
                (lost_count, walk.is_in_gap) = (lost_count + 1, true);
            }
            for extent in extents {
                let Some(Block { first_key, last_key, is_in_filter }) = read_block(&table, extent) else {
                    (lost_count, walk.is_in_gap) = (lost_count + 1, true);
                    continue;
                };
                finds_all &= is_in_filter && table.search(&first_key, Access::BLOCKING).ok() == Some(number);
                sound.push(&first_key, extent);
                walk.advance_to(&first_key);
                walk.last_key = last_key;
            }
        }
        walk.advance_to(&table.footer.last_key);

        let name = &table.file.name;
        self.faults.push(match lost_count {
            0 if finds_all => return Some(table),
            0 => format!("engine/{name} has a damaged filter or index, which costs no data"),
            _ => format!("engine/{name} is damaged in {lost_count} of its blocks and index pages; {STALE}"),
        });
        let has_blocks = sound.child_count() > 0;
        let passes_all = Bytes::from_static(&[u8::MAX; 8]);
        let footer = Footer {
            first_key: table.footer.first_key.clone(),
            last_key: table.footer.last_key.clone(),
            index: vec![Page::resident(&sound.finish())],
            leaf_count: 1,
            filter_bytes: passes_all.len(),
            filter: vec![Page::resident(&passes_all)],
            ..Footer::default()
        };
        has_blocks.then(|| Table::new(table.handle, footer, table.file.clone(), self.cache.clone()))
    }

    /// Unlike a start, it goes on past a damaged record, from the next valid one.
    fn replay(&mut self, version: &mut Version, high_water: u64) {
        let (segments, checkpoint) = (version.segments.clone(), version.checkpoint);
        let mut lost = |start: u64, end: u64| {
            if start < end {
                let file =
                    segment::locate(&segments, start).map(|segment| format!(", in engine/{}", segment.file.name));
                let file = file.unwrap_or_default();
                self.faults.push(format!("the WAL is damaged from position {start} to {end}{file}; {STALE}"));
            }
        };
        for segment in segments.iter().filter(|each| each.is_wal() && each.start + each.file.length() >= checkpoint) {
            let mut next = Some(segment.start.max(version.wal_end()));
            lost(version.wal_end(), segment.start);
            while let Some(position) = next {
                // A record that cannot be read ends the replay, just as one does that fails its checksum.
                let _ = wal::replay(segment, position, |memtable| version.add_memtable(memtable));
                let end = version.wal_end().max(position);
                next = wal::find_record(segment, end + 1);
                next.inspect(|next| lost(end, *next));
            }
        }
        lost(version.wal_end(), high_water);
    }
}

/// Goes through a run's keys in order, and notes the ranges that were passed over.
#[derive(Default)]
struct Walk {
    last_key: Vec<u8>,
    is_in_gap: bool,
    gaps: Vec<RangeInclusive<Vec<u8>>>,
}

impl Walk {
    fn advance_to(&mut self, key: &[u8]) {
        let before = std::mem::replace(&mut self.last_key, key.to_vec());
        self.gaps.extend(std::mem::take(&mut self.is_in_gap).then(|| before..=key.to_vec()));
    }
}

struct Block {
    first_key: Vec<u8>,
    last_key: Vec<u8>,
    is_in_filter: bool,
}

/// Returns `None` unless the block has its checksum, and well-formed entries in order.
fn read_block(table: &Table, extent: Extent) -> Option<Block> {
    let (bytes, mut decoder) = (table::read_extent(&table.file, extent, ReadMode::Blocking).ok()?, Decoder::new());
    let mut block = Block { first_key: Vec::new(), last_key: Vec::new(), is_in_filter: true };
    while decoder.advance(&bytes).ok()? {
        if block.first_key.is_empty() {
            block.first_key = decoder.key().to_vec();
        } else if decoder.key() <= &block.last_key[..] {
            return None;
        }
        decoder.key().clone_into(&mut block.last_key);
        let hash = KeyHash::of(decoder.key());
        block.is_in_filter &= table.filter_word(hash, Access::BLOCKING).is_ok_and(|word| hash.matches(word));
    }
    Some(block)
}
