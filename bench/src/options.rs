//! The command line.

use std::{env, fmt, net::SocketAddr, path::PathBuf, time::Duration};

use clap::{Parser, ValueEnum, value_parser};

use crate::{
    item::{DEFAULT_ITEM_BYTES, ITEM_BYTES},
    order::Shape,
};

const DEFAULT_SERVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/release/lapsedb");
const DEFAULT_PLOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/lag.svg");

/// Measures LapseDB against its peers. The table goes to stdout, and progress to stderr.
#[derive(Parser)]
pub struct Options {
    /// The LapseDB program
    #[arg(long, default_value = DEFAULT_SERVER)]
    pub server: PathBuf,
    /// Resident items
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    pub items: u64,
    /// The size of each item
    #[arg(long, default_value_t = DEFAULT_ITEM_BYTES as u32, value_parser = value_parser!(u32).range(64..=2_000_000))]
    pub item_bytes: u32,
    /// Orders of each shape, for the rows of queries and indexes
    #[arg(long, default_value_t = 200_000, value_parser = value_parser!(u64).range(100..=1_000_000_000))]
    pub query_items: u64,
    /// The shapes of those orders, separated by commas [default: all]
    #[arg(long, value_delimiter = ',')]
    shapes: Vec<Shape>,
    /// Runs to take the median of
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=100))]
    pub runs: u32,
    /// The length of each throughput, idle or isolation run
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u64).range(1..=600))]
    pub seconds: u64,
    /// Seconds to wait for events after the last deadline
    #[arg(long, default_value_t = 65, value_parser = value_parser!(u64).range(1..=600))]
    pub lag_wait: u64,
    /// Systems to run, separated by commas [default: all]
    #[arg(long, value_delimiter = ',')]
    systems: Vec<System>,
    /// Rows to run, separated by commas [default: all]
    #[arg(long, value_delimiter = ',')]
    rows: Vec<Row>,
    /// Where the servers keep their data while they run
    #[arg(long, default_value_os_t = env::temp_dir())]
    pub directory: PathBuf,
    /// Where to write the plot of the lag distributions
    #[arg(long, default_value = DEFAULT_PLOT)]
    pub plot: PathBuf,
    /// Uses tiny sizes, to check results and not speed
    #[arg(long, conflicts_with_all = ["items", "query_items", "runs", "seconds", "lag_wait"])]
    pub smoke: bool,
    /// Makes this process the ceiling's server.
    #[arg(long, hide = true)]
    pub serve_ceiling: Option<SocketAddr>,
    /// Makes that the disk ceiling, on the files in this directory.
    #[arg(long, hide = true)]
    pub ceiling_files: Option<PathBuf>,
}

impl Options {
    pub fn from_command_line() -> Self {
        let options = Self::parse();
        ITEM_BYTES.get_or_init(|| options.item_bytes as usize);
        if !options.smoke {
            return options;
        }
        Self { items: 2_000, query_items: 2_500, runs: 1, seconds: 1, lag_wait: 10, ..options }
    }

    pub fn has_system(&self, system: System) -> bool {
        self.systems.is_empty() || self.systems.contains(&system)
    }

    pub fn has_row(&self, row: Row) -> bool {
        self.rows.is_empty() || self.rows.contains(&row)
    }

    pub fn shapes(&self) -> Vec<Shape> {
        if self.shapes.is_empty() { Shape::value_variants().to_vec() } else { self.shapes.clone() }
    }

    pub fn run_length(&self) -> Duration {
        Duration::from_secs(self.seconds)
    }
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, ValueEnum)]
pub enum System {
    /// LapseDB on its embedded store
    Lapsedb,
    /// A gRPC server that does nothing and returns one item
    Ceiling,
    /// The same, but it reads each item from a file and syncs each write to a log
    DiskCeiling,
    Valkey,
    Mongodb,
    Etcd,
    /// NATS JetStream, 2.11 or later
    Nats,
    /// Vercel's emulator of Cosmos DB
    CosmosdbServer,
    /// One and three LapseDB nodes on PostgreSQL, and pgbench
    Postgres,
}

impl fmt::Display for System {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Lapsedb => "LapseDB",
            Self::Ceiling => "ceiling",
            Self::DiskCeiling => "disk ceiling",
            Self::Valkey => "Valkey",
            Self::Mongodb => "MongoDB",
            Self::Etcd => "etcd",
            Self::Nats => "NATS",
            Self::CosmosdbServer => "cosmosdb-server",
            Self::Postgres => "PostgreSQL",
        })
    }
}

#[derive(Clone, Copy, Eq, PartialEq, ValueEnum)]
pub enum Row {
    /// Expiry lag
    Lag,
    /// Expiry lag during 10,000 writes a second
    LagWrites,
    /// All items expire at once: the event rate, and another container's lag
    Mass,
    /// Unary upserts
    Upsert,
    /// Unary gets
    Get,
    /// Batched upserts
    Bulk,
    /// Batched upserts of only 1,000 keys
    HotKeys,
    /// Batched touches
    Touch,
    /// Single upserts on one stream
    Stream,
    /// Gets of 100 keys to a call
    GetMany,
    /// Queries with and without indexes, and the building of those
    Query,
    /// Expiry lag while another container is scanned
    ScanLag,
    /// Bulk writes and a mass expiry, with two indexes and with none
    Indexed,
    /// Every other feature through each interface, at two sizes
    Features,
    /// Upserts with each kind of change feed, against those with none
    Feed,
    /// Point reads and upserts through Cosmos DB's protocol
    Cosmos,
    /// Pull and acknowledge, after a mass expiry
    Pull,
    /// Time from a deadline to a webhook on loopback
    PushLag,
    /// Posts to a webhook that does nothing
    Push,
    /// Pull with a filter that passes one in a hundred
    Filter,
    /// Seek by time, in one event for each item
    Seek,
    /// The forced change of the default TTL that starts a mass expiry
    TtlChange,
    /// Peak and current resident memory
    Memory,
    /// Start after SIGKILL
    Start,
    /// CPU use at rest, and just after a mass expiry
    Idle,
    /// Lag and memory with 10,000 containers, stalled subscribers and a flood of large writes
    Overload,
    /// Overload by one greedy client at a time: memory, and what another container's client sees
    Isolation,
    /// On PostgreSQL: the growth of the rate with shards when commits are slow, and the death of a node
    Shards,
}
