//! Chooses where a query finds its candidates.
//!
//! A plan only narrows and orders them. The evaluator and the expiry rule still judge each one, so every plan
//! gives the same rows. The choice follows rules, and keeps no statistics.

use std::fmt;
use std::ops::{Range, RangeInclusive};

use super::Query;
use super::budget::Budget;
use super::constraint::{Analysis, Constraint, Subject, Values};
use super::scope::{Constants, Scope};
use super::{entry, order};
use crate::model::{
    IndexPath, ItemKey, Name, PartitionKey, PathStep, Schema, SecondaryIndex, Timestamp, json, prefixed, quote,
};

/// A path that would multiply the ranges or partitions past this is left to the evaluator.
const MAX_RANGES: usize = 4096;
/// About as many as the longest text can name one by one.
const MAX_LISTED_KEYS: usize = 16 << 10;
const STEPS_PER_RANGE: usize = 128;

#[derive(Debug)]
pub struct Plan {
    /// Every row is from one of these partitions or prefixes. `None` is all of the container.
    pub partitions: Option<Vec<PartitionKey>>,
    pub access: Access,
    /// Whether planning ran out of its budget, so that a larger one might give a narrower plan.
    pub is_hasty: bool,
}

#[derive(Debug)]
pub enum Access {
    Scan,
    /// No item is read: the shards know how many they have.
    Counters,
    Keys(Vec<ItemKey>),
    Index(IndexAccess),
    /// The items whose deadlines lie in a range, through the expiry indexes.
    Deadlines {
        range: RangeInclusive<Timestamp>,
        is_ordered: bool,
    },
}

#[derive(Debug)]
pub struct IndexAccess {
    pub id: u8,
    name: Name,
    /// They do not overlap.
    pub ranges: Vec<Range<Vec<u8>>>,
    /// Whether each range is all the entries of one value, which are then in the order of their keys.
    pub are_points: bool,
    pub order: Option<IndexOrder>,
    pub has_array: bool,
    /// Whether its values already say all that the plan knows of the partition key.
    pub pins_partition: bool,
    equality_count: usize,
    has_bounds: bool,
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

struct Planner<'a> {
    analysis: Analysis<'a>,
    budget: &'a Budget,
    /// Empty unless the query can stop once it has the first rows in this order. `true` is descending.
    sort_keys: Vec<(Option<Subject>, bool)>,
    has_one_row_per_item: bool,
}

impl Query {
    /// `partition` is the request's own. `now_millis` is the time of the query's first page.
    pub fn plan<'a>(
        &self,
        schema: &Schema,
        indexes: impl Iterator<Item = &'a SecondaryIndex>,
        partition: Option<&PartitionKey>,
        now_millis: i64,
    ) -> Plan {
        if partition.is_none() && self.only_counts() {
            return Plan { partitions: None, access: Access::Counters, is_hasty: false };
        }
        // An index holds etags without the quotes that Cosmos DB's have.
        let has_etag =
            |index: &SecondaryIndex| index.definition.paths.iter().any(|path| path.starts_with_one_of(&["_etag"]));
        let indexes = indexes.filter(|index| self.container.is_none() || !has_etag(index));
        let budget = Budget::new(self.allowance);
        let constants = Constants { parameters: &self.parameters, now_millis, random_seed: 0 };
        let (statement, scope) = (self.scanning_statement(), Scope::new(constants, &budget, &[], None));
        let analysis = Analysis::of(statement, scope);
        let sort_keys =
            self.statement.order_by.iter().filter(|_| self.sorts_items() && std::ptr::eq(statement, &self.statement));
        let sort_keys = sort_keys.map(|key| (analysis.subject_of(&key.expression), key.descending)).collect();
        let has_one_row_per_item = statement.sources.is_empty() && !statement.distinct;
        let mut planner = Planner { analysis, budget: &budget, sort_keys, has_one_row_per_item };
        let partitions = partition
            .map(|partition| vec![partition.clone()])
            .or_else(|| planner.partitions(schema, &planner.analysis.constraints));
        for (component, path) in partition.iter().flat_map(|key| key.components()).zip(&schema.key_paths) {
            let values = component.to_json().map(|json| Values::OneOf(vec![json]));
            planner.analysis.constraints.extend(values.map(|values| (Subject::Path(path.steps()), values)));
        }
        Plan { access: planner.access(schema, indexes, partitions.as_deref()), partitions, is_hasty: budget.is_spent() }
    }
}

impl Planner<'_> {
    fn access<'a>(
        &self,
        schema: &Schema,
        indexes: impl Iterator<Item = &'a SecondaryIndex>,
        partitions: Option<&[PartitionKey]>,
    ) -> Access {
        let all = &self.analysis.constraints;
        if let Some(keys) = self.keys_of_branches(schema).or_else(|| self.keys(schema, partitions?, all)) {
            return Access::Keys(keys);
        }
        // Within partitions, an index must be sure to read no more than a scan of them would.
        let known = &schema.key_paths
            [..partitions.and_then(<[_]>::first).map_or(0, |key| key.components().len()).min(schema.key_paths.len())];
        let within = |index: &SecondaryIndex| {
            let access = self.through(index);
            let pinned = &index.definition.paths[..access.equality_count];
            let pins_partition = known.iter().all(|key| pinned.iter().any(|path| path.steps == key.steps()));
            let is_usable = match pins_partition {
                true => access.merit() > (known.len(), false, false),
                false => access.are_points && self.can_list(access.ranges.len() * partitions.map_or(1, <[_]>::len)),
            };
            is_usable.then_some(IndexAccess { pins_partition, ..access })
        };
        let best = indexes.filter_map(within).min_by_key(|access| std::cmp::Reverse(access.merit()));
        match (best, self.deadlines().filter(|_| partitions.is_none())) {
            (Some(index), _) if index.equality_count > 0 => Access::Index(index),
            (_, Some(deadlines)) => deadlines,
            (index, None) => index.map_or(Access::Scan, Access::Index),
        }
    }

    fn can_list(&self, range_count: usize) -> bool {
        range_count <= MAX_RANGES && self.budget.work(range_count * STEPS_PER_RANGE).is_ok()
    }

    /// What the ranges on a subject have in common. That means nothing for the elements of an array.
    fn within(&self, subject: Subject) -> Option<Range<Vec<u8>>> {
        let ranges = self.constraints_on(subject).filter_map(|values| match values {
            Values::Within(range) => Some(range.clone()),
            Values::OneOf(_) => None,
        });
        ranges.reduce(|one, other| one.start.max(other.start)..one.end.min(other.end))
    }

    fn constraints_on(&self, subject: Subject) -> impl Iterator<Item = &Values> {
        self.analysis.constraints.iter().filter(move |(each, _)| *each == subject).map(|(_, values)| values)
    }

    fn partitions(&self, schema: &Schema, constraints: &[Constraint]) -> Option<Vec<PartitionKey>> {
        let mut keys: Vec<Vec<PartitionKey>> = vec![Vec::new()];
        for path in &schema.key_paths {
            let Some(values) =
                one_of(constraints, &path.steps()).filter(|values| self.can_list(values.len() * keys.len()))
            else {
                break;
            };
            // No item has a value that is no key.
            let values = values
                .iter()
                .filter(|json| !json.starts_with('['))
                .filter_map(|json| PartitionKey::from_json(json).ok());
            keys = values
                .flat_map(|value| keys.iter().map(move |key| [&key[..], std::slice::from_ref(&value)].concat()))
                .collect();
        }
        keys.into_iter().map(|key| PartitionKey::list(key.into_iter().map(Ok)).ok()).collect()
    }

    /// For a list of keys, such as `(c.id = 'a' AND c.user = 1) OR (c.id = 'b' AND c.user = 2)`.
    fn keys_of_branches(&self, schema: &Schema) -> Option<Vec<ItemKey>> {
        let mut keys = Vec::new();
        for branch in Some(&self.analysis.branches).filter(|branches| !branches.is_empty())? {
            keys.extend(self.keys(schema, &self.partitions(schema, branch)?, branch)?);
            if keys.len() > MAX_LISTED_KEYS {
                return None;
            }
        }
        Some(keys)
    }

    fn keys(&self, schema: &Schema, partitions: &[PartitionKey], constraints: &[Constraint]) -> Option<Vec<ItemKey>> {
        let whole = |partition: &PartitionKey| match (partition.components(), schema.key_paths.len()) {
            ([only], 1) => Some(only.clone()),
            (components, count) => (components.len() == count).then(|| partition.clone()),
        };
        let partitions = partitions.iter().map(whole).collect::<Option<Vec<_>>>()?;
        if matches!(&schema.key_paths[..], [path] if path.names == ["id"]) {
            let key = |partition: &PartitionKey| {
                if let PartitionKey::String(id) = partition { ItemKey::new(partition, id).ok() } else { None }
            };
            return Some(partitions.iter().filter_map(key).collect());
        }
        let ids = one_of(constraints, &[PathStep::Name("id".to_owned())])
            .filter(|ids| self.can_list(ids.len() * partitions.len()))?;
        let ids: Vec<_> = ids.iter().filter_map(|id| json::unquote(id)).collect();
        Some(
            partitions
                .iter()
                .flat_map(|partition| ids.iter().filter_map(|id| ItemKey::new(partition, id).ok()))
                .collect(),
        )
    }

    fn through(&self, index: &SecondaryIndex) -> IndexAccess {
        let paths = &index.definition.paths;
        let (mut prefixes, mut equality_count) = (vec![vec![index.id]], 0);
        for path in paths {
            let values = one_of(&self.analysis.constraints, &path.steps)
                .filter(|values| self.can_list(values.len() * prefixes.len()));
            let component = |json: &String| {
                order::encode(Some(json), self.budget).ok().map(|mut bytes| {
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
        let next = paths.get(equality_count).filter(|path| !path.has_array());
        let bounds = next.and_then(|path| self.within(Subject::Path(path.steps.clone()))).map(widened);
        let range = |prefix: Vec<u8>| match &bounds {
            Some(bounds) => [&prefix[..], &bounds.start].concat()..[&prefix[..], &bounds.end].concat(),
            None => prefixed(prefix),
        };
        IndexAccess {
            id: index.id,
            name: index.definition.name.clone(),
            ranges: prefixes.into_iter().map(range).collect(),
            are_points: equality_count == paths.len(),
            order: (0..=equality_count)
                .filter_map(|skipped| self.order(index, skipped))
                .max_by_key(|order| order.count),
            has_array: paths.iter().any(IndexPath::has_array),
            pins_partition: false,
            equality_count,
            has_bounds: bounds.is_some(),
        }
    }

    fn order(&self, index: &SecondaryIndex, skipped: usize) -> Option<IndexOrder> {
        let (paths, is_descending) = (&index.definition.paths[skipped..], self.sort_keys.first()?.1);
        let follows = |(path, (subject, descends)): &(&IndexPath, &(Option<Subject>, bool))| {
            !path.has_array()
                && *descends == is_descending
                && matches!(subject, Some(Subject::Path(steps)) if *steps == path.steps)
        };
        let count = paths.iter().zip(&self.sort_keys).take_while(follows).count();
        let settles_ties = self.has_one_row_per_item && count == paths.len() && count == self.sort_keys.len();
        (count > 0).then_some(IndexOrder { skipped, count, is_descending, settles_ties })
    }

    fn deadlines(&self) -> Option<Access> {
        let Range { start, end } = self.within(Subject::ExpireTime)?;
        let time =
            |bound: &[u8], otherwise| order::read_number(bound).map_or(otherwise, |millis| Timestamp(millis as i64));
        let is_ordered = self.sort_keys.first() == Some(&(Some(Subject::ExpireTime), false));
        Some(Access::Deadlines { range: time(&start, Timestamp(0))..=time(&end, Timestamp::MAX), is_ordered })
    }
}

/// The fewest values that any constraint lists for a path.
fn one_of<'a>(constraints: &'a [Constraint], path: &[PathStep]) -> Option<&'a [String]> {
    let lists = constraints.iter().filter_map(|constraint| match constraint {
        (Subject::Path(steps), Values::OneOf(list)) if steps == path => Some(&list[..]),
        _ => None,
    });
    lists.min_by_key(|list| list.len())
}

/// A range of encodings as one of components, which may be cut short.
fn widened(Range { mut start, mut end }: Range<Vec<u8>>) -> Range<Vec<u8>> {
    start.truncate(entry::EXACT_BYTES);
    if end.len() > entry::EXACT_BYTES {
        end = prefixed(end[..entry::EXACT_BYTES].to_vec()).end;
    }
    start..end
}

impl IndexAccess {
    /// More equalities come first, then a range, and then the order.
    fn merit(&self) -> (usize, bool, bool) {
        (self.equality_count, self.has_bounds, self.order.is_some())
    }
}

impl Plan {
    pub fn scans_container(&self) -> bool {
        self.partitions.is_none() && matches!(self.access, Access::Scan)
    }

    /// Whether its candidates lie in a range, and so not in the order of their keys.
    pub fn has_range(&self) -> bool {
        matches!(self.access, Access::Index(IndexAccess { are_points: false, .. }) | Access::Deadlines { .. })
    }

    /// Whether a page reads no more than some partitions, or about its own rows.
    pub fn is_short(&self, streams: bool) -> bool {
        self.partitions.is_some()
            || match &self.access {
                Access::Scan => false,
                Access::Counters | Access::Keys(_) => true,
                Access::Index(index) => index.order.is_some() || (streams && index.are_points),
                Access::Deadlines { is_ordered, .. } => *is_ordered,
            }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let in_order = |is_ordered| if is_ordered { ", in order" } else { "" };
        match (&self.access, &self.partitions) {
            (Access::Scan, None) => write!(formatter, "scan of the container"),
            (Access::Scan, Some(partitions)) => write!(formatter, "scan of {}", counted(partitions.len(), "partition")),
            (Access::Counters, _) => write!(formatter, "counters of the container"),
            (Access::Keys(keys), _) => write!(formatter, "lookup of {}", counted(keys.len(), "key")),
            (Access::Deadlines { is_ordered, .. }, _) => write!(formatter, "expiry indexes{}", in_order(*is_ordered)),
            (Access::Index(IndexAccess { name, ranges, are_points, order, .. }), _) => {
                let ranges = counted(ranges.len(), if *are_points { "value" } else { "range" });
                write!(formatter, "index {}: {ranges}{}", quote(name), in_order(order.is_some()))
            }
        }
    }
}
