//! Checking, compacting and reading JSON text without parsing it into a tree.
//!
//! An item must keep its key order and every digit, so it never becomes a tree of values. A
//! [`Reader`] walks the text and hands out slices of it, and only what lies on a path is opened.
//! Skipping a value takes no stack, and descending to any depth takes one pass.
//!
//! The reader is for text that is known to be valid: a stored item, or the output of [`compact`].
//! On other text its answers mean nothing, but it neither panics nor loops.

use std::borrow::Cow;
use std::cmp::Ordering;

use jiter::Jiter;
use serde_json::value::RawValue;

use super::limits;

/// The deepest nesting of arrays and objects in a value.
pub const MAX_DEPTH: usize = limits::ITEM_DEPTH;

/// How much text a [`Reader`] tries to skip at once.
const BLOCK_BYTES: usize = 32;

/// Why a text is not an acceptable JSON value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidJson {
    #[error("it is not one JSON value ({0})")]
    Malformed(String),
    #[error("it is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("it holds half of a surrogate pair")]
    LoneSurrogate,
}

/// Checks untrusted text, and returns it without the white space between its tokens.
pub fn compact(text: &str) -> Result<String, InvalidJson> {
    check_syntax(text)?;
    compact_well_formed(text).map(Cow::into_owned)
}

pub(super) fn check_syntax(text: &str) -> Result<(), InvalidJson> {
    serde_json::from_str::<&RawValue>(text).map(drop).map_err(|error| InvalidJson::Malformed(error.to_string()))
}

/// Checks the syntax of untrusted text, and returns its [`children`].
pub(super) fn checked_children(text: &str) -> Result<Vec<Child<'_>>, InvalidJson> {
    // jiter takes half of serde's time, but refuses some well-formed text, such as an integer of 5,000 digits.
    let walk = || {
        let (mut jiter, mut members, mut start) = (Jiter::new(text.as_bytes()), Vec::with_capacity(32), 0);
        let mut has_next = jiter.next_object_bytes().ok()?.is_some();
        while has_next {
            let value_start = jiter.current_index();
            jiter.next_skip().ok()?;
            let (name, value) = (text.get(start..value_start)?, text.get(value_start..jiter.current_index())?);
            let quoted_name = name.trim_matches(|character| character != '"');
            members.push(Child { quoted_name, value: value.trim_ascii_start() });
            start = jiter.current_index();
            has_next = jiter.next_key_bytes().ok()?.is_some();
        }
        jiter.finish().ok().map(|()| members)
    };
    walk().map_or_else(|| check_syntax(text).map(|()| children(text).collect()), Ok)
}

/// Like [`compact`], for text whose syntax the caller has checked. It still checks the depth, and
/// that each `\u` escape is a whole character, because the parser checks neither in a value that it
/// skips.
pub(super) fn compact_well_formed(text: &str) -> Result<Cow<'_, str>, InvalidJson> {
    if is_plainly_compact(text.as_bytes()) {
        return Ok(Cow::Borrowed(text));
    }
    let mut output = String::with_capacity(text.len());
    let (mut copied, mut offset, mut depth) = (0, 0, 0_usize);
    while let Some(byte) = text.as_bytes().get(offset) {
        let start = offset;
        offset += 1;
        match byte {
            b'"' => {
                let has_unicode_escape;
                (offset, has_unicode_escape) = string_end(text, offset);
                if has_unicode_escape && text.get(start..offset).and_then(unquote).is_none() {
                    return Err(InvalidJson::LoneSurrogate);
                }
            }
            b'[' | b'{' if depth == MAX_DEPTH => return Err(InvalidJson::TooDeep),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b' ' | b'\t' | b'\r' | b'\n' => {
                if copied < start {
                    output.push_str(&text[copied..start]);
                }
                copied = offset;
            }
            _ => {}
        }
    }
    output.push_str(&text[copied..]);
    Ok(Cow::Owned(output))
}

/// True only of well-formed text that compacting would neither change nor refuse, as most items are. It does not
/// follow the strings, so the compiler can vectorize it: a space outside them lies at an end, or next to punctuation.
fn is_plainly_compact(text: &[u8]) -> bool {
    // Setting the bit 0x20 turns a square bracket into a brace.
    let opens = |byte: u8| byte | 0x20 == b'{';
    let is_punctuation = |byte: u8| opens(byte) | (byte | 0x20 == b'}') | (byte == b',') | (byte == b':');
    let is_doubtful = |one: u8, next: u8| {
        (one < b' ')
            | (one == b'\\') & (next == b'u')
            | (one == b' ') & is_punctuation(next)
            | is_punctuation(one) & (next == b' ')
    };
    if !matches!(text, [first, .., last] if *first > b' ' && *last > b' ') {
        return false;
    }
    let mut opened = 0;
    // The count of one block fits in a byte.
    text.chunks(128).zip(text[1..].chunks(128)).all(|(ones, nexts)| {
        let add = |(doubts, count): (u8, u8), (&one, &next)| {
            (doubts | u8::from(is_doubtful(one, next)), count.wrapping_add(opens(one).into()))
        };
        let (doubts, count) = ones.iter().zip(nexts).fold((0, 0), add);
        opened += usize::from(count);
        doubts == 0 && opened <= MAX_DEPTH
    })
}

/// From an offset just after a string's opening quote, returns the offset just after its closing
/// quote, and whether the string has a `\u` escape.
#[inline]
fn string_end(text: &str, mut offset: usize) -> (usize, bool) {
    let bytes = text.as_bytes();
    let mut has_unicode_escape = false;
    while let Some(distance) = bytes.get(offset..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        offset += distance;
        if bytes[offset] == b'"' {
            return (offset + 1, has_unicode_escape);
        }
        has_unicode_escape |= bytes.get(offset + 1) == Some(&b'u');
        offset += 2;
    }
    (bytes.len(), has_unicode_escape)
}

/// The JSON text of a string.
pub fn quote(string: &str) -> String {
    serde_json::to_string(string).unwrap_or_default()
}

/// The string that a JSON text stands for, if it is one.
pub fn unquote(json: &str) -> Option<Cow<'_, str>> {
    let inner = json.strip_prefix('"')?.strip_suffix('"')?;
    if memchr::memchr(b'\\', inner.as_bytes()).is_some() {
        serde_json::from_str(json).ok().map(Cow::Owned)
    } else {
        Some(Cow::Borrowed(inner))
    }
}

/// Whether a JSON text stands for this string. Most that do not are told by their first byte.
#[inline]
pub fn is_string(json: &str, string: &str) -> bool {
    let first = string.as_bytes().first().unwrap_or(&b'"');
    json.as_bytes().get(1).is_some_and(|byte| byte == first || *byte == b'\\')
        && unquote(json).as_deref() == Some(string)
}

/// A member of an object or an element of an array.
#[derive(Clone, Copy, Debug)]
pub struct Child<'a> {
    /// The member's name as written, quotes included. Empty for an element.
    pub quoted_name: &'a str,
    pub value: &'a str,
}

impl<'a> Child<'a> {
    pub fn name(&self) -> Cow<'a, str> {
        unquote(self.quoted_name).unwrap_or_default()
    }
}

/// The children of an object or array, in order and with any repeated names. A scalar has none.
pub fn children(json: &str) -> impl Iterator<Item = Child<'_>> {
    let mut reader = Reader::new(json);
    let container = reader.enter();
    std::iter::from_fn(move || {
        let quoted_name = reader.next_child(container?)?;
        let value = reader.value();
        Some(Child { quoted_name, value })
    })
}

/// The value of an object's member. Of repeated names, the last wins.
pub fn member<'a>(object: &'a str, name: &str) -> Option<&'a str> {
    let named = children(object).filter(|child| is_string(child.quoted_name, name));
    named.last().map(|child| child.value)
}

/// A kind of value that has children.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Composite {
    Array,
    Object,
}

/// A position in JSON text, which only moves forward.
#[derive(Debug)]
pub struct Reader<'a> {
    text: &'a str,
    offset: usize,
}

impl<'a> Reader<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, offset: 0 }
    }

    /// How many bytes have been read.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Steps into the next value if it is an array or object, and otherwise stays before it.
    pub fn enter(&mut self) -> Option<Composite> {
        let composite = match self.peek()? {
            b'[' => Composite::Array,
            b'{' => Composite::Object,
            _ => return None,
        };
        self.offset += 1;
        Some(composite)
    }

    /// Steps to the value of the next child and returns its quoted name, which is empty in an
    /// array. After the last child it steps out of the parent and returns `None`.
    pub fn next_child(&mut self, parent: Composite) -> Option<&'a str> {
        match self.peek()? {
            b']' | b'}' => {
                self.offset += 1;
                return None;
            }
            b',' => self.offset += 1,
            _ => {}
        }
        if parent == Composite::Array {
            return Some("");
        }
        let name = self.value();
        if self.peek()? == b':' {
            self.offset += 1;
        }
        Some(name)
    }

    /// Steps over the next value and returns its text.
    pub fn value(&mut self) -> &'a str {
        let Some(first) = self.peek() else { return "" };
        let start = self.offset;
        self.offset += 1;
        match first {
            b'"' => self.leave_string(),
            b'[' | b'{' => self.leave(),
            _ => {
                let is_scalar = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
                self.offset += self.rest().iter().take_while(is_scalar).count();
            }
        }
        self.text.get(start..self.offset).unwrap_or_default()
    }

    /// Whether the array or object that the reader is in has a child left.
    pub fn has_child(&mut self) -> bool {
        !matches!(self.peek(), None | Some(b']' | b'}'))
    }

    /// From just inside an array, steps over `count` elements, or over all if it has fewer, and
    /// returns how many that was.
    pub fn skip_elements(&mut self, count: usize) -> usize {
        if !self.has_child() {
            return 0;
        }
        let mut commas = 0;
        while commas < count {
            if count - commas > BLOCK_BYTES
                && let Some(found) = self.skip_flat_block()
            {
                commas += found;
                continue;
            }
            match self.peek() {
                // No comma follows the last element.
                None | Some(b']' | b'}') => return commas + 1,
                Some(b',') => (self.offset, commas) = (self.offset + 1, commas + 1),
                // A block can end inside a number, and then this steps over the rest of it.
                Some(_) => _ = self.value(),
            }
        }
        count
    }

    /// Steps over the remaining children of the array or object that the reader is in, and out of it.
    pub fn leave(&mut self) {
        while self.skip_flat_block().is_some() {}
        let mut depth = 1_usize;
        while depth > 0
            && let Some(byte) = self.text.as_bytes().get(self.offset)
        {
            self.offset += 1;
            match byte {
                b'"' => self.leave_string(),
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth -= 1,
                _ => {}
            }
        }
    }

    fn rest(&self) -> &'a [u8] {
        self.text.as_bytes().get(self.offset..).unwrap_or_default()
    }

    fn peek(&mut self) -> Option<u8> {
        while self.rest().first()?.is_ascii_whitespace() {
            self.offset += 1;
        }
        self.rest().first().copied()
    }

    fn leave_string(&mut self) {
        (self.offset, _) = string_end(self.text, self.offset);
    }

    /// Steps over the next block of text and counts its commas, unless it has a quote or a bracket.
    /// This makes long runs of numbers cheap to skip.
    fn skip_flat_block(&mut self) -> Option<usize> {
        let block = self.rest().first_chunk::<BLOCK_BYTES>()?;
        // Setting the bit 0x20 turns a square bracket into a brace.
        let nests = |byte: u8| (byte == b'"') | (byte | 0x20 == b'{') | (byte | 0x20 == b'}');
        // Neither loop exits early, so that the compiler can vectorize them.
        if block.iter().fold(false, |found, byte| found | nests(*byte)) {
            return None;
        }
        self.offset += BLOCK_BYTES;
        Some(block.iter().map(|byte| u8::from(*byte == b',')).sum::<u8>().into())
    }
}

/// The value of a JSON number: exact if it is whole and fits, and otherwise the nearest double.
#[derive(Clone, Copy, Debug)]
pub enum Number {
    Integer(i128),
    /// Infinite for a text such as `1e999`.
    Float(f64),
}

impl Number {
    /// Reads a valid JSON text, if it is a number. `60`, `60.0` and `6e1` are the same integer.
    pub fn parse(json: &str) -> Option<Self> {
        if !json.starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
            return None;
        }
        match json.parse().ok().or_else(|| whole_value(json)) {
            Some(integer) => Some(Self::Integer(integer)),
            None => json.parse().ok().map(Self::Float),
        }
    }

    pub fn to_float(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Float(float) => float,
        }
    }

    /// The JSON text, or `None` for an infinity or not-a-number, which JSON cannot hold.
    pub fn to_json(self) -> Option<String> {
        const EXACT_BELOW: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
        match self {
            Self::Integer(integer) => Some(integer.to_string()),
            Self::Float(float) if !float.is_finite() => None,
            Self::Float(float) if float.fract() == 0.0 && float.abs() < EXACT_BELOW => Some((float as i64).to_string()),
            Self::Float(float) => serde_json::to_string(&float).ok(),
        }
    }

    /// Applies `exact` to two integers, and `approximate` to anything else or if that fails.
    pub fn combine(self, other: Self, exact: fn(i128, i128) -> Option<i128>, approximate: fn(f64, f64) -> f64) -> Self {
        if let (Self::Integer(left), Self::Integer(right)) = (self, other)
            && let Some(result) = exact(left, right)
        {
            return Self::Integer(result);
        }
        Self::Float(approximate(self.to_float(), other.to_float()))
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, i128::checked_add, |left, right| left + right)
    }

    pub fn divided_by(self, other: Self) -> Self {
        let exact = |left: i128, right| (left.checked_rem(right)? == 0).then(|| left / right);
        self.combine(other, exact, |left, right| left / right)
    }

    /// The nearest double and the distance from it. These pairs order as the numbers do.
    pub fn split(self) -> (f64, i128) {
        // Adding zero turns a negative zero into the positive one.
        let nearest = self.to_float() + 0.0;
        match self {
            Self::Integer(integer) => (nearest, integer - nearest as i128),
            Self::Float(_) => (nearest, 0),
        }
    }

    pub fn compare(self, other: Self) -> Ordering {
        let (left, right) = (self.split(), other.split());
        left.0.total_cmp(&right.0).then(left.1.cmp(&right.1))
    }
}

/// The integer that a number written with a fraction or an exponent stands for, if any.
fn whole_value(json: &str) -> Option<i128> {
    let (mantissa, exponent) = json.split_once(['e', 'E']).unwrap_or((json, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let fraction = fraction.trim_end_matches('0');
    let scale = exponent.parse::<i64>().ok()?;
    let scale = scale.checked_sub(fraction.len() as i64)?;
    if scale < 0 && !fraction.is_empty() {
        return None;
    }
    let digits: i128 = [whole, fraction].concat().parse().ok()?;
    let power = 10_i128.checked_pow(scale.unsigned_abs().try_into().ok()?)?;
    if scale < 0 { (digits % power == 0).then(|| digits / power) } else { digits.checked_mul(power) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compact_keeps_every_token_as_written() {
        let text = " { \"a b\" : [ 1.0 , 1E5, 1e999, \"\\u00e9 é\\\\\" ] }\n";
        let expected = r#"{"a b":[1.0,1E5,1e999,"\u00e9 é\\"]}"#;
        assert_eq!(compact(text).as_deref(), Ok(expected));
    }

    #[test]
    fn white_space_goes_wherever_it_is() {
        let long = quote(&"a b".repeat(40));
        let tokens = ["{", &long, ":", "[", "1", ",", r#""x""#, ",", "{", "}", "]", ",", &long, ":", "null", "}"];
        assert!(is_plainly_compact(tokens.concat().as_bytes()));
        for (place, space) in (0..=tokens.len()).flat_map(|place| [" ", "  ", "\t", "\r\n"].map(|space| (place, space)))
        {
            let text = [&tokens[..place], &[space], &tokens[place..]].concat().concat();
            assert_eq!(compact(&text), Ok(tokens.concat()), "{text}");
        }
    }

    #[test]
    fn compact_refuses_what_an_item_may_not_hold() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(compact(&nested(MAX_DEPTH)).is_ok());
        assert_eq!(compact(&nested(MAX_DEPTH + 1)), Err(InvalidJson::TooDeep));
        assert_eq!(compact(&nested(100_000)), Err(InvalidJson::TooDeep));
        assert_eq!(compact(r#"["\ud800"]"#), Err(InvalidJson::LoneSurrogate));
        for text in ["", "1 2", "01", "{a:1}", "[1,]", "NaN", "\"\n\""] {
            let result = compact(text);
            assert!(matches!(result, Err(InvalidJson::Malformed(_))), "{text}");
        }
    }

    #[test]
    fn members_are_found_by_their_decoded_name_and_the_last_wins() {
        let object = r#"{"a":1,"b":["]\"}",{}],"\u0061":{"c":2}}"#;
        assert_eq!(member(object, "a"), Some(r#"{"c":2}"#));
        assert_eq!(member(object, "b"), Some(r#"["]\"}",{}]"#));
        assert_eq!(member(object, "c"), None);
    }

    #[test]
    fn elements_are_skipped_across_block_boundaries() {
        let flat = format!("[{}]", ["7"; 3 * BLOCK_BYTES].join(","));
        for odd_one in ["1", r#""],\"[""#, r#"{"a":[1,2]}"#, &flat] {
            for odd_index in 0..BLOCK_BYTES {
                let mut elements: Vec<_> = (0..4 * BLOCK_BYTES).map(|index| index.to_string()).collect();
                elements[odd_index] = odd_one.to_owned();
                let text = format!("[{}]true", elements.join(","));
                for count in [0, odd_index, odd_index + 1, elements.len() - 1, elements.len(), usize::MAX] {
                    let mut reader = Reader::new(&text);
                    reader.enter();
                    assert_eq!(reader.skip_elements(count), count.min(elements.len()));
                    if let Some(element) = elements.get(count) {
                        assert_eq!(reader.value(), element);
                    }
                    reader.leave();
                    assert_eq!(reader.value(), "true");
                }
            }
        }
    }

    #[test]
    fn reading_broken_text_ends() {
        for text in ["{", "[,", "{\"a", "[\"\\", "[é", "{:::", "[[[", "{\"a\":"] {
            assert!(children(text).count() <= text.len(), "{text}");
        }
    }

    #[test]
    fn numbers_compare_by_value() {
        let ascending: [&[&str]; 9] = [
            &["-1e999"],
            &["-1.5", "-15e-1"],
            &["0", "-0", "-0.0", "0e999", "-1e-999"],
            &["60", "60.0", "6e1", "0.6E+2", "600e-1"],
            &["9007199254740992"],
            &["9007199254740993", "9007199254740993.0"],
            &["18446744073709551614"],
            &["18446744073709551615", "1.8446744073709551615e19"],
            &["1e999", "1e99999999999999999999"],
        ];
        let ranked = || {
            let ranks = ascending.iter().enumerate();
            ranks.flat_map(|(rank, texts)| texts.iter().map(move |text| (rank, *text)))
        };
        for (left_rank, left) in ranked() {
            for (right_rank, right) in ranked() {
                let [first, second] = [left, right].map(|text| Number::parse(text).unwrap());
                let expected = left_rank.cmp(&right_rank);
                assert_eq!(first.compare(second), expected, "{left} {right}");
            }
        }
    }
}
