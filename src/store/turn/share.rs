//! How much a turn may do, and which of the waiting commands fit in that.

use std::collections::VecDeque;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use crate::{
    model::{ItemKey, Operation, Shard},
    storage::Lane,
    store::command::Command,
};

/// A byte of a key costs this many of a body, since storage holds it several times, and hashes and sorts it.
pub const KEY_COST: usize = 8;
/// This many further operations on a turn's items weigh as much as one on another item. They need no lookup, and only
/// an item's last version is stored. Those that work on the body, such as patches, keep their whole weight.
const REPEATS_PER_WEIGHT: usize = 4;

/// The distinct keys that some commands name, in the order in which they first do.
pub type Keys<'a> = IndexSet<&'a ItemKey, RandomState>;

#[derive(Clone, Copy)]
pub struct Share {
    pub commands: usize,
    /// Of commands; see `Request::weight`.
    pub weight: usize,
    /// Items to purge, and likewise events to trim, drop or delete.
    pub purge: usize,
    /// Of bodies read, written and scanned by patches, and of index entries.
    pub bytes: usize,
    pub lane: Lane,
}

impl Share {
    /// For one of `parts` shards. The purge is divided by their slots, and the rest evenly.
    pub fn divided(self, parts: usize, slots: usize, all_slots: usize) -> Self {
        let purge = (self.purge * slots).div_ceil(all_slots);
        Self { weight: self.weight.div_ceil(parts), purge, bytes: self.bytes.div_ceil(parts), ..self }
    }

    /// How many commands fit, and their keys. That is at least one, unless it is an admin's change to several shards.
    pub(super) fn choose<'a>(&self, commands: &'a VecDeque<Command>, shard: &Shard) -> (usize, Keys<'a>) {
        // A log of changes stores every version, and an index evaluates each.
        let are_repeats_light = !shard.is_logging() && shard.settings.maintained_indexes().next().is_none();
        let (mut count, mut keys, mut weight, mut bytes, mut repeats) = (0, Keys::default(), 0, 0, 0);
        for Command { request, .. } in commands.iter().take(self.commands.max(1)) {
            let cost = |operation: &Operation| operation.bytes() + KEY_COST * operation.key().as_bytes().len();
            weight += request.weight();
            bytes += request.operations().iter().map(cost).sum::<usize>();
            let discount = if are_repeats_light { repeats - repeats / REPEATS_PER_WEIGHT } else { 0 };
            let fits = !request.needs_own_turn() && weight - discount <= self.weight && bytes <= self.bytes;
            if fits || count == 0 && request.rendezvous().is_none() {
                count += 1;
                for operation in request.operations() {
                    let is_first = keys.insert(operation.key());
                    repeats += usize::from(!is_first && !operation.may_read_body());
                }
            }
            if !fits {
                break;
            }
        }
        (count, keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{Action, Address, ChangeFeed, Name, NewContainer, SettingsUpdate, Timestamp},
        store::command::Request,
    };

    /// Of 1,000 operations that go round this many items, how many are chosen, and how many items they name.
    fn choose(action: fn(Address) -> Action, item_count: usize, weight: usize, feed: ChangeFeed) -> (usize, usize) {
        let others = SettingsUpdate { change_feed: Some(feed), ..Default::default() };
        let name = Name::new("container", "carts").unwrap().shard(0);
        let shard = Shard::new(name, &NewContainer { others, ..Default::default() }, 1, Timestamp(0));
        let command = |number: usize| {
            let address = Address::new(&(number % item_count).to_string(), None).unwrap();
            Command::new(Request::Write(action(address).into()), Default::default()).0
        };
        let share = Share { commands: usize::MAX, weight, purge: 0, bytes: usize::MAX, lane: Lane::Fast };
        let commands = (0..1000).map(command).collect();
        let (count, keys) = share.choose(&commands, &shard);
        (count, keys.len())
    }

    #[test]
    fn repeats_weigh_a_quarter_unless_they_read_the_body_or_every_version_is_kept() {
        assert_eq!(choose(Action::Delete, 1000, 100, ChangeFeed::Off), (100, 100));
        assert_eq!(choose(Action::Delete, 20, 100, ChangeFeed::Off), (20 + 4 * 80, 20));
        assert_eq!(choose(Action::Delete, 20, 100, ChangeFeed::AllVersions), (100, 20));
        assert_eq!(choose(Action::Get, 20, 100, ChangeFeed::Off), (100, 20));
        assert_eq!(choose(Action::Delete, 20, 0, ChangeFeed::Off), (1, 1));
    }
}
