//! The limits that both an error message and the code that enforces it need.

/// The longest query text.
pub const MAX_TEXT_BYTES: usize = 512 * 1024;

/// The most bytes in the rows and the resume data of a page: 3.5 MiB.
pub const MAX_PAGE_BYTES: usize = 7 << 19;

/// The most memory in what a query sorts or groups.
pub const MAX_MEMORY_BYTES: usize = 64 << 20;
