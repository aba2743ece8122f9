//! Instants, to the millisecond.

use std::{
    ops::{Add, RangeInclusive, Sub},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::{Error, Reason, Result};

/// Milliseconds since the Unix epoch. Arithmetic saturates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Timestamp(pub i64);

impl Timestamp {
    pub const MAX: Self = Self(i64::MAX);

    pub fn epoch_seconds(self) -> i64 {
        self.0.div_euclid(1000)
    }

    /// How long after `earlier` this is; zero if it is not after it.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }

    /// One millisecond later.
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for Timestamp {
    type Output = Self;
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(millis(duration)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(millis(duration)))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(0) + time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
    }
}

/// Checks a request's duration `field` against its range. `None` stands for a negative one.
pub fn checked_duration(field: &str, duration: Option<Duration>, range: RangeInclusive<Duration>) -> Result<Duration> {
    duration.filter(|duration| range.contains(duration)).ok_or_else(|| {
        let (least, most) = (range.start().as_secs(), range.end().as_secs());
        Error::new(Reason::InvalidDuration, format!("{field} must be from {least} to {most} seconds"))
    })
}
