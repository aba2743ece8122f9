//! Etags, and the epochs that keep etags, cursors and ack ids from ever being reused.
//!
//! A shard's counters start again when it is recreated, and go back when it is restored from
//! a backup. Both begin an epoch with a random id, and every name given out carries the id of the
//! epoch in which its number was drawn.

use std::fmt;

/// Counts a shard's writes. No two versions of any of its items share one.
pub type Revision = u64;
/// An expiration's number in its shard's log, from 1.
pub type Sequence = u64;

/// Names one version of an item, or of a container's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Etag {
    epoch: u64,
    revision: Revision,
}

impl Etag {
    /// Its text is no longer than this.
    pub const BYTES: usize = 37;

    pub fn write_to(self, text: &mut String) {
        write_epoch(self.epoch, text);
        text.push('.');
        text.push_str(itoa::Buffer::new().format(self.revision));
    }
}

/// As `{:016x}`. Each item in a reply has two or three, and `write!` takes several times as long.
pub(super) fn write_epoch(id: u64, text: &mut String) {
    let mut digits = [0; 16];
    let _ = hex::encode_to_slice(id.to_be_bytes(), &mut digits);
    text.push_str(str::from_utf8(&digits).unwrap_or_default());
}

impl fmt::Display for Etag {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&String::from(*self))
    }
}

impl From<Etag> for String {
    fn from(etag: Etag) -> Self {
        let mut text = Self::with_capacity(Etag::BYTES);
        etag.write_to(&mut text);
        text
    }
}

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

    pub fn etag(&self, revision: Revision) -> Etag {
        Etag { epoch: self.last_where(|epoch| epoch.revision < revision), revision }
    }

    /// The id of the epoch in which a sequence number was drawn.
    pub fn of_sequence(&self, sequence: Sequence) -> u64 {
        self.last_where(|epoch| epoch.sequence < sequence)
    }

    /// The epochs for cursors of the change feed, whose positions are revisions. They have other ids, so that
    /// neither kind of cursor passes for the other.
    pub fn of_feed(&self) -> Self {
        const OFFSET: u64 = 0x9e37_79b9_7f4a_7c15;
        let epoch = |epoch: &Epoch| Epoch { id: epoch.id.wrapping_add(OFFSET), sequence: epoch.revision, ..*epoch };
        Self { first: self.first.wrapping_add(OFFSET), later: self.later.iter().map(epoch).collect() }
    }

    fn last_where(&self, began_before: impl Fn(&Epoch) -> bool) -> u64 {
        self.later.iter().rfind(|epoch| began_before(epoch)).map_or(self.first, |epoch| epoch.id)
    }
}
