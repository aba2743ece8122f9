//! Sheds the lead of a store whose time ran ahead of the wall clock.
//!
//! Every time that a rule counts from moves back by the same amount, so each item, event and lease
//! keeps the life that it had left. A time that is only shown moves only if it is in the future, so
//! what was written before the clock went wrong keeps its true date. An absolute deadline is part of
//! its item's JSON, and stays.

use std::{sync::Arc, time::Duration};

use crate::{
    model::{Feed, Header, Position, Shard, Timestamp},
    storage::backup::Frame,
};

#[derive(Clone, Copy)]
pub struct Shift {
    pub lead: Duration,
    pub now: Timestamp,
}

impl Shift {
    pub fn frame(self, frame: &mut Frame) {
        match frame {
            Frame::Shard(shard) => self.shard(shard),
            Frame::Feed(entries) => {
                for (entry, _) in entries {
                    self.header(&mut entry.item);
                    self.times(entry.deadline.iter_mut().chain([&mut entry.time]));
                }
            }
            Frame::Items(items) => items.iter_mut().for_each(|(header, _)| self.header(header)),
            Frame::Events(events) => {
                for (event, _) in events {
                    self.header(&mut event.item);
                    self.times([&mut event.deadline, &mut event.record_time]);
                }
            }
            Frame::Leases { leases, .. } => self.times(leases.iter_mut().map(|lease| &mut lease.return_time)),
            Frame::Start { .. } | Frame::End => {}
        }
    }

    fn shard(self, shard: &mut Shard) {
        let settings = Arc::make_mut(&mut shard.settings);
        self.shown(&mut settings.create_time);
        let periods = settings.policy.past.iter_mut().chain([&mut settings.policy.present]);
        self.times(periods.flat_map(|period| [&mut period.start, &mut period.end]));

        let state = &mut shard.state;
        self.times([&mut state.floor, &mut state.commit_time, &mut state.budget.time]);
        self.times([&mut state.log.last_time, &mut state.log.trimmed_time, &mut state.log.retained_since]);
        self.times(state.items.heads.iter_mut().chain(&mut state.items.backdated).map(|Position { time, .. }| time));
        self.times((state.feed != Feed::OFF).then_some(&mut state.feed.since_time));
        self.times(state.feed.log.iter_mut().flat_map(|log| [&mut log.trimmed_time, &mut log.retained_since]));
        // The probation was of the old clock. Postdated items stay late, which is safe.
        state.postdating = None;

        for subscription in shard.subscriptions_mut() {
            self.shown(&mut subscription.create_time);
            self.times([
                &mut subscription.lease_head.time,
                &mut subscription.backlog_since,
                &mut subscription.start_time,
            ]);
            self.times(
                subscription.dead_letter_pass.iter_mut().flat_map(|pass| [&mut pass.from.time, &mut pass.until]),
            );
        }
    }

    fn header(self, header: &mut Header) {
        self.times([&mut header.countdown_start]);
        self.shown(&mut header.update_time);
    }

    /// The greatest time stands for "never", and stays.
    fn times<'a>(self, times: impl IntoIterator<Item = &'a mut Timestamp>) {
        times.into_iter().filter(|time| **time != Timestamp::MAX).for_each(|time| *time = *time - self.lead);
    }

    fn shown(self, time: &mut Timestamp) {
        self.times([time].into_iter().filter(|time| **time > self.now));
    }
}
