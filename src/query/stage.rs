//! What a statement does with its joined and filtered rows: it groups, projects, sorts and slices them.
//!
//! Each row leaves with a *position*, which orders it among the others:
//!
//! | Statement         | Position                        | Memory of the last stage |
//! | ----------------- | ------------------------------- | ------------------------ |
//! | plain             | the key that the row came with  | none                     |
//! | `ORDER BY`        | sort keys, that key             | the next rows            |
//! | `DISTINCT`        | sort keys, the row's identity   | the next rows            |
//! | `GROUP BY`        | the group's identity            | the next groups          |
//! | sorted `GROUP BY` | sort keys, the group's identity | every group              |
//!
//! `DISTINCT` that sorts by something it does not select orders a row by its lowest sort key, and has
//! to hold every row to learn that. The stage of a subquery is not paged, and holds all up to its limit.

use std::ops::ControlFlow::{self, Break, Continue};

use xxhash_rust::xxh3::xxh3_64;

use super::aggregate::Accumulator;
use super::limits::{MAX_MEMORY_BYTES, MAX_PAGE_BYTES};
use super::page::Pager;
use super::scope::Scope;
use super::sequel::SequelBuilder;
use super::syntax::{Grouping, Statement};
use super::value::Value;
use super::window::{ENTRY_OVERHEAD_BYTES, Weigh, Window};
use super::{QueryError, order};

/// What it costs to find a row's place among the others.
const STEPS_PER_LOOKUP: usize = 128;

/// The identity of the group when there is no `GROUP BY`.
const ONLY_GROUP: &[u8] = &[0];

/// `Break` means that no more rows are wanted.
pub type Flow = Result<ControlFlow<()>, QueryError>;

/// Takes a position, and the row there, which may be undefined.
pub type Emit<'a> = dyn FnMut(&[u8], Value<'_>) -> Flow + 'a;

#[derive(Debug)]
pub struct Stage {
    groups: Option<Window<Group>>,
    sorter: Option<Sorter>,
    /// While it is set, the position of every row is noted there. Not for sorted groups, which have none yet.
    pub sequel: Option<SequelBuilder>,
    /// What is left of `OFFSET`, and of `TOP` or `LIMIT`. For the last stage the pager counts these.
    to_skip: u64,
    to_return: Option<u64>,
    /// Then its groups and rows share that item's budget.
    is_within_item: bool,
    /// Room for one position or identity, so that most rows allocate nothing.
    buffer: Vec<u8>,
}

#[derive(Debug)]
struct Group(Vec<Accumulator>);

impl Stage {
    /// The stage whose rows go to the pager. It keeps only those that come after the pager's position.
    pub fn last(statement: &Statement, pager: &Pager) -> Result<Self, QueryError> {
        // Only rows that will be skipped make it worth holding much more than a page.
        let max_bytes = if pager.is_skipping() { MAX_MEMORY_BYTES } else { 4 * MAX_PAGE_BYTES };
        let (groups, sorts) = match statement.grouping.is_some() && !statement.sorts() {
            true => (Window::lowest(pager.position(), pager.demand(), MAX_MEMORY_BYTES), false),
            false => (Window::complete(), true),
        };
        let rows = sorts.then(|| Window::lowest(pager.position(), pager.demand(), max_bytes));
        Ok(Self { to_skip: 0, to_return: None, ..Self::new(statement, groups, rows, false)? })
    }

    /// The stage of a subquery over all items.
    pub fn inner(statement: &Statement) -> Result<Self, QueryError> {
        Self::new(statement, Window::complete(), up_to_limit(statement), false)
    }

    pub fn within_item(statement: &Statement) -> Result<Self, QueryError> {
        Self::new(statement, Window::complete(), up_to_limit(statement), true)
    }

    fn new(
        statement: &Statement,
        mut groups: Window<Group>,
        rows: Option<Window<String>>,
        is_within_item: bool,
    ) -> Result<Self, QueryError> {
        // Aggregates without GROUP BY make one row even of none.
        if let (Some(grouping), []) = (&statement.grouping, &*statement.group_by) {
            groups.update(ONLY_GROUP, || Group::new(grouping), |_| Ok(()))?;
        }
        let holds_all = statement.distinct && (is_within_item || !statement.sorts_by_selected());
        Ok(Self {
            groups: statement.grouping.is_some().then_some(groups),
            sorter: rows.map(|rows| Sorter { rows, distinct_rows: holds_all.then(Window::complete), is_within_item }),
            sequel: None,
            to_skip: statement.offset,
            to_return: statement.limit,
            is_within_item,
            buffer: Vec::new(),
        })
    }

    /// The position from which its rows or groups are left for a later page, if any are.
    pub fn end_mut(&mut self) -> Option<&mut Option<Vec<u8>>> {
        match &mut self.sorter {
            Some(sorter) => Some(&mut sorter.rows.end),
            None => Some(&mut self.groups.as_mut()?.end),
        }
    }

    /// For a statement that is one `MIN` or `MAX`: the position of the best value so far.
    pub fn best_position(&self) -> Option<Vec<u8>> {
        self.groups.as_ref()?.first()?.0.first()?.position()
    }

    /// Makes the last stage hold the rows of as many pages as fit.
    pub fn widen(&mut self) {
        match (&mut self.sorter, &mut self.groups) {
            (Some(sorter), _) => sorter.rows.is_wide = true,
            (None, Some(groups)) => groups.is_wide = true,
            (None, None) => {}
        }
    }

    /// Takes a row, with a key that no other has.
    pub fn add(&mut self, statement: &Statement, row: &Scope<'_>, key: &[u8], emit: &mut Emit<'_>) -> Flow {
        let (Some(groups), Some(grouping)) = (&mut self.groups, &statement.grouping) else {
            return self.project(statement, row, key, emit);
        };
        self.buffer.clear();
        for expression in &statement.group_by {
            row.budget.work(STEPS_PER_LOOKUP)?;
            order::push_identity(&mut self.buffer, row.value_of(expression)?.as_deref(), row.budget)?;
        }
        groups.is_wide &= row.budget.has_work_to_spare();
        let before = groups.bytes();
        let identity = if self.buffer.is_empty() { ONLY_GROUP } else { &self.buffer };
        if let Some(sequel) = &mut self.sequel {
            sequel.push(identity, row.key);
        }
        groups.update(identity, || Group::new(grouping), |group| group.add(grouping, row))?;
        if self.is_within_item {
            row.budget.build(groups.bytes().saturating_sub(before))?;
        }
        Ok(Continue(()))
    }

    /// Takes that many rows at once, for a statement that only counts them.
    pub fn add_count(&mut self, statement: &Statement, count: u64) -> Result<(), QueryError> {
        let (Some(groups), Some(grouping)) = (&mut self.groups, &statement.grouping) else { return Ok(()) };
        let add = |Group(accumulators): &mut Group| {
            accumulators.iter_mut().for_each(|accumulator| accumulator.add_unseen(count));
            Ok(())
        };
        groups.update(ONLY_GROUP, || Group::new(grouping), add)
    }

    /// Emits what it holds, in order. Returns whether it had to leave rows out for a later page.
    pub fn finish(mut self, statement: &Statement, outer: &Scope<'_>, emit: &mut Emit<'_>) -> Result<bool, QueryError> {
        let mut has_more = false;
        if let (Some(groups), Some(grouping)) = (self.groups.take(), &statement.grouping) {
            has_more = groups.has_dropped();
            for (identity, Group(accumulators)) in groups {
                self.renew_budget(outer)?;
                let slots: Vec<_> = accumulators.into_iter().map(Accumulator::finish).collect();
                let project = |group: &Scope<'_>| self.project(statement, group, &identity, emit);
                if outer.with(grouping.level, xxh3_64(&identity), &slots, &[], project)?.is_break() {
                    return Ok(has_more);
                }
            }
        }
        if let Some(sorter) = self.sorter.take() {
            let rows = sorter.finish()?;
            has_more = rows.has_dropped();
            for (position, row) in rows {
                self.renew_budget(outer)?;
                if self.slice(&position, Some(row.into()), emit)?.is_break() {
                    break;
                }
            }
        }
        Ok(has_more)
    }

    fn renew_budget(&self, scope: &Scope<'_>) -> Result<(), QueryError> {
        if self.is_within_item { Ok(()) } else { scope.budget.renew() }
    }

    fn project(&mut self, statement: &Statement, row: &Scope<'_>, key: &[u8], emit: &mut Emit<'_>) -> Flow {
        match &mut self.sorter {
            Some(sorter) => sorter.add(statement, row, key, &mut self.buffer, self.sequel.as_mut()).map(Continue),
            None => self.slice(key, row.value_of(&statement.projection)?, emit),
        }
    }

    fn slice(&mut self, position: &[u8], row: Value<'_>, emit: &mut Emit<'_>) -> Flow {
        if self.to_return == Some(0) {
            return Ok(Break(()));
        }
        if row.is_some() && self.to_skip > 0 {
            self.to_skip -= 1;
            return Ok(Continue(()));
        }
        self.to_return = self.to_return.map(|count| count - u64::from(row.is_some()));
        let flow = emit(position, row)?;
        Ok(if self.to_return == Some(0) { Break(()) } else { flow })
    }
}

/// Room for every row that a subquery can return or skip, if it sorts them.
fn up_to_limit(statement: &Statement) -> Option<Window<String>> {
    let count = statement.limit.and_then(|limit| usize::try_from(limit.checked_add(statement.offset)?).ok());
    statement.sorts().then(|| Window::lowest(None, count.unwrap_or(usize::MAX), usize::MAX))
}

impl Group {
    fn new(grouping: &Grouping) -> Self {
        Self(grouping.slots.iter().map(|slot| Accumulator::new(slot.aggregate)).collect())
    }

    fn add(&mut self, grouping: &Grouping, row: &Scope<'_>) -> Result<(), QueryError> {
        for (accumulator, slot) in self.0.iter_mut().zip(&grouping.slots) {
            if !accumulator.is_final()
                && let Some(json) = row.value_of(&slot.argument)?
            {
                accumulator.add(&json, row.budget)?;
            }
        }
        Ok(())
    }
}

/// Orders rows, and drops repeated ones for `DISTINCT`.
#[derive(Debug)]
struct Sorter {
    /// The next rows, by position.
    rows: Window<String>,
    /// Every distinct row by its identity, where equal rows can differ in their positions.
    distinct_rows: Option<Window<DistinctRow>>,
    /// Then distinct rows keep the order in which they came, as the elements of an array should.
    is_within_item: bool,
}

#[derive(Debug)]
struct DistinctRow {
    lowest_position: Vec<u8>,
    row: String,
}

impl Sorter {
    fn add(
        &mut self,
        statement: &Statement,
        scope: &Scope<'_>,
        key: &[u8],
        position: &mut Vec<u8>,
        mut sequel: Option<&mut SequelBuilder>,
    ) -> Result<(), QueryError> {
        scope.budget.work(STEPS_PER_LOOKUP)?;
        self.rows.is_wide &= scope.budget.has_work_to_spare();
        position.clear();
        for key in &statement.order_by {
            order::push_sort_key(position, scope.value_of(&key.expression)?.as_deref(), key.descending, scope.budget)?;
        }
        if !statement.distinct || self.is_within_item {
            position.extend(key);
            sequel.iter_mut().for_each(|sequel| sequel.push(position, scope.key));
            if !self.rows.admits(position) {
                return Ok(());
            }
        }
        let Some(row) = scope.value_of(&statement.projection)? else {
            return Ok(());
        };
        if self.is_within_item {
            scope.budget.build(ENTRY_OVERHEAD_BYTES + position.len() + row.len())?;
        }
        let identity_start = position.len();
        if statement.distinct {
            order::push_identity(position, Some(&row), scope.budget)?;
            sequel.iter_mut().for_each(|sequel| sequel.push(position, scope.key));
        }
        let Some(distinct_rows) = &mut self.distinct_rows else {
            return self.rows.update(position, || row.into_owned(), |_| Ok(()));
        };
        let entry = || DistinctRow { lowest_position: position.clone(), row: row.to_string() };
        distinct_rows.update(&position[identity_start..], entry, |known| {
            if *position < known.lowest_position {
                *known = entry();
            }
            Ok(())
        })
    }

    fn finish(mut self) -> Result<Window<String>, QueryError> {
        for (_, entry) in self.distinct_rows.into_iter().flatten() {
            self.rows.update(&entry.lowest_position, || entry.row, |_| Ok(()))?;
        }
        Ok(self.rows)
    }
}

impl Weigh for Group {
    fn bytes(&self) -> usize {
        self.0.iter().map(Accumulator::bytes).sum()
    }
}

impl Weigh for String {
    fn bytes(&self) -> usize {
        self.capacity()
    }
}

impl Weigh for DistinctRow {
    fn bytes(&self) -> usize {
        self.lowest_position.capacity() + self.row.bytes()
    }
}
