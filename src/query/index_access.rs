//! Which entries of the secondary indexes hold every item that passes a filter, and how they follow the query's order.

use std::fmt;
use std::ops::Range;

use super::budget::Budget;
use super::constraint::{Constraint, Subject, defined, one_of, within};
use super::order::Tag;
use super::{entry, order};
use crate::model::{IndexPath, Name, PathStep, SecondaryIndex, prefixed, quote};

/// A path that would multiply the ranges or partitions past this is left to the evaluator.
const MAX_RANGES: usize = 4096;
const STEPS_PER_RANGE: usize = 128;

#[derive(Debug)]
pub struct IndexAccess {
    /// The ids and names of the indexes. There are several only in a union, for the branches of an `OR`.
    indexes: Vec<(u8, Name)>,
    /// They overlap only in a union, which has no order.
    pub ranges: Vec<Range<Vec<u8>>>,
    /// Whether each range is all the entries of one value, which are then in the order of their keys.
    pub are_points: bool,
    pub order: Option<IndexOrder>,
    pub has_array: bool,
    /// Whether its values already say all that the plan knows of the partition key.
    pub pins_partition: bool,
    pub(super) equality_count: usize,
    has_bounds: bool,
    /// The paths whose constraints narrow it. `None` in a union.
    narrowed_by: Option<Vec<Vec<PathStep>>>,
}

/// How the entries of each range follow the query's `ORDER BY`.
#[derive(Clone, Copy, Debug)]
pub struct IndexOrder {
    /// How many components come first, and are the same throughout a range.
    pub skipped: usize,
    /// How many sort keys the components after those give.
    pub count: usize,
    pub is_descending: bool,
    /// Whether those are all the sort keys and all the components, so that ties are in order too.
    pub settles_ties: bool,
}

/// The order in which a query can stop once it has its first rows.
#[derive(Default)]
pub struct WantedOrder {
    /// The start of every row's position, if the filter leaves the first sort keys only one value each.
    pub pinned: Vec<u8>,
    /// The sort keys after those. Empty if there is no such order. `true` is descending.
    pub keys: Vec<(Option<Subject>, bool)>,
    pub has_one_row_per_item: bool,
    /// As for `MIN`.
    pub ignores_undefined: bool,
}

pub fn can_list(budget: &Budget, range_count: usize) -> bool {
    range_count <= MAX_RANGES && budget.work(range_count * STEPS_PER_RANGE).is_ok()
}

impl IndexAccess {
    pub(super) fn new(
        index: &SecondaryIndex,
        constraints: &[&Constraint],
        wanted: &WantedOrder,
        budget: &Budget,
    ) -> Self {
        let paths = &index.definition.paths;
        let (mut prefixes, mut equality_count) = (vec![vec![index.id]], 0);
        for path in paths {
            let values = one_of(constraints.iter().copied(), &path.steps)
                .filter(|values| can_list(budget, values.len() * prefixes.len()));
            let component = |json: &String| {
                order::encode(defined(json), budget).ok().map(|mut bytes| {
                    entry::cut_short(&mut bytes, 0);
                    bytes
                })
            };
            let Some(mut components) =
                values.and_then(|values| values.iter().map(component).collect::<Option<Vec<_>>>())
            else {
                break;
            };
            components.sort_unstable();
            components.dedup();
            prefixes = prefixes
                .iter()
                .flat_map(|prefix| components.iter().map(move |next| [&prefix[..], next].concat()))
                .collect();
            equality_count += 1;
        }
        let order =
            (0..=equality_count).filter_map(|skipped| wanted.in_index(paths, skipped)).max_by_key(|order| order.count);
        let next = paths.get(equality_count);
        let bounds =
            next.and_then(|path| within(constraints.iter().copied(), &Subject::Path(path.steps.clone()))).map(widened);
        let has_bounds = bounds.is_some();
        let skips_undefined = wanted.ignores_undefined && order.is_some_and(|order| order.skipped == equality_count);
        let bounds = bounds.or_else(|| skips_undefined.then(|| vec![Tag::Null as u8]..vec![u8::MAX]));
        let range = |prefix: Vec<u8>| match &bounds {
            Some(bounds) => [&prefix[..], &bounds.start].concat()..[&prefix[..], &bounds.end].concat(),
            None => prefixed(prefix),
        };
        let narrowing = &paths[..equality_count + usize::from(has_bounds)];
        Self {
            indexes: vec![(index.id, index.definition.name.clone())],
            ranges: prefixes.into_iter().map(range).collect(),
            are_points: equality_count == paths.len(),
            order,
            has_array: paths.iter().any(IndexPath::has_array),
            pins_partition: false,
            equality_count,
            has_bounds,
            narrowed_by: Some(narrowing.iter().map(|path| path.steps.clone()).collect()),
        }
    }

    /// The items that either has.
    pub(super) fn union(mut self, other: Self) -> Self {
        (self.equality_count, self.has_bounds) = self.narrowness().min(other.narrowness());
        self.indexes.extend(other.indexes);
        self.indexes.sort_unstable_by_key(|(id, _)| *id);
        self.indexes.dedup();
        self.ranges.extend(other.ranges);
        self.ranges.sort_unstable_by(|one, other| (&one.start, &one.end).cmp(&(&other.start, &other.end)));
        self.ranges.dedup();
        Self {
            are_points: self.are_points && other.are_points,
            order: None,
            has_array: self.has_array || other.has_array,
            pins_partition: self.pins_partition && other.pins_partition,
            narrowed_by: None,
            ..self
        }
    }

    /// Where its indexes have the items whose bodies could not be read, which are candidates too.
    pub fn damaged_values(&self) -> impl Iterator<Item = Vec<u8>> + Clone {
        self.indexes.iter().map(|(id, _)| entry::damaged_value(*id))
    }

    /// Its order, if the query can stop early in it.
    pub fn usable_order(&self) -> Option<IndexOrder> {
        self.order.filter(|_| self.pins_partition)
    }

    /// More equalities come first, and then a range.
    pub fn narrowness(&self) -> (usize, bool) {
        (self.equality_count, self.has_bounds)
    }

    /// Whether it uses a constraint that `other` does not, and so may have fewer entries.
    pub(super) fn may_beat(&self, other: &Self) -> bool {
        (self.has_array && self.indexes == other.indexes && self.ranges != other.ranges)
            || self.narrows_beyond(other.narrowed_by.as_deref().unwrap_or_default())
    }

    pub(super) fn narrows_beyond(&self, others: &[Vec<PathStep>]) -> bool {
        self.narrowed_by.as_ref().is_none_or(|paths| paths.iter().any(|path| !others.contains(path)))
    }
}

impl WantedOrder {
    fn in_index(&self, paths: &[IndexPath], skipped: usize) -> Option<IndexOrder> {
        let (paths, is_descending) = (&paths[skipped..], self.keys.first()?.1);
        let follows = |(path, (subject, descends)): &(&IndexPath, &(Option<Subject>, bool))| {
            !path.has_array()
                && *descends == is_descending
                && matches!(subject, Some(Subject::Path(steps)) if *steps == path.steps)
        };
        let count = paths.iter().zip(&self.keys).take_while(follows).count();
        let settles_ties = self.has_one_row_per_item && count == paths.len() && count == self.keys.len();
        (count > 0).then_some(IndexOrder { skipped, count, is_descending, settles_ties })
    }
}

/// A range of encodings as one of components, which may be cut short.
fn widened(Range { mut start, mut end }: Range<Vec<u8>>) -> Range<Vec<u8>> {
    start.truncate(entry::EXACT_BYTES);
    if end.len() > entry::EXACT_BYTES {
        end = prefixed(end[..entry::EXACT_BYTES].to_vec()).end;
    }
    start..end
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl fmt::Display for IndexAccess {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(self.indexes.iter().map(|(_, name)| quote(name).to_string()));
        let (noun, ranges) = (
            if names.len() == 1 { "index" } else { "indexes" },
            counted(self.ranges.len(), if self.are_points { "value" } else { "range" }),
        );
        write!(
            formatter,
            "{noun} {}: {ranges}{}",
            names.join(", "),
            if self.usable_order().is_some() { ", in order" } else { "" }
        )
    }
}
