//! Plans a query, and feeds it with live items, a batch at a time.
//!
//! Between batches the scan is only a future, so it holds no thread; a prescan holds one until it ends. Both look
//! before each item at whether the caller has left.

use std::{
    hash::Hash,
    ops::ControlFlow::{self, Break, Continue},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures_util::future::try_join;
use xxhash_rust::xxh3::Xxh3;

use super::store::{LongView, Store};
use crate::{
    clock::Clock,
    model::{Damage, Error, IndexState, Name, PartitionKey, RequestUnits, Result, Schema, Settings, Timestamp},
    query::{Access, Allowance, Plan, Query, Resources, Run, SequelBuilder, SequelKind},
    quota::{Holder, Permit},
    store::{
        candidates::Candidates,
        expiry,
        lanes::LONGEST_WAIT,
        prescan,
        scan::{Batch, Feeder, Judge, Progress, Retrieved},
        sequels::{Paging, Sequels},
        view::{Scope, View},
    },
};

/// How many batches one trip to a thread may take, if the page may well end in them.
const BATCHES_PER_TRIP: usize = 4;
/// A batch that has some items but fewer than this, and few bytes, counts as a part of one. Many shards give many such.
const WHOLE_BATCH_ITEMS: usize = 256;
const WHOLE_BATCH_BYTES: usize = 256 << 10;
/// The longest text and parameters of a query that is tried on the thread that received it.
const INLINE_REQUEST_BYTES: usize = 1 << 10;

#[derive(Clone)]
pub struct QueryRequest {
    pub text: String,
    /// Names, and values as JSON.
    pub parameters: Vec<(String, String)>,
    pub partition: Option<PartitionKey>,
    pub page_size: usize,
    pub resume: Option<Vec<u8>>,
    /// Without this, a damaged item fails the query at once.
    pub skip_damaged: bool,
    pub resources: Option<Resources>,
}

pub struct QueryPage {
    pub damage: Damage,
    pub rows: Vec<String>,
    pub resume: Option<Vec<u8>>,
    pub charge: RequestUnits,
    pub retrieved: Retrieved,
    /// If the budget has cut it short: how long until that can pay for another.
    pub refill_time: Duration,
}

/// Which shards and which kind of slot a query needs. The parsed query is not kept while it waits for that, since it
/// can be far larger than its text.
struct Route {
    /// With the partition that the plan has found, if that is only one.
    request: QueryRequest,
    is_short: bool,
    /// What it was planned by.
    schema: Arc<Schema>,
}

/// The page, if one trip to a thread has made it.
type Begun = ControlFlow<QueryPage, Box<(Progress, Scan)>>;

struct Scan {
    feeder: Feeder,
    judge: Judge,
    plan: Plan,
    deadline: Option<Instant>,
    /// It has been read, and not yet judged.
    ahead: Option<Option<Batch>>,
    /// Whether the query must see every candidate, so that reading ahead is never in vain.
    sees_all: bool,
    paging: Option<Paging>,
}

impl Store {
    /// The plan that the query would have now.
    pub async fn explain(&self, name: &Name, request: QueryRequest) -> Result<String> {
        let (settings, now) = (self.settings(name).await?, self.now());
        self.inner
            .pool
            .run(Holder::Container(name.clone()), move || {
                Ok(request.plan(&settings, now, Allowance::default())?.0.to_string())
            })
            .await
    }

    pub async fn query(&self, name: &Name, request: QueryRequest) -> Result<QueryPage> {
        let (pool, sequels, present) = (&self.inner.pool, self.inner.sequels.clone(), Arc::new(()));
        let (begun, mut slot) = self.begin_query(name, request, Arc::downgrade(&present)).await?;
        let (page, _slot) = match begun {
            Break(page) => (page, slot),
            // This future is large, and most queries do without it.
            Continue(unfinished) => {
                Box::pin(async move {
                    let (exhausted, scan) = self.scan_to_end(name, unfinished.0, unfinished.1, &mut slot).await?;
                    pool.run_alone(move || Ok((scan.finish(exhausted, &sequels)?, slot))).await
                })
                .await?
            }
        };
        self.wait_for_room(page.rows.iter().map(String::len).sum()).await.map(|()| page)
    }

    /// Takes a slot of the query's kind, and makes its first trip to a thread. Waking a thread takes as long as most
    /// short queries do. So if a slot for one is free, it is tried without, and then the trip that plans it also begins it.
    async fn begin_query(&self, name: &Name, request: QueryRequest, caller: Weak<()>) -> Result<(Begun, Permit)> {
        let (pool, lanes, store) = (&self.inner.pool, &self.inner.lanes, self.clone());
        let route = match lanes.short_reads.try_take(Holder::Container(name.clone())) {
            None => {
                self.read_view(name, Scope::One(0), |view| Ok(Route::new(request, &view, Allowance::default())?.0))
                    .await?
            }
            Some(slot) => {
                if let Some(page) = self.try_inline(name, &request, &caller) {
                    return Ok((Break(page), slot));
                }
                let (store, name, caller) = (store.clone(), name.clone(), caller.clone());
                let attempt = move || {
                    let first = store.inner.reader.view(&name, &Scope::One(0))?;
                    let (route, run) = Route::new(request, &first, Allowance::default())?;
                    // The first view is dropped before another is taken, since each can hold a connection.
                    let whole = Some(first).filter(|_| route.schema.shard_count == 1);
                    let view = || whole.map_or_else(|| store.inner.reader.view(&name, &route.scope()), Ok);
                    let view = route.is_short.then(view).transpose()?;
                    Ok(match view.filter(|view| !view.needs_barrier()) {
                        Some(view) => Break((store.begin_scan(view, &route, run, caller)?, slot)),
                        None => Continue(route),
                    })
                };
                match pool.run_alone(attempt).await? {
                    Break(begun) => return Ok(begun),
                    Continue(route) => route,
                }
            }
        };
        let slots = if route.is_short { &lanes.short_reads } else { &lanes.scans };
        let LongView { view, slot } = self.long_view(name, route.scope(), slots).await?;
        let begin = move || {
            let run = route.request.start(view.first().now, Allowance::default())?;
            Ok((store.begin_scan(view, &route, run, caller)?, slot))
        };
        pool.run_alone(begin).await
    }

    /// Makes a whole first page from the caches, if it is small and takes little work. Otherwise, and on any error,
    /// the attempt leaves no trace. It is paid for only at its end, so the container must have no budget to wait for.
    fn try_inline(&self, name: &Name, request: &QueryRequest, caller: &Weak<()>) -> Option<QueryPage> {
        let parameters = request.parameters.iter().map(|(name, json)| name.len() + json.len());
        if request.resume.is_some() || request.text.len() + parameters.sum::<usize>() > INLINE_REQUEST_BYTES {
            return None;
        }
        let reader = &self.inner.reader;
        let is_serverless = |view: &View| view.settings().throughput.is_serverless();
        let first = reader.cached_view(name, &Scope::One(0)).ok()?.filter(is_serverless)?;
        let (route, run) =
            Route::new(request.clone(), &first, Allowance::SMALL).ok().filter(|(route, _)| route.is_short)?;
        let view = reader
            .cached_view(name, &route.scope())
            .ok()?
            .filter(|view| is_serverless(view) && !view.needs_barrier())?;
        let mut scan = Scan::new(view, &route, run, &self.inner.sequels, caller.clone(), None).ok()?;
        scan.judge.pays_at_end = true;
        loop {
            match scan.advance(self.now(), self.clock()).ok()? {
                (Progress::Done { exhausted }, done) => return done.finish(exhausted, &self.inner.sequels).ok(),
                (_, unfinished) => scan = unfinished,
            }
        }
    }

    fn begin_scan(&self, view: View, route: &Route, run: Run, caller: Weak<()>) -> Result<Begun> {
        let sequels = &self.inner.sequels;
        match Scan::new(view, route, run, sequels, caller, self.ticket.deadline())?.advance(self.now(), self.clock())? {
            (Progress::Done { exhausted }, scan) => scan.finish(exhausted, sequels).map(Break),
            unfinished => Ok(Continue(Box::new(unfinished))),
        }
    }

    /// Also returns whether it has seen every candidate that could add to the page.
    async fn scan_to_end(
        &self,
        name: &Name,
        mut progress: Progress,
        mut scan: Scan,
        slot: &mut Permit,
    ) -> Result<(bool, Scan)> {
        let (pool, lanes, mut is_paced) = (&self.inner.pool, &self.inner.lanes, false);
        loop {
            (progress, scan) = match progress {
                Progress::More => self.advance(scan).await?,
                Progress::Throttled(throttled, rest) => {
                    let delay = throttled.retry_delay().unwrap_or_default();
                    // It gives its slot to the queries that will finish soon.
                    if !std::mem::replace(&mut is_paced, true) {
                        *slot = lanes.paced_queries.try_take(Holder::Container(name.clone())).ok_or(throttled)?;
                    }
                    self.clock().sleep(delay).await;
                    let now = self.now();
                    pool.run_alone(move || Ok((scan.judge.take(Some(*rest), now)?, scan))).await?
                }
                Progress::Done { exhausted } => return Ok((exhausted, scan)),
            };
        }
    }

    async fn advance(&self, mut scan: Scan) -> Result<(Progress, Scan)> {
        let (pool, now) = (&self.inner.pool, self.now());
        let Some(batch @ Some(_)) = scan.ahead.take_if(|ahead| ahead.is_some()) else {
            let clock = self.clock().clone();
            return pool.run_alone(move || scan.advance(now, &clock)).await;
        };
        let Scan { mut feeder, mut judge, .. } = scan;
        let (read, take) = (move || Ok((feeder.next()?, feeder)), move || Ok((judge.take(batch, now)?, judge)));
        let ((next, feeder), (progress, judge)) = try_join(pool.run_alone(read), pool.run_alone(take)).await?;
        Ok((progress, Scan { feeder, judge, ahead: Some(next), ..scan }))
    }

    /// A page's size is known only once it is made and paid for. It waits in its slot, which bounds
    /// how many do, and not for long, since that keeps other queries waiting.
    async fn wait_for_room(&self, bytes: usize) -> Result<()> {
        let Err(no_room) = self.ticket.reserve_reply(bytes) else { return Ok(()) };
        let Some(room) = self.ticket.wait_for_room() else { return Err(no_room) };
        tokio::time::timeout(LONGEST_WAIT, room).await.map_err(|_| no_room)
    }
}

impl Route {
    fn new(request: QueryRequest, view: &View, allowance: Allowance) -> Result<(Self, Run)> {
        let (plan, run) = request.plan(view.settings(), view.first().now, allowance)?;
        let is_short = plan.is_short(run.streams()) && !plan.is_hasty;
        let partition = plan.partitions.filter(|all| all.len() == 1).and_then(|mut only| only.pop());
        let (request, schema) = (QueryRequest { partition, ..request }, view.settings().schema.clone());
        Ok((Self { request, is_short, schema }, run))
    }

    fn scope(&self) -> Scope {
        Scope::of(self.request.partition.as_ref())
    }
}

impl QueryRequest {
    fn start(&self, now: Timestamp, allowance: Allowance) -> Result<Run> {
        let query =
            self.resources.iter().fold(Query::parse_within(&self.text, &self.parameters, allowance)?, Query::showing);
        Ok(query.start(self.page_size, self.resume.as_deref(), now.0)?)
    }

    /// The same for all the pages of one query.
    fn identity(&self, view: &View, run: &Run) -> u128 {
        let (mut hasher, prefix) = (Xxh3::new(), self.partition.as_ref().map(PartitionKey::prefix));
        (view.first().shard.epoch(), &self.text, &self.parameters, prefix, run.first_page()).hash(&mut hasher);
        (&self.resources, self.skip_damaged).hash(&mut hasher);
        hasher.digest128()
    }

    fn plan(&self, settings: &Settings, now: Timestamp, allowance: Allowance) -> Result<(Plan, Run)> {
        let ready = settings.indexes.iter().filter(|index| index.state == IndexState::Ready);
        let run = self.start(now, allowance)?;
        Ok((run.plan(&settings.schema, ready, self.partition.as_ref()), run))
    }
}

impl Scan {
    fn new(
        view: View,
        Route { request, schema, .. }: &Route,
        mut run: Run,
        sequels: &Sequels,
        caller: Weak<()>,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        if view.settings().schema != *schema {
            return Err(Error::container_recreated());
        }
        let settings = view.settings();
        // A distributed database may show the shards at slightly different moments, so each is asked.
        let has =
            |id, settings: &Arc<Settings>| settings.indexes.iter().any(|index| index.id == id && index.is_complete());
        let is_usable = |id| view.parts.iter().all(|part| has(id, &part.shard.settings));
        let usable = settings.indexes.iter().filter(|index| index.state == IndexState::Ready && is_usable(index.id));
        let plan = run.plan(&settings.schema, usable, request.partition.as_ref());

        if matches!(plan.access, Access::Counters) {
            run.push_count(expiry::count_live(&view)?)?;
        }

        let may_list = may_prescan(&plan, &run) || (run.streams() && (plan.has_range() || !plan.rivals.is_empty()));
        let mut paging = match if may_list { Some(SequelKind::Items) } else { run.sequel_kind() } {
            Some(kind) => Some(Paging::new(sequels, request.identity(&view, &run), kind, &view, &run)?),
            None => None,
        };
        let list = paging.as_ref().and_then(|paging| paging.key_list(&view, &run));
        let sequel = paging.as_mut().map_or(Ok(None), |paging| paging.begin(sequels, &view, &mut run))?;
        let candidates = Candidates::new(&view, &plan, &run, list, sequel)?;
        let sees_all = !run.streams() && !candidates.are_sorted();
        if matches!(plan.access, Access::Scan) {
            run.begin_prefilter();
        }
        let feeder = Feeder::new(view, candidates, run.reads_body());
        let damage = request.skip_damaged.then(Damage::default);
        let judge = Judge {
            run,
            charge: RequestUnits(0.0),
            retrieved: Retrieved::default(),
            damage,
            caller,
            pays_at_end: false,
            refill_time: Duration::ZERO,
        };
        Ok(Self { feeder, judge, plan, deadline, ahead: None, sees_all, paging })
    }

    /// Reads and judges on one thread. It leaves a batch read ahead if the scan has proved to be a long one.
    fn advance(mut self, now: Timestamp, clock: &Clock) -> Result<(Progress, Self)> {
        if !self.judge.run.needs_items() {
            return Ok((Progress::Done { exhausted: false }, self));
        }
        let mut taken = 0.0;
        while taken < BATCHES_PER_TRIP as f64 {
            self.prescan_if_worthwhile(clock)?;
            let batch = self.ahead.take().map_or_else(|| self.feeder.next(), Ok)?;
            taken += batch.as_ref().map_or(1.0, weight);
            match self.judge.take(batch, now)? {
                Progress::More => {}
                progress => return Ok((progress, self)),
            }
        }
        self.ahead = self.sees_all.then(|| self.feeder.next()).transpose()?;
        Ok((Progress::More, self))
    }

    /// The run then goes on after the last item that it has had.
    fn prescan_if_worthwhile(&mut self, clock: &Clock) -> Result<()> {
        let (Feeder { view, candidates, .. }, Judge { run, damage, .. }) = (&self.feeder, &self.judge);
        if may_prescan(&self.plan, run)
            && candidates.list.is_none()
            // The run has not had the damaged items, so they could be counted again.
            && damage.as_ref().is_none_or(|damage| damage.count == 0)
            && prescan::is_worthwhile(view, run, candidates.scanned())
        {
            let time_left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let list = prescan::list_matches(&mut self.feeder, &mut self.judge, &self.plan, clock, time_left)?;
            self.feeder.change_to(Candidates::new(&self.feeder.view, &self.plan, &self.judge.run, Some(list), None)?);
        }
        Ok(())
    }

    fn finish(self, exhausted: bool, sequels: &Sequels) -> Result<QueryPage> {
        let Judge { run, mut charge, retrieved, damage, mut pays_at_end, refill_time, .. } = self.judge;
        let Feeder { view, candidates, .. } = self.feeder;
        let (streams, surplus) = (run.streams(), Paging::surplus(&candidates, &self.plan, &run));
        let (page, gathered) = run.finish_with_sequel(exhausted)?;
        if charge.0 == 0.0 {
            (charge, pays_at_end) = (RequestUnits::LOOKUP, true);
        }
        if pays_at_end {
            view.first().spend(charge)?;
        }
        if let Some(paging) = self.paging {
            let gathered = gathered.filter(|gathered| gathered.has_more_than(surplus) && page.resume.is_some());
            let sequel = if streams { candidates.list } else { gathered.map(SequelBuilder::finish) };
            paging.finish(sequels, &view, &page, sequel);
        }
        Ok(QueryPage {
            damage: damage.unwrap_or_default(),
            rows: page.rows,
            resume: page.resume,
            charge,
            retrieved,
            refill_time,
        })
    }
}

fn may_prescan(plan: &Plan, run: &Run) -> bool {
    plan.scans_container() && run.streams() && run.reads_body()
}

/// An empty batch counts as a whole one, since finding that it was empty may have been much work.
fn weight(Batch { headers, .. }: &Batch) -> f64 {
    let bytes: usize = headers.iter().map(|header| header.bytes as usize).sum();
    let share = headers.len() as f64 / WHOLE_BATCH_ITEMS as f64 + bytes as f64 / WHOLE_BATCH_BYTES as f64;
    if headers.is_empty() { 1.0 } else { share.min(1.0) }
}
