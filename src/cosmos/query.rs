//! Queries over items, and reading all of them.

use std::time::Instant;

use http::StatusCode;
use serde_json::json;

use super::{
    definition::Definition,
    listing::{Sql, page_request},
    names::Names,
    reply::Reply,
    request::{Request, crosses_partitions, invalid},
};
use crate::{
    model::{KeySpan, Result},
    query::{Query, Resources, selects_value},
};

/// The request's span, by the container's version of the hash.
pub async fn span(request: &Request<'_>, names: &Names) -> Result<Option<KeySpan>> {
    let Some(span) = request.span() else { return Ok(None) };
    let is_version_1 = Definition::stored(&*names.settings(request).await?).hash_version() == Some(1);
    Ok(Some(KeySpan { is_version_1, ..span }))
}

pub async fn run(request: &Request<'_>, names: &Names) -> Result<Reply> {
    let (start, container, partition) = (Instant::now(), names.container(request).await?, request.partition_key()?);
    let resources = Resources { rid: container.rid, span: span(request, names).await? };
    let (reader, sql) = (request.call.clone().reader(&container.name)?.showing(resources), Sql::of(request).await?);
    let needs_row = request.is_unrouted_query() && check_unrouted(request, names, &sql).await?;

    let mut page = reader.query(sql.text, sql.parameters, partition, page_request(request)?, false).await?;
    if needs_row && page.contents.is_empty() && page.next_token.is_empty() {
        page.contents.push("null".to_owned());
    }
    if request.is_from_python() {
        names.remember_rows(&container, &page.contents);
    }
    let reply = Reply::page(container.rid, "Documents", &page.contents, &page.next_token).charged(page.charge);
    if !request.is_set("x-ms-documentdb-populatequerymetrics") {
        return Ok(reply);
    }
    let (millis, count) = (start.elapsed().as_secs_f64() * 1e3, page.contents.len());
    let bytes: usize = page.contents.iter().map(String::len).sum();
    let (read_count, read_bytes) = (page.retrieved.count, page.retrieved.bytes);
    let ratio = if read_count == 0 { 1.0 } else { (count as f64 / read_count as f64).min(1.0) };
    // The Java SDK asks for these unless told otherwise, and fails if one is missing.
    let metrics = format!(
        "totalExecutionTimeInMs={millis:.2};outputDocumentCount={count};outputDocumentSize={bytes};\
         retrievedDocumentCount={read_count};retrievedDocumentSize={read_bytes};indexUtilizationRatio={ratio:.2}"
    );
    Ok(reply.with("x-ms-documentdb-query-metrics", metrics))
}

/// Refuses a query with no key or range where Cosmos DB would, so that a test which passes here does not fail there.
/// Returns whether an undefined result must come as null.
async fn check_unrouted(request: &Request<'_>, names: &Names, sql: &Sql) -> Result<bool> {
    let may_cross = request.may_cross_partitions();
    // With Cosmos DB the Python SDK combines aggregates itself. It can do so only for `SELECT VALUE`, and makes None of
    // an undefined one, which programs then take as the first row.
    if may_cross && !request.is_from_python() {
        return Ok(false);
    }
    let schema = if may_cross { None } else { Some(names.settings(request).await?.schema.clone()) };
    let (text, parameters) = (sql.text.clone(), sql.parameters.clone());
    let check = move || {
        let query = Query::parse(&text, &parameters)?;
        match schema.map(|schema| query.plan(&schema, [].into_iter(), None, 0).partitions) {
            Some(Some(partitions)) if partitions.len() <= 1 => Ok(false),
            Some(_) => Err(crosses_partitions()),
            None if query.is_one_aggregate() && !selects_value(&text) => {
                Err(invalid("as with Cosmos DB, the Python SDK needs SELECT VALUE for an aggregate across partitions"))
            }
            None => Ok(query.is_one_aggregate()),
        }
    };
    request.call.offload(request.body.len(), check).await?
}

/// A plan that leaves the client nothing to do, since the server runs all of the query.
pub async fn plan(request: &Request<'_>, names: &Names) -> Result<Reply> {
    request.call.clone().reader(&names.container(request).await?.name)?;
    let text = Sql::of(request).await?.text;
    let plan = json!({
        "partitionedQueryExecutionInfoVersion": 2,
        "queryInfo": {
            "distinctType": "None",
            "top": null,
            "offset": null,
            "limit": null,
            "orderBy": [],
            "orderByExpressions": [],
            "groupByExpressions": [],
            "groupByAliases": [],
            "aggregates": [],
            "groupByAliasToAggregateType": {},
            "rewrittenQuery": "",
            // The Java SDK wraps a row that is no object, and unwraps it again only if this is set.
            "hasSelectValue": request.scan(move || selects_value(&text)).await?,
            "hasNonStreamingOrderBy": false,
        },
        "queryRanges": [{"min": "", "max": "FF", "isMinInclusive": true, "isMaxInclusive": false}],
    });
    Ok(Reply::new(StatusCode::OK, plan.to_string()))
}
