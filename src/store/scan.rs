//! The two halves of a query's scan: one reads candidates, and the other judges them.
//!
//! They share nothing, so each can run on a thread of its own.

use std::{
    ops::{
        ControlFlow::{Break, Continue},
        Range,
    },
    sync::Weak,
    time::Duration,
};

use super::{
    candidates::{Candidates, Chunk},
    cut::cut,
    view::{ShardView, View},
};
use crate::{
    model::{Body, Damage, Error, Header, ItemKey, RequestUnits, Result, Timestamp},
    parallel,
    query::{Precomputer, Run, Stored, Values},
    storage::Snapshot,
};

/// Of the bodies that are read at once.
const BATCH_BYTES: usize = 1 << 20;
/// Of those that a batch leaves unread, and how they are cut into parts.
const UNREAD_BATCH_BYTES: usize = 4 << 20;
const PARTS_PER_BATCH: usize = 16;
const SHORTEST_PART: usize = 32;
/// A query that streams ends its page after this many items, so that a rare match is no long silence.
const PAGE_SCAN_ITEMS: usize = 100_000;

pub struct Feeder {
    pub view: View,
    pub candidates: Candidates,
    reads_body: bool,
    /// What is left of the last chunk.
    rest: Option<Chunk>,
}

/// Some live items of one shard.
pub struct Batch {
    pub part: ShardView,
    /// Its index in [`View::parts`].
    pub part_index: usize,
    pub headers: Vec<Header>,
    /// One for each header.
    pub ranks: Vec<ItemKey>,
    bodies: Bodies,
    /// How many have been judged.
    judged_count: usize,
    /// Whether the items come in the order of the query's rows.
    is_sorted: bool,
    bound: Option<Vec<u8>>,
    /// How many items the scan has looked at by its end.
    pub scanned: usize,
}

enum Bodies {
    Unneeded,
    /// One for each header, or `None` if it is damaged.
    Read(Vec<Option<Body>>),
    /// The judge reads and evaluates them, a part at a time and with the help of idle cores.
    Unread(Box<dyn Snapshot + Sync>),
}

/// Why the judge did not go on to the next item.
enum Stop {
    PageEnds,
    /// With the place of the item that it could not pay for.
    Throttled(Error, usize),
}

pub struct Judge {
    pub run: Run,
    pub charge: RequestUnits,
    pub retrieved: Retrieved,
    /// `None` unless damaged items are to be skipped.
    pub damage: Option<Damage>,
    /// It is gone once the caller has left.
    pub caller: Weak<()>,
    /// Then it only adds up its charge.
    pub pays_at_end: bool,
    /// If the budget has cut the page short: how long until that can pay for another.
    pub refill_time: Duration,
}

pub enum Progress {
    More,
    /// The budget is spent, and the query cannot end its page here. The rest of the batch is still to be judged.
    Throttled(Error, Box<Batch>),
    Done {
        exhausted: bool,
    },
}

impl Batch {
    /// The bodies of the items in these places. A damaged one is `None`.
    pub fn bodies(&self, places: Range<usize>) -> Result<Vec<Option<Body>>> {
        match &self.bodies {
            Bodies::Unneeded => Ok(vec![Some(Body::default()); places.len()]),
            Bodies::Read(bodies) => Ok(bodies[places].to_vec()),
            Bodies::Unread(snapshot) => snapshot.bodies(&self.part.shard, &self.headers[places]),
        }
    }

    /// Gives `judge` the place, the body and any values that are ready of each item that has not been judged, in order.
    fn visit(
        &self,
        precomputer: Option<Precomputer>,
        mut judge: impl FnMut(usize, Option<Body>, Option<Values>) -> Result<Option<Stop>>,
    ) -> Result<Option<Stop>> {
        let (first, count) = (self.judged_count, self.headers.len() - self.judged_count);
        let part_length = match self.bodies {
            Bodies::Unread(_) => count.div_ceil(PARTS_PER_BATCH).max(SHORTEST_PART),
            Bodies::Read(_) | Bodies::Unneeded => count,
        };
        let precomputer = precomputer.filter(|_| part_length < count);
        let read = |part: Range<usize>| {
            let places = first + part.start..first + part.end;
            let (headers, mut bodies) = (&self.headers[places.clone()], self.bodies(places.clone())?);
            let ready = precomputer.as_ref().map(|each| each.run(&self.part.shard.settings, headers, &mut bodies));
            Ok((places, bodies, ready))
        };
        let flow = parallel::in_order(count, part_length, read, |part| {
            let end = part.map(|(places, bodies, ready)| {
                let values = |number| ready.as_ref()?.get(number);
                let mut items = places.zip(bodies).enumerate();
                items.find_map(|(number, (place, body))| judge(place, body, values(number)).transpose())
            });
            end.unwrap_or_else(|error| Some(Err(error))).map_or(Continue(()), Break)
        });
        flow.break_value().transpose()
    }
}

impl Feeder {
    pub fn new(view: View, candidates: Candidates, reads_body: bool) -> Self {
        Self { view, candidates, reads_body, rest: None }
    }

    /// Drops what is left of the present candidates.
    pub fn change_to(&mut self, candidates: Candidates) {
        (self.candidates, self.rest) = (candidates, None);
    }

    /// `None` after the last.
    pub fn next(&mut self) -> Result<Option<Batch>> {
        let chunk = match self.rest.take() {
            None => self.candidates.next(&self.view, self.reads_body)?,
            rest => rest,
        };
        let Some(Chunk { part, mut headers, mut bound }) = chunk else { return Ok(None) };
        // A query that is throttled comes back to its batch many times, and would read the same bodies again.
        let is_serverless = self.view.settings().throughput.is_serverless();
        let shared = self.view.snapshot.share().filter(|_| self.reads_body && is_serverless);
        let limit = if shared.is_some() { UNREAD_BATCH_BYTES } else { BATCH_BYTES };
        let (count, _) = cut(&headers, limit, |header| if self.reads_body { header.bytes as usize } else { 0 });
        if count < headers.len() {
            self.rest = Some(Chunk { part, headers: headers.split_off(count), bound: bound.take() });
        }
        let (snapshot, part_index, part) = (&self.view.snapshot, part, self.view.parts[part].clone());
        let bodies = match shared {
            Some(shared) => Bodies::Unread(shared),
            None if self.reads_body && !headers.is_empty() => Bodies::Read(snapshot.bodies(&part.shard, &headers)?),
            None => Bodies::Unneeded,
        };
        let (ranks, scanned) =
            (headers.iter().map(|header| snapshot.rank(&header.key)).collect(), self.candidates.scanned());
        let is_sorted = self.candidates.are_sorted();
        Ok(Some(Batch { part, part_index, headers, ranks, bodies, judged_count: 0, is_sorted, bound, scanned }))
    }
}

impl Judge {
    /// Items are judged at their view's time, and paid for at `now`. No batch is the end of the scan.
    pub fn take(&mut self, batch: Option<Batch>, now: Timestamp) -> Result<Progress> {
        let Some(batch) = batch else { return Ok(Progress::Done { exhausted: true }) };
        let precomputer = self.run.precomputer(batch.is_sorted);
        let stop = batch.visit(precomputer, |place, body, ready| self.take_item(&batch, place, body, ready, now))?;
        Ok(match (stop, &batch.bound) {
            (Some(Stop::PageEnds), _) => Progress::Done { exhausted: false },
            (Some(Stop::Throttled(error, judged_count)), _) => {
                Progress::Throttled(error, Box::new(Batch { judged_count, ..batch }))
            }
            (None, Some(bound)) if self.run.try_end_before(bound) => Progress::Done { exhausted: true },
            _ if batch.scanned >= PAGE_SCAN_ITEMS && self.run.can_pause() => Progress::Done { exhausted: false },
            _ => Progress::More,
        })
    }

    fn take_item(
        &mut self,
        batch: &Batch,
        place: usize,
        body: Option<Body>,
        ready: Option<Values>,
        now: Timestamp,
    ) -> Result<Option<Stop>> {
        let (ShardView { shard, local, .. }, header) = (&batch.part, &batch.headers[place]);
        if self.caller.strong_count() == 0 {
            return Err(Error::timed_out());
        }
        let cost = RequestUnits::read(header.bytes);
        match if self.pays_at_end { Ok(()) } else { local.spend(shard, now, cost) } {
            Ok(()) => {
                self.charge += cost;
                self.retrieved.add(header);
            }
            Err(throttled) if self.charge.0 == 0.0 => return Err(throttled),
            Err(_) if self.run.can_pause() => {
                self.refill_time = local.wait_for_page(self.run.demand(), now);
                return Ok(Some(Stop::PageEnds));
            }
            Err(throttled) => return Ok(Some(Stop::Throttled(throttled, place))),
        }
        let Some(body) = body else {
            let damage = self.damage.as_mut().ok_or_else(|| Error::item_damaged(header.key.id()))?;
            damage.add(shard.settings.item(header.clone(), Body::default()));
            return Ok(None);
        };
        let flow =
            self.run.push_item(Stored::Parts(&shard.settings, header, &body), batch.ranks[place].as_bytes(), ready)?;
        Ok(flow.is_break().then_some(Stop::PageEnds))
    }
}

/// The items that a page has judged.
#[derive(Clone, Copy, Default)]
pub struct Retrieved {
    pub count: u64,
    pub bytes: u64,
}

impl Retrieved {
    pub fn add(&mut self, header: &Header) {
        (self.count, self.bytes) = (self.count + 1, self.bytes + u64::from(header.bytes));
    }
}
