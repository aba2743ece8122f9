//! A request whose caller is known: its headers and its body.

use std::{fmt, marker::PhantomData, str::FromStr};

use bytes::Bytes;
use http::request::Parts;
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use super::route::{Route, unsupported};
use crate::{
    model::{Error, KeySpan, PartitionKey, Reason, Result, limits, quote},
    service::{Call, Catalog},
};

/// A larger body is parsed off the runtime's workers.
const INLINE_PARSE_BYTES: usize = 64 << 10;

pub struct Request<'a> {
    pub call: Call,
    pub catalog: Catalog,
    pub head: &'a Parts,
    pub route: &'a Route,
    pub body: Bytes,
}

pub fn header<'a>(head: &'a Parts, name: &str) -> Option<&'a str> {
    // Not every SDK escapes what is beyond ASCII.
    head.headers.get(name).and_then(|value| std::str::from_utf8(value.as_bytes()).ok()).filter(|text| !text.is_empty())
}

pub fn is_set(head: &Parts, name: &str) -> bool {
    header(head, name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(Reason::InvalidRequest, message)
}

pub fn crosses_partitions() -> Error {
    invalid("Cross partition query is required but disabled: give a partition key, or allow the query to cross them")
}

/// An etag without its quotes.
pub fn bare_etag(etag: &str) -> &str {
    etag.trim_start_matches("W/").trim_matches('"')
}

/// The version that an `if-match` needs to be stored, if it is not just any.
pub fn required_etag(etag: &str) -> Option<String> {
    (etag != "*").then(|| bare_etag(etag).to_owned())
}

/// Reads a key as SDKs write it: an array of its components. An empty one is the key of an item that has none.
pub fn partition_key(array: &str) -> Result<PartitionKey> {
    match serde_json::from_str::<Bounded<&RawValue, { limits::KEY_PATHS }>>(array).map(|Bounded(list)| list).as_deref()
    {
        Ok([]) => Ok(PartitionKey::Missing),
        Ok([only]) if !only.get().starts_with('[') => PartitionKey::from_json(only.get()),
        Ok(_) => PartitionKey::from_json(array),
        Err(_) => {
            let message = format!("a partition key must be a JSON array of 1 to 3 values, not {}", quote(array));
            Err(Error::new(Reason::InvalidPartitionKey, message))
        }
    }
}

impl Request<'_> {
    pub fn header(&self, name: &str) -> Option<&str> {
        header(self.head, name)
    }

    pub fn is_set(&self, name: &str) -> bool {
        is_set(self.head, name)
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: &str| text.parse().map_err(|_| invalid(format!("{name} cannot be {}", quote(text))));
        self.header(name).map(parse).transpose()
    }

    pub fn if_match(&self) -> Option<String> {
        self.header("if-match").and_then(required_etag)
    }

    pub fn wants_body(&self) -> bool {
        self.header("prefer") != Some("return=minimal")
    }

    /// Zero is the default.
    pub fn page_size(&self) -> Result<i32> {
        Ok(match self.number("x-ms-max-item-count")? {
            Some(-1) => i32::MAX,
            size => size.unwrap_or_default(),
        })
    }

    pub fn partition_key(&self) -> Result<Option<PartitionKey>> {
        self.header("x-ms-documentdb-partitionkey").map(partition_key).transpose()
    }

    /// The effective keys that it is limited to, unless that is all of them.
    pub fn span(&self) -> Option<KeySpan> {
        let bound = |name, default: &str| self.header(name).unwrap_or(default).to_ascii_uppercase();
        let (start, end) = (bound("x-ms-start-epk", ""), bound("x-ms-end-epk", "FF"));
        (!start.is_empty() || end != "FF").then_some(KeySpan { start, end, is_version_1: false })
    }

    /// Whether it is SQL that names no key, range or span.
    pub fn is_unrouted_query(&self) -> bool {
        let routes = ["x-ms-documentdb-partitionkey", "x-ms-documentdb-partitionkeyrangeid", "x-ms-end-epk"];
        self.head.method == http::Method::POST && routes.iter().all(|name| self.header(name).is_none())
    }

    pub fn may_cross_partitions(&self) -> bool {
        self.is_set("x-ms-documentdb-query-enablecrosspartition")
    }

    /// Refuses the headers that would change what a request does, if they were understood.
    pub fn check_headers(&self) -> Result<()> {
        if ["pre", "post"].iter().any(|when| self.header(&format!("x-ms-documentdb-{when}-trigger-include")).is_some())
        {
            return Err(unsupported("triggers"));
        }
        match self.header("x-ms-documentdb-partitionkeyrangeid").and_then(|id| id.rsplit(',').next()) {
            None | Some("0") => Ok(()),
            Some(other) => Err(invalid(format!("the only partition key range is 0, not {}", quote(other)))),
        }
    }

    pub fn text(&self) -> Result<&str> {
        text(&self.body)
    }

    /// Reads the body, which is `what`.
    pub async fn json<T: DeserializeOwned + Send + 'static>(&self, what: &'static str) -> Result<T> {
        let body = self.body.clone();
        self.scan(move || parse(text(&body)?, what)).await?
    }

    pub fn is_from_python(&self) -> bool {
        self.header("user-agent").is_some_and(|agent| agent.contains("azsdk-python-cosmos"))
    }

    /// Does work that takes time in proportion to the body.
    pub async fn scan<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        if self.body.len() <= INLINE_PARSE_BYTES { Ok(work()) } else { self.call.offload(self.body.len(), work).await }
    }
}

pub fn parse<'a, T: Deserialize<'a>>(json: &'a str, what: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| invalid(format!("the body is not {what}: {error}")))
}

fn text(body: &[u8]) -> Result<&str> {
    match body {
        [0x80, ..] => Err(unsupported("binary JSON: turn off the client's binary encoding")),
        [0x81, ..] => Err(unsupported("HybridRow, in which the .NET SDK sends batches and bulk writes")),
        _ => std::str::from_utf8(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body))
            .map_err(|error| invalid(format!("the body is not UTF-8: {error}"))),
    }
}

/// A JSON array that is refused as soon as it proves longer than `MOST`. Parsed, an element can take far more
/// memory than its text.
pub struct Bounded<T, const MOST: usize>(pub Vec<T>);

impl<'a, T: Deserialize<'a>, const MOST: usize> Deserialize<'a> for Bounded<T, MOST> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        struct Elements<T, const MOST: usize>(PhantomData<T>);

        impl<'a, T: Deserialize<'a>, const MOST: usize> Visitor<'a> for Elements<T, MOST> {
            type Value = Vec<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("an array")
            }

            fn visit_seq<A: SeqAccess<'a>>(self, mut array: A) -> Result<Vec<T>, A::Error> {
                let elements = std::iter::from_fn(|| array.next_element().transpose()).take(MOST + 1);
                match elements.collect::<Result<Vec<T>, _>>()? {
                    elements if elements.len() <= MOST => Ok(elements),
                    _ => Err(de::Error::custom(format_args!("an array has more than {MOST} elements"))),
                }
            }
        }

        deserializer.deserialize_seq(Elements::<T, MOST>(PhantomData)).map(Self)
    }
}
