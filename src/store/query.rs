//! Feeds a query with live items, a chunk at a time.
//!
//! Between chunks the scan is only a future, so it holds no thread, and ends when its caller leaves.

use super::{Shared, Store, view::LongView};
use crate::{
    model::{Error, ItemKey, Name, PartitionKey, RequestUnits, Result},
    query::{Query, QueryError, Run},
};

const FIRST_CHUNK_ITEMS: usize = 32;
const CHUNK_ITEMS: usize = 1024;
const CHUNK_BYTES: usize = 1 << 20;
/// A query that streams ends its page after this many items, so that a rare match is no long silence.
const PAGE_SCAN_ITEMS: usize = 100_000;

pub struct QueryRequest {
    pub text: String,
    /// Names, and values as JSON.
    pub parameters: Vec<(String, String)>,
    pub partition: Option<PartitionKey>,
    pub page_size: usize,
    pub resume: Option<Vec<u8>>,
}

pub struct QueryPage {
    pub rows: Vec<String>,
    pub resume: Option<Vec<u8>>,
    pub charge: RequestUnits,
}

impl From<QueryError> for Error {
    fn from(error: QueryError) -> Self {
        Self::new(error.reason(), error.to_string())
    }
}

struct Scan {
    long: LongView,
    run: Run,
    partition: Option<PartitionKey>,
    after: Option<ItemKey>,
    scanned: usize,
    charge: RequestUnits,
}

enum Progress {
    More,
    /// The budget is spent, and the query cannot end its page here.
    Wait(Error),
    Done {
        exhausted: bool,
    },
}

impl Store {
    pub async fn query(&self, name: &Name, request: QueryRequest) -> Result<QueryPage> {
        let long = self.long_view(name).await?;
        let mut scan = self.blocking(move |_| Scan::new(long, request)).await?;
        loop {
            let progress;
            (progress, scan) = self.blocking(move |shared| Ok((scan.advance(shared)?, scan))).await?;
            match progress {
                Progress::More => {}
                Progress::Wait(throttled) => {
                    let delay = throttled.retry_delay().unwrap_or_default();
                    scan.long.stand_aside(&self.0).then_some(()).ok_or(throttled)?;
                    self.clock().sleep(delay).await;
                }
                Progress::Done { exhausted } => {
                    return self.blocking(move |shared| scan.finish(shared, exhausted)).await;
                }
            }
        }
    }
}

impl Scan {
    fn new(long: LongView, request: QueryRequest) -> Result<Self> {
        let query = Query::parse(&request.text, &request.parameters)?;
        let path: Vec<String> = long.view.container.partition_key_path.properties().map(str::to_owned).collect();
        let pinned = || PartitionKey::from_json(&query.partition_key(&path)?).ok();
        let partition = request.partition.or_else(pinned);
        let run = query.start(request.page_size, request.resume.as_deref(), long.view.now.0)?;
        let after = run.after().map(ItemKey::from_bytes);
        Ok(Self { long, run, partition, after, scanned: 0, charge: RequestUnits(0.0) })
    }

    fn advance(&mut self, shared: &Shared) -> Result<Progress> {
        if !self.run.needs_items() {
            return Ok(Progress::Done { exhausted: false });
        }
        let view = &self.long.view;
        let limit = self.scanned.clamp(FIRST_CHUNK_ITEMS, CHUNK_ITEMS);
        let found = view.snapshot.scan(&view.container, self.partition.as_ref(), self.after.as_ref(), limit)?;
        let mut exhausted = found.len() < limit;

        let (mut live, mut bytes, mut last) = (Vec::new(), 0, None);
        for header in found {
            if bytes >= CHUNK_BYTES {
                exhausted = false;
                break;
            }
            self.scanned += 1;
            last = Some(header.key.clone());
            if view.is_live(&header) {
                bytes += header.bytes as usize;
                live.push(header);
            }
        }

        let now = shared.time.now();
        for (body, header) in view.snapshot.bodies(&view.container, &live)?.into_iter().zip(live) {
            let cost = RequestUnits::read(header.bytes);
            match view.hub.spend(shared, &view.container, now, cost) {
                Ok(()) => self.charge += cost,
                Err(throttled) if self.charge.0 == 0.0 => return Err(throttled),
                Err(_) if self.run.can_pause() => return Ok(Progress::Done { exhausted: false }),
                Err(throttled) => return Ok(Progress::Wait(throttled)),
            }
            let item = view.container.item(header, body);
            if self.run.push(item.header.key.as_bytes(), &item.json()?)?.is_break() {
                return Ok(Progress::Done { exhausted: false });
            }
            self.after = Some(item.header.key);
        }
        self.after = last;
        let paused = self.scanned >= PAGE_SCAN_ITEMS && self.run.can_pause();
        Ok(if exhausted || paused { Progress::Done { exhausted } } else { Progress::More })
    }

    fn finish(mut self, shared: &Shared, exhausted: bool) -> Result<QueryPage> {
        if self.charge.0 == 0.0 {
            self.charge = RequestUnits::LOOKUP;
            self.long.view.spend(shared, self.charge)?;
        }
        let page = self.run.finish(exhausted)?;
        Ok(QueryPage { rows: page.rows, resume: page.resume, charge: self.charge })
    }
}
