//! Makes one page from a scan.
//!
//! A plain query *streams*: its rows go straight to the pager, and its next page continues the scan.
//! Any other must see every item that could come next. Its rows pass through a [`Stage`] for each subquery that
//! spans the items, and then through its own, which keeps what comes next after the last position.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use super::budget::Budget;
use super::constraint::Analysis;
use super::item::{ItemView, Stored};
use super::later_rows::LaterRows;
use super::page::{Page, Pager};
use super::precompute::{self, Precomputer};
use super::precomputed::Values;
use super::prefilter::Prefilter;
use super::scope::{Constants, Scope};
use super::sequel::SequelBuilder;
use super::stage::{Flow, Stage};
use super::syntax::Statement;
use super::value::Value;
use super::{Plan, Query, QueryError};
use crate::model::{self, Error, PartitionKey, Schema, SecondaryIndex};

/// The execution of a query for one page.
#[derive(Debug)]
pub struct Run {
    pub(super) query: Arc<Query>,
    /// One for each of the query's statements, or none if it streams.
    pub(super) stages: Vec<Stage>,
    pub(super) pager: Pager,
    /// The rest of the scan would change nothing, as when a subquery has reached its limit.
    pub(super) has_all_rows: bool,
    prefilter: Option<Arc<Prefilter>>,
    pub(super) later_rows: LaterRows,
}

impl Query {
    /// Begins a page of at most `page_size` rows. `resume` is [`Page::resume`] of the page before,
    /// and need not be trusted.
    pub fn start(self, page_size: usize, resume: Option<&[u8]>, now_millis: i64) -> Result<Run, QueryError> {
        let pager = Pager::new(&self.statement, page_size, resume, now_millis, self.random_seed)?;
        let mut stages = self.subqueries.iter().map(Stage::inner).collect::<Result<Vec<_>, _>>()?;
        if !stages.is_empty() || self.statement.sorts() || self.statement.grouping.is_some() {
            stages.push(Stage::last(&self.statement, &pager)?);
        }
        Ok(Run {
            query: Arc::new(self),
            stages,
            pager,
            has_all_rows: false,
            prefilter: None,
            later_rows: LaterRows::Unknown,
        })
    }
}

impl Run {
    /// `indexes` are those that are complete, and `partition` is the request's own.
    pub fn plan<'a>(
        &self,
        schema: &Schema,
        indexes: impl Iterator<Item = &'a SecondaryIndex>,
        partition: Option<&PartitionKey>,
    ) -> Plan {
        self.query.plan(schema, indexes, partition, self.pager.now_millis())
    }

    /// Where the last page ended. For a query that streams, it is the key after which the scan starts.
    pub fn position(&self) -> Option<&[u8]> {
        self.pager.position()
    }

    /// What every page takes from the first: its time, and a random number.
    pub fn first_page(&self) -> (i64, u64) {
        (self.pager.now_millis(), self.pager.random_seed())
    }

    /// The most rows that the page can use.
    pub fn demand(&self) -> usize {
        if self.query.extreme().is_some() { 1 } else { self.pager.demand() }
    }

    /// How many rows the page has returned or skipped so far.
    pub fn taken_count(&self) -> usize {
        self.pager.taken_count
    }

    /// Whether it takes items in the order of their keys, and ends its page when that is full.
    pub fn streams(&self) -> bool {
        self.stages.is_empty()
    }

    /// Whether its rows are the same in whatever order the items come.
    pub fn takes_any_order(&self) -> bool {
        !self.streams() && self.query.subqueries.is_empty()
    }

    /// False without `FROM`, and once `TOP` or `LIMIT` is reached.
    pub fn needs_items(&self) -> bool {
        self.query.reads_items && !self.pager.is_finished() && !self.has_all_rows
    }

    /// As [`Query::reads_body`].
    pub fn reads_body(&self) -> bool {
        self.query.reads_body()
    }

    /// For a scan in which few items are expected to match.
    pub fn begin_prefilter(&mut self) {
        let budget = Budget::new(self.query.allowance);
        let scope = Scope::new(constants(&self.query, &self.pager), &budget, &[], None);
        let constraints = Analysis::of(self.query.first_statement(), scope).constraints;
        self.prefilter = Prefilter::of(&constraints).filter(|_| self.reads_body()).map(Arc::new);
    }

    /// `are_sorted` says that the items come in the order of the rows.
    pub fn precomputer(&self, are_sorted: bool) -> Option<Precomputer> {
        let (statement, (now_millis, random_seed)) = (self.query.first_statement(), self.first_page());
        precompute::suits(statement).then(|| Precomputer {
            query: self.query.clone(),
            now_millis,
            random_seed,
            prefilter: self.prefilter.clone(),
            projects: are_sorted || statement.distinct || !statement.sorts(),
        })
    }

    fn rules_out(&self, item: Stored<'_>) -> bool {
        self.prefilter.as_ref().is_some_and(|prefilter| !prefilter.passes(&item.parts().1.0))
    }

    /// Takes the next live item of the scan. Its body may be empty unless [`Self::reads_body`].
    /// `rank` orders it among its ties. `Break` means that the page needs no more.
    pub fn push_item(
        &mut self,
        item: Stored<'_>,
        rank: &[u8],
        ready: Option<Values>,
    ) -> model::Result<ControlFlow<()>> {
        // A query that streams must still move its position past the item.
        if !self.streams() && ready.is_none() && self.rules_out(item) {
            return Ok(Continue(()));
        }
        let view = ItemView::of_item(item, self.reads_body(), self.query.container)?;
        self.push_view(item.parts().0.key.as_bytes(), rank, &view, ready).map_err(Error::from)
    }

    /// Takes the place of the whole scan, where the plan is [`super::Access::Counters`].
    pub fn push_count(&mut self, count: u64) -> Result<(), QueryError> {
        self.has_all_rows = true;
        self.stages.first_mut().map_or(Ok(()), |stage| stage.add_count(&self.query.statement, count))
    }

    /// For a query that streams: whether pushing this item would give a row. `None` if that might fail.
    pub fn has_rows_of(&self, item: Stored<'_>) -> Option<bool> {
        if self.rules_out(item) {
            return Some(false);
        }
        let (view, budget) =
            (ItemView::of_item(item, self.reads_body(), self.query.container).ok()?, Budget::new(self.query.allowance));
        let scope =
            Scope::new(constants(&self.query, &self.pager), &budget, item.parts().0.key.as_bytes(), Some(&view));
        let statement = &self.query.statement;
        let flow = scope.each_row(statement, &mut |row| {
            let is_row = row.budget.releasing(|| row.evaluate(&statement.projection).map(|row| row.is_some()))?;
            Ok(if is_row { Break(()) } else { Continue(()) })
        });
        flow.ok().map(|flow| flow.is_break())
    }

    /// Like [`Self::push_item`], for an item that is only compact JSON, and so has no deadline.
    pub fn push(&mut self, key: &[u8], json: &str) -> Flow {
        self.push_view(key, key, &ItemView::of_json(json), None)
    }

    /// Whether the page may end here, before it is full and before the scan is over.
    pub fn can_pause(&self) -> bool {
        self.streams() && self.pager.has_advanced()
    }

    /// Ends the page. `exhausted` says that the scan reached its end.
    pub fn finish(self, exhausted: bool) -> Result<Page, QueryError> {
        self.finish_with_sequel(exhausted).map(|(page, _)| page)
    }

    /// The same, with what it has gathered since [`Self::begin_sequel`].
    pub fn finish_with_sequel(mut self, mut exhausted: bool) -> Result<(Page, Option<SequelBuilder>), QueryError> {
        if !self.query.reads_items {
            let _ = self.take(&[], &[], &ItemView::of_json("{}"), None)?;
            exhausted = true;
        }
        // Part of a scan says nothing about sorted or grouped rows, so that page stays empty.
        if self.streams() || !(exhausted || self.has_all_rows) {
            return Ok((self.pager.finish(!exhausted)?, None));
        }
        let mut rows = match self.later_rows {
            LaterRows::Replayed { has_more } => return Ok((self.pager.finish(has_more)?, None)),
            LaterRows::Gathering(rows) => Some(rows),
            LaterRows::Unknown => None,
        };
        let items = self.stages.first_mut().and_then(|stage| stage.sequel.take());
        let budget = Budget::new(self.query.allowance);
        let scope = Scope::new(constants(&self.query, &self.pager), &budget, &[], None);
        let mut has_more = false;
        for (index, statement) in self.query.statements().enumerate() {
            let stage = self.stages.remove(0);
            let mut emit = |position: &[u8], row: Value<'_>| {
                if let Some(rows) = rows.as_mut().filter(|_| self.stages.is_empty()) {
                    return rows.offer(&mut self.pager, &budget, position, row);
                }
                let later = Pipeline { query: &self.query, index: index + 1, stages: &mut self.stages };
                later.forward(&mut self.pager, &scope, position, row)
            };
            has_more = stage.finish(statement, &scope, &mut emit)?;
        }
        let rows = rows.map(|rows| rows.finish(has_more));
        let has_more = has_more || rows.as_ref().is_some_and(SequelBuilder::is_cut_short);
        Ok((self.pager.finish(has_more)?, rows.or(items)))
    }

    fn push_view(&mut self, key: &[u8], rank: &[u8], item: &ItemView<'_>, ready: Option<Values>) -> Flow {
        if self.needs_items() { self.take(key, rank, item, ready) } else { Ok(Break(())) }
    }

    fn take(&mut self, key: &[u8], rank: &[u8], item: &ItemView<'_>, ready: Option<Values>) -> Flow {
        let budget = Budget::new(self.query.allowance);
        let mut scope = Scope::new(constants(&self.query, &self.pager), &budget, key, Some(item));
        scope.precomputed = ready.map(|values| (self.query.first_statement(), values));
        if self.streams() {
            return stream(&self.query.statement, &scope, &mut self.pager);
        }
        let flow =
            Pipeline { query: &self.query, index: 0, stages: &mut self.stages }.feed(&mut self.pager, &scope, rank)?;
        self.has_all_rows = flow.is_break();
        Ok(flow)
    }
}

fn constants<'a>(query: &'a Query, pager: &Pager) -> Constants<'a> {
    Constants { parameters: &query.parameters, now_millis: pager.now_millis(), random_seed: pager.random_seed() }
}

/// Gives the pager those rows of one item that no earlier page had.
fn stream(statement: &Statement, item: &Scope<'_>, pager: &mut Pager) -> Flow {
    let Some(mut taken) = pager.enter_item(item.key) else { return Ok(Break(())) };
    let (mut count, is_first_page) = (0, taken == 0);
    let _ = item.each_row(statement, &mut |row| {
        if count == taken && !pager.is_full() {
            let is_taken = row.budget.releasing(|| pager.take(item.key, row.value_of(&statement.projection)?))?;
            taken += u32::from(is_taken);
        }
        count += 1;
        // It counts on when its first page is full, so that a join that explodes is refused there.
        Ok(if count > taken && !is_first_page { Break(()) } else { Continue(()) })
    })?;
    Ok(pager.leave_item(item.key, taken, count))
}

/// The stages of a query's statements from `index` on.
struct Pipeline<'a> {
    query: &'a Query,
    index: usize,
    stages: &'a mut [Stage],
}

impl Pipeline<'_> {
    /// Adds the rows of one item to the first stage.
    fn feed(self, pager: &mut Pager, item: &Scope<'_>, rank: &[u8]) -> Flow {
        let Self { query, index, stages } = self;
        let (Some(statement), Some((stage, later))) = (query.statements().nth(index), stages.split_first_mut()) else {
            return Ok(Break(()));
        };
        let mut emit = |position: &[u8], row: Value<'_>| {
            Pipeline { query, index: index + 1, stages: later }.forward(pager, item, position, row)
        };
        let (mut count, mut numbered) = (0_u32, Vec::new());
        item.each_row(statement, &mut |row| {
            let mut key = rank;
            if !statement.sources.is_empty() {
                count += 1;
                numbered.clear();
                numbered.extend(key.iter().chain(&count.to_be_bytes()));
                key = &numbered;
            }
            row.budget.releasing(|| stage.add(statement, row, key, &mut emit))
        })
    }

    /// Takes a row of the stage before: as the item of the next statement, or else for the page.
    fn forward(self, pager: &mut Pager, outer: &Scope<'_>, position: &[u8], row: Value<'_>) -> Flow {
        if self.stages.is_empty() {
            return pager.offer(position, row);
        }
        let Some(row) = row else { return Ok(Continue(())) };
        self.feed(pager, &Scope::new(outer.constants, outer.budget, position, Some(&ItemView::of_json(&row))), position)
    }
}
