//! LapseDB nodes on PostgreSQL, against pgbench on a plain table of the same database.

use std::{
    fs,
    net::SocketAddr,
    os::unix::{fs::chown, process::CommandExt},
    path::Path,
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use rustix::process::{Signal, geteuid};
use tempfile::NamedTempFile;

use super::{
    lapsedb::{Client, Node, RESIDENT},
    shards::{self, SHARDS},
};
use crate::{
    item::Item,
    options::{Row, System},
    process::{self, Process},
    report::Metric,
    work::{CONNECTIONS, IN_FLIGHT, Trial},
};

/// Counts of nodes, of the shards of the container that they all write, and of the writes in flight on all of them.
const LAYOUTS: [(usize, u32, usize); 4] =
    [(1, 1, IN_FLIGHT), (3, 1, IN_FLIGHT), (3, SHARDS, IN_FLIGHT), (3, SHARDS, 3 * IN_FLIGHT)];
const USER: &str = "bench";
/// The user and group `nobody`, who runs PostgreSQL in place of root, which it refuses.
const NOBODY: u32 = 65534;
/// Room for the clients and the data. Durability keeps its defaults.
const SETTINGS: [&str; 4] =
    ["max_connections=400", "shared_buffers=2GB", "max_wal_size=8GB", "unix_socket_directories="];

const CREATE_TABLE: &str = "CREATE TABLE plain_items (id text PRIMARY KEY, body text NOT NULL);";
const FILL_TABLE: &str = "INSERT INTO plain_items \
    SELECT left(md5(number::text), 16), :body FROM generate_series(1, :items::bigint) number;";
const UPSERT: &str = "\\set number random(1, :items)\n\
    INSERT INTO plain_items VALUES (left(md5(:number), 16), :body) \
    ON CONFLICT (id) DO UPDATE SET body = excluded.body;";

/// Counters of the database's work, and what each counts. The first is the one that the others are divided by.
const COUNTERS: [(&str, &str); 4] = [
    ("(SELECT n_tup_upd FROM pg_stat_user_tables WHERE relid = 'lapsedb.items'::regclass)", "writes"),
    ("(SELECT n_tup_upd FROM pg_stat_user_tables WHERE relid = 'lapsedb.shards'::regclass)", "shard rows"),
    ("txid_current()", "transactions"),
    ("pg_current_wal_lsn() - '0/0'", "bytes of WAL"),
];

pub async fn run(trial: Trial<'_>) -> Result<()> {
    let directory = process::data_directory(&trial.options.directory)?;
    let [address, _] = process::free_addresses()?;
    let url = format!("postgres://{USER}@{address}/postgres?sslmode=disable");
    let database = Database { url, items: trial.items };
    let mut server = start(directory.path(), address).await?;
    server.ready(async || database.execute("SELECT 1;").await).await?;

    // These are LapseDB's figures. pgbench's go under the name of PostgreSQL.
    let trial = Trial { system: System::Lapsedb, ..trial };
    let mut nodes = Vec::new();
    measure(trial, &database, &server, &mut nodes).await.with_context(|| {
        let processes = nodes.iter().map(|node| &node.process).chain([&server]);
        processes.map(Process::log_tail).collect::<Vec<_>>().join("\n")
    })
}

async fn measure(mut trial: Trial<'_>, database: &Database, server: &Process, nodes: &mut Vec<Node>) -> Result<()> {
    let mut loaded = Vec::new();
    for (count, shards, in_flight) in LAYOUTS {
        while nodes.len() < count {
            nodes.push(Node::start(&trial.options.server, "--postgres", &database.url).await?);
        }
        if !trial.options.has_row(Row::Lag) && !trial.options.has_row(Row::Upsert) {
            continue;
        }
        let addresses: Vec<_> = nodes.iter().map(|node| node.address).collect();
        let name = format!("{RESIDENT}-{shards}");
        let client = Client::connect(&addresses).await?.on(&name);
        if !loaded.contains(&shards) {
            let per_second = trial.load(&client.create_sharded(&name, shards).await?).await?;
            eprintln!("LapseDB: loaded PostgreSQL at {per_second:.0}/s");
            if loaded.is_empty() && trial.options.has_row(Row::Upsert) {
                database.execute(CREATE_TABLE).await?;
                database.execute(FILL_TABLE).await?;
            }
            database.settle().await?;
            loaded.push(shards);
        }

        if in_flight == IN_FLIGHT {
            trial.lag(&client, Metric::PostgresLag { nodes: count, shards }).await?;
        }
        let metric = Metric::PostgresUpsert { nodes: count, shards, in_flight };
        // Both sides start from a checkpoint, after which a page's first write costs the most.
        if trial.options.has_row(Row::Upsert) {
            database.execute("CHECKPOINT;").await?;
            let window = trial.options.run_length() * trial.options.runs;
            tokio::try_join!(trial.upsert_from(&client, metric, in_flight), profile(database, server, nodes, window))?;
            database.execute("CHECKPOINT;").await?;
        }
        for _ in trial.runs(Row::Upsert) {
            let per_second = database.upserts(trial.options.seconds, in_flight).await?;
            trial.report.record(metric, System::Postgres, per_second);
        }
    }
    shards::takeover(&mut trial, database, &nodes[0]).await?;
    shards::slow_commits(&mut trial, database).await?;
    shards::idle(&mut trial, database, server, nodes).await
}

/// Prints where the processor's time goes during `window`, and what a write costs the database.
async fn profile(database: &Database, server: &Process, nodes: &[Node], window: Duration) -> Result<()> {
    let read_counters = || try_join_all(COUNTERS.map(|(expression, _)| database.number(expression)));
    let before = read_counters().await?;
    let processes = [server].into_iter().chain(nodes.iter().map(|node| &node.process));
    let percents = try_join_all(processes.map(|process| process.cpu_percent(window))).await?;
    // A session reports its counts when it next works, and a second has passed.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let added: Vec<f64> = read_counters().await?.iter().zip(before).map(|(after, before)| after - before).collect();
    let costs = added.iter().zip(COUNTERS).skip(1).map(|(count, (_, what))| format!("{:.3} {what}", count / added[0]));
    eprintln!(
        "LapseDB: the database used {:.0}% of a core and the nodes {:.0}%; a write took {}",
        percents[0],
        percents[1..].iter().sum::<f64>(),
        costs.collect::<Vec<_>>().join(", ")
    );
    Ok(())
}

async fn start(directory: &Path, address: SocketAddr) -> Result<Process> {
    let is_root = geteuid().is_root();
    if is_root {
        chown(directory, Some(NOBODY), Some(NOBODY))?;
    }
    let command = |program| {
        let mut command = Command::new(process::find(program)?);
        command.current_dir(directory).arg("-D").arg(directory.join("data"));
        if is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        anyhow::Ok(command)
    };

    let mut initdb = command("initdb")?;
    initdb.args(["--username", USER, "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]);
    Process::spawn(initdb)?.output().await?;

    let mut postgres = command("postgres")?;
    postgres.args(["-h", &address.ip().to_string(), "-p", &address.port().to_string()]);
    for setting in SETTINGS {
        postgres.args(["-c", setting]);
    }
    // SIGQUIT is its immediate shutdown, which also ends its children and frees shared memory.
    Ok(Process::spawn(postgres)?.stopped_by(Signal::QUIT))
}

/// The database as pgbench sees it.
pub struct Database {
    pub url: String,
    items: u64,
}

impl Database {
    pub async fn execute(&self, statement: &str) -> Result<()> {
        self.pgbench(statement, &["--transactions=1".to_owned()]).await.map(drop)
    }

    /// Does what autovacuum and the checkpointer would otherwise do during the next rows.
    pub async fn settle(&self) -> Result<()> {
        self.execute("VACUUM ANALYZE;").await?;
        self.execute("CHECKPOINT;").await
    }

    async fn number(&self, expression: &str) -> Result<f64> {
        let script = format!("SELECT {expression} AS number \\gset\n\\shell echo number :number");
        let output = self.pgbench(&script, &["--transactions=1".to_owned()]).await?;
        output
            .lines()
            .find_map(|line| line.strip_prefix("number ")?.parse().ok())
            .with_context(|| format!("pgbench printed no number:\n{output}"))
    }

    /// Returns the upserts a second.
    async fn upserts(&self, seconds: u64, clients: usize) -> Result<f64> {
        let arguments = [format!("--client={clients}"), format!("--jobs={CONNECTIONS}"), format!("--time={seconds}")];
        let output = self.pgbench(UPSERT, &arguments).await?;
        output
            .lines()
            .find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse().ok())
            .with_context(|| format!("pgbench printed no rate:\n{output}"))
    }

    async fn pgbench(&self, script: &str, arguments: &[String]) -> Result<String> {
        let file = NamedTempFile::with_prefix("lapsedb-bench-sql-")?;
        fs::write(&file, script)?;
        let mut command = Command::new(process::find("pgbench")?);
        command
            .args(["--no-vacuum", "--protocol=prepared"])
            .arg(format!("--define=items={}", self.items))
            .arg(format!("--define=body={}", Item::resident(0, 0).json()))
            .args(arguments)
            .arg("--file")
            .arg(file.path())
            .arg(&self.url);
        Process::spawn(command)?.output().await
    }
}
