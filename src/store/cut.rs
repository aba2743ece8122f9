//! Bounds how much is read or held at once.

/// How many of the first records it takes to reach `limit` bytes, or else all of them, and how many bytes they have.
pub fn cut<T>(records: &[T], limit: usize, bytes: impl Fn(&T) -> usize) -> (usize, usize) {
    let mut total = 0;
    let last = records.iter().position(|record| {
        total += bytes(record);
        total >= limit
    });
    (last.map_or(records.len(), |last| last + 1), total)
}
