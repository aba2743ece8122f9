//! Finds what a path names. A path in resource ids, such as a resource's `_self`, needs a search, whose findings are kept.
//!
//! The searches are boxed. Their state would otherwise be part of every request, and be copied with it several times.

use std::sync::Arc;

use memchr::memmem::FinderRev;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use quick_cache::{Weighter, sync::Cache};

use super::{reply::Reply, request::Request};
use crate::{
    model::{
        Address, ContainerRid, DatabaseRid, Error, ItemKey, ItemRid, Kind, Name, PartitionKey, Result, Revision,
        Settings, json, limits,
    },
    service::{PageRequest, database_not_found},
};

const KEPT_CONTAINERS: usize = 20_000;
/// Of items' ids. That is about 130,000 UUIDs.
const KEPT_ITEM_BYTES: usize = 16 << 20;
/// What the cache takes for one, beside its text.
const ENTRY_BYTES: usize = 92;
/// An item's `_self` lies within this many bytes of its end.
const SYSTEM_PROPERTY_BYTES: usize = 256;
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// It spares searches, and gives no right: the service checks each name that comes from here.
pub struct Names {
    databases: Cache<DatabaseRid, Name>,
    containers: Cache<ContainerRid, Name>,
    /// An id from here is used only if it hashes to the resource id.
    items: Cache<ItemRid, Box<str>, ByMemory>,
}

#[derive(Clone)]
struct ByMemory;

impl Weighter<ItemRid, Box<str>> for ByMemory {
    fn weight(&self, _: &ItemRid, id: &Box<str>) -> u64 {
        (ENTRY_BYTES + id.len()) as u64
    }
}

pub struct Container {
    /// Its full name.
    pub name: Name,
    pub id: u64,
    pub rid: ContainerRid,
}

/// The header from which SDKs make a container's path in names. The Java SDK cannot read a change feed without it.
pub fn with_database_path(reply: Reply, database: &str) -> Reply {
    reply.with("x-ms-alt-content-path", format_args!("dbs/{}", utf8_percent_encode(database, ENCODED)))
}

pub fn rid_of(settings: &Settings) -> ContainerRid {
    Container::new(settings.name.container.clone(), settings.container_id()).rid
}

impl Container {
    fn new(name: Name, container_id: u64) -> Self {
        Self { rid: DatabaseRid::of(name.split_database().0).container(container_id), id: container_id, name }
    }

    /// The `lsn` of a revision. Each container counts from a random number, so that a position in the feed of an earlier one
    /// with the same name is refused, and not taken for a position in this. JavaScript can still read it exactly.
    pub fn lsn(&self, revision: Revision) -> u64 {
        (self.id >> 12) + revision
    }

    /// Adds the headers that SDKs keep for a session. They send them back, but every read here is already current.
    pub fn with_session(&self, reply: Reply, revision: Revision) -> Reply {
        let ((database, name), lsn) = (self.name.split_database(), self.lsn(revision));
        let [database, name] = [database, name].map(|part| utf8_percent_encode(part, ENCODED));
        reply
            .with("lsn", lsn)
            // Without this, the Python SDK reads the ranges again after each reply.
            .with("x-ms-documentdb-partitionkeyrangeid", 0)
            .with("x-ms-session-token", format_args!("0:-1#{lsn}"))
            .with("x-ms-alt-content-path", format_args!("dbs/{database}/colls/{name}"))
            .with("x-ms-content-path", self.rid)
    }
}

impl Default for Names {
    fn default() -> Self {
        Self {
            databases: Cache::new(KEPT_CONTAINERS),
            containers: Cache::new(KEPT_CONTAINERS),
            items: Cache::with_weighter(KEPT_ITEM_BYTES / ENTRY_BYTES, KEPT_ITEM_BYTES as u64, ByMemory),
        }
    }
}

impl Names {
    /// If the path is in names, it may not exist.
    pub async fn database(&self, request: &Request<'_>) -> Result<Name> {
        let Some(rid) = request.route.database_rid() else { return Name::database(request.route.database()) };
        let search = async {
            let mut names = request.catalog.databases().await?.into_iter().map(|database| database.name);
            names.find(|name| DatabaseRid::of(name) == rid).ok_or_else(|| database_not_found(request.route.database()))
        };
        let name = self.databases.get_or_insert_async(&rid, search).await?;
        request
            .catalog
            .database(&name)
            .await
            .map(|_| name)
            .map_err(|error| hide(error, database_not_found(request.route.database())))
    }

    /// It may not exist, or be a later one than the path's resource id stands for.
    async fn container_name(&self, request: &Request<'_>) -> Result<Name> {
        match request.route.database_rid() {
            None => Name::in_database(request.route.database(), request.route.container()),
            Some(_) => Box::pin(self.find_container(request)).await,
        }
    }

    async fn find_container(&self, request: &Request<'_>) -> Result<Name> {
        let (route, absent) = (request.route, || Error::container_not_found(request.route.container()));
        let rid = ContainerRid::parse(route.container()).ok_or_else(absent)?;
        let search = async {
            let all = request.catalog.containers_in(&self.database(request).await?).await?;
            all.iter().find(|each| rid_of(each) == rid).map(|each| each.name.container.clone()).ok_or_else(absent)
        };
        let name = self.containers.get_or_insert_async(&rid, search).await?;
        request.catalog.known_container_id(&name).await.map(|_| name).map_err(|error| hide(error, absent()))
    }

    /// The container's present settings.
    pub async fn settings(&self, request: &Request<'_>) -> Result<Arc<Settings>> {
        let settings = request.catalog.container(&self.container_name(request).await?).await?;
        check_rid(request, rid_of(&settings)).map(|()| settings)
    }

    /// It reads nothing from storage, unless the client and this node disagree on which container has the name.
    pub async fn container(&self, request: &Request<'_>) -> Result<Container> {
        let name = self.container_name(request).await?;
        let known = Container::new(name.clone(), request.catalog.known_container_id(&name).await?);
        match check_rid(request, known.rid) {
            Ok(()) => Ok(known),
            Err(_) => Ok(Container::new(name, Box::pin(self.settings(request)).await?.container_id())),
        }
    }

    /// Refuses a prefix of a hierarchical key.
    pub async fn check_whole_key(&self, request: &Request<'_>, partition: &PartitionKey) -> Result<()> {
        self.settings(request).await?.schema.check_address(&Address::new("any", Some(partition))?)
    }

    /// Notes an item that a client may come back to by its `_self`.
    pub fn remember(&self, container: &Container, key: &ItemKey) {
        self.keep(container.rid.item(key), key.id());
    }

    /// The same for the items among a query's rows. It adds a fifth to the cost of a page, and so is only worth it
    /// for the Python SDK, which names a row that it is handed by its `_self`.
    pub fn remember_rows(&self, container: &Container, rows: &[String]) {
        let parent = format!("{}docs/", container.rid.link());
        let finder = FinderRev::new(&parent);
        let remember = |row: &str| {
            let tail = &row[row.floor_char_boundary(row.len().saturating_sub(SYSTEM_PROPERTY_BYTES))..];
            let start = finder.rfind(tail)? + parent.len();
            let rid = ItemRid::parse(tail[start..].split_once('/')?.0)?;
            let id = json::children(row).find(|child| child.name() == "id")?;
            json::unquote(id.value).filter(|id| id.len() <= limits::ID_BYTES).map(|id| self.keep(rid, &id))
        };
        // It stops at a row that is no item, since the rest are unlikely to be.
        rows.iter().try_for_each(|row| remember(row));
    }

    fn keep(&self, rid: ItemRid, id: &str) {
        if !self.items.contains_key(&rid) {
            self.items.insert(rid, id.into());
        }
    }

    /// The id of the item that the path names.
    pub async fn item_id(
        &self,
        request: &Request<'_>,
        container: &Container,
        partition: Option<&PartitionKey>,
    ) -> Result<String> {
        match request.route.database_rid() {
            None => Ok(request.route.item().to_owned()),
            Some(_) => Box::pin(self.find_item(request, container, partition)).await,
        }
    }

    async fn find_item(
        &self,
        request: &Request<'_>,
        container: &Container,
        partition: Option<&PartitionKey>,
    ) -> Result<String> {
        let rid = ItemRid::parse(request.route.item()).ok_or_else(Error::item_not_found)?;
        let partition = partition.ok_or_else(Error::item_not_found)?;
        let is_meant = |key: &ItemKey| container.rid.item(key) == rid;
        if let Some(id) = self.items.get(&rid).filter(|id| ItemKey::new(partition, id).is_ok_and(|key| is_meant(&key)))
        {
            return Ok(id.into());
        }
        self.check_whole_key(request, partition).await?;
        // A resource id is a hash, so the partition's ids are read until one has it. The client is likely to ask for
        // their neighbours next.
        let (reader, mut token) = (request.call.clone().reader(&container.name)?, String::new());
        loop {
            let (ids, page) = ("SELECT VALUE c.id FROM c".to_owned(), PageRequest { size: i32::MAX, token });
            let page = reader.query(ids, Vec::new(), Some(partition.clone()), page, false).await?;
            let key = |id: &String| ItemKey::new(partition, &json::unquote(id)?).ok();
            let keys: Vec<ItemKey> = page.contents.iter().filter_map(key).collect();
            keys.iter().for_each(|key| self.remember(container, key));
            token = match (keys.into_iter().find(is_meant), page.next_token) {
                (Some(key), _) => {
                    // This replaces an id that a query has made up.
                    self.items.insert(rid, key.id().into());
                    return Ok(key.id().to_owned());
                }
                (None, next) if next.is_empty() => return Err(Error::item_not_found()),
                (None, next) => next,
            };
        }
    }
}

/// A refusal would show a name that another caller's search has found.
fn hide(error: Error, absent: Error) -> Error {
    if matches!(error.kind(), Kind::Denied | Kind::NotFound) { absent } else { error }
}

/// Refuses a request that was meant for an earlier container of the same name.
fn check_rid(request: &Request, rid: ContainerRid) -> Result<()> {
    let is_other = |text: &str| ContainerRid::parse(text) != Some(rid);
    if request.route.database_rid().is_some() && is_other(request.route.container()) {
        return Err(Error::container_not_found(request.route.container()));
    }
    if request.header("x-ms-cosmos-intended-collection-rid").is_some_and(is_other) {
        return Err(Error::container_recreated());
    }
    Ok(())
}
