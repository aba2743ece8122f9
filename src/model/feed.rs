//! The change feed: what a shard stores for it, and what readers see.
//!
//! A shard's feed is one table of entries, in the order of their numbers. A write's number is its revision, and a
//! delete or an expiry draws a revision of its own. Every stored item has the entry of its last write, so the
//! latest versions are the entries whose item still has that revision.
//!
//! With [`ChangeFeed::Latest`], an entry is removed by the commit that ends its version. With all versions, the
//! newest entries are also a *log*. A logged entry names the version that it ended, and keeps that version's entry
//! and body until it is trimmed itself. So a body is stored once, however many entries show it.

use super::{Cursor, Error, Header, Item, Reason, Result, Revision, Sequence, Timestamp};

/// What a container keeps of its changes, or what a reader asks for. A greater one can serve a lesser.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ChangeFeed {
    #[default]
    Off,
    /// The latest version of each live item.
    Latest,
    /// Every create, replace, delete and expiry.
    AllVersions,
}

impl ChangeFeed {
    /// Refuses a feed that would keep the bodies which `key_only_events` promises to discard.
    pub fn check_with(self, key_only_events: bool) -> Result<()> {
        if self == Self::AllVersions && key_only_events {
            let message = "a change feed of all versions keeps whole items, so it cannot go with key_only_events";
            return Err(Error::new(Reason::InvalidChangeFeed, message));
        }
        Ok(())
    }

    /// What a reader gets who asks for `wanted`, or else for the most that is kept.
    pub fn serve(self, wanted: Option<Self>) -> Result<Self> {
        let (lacks, flag) = match wanted.unwrap_or(self.max(Self::Latest)) {
            Self::Off => return Err(Error::new(Reason::InvalidChangeFeed, "ask for the latest versions or for all")),
            wanted if wanted <= self => return Ok(wanted),
            Self::Latest => ("the container's change feed is off", "latest"),
            Self::AllVersions => ("the container's change feed does not keep all versions", "all-versions"),
        };
        let message =
            format!("{lacks}; set its change_feed, as with `lapsedb container update NAME --change-feed {flag}`");
        Err(Error::new(Reason::ChangeFeedOff, message))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Create,
    /// Also a patch or a touch.
    Replace,
    Delete,
    Expire,
}

/// A stored change.
#[derive(Clone, Debug, PartialEq)]
pub struct FeedEntry {
    pub number: Revision,
    /// The first number of its batch, or else its own.
    pub batch: Revision,
    pub cause: Cause,
    pub time: Timestamp,
    /// The version that it wrote, or that it removed.
    pub item: Header,
    /// The item's deadline at that time.
    pub deadline: Option<Timestamp>,
    /// The version that it ended, if it was logged.
    pub ended: Option<Version>,
    /// The expiration that holds an expired item's body.
    pub event: Option<Sequence>,
}

/// Enough of a header to find its entry and its body.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Version {
    pub revision: Revision,
    pub body_revision: Revision,
    pub bytes: u32,
}

impl From<&Header> for Version {
    fn from(&Header { revision, body_revision, bytes, .. }: &Header) -> Self {
        Self { revision, body_revision, bytes }
    }
}

impl FeedEntry {
    pub fn is_write(&self) -> bool {
        matches!(self.cause, Cause::Create | Cause::Replace)
    }

    /// The body that only this entry keeps, while it is logged. A touch passes its body on, and an expiration
    /// keeps its own.
    pub fn kept_body(&self) -> Option<Version> {
        self.ended.filter(|ended| self.cause == Cause::Delete || ended.body_revision != self.item.body_revision)
    }
}

/// Where a shard's feed stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Feed {
    /// The last revision before the feed was turned on. A pass gives the items up to here their entries.
    pub since: Revision,
    /// When that was, and so the time of those entries. Times never fall along the feed.
    pub since_time: Timestamp,
    /// Present while all versions are kept, and afterwards until it has been emptied. Changes are logged all that
    /// time, since an earlier entry may still need the body that they end.
    pub log: Option<ChangeLog>,
}

impl Feed {
    pub const OFF: Self = Self { since: 0, since_time: Timestamp(0), log: None };

    pub fn has_logged(&self, entry: &FeedEntry) -> bool {
        self.log.is_some_and(|log| log.deleted < entry.number)
    }
}

/// `deleted <= trimmed`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ChangeLog {
    /// Every change after this one can be read.
    pub trimmed: Revision,
    /// None up to there was made after this.
    pub trimmed_time: Timestamp,
    /// No later one was made before this.
    pub retained_since: Timestamp,
    /// The log is the entries after this one.
    pub deleted: Revision,
    pub count: u64,
    /// Of the bodies that only its entries keep.
    pub body_bytes: u64,
    /// Its entries need the expirations after this one, for their bodies.
    pub released_event: Sequence,
}

impl ChangeLog {
    pub fn add(&mut self, entry: &FeedEntry) {
        if self.count == 0 {
            self.retained_since = entry.time;
        }
        self.count += 1;
        self.body_bytes += entry.kept_body().map_or(0, |kept| kept.bytes.into());
    }

    /// Takes out its first entry.
    pub fn remove(&mut self, entry: &FeedEntry) {
        self.count -= 1;
        self.body_bytes -= entry.kept_body().map_or(0, |kept| u64::from(kept.bytes));
        (self.deleted, self.released_event) = (entry.number, entry.event.unwrap_or(self.released_event));
        if self.trimmed < entry.number {
            (self.trimmed, self.trimmed_time) = (entry.number, entry.time);
        }
    }
}

/// A change as readers see it.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub shard: u8,
    /// It rises within a shard, with gaps.
    pub number: Revision,
    pub cause: Cause,
    pub time: Timestamp,
    /// As it was written, or as it last was.
    pub item: Item,
    /// The item's body cannot be read, and so is empty.
    pub is_damaged: bool,
    pub cursor: Cursor,
}
