//! Spreading the tables over the workers of a Citus cluster.
//!
//! All the rows of a shard are on one worker, where a transaction on it commits in one phase. Only an
//! admin's change spans workers. Citus commits that in two phases, and has no snapshot that spans workers,
//! so a reader can find it on some of them only. [`is_whole`] tells, and the reader then starts again.
//! A backup needs more, since it must not hold a write and lack an earlier one: see [`align_snapshots`].

use std::{slice, sync::Arc};

use tokio_postgres::error::SqlState;

use super::{
    connection::{Connection, Failure, LONG_STATEMENT_TIMEOUT, Statement},
    failure::unavailable,
    rows,
};
use crate::model::{Error, Reason, Result, Shard};

/// A table is distributed if it has the column `shard`. The others are placed as `shards` is, so that is first.
const UNDISTRIBUTED: &str = "
    SELECT 'lapsedb.' || quote_ident(relname) FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
    WHERE relnamespace = 'lapsedb'::regnamespace AND relkind = 'r' AND attname = 'shard'
      AND pg_class.oid NOT IN (SELECT logicalrelid FROM pg_dist_partition)
    ORDER BY relname <> 'shards'";

const DISTRIBUTE: &str = "
    SELECT FROM create_distributed_table($1::text::regclass, 'shard',
        colocate_with => CASE $1::text WHEN 'lapsedb.shards' THEN 'none' ELSE 'lapsedb.shards' END)";
/// Citus copies the rows to the workers, and would leave the old ones where no purge finds them.
const DROP_OLD_ROWS: &str = "SELECT FROM truncate_local_data_after_distributing_table($1::text::regclass)";

/// Every writer locks a row of this table first, so this waits for those that have, and holds back the others.
const PAUSE_WRITERS: &str = "LOCK lapsedb.shards IN EXCLUSIVE MODE";
/// It finds nothing, but has to ask every worker.
const VISIT_WORKERS: &str = "SELECT FROM lapsedb.shards WHERE wake_ms = -1";

/// Distributes the tables that are not yet. Of nodes that start together, one does and the others wait.
pub fn distribute(connection: &mut Connection) -> Result<()> {
    if !connection.is_citus() || connection.query(UNDISTRIBUTED, &[], rows::first::<String>)?.is_empty() {
        return Ok(());
    }
    connection.begin("BEGIN ISOLATION LEVEL READ COMMITTED");
    let run = |statement| connection.pipeline(LONG_STATEMENT_TIMEOUT, slice::from_ref(&statement)).map(drop);
    let all = || -> Result<(), Failure> {
        run(Statement { sql: "LOCK lapsedb.schema_version IN EXCLUSIVE MODE", parameters: Vec::new() })?;
        for table in connection.query(UNDISTRIBUTED, &[], rows::first::<String>)? {
            tracing::info!(table, "distributing a table over Citus's workers");
            run(Statement { sql: DISTRIBUTE, parameters: vec![Box::new(table.clone())] })?;
            run(Statement { sql: DROP_OLD_ROWS, parameters: vec![Box::new(table)] })?;
        }
        Ok(())
    };
    all().and_then(|()| connection.commit()).map_err(|failure| {
        Error::new(Reason::SchemaNotCreated, format!("Citus cannot distribute the tables: {}", failure.describe()))
    })
}

/// Gives `reader` a new snapshot on every worker, at a moment when nothing can commit on any. `pause` is another
/// connection, which holds the writers back meanwhile.
pub fn align_snapshots(reader: &Connection, mut pause: Connection) -> Result<()> {
    reader.renew_snapshot()?;
    pause.begin("BEGIN ISOLATION LEVEL READ COMMITTED");
    pause.defer("SET LOCAL lock_timeout = '2s'");
    pause.script(PAUSE_WRITERS).map_err(|failure| match failure.is(&SqlState::LOCK_NOT_AVAILABLE) {
        true => unavailable("a long transaction leaves no moment at which to take a snapshot of all workers"),
        false => failure.into(),
    })?;
    reader.script(VISIT_WORKERS)?;
    // It fails if the lock was lost meanwhile.
    Ok(pause.commit()?)
}

/// Whether a container's shards, each with its `change_id`, all show the same admin's change.
pub fn is_whole(shards: &[(Arc<Shard>, Option<i64>)]) -> bool {
    shards.first().is_none_or(|(first, change)| {
        // A restore adds and removes shards one at a time.
        let is_complete = shards.len() == usize::from(first.settings.schema.shard_count) || first.settings.restoring;
        is_complete && shards.iter().all(|(_, other)| other == change)
    })
}
