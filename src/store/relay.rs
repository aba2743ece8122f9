//! Finds other nodes' commits for the subscribers that wait on this one.
//!
//! A few shards are polled by name. Of more, storage is asked which have changed lately, so that idle ones
//! cost nothing. That misses a deletion and a very slow commit, so all are also read by name, a slice at a time.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::local::{Local, Locals};
use crate::{model::Result, storage::Storage};

/// The pause between polls, and the pause while many shards are watched and none in the store has changed for a second.
const INTERVAL: Duration = Duration::from_millis(15);
const QUIET_INTERVAL: Duration = Duration::from_millis(40);
const FEW_SHARDS: usize = 16;
/// A commit that takes longer than this is left to the slices.
const SLOWEST_COMMIT: Duration = Duration::from_secs(1);
const SLICE_SHARDS: usize = 128;
const POLLS_PER_SLICE: u64 = 16;

#[derive(Default)]
pub struct Relay {
    poll_count: u64,
    /// When the last poll began, if it succeeded.
    last_start: Option<Instant>,
    next_slice: usize,
    is_quiet: bool,
}

impl Relay {
    pub fn interval(&self) -> Duration {
        if self.is_quiet { QUIET_INTERVAL } else { INTERVAL }
    }

    pub fn poll(&mut self, storage: &dyn Storage, locals: &Locals) -> Result<()> {
        let (start, last_start, mut watched) = (Instant::now(), self.last_start.take(), locals.watched());
        watched.retain(|local| storage.can_reach(&local.name));
        self.poll_count += 1;
        let recent = match last_start.filter(|_| watched.len() > FEW_SHARDS) {
            Some(last) => storage.recent_signals(last.elapsed() + SLOWEST_COMMIT, watched.len())?,
            None => None,
        };
        self.is_quiet = recent.as_ref().is_some_and(Vec::is_empty);
        let mut slice = 0..0;
        if self.poll_count.is_multiple_of(POLLS_PER_SLICE) {
            let first = if self.next_slice < watched.len() { self.next_slice } else { 0 };
            (slice, self.next_slice) = (first..first + SLICE_SHARDS, first + SLICE_SHARDS);
        }
        let mut by_name: Vec<Arc<Local>> = Vec::new();
        for (index, local) in watched.into_iter().enumerate() {
            // It may have changed at any time while no one was watching.
            let is_new = local.last_poll.swap(self.poll_count, Relaxed) + 1 != self.poll_count;
            if recent.is_none() || is_new || slice.contains(&index) {
                by_name.push(local);
            }
        }

        for (name, signal) in recent.into_iter().flatten() {
            locals.find(&name).inspect(|local| local.signal(Some(signal)));
        }
        if !by_name.is_empty() {
            let names: Vec<_> = by_name.iter().map(|local| local.name.clone()).collect();
            for (local, signal) in by_name.iter().zip(storage.signals(&names)?) {
                local.signal(signal);
                if signal.is_none() {
                    locals.remove(&local.name);
                }
            }
        }
        self.last_start = Some(start);
        Ok(())
    }
}
