//! A condition on one item, as conditional writes and filters on expirations take it.

use std::sync::Arc;

use super::budget::Budget;
use super::function::Patterns;
use super::item::{HEADER_PROPERTIES, ItemView};
use super::scope::{Constants, Scope};
use super::syntax::{Expression, Parameter};
use super::{QueryError, parser, value};
use crate::model::{self, ContainerRid, Error, Item, Predicate, Timestamp};

/// A checked condition, with its parameters. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Condition(Arc<Checked>, Option<ContainerRid>);

#[derive(Debug)]
struct Checked {
    field: String,
    expression: Expression,
    parameters: Vec<Parameter>,
    random_seed: u64,
    reads_body: bool,
}

impl Condition {
    /// Checks an expression on the item `c`, or `FROM x WHERE` and an expression on `x`. Errors name
    /// the request's `field`. A parameter is a name, with its `@`, and a JSON text.
    pub fn new(field: &str, text: &str, parameters: &[(String, String)]) -> model::Result<Self> {
        Self::parse(field, text, parameters, &Patterns::default())
    }

    fn parse(field: &str, text: &str, parameters: &[(String, String)], patterns: &Patterns) -> model::Result<Self> {
        let parsed = parser::condition(text, parameters, patterns).map_err(|error| refusal(field, &error))?;
        let parser::Checked { syntax: mut expression, parameters, random_seed } = parsed;
        let reads_body = expression.reads_other_than(&HEADER_PROPERTIES);
        let field = field.to_owned();
        Ok(Self(Arc::new(Checked { field, expression, parameters, random_seed, reads_body }), None))
    }

    /// With a `container`, it sees the system properties of Cosmos DB.
    pub fn showing(self, container: Option<ContainerRid>) -> Self {
        Self(self.0, container)
    }
}

/// Reads the conditions of one request. Their regular expressions share one limit.
#[derive(Default)]
pub struct Conditions {
    patterns: Patterns,
    /// With its text and parameters. The writes often all have the same.
    last: Option<(Condition, String, Parameters)>,
}

type Parameters = Vec<(String, String)>;

impl Conditions {
    pub fn read(&mut self, field: &str, text: String, parameters: Parameters) -> model::Result<Condition> {
        if let Some((last, ..)) = self.last.as_ref().filter(|last| last.1 == text && last.2 == parameters) {
            return Ok(last.clone());
        }
        let condition = Condition::parse(field, &text, &parameters, &self.patterns)?;
        self.last = Some((condition.clone(), text, parameters));
        Ok(condition)
    }

    /// The memory of their regular expressions, which can be far more than that of the texts.
    pub fn pattern_bytes(&self) -> usize {
        self.patterns.bytes()
    }
}

impl Predicate for Condition {
    /// False if the header is enough to judge an item, and then [`Self::holds`] ignores the body.
    fn reads_body(&self) -> bool {
        self.0.reads_body
    }

    /// Whether the condition is exactly true. An item with an empty body has only the properties of
    /// its header. The work is bounded tightly enough for the store's actor.
    fn holds(&self, item: &Item, now: Timestamp) -> model::Result<bool> {
        let Checked { field, expression, parameters, random_seed, reads_body } = &*self.0;
        let (view, budget) =
            (ItemView::of_item(item.into(), *reads_body, self.1)?, Budget::for_condition(item.header.bytes as usize));
        let constants = Constants { parameters, now_millis: now.0, random_seed: *random_seed };
        let scope = Scope::new(constants, &budget, item.header.key.as_bytes(), Some(&view));
        let value = scope.evaluate(expression).map_err(|error| refusal(field, &error))?;
        Ok(value::truth(&value) == Some(true))
    }
}

fn refusal(field: &str, error: &QueryError) -> Error {
    Error::new(error.reason(), format!("{field}: {error}"))
}
