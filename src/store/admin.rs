//! The handle's methods for containers and subscriptions.

use std::{sync::Arc, time::Duration};

use super::{
    Store,
    command::{Admin, Command},
};
use crate::model::{Container, Error, Kind, Name, Reason, Result, Settings, SettingsUpdate, Ttl};

pub struct TtlChange {
    /// `None` turns TTL off.
    pub default: Option<Ttl>,
    pub force: bool,
    pub etag: Option<String>,
}

/// The refusal of a TTL change. The actor only finds that there are such items, and the handle counts.
pub(super) fn would_expire(count: Option<u64>) -> Error {
    let items = match count {
        Some(1) => "1 live item".to_owned(),
        Some(count) => format!("{count} live items"),
        None => "live items".to_owned(),
    };
    let error =
        Error::new(Reason::WouldExpireItems, format!("this would expire {items} at once; set force to go ahead"));
    count.into_iter().fold(error, |error, count| error.with("expiring_item_count", count))
}

impl Store {
    pub async fn container(&self, name: &Name) -> Result<Arc<Container>> {
        let name = name.clone();
        self.read(move |shared| Ok(shared.view(&name)?.container)).await
    }

    pub async fn containers(&self, after: Option<Name>, limit: usize) -> Result<Vec<Arc<Container>>> {
        self.read(move |shared| shared.storage.snapshot()?.containers(after.as_ref(), limit)).await
    }

    pub async fn create_container(&self, name: &Name, settings: Settings) -> Result<Arc<Container>> {
        self.administer(name, Admin::Create(settings), None).await
    }

    pub async fn update_container(
        &self,
        name: &Name,
        update: SettingsUpdate,
        etag: Option<String>,
    ) -> Result<Arc<Container>> {
        self.administer(name, Admin::Update(update), etag).await
    }

    pub async fn delete_container(&self, name: &Name, force: bool, etag: Option<String>) -> Result<()> {
        self.administer(name, Admin::Delete { force }, etag).await.map(drop)
    }

    pub async fn set_default_ttl(&self, name: &Name, change: TtlChange) -> Result<Arc<Container>> {
        let TtlChange { default, force, etag } = change;
        match self.administer(name, Admin::SetDefaultTtl { default, force }, etag).await {
            Err(refusal) if refusal.is(Reason::WouldExpireItems) => {
                match self.preview_default_ttl(name, default, None).await {
                    // The guard saw one, though it may have gone before the count.
                    Ok((_, count)) => Err(would_expire(Some(count.max(1)))),
                    // With no room to count them, the refusal stands without a number.
                    Err(error) if error.kind() == Kind::Exhausted => Err(refusal),
                    Err(error) => Err(error),
                }
            }
            outcome => outcome,
        }
    }

    /// The container as it would be with this default, and how many live items that would expire.
    pub async fn preview_default_ttl(
        &self,
        name: &Name,
        default: Option<Ttl>,
        etag: Option<String>,
    ) -> Result<(Container, u64)> {
        self.read_long(name, move |view| {
            view.container.check_etag(etag.as_deref())?;
            let count = |(index, from, until)| view.snapshot.count(&view.container, index, from, until);
            let count = view.container.doomed_by(default, view.now).into_iter().map(count).sum::<Result<u64>>()?;
            Ok((
                Container {
                    policy: view.container.policy.changed(default, view.now),
                    ..Container::clone(&view.container)
                },
                count,
            ))
        })
        .await
    }

    pub async fn subscribe(
        &self,
        container: &Name,
        name: Name,
        from_oldest: bool,
        max_backlog_age: Option<Duration>,
    ) -> Result<()> {
        self.administer(container, Admin::Subscribe { name, from_oldest, max_backlog_age }, None).await.map(drop)
    }

    pub async fn unsubscribe(&self, container: &Name, name: Name, force: bool) -> Result<()> {
        self.administer(container, Admin::Unsubscribe { name, force }, None).await.map(drop)
    }

    async fn administer(&self, name: &Name, change: Admin, etag: Option<String>) -> Result<Arc<Container>> {
        self.ask(name, |reply| Command::Admin { change, etag, reply }).await
    }
}
