//! A circuit breaker for one subscription. An endpoint that is down fails at once, so without a pause a large backlog
//! would be leased and handed back as fast as the disk allows, and every event would use up its attempts.

use std::time::Duration;

use super::failure::Failure;

/// The pause begins after this many failures in a row, and doubles after each as many more.
const FAILURES_PER_STEP: u32 = 8;
const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Breaker {
    failure_count: u32,
    /// By the monotonic clock.
    resume_time: Duration,
}

impl Breaker {
    /// Takes note of a post's outcome. Any that shows the endpoint to be up ends the pause, so that events which it
    /// refuses do not hold up the others.
    pub fn observe(&mut self, failure: Option<Failure>, now: Duration) {
        if !failure.is_some_and(|failure| failure.is_outage) {
            return *self = Self::default();
        }
        self.failure_count = self.failure_count.saturating_add(1);
        if let Some(doublings) = (self.failure_count / FAILURES_PER_STEP).checked_sub(1) {
            self.resume_time = now + LONGEST.min(SHORTEST * (1 << doublings.min(16)));
        }
    }

    /// How long nothing more is to be leased, if at all.
    pub fn pause(&self, now: Duration) -> Option<Duration> {
        self.resume_time.checked_sub(now).filter(|left| !left.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::push::failure::Cause;

    #[test]
    fn the_pause_doubles_up_to_a_limit_and_ends_when_the_endpoint_answers() {
        let (mut breaker, now) = (Breaker::default(), Duration::from_secs(5));
        let mut pause_after = |count, failure| {
            (0..count).for_each(|_| breaker.observe(failure, now));
            breaker.pause(now).map(|pause| pause.as_millis())
        };
        let down = Some(Cause::Unreachable.into());
        assert_eq!([7, 1, 8, 1000].map(|count| pause_after(count, down)), [None, Some(100), Some(200), Some(2000)]);
        assert_eq!(pause_after(1, Some(Failure { is_outage: false, ..Cause::Refused.into() })), None);
        assert_eq!(pause_after(8, down), Some(100));
        assert_eq!(pause_after(1, None), None);
    }
}
