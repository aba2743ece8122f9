//! A container's definition: what it asks of the store, and how it reads back.
//!
//! It is stored as it was given, but for what the settings hold: the id and the default TTL. So a change over gRPC
//! shows in it.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    names::rid_of,
    reply::quoted,
    request::{invalid, parse},
    route::unsupported,
};
use crate::model::{Error, IndexDefinition, Reason, Result, Schema, Settings, Ttl, limits::KEY_PATHS};

/// Every commit on PostgreSQL may read it.
const DEFINITION_BYTES: usize = 64 << 10;

/// Each changes what a container's items or queries mean, so none may be ignored.
const UNSUPPORTED: [(&str, &str); 9] = [
    ("/vectorEmbeddingPolicy/vectorEmbeddings", "vector search (vectorEmbeddingPolicy)"),
    ("/indexingPolicy/vectorIndexes", "vector search (vectorIndexes)"),
    ("/fullTextPolicy/fullTextPaths", "full-text search (fullTextPolicy)"),
    ("/indexingPolicy/fullTextIndexes", "full-text search (fullTextIndexes)"),
    ("/computedProperties", "computed properties"),
    ("/analyticalStorageTtl", "analytical store (analyticalStorageTtl)"),
    ("/clientEncryptionPolicy", "client encryption"),
    ("/materializedViewDefinition", "materialized views"),
    ("/ttlPropertyPath", "ttlPropertyPath"),
];

const ETAG_PATH: &str = r#"/"_etag"/?"#;
/// Where it keeps the autoscale settings of its offer. No client's member survives with such a name.
const AUTOSCALE: &str = "_autoscale";

#[derive(Clone, Default)]
pub struct Definition(Map<String, Value>);

/// A definition as a client sent it.
pub struct Given {
    pub id: String,
    pub default_ttl: Option<Ttl>,
    pub definition: Definition,
}

#[derive(Deserialize)]
struct Paths {
    paths: Vec<String>,
}

#[derive(Deserialize)]
struct CompositePath {
    path: String,
}

impl Given {
    pub fn parse(text: &str) -> Result<Self> {
        if text.len() > DEFINITION_BYTES {
            return Err(Error::new(Reason::RequestTooLarge, "a container's definition must be at most 64 KiB"));
        }
        let mut members: Map<String, Value> = parse(text, "a container's definition")?;
        members.retain(|name, value| !name.starts_with('_') && name != "statistics" && !value.is_null());
        let Some(Value::String(id)) = members.remove("id") else { return Err(invalid("a container needs an id")) };
        let default_ttl = members.remove("defaultTtl").map(|ttl| Ttl::from_json(&ttl.to_string())).transpose()?;
        members.get_mut("indexingPolicy").into_iter().for_each(modernise);
        let definition = Definition(members);
        let is_used = |value: &Value| *value != json!([]) && *value != json!(0) && *value != json!("");
        if let Some((_, feature)) = UNSUPPORTED.iter().find(|(pointer, _)| definition.at(pointer).is_some_and(is_used))
        {
            return Err(unsupported(feature));
        }
        let mode = definition.at("/indexingPolicy/indexingMode").and_then(Value::as_str);
        if default_ttl.is_some() && mode.is_some_and(|mode| mode.eq_ignore_ascii_case("none")) {
            return Err(invalid("as in Cosmos DB, TTL cannot be on while the indexing mode is none"));
        }
        Ok(Self { id, default_ttl, definition })
    }
}

impl Definition {
    /// It is empty for a container that was made over gRPC.
    pub fn stored(settings: &Settings) -> Self {
        Self(serde_json::from_str(&settings.definition).unwrap_or_default())
    }

    pub fn to_stored(&self) -> Arc<str> {
        json!(self.0).to_string().into()
    }

    pub fn schema(&self) -> Result<Schema> {
        match self.read::<Option<Paths>>("/partitionKey")? {
            Some(Paths { paths }) if paths.len() > KEY_PATHS => {
                Err(invalid(format!("Too many partition key paths: {KEY_PATHS} at most")))
            }
            Some(Paths { paths }) if !paths.is_empty() => Schema::new(&paths, None, 1),
            _ => Err(invalid("a container needs a partitionKey with paths")),
        }
    }

    pub fn has_hash_version_1(&self) -> bool {
        self.at("/partitionKey/version") == Some(&json!(1))
    }

    pub fn unique_indexes(&self) -> Result<Vec<IndexDefinition>> {
        indexes(self.read::<Vec<Paths>>("/uniqueKeyPolicy/uniqueKeys")?.into_iter().map(|key| key.paths), true)
    }

    /// An index is read in both directions, so the order of each path is left out.
    pub fn composite_indexes(&self) -> Result<Vec<IndexDefinition>> {
        let composites = self.read::<Vec<Vec<CompositePath>>>("/indexingPolicy/compositeIndexes")?.into_iter();
        indexes(composites.map(|paths| paths.into_iter().map(|each| each.path).collect()), false)
    }

    /// How long every version is to be kept, if at all.
    pub fn feed_retention(&self) -> Result<Option<Duration>> {
        let minutes = self.read::<u32>("/changeFeedPolicy/retentionDuration")?;
        Ok((minutes > 0).then(|| Duration::from_mins(minutes.into())))
    }

    pub fn autoscale(&self) -> Option<&Value> {
        self.0.get(AUTOSCALE)
    }

    pub fn set_autoscale(&mut self, settings: Option<Value>) {
        self.0.remove(AUTOSCALE);
        self.0.extend(settings.map(|settings| (AUTOSCALE.to_owned(), settings)));
    }

    /// Takes over from the definition that it replaces what cannot change, and what a client does not see.
    pub fn inherit(&mut self, old: &Self) {
        for name in ["partitionKey", "uniqueKeyPolicy", AUTOSCALE] {
            self.0.remove(name);
            self.0.extend(old.0.get(name).map(|value| (name.to_owned(), value.clone())));
        }
    }

    fn at(&self, pointer: &str) -> Option<&Value> {
        let mut names = pointer.split('/').skip(1);
        let first = self.0.get(names.next()?)?;
        names.try_fold(first, Value::get).filter(|value| !value.is_null())
    }

    fn read<'a, T: Deserialize<'a> + Default>(&'a self, pointer: &str) -> Result<T> {
        let read = |value| T::deserialize(value).map_err(|error| invalid(format!("{pointer} is not valid: {error}")));
        self.at(pointer).map_or(Ok(T::default()), read)
    }
}

/// An indexing policy in the old form, which gave each path kinds of index, reads back in the present one, as it does
/// in Cosmos DB.
fn modernise(policy: &mut Value) {
    let paths = policy.get_mut("includedPaths").and_then(Value::as_array_mut).into_iter().flatten();
    let is_old = paths.filter_map(|path| path.as_object_mut()?.remove("indexes")).count() > 0;
    if let Some(excluded) = policy.get_mut("excludedPaths").and_then(Value::as_array_mut)
        && is_old
        && excluded.iter().all(|each| each["path"] != ETAG_PATH)
    {
        excluded.push(json!({"path": ETAG_PATH}));
    }
}

/// Each is named by its paths, so that a later definition finds those that it keeps.
fn indexes(paths: impl Iterator<Item = Vec<String>>, is_unique: bool) -> Result<Vec<IndexDefinition>> {
    let mut all: Vec<_> = paths.collect();
    all.sort();
    all.dedup();
    let index = |paths: &Vec<String>| {
        let (kind, hash) = (if is_unique { "unique" } else { "composite" }, xxh3_64(paths.join("\n").as_bytes()));
        IndexDefinition::new(&format!("{kind}-{hash:016x}"), paths, is_unique)
    };
    all.iter().map(index).collect()
}

/// The container as a client reads it.
pub fn resource(settings: &Settings) -> Value {
    let (rid, Definition(mut members)) = (rid_of(settings), Definition::stored(settings));
    members.remove(AUTOSCALE);
    let paths: Vec<&str> = settings.schema.key_paths.iter().map(|path| &*path.text).collect();
    let is_indexed = members
        .get("indexingPolicy")
        .is_none_or(|policy| policy["indexingMode"].as_str().is_none_or(|mode| !mode.eq_ignore_ascii_case("none")));
    let indexed = |paths: Value| if is_indexed { paths } else { json!([]) };
    let mut resource = Value::Object(members);
    let defaults = json!({
        "id": settings.name.container.split_database().1,
        "partitionKey": {"paths": paths, "kind": if paths.len() > 1 { "MultiHash" } else { "Hash" }, "version": 2},
        "indexingPolicy": {
            "indexingMode": "consistent",
            "automatic": is_indexed,
            "includedPaths": indexed(json!([{"path": "/*"}])),
            "excludedPaths": indexed(json!([{"path": ETAG_PATH}])),
        },
        "conflictResolutionPolicy": {"mode": "LastWriterWins", "conflictResolutionPath": "/_ts", "conflictResolutionProcedure": ""},
        "geospatialConfig": {"type": "Geography"},
        "_rid": rid.to_string(),
        "_self": rid.link().to_string(),
        "_etag": quoted(&settings.etag()),
        "_ts": settings.create_time.epoch_seconds(),
        "_docs": "docs/",
        "_sprocs": "sprocs/",
        "_triggers": "triggers/",
        "_udfs": "udfs/",
        "_conflicts": "conflicts/",
    });
    fill(&mut resource, defaults);
    if let Some(ttl) = settings.policy.default_ttl() {
        resource["defaultTtl"] = ttl.seconds().into();
    }
    resource
}

/// Gives `value` the members of `defaults` that it lacks, at any depth.
fn fill(value: &mut Value, defaults: Value) {
    match (value, defaults) {
        (Value::Object(members), Value::Object(defaults)) => {
            defaults.into_iter().for_each(|(name, default)| fill(members.entry(name).or_insert(Value::Null), default));
        }
        (value @ Value::Null, default) => *value = default,
        _ => {}
    }
}
