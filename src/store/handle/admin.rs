//! The handle's methods for containers and subscriptions.

use std::sync::Arc;

use super::store::{Store, wrong_answer};
use crate::{
    model::{Error, Kind, Name, Reason, Result, Settings, Shard, Ttl},
    quota::Holder,
    store::{
        command::{Admin, Answer, Command, Rendezvous, Request, Witness},
        expiry,
        turn::indexes,
        view::Scope,
    },
};

/// How often a guard is tried again after the filters have caught up, while expirations keep coming.
const FILTER_RACES: usize = 10;

impl Store {
    pub async fn settings(&self, name: &Name) -> Result<Arc<Settings>> {
        Ok(self.first_shard(name).await?.settings.clone())
    }

    pub async fn first_shard(&self, name: &Name) -> Result<Arc<Shard>> {
        match self.view_at_once(name, &Scope::One(0))? {
            Some(view) => Ok(view.first().shard.clone()),
            None => self.read_view(name, Scope::One(0), |view| Ok(view.first().shard.clone())).await,
        }
    }

    pub async fn containers(&self, after: Option<Name>, limit: usize) -> Result<Vec<Arc<Settings>>> {
        let shards =
            self.read(Holder::Anyone, move |reader| reader.storage.snapshot()?.first_shards(after.as_ref(), limit));
        Ok(shards.await?.iter().map(|shard| shard.settings.clone()).collect())
    }

    /// Makes a change, if the settings have the `etag`, and returns the settings after it.
    pub async fn administer(
        &self,
        name: &Name,
        change: Admin,
        etag: Option<String>,
        witness: Option<Witness>,
    ) -> Result<Arc<Settings>> {
        let subscription = match &change {
            Admin::UpdateSubscription { name, .. } | Admin::Seek { name, .. } | Admin::Unsubscribe { name, .. } => {
                Some(name.clone())
            }
            _ => None,
        };
        // What was recorded before a filter is changed is judged by the old one.
        if matches!(&change, Admin::UpdateSubscription { update, .. } if update.filter.is_some()) {
            self.finish_filtering(name, subscription.clone()).await?;
        }
        let change = Arc::new(change);
        let mut outcome = self.change_all_shards(name, &change, &etag, &witness).await;
        for _ in 0..FILTER_RACES {
            if outcome.as_ref().is_err_and(|error| error.is(Reason::FiltersBehind)) {
                self.finish_filtering(name, subscription.clone()).await?;
                outcome = self.change_all_shards(name, &change, &etag, &witness).await;
            }
        }
        match (outcome, &*change) {
            (Err(refusal), Admin::SetDefaultTtl { default, .. }) if refusal.is(Reason::WouldExpireItems) => {
                match self.preview_default_ttl(name, *default, None).await {
                    // The guard saw one, though it may have gone before the count.
                    Ok((_, count)) => Err(Error::would_expire(Some(count.max(1)))),
                    // With no room to count them, the refusal stands without a number.
                    Err(error) if error.kind() == Kind::Exhausted => Err(refusal),
                    Err(error) => Err(error),
                }
            }
            (outcome, _) => outcome,
        }
    }

    /// Runs for ever, and makes each index ready once all its shards have built it. After a failure the work
    /// comes up again.
    pub async fn run_builds(self) {
        loop {
            for name in self.inner.actor.chores.builds.take().await {
                let has_ended = self
                    .read_view(&name, Scope::All, |view| Ok(!indexes::verdicts(view.shards().into_iter()).is_empty()));
                if has_ended.await.unwrap_or(false) {
                    let _ = self.administer(&name, Admin::EndBuilds, None, None).await;
                }
            }
        }
    }

    async fn change_all_shards(
        &self,
        name: &Name,
        change: &Arc<Admin>,
        etag: &Option<String>,
        witness: &Option<Witness>,
    ) -> Result<Arc<Settings>> {
        let shard_count = match &**change {
            Admin::Create(container) => container.schema.shard_count,
            _ => self.settings(name).await?.schema.shard_count,
        };
        let rendezvous = Arc::new(Rendezvous { shard_count, arrived: 0.into() });
        let request = Request::Admin {
            change: change.clone(),
            etag: etag.clone(),
            witness: witness.clone(),
            rendezvous: rendezvous.clone(),
        };
        let (command, pending) = Command::new(request, self.ticket.clone());
        let others = (1..shard_count).map(|_| Command::new(Request::Join(rendezvous.clone()), self.ticket.clone()).0);
        let commands = (0..shard_count).zip([command].into_iter().chain(others));
        self.inner.actor.mailbox.send(commands.map(|(number, command)| (name.shard(number), [command])))?;
        let Answer::Administered(settings) = pending.answer().await? else { return Err(wrong_answer()) };
        Ok(settings)
    }

    /// The settings as they would be with this default, and how many live items that would expire.
    pub async fn preview_default_ttl(
        &self,
        name: &Name,
        default: Option<Ttl>,
        etag: Option<String>,
    ) -> Result<(Arc<Settings>, u64)> {
        self.read_long(name, move |view| {
            view.settings().check_etag(etag.as_deref())?;
            let counts =
                view.parts.iter().map(|part| expiry::count_doomed(&*view.snapshot, &part.shard, default, part.now));
            Ok((Arc::new(view.first().shard.proposed(default, view.first().now)), counts.sum::<Result<u64>>()?))
        })
        .await
    }
}
