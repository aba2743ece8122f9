//! Checks the JSON of an item that is to be written, compacts it, and finds its key and `ttl`.
//!
//! The text is never rebuilt from parsed values, so key order and every digit survive.

use std::{borrow::Cow, fmt};

use bytes::Bytes;
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::json::{self, InvalidJson};
use super::{
    Error, ItemKey, PartitionKey, PartitionKeyPath, Reason, Result, Ttl, key::SYSTEM_PROPERTIES, limits, quote,
};

/// A stored item's JSON: one compact object, without system properties.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Body(pub Bytes);

impl Body {
    /// `None` unless it has the length that its header states. A body that was lost is stored as empty.
    pub fn of_length(self, bytes: u32) -> Option<Self> {
        (self.0.len() == bytes as usize).then_some(self)
    }

    pub fn text(&self) -> Result<&str> {
        std::str::from_utf8(&self.0).map_err(Error::damaged)
    }
}

/// A valid item that is ready to be written.
#[derive(Clone, Debug)]
pub struct Document {
    pub key: ItemKey,
    pub ttl: Option<Ttl>,
    pub body: Body,
    /// The path under which `key` was found.
    pub path: PartitionKeyPath,
}

impl Document {
    pub fn parse(json: &str, path: &PartitionKeyPath) -> Result<Self> {
        let Object(properties) = serde_json::from_str(json).map_err(|error| malformed(json, &error))?;

        let id = only(&properties, "id")?.and_then(|id| serde_json::from_str::<Text>(id).ok());
        let Some(Text(id)) = id else {
            return Err(Error::new(Reason::InvalidId, "an item needs an `id` property that is a string"));
        };
        let ttl = only(&properties, "ttl")?.map(Ttl::from_json).transpose()?;
        // The id is checked alone first, so that one that is too long is not blamed on the partition key.
        ItemKey::new(&PartitionKey::Null, &id)?;
        let key = ItemKey::new(&partition_key(&properties, path)?, &id)?;

        let body = if properties.iter().any(|(name, _)| SYSTEM_PROPERTIES.contains(&&*name.0)) {
            compact(&without_system_properties(json)?)?
        } else {
            compact(json)?
        };
        if body.len() > limits::ITEM_BYTES {
            let message =
                format!("the item is {} bytes, over the limit of 2 MiB ({} bytes)", body.len(), limits::ITEM_BYTES);
            return Err(Error::new(Reason::ItemTooLarge, message));
        }
        Ok(Self { key, ttl, body: Body(body.into()), path: path.clone() })
    }
}

fn malformed(json: &str, error: &serde_json::Error) -> Error {
    // Serde's message for a wrong type would repeat the whole value.
    let message = if error.is_data() && !json.trim_start().starts_with('{') {
        "an item must be one JSON object".to_owned()
    } else {
        format!("the item is not valid JSON: {error}")
    };
    Error::new(Reason::InvalidJson, message)
}

type Property<'a> = (Text<'a>, &'a RawValue);

/// The value of a property that may be absent, but must not be repeated.
fn only<'a>(properties: &[Property<'a>], wanted: &str) -> Result<Option<&'a str>> {
    let mut values = properties.iter().filter(|(name, _)| name.0 == wanted);
    let value = values.next();
    if values.next().is_some() {
        let message = format!("the property {} is repeated; keep one", quote(wanted));
        return Err(Error::new(Reason::RepeatedProperty, message));
    }
    Ok(value.map(|(_, value)| value.get()))
}

fn partition_key(properties: &[Property], path: &PartitionKeyPath) -> Result<PartitionKey> {
    let mut names = path.properties();
    let mut value = only(properties, names.next().unwrap_or_default())?;
    for name in names {
        value = match value.map(serde_json::from_str) {
            Some(Ok(Object(inner))) => only(&inner, name)?,
            _ => None,
        };
    }
    PartitionKey::from_json(
        value.ok_or_else(|| {
            Error::new(Reason::MissingPartitionKey, format!("the item needs a partition key at {path}"))
        })?,
    )
}

fn without_system_properties(json: &str) -> Result<String> {
    let Object::<&RawValue>(properties) = serde_json::from_str(json).map_err(|error| malformed(json, &error))?;
    let is_system =
        |name: &RawValue| serde_json::from_str(name.get()).is_ok_and(|Text(name)| SYSTEM_PROPERTIES.contains(&&*name));
    let mut kept = String::with_capacity(json.len());
    for (name, value) in properties.into_iter().filter(|(name, _)| !is_system(name)) {
        kept.extend([if kept.is_empty() { "{" } else { "," }, name.get(), ":", value.get()]);
    }
    Ok(kept + "}")
}

fn compact(json: &str) -> Result<String> {
    let invalid = |why: &str| Error::new(Reason::InvalidJson, format!("the item is not valid JSON: {why}"));
    json::compact_well_formed(json).map_err(|error| match error {
        InvalidJson::Malformed(why) => invalid(&why),
        InvalidJson::LoneSurrogate => invalid("a \\u escape is half of a surrogate pair"),
        InvalidJson::TooDeep => {
            Error::new(Reason::ItemTooDeep, format!("the item is nested more than {} levels deep", json::MAX_DEPTH))
        }
    })
}

/// A JSON string, borrowed unless it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// An object's properties in order, repeats included, with their values unparsed.
struct Object<'a, Name = Text<'a>>(Vec<(Name, &'a RawValue)>);

impl<'a, Name: Deserialize<'a>> Deserialize<'a> for Object<'a, Name> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::with_capacity(32)))
    }
}

impl<'a, Name: Deserialize<'a>> Visitor<'a> for Object<'a, Name> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(property) = map.next_entry()? {
            self.0.push(property);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(json: &str, path: &str) -> Result<Document> {
        Document::parse(json, &PartitionKeyPath::new(path).unwrap())
    }

    #[test]
    fn keeps_all_but_white_space_and_system_properties() {
        let json = r#" { "_ts": 1, "z\u0041": [1.0, 1E5, 9007199254740993], "id": "a \" bc",
            "_e\u0074ag": "x", "in": {"_ts": 2} } "#;
        assert_eq!(
            parse(json, "").unwrap().body.text().unwrap(),
            r#"{"z\u0041":[1.0,1E5,9007199254740993],"id":"a \" bc","in":{"_ts":2}}"#
        );
    }

    #[test]
    fn sees_through_escapes() {
        let document = parse(r#"{"\u0069d":"\ud83d\ude00","t\u0074l":5,"a":{"b":"\\ud800"}}"#, "/a/b").unwrap();
        assert_eq!((document.key.id(), document.ttl), ("😀", Ttl::new(5).ok()));
        assert_eq!(document.key.partition_key(), PartitionKey::String("\\ud800".into()));
    }

    #[test]
    fn names_the_cause_of_each_refusal() {
        for (json, reason) in [
            ("", "INVALID_JSON"),
            ("[]", "INVALID_JSON"),
            (r#"{"id":"a","a":{"b":1}} x"#, "INVALID_JSON"),
            (r#"{"id":"a","a":{"b":1},"c":["\ud800"]}"#, "INVALID_JSON"),
            (r#"{"id":1,"a":{"b":1}}"#, "INVALID_ID"),
            (r#"{"id":"a","\u0069d":"a","a":{"b":1}}"#, "REPEATED_PROPERTY"),
            (r#"{"id":"a","a":{"b":1,"b":1}}"#, "REPEATED_PROPERTY"),
            (r#"{"id":"a","a":5}"#, "MISSING_PARTITION_KEY"),
            (r#"{"id":"a","a":{"b":[]}}"#, "INVALID_PARTITION_KEY"),
            (r#"{"id":"a","a":{"b":1e999}}"#, "INVALID_PARTITION_KEY"),
        ] {
            assert_eq!(parse(json, "/a/b").unwrap_err().reason(), reason, "{json}");
        }
        let nested = |depth| format!(r#"{{"id":"a","b":{}{}}}"#, "[".repeat(depth), "]".repeat(depth));
        assert!(parse(&nested(limits::ITEM_DEPTH - 1), "").is_ok());
        assert_eq!(parse(&nested(limits::ITEM_DEPTH), "").unwrap_err().reason(), "ITEM_TOO_DEEP");
    }
}
