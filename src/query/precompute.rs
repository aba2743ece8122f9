//! Evaluates a query's expressions for some items ahead of their turn, so that several threads can share that work.
//!
//! The run still takes the items one by one and in order. It only finds the values of its filter, its keys and its
//! projection ready. An item whose evaluation fails, or is long, is left to the run, which reports it in its place.

use std::sync::Arc;

use super::budget::{Allowance, Budget};
use super::item::{ItemView, Stored};
use super::precomputed::{Precomputed, expressions};
use super::prefilter::Prefilter;
use super::scope::{Constants, Scope};
use super::syntax::Statement;
use super::{Query, value};
use crate::model::{Body, Header, Settings};

/// A value is found by a search among these.
const MAX_EXPRESSIONS: usize = 16;
/// The values of a list may be this much longer than its bodies.
const MAX_GROWTH_BYTES: usize = 256 << 10;

pub struct Precomputer {
    pub(super) query: Arc<Query>,
    pub(super) now_millis: i64,
    pub(super) random_seed: u64,
    pub(super) prefilter: Option<Arc<Prefilter>>,
    /// A sort of items that come in no order projects only the few that are among the first so far.
    pub(super) projects: bool,
}

/// A join would have values for each of its rows.
pub(super) fn suits(statement: &Statement) -> bool {
    statement.sources.is_empty() && expressions(statement, true).nth(MAX_EXPRESSIONS).is_none()
}

impl Precomputer {
    /// Empties each body that the run will not need, while it is still in this core's cache.
    pub fn run(&self, settings: &Settings, headers: &[Header], bodies: &mut [Option<Body>]) -> Precomputed {
        let mut all = Precomputed::default();
        let max_bytes = MAX_GROWTH_BYTES + headers.iter().map(|header| header.bytes as usize).sum::<usize>();
        for (header, body) in headers.iter().zip(bodies) {
            let Some(body) = body.as_mut().filter(|_| all.bytes() < max_bytes) else { break };
            let Some(is_whole) = self.evaluate(Stored::Parts(settings, header, body), &mut all) else { break };
            all.end_item();
            if is_whole {
                *body = Body::default();
            }
        }
        all
    }

    /// Returns whether the values are all that the run needs of the item.
    fn evaluate(&self, item: Stored<'_>, all: &mut Precomputed) -> Option<bool> {
        let (Self { query, now_millis, random_seed, .. }, (header, body)) = (self, item.parts());
        let statement = query.first_statement();
        if self.prefilter.as_ref().is_some_and(|prefilter| !prefilter.passes(&body.0)) {
            all.push("false");
            return Some(true);
        }
        let (view, budget) = (ItemView::of_item(item, true, query.container).ok()?, Budget::new(Allowance::SMALL));
        let constants = Constants { parameters: &query.parameters, now_millis: *now_millis, random_seed: *random_seed };
        let scope = Scope::new(constants, &budget, header.key.as_bytes(), Some(&view));
        for (place, expression) in expressions(statement, self.projects).enumerate() {
            let value = scope.evaluate(expression).ok()?;
            all.push(value.as_deref().unwrap_or_default());
            if place == 0 && statement.filter.is_some() && value::truth(&value) != Some(true) {
                return Some(true);
            }
        }
        Some(self.projects || statement.grouping.is_some())
    }
}
