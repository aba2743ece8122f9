//! Checks the JSON of an item that is to be written, compacts it, and finds its key, `ttl` and absolute deadline.
//!
//! The text is never rebuilt from parsed values, so key order and every digit survive.

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;

use super::json::{self, Child, InvalidJson};
use super::{
    Error, ItemKey, PartitionKey, PropertyPath, Reason, Result, Schema, Timestamp, Ttl, limits,
    path::SYSTEM_PROPERTIES, quote,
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
        simdutf8::basic::from_utf8(&self.0).map_err(Error::damaged)
    }
}

/// A valid item that is ready to be written.
#[derive(Clone, Debug)]
pub struct Document {
    pub key: ItemKey,
    pub ttl: Option<Ttl>,
    pub expire_at: Option<Timestamp>,
    pub body: Body,
    /// What it was read by.
    pub schema: Arc<Schema>,
}

impl Document {
    /// An object where the partition key should be is refused, since the path is then likely a mistake.
    pub fn parse<'a>(json: impl Into<Cow<'a, str>>, schema: &Arc<Schema>) -> Result<Self> {
        Self::read(json.into(), schema, PartitionKey::component)
    }

    /// Takes such an object for a missing key, as Cosmos DB does. So a stored item may have one.
    pub fn parse_leniently<'a>(json: impl Into<Cow<'a, str>>, schema: &Arc<Schema>) -> Result<Self> {
        Self::read(json.into(), schema, PartitionKey::lenient_component)
    }

    fn read(json: Cow<str>, schema: &Arc<Schema>, read_component: fn(&str) -> Result<PartitionKey>) -> Result<Self> {
        if !json.trim_ascii_start().starts_with('{') {
            json::check_syntax(&json).map_err(invalid)?;
            return Err(Error::new(Reason::InvalidJson, "an item must be one JSON object"));
        }
        let properties = json::checked_children(&json).map_err(invalid)?;

        let Some(id) = only(properties.iter().copied(), "id")?.and_then(json::unquote) else {
            return Err(Error::new(Reason::InvalidId, "an item needs an `id` property that is a string"));
        };
        let ttl = only(properties.iter().copied(), "ttl")?.map(Ttl::from_json).transpose()?;
        // The id is checked alone first, so that one that is too long is not blamed on the partition key.
        ItemKey::new(&PartitionKey::Null, &id)?;
        let component = |path| value_at(&properties, path)?.map_or(Ok(PartitionKey::Missing), read_component);
        let partition_key = match &schema.key_paths[..] {
            [path] => component(path)?,
            paths => PartitionKey::list(paths.iter().map(component))?,
        };
        let key = ItemKey::new(&partition_key, &id)?;
        let expire_at = schema.expire_at_path.as_ref().map_or(Ok(None), |path| expire_at(&properties, path))?;

        let stripped = properties.iter().any(is_system).then(|| without_system_properties(&properties));
        let body = compact(stripped.map_or(json, Cow::Owned))?;
        if body.len() > limits::ITEM_BYTES {
            let message =
                format!("the item is {} bytes, over the limit of 2 MiB ({} bytes)", body.len(), limits::ITEM_BYTES);
            return Err(Error::new(Reason::ItemTooLarge, message));
        }
        Ok(Self { key, ttl, expire_at, body: Body(body.into()), schema: schema.clone() })
    }
}

/// The value of a property that may be absent, but must not be repeated.
fn only<'a>(properties: impl IntoIterator<Item = Child<'a>>, wanted: &str) -> Result<Option<&'a str>> {
    let mut found = properties.into_iter().filter(|property| json::is_string(property.quoted_name, wanted));
    let first = found.next();
    if found.next().is_some() {
        let message = format!("the property {} is repeated; keep one", quote(wanted));
        return Err(Error::new(Reason::RepeatedProperty, message));
    }
    Ok(first.map(|property| property.value))
}

fn value_at<'a>(properties: &[Child<'a>], path: &PropertyPath) -> Result<Option<&'a str>> {
    let Some((first, rest)) = path.names.split_first() else { return Ok(None) };
    let inner = |value: Option<&'a str>, name: &String| only(json::children(value.unwrap_or_default()), name);
    rest.iter().try_fold(only(properties.iter().copied(), first)?, inner)
}

/// A part of a millisecond is rounded up, so that no item expires early.
fn expire_at(properties: &[Child], path: &PropertyPath) -> Result<Option<Timestamp>> {
    let Some(json) = value_at(properties, path)?.filter(|json| *json != "null") else { return Ok(None) };
    let refusal = |rule| {
        Error::new(Reason::InvalidExpireAt, format!("the deadline at {path} must be {rule}, not {}", quote(json)))
    };
    let micros = match json.parse::<f64>() {
        Ok(seconds) if seconds * 1000.0 > Timestamp::LAST_DATE.0 as f64 => {
            return Err(refusal("in epoch seconds rather than milliseconds"));
        }
        Ok(seconds) => (seconds >= 0.0).then(|| (seconds * 1e6).round() as i64),
        Err(_) => json::unquote(json).and_then(|text| {
            let time = chrono::DateTime::parse_from_rfc3339(&text).ok()?;
            Some(time.timestamp_micros() + i64::from(time.timestamp_subsec_nanos() % 1000 > 0))
        }),
    };
    let micros = micros.ok_or_else(|| refusal("epoch seconds, RFC 3339 text with an offset, or null"))?;
    // An earlier one is as much in the past, and may not fit a protobuf timestamp.
    Ok(Some(Timestamp((micros.max(0) + 999) / 1000).min(Timestamp::LAST_DATE)))
}

fn is_system(property: &Child) -> bool {
    // They all start with an underscore, which may be escaped.
    matches!(property.quoted_name.as_bytes(), [_, b'_' | b'\\', ..])
        && SYSTEM_PROPERTIES.iter().any(|name| json::is_string(property.quoted_name, name))
}

fn without_system_properties(properties: &[Child]) -> String {
    let mut kept = String::new();
    for Child { quoted_name, value } in properties.iter().filter(|property| !is_system(property)) {
        kept.extend([if kept.is_empty() { "{" } else { "," }, quoted_name, ":", value]);
    }
    kept + "}"
}

/// Text that is compact already, and owned, is not copied.
fn compact(json: Cow<str>) -> Result<String> {
    match json::compact_well_formed(&json).map_err(invalid)? {
        Cow::Owned(compacted) => Ok(compacted),
        Cow::Borrowed(_) => Ok(json.into_owned()),
    }
}

fn invalid(error: InvalidJson) -> Error {
    let invalid = |why: &str| Error::new(Reason::InvalidJson, format!("the item is not valid JSON: {why}"));
    match error {
        InvalidJson::Malformed(why) => invalid(&why),
        InvalidJson::LoneSurrogate => invalid("a \\u escape is half of a surrogate pair"),
        InvalidJson::TooDeep => {
            Error::new(Reason::ItemTooDeep, format!("the item is nested more than {} levels deep", json::MAX_DEPTH))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(json: &str, path: &str) -> Result<Document> {
        Document::parse(json, &Arc::new(Schema::new(&[path], Some("/at"), 1).unwrap()))
    }

    #[test]
    fn keeps_all_but_white_space_and_system_properties() {
        let json = r#" { "_ts": 1, "z\u0041": [1.0, 1E5, 9007199254740993], "id": "a \" bc",
            "_e\u0074ag": "x", "in": {"_ts": 2} } "#;
        assert_eq!(
            parse(json, "/id").unwrap().body.text().unwrap(),
            r#"{"z\u0041":[1.0,1E5,9007199254740993],"id":"a \" bc","in":{"_ts":2}}"#
        );
    }

    #[test]
    fn an_integer_may_have_any_number_of_digits() {
        let json = format!(r#"{{"n":{},"id":"a","ttl":5}}"#, "7".repeat(5000));
        let document = parse(&json, "/id").unwrap();
        assert_eq!((document.body.text().unwrap(), document.key.id(), document.ttl), (&*json, "a", Ttl::new(5).ok()));
    }

    #[test]
    fn sees_through_escapes() {
        let document = parse(r#"{"\u0069d":"\ud83d\ude00","t\u0074l":5,"a":{"b":"\\ud800"}}"#, "/a/b").unwrap();
        assert_eq!((document.key.id(), document.ttl), ("😀", Ttl::new(5).ok()));
        assert_eq!(document.key.partition_key(), PartitionKey::String("\\ud800".into()));
    }

    #[test]
    fn a_path_that_leads_nowhere_is_a_missing_key() {
        for rest in ["", r#","a":"text""#, r#","a":{}"#, r#","a":[{"b":1}]"#, r#","a":{"b":{ }}"#] {
            let document = parse(&format!(r#"{{"id":"a"{rest}}}"#), "/a/b").unwrap();
            assert_eq!(document.key.partition_key(), PartitionKey::Missing, "{rest}");
        }
    }

    #[test]
    fn an_absolute_deadline_is_seconds_or_has_an_offset() {
        let read = |json: &str| parse(&format!(r#"{{"id":"a","at":{json}}}"#), "/id").map(|found| found.expire_at);
        for (json, millis) in [
            ("1777622400", 1_777_622_400_000),
            ("1.7776224e9", 1_777_622_400_000),
            ("1777622400.123", 1_777_622_400_123),
            ("1777622400.1231", 1_777_622_400_124),
            (r#""2026-05-01T08:00:00Z""#, 1_777_622_400_000),
            (r#""2026-05-01t10:00:00.0000001+02:00""#, 1_777_622_400_001),
            ("253402300799", 253_402_300_799_000),
            (r#""9999-12-31T23:59:59.9999999Z""#, 253_402_300_799_999),
        ] {
            assert_eq!(read(json).unwrap(), Some(Timestamp(millis)), "{json}");
        }
        assert_eq!(read("null").unwrap(), None);
        assert!(read("1777622400000").unwrap_err().to_string().contains("milliseconds"));
        for json in
            ["-1", "1e999", "true", "{}", r#""""#, r#""1777622400""#, r#""2026-05-01""#, r#""2026-05-01T08:00:00""#]
        {
            assert_eq!(read(json).unwrap_err().reason(), "INVALID_EXPIRE_AT", "{json}");
        }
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
            (r#"{"id":"a","a":{"b":{"c":1}}}"#, "INVALID_PARTITION_KEY"),
            (r#"{"id":"a","a":{"b":[]}}"#, "INVALID_PARTITION_KEY"),
            (r#"{"id":"a","a":{"b":1e999}}"#, "INVALID_PARTITION_KEY"),
        ] {
            assert_eq!(parse(json, "/a/b").unwrap_err().reason(), reason, "{json}");
        }
        let nested = |depth| format!(r#"{{"id":"a","b":{}{}}}"#, "[".repeat(depth), "]".repeat(depth));
        assert!(parse(&nested(limits::ITEM_DEPTH - 1), "/id").is_ok());
        assert_eq!(parse(&nested(limits::ITEM_DEPTH), "/id").unwrap_err().reason(), "ITEM_TOO_DEEP");
    }
}
