//! Chooses where a query finds its candidates.
//!
//! A plan only narrows and orders them. The evaluator and the expiry rule still judge each one, so every plan
//! gives the same rows. The choice follows rules, and keeps no statistics. Where those cannot tell which index is
//! best, the plan names the rivals too, and the store finds out.

use std::cmp::Reverse;
use std::fmt;
use std::ops::{Range, RangeInclusive};

use super::Query;
use super::budget::Budget;
use super::constraint::{Analysis, Constraint, Subject, Values, defined, one_of, within};
use super::index_access::{IndexAccess, WantedOrder, can_list, counted};
use super::order;
use super::scope::{Constants, Scope};
use crate::model::{ItemKey, KeySpan, PartitionKey, PathStep, Schema, SecondaryIndex, Timestamp, json};

/// About as many as the longest text can name one by one.
const MAX_LISTED_KEYS: usize = 16 << 10;
const MAX_RIVALS: usize = 3;
/// A page has at most this many. Unless it skips more, it would rather have its candidates in order than have fewer.
const FEW_ROWS: u64 = 1000;

#[derive(Debug)]
pub struct Plan {
    /// Every row is from one of these partitions or prefixes. `None` is all of the container.
    pub partitions: Option<Vec<PartitionKey>>,
    /// Items whose partition keys lie outside this are no candidates. The evaluator does not check it again.
    pub span: Option<KeySpan>,
    pub access: Access,
    /// Indexes that may give fewer candidates, the likeliest first.
    pub rivals: Vec<IndexAccess>,
    /// What the position of every row starts with. The order of an index gives the rest.
    pub pinned_position: Vec<u8>,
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

struct Planner<'a> {
    analysis: Analysis<'a>,
    budget: &'a Budget,
    order: WantedOrder,
    skips_few_rows: bool,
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
        let span = self.span.clone();
        if partition.is_none() && span.is_none() && self.only_counts() {
            let (partitions, rivals, pinned_position) = Default::default();
            return Plan { partitions, span, access: Access::Counters, rivals, pinned_position, is_hasty: false };
        }
        // An index holds etags without the quotes that Cosmos DB's have.
        let has_etag =
            |index: &SecondaryIndex| index.definition.paths.iter().any(|path| path.starts_with_one_of(&["_etag"]));
        let indexes = indexes.filter(|index| self.container.is_none() || !has_etag(index));
        let budget = Budget::new(self.allowance);
        let constants = Constants { parameters: &self.parameters, now_millis, random_seed: 0 };
        let (statement, scope) = (self.first_statement(), Scope::new(constants, &budget, &[], None));
        let analysis = Analysis::of(statement, scope);
        let (order, skips_few_rows) = (self.wanted_order(&analysis, &budget), self.statement.offset <= FEW_ROWS);
        let mut planner = Planner { analysis, budget: &budget, order, skips_few_rows };
        let partitions = partition
            .map(|partition| vec![partition.clone()])
            .or_else(|| planner.partitions(schema, &planner.analysis.constraints));
        for (component, path) in partition.iter().flat_map(|key| key.components()).zip(&schema.key_paths) {
            let values = component.to_json().map(|json| Values::OneOf(vec![json]));
            planner.analysis.constraints.extend(values.map(|values| (Subject::Path(path.steps()), values)));
        }
        let (access, rivals) = planner.access(schema, indexes, partitions.as_deref());
        Plan { access, rivals, partitions, span, pinned_position: planner.order.pinned, is_hasty: budget.is_spent() }
    }

    fn wanted_order(&self, analysis: &Analysis, budget: &Budget) -> WantedOrder {
        let (statement, mut wanted) = (&self.statement, WantedOrder::default());
        if !self.subqueries.is_empty() {
            return wanted;
        }
        wanted.has_one_row_per_item = statement.sources.is_empty() && !statement.distinct;
        if let Some((argument, is_maximum)) = self.extreme() {
            (wanted.keys, wanted.ignores_undefined) = (vec![(analysis.subject_of(argument), is_maximum)], true);
        }
        for (place, key) in statement.order_by.iter().enumerate().filter(|_| self.sorts_items()) {
            let (subject, mut encoded) = (analysis.subject_of(&key.expression), Vec::new());
            if wanted.keys.is_empty()
                && place + 1 < statement.order_by.len()
                && let Some(Subject::Path(path)) = subject.as_ref().filter(|subject| !subject.has_array())
                && let Some([only]) = one_of(&analysis.constraints, path)
                && order::push_sort_key(&mut encoded, defined(only), key.descending, budget).is_ok()
            {
                wanted.pinned.extend(encoded);
            } else {
                wanted.keys.push((subject, key.descending));
            }
        }
        wanted
    }
}

impl Planner<'_> {
    /// Also returns its rivals.
    fn access<'a>(
        &self,
        schema: &Schema,
        indexes: impl Iterator<Item = &'a SecondaryIndex>,
        partitions: Option<&[PartitionKey]>,
    ) -> (Access, Vec<IndexAccess>) {
        let all = &self.analysis.constraints;
        if let Some(keys) = self.keys_of_branches(schema).or_else(|| self.keys(schema, partitions?, all)) {
            return (Access::Keys(keys), Vec::new());
        }
        let mut usable = self.index_accesses(schema, indexes, partitions);
        usable.sort_by_key(|access| Reverse((access.narrowness(), access.order.is_some(), access.are_points)));
        // Within partitions, the chosen index must be sure to read no more than a scan of them would.
        let is_safe = |access: &IndexAccess| access.pins_partition || access.are_points;
        let ordered = usable.iter().position(|access| self.skips_few_rows && access.usable_order().is_some());
        let deadlines = self.deadlines().filter(|deadlines| {
            let is_ordered = matches!(deadlines, Access::Deadlines { is_ordered: true, .. }) && self.skips_few_rows;
            partitions.is_none() && (is_ordered || usable.iter().all(|access| access.equality_count == 0))
        });
        let place = ordered.or_else(|| usable.iter().position(is_safe)).filter(|_| deadlines.is_none());
        let chosen = place.map(|place| usable.remove(place));
        usable.retain(|access| deadlines.is_none() || access.equality_count > 0);
        let mut rivals = Vec::new();
        for access in usable {
            if rivals.len() < MAX_RIVALS && rivals.iter().chain(&chosen).all(|other| access.may_beat(other)) {
                rivals.push(access);
            }
        }
        (chosen.map(Access::Index).or(deadlines).unwrap_or(Access::Scan), rivals)
    }

    /// Through each index that is of use, and through a union for each `OR` whose branches all have one.
    fn index_accesses<'a>(
        &self,
        schema: &Schema,
        indexes: impl Iterator<Item = &'a SecondaryIndex>,
        partitions: Option<&[PartitionKey]>,
    ) -> Vec<IndexAccess> {
        let known = &schema.key_paths
            [..partitions.and_then(<[_]>::first).map_or(0, |key| key.components().len()).min(schema.key_paths.len())];
        // The entries of a value are read for each partition, and those of a range for all at once.
        let can_narrow = |access: &IndexAccess| match access.are_points {
            true => can_list(self.budget, access.ranges.len() * partitions.map_or(1, <[_]>::len)),
            false => access.narrows_beyond(&Vec::from_iter(known.iter().map(|key| key.steps()))),
        };
        let through = |index: &SecondaryIndex, constraints: &[&Constraint], order: &WantedOrder| {
            let mut access = IndexAccess::new(index, constraints, order, self.budget);
            let pinned = &index.definition.paths[..access.equality_count];
            access.pins_partition = known.iter().all(|key| pinned.iter().any(|path| path.steps == key.steps()));
            let is_usable = match access.pins_partition {
                true => access.narrowness() > (known.len(), false) || access.order.is_some(),
                false => can_narrow(&access),
            };
            is_usable.then_some(access)
        };
        let all = Vec::from_iter(&self.analysis.constraints);
        let each: Vec<_> = indexes.map(|index| (index, through(index, &all, &self.order))).collect();

        let of_branch = |branch: &Vec<Constraint>| {
            let constraints = Vec::from_iter(all.iter().copied().chain(branch));
            let narrower = |(index, without): &(&SecondaryIndex, Option<IndexAccess>)| {
                let access = through(index, &constraints, &WantedOrder::default())?;
                without.as_ref().is_none_or(|without| access.ranges != without.ranges).then_some(access)
            };
            each.iter().filter_map(narrower).min_by_key(|access| Reverse((access.narrowness(), access.are_points)))
        };
        let union = |branches: &Vec<_>| {
            let union =
                branches.iter().map(of_branch).collect::<Option<Vec<_>>>()?.into_iter().reduce(IndexAccess::union)?;
            let is_new =
                each.iter().filter_map(|(_, access)| access.as_ref()).all(|access| access.ranges != union.ranges);
            (is_new && can_list(self.budget, union.ranges.len()) && (union.pins_partition || can_narrow(&union)))
                .then_some(union)
        };
        let unions = Vec::from_iter(self.analysis.disjunctions.iter().filter(|_| !each.is_empty()).filter_map(union));
        // An array must often have several elements, of which any may be the rare one.
        let mut by_element = Vec::new();
        for (index, access) in
            each.iter().filter_map(|(index, access)| Some((index, access.as_ref().filter(|access| access.has_array)?)))
        {
            let is_indexed = |subject: &Subject| {
                subject.has_array()
                    && index.definition.paths.iter().any(|path| *subject == Subject::Path(path.steps.clone()))
            };
            for wanted in all.iter().filter(|(subject, _)| is_indexed(subject)).take(1 + MAX_RIVALS) {
                let others = all.iter().filter(|(subject, _)| *subject != wanted.0);
                let other = through(index, &Vec::from_iter(others.chain([wanted]).copied()), &self.order);
                by_element.extend(other.filter(|other| other.ranges != access.ranges));
            }
        }
        each.into_iter().filter_map(|(_, access)| access).chain(by_element).chain(unions).collect()
    }

    fn partitions(&self, schema: &Schema, constraints: &[Constraint]) -> Option<Vec<PartitionKey>> {
        let mut keys: Vec<Vec<PartitionKey>> = vec![Vec::new()];
        for path in &schema.key_paths {
            let Some(values) =
                one_of(constraints, &path.steps()).filter(|values| can_list(self.budget, values.len() * keys.len()))
            else {
                break;
            };
            // No item has a value that is no key.
            let key = |json| defined(json).map_or(Ok(PartitionKey::Missing), PartitionKey::lenient_component).ok();
            let values = values.iter().map(String::as_str).filter_map(key);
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
            .filter(|ids| can_list(self.budget, ids.len() * partitions.len()))?;
        let ids: Vec<_> = ids.iter().filter_map(|id| json::unquote(id)).collect();
        Some(
            partitions
                .iter()
                .flat_map(|partition| ids.iter().filter_map(|id| ItemKey::new(partition, id).ok()))
                .collect(),
        )
    }

    fn deadlines(&self) -> Option<Access> {
        let Range { start, end } = within(&self.analysis.constraints, &Subject::ExpireTime)?;
        let time =
            |bound: &[u8], otherwise| order::read_number(bound).map_or(otherwise, |millis| Timestamp(millis as i64));
        let is_ordered = self.order.keys.first() == Some(&(Some(Subject::ExpireTime), false));
        Some(Access::Deadlines { range: time(&start, Timestamp(0))..=time(&end, Timestamp::MAX), is_ordered })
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

    /// Whether its index orders the rows only in part.
    pub fn reads_all_ties(&self) -> bool {
        matches!(&self.access, Access::Index(index) if index.order.is_some_and(|order| !order.settles_ties))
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
        let in_order = |is_ordered| if is_ordered { ", in order" } else { "" };
        match (&self.access, &self.partitions) {
            (Access::Scan, None) => write!(formatter, "scan of the container"),
            (Access::Scan, Some(partitions)) => write!(formatter, "scan of {}", counted(partitions.len(), "partition")),
            (Access::Counters, _) => write!(formatter, "counters of the container"),
            (Access::Keys(keys), _) => write!(formatter, "lookup of {}", counted(keys.len(), "key")),
            (Access::Deadlines { is_ordered, .. }, _) => write!(formatter, "expiry indexes{}", in_order(*is_ordered)),
            (Access::Index(index), _) => write!(formatter, "{index}"),
        }?;
        self.rivals.iter().try_for_each(|rival| write!(formatter, "; or {rival}"))
    }
}
