//! The store's own time, which follows the wall clock but survives its faults.
//!
//! It is the monotonic clock plus an offset, and the offset only grows. So it never goes back and
//! never stands still. A large step forward is on *probation* for a while before it is followed,
//! since following a glitch would expire every item.

use std::time::Duration;

use super::Timestamp;

/// The largest step forward that is followed at once, in nanoseconds.
const TRUSTED_STEP: i128 = 60 * SECOND;
/// How long a larger one must hold.
const PROBATION: Duration = Duration::from_secs(5 * 60);
/// Smaller disagreements between the clocks are not worth a log line.
const REPORTED_STEP: i128 = SECOND;

const MILLISECOND: i128 = 1_000_000;
const SECOND: i128 = 1000 * MILLISECOND;

/// Both clocks, read together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    /// Since the Unix epoch.
    pub wall: Duration,
    /// Since any fixed moment.
    pub monotonic: Duration,
}

impl Reading {
    fn offset(self) -> i128 {
        nanoseconds(self.wall) - nanoseconds(self.monotonic)
    }
}

/// Something that the wall clock did, in seconds, for the log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Back(f64),
    Forward(f64),
    /// A step forward is on probation.
    OnProbation(f64),
    /// A step forward has held, and is now followed.
    Held(f64),
}

/// A step forward that is not followed yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probation {
    pub step: Duration,
    /// When the store's time will jump by `step`, if that holds.
    pub end: Timestamp,
}

#[derive(Debug)]
pub struct Timeline {
    offset: i128,
    /// The wall clock's offset at the previous reading.
    wall_offset: i128,
    /// By the monotonic clock.
    probation_end: Option<Duration>,
    latest: Timestamp,
}

impl Timeline {
    /// Starts at the wall clock, however far that is from the last run: downtime counts.
    pub fn new(reading: Reading) -> Self {
        Self { offset: reading.offset(), wall_offset: reading.offset(), probation_end: None, latest: Timestamp(0) }
    }

    /// Starts in a probation that an earlier run or another node began, unless that is over, or the
    /// step has been undone, which would put the time before `floor`.
    pub fn resume(reading: Reading, probation: Probation, floor: Timestamp) -> Self {
        let mut timeline = Self::new(reading);
        let now = Timestamp(0) + reading.wall - probation.step;
        if (floor..probation.end).contains(&now) {
            timeline.offset -= nanoseconds(probation.step);
            timeline.probation_end = Some(reading.monotonic + probation.end.since(now));
        }
        timeline
    }

    /// The probation that was in force at the last reading.
    pub fn probation(&self) -> Option<Probation> {
        let end = Timestamp(0) + duration(nanoseconds(self.probation_end?) + self.offset);
        // Rounded up, so that a postdated item loses nothing.
        let step = duration((self.wall_offset - self.offset + MILLISECOND - 1) / MILLISECOND * MILLISECOND);
        Some(Probation { step, end })
    }

    /// The time at `reading`, which is no earlier than `floor` or any earlier answer.
    pub fn now(&mut self, reading: Reading, floor: Timestamp) -> (Timestamp, Option<Step>) {
        let step = self.follow(reading);
        let monotonic = nanoseconds(reading.monotonic);
        if floor > self.latest {
            self.offset = self.offset.max(i128::from(floor.0) * MILLISECOND - monotonic);
        }
        let millis = (monotonic + self.offset) / MILLISECOND;
        self.latest = self.latest.max(Timestamp(millis.try_into().unwrap_or(i64::MAX)));
        (self.latest, step)
    }

    /// How long after `reading` the time reaches `time`.
    pub fn until(&self, reading: Reading, time: Timestamp) -> Duration {
        duration(i128::from(time.0) * MILLISECOND - nanoseconds(reading.monotonic) - self.offset)
    }

    /// How far this time is ahead of the wall clock, in seconds. Negative during a probation.
    pub fn lead(&self) -> f64 {
        seconds(self.offset - self.wall_offset)
    }

    /// Gives up to `most` of a small lead. Where the two clocks belong to different machines they
    /// drift apart, and an offset that only grew would collect that drift for ever.
    pub fn shed_drift(&mut self, most: Duration) {
        let lead = self.offset - self.wall_offset;
        if (0..REPORTED_STEP).contains(&lead) {
            self.offset -= lead.min(nanoseconds(most));
        }
    }

    fn follow(&mut self, reading: Reading) -> Option<Step> {
        let moved = reading.offset() - std::mem::replace(&mut self.wall_offset, reading.offset());
        let ahead = self.wall_offset - self.offset;
        if ahead <= TRUSTED_STEP {
            self.probation_end = None;
            self.offset += ahead.max(0);
            return match moved {
                moved if moved <= -REPORTED_STEP => Some(Step::Back(seconds(-moved))),
                moved if moved >= REPORTED_STEP => Some(Step::Forward(seconds(moved))),
                _ => None,
            };
        }
        match self.probation_end {
            Some(end) if moved.abs() <= TRUSTED_STEP => (reading.monotonic >= end).then(|| {
                self.probation_end = None;
                self.offset = self.wall_offset;
                Step::Held(seconds(ahead))
            }),
            _ => {
                self.probation_end = Some(reading.monotonic + PROBATION);
                Some(Step::OnProbation(seconds(ahead)))
            }
        }
    }
}

fn nanoseconds(duration: Duration) -> i128 {
    duration.as_nanos().try_into().unwrap_or(i128::MAX)
}

fn duration(nanoseconds: i128) -> Duration {
    Duration::from_nanos(nanoseconds.max(0).try_into().unwrap_or(u64::MAX))
}

fn seconds(nanoseconds: i128) -> f64 {
    nanoseconds as f64 / SECOND as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 1_000_000;

    fn reading(wall: u64, monotonic: u64) -> Reading {
        Reading { wall: Duration::from_secs(wall), monotonic: Duration::from_secs(monotonic) }
    }

    /// Each row is the wall clock, the monotonic clock and the expected time, in seconds.
    fn expect(rows: &[(u64, u64, u64)]) {
        let mut timeline = Timeline::new(reading(START, 0));
        for &(wall, monotonic, expected) in rows {
            let (now, _) = timeline.now(reading(wall, monotonic), Timestamp(0));
            assert_eq!(now.epoch_seconds(), expected as i64, "at {wall}, {monotonic}");
        }
    }

    #[test]
    fn runs_on_after_a_step_back() {
        expect(&[(START - 500, 1, START + 1), (START - 490, 11, START + 11)]);
    }

    #[test]
    fn follows_a_minute_forward_at_once() {
        expect(&[(START + 61, 1, START + 61)]);
    }

    #[test]
    fn follows_a_larger_step_once_it_has_held() {
        expect(&[(START + 62, 1, START + 1), (START + 361, 300, START + 300), (START + 362, 301, START + 362)]);
    }

    #[test]
    fn ignores_a_glitch_and_gives_the_next_a_full_probation() {
        expect(&[(START + 9000, 0, START), (START + 299, 299, START + 299), (START + 9300, 300, START + 300)]);
    }

    #[test]
    fn a_second_step_restarts_the_probation() {
        expect(&[(START + 100, 0, START), (START + 9000, 299, START + 299), (START + 9002, 301, START + 301)]);
    }

    #[test]
    fn runs_on_from_a_floor_ahead_of_the_wall() {
        let mut timeline = Timeline::new(reading(10, 0));
        assert_eq!(timeline.now(reading(10, 0), Timestamp(50_000)).0, Timestamp(50_000));
        assert_eq!(timeline.now(reading(12, 2), Timestamp(0)).0, Timestamp(52_000));
        assert_eq!(timeline.lead(), 40.0);
    }

    #[test]
    fn reports_each_step_once() {
        let mut timeline = Timeline::new(reading(START, 0));
        let mut step = |wall, monotonic| timeline.now(reading(wall, monotonic), Timestamp(0)).1;
        assert_eq!(step(START - 5, 0), Some(Step::Back(5.0)));
        assert_eq!(step(START - 4, 1), None);
        assert_eq!(step(START + 101, 1), Some(Step::OnProbation(100.0)));
        assert_eq!(step(START + 401, 301), Some(Step::Held(100.0)));
    }

    #[test]
    fn sheds_drift_without_going_back() {
        let mut timeline = Timeline::new(reading(START, 0));
        let slow = |monotonic| {
            let mut reading = reading(START + monotonic, monotonic);
            reading.wall -= Duration::from_millis(10);
            reading
        };
        let before = timeline.now(slow(1), Timestamp(0)).0;
        timeline.shed_drift(Duration::from_secs(1));
        assert_eq!(timeline.now(slow(1), before).0, before);
        assert_eq!(timeline.now(slow(2), before).0, before + Duration::from_millis(990));
    }
}
