//! How items are named.
//!
//! A key is bytes: its partition key, and then its id. A value is a tag and what that needs. In a hierarchical
//! key [`COMPONENT`] comes before each value and [`END`] after the last, so its first few values are a prefix.

use std::ops::Range;

use serde_json::value::RawValue;
use smallvec::SmallVec;

use super::{Error, Reason, Result, limits, quote};

/// A partition key's value. Numbers are equal by value: `1` and `1.0` are one key.
#[derive(Clone, Debug, PartialEq)]
pub enum PartitionKey {
    Null,
    Bool(bool),
    Number(f64),
    String(String),
    /// Of an item that lacks the property. It is written `{}`.
    Missing,
    /// A hierarchical key or the start of one: one to three of the others.
    List(Vec<Self>),
}

const NULL: u8 = 0;
const FALSE: u8 = 1;
const TRUE: u8 = 2;
const NUMBER: u8 = 3;
const STRING: u8 = 4;
const MISSING: u8 = 5;
const COMPONENT: u8 = 6;
const END: u8 = 7;

impl PartitionKey {
    pub fn number(number: f64) -> Result<Self> {
        // From here on, different integers would be one double, and so one key.
        const INEXACT: f64 = (1_u64 << 53) as f64;
        if number.abs() < INEXACT {
            // Adding zero turns -0 into 0.
            Ok(Self::Number(number + 0.0))
        } else {
            Err(Self::refusal("of magnitude below 2^53 if it is a number; use a string"))
        }
    }

    pub fn string(text: String) -> Result<Self> {
        if text.len() > limits::PARTITION_KEY_BYTES {
            return Err(Self::refusal(&format!("at most {} bytes", limits::PARTITION_KEY_BYTES)));
        }
        Ok(Self::String(text))
    }

    pub fn list(components: impl IntoIterator<Item = Result<Self>>) -> Result<Self> {
        let components = components.into_iter().take(limits::KEY_PATHS + 1).collect::<Result<Vec<_>>>()?;
        if !(1..=limits::KEY_PATHS).contains(&components.len()) {
            return Err(Self::refusal(&format!("of 1 to {} values if it is a list", limits::KEY_PATHS)));
        }
        if components.iter().any(|component| matches!(component, Self::List(_))) {
            return Err(Self::wrong_type());
        }
        Ok(Self::List(components))
    }

    /// Reads a well-formed JSON value, which may be a list.
    pub fn from_json(json: &str) -> Result<Self> {
        match serde_json::from_str::<Vec<&RawValue>>(json) {
            Ok(components) => Self::list(components.iter().map(|component| Self::component(component.get()))),
            Err(_) => Self::component(json),
        }
    }

    /// Reads the well-formed JSON value at one of an item's key paths.
    pub(super) fn component(json: &str) -> Result<Self> {
        match json {
            _ if json.strip_prefix('{').is_some_and(|rest| rest.trim_start() == "}") => Ok(Self::Missing),
            "null" => Ok(Self::Null),
            "true" | "false" => Ok(Self::Bool(json == "true")),
            _ if json.starts_with('"') => Self::string(serde_json::from_str(json).map_err(|_| Self::wrong_type())?),
            _ => Self::number(json.parse().map_err(|_| Self::wrong_type())?),
        }
    }

    /// The same, but any object stands for a missing key, as in Cosmos DB.
    pub fn lenient_component(json: &str) -> Result<Self> {
        if json.starts_with('{') { Ok(Self::Missing) } else { Self::component(json) }
    }

    pub fn wrong_type() -> Error {
        Self::refusal("a string, number, bool or null, or {} if it is missing")
    }

    fn refusal(rule: &str) -> Error {
        Error::new(Reason::InvalidPartitionKey, format!("a partition key must be {rule}"))
    }

    /// The value that an item has at its key path, unless it may lack one.
    pub fn to_json(&self) -> Option<String> {
        match self {
            Self::Null => Some("null".to_owned()),
            Self::Bool(value) => Some(value.to_string()),
            Self::String(text) => serde_json::to_string(text).ok(),
            Self::Number(number) => Some(number.to_string()),
            Self::Missing | Self::List(_) => None,
        }
    }

    pub fn components(&self) -> &[Self] {
        if let Self::List(components) = self { components } else { std::slice::from_ref(self) }
    }

    /// The bytes that every [`ItemKey`] of this partition starts with, and no other does.
    pub fn prefix(&self) -> Vec<u8> {
        let mut bytes = KeyBytes::new();
        self.encode(&mut bytes);
        bytes.into_vec()
    }

    fn encode(&self, bytes: &mut KeyBytes) {
        match self {
            Self::Null => bytes.push(NULL),
            Self::Missing => bytes.push(MISSING),
            Self::Bool(value) => bytes.push(if *value { TRUE } else { FALSE }),
            Self::Number(number) => {
                bytes.push(NUMBER);
                bytes.extend_from_slice(&number.to_be_bytes());
            }
            Self::String(text) => {
                bytes.push(STRING);
                bytes.extend_from_slice(&(text.len() as u16).to_be_bytes());
                bytes.extend_from_slice(text.as_bytes());
            }
            Self::List(components) => {
                for component in components {
                    bytes.push(COMPONENT);
                    component.encode(bytes);
                }
            }
        }
    }

    fn decode(value: &[u8]) -> Self {
        match value {
            [STRING, _, _, text @ ..] => Self::String(str::from_utf8(text).unwrap_or_default().to_owned()),
            [NUMBER, bits @ ..] => Self::Number(bits.try_into().map_or(0.0, f64::from_be_bytes)),
            [tag @ (FALSE | TRUE)] => Self::Bool(*tag == TRUE),
            [MISSING] => Self::Missing,
            _ => Self::Null,
        }
    }
}

/// All the strings of bytes that start with `prefix`, which must have a byte below 255.
pub fn prefixed(prefix: Vec<u8>) -> Range<Vec<u8>> {
    let mut end = prefix.clone();
    while end.pop_if(|byte| *byte == u8::MAX).is_some() {}
    end.last_mut().into_iter().for_each(|last| *last += 1);
    prefix..end
}

/// The encoded value at the start of `bytes`, and the rest.
fn split_value(bytes: &[u8]) -> (&[u8], &[u8]) {
    let length = match *bytes {
        [NUMBER, ..] => 9,
        [STRING, high, low, ..] => 3 + usize::from(u16::from_be_bytes([high, low])),
        _ => 1,
    };
    bytes.split_at(length.min(bytes.len()))
}

/// Of a key or of a prefix.
pub(super) fn first_component(key: &[u8]) -> &[u8] {
    split_value(key.strip_prefix(&[COMPONENT]).unwrap_or(key)).0
}

/// A key is cloned often, and one of up to this length, such as a UUID's, is cloned without allocating.
type KeyBytes = SmallVec<[u8; 40]>;

/// An item's identity in its container: its partition's prefix, then its id. The id is left out
/// if it equals the partition key, as it does in every container with the default path.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ItemKey(KeyBytes);

impl Clone for ItemKey {
    /// The derived one would copy a byte at a time.
    fn clone(&self) -> Self {
        Self::from_bytes(&self.0)
    }
}

impl ItemKey {
    pub fn new(partition_key: &PartitionKey, id: &str) -> Result<Self> {
        if id.is_empty() || id.len() > limits::ID_BYTES || memchr::memchr2(b'/', b'\\', id.as_bytes()).is_some() {
            let (limit, shown) = (limits::ID_BYTES, quote(id));
            let message = format!("an id must be 1 to {limit} bytes without / or \\, not {shown}");
            return Err(Error::new(Reason::InvalidId, message));
        }
        let mut bytes = KeyBytes::new();
        partition_key.encode(&mut bytes);
        if matches!(partition_key, PartitionKey::List(_)) {
            bytes.push(END);
        }
        if !matches!(partition_key, PartitionKey::String(text) if text == id) {
            bytes.extend_from_slice(id.as_bytes());
        }
        Ok(Self(bytes))
    }

    /// Takes back what [`Self::as_bytes`] gave. Other bytes make a key that no item has.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self(SmallVec::from_slice(bytes))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The partition key, and the rest.
    pub fn split(&self) -> (&[u8], &[u8]) {
        match Self::levels(&self.0).map(<[u8]>::len).sum::<usize>() {
            0 => split_value(&self.0),
            length => self.0.split_at((length + 1).min(self.0.len())),
        }
    }

    /// The pieces at the start of a hierarchical key or prefix, one for each value. Other keys have none.
    pub fn levels(mut key: &[u8]) -> impl Iterator<Item = &[u8]> {
        std::iter::from_fn(move || {
            let length = 1 + split_value(key.strip_prefix(&[COMPONENT])?).0.len();
            key.split_off(..length)
        })
    }

    pub fn id(&self) -> &str {
        let id = match self.split() {
            ([STRING, _, _, text @ ..], []) => text,
            (_, id) => id,
        };
        std::str::from_utf8(id).unwrap_or_default()
    }

    pub fn partition_key(&self) -> PartitionKey {
        match self.0.first() {
            Some(&COMPONENT) => {
                PartitionKey::List(Self::levels(&self.0).map(|level| PartitionKey::decode(&level[1..])).collect())
            }
            _ => PartitionKey::decode(self.split().0),
        }
    }
}

/// An item as a request names it, perhaps without its partition key.
#[derive(Clone, Debug)]
pub struct Address {
    key: ItemKey,
    /// The partition key was left out, and taken to be the id.
    pub(super) is_implied: bool,
}

impl Address {
    pub fn new(id: &str, partition_key: Option<&PartitionKey>) -> Result<Self> {
        let key = match partition_key {
            Some(partition_key) => ItemKey::new(partition_key, id)?,
            None => ItemKey::new(&PartitionKey::String(id.to_owned()), id)?,
        };
        Ok(Self { key, is_implied: partition_key.is_none() })
    }

    /// The item's key, provided that `Schema::check_address` passes.
    pub fn key(&self) -> &ItemKey {
        &self.key
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_distinct_and_give_back_their_parts() {
        let mut seen = std::collections::HashSet::new();
        for json in [
            "null",
            "true",
            "false",
            "0",
            "-1.5",
            r#""""#,
            r#""a""#,
            r#""ab""#,
            r#""0""#,
            "{}",
            r#"["a","b"]"#,
            r#"["a","b",{}]"#,
            "[{},1]",
        ] {
            let partition_key = PartitionKey::from_json(json).unwrap();
            for id in ["a", "b", "ab", "é\0"] {
                let key = ItemKey::new(&partition_key, id).unwrap();
                assert_eq!((key.id(), key.partition_key()), (id, partition_key.clone()));
                assert!(key.split().0.starts_with(&partition_key.prefix()));
                assert!(seen.insert(key));
            }
        }
    }

    #[test]
    fn equal_numbers_are_one_partition() {
        let prefix = |json| PartitionKey::from_json(json).unwrap().prefix();
        assert_eq!(prefix("1"), prefix("1.0"));
        assert_eq!(prefix("0"), prefix("-0.0"));
    }
}
