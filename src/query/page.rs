//! Cuts rows, offered in their final order, into a page, and says where the next page starts.

use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};

use super::QueryError;
use super::limits::MAX_PAGE_BYTES;
use super::syntax::Statement;

/// An upper bound on the bytes that a reply needs to frame one row.
const ROW_OVERHEAD_BYTES: usize = 8;

/// An upper bound on the encoded size of a [`Progress`], without its position.
const PROGRESS_OVERHEAD_BYTES: usize = 64;

/// Part of a query's result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Page {
    /// JSON texts.
    pub rows: Vec<String>,
    /// Present if there may be more rows, however few this page has.
    pub resume: Option<Vec<u8>>,
}

/// The state that a page token carries from one page to the next.
#[derive(Debug, Serialize, Deserialize)]
struct Progress {
    /// The time of the first page, so that filters and sort keys that read it agree on every page.
    now_millis: i64,
    /// What is left of `OFFSET`.
    to_skip: u64,
    /// What is left of `TOP` or `LIMIT`.
    to_return: Option<u64>,
    /// Everything up to and including this has been returned or skipped.
    position: Option<Vec<u8>>,
}

#[derive(Debug)]
pub struct Pager {
    progress: Progress,
    page_size: usize,
    rows: Vec<String>,
    bytes: usize,
    has_advanced: bool,
    /// Whether something was offered and left for the next page.
    has_declined: bool,
}

impl Pager {
    pub fn new(
        statement: &Statement,
        page_size: usize,
        resume: Option<&[u8]>,
        now_millis: i64,
    ) -> Result<Self, QueryError> {
        let is_possible = |progress: &Progress| {
            progress.to_skip <= statement.offset
                && progress.to_return.is_some() == statement.limit.is_some()
                && progress.to_return <= statement.limit
        };
        let progress = match resume.map(postcard::take_from_bytes) {
            None => Progress { now_millis, to_skip: statement.offset, to_return: statement.limit, position: None },
            Some(Ok((progress, []))) if is_possible(&progress) => progress,
            Some(_) => return Err(QueryError::InvalidPageToken),
        };
        Ok(Self {
            progress,
            page_size: page_size.max(1),
            rows: Vec::new(),
            bytes: PROGRESS_OVERHEAD_BYTES,
            has_advanced: false,
            has_declined: false,
        })
    }

    pub fn now_millis(&self) -> i64 {
        self.progress.now_millis
    }

    pub fn position(&self) -> Option<&[u8]> {
        self.progress.position.as_deref()
    }

    pub fn has_advanced(&self) -> bool {
        self.has_advanced
    }

    pub fn is_skipping(&self) -> bool {
        self.progress.to_skip > 0
    }

    /// Whether `TOP` or `LIMIT` has been reached.
    pub fn is_finished(&self) -> bool {
        self.progress.to_return == Some(0)
    }

    /// The most rows that this page can use, those that it skips included.
    pub fn demand(&self) -> usize {
        let page_size = self.page_size as u64;
        let returned = page_size.min(self.progress.to_return.unwrap_or(u64::MAX));
        usize::try_from(returned.saturating_add(self.progress.to_skip)).unwrap_or(usize::MAX)
    }

    /// Takes what lies at the next position, which may be no row. `Break` means the page is full.
    pub fn offer(
        &mut self,
        position: &[u8],
        row: Option<impl AsRef<str> + Into<String>>,
    ) -> Result<ControlFlow<()>, QueryError> {
        let row_bytes = match &row {
            Some(row) if !self.is_skipping() => row.as_ref().len() + ROW_OVERHEAD_BYTES,
            _ => 0,
        };
        let fits = self.bytes + row_bytes + position.len() < MAX_PAGE_BYTES;
        if self.is_full() || (!fits && !self.rows.is_empty()) {
            self.has_declined = true;
            return Ok(ControlFlow::Break(()));
        }
        if !fits {
            return Err(QueryError::RowTooLarge);
        }
        match row {
            None => {}
            Some(_) if self.is_skipping() => self.progress.to_skip -= 1,
            Some(row) => {
                self.rows.push(row.into());
                self.bytes += row_bytes;
                self.progress.to_return = self.progress.to_return.map(|count| count - 1);
            }
        }
        position.clone_into(self.progress.position.get_or_insert_default());
        self.has_advanced = true;
        Ok(match self.is_full() {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        })
    }

    /// Ends the page. `has_more` says whether there may be rows that were never offered.
    pub fn finish(self, has_more: bool) -> Result<Page, QueryError> {
        let continues = (has_more || self.has_declined) && !self.is_finished();
        let resume = continues.then(|| postcard::to_stdvec(&self.progress));
        Ok(Page { rows: self.rows, resume: resume.transpose().map_err(|_| QueryError::InvalidPageToken)? })
    }

    fn is_full(&self) -> bool {
        self.has_declined || self.is_finished() || self.rows.len() >= self.page_size
    }
}
