//! Reads the file into requests. An object has a `name`, and then the fields of the request that creates it.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind};
use serde_json::{Value, json};

use super::fields::descriptor;
use crate::{
    cli::{
        exit::{Exit, explain},
        values,
    },
    model::{json as text, quote},
    proto::*,
};

const FILE_BYTES: u64 = 16 << 20;

pub struct Declared {
    pub container: CreateContainerRequest,
    pub indexes: Vec<CreateIndexRequest>,
    pub subscriptions: Vec<CreateSubscriptionRequest>,
}

pub fn read(path: &Path) -> Result<Vec<Declared>> {
    let input: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path).context("it cannot be read")?) };
    let mut bytes = Vec::new();
    input.take(FILE_BYTES + 1).read_to_end(&mut bytes).context("it cannot be read")?;
    parse(&bytes, path.parent().unwrap_or(path)).map_err(|error| Exit::Invalid.because(explain(&error)))
}

/// How messages name a container, or its index or subscription.
pub fn place(container: &str, part: Option<(&str, &str)>) -> String {
    let part = part.map(|(kind, name)| format!("{kind} {} of ", quote(name)));
    format!("{}container {}", part.unwrap_or_default(), quote(container))
}

fn parse(bytes: &[u8], folder: &Path) -> Result<Vec<Declared>> {
    ensure!(bytes.len() as u64 <= FILE_BYTES, "it must be at most 16 MiB");
    let source = values::text(bytes)?;
    // This parser is asked first, since it gives the line of a fault.
    serde_json::from_str::<Value>(&source).context("it is not JSON")?;
    let compact = text::compact(&source).ok().context("it is not JSON")?;
    let mut root = Members::new(&compact)?;
    let containers = root.take("containers");
    if let Some((name, _)) = root.0.first() {
        bail!("the field {} is unknown; the only one is containers", quote(name));
    }
    let containers = named("containers", Some(containers.context("it needs a list of containers")?))?;
    containers.into_iter().map(|(name, members)| container(&name, members, folder)).collect()
}

fn container(name: &str, mut members: Members, folder: &Path) -> Result<Declared> {
    let mut list = |field| named(field, members.take(field)).with_context(|| place(name, None));
    let (indexes, subscriptions) = (list("indexes")?, list("subscriptions")?);
    let index = |(index, members): (String, Members)| {
        let request = members.request("Index", &[]).with_context(|| place(name, Some(("index", &index))))?;
        Ok(CreateIndexRequest { container: name.to_owned(), index, ..request })
    };
    let subscription = |(subscription, members): (String, Members)| {
        let request = subscription_request(members, folder);
        let request = request.with_context(|| place(name, Some(("subscription", &subscription))))?;
        Ok(CreateSubscriptionRequest { container: name.to_owned(), subscription, ..request })
    };
    let request = members.request("Container", &["indexes", "subscriptions"]).with_context(|| place(name, None))?;
    Ok(Declared {
        container: CreateContainerRequest { container: name.to_owned(), ..request },
        indexes: indexes.into_iter().map(index).collect::<Result<_>>()?,
        subscriptions: subscriptions.into_iter().map(subscription).collect::<Result<_>>()?,
    })
}

fn subscription_request(mut members: Members, folder: &Path) -> Result<CreateSubscriptionRequest> {
    let path = members.take("push_secret_file");
    let mut request: CreateSubscriptionRequest = members.request("Subscription", &["push_secret_file"])?;
    if let Some(path) = path {
        ensure!(request.push_secret.is_empty(), "give push_secret or push_secret_file, not both");
        let path = text::unquote(path).context("push_secret_file must be a string")?;
        // The path is not shown, in case it is the secret itself.
        let secret = fs::read(folder.join(&*path)).context("push_secret_file cannot be read")?;
        request.push_secret = values::text(&secret)?.trim().to_owned();
    }
    Ok(request)
}

/// The objects of a list, each with its name.
fn named<'a>(field: &str, list: Option<&'a str>) -> Result<Vec<(String, Members<'a>)>> {
    let list = list.unwrap_or("[]");
    ensure!(list.starts_with('['), "{field} must be a list");
    let read = |json| {
        let mut members = Members::new(json)?;
        let name = members.take("name").and_then(text::unquote).context("it needs a name, as a string")?;
        anyhow::Ok((name.into_owned(), members))
    };
    let entries = (1..).zip(text::children(list));
    entries.map(|(number, entry)| read(entry.value).with_context(|| format!("entry {number} of {field}"))).collect()
}

/// An object's members that have not been taken yet, each as compact JSON.
struct Members<'a>(Vec<(String, &'a str)>);

impl<'a> Members<'a> {
    fn new(json: &'a str) -> Result<Self> {
        ensure!(json.starts_with('{'), "it must be an object");
        let mut members: Vec<_> = text::children(json).map(|child| (child.name().into_owned(), child.value)).collect();
        members.sort_by(|one, other| one.0.cmp(&other.0));
        if let Some(pair) = members.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            bail!("the field {} is given twice", quote(&pair[0].0));
        }
        Ok(Self(members))
    }

    /// Null counts as absent.
    fn take(&mut self, name: &str) -> Option<&'a str> {
        let place = self.0.iter().position(|(held, _)| held == name)?;
        Some(self.0.remove(place).1).filter(|json| *json != "null")
    }

    /// The request to create a `kind`, still without its names. `others` are the fields that were taken before.
    fn request<R: Message + Default>(self, kind: &str, others: &[&str]) -> Result<R> {
        let request = descriptor(&format!("Create{kind}Request"))?;
        let is_name = |field: &FieldDescriptor| field.name() == "container" || field.name().eq_ignore_ascii_case(kind);
        let fields: Vec<_> = request.fields().filter(|field| !is_name(field)).collect();
        let mut encoded = Vec::new();
        for (name, json) in self.0 {
            let Some(field) = fields.iter().find(|field| field.name() == name) else {
                let known: Vec<_> = fields.iter().map(FieldDescriptor::name).chain(others.iter().copied()).collect();
                bail!("the field {} is unknown; the fields are name, {}", quote(&name), known.join(", "));
            };
            // One at a time, so that a fault can be given its field. Encoded messages merge when they are joined.
            let read =
                || anyhow::Ok(DynamicMessage::deserialize(request.clone(), json!({ &name: value(field, json)? }))?);
            read().with_context(|| name.clone())?.encode(&mut encoded)?;
        }
        Ok(R::decode(&encoded[..])?)
    }
}

/// Turns a value that is written as on the command line into protobuf's JSON.
fn value(field: &FieldDescriptor, json: &str) -> Result<Value> {
    let value: Value = serde_json::from_str(json)?;
    let word = value.as_str().unwrap_or(json);
    Ok(match field.kind() {
        _ if value.is_null() => value,
        _ if field.name() == "default_time_to_live" => values::ttl(word)?.into(),
        Kind::Message(message) if message.full_name() == "google.protobuf.Duration" => {
            values::api_duration(word)?.to_string().into()
        }
        Kind::Enum(choices) => {
            // The first is `PREFIX_UNSPECIFIED`.
            let prefix = choices.default_value().name().trim_end_matches("UNSPECIFIED").to_owned();
            let short = |name: &str| name.trim_start_matches(&prefix).to_lowercase();
            let names: Vec<_> = choices.values().skip(1).map(|choice| choice.name().to_owned()).collect();
            let found = names.iter().find(|name| *name == word || short(name) == word.replace('-', "_"));
            let all = || names.iter().map(|name| short(name)).collect::<Vec<_>>().join(", ");
            found.with_context(|| format!("it must be one of {}", all()))?.clone().into()
        }
        _ => value,
    })
}
