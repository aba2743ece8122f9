//! Cosmos DB's hash of a partition key, by which its clients name a part of a container.
//!
//! The hash is called the *effective* key. It places nothing here: a span of them is only a filter.

use bytes::BufMut;

use super::PartitionKey;

/// In version 1, only so many characters of a string count.
const SHORT_STRING: usize = 100;

/// The keys whose effective keys, in upper-case hex, lie from `start` up to but without `end`.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct KeySpan {
    pub start: String,
    /// If it is `start`, the span is that one key.
    pub end: String,
    /// Whether the container's definition asks for the first version of the hash.
    pub is_version_1: bool,
}

impl KeySpan {
    pub fn contains(&self, key: &PartitionKey) -> bool {
        let bytes = match key.components() {
            [only] if self.is_version_1 => version_1(only),
            components => components.iter().flat_map(version_2).collect(),
        };
        let effective = hex::encode_upper(bytes);
        effective == self.start || (self.start < effective && effective < self.end)
    }
}

fn tag(component: &PartitionKey) -> u8 {
    match component {
        PartitionKey::Missing | PartitionKey::List(_) => 0,
        PartitionKey::Null => 1,
        PartitionKey::Bool(value) => 2 + u8::from(*value),
        PartitionKey::Number(_) => 5,
        PartitionKey::String(_) => 8,
    }
}

/// The bytes that are hashed.
fn hashed(component: &PartitionKey, after_string: u8) -> Vec<u8> {
    let mut bytes = vec![tag(component)];
    match component {
        PartitionKey::Number(number) => bytes.put_f64_le(*number),
        PartitionKey::String(text) => bytes.extend(text.bytes().chain([after_string])),
        _ => {}
    }
    bytes
}

fn version_2(component: &PartitionKey) -> [u8; 16] {
    // Reading a slice cannot fail.
    let hash = murmur3::murmur3_x64_128(&mut &hashed(component, 0xff)[..], 0).unwrap_or_default();
    (hash & (u128::MAX >> 2)).to_be_bytes()
}

/// A 32-bit hash and then the value itself, each in bytes that sort as it does.
fn version_1(component: &PartitionKey) -> Vec<u8> {
    let short = match component {
        PartitionKey::String(text) => PartitionKey::String(text.chars().take(SHORT_STRING).collect()),
        other => other.clone(),
    };
    let hash = murmur3::murmur3_32(&mut &hashed(&short, 0)[..], 0).unwrap_or_default();
    let mut bytes = Vec::new();
    for value in [PartitionKey::Number(hash.into()), short] {
        bytes.push(tag(&value));
        match value {
            PartitionKey::Number(number) => put_sortable(&mut bytes, number),
            PartitionKey::String(text) => {
                bytes.extend(text.bytes().take(SHORT_STRING + 1).map(|byte| byte + 1));
                bytes.extend((text.len() <= SHORT_STRING).then_some(0));
            }
            _ => {}
        }
    }
    bytes
}

/// The first 8 bits, and then 7 to a byte, whose lowest bit says whether another follows.
fn put_sortable(bytes: &mut Vec<u8>, number: f64) {
    let bits = if number.is_sign_negative() { number.to_bits().wrapping_neg() } else { number.to_bits() | 1 << 63 };
    bytes.push((bits >> 56) as u8);
    let mut rest = bits << 8;
    loop {
        let seven = (rest >> 56) as u8 & 0xfe;
        rest <<= 7;
        bytes.push(seven | u8::from(rest != 0));
        if rest == 0 {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_lies_where_the_sdks_expect_it() {
        let (a, one) = ("3A5381E1114EB8D3FCC90795045B49B7", "20CD98B339BA78A5D0CF6953B87070B0");
        for (json, is_version_1, start, end) in [
            (r#""a""#, false, a, a),
            ("1", false, one, one),
            (r#"["a",1]"#, false, &format!("{a}{one}"), &format!("{a}{one}")),
            (r#"["a","b"]"#, false, a, &format!("{a}FF")),
            (r#""a""#, true, "05C1D78593652C086200", "05C1D78593652C086200"),
        ] {
            let span = KeySpan { start: start.into(), end: end.into(), is_version_1 };
            assert!(span.contains(&PartitionKey::from_json(json).unwrap()), "{json}");
            assert!(!span.contains(&PartitionKey::from_json(r#""b""#).unwrap()), "{json}");
        }
    }
}
