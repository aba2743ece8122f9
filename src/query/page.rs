//! Cuts rows, offered in their final order, into a page, and says where the next page starts.

use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::QueryError;
use super::limits::MAX_PAGE_BYTES;
use super::syntax::Statement;
use super::value::Value;

/// An upper bound on the bytes that a reply needs to frame one row.
const ROW_OVERHEAD_BYTES: usize = 8;

/// An upper bound on the encoded size of a [`Progress`], without its position, and of its [`Extras`].
const PROGRESS_OVERHEAD_BYTES: usize = 128 + 24 * MAX_UNFINISHED_ITEMS;

const MAX_UNFINISHED_ITEMS: usize = 16;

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

/// It follows the [`Progress`] in a token, and may be left out.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Extras {
    random_seed: u64,
    /// Items after the position in which a page ended: the hash of the key, and how many rows were
    /// taken. There is a second only if an item was written before the first meanwhile, or the first
    /// was deleted.
    unfinished: Vec<(u128, u32)>,
}

#[derive(Debug)]
pub struct Pager {
    progress: Progress,
    extras: Extras,
    page_size: usize,
    rows: Vec<String>,
    bytes: usize,
    /// The rows that this page has returned or skipped.
    pub taken_count: usize,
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
        random_seed: u64,
    ) -> Result<Self, QueryError> {
        let is_possible = |progress: &Progress| {
            progress.to_skip <= statement.offset
                && progress.to_return.is_some() == statement.limit.is_some()
                && progress.to_return <= statement.limit
        };
        let (progress, extras) = match resume {
            None => (
                Progress { now_millis, to_skip: statement.offset, to_return: statement.limit, position: None },
                Extras { random_seed, unfinished: Vec::new() },
            ),
            Some(resume) => {
                decode(resume).filter(|(progress, _)| is_possible(progress)).ok_or(QueryError::InvalidPageToken)?
            }
        };
        Ok(Self {
            progress,
            extras,
            page_size: page_size.max(1),
            rows: Vec::new(),
            bytes: PROGRESS_OVERHEAD_BYTES,
            taken_count: 0,
            has_advanced: false,
            has_declined: false,
        })
    }

    pub fn now_millis(&self) -> i64 {
        self.progress.now_millis
    }

    pub fn random_seed(&self) -> u64 {
        self.extras.random_seed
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

    /// Whether `TOP` or `LIMIT` leaves no more than a page.
    pub fn is_last(&self) -> bool {
        self.progress.to_return.is_some_and(|count| count <= self.page_size as u64)
    }

    /// The most rows that this page can use, those that it skips included.
    pub fn demand(&self) -> usize {
        let page_size = self.page_size as u64;
        let returned = page_size.min(self.progress.to_return.unwrap_or(u64::MAX));
        usize::try_from(returned.saturating_add(self.progress.to_skip)).unwrap_or(usize::MAX)
    }

    pub fn is_full(&self) -> bool {
        self.has_declined || self.is_finished() || self.rows.len() >= self.page_size
    }

    /// Takes what lies at the next position, which may be no row. `Break` means the page is full.
    pub fn offer(&mut self, position: &[u8], row: Value<'_>) -> Result<ControlFlow<()>, QueryError> {
        if self.take(position, row)? {
            self.advance_to(position);
        }
        Ok(self.flow())
    }

    /// Starts on an item, and returns how many of its rows earlier pages took. `None` if the page is closed.
    pub fn enter_item(&mut self, key: &[u8]) -> Option<u32> {
        if self.has_declined {
            return None;
        }
        let unfinished = &mut self.extras.unfinished;
        let Some(index) = unfinished.iter().position(|(hash, _)| *hash == xxh3_128(key)) else { return Some(0) };
        // Those that were added later lay before this one, so the scan has passed them.
        unfinished.drain(index..).next().map(|(_, taken)| taken)
    }

    /// Takes one of the rows at a position, if it fits.
    pub fn take(&mut self, position: &[u8], row: Value<'_>) -> Result<bool, QueryError> {
        let row_bytes = match &row {
            Some(row) if !self.is_skipping() => row.len() + ROW_OVERHEAD_BYTES,
            _ => 0,
        };
        let fits = self.bytes + row_bytes + position.len() < MAX_PAGE_BYTES;
        if self.is_full() || (!fits && !self.rows.is_empty()) {
            self.has_declined = true;
            return Ok(false);
        }
        if !fits {
            return Err(QueryError::RowTooLarge);
        }
        self.taken_count += usize::from(row.is_some());
        match row {
            None => {}
            Some(_) if self.is_skipping() => self.progress.to_skip -= 1,
            Some(row) => {
                self.rows.push(row.into());
                self.bytes += row_bytes;
                self.progress.to_return = self.progress.to_return.map(|count| count - 1);
            }
        }
        Ok(true)
    }

    /// Ends an item, of whose `count` rows this page and earlier ones have taken `taken`.
    pub fn leave_item(&mut self, key: &[u8], taken: u32, count: u32) -> ControlFlow<()> {
        if taken >= count {
            self.advance_to(key);
            return self.flow();
        }
        let unfinished = &mut self.extras.unfinished;
        unfinished.extend((taken > 0).then(|| (xxh3_128(key), taken)));
        unfinished.drain(..unfinished.len().saturating_sub(MAX_UNFINISHED_ITEMS));
        self.has_declined = true;
        ControlFlow::Break(())
    }

    /// Ends the page. `has_more` says whether there may be rows that were never offered.
    pub fn finish(self, has_more: bool) -> Result<Page, QueryError> {
        let continues = (has_more || self.has_declined) && !self.is_finished();
        let resume = continues.then(|| postcard::to_stdvec(&(&self.progress, &self.extras)));
        Ok(Page { rows: self.rows, resume: resume.transpose().map_err(|_| QueryError::InvalidPageToken)? })
    }

    fn advance_to(&mut self, position: &[u8]) {
        position.clone_into(self.progress.position.get_or_insert_default());
        self.has_advanced = true;
    }

    fn flow(&self) -> ControlFlow<()> {
        if self.is_full() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

fn decode(resume: &[u8]) -> Option<(Progress, Extras)> {
    let (progress, rest) = postcard::take_from_bytes(resume).ok()?;
    if rest.is_empty() {
        return Some((progress, Extras::default()));
    }
    let (extras, rest): (Extras, _) = postcard::take_from_bytes(rest).ok()?;
    (rest.is_empty() && extras.unfinished.len() <= MAX_UNFINISHED_ITEMS).then_some((progress, extras))
}
