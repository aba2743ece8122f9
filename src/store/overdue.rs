//! The shards whose timers have fired, and that no caller waits for.
//!
//! Thousands may fall due together, and each may need many turns. In one queue with the rest, they would make a shard
//! with a single expiry or write wait for all of them. So they join the mailbox's queue only a step's worth at a time.
//! Half of that goes round them in order, so that none starves. The other half goes to those that fell behind last,
//! so a shard that keeps up goes ahead of a crowd that fell due before it.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{ShardName, Timestamp};

/// A shard's place among them. Later arrivals have greater ones.
pub type Place = u64;

#[derive(Default)]
pub struct Overdue {
    by_arrival: BTreeMap<Place, Waiting>,
    by_time: BTreeSet<(Timestamp, Place)>,
    arrival_count: Place,
    /// How many more slots have gone to the first arrivals than to the last to fall behind.
    lead: isize,
}

pub struct Waiting {
    pub name: ShardName,
    /// Since when it has had work that is due.
    pub since: Timestamp,
    /// How much of a step it takes.
    pub slots: usize,
}

impl Overdue {
    pub fn len(&self) -> usize {
        self.by_arrival.len()
    }

    pub fn push(&mut self, waiting: Waiting) -> Place {
        self.arrival_count += 1;
        self.by_time.insert((waiting.since, self.arrival_count));
        self.by_arrival.insert(self.arrival_count, waiting);
        self.arrival_count
    }

    pub fn remove(&mut self, place: Place) -> Option<Waiting> {
        self.by_arrival.remove(&place).inspect(|waiting| _ = self.by_time.remove(&(waiting.since, place)))
    }

    pub fn pop(&mut self) -> Option<Waiting> {
        let is_newest = self.lead > 0;
        let place = if is_newest { self.by_time.last()?.1 } else { *self.by_arrival.first_key_value()?.0 };
        let waiting = self.remove(place)?;
        self.lead += if is_newest { -1 } else { 1 } * waiting.slots.cast_signed();
        Some(waiting)
    }
}
