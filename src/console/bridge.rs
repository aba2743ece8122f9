//! `POST /api/<service>/<method>`: any method of the API, in protobuf's JSON.
//!
//! The descriptors drive the translation, so no method is named here. A stream of replies comes
//! back as one JSON object to a line: `{"result": ...}`, and `{"error": ...}` last if it fails.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Extension,
    body::Body,
    extract::{Path, Request, State},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::StreamExt;
use http::{HeaderMap, header};
use prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor, SerializeOptions};

use super::failure::Failure;
use crate::{
    grpc::{MOST_ELEMENTS, Method, PREFIX_BYTES, Planes, Requests},
    model::{Error, Reason, Result},
    service::{Call, Connection, Credentials, Origin, Reply, Service},
};

/// Room for the API's 4 MiB, with the escapes that JSON adds.
const BODY_BYTES: usize = 8 << 20;
/// Each of the API's elements is an object with a few members.
const MOST_VALUES: usize = 4 * MOST_ELEMENTS;

pub async fn call(
    State((service, planes)): State<(Service, Planes)>,
    Path((service_name, method_name)): Path<(String, String)>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
) -> Result<Response, Failure> {
    let (parts, body) = request.into_parts();
    require_json(&parts.headers)?;
    let method = Method::find(&format!("/{service_name}/{method_name}"), planes)?;
    let origin =
        Origin { method: method.name, credentials: Credentials::Bearer(&parts.headers), connection, timeout: None };
    let answer = async |call: Call| {
        let request = read(&call, body, method.descriptor.input()).await?;
        let replies = method.answer(call.clone(), Requests::One(request)).await?;
        replies.then(move |reply| translate(call.clone(), reply, method)).await
    };
    Ok(match service.serve(origin, answer).await? {
        Reply::One(json) => ([(header::CONTENT_TYPE, "application/json")], json).into_response(),
        Reply::Many(replies) => {
            let lines =
                replies.map(|reply| reply.unwrap_or_else(|error| format!("{}\n", Failure(error).json()).into()));
            // The second header stops nginx from holding lines back.
            let headers = [("content-type", "application/x-ndjson"), ("x-accel-buffering", "no")];
            (headers, Body::from_stream(lines.map(Ok::<_, Infallible>))).into_response()
        }
    })
}

/// Another site's page cannot send this type without asking first, and is never told yes.
fn require_json(headers: &HeaderMap) -> Result<()> {
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if content_type.is_some_and(|name| name.trim().eq_ignore_ascii_case("application/json")) {
        return Ok(());
    }
    Err(Error::new(Reason::NotJson, "the content type must be application/json"))
}

/// Reads a body of JSON, and returns the encoded message.
async fn read(call: &Call, body: Body, input: MessageDescriptor) -> Result<Bytes> {
    let text = call.receive(body, BODY_BYTES).await?;
    if count_values(&text) > MOST_VALUES {
        return Err(Error::new(
            Reason::RequestTooLarge,
            format!("a request must have at most {MOST_VALUES} JSON values"),
        ));
    }

    let mut json = serde_json::Deserializer::from_slice(&text);
    let message =
        DynamicMessage::deserialize(input.clone(), &mut json).and_then(|message| json.end().map(|()| message));
    let invalid = |error| Error::new(Reason::InvalidRequest, format!("the body is no {}: {error}", input.name()));
    Ok(message.map_err(invalid)?.encode_to_vec().into())
}

/// A parsed value takes far more memory than its text, so they are counted first. Each follows a comma
/// or an opening bracket that is not inside a string.
fn count_values(json: &[u8]) -> usize {
    let (mut count, mut in_string, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

async fn translate(call: Call, framed: Bytes, method: &'static Method) -> Result<Bytes> {
    call.convert_reply(framed.len(), move || write(&framed, method)).await
}

/// A reply with its zeros and empty lists written out, so that only optional fields can be absent.
fn write(framed: &[u8], method: &Method) -> Result<Bytes> {
    let message =
        DynamicMessage::decode(method.descriptor.output(), &framed[PREFIX_BYTES..]).map_err(Error::internal)?;
    let (before, after) = if method.descriptor.is_server_streaming() { (r#"{"result":"#, "}\n") } else { ("", "") };
    let mut json = Vec::from(before);
    let options = SerializeOptions::new().skip_default_fields(false);
    message.serialize_with_options(&mut serde_json::Serializer::new(&mut json), &options).map_err(Error::internal)?;
    json.extend(after.as_bytes());
    Ok(json.into())
}
