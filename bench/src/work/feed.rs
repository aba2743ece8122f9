//! What the change feed costs a writer. One node has a container for each kind of feed, and they take turns.

use anyhow::Result;

use super::{Trial, throughput};
use crate::{
    options::Row,
    proto::ChangeFeed,
    report::Metric,
    systems::lapsedb::{Client, Node},
};

const FEEDS: [ChangeFeed; 3] = [ChangeFeed::Off, ChangeFeed::Latest, ChangeFeed::AllVersions];

impl Trial<'_> {
    pub async fn feed(&mut self, node: &Node) -> Result<()> {
        let mut clients = Vec::new();
        for feed in FEEDS {
            let client = Client::connect(&[node.address]).await?.create_container(feed.as_str_name()).await?;
            client.set_change_feed(feed).await?;
            self.load(&client).await?;
            clients.push(client);
        }
        let (items, length) = (self.items, self.options.run_length());
        for is_bulk in [false, true] {
            for run in self.runs(Row::Feed) {
                let mut rates = [0.0; FEEDS.len()];
                // Each run begins with another container, since each leaves background work to the next.
                for (index, client) in clients.iter().enumerate().cycle().skip(run as usize).take(FEEDS.len()) {
                    let written = match is_bulk {
                        true => throughput::bulk_upserts(client, items, length).await?,
                        false => throughput::upserts(client, items, length, None).await?,
                    };
                    written.read_back(client).await?;
                    rates[index] = written.per_second;
                }
                self.record(Metric::FeedCost { is_bulk, keeps_all: false }, rates[1] / rates[0]);
                self.record(Metric::FeedCost { is_bulk, keeps_all: true }, rates[2] / rates[0]);
            }
        }
        Ok(())
    }
}
