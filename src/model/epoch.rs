//! Etags, cursors and ack ids, and the epochs that keep them from ever being reused.
//!
//! A container's counters start again when it is recreated, and go back when it is restored from
//! a backup. Both begin an epoch with a random id, and every name given out carries the id of the
//! epoch in which its number was drawn.

use std::{
    fmt::{self, Write},
    str::FromStr,
};

use super::{Error, Reason, Result};

/// Counts a shard's writes. No two versions of any of its items share one.
pub type Revision = u64;
/// An expiration's number in its shard's log, from 1.
pub type Sequence = u64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Epoch {
    pub id: u64,
    /// The last numbers drawn before it began.
    pub revision: Revision,
    pub sequence: Sequence,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Epochs {
    pub first: u64,
    pub later: Vec<Epoch>,
}

impl Epochs {
    pub fn new(id: u64) -> Self {
        Self { first: id, later: Vec::new() }
    }

    pub fn present(&self) -> u64 {
        self.last_where(|_| true)
    }

    pub fn begin(&mut self, id: u64, revision: Revision, sequence: Sequence) {
        self.later.push(Epoch { id, revision, sequence });
    }

    pub fn etag(&self, revision: Revision) -> String {
        let (mut etag, epoch) = (String::with_capacity(32), self.last_where(|epoch| epoch.revision < revision));
        // Writing to a string cannot fail.
        let _ = write!(etag, "{epoch:016x}.{revision}");
        etag
    }

    pub fn cursor(&self, sequence: Sequence) -> Cursor {
        Cursor { epoch: self.last_where(|epoch| epoch.sequence < sequence), sequence }
    }

    /// The position that a cursor names in a log that ends at `last`.
    pub fn resolve(&self, cursor: Cursor, last: Sequence) -> Result<Sequence> {
        if cursor.sequence <= last && cursor == self.cursor(cursor.sequence) {
            return Ok(cursor.sequence);
        }
        let message = "the cursor is not from this log: it is from another store or container, from before \
            the container was recreated, or from after the backup that was restored; watch with from_oldest";
        Err(Error::new(Reason::ForeignCursor, message))
    }

    fn last_where(&self, began_before: impl Fn(&Epoch) -> bool) -> u64 {
        self.later.iter().rfind(|epoch| began_before(epoch)).map_or(self.first, |epoch| epoch.id)
    }
}

/// The position in a log just after `sequence`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    epoch: u64,
    pub sequence: Sequence,
}

impl fmt::Display for Cursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}-{}", self.epoch, self.sequence)
    }
}

impl FromStr for Cursor {
    type Err = Error;
    fn from_str(text: &str) -> Result<Self> {
        let (epoch, [sequence]) = parse(text).ok_or_else(|| {
            Error::new(Reason::InvalidCursor, "the cursor is malformed; pass one from a reply, unchanged")
        })?;
        Ok(Self { epoch, sequence })
    }
}

/// Names one delivery of one expiration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AckId {
    pub epoch: u64,
    pub subscription: u64,
    pub sequence: Sequence,
    pub attempt: u64,
}

impl fmt::Display for AckId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { epoch, subscription, sequence, attempt } = self;
        write!(formatter, "{epoch:016x}-{subscription}-{sequence}-{attempt}")
    }
}

impl FromStr for AckId {
    type Err = Error;
    fn from_str(text: &str) -> Result<Self> {
        let (epoch, [subscription, sequence, attempt]) = parse(text).ok_or_else(|| {
            Error::new(Reason::InvalidAckId, "an ack id is malformed; pass those from a pull, unchanged")
        })?;
        Ok(Self { epoch, subscription, sequence, attempt })
    }
}

/// Reads an epoch and `N` numbers.
fn parse<const N: usize>(text: &str) -> Option<(u64, [u64; N])> {
    let mut parts = text.split('-');
    let epoch = u64::from_str_radix(parts.next().filter(|epoch| epoch.len() == 16)?, 16).ok()?;
    let mut numbers = [0; N];
    for number in &mut numbers {
        *number = parts.next()?.parse::<i64>().ok()?.try_into().ok()?;
    }
    parts.next().is_none().then_some((epoch, numbers))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restore_keeps_old_names_and_refuses_later_ones() {
        let original = Epochs::new(1);
        let mut restored = original.clone();
        restored.begin(2, 50, 10);

        assert_eq!(restored.etag(50), original.etag(50));
        assert_ne!(restored.etag(51), original.etag(51));
        assert_eq!(restored.resolve(original.cursor(10), 20).unwrap(), 10);
        assert_eq!(restored.resolve(restored.cursor(11), 20).unwrap(), 11);
        assert!(restored.resolve(original.cursor(11), 20).is_err());
        assert!(restored.resolve(restored.cursor(21), 20).is_err());
    }
}
