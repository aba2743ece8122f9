//! Request units: what work costs, and what a container may spend.
//!
//! A provisioned container has two token buckets. Its rate fills the one for requests, and only
//! what overflows from there reaches the one for the purge, so the purge never throttles anyone.
//! Each holds one second's worth, and pays for work while it is above zero, whatever the price.

use std::{
    iter::Sum,
    ops::{Add, AddAssign},
    time::Duration,
};

use super::{Error, Reason, Result, Timestamp};

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct RequestUnits(pub f64);

/// Cosmos DB's published costs for items of 1, 2, 4, ... 2,048 KiB.
const READ_COSTS: [f64; 12] = [1.0, 1.04, 1.14, 1.33, 1.67, 2.19, 4.76, 9.95, 20.28, 40.95, 145.9, 291.8];
const WRITE_COSTS: [f64; 12] = [4.95, 6.29, 6.67, 7.04, 9.52, 11.23, 22.67, 48.19, 98.29, 184.57, 625.0, 1250.0];

/// Threads and nodes disagree a little about the time, and must not earn that difference twice.
const LONGEST_LEAD: Duration = Duration::from_secs(1);
/// The most that other throttled requests add to a delay. The bucket holds this much, so waiting loses no budget.
const LONGEST_QUEUE: Duration = Duration::from_secs(1);
/// The most that one of them adds, since the debt of one large item says nothing of what the others cost.
const LONGEST_TURN: Duration = Duration::from_millis(100);

impl RequestUnits {
    /// The least that a call costs, also one that finds nothing.
    pub const LOOKUP: Self = Self(1.0);

    pub fn read(bytes: u32) -> Self {
        Self::interpolate(&READ_COSTS, bytes)
    }

    pub fn write(bytes: u32) -> Self {
        Self::interpolate(&WRITE_COSTS, bytes)
    }

    /// Rounded to hundredths, as replies show it.
    pub fn rounded(self) -> f64 {
        (self.0 * 100.0).round() / 100.0
    }

    fn interpolate(costs: &[f64; 12], bytes: u32) -> Self {
        let bytes = bytes.max(1024);
        let row = ((bytes / 1024).ilog2() as usize).min(costs.len() - 2);
        let fraction = f64::from(bytes) / f64::from(1024 << row) - 1.0;
        Self(Self(costs[row] + fraction * (costs[row + 1] - costs[row])).rounded())
    }
}

impl Add for RequestUnits {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl AddAssign for RequestUnits {
    fn add_assign(&mut self, other: Self) {
        self.0 += other.0;
    }
}

impl Sum for RequestUnits {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self(0.0), Add::add)
    }
}

/// Request units a second; zero for a serverless container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Throughput(i32);

impl Throughput {
    pub fn new(per_second: i32) -> Result<Self> {
        match per_second {
            0 | 400.. => Ok(Self(per_second)),
            _ => Err(Error::new(
                Reason::InvalidThroughput,
                format!("request_units_per_second must be 0 (serverless) or at least 400, not {per_second}"),
            )),
        }
    }

    /// Refuses a budget that leaves a shard less than the least.
    pub fn check_division(self, shard_count: u8) -> Result<()> {
        Self::new(self.0 / i32::from(shard_count)).map(drop).map_err(|_| {
            let least = 400 * i32::from(shard_count);
            let message = format!("request_units_per_second must be 0, or at least 400 a shard, which is {least}");
            Error::new(Reason::InvalidThroughput, message)
        })
    }

    /// One shard's part. The first few take the remainder.
    pub(super) fn share(self, shard: u8, shard_count: u8) -> Self {
        let count = i32::from(shard_count);
        Self(self.0 / count + i32::from(i32::from(shard) < self.0 % count))
    }

    pub fn per_second(self) -> i32 {
        self.0
    }

    pub fn is_serverless(self) -> bool {
        self.0 == 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    pub throughput: Throughput,
    pub for_requests: f64,
    pub for_purge: f64,
    /// When the buckets were last filled.
    pub time: Timestamp,
    pub spent_by_users: RequestUnits,
    pub spent_by_purge: RequestUnits,
}

/// Gives each throttled request a time of its own to try again. If all came back as soon as the debt was paid, one would get
/// through, and the others would soon have used up their retries.
#[derive(Default)]
pub struct RetryQueue {
    /// The next time that is free.
    end: Option<Timestamp>,
}

impl RetryQueue {
    /// The delay for a request whose bucket will be above zero after `wait`.
    pub fn join(&mut self, wait: Duration, now: Timestamp) -> Duration {
        let delay = self.end.map_or(wait, |end| end.since(now).clamp(wait, wait + LONGEST_QUEUE));
        // The debt is what the last request cost, of which half has been earned on average.
        self.end = Some(now + delay + LONGEST_TURN.min(2 * wait));
        delay
    }
}

impl Budget {
    pub fn new(throughput: Throughput, now: Timestamp) -> Self {
        Self {
            throughput,
            for_requests: throughput.0.into(),
            for_purge: 0.0,
            time: now,
            spent_by_users: RequestUnits(0.0),
            spent_by_purge: RequestUnits(0.0),
        }
    }

    /// A new rate starts as a new container does, and keeps the totals.
    pub fn set_throughput(&mut self, throughput: Throughput) {
        if throughput != self.throughput {
            (self.throughput, self.for_requests, self.for_purge) = (throughput, throughput.0.into(), 0.0);
        }
    }

    pub fn refill(&mut self, now: Timestamp) {
        if let Some(rate) = self.rate() {
            let filled = self.for_requests + rate * now.since(self.time).as_secs_f64();
            self.for_requests = filled.min(rate);
            self.for_purge = (self.for_purge + filled - self.for_requests).min(rate);
        }
        self.time = self.time.max(now);
    }

    /// Takes a budget that was last filled well after `now` to have been filled just after it. Reads
    /// move its time past the last commit's, from which a restart with the clock set back goes on.
    pub fn rewind(&mut self, now: Timestamp) {
        self.time = self.time.min(now + LONGEST_LEAD);
    }

    pub fn is_spent(&self) -> bool {
        self.rate().is_some() && self.for_requests <= 0.0
    }

    /// How long until the bucket for requests holds more than `units`.
    pub fn wait_for(&self, units: RequestUnits) -> Duration {
        let rate = self.rate().filter(|_| self.for_requests <= units.0);
        rate.map_or(Duration::ZERO, |rate| time_to_earn(units.0 - self.for_requests, rate))
    }

    /// Throttles a request while its bucket is empty.
    pub fn admit(&self) -> Result<()> {
        if self.is_spent() { Err(self.refusal(self.wait_for(RequestUnits(0.0)))) } else { Ok(()) }
    }

    pub fn refusal(&self, delay: Duration) -> Error {
        let rate = self.throughput.0;
        let message = format!(
            "the container's {rate} request units a second are spent; retry in {} ms, or raise \
             request_units_per_second",
            delay.as_millis()
        );
        Error::exhausted(Reason::Throttled, message, delay)
    }

    pub fn charge_user(&mut self, cost: RequestUnits) {
        self.spent_by_users += cost;
        if self.rate().is_some() {
            self.for_requests -= cost.0;
        }
    }

    /// The most items that the purge could pay for.
    pub fn purge_allowance(&self) -> usize {
        match self.rate() {
            Some(_) => (self.for_purge / WRITE_COSTS[0]).ceil() as usize,
            None => usize::MAX,
        }
    }

    /// A write that lands on an expired item purges it even with the bucket empty. That adds no
    /// further debt, or a busy container's purge would go on waiting long after the load stopped.
    pub fn charge_purge(&mut self, cost: RequestUnits) {
        self.spent_by_purge += cost;
        if self.for_purge > 0.0 {
            self.for_purge -= cost.0;
        }
    }

    /// The earliest that the purge can pay for an item, if it cannot now.
    pub fn purge_wait(&self) -> Option<Timestamp> {
        let rate = self.rate().filter(|_| self.for_purge <= 0.0)?;
        Some(self.time + time_to_earn(rate - self.for_requests - self.for_purge, rate))
    }

    /// How much one node's reads may spend before the shared budget is charged for them.
    pub fn slice(&self) -> Option<RequestUnits> {
        self.rate().map(|rate| RequestUnits(rate / 10.0))
    }

    fn rate(&self) -> Option<f64> {
        (self.throughput.0 > 0).then(|| self.throughput.0.into())
    }
}

/// The first whole millisecond at which more than `units` have been earned.
fn time_to_earn(units: f64, rate: f64) -> Duration {
    Duration::from_millis((units / rate * 1000.0 + 1e-6) as u64 + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn costs_follow_the_table_and_the_lines_between() {
        for (bytes, read, write) in
            [(1, 1.0, 4.95), (1024, 1.0, 4.95), (3072, 1.09, 6.48), (65536, 4.76, 22.67), (2 << 20, 291.8, 1250.0)]
        {
            assert_eq!((RequestUnits::read(bytes).0, RequestUnits::write(bytes).0), (read, write));
        }
    }

    #[test]
    fn writers_that_wait_as_they_are_told_take_turns_and_use_the_whole_budget() {
        for writer_count in [1, 4, 64] {
            let (mut budget, mut queue) = (Budget::new(Throughput(400), Timestamp(0)), RetryQueue::default());
            // For each: when it next tries, and how often its present write has been refused.
            let (mut writers, mut write_count) = (vec![(Timestamp(0), 0); writer_count], 0);
            while let Some((time, refusals)) = writers.iter_mut().min().filter(|(time, _)| time.0 < 20_000) {
                budget.refill(*time);
                match budget.admit() {
                    Ok(()) => {
                        budget.charge_user(RequestUnits(5.0));
                        (*time, *refusals, write_count) = (Timestamp(time.0 + 1), 0, write_count + 1);
                    }
                    Err(refusal) => {
                        (*time, *refusals) = (*time + queue.join(refusal.retry_delay().unwrap(), *time), *refusals + 1)
                    }
                }
                assert!(*refusals <= 5, "one of {writer_count} writers");
            }
            assert!((1660..=1681).contains(&write_count), "{write_count} by {writer_count} writers");
        }
    }

    #[test]
    fn the_purge_gets_only_the_overflow() {
        let mut budget = Budget::new(Throughput(400), Timestamp(0));
        budget.charge_user(RequestUnits(600.0));
        assert_eq!(budget.admit().unwrap_err().retry_delay(), Some(Duration::from_millis(501)));
        assert_eq!(budget.purge_wait(), Some(Timestamp(1501)));

        budget.refill(Timestamp(1500));
        assert!(!budget.is_spent());
        assert_eq!(budget.purge_allowance(), 0);

        budget.refill(Timestamp(1501));
        assert_eq!(budget.purge_allowance(), 1);
        budget.refill(Timestamp(999_999));
        assert_eq!(budget.purge_allowance(), 81);
    }
}
