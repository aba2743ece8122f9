//! Taking a backup: one snapshot of the whole store or of one container, written out a frame at a time.

use std::{collections::VecDeque, sync::Arc};

use super::store::Store;
use crate::{
    model::{Body, FeedEntry, Header, ItemKey, Name, Result, Revision, Sequence, Shard, Subscription, Timestamp},
    quota::{Holder, Permit},
    storage::{
        Snapshot,
        backup::{Encoder, Frame},
    },
    store::{cut::cut, view::Scope},
};

const FRAME_RECORDS: usize = 1024;
/// A frame ends with the record that takes it past this.
const FRAME_BYTES: usize = 512 << 10;
/// Small frames are sent together until they make this much. Each piece costs a trip to a thread, and a message.
const PIECE_BYTES: usize = 32 << 10;

pub struct Backup {
    snapshot: Box<dyn Snapshot>,
    shards: VecDeque<Arc<Shard>>,
    stage: Stage,
    encoder: Encoder,
    pub record_count: u64,
    pub total_record_count: u64,
    _slot: Permit,
}

/// What comes next, of the first of `shards`.
enum Stage {
    Start(Timestamp),
    Shard,
    Feed(Revision),
    Items(Option<ItemKey>),
    Events(Sequence),
    /// An index among the sets of leases and dead letters that are not empty, and the first sequence.
    Leases(usize, Sequence),
    Done,
}

impl Store {
    pub async fn backup(&self, container: Option<Name>) -> Result<Backup> {
        let (slot, inner) = (self.inner.lanes.backups.take(Holder::Anyone).await?, self.inner.clone());
        let begin = move || {
            let snapshot = inner.reader.storage.aligned_snapshot()?;
            let (shards, snapshot) = match container {
                None => (snapshot.all_shards()?, snapshot),
                Some(name) => {
                    let view = inner.reader.view_in(snapshot, &name, &Scope::All)?;
                    (view.parts.iter().map(|part| part.shard.clone()).collect(), view.snapshot)
                }
            };
            shards.iter().try_for_each(|shard| shard.settings.check_restored())?;
            let time = shards.iter().map(|shard| shard.state.floor).fold(inner.reader.time.now(), Timestamp::max);
            Ok(Backup {
                snapshot,
                total_record_count: shards
                    .iter()
                    .map(|each| each.state.items.count + each.state.log.stored_count)
                    .sum(),
                shards: shards.into(),
                stage: Stage::Start(time),
                encoder: Encoder::default(),
                record_count: 0,
                _slot: slot,
            })
        };
        self.inner.pool.run_alone(begin).await
    }

    /// The next bytes of a backup, and what is left of it; `None` after the last.
    pub async fn continue_backup(&self, mut backup: Backup) -> Result<Option<(Vec<u8>, Backup)>> {
        let read = move || {
            let mut bytes = Vec::new();
            while bytes.len() < PIECE_BYTES
                && let Some(frame) = backup.next_frame()?
            {
                let encoded = backup.encoder.encode(&frame);
                if bytes.is_empty() { bytes = encoded } else { bytes.extend(encoded) }
            }
            Ok((!bytes.is_empty()).then_some((bytes, backup)))
        };
        self.inner.pool.run_alone(read).await
    }
}

impl Backup {
    fn next_frame(&mut self) -> Result<Option<Frame>> {
        loop {
            let (frame, stage) = match (&self.stage, self.shards.front().cloned()) {
                (Stage::Done, _) => return Ok(None),
                (Stage::Start(time), _) => (Some(Frame::Start { time: *time }), Stage::Shard),
                (_, None) => (Some(Frame::End), Stage::Done),
                (Stage::Shard, Some(shard)) => (Some(Frame::Shard(Box::new(Shard::clone(&shard)))), Stage::Feed(0)),
                (Stage::Feed(after), Some(shard)) => self.feed(&shard, *after)?,
                (Stage::Items(after), Some(shard)) => self.items(&shard, after.as_ref())?,
                (Stage::Events(after), Some(shard)) => self.events(&shard, *after)?,
                (Stage::Leases(index, from), Some(shard)) => self.leases(&shard, *index, *from)?,
            };
            if matches!((&self.stage, &stage), (Stage::Leases(..), Stage::Shard)) {
                self.shards.pop_front();
            }
            self.stage = stage;
            self.record_count += match &frame {
                None => continue,
                Some(Frame::Items(items)) => items.len() as u64,
                Some(Frame::Events(events)) => events.len() as u64,
                Some(_) => 0,
            };
            return Ok(frame);
        }
    }

    fn feed(&self, shard: &Shard, after: Revision) -> Result<(Option<Frame>, Stage)> {
        let kept = |entry: &FeedEntry| {
            let kept = entry.kept_body().filter(|_| shard.state.feed.has_logged(entry))?;
            Some(Header { body_revision: kept.body_revision, bytes: kept.bytes, ..entry.item.clone() })
        };
        let mut entries = match shard.may_have_feed_entries() {
            true => self.snapshot.feed(shard, after + 1..Revision::MAX, FRAME_RECORDS)?,
            false => Vec::new(),
        };
        let bytes = |entry: &FeedEntry| kept(entry).map_or(entry.item.key.as_bytes().len(), |kept| kept.reply_bytes());
        entries.truncate(cut(&entries, FRAME_BYTES, bytes).0);
        let Some(last) = entries.last().map(|entry| entry.number) else {
            return Ok((None, Stage::Items(None)));
        };
        let headers: Vec<Header> = entries.iter().filter_map(kept).collect();
        let mut bodies = self.snapshot.feed_bodies(shard, &headers)?.into_iter();
        let pair = |entry: FeedEntry| -> (FeedEntry, Body) {
            let body = kept(&entry).and_then(|_| bodies.next()?);
            (entry, body.unwrap_or_default())
        };
        Ok((Some(Frame::Feed(entries.into_iter().map(pair).collect())), Stage::Feed(last)))
    }

    fn items(&self, shard: &Shard, after: Option<&ItemKey>) -> Result<(Option<Frame>, Stage)> {
        let mut headers = self.snapshot.scan(shard, &[], after, FRAME_RECORDS)?;
        headers.truncate(cut(&headers, FRAME_BYTES, |header| header.reply_bytes()).0);
        let Some(last) = headers.last().map(|header| header.key.clone()) else {
            return Ok((None, Stage::Events(0)));
        };
        let bodies = self.snapshot.bodies(shard, &headers)?.into_iter().map(Option::unwrap_or_default);
        Ok((Some(Frame::Items(headers.into_iter().zip(bodies).collect())), Stage::Items(Some(last))))
    }

    fn events(&self, shard: &Shard, after: Sequence) -> Result<(Option<Frame>, Stage)> {
        let mut events = self.snapshot.events(shard, after, FRAME_RECORDS)?;
        events.truncate(cut(&events, FRAME_BYTES, |event| event.reply_bytes()).0);
        let Some(last) = events.last().map(|event| event.sequence) else {
            return Ok((None, Stage::Leases(0, 0)));
        };
        let bodies = self.snapshot.event_bodies(shard, &events)?.into_iter().map(Option::unwrap_or_default);
        Ok((Some(Frame::Events(events.into_iter().zip(bodies).collect())), Stage::Events(last)))
    }

    fn leases(&self, shard: &Shard, index: usize, from: Sequence) -> Result<(Option<Frame>, Stage)> {
        let mut sets = shard.subscriptions.iter().flat_map(Subscription::lease_sets).filter(|(_, count, _)| *count > 0);
        let Some((id, _, first)) = sets.nth(index) else {
            return Ok((None, Stage::Shard));
        };
        let leases = self.snapshot.leases(shard, id, from.max(first), FRAME_RECORDS)?;
        Ok(match leases.last().map(|lease| lease.sequence) {
            Some(last) => (Some(Frame::Leases { subscription: id, leases }), Stage::Leases(index, last + 1)),
            None => (None, Stage::Leases(index + 1, 0)),
        })
    }
}
