//! The store's time: its clock, seen through a [`Timeline`].

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use crate::{
    clock::Clock,
    model::{Error, Probation, Reason, Result, Shard, Step, Timeline, Timestamp},
};

/// A longer gap since the last commit is more likely a wrong clock than downtime.
const LONGEST_DOWNTIME: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// Refuses a wall clock that is far past the `last` thing that is known to have happened, since
/// following it would expire everything for good.
pub fn check_clock(clock: &Clock, last: Timestamp, what: &str) -> Result<()> {
    let wall = Timestamp(0) + clock.read().wall;
    if wall.since(last) <= LONGEST_DOWNTIME {
        return Ok(());
    }
    let message = format!(
        "the clock shows {wall}, more than 30 days after {what} at {last}, and all that came due between \
         would expire for good; correct the clock, or pass --accept-clock if it is right"
    );
    Err(Error::new(Reason::ClockAhead, message))
}

pub struct Time {
    clock: Clock,
    timeline: Mutex<Timeline>,
    started: Mutex<Timestamp>,
}

impl Time {
    /// Goes on from what the stored shards have seen.
    pub fn new(clock: Clock, shards: &[Arc<Shard>]) -> Self {
        let floor = shards.iter().map(|shard| shard.state.floor).max().unwrap_or(Timestamp(0));
        let probations = shards.iter().filter_map(|shard| shard.state.postdating?.probation);
        let timeline = match probations.max_by_key(|probation| probation.end) {
            Some(probation) => Timeline::resume(clock.read(), probation, floor),
            None => Timeline::new(clock.read()),
        };
        let time = Self { timeline: Mutex::new(timeline), clock, started: Mutex::new(floor) };
        *time.started.lock() = time.now_after(floor);
        if time.lead() >= 1.0 {
            tracing::warn!(
                seconds = time.lead(),
                "the wall clock is behind the store's time, which runs on from where it was"
            );
        }
        time
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    pub fn now(&self) -> Timestamp {
        self.now_after(Timestamp(0))
    }

    /// The time, which from here on is no earlier than `floor`.
    pub fn now_after(&self, floor: Timestamp) -> Timestamp {
        self.read(floor).0
    }

    /// The time as [`Self::now_after`] gives it, and the probation that is in force at that moment.
    pub fn read(&self, floor: Timestamp) -> (Timestamp, Option<Probation>) {
        let mut timeline = self.timeline.lock();
        let (now, step) = timeline.now(self.clock.read(), floor);
        let probation = timeline.probation();
        drop(timeline);
        match step {
            None => {}
            Some(Step::Back(seconds)) => {
                tracing::warn!(seconds, "the wall clock stepped back; the store's time runs on")
            }
            Some(Step::Forward(seconds)) => tracing::warn!(seconds, "the wall clock stepped forward"),
            Some(Step::OnProbation(seconds)) => {
                tracing::warn!(
                    seconds,
                    "the wall clock stepped far forward; it is followed if it holds for five minutes"
                );
            }
            Some(Step::Held(seconds)) => {
                // To subscribers the jump is like downtime, and must not cost them their events.
                *self.started.lock() = now;
                tracing::warn!(seconds, "the wall clock's step has held, and is now followed")
            }
        }
        (now, probation)
    }

    pub fn until(&self, time: Timestamp) -> Duration {
        self.timeline.lock().until(self.clock.read(), time)
    }

    pub fn lead(&self) -> f64 {
        self.timeline.lock().lead()
    }

    pub fn shed_drift(&self, most: Duration) {
        self.timeline.lock().shed_drift(most);
    }

    /// When service last began, after a start, an outage or a jump of the time. Trimming pauses then.
    pub fn started(&self) -> Timestamp {
        *self.started.lock()
    }

    pub fn restart(&self) {
        *self.started.lock() = self.now();
    }
}
