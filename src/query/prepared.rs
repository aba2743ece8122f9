//! A prepared query: its statement, parsed and checked, with the values of its parameters.

use super::aggregate::Aggregate;
use super::budget::Allowance;
use super::item::PROPERTIES_WITHOUT_BODY;
use super::syntax::{Expression, Origin, Parameter, Slot, Statement, Term};
use super::{QueryError, lexer, limits, parser};
use crate::model::{ContainerRid, KeySpan};

/// A checked query, with its parameters.
#[derive(Clone, Debug)]
pub struct Query {
    /// The subqueries in `FROM` whose rows depend on more than one item, the innermost first. The rows
    /// of each are the items of the next, and those of the last are the items of `statement`.
    pub(super) subqueries: Vec<Statement>,
    pub(super) statement: Statement,
    /// By [`Term::Parameter`].
    pub(super) parameters: Vec<Parameter>,
    pub(super) allowance: Allowance,
    pub(super) random_seed: u64,
    /// Without `FROM`, it is evaluated once and reads no item.
    pub(super) reads_items: bool,
    reads_body: bool,
    /// Whether its rows can depend on several items, and it [reads their times](super::syntax::Expression::reads_times).
    pub(super) combines_by_time: bool,
    /// If set, its items have the system properties of Cosmos DB.
    pub(super) container: Option<ContainerRid>,
    /// If set, its plan gives it only the items whose partition keys lie in this.
    pub(super) span: Option<KeySpan>,
}

/// How the items of a container look to a Cosmos DB client, and which of them it asks for.
#[derive(Clone, Debug, Hash)]
pub struct Resources {
    pub rid: ContainerRid,
    pub span: Option<KeySpan>,
}

impl Query {
    /// Checks a query. A parameter is a name, with its `@`, and a JSON text.
    pub fn parse(text: &str, parameters: &[(String, String)]) -> Result<Query, QueryError> {
        Self::parse_within(text, parameters, Allowance::default())
    }

    /// The same, with other limits on the work of parsing it, of planning it, and of each item.
    pub fn parse_within(
        text: &str,
        parameters: &[(String, String)],
        allowance: Allowance,
    ) -> Result<Query, QueryError> {
        let parser::Checked { syntax: mut statement, parameters, random_seed } =
            parser::query(text, parameters, allowance)?;
        let reads_items = innermost(&statement).scans;
        let mut subqueries = Vec::new();
        detach_subqueries(&mut statement, &mut subqueries);
        let combines = statement.combines_items() || !subqueries.is_empty();
        let mut expressions = subqueries.first_mut().unwrap_or(&mut statement).expressions_mut();
        let reads_body = expressions.iter_mut().any(|expression| expression.reads_other_than(&PROPERTIES_WITHOUT_BODY));
        let combines_by_time = combines && expressions.iter_mut().any(|expression| expression.reads_times());
        Ok(Query {
            combines_by_time,
            subqueries,
            statement,
            parameters,
            allowance,
            random_seed,
            reads_items,
            reads_body,
            container: None,
            span: None,
        })
    }

    pub fn showing(self, Resources { rid, span }: &Resources) -> Self {
        Self { container: Some(*rid), span: span.clone(), ..self }
    }

    /// False if headers are enough to answer it, as for `COUNT(1)`, so that no body need be read.
    pub fn reads_body(&self) -> bool {
        self.reads_body
    }

    /// Whether it makes one row of all the items.
    pub fn is_one_aggregate(&self) -> bool {
        self.statement.grouping.is_some() && self.statement.group_by.is_empty()
    }

    /// The one that is evaluated for each item.
    pub(super) fn first_statement(&self) -> &Statement {
        self.subqueries.first().unwrap_or(&self.statement)
    }

    /// Whether it only sorts the rows of items, so that it has its page once it has seen the first few in order.
    pub(super) fn sorts_items(&self) -> bool {
        let statement = &self.statement;
        self.subqueries.is_empty()
            && statement.grouping.is_none()
            && !statement.order_by.is_empty()
            && (!statement.distinct || statement.sorts_by_selected())
    }

    /// If all that it needs of the items is one `MIN` or `MAX`: the argument, and whether it is the latter.
    pub(super) fn extreme(&self) -> Option<(&Expression, bool)> {
        let grouping =
            self.statement.grouping.as_ref().filter(|_| self.is_one_aggregate() && self.subqueries.is_empty())?;
        let [Slot { aggregate: aggregate @ (Aggregate::Minimum | Aggregate::Maximum), argument }] = &grouping.slots[..]
        else {
            return None;
        };
        Some((argument, *aggregate == Aggregate::Maximum))
    }

    /// Whether all that it needs of the items is how many there are.
    pub(super) fn only_counts(&self) -> bool {
        let Statement { scans, sources, filter, group_by, grouping, .. } = &self.statement;
        let counts_all = |slot: &Slot| slot.aggregate == Aggregate::Count && slot.argument.is_always_defined();
        *scans
            && self.subqueries.is_empty()
            && sources.is_empty()
            && filter.is_none()
            && group_by.is_empty()
            && grouping.as_ref().is_some_and(|grouping| grouping.slots.iter().all(counts_all))
    }

    /// In the order in which rows pass through them.
    pub(super) fn statements(&self) -> impl Iterator<Item = &Statement> {
        self.subqueries.iter().chain([&self.statement])
    }
}

/// Whether a text begins with `SELECT VALUE`, perhaps with `DISTINCT` or `TOP` between.
pub fn selects_value(text: &str) -> bool {
    let tokens =
        if text.len() <= limits::MAX_TEXT_BYTES { lexer::tokenize(text).unwrap_or_default() } else { Vec::new() };
    let is_skipped =
        |index: usize| ["DISTINCT", "TOP"].iter().any(|word| tokens[index].is(word)) || tokens[index - 1].is("TOP");
    (1..tokens.len()).find(|index| !is_skipped(*index)).is_some_and(|index| tokens[index].is("VALUE"))
}

/// The statement that reads the container, if any does.
fn innermost(statement: &Statement) -> &Statement {
    match statement.sources.first().map(|source| &source.origin) {
        Some(Origin::Subquery(inner)) if !statement.scans => innermost(inner),
        _ => statement,
    }
}

/// Moves out the subqueries over the container that sort, group or slice. The others stay, since they
/// give the same rows when they are run for one item at a time.
fn detach_subqueries(statement: &mut Statement, detached: &mut Vec<Statement>) {
    let ignores_order = statement.grouping.is_some() || !statement.order_by.is_empty();
    let Some(source) = statement.sources.first_mut().filter(|_| !statement.scans) else { return };
    let Origin::Subquery(inner) = &mut source.origin else { return };
    if ignores_order && !inner.slices() {
        inner.order_by.clear();
    }
    detach_subqueries(inner, detached);
    if (inner.sorts() || inner.slices() || inner.grouping.is_some())
        && let Origin::Subquery(inner) = std::mem::replace(&mut source.origin, Origin::Path(Term::Item.into()))
    {
        detached.push(*inner);
    }
}
