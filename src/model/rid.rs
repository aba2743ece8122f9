//! Resource ids, by which Cosmos DB's clients know databases, containers and items.
//!
//! Each is derived from what is stored, and begins with its parent's: 4 bytes for a database, 8 for a container and
//! 16 for an item. Clients keep them, as in the leases of a change feed processor, so the derivation must never change.

use std::fmt;

use base64::{
    Engine,
    alphabet::Alphabet,
    display::Base64Display,
    engine::{GeneralPurpose, general_purpose::PAD},
};
use xxhash_rust::xxh3::xxh3_64;

use super::ItemKey;

/// Base64 with `-` for `/`.
static BASE64: GeneralPurpose = match Alphabet::new("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+-")
{
    Ok(alphabet) => GeneralPurpose::new(&alphabet, PAD),
    Err(_) => panic!("the alphabet repeats a character"),
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rid<const BYTES: usize>([u8; BYTES]);

pub type OfferRid = Rid<3>;
pub type DatabaseRid = Rid<4>;
pub type ContainerRid = Rid<8>;
pub type ItemRid = Rid<16>;

impl<const BYTES: usize> Rid<BYTES> {
    pub fn parse(text: &str) -> Option<Self> {
        let mut bytes = [0; BYTES];
        (BASE64.decode_slice(text, &mut bytes) == Ok(BYTES)).then_some(Self(bytes))
    }

    /// Of the throughput that this database or container has.
    pub fn offer(self) -> OfferRid {
        let [first, second, third, ..] = xxh3_64(&self.0).to_le_bytes();
        Rid([first | 1, second, third])
    }

    fn child<const CHILD: usize>(self, own: u64) -> Rid<CHILD> {
        let own = own.to_le_bytes();
        Rid(std::array::from_fn(|index| if index < BYTES { self.0[index] } else { own[index - BYTES] }))
    }
}

impl DatabaseRid {
    pub fn of(name: &str) -> Self {
        // Clients take zero for no database.
        Self((xxh3_64(name.as_bytes()) as u32).max(1).to_le_bytes())
    }

    /// The top bit of its first byte tells a container from a user.
    pub fn container(self, container_id: u64) -> ContainerRid {
        self.child(container_id | 0x80)
    }

    /// Its `_self`.
    pub fn link(self) -> String {
        format!("dbs/{self}/")
    }
}

impl ContainerRid {
    pub fn database(self) -> DatabaseRid {
        Rid(std::array::from_fn(|index| self.0[index]))
    }

    /// The top four bits say what kind of child it is, and are clear for an item.
    pub fn item(self, key: &ItemKey) -> ItemRid {
        self.child((xxh3_64(key.as_bytes()) >> 4).max(1))
    }

    /// Those of another kind, 5, which the one partition key range has.
    pub fn range(self) -> ItemRid {
        self.child(5 << 60 | 2)
    }

    /// Its `_self`.
    pub fn link(self) -> impl fmt::Display {
        fmt::from_fn(move |formatter| write!(formatter, "dbs/{}/colls/{self}/", self.database()))
    }

    /// The `_self` of one of its items.
    pub fn item_link(self, item: ItemRid) -> impl fmt::Display {
        fmt::from_fn(move |formatter| write!(formatter, "{}docs/{item}/", self.link()))
    }
}

impl<const BYTES: usize> fmt::Display for Rid<BYTES> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Base64Display::new(&self.0, &BASE64).fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::PartitionKey;

    #[test]
    fn each_begins_with_its_parent_and_reads_back() {
        let container = DatabaseRid::of("shop").container(0xffff_ff00);
        let item = container.item(&ItemKey::new(&PartitionKey::Null, "a").unwrap());
        assert_eq!((container.database(), &item.0[..8]), (DatabaseRid::of("shop"), &container.0[..]));
        assert!(container.0[4] & 0x80 != 0 && item.0[15] >> 4 == 0);
        assert!(container.to_string().contains('-'));
        assert_eq!(Rid::parse(&container.to_string()), Some(container));
        assert_eq!(Rid::parse(&item.to_string()), Some(item));
        for text in ["", "shop", "database", &container.to_string()] {
            assert_eq!(DatabaseRid::parse(text), None, "{text}");
        }
    }
}
