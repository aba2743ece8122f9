//! What a turn knows of who has which value of a unique index.
//!
//! A *claim* is what the entries of one value in one partition start with.

use foldhash::HashMap;

use crate::model::ItemKey;

#[derive(Default)]
pub struct Claims {
    /// The items that storage has under each claim that has been looked up.
    pub stored: HashMap<Vec<u8>, Vec<ItemKey>>,
    /// The items that this turn has given each. One that a later command has changed or undone stays here, so its slot
    /// has the last word.
    pub made: HashMap<Vec<u8>, Vec<ItemKey>>,
}
