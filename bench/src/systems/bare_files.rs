//! The disk ceiling's storage: one read for each item and one sync for each group of writes, and nothing else.
//!
//! It has no index and no checksums, parses no JSON and collects no garbage. A read goes straight to its item's place in
//! one file. A write goes to a log, which is never read. A store that kept its items in memory, or mapped the file, could
//! read faster.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    iter,
    os::unix::fs::FileExt,
    path::Path,
    sync::mpsc,
    thread,
};

use anyhow::Result;
use tokio::sync::oneshot;

use crate::item::{self, Item};

/// The log is a ring that has been written once already, since a sync is quickest when the file need not grow.
const LOG_BYTES: u64 = 64 << 20;
const PAGE_BYTES: usize = 4096;
const ITEMS: &str = "items";
const LOG: &str = "log";

type Append = (Vec<String>, oneshot::Sender<()>);

pub struct BareFiles {
    items: File,
    item_bytes: usize,
    appends: mpsc::Sender<Append>,
}

/// Writes the items `0..count`, which all have one length, and an empty log.
pub fn create(directory: &Path, count: u64) -> Result<()> {
    let mut items = BufWriter::with_capacity(1 << 20, File::create(directory.join(ITEMS))?);
    (0..count).try_for_each(|index| items.write_all(Item::resident(index, 0).json().as_bytes()))?;
    items.into_inner()?.sync_all()?;
    // After larger writes the page cache would hold larger pieces, and each sync would write a whole one.
    let mut log = File::create(directory.join(LOG))?;
    (0..LOG_BYTES).step_by(PAGE_BYTES).try_for_each(|_| log.write_all(&[0; PAGE_BYTES]))?;
    Ok(log.sync_all()?)
}

impl BareFiles {
    pub fn open(directory: &Path) -> Result<Self> {
        let (log, (appends, waiting)) = (File::options().write(true).open(directory.join(LOG))?, mpsc::channel());
        thread::spawn(move || commit_groups(&log, &waiting).inspect_err(|error| eprintln!("the log failed: {error}")));
        Ok(Self { items: File::open(directory.join(ITEMS))?, item_bytes: Item::resident(0, 0).json().len(), appends })
    }

    pub fn read(&self, id: &str) -> Result<String> {
        let mut json = vec![0; self.item_bytes];
        self.items.read_exact_at(&mut json, item::index(id)? * self.item_bytes as u64)?;
        Ok(String::from_utf8(json)?)
    }

    /// Queues the records at once, and completes when they are durable.
    pub fn append(&self, records: Vec<String>) -> impl Future<Output = Result<()>> + use<> {
        let (report, durable) = oneshot::channel();
        // If the log's thread has failed, this drops `report`, which the caller then sees.
        let _ = self.appends.send((records, report));
        async { Ok(durable.await?) }
    }
}

/// All that came during one sync shares the next.
fn commit_groups(log: &File, waiting: &mpsc::Receiver<Append>) -> io::Result<()> {
    let (mut bytes, mut offset) = (Vec::new(), 0);
    for first in waiting {
        let group: Vec<Append> = iter::once(first).chain(waiting.try_iter()).collect();
        bytes.clear();
        group.iter().flat_map(|(records, _)| records).for_each(|record| bytes.extend_from_slice(record.as_bytes()));
        if offset + bytes.len() as u64 > LOG_BYTES {
            offset = 0;
        }
        log.write_all_at(&bytes, offset)?;
        log.sync_data()?;
        offset += bytes.len() as u64;
        group.into_iter().for_each(|(_, report)| _ = report.send(()));
    }
    Ok(())
}
