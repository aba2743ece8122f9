//! One connection, with a blocking face and a limit on every wait.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{maybe_done, try_join, try_join_all, try_join3},
};
use tokio_postgres::{Row, error::SqlState, types::ToSql};
use tokio_util::sync::CancellationToken;

pub use super::{failure::Failure, link::Parameters};
use super::{
    host::{Borrowed, Host},
    link::Link,
};

pub const STATEMENT_TIMEOUT: Duration = Duration::from_secs(10);
/// For the few statements whose work grows with a shard.
pub const LONG_STATEMENT_TIMEOUT: Duration = Duration::from_secs(60 * 60);

pub const BEGIN_SNAPSHOT: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY";
pub const BEGIN_WRITE: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '50ms'";

/// A statement that waits to be sent with others.
pub struct Statement<'a> {
    pub sql: &'static str,
    pub parameters: Vec<Box<dyn ToSql + Sync + 'a>>,
}

macro_rules! statement {
    ($sql:expr, $($parameter:expr),+ $(,)?) => {
        $crate::storage::postgres::connection::Statement { sql: $sql, parameters: vec![$(Box::new($parameter)),+] }
    };
}
pub(super) use statement;

impl Statement<'_> {
    fn values(&self) -> Vec<&(dyn ToSql + Sync)> {
        self.parameters.iter().map(|parameter| &**parameter as _).collect()
    }
}

pub struct Connection {
    /// `None` only while it is being dropped.
    link: Option<Borrowed>,
    host: Arc<Host>,
    /// Ends every wait once the server has been given up on.
    abandoned: CancellationToken,
    /// The script that starts the transaction, until it is sent.
    opening: Cell<Option<&'static str>>,
    deferred: RefCell<String>,
    in_transaction: bool,
    writes: bool,
    broken: Cell<bool>,
}

impl Connection {
    pub(super) fn new(link: Borrowed, host: Arc<Host>, abandoned: CancellationToken) -> Self {
        let (opening, deferred, in_transaction, writes, broken) = Default::default();
        Self { link: Some(link), host, abandoned, opening, deferred, in_transaction, writes, broken }
    }

    /// The transaction starts with its first statement. `sql` is a `BEGIN`, and then any `SET LOCAL`.
    pub fn begin(&mut self, sql: &'static str) {
        (self.in_transaction, self.writes) = (true, !sql.contains("READ ONLY"));
        self.opening.set(Some(sql));
        if let Some(link) = self.link.as_ref().filter(|_| self.writes) {
            self.host.writes.add(link.token);
        }
    }

    /// Sends a script just ahead of the next statement, in the same round trip.
    pub fn defer(&self, sql: &str) {
        self.deferred.borrow_mut().extend([sql, ";"]);
    }

    /// Runs what was deferred, for a statement that must not run if that fails.
    pub fn flush(&self) -> Result<(), Failure> {
        self.wait(STATEMENT_TIMEOUT, async |_| Ok(()))
    }

    /// Gives a transaction that only reads a new snapshot.
    pub fn renew_snapshot(&self) -> Result<(), Failure> {
        self.script("ROLLBACK").inspect(|()| self.opening.set(Some(BEGIN_SNAPSHOT)))
    }

    pub fn commit(&mut self) -> Result<(), Failure> {
        let warning_count = |connection: &Self| connection.link.as_ref().map(|link| link.warning_count());
        let before = warning_count(self);
        self.script("COMMIT")?;
        self.in_transaction = false;
        if self.is_citus() && warning_count(self) != before { Err(Failure::Unconfirmed) } else { Ok(()) }
    }

    pub fn is_citus(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.citus)
    }

    pub fn script(&self, sql: &str) -> Result<(), Failure> {
        self.wait(STATEMENT_TIMEOUT, async |link| link.client.batch_execute(sql).await)
    }

    /// Runs statements in order, in one round trip, and returns the rows of each.
    pub fn pipeline(&self, timeout: Duration, statements: &[Statement]) -> Result<Vec<Vec<Row>>, Failure> {
        self.wait(timeout, async |link| {
            // All are prepared first. Each is then sent when it is first polled, which keeps their order.
            let mut executions = Vec::new();
            for statement in statements {
                let values = statement.values();
                let prepared = link.prepare(statement.sql, &values).await?;
                executions.push(Box::pin(maybe_done(async move { link.query(prepared, &values).await })));
            }
            for execution in &mut executions {
                let _ = futures_util::poll!(execution.as_mut());
            }
            let mut answers = Vec::new();
            for mut execution in executions {
                execution.as_mut().await;
                answers.extend(execution.as_mut().take_output().transpose()?);
            }
            Ok(answers)
        })
    }

    pub fn query<T>(&self, sql: &str, parameters: Parameters, convert: impl Convert<T>) -> Result<Vec<T>, Failure> {
        self.query_within(STATEMENT_TIMEOUT, sql, parameters, convert)
    }

    pub fn query_within<T>(
        &self,
        timeout: Duration,
        sql: &str,
        parameters: Parameters,
        convert: impl Convert<T>,
    ) -> Result<Vec<T>, Failure> {
        self.wait(timeout, async |link| {
            link.query(link.prepare(sql, parameters).await?, parameters).await?.iter().map(convert).collect()
        })
    }

    /// Closes it, and the idle connections to the same host.
    pub(super) fn discard(self) {
        self.broken.set(true);
    }

    /// On a pooled link `call` sends all that it has when it is first polled, so a `COMMIT` can go with it.
    fn wait<T>(
        &self,
        timeout: Duration,
        call: impl AsyncFnOnce(&Link) -> Result<T, tokio_postgres::Error>,
    ) -> Result<T, Failure> {
        let link: &Link = self.link.as_ref().ok_or(Failure::TimedOut)?;
        // If the settings last for a transaction, a lone statement is given one.
        let lone = !self.in_transaction && !link.keeps_settings();
        let opening = self.opening.take().or(lone.then_some("BEGIN ISOLATION LEVEL READ COMMITTED"));
        let opening = opening.map(|script| link.opening(script, self.writes && !lone)).unwrap_or_default();
        let send = async |script: Option<&str>| match script {
            Some(script) => link.client.batch_execute(script).await,
            None => Ok(()),
        };
        let deferred = Some(self.deferred.take()).filter(|script| !script.is_empty());
        let before = try_join(
            try_join_all(opening.iter().map(|script| link.client.batch_execute(script))),
            send(deferred.as_deref()),
        );
        let [at_once, later] = [!link.direct, link.direct].map(|is_now| (lone && is_now).then_some("COMMIT"));
        let all = async {
            let outcome = try_join3(before, call(link), send(at_once)).await;
            // After a failure it is a rollback, which leaves the link fit for another statement.
            let ended = send(later).await;
            Ok(outcome.and_then(|(_, answer, ())| ended.map(|()| answer))?)
        };
        let all = self.abandoned.run_until_cancelled(all).map(|outcome| outcome.unwrap_or(Err(Failure::TimedOut)));
        link.run(timeout, all).inspect_err(|failure| {
            // After a failover the same connection could lead to a demoted server, so none is used again.
            if !failure.is(&SqlState::LOCK_NOT_AVAILABLE) {
                self.broken.set(true);
            }
        })
    }
}

pub trait Convert<T>: Fn(&Row) -> Result<T, tokio_postgres::Error> {}

impl<T, F: Fn(&Row) -> Result<T, tokio_postgres::Error>> Convert<T> for F {}

impl Drop for Connection {
    fn drop(&mut self) {
        let Some(link) = self.link.take() else { return };
        if self.writes {
            self.host.writes.remove(link.token);
        }
        if self.broken.get() || self.abandoned.is_cancelled() {
            // Whatever broke this connection has probably broken the idle ones too.
            self.host.close_idle();
        } else if self.in_transaction && self.opening.get().is_none() {
            // The caller need not wait for this, and may be on a thread that must not.
            let host = self.host.clone();
            self.host.runtime.spawn_blocking(move || {
                if link.script(STATEMENT_TIMEOUT, "ROLLBACK").is_ok() {
                    host.give_back(link);
                }
            });
        } else {
            self.host.give_back(link);
        }
    }
}
