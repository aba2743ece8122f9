//! The values under which an item is found in the secondary indexes.
//!
//! A value is the index's id, and then one *component* for each of its paths. A component is the start of the
//! encoding by which `ORDER BY` sorts, so entries are in that order as far as their components are *exact*. A
//! string that is too long, an array or an object is cut short, and a digest then tells it from the others.
//!
//! Stored data depends on these bytes, so they must never change.

use sha2::{Digest, Sha256};
use smallvec::{SmallVec, smallvec};

use super::QueryError;
use super::budget::Budget;
use super::item::{ItemView, PROPERTIES_WITHOUT_BODY, Stored};
use super::members::Members;
use super::order::{self, Tag};
use crate::model::{
    self, Body, Error, Header, IndexPath, PathStep, Reason, SecondaryIndex, Settings, json, limits, quote,
};

/// How much of a string's encoding a component keeps. Eight such and the longest key fit an index of PostgreSQL.
pub(super) const EXACT_BYTES: usize = 96;
const DIGEST_BYTES: usize = 16;
/// No byte of a string's encoding is this high, so a cut string sorts after the one that ends there.
const CUT: u8 = u8::MAX;
/// A smaller one is as quick to parse again.
const LARGE_OBJECT_BYTES: usize = 512;

/// What an item has in the maintained indexes of its shard.
#[derive(Default)]
pub struct Entries {
    /// In order.
    pub values: Vec<Vec<u8>>,
    /// The indexes that cannot hold the item, and why. It has no value in those.
    pub refusals: Vec<(u8, Error)>,
}

impl Entries {
    /// If an index needs the body and that is empty, the item is taken to be damaged.
    pub fn of(settings: &Settings, header: &Header, body: &Body) -> Self {
        Self::in_indexes(settings.maintained_indexes(), settings, header, body)
    }

    /// The same in only some of the indexes.
    pub fn in_indexes<'a>(
        indexes: impl Iterator<Item = &'a SecondaryIndex>,
        settings: &Settings,
        header: &Header,
        body: &Body,
    ) -> Self {
        let mut entries = Self::default();
        let view = ItemView::of_item(Stored::Parts(settings, header, body), Self::need_body(settings), None).ok();
        let mut parents = Parents::default();
        for index in indexes {
            match view.as_ref().filter(|_| !body.0.is_empty() || !reads_body(index)) {
                None => entries.values.push(damaged_value(index.id)),
                Some(view) => entries
                    .refusals
                    .extend(add(index, view, &mut parents, &mut entries.values).err().map(|error| (index.id, error))),
            }
        }
        entries.values.sort_unstable();
        entries
    }

    /// How many times a body may be parsed for them, beside the once that all paths share.
    pub fn parse_count(settings: &Settings) -> usize {
        let paths = settings.maintained_indexes().flat_map(|index| &index.definition.paths);
        paths.map(|path| path.steps.len().saturating_sub(1)).sum()
    }

    pub fn need_body(settings: &Settings) -> bool {
        settings.maintained_indexes().any(reads_body)
    }

    /// Whether a write that leaves the body as it is can change them.
    pub fn follow_touches(settings: &Settings) -> bool {
        let mut paths = settings.maintained_indexes().flat_map(|index| &index.definition.paths);
        paths.any(|path| path.starts_with_one_of(&["_ts", "_etag"]))
    }
}

/// Where an index has the items whose body could not be read. Every query that uses the index looks there.
pub fn damaged_value(id: u8) -> Vec<u8> {
    vec![id, Tag::End as u8]
}

/// The values that a unique index takes to be the same as this one. As in Cosmos DB, a missing property is a
/// null. That is not so in an index with an array, where an item with no element takes no value at all.
pub fn equivalents(paths: &[IndexPath], value: &[u8]) -> Vec<Vec<u8>> {
    let (mut all, mut place, has_array) = (vec![value.to_vec()], 1, paths.iter().any(IndexPath::has_array));
    for path in paths {
        let tag = value.get(place).copied().unwrap_or(Tag::End as u8);
        if tag == Tag::End as u8 || (tag == Tag::Undefined as u8 && path.has_array()) {
            return Vec::new();
        }
        if !has_array && (tag == Tag::Undefined as u8 || tag == Tag::Null as u8) {
            let count = all.len();
            all.extend_from_within(..);
            all[count..].iter_mut().for_each(|other| other[place] = Tag::Undefined as u8 + Tag::Null as u8 - tag);
        }
        place += length(&value[place..], 1);
    }
    all
}

/// The length of the first `count` components.
pub fn length(components: &[u8], count: usize) -> usize {
    let end = (0..count).fold(0, |start, _| match exact_length(components.get(start..).unwrap_or_default(), 1) {
        (length, true) => start + length,
        (length, false) => start + length + 1 + DIGEST_BYTES,
    });
    end.min(components.len())
}

/// For some components, or the encodings of the same values: how many bytes the two have in common at their start,
/// and whether that is all of the first `count`.
pub fn exact_length(bytes: &[u8], count: usize) -> (usize, bool) {
    let mut length = 0;
    for _ in 0..count {
        let rest = &bytes[length..];
        match order::scalar_length(&rest[..rest.len().min(EXACT_BYTES + 1)]) {
            Some(whole) => length += whole,
            None if rest.first() == Some(&(Tag::String as u8)) => return (length + rest.len().min(EXACT_BYTES), false),
            None => return (length + rest.len().min(1), false),
        }
    }
    (length, true)
}

/// Makes a component of the encoding that starts at `start` and ends `bytes`.
pub(super) fn cut_short(bytes: &mut Vec<u8>, start: usize) {
    if let (length, false) = exact_length(&bytes[start..], 1) {
        let digest = Sha256::digest(&bytes[start..]);
        bytes.truncate(start + length);
        bytes.push(CUT);
        bytes.extend(&digest[..DIGEST_BYTES]);
    }
}

fn reads_body(index: &SecondaryIndex) -> bool {
    !index.definition.paths.iter().all(|path| path.starts_with_one_of(&PROPERTIES_WITHOUT_BODY))
}

/// Adds nothing if it fails.
fn add<'a>(
    index: &'a SecondaryIndex,
    item: &ItemView<'_>,
    parents: &mut Parents<'a>,
    all: &mut Vec<Vec<u8>>,
) -> model::Result<()> {
    let refusal = |fault: &dyn std::fmt::Display| {
        let name = quote(&index.definition.name);
        Error::new(Reason::TooManyIndexEntries, format!("the index {name} cannot hold the item: {fault}"))
    };
    let budget = Budget::default();
    let mut values: SmallVec<[Vec<u8>; 1]> = smallvec![Vec::with_capacity(32)];
    values[0].push(index.id);
    for IndexPath { steps, text } in &index.definition.paths {
        let [PathStep::Name(first), ..] = &steps[..] else { continue };
        let (member, mut found) = (item.member(first, &budget).map_err(|error| refusal(&error))?, SmallVec::new());
        let (json, rest) = parents.descend(member.as_deref(), steps, &budget).map_err(|error| refusal(&error))?;
        find(json, rest, &mut found);
        if found.len() > limits::INDEXED_ELEMENTS {
            return Err(refusal(&format!("it has over {} values at {text}", limits::INDEXED_ELEMENTS)));
        }
        let push = |json: Option<&str>, value: &mut Vec<u8>| {
            let start = value.len();
            order::push(value, json, &budget).map(|()| cut_short(value, start)).map_err(|error| refusal(&error))
        };
        // Only one path has several values, so there is one so far.
        if found.len() > 1 {
            values = smallvec![values[0].clone(); found.len()];
            found.iter().zip(&mut values).try_for_each(|(json, value)| push(Some(json), value))?;
        } else if let [first, others @ ..] = &mut values[..] {
            let start = first.len();
            push(found.first().copied(), first)?;
            others.iter_mut().for_each(|other| other.extend(&first[start..]));
        }
    }
    values.sort_unstable();
    values.dedup();
    all.extend(values);
    Ok(())
}

/// The large objects of one item that paths have led through, each with its path. Several indexes often go into the same.
#[derive(Default)]
struct Parents<'p>(Vec<(&'p [PathStep], Members)>);

impl<'p> Parents<'p> {
    /// From the value at a path's first step, follows it through large objects. Returns where it got to, and the steps left.
    fn descend<'a>(
        &mut self,
        mut json: Option<&'a str>,
        path: &'p [PathStep],
        budget: &Budget,
    ) -> Result<(Option<&'a str>, &'p [PathStep]), QueryError> {
        let mut depth = 1;
        while let Some(PathStep::Name(name)) = path.get(depth)
            && let Some(object) = json.filter(|json| json.len() >= LARGE_OBJECT_BYTES && json.starts_with('{'))
        {
            let place = self.0.iter().position(|(known, _)| *known == &path[..depth]).unwrap_or_else(|| {
                self.0.push((&path[..depth], Members::default()));
                self.0.len() - 1
            });
            (json, depth) = (self.0[place].1.find(object, name, budget)?, depth + 1);
        }
        Ok((json, &path[depth..]))
    }
}

/// Adds the values at a path, and stops soon after there are too many.
fn find<'a>(json: Option<&'a str>, steps: &[PathStep], found: &mut SmallVec<[&'a str; 1]>) {
    match (json, steps) {
        (Some(json), []) => found.push(json),
        (Some(json), [PathStep::Name(name), rest @ ..]) if json.starts_with('{') => {
            find(json::member(json, name), rest, found)
        }
        (Some(json), [PathStep::EachElement, rest @ ..]) if json.starts_with('[') => {
            for element in json::children(json) {
                find(Some(element.value), rest, found);
                if found.len() > limits::INDEXED_ELEMENTS {
                    break;
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn component(json: &str) -> Vec<u8> {
        let mut bytes = order::encode(Some(json), &Budget::default()).unwrap();
        cut_short(&mut bytes, 0);
        bytes
    }

    #[test]
    fn stored_components_keep_their_bytes() {
        let hex = |json| component(json).iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        assert_eq!(["null", "true", "1", r#""ab""#].map(hex), ["02", "04", "05bff000000000000001", "06626300"]);
        assert_eq!(hex("[]"), "07ff0a6361b3a802f55cd5ae06101c88a1e2");
    }

    #[test]
    fn components_sort_as_their_values_and_none_starts_another() {
        let strings = [94, 95, 96, 200].map(|length| format!(r#""{}""#, "a".repeat(length)));
        let ascending =
            ["-1", "9007199254740993", &strings[0], &strings[1], &strings[2], r#""b""#, "[1]", "{}"].map(component);
        assert!(ascending.windows(2).all(|pair| pair[0] < pair[1] && !pair[1].starts_with(&pair[0])));
        assert_ne!(component(&strings[2]), component(&strings[3]));
        let value =
            [&[9][..], &component(&strings[3]), &component("null"), &component("[2]"), &component("null")].concat();
        assert_eq!(equivalents(&vec![IndexPath::parse("/a").unwrap(); 4], &value).len(), 4);
    }
}
