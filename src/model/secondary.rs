//! Secondary indexes: their definitions, and how far each has got.
//!
//! Every shard has a copy of the definition, and its own entries. An index is filled, and later emptied, by a
//! *pass* over the shard's items, a slice to a turn, which several indexes can share. Its state changes in all the
//! shards at once.

use std::time::Duration;

use super::{Error, IndexPath, ItemKey, Name, Reason, Result, Timestamp, limits};

/// How long a pass waits before it looks again for room on the disk.
const FULL_DISK_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub struct IndexDefinition {
    pub name: Name,
    pub paths: Vec<IndexPath>,
    pub is_unique: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SecondaryIndex {
    /// The first byte of each of its entries. It is used again only once they are all gone from every shard.
    pub id: u8,
    pub definition: IndexDefinition,
    pub state: IndexState,
    /// This shard's, if it has one under way.
    pub pass: Option<Pass>,
    /// Why it failed. While it is building, that is known to this shard alone.
    pub failure: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IndexState {
    Building,
    Ready,
    Failed,
    /// It is hidden, and goes when its entries have.
    Deleted,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pass {
    /// The last item that it has done.
    pub after: Option<ItemKey>,
    /// It waits until then, because the disk was full.
    pub resume_time: Timestamp,
}

impl Pass {
    pub const START: Self = Self { after: None, resume_time: Timestamp(0) };

    /// For a disk that is full.
    pub fn paused(&self, now: Timestamp) -> Self {
        Self { resume_time: now + FULL_DISK_PAUSE, ..self.clone() }
    }
}

impl IndexDefinition {
    pub fn new(name: &str, paths: &[String], is_unique: bool) -> Result<Self> {
        let name = Name::new("index", name)?;
        let refusal = |fault: String| Error::new(Reason::InvalidIndex, fault);
        if !(1..=limits::INDEX_PATHS).contains(&paths.len()) {
            return Err(refusal(format!("paths must have 1 to {} paths", limits::INDEX_PATHS)));
        }
        let paths = paths.iter().map(|path| IndexPath::parse(path)).collect::<Result<Vec<_>, _>>();
        let paths = paths.map_err(|fault| refusal(format!("each of paths {fault}")))?;
        if paths.iter().filter(|path| path.has_array()).count() > 1 {
            return Err(refusal("only one of paths may pass through an array".to_owned()));
        }
        if paths.iter().enumerate().any(|(place, path)| paths[..place].iter().any(|other| other.steps == path.steps)) {
            return Err(refusal("paths must not repeat a path".to_owned()));
        }
        Ok(Self { name, paths, is_unique })
    }
}

impl SecondaryIndex {
    pub fn new(id: u8, definition: IndexDefinition) -> Self {
        Self { id, definition, state: IndexState::Building, pass: Some(Pass::START), failure: None }
    }

    /// Whether writes give their items entries in it.
    pub fn is_maintained(&self) -> bool {
        matches!(self.state, IndexState::Building | IndexState::Ready) && self.failure.is_none()
    }

    /// Whether every item of this shard has its entries.
    pub fn is_complete(&self) -> bool {
        self.is_maintained() && self.pass.is_none()
    }

    /// Whether this shard has ended its part of the build, well or badly, and waits for the state to change.
    pub fn awaits_verdict(&self) -> bool {
        self.state == IndexState::Building && self.pass.is_none()
    }
}
