//! How containers, subscriptions and items are named.

use std::{fmt, ops::Deref, sync::Arc};

use bytes::BufMut;
use smallvec::SmallVec;

use super::{Error, Reason, Result, limits, quote};

/// These are dropped on input. The server adds the first two, and Cosmos DB's exports carry all five.
pub(super) const SYSTEM_PROPERTIES: [&str; 5] = ["_ts", "_etag", "_rid", "_self", "_attachments"];

/// The name of a container or a subscription.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

impl Name {
    /// `field` says what is being named.
    pub fn new(field: &str, name: &str) -> Result<Self> {
        let fault = if name.is_empty() {
            "is required".to_owned()
        } else if name.chars().nth(limits::NAME_CHARACTERS).is_some() {
            format!("must be at most {} characters", limits::NAME_CHARACTERS)
        } else if name.contains(['/', '\\', '#', '?']) || name.contains(char::is_control) {
            "must not contain /, \\, #, ? or a control character".to_owned()
        } else if name.trim() != name {
            "must not start or end with a space".to_owned()
        } else {
            return Ok(Self(name.into()));
        };
        Err(Error::new(Reason::InvalidName, format!("the name in `{field}` {fault}")))
    }
}

/// For a name that was checked before it was stored, perhaps under other rules.
impl From<String> for Name {
    fn from(stored: String) -> Self {
        Self(stored.into())
    }
}

impl Deref for Name {
    type Target = str;
    fn deref(&self) -> &str {
        &self.0
    }
}

/// Where a container's items hold their partition key, such as `/address/zip`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionKeyPath(Arc<str>);

impl PartitionKeyPath {
    /// An empty path stands for `/id`.
    pub fn new(path: &str) -> Result<Self> {
        let path = Self(if path.is_empty() { "/id" } else { path }.into());
        let first = path.properties().next().unwrap_or_default();
        let fault = if path.0.len() > limits::PARTITION_KEY_PATH_BYTES {
            format!("must be at most {} bytes", limits::PARTITION_KEY_PATH_BYTES)
        } else if !path.0.starts_with('/')
            || path.properties().any(|name| name.is_empty() || name.trim() != name)
            || path.0.contains(|letter: char| letter.is_control() || "*?\"".contains(letter))
        {
            "must be property names, each after a slash, such as /user or /address/zip".to_owned()
        } else if first == "ttl" || SYSTEM_PROPERTIES.contains(&first) || path.0.starts_with("/id/") {
            "must not use `ttl`, a system property or a part of `id`".to_owned()
        } else {
            return Ok(path);
        };
        Err(Error::new(Reason::InvalidPartitionKeyPath, format!("partition_key_path {fault}")))
    }

    pub fn properties(&self) -> impl Iterator<Item = &str> {
        self.0.split('/').skip(1)
    }
}

/// For a path that was checked before it was stored, perhaps under other rules.
impl From<String> for PartitionKeyPath {
    fn from(stored: String) -> Self {
        Self(stored.into())
    }
}

impl fmt::Display for PartitionKeyPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A partition key's value. Numbers are equal by value: `1` and `1.0` are one key.
#[derive(Clone, Debug, PartialEq)]
pub enum PartitionKey {
    Null,
    Bool(bool),
    Number(f64),
    String(String),
}

const NULL: u8 = 0;
const FALSE: u8 = 1;
const TRUE: u8 = 2;
const NUMBER: u8 = 3;
const STRING: u8 = 4;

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

    /// Reads a well-formed JSON value.
    pub fn from_json(json: &str) -> Result<Self> {
        match json {
            "null" => Ok(Self::Null),
            "true" | "false" => Ok(Self::Bool(json == "true")),
            _ if json.starts_with('"') => Self::string(serde_json::from_str(json).map_err(|_| Self::wrong_type())?),
            _ => Self::number(json.parse().map_err(|_| Self::wrong_type())?),
        }
    }

    pub fn wrong_type() -> Error {
        Self::refusal("a string, number, bool or null")
    }

    fn refusal(rule: &str) -> Error {
        Error::new(Reason::InvalidPartitionKey, format!("a partition key must be {rule}"))
    }

    /// The bytes that every [`ItemKey`] of this partition starts with, and no other does.
    pub fn prefix(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        match self {
            Self::Null => bytes.put_u8(NULL),
            Self::Bool(value) => bytes.put_u8(if *value { TRUE } else { FALSE }),
            Self::Number(number) => {
                bytes.put_u8(NUMBER);
                bytes.put_f64(*number);
            }
            Self::String(text) => {
                bytes.reserve_exact(3 + text.len());
                bytes.put_u8(STRING);
                bytes.put_u16(text.len() as u16);
                bytes.put_slice(text.as_bytes());
            }
        }
        bytes
    }
}

/// A key is cloned often, and one of up to this length, such as a UUID's, is cloned without allocating.
const INLINE_KEY_BYTES: usize = 40;

/// An item's identity in its container: its partition's prefix, then its id. The id is left out
/// if it equals the partition key, as it does in every container with the default path.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ItemKey(SmallVec<[u8; INLINE_KEY_BYTES]>);

impl Clone for ItemKey {
    /// The derived one would copy a byte at a time.
    fn clone(&self) -> Self {
        Self::from_bytes(&self.0)
    }
}

impl ItemKey {
    pub fn new(partition_key: &PartitionKey, id: &str) -> Result<Self> {
        if id.is_empty() || id.len() > limits::ID_BYTES || id.contains(['/', '\\']) {
            let (limit, shown) = (limits::ID_BYTES, quote(id));
            let message = format!("an id must be 1 to {limit} bytes without / or \\, not {shown}");
            return Err(Error::new(Reason::InvalidId, message));
        }
        let mut bytes = partition_key.prefix();
        if !matches!(partition_key, PartitionKey::String(text) if text == id) {
            bytes.reserve_exact(id.len());
            bytes.put_slice(id.as_bytes());
        }
        Ok(Self::from_bytes(&bytes))
    }

    /// Takes back what [`Self::as_bytes`] gave. Other bytes make a key that no item has.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self(SmallVec::from_slice(bytes))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The partition's prefix, and the rest.
    pub fn split(&self) -> (&[u8], &[u8]) {
        let length = match *self.0 {
            [NUMBER, ..] => 9,
            [STRING, high, low, ..] => 3 + usize::from(u16::from_be_bytes([high, low])),
            _ => 1,
        };
        self.0.split_at(length.min(self.0.len()))
    }

    pub fn id(&self) -> &str {
        let id = match self.split() {
            ([STRING, _, _, text @ ..], []) => text,
            (_, id) => id,
        };
        std::str::from_utf8(id).unwrap_or_default()
    }

    pub fn partition_key(&self) -> PartitionKey {
        match self.split().0 {
            [STRING, _, _, text @ ..] => PartitionKey::String(String::from_utf8_lossy(text).into_owned()),
            [NUMBER, bits @ ..] => PartitionKey::Number(bits.try_into().map_or(0.0, f64::from_be_bytes)),
            [tag @ (FALSE | TRUE)] => PartitionKey::Bool(*tag == TRUE),
            _ => PartitionKey::Null,
        }
    }
}

/// An item as a request names it, perhaps without its partition key.
#[derive(Clone, Debug)]
pub struct Address {
    key: ItemKey,
    implied: bool,
}

impl Address {
    pub fn new(id: &str, partition_key: Option<&PartitionKey>) -> Result<Self> {
        let key = match partition_key {
            Some(partition_key) => ItemKey::new(partition_key, id)?,
            None => ItemKey::new(&PartitionKey::String(id.to_owned()), id)?,
        };
        Ok(Self { key, implied: partition_key.is_none() })
    }

    /// The item's key, provided that [`Self::check`] passes.
    pub fn key(&self) -> &ItemKey {
        &self.key
    }

    pub fn check(&self, path: &PartitionKeyPath) -> Result<()> {
        if self.implied && &*path.0 != "/id" {
            let message = format!("partition_key is required, because this container's path is {path}");
            return Err(Error::new(Reason::MissingPartitionKey, message));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_distinct_and_give_back_their_parts() {
        let mut seen = std::collections::HashSet::new();
        for json in ["null", "true", "false", "0", "-1.5", r#""""#, r#""a""#, r#""ab""#, r#""0""#] {
            let partition_key = PartitionKey::from_json(json).unwrap();
            for id in ["a", "b", "ab", "é\0"] {
                let key = ItemKey::new(&partition_key, id).unwrap();
                assert_eq!((key.id(), key.partition_key()), (id, partition_key.clone()));
                assert_eq!(key.split().0, partition_key.prefix());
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
