//! Where time comes from: the machine, or a test.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::watch;

use crate::model::Reading;

/// Told of each move of a manual clock, before the move returns.
pub(crate) trait Listener: Send + Sync {
    fn clock_moved(&self);
}

/// A source of wall and monotonic time. Its clones are the same clock.
#[derive(Clone)]
pub struct Clock(Source);

#[derive(Clone)]
enum Source {
    System(Arc<System>),
    Manual(ManualClock),
}

struct System {
    /// The last reading of another machine's wall clock, which then stands in for this one's.
    remote: Mutex<Option<Reading>>,
}

impl Clock {
    /// The machine's clock.
    pub fn system() -> Self {
        Self(Source::System(Arc::new(System { remote: Mutex::new(None) })))
    }

    pub(crate) fn manual(&self) -> Option<&ManualClock> {
        match &self.0 {
            Source::Manual(manual) => Some(manual),
            Source::System(_) => None,
        }
    }

    pub(crate) fn read(&self) -> Reading {
        match &self.0 {
            Source::Manual(manual) => *manual.0.reading.borrow(),
            Source::System(system) => {
                let remote = *system.remote.lock();
                // The wall comes first: a delay between the two then makes it look early, not late.
                let local = since_epoch(SystemTime::now());
                let monotonic = since_boot();
                let wall = remote.map_or(local, |last| last.wall + monotonic.saturating_sub(last.monotonic));
                Reading { wall, monotonic }
            }
        }
    }

    /// Takes wall time from another machine, which reported `wall` at some moment since `asked`. A
    /// report that agrees with the last changes nothing, so a slow answer does not look like a step.
    /// A manual clock follows no one.
    pub(crate) fn follow(&self, wall: SystemTime, asked: Instant) {
        let Source::System(system) = &self.0 else { return };
        let mut remote = system.remote.lock();
        let (wall, monotonic) = (since_epoch(wall), since_boot());
        let expected = remote.map(|last| last.wall + monotonic.saturating_sub(last.monotonic));
        if expected.is_none_or(|expected| !(wall..=wall + asked.elapsed()).contains(&expected)) {
            *remote = Some(Reading { wall, monotonic });
        }
    }

    /// Waits for `duration` to pass: in reality, or on a manual clock, whichever comes first. So a
    /// long poll still ends, and a heartbeat still comes, while a test's clock stands still.
    pub(crate) fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + Send + use<> {
        let manual = self.manual().map(|manual| (manual.0.reading.subscribe(), self.read().monotonic + duration));
        async move {
            match manual {
                None => tokio::time::sleep(duration).await,
                Some((mut readings, end)) => {
                    let moved = readings.wait_for(|reading| reading.monotonic >= end);
                    let _ = tokio::time::timeout(duration, moved).await;
                }
            }
        }
    }
}

/// A clock that stands still until it is moved, for tests. Its clones are the same clock.
#[derive(Clone)]
pub struct ManualClock(Arc<Manual>);

struct Manual {
    reading: watch::Sender<Reading>,
    listeners: Mutex<Vec<Weak<dyn Listener>>>,
}

impl ManualClock {
    /// A clock that shows `time`.
    pub fn new(time: SystemTime) -> Self {
        let reading = Reading { wall: since_epoch(time), monotonic: Duration::ZERO };
        Self(Arc::new(Manual { reading: watch::Sender::new(reading), listeners: Mutex::default() }))
    }

    /// The wall time that it shows.
    pub fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + self.0.reading.borrow().wall
    }

    /// Lets time pass. Items whose deadlines it reaches are absent as soon as this returns.
    pub fn advance(&self, duration: Duration) {
        self.change(|reading| {
            reading.wall += duration;
            reading.monotonic += duration;
        });
    }

    /// Steps the wall clock while no time passes, as a faulty time server would.
    pub fn set_wall(&self, time: SystemTime) {
        self.change(|reading| reading.wall = since_epoch(time));
    }

    pub(crate) fn listen(&self, listener: Weak<dyn Listener>) {
        self.0.listeners.lock().push(listener);
    }

    fn change(&self, change: impl FnOnce(&mut Reading)) {
        self.0.reading.send_modify(change);
        self.0.listeners.lock().retain(|listener| listener.upgrade().map(|listener| listener.clock_moved()).is_some());
    }
}

impl Default for ManualClock {
    /// A clock that shows the present time.
    fn default() -> Self {
        Self::new(SystemTime::now())
    }
}

impl From<ManualClock> for Clock {
    fn from(manual: ManualClock) -> Self {
        Self(Source::Manual(manual))
    }
}

/// A monotonic clock that runs on while the machine is suspended. `Instant` stands still then, and
/// the wall clock would seem to have stepped forward at every wake-up.
fn since_boot() -> Duration {
    #[cfg(target_os = "linux")]
    let clock = ClockId::Boottime;
    #[cfg(not(target_os = "linux"))]
    let clock = ClockId::Monotonic;
    clock_gettime(clock).try_into().unwrap_or_default()
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel's uptime counts suspension. In a time namespace it can differ from `Instant` as it does
    /// after one: `unshare --time --boottime 3600 cargo test uptime`.
    #[test]
    #[cfg(target_os = "linux")]
    fn monotonic_time_is_the_uptime() {
        let uptime = || std::fs::read_to_string("/proc/uptime").unwrap().split(' ').next().unwrap().parse::<f64>();
        let (before, read, after) = (uptime().unwrap(), Clock::system().read().monotonic, uptime().unwrap());
        assert!((before..after + 0.02).contains(&read.as_secs_f64()), "{before} {read:?} {after}");
    }

    #[test]
    fn another_machines_steps_are_followed_and_its_slow_answers_are_not() {
        let (clock, hour) = (Clock::system(), Duration::from_secs(60 * 60));
        let hours = || clock.read().wall.as_secs() / hour.as_secs();
        let asked = Instant::now();
        clock.follow(SystemTime::UNIX_EPOCH + 5 * hour, asked);
        let before = clock.read();
        clock.follow(SystemTime::UNIX_EPOCH + 5 * hour, asked);
        let after = clock.read();
        assert_eq!(after.wall - before.wall, after.monotonic - before.monotonic);

        for step in [9, 2] {
            clock.follow(SystemTime::UNIX_EPOCH + step * hour, Instant::now());
            assert_eq!(hours(), u64::from(step));
        }
    }
}
