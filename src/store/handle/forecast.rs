//! When a container's live items will expire.
//!
//! A forecast reads one snapshot, so that an item which is renewed meanwhile counts once, and takes nothing from the
//! actor. It goes through every expiry index of every shard in slices, always on in the one that is furthest behind.
//! If its time runs out, the counts are therefore exact up to where that one stands.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::store::Store;
use crate::{
    model::{Index, Name, Position, Result, Settings, Timestamp, Ttl},
    storage::Snapshot,
    store::view::{ShardView, View},
};

const LONGEST_FORECAST: Duration = Duration::from_secs(10);
/// How many entries a slice reads and judges.
const JUDGED_ENTRIES: usize = 500;
/// About how many more it counts without reading them, where that is exact.
const COUNTED_ENTRIES: u64 = 200_000;

pub struct Forecast {
    pub start: Timestamp,
    pub width: Duration,
    pub counts: Vec<u64>,
    pub immediate_count: u64,
    pub truncated: Option<Timestamp>,
}

/// The part of one expiry index that has yet to be counted.
struct Remainder<'a> {
    part: &'a ShardView,
    /// With the default that the forecast assumes.
    settings: Settings,
    index: Index,
    from: Position,
    until: Timestamp,
    /// The stretch of the index that the next slice counts. It adapts to how dense the entries are.
    stride: Duration,
}

impl Store {
    /// Under the present default, or a proposed one.
    pub async fn forecast(
        &self,
        name: &Name,
        proposed: Option<Ttl>,
        horizon: Duration,
        buckets: u32,
    ) -> Result<Forecast> {
        // This is dropped if the caller leaves, which ends the work at its next slice.
        let caller = Arc::new(());
        let waiting = Arc::downgrade(&caller);
        self.read_long(name, move |view| {
            let began = Instant::now();
            let may_go_on = || waiting.strong_count() > 0 && began.elapsed() < LONGEST_FORECAST;
            Forecast::read(view, proposed, horizon, buckets, may_go_on)
        })
        .await
    }
}

impl Forecast {
    fn read(
        view: &View,
        proposed: Option<Ttl>,
        horizon: Duration,
        buckets: u32,
        mut may_go_on: impl FnMut() -> bool,
    ) -> Result<Self> {
        let start = view.parts.iter().map(|part| part.now).fold(Timestamp::MAX, Timestamp::min);
        let width = Duration::from_millis((horizon.as_millis() as u64).div_ceil(buckets.into()));
        let mut forecast =
            Self { start, width, counts: vec![0; buckets as usize], immediate_count: 0, truncated: None };

        let mut remainders = Vec::new();
        for part @ ShardView { shard, now, .. } in &view.parts {
            let settings = shard.proposed(proposed.or(shard.settings.policy.default_ttl()), *now);
            for index in Index::ALL {
                let from = shard.first_live(index, *now);
                let until = settings.policy.horizon(index, start + width * buckets).filter(|until| from.time <= *until);
                let (settings, stride) = (settings.clone(), Duration::from_secs(1));
                remainders.extend(until.map(|until| Remainder { part, settings, index, from, until, stride }));
            }
        }

        let mut queue: BinaryHeap<_> = (0..remainders.len()).map(|place| Reverse((start, place))).collect();
        while let Some(Reverse((reached, place))) = queue.pop() {
            if !may_go_on() {
                forecast.truncated = Some(reached);
                break;
            }
            let remainder = &mut remainders[place];
            if forecast.add_slice(&*view.snapshot, remainder)? {
                queue.push(Reverse((remainder.earliest_deadline().max(reached), place)));
            }
        }
        Ok(forecast)
    }

    /// Returns whether any of the index is left.
    fn add_slice(&mut self, snapshot: &dyn Snapshot, remainder: &mut Remainder) -> Result<bool> {
        let Remainder { part, settings, index, from, until, stride } = remainder;
        let headers = snapshot.index(&part.shard, *index, *from, *until, JUDGED_ENTRIES)?;
        let mut last_period = None;
        for header in &headers {
            let deadline = settings.deadline(header).filter(|deadline| header.owes_deadline_to(*index, *deadline));
            last_period = deadline.filter(|_| part.is_live(header)).and_then(|due| self.period(due, part.now));
            if let Some(period) = last_period {
                *self.count_of(period) += 1;
            }
        }
        let Some(last) = headers.get(JUDGED_ENTRIES - 1).and_then(|last| last.position_in(*index)) else {
            return Ok(false);
        };
        *from = last.next();

        // The entries that follow, up to the end of the same period, need only be counted.
        if let Some(period) = last_period.filter(|_| part.shard.state.items.is_countable()) {
            let period_end = (self.start + self.width * period).max(part.now);
            let reach =
                settings.policy.horizon(*index, period_end).map_or(last.time, |end| end.min(last.time + *stride));
            let count = snapshot.count(&part.shard, *index, *from, reach)?;
            *self.count_of(period) += count;
            *from = Position::after(reach);
            if count > COUNTED_ENTRIES {
                *stride /= 2;
            } else if reach == last.time + *stride {
                *stride = *stride * 2 + Duration::from_millis(1);
            }
        }
        Ok(from.time <= *until)
    }

    /// Periods are numbered from 1, and 0 is "at once". One includes its end, as an item is expired at its deadline.
    fn period(&self, deadline: Timestamp, now: Timestamp) -> Option<u32> {
        let ahead = if deadline <= now { Duration::ZERO } else { deadline.since(self.start) };
        let period = ahead.as_millis().div_ceil(self.width.as_millis());
        (period <= self.counts.len() as u128).then_some(period as u32)
    }

    fn count_of(&mut self, period: u32) -> &mut u64 {
        match period.checked_sub(1) {
            Some(place) => &mut self.counts[place as usize],
            None => &mut self.immediate_count,
        }
    }
}

impl Remainder<'_> {
    /// No live item that is left expires before this.
    fn earliest_deadline(&self) -> Timestamp {
        self.settings.policy.deadline(self.index, Position { number: 0, ..self.from }).unwrap_or(self.part.now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        ManualClock,
        model::{Action, Body, Document, ItemKey, NewContainer, PartitionKey, Schema},
        storage::embedded::Embedded,
        store::{Admin, view::Scope},
    };

    #[tokio::test]
    async fn a_forecast_that_runs_out_of_time_is_exact_before_it_was_cut() {
        let store =
            Store::start(Box::new(Embedded::in_memory().unwrap()), ManualClock::default().into(), false).unwrap();
        let (name, schema) = (Name::new("container", "c").unwrap(), Arc::new(Schema::new(&["/id"], None, 2).unwrap()));
        let new = NewContainer { schema: schema.clone(), default_ttl: Ttl::new(-1).ok(), ..Default::default() };
        store.administer(&name, Admin::Create(new), None, None).await.unwrap();
        let create = |number: i32| {
            let key = ItemKey::new(&PartitionKey::number(number.into()).unwrap(), "a").unwrap();
            let (ttl, body) = (Ttl::new(1 + number / 40).ok(), Body("{}".into()));
            Action::Create(Document { key, ttl, body, expire_at: None, schema: schema.clone() }).into()
        };
        let writes = store.write_all(&name, &schema, (0..4000).map(create).collect()).unwrap();
        assert_eq!(writes.outcomes().await.flatten().count(), 4000);

        let view = store.inner.reader.view(&name, &Scope::All).unwrap();
        let read = |slices: usize| {
            let mut turns = 0..slices;
            Forecast::read(&view, None, Duration::from_secs(100), 100, || turns.next().is_some()).unwrap()
        };
        let cut = read(5);
        let exact = (cut.truncated.unwrap().since(cut.start) - Duration::from_millis(1)).as_secs() as usize;
        assert!((40..70).contains(&exact), "{exact}");
        assert_eq!((&cut.counts[..exact], cut.counts[99]), (&vec![40; exact][..], 0));
        let whole = read(usize::MAX);
        assert_eq!((whole.counts, whole.truncated), (vec![40; 100], None));
        store.abandon();
    }
}
