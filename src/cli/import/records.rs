//! Cutting a stream of JSON into records, in bounded memory.
//!
//! The input is any run of objects, arrays of objects, and [`WRAPPERS`] such as `{"Documents": [...]}`,
//! so JSON Lines is one case of it. The JSON parser finds where a well-formed record ends. Only
//! after a broken one does the layout count: see [`Records::skip_broken`].

use std::{
    fmt,
    io::{self, Read},
};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use serde::de::IgnoredAny;

use crate::model::json::{self, Composite, Reader};

/// The longest record, which allows for the largest item when it is pretty-printed.
const RECORD_BYTES: usize = 16 << 20;
const CHUNK_BYTES: usize = 64 << 10;
/// A wrapper's array must start within this many bytes.
const WRAPPER_BYTES: usize = 1 << 10;
/// Lines that were each cut short can look like one nested record. Parsing all the rest for each would take quadratic
/// time, so after this many attempts a record among them must end on its own line.
const MOST_REREADS: usize = 16;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// An object that a tool puts around an array of records.
#[derive(PartialEq, Eq)]
struct Wrapper {
    /// The name of the array, quoted as the others are.
    array: &'static str,
    /// What the tool may write beside it.
    others: &'static [&'static str],
}

/// A reply of Cosmos DB's REST API.
const COSMOS_DB: Wrapper = Wrapper { array: r#""Documents""#, others: &[r#""_rid""#, r#""_count""#] };
/// An array that has been through Windows PowerShell's `ConvertTo-Json`.
const POWERSHELL: Wrapper = Wrapper { array: r#""value""#, others: &[r#""Count""#] };
/// A reply to a scan or a query.
const DYNAMODB: Wrapper = Wrapper {
    array: r#""Items""#,
    others: &[
        r#""Count""#,
        r#""ScannedCount""#,
        r#""ConsumedCapacity""#,
        r#""LastEvaluatedKey""#,
        r#""NextToken""#,
        r#""ResponseMetadata""#,
    ],
};
const WRAPPERS: [&Wrapper; 3] = [&COSMOS_DB, &POWERSHELL, &DYNAMODB];

/// Where a record starts. All count from 1, and columns count bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    record: u64,
    line: u64,
    column: u64,
}

impl fmt::Display for Position {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "record {} (line {}, column {})", self.record, self.line, self.column)
    }
}

pub struct Record {
    pub position: Position,
    /// One well-formed object, or why there is none.
    pub json: Result<String, Broken>,
}

#[derive(Debug)]
pub struct Broken {
    pub why: String,
    /// What was passed over, up to the length of the longest record.
    pub text: Vec<u8>,
}

impl Broken {
    fn without_text(why: &str) -> Self {
        Self { why: why.to_owned(), text: Vec::new() }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Within {
    Nothing,
    Array,
    Wrapper(&'static Wrapper),
}

pub struct Records<R> {
    input: DecodeReaderBytes<R, Vec<u8>>,
    buffer: Vec<u8>,
    /// Where the unread part of `buffer` starts, and its position.
    start: usize,
    position: Position,
    /// The column of the present line's first byte that is not white space, once that is read.
    margin: Option<u64>,
    within: Within,
    /// The last line that a failed parse has read.
    last_failed_line: u64,
    /// How many records in a row have failed to parse, each of which began before that line.
    failure_count: usize,
}

impl<R: Read> Records<R> {
    pub fn new(input: R) -> Self {
        Self {
            // Bad UTF-8 passes through, so that its record is refused and not changed.
            input: DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input),
            buffer: Vec::new(),
            start: 0,
            position: Position { record: 1, line: 1, column: 1 },
            margin: None,
            within: Within::Nothing,
            last_failed_line: 0,
            failure_count: 0,
        }
    }

    pub fn next(&mut self) -> io::Result<Option<Record>> {
        loop {
            let first = self.peek()?;
            let position = self.position;
            let json = match (first, self.within) {
                (None, Within::Nothing) => return Ok(None),
                (None, _) => {
                    self.within = Within::Nothing;
                    Err(Broken::without_text("the input ends inside an array, so it may be cut short"))
                }
                (Some(b' ' | b'\t' | b'\r' | b'\n' | b','), _) => {
                    self.advance(1);
                    continue;
                }
                (Some(b'['), Within::Nothing) => {
                    self.within = Within::Array;
                    self.advance(1);
                    continue;
                }
                (Some(b']'), Within::Array | Within::Wrapper(_)) => {
                    self.advance(1);
                    match std::mem::replace(&mut self.within, Within::Nothing) {
                        Within::Wrapper(wrapper) if !self.leave_wrapper(wrapper)? => Err(Broken::without_text(
                            "the wrapper does not close after its array, so the input may be damaged",
                        )),
                        _ => continue,
                    }
                }
                // Concatenated files may each start with a byte-order mark.
                _ if self.unread().starts_with(BYTE_ORDER_MARK) => {
                    self.start += BYTE_ORDER_MARK.len();
                    continue;
                }
                _ => {
                    let measured = self.measure()?;
                    if let Some((wrapper, length)) = self.wrapper_opening(measured.as_ref().ok().copied()) {
                        self.within = Within::Wrapper(wrapper);
                        self.advance(length);
                        continue;
                    }
                    self.take(measured)?
                }
            };
            self.position.record += 1;
            return Ok(Some(Record { position, json }));
        }
    }

    /// The length of the object that comes next, all of which is then in the buffer.
    fn measure(&mut self) -> io::Result<Result<usize, String>> {
        if !self.unread().starts_with(b"{") {
            return Ok(Err("expected a JSON object".to_owned()));
        }
        let line = self.position.line;
        let failures = if line < self.last_failed_line { self.failure_count } else { 0 };
        loop {
            let end = (failures >= MOST_REREADS).then(|| memchr::memchr(b'\n', self.unread())).flatten();
            let text = &self.unread()[..end.unwrap_or(self.unread().len())];
            let mut values = serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>();
            let Some(Err(error)) = values.next() else { return Ok(Ok(values.byte_offset())) };
            self.last_failed_line = self.last_failed_line.max(line + error.line() as u64 - 1);
            self.failure_count = failures + 1;
            let held = self.unread().len();
            // The parser reports a number that the buffer's end cuts short as invalid, not as unfinished.
            let is_cut =
                end.is_none() && (error.is_eof() || self.unread().last().is_some_and(|last| b"+-.eE".contains(last)));
            if is_cut && held >= RECORD_BYTES {
                return Ok(Err("the record is over 16 MiB, and an item's limit is 2 MiB".to_owned()));
            }
            // Doubling keeps the parsing of a long record linear.
            if !is_cut || !self.fill(if held < CHUNK_BYTES { 1 } else { held.min(RECORD_BYTES - held) })? {
                // Its position counts from the start of the record, and may lie in the next one.
                let error = error.to_string();
                return Ok(Err(format!("not valid JSON: {}", error.split(" at line ").next().unwrap_or_default())));
            }
        }
    }

    fn take(&mut self, measured: Result<usize, String>) -> io::Result<Result<String, Broken>> {
        // Text after an object on its line means that a stray brace may have ended it early.
        let stands_alone = |length: usize| {
            let next = self.unread()[length..].iter().find(|byte| !b" \t\r,".contains(byte));
            self.within != Within::Nothing || next.is_none_or(|next| b"\n{[\xef".contains(next))
        };
        let why = match measured {
            Ok(length) if stands_alone(length) => {
                let text = String::from_utf8(self.unread()[..length].to_vec());
                self.advance(length);
                let why = "not valid UTF-8; save the file in that encoding";
                return Ok(text.map_err(|error| Broken { why: why.to_owned(), text: error.into_bytes() }));
            }
            Ok(_) => "not valid JSON: text follows the object".to_owned(),
            Err(why) => why,
        };
        let (first_line, (last, text)) = (self.position.line, self.skip_broken()?);
        let why = match (last.line == first_line, self.within) {
            (true, Within::Nothing) => why,
            _ => format!("{why} (skipped up to line {}, column {})", last.line, last.column),
        };
        Ok(Err(Broken { why, text }))
    }

    /// The wrapper that comes next, if any, and its length up to its first record. `whole` is the length of
    /// the object, if it is well-formed and not too long to hold.
    fn wrapper_opening(&self, whole: Option<usize>) -> Option<(&'static Wrapper, usize)> {
        let object = &self.unread()[..whole.unwrap_or(self.unread().len())];
        let head = &object[..object.len().min(WRAPPER_BYTES)];
        let first = head.strip_prefix(b"{").filter(|_| self.within == Within::Nothing)?.trim_ascii_start();
        WRAPPERS.into_iter().find_map(|wrapper| {
            // This settles it for nearly every record.
            [wrapper.array].iter().chain(wrapper.others).find(|name| first.starts_with(name.as_bytes()))?;
            let mut reader = Reader::new(head.utf8_chunks().next()?.valid());
            reader.enter()?;
            loop {
                match reader.next_child(Composite::Object)? {
                    name if name == wrapper.array => break,
                    name if wrapper.others.contains(&name) => reader.value(),
                    _ => return None,
                };
            }
            reader.enter().filter(|found| *found == Composite::Array)?;
            let is_wrapper = match whole {
                Some(_) => wrapper.is_all_of(&String::from_utf8_lossy(object)),
                // Items often have a `value` or `Items`, and what is nested in a broken item is no record.
                None => *wrapper == COSMOS_DB || object.len() >= RECORD_BYTES,
            };
            is_wrapper.then(|| (wrapper, reader.offset()))
        })
    }

    /// Passes what follows a wrapper's array, such as `, "_count": 2}`, if it holds no more items.
    fn leave_wrapper(&mut self, wrapper: &Wrapper) -> io::Result<bool> {
        let (mut strings, mut is_value) = (Strings::default(), false);
        while let Some(byte) = self.peek()? {
            let is_structure = strings.is_outside(byte);
            let length = match byte {
                b'{' if is_structure && is_value && *wrapper == DYNAMODB => self.measure()?.ok(),
                b'{' | b'[' if is_structure => None,
                _ => Some(1),
            };
            let Some(length) = length else { break };
            self.advance(length);
            if is_structure && byte == b'}' {
                return Ok(true);
            }
            is_value = byte == b':' || is_value && byte.is_ascii_whitespace();
        }
        Ok(false)
    }

    /// Passes a broken record, and returns the position of its last byte, and its text.
    ///
    /// Its brackets cannot be trusted, so it ends before the next line that is indented no deeper
    /// and starts something new. That keeps the objects nested in it from being taken for items.
    /// Only where an array's records share a line are brackets counted.
    fn skip_broken(&mut self) -> io::Result<(Position, Vec<u8>)> {
        let (first, in_array) = (self.position, self.within != Within::Nothing);
        let (margin, shares_line) = (self.margin.unwrap_or(first.column), self.margin.is_some());
        let (mut last, mut previous, mut depth, mut strings) = (first, b' ', 0_u64, Strings::default());
        let mut text = Vec::new();
        while let Some(byte) = self.peek()? {
            let is_structure = strings.is_outside(byte);
            let kept = (text.len() < RECORD_BYTES).then_some(byte);
            if byte.is_ascii_whitespace() {
                text.extend(kept);
                self.advance(1);
                continue;
            }
            let Position { line, column, .. } = self.position;
            let starts_anew = line > first.line
                && self.margin.is_none()
                && match byte {
                    b']' => in_array && column <= margin,
                    b'}' | b'"' | b',' => false,
                    _ => column <= margin,
                };
            let counts = in_array && is_structure && (shares_line || line == first.line);
            let is_over = match (depth, byte) {
                (0, b',' | b']') | (1, b']') => counts && (depth == 0 || previous == b'}'),
                (1, b'{') => counts && previous == b',',
                _ => false,
            };
            if self.position != first && (starts_anew || is_over) {
                break;
            }
            match byte {
                b'{' | b'[' if is_structure => depth += 1,
                b'}' | b']' if is_structure => depth = depth.saturating_sub(1),
                _ => {}
            }
            (last, previous) = (self.position, byte);
            text.extend(kept);
            self.advance(1);
        }
        Ok((last, text))
    }

    fn unread(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        if self.unread().is_empty() {
            self.fill(1)?;
        }
        Ok(self.unread().first().copied())
    }

    /// Reads `wanted` bytes or more, unless the input ends, and says whether there were any.
    fn fill(&mut self, wanted: usize) -> io::Result<bool> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let (held, mut chunk) = (self.buffer.len(), vec![0; CHUNK_BYTES]);
        while self.buffer.len() < held + wanted {
            match self.input.read(&mut chunk)? {
                0 => break,
                length => self.buffer.extend_from_slice(&chunk[..length]),
            }
        }
        Ok(self.buffer.len() > held)
    }

    fn advance(&mut self, length: usize) {
        let mut passed = &self.buffer[self.start..self.start + length];
        if let Some(end) = memchr::memrchr(b'\n', passed) {
            self.position.line += memchr::memchr_iter(b'\n', passed).count() as u64;
            (passed, self.position.column, self.margin) = (&passed[end + 1..], 1, None);
        }
        let indent = || passed.iter().position(|byte| !byte.is_ascii_whitespace());
        self.margin = self.margin.or_else(|| Some(self.position.column + indent()? as u64));
        self.position.column += passed.len() as u64;
        self.start += length;
    }
}

impl Wrapper {
    /// Whether a well-formed object that starts as this wrapper does is one, and not an item.
    fn is_all_of(&self, object: &str) -> bool {
        let others: Vec<_> = json::children(object).filter(|member| member.quoted_name != self.array).collect();
        match *self == COSMOS_DB {
            true => others.iter().all(|member| member.name().starts_with('_')),
            false => {
                others.iter().all(|member| self.others.contains(&member.quoted_name))
                    && (*self == DYNAMODB || !others.is_empty())
            }
        }
    }
}

/// Follows the quotes of text that may not be JSON. No string runs past its line.
#[derive(Default)]
struct Strings {
    inside: bool,
    escaped: bool,
}

impl Strings {
    fn is_outside(&mut self, byte: u8) -> bool {
        let escaped = std::mem::take(&mut self.escaped);
        match byte {
            b'\n' => self.inside = false,
            b'"' if !escaped => self.inside = !self.inside,
            b'\\' => self.escaped = self.inside && !escaped,
            _ => {}
        }
        !self.inside
    }
}

#[cfg(test)]
mod tests;
