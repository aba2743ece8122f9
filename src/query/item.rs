//! An item as a query sees it, which parses no more of the body than the query asks for.

use std::borrow::Cow;
use std::cell::OnceCell;

use super::QueryError;
use super::budget::Budget;
use super::members::Members;
use super::value::{self, Value};
use crate::model::json::{self, Number};
use crate::model::{self, Body, ContainerRid, Header, Item, Settings};

/// The properties that can be answered without the body.
pub const HEADER_PROPERTIES: [&str; 4] = ["id", "_ts", "_etag", "ttl"];

/// What a query can read without the body. `ttl` is left to the body, which alone has its digits.
pub const PROPERTIES_WITHOUT_BODY: [&str; 3] = ["id", "_ts", "_etag"];

/// A stored item. Most that a scan reads are never shown, so it gives their parts, and no etag is made for them.
#[derive(Clone, Copy)]
pub enum Stored<'a> {
    Item(&'a Item),
    Parts(&'a Settings, &'a Header, &'a Body),
}

impl<'a> From<&'a Item> for Stored<'a> {
    fn from(item: &'a Item) -> Self {
        Self::Item(item)
    }
}

impl<'a> Stored<'a> {
    pub fn parts(self) -> (&'a Header, &'a Body) {
        match self {
            Self::Item(item) => (&item.header, &item.body),
            Self::Parts(_, header, body) => (header, body),
        }
    }

    fn item(self) -> Cow<'a, Item> {
        match self {
            Self::Item(item) => Cow::Borrowed(item),
            Self::Parts(settings, header, body) => Cow::Owned(settings.item(header.clone(), body.clone())),
        }
    }
}

pub struct ItemView<'a> {
    /// `None` if `body` is the whole item, system properties included.
    stored: Option<Stored<'a>>,
    /// Empty if the item has only its header.
    body: &'a str,
    /// If set, it has the system properties of Cosmos DB.
    container: Option<ContainerRid>,
    members: Members,
    whole: OnceCell<String>,
}

impl<'a> ItemView<'a> {
    /// Takes compact JSON.
    pub fn of_json(json: &'a str) -> Self {
        Self { stored: None, body: json, container: None, members: Members::default(), whole: OnceCell::new() }
    }

    /// Leaves the body untouched unless `reads_body`.
    pub fn of_item(item: Stored<'a>, reads_body: bool, container: Option<ContainerRid>) -> model::Result<Self> {
        let body = if reads_body { item.parts().1.text()? } else { "" };
        Ok(Self { stored: Some(item), container, ..Self::of_json(body) })
    }

    /// The deadline, in epoch milliseconds.
    pub fn expire_time(&self) -> Value<'static> {
        integer(self.stored?.item().deadline?.0)
    }

    pub fn member(&self, name: &str, budget: &Budget) -> Result<Value<'a>, QueryError> {
        match self.stored {
            Some(item) if self.body.is_empty() || matches!(name, "_ts" | "_etag") => {
                Ok(self.header_property(item, name))
            }
            Some(item) if let Some(value) = self.container.and_then(|rid| resource_property(rid, item, name)) => {
                Ok(Some(json::quote(&value).into()))
            }
            _ => Ok(self.members.find(self.body, name, budget)?.map(Cow::Borrowed)),
        }
    }

    /// The JSON text of the whole item.
    pub fn json(&self) -> &str {
        let Some(item) = self.stored else { return self.body };
        self.whole.get_or_init(|| {
            if !self.body.is_empty() {
                // It fails only on a body that is not text, which `of_item` has ruled out.
                return self
                    .container
                    .map_or_else(|| item.item().json(), |rid| item.item().resource(rid))
                    .unwrap_or_default();
            }
            let member = |name| Some(format!(r#""{name}":{}"#, self.header_property(item, name)?));
            format!("{{{}}}", HEADER_PROPERTIES.into_iter().filter_map(member).collect::<Vec<_>>().join(","))
        })
    }

    fn header_property(&self, item: Stored<'_>, name: &str) -> Value<'static> {
        let (header, _) = item.parts();
        match name {
            "id" => Some(json::quote(header.key.id()).into()),
            "_ts" => integer(header.update_time.epoch_seconds()),
            "_etag" if self.container.is_some() => {
                Some(json::quote(&json::quote(&String::from(item.item().etag))).into())
            }
            "_etag" => Some(json::quote(&String::from(item.item().etag)).into()),
            "ttl" => integer(header.ttl?.seconds().into()),
            _ => None,
        }
    }
}

/// The strings that only Cosmos DB's clients see, as [`Item::resource`] writes them.
fn resource_property(container: ContainerRid, item: Stored<'_>, name: &str) -> Option<String> {
    let rid = || container.item(&item.parts().0.key);
    match name {
        "_rid" => Some(rid().to_string()),
        "_self" => Some(container.item_link(rid()).to_string()),
        "_attachments" => Some("attachments/".to_owned()),
        _ => None,
    }
}

fn integer(integer: i64) -> Value<'static> {
    value::from_number(Number::Integer(integer.into()))
}
