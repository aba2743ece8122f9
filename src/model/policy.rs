//! When items expire.
//!
//! An item that can expire is in one of two indexes, at a position that does not depend on the
//! container's default: by the start of its countdown if it inherits the default, by that plus `ttl`
//! if it has its own.
//!
//! A setting then only says how long after its position an item expires
//! ([`Index::delay`], the rule table), so changing it rewrites nothing.
//!
//! What expired under an earlier setting must stay expired. A change therefore keeps the period
//! that it ends, until the purge has passed everything that expired in it.

use std::time::Duration;

use super::{Timestamp, Ttl};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Index {
    /// Items with no `ttl`, by the start of their countdown.
    Inherited = 0,
    /// Items with a `ttl` other than -1, by that plus `ttl`.
    Own = 1,
}

impl Index {
    pub const BOTH: [Self; 2] = [Self::Inherited, Self::Own];

    /// The rule table: how long after its position an item expires under a default, if ever.
    fn delay(self, default: Option<Ttl>) -> Option<Duration> {
        match (default?, self) {
            (default, Self::Inherited) => default.duration(),
            (_, Self::Own) => Some(Duration::ZERO),
        }
    }
}

/// A position in an order by time. The number breaks ties.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub time: Timestamp,
    pub number: u64,
}

impl Position {
    /// The head of an empty index.
    pub const END: Self = Self { time: Timestamp::MAX, number: 0 };

    /// The first position that is later than `time`.
    pub fn after(time: Timestamp) -> Self {
        Self { time: time.next(), number: 0 }
    }

    /// The position that follows this one.
    pub fn next(self) -> Self {
        Self { number: self.number + 1, ..self }
    }
}

/// A stretch of time, both ends included, with one setting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Period {
    pub default: Option<Ttl>,
    pub start: Timestamp,
    pub end: Timestamp,
}

impl Period {
    fn horizon(&self, index: Index, now: Timestamp) -> Option<Timestamp> {
        let delay = index.delay(self.default).filter(|_| self.start <= now)?;
        Some(self.end.min(now) - delay)
    }
}

/// A container's default TTL, with as much of its history as still matters.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub past: Vec<Period>,
    pub present: Period,
}

impl Policy {
    /// A `default` of `None` means that TTL is off.
    pub fn new(default: Option<Ttl>, now: Timestamp) -> Self {
        Self { past: Vec::new(), present: Period { default, start: now, end: Timestamp::MAX } }
    }

    pub fn default_ttl(&self) -> Option<Ttl> {
        self.present.default
    }

    /// The policy after the default is changed at `now`.
    pub fn changed(&self, default: Option<Ttl>, now: Timestamp) -> Self {
        let mut changed = Self::new(default, now);
        changed.past.extend(self.past.iter().copied().chain([Period { end: now, ..self.present }]));
        changed
    }

    /// The deadline of an item at `time` in `index`. One that was already overdue when a setting
    /// began has that moment as its deadline.
    pub fn deadline(&self, index: Index, time: Timestamp) -> Option<Timestamp> {
        self.periods().find_map(|period| {
            let due = time + index.delay(period.default)?;
            (due <= period.end).then(|| due.max(period.start))
        })
    }

    /// The latest time in `index` whose items are expired at `now`. All before it are too.
    pub fn horizon(&self, index: Index, now: Timestamp) -> Option<Timestamp> {
        self.periods().filter_map(|period| period.horizon(index, now)).max()
    }

    /// Forgets the periods in which no stored item expired, given where each index begins.
    pub fn forget(&mut self, heads: [Position; 2]) {
        let mut unexplained = heads.map(|head| head.time);
        self.past.retain(|period| {
            let mut needed = false;
            for (index, from) in Index::BOTH.into_iter().zip(&mut unexplained) {
                if let Some(horizon) = period.horizon(index, period.end).filter(|time| time >= from) {
                    (*from, needed) = (horizon.next(), true);
                }
            }
            needed
        });
    }

    fn periods(&self) -> impl Iterator<Item = &Period> {
        self.past.iter().chain([&self.present])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(second: i64) -> Timestamp {
        Timestamp(second * 1000)
    }

    fn ttl(seconds: i32) -> Option<Ttl> {
        Some(Ttl::new(seconds).unwrap())
    }

    #[test]
    fn what_expired_keeps_its_deadline() {
        let policy = Policy::new(ttl(10), second(0)).changed(ttl(100), second(15)).changed(None, second(16));
        assert_eq!(policy.deadline(Index::Inherited, second(5)), Some(second(15)));
        assert_eq!(policy.deadline(Index::Inherited, second(5).next()), None);
        assert_eq!(policy.deadline(Index::Own, second(16)), Some(second(16)));
        assert_eq!(policy.horizon(Index::Inherited, second(999)), Some(second(5)));
    }

    #[test]
    fn an_overdue_item_expires_at_the_change() {
        let policy = Policy::new(None, second(0)).changed(ttl(10), second(50));
        assert_eq!(policy.deadline(Index::Inherited, second(1)), Some(second(50)));
        assert_eq!(policy.deadline(Index::Inherited, second(45)), Some(second(55)));
    }

    #[test]
    fn a_period_is_kept_until_the_purge_has_passed_it() {
        let mut policy = Policy::new(ttl(10), second(0)).changed(ttl(100), second(15)).changed(None, second(16));
        policy.forget([Position { time: second(5), number: 7 }, Position::END]);
        assert_eq!(policy.past.len(), 1);
        policy.forget([Position::after(second(5)), Position::END]);
        assert_eq!(policy.past.len(), 0);
    }
}
