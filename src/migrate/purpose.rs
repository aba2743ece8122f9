//! Which stores of an earlier format may be upgraded.

use crate::model::{Error, Reason, Result};

/// Why a store is being opened.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Serve,
    /// An upgrade cannot be undone and stops every old node, so a store that the restore would go on
    /// to refuse is refused before it.
    Restore,
}

impl Purpose {
    /// `restoring` says of each container whether an unfinished restore left it.
    pub(super) fn check(self, restoring: &[bool]) -> Result<()> {
        if self == Self::Restore && !restoring.is_empty() && !restoring.contains(&true) {
            return Err(Error::new(
                Reason::StoreNotEmpty,
                "the store has containers of an earlier release; restore into an empty one, or to add one with --container, \
                 serve it once to upgrade it",
            ));
        }
        Ok(())
    }
}
