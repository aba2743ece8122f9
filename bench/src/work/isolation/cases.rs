//! The greedy clients. Each prepares its container, begins the timed period, and makes its load.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use futures_util::{
    future::{join_all, try_join_all},
    stream,
};
use tokio::{
    task::JoinSet,
    time::{Instant, interval, sleep, timeout},
};
use tonic::{Code, Request, client::Grpc, transport::Channel};
use tonic_prost::ProstCodec;

use super::{
    Case, Run,
    calls::{DEFAULT_TTL, GREEDY, change, channels, load, padded, prepare, stalled_channel, tiny, upsert},
};
use crate::{
    item,
    proto::{
        admin_service_client::AdminServiceClient, expiration_service_client::ExpirationServiceClient,
        item_service_client::ItemServiceClient, *,
    },
    systems::lapsedb::channel,
};

pub const CASES: [Case; 11] = [
    Case { title: "1,500 bulk increments of a 2 MB item, unread", run: |run| Box::pin(unread_increments(run)) },
    Case { title: "20 connections with 50 gets each of 2 MB", run: |run| Box::pin(large_gets(run)) },
    Case { title: "500 idle watchers that got a 2 MB event", run: |run| Box::pin(idle_watchers(run)) },
    Case { title: "4 MiB requests of tiny repeated fields", run: |run| Box::pin(tiny_fields(run)) },
    Case { title: "300,000 items with 3 KB keys", run: |run| Box::pin(long_keys(run)) },
    Case { title: "20 bulk streams of tiny upserts", run: |run| Box::pin(bulk_streams(run)) },
    Case { title: "Six unread backups", run: |run| Box::pin(unread_backups(run)) },
    Case { title: "Six slow queries a second, abandoned", run: |run| Box::pin(abandoned_queries(run)) },
    Case { title: "Ten moves in an array of a million numbers", run: |run| Box::pin(array_moves(run)) },
    Case { title: "TTL changes after a million renewals", run: |run| Box::pin(tombstones(run)) },
    Case { title: "1,000 waiting pulls, 200 events a second", run: |run| Box::pin(waiting_pulls(run)) },
];

const LARGE_ITEM_BYTES: usize = 2_000_000;

async fn unread_increments(run: Arc<Run>) -> Result<()> {
    let mut items = prepare(&run, GREEDY, "").await?;
    items.upsert_item(upsert(padded(0, run.scaled(LARGE_ITEM_BYTES), -1))).await?;
    let patch = vec![change(PatchOperationType::Increment, "", "/n", "1")];
    let increment = Operation { r#type: OperationType::Patch.into(), id: "0".into(), patch, ..Default::default() };
    let request = BulkWriteRequest { container: GREEDY.into(), operations: vec![increment; 50] };
    let mut items = ItemServiceClient::new(stalled_channel(&run).await?);
    run.begin().await;
    let _unread = items.bulk_write(stream::iter(vec![request; run.scaled(30)])).await?;
    // What is not read piles up only as fast as the disk takes the writes, so this runs for twice as long.
    sleep(2 * run.length).await;
    Ok(())
}

async fn large_gets(run: Arc<Run>) -> Result<()> {
    let items = prepare(&run, GREEDY, "").await?;
    load(items, GREEDY, 1, (0..50).map(|id| padded(id, LARGE_ITEM_BYTES, -1)).take(run.scaled(50))).await?;
    let connections = channels(&run, run.scaled(20)).await?;
    let get = async |connection: &Channel, id: usize| {
        let request = GetItemRequest { container: GREEDY.into(), id: id.to_string(), partition_key: None };
        run.check(ItemServiceClient::new(connection.clone()).get_item(request).await);
    };
    run.begin().await;
    while run.is_on() {
        let gets = connections.iter().flat_map(|each| (0..run.scaled(50)).map(move |id| (each, id)));
        let gets: Vec<_> = gets.map(|(connection, id)| get(connection, id)).collect();
        join_all(gets).await;
    }
    Ok(())
}

async fn idle_watchers(run: Arc<Run>) -> Result<()> {
    let mut items = prepare(&run, GREEDY, "").await?;
    let mut watchers = JoinSet::new();
    for connection in channels(&run, run.scaled(500)).await? {
        let request = WatchExpirationsRequest { container: GREEDY.into(), ..Default::default() };
        let mut replies = ExpirationServiceClient::new(connection).watch_expirations(request).await?.into_inner();
        watchers.spawn(async move {
            while replies.message().await?.context("a watch ended")?.expirations.is_empty() {}
            anyhow::Ok(replies)
        });
    }
    items.upsert_item(upsert(padded(0, run.scaled(LARGE_ITEM_BYTES), 1))).await?;
    run.begin().await;
    let _idle: Vec<_> = watchers.join_all().await.into_iter().map(|watcher| run.check(watcher)).collect();
    run.finish().await
}

/// An `ExecuteBatchRequest` of empty operations, which take no memory in this form.
#[derive(prost::Message)]
struct EmptyOperations {
    #[prost(message, repeated, tag = "3")]
    operations: Vec<()>,
}

async fn tiny_fields(run: Arc<Run>) -> Result<()> {
    let send = async |connection: Channel| {
        let mut grpc = Grpc::new(connection);
        while run.is_on() {
            let request = Request::new(EmptyOperations { operations: vec![(); run.scaled(2_097_000)] });
            let path = "/lapsedb.v1.ItemService/ExecuteBatch".parse()?;
            grpc.ready().await?;
            let outcome = grpc.unary(request, path, ProstCodec::<_, ()>::default()).await;
            let status = outcome.err().context("an empty batch was accepted")?;
            ensure!([Code::InvalidArgument, Code::ResourceExhausted].contains(&status.code()), status);
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    };
    let connections = channels(&run, run.scaled(4)).await?;
    run.begin().await;
    try_join_all(connections.into_iter().map(send)).await.map(drop)
}

async fn long_keys(run: Arc<Run>) -> Result<()> {
    let items = prepare(&run, GREEDY, "/key").await?;
    // The keys differ from their first bytes, so that no two share a prefix that storage could leave out.
    let json = |index| format!(r#"{{"id":"{0:i<1000}","key":"{0:k<2000}"}}"#, item::id(index as u64));
    run.begin().await;
    run.check(load(items, GREEDY, 250, (0..run.scaled(300_000)).map(json)).await);
    run.finish().await
}

async fn bulk_streams(run: Arc<Run>) -> Result<()> {
    prepare(&run, GREEDY, "").await?;
    let connections = channels(&run, run.scaled(20)).await?;
    run.begin().await;
    let streams = connections.into_iter().map(|connection| {
        let items = (0..).map(|number| tiny(number % 100_000));
        load(ItemServiceClient::new(connection), GREEDY, run.scaled(1000), items)
    });
    // The streams are endless, so only a failure ends them before the time is up.
    if let Ok(failure) = timeout(run.length, try_join_all(streams)).await {
        run.check(failure);
    }
    Ok(())
}

async fn unread_backups(run: Arc<Run>) -> Result<()> {
    load(prepare(&run, GREEDY, "").await?, GREEDY, 10, (0..run.scaled(500)).map(|id| padded(id, 100_000, -1))).await?;
    let mut backups = JoinSet::new();
    run.begin().await;
    for _ in 0..6 {
        let mut admin = AdminServiceClient::new(stalled_channel(&run).await?);
        // The set keeps each stream open. The server may make some of them wait, or refuse them.
        backups.spawn(async move { admin.backup(BackupRequest::default()).await });
    }
    run.finish().await
}

async fn abandoned_queries(run: Arc<Run>) -> Result<()> {
    let containers = [GREEDY, "also greedy"];
    for container in containers {
        load(prepare(&run, container, "").await?, container, 10, (0..100).map(|id| padded(id, 30_000, -1))).await?;
    }
    // The pattern almost matches at each place in each item.
    let query = format!("SELECT VALUE COUNT(1) FROM c WHERE c.pad LIKE '%{}y'", "x".repeat(run.scaled(1000)));
    let items = ItemServiceClient::new(channel(run.address).await?);
    let abandon = async |container: &'static str| {
        let request = QueryItemsRequest { container: container.into(), query: query.clone(), ..Default::default() };
        drop(timeout(Duration::from_millis(200), items.clone().query_items(request)).await);
    };
    run.begin().await;
    while run.is_on() {
        join_all(containers.repeat(3).into_iter().map(abandon)).await;
        sleep(Duration::from_millis(800)).await;
    }
    Ok(())
}

async fn array_moves(run: Arc<Run>) -> Result<()> {
    let mut items = prepare(&run, GREEDY, "").await?;
    let numbers = vec!["1"; run.scaled(1_000_000)].join(",");
    items.upsert_item(upsert(format!(r#"{{"id":"0","list":[{numbers}]}}"#))).await?;
    let operations = vec![change(PatchOperationType::Move, "/list/0", "/list/-", ""); 10];
    let request = PatchItemRequest { container: GREEDY.into(), id: "0".into(), operations, ..Default::default() };
    run.begin().await;
    while run.is_on() {
        run.check(items.patch_item(request.clone()).await);
    }
    Ok(())
}

/// Each renewal leaves a tombstone in the index of write times, ahead of every live item.
async fn tombstones(run: Arc<Run>) -> Result<()> {
    let items = prepare(&run, GREEDY, "").await?;
    let mut last_round = Instant::now();
    for _ in 0..3 {
        last_round = Instant::now();
        load(items.clone(), GREEDY, 1000, (0..run.scaled(500_000)).map(tiny)).await?;
    }
    let admin = AdminServiceClient::new(channel(run.address).await?);
    let set_default = async |seconds| {
        let request = SetDefaultTimeToLiveRequest { container: GREEDY.into(), seconds, ..Default::default() };
        match admin.clone().set_default_time_to_live(request).await {
            Err(status) if status.code() == Code::FailedPrecondition => {}
            outcome => drop(run.check(outcome)),
        }
        sleep(run.length / 10).await;
    };
    run.begin().await;
    // The guard must pass the tombstones to find the live item for which it refuses these.
    for _ in 0..4 {
        set_default(1).await;
    }
    // This makes the tombstones due, but as yet no item, so the purge must pass them.
    set_default(last_round.elapsed().as_secs() as i32 + 2).await;
    set_default(DEFAULT_TTL).await;
    run.finish().await
}

async fn waiting_pulls(run: Arc<Run>) -> Result<()> {
    let (mut items, connections) = (prepare(&run, GREEDY, "").await?, channels(&run, 10).await?);
    let (container, subscription) = (|| GREEDY.to_owned(), || "workers".to_owned());
    let request =
        CreateSubscriptionRequest { container: container(), subscription: subscription(), ..Default::default() };
    AdminServiceClient::new(connections[0].clone()).create_subscription(request).await?;

    let work = async move |mut service: ExpirationServiceClient<Channel>| {
        let wait = Some(prost_types::Duration { seconds: 60, nanos: 0 });
        let pull =
            PullExpirationsRequest { container: container(), subscription: subscription(), wait, ..Default::default() };
        let deliveries = service.pull_expirations(pull).await?.into_inner().deliveries;
        let ack_ids: Vec<_> = deliveries.into_iter().map(|delivery| delivery.ack_id).collect();
        if !ack_ids.is_empty() {
            let request =
                AcknowledgeExpirationsRequest { container: container(), subscription: subscription(), ack_ids };
            service.acknowledge_expirations(request).await?;
        }
        anyhow::Ok(())
    };
    let mut workers = JoinSet::new();
    for connection in connections.iter().cycle().take(run.scaled(1000)) {
        let (run, service) = (run.clone(), ExpirationServiceClient::new(connection.clone()));
        workers.spawn(async move { while run.check(work(service.clone()).await).is_some() {} });
    }
    let trickle = async {
        let (mut ticks, mut id) = (interval(Duration::from_millis(5)), 0);
        while run.is_on() {
            ticks.tick().await;
            run.check(items.upsert_item(upsert(padded(id, 100, 1))).await);
            id += 1;
        }
    };
    tokio::join!(trickle, run.begin());
    Ok(())
}
