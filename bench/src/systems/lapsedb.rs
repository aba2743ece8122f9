//! Starts a LapseDB node, and speaks to one container on one or more nodes.

use std::{
    collections::HashMap,
    ffi::OsStr,
    net::SocketAddr,
    path::Path,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;
use tonic::transport::{Channel, Endpoint};

use crate::{
    item::{self, Item, RESIDENT_TTL},
    process::{self, Process},
    proto::{
        self, admin_service_client::AdminServiceClient, expiration_service_client::ExpirationServiceClient,
        item_service_client::ItemServiceClient,
    },
    work::{self, BulkStore, CONNECTIONS, Expirations, Store},
};

/// The container that holds the resident items.
pub const RESIDENT: &str = "carts";
const SUBSCRIPTION: &str = "workers";
const PULL_COUNT: i32 = 1000;

pub struct Node {
    pub process: Process,
    pub address: SocketAddr,
    pub http_address: SocketAddr,
}

impl Node {
    /// Runs `lapsedb serve` with its defaults, apart from the flag that names its storage.
    pub async fn start(program: &Path, flag: &str, storage: impl AsRef<OsStr>) -> Result<Self> {
        Self::start_with(program, [flag.as_ref(), storage.as_ref()]).await
    }

    pub async fn start_with(program: &Path, flags: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Self> {
        let [address, http_address] = process::free_addresses()?;
        let mut command = Command::new(std::path::absolute(program)?);
        command
            .args(["serve", "--listen", &address.to_string()])
            .args(["--http-listen", &http_address.to_string()])
            .args(flags);
        let mut node = Self { process: Process::spawn(command)?, address, http_address };
        node.ready().await?;
        Ok(node)
    }

    pub async fn ready(&mut self) -> Result<()> {
        let address = self.address;
        let attempt = async || {
            let mut admin = AdminServiceClient::new(channel(address).await?);
            Ok(admin.list_containers(proto::ListContainersRequest::default()).await?)
        };
        self.process.ready(attempt).await?;
        eprintln!("LapseDB: process {} serves on {address}", self.process.id());
        Ok(())
    }
}

#[derive(Clone)]
pub struct Client {
    channels: Arc<[Channel]>,
    /// The node that subscribers use.
    watched: SocketAddr,
    container: Arc<str>,
}

impl Client {
    /// Addresses the resident container, with calls spread over `nodes`.
    pub async fn connect(nodes: &[SocketAddr]) -> Result<Self> {
        let mut channels = Vec::new();
        for address in nodes.repeat(CONNECTIONS) {
            channels.push(channel(address).await?);
        }
        let watched = *nodes.last().context("no nodes")?;
        Ok(Self { channels: channels.into(), watched, container: RESIDENT.into() })
    }

    pub fn watching_on(self, watched: SocketAddr) -> Self {
        Self { watched, ..self }
    }

    /// Returns a client of the new container, on the same connections.
    pub async fn create_container(&self, name: &str) -> Result<Self> {
        self.create_sharded(name, 1).await
    }

    pub async fn create_sharded(&self, name: &str, shard_count: u32) -> Result<Self> {
        let request = proto::CreateContainerRequest {
            shard_count: shard_count.try_into()?,
            container: name.to_owned(),
            default_time_to_live: Some(RESIDENT_TTL.as_secs().try_into()?),
            ..Default::default()
        };
        self.admin().create_container(request).await?;
        Ok(self.on(name))
    }

    pub fn on(&self, container: &str) -> Self {
        Self { container: container.into(), ..self.clone() }
    }

    pub async fn set_change_feed(&self, feed: proto::ChangeFeed) -> Result<()> {
        let (container, change_feed) = (self.container(), feed.into());
        let request = proto::UpdateContainerRequest { container, change_feed, ..Default::default() };
        self.admin().update_container(request).await?;
        Ok(())
    }

    pub async fn force_default_ttl(&self, seconds: u32) -> Result<()> {
        let request = proto::SetDefaultTimeToLiveRequest {
            container: self.container(),
            seconds: seconds.try_into()?,
            force: true,
            ..Default::default()
        };
        self.admin().set_default_time_to_live(request).await?;
        Ok(())
    }

    pub async fn stats(&self) -> Result<proto::GetContainerStatsResponse> {
        let request = proto::GetContainerStatsRequest { container: self.container() };
        Ok(self.admin().get_container_stats(request).await?.into_inner())
    }

    pub async fn create_subscription(&self) -> Result<()> {
        let request = proto::CreateSubscriptionRequest {
            container: self.container(),
            subscription: SUBSCRIPTION.to_owned(),
            ..Default::default()
        };
        self.admin().create_subscription(request).await?;
        Ok(())
    }

    pub async fn backlog(&self) -> Result<i64> {
        let request =
            proto::GetSubscriptionRequest { container: self.container(), subscription: SUBSCRIPTION.to_owned() };
        let reply = self.admin().get_subscription(request).await?.into_inner();
        Ok(reply.subscription.context("a reply has no subscription")?.backlog_count())
    }

    /// Finishes one batch of the subscription's events, and returns their items' indexes.
    pub async fn pull_and_acknowledge(&self, lane: usize) -> Result<Vec<u64>> {
        let mut service = ExpirationServiceClient::new(self.channel(lane));
        let request = proto::PullExpirationsRequest {
            container: self.container(),
            subscription: SUBSCRIPTION.to_owned(),
            max_count: PULL_COUNT,
            ..Default::default()
        };
        let (mut indexes, mut ack_ids) = (Vec::new(), Vec::new());
        for delivery in service.pull_expirations(request).await?.into_inner().deliveries {
            indexes.push(verify(&delivery.expiration.context("a delivery has no expiration")?)?);
            ack_ids.push(delivery.ack_id);
        }
        if !ack_ids.is_empty() {
            let request = proto::AcknowledgeExpirationsRequest {
                container: self.container(),
                subscription: SUBSCRIPTION.to_owned(),
                ack_ids,
            };
            service.acknowledge_expirations(request).await?;
        }
        Ok(indexes)
    }

    /// Follows expiries as [`Store::watch`] does. `verify` checks an event, and returns its item's index.
    pub async fn watch_with(&self, verify: fn(&proto::Expiration) -> Result<u64>) -> Result<Expirations> {
        let request = proto::WatchExpirationsRequest { container: self.container(), ..Default::default() };
        let mut service = ExpirationServiceClient::new(channel(self.watched).await?);
        let mut replies = service.watch_expirations(request).await?.into_inner();
        replies.message().await?.context("the watch ended before it gave its position")?;

        let mut previous = HashMap::new();
        let mut check = move |expiration: &proto::Expiration| {
            let sequence = expiration.sequence;
            if let Some(previous) = previous.insert(expiration.shard, sequence) {
                ensure!(sequence == previous + 1, "event {sequence} came after {previous}");
            }
            verify(expiration)
        };
        Ok(replies.map(move |reply| reply?.expirations.iter().map(&mut check).collect()).boxed())
    }

    /// Sends requests on one stream, with at most `in_flight` unanswered, and returns how many writes that was.
    pub async fn bulk_write(
        &self,
        requests: impl Iterator<Item = Vec<proto::Operation>> + Send + 'static,
        in_flight: Option<usize>,
    ) -> Result<u64> {
        let (sent, room) =
            (Arc::new(AtomicU64::new(0)), Arc::new(Semaphore::new(in_flight.unwrap_or(Semaphore::MAX_PERMITS))));
        let (container, counter, waiting) = (self.container(), sent.clone(), room.clone());
        let requests = stream::iter(requests).then(move |operations| {
            counter.fetch_add(operations.len() as u64, Ordering::Relaxed);
            let (request, room) =
                (proto::BulkWriteRequest { container: container.clone(), operations }, waiting.clone());
            async move {
                room.acquire().await.into_iter().for_each(|permit| permit.forget());
                request
            }
        });
        let mut replies = ItemServiceClient::new(self.channel(0)).bulk_write(requests).await?.into_inner();
        let mut count = 0;
        while let Some(reply) = replies.message().await? {
            room.add_permits(1);
            for result in reply.results {
                if let Some(error) = result.error {
                    bail!("bulk write {count} failed: {}", error.message);
                }
                ensure!(result.index == count, "result {} came in place of {count}", result.index);
                count += 1;
            }
        }
        let sent = sent.load(Ordering::Relaxed);
        ensure!(count == sent, "{sent} bulk writes had {count} results");
        Ok(count)
    }

    pub fn container(&self) -> String {
        self.container.as_ref().to_owned()
    }

    pub fn channel(&self, lane: usize) -> Channel {
        self.channels[lane % self.channels.len()].clone()
    }

    pub fn admin(&self) -> AdminServiceClient<Channel> {
        AdminServiceClient::new(self.channel(0))
    }
}

impl Store for Client {
    async fn load(&self, count: u64) -> Result<()> {
        self.upsert_batches(work::first_batches(count)).await.map(drop)
    }

    async fn upsert(&self, lane: usize, item: Item) -> Result<SystemTime> {
        let request = proto::UpsertItemRequest { container: self.container(), json: item.json(), ..Default::default() };
        let reply = ItemServiceClient::new(self.channel(lane)).upsert_item(request).await?;
        let deadline = reply.into_inner().item.and_then(|item| item.expire_time);
        Ok(deadline.context("an upserted item has no deadline")?.try_into()?)
    }

    async fn get(&self, lane: usize, index: u64) -> Result<u32> {
        let request = proto::GetItemRequest { container: self.container(), id: item::id(index), partition_key: None };
        let reply = ItemServiceClient::new(self.channel(lane)).get_item(request).await?;
        item::verify(index, &reply.into_inner().item.context("a reply has no item")?.json)
    }

    async fn watch(&self) -> Result<Expirations> {
        self.watch_with(verify).await
    }
}

impl BulkStore for Client {
    async fn upsert_batches(&self, batches: impl Iterator<Item = Vec<Item>> + Send + 'static) -> Result<u64> {
        self.bulk_write(batches.map(|batch| batch.into_iter().map(|item| upsert(item.json())).collect()), None).await
    }

    async fn upsert_singly(&self, items: impl Iterator<Item = Item> + Send + 'static) -> Result<u64> {
        self.bulk_write(items.map(|item| vec![upsert(item.json())]), Some(work::in_flight(1))).await
    }

    async fn touch_batches(&self, batches: impl Iterator<Item = Vec<Item>> + Send + 'static) -> Result<u64> {
        let touch = |item: Item| proto::Operation {
            r#type: proto::OperationType::Touch.into(),
            id: item::id(item.index),
            ..Default::default()
        };
        self.bulk_write(batches.map(move |batch| batch.into_iter().map(touch).collect()), None).await
    }

    async fn get_many(&self, lane: usize, indexes: &[u64]) -> Result<()> {
        let keys = indexes.iter().map(|&index| proto::ItemKey { id: item::id(index), partition_key: None });
        let (mut keys, mut items) = (keys.collect::<Vec<_>>(), Vec::new());
        while !keys.is_empty() {
            let request = proto::GetItemsRequest { container: self.container(), keys };
            let reply = ItemServiceClient::new(self.channel(lane)).get_items(request).await?.into_inner();
            items.extend(reply.items);
            keys = reply.unread_keys;
        }
        item::verify_all(indexes, items.iter().map(|item| &*item.json))
    }
}

pub fn upsert(json: String) -> proto::Operation {
    proto::Operation { r#type: proto::OperationType::Upsert.into(), json, ..Default::default() }
}

pub async fn channel(address: SocketAddr) -> Result<Channel> {
    Ok(Endpoint::from_shared(format!("http://{address}"))?.connect().await?)
}

/// Checks an event's body, and returns its item's index.
fn verify(expiration: &proto::Expiration) -> Result<u64> {
    let expired = expiration.item.as_ref().context("an event has no item")?;
    let index = item::index(&expired.id)?;
    item::verify(index, &expired.json)?;
    Ok(index)
}
