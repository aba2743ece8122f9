//! The lines of the table: what each is called, its unit, and its targets.

use super::rounded;
use crate::{
    options::System,
    order::{Query, Shape},
    stats::Figure,
};

/// In the order of the table.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub enum Metric {
    Lag,
    LagDuringWrites,
    LagDuringScans,
    MassRate,
    LagDuringMass,
    Upsert,
    Get,
    GetMany,
    Stream,
    Bulk,
    HotKeys,
    Touch,
    Load,
    FeedCost { is_bulk: bool, keeps_all: bool },
    CosmosGet { over_grpc: bool },
    CosmosUpsert { over_grpc: bool },
    Pull,
    PushLag,
    Push,
    Filter,
    Seek,
    TtlChange,
    PeakMemory,
    CurrentMemory,
    MassMemory,
    Start,
    Idle,
    IdleAfterMass,
    LagAmongSubscribers,
    LagDuringFlood,
    Refusal,
    OverloadMemory,
    Query { shape: Shape, query: Query },
    IndexBuild { shape: Shape },
    OrderLoad { indexes: usize },
    OrderExpiry { indexes: usize },
    PostgresLag { nodes: usize, shards: u32 },
    PostgresUpsert { nodes: usize, shards: u32, in_flight: usize },
    SlowCommits { shards: u32 },
    SlowCommitGrowth,
    Takeover,
    PostgresIdle,
}

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// LapseDB is at least this many times as good as a system.
    Times(f64, System),
    /// The same, against every peer that was measured.
    TimesBestPeer(f64),
    /// Its rate is at least this many times its own in another line, which has this name.
    TimesOwn(f64, Metric, &'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Milliseconds,
    PerSecond,
    Megabytes,
    Percent,
    Factor,
}

impl Metric {
    pub fn title(self) -> String {
        match self {
            Self::Lag => "Expiry lag p99, 200 due a second",
            Self::LagDuringWrites => "Expiry lag p99 during 10,000 writes a second",
            Self::MassRate => "All items expire at once: events at a subscriber",
            Self::LagDuringMass => "All items expire at once: another container's lag p99",
            Self::Upsert => "Unary upsert, 64 in flight",
            Self::Get => "Unary get, 64 in flight",
            Self::Bulk => "Bulk upsert, 1,000 to a batch",
            Self::LagDuringScans => "Expiry lag p99 while another container is scanned",
            Self::GetMany => "Get of 100 keys to a call: items",
            Self::Stream => "Single upserts on one stream, 64 in flight",
            Self::HotKeys => "Bulk upsert of 1,000 hot keys",
            Self::Touch => "Bulk touch, 1,000 to a batch",
            Self::Query { shape, query } => return format!("Query of {shape} orders: {}", query.title()),
            Self::IndexBuild { shape } => return format!("Three indexes built on {shape} orders (one run)"),
            Self::OrderLoad { indexes } => return format!("Bulk load of orders with {indexes} indexes"),
            Self::OrderExpiry { indexes } => return format!("Mass expiry of orders with {indexes} indexes"),
            Self::CosmosGet { over_grpc: false } => "Point read through Cosmos DB's protocol, 64 in flight",
            Self::CosmosGet { over_grpc: true } => "Get of the same items over gRPC",
            Self::CosmosUpsert { over_grpc: false } => "Upsert through Cosmos DB's protocol, 64 in flight",
            Self::CosmosUpsert { over_grpc: true } => "Upsert of the same items over gRPC",
            Self::Load => "First load (one run)",
            Self::FeedCost { is_bulk, keeps_all } => {
                let (call, feed) =
                    (if is_bulk { "Bulk" } else { "Unary" }, if keeps_all { "all" } else { "the latest" });
                return format!("{call} upsert with a change feed of {feed} versions, against none");
            }
            Self::Pull => "Pull and acknowledge, four workers",
            Self::PushLag => "Deadline to a loopback webhook p99, 200 due a second",
            Self::Push => "Push to a receiver that does nothing",
            Self::Filter => "Pull with a filter that passes one in a hundred: events scanned",
            Self::Seek => "Seek by time p99, in one event for each item",
            Self::TtlChange => "Forced change of the default TTL",
            Self::PeakMemory => "Memory, peak (one run)",
            Self::CurrentMemory => "Memory, after the work (one run)",
            Self::MassMemory => "Memory, peak through the mass expiries (one run)",
            Self::Start => "Start after SIGKILL",
            Self::Idle => "Idle, share of a core",
            Self::IdleAfterMass => "Idle just after all items expired, share of a core",
            Self::LagAmongSubscribers => "Overload: lag p99 of one of 1,000 subscribers, half of which never read",
            Self::LagDuringFlood => "Overload: another container's lag p99 in a flood of 2 MiB writes",
            Self::Refusal => "Overload: median time to refuse one of those writes",
            Self::OverloadMemory => "Overload: memory, peak (one run)",
            Self::PostgresLag { nodes, shards } => {
                return format!("{nodes}-node PostgreSQL, {shards}-shard container: expiry lag p99");
            }
            Self::PostgresUpsert { nodes, shards, in_flight } => {
                return format!(
                    "{nodes}-node PostgreSQL, {shards}-shard container: unary upsert, {in_flight} in flight"
                );
            }
            Self::SlowCommits { shards } => {
                return format!("PostgreSQL with 1 s added to each commit, {shards}-shard container: bulk upsert");
            }
            Self::SlowCommitGrowth => "PostgreSQL with 1 s added to each commit: growth from 1 shard to 8",
            Self::Takeover => "PostgreSQL: longest expiry lag when the node that wrote 16 shards is killed",
            Self::PostgresIdle => {
                "3-node PostgreSQL, 10,000 idle containers, 1,000 watches: the database's share of a core"
            }
        }
        .to_owned()
    }

    pub fn unit(self) -> Unit {
        match self {
            Self::Lag
            | Self::LagDuringWrites
            | Self::LagDuringMass
            | Self::TtlChange
            | Self::Start
            | Self::LagAmongSubscribers
            | Self::LagDuringFlood
            | Self::Refusal
            | Self::Takeover
            | Self::PostgresLag { .. } => Unit::Milliseconds,
            Self::MassRate
            | Self::Upsert
            | Self::Get
            | Self::Bulk
            | Self::Load
            | Self::Pull
            | Self::SlowCommits { .. }
            | Self::PostgresUpsert { .. } => Unit::PerSecond,
            Self::PeakMemory | Self::CurrentMemory | Self::MassMemory | Self::OverloadMemory => Unit::Megabytes,
            Self::LagDuringScans | Self::Query { .. } | Self::IndexBuild { .. } => Unit::Milliseconds,
            Self::GetMany | Self::Stream | Self::HotKeys | Self::Touch => Unit::PerSecond,
            Self::OrderLoad { .. } | Self::OrderExpiry { .. } => Unit::PerSecond,
            Self::CosmosGet { .. } | Self::CosmosUpsert { .. } => Unit::PerSecond,
            Self::PushLag | Self::Seek => Unit::Milliseconds,
            Self::Push | Self::Filter => Unit::PerSecond,
            Self::Idle | Self::IdleAfterMass | Self::PostgresIdle => Unit::Percent,
            Self::SlowCommitGrowth | Self::FeedCost { .. } => Unit::Factor,
        }
    }

    pub fn targets(self, items: u64) -> Vec<Target> {
        use System::{Ceiling, CosmosdbServer, Etcd, Mongodb, Postgres, Valkey};
        use Target::{AtLeast, AtMost, Times, TimesBestPeer, TimesOwn};
        match self {
            Self::Lag => vec![AtMost(5.0), TimesBestPeer(100.0)],
            Self::LagDuringWrites => vec![AtMost(2.0)],
            Self::LagDuringScans => vec![AtMost(10.0)],
            Self::MassRate => vec![AtLeast(60_000.0)],
            Self::LagDuringMass | Self::PostgresLag { shards: 1, .. } => vec![AtMost(50.0)],
            Self::PostgresLag { .. } => vec![AtMost(10.0)],
            Self::Upsert if items > 1_000_000 => vec![Times(0.65, Ceiling)],
            Self::Get if items > 1_000_000 => vec![Times(0.7, Ceiling)],
            Self::Upsert => vec![Times(0.8, Ceiling), Times(1.5, Mongodb), Times(1.5, Etcd)],
            Self::Get => vec![Times(0.9, Ceiling), Times(2.0, Mongodb), Times(2.0, Etcd)],
            Self::GetMany | Self::Stream => vec![Times(1.0, Valkey)],
            Self::Bulk => vec![Times(2.0, Valkey)],
            Self::HotKeys => vec![Times(2.5, Valkey)],
            Self::Touch => vec![TimesOwn(3.0, Self::Bulk, "bulk upsert")],
            Self::Query { query: Query::Partitions | Query::Equality | Query::Top, .. } => vec![Times(1.0, Mongodb)],
            Self::Query { query: Query::PagedSort | Query::Filter | Query::Count, .. } => vec![Times(2.0, Mongodb)],
            Self::Query { query: Query::Group, .. } => vec![Times(3.0, Mongodb)],
            Self::Query { .. } | Self::IndexBuild { .. } => Vec::new(),
            Self::OrderLoad { indexes: 0 } | Self::OrderExpiry { indexes: 0 } => Vec::new(),
            Self::OrderLoad { .. } => vec![TimesOwn(0.6, Self::OrderLoad { indexes: 0 }, "with none")],
            Self::OrderExpiry { .. } => vec![TimesOwn(0.6, Self::OrderExpiry { indexes: 0 }, "with none")],
            Self::FeedCost { .. } => vec![AtLeast(0.8)],
            Self::CosmosGet { over_grpc: true } | Self::CosmosUpsert { over_grpc: true } => Vec::new(),
            Self::CosmosGet { .. } => {
                vec![TimesOwn(0.7, Self::CosmosGet { over_grpc: true }, "gRPC"), Times(5.0, CosmosdbServer)]
            }
            Self::CosmosUpsert { .. } => {
                vec![TimesOwn(0.7, Self::CosmosUpsert { over_grpc: true }, "gRPC"), Times(5.0, CosmosdbServer)]
            }
            Self::Pull => vec![AtLeast(30_000.0)],
            Self::PushLag => vec![AtMost(5.0)],
            Self::Push => vec![Times(0.5, Ceiling)],
            Self::Filter => vec![AtLeast(200_000.0)],
            Self::TtlChange | Self::Seek => vec![AtMost(10.0)],
            Self::PeakMemory | Self::MassMemory => vec![AtMost(600.0)],
            Self::Start => vec![AtMost(5_000.0)],
            Self::Idle | Self::IdleAfterMass => vec![AtMost(1.0)],
            Self::PostgresUpsert { shards: 1, .. } => vec![Times(0.7, Postgres)],
            Self::PostgresUpsert { .. } => vec![Times(0.8, Postgres)],
            Self::SlowCommitGrowth => vec![AtLeast(6.0)],
            Self::Takeover => vec![AtMost(1_000.0)],
            Self::PostgresIdle => vec![AtMost(5.0)],
            Self::SlowCommits { .. } => Vec::new(),
            Self::Load | Self::CurrentMemory | Self::OverloadMemory => Vec::new(),
            Self::LagAmongSubscribers | Self::LagDuringFlood | Self::Refusal => Vec::new(),
        }
    }
}

impl Unit {
    pub fn format(self, figure: Figure) -> String {
        let bound = if figure.is_lower_bound { "over " } else { "" };
        let (value, suffix) = self.scale(figure.value);
        format!("{bound}{}{suffix}", rounded(value))
    }

    /// A value in the unit that suits its size, and that unit's suffix.
    pub fn scale(self, value: f64) -> (f64, &'static str) {
        match self {
            Self::Milliseconds if value >= 1000.0 => (value / 1000.0, " s"),
            Self::Milliseconds => (value, " ms"),
            Self::PerSecond => (value, "/s"),
            Self::Megabytes => (value, " MB"),
            Self::Percent => (value, "%"),
            Self::Factor => (value, "×"),
        }
    }
}
