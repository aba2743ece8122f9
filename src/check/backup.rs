//! Reads a backup for the audit, going on past damaged frames.

use std::io::Read;

use super::{
    audit::{Audit, Lost, Tally},
    finding::Summary,
};
use crate::{
    model::{Reason, Result, Timestamp},
    storage::backup::{Decoder, Frame},
};

pub fn check(mut frames: Decoder<impl Read>, mut audit: Audit) -> Result<Summary> {
    let (mut current, mut time, mut skipped_count) = (None::<Tally>, Timestamp(0), 0);
    loop {
        let frame = match frames.next() {
            Ok(Some(frame)) => frame,
            Ok(None) => break,
            Err(error) if !error.is(Reason::InvalidBackup) => return Err(error),
            Err(error) if !frames.can_go_on() => {
                audit.found(None, None, format!("{error}; nothing after that can be read"));
                break;
            }
            Err(error) => {
                if skipped_count == 0 {
                    audit.found(None, None, error.to_string());
                }
                skipped_count += 1;
                continue;
            }
        };
        // A lost frame may have begun another container, whose records must not land in this one.
        let may_be_another = match std::mem::take(&mut skipped_count) {
            0 => false,
            1 => current.as_ref().is_some_and(Tally::is_complete),
            _ => true,
        };
        if let Some(tally) = current.take_if(|_| may_be_another || matches!(frame, Frame::Shard(_))) {
            audit.end(tally)?;
        }
        let mut tally = match (&frame, current.take()) {
            (Frame::Start { time: start }, None) => {
                time = *start;
                continue;
            }
            (_, Some(tally)) => tally,
            (Frame::Shard(shard), None) => {
                let mut shard = (**shard).clone();
                shard.state.floor = shard.state.floor.max(time);
                audit.begin(shard, Lost::default())
            }
            (_, None) => audit.begin(audit.stand_in(rand::random()), Lost { settings: true, state: true }),
        };
        match frame {
            Frame::Feed(entries) => {
                entries.iter().for_each(|(entry, body)| audit.change(&mut tally, entry, Some(body)));
            }
            Frame::Items(items) => {
                items.into_iter().try_for_each(|(header, body)| audit.item(&mut tally, header, Some(body)))?;
            }
            Frame::Events(events) => {
                events.into_iter().try_for_each(|(event, body)| audit.event(&mut tally, event, Some(body)))?;
            }
            Frame::Leases { subscription, leases } => {
                leases.into_iter().try_for_each(|lease| audit.lease(&mut tally, subscription, lease))?;
            }
            Frame::Start { .. } | Frame::Shard(_) | Frame::End => {}
        }
        current = Some(tally);
    }
    current.map_or(Ok(()), |tally| audit.end(tally))?;
    audit.finish()
}
