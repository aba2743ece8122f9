//! Upgrades a data directory of format 1.
//!
//! 1. The old files are only read, and a whole new store is built in the folder [`DRAFT`]. A run that
//!    is killed now has changed nothing, and the next one starts that folder afresh.
//! 2. The file `format` is replaced. That is the commit: an old program now refuses the directory.
//! 3. The new files move up over the old ones. A run that is killed now is finished by the next.

use std::{
    fs::{self, File, TryLockError},
    io,
    ops::{ControlFlow, Range},
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use prost::Message;

use super::{
    engine1,
    format1::{self, decode},
    purpose::Purpose,
};
use crate::{
    model::{Event, Header, Kind, Lease, Reason, Result, Shard},
    storage::{
        Changes, Effect,
        embedded::{
            disk::{self, Disk, parts::unusable},
            engine::{Engine, View, Write},
            layout::{self, Key, PREFIX_BYTES, Table},
        },
        records::{EventRecord, HeaderRecord, LeaseRecord},
    },
};

const OLD_FORMAT: &str = "lapsedb 1";
const NEW_FORMAT: &str = "lapsedb 2";
/// A folder of this name is removed without asking, so it must be one that no operator would choose.
const DRAFT: &str = "format-2.draft";
const COMMIT_BYTES: usize = 4 << 20;
/// What the keys and headers of one item or event are expected to take, and the engine's own files.
const RECORD_BYTES: u64 = 500;
const SPARE_BYTES: u64 = 8 << 20;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// Does nothing unless the directory has format 1, or an upgrade that was cut short.
pub fn upgrade_directory(path: &Path, purpose: Purpose) -> Result<()> {
    let draft = path.join(DRAFT);
    let has_format = |format| fs::read_to_string(path.join("format")).is_ok_and(|text| text.trim_end() == format);
    if !(has_format(OLD_FORMAT) || has_format(NEW_FORMAT) && draft.exists()) {
        return Ok(());
    }
    let failed = |error: io::Error| unusable(path, format!("cannot be upgraded: {error}"));
    let lock = File::create(path.join("lock")).map_err(failed)?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => unusable(path, "is in use by another lapsedb process"),
        TryLockError::Error(error) => failed(error),
    })?;

    let upgrade = || {
        if has_format(OLD_FORMAT) {
            remove(&draft).map_err(failed)?;
            let commit = |()| disk::replace_file(path, "format", format!("{NEW_FORMAT}\n").as_bytes()).map_err(failed);
            build(path, &draft, purpose).and_then(commit).inspect_err(|_| {
                // The commit can fail after it has taken effect, and the draft is then the store.
                if has_format(OLD_FORMAT) {
                    // What cannot be removed now, the next run removes.
                    let _ = (remove(&draft), remove(&path.join("format.new")));
                }
            })?;
        }
        if draft.exists() {
            move_up(&draft, path).map_err(failed)?;
            tracing::info!("the data directory has been upgraded to format 2");
        }
        Ok(())
    };
    let outcome = upgrade();
    // Closing would not unlock it while a child process that is being started shares the descriptor.
    outcome.and(lock.unlock().map_err(failed))
}

fn build(path: &Path, draft: &Path, purpose: Purpose) -> Result<()> {
    let old = engine1::read_only(path)?;
    let mut shards = Vec::new();
    old.scan(Table::Shards.all().range(), &mut { usize::MAX }, &mut |_, value| {
        shards.push(Arc::new(decode::<format1::Container>(value)?.into_shard()?));
        Ok(ControlFlow::Continue(()))
    })?;
    purpose.check(&shards.iter().map(|shard| shard.settings.restoring).collect::<Vec<_>>())?;

    let size = |Shard { state, .. }: &Shard| {
        state.items.bytes + state.log.stored_bytes + (state.items.count + state.log.stored_count) * RECORD_BYTES
    };
    let needed = shards.iter().map(|shard| size(shard)).sum::<u64>() + SPARE_BYTES;
    let free = rustix::fs::statvfs(path).map(|space| space.f_bavail * space.f_frsize);
    let free = free.map_err(|error| unusable(path, format!("cannot be upgraded: {error}")))?;
    let megabytes = needed.div_ceil(1_000_000);
    let no_room = |cause: String| {
        let need = format!("needs {megabytes} MB of free space or more to be upgraded to format 2");
        unusable(path, format!("{need}, and {cause}; nothing was changed"))
    };
    if free < needed {
        return Err(no_room(format!("has {} MB", free / 1_000_000)));
    }

    let keys = |Shard { state, subscriptions, .. }: &Shard| {
        let leases: u64 = subscriptions.iter().map(|subscription| subscription.lease_count).sum();
        2 * (state.items.count + state.log.stored_count + leases) + state.items.index_counts.iter().sum::<u64>()
    };
    let expected = shards.iter().map(|shard| keys(shard)).sum();
    tracing::info!(containers = shards.len(), megabytes, "upgrading the data directory to format 2");
    let copy = || {
        let mut copier = Copier {
            new: Disk::open(draft)?,
            writes: Vec::new(),
            bytes: 0,
            copied: 0,
            expected,
            reported: Instant::now(),
        };
        shards.into_iter().try_for_each(|shard| copier.copy_shard(&*old, shard))?;
        copier.commit()?;
        copier.new.close()
    };
    copy().map_err(|error| {
        let is_disk = matches!(error.kind(), Kind::Exhausted | Kind::Unavailable | Kind::Uncertain);
        if !(is_disk || error.is(Reason::DataDirectory)) {
            return error;
        }
        // The engine's own advice is for a running server, so it is kept out of the refusal.
        tracing::error!(%error, "the copy failed");
        no_room("its disk is full or failing".to_owned())
    })
}

struct Copier {
    new: Disk,
    writes: Vec<Write>,
    bytes: usize,
    copied: u64,
    expected: u64,
    reported: Instant,
}

impl Copier {
    /// Both formats have the same keys for what a shard holds. What a deleted container left is not copied.
    fn copy_shard(&mut self, old: &dyn View, shard: Arc<Shard>) -> Result<()> {
        layout::translate(&Changes::new(shard.clone(), Effect::Durable), None, &mut self.writes);
        for table in Table::CONTENTS {
            let mut rest = table.of(shard.id()).range();
            while let Err(error) = self.copy_range(old, table, &mut rest) {
                if !matches!((table, error.kind()), (Table::Bodies, Kind::DataLoss)) {
                    return Err(error);
                }
                // A damaged body cost only its own item before the upgrade, and does so after it.
                let damaged = old.first_key(rest.clone())?;
                tracing::error!(container = ?&*shard.name().container, %error, "a damaged body is left behind");
                rest.start = [damaged.ok_or(error)?, vec![0]].concat();
            }
        }
        Ok(())
    }

    /// Moves the start of `rest` past each key that it has copied.
    fn copy_range(&mut self, old: &dyn View, table: Table, rest: &mut Range<Vec<u8>>) -> Result<()> {
        let mut copy = |key: &[u8], value: &[u8]| {
            let value = convert(table, key, value)?;
            (self.bytes, self.copied) = (self.bytes + key.len() + value.len(), self.copied + 1);
            self.writes.push(Key { bytes: key.into() }.add(value));
            if self.bytes >= COMMIT_BYTES {
                self.commit()?;
            }
            Ok(())
        };
        let (range, start) = (rest.clone(), &mut rest.start);
        old.scan(range, &mut { usize::MAX }, &mut |key, value| {
            start.clear();
            start.extend(key.iter().chain(&[0]));
            copy(key, value).map(ControlFlow::Continue)
        })
        .map(drop)
    }

    fn commit(&mut self) -> Result<()> {
        // A stall means that compaction is behind, as on a slow disk. Nothing was written, and no caller waits.
        while let Err(error) = self.new.commit(self.writes.clone()) {
            if !error.is(Reason::StorageStalled) {
                return Err(error);
            }
            tracing::warn!("the upgrade is waiting for the disk");
        }
        self.writes.clear();
        self.bytes = 0;
        if self.reported.elapsed() >= PROGRESS_INTERVAL {
            self.reported = Instant::now();
            tracing::info!(
                percent = (100 * self.copied / self.expected.max(1)).min(99),
                "upgrading the data directory"
            );
        }
        Ok(())
    }
}

fn convert(table: Table, key: &[u8], value: &[u8]) -> Result<Vec<u8>> {
    Ok(match table {
        Table::Items => {
            let header = decode::<format1::Version>(value)?.with_key(&key[PREFIX_BYTES..]);
            HeaderRecord::without_key(&header).encode_to_vec()
        }
        Table::Indexes => HeaderRecord::from(&Header::from(decode::<format1::Header>(value)?)).encode_to_vec(),
        Table::Events => EventRecord::from(&Event::from(decode::<format1::Event>(value)?)).encode_to_vec(),
        Table::Leases | Table::Returns => {
            LeaseRecord::from(&Lease::from(decode::<format1::Lease>(value)?)).encode_to_vec()
        }
        Table::Bodies | Table::Shards | Table::Deleted | Table::Entries | Table::EntryLists | Table::Feed => {
            value.to_vec()
        }
    })
}

fn move_up(draft: &Path, path: &Path) -> io::Result<()> {
    for entry in fs::read_dir(draft)?.collect::<io::Result<Vec<_>>>()? {
        let name = entry.file_name();
        if name != "lock" && name != "format" {
            remove(&path.join(&name))?;
            fs::rename(entry.path(), path.join(&name))?;
        }
    }
    // Must come before the draft is removed, or a power cut could keep the removal and lose the moves.
    File::open(path)?.sync_all()?;
    remove(draft)
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}
