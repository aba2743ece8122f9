//! Ending the transactions of a node that has frozen, and no others.
//!
//! PostgreSQL's own idle timeout misses a node that froze half way through sending a statement or
//! reading a result. So nodes end a session themselves, if all of these hold:
//!
//! - It holds an advisory lock of `LOCK_CLASS`, which proves that it is a node's. The lock's other key
//!   is the [`Token`](super::token::Token) of the node's link.
//! - It holds a writer's lock on a table of the schema. That shows on the server that the node is
//!   connected to even if the rows are on another.
//! - It has been waiting for its node for three seconds.
//! - No heartbeat in those seconds has named its token. To the server a large statement on a slow link
//!   looks like silence, so a node names its long transactions on a second connection.

use std::{sync::Weak, thread, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{failure::Failure, host::Host, link::Link};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// A transaction that is younger needs no heartbeat.
const LONG_TRANSACTION: Duration = Duration::from_millis(500);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(10);

/// Others read a heartbeat as its session's last statement. The transaction keeps a pooler from giving that
/// session away, and holds neither a lock nor a snapshot.
const BEGIN_HEARTBEATS: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '10s'";

/// The sessions that have been in one state, inside a transaction, for too long.
macro_rules! stalled_sessions {
    () => {
        "pg_stat_get_activity(NULL) AS stalled
         WHERE datid = (SELECT oid FROM pg_database WHERE datname = current_database())
           AND pg_get_userbyid(usesysid) = session_user
           AND state <> 'idle' AND state_change < statement_timestamp() - interval '3 seconds'"
    };
}
pub(super) use stalled_sessions;

/// Takes the lock class and the node's own tokens, and counts the sessions that it ends. It also counts
/// the commits that no standby confirms. Those are left alone, since ending one would reveal it.
pub const END_FROZEN: &str = concat!(
    "WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted),
     writers AS MATERIALIZED (
        SELECT pid, wait_event, objid::bigint AS token
        FROM (SELECT pid, wait_event FROM ",
    stalled_sessions!(),
    ") AS stalled JOIN locks USING (pid)
        WHERE locktype = 'advisory' AND classid::bigint = $1 AND objsubid = 2 AND pid IN (
            SELECT pid FROM locks JOIN pg_class ON pg_class.oid = relation
            WHERE relnamespace = 'lapsedb'::regnamespace AND mode <> 'AccessShareLock'))
     SELECT count(CASE WHEN wait_event IN ('ClientRead', 'ClientWrite') AND token <> ALL($2) AND NOT EXISTS (
                SELECT FROM pg_stat_activity
                WHERE query LIKE 'SELECT ''lapsedb heartbeat:% ' || token || ' %'
                  AND state_change >= statement_timestamp() - interval '3 seconds'
            ) THEN pg_terminate_backend(pid) END),
            count(*) FILTER (WHERE wait_event = 'SyncRep')
     FROM writers"
);

/// Runs until the node's pools are dropped. It keeps a link, since one is slow to open when the network is full.
pub fn send_heartbeats(host: &Weak<Host>) {
    let (mut link, mut is_beating) = (None, false);
    while let Some(host) = host.upgrade() {
        if link.is_none() && !host.writes.older_than(Duration::ZERO).is_empty() {
            (link, is_beating) = (host.borrow(HEARTBEAT_TIMEOUT, &CancellationToken::new()).ok(), false);
        }
        let tokens = host.writes.older_than(LONG_TRANSACTION);
        link.take_if(|link| link.is_closed() || beat(link, is_beating, &tokens).is_err());
        is_beating = !tokens.is_empty();
        drop(host);
        thread::sleep(HEARTBEAT_INTERVAL);
    }
}

fn beat(link: &Link, is_beating: bool, tokens: &[i64]) -> Result<(), Failure> {
    match (is_beating, tokens.is_empty()) {
        (false, true) => return Ok(()),
        (true, true) => return link.script(HEARTBEAT_TIMEOUT, "ROLLBACK"),
        (false, false) => link.script(HEARTBEAT_TIMEOUT, BEGIN_HEARTBEATS)?,
        (true, false) => {}
    }
    let tokens: String = tokens.iter().map(|token| format!(" {token}")).collect();
    link.script(HEARTBEAT_TIMEOUT, &format!("SELECT 'lapsedb heartbeat:{tokens} '"))
}
