//! The items: shopping carts of one size, each a function of its index and revision.
//!
//! The client shares its cores with the server, so making an item is one copy and checking it is
//! one comparison. Carts come from a pool that is large enough for neighbours in a storage block
//! to differ, so that compression gains no more than it would on real data.

use std::{
    iter,
    sync::{LazyLock, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::json;

/// How long resident items live: past the end of any run.
pub const RESIDENT_TTL: Duration = Duration::from_secs(3600);

pub const DEFAULT_ITEM_BYTES: usize = 1024;
/// The size of every item. It is set before the first item is made, or not at all.
pub static ITEM_BYTES: OnceLock<usize> = OnceLock::new();
/// What an item's id and revision take.
const HEAD_BYTES: usize = 44;
const MAX_CARTS: usize = 4096;
const MAX_POOL_BYTES: usize = 64 << 20;

/// A multiplier that scatters indexes, and its inverse modulo 2^64.
const SCATTER: u64 = 0xd6e8_feb8_6659_fd93;
const GATHER: u64 = 0xcfee_444d_8b59_a89b;

/// Each cart's JSON properties, without the braces around them.
pub static CARTS: LazyLock<Vec<String>> =
    LazyLock::new(|| (0..MAX_CARTS.min(MAX_POOL_BYTES / item_bytes()) as u64).map(cart).collect());

pub fn item_bytes() -> usize {
    *ITEM_BYTES.get_or_init(|| DEFAULT_ITEM_BYTES)
}

#[derive(Clone, Copy)]
pub struct Item {
    pub index: u64,
    /// Tells one write of the item from another.
    pub revision: u32,
    /// Seconds to live, if not [`RESIDENT_TTL`].
    pub ttl: Option<u32>,
}

impl Item {
    pub fn resident(index: u64, revision: u32) -> Self {
        Self { index, revision, ttl: None }
    }

    pub fn life(self) -> Duration {
        self.ttl.map_or(RESIDENT_TTL, |ttl| Duration::from_secs(ttl.into()))
    }

    pub fn json(self) -> String {
        let ttl = self.ttl.map(|ttl| format!(r#","ttl":{ttl}"#)).unwrap_or_default();
        let (id, revision) = (id(self.index), self.revision.to_string());
        let cart = &CARTS[cart_number(self.index)];
        [r#"{"id":""#, &id, r#"","revision":"#, &revision, &ttl, ",", cart, "}"].concat()
    }
}

/// The key of an item: random in order, and never shared by two indexes.
pub fn id(index: u64) -> String {
    format!("{:016x}", mix(index, SCATTER))
}

/// The inverse of [`id`].
pub fn index(id: &str) -> Result<u64> {
    let bits = u64::from_str_radix(id, 16).with_context(|| format!("unknown id {id:?}"))?;
    Ok(mix(bits, GATHER))
}

/// The position of an item's cart in [`CARTS`].
pub fn cart_number(index: u64) -> usize {
    index as usize % CARTS.len()
}

/// Checks that `json` is the item at `index`, and returns its revision. LapseDB's system
/// properties may follow the cart.
pub fn verify(index: u64, json: &str) -> Result<u32> {
    let revision = || {
        let (id, rest) = json.strip_prefix(r#"{"id":""#)?.split_once('"')?;
        let (revision, mut rest) = rest.strip_prefix(r#","revision":"#)?.split_once(',')?;
        if rest.starts_with(r#""ttl":"#) {
            rest = rest.split_once(',')?.1;
        }
        let tail = rest.strip_prefix(&CARTS[cart_number(index)])?;
        let intact = self::index(id).ok()? == index && (tail == "}" || tail.starts_with(r#","_"#));
        revision.parse().ok().filter(|_| intact)
    };
    revision().with_context(|| format!("item {} came back as {json}", id(index)))
}

/// Checks that these are the items at `indexes`, in order.
pub fn verify_all<'a>(indexes: &[u64], items: impl ExactSizeIterator<Item = &'a str>) -> Result<()> {
    ensure!(items.len() == indexes.len(), "{} keys gave {} items", indexes.len(), items.len());
    indexes.iter().zip(items).try_for_each(|(&index, json)| verify(index, json).map(drop))
}

fn mix(bits: u64, multiplier: u64) -> u64 {
    let fold = |bits: u64| bits ^ (bits >> 32);
    fold(fold(fold(bits).wrapping_mul(multiplier)).wrapping_mul(multiplier))
}

fn cart(seed: u64) -> String {
    let rng = &mut Rng::with_seed(seed);
    let name = pick(rng, "Amara Bjorn Chen Dalia Emeka Farah Goran Hana Ines Jamal Keiko Luis");
    let family = pick(rng, "Okafor Lind Wei Haddad Novak Sato Moreau Silva Patel Kim Rossi");
    let lines: Vec<_> = iter::repeat_with(|| {
        let material = pick(rng, "Linen Oak Steel Wool Ceramic Leather Bamboo Copper Glass");
        let product = pick(rng, "lamp kettle blanket shelf satchel planter mug stool tray rug");
        json!({
            "sku": token(rng, 10),
            "title": format!("{material} {product}"),
            "quantity": rng.u8(1..6),
            "priceCents": rng.u32(199..50_000),
            "giftWrap": rng.bool(),
        })
    })
    .take(6)
    .collect();
    let mut cart = json!({
        "currency": pick(rng, "EUR USD GBP JPY"),
        "createdAt": format!("2025-03-{:02}T{:02}:{:02}:00Z", rng.u8(1..29), rng.u8(..24), rng.u8(..60)),
        "customer": {
            "name": format!("{name} {family}"),
            "email": format!("{name}.{family}{}@example.com", rng.u16(..)).to_lowercase(),
        },
        "address": {
            "street": format!("{} {} Road", rng.u16(1..900), pick(rng, "Mill Park Church Harbour")),
            "city": pick(rng, "Lagos Oslo Taipei Beirut Prague Osaka Lyon Porto Pune Busan"),
            "zip": rng.u32(10_000..100_000).to_string(),
        },
        "lines": lines,
        "session": "",
    });
    let bytes = item_bytes() - HEAD_BYTES;
    if cart.to_string().len() > bytes {
        cart = json!({ "session": "" });
    }
    let padding = bytes + "{}".len() - cart.to_string().len();
    cart["session"] = token(rng, padding).into();
    cart.to_string()[1..=bytes].to_owned()
}

fn pick(rng: &mut Rng, words: &'static str) -> &'static str {
    let words: Vec<_> = words.split(' ').collect();
    words[rng.usize(..words.len())]
}

fn token(rng: &mut Rng, length: usize) -> String {
    iter::repeat_with(|| rng.alphanumeric()).take(length).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_gives_back_its_index() {
        for original in [0, 1, 999_999, 1 << 40, u64::MAX] {
            assert_eq!(index(&id(original)).unwrap(), original);
        }
    }

    #[test]
    fn every_item_is_one_kilobyte_of_json() {
        for index in 0..MAX_CARTS as u64 {
            let json = Item::resident(index, 7).json();
            assert!((DEFAULT_ITEM_BYTES - 8..=DEFAULT_ITEM_BYTES).contains(&json.len()));
            let value: serde_json::Value = serde_json::from_str(&json).unwrap();
            assert_eq!(value["id"], id(index));
        }
    }

    #[test]
    fn verify_accepts_system_properties_and_nothing_else() {
        let json = Item { index: 5, revision: 7, ttl: Some(3) }.json();
        let open = &json[..json.len() - 1];
        assert_eq!(verify(5, &json).unwrap(), 7);
        assert_eq!(verify(5, &format!(r#"{open},"_ts":1}}"#)).unwrap(), 7);
        assert!(verify(5, open).is_err());
        assert!(verify(5 + MAX_CARTS as u64, &json).is_err());
        assert!(verify(5, &json.replace("sku", "SKU")).is_err());
    }
}
