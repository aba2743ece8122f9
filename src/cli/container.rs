//! `lapsedb container`.

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use indicatif::HumanBytes;
use tonic::Status;
use tonic_types::StatusExt;

use super::{
    connection::{Connection, call},
    output::{self, Object, Output, Show, seconds, span},
    values,
};
use crate::proto::*;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a container
    Create {
        container: String,
        /// Where each item holds its partition key, such as /user. Give it two or three times for a hierarchical
        /// key. It cannot be changed later
        #[arg(long, value_name = "PATH", default_value = "/id", value_parser = NonEmptyStringValueParser::new())]
        partition_key_path: Vec<String>,
        /// Where an item may hold an absolute deadline, as epoch seconds or RFC 3339. It cannot be changed later
        #[arg(long, value_name = "PATH", alias = "expire-at-path", value_parser = NonEmptyStringValueParser::new())]
        expire_at: Option<String>,
        /// How many shards, 1 to 64. They commit apart, so more let several nodes write at once. It cannot be changed later
        #[arg(long, value_name = "COUNT", alias = "shard-count", default_value = "1", value_parser = clap::value_parser!(i32).range(1..))]
        shards: i32,
        /// The default time to live: 90d, 2h, seconds, or -1 for on with no default [default: TTL is off]
        #[arg(long, allow_negative_numbers = true, value_parser = values::ttl)]
        ttl: Option<i32>,
        #[command(flatten)]
        settings: Settings,
    },
    /// List the containers
    List,
    /// Show a container's settings and figures
    Show { container: String },
    /// Change the settings that are given. `lapsedb ttl` changes the TTL
    #[command(group = clap::ArgGroup::new("change").required(true).multiple(true)
        .args(["request_units", "key_only_events", "event_retention", "change_feed"]))]
    Update {
        container: String,
        #[command(flatten)]
        settings: Settings,
        /// Only if the container has this etag
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        etag: Option<String>,
    },
    /// Delete a container with all that it holds
    Delete {
        container: String,
        /// Do not ask, though it holds items or unacknowledged expirations
        #[arg(long)]
        force: bool,
        /// Only if the container has this etag
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        etag: Option<String>,
    },
}

#[derive(clap::Args)]
pub struct Settings {
    /// Request units a second: 400 or more for each shard, or 0 for serverless, as a new container is
    #[arg(long, value_name = "PER_SECOND", allow_negative_numbers = true)]
    request_units: Option<i32>,
    /// Make expirations carry only the item's key
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    key_only_events: Option<bool>,
    /// How long an expiration can be watched; 24h for a new container
    #[arg(long, value_name = "DURATION", value_parser = values::api_duration)]
    event_retention: Option<prost_types::Duration>,
    /// What to keep of the changes to its items; off for a new container
    #[arg(long, value_name = "KIND")]
    change_feed: Option<Feed>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Feed {
    Off = ChangeFeed::Off as isize,
    /// The latest version of each live item
    Latest = ChangeFeed::Latest as isize,
    /// Every create, replace, delete and expiry
    #[value(alias = "all_versions")]
    AllVersions = ChangeFeed::AllVersions as isize,
}

fn feed_name(container: &Container) -> &'static str {
    match container.change_feed() {
        ChangeFeed::Unspecified | ChangeFeed::Off => "off",
        ChangeFeed::Latest => "latest",
        ChangeFeed::AllVersions => "all-versions",
    }
}

impl Command {
    pub async fn run(self, connection: &Connection, output: Output) -> Result<()> {
        match self {
            Self::Create { container, partition_key_path, expire_at, shards, ttl, settings } => {
                let request = CreateContainerRequest {
                    container,
                    partition_key_path: String::new(),
                    partition_key_paths: partition_key_path,
                    expire_at_path: expire_at.unwrap_or_default(),
                    shard_count: shards,
                    default_time_to_live: ttl,
                    request_units_per_second: settings.request_units.unwrap_or_default(),
                    key_only_events: settings.key_only_events.unwrap_or_default(),
                    event_retention: settings.event_retention,
                    change_feed: settings.change_feed.map_or(0, |feed| feed as i32),
                };
                output.one(&call!(connection.admin.create_container(request))?.container.unwrap_or_default())
            }
            Self::List => {
                let mut request = ListContainersRequest { page_size: 1000, ..Default::default() };
                loop {
                    let page = call!(connection.admin.list_containers(request))?;
                    output.many(&page.containers)?;
                    request.page_token = page.next_page_token;
                    if request.page_token.is_empty() {
                        return Ok(());
                    }
                }
            }
            Self::Show { container } => {
                let request = GetContainerStatsRequest { container };
                output.one(&call!(connection.admin.get_container_stats(request))?)
            }
            Self::Update { container, settings, etag } => {
                let request = UpdateContainerRequest {
                    container,
                    request_units_per_second: settings.request_units,
                    key_only_events: settings.key_only_events,
                    event_retention: settings.event_retention,
                    change_feed: settings.change_feed.map_or(0, |feed| feed as i32),
                    etag: etag.unwrap_or_default(),
                };
                output.one(&call!(connection.admin.update_container(request))?.container.unwrap_or_default())
            }
            Self::Delete { container, force, etag } => {
                let request = DeleteContainerRequest { container, force, etag: etag.unwrap_or_default() };
                guarded(force, "CONTAINER_NOT_EMPTY", async |force| {
                    call!(connection.admin.delete_container(DeleteContainerRequest { force, ..request.clone() }))
                })
                .await?;
                output.remark(&format!("Deleted the container {}.", request.container))
            }
        }
    }
}

/// Makes a call that takes `force`. If it is refused for `reason`, asks whether to force it.
pub async fn guarded<T>(force: bool, reason: &str, call: impl AsyncFn(bool) -> Result<T, Status>) -> Result<T> {
    match call(force).await {
        Err(status) if !force && status.get_details_error_info().is_some_and(|info| info.reason == reason) => {
            // The sentence goes on to name a field of the API.
            output::confirm(status.message().split("; set force").next().unwrap_or_default())?;
            Ok(call(true).await?)
        }
        outcome => Ok(outcome?),
    }
}

fn settings(container: &Container) -> Object {
    Object::default()
        .with("name", &container.name)
        .with("partition_key_path", &container.partition_key_path)
        .with("partition_key_paths", &container.partition_key_paths)
        .with("expire_at_path", Some(&container.expire_at_path).filter(|path| !path.is_empty()))
        .with("shard_count", container.shard_count)
        .with("default_time_to_live", container.default_time_to_live)
        .with("request_units_per_second", container.request_units_per_second())
        .with("key_only_events", container.key_only_events())
        .with("change_feed", feed_name(container))
        .with("event_retention_seconds", seconds(container.event_retention))
        .with("etag", &container.etag)
        .with("create_time", output::time(container.create_time))
}

impl Show for Container {
    fn json(&self) -> String {
        settings(self).end()
    }

    fn cells(&self) -> Vec<(&'static str, String)> {
        let ttl = match self.default_time_to_live {
            None => "off".into(),
            Some(-1) => "on, no default".into(),
            Some(seconds) => span(seconds.into()),
        };
        let throughput = match self.request_units_per_second() {
            0 => "serverless".into(),
            rate => format!("{rate} RU/s"),
        };
        vec![
            ("name", self.name.clone()),
            ("partition key", self.partition_key_paths.join(", ")),
            (
                "ttl",
                if self.expire_at_path.is_empty() {
                    ttl
                } else {
                    format!("{ttl}; deadline at {}", self.expire_at_path)
                },
            ),
            ("shards", self.shard_count.to_string()),
            ("throughput", throughput),
            ("events", if self.key_only_events() { "key only" } else { "whole item" }.into()),
            ("retention", span(seconds(self.event_retention).unwrap_or_default())),
            ("change feed", feed_name(self).into()),
        ]
    }
}

impl Show for GetContainerStatsResponse {
    fn json(&self) -> String {
        settings(&self.container.clone().unwrap_or_default())
            .with("live_item_count", self.live_item_count())
            .with("pending_purge_count", self.pending_purge_count())
            .with("item_bytes", self.item_bytes())
            .with("purge_lag_seconds", seconds(self.purge_lag))
            .with("user_request_units", self.user_request_units())
            .with("purge_request_units", self.purge_request_units())
            .with("expiration_count", self.expiration_count())
            .with("retained_expiration_count", self.retained_expiration_count())
            .end()
    }

    fn cells(&self) -> Vec<(&'static str, String)> {
        let container = self.container.clone().unwrap_or_default();
        let mut cells = container.cells();
        cells.extend([
            ("etag", container.etag),
            ("created", output::time(container.create_time).unwrap_or_default()),
            ("live items", self.live_item_count().to_string()),
            ("size", HumanBytes(self.item_bytes().unsigned_abs()).to_string()),
            ("awaiting purge", self.pending_purge_count().to_string()),
            ("purge lag", span(seconds(self.purge_lag).unwrap_or_default())),
            ("expirations", format!("{}, {} retained", self.expiration_count(), self.retained_expiration_count())),
            (
                "request units",
                format!("{} by users, {} by the purge", self.user_request_units(), self.purge_request_units()),
            ),
        ]);
        cells
    }
}
