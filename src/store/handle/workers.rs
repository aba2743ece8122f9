//! The handle's methods for the workers of a subscription.

use std::{pin::pin, time::Duration};

use super::store::{Store, wrong_answer};
use crate::{
    model::{AckId, Event, Expiration, Name, RequestUnits, Result, Sequence},
    store::{
        command::{Answer, Leased, Request},
        view::View,
    },
};

#[derive(Clone)]
pub struct PullRequest {
    pub subscription: Name,
    pub max_count: usize,
    pub lease: Duration,
    pub wait: Duration,
}

pub struct Pulled {
    pub deliveries: Vec<Delivery>,
    pub dropped_count: u64,
    pub charge: RequestUnits,
}

pub struct Delivery {
    pub expiration: Expiration,
    pub ack_id: AckId,
}

impl Store {
    pub async fn pull(&self, name: &Name, request: PullRequest) -> Result<Pulled> {
        let leased = self.wait_for_leases(name, &request).await?;
        self.read_view(name, move |view| {
            let mut charge = leased.charge;
            // An empty pull was admitted by the actor, so it is not throttled after its wait.
            if leased.leases.is_empty() && view.spend(RequestUnits::LOOKUP).is_ok() {
                charge = RequestUnits::LOOKUP;
            }
            Ok(Pulled { deliveries: deliveries(&view, &leased)?, dropped_count: leased.dropped_count, charge })
        })
        .await
    }

    async fn wait_for_leases(&self, name: &Name, request: &PullRequest) -> Result<Leased> {
        let mut patience = pin!(self.clock().sleep(request.wait));
        let mut first_in_queue = None;
        loop {
            let local = self.local(name).await?;
            let mut signal = local.subscribe();
            let PullRequest { subscription, max_count, lease, wait } = request.clone();
            let Answer::Leased(leased) = self.ask(name, Request::Pull { subscription, max_count, lease }).await? else {
                return Err(wrong_answer());
            };
            if !leased.leases.is_empty() || wait.is_zero() {
                return Ok(leased);
            }
            // Room may have been granted for an event that another worker then took.
            self.ticket.release_reply();
            let ready = self.clock().sleep(self.inner.reader.time.until(leased.ready_time).min(wait + wait));
            let woken = async {
                if first_in_queue.is_none() {
                    first_in_queue = Some(local.pull_queue(&request.subscription).lock_owned().await);
                }
                tokio::select! {
                    biased;
                    _ = signal.changed() => {}
                    () = ready => {}
                }
            };
            tokio::select! {
                biased;
                // First, or a worker that keeps losing a stream of events to others would never end its wait.
                () = &mut patience => return Ok(leased),
                () = woken => {}
            }
        }
    }

    /// Renews leases, or with no `lease` acknowledges their expirations. Returns the ids that had no effect.
    pub async fn update_leases(
        &self,
        name: &Name,
        subscription: Name,
        ids: Vec<AckId>,
        lease: Option<Duration>,
    ) -> Result<(Vec<AckId>, RequestUnits)> {
        match self.ask(name, Request::UpdateLeases { subscription, ids, lease }).await? {
            Answer::LeasesUpdated(updated) => Ok((updated.stale, updated.charge)),
            _ => Err(wrong_answer()),
        }
    }
}

/// Reads what was leased. An event that a slower worker has finished meanwhile may be gone.
fn deliveries(view: &View, leased: &Leased) -> Result<Vec<Delivery>> {
    let View { snapshot, shard, .. } = view;
    if leased.leases.is_empty() || shard.settings.epochs.present() != leased.epoch {
        return Ok(Vec::new());
    }
    let sequences: Vec<Sequence> = leased.leases.iter().map(|lease| lease.sequence).collect();
    let events = snapshot.events_at(shard, &sequences)?;
    let bodies = snapshot.event_bodies(shard, &events)?;
    let mut leases = leased.leases.iter();
    let deliver = |(event, body): (Event, _)| {
        let lease = leases.find(|lease| lease.sequence == event.sequence)?;
        let ack_id = AckId {
            epoch: leased.epoch,
            subscription: leased.subscription,
            sequence: lease.sequence,
            attempt: lease.attempt,
        };
        Some(Delivery { expiration: shard.settings.expiration(event, body), ack_id })
    };
    Ok(events.into_iter().zip(bodies).filter_map(deliver).collect())
}
