//! What a path leads to, and what its signature covers.

use percent_encoding::percent_decode_str;

use crate::model::{DatabaseRid, Error, Reason, Result, quote};

/// The segments of a path, decoded. They alternate between a type, such as `colls`, and a name or resource id.
pub struct Route(Vec<String>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Account,
    Databases,
    Database,
    Containers,
    Container,
    Items,
    Item,
    Ranges,
    Conflicts,
    Conflict,
    PartitionDelete,
    Offers,
    Offer,
}

/// The longest path that is served has 6, and one to an attachment 8.
const MOST_SEGMENTS: usize = 8;

impl Route {
    pub fn parse(path: &str) -> Result<Self> {
        let segments = path.trim_matches('/').split_terminator('/').take(MOST_SEGMENTS);
        let decoded = segments.map(|segment| percent_decode_str(segment).decode_utf8().map(String::from));
        let not_text = |_| Error::new(Reason::InvalidRequest, "the path must be percent-encoded UTF-8");
        decoded.collect::<Result<_, _>>().map(Self).map_err(not_text)
    }

    pub fn target(&self) -> Result<Target> {
        let types = std::array::from_fn::<_, 4, _>(|level| self.segment(2 * level));
        Ok(match (types, self.0.len()) {
            (_, 0) => Target::Account,
            (["dbs", ..], 1) => Target::Databases,
            (["dbs", ..], 2) => Target::Database,
            (["dbs", "colls", ..], 3) => Target::Containers,
            (["dbs", "colls", ..], 4) => Target::Container,
            (["dbs", "colls", "docs", _], 5) => Target::Items,
            (["dbs", "colls", "docs", _], 6) => Target::Item,
            (["dbs", "colls", "pkranges", _], 5) => Target::Ranges,
            (["dbs", "colls", "conflicts", _], 5) => Target::Conflicts,
            (["dbs", "colls", "conflicts", _], 6) => Target::Conflict,
            _ if self.deletes_partition() => Target::PartitionDelete,
            (["offers", ..], 1) => Target::Offers,
            (["offers", ..], 2) => Target::Offer,
            (["dbs", "colls", "sprocs", _], _) => return Err(unsupported("stored procedures")),
            (["dbs", "colls", "udfs", _], _) => return Err(unsupported("user-defined functions (udfs)")),
            (["dbs", "colls", "triggers", _], _) => return Err(unsupported("triggers")),
            ([_, _, _, "attachments"] | ["media", ..], _) => return Err(unsupported("attachments")),
            (["dbs", "users", ..], _) => return Err(unsupported("users and permissions")),
            (["dbs", "clientencryptionkeys", ..], _) => return Err(unsupported("client encryption keys")),
            (["addresses", ..], _) => {
                return Err(unsupported("direct mode: set the client's connection mode to gateway"));
            }
            _ => return Err(unsupported(&format!("resource at {}", quote(&self.0.join("/"))))),
        })
    }

    /// The database, or under `/offers` the offer.
    pub fn database(&self) -> &str {
        self.segment(1)
    }

    pub fn container(&self) -> &str {
        self.segment(3)
    }

    pub fn item(&self) -> &str {
        self.segment(5)
    }

    /// The database's, if the path is in resource ids and not in names.
    pub fn database_rid(&self) -> Option<DatabaseRid> {
        DatabaseRid::parse(self.database())
    }

    /// The text whose HMAC a request for this path carries.
    pub fn signed_text(&self, method: &http::Method, date: &str) -> String {
        let segments = &self.0[..if self.deletes_partition() { 4 } else { self.0.len() }];
        // The path of a resource ends in its name, and that of a list in its type.
        let (kind, owner) = match segments {
            [.., kind, _] if segments.len().is_multiple_of(2) => (&**kind, segments),
            [owner @ .., kind] => (&**kind, owner),
            [] => ("", segments),
        };
        let link = match owner {
            [first, .., last] if first == "offers" || self.database_rid().is_some() => last.to_lowercase(),
            _ => owner.join("/"),
        };
        let [method, kind, date] = [method.as_str(), kind, date].map(str::to_ascii_lowercase);
        [&method, "\n", &kind, "\n", &link, "\n", &date, "\n\n"].concat()
    }

    fn deletes_partition(&self) -> bool {
        self.0.len() == 6
            && [0, 2, 4, 5].map(|at| self.segment(at)) == ["dbs", "colls", "operations", "partitionkeydelete"]
    }

    fn segment(&self, index: usize) -> &str {
        self.0.get(index).map_or("", String::as_str)
    }
}

/// The refusal of a feature of Cosmos DB.
pub fn unsupported(feature: &str) -> Error {
    Error::new(Reason::CosmosUnsupported, format!("LapseDB has no {feature}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_covers_the_type_and_the_link() {
        for (path, kind_and_link) in [
            ("/", "\n"),
            ("/dbs", "dbs\n"),
            ("/dbs/Db/colls/", "colls\ndbs/Db"),
            ("//dbs/Db/colls/a%20b+c/docs/%C3%89/", "docs\ndbs/Db/colls/a b+c/docs/É"),
            ("/dbs/AQIDBA==/colls/AQIDBIAAAAA=/pkranges", "pkranges\naqidbiaaaaa="),
            ("/dbs/d/colls/c/operations/partitionkeydelete", "colls\ndbs/d/colls/c"),
            ("/offers/AbCd", "offers\nabcd"),
        ] {
            let text = Route::parse(path).unwrap().signed_text(&http::Method::GET, "Fri");
            assert_eq!(text, format!("get\n{kind_and_link}\nfri\n\n"), "{path}");
        }
    }
}
