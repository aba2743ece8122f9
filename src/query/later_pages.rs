//! How a run gathers a sequel for its later pages, and how they follow it.

use super::later_rows::{LaterRows, RowGatherer};
use super::run::Run;
use super::{Query, SequelBuilder, SequelKind, SequelReader, Spill};
use crate::model::{self, Error};

impl Run {
    /// Which kind of sequel could serve its later pages, unless it streams.
    pub fn sequel_kind(&self) -> Option<SequelKind> {
        let Query { statement, subqueries, combines_by_time, .. } = &*self.query;
        // A touch can change an item's times with no sign that the sequel is out of date.
        if self.streams() || self.query.is_one_aggregate() || *combines_by_time {
            return None;
        }
        let position_follows_from_item = subqueries.is_empty()
            && match statement.grouping {
                Some(_) => !statement.sorts(),
                None => !statement.distinct || statement.sorts_by_selected(),
            };
        Some(match (position_follows_from_item, statement.combines_items()) {
            (true, false) => SequelKind::Items,
            (true, true) => SequelKind::Groups,
            (false, _) => SequelKind::Rows,
        })
    }

    /// Whether an item can have several rows, and so several places in a sequel.
    pub fn has_joins(&self) -> bool {
        !self.query.first_statement().sources.is_empty()
    }

    /// For a query whose items come in the order of its rows, and no later one of which has a row before `bound`. If those
    /// would change nothing in its page, it ends any sequel there and returns true, and the scan must end.
    pub fn try_end_before(&mut self, bound: &[u8]) -> bool {
        let Some(stage) = self.stages.first_mut() else { return false };
        if self.query.extreme().is_some() {
            return stage.best_position().is_some_and(|best| &best[..] <= bound);
        }
        let ends = stage.end_mut().is_some_and(|end| end.as_deref().is_some_and(|end| end <= bound));
        if ends && let Some(sequel) = &mut stage.sequel {
            sequel.cut_at(bound);
        }
        ends
    }

    /// Notes the rows of the later pages, if there can be any.
    pub fn begin_sequel(&mut self, spill: Option<Box<dyn Spill>>) {
        let kind = self.sequel_kind().filter(|_| !self.pager.is_last());
        let Some((kind, stage)) = kind.zip(self.stages.last_mut()) else { return };
        let builder = SequelBuilder::new(self.pager.position(), spill);
        if kind == SequelKind::Rows {
            stage.widen();
            self.later_rows = LaterRows::Gathering(Box::new(RowGatherer::new(builder)));
        } else {
            stage.sequel = Some(builder);
        }
    }

    /// Takes its page from a sequel, and ends it where that ends. It returns the reader if that names items, which the
    /// caller must then push.
    pub fn follow(&mut self, mut reader: SequelReader) -> model::Result<Option<SequelReader>> {
        if self.sequel_kind() != Some(SequelKind::Rows) {
            if let Some(end) = self.stages.first_mut().and_then(|stage| stage.end_mut()) {
                *end = reader.sequel.ceiling().map(<[u8]>::to_vec);
            }
            return Ok(Some(reader));
        }
        while let Some((position, row)) = reader.peek().filter(|_| !self.pager.is_full()) {
            let _ = self.pager.offer(position, Some(str::from_utf8(row).map_err(Error::internal)?.into()))?;
            reader.advance()?;
        }
        let has_more = reader.peek().is_some() || reader.sequel.ceiling().is_some();
        (self.later_rows, self.has_all_rows) = (LaterRows::Replayed { has_more }, true);
        Ok(None)
    }
}
