//! Resolves names, and moves aggregates into the slots of groups.
//!
//! Each source of a statement, and then its group, gets a *level*, by which a variable refers to it.
//! A source that only gives another name to the item or to a variable is dropped, so `FROM c` costs
//! nothing and `c.a` reads the item directly, in a subquery too.

use super::QueryError;
use super::aggregate::Aggregate;
use super::error::excerpt;
use super::invariants::{Levels, Variables};
use super::syntax::{Expression, Grouping, Name, Origin, Slot, Statement, Term};

/// The most levels, and names, in use at once. Each level takes room on the stack.
const MAX_LEVELS: usize = Levels::BITS as usize;

struct Binder<'a> {
    text: &'a str,
    /// The names in scope, the innermost last, and what they stand for.
    names: Vec<(String, Term)>,
    next_level: usize,
}

pub fn query(text: &str, statement: &mut Statement) -> Result<(), QueryError> {
    Binder { text, names: Vec::new(), next_level: 0 }.statement(statement, true)?;
    Variables::default().mark_statement(statement);
    Ok(())
}

pub fn condition(text: &str, item_name: &str, condition: &mut Expression) -> Result<(), QueryError> {
    Binder { text, names: vec![(item_name.to_owned(), Term::Item)], next_level: 0 }.expression(condition)?;
    Variables::default().mark(condition);
    Ok(())
}

impl Binder<'_> {
    /// `is_over_items` says that the first source is the container, or a subquery over it.
    fn statement(&mut self, statement: &mut Statement, is_over_items: bool) -> Result<(), QueryError> {
        let (outer_names, first_level) = (self.names.len(), self.next_level);
        let mut sources = Vec::new();
        for (index, mut source) in std::mem::take(&mut statement.sources).into_iter().enumerate() {
            let is_container = is_over_items && index == 0;
            match &mut source.origin {
                Origin::Subquery(inner) => self.statement(inner, is_container)?,
                Origin::Path(path) => {
                    if is_container && matches!(path.first, Term::Name(_)) {
                        (path.first, statement.scans) = (Term::Item, true);
                    }
                    self.expression(path)?;
                }
            }
            let alias = std::mem::take(&mut source.alias);
            let meaning = match &source.origin {
                Origin::Path(Expression { first: named @ (Term::Item | Term::Variable { .. }), steps, .. })
                    if steps.is_empty() && !source.iterates =>
                {
                    named.clone()
                }
                _ => {
                    source.level = self.take_level()?;
                    let variable = Term::Variable { level: source.level, index: 0 };
                    sources.push(source);
                    variable
                }
            };
            self.declare(alias, meaning, outer_names)?;
        }
        let group_level = self.take_level()?;
        for expression in statement.expressions_mut() {
            self.expression(expression)?;
        }
        statement.sources = sources;
        self.names.truncate(outer_names);
        group(statement, first_level, group_level)
    }

    fn take_level(&mut self) -> Result<usize, QueryError> {
        self.next_level += 1;
        check_count(self.next_level).map(|()| self.next_level - 1)
    }

    fn declare(&mut self, alias: Name, meaning: Term, outer_names: usize) -> Result<(), QueryError> {
        if !alias.text.is_empty() && self.names[outer_names..].iter().any(|(name, _)| *name == alias.text) {
            let problem = format!("the name {} is used twice; rename one", excerpt(&alias.text));
            return Err(QueryError::syntax(self.text, alias.offset, problem));
        }
        self.names.push((alias.text, meaning));
        check_count(self.names.len())
    }

    fn expression(&mut self, expression: &mut Expression) -> Result<(), QueryError> {
        match &mut expression.first {
            Term::Name(name) => expression.first = self.resolve(name)?,
            Term::ItemFunction(function, argument) => {
                if let Some(name) = argument.take()
                    && self.resolve(&name)? != Term::Item
                {
                    return Err(QueryError::syntax(self.text, name.offset, function.misuse()));
                }
            }
            Term::Subquery(_, statement) => {
                // Unlike a subquery in FROM, this one has ended before anything else is bound.
                let next_level = self.next_level;
                self.statement(statement, false)?;
                self.next_level = next_level;
            }
            first => first.children_mut().into_iter().try_for_each(|child| self.expression(child))?,
        }
        expression.steps.iter_mut().flat_map(|step| &mut step.operands).try_for_each(|operand| self.expression(operand))
    }

    fn resolve(&self, name: &Name) -> Result<Term, QueryError> {
        if let Some((_, meaning)) = self.names.iter().rfind(|(known, _)| *known == name.text) {
            return Ok(meaning.clone());
        }
        let shown = excerpt(&name.text);
        let problem = match (name.text.as_str(), self.names.iter().rfind(|(known, _)| !known.is_empty())) {
            ("NaN", _) => return Ok(Term::NotANumber),
            ("Infinity", _) => return Ok(Term::Literal("1e999".to_owned())),
            (_, Some((known, _))) => {
                format!("{shown} is unknown; expected a path from a name such as {}", excerpt(known))
            }
            (_, None) => format!("{shown} is unknown; name the item with FROM {shown}"),
        };
        Err(QueryError::syntax(self.text, name.offset, problem))
    }
}

fn check_count(count: usize) -> Result<(), QueryError> {
    if count > MAX_LEVELS {
        return Err(QueryError::TooComplex { limit: MAX_LEVELS, unit: "joins and subqueries in use at once" });
    }
    Ok(())
}

/// If the statement groups or aggregates, makes its projection and sort keys read the group's slots:
/// one for each `GROUP BY` expression, and one for each aggregate.
fn group(statement: &mut Statement, first_level: usize, level: usize) -> Result<(), QueryError> {
    let (keys, scans) = (&statement.group_by, statement.scans);
    let mut slots: Vec<_> =
        keys.iter().map(|key| Slot { aggregate: Aggregate::First, argument: key.clone() }).collect();
    // Returns whether the expression still reads a row of the statement.
    let mut rewrite = |root: &mut Expression| {
        let (mut pending, mut reads_row) = (vec![root], false);
        while let Some(expression) = pending.pop() {
            let grouped = keys.iter().enumerate().filter(|(_, key)| expression.starts_with(key));
            if let Some((index, key)) = grouped.max_by_key(|(_, key)| key.steps.len()) {
                expression.first = Term::Variable { level, index };
                expression.steps.drain(..key.steps.len());
            } else if let Term::Aggregate(aggregate, argument) = &mut expression.first {
                let argument = std::mem::replace(&mut **argument, Term::Undefined.into());
                slots.push(Slot { aggregate: *aggregate, argument });
                expression.first = Term::Variable { level, index: slots.len() - 1 };
            }
            reads_row |= match expression.first {
                Term::Item | Term::ItemFunction(..) => scans,
                Term::Variable { level: read, .. } => (first_level..level).contains(&read),
                _ => false,
            };
            pending.extend(expression.children_mut());
        }
        reads_row
    };
    let selects_row = rewrite(&mut statement.projection);
    let rows_in_sort_keys =
        statement.order_by.iter_mut().map(|key| rewrite(&mut key.expression)).filter(|reads| *reads);
    let sorts_by_row = rows_in_sort_keys.count() > 0;
    if slots.is_empty() {
        return Ok(());
    }
    if selects_row || (sorts_by_row && !keys.is_empty()) {
        return Err(QueryError::Ungrouped);
    }
    if keys.is_empty() {
        // There is only one row.
        statement.order_by.clear();
    }
    statement.grouping = Some(Grouping { level, slots });
    Ok(())
}
