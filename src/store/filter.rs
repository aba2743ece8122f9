//! Reads a log through a filter. This runs on the threads that read, and never in the actor.

use std::time::{Duration, Instant};

use super::{
    cut::cut,
    view::{ShardView, View},
};
use crate::{
    model::{Body, Error, Event, Predicate, Result, Sequence, Subscription, Timestamp},
    query::Condition,
};

/// A scan that has been judging for this long stops, and a later one goes on from there. A test's store
/// has no such limit, so that a simulation repeats itself.
pub const LONGEST_SCAN: Duration = if cfg!(test) { Duration::MAX } else { Duration::from_millis(20) };
/// How many events one scan for a subscription looks at.
pub const FILTER_SLICE: usize = 4096;
/// Of the bodies that are held at once.
const CHUNK_BYTES: usize = 256 << 10;

/// The default passes everything.
#[derive(Default)]
pub struct EventFilter {
    /// What the item's key must start with.
    pub prefix: Vec<u8>,
    pub id_prefix: String,
    /// The earliest record time.
    pub since: Option<Timestamp>,
    pub condition: Option<Condition>,
    /// The events up to this one need not meet the condition.
    pub exempt_until: Sequence,
}

impl EventFilter {
    /// A subscription's. If its text no longer parses it can judge nothing, so it passes everything.
    pub fn of(subscription: &Subscription) -> Self {
        let filter = subscription.options.filter.as_ref();
        Self {
            exempt_until: subscription.unfiltered_until,
            condition: filter.and_then(|filter| Condition::new("filter", &filter.text, &[]).ok()),
            ..Self::default()
        }
    }

    pub fn passes_all(&self) -> bool {
        self.prefix.is_empty() && self.id_prefix.is_empty() && self.condition.is_none()
    }

    /// Looks at up to `limit` events after a position. Returns those that pass, and the last that it looked at.
    pub fn scan(&self, view: &View, part: &ShardView, after: Sequence, limit: usize) -> Result<(Vec<Event>, Sequence)> {
        let limit = part.shard.state.log.last.saturating_sub(after).min(limit as u64);
        let mut events =
            if limit == 0 { Vec::new() } else { view.snapshot.events(&part.shard, after, limit as usize)? };
        if events.last().map_or(after, |last| last.sequence) != after + limit || events.len() as u64 != limit {
            return Err(Error::damaged("the log has a gap"));
        }
        events.retain(|Event { item, record_time, .. }| {
            (self.prefix.is_empty() || item.key.as_bytes().starts_with(&self.prefix))
                && (self.id_prefix.is_empty() || item.key.id().starts_with(&self.id_prefix))
                && self.since <= Some(*record_time)
        });
        let Some(condition) = &self.condition else { return Ok((events, after + limit)) };

        let (start, mut passed, mut rest) = (Instant::now(), Vec::new(), &events[..]);
        while !rest.is_empty() {
            let chunk;
            (chunk, rest) = rest.split_at(cut(rest, CHUNK_BYTES, |event| event.body_bytes() as usize).0);
            let mut bodies =
                if condition.reads_body() { view.snapshot.event_bodies(&part.shard, chunk)? } else { Vec::new() }
                    .into_iter();
            for event in chunk {
                let body = bodies.next().flatten();
                let passes = event.sequence <= self.exempt_until || may_match(condition, part, event, body);
                passed.extend(passes.then(|| event.clone()));
                if start.elapsed() > LONGEST_SCAN {
                    return Ok((passed, event.sequence));
                }
            }
        }
        Ok((passed, after + limit))
    }
}

/// An event that cannot be judged counts as a match, since passing over it would lose it.
fn may_match(condition: &dyn Predicate, part: &ShardView, event: &Event, body: Option<Body>) -> bool {
    let item = part.shard.settings.expiration(event.clone(), body).item;
    (condition.reads_body() && item.body.0.is_empty()) || condition.holds(&item, event.record_time).unwrap_or(true)
}
