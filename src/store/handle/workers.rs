//! The handle's methods for the workers of a subscription.

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;

use super::store::{Store, wrong_answer};
use crate::{
    model::{AckId, Event, Expiration, Name, RequestUnits, Result, Sequence, SubscriptionOptions, Timestamp},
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
    /// By shard, when it may have something, and how many it has dropped.
    known: BTreeMap<u8, (Timestamp, u64)>,
    signals: Signals,
}

impl Store {
    pub async fn pull(&self, name: &Name, request: PullRequest) -> Result<Pulled> {
        let Round { leased, known, .. } = self.wait_for_leases(name, &request).await?;
        let scope = match &leased[..] {
            [] => Scope::One(request.shard.unwrap_or(0)),
            [only] => Scope::One(only.shard),
            _ => Scope::All,
        };
        self.read_view(name, scope, move |view| {
            let (options, dropped_count) =
                (leased.first().map(|first| first.options.clone()), known.values().map(|known| known.1).sum());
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
            for each in &leased {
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
        let mut first_in_queue = None;
        loop {
            let local = self.local(&name.shard(request.shard.unwrap_or(0))).await?;
            let mut round = if request.shard.is_some() || local.schema.shard_count == 1 {
                let known = [(request.shard.unwrap_or(0), (Timestamp(0), 0))].into();
                Round { leased: Vec::new(), known, signals: Signals::of(&local) }
            } else {
                let subscription = request.subscription.clone();
                self.read_view(name, Scope::Shared(None), move |view| survey(&view, &subscription)).await?
            };
            self.lease(name, request, &mut round).await?;
            if !round.leased.is_empty() || request.wait.is_zero() {
                return Ok(round);
            }
            // Room may have been granted for an event that another worker then took.
            self.ticket.release_reply();
            let ready_time = round.known.values().map(|known| known.0).fold(Timestamp::MAX, Timestamp::min);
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

    /// Asks the shards that are ready, one after another, until the reply is full.
    async fn lease(&self, name: &Name, request: &PullRequest, round: &mut Round) -> Result<()> {
        let now = self.now();
        let mut ready: Vec<u8> =
            round.known.iter().filter(|(_, known)| known.0 <= now).map(|(number, _)| *number).collect();
        let first = self.inner.rotation.fetch_add(1, Relaxed) % ready.len().max(1);
        ready.rotate_left(first);

        let (mut max_count, mut reply_bytes, mut refusal) = (request.max_count, 0, None);
        for number in ready {
            let chore = Chore { shard: name.shard(number), subscription: request.subscription.clone() };
            match self.lease_from(chore, request, max_count, reply_bytes).await {
                // Another shard may have the budget that this one lacks.
                Err(error) => refusal = refusal.or(Some(error)),
                Ok(leased) => {
                    round.known.insert(number, (leased.ready_time, leased.dropped_count));
                    (max_count, reply_bytes) = (max_count - leased.leases.len(), leased.reply_bytes);
                    // If the shard has more, the reply has no room for it.
                    let is_full = max_count == 0 || (leased.ready_time == Timestamp(0) && reply_bytes > 0);
                    round.leased.extend((!leased.leases.is_empty()).then_some(leased));
                    if is_full {
                        break;
                    }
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
        reply_bytes: usize,
    ) -> Result<Leased> {
        let PullRequest { lease, is_for_push, .. } = *request;
        let mut slices = 0..if reply_bytes == 0 { FILTER_SLICES } else { 0 };
        loop {
            let request =
                Request::Pull { subscription: chore.subscription.clone(), max_count, lease, reply_bytes, is_for_push };
            let Answer::Leased(leased) = self.ask(chore.shard.clone(), request).await? else {
                return Err(wrong_answer());
            };
            // What a filter admitted in the pull's own turn can be leased only in the next.
            let may_have_more =
                leased.is_filter_behind || (leased.options.filter.is_some() && leased.ready_time <= self.now());
            if !leased.leases.is_empty() || !may_have_more || slices.next().is_none() {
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

/// Finds the shards that are worth asking, so that a pull of a quiet container takes no turns.
fn survey(view: &View, name: &Name) -> Result<Round> {
    let know = |ShardView { shard, now, .. }: &ShardView| {
        let (subscription, log) = (&shard.subscriptions[shard.find_subscription(name)?], &shard.state.log);
        let is_coming =
            subscription.is_filter_behind(log) || shard.first_deadline().is_some_and(|deadline| deadline <= *now);
        let ready_time = if is_coming { *now } else { subscription.ready_time(log) };
        Ok((shard.name().number, (ready_time, subscription.dropped_count)))
    };
    Ok(Round {
        leased: Vec::new(),
        known: view.parts.iter().map(know).collect::<Result<_>>()?,
        signals: Signals::after(&view.parts),
    })
}

/// Reads what was leased. An event that a slower worker has finished meanwhile may be gone.
fn deliveries(view: &View, ShardView { shard, .. }: &ShardView, leased: &Leased) -> Result<Vec<Delivery>> {
    let sequences: Vec<Sequence> = leased.leases.iter().map(|lease| lease.sequence).collect();
    let events = view.snapshot.events_at(shard, &sequences)?;
    let bodies = view.snapshot.event_bodies(shard, &events)?;
    let mut leases = leased.leases.iter();
    let deliver = |(event, body): (Event, _)| {
        let lease = leases.find(|lease| lease.sequence == event.sequence)?;
        let (epoch, subscription) = (leased.epoch, leased.subscription);
        let ack_id =
            AckId { epoch, subscription, sequence: lease.sequence, attempt: lease.attempt, shard: leased.shard };
        Some(Delivery { expiration: shard.settings.expiration(event, body), ack_id })
    };
    Ok(events.into_iter().zip(bodies).filter_map(deliver).collect())
}
