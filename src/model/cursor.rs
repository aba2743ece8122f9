//! The names that subscribers are given: cursors and ack ids.

use std::{fmt, str::FromStr};

use smallvec::{SmallVec, smallvec};

use super::{Epochs, Error, Reason, Result, Sequence, ShardName, Timestamp, epoch::write_epoch, limits};

/// Where a watch or a subscription begins.
#[derive(Clone, Debug, PartialEq)]
pub enum Start {
    Now,
    Oldest,
    After(Cursor),
    /// At the first expiration that was recorded then or later.
    At(Timestamp),
}

/// A position in the logs of all of a container's shards.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Cursor {
    /// The sum of the ids of the epochs in which the sequence numbers were drawn.
    epochs: u64,
    /// For each shard, the last expiration before the position.
    sequences: SmallVec<[Sequence; 1]>,
    /// A pull reads one shard. Its cursors have only that shard's sequence, and place the others by a time.
    only: Option<(u8, Timestamp)>,
}

impl Clone for Cursor {
    /// The derived one would copy a number at a time.
    fn clone(&self) -> Self {
        Self { sequences: SmallVec::from_slice(&self.sequences), ..*self }
    }
}

impl Cursor {
    /// From each shard's epochs and sequence, in order.
    pub fn new<'a>(positions: impl IntoIterator<Item = (&'a Epochs, Sequence)>) -> Self {
        let mut cursor = Self { epochs: 0, sequences: SmallVec::new(), only: None };
        for (epochs, sequence) in positions {
            cursor.epochs = cursor.epochs.wrapping_add(epochs.of_sequence(sequence));
            cursor.sequences.push(sequence);
        }
        cursor
    }

    /// The position after one expiration, for a reader that knows no other shard. If there are others,
    /// `only` has its shard and its record time.
    pub fn after(epochs: &Epochs, sequence: Sequence, only: Option<(u8, Timestamp)>) -> Self {
        Self { epochs: epochs.of_sequence(sequence), sequences: smallvec![sequence], only }
    }

    /// Moves the position in one shard.
    pub fn advance(&mut self, shard: u8, epochs: &Epochs, sequence: Sequence) {
        let before = std::mem::replace(&mut self.sequences[usize::from(shard)], sequence);
        let [before, after] = [before, sequence].map(|sequence| epochs.of_sequence(sequence));
        self.epochs = self.epochs.wrapping_sub(before).wrapping_add(after);
    }

    /// The position in a shard: after a sequence number, or else at a time.
    pub fn position(&self, shard: u8) -> Result<Sequence, Timestamp> {
        match self.only {
            Some((only, time)) if only != shard => Err(time),
            Some(_) => Ok(self.sequences[0]),
            None => Ok(self.sequences[usize::from(shard)]),
        }
    }

    /// The position in a shard, for a watch's own cursor, which has a number for every shard.
    pub fn number_in(&self, shard: &ShardName) -> Sequence {
        self.position(shard.number).unwrap_or(0)
    }

    /// Refuses a cursor that these logs did not give out. Each is a shard's epochs and last sequence.
    pub fn check(&self, logs: &[(&Epochs, Sequence)]) -> Result<()> {
        let logs = self.only.map_or(Some(logs), |(shard, _)| logs.get(shard.into()..=shard.into())).unwrap_or_default();
        let positions = || logs.iter().zip(&self.sequences);
        let same = Self::new(positions().map(|((epochs, _), sequence)| (*epochs, *sequence)));
        if logs.len() == self.sequences.len()
            && same.epochs == self.epochs
            && positions().all(|((_, last), sequence)| sequence <= last)
        {
            return Ok(());
        }
        let message = "the cursor is not from this log: it is from another store or container, from before \
            the container was recreated, or from after the backup that was restored; watch with from_oldest";
        Err(Error::new(Reason::ForeignCursor, message))
    }

    /// How many shards it has a sequence number for.
    pub fn shard_count(&self) -> u8 {
        self.sequences.len() as u8
    }

    /// At least as many bytes as the text of any cursor of a container takes.
    pub fn text_bytes(shard_count: u8) -> usize {
        40 + 20 * usize::from(shard_count)
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&String::from(self))
    }
}

impl From<&Cursor> for String {
    fn from(Cursor { epochs, sequences, only }: &Cursor) -> Self {
        let (mut text, mut digits) = (Self::with_capacity(Cursor::text_bytes(1)), itoa::Buffer::new());
        write_epoch(*epochs, &mut text);
        sequences.iter().for_each(|sequence| text.extend(["-", digits.format(*sequence)]));
        for number in only.iter().flat_map(|(shard, time)| [i64::from(*shard), time.0]) {
            text.extend([".", digits.format(number)]);
        }
        text
    }
}

impl FromStr for Cursor {
    type Err = Error;
    fn from_str(text: &str) -> Result<Self> {
        let read = || {
            let (positions, only) = match text.split_once('.') {
                None => (text, None),
                Some((positions, only)) => {
                    let (shard, time) = only.split_once('.')?;
                    (positions, Some((shard.parse().ok()?, Timestamp(time.parse().ok()?))))
                }
            };
            let (epochs, sequences) = parse(positions)?;
            Some(Self { epochs, sequences: sequences.into(), only })
        };
        read().ok_or_else(|| {
            Error::new(Reason::InvalidCursor, "the cursor is malformed; pass one from a reply, unchanged")
        })
    }
}

/// Names one delivery of one expiration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AckId {
    pub epoch: u64,
    pub subscription: u64,
    pub sequence: Sequence,
    pub attempt: u64,
    pub shard: u8,
}

impl fmt::Display for AckId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { epoch, subscription, sequence, attempt, shard } = self;
        write!(formatter, "{epoch:016x}-{subscription}-{sequence}-{attempt}")?;
        if *shard == 0 { Ok(()) } else { write!(formatter, "-{shard}") }
    }
}

impl FromStr for AckId {
    type Err = Error;
    fn from_str(text: &str) -> Result<Self> {
        let read = || {
            let (epoch, numbers) = parse(text)?;
            let (subscription, sequence, attempt, shard) = match numbers[..] {
                [subscription, sequence, attempt] => (subscription, sequence, attempt, 0),
                [subscription, sequence, attempt, shard] => (subscription, sequence, attempt, shard.try_into().ok()?),
                _ => return None,
            };
            Some(Self { epoch, subscription, sequence, attempt, shard })
        };
        read().ok_or_else(|| {
            Error::new(Reason::InvalidAckId, "an ack id is malformed; pass those from a pull, unchanged")
        })
    }
}

/// Reads an epoch and at least one number.
fn parse(text: &str) -> Option<(u64, Vec<u64>)> {
    let (epoch, numbers) = text.split_once('-').filter(|(epoch, _)| epoch.len() == 16)?;
    let numbers = numbers.splitn(limits::SHARDS.into(), '-').map(|number| number.parse::<i64>().ok()?.try_into().ok());
    Some((u64::from_str_radix(epoch, 16).ok()?, numbers.collect::<Option<_>>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_of_cursors_and_etags_stays_as_programs_have_saved_it() {
        let epochs = Epochs::new(0xab);
        assert_eq!(epochs.etag(u64::MAX).to_string(), "00000000000000ab.18446744073709551615");
        assert_eq!(Cursor::new([(&epochs, 0), (&epochs, 17)]).to_string(), "0000000000000156-0-17");
        assert_eq!(Cursor::after(&epochs, 9, Some((3, Timestamp(5)))).to_string(), "00000000000000ab-9.3.5");
    }

    #[test]
    fn a_restore_keeps_old_names_and_refuses_later_ones() {
        for last in [0, 2] {
            let original: Vec<_> = (0..=last).map(|shard| Epochs::new(shard.into())).collect();
            let mut restored = original.clone();
            restored.iter_mut().for_each(|epochs| epochs.begin(99, 50, 10));
            assert_eq!(restored[0].etag(50), original[0].etag(50));
            assert_ne!(restored[0].etag(51), original[0].etag(51));

            let logs: Vec<_> = restored.iter().map(|epochs| (epochs, 20)).collect();
            for (from, sequence, is_valid) in
                [(&original, 10, true), (&restored, 11, true), (&original, 11, false), (&restored, 21, false)]
            {
                let (mut whole, epochs) =
                    (Cursor::new(from.iter().map(|epochs| (epochs, 0))), &from[usize::from(last)]);
                whole.advance(last, epochs, sequence);
                for cursor in [whole, Cursor::after(epochs, sequence, Some((last, Timestamp(5))))] {
                    assert_eq!(cursor.to_string().parse::<Cursor>().unwrap(), cursor);
                    assert_eq!(
                        (cursor.check(&logs).is_ok(), cursor.position(last)),
                        (is_valid, Ok(sequence)),
                        "{cursor}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_cursor_for_another_number_of_shards_is_refused() {
        let epochs = Epochs::new(0);
        let (few, many) = ([(&epochs, 0)], [(&epochs, 0); 2]);
        assert!(Cursor::new(few).check(&many).is_err() && Cursor::new(many).check(&few).is_err());
        assert!(Cursor::after(&epochs, 0, Some((1, Timestamp(0)))).check(&few).is_err());
    }
}
