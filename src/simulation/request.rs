//! Requests in the model's own terms, and how they are put to the store.

use std::time::Duration;

use super::clock::duration;
use crate::{
    model::{
        AckId, Action, Address, Document, Item, ItemKey, Name, NewContainer, Operation, Outcome, PartitionKey,
        PartitionKeyPath, Result, SettingsUpdate, Throughput, Ttl,
        patch::{Patch, PatchOperation},
    },
    store::{Admin, Delivery, PullRequest, QueryRequest, Store},
};

/// Keys sort here as they do in the embedded backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub partition: u8,
    pub id: u16,
}

#[derive(Clone, Copy, Debug)]
pub struct Value {
    pub number: i64,
    pub ttl: Option<i32>,
}

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    Create(Value),
    Replace(Value),
    Upsert(Value),
    Get,
    Delete,
    /// Perhaps with a new `ttl`.
    Touch(Option<i32>),
    /// A patch that adds one to the number.
    Increment,
}

#[derive(Clone, Debug)]
pub struct Edit {
    pub key: Key,
    pub verb: Verb,
    pub etag: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub rate: i32,
    pub key_only: bool,
    pub retention: i64,
}

/// An ack id, with the model's number for the subscription that gave it out.
pub type Held = (u64, AckId);

#[derive(Clone, Debug)]
pub enum Request {
    Write(Edit),
    Batch(Vec<Edit>),
    Create { default: Option<i32>, options: Options },
    Update(Options),
    Delete { force: bool },
    SetDefault { default: Option<i32>, force: bool },
    Subscribe { queue: usize, from_oldest: bool, max_age: Option<i64> },
    Unsubscribe { queue: usize, force: bool },
    Pull { queue: usize, max_count: usize, lease: i64, wait: i64 },
    UpdateLeases { queue: usize, ids: Vec<Held>, lease: Option<i64> },
    Get(Key),
    List { partition: Option<u8>, after: Option<Key>, size: usize },
    Count,
    Stats,
    Preview { default: Option<i32>, least: u64 },
    Backlog { queue: usize },
}

#[derive(Debug, PartialEq)]
pub enum Answer {
    Done,
    Items(Vec<Option<Item>>, f64),
    Page(Vec<Item>, Option<Key>, f64),
    Count(u64, f64),
    Stats { live: u64, pending: u64, lag: Duration },
    Pulled(Vec<(AckId, crate::model::Expiration)>, f64),
    Stale(Vec<AckId>, f64),
    Backlog { count: u64, oldest_age: Option<Duration> },
}

impl Key {
    pub fn of(key: &ItemKey) -> Self {
        let PartitionKey::Number(partition) = key.partition_key() else { panic!("{key:?} was never written") };
        Self { partition: partition as u8, id: key.id().parse().unwrap() }
    }

    pub fn json(self, value: Value) -> String {
        let ttl = value.ttl.map(|ttl| format!(r#","ttl":{ttl}"#)).unwrap_or_default();
        format!(r#"{{"id":"{:04}","part":{},"number":{}{ttl}}}"#, self.id, self.partition, value.number)
    }

    fn address(self) -> Address {
        Address::new(&format!("{:04}", self.id), Some(&partition_key(self.partition))).unwrap()
    }
}

impl Edit {
    fn operation(self) -> Result<Operation> {
        let document = |value| Document::parse(&self.key.json(value), &PartitionKeyPath::new("/part")?);
        let action = match self.verb {
            Verb::Create(value) => Action::Create(document(value)?),
            Verb::Replace(value) => Action::Replace(document(value)?),
            Verb::Upsert(value) => Action::Upsert(document(value)?),
            Verb::Get => Action::Get(self.key.address()),
            Verb::Delete => Action::Delete(self.key.address()),
            Verb::Touch(seconds) => Action::Touch(self.key.address(), ttl(seconds)),
            Verb::Increment => {
                let increment = PatchOperation::Increment { path: "/number".to_owned(), json: "1".to_owned() };
                Action::Patch(self.key.address(), Patch::new(vec![increment])?)
            }
        };
        Ok(Operation { action, etag: self.etag })
    }
}

impl Options {
    fn update(self) -> SettingsUpdate {
        SettingsUpdate {
            throughput: Some(Throughput::new(self.rate).unwrap()),
            key_only_events: Some(self.key_only),
            event_retention: Some(duration(self.retention)),
        }
    }
}

impl Answer {
    pub fn charge(&self) -> f64 {
        match self {
            Self::Items(_, charge) | Self::Page(.., charge) | Self::Count(_, charge) => *charge,
            Self::Pulled(_, charge) | Self::Stale(_, charge) => *charge,
            Self::Done | Self::Stats { .. } | Self::Backlog { .. } => 0.0,
        }
    }

    fn of(outcomes: Vec<Outcome>) -> Self {
        let charge = outcomes.iter().map(|outcome| outcome.charge.0).sum();
        Self::Items(outcomes.into_iter().map(|outcome| outcome.item).collect(), charge)
    }
}

impl Request {
    /// Whether it is answered from a snapshot, and not by the actor.
    pub fn is_read(&self) -> bool {
        use Request::*;
        matches!(self, Get(_) | List { .. } | Count | Stats | Preview { .. } | Backlog { .. })
    }

    pub fn is_long_poll(&self) -> bool {
        matches!(self, Self::Pull { wait: 1.., .. })
    }

    pub async fn send(self, store: Store, container: Name) -> Result<Answer> {
        let container = &container;
        let administer = async |change| store.administer(container, change, None, None).await.map(|_| Answer::Done);
        Ok(match self {
            Self::Write(edit) => Answer::of(vec![store.write(container, edit.operation()?).await?]),
            Self::Batch(edits) => {
                let partition = partition_key(edits[0].key.partition);
                let operations = edits.into_iter().map(Edit::operation).collect::<Result<_>>()?;
                Answer::of(store.batch(container, &partition, operations).await?)
            }
            Self::Create { default, options } => {
                let partition_key_path = PartitionKeyPath::new("/part")?;
                let new = NewContainer { partition_key_path, default_ttl: ttl(default), others: options.update() };
                administer(Admin::Create(new)).await?
            }
            Self::Update(options) => administer(Admin::Update(options.update())).await?,
            Self::Delete { force } => administer(Admin::Delete { force }).await?,
            Self::SetDefault { default, force } => administer(Admin::SetDefaultTtl { default: ttl(default), force })
                .await
                .or_else(|error| match error.metadata() {
                    [("expiring_item_count", count)] => Ok(Answer::Count(count.parse().unwrap(), 0.0)),
                    _ => Err(error),
                })?,
            Self::Subscribe { queue, from_oldest, max_age } => {
                administer(Admin::Subscribe { name: name(queue), from_oldest, max_backlog_age: max_age.map(duration) })
                    .await?
            }
            Self::Unsubscribe { queue, force } => administer(Admin::Unsubscribe { name: name(queue), force }).await?,
            Self::Pull { queue, max_count, lease, wait } => {
                let (lease, wait) = (duration(lease), duration(wait));
                let pulled =
                    store.pull(container, PullRequest { subscription: name(queue), max_count, lease, wait }).await?;
                let pair = |Delivery { ack_id, expiration }| (ack_id, expiration);
                Answer::Pulled(pulled.deliveries.into_iter().map(pair).collect(), pulled.charge.0)
            }
            Self::UpdateLeases { queue, ids, lease } => {
                let ids = ids.into_iter().map(|(_, id)| id).collect();
                let (stale, charge) = store.update_leases(container, name(queue), ids, lease.map(duration)).await?;
                Answer::Stale(stale, charge.0)
            }
            Self::Get(key) => {
                let (item, charge) = store.get(container, &key.address()).await?;
                Answer::Items(vec![Some(item)], charge.0)
            }
            Self::List { partition, after, size } => {
                let after = after.map(|key| key.address().key().clone());
                let page = store.list(container, partition.map(partition_key), after, size).await?;
                Answer::Page(page.items, page.resume_after.as_ref().map(Key::of), page.charge.0)
            }
            Self::Count => {
                let text = "SELECT VALUE COUNT(1) FROM c".to_owned();
                let query = QueryRequest {
                    text,
                    parameters: Vec::new(),
                    partition: None,
                    page_size: 1,
                    resume: None,
                    skip_damaged: false,
                };
                let page = store.query(container, query).await?;
                Answer::Count(page.rows[0].parse().unwrap(), page.charge.0)
            }
            Self::Stats => {
                let stats = store.stats(container).await?;
                Answer::Stats {
                    live: stats.live_item_count(),
                    pending: stats.pending_purge_count,
                    lag: stats.purge_lag,
                }
            }
            Self::Preview { default, .. } => {
                Answer::Count(store.preview_default_ttl(container, ttl(default), None).await?.1, 0.0)
            }
            Self::Backlog { queue } => {
                let stats = store.subscriptions(container, Some(name(queue))).await?.remove(0);
                Answer::Backlog { count: stats.backlog_count, oldest_age: stats.oldest_event_age }
            }
        })
    }
}

/// Containers and subscriptions are numbered.
pub fn name(number: usize) -> Name {
    Name::new("name", &number.to_string()).unwrap()
}

pub fn partition_key(partition: u8) -> PartitionKey {
    PartitionKey::Number(partition.into())
}

fn ttl(seconds: Option<i32>) -> Option<Ttl> {
    seconds.map(|seconds| Ttl::new(seconds).unwrap())
}
