//! The records of a secondary index, and of one item's entries.

use prost::Message;

use crate::model::{
    Error, IndexDefinition, IndexPath, IndexState, ItemKey, Pass, PathStep, Result, SecondaryIndex, Timestamp,
};

/// A state is stored as its place in this list.
const STATES: [IndexState; 4] = [IndexState::Building, IndexState::Ready, IndexState::Failed, IndexState::Deleted];

#[derive(Clone, PartialEq, Message)]
pub struct SecondaryIndexRecord {
    #[prost(uint32, tag = 1)]
    id: u32,
    #[prost(string, tag = 2)]
    name: String,
    #[prost(message, repeated, tag = 3)]
    paths: Vec<IndexPathRecord>,
    #[prost(bool, tag = 4)]
    unique: bool,
    #[prost(uint32, tag = 5)]
    state: u32,
    #[prost(message, optional, tag = 6)]
    pass: Option<PassRecord>,
    #[prost(string, optional, tag = 7)]
    failure: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
struct IndexPathRecord {
    #[prost(string, tag = 1)]
    text: String,
    /// An empty one stands for each element of an array.
    #[prost(string, repeated, tag = 2)]
    steps: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PassRecord {
    #[prost(bytes, optional, tag = 1)]
    after: Option<Vec<u8>>,
    #[prost(int64, tag = 2)]
    resume_time: i64,
}

/// The values under which an item is indexed, so that its entries can be removed without reading its body.
#[derive(Clone, PartialEq, Message)]
pub struct EntriesRecord {
    #[prost(bytes, repeated, tag = 1)]
    pub values: Vec<Vec<u8>>,
}

impl From<&SecondaryIndex> for SecondaryIndexRecord {
    fn from(SecondaryIndex { id, definition, state, pass, failure }: &SecondaryIndex) -> Self {
        let step = |step: &PathStep| if let PathStep::Name(name) = step { name.clone() } else { String::new() };
        let path = |path: &IndexPath| IndexPathRecord {
            text: path.text.clone(),
            steps: path.steps.iter().map(step).collect(),
        };
        Self {
            id: (*id).into(),
            name: definition.name.to_string(),
            paths: definition.paths.iter().map(path).collect(),
            unique: definition.is_unique,
            state: STATES.iter().take_while(|each| *each != state).count() as u32,
            pass: pass.as_ref().map(Into::into),
            failure: failure.clone(),
        }
    }
}

impl TryFrom<SecondaryIndexRecord> for SecondaryIndex {
    type Error = Error;

    fn try_from(record: SecondaryIndexRecord) -> Result<Self> {
        let step = |name: String| if name.is_empty() { PathStep::EachElement } else { PathStep::Name(name) };
        let path = |IndexPathRecord { text, steps }| IndexPath { text, steps: steps.into_iter().map(step).collect() };
        let paths = record.paths.into_iter().map(path).collect();
        Ok(Self {
            id: record.id.try_into().map_err(Error::damaged)?,
            definition: IndexDefinition { name: record.name.into(), paths, is_unique: record.unique },
            state: *STATES.get(record.state as usize).ok_or_else(|| Error::damaged("an index has no known state"))?,
            pass: record.pass.map(Into::into),
            failure: record.failure,
        })
    }
}

impl From<&Pass> for PassRecord {
    fn from(Pass { after, resume_time }: &Pass) -> Self {
        Self { after: after.as_ref().map(|key| key.as_bytes().to_vec()), resume_time: resume_time.0 }
    }
}

impl From<PassRecord> for Pass {
    fn from(PassRecord { after, resume_time }: PassRecord) -> Self {
        Self { after: after.as_deref().map(ItemKey::from_bytes), resume_time: Timestamp(resume_time) }
    }
}
