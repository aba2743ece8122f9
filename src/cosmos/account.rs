//! The account, which every client reads first.

use http::StatusCode;
use serde_json::json;

use super::{
    reply::Reply,
    request::{Request, invalid},
};
use crate::model::Result;

/// The JavaScript SDK ignores the locations of an account named `localhost`.
const ID: &str = "lapsedb";

pub fn read(request: &Request, has_tls: bool) -> Result<Reply> {
    // The client sends all later requests here, so it must be the address as the client knows it.
    let host = request.head.uri.authority().map(|authority| authority.as_str()).or(request.header("host"));
    let host = host.ok_or_else(|| invalid("the request has no Host"))?;
    let scheme = if has_tls || request.header("x-forwarded-proto") == Some("https") { "https" } else { "http" };
    let locations = json!([{"name": "Local", "databaseAccountEndpoint": format!("{scheme}://{host}/")}]);
    let replication = json!({"minReplicaSetSize": 1, "maxReplicasetSize": 1, "asyncReplication": false});
    let account = json!({
        "id": ID,
        "_rid": ID,
        "_self": "",
        "_dbs": "//dbs/",
        "addresses": "//addresses/",
        "media": "//media/",
        "writableLocations": locations,
        "readableLocations": locations,
        "enableMultipleWriteLocations": false,
        "userConsistencyPolicy": {"defaultConsistencyLevel": "Session"},
        "userReplicationPolicy": replication,
        "systemReplicationPolicy": replication,
        "readPolicy": {"primaryReadCoefficient": 1, "secondaryReadCoefficient": 1},
        "queryEngineConfiguration": json!({"maxSqlQueryInputLength": 512 << 10}).to_string(),
    });
    Ok(Reply::new(StatusCode::OK, account.to_string()))
}
