//! What a check tells its caller.

use crate::model::{ItemKey, Name};

/// One thing that is damaged, inconsistent or lost.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub container: Option<Name>,
    pub item: Option<ItemKey>,
    pub message: String,
}

pub trait Report {
    fn found(&mut self, finding: Finding);

    /// Called for each item and each event that is read.
    fn advance(&mut self) {}
}

/// The counts are of what is sound, and so of what a salvage keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Summary {
    pub container_count: u64,
    pub item_count: u64,
    pub event_count: u64,
    pub finding_count: u64,
}
