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
use crate::model::{
    ChangeFeed, Error, IndexDefinition, IndexState, Reason, Result, Schema, Settings, Ttl, limits::KEY_PATHS, quote,
};

/// Every commit on PostgreSQL may read it.
const DEFINITION_BYTES: usize = 64 << 10;

/// Each changes what a container's items or queries mean, so none may be ignored.
const UNSUPPORTED: [(&str, &str); 11] = [
    ("/vectorEmbeddingPolicy/vectorEmbeddings", "vector search (vectorEmbeddingPolicy)"),
    ("/indexingPolicy/vectorIndexes", "vector search (vectorIndexes)"),
    ("/fullTextPolicy/fullTextPaths", "full-text search (fullTextPolicy)"),
    ("/indexingPolicy/fullTextIndexes", "full-text search (fullTextIndexes)"),
    ("/computedProperties", "computed properties"),
    ("/analyticalStorageTtl", "analytical store (analyticalStorageTtl)"),
    ("/clientEncryptionPolicy", "client encryption"),
    ("/materializedViewDefinition", "materialized views"),
    ("/conflictResolutionPolicy/conflictResolutionProcedure", "stored procedures (conflictResolutionProcedure)"),
    ("/dataMaskingPolicy/includedPaths", "data masking"),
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
        definition.check_shape()?;
        if default_ttl.is_some() && !definition.is_indexed() {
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

    pub fn hash_version(&self) -> Option<u64> {
        self.at("/partitionKey/version")?.as_u64()
    }

    pub fn unique_indexes(&self) -> Result<Vec<IndexDefinition>> {
        indexes(self.read::<Vec<Paths>>("/uniqueKeyPolicy/uniqueKeys")?.into_iter().map(|key| key.paths), true)
    }

    /// An index is read in both directions, so the order of each path is left out.
    pub fn composite_indexes(&self) -> Result<Vec<IndexDefinition>> {
        let composites = self.read::<Vec<Vec<CompositePath>>>("/indexingPolicy/compositeIndexes")?.into_iter();
        indexes(composites.map(|paths| paths.into_iter().map(|each| each.path).collect()), false)
    }

    /// How long every version is to be kept, if it says. Zero keeps only the latest.
    pub fn feed_retention(&self) -> Result<Option<Duration>> {
        let minutes = self.read::<Option<u32>>("/changeFeedPolicy/retentionDuration")?;
        Ok(minutes.map(|minutes| Duration::from_mins(minutes.into())))
    }

    pub fn autoscale(&self) -> Option<&Value> {
        self.0.get(AUTOSCALE)
    }

    pub fn set_autoscale(&mut self, settings: Option<Value>) {
        self.0.remove(AUTOSCALE);
        self.0.extend(settings.map(|settings| (AUTOSCALE.to_owned(), settings)));
    }

    /// Takes over from the definition that it replaces what cannot change, what a client does not see, and
    /// what Python's `replace_container` has no way to repeat.
    pub fn inherit(&mut self, old: &Self) {
        if let Some(policy) = old.0.get("changeFeedPolicy") {
            self.0.entry("changeFeedPolicy").or_insert(policy.clone());
        }
        for name in ["partitionKey", "uniqueKeyPolicy", AUTOSCALE] {
            self.0.remove(name);
            self.0.extend(old.0.get(name).map(|value| (name.to_owned(), value.clone())));
        }
    }

    fn is_indexed(&self) -> bool {
        let mode = self.at("/indexingPolicy/indexingMode").and_then(Value::as_str);
        mode.is_none_or(|mode| !mode.eq_ignore_ascii_case("none"))
    }

    /// A policy of the wrong shape would otherwise be taken for none.
    fn check_shape(&self) -> Result<()> {
        if let Some((name, _)) = self.0.iter().find(|(name, value)| name.ends_with("Policy") && !value.is_object()) {
            return Err(invalid(format!("{} must be an object", quote(name))));
        }
        for (pointer, choices) in [
            ("/indexingPolicy/indexingMode", &["consistent", "lazy", "none"][..]),
            ("/partitionKey/kind", &["Hash", "MultiHash"]),
            ("/partitionKey/version", &["1", "2"]),
        ] {
            let text = self.at(pointer).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned));
            if text.is_some_and(|text| !choices.iter().any(|choice| choice.eq_ignore_ascii_case(&text))) {
                return Err(invalid(format!("{pointer} must be one of {}", choices.join(", "))));
            }
        }
        Ok(())
    }

    /// Leaves out what has been undone over gRPC, and shows what has been done there.
    fn follow(&mut self, settings: &Settings) {
        let exists = |paths: Vec<String>, is_unique| {
            let index =
                index(&paths, is_unique).and_then(|index| settings.find_index(&index.name).map(|found| found.state));
            index.is_ok_and(|state| state != IndexState::Failed)
        };
        if let Some(Value::Array(keys)) =
            self.0.get_mut("uniqueKeyPolicy").and_then(|policy| policy.get_mut("uniqueKeys"))
        {
            keys.retain(|key| Paths::deserialize(key).is_ok_and(|key| exists(key.paths, true)));
        }
        if settings.policy.default_ttl().is_some() && !self.is_indexed() {
            self.0.remove("indexingPolicy");
        }
        if let Some(Value::Array(all)) =
            self.0.get_mut("indexingPolicy").and_then(|policy| policy.get_mut("compositeIndexes"))
        {
            let paths = |composite: Vec<CompositePath>| composite.into_iter().map(|each| each.path).collect();
            all.retain(|composite| Vec::deserialize(composite).is_ok_and(|composite| exists(paths(composite), false)));
        }
        let kept = settings.event_retention.as_secs().div_ceil(60);
        let asked =
            self.feed_retention().ok().flatten().map(|asked| asked.as_secs() / 60).filter(|minutes| *minutes > 0);
        self.0.remove("changeFeedPolicy");
        if settings.change_feed == ChangeFeed::AllVersions {
            self.0.insert("changeFeedPolicy".into(), json!({"retentionDuration": asked.unwrap_or(kept).min(kept)}));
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
    all.iter().map(|paths| index(paths, is_unique)).collect()
}

fn index(paths: &[String], is_unique: bool) -> Result<IndexDefinition> {
    let (prefix, hash) = (if is_unique { "unique-" } else { "composite-" }, xxh3_64(paths.join("\n").as_bytes()));
    IndexDefinition::new(&format!("{prefix}{hash:016x}"), paths, is_unique)
}

/// Whether a definition made this index, as one of its composite indexes.
pub fn is_composite(made: &IndexDefinition) -> bool {
    let paths: Vec<String> = made.paths.iter().map(|path| path.text.clone()).collect();
    index(&paths, false).is_ok_and(|same| same == *made)
}

/// The container as a client reads it.
pub fn resource(settings: &Settings) -> Value {
    let (rid, mut definition) = (rid_of(settings), Definition::stored(settings));
    definition.follow(settings);
    definition.set_autoscale(None);
    let (is_indexed, Definition(members)) = (definition.is_indexed(), definition);
    let paths: Vec<&str> = settings.schema.key_paths.iter().map(|path| &*path.text).collect();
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
