//! How long lightly loaded shards wait for their leader, before they start a transaction beside it.
//!
//! A leader that is stuck behind a lock must not hold up the others for long. But a limit that an ordinary
//! transaction can outlast is worse: the waiting writes are then split among more transactions, which slows the
//! database, so that still more outlast it. So the limit follows the time that transactions have been taking.

use std::time::{Duration, Instant};

use crate::model::ShardName;

/// The limit, in usual transactions. A leader may have to queue behind those of several other nodes.
const TRANSACTIONS: u32 = 4;
const SHORTEST: Duration = Duration::from_millis(4);
const LONGEST: Duration = Duration::from_millis(100);
/// The usual time moves by one part in this many toward each new one.
const SMOOTHING: u32 = 8;

#[derive(Default)]
pub struct Linger {
    /// The latest leader that is still with the actor, and until when others wait for it.
    leader: Option<(ShardName, Instant)>,
    /// A moving average of the time from a leader's lock to the end of its commit.
    usual: Duration,
}

impl Linger {
    /// Until when shards wait, if they do.
    pub fn end(&self) -> Option<Instant> {
        self.leader.as_ref().map(|(_, end)| *end).filter(|end| Instant::now() < *end)
    }

    /// Called when a shard begins to lead, and again when it has its lock.
    pub fn start(&mut self, leader: &ShardName) {
        self.leader = Some((leader.clone(), Instant::now() + self.limit()));
    }

    /// Ends the wait if it was for this shard.
    pub fn stop(&mut self, name: &ShardName) {
        self.leader.take_if(|(leader, _)| leader == name);
    }

    /// Takes note of how long a leader held its lock.
    pub fn observe(&mut self, held: Duration) {
        self.usual = (self.usual * (SMOOTHING - 1) + held.min(LONGEST)) / SMOOTHING;
    }

    fn limit(&self) -> Duration {
        (self.usual * TRANSACTIONS).clamp(SHORTEST, LONGEST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_outlasts_slow_transactions_and_falls_again() {
        let mut linger = Linger::default();
        let mut limit_after = |count, millis| {
            (0..count).for_each(|_| linger.observe(Duration::from_millis(millis)));
            linger.limit()
        };
        assert!(limit_after(8, 20) > Duration::from_millis(40));
        assert_eq!(limit_after(50, 0), SHORTEST);
        assert!(limit_after(1, 60_000) < LONGEST);
        assert_eq!(limit_after(50, 60_000), LONGEST);
    }
}
