//! Answers one HTTP/2 request as gRPC.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};
use http_body::Frame;
use http_body_util::StreamBody;
use tonic::{Status, body::Body, codec::CompressionEncoding, service::Routes};
use tower::ServiceExt;

use super::{
    decode::HEALTH_DESCRIPTORS,
    handler::Requests,
    methods::{Method, Planes},
    wire::{self, MESSAGE_BYTES, MessageReader},
};
use crate::{
    model::{Error, Reason, Result},
    proto,
    service::{Call, Connection, Credentials, Origin, Reply, Service},
};

const ENCODING: &str = "grpc-encoding";
const ACCEPT_ENCODING: &str = "grpc-accept-encoding";
/// What a call that needs no token may send.
const OPEN_REQUEST_BYTES: usize = 1 << 10;
/// A request for reflection holds one name.
const REFLECTION_REQUEST_BYTES: usize = 16 << 10;

/// The API on one address.
#[derive(Clone)]
pub struct Grpc(Arc<Inner>);

struct Inner {
    service: Service,
    planes: Planes,
    reflection: Routes,
}

impl Grpc {
    pub fn new(service: Service, planes: Planes) -> Result<Self> {
        let builder = || {
            let sets = [proto::DESCRIPTORS, HEALTH_DESCRIPTORS, tonic_types::pb::FILE_DESCRIPTOR_SET];
            sets.into_iter().fold(tonic_reflection::server::Builder::configure(), |builder, set| {
                builder.register_encoded_file_descriptor_set(set)
            })
        };
        let (v1, v1alpha) =
            (builder().build_v1().map_err(Error::internal)?, builder().build_v1alpha().map_err(Error::internal)?);
        let gzip = CompressionEncoding::Gzip;
        let reflection = Routes::new(v1.accept_compressed(gzip).max_decoding_message_size(REFLECTION_REQUEST_BYTES))
            .add_service(v1alpha.accept_compressed(gzip).max_decoding_message_size(REFLECTION_REQUEST_BYTES))
            .prepare();
        Ok(Self(Arc::new(Inner { service, planes, reflection })))
    }

    pub async fn answer(&self, request: http::Request<Body>, connection: Arc<Connection>) -> http::Response<Body> {
        self.try_answer(request, connection).await.unwrap_or_else(|error| {
            let mut response = Status::from(error).into_http();
            response.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
            response
        })
    }

    async fn try_answer(
        &self,
        request: http::Request<Body>,
        connection: Arc<Connection>,
    ) -> Result<http::Response<Body>> {
        // A web page can make a browser send a POST to loopback, but not with this type.
        if !request.headers().get(CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"application/grpc")) {
            return Err(Error::new(Reason::NotGrpc, "the content type must be application/grpc"));
        }
        if request.uri().path().starts_with("/grpc.reflection.") {
            return self.reflect(request, connection).await;
        }
        let (parts, body) = request.into_parts();
        let (method, headers) = (Method::find(parts.uri.path(), self.0.planes)?, &parts.headers);
        let is_gzip = match headers.get(ENCODING).map(HeaderValue::as_bytes) {
            None | Some(b"identity") => false,
            Some(b"gzip") => true,
            Some(_) => return Err(Error::new(Reason::UnknownEncoding, "grpc-encoding must be gzip or identity")),
        };
        // Most libraries say that they accept gzip whether or not their user wants it, so that alone is no request for it.
        let compresses = is_gzip && accepts_gzip(headers);
        let reader =
            MessageReader::new(body, is_gzip, if method.is_open() { OPEN_REQUEST_BYTES } else { MESSAGE_BYTES });

        let timeout = headers.get("grpc-timeout").map(read_timeout).transpose()?;
        let origin = Origin {
            method: method.name,
            credentials: if method.is_open() { Credentials::None } else { Credentials::Bearer(headers) },
            connection,
            timeout,
        };
        let answer = async |call: Call| {
            let requests = read_requests(method, reader, &call).await?;
            if !compresses {
                return method.answer(call, requests).await;
            }
            method.answer(call.clone(), requests).await?.then(move |reply| wire::compress(call.clone(), reply)).await
        };
        let mut response = http::Response::new(body_of(self.0.service.serve(origin, answer).await?));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        if compresses {
            response.headers_mut().insert(ENCODING, HeaderValue::from_static("gzip"));
        }
        Ok(response)
    }

    /// Any token will do.
    async fn reflect(&self, request: http::Request<Body>, connection: Arc<Connection>) -> Result<http::Response<Body>> {
        let (parts, body) = request.into_parts();
        let origin = Origin {
            method: "ServerReflectionInfo",
            credentials: Credentials::Bearer(&parts.headers),
            connection,
            timeout: None,
        };
        self.0.service.serve(origin, async |_| Ok(Reply::One(Bytes::new()))).await?;
        let Ok(response) = self.0.reflection.clone().oneshot(http::Request::from_parts(parts, body)).await;
        Ok(response)
    }
}

async fn read_requests(method: &Method, mut reader: MessageReader, call: &Call) -> Result<Requests> {
    if method.descriptor.is_client_streaming() {
        // After its first message a stream has one of a few slots, which bounds its memory.
        let next = async |(mut reader, call, is_first): (MessageReader, Call, bool)| {
            Ok(reader.next(&call, is_first).await?.map(|message| (message, (reader, call, false))))
        };
        return Ok(Requests::Many(stream::try_unfold((reader, call.clone(), true), next).boxed()));
    }
    // A request and its cancellation arrive together if the server was paused. hyper looks for that only when a call is
    // pending, so this one is, before it can reach the actor. The quickest reads change nothing, and do without.
    if !matches!(method.name, "GetItem" | "QueryItems") {
        tokio::task::yield_now().await;
    }
    reader.next(call, true).await?.map(Requests::One).ok_or_else(|| wire::malformed("it has no message"))
}

fn accepts_gzip(headers: &HeaderMap) -> bool {
    let values = headers.get_all(ACCEPT_ENCODING).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).any(|encoding| encoding.trim() == "gzip")
}

/// Up to eight digits, and a unit.
fn read_timeout(value: &HeaderValue) -> Result<Duration> {
    let read = || {
        let (digits, unit) = value.to_str().ok()?.split_at_checked(value.len().checked_sub(1)?)?;
        let unit = match unit {
            "H" => Duration::from_secs(60 * 60),
            "M" => Duration::from_secs(60),
            "S" => Duration::from_secs(1),
            "m" => Duration::from_millis(1),
            "u" => Duration::from_micros(1),
            "n" => Duration::from_nanos(1),
            _ => return None,
        };
        unit.checked_mul(digits.parse().ok()?)
    };
    read().ok_or_else(|| wire::malformed("grpc-timeout must be a number and one of the units H, M, S, m, u and n"))
}

/// The replies, and then the status in the trailers.
fn body_of(reply: Reply<Bytes>) -> Body {
    let trailers = |status: Status| {
        let mut trailers = HeaderMap::new();
        // Only a status with metadata of its own can fail to be written.
        let _ = status.add_header(&mut trailers);
        Frame::trailers(trailers)
    };
    let success = trailers(Status::ok(""));
    match reply {
        Reply::One(reply) => {
            Body::new(StreamBody::new(stream::iter([Frame::data(reply), success]).map(Ok::<_, Infallible>)))
        }
        Reply::Many(replies) => {
            // The transport stops at the first trailers, so those of success follow only if there was no error.
            let frames = replies.map(move |reply| reply.map_or_else(|error| trailers(error.into()), Frame::data));
            Body::new(StreamBody::new(frames.chain(stream::iter([success])).map(Ok::<_, Infallible>)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_are_read_in_every_unit() {
        let read = |text| read_timeout(&HeaderValue::from_static(text)).ok().map(|timeout| timeout.as_nanos());
        let nanoseconds = [2, 2_000, 2_000_000, 2_000_000_000, 120_000_000_000, 7_200_000_000_000];
        assert_eq!(["2n", "2u", "2m", "2S", "2M", "2H"].map(read), nanoseconds.map(Some));
        assert!(read("99999999H").is_some());
        assert_eq!(["", "S", "5", "5s", "-1S", "1.5S"].map(read), [None; 6]);
    }
}
