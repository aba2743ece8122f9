//! Finds the members of a stored item, mostly without parsing the rest of it.
//!
//! Searching the text for `"name":` is several times faster than parsing it. A match is a member of
//! the item itself if no inner object is open there, which the braces outside strings tell. That holds
//! while the name has one spelling and every quote begins or ends a string. Otherwise, and once many
//! names have been asked for, all members are listed.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;

use memchr::{memchr_iter, memchr2_iter, memmem::Finder};
use smallvec::SmallVec;

use super::QueryError;
use super::budget::Budget;
use crate::model::json::{self, Composite, Reader};

/// After this many searches of one item, it is cheaper to list its members.
const MAX_SEARCHES: usize = 4;

/// Beyond this, counting the braces of a dense text could take longer than listing its members once.
const MAX_SEARCHED_BYTES: usize = 64 << 10;

const MAX_SEARCHED_NAME_BYTES: usize = 128;
const MAX_FINDERS: usize = 16;

thread_local! {
    /// For the names that were last searched for. Making one takes longer than searching a small item.
    static FINDERS: RefCell<VecDeque<Finder<'static>>> = const { RefCell::new(VecDeque::new()) };
}

/// What is known of one compact JSON object.
#[derive(Default)]
pub struct Members {
    searches: Cell<usize>,
    /// Where the values lie that those have found, since paths into one member are often used together.
    found: RefCell<SmallVec<[Range<usize>; MAX_SEARCHES]>>,
    has_plain_escapes: OnceCell<bool>,
    /// Where each member's quoted name and value lie.
    listed: OnceCell<Vec<(Range<usize>, Range<usize>)>>,
}

impl Members {
    /// Of repeated names the last wins. `object` must be the same on every call.
    pub fn find<'a>(&self, object: &'a str, name: &str, budget: &Budget) -> Result<Option<&'a str>, QueryError> {
        let has_name = |value: &&Range<usize>| {
            let before = object[..value.start].strip_suffix("\":").and_then(|before| before.strip_suffix(name));
            before.is_some_and(|before| before.ends_with('"'))
        };
        if let Some(value) = self.found.borrow().iter().find(has_name).filter(|_| is_plain_name(name)) {
            return Ok(object.get(value.clone()));
        }
        self.searches.set(self.searches.get() + 1);
        if self.searches.get() <= MAX_SEARCHES
            && object.len() <= MAX_SEARCHED_BYTES
            && self.listed.get().is_none()
            && is_plain_name(name)
            && *self.has_plain_escapes.get_or_init(|| has_plain_escapes(object.as_bytes()))
        {
            let found = FINDERS.with_borrow_mut(|finders| search(object, finder(finders, name)));
            self.found.borrow_mut().extend(found.clone());
            return Ok(found.and_then(|value| object.get(value)));
        }
        let listed = self.listed.get_or_init(|| list(object));
        budget.work(listed.len() * (2 + name.len() / 8))?;
        let slice = |range: &Range<usize>| object.get(range.clone()).unwrap_or_default();
        Ok(listed.iter().rfind(|(quoted, _)| json::is_string(slice(quoted), name)).map(|(_, value)| slice(value)))
    }
}

/// Such a name can be escaped only by `\u`, and cannot be mistaken for what lies between two strings.
fn is_plain_name(name: &str) -> bool {
    (1..=MAX_SEARCHED_NAME_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-$@. ".contains(&byte))
}

/// Whether no escape stands for a quote, or for a character of a plain name.
fn has_plain_escapes(text: &[u8]) -> bool {
    memchr_iter(b'\\', text)
        .all(|offset| !matches!(text[offset + 1..], [b'"', ..] | [b'u', b'0', b'0', b'2'..=b'7', ..]))
}

/// Finds `"name":`.
fn finder<'a>(finders: &'a mut VecDeque<Finder<'static>>, name: &str) -> &'a Finder<'static> {
    let is_known = |finder: &Finder| matches!(finder.needle(), [_, inner @ .., _, _] if inner == name.as_bytes());
    let place = finders.iter().position(is_known).unwrap_or_else(|| {
        finders.truncate(MAX_FINDERS - 1);
        finders.push_front(Finder::new(&format!(r#""{name}":"#)).into_owned());
        0
    });
    &finders[place]
}

fn search(object: &str, finder: &Finder) -> Option<Range<usize>> {
    let text = object.as_bytes();
    let (mut counted, mut depth, mut found) = (0, 0, None);
    for start in finder.find_iter(text) {
        // Every object closes by the end, so the depth can be counted from whichever side is nearer.
        depth = match start - counted < text.len() - start {
            true => depth + opened_objects(&text[counted..start]),
            false => -opened_objects(&text[start..]),
        };
        counted = start;
        if depth == 1 {
            found = Some(start + finder.needle().len());
        }
    }
    found.and_then(|start| Some(start..start + Reader::new(object.get(start..)?).value().len()))
}

/// How many more objects open than close, in a text that starts outside any string.
fn opened_objects(text: &[u8]) -> isize {
    let (mut counted, mut quotes, mut opened) = (0, 0, 0);
    for brace in memchr2_iter(b'{', b'}', text) {
        quotes += memchr_iter(b'"', &text[counted..brace]).count();
        counted = brace;
        if quotes.is_multiple_of(2) {
            opened += if text[brace] == b'{' { 1 } else { -1 };
        }
    }
    opened
}

fn list(object: &str) -> Vec<(Range<usize>, Range<usize>)> {
    let mut reader = Reader::new(object);
    reader.enter();
    let next = || {
        let name = reader.next_child(Composite::Object)?;
        // The text is compact, so only a colon lies between the name and the value.
        let value_start = reader.offset();
        reader.value();
        Some((value_start.checked_sub(name.len() + 1)?..value_start - 1, value_start..reader.offset()))
    };
    std::iter::from_fn(next).collect()
}
