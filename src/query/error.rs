//! Why a query is refused.

use super::limits::{MAX_MEMORY_BYTES, MAX_PAGE_BYTES, MAX_TEXT_BYTES};
use crate::model::{Error, Reason};

/// How much of the client's own text an error repeats.
const MAX_SHOWN_CHARACTERS: usize = 60;

/// A refusal. The client must correct the request, because a retry would fail in the same way.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueryError {
    /// Lines and columns count characters, from 1.
    #[error("syntax error at line {line}, column {column}: {problem}")]
    Syntax { line: usize, column: usize, problem: String },
    #[error("{feature} (line {line}, column {column}) is not supported; write the query without it")]
    Unsupported { line: usize, column: usize, feature: String },
    #[error(
        "a query that groups or aggregates can select and sort only by aggregates and by what it \
         groups by; put each other property in GROUP BY or in an aggregate"
    )]
    Ungrouped,
    #[error("a subquery that stands for one value made several rows; write ARRAY(SELECT ...) or FIRST(SELECT ...)")]
    SeveralRows,
    #[error("the query text is over the limit of {} KiB; shorten it", MAX_TEXT_BYTES >> 10)]
    TextTooLong,
    #[error("the query is over the limit of {limit} {unit}; simplify it")]
    TooComplex { limit: usize, unit: &'static str },
    #[error("the parameter {name:?} {problem}")]
    Parameter { name: String, problem: String },
    #[error(
        "sorting and grouping are over the memory limit of {} MiB; filter more, select less, or \
         leave out ORDER BY or DISTINCT",
        MAX_MEMORY_BYTES >> 20
    )]
    MemoryLimit,
    #[error(
        "a row does not fit in a page, whose limit is {} MiB; select less",
        MAX_PAGE_BYTES as f64 / f64::from(1 << 20)
    )]
    RowTooLarge,
    #[error("the page token is not from this query; pass it on unchanged, or start without one")]
    InvalidPageToken,
}

impl QueryError {
    pub fn reason(&self) -> Reason {
        match self {
            Self::Syntax { .. } | Self::Ungrouped | Self::SeveralRows => Reason::QuerySyntax,
            Self::Unsupported { .. } => Reason::QueryUnsupported,
            Self::TextTooLong | Self::TooComplex { .. } => Reason::QueryTooComplex,
            Self::Parameter { .. } => Reason::QueryParameter,
            Self::MemoryLimit => Reason::QueryMemoryLimit,
            Self::RowTooLarge => Reason::RowTooLarge,
            Self::InvalidPageToken => Reason::InvalidPageToken,
        }
    }

    pub(super) fn syntax(text: &str, offset: usize, problem: impl Into<String>) -> Self {
        let (line, column) = line_and_column(text, offset);
        Self::Syntax { line, column, problem: problem.into() }
    }

    pub(super) fn unsupported(text: &str, offset: usize, feature: impl Into<String>) -> Self {
        let (line, column) = line_and_column(text, offset);
        Self::Unsupported { line, column, feature: feature.into() }
    }

    pub(super) fn parameter(name: &str, problem: &str) -> Self {
        Self::Parameter { name: excerpt(name), problem: problem.to_owned() }
    }
}

/// The start of a text, short enough for a message.
pub(super) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(MAX_SHOWN_CHARACTERS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

fn line_and_column(text: &str, offset: usize) -> (usize, usize) {
    let before = text.get(..offset).unwrap_or(text);
    let line = before.matches('\n').count() + 1;
    let in_line = before.chars().rev().take_while(|last| *last != '\n');
    (line, in_line.count() + 1)
}

impl From<QueryError> for Error {
    fn from(error: QueryError) -> Self {
        Self::new(error.reason(), error.to_string())
    }
}
