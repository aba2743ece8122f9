//! Gathers the rows that follow a page, for a sequel of [rows](super::SequelKind::Rows).

use std::ops::ControlFlow::{Break, Continue};

use super::SequelBuilder;
use super::budget::Budget;
use super::page::Pager;
use super::stage::Flow;
use super::value::Value;

#[derive(Debug)]
pub enum LaterRows {
    Unknown,
    Gathering(Box<RowGatherer>),
    /// The page has been made from a sequel.
    Replayed {
        has_more: bool,
    },
}

/// It stands between the last stage and the pager, and goes on taking rows when the page is full.
#[derive(Debug)]
pub struct RowGatherer {
    builder: SequelBuilder,
    last_position: Vec<u8>,
    has_stopped: bool,
}

impl RowGatherer {
    pub fn new(builder: SequelBuilder) -> Self {
        Self { builder, last_position: Vec::new(), has_stopped: false }
    }

    pub fn offer(&mut self, pager: &mut Pager, budget: &Budget, position: &[u8], row: Value<'_>) -> Flow {
        if let Some(row) = &row {
            self.builder.push(position, row.as_bytes());
        }
        position.clone_into(&mut self.last_position);
        self.has_stopped = pager.offer(position, row)?.is_break() && !budget.has_work_to_spare();
        Ok(if self.has_stopped { Break(()) } else { Continue(()) })
    }

    /// `has_more` says that the last stage had to leave rows out.
    pub fn finish(mut self, has_more: bool) -> SequelBuilder {
        if has_more || self.has_stopped {
            // This makes it the least position after the last.
            self.last_position.push(0);
            self.builder.cut_at(&self.last_position);
        }
        self.builder
    }
}
