//! Databases, and the lists of what a store holds.
//!
//! A database exists while it has a container or a record. So creating `shop/carts` needs no call before it, and
//! no race can leave a container without a database.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{TryStreamExt, stream};

use super::{
    admin::{Administrator, ContainerOptions},
    call::Call,
    monitor::Monitor,
    paging::{Listing, PageRequest},
};
use crate::{
    access::Role,
    model::{DEFAULT_DATABASE, Error, Name, Reason, Result, Revision, Schema, Settings, quote},
};

/// How many containers one read of a long listing takes.
const SLICE: usize = 1000;
/// So many of a database's containers can share a commit when it is deleted.
const DELETIONS_AT_ONCE: usize = 32;

pub struct Database {
    pub name: Name,
    /// `None` if it was never created by name.
    pub record: Option<Arc<Settings>>,
}

/// A call that may manage one database.
pub struct DatabaseAdministrator {
    name: Name,
    record: Administrator,
}

/// A call that may learn what its containers and their databases are. Any role will do, since a Cosmos DB client reads
/// their definitions before it does anything else.
pub struct Catalog(Call);

impl Call {
    pub fn catalog(self) -> Result<Catalog> {
        if ![Role::Write, Role::Subscribe, Role::Monitor].into_iter().any(|role| self.caller.has(role)) {
            self.caller.require(Role::Read)?;
        }
        Ok(Catalog(self))
    }

    /// A page of the containers that the caller may use, and the token of the next.
    pub async fn list_containers(&self, page: PageRequest) -> Result<(Vec<Arc<Settings>>, String)> {
        self.caller.require(Role::Monitor)?;
        let (size, listing) = (page.size()?, Listing::new([&b"containers"[..]]));
        let after = listing.position(&page.token)?.map(|name| Name::container(&String::from_utf8_lossy(&name)));
        // A token holds a name, so it must be one that the caller may see: the page is cut after the filter.
        let is_shown = |name: &Name| !name.is_database_record() && self.caller.may_use(name);
        let mut containers = self.gather(after.transpose()?, "", size + 1, is_shown).await?;
        let token = listing.token((containers.len() > size).then(|| containers[size - 1].name.container.as_bytes()));
        containers.truncate(size);
        Ok((containers, token))
    }

    /// A page of the databases that the caller may see, and the token of the next.
    pub async fn list_databases(&self, page: PageRequest) -> Result<(Vec<Database>, String)> {
        self.caller.require(Role::Monitor)?;
        let (size, listing) = (page.size()?, Listing::new([&b"databases"[..]]));
        let (after, mut databases) = (listing.position(&page.token)?.unwrap_or_default(), self.databases().await?);
        databases.retain(|database| database.name.as_bytes() > &after[..]);
        let token = listing.token((databases.len() > size).then(|| databases[size - 1].name.as_bytes()));
        databases.truncate(size);
        Ok((databases, token))
    }

    pub fn database_admin(self, database: &str) -> Result<DatabaseAdministrator> {
        self.caller.require(Role::Admin).and_then(|()| self.caller.require_unscoped())?;
        let name = Name::database(database)?;
        Ok(DatabaseAdministrator { record: Administrator(Monitor { name: name.record(), call: self }), name })
    }

    /// By name. A caller that is limited to some containers sees only their databases, and the default.
    async fn databases(&self) -> Result<Vec<Database>> {
        let mut records = BTreeMap::from([(DEFAULT_DATABASE.to_owned(), None)]);
        for settings in self.gather(None, "", usize::MAX, |name| self.caller.may_use(name)).await? {
            let name = settings.name.container.clone();
            records.entry(name.split_database().0.to_owned()).or_insert(name.is_database_record().then_some(settings));
        }
        Ok(records.into_iter().map(|(name, record)| Database { name: name.into(), record }).collect())
    }

    /// `None` if it does not exist, or if the caller may not see it.
    async fn database(&self, name: &Name) -> Result<Option<Database>> {
        let record = match self.store.settings(&name.record()).await {
            Err(error) if error.is(Reason::ContainerNotFound) => None,
            outcome => Some(outcome?).filter(|_| self.caller.require_unscoped().is_ok()),
        };
        let exists = record.is_some() || &**name == DEFAULT_DATABASE || !self.containers_in(name, 1).await?.is_empty();
        Ok(exists.then(|| Database { name: name.clone(), record }))
    }

    /// The first of those that the caller may use.
    async fn containers_in(&self, database: &Name, limit: usize) -> Result<Vec<Arc<Settings>>> {
        let record = (&**database != DEFAULT_DATABASE).then(|| database.record());
        let is_shown = |name: &Name| name.split_database().0 == &**database && self.caller.may_use(name);
        self.gather(record.clone(), record.as_deref().unwrap_or_default(), limit, is_shown).await
    }

    /// The first containers and database records past `after` that are wanted, while their names have the `prefix`.
    async fn gather(
        &self,
        mut after: Option<Name>,
        prefix: &str,
        limit: usize,
        is_wanted: impl Fn(&Name) -> bool,
    ) -> Result<Vec<Arc<Settings>>> {
        let (mut found, mut size) = (Vec::new(), limit.min(SLICE));
        loop {
            let mut slice = self.store.containers(after, size).await?;
            slice.retain(|settings| settings.name.container.starts_with(prefix));
            after = slice.get(size - 1).map(|last| last.name.container.clone());
            found.extend(slice.into_iter().filter(|settings| is_wanted(&settings.name.container)));
            if after.is_none() || found.len() >= limit {
                found.truncate(limit);
                return Ok(found);
            }
            size = SLICE;
        }
    }
}

impl Catalog {
    pub async fn databases(&self) -> Result<Vec<Database>> {
        self.0.databases().await
    }

    pub async fn database(&self, name: &Name) -> Result<Database> {
        self.0.database(name).await?.ok_or_else(|| database_not_found(name))
    }

    pub async fn containers_in(&self, database: &Name) -> Result<Vec<Arc<Settings>>> {
        self.0.containers_in(database, usize::MAX).await
    }

    /// The containers and the databases' records.
    pub async fn everything(&self) -> Result<Vec<Arc<Settings>>> {
        self.0.gather(None, "", usize::MAX, |name| self.0.caller.may_use(name)).await
    }

    pub async fn container(&self, name: &Name) -> Result<Arc<Settings>> {
        self.0.store.settings(&self.0.caller.container(name)?).await
    }

    /// The same, with the last revision of its first shard.
    pub async fn container_and_revision(&self, name: &Name) -> Result<(Arc<Settings>, Revision)> {
        let shard = self.0.store.first_shard(&self.0.caller.container(name)?).await?;
        Ok((shard.settings.clone(), shard.state.last_revision))
    }

    /// As this node last saw it. Another may have recreated the container since.
    pub async fn known_container_id(&self, name: &Name) -> Result<u64> {
        self.0.store.known_container_id(&self.0.caller.container(name)?).await
    }
}

impl DatabaseAdministrator {
    /// The `options` are those of its record. They are kept for Cosmos DB's clients, and bind no container.
    pub async fn create(&self, options: ContainerOptions) -> Result<Database> {
        let name = self.name.clone();
        let exists = || Error::new(Reason::DatabaseExists, format!("the database {} exists", quote(&self.name)));
        if self.record.call.database(&name).await?.is_some() {
            return Err(exists());
        }
        match self.record.create(Schema::default(), None, options, Vec::new()).await {
            Err(error) if error.is(Reason::ContainerExists) => Err(exists()),
            outcome => Ok(Database { name, record: Some(outcome?) }),
        }
    }

    pub async fn update(&self, options: ContainerOptions, etag: Option<String>) -> Result<Arc<Settings>> {
        self.record.update(options, etag).await
    }

    /// Deletes its containers, each by itself, and then its record. If it fails midway, it can be run again.
    pub async fn delete(&self, force: bool) -> Result<()> {
        let call = &self.record.call;
        if &*self.name == DEFAULT_DATABASE {
            return Err(Error::new(Reason::InvalidName, "the database \"default\" cannot be deleted"));
        }
        call.database(&self.name).await?.ok_or_else(|| database_not_found(&self.name))?;
        let containers = call.containers_in(&self.name, usize::MAX).await?;
        if !force && !containers.is_empty() {
            let message = "the database has containers; set force to delete them too, with all that they hold";
            return Err(Error::new(Reason::DatabaseNotEmpty, message));
        }
        let names = Vec::from_iter(containers.iter().map(|settings| Ok(settings.name.container.clone())));
        stream::iter(names).try_for_each_concurrent(DELETIONS_AT_ONCE, |name| self.delete_part(name)).await?;
        self.delete_part(self.name.record()).await
    }

    async fn delete_part(&self, name: Name) -> Result<()> {
        match Administrator(Monitor { call: self.record.call.clone(), name }).delete(true, None).await {
            Err(error) if error.is(Reason::ContainerNotFound) => Ok(()),
            outcome => outcome,
        }
    }
}

pub fn database_not_found(name: &str) -> Error {
    Error::new(Reason::DatabaseNotFound, format!("there is no database {}; create it first", quote(name)))
}
