//! `lapsedb watch`.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use tonic::Status;

use super::{
    connection::{Connection, call},
    exit::{Exit, explain},
    item,
    output::{self, Object, Output},
    values::{self, Partition},
};
use crate::proto::*;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Arguments {
    container: String,
    /// Follow the change feed, and not the expirations: the most that the container keeps, or --changes=latest
    #[arg(long, value_name = "KIND", require_equals = true, conflicts_with_all = ["filter", "id_prefix"])]
    changes: Option<Option<Versions>>,
    /// Start with the oldest within retention, or with every live item, and not with the next one
    #[arg(long, conflicts_with = "cursor")]
    from_oldest: bool,
    /// Start after this position
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    cursor: Option<String>,
    /// Start with what was recorded at this time or later: 2027-01-31T14:00:00Z, or '2h ago'
    #[arg(long, value_name = "TIME", value_parser = values::time, conflicts_with_all = ["cursor", "from_oldest"])]
    start_time: Option<prost_types::Timestamp>,
    /// Only items that meet this SQL condition, such as 'c.kind = "seat"'
    #[arg(long, value_name = "SQL", value_parser = NonEmptyStringValueParser::new())]
    filter: Option<String>,
    #[command(flatten)]
    partition: Partition,
    /// Only items whose id starts with this
    #[arg(long, value_name = "TEXT")]
    id_prefix: Option<String>,
    /// Stop after this many
    #[arg(long, value_name = "COUNT")]
    limit: Option<usize>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Versions {
    /// The latest version of each live item
    Latest = ChangeFeed::Latest as isize,
    /// Every create, replace, delete and expiry
    #[value(alias = "all_versions")]
    AllVersions = ChangeFeed::AllVersions as isize,
}

/// The lines of a reply, and the cursor after them.
type Reply = (Vec<String>, String);

struct Watch {
    /// With this, the request is sent as one for changes.
    change_feed: Option<i32>,
    /// Always resumes after the last line that was printed.
    request: WatchExpirationsRequest,
    left: usize,
    /// Whether the latest stream has had a reply.
    is_connected: bool,
}

impl Arguments {
    pub async fn run(self, connection: &Connection, output: Output) -> Result<()> {
        let request = WatchExpirationsRequest {
            container: self.container,
            from_oldest: self.from_oldest,
            cursor: self.cursor.unwrap_or_default(),
            partition_key: self.partition.key(),
            id_prefix: self.id_prefix.unwrap_or_default(),
            filter: self.filter.unwrap_or_default(),
            start_time: self.start_time,
        };
        let change_feed = self.changes.map(|versions| versions.map_or(0, |versions| versions as i32));
        let mut watch = Watch { change_feed, request, left: self.limit.unwrap_or(usize::MAX), is_connected: false };
        tokio::select! {
            outcome = watch.follow(connection, output) => outcome,
            error = output::closed() => Err(error),
        }
    }
}

impl Watch {
    async fn follow(&mut self, connection: &Connection, output: Output) -> Result<()> {
        // This is `None` until the first reply, so that a wrong address fails and only an outage is retried.
        let mut pause = None;
        loop {
            let Err(error) = self.stream(connection, output).await else { return Ok(()) };
            if Exit::of(&error) != Exit::Unavailable {
                return Err(error);
            }
            if std::mem::take(&mut self.is_connected) {
                output::note(&format!("reconnecting after cursor {}: {}", self.request.cursor, explain(&error)));
                pause = Some(FIRST_PAUSE);
            }
            tokio::time::sleep(pause.ok_or(error)?).await;
            pause = pause.map(|pause| (pause * 2).min(LONGEST_PAUSE));
        }
    }

    async fn open(&self, connection: &Connection, output: Output) -> Result<BoxStream<'static, Result<Reply, Status>>> {
        let Some(change_feed) = self.change_feed else {
            let replies = call!(connection.expirations.watch_expirations(self.request))?;
            let lines = move |expirations: &[Expiration]| expirations.iter().map(|each| line(each, output)).collect();
            return Ok(replies.map_ok(move |reply| (lines(&reply.expirations), reply.cursor)).boxed());
        };
        let WatchExpirationsRequest { container, from_oldest, cursor, start_time, partition_key, .. } =
            self.request.clone();
        let request = WatchChangesRequest { container, change_feed, from_oldest, cursor, start_time, partition_key };
        let replies = call!(connection.changes.watch_changes(request))?;
        let lines = move |changes: &[Change]| changes.iter().map(|change| change_line(change, output)).collect();
        Ok(replies.map_ok(move |reply| (lines(&reply.changes), reply.cursor)).boxed())
    }

    async fn stream(&mut self, connection: &Connection, output: Output) -> Result<()> {
        let began = SystemTime::now();
        let mut replies = self.open(connection, output).await?;
        loop {
            let (lines, cursor) = replies.try_next().await?.ok_or_else(|| Status::unavailable("the stream ended"))?;
            if !std::mem::replace(&mut self.is_connected, true) {
                output::note(&format!("watching after cursor {cursor}"));
            }
            output::lines(lines.iter().take(self.left).cloned())?;
            self.left = self.left.saturating_sub(lines.len());
            if self.left == 0 {
                return Ok(());
            }
            // A start that is still to come holds until something has been recorded since.
            self.request
                .start_time
                .take_if(|start| !lines.is_empty() || SystemTime::try_from(*start).is_ok_and(|start| start < began));
            if self.request.start_time.is_none() {
                (self.request.from_oldest, self.request.cursor) = (false, cursor);
            }
        }
    }
}

fn line(expiration: &Expiration, output: Output) -> String {
    match (output, &expiration.item) {
        (Output::Tables, Some(item)) => {
            let time = output::time(item.expire_time).unwrap_or_default();
            format!("{time:24}  {}  {}", expiration.cursor, describe(expiration))
        }
        _ => with_expiration(Object::default(), expiration).end(),
    }
}

fn change_line(change: &Change, output: Output) -> String {
    let cause = change.cause().as_str_name().trim_start_matches("CHANGE_CAUSE_").to_lowercase();
    let time = output::time(change.record_time);
    if let Output::Tables = output {
        let (time, item) = (time.unwrap_or_default(), describe_item(change.item.as_ref(), change.damaged));
        return format!("{time:24}  {}  {cause:7}  {item}", change.cursor);
    }
    let object = Object::default()
        .with("shard", change.shard)
        .with("number", change.number)
        .with("cursor", &change.cursor)
        .with("cause", cause)
        .with("record_time", time);
    let object = if change.damaged { object.with("damaged", true) } else { object };
    change.item.iter().fold(object, item::envelope).end()
}

pub fn describe(expiration: &Expiration) -> String {
    describe_item(expiration.item.as_ref(), expiration.damaged)
}

/// An item for people; its key, if that is all there is.
fn describe_item(item: Option<&Item>, is_damaged: bool) -> String {
    let Some(item) = item else { return String::new() };
    if item.json.is_empty() {
        let remark = if is_damaged { " (its JSON is damaged)" } else { "" };
        format!("{} in partition {}{remark}", item.id, output::partition_key(item.partition_key.as_ref()))
    } else {
        item::without_system_properties(item)
    }
}

pub fn with_expiration(object: Object, expiration: &Expiration) -> Object {
    let object = object
        .with("shard", expiration.shard)
        .with("sequence", expiration.sequence)
        .with("cursor", &expiration.cursor)
        .with("record_time", output::time(expiration.record_time));
    let object = if expiration.damaged { object.with("damaged", true) } else { object };
    expiration.item.iter().fold(object, item::envelope)
}
