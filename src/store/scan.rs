//! The two halves of a query's scan: one reads candidates and their bodies, and the other judges them.
//!
//! They share nothing, so each can run on a thread of its own.

use std::{collections::VecDeque, sync::Weak};

use super::{
    candidates::{Candidates, Chunk},
    cut::cut,
    prescan::Prescan,
    view::{ShardView, View},
};
use crate::{
    model::{Body, Damage, Error, Header, ItemKey, RequestUnits, Result, Timestamp},
    query::{Run, Stored},
};

/// Of the bodies that are read at once.
const BATCH_BYTES: usize = 1 << 20;
/// A query that streams ends its page after this many items, so that a rare match is no long silence.
const PAGE_SCAN_ITEMS: usize = 100_000;

pub struct Feeder {
    pub view: View,
    pub candidates: Candidates,
    reads_body: bool,
    /// What is left of the last chunk.
    rest: Option<Chunk>,
}

/// Some live items of one shard, each with its rank, and its body unless that is damaged.
pub struct Batch {
    part: ShardView,
    /// Its index in [`View::parts`].
    part_index: usize,
    items: VecDeque<(Header, ItemKey, Option<Body>)>,
    bound: Option<Vec<u8>>,
    /// How many items the scan has looked at by its end.
    scanned: usize,
}

pub struct Judge {
    pub run: Run,
    pub charge: RequestUnits,
    pub retrieved: Retrieved,
    /// `None` unless damaged items are to be skipped.
    pub damage: Option<Damage>,
    /// It is gone once the caller has left.
    pub caller: Weak<()>,
    /// While there is one, it takes the batches and the run does not.
    pub prescan: Option<Prescan>,
}

pub enum Progress {
    More,
    /// The budget is spent, and the query cannot end its page here. The rest of the batch is still to be judged.
    Throttled(Error, Box<Batch>),
    Done {
        exhausted: bool,
    },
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
            None => self.candidates.next(&self.view)?,
            rest => rest,
        };
        let Some(Chunk { part, mut headers, mut bound }) = chunk else { return Ok(None) };
        let (count, _) = cut(&headers, BATCH_BYTES, |header| if self.reads_body { header.bytes as usize } else { 0 });
        if count < headers.len() {
            self.rest = Some(Chunk { part, headers: headers.split_off(count), bound: bound.take() });
        }
        let (snapshot, part_index, part) = (&self.view.snapshot, part, self.view.parts[part].clone());
        let bodies = match self.reads_body && !headers.is_empty() {
            true => snapshot.bodies(&part.shard, &headers)?,
            false => vec![Some(Body::default()); headers.len()],
        };
        let item = |(header, body): (Header, _)| {
            let rank = snapshot.rank(&header.key);
            (header, rank, body)
        };
        let items = headers.into_iter().zip(bodies).map(item).collect();
        Ok(Some(Batch { part, part_index, items, bound, scanned: self.candidates.scanned() }))
    }
}

impl Judge {
    /// Items are judged at their view's time, and paid for at `now`. No batch is the end of the scan.
    pub fn take(&mut self, batch: Option<Batch>, now: Timestamp) -> Result<Progress> {
        if self.prescan.is_some() {
            return self.list_matches(batch, now).map(|()| Progress::More);
        }
        let Some(mut batch) = batch else { return Ok(Progress::Done { exhausted: true }) };
        let ShardView { shard, local, .. } = batch.part.clone();
        while let Some((header, rank, body)) = batch.items.pop_front() {
            if self.caller.strong_count() == 0 {
                return Err(Error::timed_out());
            }
            let cost = RequestUnits::read(header.bytes);
            match local.spend(&shard, now, cost) {
                Ok(()) => {
                    self.charge += cost;
                    self.retrieved.add(&header);
                }
                Err(throttled) if self.charge.0 == 0.0 => return Err(throttled),
                Err(_) if self.run.can_pause() => return Ok(Progress::Done { exhausted: false }),
                Err(throttled) => {
                    batch.items.push_front((header, rank, body));
                    return Ok(Progress::Throttled(throttled, Box::new(batch)));
                }
            }
            let Some(body) = body else {
                let damage = self.damage.as_mut().ok_or_else(|| Error::item_damaged(header.key.id()))?;
                damage.add(shard.settings.item(header, Body::default()));
                continue;
            };
            if self.run.push_item(Stored::Parts(&shard.settings, &header, &body), rank.as_bytes())?.is_break() {
                return Ok(Progress::Done { exhausted: false });
            }
        }
        Ok(match batch.bound {
            Some(bound) if self.run.has_rows_up_to(&bound) => Progress::Done { exhausted: true },
            _ if batch.scanned >= PAGE_SCAN_ITEMS && self.run.can_pause() => Progress::Done { exhausted: false },
            _ => Progress::More,
        })
    }

    /// It pays for the items that it rules out. The others are paid for when the run takes them.
    fn list_matches(&mut self, batch: Option<Batch>, now: Timestamp) -> Result<()> {
        let Some(prescan) = &mut self.prescan else { return Ok(()) };
        let Some(Batch { part: ShardView { shard, local, .. }, part_index, items, scanned, .. }) = batch else {
            prescan.has_seen_all = true;
            return Ok(());
        };
        let mut cost = RequestUnits(0.0);
        for (header, rank, body) in items {
            if self.caller.strong_count() == 0 {
                return Err(Error::timed_out());
            } else if prescan.list.has_passed(part_index, &rank) {
                continue;
            }
            // A damaged item is left to the run, which reports it in its place.
            let Some(body) = body else {
                prescan.list.push(part_index, &rank, &header.key);
                continue;
            };
            match self.run.has_rows_of(Stored::Parts(&shard.settings, &header, &body)) {
                Some(true) => prescan.list.push(part_index, &rank, &header.key),
                Some(false) => {
                    cost += RequestUnits::read(header.bytes);
                    self.retrieved.add(&header);
                }
                // So is one that fails, but every other might take as long to do so.
                None => {
                    prescan.list.abandon();
                    break;
                }
            }
        }
        match local.spend(&shard, now, cost) {
            Ok(()) => self.charge += cost,
            // The container has been given a budget meanwhile.
            Err(_) => prescan.list.abandon(),
        }
        prescan.check_pace(scanned, now);
        Ok(())
    }
}

/// The items that a page has judged.
#[derive(Clone, Copy, Default)]
pub struct Retrieved {
    pub count: u64,
    pub bytes: u64,
}

impl Retrieved {
    fn add(&mut self, header: &Header) {
        (self.count, self.bytes) = (self.count + 1, self.bytes + u64::from(header.bytes));
    }
}
