//! A prepared query: its statement, parsed and checked, with the values of its parameters.

use std::collections::HashMap;

use super::aggregate::{self, Slot};
use super::limits::MAX_TEXT_BYTES;
use super::syntax::{Expression, Operator, Statement, Step, Term};
use super::{QueryError, lexer, parser};
use crate::model::json;

/// A checked query, with its parameters.
#[derive(Clone, Debug)]
pub struct Query {
    pub(super) statement: Statement,
    /// What each group accumulates. `None` if the query neither groups nor aggregates.
    pub(super) slots: Option<Vec<Slot>>,
    /// Compact JSON texts, by [`Term::Parameter`].
    pub(super) parameters: Vec<String>,
}

impl Query {
    /// Checks a query. A parameter is a name, with its `@`, and a JSON text.
    pub fn parse(text: &str, parameters: &[(String, String)]) -> Result<Query, QueryError> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(QueryError::TextTooLong);
        }
        let mut names = HashMap::new();
        let mut values = Vec::new();
        for (name, value) in parameters {
            let refuse = |problem: &str| QueryError::parameter(name, problem);
            if !lexer::is_parameter_name(name) {
                return Err(refuse("needs a name of @ and then letters, digits or _"));
            }
            if names.insert(name.as_str(), values.len()).is_some() {
                return Err(refuse("is given twice; give it once"));
            }
            let value = json::compact(value);
            values.push(value.map_err(|error| refuse(&format!("needs another value: {error}")))?);
        }
        let mut statement = parser::parse(text, &names, &values)?;
        Ok(Query { slots: aggregate::bind(&mut statement)?, statement, parameters: values })
    }

    /// The JSON text of the scalar that every matching item has at `path`, if the filter says so
    /// in an equality that only `AND` joins to the rest.
    pub fn partition_key(&self, path: &[String]) -> Option<String> {
        let filter = self.statement.filter.as_ref()?;
        self.pinned(filter, path).map(str::to_owned)
    }

    fn pinned<'a>(&'a self, condition: &'a Expression, path: &[String]) -> Option<&'a str> {
        let mut steps = condition.steps.as_slice();
        while let Some((last, earlier)) = steps.split_last() {
            let [right] = last.operands.as_slice() else {
                return None;
            };
            match last.operator {
                Operator::And => match self.pinned(right, path) {
                    Some(value) => return Some(value),
                    None => steps = earlier,
                },
                Operator::Equal if self.is_path(&condition.first, earlier, path) => {
                    return self.scalar(&right.first, &right.steps);
                }
                Operator::Equal if self.is_path(&right.first, &right.steps, path) => {
                    return self.scalar(&condition.first, earlier);
                }
                _ => return None,
            }
        }
        None
    }

    fn is_path(&self, first: &Term, steps: &[Step], path: &[String]) -> bool {
        let selects = |(step, name): (&Step, &String)| match step.operands.as_slice() {
            [index] if step.operator == Operator::Index => {
                let index = self.scalar(&index.first, &index.steps);
                index.and_then(json::unquote).as_deref() == Some(name)
            }
            _ => false,
        };
        *first == Term::Item && steps.len() == path.len() && steps.iter().zip(path).all(selects)
    }

    fn scalar<'a>(&'a self, first: &'a Term, steps: &[Step]) -> Option<&'a str> {
        let json = match first {
            Term::Literal(json) => json,
            Term::Parameter(index) => self.parameters.get(*index)?,
            _ => return None,
        };
        (steps.is_empty() && !json.starts_with(['[', '{'])).then_some(json)
    }
}
