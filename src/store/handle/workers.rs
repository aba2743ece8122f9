//! The handle's methods for the workers of a subscription.

use std::{
    collections::{BTreeMap, VecDeque},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;

use super::store::{Store, wrong_answer};
use crate::{
    model::{AckId, Expiration, Name, RequestUnits, Result, SubscriptionOptions, Timestamp},
    store::{
        chores::Chore,
        command::{Answer, LeaseUpdate, Leased, Request},
        signals::Signals,
        view::{Scope, ShardView, View},
    },
};

/// A pull that has found nothing runs its filter for at most this many slices before it answers.
const FILTER_SLICES: usize = 64;

#[derive(Clone)]
pub struct PullRequest {
    pub subscription: Name,
    pub max_count: usize,
    pub lease: Duration,
    pub wait: Duration,
    /// Pulls from this shard alone.
    pub shard: Option<u8>,
    /// Is refused if the subscription no longer has a webhook, so that it uses up no attempt.
    pub is_for_push: bool,
}

pub struct Pulled {
    pub deliveries: Vec<Delivery>,
    /// As they were when the leases were granted. `None` if there are none.
    pub options: Option<Arc<SubscriptionOptions>>,
    pub dropped_count: u64,
    pub charge: RequestUnits,
}

pub struct Delivery {
    pub expiration: Expiration,
    pub ack_id: AckId,
}

/// What a pull knows of its subscription's shards.
struct Round {
    leased: Vec<Leased>,
    known: BTreeMap<u8, Known>,
    has_filter: bool,
    signals: Signals,
}

/// What it knows of one.
#[derive(Clone, Copy)]
struct Known {
    /// When it may have something.
    ready_time: Timestamp,
    /// How many it can have then, at most.
    most_count: usize,
    dropped_count: u64,
}

const UNKNOWN: Known = Known { ready_time: Timestamp(0), most_count: usize::MAX, dropped_count: 0 };

impl Store {
    pub async fn pull(&self, name: &Name, request: PullRequest) -> Result<Pulled> {
        let Round { leased, known, .. } = self.wait_for_leases(name, &request).await?;
        let scope = match &leased[..] {
            [] => Scope::One(request.shard.unwrap_or(0)),
            [only] => Scope::One(only.shard),
            _ => Scope::All,
        };
        self.read_view(name, scope, move |view| {
            let (options, dropped_count) = (
                leased.first().map(|first| first.options.clone()),
                known.values().map(|known| known.dropped_count).sum(),
            );
            let mut pulled = Pulled {
                deliveries: Vec::new(),
                options,
                dropped_count,
                charge: leased.iter().map(|each| each.charge).sum(),
            };
            // An empty pull was admitted before its wait, so it is not throttled after it.
            if leased.is_empty() && view.first().spend(RequestUnits::LOOKUP).is_ok() {
                pulled.charge = RequestUnits::LOOKUP;
            }
            for each in leased {
                // If the container has been recreated, no shard has that epoch.
                if let Some(part) = view.parts.iter().find(|part| part.shard.settings.epochs.present() == each.epoch) {
                    pulled.deliveries.extend(deliveries(&view, part, each)?);
                }
            }
            Ok(pulled)
        })
        .await
    }

    async fn wait_for_leases(&self, name: &Name, request: &PullRequest) -> Result<Round> {
        let mut patience = pin!(self.clock().sleep(request.wait));
        let (mut first_in_queue, mut awaits_filter) = (None, false);
        loop {
            let local = self.local(&name.shard(request.shard.unwrap_or(0))).await?;
            let mut round = if (request.shard.is_some() || local.schema.shard_count == 1) && !awaits_filter {
                let known = [(request.shard.unwrap_or(0), UNKNOWN)].into();
                Round { leased: Vec::new(), known, has_filter: false, signals: Signals::of(&local) }
            } else {
                let (subscription, scope) =
                    (request.subscription.clone(), request.shard.map_or(Scope::Shared(None), Scope::One));
                self.read_view(name, scope, move |view| survey(&view, &subscription, awaits_filter)).await?
            };
            self.lease(name, request, &mut round).await?;
            if !round.leased.is_empty() || request.wait.is_zero() {
                return Ok(round);
            }
            // Every expiry wakes it. From now on it leaves the filter to the background, and takes a turn only for a match.
            awaits_filter = round.has_filter;
            // Room may have been granted for an event that another worker then took.
            self.ticket.release_reply();
            let ready_time = round.known.values().map(|known| known.ready_time).fold(Timestamp::MAX, Timestamp::min);
            let ready = self.clock().sleep(self.inner.reader.time.until(ready_time).min(request.wait * 2));
            let woken = async {
                if first_in_queue.is_none() {
                    first_in_queue = Some(local.listeners.lock(&request.subscription).await);
                }
                tokio::select! {
                    biased;
                    () = round.signals.wait() => {}
                    () = ready => {}
                }
            };
            tokio::select! {
                biased;
                // First, or a worker that keeps losing a stream of events to others would never end its wait.
                () = &mut patience => return Ok(round),
                () = woken => {}
            }
        }
    }

    /// Asks the shards that are ready, until the reply is full. Those whose expirations all fit are asked together, so
    /// that they can share a commit.
    async fn lease(&self, name: &Name, request: &PullRequest, round: &mut Round) -> Result<()> {
        let now = self.now();
        let ready = round.known.iter().filter(|(_, known)| known.ready_time <= now);
        let mut ready: VecDeque<_> = ready.map(|(number, known)| (*number, known.most_count)).collect();
        ready.rotate_left(self.inner.rotation.fetch_add(1, Relaxed) % ready.len().max(1));

        let (mut room, reply_bytes, mut refusal) = (request.max_count, Arc::new(AtomicUsize::new(0)), None);
        while room > 0 && !ready.is_empty() {
            let (mut asked, mut unasked_room) = (Vec::new(), room);
            while unasked_room > 0
                && let Some((number, most_count)) = ready.pop_front()
            {
                let (shard, count) = (name.shard(number), most_count.clamp(1, unasked_room));
                asked.push(self.lease_from(
                    Chore { shard, subscription: request.subscription.clone() },
                    request,
                    count,
                    &reply_bytes,
                ));
                unasked_room -= count;
            }
            for outcome in join_all(asked).await {
                // Another shard may have the budget that this one lacks.
                let Ok(leased) = outcome.map_err(|error| _ = refusal.get_or_insert(error)) else { continue };
                let Leased { shard, ready_time, dropped_count, .. } = leased;
                round.known.insert(shard, Known { ready_time, dropped_count, ..UNKNOWN });
                (room, round.has_filter) = (room - leased.leases.len(), leased.options.filter.is_some());
                round.leased.extend((!leased.leases.is_empty()).then_some(leased));
                // If the shard has more, the reply is likely to have no room for it.
                if ready_time == Timestamp(0) && reply_bytes.load(Relaxed) > 0 {
                    ready.clear();
                }
            }
        }
        refusal.filter(|_| round.leased.is_empty()).map_or(Ok(()), Err)
    }

    async fn lease_from(
        &self,
        chore: Chore,
        request: &PullRequest,
        max_count: usize,
        reply_bytes: &Arc<AtomicUsize>,
    ) -> Result<Leased> {
        let PullRequest { lease, is_for_push, .. } = *request;
        let mut slices = 0..FILTER_SLICES;
        loop {
            let subscription = chore.subscription.clone();
            let request =
                Request::Pull { subscription, max_count, lease, reply_bytes: reply_bytes.clone(), is_for_push };
            let Answer::Leased(leased) = self.ask(chore.shard.clone(), request).await? else {
                return Err(wrong_answer());
            };
            // What a filter admitted in the pull's own turn can be leased only in the next.
            let may_have_more =
                leased.is_filter_behind || (leased.options.filter.is_some() && leased.ready_time <= self.now());
            // Once any shard has given something, the reply waits for no further slice.
            if reply_bytes.load(Relaxed) > 0 || !may_have_more || slices.next().is_none() {
                return Ok(leased);
            }
            self.filter_slice(&chore).await?;
        }
    }

    /// Returns the ids that had no effect.
    pub async fn update_leases(
        &self,
        name: &Name,
        subscription: Name,
        ids: Vec<AckId>,
        update: LeaseUpdate,
    ) -> Result<(Vec<AckId>, RequestUnits)> {
        let mut by_shard: BTreeMap<u8, Vec<AckId>> = BTreeMap::new();
        ids.iter().for_each(|id| by_shard.entry(id.shard).or_default().push(*id));
        let last = by_shard.keys().next_back().copied().unwrap_or(0);
        // One foreign id must refuse them all, and no one shard's turn sees them all.
        if by_shard.len() > 1 || (last > 0 && last >= self.known_schema(name).await?.shard_count) {
            let subscription = subscription.clone();
            let check = move |view: View| {
                ids.iter().try_for_each(|id| {
                    let shard = &view.parts.get(usize::from(id.shard)).unwrap_or(view.first()).shard;
                    shard.check_ack_id(&shard.subscriptions[shard.find_subscription(&subscription)?], id)
                })
            };
            self.read_view(name, Scope::All, check).await?;
        }
        let ask = |(number, ids)| {
            self.ask(
                name.shard(number),
                Request::UpdateLeases { subscription: subscription.clone(), ids, update: update.clone() },
            )
        };
        let (mut stale, mut charge) = (Vec::new(), RequestUnits(0.0));
        for answer in join_all(by_shard.into_iter().map(ask)).await {
            let Answer::LeasesUpdated(updated) = answer? else { return Err(wrong_answer()) };
            stale.extend(updated.stale);
            charge += updated.charge;
        }
        Ok((stale, charge))
    }

    /// Waits until some push subscriptions have expirations to send, and says which. Only one task may call it.
    pub async fn next_pushes(&self) -> impl Iterator<Item = Chore> + use<> {
        self.inner.actor.chores.pushes.take().await.into_iter()
    }
}

/// Finds the shards that are worth asking, so that a pull of a quiet container takes no turns. Unless it `awaits_filter`,
/// that includes those in which it could hasten a purge or a filter.
fn survey(view: &View, name: &Name, awaits_filter: bool) -> Result<Round> {
    let (mut known, mut has_filter) = (BTreeMap::new(), false);
    for ShardView { shard, now, .. } in &view.parts {
        let (subscription, log) = (&shard.subscriptions[shard.find_subscription(name)?], &shard.state.log);
        let is_coming =
            subscription.is_filter_behind(log) || shard.first_deadline().is_some_and(|deadline| deadline <= *now);
        let returning_count = if subscription.lease_head.time <= *now { subscription.lease_count } else { 0 };
        let (ready_time, most_count) = match is_coming && !awaits_filter {
            true => (*now, usize::MAX),
            false => (subscription.ready_time(log), (subscription.fresh_count(log) + returning_count) as usize),
        };
        known.insert(shard.name().number, Known { ready_time, most_count, dropped_count: subscription.dropped_count });
        has_filter = subscription.options.filter.is_some();
    }
    Ok(Round { leased: Vec::new(), known, has_filter, signals: Signals::after(&view.parts) })
}

/// Reads the bodies of what was leased.
fn deliveries(view: &View, ShardView { shard, .. }: &ShardView, leased: Leased) -> Result<Vec<Delivery>> {
    let (leases, events): (Vec<_>, Vec<_>) = leased.leases.into_iter().unzip();
    let (bodies, mut found) = (view.snapshot.event_bodies(shard, &events)?, Vec::with_capacity(leases.len()));
    // A body is missing if it is damaged, or if a slower worker has finished its event meanwhile.
    let missing = events.iter().zip(&bodies).filter(|(_, body)| body.is_none()).map(|(event, _)| event.sequence);
    let missing = Vec::from_iter(missing);
    let damaged = if missing.is_empty() { Vec::new() } else { view.snapshot.events_at(shard, &missing)? };
    for ((lease, event), body) in leases.into_iter().zip(events).zip(bodies) {
        if body.is_some() || damaged.iter().any(|each| each.sequence == event.sequence) {
            let (epoch, subscription) = (leased.epoch, leased.subscription);
            let ack_id =
                AckId { epoch, subscription, sequence: lease.sequence, attempt: lease.attempt, shard: leased.shard };
            found.push(Delivery { expiration: shard.settings.expiration(event, body), ack_id });
        }
    }
    Ok(found)
}
