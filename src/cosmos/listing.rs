//! Lists of databases, containers and offers. A client may read one in pages, or run SQL over it.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{
    reply::Reply,
    request::{Bounded, Request, invalid},
};
use crate::{
    model::{RequestUnits, Result},
    query::Query,
    service::PageRequest,
};

/// More than the text of a query has room to name.
const MOST_PARAMETERS: usize = 1 << 17;

pub struct Sql {
    pub text: String,
    /// Names, and values as JSON.
    pub parameters: Vec<(String, String)>,
}

#[derive(Deserialize)]
struct Body {
    query: String,
    parameters: Option<Bounded<Parameter, MOST_PARAMETERS>>,
}

#[derive(Deserialize)]
struct Parameter {
    name: String,
    /// SDKs leave out a null.
    value: Option<Box<RawValue>>,
}

impl Sql {
    /// That of a POST. A GET reads everything.
    pub async fn of(request: &Request<'_>) -> Result<Self> {
        let Body { query, parameters } = match request.header("content-type") {
            _ if request.head.method == http::Method::GET => Body { query: "SELECT * FROM c".into(), parameters: None },
            Some("application/sql") => Body { query: request.text()?.to_owned(), parameters: None },
            _ => request.json("a query").await?,
        };
        let pair = |Parameter { name, value }| (name, value.as_deref().map_or("null", RawValue::get).to_owned());
        Ok(Self { text: query, parameters: parameters.into_iter().flat_map(|Bounded(all)| all).map(pair).collect() })
    }
}

pub fn page_request(request: &Request) -> Result<PageRequest> {
    Ok(PageRequest {
        size: request.page_size()?,
        token: request.header("x-ms-continuation").unwrap_or_default().into(),
    })
}

/// A page of resources in order of their ids, under the member `list`. `all` has the id of each, and what `resource`
/// makes it from if the page gets that far.
pub async fn list<T: Send + 'static>(
    request: &Request<'_>,
    parent: String,
    list: &str,
    mut all: Vec<(String, T)>,
    resource: fn(&T) -> Value,
) -> Result<Reply> {
    let (sql, page) = (Sql::of(request).await?, page_request(request)?);
    let resume =
        BASE64_URL_SAFE_NO_PAD.decode(&page.token).map_err(|_| invalid("the continuation is not of this list"))?;
    let size = page.size()?;
    let select = move || -> Result<_> {
        let query = Query::parse(&sql.text, &sql.parameters)?;
        let mut run = query.start(size, Some(&resume[..]).filter(|resume| !resume.is_empty()), 0)?;
        let after = run.position().filter(|_| run.streams());
        all.retain(|(id, _)| Some(id.as_bytes()) > after);
        all.sort_by(|(one, _), (other, _)| one.cmp(other));
        for (id, source) in &all {
            if run.push(id.as_bytes(), &resource(source).to_string())?.is_break() {
                return Ok(run.finish(false)?);
            }
        }
        Ok(run.finish(true)?)
    };
    let page = request.call.offload(0, select).await??;
    let continuation = BASE64_URL_SAFE_NO_PAD.encode(page.resume.unwrap_or_default());
    Ok(Reply::page(parent, list, &page.rows, &continuation).charged(RequestUnits::LOOKUP))
}
