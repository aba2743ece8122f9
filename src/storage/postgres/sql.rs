//! What the statements of a commit are made of.

/// Inserts the rows that some arrays hold into the shard `$1`.
macro_rules! insert {
    ($table:literal, $arrays:literal, $rest:expr) => {
        concat!(
            "INSERT INTO ",
            $table,
            " SELECT shard, new.* FROM lapsedb.shards, unnest(",
            $arrays,
            ") AS new WHERE shard = $1 ",
            $rest
        )
    };
}

/// Deletes the row that a condition picks for each row of a source, by its address. The outer clause on the
/// shard is for Citus, and its collation keeps the planner from walking an index by it.
macro_rules! delete_each {
    ($table:literal, $source:literal, $condition:literal) => {
        concat!(
            "DELETE FROM ",
            $table,
            r#" WHERE shard = $1 COLLATE "POSIX" AND ctid = ANY(ARRAY("#,
            "SELECT (SELECT ctid FROM ",
            $table,
            " WHERE shard = $1 AND ",
            $condition,
            ") FROM ",
            $source,
            "))"
        )
    };
}

pub(super) use {delete_each, insert};

/// The records, unless there are none.
pub fn some<T>(records: impl Iterator<Item = T>) -> Option<Vec<T>> {
    Some(records.collect::<Vec<_>>()).filter(|records| !records.is_empty())
}

pub fn column<'a, T, C>(records: &'a [T], field: impl Fn(&'a T) -> C) -> Vec<C> {
    records.iter().map(field).collect()
}
