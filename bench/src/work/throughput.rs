//! Rates of unary and bulk calls on random resident items.
//!
//! Writes overwrite, so the store keeps its size from row to row. Each run writes a revision of its
//! own, which lets a sample of its writes be read back whatever order they landed in.

use std::{
    iter,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use anyhow::{Result, ensure};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{BATCH_ITEMS, BulkStore, IN_FLIGHT, Store, Trial, batch_items, bounded, in_flight};
use crate::{
    item::{self, Item},
    options::{Row, System},
    report::Metric,
};

/// Calls that finish this soon after the start of a run are not counted.
const WARM_UP: Duration = Duration::from_millis(250);
/// How long the calls in flight at the end of a run may take.
const DRAIN_LIMIT: Duration = Duration::from_secs(60);
const HOT_KEYS: u64 = 1000;
const KEYS_PER_GET: usize = 100;

/// The rate of a run of writes, and a sample of them.
pub struct Written {
    pub per_second: f64,
    revision: u32,
    sample: Vec<u64>,
}

impl Written {
    /// Checks that the sampled writes are what the store now holds.
    pub async fn read_back(&self, store: &impl Store) -> Result<()> {
        for (lane, &index) in self.sample.iter().enumerate() {
            let found = store.get(lane, index).await?;
            let (id, written) = (item::id(index), self.revision);
            ensure!(found == written, "item {id} has revision {found} after a write of {written}");
        }
        Ok(())
    }
}

impl Trial<'_> {
    pub async fn get(&mut self, store: &impl Store) -> Result<()> {
        for _ in self.runs(Row::Get) {
            let per_second = gets(store, self.items, self.options.run_length()).await?;
            self.record(Metric::Get, per_second);
        }
        Ok(())
    }

    pub async fn upsert(&mut self, store: &impl Store, metric: Metric) -> Result<()> {
        self.upsert_from(store, metric, in_flight(1)).await
    }

    pub async fn upsert_from(&mut self, store: &impl Store, metric: Metric, lane_count: usize) -> Result<()> {
        for _ in self.runs(Row::Upsert) {
            let written = upserts_from(store, self.items, self.options.run_length(), None, lane_count).await?;
            self.record_writes(store, metric, written).await?;
        }
        Ok(())
    }

    /// The rows that every store with batches takes.
    pub async fn bulk_rows(&mut self, store: &impl BulkStore) -> Result<()> {
        let (items, length) = (self.items, self.options.run_length());
        for _ in self.runs(Row::GetMany) {
            let (store, count) = (store.clone(), KEYS_PER_GET.min(batch_items()));
            let get = move |lane, _| {
                let (store, indexes) = (store.clone(), (0..count).map(|_| fastrand::u64(..items)).collect::<Vec<_>>());
                async move { store.get_many(lane, &indexes).await }
            };
            let (calls, _) = drive(items, in_flight(count), length, None, get).await?;
            self.record(Metric::GetMany, calls * count as f64);
        }
        for _ in self.runs(Row::Stream) {
            let written = write_for(items, 1, length, |batches| store.upsert_singly(batches.flatten())).await?;
            self.record_writes(store, Metric::Stream, written).await?;
        }
        for (row, metric, keys) in
            [(Row::Bulk, Metric::Bulk, items), (Row::HotKeys, Metric::HotKeys, HOT_KEYS.min(items))]
        {
            for _ in self.runs(row) {
                let written = bulk_upserts(store, keys, length).await?;
                self.record_writes(store, metric, written).await?;
            }
        }
        for _ in self.runs(Row::Touch) {
            let written = write_for(items, BATCH_ITEMS, length, |batches| store.touch_batches(batches)).await?;
            self.record(Metric::Touch, written.per_second);
        }
        Ok(())
    }

    /// The ceilings do not keep what is written, so they have nothing to read back.
    async fn record_writes(&mut self, store: &impl Store, metric: Metric, written: Written) -> Result<()> {
        if !matches!(self.system, System::Ceiling | System::DiskCeiling) {
            written.read_back(store).await?;
        }
        self.record(metric, written.per_second);
        Ok(())
    }
}

/// Gets for `length`, and returns how many that was a second.
pub async fn gets(store: &impl Store, items: u64, length: Duration) -> Result<f64> {
    let store = store.clone();
    let get = move |lane, index| {
        let store = store.clone();
        async move { store.get(lane, index).await.map(drop) }
    };
    Ok(drive(items, in_flight(1), length, None, get).await?.0)
}

/// Upserts for `length`: `pace` a second, or else as fast as the store allows.
pub async fn upserts(store: &impl Store, items: u64, length: Duration, pace: Option<u32>) -> Result<Written> {
    upserts_from(store, items, length, pace, in_flight(1)).await
}

async fn upserts_from(
    store: &impl Store,
    items: u64,
    length: Duration,
    pace: Option<u32>,
    lane_count: usize,
) -> Result<Written> {
    let (store, revision) = (store.clone(), next_revision());
    let upsert = move |lane, index| {
        let store = store.clone();
        async move { store.upsert(lane, Item::resident(index, revision)).await.map(drop) }
    };
    let (per_second, sample) = drive(items, lane_count, length, pace, upsert).await?;
    Ok(Written { per_second, revision, sample })
}

pub async fn bulk_upserts(store: &impl BulkStore, items: u64, length: Duration) -> Result<Written> {
    write_for(items, batch_items(), length, |batches| store.upsert_batches(batches)).await
}

/// Has `write` send batches of `size` for `length`. The rate includes the wait for the last reply.
async fn write_for<Count: Future<Output = Result<u64>>>(
    items: u64,
    size: usize,
    length: Duration,
    write: impl FnOnce(Box<dyn Iterator<Item = Vec<Item>> + Send>) -> Count,
) -> Result<Written> {
    let revision = next_revision();
    let random_batch =
        move || -> Vec<Item> { (0..size).map(|_| Item::resident(fastrand::u64(..items), revision)).collect() };
    // The last writes are the ones that a crash would lose.
    let last = random_batch();
    let sample = last.iter().rev().take(IN_FLIGHT).map(|item| item.index).collect();
    let start = Instant::now();
    let batches = iter::repeat_with(random_batch).take_while(move |_| start.elapsed() < length).chain([last]);
    let count = bounded("a bulk run", length + DRAIN_LIMIT, write(Box::new(batches))).await?;
    let per_second = count as f64 / start.elapsed().as_secs_f64();
    Ok(Written { per_second, revision, sample })
}

/// Makes calls from several lanes. Returns their rate, and each lane's last index.
async fn drive<Call>(
    items: u64,
    lane_count: usize,
    length: Duration,
    pace: Option<u32>,
    call: impl Fn(usize, u64) -> Call + Clone + Send + 'static,
) -> Result<(f64, Vec<u64>)>
where
    Call: Future<Output = Result<()>> + Send,
{
    let start = Instant::now();
    let counted = start + WARM_UP..start + WARM_UP + length;
    let gap = pace.map(|per_second| Duration::from_secs(1) / per_second);
    let mut lanes = JoinSet::new();
    for lane in 0..lane_count {
        let (call, counted) = (call.clone(), counted.clone());
        lanes.spawn(async move {
            let (mut count, mut turn) = (0_u64, lane as u32);
            loop {
                if let Some(gap) = gap {
                    // The schedule is fixed, so a lane that falls behind catches up.
                    sleep_until(start + gap * turn).await;
                    turn += lane_count as u32;
                }
                let index = fastrand::u64(..items);
                call(lane, index).await?;
                let now = Instant::now();
                if now >= counted.end {
                    return anyhow::Ok((count, index));
                }
                count += u64::from(counted.contains(&now));
            }
        });
    }
    bounded("a unary run", length + DRAIN_LIMIT, async {
        let (mut total, mut sample) = (0, Vec::new());
        while let Some(lane) = lanes.join_next().await {
            let (count, index) = lane??;
            total += count;
            sample.push(index);
        }
        Ok((total as f64 / length.as_secs_f64(), sample))
    })
    .await
}

fn next_revision() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
