//! `FROM`, `JOIN` and `WHERE` within one item, and the subqueries that are made of them.
//!
//! Rows are handed to a callback as they are made, so a join holds no more than its current row.

use std::borrow::Cow;
use std::ops::ControlFlow::{self, Break, Continue};

use smallvec::SmallVec;

use super::QueryError;
use super::scope::{Kept, Scope};
use super::stage::{Flow, Stage};
use super::syntax::{Origin, Reduction, Source, Statement};
use super::value::{self, Builder, Value};
use crate::model::json;

/// What it costs to start a subquery.
const STEPS_PER_SUBQUERY: usize = 128;

impl Scope<'_> {
    /// Visits each row that the statement's sources make and its filter keeps.
    pub fn each_row(&self, statement: &Statement, visit: &mut dyn FnMut(&Scope<'_>) -> Flow) -> Flow {
        self.join(&statement.sources, &mut |row| match &statement.filter {
            Some(filter) if value::truth(&row.value_of(filter)?) != Some(true) => Ok(Continue(())),
            _ => visit(row),
        })
    }

    fn join(&self, sources: &[Source], visit: &mut dyn FnMut(&Scope<'_>) -> Flow) -> Flow {
        let Some((source, later)) = sources.split_first() else { return visit(self) };
        let (mut ordinal, invariants) = (0, SmallVec::<[_; 4]>::from_elem(Kept::new(), source.invariant_count));
        let mut bind = |json: &str| {
            self.budget.join()?;
            ordinal += 1;
            self.with(source.level, ordinal, &[Some(json.into())], &invariants, |row| row.join(later, visit))
        };
        let mut take = |json: Cow<'_, str>| {
            if !source.iterates {
                return bind(&json);
            }
            for element in json::children(&json).take_while(|_| json.starts_with('[')) {
                if bind(element.value)?.is_break() {
                    return Ok(Break(()));
                }
            }
            Ok(Continue(()))
        };
        match &source.origin {
            Origin::Path(path) => self.evaluate(path)?.map_or(Ok(Continue(())), take),
            Origin::Subquery(statement) => self.each_result(statement, &mut take),
        }
    }

    /// Visits each row of a subquery's result. `Break` means that `visit` asked for it.
    fn each_result(&self, statement: &Statement, visit: &mut dyn FnMut(Cow<'_, str>) -> Flow) -> Flow {
        self.budget.work(STEPS_PER_SUBQUERY)?;
        let mut flow = Continue(());
        let mut emit = |_: &[u8], row: Value<'_>| {
            flow = row.map_or(Ok(Continue(())), &mut *visit)?;
            Ok(flow)
        };
        let mut stage = Stage::within_item(statement)?;
        let mut count = 0_u32;
        let _ = self.each_row(statement, &mut |row| {
            count += 1;
            stage.add(statement, row, &count.to_be_bytes(), &mut emit)
        })?;
        stage.finish(statement, self, &mut emit)?;
        Ok(flow)
    }

    /// The value of a subquery in an expression.
    pub fn reduce(&self, reduction: Reduction, statement: &Statement) -> Result<Value<'static>, QueryError> {
        let mut array = (reduction == Reduction::Array).then(|| Builder::array(self.budget));
        let mut kept = None;
        let flow: ControlFlow<()> = self.each_result(statement, &mut |row| {
            match (reduction, &mut array) {
                (_, Some(array)) => array.push(&row)?,
                (Reduction::Exists, _) => return Ok(Break(())),
                (Reduction::Only, _) if kept.is_some() => return Err(QueryError::SeveralRows),
                _ => kept = Some(row.into_owned()),
            }
            Ok(if reduction == Reduction::First { Break(()) } else { Continue(()) })
        })?;
        self.budget.build(kept.as_ref().map_or(0, String::len))?;
        Ok(match reduction {
            Reduction::Exists => value::from_truth(Some(flow.is_break())),
            _ => array.map(Builder::finish).or(kept.map(Cow::Owned)),
        })
    }
}
