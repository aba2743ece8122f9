//! The handle's methods for what a subscription holds: looking at it, and redriving its dead letters.

use super::store::{Store, wrong_answer};
use crate::{
    model::{Error, Event, Expiration, Lease, Name, Reason, Result, Sequence, limits},
    store::{
        command::{Answer, DeadLetterChoice, Request},
        filter::{EventFilter, FILTER_SLICE},
        ticket::Ticket,
        view::{Scope, ShardView, View},
    },
};

pub struct Peeked {
    pub expiration: Expiration,
    /// `None` if it has never left the log.
    pub lease: Option<Lease>,
}

/// A shard, and the sequence in it after which a page begins.
pub type PeekPosition = (u8, Sequence);

impl Store {
    /// A page of a backlog or of its dead letters, shard by shard, and where the next begins.
    pub async fn peek(
        &self,
        name: &Name,
        subscription: Name,
        dead_letters: bool,
        after: PeekPosition,
        size: usize,
    ) -> Result<(Vec<Peeked>, Option<PeekPosition>)> {
        let ticket = self.ticket.clone();
        self.read_view(name, Scope::All, move |view| {
            let mut page = Page { view: &view, ticket: &ticket, peeked: Vec::new(), room: size, bytes: 0 };
            for (number, part) in (0..).zip(&view.parts).skip(after.0.into()) {
                let after = if number == after.0 { after.1 } else { 0 };
                if let Some(reached) = page.fill(part, &subscription, dead_letters, after)? {
                    return Ok((page.peeked, Some((number, reached))));
                }
            }
            Ok((page.peeked, None))
        })
        .await
    }

    /// Redrives or drops the dead letters that are `chosen` in one shard, or else all. Returns their number.
    pub async fn redrive(
        &self,
        name: &Name,
        subscription: Name,
        chosen: Option<(Option<u8>, Vec<Sequence>)>,
        drop: bool,
    ) -> Result<u64> {
        let shard_count = self.settings(name).await?.schema.shard_count;
        let mut work: Vec<(u8, DeadLetterChoice)> = match chosen {
            None => (0..shard_count).map(|number| (number, DeadLetterChoice::From(0))).collect(),
            Some((None, _)) if shard_count > 1 => {
                return Err(Error::new(
                    Reason::InvalidRequest,
                    "sequences need their shard, since each shard has its own",
                ));
            }
            Some((number, sequences)) if number < Some(shard_count) => {
                vec![(number.unwrap_or(0), DeadLetterChoice::These(sequences))]
            }
            Some(_) => return Err(Error::new(Reason::InvalidRequest, format!("shard must be below {shard_count}"))),
        };
        let mut total = 0;
        while let Some((number, choice)) = work.pop() {
            let request = Request::Redrive { subscription: subscription.clone(), choice, drop };
            let Answer::Redriven { count, resume_at } = self.ask(name.shard(number), request).await? else {
                return Err(wrong_answer());
            };
            total += count;
            work.extend(resume_at.map(|sequence| (number, DeadLetterChoice::From(sequence))));
        }
        Ok(total)
    }
}

struct Page<'a> {
    view: &'a View,
    ticket: &'a Ticket,
    peeked: Vec<Peeked>,
    room: usize,
    bytes: usize,
}

impl Page<'_> {
    /// Adds what one shard has after a sequence. If the page ends in this shard, returns the sequence after which.
    fn fill(&mut self, part: &ShardView, name: &Name, dead_letters: bool, after: Sequence) -> Result<Option<Sequence>> {
        let (snapshot, shard) = (&self.view.snapshot, &part.shard);
        let subscription = &shard.subscriptions[shard.find_subscription(name)?];
        let (id, count, first) = subscription.lease_sets()[usize::from(dead_letters)];
        // One more than fits, to tell whether the page is the last.
        let limit = self.room + 1;
        let leases = if count == 0 {
            Vec::new()
        } else {
            snapshot.leases(shard, id, first.max(after.saturating_add(1)), limit)?
        };
        let mut events = snapshot.events_at(shard, &leases.iter().map(|lease| lease.sequence).collect::<Vec<_>>())?;
        let mut reached = None;
        if !dead_letters && events.len() < limit {
            let filter = EventFilter::of(subscription);
            let limit = if filter.passes_all() { limit - events.len() } else { FILTER_SLICE };
            let (fresh, scanned) = filter.scan(self.view, part, subscription.delivered.max(after), limit)?;
            events.extend(fresh);
            reached = (scanned < shard.state.log.last).then_some(scanned);
        }

        for (index, event) in events.iter().enumerate() {
            self.bytes += event.reply_bytes() + limits::REASON_BYTES;
            if self.peeked.is_empty() && index == 0 {
                self.ticket.reserve_reply(self.bytes)?;
            } else if index == self.room
                || self.bytes > limits::REPLY_BYTES
                || self.ticket.reserve_reply(self.bytes).is_err()
            {
                reached = Some(event.sequence - 1);
                break;
            }
        }
        events.retain(|event| reached.is_none_or(|reached| event.sequence <= reached));
        self.room -= events.len();
        let (bodies, mut leases) = (snapshot.event_bodies(shard, &events)?, leases.into_iter().peekable());
        let peek = |(event, body): (Event, _)| Peeked {
            lease: leases.next_if(|lease| lease.sequence == event.sequence),
            expiration: shard.settings.expiration(event, body),
        };
        self.peeked.extend(events.into_iter().zip(bodies).map(peek));
        Ok(reached)
    }
}
