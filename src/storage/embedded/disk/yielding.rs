//! Has background work yield its core, so that a commit does not wait for a whole time slice, of some milliseconds.
//!
//! When every core is busy, a yield can cost the rest of that slice. Work that yielded every time would then get a
//! sliver of a core, and fall behind until commits stalled. So the time that it gives away is limited.

use std::{thread, time::Instant};

/// About a quarter of a millisecond's worth.
const ENTRIES_PER_YIELD: usize = 2048;
/// At most one part in this many of the work's time is spent in yields.
const YIELDED_PART: u32 = 4;

#[derive(Default)]
pub struct Yielder {
    entry_count: usize,
    /// It does not yield before this.
    next: Option<Instant>,
}

impl Yielder {
    #[inline]
    pub fn count_entry(&mut self) {
        self.entry_count += 1;
        if self.entry_count.is_multiple_of(ENTRIES_PER_YIELD) {
            self.yield_if_due(Instant::now, thread::yield_now);
        }
    }

    fn yield_if_due(&mut self, now: impl Fn() -> Instant, yield_now: impl FnOnce()) {
        let start = now();
        if self.next.is_none_or(|next| next <= start) {
            yield_now();
            self.next = Some(start + (now() - start) * YIELDED_PART);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, time::Duration};

    use super::*;

    /// How many yields there are in a second of work, if each takes this long.
    fn yield_count(length: Duration) -> u32 {
        let (mut yielder, clock, mut count) = (Yielder::default(), Cell::new(Instant::now()), 0);
        for _ in 0..4000 {
            clock.set(clock.get() + Duration::from_micros(250));
            let wait = || {
                clock.set(clock.get() + length);
                count += 1;
            };
            yielder.yield_if_due(|| clock.get(), wait);
        }
        count
    }

    #[test]
    fn short_yields_are_all_made() {
        assert_eq!(yield_count(Duration::from_micros(50)), 4000);
    }

    #[test]
    fn long_yields_take_a_quarter_of_the_time() {
        // That is a third of a second, beside the second of work.
        assert_eq!(yield_count(Duration::from_millis(10)), 34);
    }
}
