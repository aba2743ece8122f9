//! Turns a function of typed messages into one of encoded messages, which a table can hold.

use bytes::Bytes;
use futures_util::{
    FutureExt, Stream, StreamExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use prost::Message;
use prost_reflect::MessageDescriptor;

use super::{
    decode::decode,
    wire::{Framed, MESSAGE_BYTES, too_large},
};
use crate::{
    model::{Error, Result},
    service::{Call, Reply},
};

/// A call's encoded messages.
pub enum Requests {
    One(Bytes),
    Many(BoxStream<'static, Result<Bytes>>),
}

/// It is given the type of its requests. Its replies have gRPC's prefix.
pub type Handler = Box<dyn Fn(Call, Requests, &'static MessageDescriptor) -> Answer + Send + Sync>;
pub type Answer = BoxFuture<'static, Result<Reply<Bytes>>>;

/// Decoded requests, each with the memory that it takes.
pub type Decoded<Q> = BoxStream<'static, Result<(Q, usize)>>;

pub fn unary<Q, R, F>(answer: fn(Call, Q) -> F) -> Handler
where
    Q: Message + Default + 'static,
    R: Into<Framed> + 'static,
    F: Future<Output = Result<R>> + Send + 'static,
{
    Box::new(move |call, requests, input| {
        let reply = async move {
            let (request, bytes) = only(requests, input)?;
            Ok(Reply::One(answer(call.with_request_bytes(bytes), request).await?.into().0))
        };
        reply.boxed()
    })
}

pub fn streaming<Q, R, S, F>(answer: fn(Call, Q) -> F) -> Handler
where
    Q: Message + Default + 'static,
    R: Into<Framed>,
    S: Stream<Item = Result<R>> + Send + 'static,
    F: Future<Output = Result<S>> + Send + 'static,
{
    Box::new(move |call, requests, input| {
        let started = only(requests, input).map(|(request, bytes)| answer(call.with_request_bytes(bytes), request));
        async { Ok(many(started?.await?)) }.boxed()
    })
}

pub fn bidirectional<Q, R, S>(answer: fn(Call, Decoded<Q>) -> Result<S>) -> Handler
where
    Q: Message + Default + 'static,
    R: Into<Framed>,
    S: Stream<Item = Result<R>> + Send + 'static,
{
    Box::new(move |call, requests, input| {
        let requests = match requests {
            Requests::One(request) => stream::iter([Ok(request)]).boxed(),
            Requests::Many(requests) => requests,
        };
        let decoded = requests.map(|request| only(Requests::One(request?), input));
        std::future::ready(answer(call, decoded.boxed()).map(many)).boxed()
    })
}

fn only<Q: Message + Default>(requests: Requests, input: &MessageDescriptor) -> Result<(Q, usize)> {
    match requests {
        Requests::One(bytes) if bytes.len() > MESSAGE_BYTES => Err(too_large()),
        Requests::One(bytes) => decode(&bytes, input),
        Requests::Many(_) => Err(Error::internal("a method of one request was given a stream")),
    }
}

fn many<R: Into<Framed>>(replies: impl Stream<Item = Result<R>> + Send + 'static) -> Reply<Bytes> {
    Reply::Many(replies.map_ok(|reply| reply.into().0).boxed())
}
