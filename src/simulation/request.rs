//! Requests in the model's own terms, and how they are put to the store.

use std::{ops::Range, sync::Arc, time::Duration};

use super::clock::duration;
use crate::{
    model::{
        AckId, Action, Address, ChangeFeed, Document, Filter, IndexDefinition, Item, ItemKey, Name, NewContainer,
        Operation, Outcome, PartitionKey, Predicate, Result, Schema, SettingsUpdate, ShardName, Start,
        SubscriptionUpdate, Throughput, Timestamp, Ttl, WriteOptions,
        patch::{Patch, PatchOperation},
    },
    query::Condition,
    store::{Admin, Chore, Delivery, LeaseUpdate, PullRequest, QueryRequest, Store},
};

/// Keys sort here as they do in the embedded backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub partition: u8,
    pub id: u16,
}

/// Conditions and filters ask whether an item's number is below this.
pub const THRESHOLD: i64 = 500;

pub const TOP: usize = 3;

#[derive(Clone, Copy, Debug, Default)]
pub struct Value {
    pub number: i64,
    pub ttl: Option<i32>,
    pub expire_at: Option<i64>,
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
    pub is_conditional: bool,
    pub options: WriteOptions,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct QueueOptions {
    pub max_age: Option<i64>,
    pub max_attempts: Option<u32>,
    pub is_filtered: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub rate: i32,
    pub key_only: bool,
    pub feed: ChangeFeed,
    pub retention: i64,
}

/// A query's filter. Either index can serve the second kind, so they race, and the third unites them.
#[derive(Clone, Copy, Debug)]
pub enum Selection {
    Below,
    BelowAndFrom { id: u16 },
    BelowOr { id: u16 },
}

impl Selection {
    pub fn passes(self, key: Key, value: &Value) -> bool {
        let is_below = value.number < THRESHOLD;
        match self {
            Self::Below => is_below,
            Self::BelowAndFrom { id } => is_below && key.id >= id,
            Self::BelowOr { id } => is_below || key.id == id,
        }
    }

    fn text(self) -> String {
        match self {
            Self::Below => format!("c.number < {THRESHOLD}"),
            Self::BelowAndFrom { id } => format!("c.number < {THRESHOLD} AND c.id >= '{id:04}'"),
            Self::BelowOr { id } => format!("c.number < {THRESHOLD} OR c.id = '{id:04}'"),
        }
    }
}

/// An ack id, with the model's number for the subscription that gave it out.
pub type Held = (u64, AckId);

#[derive(Clone, Debug)]
pub enum Request {
    Write(Edit),
    Batch(Vec<Edit>),
    DeleteItems {
        partition: u8,
    },
    Create {
        default: Option<i32>,
        options: Options,
        shard_count: u8,
    },
    Update(Options),
    Delete {
        force: bool,
    },
    SetDefault {
        default: Option<i32>,
        force: bool,
    },
    Subscribe {
        queue: usize,
        start: Start,
        options: QueueOptions,
    },
    LimitAttempts {
        queue: usize,
        max_attempts: Option<u32>,
    },
    Seek {
        queue: usize,
        time: i64,
        force: bool,
    },
    Redrive {
        queue: usize,
        sequences: Vec<u64>,
        drop: bool,
    },
    /// What the server does in the background.
    Filter {
        queue: usize,
    },
    Unsubscribe {
        queue: usize,
        force: bool,
    },
    /// Index 0 is on the number, and after it on `_ts`, which a touch changes, or else on an array. Index 1 is on the id.
    CreateIndex {
        index: usize,
        has_time: bool,
    },
    DeleteIndex {
        index: usize,
    },
    /// What the server does in the background.
    EndBuilds,
    Pull {
        queue: usize,
        max_count: usize,
        lease: i64,
        wait: i64,
    },
    UpdateLeases {
        queue: usize,
        ids: Vec<Held>,
        update: LeaseUpdate,
    },
    Get(Key),
    List {
        partition: Option<u8>,
        after: Option<Key>,
        size: usize,
    },
    Count,
    /// The first few items that pass, by their numbers.
    Top {
        selection: Selection,
        is_descending: bool,
    },
    Stats,
    Preview {
        default: Option<i32>,
        least: u64,
    },
    Backlog {
        queue: usize,
    },
}

#[derive(Debug, PartialEq)]
pub enum Answer {
    Done,
    Items(Vec<Option<Item>>, f64),
    Page(Vec<Item>, Option<Key>, f64),
    Count(u64, f64),
    Rows(Vec<String>, f64),
    Stats { live: u64, pending: u64, lag: Duration },
    Pulled(Vec<(AckId, crate::model::Expiration)>, f64),
    Stale(Vec<AckId>, f64),
    Backlog { count: u64, dead: u64, oldest_age: Option<Duration> },
}

impl Key {
    pub fn of(key: &ItemKey) -> Self {
        let PartitionKey::Number(partition) = key.partition_key() else { panic!("{key:?} was never written") };
        Self { partition: partition as u8, id: key.id().parse().unwrap() }
    }

    /// Some items have so many that their headers record the count of their entries.
    pub fn tags(self) -> Range<u8> {
        0..if self.id.is_multiple_of(4) { 17 } else { 0 }
    }

    pub fn json(self, value: Value) -> String {
        let ttl = value.ttl.map(|ttl| format!(r#","ttl":{ttl}"#)).unwrap_or_default();
        let at = value.expire_at.map(|at| format!(r#","at":{}.{:03}"#, at / 1000, at % 1000)).unwrap_or_default();
        let tags = format!(r#","tags":{:?}"#, self.tags().collect::<Vec<_>>()).replace(' ', "");
        format!(r#"{{"id":"{:04}","part":{},"number":{}{tags}{at}{ttl}}}"#, self.id, self.partition, value.number)
    }

    fn address(self) -> Address {
        Address::new(&format!("{:04}", self.id), Some(&partition_key(self.partition))).unwrap()
    }
}

impl Edit {
    pub fn new(key: Key, verb: Verb) -> Self {
        Self { key, verb, is_conditional: false, options: WriteOptions::default() }
    }

    fn operation(self, schema: &Arc<Schema>) -> Result<Operation> {
        let document = |value| Document::parse(self.key.json(value), schema);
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
        let condition = self.is_conditional.then(|| Arc::new(condition()) as Arc<dyn Predicate>);
        Ok(Operation { action, condition, options: self.options })
    }
}

impl Options {
    fn update(self) -> SettingsUpdate {
        SettingsUpdate {
            definition: None,
            throughput: Some(Throughput::new(self.rate).unwrap()),
            key_only_events: Some(self.key_only),
            event_retention: Some(duration(self.retention)),
            change_feed: Some(self.feed),
        }
    }
}

impl Answer {
    pub fn charge(&self) -> f64 {
        match self {
            Self::Items(_, charge) | Self::Page(.., charge) | Self::Count(_, charge) => *charge,
            Self::Rows(_, charge) | Self::Pulled(_, charge) | Self::Stale(_, charge) => *charge,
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
        matches!(
            self,
            Get(_) | List { .. } | Count | Top { .. } | Stats | Preview { .. } | Backlog { .. } | Filter { .. }
        )
    }

    /// Whether it changes all the shards of its container.
    pub fn is_admin(&self) -> bool {
        use Request::*;
        matches!(self, Create { .. } | Update(_) | Delete { .. } | SetDefault { .. })
            || matches!(self, CreateIndex { .. } | DeleteIndex { .. } | EndBuilds)
            || self.is_about_subscription() && !matches!(self, UpdateLeases { .. } | Redrive { .. })
    }

    pub fn is_about_subscription(&self) -> bool {
        use Request::*;
        matches!(
            self,
            Subscribe { .. }
                | LimitAttempts { .. }
                | Seek { .. }
                | Unsubscribe { .. }
                | UpdateLeases { .. }
                | Redrive { .. }
        )
    }

    pub fn is_query(&self) -> bool {
        matches!(self, Self::Count | Self::Top { .. })
    }

    pub fn is_long_poll(&self) -> bool {
        matches!(self, Self::Pull { wait: 1.., .. })
    }

    pub async fn send(self, store: Store, shard: ShardName) -> Result<Answer> {
        let container = &shard.container;
        let administer = async |change| store.administer(container, change, None, None).await.map(|_| Answer::Done);
        Ok(match self {
            Self::Write(edit) => {
                let schema = store.known_schema(container).await?;
                Answer::of(vec![store.write(container, &schema, edit.operation(&schema)?).await?])
            }
            Self::DeleteItems { partition } => {
                let (count, charge) = store.delete_items(container, &partition_key(partition)).await?;
                Answer::Count(count, charge.0)
            }
            Self::Batch(edits) => {
                let (schema, partition) = (store.known_schema(container).await?, partition_key(edits[0].key.partition));
                let operations = edits.into_iter().map(|edit| edit.operation(&schema)).collect::<Result<_>>()?;
                Answer::of(store.batch(container, &schema, &partition, operations).await?)
            }
            Self::Create { default, options, shard_count } => {
                let new = NewContainer {
                    schema: schema(shard_count),
                    default_ttl: ttl(default),
                    others: options.update(),
                    indexes: Vec::new(),
                };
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
            Self::Subscribe { queue, start, options } => {
                let options = SubscriptionUpdate {
                    max_backlog_age: Some(options.max_age.map(duration)),
                    max_attempts: Some(options.max_attempts),
                    filter: Some(
                        options.is_filtered.then(|| Filter { text: Selection::Below.text(), reads_body: true }),
                    ),
                    ..Default::default()
                };
                administer(Admin::Subscribe { name: name(queue), start, options }).await?
            }
            Self::LimitAttempts { queue, max_attempts } => {
                let update = SubscriptionUpdate { max_attempts: Some(max_attempts), ..Default::default() };
                administer(Admin::UpdateSubscription { name: name(queue), update }).await?
            }
            Self::Seek { queue, time, force } => {
                administer(Admin::Seek { name: name(queue), start: Start::At(Timestamp(time)), force }).await?
            }
            Self::Redrive { queue, sequences, drop } => Answer::Count(
                store.redrive(container, name(queue), Some((Some(shard.number), sequences)), drop).await?,
                0.0,
            ),
            Self::Filter { queue: 0 } => {
                store.admit_all(&shard, store.judge_shard(&shard).await?).await.map(|()| Answer::Done)?
            }
            Self::Filter { queue } => store
                .filter_slice(&Chore { shard: shard.clone(), subscription: name(queue) })
                .await
                .map(|_| Answer::Done)?,
            Self::Unsubscribe { queue, force } => administer(Admin::Unsubscribe { name: name(queue), force }).await?,
            Self::CreateIndex { index, has_time } => {
                let paths =
                    if index == 0 { &["/number", if has_time { "/_ts" } else { "/tags/[]" }][..] } else { &["/id"] };
                let paths = Vec::from_iter(paths.iter().map(|path| path.to_string()));
                administer(Admin::CreateIndex(IndexDefinition::new(&name(index), &paths, false)?)).await?
            }
            Self::DeleteIndex { index } => administer(Admin::DeleteIndex(name(index))).await?,
            Self::EndBuilds => administer(Admin::EndBuilds).await?,
            Self::Pull { queue, max_count, lease, wait } => {
                let (lease, wait) = (duration(lease), duration(wait));
                let pulled = store
                    .pull(
                        container,
                        PullRequest {
                            subscription: name(queue),
                            max_count,
                            lease,
                            wait,
                            shard: Some(shard.number),
                            is_for_push: false,
                        },
                    )
                    .await?;
                let pair = |Delivery { ack_id, expiration }| (ack_id, expiration);
                Answer::Pulled(pulled.deliveries.into_iter().map(pair).collect(), pulled.charge.0)
            }
            Self::UpdateLeases { queue, ids, update } => {
                let ids = ids.into_iter().map(|(_, id)| id).collect();
                let (stale, charge) = store.update_leases(container, name(queue), ids, update).await?;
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
                let page = store.query(container, query("SELECT VALUE COUNT(1) FROM c".to_owned())).await?;
                Answer::Count(page.rows[0].parse().unwrap(), page.charge.0)
            }
            Self::Top { selection, is_descending } => {
                let (filter, order) = (selection.text(), if is_descending { "DESC" } else { "ASC" });
                let text =
                    format!("SELECT TOP {TOP} VALUE [c.part, c.id] FROM c WHERE {filter} ORDER BY c.number {order}");
                let page = store.query(container, query(text)).await?;
                Answer::Rows(page.rows, page.charge.0)
            }
            Self::Stats => {
                let stats = store.stats(container).await?;
                Answer::Stats { live: stats.live_item_count, pending: stats.pending_purge_count, lag: stats.purge_lag }
            }
            Self::Preview { default, .. } => {
                Answer::Count(store.preview_default_ttl(container, ttl(default), None).await?.1, 0.0)
            }
            Self::Backlog { queue } => {
                let stats = store.subscriptions(container, Some(name(queue))).await?.remove(0);
                Answer::Backlog {
                    count: stats.backlog_count,
                    dead: stats.dead_letter_count,
                    oldest_age: stats.oldest_event_age,
                }
            }
        })
    }
}

/// Containers, subscriptions and indexes are numbered.
pub fn name(number: usize) -> Name {
    Name::new("name", &number.to_string()).unwrap()
}

pub fn schema(shard_count: u8) -> Arc<Schema> {
    Arc::new(Schema::new(&["/part"], Some("/at"), shard_count.into()).unwrap())
}

fn query(text: String) -> QueryRequest {
    QueryRequest {
        text,
        parameters: Vec::new(),
        partition: None,
        page_size: TOP,
        resume: None,
        skip_damaged: false,
        resources: None,
    }
}

pub fn condition() -> Condition {
    Condition::new("condition", &Selection::Below.text(), &[]).unwrap()
}

pub fn partition_key(partition: u8) -> PartitionKey {
    PartitionKey::Number(partition.into())
}

fn ttl(seconds: Option<i32>) -> Option<Ttl> {
    seconds.map(|seconds| Ttl::new(seconds).unwrap())
}
