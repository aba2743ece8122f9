//! One open connection, which leads either straight to a session or to a pooler.
//!
//! A session of the node's own keeps its settings and its prepared statements. A pooler may give each
//! transaction another session, and give that to a stranger next. There every statement is unnamed and
//! inside a transaction, and every setting is local to that transaction. So are the settings on Citus,
//! which passes only such ones on to its workers.
//!
//! Each link has a runtime of its own, which runs only on the thread that is using the link. Handing every
//! statement to another thread, and its answer back, would cost more than most statements do.

use std::{
    borrow::Cow,
    collections::HashMap,
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::BytesMut;
use futures_util::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use tokio::{task::yield_now, time::Instant};
use tokio_postgres::{
    AsyncMessage, Client, Config, Error, Row, SimpleQueryMessage,
    error::Severity,
    tls::MakeTlsConnect,
    types::{ToSql, Type},
};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::sync::CancellationToken;

use super::{
    failure::Failure,
    runtime::OwnedRuntime,
    socket::Socket,
    token::{LOCK_CLASS, Token},
    url::Address,
};

/// Every statement is a walk of one index, but tables grow from empty to huge faster than their
/// statistics follow. So it is planned without its parameters, with the other plans ruled out; that
/// inflates some costs, which must not set off the compiler.
const SETTINGS: [&str; 6] = [
    "jit = off",
    "enable_seqscan = off",
    "enable_bitmapscan = off",
    "enable_sort = off",
    "statement_timeout = 0",
    "lock_timeout = 0",
];
const PLAIN_SETTINGS: [&str; 1] = ["plan_cache_mode = force_generic_plan"];
/// Citus needs a statement's parameters to find its worker. Each connection to a worker has a snapshot of its
/// own, so there must be only one. A commit that fails on a worker shows only as a warning. The last
/// has all later settings passed on to the workers.
const CITUS_SETTINGS: [&str; 5] = [
    "plan_cache_mode = auto",
    "citus.max_adaptive_executor_pool_size = 1",
    "citus.select_opens_transaction_block = on",
    "client_min_messages = warning",
    "citus.propagate_set_commands = 'local'",
];
/// A snapshot that a lost node left open is ended in time, since every version of a shard's row is kept for it,
/// and slows that shard's commits. It must not reach a worker, which idles while a backup reads the others.
const IDLE_SETTING: &str = "idle_in_transaction_session_timeout = '1min'";

/// A socket, and four for its runtime.
pub const LINK_DESCRIPTORS: usize = 5;

/// A wait is extended by the time that its bytes would take at this rate.
const SLOWEST_BYTES_PER_SECOND: f64 = 50_000.0;

/// An unnamed statement must state its parameters' types. Each has the first of these that accepts its value.
const PARAMETER_TYPES: [Type; 16] = [
    Type::TEXT,
    Type::BYTEA,
    Type::INT8,
    Type::INT4,
    Type::INT2,
    Type::BOOL,
    Type::FLOAT8,
    Type::TIMESTAMPTZ,
    Type::TEXT_ARRAY,
    Type::BYTEA_ARRAY,
    Type::INT8_ARRAY,
    Type::INT4_ARRAY,
    Type::INT2_ARRAY,
    Type::BOOL_ARRAY,
    Type::FLOAT8_ARRAY,
    Type::TIMESTAMPTZ_ARRAY,
];

pub type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

/// Opens links to one host.
pub struct Connector {
    pub address: Address,
    pub login: Config,
    pub tls: MakeRustlsConnect,
    /// Whether a pooler has been found at this address.
    pub pooled: AtomicBool,
    /// Whether the last link found Citus.
    pub citus: AtomicBool,
}

impl Connector {
    pub fn open(&self, timeout: Duration, abandoned: &CancellationToken) -> Result<Link, Failure> {
        let runtime = OwnedRuntime::new(&mut tokio::runtime::Builder::new_current_thread());
        let runtime = Arc::new(runtime.map_err(Failure::Unreachable)?);
        let opening = async { tokio::time::timeout(timeout, self.log_in(runtime.clone())).await.ok() };
        runtime.block_on(abandoned.run_until_cancelled(opening)).flatten().unwrap_or(Err(Failure::TimedOut))
    }

    async fn log_in(&self, runtime: Arc<OwnedRuntime>) -> Result<Link, Failure> {
        // A session remembers the name that it was started with, so it is the node's own if that has the
        // token. A pooler would rename a session for each client, so one that is known gets a plain name.
        let (token, mut login) = (Token::random(), self.login.clone());
        let name = login.get_application_name().unwrap_or("lapsedb").to_owned();
        login.application_name(if self.pooled.load(Relaxed) { name } else { format!("{token} {name}") });

        let socket = Socket::connect(&self.address).await.map_err(Failure::Unreachable)?;
        let traffic = socket.traffic.clone();
        let Ok(tls) = MakeTlsConnect::<Socket>::make_tls_connect(&mut self.tls.clone(), &self.address.name);
        let (client, mut driver) = login.connect_raw(socket, tls).await?;
        let warnings = Arc::<AtomicU64>::default();
        let count = warnings.clone();
        tokio::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|context| driver.poll_message(context)).await {
                if matches!(message, AsyncMessage::Notice(notice) if notice.parsed_severity() == Some(Severity::Warning))
                {
                    count.fetch_add(1, Relaxed);
                }
            }
        });
        let prepared = Mutex::default();
        let mut link = Link { client, token, direct: false, citus: false, prepared, traffic, warnings, runtime };

        let probe = format!(
            "SELECT CASE WHEN current_setting('transaction_read_only')::boolean THEN 'read-only'
                         WHEN reset_val LIKE '{token} %' THEN 'direct' END,
                    (SELECT extname FROM pg_extension WHERE extname = 'citus')
             FROM pg_settings WHERE name = 'application_name'"
        );
        let answers = link.client.simple_query(&probe).await?;
        let column = |index: usize| {
            answers
                .iter()
                .find_map(|answer| if let SimpleQueryMessage::Row(row) = answer { row.get(index) } else { None })
        };
        link.citus = column(1).is_some();
        self.citus.store(link.citus, Relaxed);
        match column(0) {
            Some("direct") => {
                link.direct = true;
                let rename = "SELECT set_config('application_name', substring(current_setting('application_name') FROM ' (.*)'), false)";
                let setup = if link.keeps_settings() { link.setup(true) } else { String::new() };
                link.client.batch_execute(&format!("{setup} {rename}")).await?;
            }
            Some(_) => return Err(Failure::ReadOnly),
            None if self.pooled.swap(true, Relaxed) => {}
            None => tracing::info!("the database is behind a pooler, so no statement will be prepared"),
        }
        Ok(link)
    }
}

pub struct Link {
    pub client: Client,
    pub token: Token,
    /// Whether it has a session to itself.
    pub direct: bool,
    /// Whether its database has the Citus extension.
    pub citus: bool,
    prepared: Mutex<HashMap<String, Prepared>>,
    traffic: Arc<AtomicU64>,
    warnings: Arc<AtomicU64>,
    runtime: Arc<OwnedRuntime>,
}

/// A statement that can be sent without first waiting for the server.
#[derive(Clone)]
pub enum Prepared {
    Named(tokio_postgres::Statement),
    Unnamed(Arc<(String, Vec<Type>)>),
}

impl Link {
    /// Reads what has come while it was idle, which is how it learns that the server has closed it.
    pub fn is_closed(&self) -> bool {
        // The runtime looks at the socket during the first pause, and reads it during the second.
        self.runtime.block_on(yield_now().then(|()| yield_now()));
        self.client.is_closed()
    }

    /// Whether its settings last for the session, and not for one transaction.
    pub fn keeps_settings(&self) -> bool {
        self.direct && !self.citus
    }

    pub fn warning_count(&self) -> u64 {
        self.warnings.load(Relaxed)
    }

    /// The scripts that start a transaction: `script`, with any settings after its `BEGIN`.
    ///
    /// For each `SET` that Citus passes on, it runs the whole script that holds it on the workers. So each of
    /// those is a script of its own.
    pub fn opening(&self, script: &'static str, writes: bool) -> Vec<Cow<'static, str>> {
        if self.keeps_settings() {
            return vec![script.into()];
        }
        let (begin, rest) = script.split_once(';').unwrap_or((script, ""));
        let first = format!("{begin}; {}", self.setup(writes));
        if !self.citus {
            return vec![(first + rest).into()];
        }
        let for_workers = SETTINGS.iter().map(|setting| format!("SET LOCAL {setting}").into());
        [first.into()].into_iter().chain(for_workers).chain((!rest.is_empty()).then_some(rest.into())).collect()
    }

    /// Applies the settings, and for a writer takes the lock that marks a node's session. Both last equally long.
    fn setup(&self, writes: bool) -> String {
        let (local, token) = (!self.keeps_settings(), self.token);
        let (scope, lock) = if local {
            ("LOCAL", "pg_try_advisory_xact_lock_shared")
        } else {
            ("SESSION", "pg_try_advisory_lock_shared")
        };
        let settings = match self.citus {
            true => [&[IDLE_SETTING][..], &CITUS_SETTINGS].concat(),
            false => [&[IDLE_SETTING][..], &PLAIN_SETTINGS, &SETTINGS].concat(),
        };
        let mut script: String = settings.iter().map(|setting| format!("SET {scope} {setting};")).collect();
        if writes {
            script += &format!(
                "SELECT {lock}({LOCK_CLASS}, {token}),
                    CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', {local}) END;"
            );
        }
        script
    }

    /// On a pooled link this never waits, so nothing can be sent between it and the statement.
    pub async fn prepare(&self, sql: &str, parameters: Parameters<'_>) -> Result<Prepared, Error> {
        if let Some(known) = self.prepared.lock().get(sql) {
            return Ok(known.clone());
        }
        let prepared = if self.direct {
            Prepared::Named(self.client.prepare(sql).await?)
        } else {
            let type_of = |value: &&(dyn ToSql + Sync)| {
                let accepts = |candidate: &Type| value.to_sql_checked(candidate, &mut BytesMut::new()).is_ok();
                PARAMETER_TYPES.into_iter().find(accepts).unwrap_or(Type::UNKNOWN)
            };
            Prepared::Unnamed(Arc::new((sql.to_owned(), parameters.iter().map(type_of).collect())))
        };
        self.prepared.lock().insert(sql.to_owned(), prepared.clone());
        Ok(prepared)
    }

    /// The statement is sent when this is first polled.
    pub async fn query(&self, prepared: Prepared, parameters: Parameters<'_>) -> Result<Vec<Row>, Error> {
        match prepared {
            Prepared::Named(statement) => self.client.query(&statement, parameters).await,
            Prepared::Unnamed(known) => self.client.query_typed(&known.0, &typed(parameters, &known.1)).await,
        }
    }

    /// Runs `work`, and gives up after `timeout`, plus the time that a slow link needs for the bytes that it moves.
    pub fn run<T>(&self, timeout: Duration, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let (start, before, mut work) = (Instant::now(), self.traffic.load(Relaxed), std::pin::pin!(work));
        loop {
            let moved = self.traffic.load(Relaxed) - before;
            let deadline = start + timeout + Duration::from_secs_f64(moved as f64 / SLOWEST_BYTES_PER_SECOND);
            if deadline <= Instant::now() {
                return Err(Failure::TimedOut);
            }
            if let Ok(outcome) = self.runtime.block_on(async { tokio::time::timeout_at(deadline, &mut work).await }) {
                return outcome;
            }
        }
    }

    pub fn script(&self, timeout: Duration, sql: &str) -> Result<(), Failure> {
        self.run(timeout, self.client.batch_execute(sql).err_into())
    }
}

fn typed<'a>(parameters: Parameters<'a>, types: &[Type]) -> Vec<(&'a (dyn ToSql + Sync), Type)> {
    parameters.iter().copied().zip(types.iter().cloned()).collect()
}
