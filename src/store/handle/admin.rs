//! The handle's methods for containers and subscriptions.

use std::sync::Arc;

use super::store::{Store, wrong_answer};
use crate::{
    model::{Error, Kind, Name, Reason, Result, Settings, Ttl},
    quota::Holder,
    store::command::{Admin, Answer, Request, Witness},
};

impl Store {
    pub async fn settings(&self, name: &Name) -> Result<Arc<Settings>> {
        self.read_view(name, |view| Ok(view.shard.settings.clone())).await
    }

    pub async fn containers(&self, after: Option<Name>, limit: usize) -> Result<Vec<Arc<Settings>>> {
        let shards = self.read(Holder::Anyone, move |reader| reader.storage.snapshot()?.shards(after.as_ref(), limit));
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
        let default = if let Admin::SetDefaultTtl { default, .. } = change { default } else { None };
        match self.ask(name, Request::Admin { change, etag, witness }).await {
            Ok(Answer::Administered(shard)) => Ok(shard.settings.clone()),
            Ok(_) => Err(wrong_answer()),
            Err(refusal) if refusal.is(Reason::WouldExpireItems) => {
                match self.preview_default_ttl(name, default, None).await {
                    // The guard saw one, though it may have gone before the count.
                    Ok((_, count)) => Err(Error::would_expire(Some(count.max(1)))),
                    // With no room to count them, the refusal stands without a number.
                    Err(error) if error.kind() == Kind::Exhausted => Err(refusal),
                    Err(error) => Err(error),
                }
            }
            Err(error) => Err(error),
        }
    }

    /// The settings as they would be with this default, and how many live items that would expire.
    pub async fn preview_default_ttl(
        &self,
        name: &Name,
        default: Option<Ttl>,
        etag: Option<String>,
    ) -> Result<(Arc<Settings>, u64)> {
        self.read_long(name, move |view| {
            let settings = &*view.shard.settings;
            settings.check_etag(etag.as_deref())?;
            let count = |(index, from, until)| view.snapshot.count(&view.shard, index, from, until);
            let count = view.shard.would_expire(default, view.now).into_iter().map(count).sum::<Result<u64>>()?;
            Ok((Arc::new(Settings { policy: settings.policy.changed(default, view.now), ..settings.clone() }), count))
        })
        .await
    }
}
